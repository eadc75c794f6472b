"""Runs and tasks as user code sees them."""

import json

from windward.model.records import Run, TaskInstance, secrets_held
from windward.protocol.jobs import RunInfo, TaskInfo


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
        secrets=[*secrets_held(run.conf), *secrets_held(run.note)],
        note=run.note and str(run.note),
        triggered_by=run.triggered_by,
        queued_at=run.queued_at,
        started_at=run.started_at,
        ended_at=run.ended_at,
    )


def task_info(task: TaskInstance) -> TaskInfo:
    return TaskInfo(**{name: getattr(task, name) for name in TaskInfo.__struct_fields__})
