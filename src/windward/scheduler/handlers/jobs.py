"""What a runner is told about the work that it is given."""

from windward.model.records import Run
from windward.protocol.jobs import Code, RunInfo
from windward.scheduler.reading.infos import run_info
from windward.scheduler.step import Step
from windward.store import runs


def code_of(step: Step, dag_id: str) -> Code:
    path = step.state.dags[dag_id].path
    file = step.state.files[path]
    return Code(path=path, version=file.version, sources=file.sources or [], libraries=file.libraries or [])


def previous_success(step: Step, run: Run) -> RunInfo | None:
    known = step.state.previous_successes[run.dag_id]
    if run.id not in known:
        previous = runs.previous_success(step.with_runs_of(run.dag_id), run)
        known[run.id] = run_info(previous) if previous else None
    return known[run.id]
