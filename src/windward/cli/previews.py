"""Shows what a command would touch, and asks before it does."""

import sys
from collections.abc import Sequence

import click

from windward.cli import output
from windward.cli.output import Row
from windward.model.errors import WindwardError
from windward.model.plans import Plan, PlannedRun, PlannedTask
from windward.queries import formatting

MAX_RUNS_SHOWN = 30
MAX_TASKS_SHOWN = 8


def show(plan: Plan, form: str) -> None:
    if form == "table":
        listed = [_row(run, MAX_TASKS_SHOWN) for run in plan.runs[:MAX_RUNS_SHOWN]]
        output.show(
            listed, form, ("dag_id", "run_id", "ds", "state", "tasks", "unblocked"), if_empty="It touches no runs."
        )
        if len(plan.runs) > MAX_RUNS_SHOWN:
            output.note(f"... and {len(plan.runs) - MAX_RUNS_SHOWN:,} more runs; -o json lists them all.")
    else:
        output.show([_row(run, None) for run in plan.runs], form, if_empty="It touches no runs.")
    tell_of_effects(plan)


def tell_of_effects(plan: Plan) -> None:
    if plan.truncated:
        output.note(f"More runs are due than these {len(plan.runs):,}.")
    for why, count in plan.skip_reasons.items():
        output.note(f"Left alone: {formatting.pluralize(count, 'date')} ({why}).")
    if plan.conf_replaced:
        output.note(f"This replaces the conf of {formatting.pluralize(plan.conf_replaced, 'run')}.")
    if plan.conf_kept:
        output.note(
            f"This keeps the earlier conf of {formatting.pluralize(plan.conf_kept, 'run')}. Give --conf to replace it."
        )
    if plan.consumers:
        output.note(f"These tasks update assets that can start: {', '.join(plan.consumers)}.")


def agreed(plan: Plan, verb: str, form: str, *, dry_run: bool, yes: bool) -> bool:
    """Show the plan, and say whether to go ahead."""
    show(plan, form)
    if dry_run or not plan.runs:
        output.note(f"This would {verb} {size(plan)}. Nothing was changed." if plan.runs else "Nothing was changed.")
        return False
    confirm(verb, size(plan), yes=yes)
    return True


def confirm(verb: str, what: str, *, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise WindwardError(f"Nothing was changed, since there is no terminal to ask. Add --yes to {verb} {what}.")
    click.confirm(f"{verb.capitalize()} {what}?", abort=True, err=True)


def size(plan: Plan) -> str:
    in_runs = formatting.pluralize(len(plan.runs), "run")
    return f"{formatting.pluralize(plan.task_count, 'task')} in {in_runs}" if plan.task_count else in_runs


def _row(run: PlannedRun, most: int | None) -> Row:
    return {
        "dag_id": run.dag_id,
        "run_id": run.run_id,
        "logical_date": run.logical_date,
        "ds": run.ds,
        "partition_key": run.partition_key,
        "state": run.state or "new",
        "tasks": _names(run.tasks, most),
        "unblocked": _names(run.unblocked, most),
    }


def _names(tasks: Sequence[PlannedTask], most: int | None) -> list[str]:
    names = [formatting.task_name(task) for task in tasks[:most]]
    return names if len(names) == len(tasks) else [*names, f"and {len(tasks) - len(names):,} more"]
