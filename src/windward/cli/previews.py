"""Previews of the plan of a clear, mark, backfill or unpause."""

from collections.abc import Sequence

from windward.cli import output
from windward.model.plans import Plan, PlannedRun, PlannedTask
from windward.queries.formatting import pluralize, task_name

MAX_RUNS_SHOWN = 30
MAX_TASKS_SHOWN = 8
_COLUMNS = ("dag_id", "run_id", "ds", "state", "tasks", "unblocked")


def preview(plan: Plan, verb: str, fmt: str, *, dry_run: bool = True, yes: bool = False) -> bool:
    """Print the plan and, unless this is a dry run, ask for confirmation. Return whether to apply it."""
    if fmt == "table":
        rows = [_run_row(run, MAX_TASKS_SHOWN) for run in plan.runs[:MAX_RUNS_SHOWN]]
        output.print_rows(rows, fmt, _COLUMNS, if_empty="No runs are affected.")
        if len(plan.runs) > MAX_RUNS_SHOWN:
            output.note(f"... and {len(plan.runs) - MAX_RUNS_SHOWN:,} more runs; -o json lists them all.")
    else:
        output.print_rows([_run_row(run, None) for run in plan.runs], fmt, if_empty="No runs are affected.")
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


def _run_row(run: PlannedRun, max_tasks: int | None) -> output.Row:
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
