"""Where two results of one DAG differ, and what accounts for that."""

from typing import NamedTuple

from conformance.differential import known_differences
from conformance.differential.results import instances_of


class Finding(NamedTuple):
    subject: str
    airflow: dict
    windward: dict
    #: The race or the known bug of Airflow's that accounts for it, if there is one.
    excuse: str | None = None

    def __str__(self):
        verdict = self.excuse or "DIFFERENT"
        return f"{self.subject}: {verdict}\n    Airflow  {self.airflow}\n    Windward {self.windward}"


def compare(tasks, dialect, airflow, windward):
    """Only first causes are named: what follows a task that ended differently cannot be compared, nor can the run."""
    findings, parted = [], set()
    for task in tasks:
        theirs, ours = instances_of(task, airflow), instances_of(task, windward)
        if theirs == ours:
            continue
        if not parted & {*task.ancestors, *task.sources}:
            findings.append(Finding(task.id, theirs, ours, known_differences.find(task, dialect, airflow, ours)))
        parted.add(task)
    if not parted and airflow != windward:
        findings.append(Finding("the run", airflow, windward))
    return findings
