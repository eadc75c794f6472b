"""The output rows for DAGs and runs, which several commands print. The field names are Airflow's."""

from collections.abc import Sequence

from windward.cli.output import Row
from windward.model.reasons import ReasonCode
from windward.model.records import Dag, Run, TaskInstance
from windward.model.states import TERMINAL_STATES, TaskState
from windward.queries import formatting

DAG_COLUMNS = ("dag_id", "is_paused", "schedule", "next_run", "airflow", "dialect_reason", "note")
RUN_COLUMNS = ("run_id", "state", "logical_date", "start_date", "duration", "reason")
#: The columns that are dropped, in this order, when the terminal is too narrow.
OPTIONAL_COLUMNS = ("dialect_reason", "start_date", "logical_date", "airflow", "next_run")


def dag_row(dag: Dag) -> Row:
    """Return the output row for a DAG."""
    spec = dag.spec
    notes = (dag.problem, dag.pause_reason and f"paused: {dag.pause_reason}", *spec.warnings)
    return {
        "dag_id": dag.dag_id,
        "fileloc": dag.path,
        "owners": spec.owners,
        "tags": spec.tags,
        "description": spec.description,
        "is_paused": dag.paused,
        "schedule": formatting.schedule(spec.timing),
        "next_run": dag.next_interval and dag.next_interval.end,
        "dialect": spec.dialect.value,
        "dialect_reason": dag.dialect_reason,
        "airflow": str(spec.dialect),
        "note": "; ".join(filter(None, notes)),
    }


def run_row(run: Run, instances: Sequence[TaskInstance] = ()) -> Row:
    """Return the output row for a run. If the run has no reason of its own, one is taken from its `instances`."""
    return {
        "dag_id": run.dag_id,
        "run_id": run.run_id,
        "dag_run_id": run.run_id,
        "run_type": run.run_type,
        "state": run.state,
        "logical_date": run.logical_date,
        "execution_date": run.logical_date,
        "run_after": run.run_after,
        "partition_key": run.partition_key,
        "partition_date": run.partition_date,
        "data_interval_start": run.interval_start,
        "data_interval_end": run.interval_end,
        "start_date": run.started_at,
        "end_date": run.ended_at,
        "duration": formatting.duration(run.started_at, run.ended_at),
        "reason": str(run.reason) if run.reason else _blocking_reason(instances),
    }


def _blocking_reason(instances: Sequence[TaskInstance]) -> str | None:
    """Return why the first blocked task instance is waiting, or None if any is queued or running."""
    if any(instance.state in (TaskState.QUEUED, TaskState.RUNNING) for instance in instances):
        return None
    for instance in instances:
        if instance.state not in TERMINAL_STATES and instance.reason and instance.reason.code != ReasonCode.UPSTREAM:
            return f"task {formatting.task_name(instance)}: {instance.reason}"
    return None
