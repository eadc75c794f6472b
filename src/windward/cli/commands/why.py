"""Why something is not running, or failed."""

import shlex

import click

from windward.cli import failures, home, options, output
from windward.cli.output import Row
from windward.model.errors import NotFoundError, suggestion
from windward.model.records import UNMAPPED, Run
from windward.queries import formatting, lookups, why
from windward.store import dags, runs
from windward.store.db.database import Transaction

MAX_ITEMS = 5


@click.command("why", cls=options.Command)
@options.dag_id
@click.argument("task_id", metavar="[TASK]", required=False)
@click.argument("run", required=False)
@click.option("--map-index", type=int, help="By default, the instance that best explains the task's state.")
@options.form
def command(dag_id: str, task_id: str | None, run: str | None, map_index: int | None, form: str) -> None:
    """Say why a DAG, a run or a task is not running, or why it failed.

    RUN is a run id or a logical date, and may stand without TASK. By default it is the latest.
    """
    with home.opened() as here, here.read_about(dag_id) as tx:
        server_is_up = here.server_is_up
        if task_id is None:
            causes = why.explain_dag(tx, dag_id, server_is_up=server_is_up)
        elif run is None and (meant := _run_meant_by(tx, dag_id, task_id)):
            causes = why.explain_run(tx, meant, server_is_up=server_is_up)
        elif run is None and not runs.list_runs(tx, dag_id, limit=1):
            causes = why.explain_dag(tx, dag_id, server_is_up=server_is_up)
        else:
            found = lookups.get_run(tx, dag_id, run, options.as_date(run))
            causes = why.explain_task(tx, found, task_id, map_index, server_is_up=server_is_up)
    if form != "table":
        output.show([_row(cause) for cause in causes], form)
        return
    for before, cause in zip([None, *causes], causes, strict=False):
        _tell(cause, before)


def _run_meant_by(tx: Transaction, dag_id: str, word: str) -> Run | None:
    """None if it is a task's id."""
    graphs = {lookups.get_dag(tx, dag_id).graph, *(run.graph for run in runs.list_runs(tx, dag_id, limit=1))}
    task_ids = {task.task_id for graph in graphs for task in dags.get_graph(tx, graph).tasks}
    if word in task_ids:
        return None
    if (date := options.as_date(word)) or runs.by_run_id(tx, dag_id, word):
        return lookups.get_run(tx, dag_id, word, date)
    raise NotFoundError(f"DAG {dag_id!r} has no task or run {word!r}. {suggestion(word, task_ids)}".strip())


def _tell(cause: why.Cause, before: why.Cause | None) -> None:
    """The DAG and the run are named only where they change."""
    same_run = before is not None and (before.dag_id, before.run_id) == (cause.dag_id, cause.run_id)
    place = "" if same_run else " ".join(filter(None, (cause.dag_id, cause.run_id)))
    subject = " ".join(filter(None, (place, formatting.task_name(cause.task) if cause.task else "")))
    state = "waiting" if cause.state == "none" else cause.state
    output.say(
        (f"{subject}  " * bool(subject), "bold"),
        (state, output.COLOURS.get(state, "")),
        ": " * bool(state and cause.text) + cause.text,
    )
    for item in cause.items[:MAX_ITEMS]:
        output.say("  ", item)
    if len(cause.items) > MAX_ITEMS:
        output.say(f"  and {len(cause.items) - MAX_ITEMS:,} more")
    if cause.failure:
        failures.show(cause.failure, "  ")
    if cause.advice:
        output.say("  ", (f"windward {shlex.join(cause.advice)}", "dim"))


def _row(cause: why.Cause) -> Row:
    task = cause.task
    return {
        "dag_id": cause.dag_id,
        "run_id": cause.run_id,
        "task_id": task and task.task_id,
        "map_index": task.map_index if task and task.map_index != UNMAPPED else None,
        "state": cause.state or None,
        "reason": str(cause.reason or cause.text),
        "failure": cause.failure and str(cause.failure),
        "items": list(map(str, cause.items)),
        "command": f"windward {shlex.join(cause.advice)}" if cause.advice else None,
    }
