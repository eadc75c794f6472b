"""Compare Airflow's and Windward's results for one DAG."""

from typing import NamedTuple

from conformance.differential import known_differences
from conformance.differential.results import instances_of


class Finding(NamedTuple):
    """A task, or the run, whose results differ."""

    subject: str
    airflow: dict
    windward: dict
    #: The known race or bug in Airflow that explains the difference, if there is one.
    known_cause: str | None = None

    def __str__(self):
        verdict = self.known_cause or "DIFFERENT"
        return f"{self.subject}: {verdict}\n    Airflow  {self.airflow}\n    Windward {self.windward}"


def compare(tasks, dialect, airflow, windward):
    """Return the first differences. The tasks downstream of a difference are not compared, and nor is the run."""
    findings, differing = [], set()
    for task in tasks:
        theirs, ours = instances_of(task, airflow), instances_of(task, windward)
        if theirs == ours:
            continue
        if not differing & {*task.ancestors, *task.sources}:
            findings.append(Finding(task.id, theirs, ours, known_differences.find(task, dialect, airflow, ours)))
        differing.add(task)
    if not differing and airflow != windward:
        findings.append(Finding("the run", airflow, windward))
    return findings
