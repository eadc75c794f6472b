import contextlib
import getpass
import json
import os
import sys
from pathlib import Path
from typing import Any

import click
import msgspec

from windward.cli import find_dag, graphs, home, options, output, rows
from windward.cli.commands import clear_and_mark
from windward.logs.reader import read_log
from windward.model.errors import NotFoundError, WindwardError
from windward.model.states import TaskState
from windward.protocol.commands import RespondToApproval
from windward.queries import lookups, why
from windward.queries.log_reader import LogReader
from windward.store import dags, runs

command = options.Group("tasks", help="List, clear, mark and test tasks, and see their states and logs.")
command.add_command(clear_and_mark.clear_tasks)
command.add_command(clear_and_mark.mark_tasks)

run_or_date = click.argument("run", required=False)


@command.command("list")
@options.dag_id
@click.option("-t", "--tree", is_flag=True, help="Show what follows what.")
@click.option("-o", "--output", "form", type=options.FORMS, help="Give details in this form.")
@options.subdir
@options.bundle
def list_tasks(dag_id: str, tree: bool, form: str | None, subdir: Path | None) -> None:
    """List a DAG's tasks, one id a line."""
    with home.opened(subdir) as here:
        dag = here.dag(dag_id, fresh=True)
        with here.read() as tx:
            graph = dags.get_graph(tx, dag.graph)
    if form:
        fields = ("task_id", "operator", "upstream", "trigger_rule", "retries", "pool")
        output.show([{name: getattr(task, name) for name in fields} for task in graph.tasks], form)
    elif graph.tasks:
        print("\n".join(graphs.tree(graph) if tree else sorted(task.task_id for task in graph.tasks)))
    if dag.problem:
        output.note(f"These are the tasks that it last had: {dag.problem}.")


@command.command()
@options.dag_id
@run_or_date
@options.form
def states_for_dag_run(dag_id: str, run: str | None, form: str) -> None:
    """Show each task of a run: its state, and why it waits or failed.

    RUN is a run id or a logical date; by default, the latest run.
    """
    with home.opened() as here, here.read_about(dag_id) as tx:
        found = lookups.get_run(tx, dag_id, run, options.as_date(run))
        stored = lookups.instances_with_attempts(tx, found)
        named = why.with_blocking_upstream(tx, found, [task for task, _ in stored])
        tasks = [
            rows.of_task(found, task, attempts, why.describe_external_wait(tx, found, task))
            for task, (_, attempts) in zip(named, stored, strict=True)
        ]
    if_empty = f"The run has no tasks: {found.reason or 'nor has its DAG'}."
    output.show(tasks, form, rows.TASK_COLUMNS, spare=rows.SPARE_COLUMNS, if_empty=if_empty)
    here.note_if_stalled([found])


@command.command()
@options.dag_id
@options.task_id
@run_or_date
@click.option("-n", "--try-number", "--try", type=int, help="By default, the last.")
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the attempt ends.")
@options.map_index
def logs(dag_id: str, task_id: str, run: str | None, try_number: int | None, follow: bool, map_index: int) -> None:
    """Print the log of an attempt.

    RUN is a run id or a logical date; by default, the latest run in which the task has run.
    """
    with home.opened() as here, here.read_about(dag_id) as tx:
        latest = runs.latest_run_that_tried(tx, dag_id, task_id) if run is None else None
        found = latest or lookups.get_run(tx, dag_id, run, options.as_date(run))
        attempt = lookups.get_attempt(tx, found, task_id, map_index, try_number)
    output.note(f"{dag_id}.{task_id}, run {found.run_id}, try {attempt.try_number}: {attempt.state}")
    log = LogReader(here.store, here.settings, attempt.log)

    def is_over() -> bool:
        with here.read() as tx:
            ended = lookups.get_attempt(tx, found, task_id, map_index, attempt.try_number).ended_at
        return bool(ended) or not here.server_is_up

    follows = follow and not attempt.ended_at
    if not follows and not log.exists():
        if log.must_exist:
            raise NotFoundError(f"The log {here.settings.log_folder / attempt.log} is not there. It was deleted.")
        output.note("The task has written nothing, or has written it to a file that is not on this machine.")
    for text in read_log(log, is_over) if follows else read_log(log):
        print(text, end="", flush=follow)


@command.command()
@options.dag_id
@options.task_id
@run_or_date
@options.map_index
def state(dag_id: str, task_id: str, run: str | None, map_index: int) -> None:
    """Print a task's state in a run, by default the latest."""
    with home.opened() as here, here.read_about(dag_id) as tx:
        task, _ = lookups.get_instance(tx, lookups.get_run(tx, dag_id, run, options.as_date(run)), task_id, map_index)
    print(None if task.state is TaskState.NONE else task.state)


@command.command()
@options.dag_id
@options.task_id
@run_or_date
@options.map_index
@options.subdir
@options.bundle
@click.option(
    "-o", "--output", "form", type=click.Choice(["plain", "json"]), default="plain", help="JSON has the templates too."
)
@click.pass_context
def render(context: click.Context, /, form: str, **given: Any) -> None:
    """Print a task's templated fields as they come out for a date or a run."""
    fields: dict[str, Any] | None = {} if form == "json" else None
    with output.aside() if fields is not None else contextlib.nullcontext():
        context.invoke(try_task, **given, dry_run=True, post_mortem=False, params={}, env_vars={}, fields=fields)
    if fields is not None:
        print(msgspec.json.encode(fields).decode())


@command.command()
@options.form
def questions(form: str) -> None:
    """List the tasks that wait for a person's answer."""
    with home.opened() as here, here.read() as tx:
        found = [rows.of_question(*each) for each in lookups.open_questions(tx)]
    output.show(found, form, rows.QUESTION_COLUMNS, if_empty="No task is waiting for an answer.")


@command.command()
@options.dag_id
@options.task_id
@click.argument("run")
@click.argument("chosen", metavar="OPTION...", nargs=-1, required=True)
@click.option("-p", "--params", type=options.JSON, default="{}", help="A JSON object of the values that it asks for.")
@click.option("-q", "--question", "question_id", help="Its id, from `tasks questions`. Any other is left unanswered.")
@click.option("--user", default=getpass.getuser, help="Who answers. By default, you.")
@options.map_index
def respond(
    dag_id: str,
    task_id: str,
    run: str,
    chosen: tuple[str, ...],
    params: dict[str, Any],
    question_id: str | None,
    user: str,
    map_index: int,
) -> None:
    """Answer a task that waits for a person."""
    with home.opened() as here:
        with here.read() as tx:
            run_id = lookups.get_run(tx, dag_id, run, options.as_date(run)).run_id
        values = json.dumps(params).encode()
        here.send(
            RespondToApproval(
                dag_id=dag_id,
                run_id=run_id,
                task_id=task_id,
                map_index=map_index,
                question_id=question_id,
                options=[*chosen],
                params=values,
                user=user,
            )
        )
    print(f"Task {task_id} goes on with: {', '.join(chosen)}")


@command.command("test")
@options.dag_id
@options.task_id
@run_or_date
@click.option("-t", "--task-params", "params", type=options.JSON, default="{}", help="A JSON object of params.")
@click.option("--env-vars", type=options.JSON, default="{}", help="A JSON object of environment variables.")
@click.option("-n", "--dry-run", is_flag=True, help="Only render its templates.")
@click.option("-m", "--post-mortem", is_flag=True, help="Open pdb if it fails.")
@options.map_index
@options.subdir
@options.bundle
def try_task(
    dag_id: str, task_id: str, run: str | None, env_vars: dict[str, Any], subdir: Path | None, **how: Any
) -> None:
    """Run one task, here, whatever it waits for, and record nothing.

    RUN is a logical date, or a run whose XComs the task may pull. The exit status is 1 if it fails.
    """
    try:
        os.environ.update({name: str(value) for name, value in env_vars.items()})
    except (ValueError, OSError):
        raise WindwardError("--env-vars: a name cannot be empty or hold '=', and nothing can hold a NUL.") from None
    dag, earlier = find_dag.dag_to_test(dag_id, subdir), None
    if run:
        with home.opened() as here, here.read() as tx, contextlib.suppress(NotFoundError):
            earlier = lookups.get_run(tx, dag_id, run, options.as_date(run))
    date = options.moment(run) if run and not earlier else None

    from windward.testing import dag_test  # It brings in the SDK, which no other verb needs.

    if not dag_test.run_task_test(dag, task_id, date, earlier, **how):
        sys.exit(1)
