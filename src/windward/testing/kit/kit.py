"""`Kit`: an empty Windward for one test."""

import contextlib
import json
import os
from collections.abc import Mapping
from datetime import date, datetime
from pathlib import Path
from typing import Any, Self

import msgspec

from windward import timetables
from windward.engine.graph import Graph
from windward.model.connections import parse_connection
from windward.model.errors import NotFoundError, WindwardError, suggestion
from windward.model.schedules import Custom, Interval, Timing
from windward.protocol.commands import DeleteRun, SetConnection, Trigger
from windward.protocol.jobs import Code, Consult
from windward.runner.timetables import consult
from windward.sdk import clock, runtime
from windward.sdk.connections import Connection
from windward.sdk.dag import DAG
from windward.sdk.describing import describe
from windward.sdk.variables import Variable
from windward.secrets.masking import secrets_of_connection
from windward.store import runs
from windward.store.database import Store
from windward.testing import masking
from windward.testing.kit import isolation, names
from windward.testing.kit.collecting import result_of
from windward.testing.kit.results import RunResult
from windward.testing.kit.rig import Rig
from windward.testing.kit.shelf import Shelf, Source
from windward.testing.trial import dated
from windward.timetables.parsing import parse_moment

Connections = Mapping[str, str | Mapping[str, Any] | Connection]


class Kit:
    """Runs DAGs in this process, in a home of its own. Use it in a `with`, or through the `dag_kit` fixture.

    Its runs share one database, so a later run sees the Variables, XComs and states that an earlier one left.
    """

    #: What `WINDWARD_HOME` is while the kit is open. It goes when the kit closes.
    home: Path

    def __init__(self, dags_folder: str | os.PathLike[str] | None = None) -> None:
        """By default a file's DAG folder is the nearest above it that is named `dags`, or else its own."""
        self._shelf = Shelf(dags_folder)
        self._stack = contextlib.ExitStack()
        self._opened: Rig | None = None
        #: Variables of the environment that would win over what the test has given.
        self._outranked: set[str] = set()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self.home = stack.enter_context(isolation.own_home())
            settings = runtime.settings()
            (folder := self.home / "kit").mkdir()
            store = stack.enter_context(Store.scratch(folder, settings))
            masker = masking.new_masker()
            rig = stack.enter_context(contextlib.closing(Rig(store, settings, masker, self._shelf.find)))
            stack.enter_context(runtime.using(rig))
            stack.enter_context(clock.using(rig.clock))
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

    def load(self, dag: Source, dag_id: str | None = None) -> DAG:
        """Run a DAG's file, but none of its tasks. From then on, other DAGs can trigger it."""
        rig = self._rig
        with isolation.hidden(self._outranked), rig.logs.kept(rig.masker), self._shelf.opened(dag, dag_id) as found:
            return found

    def run(
        self,
        dag: Source,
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
        with isolation.hidden(self._outranked), rig.round(), self._shelf.opened(dag, dag_id) as found:
            rig.replacements = {self._checked(name, found): each for name, each in (replace or {}).items()}
            order = Trigger(dag_id=found.dag_id, conf=_json("conf", dict(conf or {})).encode())
            order = _with_dates(msgspec.structs.replace(order, partition_key=partition_key), found, logical_date)
            for each in {**rig.dags, found.dag_id: found}.values():  # The others may have been replaced otherwise.
                rig.add(latest := self._shelf.dags[each.dag_id], describe(latest))
            self._forget_run(order)
            info = rig.ask(order)
            rig.play()
            with rig.store.read() as tx:
                every = sorted((run for name in rig.dags for run in runs.listing(tx, name)), key=lambda run: run.id)
            own = next(run for run in every if (run.dag_id, run.run_id) == (info.dag_id, info.run_id))
            result = result_of(rig, own, [result_of(rig, run) for run in every if run.id > own.id])
        _check_indexes(rig.replacements, result)
        return result

    @property
    def _rig(self) -> Rig:
        if self._opened is None:
            raise WindwardError("The kit is not open. Use `with Kit() as kit:`, or the dag_kit fixture.")
        return self._opened

    def _checked(self, text: str, dag: DAG) -> names.Name:
        name = names.parse(text, dag.dag_id)
        if not (owner := self._shelf.find(name.dag_id)):
            fix = suggestion(name.dag_id, self._shelf.dags, "Give it to the kit's load() first.")
            raise NotFoundError(f"replace= has {text!r}, but there is no DAG {name.dag_id!r}. {fix}")
        names.check(name, owner.task_ids)
        if name.map_index is not None and name.task_id not in Graph(describe(owner).graph).lengths:
            raise WindwardError(f"replace= has {text!r}, but task {name.task_id!r} is not mapped. Drop the index.")
        return name

    def _forget_run(self, order: Trigger) -> None:
        assert order.logical_date
        for moment in {order.logical_date, order.logical_date.replace(microsecond=0)}:  # Airflow 2 drops them.
            with self._rig.store.read() as tx:
                earlier = runs.dated(tx, order.dag_id, moment)
            if earlier:
                self._rig.ask(DeleteRun(earlier.dag_id, earlier.run_id))


def _with_dates(order: Trigger, dag: DAG, given: date | str | None) -> Trigger:
    """A date of the DAG's schedule gets the interval of that scheduled run, which is not that of a manual one."""
    timing = describe(dag).spec.timing
    if given is None:
        return dated(order, timing)
    moment = parse_moment(given if isinstance(given, str) else given.isoformat(), dag.timezone)
    order = dated(msgspec.structs.replace(order, logical_date=moment), timing)
    if not (found := _scheduled_at(dag, timing, moment)) or found.start != moment:
        return order
    key = order.partition_key or found.partition_key
    return msgspec.structs.replace(
        order, interval=Interval(found.start, found.end), run_after=found.due, partition_key=key
    )


def _scheduled_at(dag: DAG, timing: Timing, moment: datetime) -> Interval | None:
    if not isinstance(timing.schedule, Custom):
        periodic = timetables.is_periodic(timing.schedule)
        return next(timetables.between(timing.schedule, moment, moment), None) if periodic else None
    code, span = Code(path=dag.fileloc), (moment, moment)
    answer = consult(Consult(code=code, dag_id=dag.dag_id, dialect=dag.dialect, last=None, span=span), dag)
    if answer.error:
        raise WindwardError(f"The timetable of DAG {dag.dag_id!r} fails. {answer.error.location}: {answer.error}")
    return next(iter(answer.span), None)


def _check_indexes(replacements: Mapping[names.Name, object], result: RunResult) -> None:
    """How many instances a task has is known only now."""
    for dag_id, task_id, index in replacements:
        if dag_id == result.dag_id and index is not None and 0 < (count := len(result.mapped(task_id))) <= index:
            raise NotFoundError(f"replace= has '{task_id}[{index}]', but the last instance is {task_id}[{count - 1}].")


def _json(what: str, value: object) -> str:
    try:
        return json.dumps(value)
    except (TypeError, ValueError) as error:
        raise WindwardError(f"{what} must be plain JSON: {error}.") from None
