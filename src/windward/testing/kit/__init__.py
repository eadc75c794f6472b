"""`Kit`, which runs DAGs in an empty Windward home for one test."""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from pathlib import Path
from typing import Any, Self

import msgspec

from windward import timetables
from windward.engine.graph import Graph
from windward.model.connections import parse_connection
from windward.model.errors import NotFoundError, WindwardError, suggestion
from windward.model.records import Run, TaskInstance
from windward.model.schedules import Custom, Interval, Timing
from windward.protocol import values
from windward.protocol.commands import DeleteRun, SetConnection, TriggerDagRun
from windward.protocol.jobs import DagCode, EvaluateTimetable
from windward.queries import lookups
from windward.runner.timetables import evaluate_timetable
from windward.sdk import runtime
from windward.sdk.definitions.dag import DAG
from windward.sdk.execution.variables_and_connections import Connection, Variable
from windward.sdk.serialization import serialize_dag
from windward.secrets.masking import secrets_of_connection
from windward.store import runs, xcoms
from windward.store.db.database import Store
from windward.testing import output
from windward.testing.dag_test import with_logical_date
from windward.testing.kit import environment, results
from windward.testing.kit.environment import DagFinder, DagSource
from windward.testing.kit.results import Event, RunResult, TaskResult
from windward.testing.kit.sandbox import KitSandbox
from windward.timetables.datetimes import parse_datetime


def result_of(rig: KitSandbox, run: Run, triggered: Sequence[RunResult] = ()) -> RunResult:
    with rig.store.read() as tx:
        tasks, rows = lookups.instances_with_attempts(tx, run), xcoms.of_run(tx, run.id)
    output.show_summary(run, tasks)
    pushed: defaultdict[tuple[str, int], dict[str, Any]] = defaultdict(dict)
    for key, row in rows:
        pushed[row.task_id, row.map_index][key] = values.decode(row.value)
    return RunResult(
        dag_id=run.dag_id,
        run_id=run.run_id,
        state=run.state,
        logical_date=run.logical_date,
        data_interval_start=run.interval_start,
        data_interval_end=run.interval_end,
        conf=dict(run.conf),
        tasks=[_task(rig, run, task, pushed[task.task_id, task.map_index]) for task, _ in tasks],
        triggered=triggered,
    )


def _task(rig: KitSandbox, run: Run, task: TaskInstance, pushed: dict[str, Any]) -> TaskResult:
    seen = rig.seen[run.dag_id, run.run_id, task.task_id, task.map_index]
    return TaskResult(
        task_id=task.task_id,
        map_index=task.map_index,
        state=task.state,
        reason=str(task.reason or ""),
        tries=task.try_number,
        error=seen.error,
        xcoms=pushed,
        rendered=seen.rendered,
        log="".join(seen.log),
        events=[
            Event(
                each.asset.uri,
                each.asset.name,
                json.loads(each.extra),
                task.task_id,
                each.aliases,
                each.partition_key or run.partition_key,
            )
            for each in seen.events
        ],
    )


Connections = Mapping[str, str | Mapping[str, Any] | Connection]


class Kit:
    """Runs DAGs in this process, in a home of its own. Use it in a `with`, or through the `dag_kit` fixture.

    Its runs share one database, so a later run sees the Variables, XComs and states that an earlier one left.
    """

    #: What `WINDWARD_HOME` is while the kit is open. It goes when the kit closes.
    home: Path

    def __init__(self, dags_folder: str | os.PathLike[str] | None = None) -> None:
        """By default a file's DAG folder is the nearest above it that is named `dags`, or else its own."""
        self._shelf = DagFinder(dags_folder)
        self._stack = contextlib.ExitStack()
        self._opened: KitSandbox | None = None
        #: Variables of the environment that would win over what the test has given.
        self._outranked: set[str] = set()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self.home = stack.enter_context(environment.temporary_home())
            settings = runtime.settings()
            (folder := self.home / "kit").mkdir()
            store = stack.enter_context(Store.scratch(folder, settings))
            masker = output.new_masker()
            rig = stack.enter_context(contextlib.closing(KitSandbox(store, settings, masker, self._shelf.find)))
            stack.enter_context(runtime.using(rig))
            stack.enter_context(runtime.using_clock(rig.clock))
            self._opened, self._stack = rig, stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._opened = None
        self._stack.close()

    def give(self, *, variables: Mapping[str, Any] | None = None, connections: Connections | None = None) -> None:
        """For the rest of the test. A Variable that is not text is stored as JSON; a connection is a URI or a dict."""
        rig = self._rig
        for key, value in (variables or {}).items():
            self._outranked.add(f"AIRFLOW_VAR_{key.upper()}")
            Variable.set(key, value if isinstance(value, str) else _json(f"Variable {key!r}", value))
        for conn_id, given in (connections or {}).items():
            self._outranked.add(f"AIRFLOW_CONN_{conn_id.upper()}")
            if isinstance(given, Connection):
                spec = msgspec.structs.replace(given.spec, conn_id=conn_id)
            else:
                text = given if isinstance(given, str) else _json(f"Connection {conn_id!r}", dict(given))
                spec = parse_connection(conn_id, text)
            rig.masker.add(secrets_of_connection(spec, runtime.settings().core.sensitive_var_conn_names))
            rig.ask(SetConnection(conn_id, spec))

    def load(self, dag: DagSource, dag_id: str | None = None) -> DAG:
        """Run a DAG's file, but none of its tasks. From then on, other DAGs can trigger it."""
        rig = self._rig
        with (
            environment.without_variables(self._outranked),
            rig.logs.kept(rig.masker),
            self._shelf.opened(dag, dag_id) as found,
        ):
            return found

    def run(
        self,
        dag: DagSource,
        dag_id: str | None = None,
        *,
        logical_date: date | str | None = None,
        conf: Mapping[str, Any] | None = None,
        replace: Mapping[str, object] | None = None,
        variables: Mapping[str, Any] | None = None,
        connections: Connections | None = None,
        partition_key: str | None = None,
    ) -> RunResult:
        """Run a DAG, or the one with `dag_id` in a file, until it ends. A task that fails raises nothing here.

        `replace` has what a task does in place of its own work: a result, an exception, a function, or a
        `Return`, `Fail` or `Skip`. An earlier run with the same logical date is deleted.
        """
        rig = self._rig
        self.give(variables=variables, connections=connections)
        with environment.without_variables(self._outranked), rig.round(), self._shelf.opened(dag, dag_id) as found:
            rig.replacements = {self._checked(name, found): each for name, each in (replace or {}).items()}
            order = TriggerDagRun(dag_id=found.dag_id, conf=_json("conf", dict(conf or {})).encode())
            order = _with_dates(msgspec.structs.replace(order, partition_key=partition_key), found, logical_date)
            for each in {**rig.dags, found.dag_id: found}.values():  # The others may have been replaced otherwise.
                rig.add(latest := self._shelf.dags[each.dag_id], serialize_dag(latest))
            self._forget_run(order)
            info = rig.ask(order)
            rig.play()
            with rig.store.read() as tx:
                every = sorted((run for name in rig.dags for run in runs.list_runs(tx, name)), key=lambda run: run.id)
            own = next(run for run in every if (run.dag_id, run.run_id) == (info.dag_id, info.run_id))
            result = result_of(rig, own, [result_of(rig, run) for run in every if run.id > own.id])
        _check_indexes(rig.replacements, result)
        return result

    @property
    def _rig(self) -> KitSandbox:
        if self._opened is None:
            raise WindwardError("The kit is not open. Use `with Kit() as kit:`, or the dag_kit fixture.")
        return self._opened

    def _checked(self, text: str, dag: DAG) -> results.TaskName:
        name = results.parse_task_name(text, dag.dag_id)
        if not (owner := self._shelf.find(name.dag_id)):
            fix = suggestion(name.dag_id, self._shelf.dags, "Give it to the kit's load() first.")
            raise NotFoundError(f"replace= has {text!r}, but there is no DAG {name.dag_id!r}. {fix}")
        results.check_task_exists(name, owner.task_ids)
        if name.map_index is not None and name.task_id not in Graph(serialize_dag(owner).graph).lengths:
            raise WindwardError(f"replace= has {text!r}, but task {name.task_id!r} is not mapped. Drop the index.")
        return name

    def _forget_run(self, order: TriggerDagRun) -> None:
        assert order.logical_date
        for moment in {order.logical_date, order.logical_date.replace(microsecond=0)}:  # Airflow 2 drops them.
            with self._rig.store.read() as tx:
                earlier = runs.by_logical_date(tx, order.dag_id, moment)
            if earlier:
                self._rig.ask(DeleteRun(earlier.dag_id, earlier.run_id))


def _with_dates(order: TriggerDagRun, dag: DAG, given: date | str | None) -> TriggerDagRun:
    """A date of the DAG's schedule gets the interval of that scheduled run, which is not that of a manual one."""
    timing = serialize_dag(dag).spec.timing
    if given is None:
        return with_logical_date(order, timing)
    moment = parse_datetime(given if isinstance(given, str) else given.isoformat(), dag.timezone)
    order = with_logical_date(msgspec.structs.replace(order, logical_date=moment), timing)
    if not (found := _scheduled_at(dag, timing, moment)) or found.start != moment:
        return order
    key = order.partition_key or found.partition_key
    return msgspec.structs.replace(
        order, interval=Interval(found.start, found.end), run_after=found.due, partition_key=key
    )


def _scheduled_at(dag: DAG, timing: Timing, moment: datetime) -> Interval | None:
    if not isinstance(timing.schedule, Custom):
        periodic = timetables.is_periodic(timing.schedule)
        return next(timetables.runs_between(timing.schedule, moment, moment), None) if periodic else None
    code, span = DagCode(path=dag.fileloc), (moment, moment)
    answer = evaluate_timetable(
        EvaluateTimetable(code=code, dag_id=dag.dag_id, dialect=dag.dialect, last=None, span=span), dag
    )
    if answer.error:
        raise WindwardError(f"The timetable of DAG {dag.dag_id!r} fails. {answer.error.location}: {answer.error}")
    return next(iter(answer.span), None)


def _check_indexes(replacements: Mapping[results.TaskName, object], result: RunResult) -> None:
    """How many instances a task has is known only now."""
    for dag_id, task_id, index in replacements:
        if dag_id == result.dag_id and index is not None and 0 < (count := len(result.mapped(task_id))) <= index:
            raise NotFoundError(f"replace= has '{task_id}[{index}]', but the last instance is {task_id}[{count - 1}].")


def _json(what: str, value: object) -> str:
    try:
        return json.dumps(value)
    except (TypeError, ValueError) as error:
        raise WindwardError(f"{what} must be plain JSON: {error}.") from None
