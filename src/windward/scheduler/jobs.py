"""What a runner is told about the work that it is given."""

import json

from windward.model.records import Run, TaskInstance, secrets_held
from windward.protocol.jobs import Code, RunInfo, TaskInfo
from windward.scheduler.step import Step
from windward.store import runs


def run_info(run: Run) -> RunInfo:
    return RunInfo(
        dag_id=run.dag_id,
        run_id=run.run_id,
        run_type=run.run_type,
        dialect=run.dialect,
        state=run.state,
        logical_date=run.logical_date,
        interval_start=run.interval_start,
        interval_end=run.interval_end,
        run_after=run.run_after,
        partition_key=run.partition_key,
        partition_date=run.partition_date,
        conf=json.dumps(run.conf).encode(),
        secrets=secrets_held(run.conf),
        note=run.note,
        triggered_by=run.triggered_by,
        queued_at=run.queued_at,
        started_at=run.started_at,
        ended_at=run.ended_at,
    )


def task_info(task: TaskInstance) -> TaskInfo:
    return TaskInfo(**{name: getattr(task, name) for name in TaskInfo.__struct_fields__})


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
