"""The verbs that clear and mark. Each shows its plan, and the scheduler carries out that plan or nothing."""

import re
from datetime import datetime
from typing import Any

import click

from windward.cli import home, options, output, previews
from windward.model.errors import NotFoundError, WindwardError
from windward.model.plans import Plan, Selection
from windward.model.states import RunState, TaskState
from windward.protocol.commands import ClearTaskInstances, MarkRuns, MarkTaskInstances
from windward.queries import lookups, plans
from windward.store import dags
from windward.store.db.database import Transaction

choosing_runs = options.together(
    click.option("-R", "--run", "--run-id", "named", multiple=True, help="A run id or a logical date. Repeatable."),
    click.option("-s", "--start-date", "start", type=options.DATE, help="No runs dated before this."),
    click.option("-e", "--end-date", "end", type=options.DATE, help="No runs dated after this."),
)
choosing_tasks = options.together(
    click.option("-t", "--task-regex", type=options.REGEX, help="The tasks whose ids have a match of this."),
    click.option("-T", "--task", "task_ids", multiple=True, help="A task's exact id. Repeatable."),
    click.option("--map-index", type=int, help="Only this instance of the mapped tasks that are named."),
    click.option("-u", "--upstream", is_flag=True, help="Also what leads to them."),
    click.option("-d", "--downstream", is_flag=True, help="Also what follows them."),
    click.option("-f", "--only-failed", is_flag=True, help="Only those that failed, or whose upstream did."),
    click.option("-r", "--only-running", is_flag=True, help="Only those that are running."),
)
previewing = options.together(options.dry_run, options.yes, options.form)


@click.command("clear", cls=options.Command)
@options.dag_id
@choosing_runs
@choosing_tasks
@previewing
@options.bundle
def clear_tasks(dag_id: str, dry_run: bool, yes: bool, form: str, **chosen: Any) -> None:
    """Run tasks again. Their earlier attempts and logs are kept.

    With no run or dates it takes every run, and with no tasks every task.
    """
    with home.opened() as here:
        here.dag(dag_id, fresh=True)
        with here.read() as tx:
            selection = _selection(tx, dag_id, **chosen)
            plan = plans.plan_clear(tx, selection)
        if previews.agreed(plan, "clear", form, dry_run=dry_run, yes=yes):
            _done(here, "Cleared", here.send(ClearTaskInstances(selection, plan.digest)))


@click.command("mark", cls=options.Command)
@options.dag_id
@click.argument("state", type=click.Choice(["success", "failed", "skipped"], case_sensitive=False))
@choosing_runs
@choosing_tasks
@previewing
def mark_tasks(dag_id: str, state: str, dry_run: bool, yes: bool, form: str, **chosen: Any) -> None:
    """Give tasks a state without running them. Running ones are stopped, and what a failure had blocked goes on."""
    with home.opened() as here:
        with here.read_about(dag_id) as tx:
            selection = _bounded(_selection(tx, dag_id, **chosen))
            plan = plans.plan_mark(tx, selection, TaskState(state))
        if previews.agreed(plan, "mark", form, dry_run=dry_run, yes=yes):
            _done(here, f"Marked {state}:", here.send(MarkTaskInstances(selection, TaskState(state), plan.digest)))


@click.command("mark", cls=options.Command)
@options.dag_id
@click.argument("state", type=click.Choice(["success", "failed", "queued"], case_sensitive=False))
@choosing_runs
@previewing
def mark_runs(dag_id: str, state: str, dry_run: bool, yes: bool, form: str, **chosen: Any) -> None:
    """End runs with a state, or with `queued` put them back in line."""
    with home.opened() as here:
        with here.read_about(dag_id) as tx:
            selection = _bounded(_selection(tx, dag_id, **chosen))
            plan = plans.plan_mark_runs(tx, selection, RunState(state))
        if previews.agreed(plan, "mark", form, dry_run=dry_run, yes=yes):
            _done(here, f"Marked {state}:", here.send(MarkRuns(selection, RunState(state), plan.digest)))


def tasks_matching(tx: Transaction, dag_id: str, pattern: re.Pattern[str]) -> list[str]:
    graph = dags.get_graph(tx, lookups.get_dag(tx, dag_id).graph)
    if found := [task.task_id for task in graph.tasks if pattern.search(task.task_id)]:
        return found
    raise NotFoundError(f"No task of DAG {dag_id!r} matches {pattern.pattern!r}. `windward tasks list` shows them.")


def _selection(
    tx: Transaction,
    dag_id: str,
    named: tuple[str, ...],
    start: datetime | None,
    end: datetime | None,
    task_regex: re.Pattern[str] | None = None,
    task_ids: tuple[str, ...] = (),
    map_index: int | None = None,
    **flags: Any,
) -> Selection:
    if named and (start or end):
        raise WindwardError("Give --run, or --start-date and --end-date, but not both.")
    tasks = [*task_ids, *(tasks_matching(tx, dag_id, task_regex) if task_regex else ())]
    if map_index is not None and not tasks:
        raise WindwardError("--map-index needs the task that it is of. Add --task.")
    return Selection(
        dag_id=dag_id,
        run_ids=[lookups.get_run(tx, dag_id, run, options.as_date(run)).run_id for run in named],
        start=start,
        end=end,
        tasks=[(task_id, map_index) for task_id in tasks] or None,
        **flags,
    )


def _bounded(selection: Selection) -> Selection:
    """A mark rewrites history, so it never takes all of it by default."""
    if not (selection.run_ids or selection.start or selection.end):
        raise WindwardError("Say which runs to mark, with --run, or with --start-date and --end-date.")
    return selection


def _done(here: home.Home, what: str, plan: Plan) -> None:
    output.note(f"{what} {previews.size(plan)}.")
    with here.read() as tx:
        touched = [lookups.get_run(tx, run.dag_id, run.run_id) for run in plan.runs]
        paused = {run.dag_id for run in touched if not run.ended_at and lookups.get_dag(tx, run.dag_id).paused}
    for dag_id in sorted(paused):
        output.note(f"The DAG is paused, so its runs wait for `windward dags unpause {dag_id}`.")
    here.note_if_stalled(touched)
