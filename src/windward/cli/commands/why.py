"""`windward why`: explain why a DAG, a run or a task is not running, or why it failed."""

import shlex

import click

from windward.cli import options, output
from windward.cli.home import get_run, open_home
from windward.model.errors import NotFoundError, suggestion
from windward.model.records import Run
from windward.queries import formatting, lookups, why
from windward.queries.formatting import position_fields
from windward.store import dags, runs
from windward.store.db.database import Transaction

MAX_ITEMS_SHOWN = 5


@click.command("why", cls=options.Command)
@options.dag_id
@click.argument("task_id", metavar="[TASK]", required=False)
@options.run
@options.instance_index("Default: the instance that best explains the task's state.", "For a task in a loop.")
@options.output
def explain(dag_id: str, task_id: str | None, run_ref: str | None, map_index: int | None, fmt: str) -> None:
    """Explain why a DAG, a run or a task is not running, or why it failed.

    RUN is a run id or a logical date, and defaults to the latest run. It can also be given without TASK.
    """
    with open_home() as home, home.read(dag_id) as tx:
        server_is_up = home.server_is_up
        if task_id is None:
            causes = why.explain_dag(tx, dag_id, server_is_up=server_is_up)
        elif run_ref is None and (run := _run_in_place_of_task(tx, dag_id, task_id)):
            causes = why.explain_run(tx, run, server_is_up=server_is_up)
        elif run_ref is None and not runs.list_runs(tx, dag_id, limit=1):
            causes = why.explain_dag(tx, dag_id, server_is_up=server_is_up)
        else:
            causes = why.explain_task(tx, get_run(tx, dag_id, run_ref), task_id, map_index, server_is_up=server_is_up)
    if fmt != "table":
        output.print_rows([_cause_row(cause) for cause in causes], fmt)
        return
    for previous, cause in zip([None, *causes], causes, strict=False):
        _print_cause(cause, previous)


def _run_in_place_of_task(tx: Transaction, dag_id: str, argument: str) -> Run | None:
    """Return the run that the TASK argument names, or None if it does name a task."""
    graphs = {lookups.get_dag(tx, dag_id).graph, *(run.graph for run in runs.list_runs(tx, dag_id, limit=1))}
    task_ids = {task.task_id for graph in graphs for task in dags.get_graph(tx, graph).tasks}
    if argument in task_ids:
        return None
    if options.date_or_none(argument) or runs.by_run_id(tx, dag_id, argument):
        return get_run(tx, dag_id, argument)
    raise NotFoundError(f"DAG {dag_id!r} has no task or run {argument!r}. {suggestion(argument, task_ids)}".strip())


def _print_cause(cause: why.Cause, previous: why.Cause | None) -> None:
    """Print one step of an explanation. The DAG and the run are named only if they differ from the previous step's."""
    same_run = previous is not None and (previous.dag_id, previous.run_id) == (cause.dag_id, cause.run_id)
    names = [] if same_run else [cause.dag_id, cause.run_id]
    if cause.task:
        names.append(formatting.task_name(cause.task))
    subject = " ".join(filter(None, names))
    state = "waiting" if cause.state == "none" else cause.state
    output.print_line(
        (f"{subject}  " if subject else "", "bold"),
        (state, output.STATE_COLOURS.get(state, "")),
        f": {cause.text}" if state and cause.text else cause.text,
    )
    for item in cause.items[:MAX_ITEMS_SHOWN]:
        output.print_line("  ", item)
    if len(cause.items) > MAX_ITEMS_SHOWN:
        output.print_line(f"  and {len(cause.items) - MAX_ITEMS_SHOWN:,} more")
    if cause.failure:
        output.print_failure(cause.failure, "  ")
    if cause.advice:
        output.print_line("  ", (f"windward {shlex.join(cause.advice)}", "dim"))


def _cause_row(cause: why.Cause) -> output.Row:
    task = cause.task
    return {
        "dag_id": cause.dag_id,
        "run_id": cause.run_id,
        "task_id": task and task.task_id,
        **position_fields(task),
        "state": cause.state or None,
        "reason": str(cause.reason or cause.text),
        "failure": cause.failure and str(cause.failure),
        "items": list(map(str, cause.items)),
        "command": f"windward {shlex.join(cause.advice)}" if cause.advice else None,
    }
