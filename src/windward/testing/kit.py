"""The test kit, which runs DAGs in an empty Windward home. `windward.testing` exports its public names."""

import contextlib
import json
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from pathlib import Path
from typing import Any, Self

from msgspec import structs

from windward import timetables
from windward.dag_processor import discovery
from windward.engine.graph import Graph
from windward.model.connections import parse_connection
from windward.model.errors import NotFoundError, WindwardError, suggestion
from windward.model.loops import Position
from windward.model.records import UNMAPPED, Run, TaskInstance
from windward.model.schedules import Custom, Interval, Timing
from windward.model.states import RunState, TaskState
from windward.protocol.commands import DeleteRun, SetConnection, TriggerDagRun
from windward.protocol.jobs import DagCode, EvaluateTimetable
from windward.protocol.task_api import GetXComs
from windward.queries import lookups
from windward.runner.schedules import evaluate_timetable
from windward.sdk import runtime
from windward.sdk.definitions.dag import DAG
from windward.sdk.execution.variables_and_connections import Connection, Variable
from windward.sdk.execution.xcoms import RETURN_KEY, decode_row
from windward.sdk.serialization import serialize_dag
from windward.secrets.masking import secrets_of_connection
from windward.store import runs, xcoms
from windward.store.db.database import Store
from windward.testing import in_process
from windward.testing.in_process import dialect_of, isolated_imports, parse_dags
from windward.testing.kit_sandbox import Captured, Fail, KitSandbox, Return, Skip, TaskName
from windward.testing.sandbox import show_summary, with_logical_date
from windward.timetables.datetimes import parse_datetime

__all__ = ["Event", "Fail", "Kit", "Return", "RunResult", "Skip", "TaskResult"]
Connections = Mapping[str, str | Mapping[str, Any] | Connection]
DagSource = DAG | str | os.PathLike[str]

#: Settings that would point a test at the storage and secrets of a real installation.
_INSTALLATION_SETTINGS = (
    "WINDWARD__LOGGING__BASE_LOG_FOLDER",
    *(f"{prefix}__STORAGE__{key}_PATH" for prefix in ("WINDWARD", "AIRFLOW") for key in ("XCOM", "SCRATCH")),
    *(f"{prefix}__{key}BACKEND" for prefix in ("WINDWARD", "AIRFLOW") for key in ("SECRETS__", "WORKERS__SECRETS_")),
)
_TASK_NAME = re.compile(
    r"(?:(?P<dag>[^:]*):)?(?P<task>.*?)(?:#(?P<iteration>[1-9]\d*))?(?:\[(?P<index>\d+)\])?", re.DOTALL
)


@dataclass(frozen=True)
class Event:
    """An asset event that a task emitted."""

    uri: str
    name: str
    extra: dict[str, Any]
    task_id: str
    aliases: tuple[str, ...] = ()
    partition_key: str | None = None


@dataclass(frozen=True, kw_only=True)
class TaskResult:
    """The outcome of one task instance."""

    task_id: str
    map_index: int
    #: From 1 for a task in a loop, and else 0.
    iteration: int = 0
    state: TaskState
    #: Why it was skipped, did not run or still waits.
    reason: str
    tries: int
    #: The exception that its last attempt raised.
    error: BaseException | None
    xcoms: Mapping[str, Any] = field(repr=False)
    #: Its templated fields, as rendered for its last attempt.
    rendered: Mapping[str, Any] = field(repr=False)
    #: Everything that its attempts printed or logged, with secrets masked.
    log: str = field(repr=False)
    events: Sequence[Event] = field(repr=False)

    @property
    def name(self) -> str:
        """Its task id, with its iteration and its map index if it has them, as in `load#2[0]`."""
        return self.task_id + Position(self.iteration, self.map_index).suffix

    @property
    def result(self) -> Any:
        """The task's return value."""
        return self.xcoms.get(RETURN_KEY)


@dataclass(frozen=True, kw_only=True, repr=False)
class RunResult:
    """The outcome of one DAG run. It is a plain value, which stays usable after the kit has closed."""

    dag_id: str
    run_id: str
    #: It is still `running` if a task waits for something other than time, such as the answer to a question.
    state: RunState
    logical_date: datetime | None
    data_interval_start: datetime | None
    data_interval_end: datetime | None
    conf: Mapping[str, Any]
    #: In the order of the graph.
    tasks: Sequence[TaskResult]
    #: The runs that its tasks triggered, directly or indirectly.
    triggered: Sequence["RunResult"] = ()

    @property
    def states(self) -> dict[str, TaskState]:
        """The state of each task instance, by name: `load`, `load[2]` for a map index, `load#2` for an iteration."""
        return {task.name: task.state for task in self.tasks}

    @property
    def events(self) -> list[Event]:
        """The asset events of all its tasks."""
        return [event for task in self.tasks for event in task.events]

    def __getitem__(self, name: str) -> TaskResult:
        """Return a task's result: `run["load"]`, or `run["load[2]"]` for one instance of a mapped task.

        For a task in a loop it is that of the last iteration, unless the name has one, as in `run["load#2"]`.
        """
        wanted = _parse_task_name(name, self.dag_id)
        if wanted.dag_id != self.dag_id:
            raise NotFoundError(f"This is a run of DAG {self.dag_id!r}. The runs of other DAGs are in its `triggered`.")
        instances = self._instances(wanted.task_id)
        last_iteration = instances[-1].iteration
        if wanted.iteration and wanted.iteration > last_iteration:
            detail = f"its last iteration is {last_iteration}" if last_iteration else "it is not in a loop"
            raise NotFoundError(f"The run has no {name}: {detail}.")
        instances = [task for task in instances if task.iteration == (wanted.iteration or last_iteration)]
        index = UNMAPPED if wanted.map_index is None else wanted.map_index
        for instance in instances:
            if instance.map_index == index:
                return instance
        if index == UNMAPPED:
            raise WindwardError(f"Task {name!r} is mapped. Ask for run['{name}[0]'], or for run.mapped({name!r}).")
        last = instances[-1]
        detail = f"its last is {last.name}" if last.map_index >= 0 else "it was not mapped"
        raise NotFoundError(f"The run has no {name}: {detail}.")

    def mapped(self, task_id: str) -> list[TaskResult]:
        """Return the instances of a mapped task in order, or an empty list if it was never expanded."""
        return [task for task in self._instances(task_id) if task.map_index != UNMAPPED]

    def iterations(self, task_id: str) -> list[TaskResult]:
        """Return the instances of a task in a loop, by iteration and then by map index."""
        return [task for task in self._instances(task_id) if task.iteration]

    def __repr__(self) -> str:
        errors = "".join(f"; {task.name}: {task.error!r}" for task in self.tasks if task.error)
        return f"<Run of {self.dag_id}: {self.state}{errors}>"

    def _instances(self, task_id: str) -> list[TaskResult]:
        _check_task_exists(TaskName(self.dag_id, task_id, None), dict.fromkeys(task.task_id for task in self.tasks))
        return [task for task in self.tasks if task.task_id == task_id]


class Kit:
    """Runs DAGs in this process, in a temporary home. Use it in a `with` block, or through the `dag_kit` fixture.

    Its runs share one database, so a later run sees the Variables, XComs and states of earlier ones.
    """

    #: The value of `WINDWARD_HOME` while the kit is open. The folder is deleted when the kit closes.
    home: Path

    def __init__(self, dags_folder: str | os.PathLike[str] | None = None) -> None:
        """By default, a file's DAG folder is its nearest parent folder named `dags`, or else the folder it is in."""
        self._finder = _DagFinder(dags_folder)
        self._stack = contextlib.ExitStack()
        self._open_sandbox: KitSandbox | None = None
        #: Environment variables to unset, because they would override a Variable or connection that the test gave.
        self._unset: dict[str, None] = {}

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self.home = stack.enter_context(_temporary_home())
            settings = runtime.settings()
            folder = self.home / "kit"
            folder.mkdir()
            store = stack.enter_context(Store.scratch(folder, settings))
            sandbox = KitSandbox(store, settings, in_process.new_masker(), self._finder.find)
            stack.callback(sandbox.close)
            stack.enter_context(runtime.using(sandbox))
            stack.enter_context(runtime.using_clock(sandbox.clock))
            self._open_sandbox, self._stack = sandbox, stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._open_sandbox = None
        self._stack.close()

    def give(self, *, variables: Mapping[str, Any] | None = None, connections: Connections | None = None) -> None:
        """Set Variables and connections for the rest of the test.

        A Variable that is not text is stored as JSON. A connection is a URI, a dict or a `Connection`.
        """
        sandbox = self._sandbox
        for key, value in (variables or {}).items():
            self._unset[f"AIRFLOW_VAR_{key.upper()}"] = None
            Variable.set(key, value if isinstance(value, str) else _to_json(f"Variable {key!r}", value))
        for conn_id, given in (connections or {}).items():
            self._unset[f"AIRFLOW_CONN_{conn_id.upper()}"] = None
            if isinstance(given, Connection):
                spec = structs.replace(given.spec, conn_id=conn_id)
            else:
                text = given if isinstance(given, str) else _to_json(f"Connection {conn_id!r}", dict(given))
                spec = parse_connection(conn_id, text)
            sandbox.masker.add(secrets_of_connection(spec, runtime.settings().core.sensitive_var_conn_names))
            sandbox.ask(SetConnection(conn_id, spec))

    def load(self, dag: DagSource, dag_id: str | None = None) -> DAG:
        """Parse a DAG's file and return the DAG, without running any task. From then on, other DAGs can trigger it."""
        capture = in_process.masked_output(self._sandbox.masker, self._sandbox.logs.append)
        with _with_variables(self._unset), capture, self._finder.open(dag, dag_id) as found:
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
        """Run a DAG, or the one with `dag_id` in a file, and return its result. A failed task does not raise here.

        `replace` maps task names to what they do instead of their own work: a result, an exception, a function, or a
        `Return`, `Fail` or `Skip`. An earlier run with the same logical date is deleted.
        """
        sandbox = self._sandbox
        self.give(variables=variables, connections=connections)
        with _with_variables(self._unset), sandbox.one_run(), self._finder.open(dag, dag_id) as found:
            sandbox.replacements = {self._resolve_task(name, found): value for name, value in (replace or {}).items()}
            conf_json = _to_json("conf", dict(conf or {})).encode()
            trigger = TriggerDagRun(dag_id=found.dag_id, conf=conf_json, partition_key=partition_key)
            trigger = _with_dates(trigger, found, logical_date)
            # The DAGs of earlier runs are added again, since their replacements may have changed.
            for known_id in {**sandbox.dags, found.dag_id: found}:
                latest = self._finder.dags[known_id]
                sandbox.add_dag(latest, serialize_dag(latest))
            self._delete_run_with_same_date(trigger)
            info = sandbox.ask(trigger)
            sandbox.run_until_idle(sandbox.run_task)
            with sandbox.store.read() as tx:
                all_runs = [run for known_id in sandbox.dags for run in runs.list_runs(tx, known_id)]
            all_runs.sort(key=lambda run: run.id)
            own = next(run for run in all_runs if (run.dag_id, run.run_id) == (info.dag_id, info.run_id))
            result = _run_result(sandbox, own, [_run_result(sandbox, run) for run in all_runs if run.id > own.id])
        _check_map_indexes(sandbox.replacements, result)
        return result

    @property
    def _sandbox(self) -> KitSandbox:
        if self._open_sandbox is None:
            raise WindwardError("The kit is not open. Use `with Kit() as kit:`, or the dag_kit fixture.")
        return self._open_sandbox

    def _resolve_task(self, text: str, dag: DAG) -> TaskName:
        name = _parse_task_name(text, dag.dag_id)
        owner = self._finder.find(name.dag_id)
        if not owner:
            fix = suggestion(name.dag_id, self._finder.dags, "Pass it to the kit's load() first.")
            raise NotFoundError(f"replace= has {text!r}, but there is no DAG {name.dag_id!r}. {fix}")
        _check_task_exists(name, owner.task_ids)
        if name.map_index is not None and name.task_id not in Graph(serialize_dag(owner).graph).lengths:
            raise WindwardError(f"replace= has {text!r}, but task {name.task_id!r} is not mapped. Drop the index.")
        if name.iteration and not owner.task_dict[name.task_id].enclosing_loop:
            raise WindwardError(f"replace= has {text!r}, but task {name.task_id!r} is in no loop. Drop the iteration.")
        return name

    def _delete_run_with_same_date(self, trigger: TriggerDagRun) -> None:
        assert trigger.logical_date
        for moment in {trigger.logical_date, trigger.logical_date.replace(microsecond=0)}:  # Airflow 2 rounds it down.
            with self._sandbox.store.read() as tx:
                earlier = runs.by_logical_date(tx, trigger.dag_id, moment)
            if earlier:
                self._sandbox.ask(DeleteRun(earlier.dag_id, earlier.run_id))
        for subdag in self._sandbox.dags[trigger.dag_id].child_dags:
            self._delete_run_with_same_date(structs.replace(trigger, dag_id=subdag.dag_id))


@contextlib.contextmanager
def _temporary_home() -> Iterator[Path]:
    """Point Windward at a new, empty home. Afterwards, delete it and unload the local modules of DAG files."""
    with (
        tempfile.TemporaryDirectory(prefix="windward-test-") as home,
        _with_variables({"WINDWARD_HOME": home, **dict.fromkeys(_INSTALLATION_SETTINGS)}),
        isolated_imports(),
    ):
        yield Path(home)


@contextlib.contextmanager
def _with_variables(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables until the block ends. A value of None unsets the variable."""
    previous = {name: os.environ.get(name) for name in variables}
    _set_variables(variables)
    try:
        yield
    finally:
        _set_variables(previous)


class _DagFinder:
    """Holds the DAGs that a kit knows, and finds others in the DAG folder."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self.dags: dict[str, DAG] = {}
        self._folder = folder and os.path.abspath(folder)

    @contextlib.contextmanager
    def open(self, source: DagSource, dag_id: str | None) -> Iterator[DAG]:
        """Yield the DAG, parsing its file if `source` is a path. Its folder is the DAG folder until the block ends."""
        if not isinstance(source, DAG | str | os.PathLike):
            fix = "Call the @dag function to get its DAG." if callable(source) else "Give a DAG, or its file's path."
            raise TypeError(f"{source!r} is not a DAG. {fix}")
        _reload_settings()
        path = Path(source.fileloc if isinstance(source, DAG) else os.path.abspath(source))
        named_dags = next((parent for parent in path.parents if parent.name == "dags"), None)
        # A DAG object is often defined in the test's own file, whose folder holds other tests.
        own_folder = None if isinstance(source, DAG) else path.parent
        folder = self._folder or named_dags or runtime.settings().core.dags_folder or own_folder
        with _with_variables({"WINDWARD__CORE__DAGS_FOLDER": str(folder) if folder else None}):
            if isinstance(source, DAG):
                found = {dag.dag_id: dag for dag in (source, *source.subdags)}
            else:
                found = _parse_file(path)
            self.dags |= found
            yield _select_dag(found, dag_id, path)

    def find(self, dag_id: str) -> DAG | None:
        """Return a known DAG, or else search the DAG folder. Only files that contain the id as text are parsed."""
        if dag_id in self.dags:
            return self.dags[dag_id]
        settings = runtime.settings()
        for path in discovery.find_python_files(settings):
            if discovery.may_hold_dags(path, settings) and dag_id.encode() in Path(path).read_bytes():
                try:
                    self.dags = parse_dags(path, dialect_of(path)) | self.dags
                except WindwardError as error:
                    print(f"Note: a file that may hold DAG {dag_id!r} cannot be parsed. {error}")
                if dag_id in self.dags:
                    break
        return self.dags.get(dag_id)


def _parse_task_name(text: str, dag_id: str) -> TaskName:
    """Parse a task's name. `dag_id` is the DAG if the name has none."""
    found = _TASK_NAME.fullmatch(text) if isinstance(text, str) else None
    if not found:
        raise TypeError(f"A task is named by text, such as 'load' or 'load[2]', not by {text!r}.")
    index = int(found["index"]) if found["index"] else None
    iteration = int(found["iteration"]) if found["iteration"] else None
    return TaskName(found["dag"] or dag_id, found["task"], index, iteration)


def _check_task_exists(name: TaskName, task_ids: Collection[str]) -> None:
    if name.task_id not in task_ids:
        in_group = next((task_id for task_id in task_ids if task_id.endswith(f".{name.task_id}")), None)
        listed = ", ".join(list(task_ids)[:10]) + (" and others" if len(task_ids) > 10 else "")
        fix = suggestion(in_group or name.task_id, task_ids, f"It has: {listed or 'none'}.")
        raise NotFoundError(f"DAG {name.dag_id!r} has no task {name.task_id!r}. {fix}")


def _parse_file(path: Path) -> dict[str, DAG]:
    if not path.is_file():
        fix = suggestion(path.name, (file.name for file in path.parent.glob("*.py")), "Give a DAG, or its file's path.")
        raise NotFoundError(f"There is no file {path}. {fix}")
    return parse_dags(str(path), dialect_of(str(path)))


def _select_dag(found: dict[str, DAG], dag_id: str | None, path: Path) -> DAG:
    """Return the file's DAG with `dag_id`, or its only DAG if no id is given."""
    if not found:
        raise NotFoundError(f"{path} defines no DAG. If it has a @dag function, call it.")
    first = next(iter(found.values()))  # A file lists each DAG before its SubDAGs.
    if dag_id is None and len(found) > 1 + len(first.subdags):
        raise WindwardError(f"{path} has several DAGs: {', '.join(found)}. Give the id of one after the path.")
    if dag_id is not None and dag_id not in found:
        raise NotFoundError(f"{path} has no DAG {dag_id!r}. {suggestion(dag_id, found, 'It has: ' + ', '.join(found))}")
    return found[dag_id or next(iter(found))]


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    _reload_settings()


def _reload_settings() -> None:
    runtime.settings.cache_clear()
    dialect_of.cache_clear()


def _with_dates(trigger: TriggerDagRun, dag: DAG, given: date | str | None) -> TriggerDagRun:
    """Return the trigger with its logical date. A date on the DAG's schedule gets that scheduled run's interval."""
    timing = serialize_dag(dag).spec.timing
    if given is None:
        return with_logical_date(trigger, timing)
    moment = parse_datetime(given if isinstance(given, str) else given.isoformat(), dag.timezone)
    trigger = with_logical_date(structs.replace(trigger, logical_date=moment), timing)
    scheduled = _scheduled_interval(dag, timing, moment)
    if not scheduled or scheduled.start != moment:
        return trigger
    interval, key = Interval(scheduled.start, scheduled.end), trigger.partition_key or scheduled.partition_key
    return structs.replace(trigger, interval=interval, run_after=scheduled.due, partition_key=key)


def _scheduled_interval(dag: DAG, timing: Timing, moment: datetime) -> Interval | None:
    """Return the interval of the run that the DAG's schedule has at `moment`, if it has one."""
    if not isinstance(timing.schedule, Custom):
        periodic = timetables.is_periodic(timing.schedule)
        return next(timetables.runs_between(timing.schedule, moment, moment), None) if periodic else None
    code, span = DagCode(path=dag.fileloc), (moment, moment)
    call = EvaluateTimetable(code=code, dag_id=dag.dag_id, dialect=dag.dialect, last=None, span=span)
    result = evaluate_timetable(call, dag)
    if result.error:
        raise WindwardError(f"The timetable of DAG {dag.dag_id!r} failed. {result.error.location}: {result.error}")
    return next(iter(result.span), None)


def _run_result(sandbox: KitSandbox, run: Run, triggered: Sequence[RunResult] = ()) -> RunResult:
    """Read a run from the sandbox into a `RunResult`, and print its summary."""
    with sandbox.store.read() as tx:
        instances, rows = lookups.instances_with_attempts(tx, run), xcoms.of_run(tx, run.id)
    show_summary(run, instances)
    pushed: defaultdict[tuple[str, int], dict[str, Any]] = defaultdict(dict)
    for key, row in rows:
        query = GetXComs(dag_id=run.dag_id, run_id=run.run_id, task_ids=[row.task_id], key=key)
        pushed[row.task_id, row.map_index][key] = decode_row(row, query)
    tasks = []
    for instance, _ in instances:
        captured = sandbox.captured[run.dag_id, run.run_id, instance.task_id, instance.map_index]
        tasks.append(_task_result(run, instance, captured, pushed[instance.task_id, instance.map_index]))
    return RunResult(
        dag_id=run.dag_id,
        run_id=run.run_id,
        state=run.state,
        logical_date=run.logical_date,
        data_interval_start=run.interval_start,
        data_interval_end=run.interval_end,
        conf=dict(run.conf),
        tasks=tasks,
        triggered=triggered,
    )


def _task_result(run: Run, instance: TaskInstance, captured: Captured, pushed: dict[str, Any]) -> TaskResult:
    position, events = Position.of(instance.map_index), []
    for event in captured.events:
        asset, key = event.asset, event.partition_key or run.partition_key
        events.append(Event(asset.uri, asset.name, json.loads(event.extra), instance.task_id, event.aliases, key))
    return TaskResult(
        task_id=instance.task_id,
        map_index=position.map_index,
        iteration=position.iteration,
        state=instance.state,
        reason=str(instance.reason or ""),
        tries=instance.try_number,
        error=captured.error,
        xcoms=pushed,
        rendered=captured.rendered,
        log="".join(captured.log),
        events=events,
    )


def _check_map_indexes(names: Iterable[TaskName], result: RunResult) -> None:
    """Raise if `replace` named a map index that does not exist. The number of instances is known only after the run."""
    for dag_id, task_id, index, _ in names:
        if dag_id != result.dag_id or index is None:
            continue
        count = len({task.map_index for task in result.mapped(task_id)})
        if 0 < count <= index:
            raise NotFoundError(f"replace= has '{task_id}[{index}]', but the last instance is {task_id}[{count - 1}].")


def _to_json(what: str, value: object) -> str:
    try:
        return json.dumps(value)
    except (TypeError, ValueError) as error:
        raise WindwardError(f"{what} must be plain JSON: {error}.") from None
