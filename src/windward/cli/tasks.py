"""List and test tasks, and see their states and logs."""

import contextlib
import os
import sys
from datetime import datetime
from typing import Annotated

import typer

from windward.cli import options, output
from windward.cli.options import Bundle, DagId, Format, MapIndex, Output, Subdir, TaskId, Verbose
from windward.model.errors import NotFoundError, WindwardError
from windward.model.spec import GraphSpec

app = typer.Typer()

RunOrDate = Annotated[
    str | None, typer.Argument(metavar="[RUN]", help="A run id or a logical date; by default, the latest.")
]


@app.command("list")
def list_tasks(
    dag_id: DagId,
    tree: Annotated[bool, typer.Option("-t", "--tree", help="Show what follows what.")] = False,
    subdir: Subdir = None,
    format: Annotated[Format | None, typer.Option("-o", "--output", help="Give details in this form.")] = None,
    _bundle: Bundle = None,
    _verbose: Verbose = False,
) -> None:
    """List a DAG's tasks, one id a line."""
    from windward.cli import home
    from windward.store import code

    with home.opened(subdir) as here:
        dag = here.dag(dag_id, fresh=True)
        with here.read() as tx:
            graph = code.get_graph(tx, dag.graph)
    if format:
        fields = ("task_id", "operator", "upstream", "trigger_rule", "retries", "pool")
        output.show([{name: getattr(task, name) for name in fields} for task in graph.tasks], format)
    elif graph.tasks:
        print("\n".join(_tree(graph) if tree else sorted(task.task_id for task in graph.tasks)))
    if dag.problem:
        output.note(f"These are the tasks that it last had: {dag.problem}.")


@app.command()
def states_for_dag_run(
    dag_id: DagId, run: RunOrDate = None, format: Output = Format.TABLE, _verbose: Verbose = False
) -> None:
    """Show each task of a run: its state, and why it waits or failed."""
    from windward.cli import home, rows
    from windward.scheduler import queries

    with home.opened() as here, here.read() as tx:
        found = queries.run(tx, dag_id, run, _as_date(run))
        tasks = [rows.of_task(found, *each) for each in queries.tasks_with_attempts(tx, found)]
    output.show(
        tasks, format, rows.TASK_COLUMNS, if_empty=f"The run has no tasks: {found.reason or 'nor has its DAG'}."
    )


@app.command()
def logs(
    dag_id: DagId,
    task_id: TaskId,
    run: RunOrDate = None,
    try_number: Annotated[int | None, typer.Option("-n", "--try-number", "--try", help="By default, the last.")] = None,
    map_index: MapIndex = -1,
    _verbose: Verbose = False,
) -> None:
    """Print the log of an attempt."""
    from windward.cli import home
    from windward.logs.files import read_log
    from windward.scheduler import queries
    from windward.store import runs

    with home.opened() as here, here.read() as tx:
        latest = runs.latest_run_that_tried(tx, dag_id, task_id) if run is None else None
        found = latest or queries.run(tx, dag_id, run, _as_date(run))
        attempt = queries.attempt(tx, found, task_id, map_index, try_number)
    output.note(f"{dag_id}.{task_id}, run {found.run_id}, try {attempt.try_number}: {attempt.state}")
    path = here.settings.log_folder / attempt.log
    try:
        sys.stdout.writelines(read_log(path))
    except FileNotFoundError:
        raise NotFoundError(f"The log {path} is not there. It was deleted, or the log folder has changed.") from None


@app.command("test")
def try_task(
    dag_id: DagId,
    task_id: TaskId,
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A date, or a run whose XComs it may pull.")
    ] = None,
    params: Annotated[str | None, typer.Option("-t", "--task-params", help="A JSON object of params.")] = None,
    env_vars: Annotated[str | None, typer.Option(help="A JSON object of environment variables.")] = None,
    dry_run: Annotated[bool, typer.Option("-n", "--dry-run", help="Only render its templates.")] = False,
    post_mortem: Annotated[bool, typer.Option("-m", "--post-mortem", help="Open pdb if it fails.")] = False,
    subdir: Subdir = None,
    _bundle: Bundle = None,
    _verbose: Verbose = False,
) -> None:
    """Run one task, here, whatever it waits for, and record nothing. The exit status is 1 if it fails."""
    from windward.cli import home, locating
    from windward.scheduler import queries

    given = options.json_object(params, "--task-params")
    os.environ.update({name: str(value) for name, value in options.json_object(env_vars, "--env-vars").items()})
    dag, earlier = locating.dag_to_test(dag_id, subdir), None
    if run:
        with home.opened() as here, here.read() as tx, contextlib.suppress(NotFoundError):
            earlier = queries.run(tx, dag_id, run, _as_date(run))
    date = None if earlier else options.moment(run)

    from windward.testing.commands import test_task

    passed = test_task(
        dag.path,
        dag.spec.dialect,
        dag_id,
        task_id,
        date,
        earlier,
        params=given,
        dry_run=dry_run,
        post_mortem=post_mortem,
    )
    raise typer.Exit(0 if passed else 1)


def _as_date(run: str | None) -> datetime | None:
    with contextlib.suppress(WindwardError):
        return options.moment(run)
    return None


def _tree(graph: GraphSpec) -> list[str]:
    """A task that several lead to is opened only once, or a mesh would print without end."""
    children: dict[str, list[str]] = {task.task_id: [] for task in graph.tasks}
    for task in graph.tasks:
        for parent in task.upstream:
            children[parent].append(task.task_id)
    lines, seen = [], set()
    stack = [(task.task_id, 0) for task in reversed(graph.tasks) if not task.upstream]
    while stack:
        task_id, depth = stack.pop()
        lines.append("    " * depth + task_id + " ..." * (task_id in seen and bool(children[task_id])))
        if task_id not in seen:
            seen.add(task_id)
            stack += [(child, depth + 1) for child in reversed(children[task_id])]
    return lines
