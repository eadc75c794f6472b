"""`windward tasks`, and `windward state-store` for the state that tasks keep."""

import contextlib
import getpass
import json
import os
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click
import msgspec

from windward.cli import options, output, views
from windward.cli.commands import clear_and_mark
from windward.cli.home import NO_SERVER, find_dag_to_test, get_run, open_home, send
from windward.logs.reader import read_log
from windward.model.errors import NotFoundError, WindwardError
from windward.model.records import Attempt, Run, TaskInstance, Wait
from windward.model.spec import GraphSpec
from windward.model.states import TaskState
from windward.model.waits import QuestionWait
from windward.protocol.commands import AnswerQuestion, DropExpiredState
from windward.queries import formatting, lookups, why
from windward.queries.formatting import pluralize
from windward.queries.log_reader import LogReader
from windward.store import runs, state_stores

_COLUMNS = (
    "task_id",
    "iteration",
    "map_index",
    "rendered_map_index",
    "state",
    "try_number",
    "start_date",
    "duration",
    "reason",
)
_QUESTION_COLUMNS = (
    "dag_id",
    "task_id",
    "iteration",
    "map_index",
    "run_id",
    "question_id",
    "subject",
    "options",
    "params",
)

group = options.Group("tasks", help="List, clear, mark and test tasks, and show their states and logs.")
group.add_command(clear_and_mark.clear_tasks)
group.add_command(clear_and_mark.mark_tasks)

state_store = options.Group("state-store", help="Clean up the state that tasks keep between attempts.")
instance_arguments = options.combine(options.dag_id, options.task_id, options.run, options.map_index)


@group.command("list")
@options.dag_id
@click.option("-t", "--tree", is_flag=True, help="Show the dependencies as a tree.")
@click.option("-o", "--output", "fmt", type=options.FORMATS, help="Show details, in this format.")
@options.subdir
@options.bundle
def list_tasks(dag_id: str, tree: bool, fmt: str | None, subdir: Path | None) -> None:
    """List the ids of a DAG's tasks, one per line."""
    with open_home(subdir) as home:
        dag = home.get_dag(dag_id, fresh=True)
        graph = home.get_graph(dag.graph)
    if fmt:
        fields = ("task_id", "operator", "upstream", "trigger_rule", "retries", "pool")
        output.print_rows([{name: getattr(task, name) for name in fields} for task in graph.tasks], fmt)
    elif graph.tasks:
        print("\n".join(_tree_lines(graph) if tree else sorted(task.task_id for task in graph.tasks)))
    if dag.problem:
        output.note(f"These tasks are from the last successful parse: {dag.problem}.")


def _tree_lines(graph: GraphSpec) -> list[str]:
    """Return the graph as an indented tree. Each task is expanded once, or a dense graph would grow exponentially."""
    downstream: dict[str, list[str]] = {task.task_id: [] for task in graph.tasks}
    for task in graph.tasks:
        for upstream in task.upstream:
            downstream[upstream].append(task.task_id)
    lines, seen = [], set()
    stack = [(task.task_id, 0) for task in reversed(graph.tasks) if not task.upstream]
    while stack:
        task_id, depth = stack.pop()
        suffix = " ..." if task_id in seen and downstream[task_id] else ""
        lines.append("    " * depth + task_id + suffix)
        if task_id not in seen:
            seen.add(task_id)
            stack += [(child, depth + 1) for child in reversed(downstream[task_id])]
    return lines


@group.command()
@options.dag_id
@options.run
@options.output
def states_for_dag_run(dag_id: str, run_ref: str | None, fmt: str) -> None:
    """List the task instances of a run, with their states and why they are waiting or failed.

    RUN is a run id or a logical date, and defaults to the latest run.
    """
    with open_home() as home, home.read(dag_id) as tx:
        run = get_run(tx, dag_id, run_ref)
        stored = lookups.instances_with_attempts(tx, run)
        instances = why.with_blocking_upstream(tx, run, [instance for instance, _ in stored])
        listed = [
            _instance_row(run, instance, attempts, why.describe_external_wait(tx, run, instance))
            for instance, (_, attempts) in zip(instances, stored, strict=True)
        ]
        is_waiting = home.lacks_server_for([run])
    if_empty = f"The run has no tasks: {run.reason or 'its DAG has none'}."
    output.print_rows(listed, fmt, _COLUMNS, optional=views.OPTIONAL_COLUMNS, if_empty=if_empty)
    if is_waiting:
        output.note(NO_SERVER)


def _instance_row(run: Run, instance: TaskInstance, attempts: list[Attempt], external_wait: str) -> output.Row:
    has_failed = instance.state in (TaskState.FAILED, TaskState.UP_FOR_RETRY)
    failure = attempts[-1].failure if attempts and has_failed else None
    return {
        "dag_id": run.dag_id,
        "run_id": run.run_id,
        "logical_date": run.logical_date,
        "execution_date": run.logical_date,
        "task_id": instance.task_id,
        **formatting.position_fields(instance),
        "state": None if instance.state is TaskState.NONE else instance.state,
        "rendered_map_index": instance.label,
        "try_number": instance.try_number,
        "start_date": instance.started_at,
        "end_date": instance.ended_at,
        "duration": formatting.duration(instance.started_at, instance.ended_at),
        "reason": "; ".join(str(part) for part in (instance.reason, failure, external_wait) if part) or None,
    }


@group.command()
@instance_arguments
@click.option("-n", "--try-number", "--try", type=int, help="Which attempt. Default: the latest.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the attempt ends.")
def logs(dag_id: str, task_id: str, run_ref: str | None, try_number: int | None, follow: bool, map_index: int) -> None:
    """Print the log of an attempt.

    RUN is a run id or a logical date, and defaults to the latest run in which the task has run.
    """
    with open_home() as home, home.read(dag_id) as tx:
        latest = runs.latest_run_that_tried(tx, dag_id, task_id) if run_ref is None else None
        run = latest or get_run(tx, dag_id, run_ref)
        attempt = lookups.get_attempt(tx, run, task_id, map_index, try_number)
    output.note(f"{dag_id}.{task_id}, run {run.run_id}, try {attempt.try_number}: {attempt.state}")
    log = LogReader(home.store, home.settings, attempt.log)

    def has_ended() -> bool:
        with home.read() as tx:
            ended_at = lookups.get_attempt(tx, run, task_id, map_index, attempt.try_number).ended_at
        return bool(ended_at) or not home.server_is_up

    is_live = follow and not attempt.ended_at
    if not is_live and not log.exists():
        if log.must_exist:
            raise NotFoundError(f"The log {home.settings.log_folder / attempt.log} does not exist. It was deleted.")
        output.note("The task has written nothing, or its log file is on another machine.")
    chunks = read_log(log, has_ended) if is_live else read_log(log)
    for text in chunks:
        print(text, end="", flush=follow)


@group.command()
@instance_arguments
def state(dag_id: str, task_id: str, run_ref: str | None, map_index: int) -> None:
    """Print the state of a task instance. RUN is a run id or a logical date, and defaults to the latest run."""
    with open_home() as home, home.read(dag_id) as tx:
        instance, _ = lookups.get_instance(tx, get_run(tx, dag_id, run_ref), task_id, map_index)
    print(None if instance.state is TaskState.NONE else instance.state)


@group.command()
@options.output
def questions(fmt: str) -> None:
    """List the task instances that are awaiting input, such as an approval."""
    with open_home() as home, home.read() as tx:
        listed = [_question_row(run, wait, question) for run, wait, question in lookups.open_questions(tx)]
    output.print_rows(listed, fmt, _QUESTION_COLUMNS, if_empty="No task is awaiting input.")


def _question_row(run: Run, wait: Wait, question: QuestionWait) -> output.Row:
    return {
        "dag_id": run.dag_id,
        "task_id": wait.task_id,
        **formatting.position_fields(wait),
        "run_id": run.run_id,
        "question_id": lookups.question_id(wait),
        "subject": question.subject,
        "body": question.body,
        "options": question.options,
        "params": list(question.params),
        "assigned_users": question.users,
        "timeout_at": wait.timeout_at,
    }


@group.command()
@options.dag_id
@options.task_id
@click.argument("run_ref", metavar="RUN")
@click.argument("chosen", metavar="OPTION...", nargs=-1, required=True)
@click.option("-p", "--params", type=options.JSON, default="{}", help="A JSON object with the requested values.")
@click.option("-q", "--question", "question_id", help="Respond only if this is the open question's id.")
@click.option("--user", default=getpass.getuser, help="The name to record as the responder. Default: your user name.")
@options.map_index
def respond(dag_id: str, run_ref: str, chosen: tuple[str, ...], params: dict[str, Any], **fields: Any) -> None:
    """Respond to a task instance that is awaiting input. `tasks questions` lists them."""
    with open_home() as home:
        with home.read() as tx:
            run_id = get_run(tx, dag_id, run_ref).run_id
        encoded = json.dumps(params).encode()
        home.send(AnswerQuestion(dag_id=dag_id, run_id=run_id, options=[*chosen], params=encoded, **fields))
    print(f"Task {fields['task_id']} continues with: {', '.join(chosen)}")


@group.command()
@instance_arguments
@options.subdir
@options.bundle
@click.option(
    "-o", "--output", "fmt", type=click.Choice(["plain", "json"]), default="plain", help="JSON includes the templates."
)
def render(fmt: str, **arguments: Any) -> None:
    """Print a task's rendered template fields. RUN is a logical date or the id of an existing run."""
    if fmt == "json":
        fields: dict[str, Any] = {}
        with output.stdout_to_stderr():
            _run_test(**arguments, dry_run=True, post_mortem=False, params={}, fields=fields)
        print(msgspec.json.encode(fields).decode())
    else:
        _run_test(**arguments, dry_run=True, post_mortem=False, params={})


@group.command("test")
@instance_arguments
@click.option("-t", "--task-params", "params", type=options.JSON, default="{}", help="A JSON object of params.")
@click.option("--env-vars", type=options.JSON, default="{}", help="A JSON object of environment variables.")
@click.option("-n", "--dry-run", is_flag=True, help="Only render the task's templates.")
@click.option("-m", "--post-mortem", is_flag=True, help="Open pdb if the task fails.")
@options.subdir
@options.bundle
def test_task(env_vars: dict[str, Any], **arguments: Any) -> None:
    """Run one task in this process, ignoring its dependencies and storing nothing.

    RUN is a logical date, or an existing run whose XComs the task can pull. The exit status is 1 if the task fails.
    """
    try:
        os.environ.update({name: str(value) for name, value in env_vars.items()})
    except (ValueError, OSError):
        raise WindwardError("--env-vars: a name cannot be empty or contain '=', and NUL is not allowed.") from None
    _run_test(**arguments)


def _run_test(dag_id: str, task_id: str, run_ref: str | None, subdir: Path | None, **arguments: Any) -> None:
    """Run or render one task in this process, and exit with status 1 if that fails."""
    dag, run = find_dag_to_test(dag_id, subdir), None
    if run_ref:
        with open_home() as home, home.read() as tx, contextlib.suppress(NotFoundError):
            run = get_run(tx, dag_id, run_ref)
    date = options.parse_date(run_ref) if run_ref and not run else None

    from windward.testing import dag_test  # Slow, since it imports the SDK.

    if not dag_test.run_task_test(dag, task_id, date, run, **arguments):
        sys.exit(1)


@state_store.command()
@options.dry_run
def clean(dry_run: bool) -> None:
    """Delete the expired values. Until this is run, tasks can still read them."""
    if dry_run:
        with open_home() as home, home.read() as tx:
            count = state_stores.count_expired(tx, datetime.now(UTC))
    else:
        count = send(DropExpiredState())
    print(f"{'This would delete' if dry_run else 'Deleted'} {pluralize(count, 'expired value')}.")
