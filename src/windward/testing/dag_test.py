"""Run one DAG or task in a sandbox: `dags test`, `tasks test`, `connections test`, and `dag.test()` in a script."""

import contextlib
import functools
import json
import pdb
import re
import sys
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from windward import client
from windward.dag_processor.discovery import find_plugin_sources
from windward.model.dialects import Dialect
from windward.model.errors import NotFoundError, WindwardError
from windward.model.loops import Position
from windward.model.plugins import LISTENERS, PluginReport, PluginSource
from windward.model.records import UNMAPPED, Dag, Run
from windward.model.spec import GraphSpec
from windward.model.states import RunState
from windward.protocol.commands import SetConnection, TriggerDagRun
from windward.protocol.jobs import RunInfo, RunTask, SerializedDag
from windward.protocol.reports import Finished, Outcome, RenderedField
from windward.protocol.task_api import MaskSecrets, MaskText, Query, Reply, Request, SetVariable
from windward.queries import lookups
from windward.queries.task_api import answer, read_events, run_info
from windward.runner import attempt, listeners, plugin_jobs
from windward.runner.dag_files import find_dag
from windward.runner.failures import log_failure
from windward.scheduler.messages import PluginsChanged
from windward.sdk import exceptions, parse_context, plugins, runtime
from windward.sdk.definitions.dag import DAG
from windward.sdk.execution.dag_run import DagRun
from windward.sdk.execution.variables_and_connections import Connection, bypass_secrets_backend
from windward.sdk.listeners import get_listener_manager
from windward.sdk.parse_context import ParseContext
from windward.sdk.serialization import serialize_dag
from windward.secrets import files
from windward.secrets.masking import Masker
from windward.store import events
from windward.store.db.database import Store
from windward.testing import in_process
from windward.testing.in_process import Exited, dialect_of, fail_if_exited
from windward.testing.sandbox import Sandbox, console_sandbox, show_progress, show_summary, with_logical_date

T = TypeVar("T")
#: Matches the ids of the tasks that succeed without running.
TaskPattern = str | re.Pattern[str] | None


class ScriptRuntime:
    """The SDK's runtime in a process that Windward did not start: a script, a notebook or a test.

    It reads from the home's database, sends changes to its scheduler as the CLI does, and runs `dag.test()`.
    """

    def __init__(self) -> None:
        self._masker = in_process.new_masker()

    @functools.cached_property
    def _store(self) -> Store:
        return Store.open(runtime.settings())

    def ask(self, request: Request[T]) -> T:
        value: T = self._reply_to(request).unwrap(request.reply_type)
        return value

    def _reply_to(self, request: Any) -> Reply:
        if isinstance(request, MaskSecrets | MaskText):
            return in_process.answer_mask_request(request, self._masker)
        if isinstance(request, Query):
            return answer(self._store, request)
        return Reply.of(client.send(self._store, runtime.settings(), request))

    def dialect_of(self, path: str) -> Dialect:
        return dialect_of(path)

    def test(self, dag: DAG, **options: Any) -> DagRun:
        return run_dag(dag, **options)


def run_dag(
    dag: DAG,
    *,
    logical_date: datetime | None,
    conf: Mapping[str, Any] | None,
    connections_file: str | None,
    variables_file: str | None,
    mark_success: TaskPattern,
) -> DagRun:
    """Run a DAG object for `dag.test()`, and return its run."""
    serialized = serialize_dag(dag)
    variables = files.read_variables(Path(variables_file)) if variables_file else {}
    connections = files.read_connections(Path(connections_file)) if connections_file else []
    with (
        bypass_secrets_backend("Variable", variables),
        bypass_secrets_backend("connection", (connection.conn_id for connection in connections)),
        console_sandbox() as sandbox,
    ):
        for key, variable in variables.items():
            sandbox.ask(SetVariable(key, variable.value))
        for connection in connections:
            sandbox.ask(SetConnection(connection.conn_id, connection))
        run = _run_all_tasks(sandbox, dag, serialized, logical_date, json.dumps(conf or {}).encode(), mark_success)
    return DagRun(run_info(run), dag)


def run_dag_test(stored: Dag, date: datetime | None, conf: bytes, mark_success: TaskPattern) -> bool:
    """Run a DAG for `dags test`, and return whether it succeeded."""
    with console_sandbox() as sandbox:
        dag = _parse_dag(stored)
        return _run_all_tasks(sandbox, dag, serialize_dag(dag), date, conf, mark_success).state is RunState.SUCCESS


def run_task_test(
    stored: Dag,
    task_id: str,
    date: datetime | None,
    original: Run | None,
    *,
    params: Mapping[str, Any],
    dry_run: bool,
    post_mortem: bool,
    map_index: int = -1,
    fields: dict[str, RenderedField] | None = None,
) -> bool:
    """Run one task once for `tasks test`, ignoring its dependencies, and return whether it succeeded.

    The task gets the context of `original`, a run in the home, if there is one. A dry run only prints the templated
    fields, or puts them into `fields` if that is given.
    """
    with console_sandbox() as sandbox:
        dag = _parse_dag(stored)
        try:
            task = dag.get_task(task_id)
        except exceptions.TaskNotFound as error:
            raise NotFoundError(str(error)) from None
        if dry_run:
            _render_only(task, fields, sandbox.masker)
        if post_mortem:
            task.on_failure_callback = lambda context: pdb.post_mortem(context["exception"].__traceback__)
        conf = json.dumps({**(original.conf if original else {}), **params}).encode()
        trigger = TriggerDagRun(dag_id=dag.dag_id, logical_date=original.logical_date if original else date, conf=conf)
        serialized = _only_task(serialize_dag(dag), task.task_id)
        with contextlib.ExitStack() as stack:
            if original:
                sandbox.masker.add(run_info(original).secrets)
                print(f"Testing {dag.dag_id} for {original.run_id}, as Airflow {original.dialect}\n")
                home = stack.enter_context(Store.open(runtime.settings()))
                sandbox.add_dag(dag, serialized)
                trigger = with_logical_date(trigger, serialized.spec.timing)
                info = sandbox.trigger_copy(home, original, trigger, task_id)
                sandbox.on_notice = show_progress
            else:
                info = _trigger(sandbox, dag, serialized, trigger)
            iteration, index = Position.of(map_index)
            iteration = max(iteration, 1) if task.enclosing_loop else 0
            index = max(index, 0) if task.is_mapped else UNMAPPED
            run = _run_to_end(sandbox, info, test_mode=True, map_index=Position(iteration, index).stored_index)
            return run.state is RunState.SUCCESS


def run_connection_test(conn_id: str) -> tuple[bool, str]:
    """Test a connection with its hook. Return whether it works, and the hook's message with secrets masked."""
    with console_sandbox() as sandbox:
        try:
            works, message = Connection.get(conn_id).test_connection()
        except exceptions.AirflowNotFoundException as error:
            raise NotFoundError(str(error)) from None
        return works, sandbox.masker.mask(message)


def _parse_dag(stored: Dag) -> DAG:
    """Run the DAG's file in this process, and return the DAG object."""
    with parse_context.parsing(ParseContext(stored.path, stored.spec.dialect)) as context:
        try:
            dag = find_dag(context, stored.dag_id)
            serialize_dag(dag)
        except (Exception, SystemExit, Exited) as error:
            log_failure("The DAG file cannot be parsed", error)
            raise WindwardError(f"DAG {stored.dag_id!r} was not tested.") from None
    return dag


def _render_only(task: Any, fields: dict[str, RenderedField] | None, masker: Masker) -> None:
    """Replace a task's work, hooks and callbacks with printing its rendered fields, or saving them in `fields`."""
    templates = attempt.template_values(task)

    def execute(context: Mapping[str, Any]) -> None:
        rendered = context["task"]
        if fields is None:
            for name in rendered.template_fields:
                print(f"{name}: {getattr(rendered, name)}")
        else:
            for name, field in attempt.rendered_fields(attempt.template_values(rendered), templates).items():
                fields[name] = RenderedField(masker.mask(field.template), masker.mask(field.rendered))

    task.execute = execute
    task.on_execute_callback = task.on_success_callback = task.on_failure_callback = None
    task.pre_execute = task.post_execute = lambda *_: None


def _only_task(serialized: SerializedDag, task_id: str) -> SerializedDag:
    """Return the DAG with only one task, which has no dependencies, retries, date limits or mapping."""
    task = next(task for task in serialized.graph.tasks if task.task_id == task_id)
    task = replace(task, upstream=(), depends_on_past=False, retries=0, is_noop=False)
    task = replace(task, start=None, end=None, map_length=None, group=None)
    timing = replace(serialized.spec.timing, start=None, end=None)
    return SerializedDag(replace(serialized.spec, timing=timing), GraphSpec(tasks=(task,)))


def _run_all_tasks(
    sandbox: Sandbox, dag: DAG, serialized: SerializedDag, date: datetime | None, conf: bytes, mark_success: TaskPattern
) -> Run:
    for warning in serialized.spec.warnings:
        print(f"Note: {warning}", file=sys.stderr)
    info = _trigger(sandbox, dag, serialized, TriggerDagRun(dag_id=dag.dag_id, logical_date=date, conf=conf))
    return _run_to_end(sandbox, info, mark_success=mark_success)


def _trigger(sandbox: Sandbox, dag: DAG, serialized: SerializedDag, trigger: TriggerDagRun) -> RunInfo:
    """Add the DAG to the sandbox, and create its run."""
    trigger = with_logical_date(trigger, serialized.spec.timing)
    assert trigger.logical_date
    subscribe_listeners(sandbox)
    sandbox.add_dag(dag, serialized)
    print(f"Testing {dag.dag_id} for {trigger.logical_date.isoformat(timespec='seconds')}, as Airflow {dag.dialect}\n")
    sandbox.on_notice = show_progress
    return sandbox.ask(trigger)


def subscribe_listeners(sandbox: Sandbox) -> None:
    """Load the plugins into this process, and have the sandbox store the events that their listeners want."""
    listeners.load_plugins(sandbox, [source.location for source in find_plugin_sources(runtime.settings())])
    report = PluginReport(hooks=get_listener_manager().implemented_hooks())
    sandbox.send(PluginsChanged({PluginSource("this process"): report}))


def notify_listeners(sandbox: Sandbox) -> None:
    """Call the listeners for the events that the sandbox has stored since the last call."""
    while pending := read_events(sandbox.store, 0, 100):
        for event in pending:
            plugin_jobs.notify_of_event(sandbox, event)
        events.set_position(sandbox.store, LISTENERS, pending[-1].id)


def _run_to_end(
    sandbox: Sandbox,
    info: RunInfo,
    *,
    mark_success: TaskPattern = None,
    test_mode: bool = False,
    map_index: int | None = None,
) -> Run:
    """Run tasks until nothing more can happen, print a summary, and return the run."""

    def run_or_mark(job: RunTask, dag: DAG) -> None:
        notify_listeners(sandbox)
        if mark_success and re.fullmatch(mark_success, job.task.task_id):
            sandbox.send(Finished(launch=job.id, outcome=Outcome.SUCCESS))
        else:
            sandbox.start_task(job)
            sandbox.send(fail_if_exited(job.id, lambda: attempt.run_task(job, dag, sandbox, test_mode=test_mode)))

    try:
        with listeners.component_running(sandbox, plugin_jobs.Job()):
            sandbox.run_until_idle(run_or_mark, map_index)
            notify_listeners(sandbox)
    finally:
        plugins.unload()
    with sandbox.store.read() as tx:
        run = lookups.get_run(tx, info.dag_id, info.run_id)
        show_summary(run, lookups.instances_with_attempts(tx, run))
    return run
