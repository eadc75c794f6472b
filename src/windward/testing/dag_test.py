"""Run one DAG or task in a sandbox: `dags test`, `tasks test`, `connections test` and `dag.test()`."""

import contextlib
import json
import pdb
import re
import sys
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from windward.model.errors import NotFoundError, WindwardError
from windward.model.records import Dag, Run
from windward.model.schedules import Timing
from windward.model.spec import GraphSpec
from windward.model.states import RunState
from windward.protocol.commands import RespondToApproval, SetConnection, TriggerDagRun
from windward.protocol.jobs import LaunchJob, RunInfo, RunTask, SerializedDag
from windward.protocol.reports import Finished, Outcome, RenderedField, Started
from windward.protocol.task_api import SetVariable
from windward.queries import lookups
from windward.queries.task_api import run_info
from windward.runner import attempt
from windward.runner.attempt import run_task
from windward.runner.callbacks import run_callback
from windward.runner.dag_files import find_dag
from windward.runner.failures import log_failure
from windward.sdk import exceptions, parse_context, runtime
from windward.sdk.definitions.dag import DAG
from windward.sdk.execution.instances import DagRun
from windward.sdk.execution.variables_and_connections import Connection, bypass_secrets_backend
from windward.sdk.parse_context import ParseContext
from windward.sdk.serialization import serialize_dag
from windward.secrets import files
from windward.store import runs
from windward.store.db.database import Store
from windward.testing import exit_guard, output
from windward.testing.exit_guard import Exited
from windward.testing.sandbox import OriginalRun, Sandbox, open_sandbox


@contextlib.contextmanager
def console_sandbox() -> Iterator[Sandbox]:
    masker = output.new_masker()
    with output.masked_output(masker), open_sandbox(masker) as box, exit_guard.intercept_os_exit():
        yield box


def run_dag(
    dag: DAG,
    *,
    logical_date: datetime | None,
    conf: Mapping[str, Any] | None,
    connections_file: str | None,
    variables_file: str | None,
    mark_success: str | re.Pattern[str] | None,
) -> DagRun:
    """`dag.test()`."""
    described = serialize_dag(dag)
    variables = files.read_variables(Path(variables_file)) if variables_file else {}
    connections = files.read_connections(Path(connections_file)) if connections_file else []
    with (
        bypass_secrets_backend("Variable", variables),
        bypass_secrets_backend("connection", (each.conn_id for each in connections)),
        console_sandbox() as box,
    ):
        for key, variable in variables.items():
            box.ask(SetVariable(key, variable.value))
        for each in connections:
            box.ask(SetConnection(each.conn_id, each))
        run = _run_all_tasks(box, dag, described, logical_date, json.dumps(conf or {}).encode(), mark_success)
    return DagRun(run_info(run), dag)


def _run_all_tasks(
    box: Sandbox,
    dag: DAG,
    described: SerializedDag,
    logical_date: datetime | None,
    conf: bytes,
    mark_success: str | re.Pattern[str] | None = None,
) -> Run:
    for warning in described.spec.warnings:
        print(f"Note: {warning}", file=sys.stderr)
    run = _begin(box, dag, described, TriggerDagRun(dag_id=dag.dag_id, logical_date=logical_date, conf=conf))
    return _finish(box, dag, run, mark_success)


def _run_one_task(
    box: Sandbox, dag: DAG, task_id: str, trigger: TriggerDagRun, earlier: Run | None, map_index: int
) -> Run:
    """The task alone, once, whatever it waits for. It gets the context of `earlier`, a run in the home."""
    whole = serialize_dag(dag)
    task = next(each for each in whole.graph.tasks if each.task_id == dag.get_task(task_id).task_id)
    alone = replace(
        task,
        upstream=(),
        retries=0,
        depends_on_past=False,
        is_noop=False,
        start=None,
        end=None,
        map_length=None,
        group=None,
    )
    spec = replace(whole.spec, timing=replace(whole.spec.timing, start=None, end=None))
    described = SerializedDag(spec, GraphSpec(tasks=(alone,)))
    index = max(map_index, 0) if dag.get_task(task_id).is_mapped else None
    if not earlier:
        return _finish(box, dag, _begin(box, dag, described, trigger), None, test_mode=True, map_index=index)
    print(f"Testing {dag.dag_id} for {earlier.run_id}, as Airflow {earlier.dialect}\n")
    with Store.open(runtime.settings()) as home:
        box.add(dag, described)
        run = box.repeat(OriginalRun(home, earlier), with_logical_date(trigger, spec.timing), task_id)
        box.on_notice = output.show_progress
        return _finish(box, dag, run, None, test_mode=True, map_index=index)


def with_logical_date(trigger: TriggerDagRun, timing: Timing) -> TriggerDagRun:
    date = trigger.logical_date
    if date is None:  # Now, unless the DAG's own dates leave that out.
        date = min(filter(None, (datetime.now(UTC), timing.end)))
        date = max(filter(None, (date, timing.start)))
    if (timing.start and date < timing.start) or (timing.end and date > timing.end):
        span = f"from {timing.start or 'the start'} to {timing.end or 'any time'}"
        raise WindwardError(f"No task would run: {date} is outside the DAG's dates, {span}. Give another date.")
    exact = bool(date.microsecond and date == timing.start)
    return replace(trigger, logical_date=date, backdated=True, keep_microseconds=exact)


def _begin(box: Sandbox, dag: DAG, described: SerializedDag, trigger: TriggerDagRun) -> RunInfo:
    trigger = with_logical_date(trigger, described.spec.timing)
    assert trigger.logical_date
    box.add(dag, described)
    print(f"Testing {dag.dag_id} for {trigger.logical_date.isoformat(timespec='seconds')}, as Airflow {dag.dialect}\n")
    box.on_notice = output.show_progress
    return box.ask(trigger)


def _finish(
    box: Sandbox,
    dag: DAG,
    info: RunInfo,
    mark_success: str | re.Pattern[str] | None,
    *,
    test_mode: bool = False,
    map_index: int | None = None,
) -> Run:
    while box.jobs or answer_with_defaults(box) or box.wait():
        if box.jobs:
            job = box.jobs.popleft()
            if box.original:
                job = box.original.in_context(job)
            if map_index is not None:
                job = replace(job, task=replace(job.task, map_index=map_index))
            _do(box, job, mark_success, test_mode)
    with box.store.read() as tx:
        run = runs.by_run_id(tx, info.dag_id, info.run_id)
        assert run
        output.show_summary(run, lookups.instances_with_attempts(tx, run))
    return run


def _do(box: Sandbox, job: LaunchJob, mark_success: str | re.Pattern[str] | None, test_mode: bool) -> None:
    dag = box.dags[job.run.dag_id]
    with parse_context.parsing(ParseContext(dag.fileloc, dag.dialect, target=(dag.dag_id, job.task.task_id))):
        if not isinstance(job, RunTask):
            box.send(run_callback(job, dag))
        elif mark_success and re.fullmatch(mark_success, job.task.task_id):
            box.send(Finished(launch=job.id, outcome=Outcome.SUCCESS))
        else:
            output.show_start(job)
            box.send(Started(launch=job.id))
            box.send(exit_guard.fail_if_exited(job.id, lambda: run_task(job, dag, box, test_mode=test_mode)))


def answer_with_defaults(box: Sandbox) -> bool:
    """There is nobody to ask. A question without defaults leaves the run stuck, with that reason."""
    with box.store.read() as tx:
        asked = [(run, task, asking) for run, task, asking in lookups.open_questions(tx) if asking.defaults]
    for run, task, asking in asked:
        where = {"dag_id": run.dag_id, "run_id": run.run_id, "task_id": task.task_id}
        user = asking.users[0] if asking.users else "test"
        box.ask(RespondToApproval(**where, map_index=task.map_index, options=list(asking.defaults), user=user))  # type: ignore[arg-type]
    return bool(asked)


def run_dag_test(stored: Dag, date: datetime | None, conf: bytes, mark_success: re.Pattern[str] | None) -> bool:
    with console_sandbox() as box:
        dag = _parse_dag(stored)
        return _run_all_tasks(box, dag, serialize_dag(dag), date, conf, mark_success).state is RunState.SUCCESS


def run_task_test(
    stored: Dag,
    task_id: str,
    date: datetime | None,
    earlier: Run | None,
    *,
    params: Mapping[str, Any],
    dry_run: bool,
    post_mortem: bool,
    map_index: int = -1,
    fields: dict[str, RenderedField] | None = None,
) -> bool:
    """A dry run prints the templated fields, or puts them into `fields`."""

    def show(rendered: Any) -> None:
        if fields is None:
            return _show_fields(rendered)
        for name, each in attempt.rendered_fields(rendered, templates).items():
            fields[name] = RenderedField(box.masker.mask(each.template), box.masker.mask(each.rendered))
        return None

    with console_sandbox() as box:
        dag = _parse_dag(stored)
        try:
            task = dag.get_task(task_id)
        except exceptions.TaskNotFound as error:
            raise NotFoundError(str(error)) from None
        if dry_run:
            templates = attempt.template_values(task)
            task.execute = lambda context: show(context["task"])  # type: ignore[method-assign]
            task.on_execute_callback = task.on_success_callback = task.on_failure_callback = None
            task.pre_execute = task.post_execute = lambda *_: None  # type: ignore[method-assign]
        if post_mortem:
            task.on_failure_callback = lambda context: pdb.post_mortem(context["exception"].__traceback__)
        trigger = TriggerDagRun(
            dag_id=dag.dag_id,
            logical_date=earlier.logical_date if earlier else date,
            conf=json.dumps({**(earlier.conf if earlier else {}), **params}).encode(),
        )
        if earlier:
            box.masker.add(run_info(earlier).secrets)
        return _run_one_task(box, dag, task_id, trigger, earlier, map_index).state is RunState.SUCCESS


def run_connection_test(conn_id: str) -> tuple[bool, str]:
    """Whether it works, and what its hook says."""
    with console_sandbox() as box:
        try:
            works, message = Connection.get(conn_id).test_connection()
        except exceptions.AirflowNotFoundException as error:
            raise NotFoundError(str(error)) from None
        return works, box.masker.mask(message)


def _parse_dag(stored: Dag) -> DAG:
    with parse_context.parsing(ParseContext(stored.path, stored.spec.dialect)) as reading:
        try:
            dag = find_dag(reading, stored.dag_id)
            serialize_dag(dag)
        except (Exception, SystemExit, Exited) as error:
            log_failure("The DAG file does not load", error)
            raise WindwardError(f"DAG {stored.dag_id!r} was not tested.") from None
    return dag


def _show_fields(task: Any) -> None:
    for name in task.template_fields:
        print(f"{name}: {getattr(task, name)}")
