"""How several commands show DAGs, runs and the plans of changes. The field names are Airflow's."""

from collections.abc import Sequence

from windward.cli import output
from windward.cli.output import Row
from windward.model.plans import Plan, PlannedRun, PlannedTask
from windward.model.reasons import ReasonCode
from windward.model.records import Dag, Run, TaskInstance
from windward.model.states import TERMINAL_STATES, TaskState
from windward.queries import formatting
from windward.queries.formatting import pluralize, task_name

DAG_COLUMNS = ("dag_id", "is_paused", "schedule", "next_run", "airflow", "dialect_reason", "note")
RUN_COLUMNS = ("run_id", "state", "logical_date", "start_date", "duration", "reason")
#: The columns that are dropped, in this order, when the terminal is too narrow.
OPTIONAL_COLUMNS = ("dialect_reason", "start_date", "logical_date", "airflow", "next_run")

MAX_RUNS_SHOWN = 30
MAX_TASKS_SHOWN = 8
_PLAN_COLUMNS = ("dag_id", "run_id", "ds", "state", "tasks", "unblocked")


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


def preview(plan: Plan, verb: str, fmt: str, *, dry_run: bool = True, yes: bool = False) -> bool:
    """Print the plan and, unless this is a dry run, ask for confirmation. Return whether to apply it."""
    if fmt == "table":
        rows = [_planned_run_row(run, MAX_TASKS_SHOWN) for run in plan.runs[:MAX_RUNS_SHOWN]]
        output.print_rows(rows, fmt, _PLAN_COLUMNS, if_empty="No runs are affected.")
        if len(plan.runs) > MAX_RUNS_SHOWN:
            output.note(f"... and {len(plan.runs) - MAX_RUNS_SHOWN:,} more runs; -o json lists them all.")
    else:
        output.print_rows([_planned_run_row(run, None) for run in plan.runs], fmt, if_empty="No runs are affected.")
    note_side_effects(plan)
    if not plan.runs:
        output.note("Nothing was changed.")
        return False
    if dry_run:
        output.note(f"This would {verb} {describe_size(plan)}. Nothing was changed.")
        return False
    output.confirm(verb, describe_size(plan), yes=yes)
    return True


def note_side_effects(plan: Plan) -> None:
    """Print what the list of runs does not show: skipped dates, replaced confs and triggered consumers."""
    if plan.truncated:
        output.note(f"More runs are due than these {len(plan.runs):,}.")
    for reason, count in plan.skip_reasons.items():
        output.note(f"Skipped: {pluralize(count, 'date')} ({reason}).")
    if plan.conf_replaced:
        output.note(f"This replaces the conf of {pluralize(plan.conf_replaced, 'run')}.")
    if plan.conf_kept:
        output.note(f"This keeps the earlier conf of {pluralize(plan.conf_kept, 'run')}. Give --conf to replace it.")
    if plan.consumers:
        output.note(f"These tasks update assets that can trigger: {', '.join(plan.consumers)}.")


def describe_size(plan: Plan) -> str:
    """Return the size of the plan, such as `3 tasks in 2 runs`."""
    runs = pluralize(len(plan.runs), "run")
    return f"{pluralize(plan.task_count, 'task')} in {runs}" if plan.task_count else runs


def _blocking_reason(instances: Sequence[TaskInstance]) -> str | None:
    """Return why the first blocked task instance is waiting, or None if any is queued or running."""
    if any(instance.state in (TaskState.QUEUED, TaskState.RUNNING) for instance in instances):
        return None
    for instance in instances:
        if instance.state not in TERMINAL_STATES and instance.reason and instance.reason.code != ReasonCode.UPSTREAM:
            return f"task {formatting.task_name(instance)}: {instance.reason}"
    return None


def _planned_run_row(run: PlannedRun, max_tasks: int | None) -> output.Row:
    return {
        "dag_id": run.dag_id,
        "run_id": run.run_id,
        "logical_date": run.logical_date,
        "ds": run.ds,
        "partition_key": run.partition_key,
        "state": run.state or "new",
        "tasks": _task_names(run.tasks, max_tasks),
        "unblocked": _task_names(run.unblocked, max_tasks),
    }


def _task_names(tasks: Sequence[PlannedTask], limit: int | None) -> list[str]:
    names = [task_name(task) for task in tasks[:limit]]
    return names if len(names) == len(tasks) else [*names, f"and {len(tasks) - len(names):,} more"]
