"""`windward tasks clear`, `tasks mark` and `dags mark`.

Each command shows its plan first. The scheduler applies the command only if its plan is still the same.
"""

import re
from datetime import datetime
from typing import Any

import click

from windward.cli import options, output, views
from windward.cli.home import NO_SERVER, Home, get_run, open_home
from windward.model.errors import NotFoundError, WindwardError
from windward.model.plans import Plan, Selection
from windward.model.states import RunState, TaskState
from windward.protocol.commands import ClearTaskInstances, MarkRuns, MarkTaskInstances
from windward.queries import lookups, plans
from windward.queries.formatting import pluralize
from windward.store import dags
from windward.store.db.database import Transaction

run_filters = options.combine(
    click.option("-R", "--run", "--run-id", "run_refs", multiple=True, help="A run id or a logical date. Repeatable."),
    options.date_range,
)
task_filters = options.combine(
    click.option("-t", "--task-regex", type=options.REGEX, help="Select the tasks whose ids match this pattern."),
    click.option("-T", "--task", "task_ids", multiple=True, help="Select a task by its exact id. Repeatable."),
    options.instance_index("Only this index of the selected mapped tasks.", "Only this iteration of a loop's tasks."),
    click.option("-u", "--upstream", is_flag=True, help="Include upstream tasks."),
    click.option("-d", "--downstream", is_flag=True, help="Include downstream tasks."),
    click.option("-f", "--only-failed", is_flag=True, help="Only tasks that are failed or upstream_failed."),
    click.option("-r", "--only-running", is_flag=True, help="Only tasks that are running."),
)
preview_options = options.combine(options.dry_run, options.yes, options.output)


@click.command("clear", cls=options.Command)
@options.dag_id
@run_filters
@task_filters
@click.option("-x", "--exclude-subdags", is_flag=True, help="Do not clear the SubDAGs of the selected tasks.")
@click.option("-X", "--exclude-parentdag", is_flag=True, help="For a SubDAG, do not clear the task that runs it.")
@preview_options
@options.bundle
def clear_tasks(dag_id: str, dry_run: bool, yes: bool, fmt: str, **filters: Any) -> None:
    """Clear task instances, so that they run again. Their earlier attempts and logs are kept.

    Without a run or dates, all runs are selected. Without a task filter, all tasks are.
    """
    with open_home() as home:
        home.get_dag(dag_id, fresh=True)
        with home.read() as tx:
            selection = _select(tx, dag_id, **filters)
            plan = plans.plan_clear(tx, selection)
        if views.preview(plan, "clear", fmt, dry_run=dry_run, yes=yes):
            _report(home, "Cleared", home.send(ClearTaskInstances(selection, plan.digest)))


@click.command("mark", cls=options.Command)
@options.dag_id
@click.argument("state", type=click.Choice(["success", "failed", "skipped"], case_sensitive=False))
@run_filters
@task_filters
@preview_options
def mark_tasks(dag_id: str, state: str, dry_run: bool, yes: bool, fmt: str, **filters: Any) -> None:
    """Set the state of task instances without running them.

    Running tasks are stopped. Downstream tasks that a failure had blocked can then run.
    """
    with open_home() as home:
        with home.read(dag_id) as tx:
            selection = _select_to_mark(tx, dag_id, **filters)
            plan = plans.plan_mark(tx, selection, TaskState(state))
        if views.preview(plan, "mark", fmt, dry_run=dry_run, yes=yes):
            _report(home, f"Marked {state}:", home.send(MarkTaskInstances(selection, TaskState(state), plan.digest)))


@click.command("mark", cls=options.Command)
@options.dag_id
@click.argument("state", type=click.Choice(["success", "failed", "queued"], case_sensitive=False))
@run_filters
@preview_options
def mark_runs(dag_id: str, state: str, dry_run: bool, yes: bool, fmt: str, **filters: Any) -> None:
    """Set runs to success or failed, or queue them again."""
    with open_home() as home:
        with home.read(dag_id) as tx:
            selection = _select_to_mark(tx, dag_id, **filters)
            plan = plans.plan_mark_runs(tx, selection, RunState(state))
        if views.preview(plan, "mark", fmt, dry_run=dry_run, yes=yes):
            _report(home, f"Marked {state}:", home.send(MarkRuns(selection, RunState(state), plan.digest)))


def matching_task_ids(tx: Transaction, dag_id: str, pattern: re.Pattern[str] | None) -> list[str]:
    """Return the ids of the tasks that `--task-regex` matches, or an empty list if it was not given."""
    if pattern is None:
        return []
    graph = dags.get_graph(tx, lookups.get_dag(tx, dag_id).graph)
    if task_ids := [task.task_id for task in graph.tasks if pattern.search(task.task_id)]:
        return task_ids
    raise NotFoundError(f"No task of DAG {dag_id!r} matches {pattern.pattern!r}. `windward tasks list` shows them.")


def _select(
    tx: Transaction,
    dag_id: str,
    run_refs: tuple[str, ...],
    start: datetime | None,
    end: datetime | None,
    task_regex: re.Pattern[str] | None = None,
    task_ids: tuple[str, ...] = (),
    map_index: int | None = None,
    **flags: Any,
) -> Selection:
    if run_refs and (start or end):
        raise WindwardError("Give --run, or --start-date and --end-date, but not both.")
    tasks = [(task_id, map_index) for task_id in (*task_ids, *matching_task_ids(tx, dag_id, task_regex))]
    if map_index is not None and not tasks:
        raise WindwardError("--map-index and --iteration need a task. Add --task.")
    run_ids = [get_run(tx, dag_id, run_ref).run_id for run_ref in run_refs]
    return Selection(dag_id=dag_id, run_ids=run_ids, start=start, end=end, tasks=tasks or None, **flags)


def _select_to_mark(tx: Transaction, dag_id: str, **filters: Any) -> Selection:
    """Return the selection for a mark. A mark overwrites history, so it does not default to all runs."""
    selection = _select(tx, dag_id, **filters)
    if not (selection.run_ids or selection.start or selection.end):
        raise WindwardError("Select the runs to mark, with --run, or with --start-date and --end-date.")
    return selection


def _report(home: Home, action: str, plan: Plan) -> None:
    """Print what was done, and anything that keeps the affected runs from continuing."""
    output.note(f"{action} {views.describe_size(plan)}.")
    for reason, count in plan.skip_reasons.items():
        output.note(f"{pluralize(count, 'run')} stayed unchanged, since {reason}.")
    with home.read() as tx:
        runs = [lookups.get_run(tx, run.dag_id, run.run_id) for run in plan.runs]
        paused = {run.dag_id for run in runs if not run.ended_at and lookups.get_dag(tx, run.dag_id).paused}
    for dag_id in sorted(paused):
        output.note(f"The DAG is paused, so its runs wait for `windward dags unpause {dag_id}`.")
    if home.lacks_server_for(runs):
        output.note(NO_SERVER)
