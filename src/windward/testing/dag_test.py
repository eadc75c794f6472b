"""One test run of a DAG, or of one of its tasks."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from windward.model.errors import WindwardError
from windward.model.records import Run
from windward.model.schedules import Timing
from windward.model.spec import GraphSpec
from windward.protocol.commands import Respond, SetConnection, Trigger
from windward.protocol.jobs import Described, RunInfo, RunTask, Work
from windward.protocol.reports import Finished, Outcome, Started
from windward.protocol.requests import SetVariable
from windward.runner.attempt import run_task
from windward.runner.callbacks import run_callback
from windward.scheduler.reading import queries
from windward.scheduler.reading.infos import run_info
from windward.sdk import authoring, backends, runtime
from windward.sdk.authoring import Reading
from windward.sdk.dag import DAG
from windward.sdk.describing import describe
from windward.sdk.instances import DagRun
from windward.secrets import files
from windward.store import runs
from windward.store.database import Store
from windward.testing import console, exits, masking
from windward.testing.original_run import OriginalRun
from windward.testing.sandbox import Sandbox, sandbox


@contextlib.contextmanager
def trial() -> Iterator[Sandbox]:
    masker = masking.new_masker()
    with masking.masked_output(masker), sandbox(masker) as box, exits.raised_instead():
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
    described = describe(dag)
    variables = files.read_variables(Path(variables_file)) if variables_file else {}
    connections = files.read_connections(Path(connections_file)) if connections_file else []
    with (
        backends.outranked("Variable", variables),
        backends.outranked("connection", (each.conn_id for each in connections)),
        trial() as box,
    ):
        for key, variable in variables.items():
            box.ask(SetVariable(key, variable.value))
        for each in connections:
            box.ask(SetConnection(each.conn_id, each))
        run = run_whole(box, dag, described, logical_date, json.dumps(conf or {}).encode(), mark_success)
    return DagRun(run_info(run), dag)


def run_whole(
    box: Sandbox,
    dag: DAG,
    described: Described,
    logical_date: datetime | None,
    conf: bytes,
    mark_success: str | re.Pattern[str] | None = None,
) -> Run:
    for warning in described.spec.warnings:
        print(f"Note: {warning}", file=sys.stderr)
    run = _begin(box, dag, described, Trigger(dag_id=dag.dag_id, logical_date=logical_date, conf=conf))
    return _finish(box, dag, run, mark_success)


def run_one(box: Sandbox, dag: DAG, task_id: str, trigger: Trigger, earlier: Run | None, map_index: int) -> Run:
    """The task alone, once, whatever it waits for. It gets the context of `earlier`, a run in the home."""
    whole = describe(dag)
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
    described = Described(spec, GraphSpec(tasks=(alone,)))
    index = max(map_index, 0) if dag.get_task(task_id).is_mapped else None
    if not earlier:
        return _finish(box, dag, _begin(box, dag, described, trigger), None, test_mode=True, map_index=index)
    print(f"Testing {dag.dag_id} for {earlier.run_id}, as Airflow {earlier.dialect}\n")
    with Store.open(runtime.settings()) as home:
        box.add(dag, described)
        run = box.repeat(OriginalRun(home, earlier), dated(trigger, spec.timing), task_id)
        box.on_notice = console.show_progress
        return _finish(box, dag, run, None, test_mode=True, map_index=index)


def dated(trigger: Trigger, timing: Timing) -> Trigger:
    date = trigger.logical_date
    if date is None:  # Now, unless the DAG's own dates leave that out.
        date = min(filter(None, (datetime.now(UTC), timing.end)))
        date = max(filter(None, (date, timing.start)))
    if (timing.start and date < timing.start) or (timing.end and date > timing.end):
        span = f"from {timing.start or 'the start'} to {timing.end or 'any time'}"
        raise WindwardError(f"No task would run: {date} is outside the DAG's dates, {span}. Give another date.")
    exact = bool(date.microsecond and date == timing.start)
    return replace(trigger, logical_date=date, backdated=True, keep_microseconds=exact)


def _begin(box: Sandbox, dag: DAG, described: Described, trigger: Trigger) -> RunInfo:
    trigger = dated(trigger, described.spec.timing)
    assert trigger.logical_date
    box.add(dag, described)
    print(f"Testing {dag.dag_id} for {trigger.logical_date.isoformat(timespec='seconds')}, as Airflow {dag.dialect}\n")
    box.on_notice = console.show_progress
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
    while box.jobs or answer_by_default(box) or box.wait():
        if box.jobs:
            job = box.jobs.popleft()
            if box.original:
                job = box.original.in_context(job)
            if map_index is not None:
                job = replace(job, task=replace(job.task, map_index=map_index))
            _do(box, job, mark_success, test_mode)
    with box.store.read() as tx:
        run = runs.named(tx, info.dag_id, info.run_id)
        assert run
        console.show_summary(run, queries.tasks_with_attempts(tx, run))
    return run


def _do(box: Sandbox, job: Work, mark_success: str | re.Pattern[str] | None, test_mode: bool) -> None:
    dag = box.dags[job.run.dag_id]
    with authoring.within(Reading(dag.fileloc, dag.dialect, wanted=(dag.dag_id, job.task.task_id))):
        if not isinstance(job, RunTask):
            box.send(run_callback(job, dag))
        elif mark_success and re.fullmatch(mark_success, job.task.task_id):
            box.send(Finished(launch=job.id, outcome=Outcome.SUCCESS))
        else:
            console.show_start(job)
            box.send(Started(launch=job.id))
            box.send(exits.unless_exited(job.id, lambda: run_task(job, dag, box, test_mode=test_mode)))


def answer_by_default(box: Sandbox) -> bool:
    """There is nobody to ask. A question without defaults leaves the run stuck, with that reason."""
    with box.store.read() as tx:
        asked = [(run, task, asking) for run, task, asking in queries.open_questions(tx) if asking.defaults]
    for run, task, asking in asked:
        where = {"dag_id": run.dag_id, "run_id": run.run_id, "task_id": task.task_id}
        user = asking.users[0] if asking.users else "test"
        box.ask(Respond(**where, map_index=task.map_index, options=list(asking.defaults), user=user))  # type: ignore[arg-type]
    return bool(asked)
