"""A scheduler with a scratch database, for one test. Tasks run in this process, so a debugger can stop in them."""

import contextlib
import queue
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from msgspec.structs import replace

from windward.engine.state import Changes
from windward.model.dialects import Dialect, DialectEvidence, DialectSign
from windward.model.errors import WindwardError
from windward.model.records import Run, TaskKey
from windward.model.spec import TaskSpec
from windward.model.states import TaskState
from windward.model.waits import ExternalTaskWait, IntervalWait, TimeWait
from windward.protocol.commands import SetPaused, SetPool, TriggerDagRun
from windward.protocol.jobs import (
    EvaluateTimetable,
    LaunchJob,
    ParsedDag,
    ParseResult,
    RunInfo,
    SerializedDag,
    SetTimeout,
    TriggerJob,
)
from windward.protocol.reports import Finished, Rendered, SensorSleeping, Started, Suspended, TriggerFired
from windward.protocol.task_api import (
    FindAssets,
    FindRuns,
    FindTasks,
    GetAssetEvents,
    GetDagOutline,
    GetExternalState,
    GetIntervalProgress,
    GetTriggeringEvents,
    GetXComs,
    ListXComs,
    MaskSecrets,
    MaskText,
    Query,
    Reply,
    Request,
    XComRow,
)
from windward.queries import lookups
from windward.queries.task_api import answer, run_info
from windward.runner import interrupts
from windward.runner.dagbag import DagBag
from windward.runner.timetables import evaluate_timetable
from windward.runner.triggers import RunningTrigger
from windward.scheduler.messages import Actions, FileParsed, Message, Notice
from windward.scheduler.scheduler import Scheduler
from windward.scheduler.step import Policy
from windward.sdk import runtime
from windward.sdk.definitions.dag import DAG
from windward.sdk.serialization import serialize_dag
from windward.secrets.masking import Masker, is_common
from windward.settings import Settings
from windward.store import retention, runs, variables_and_connections, xcoms
from windward.store.db import records
from windward.store.db.database import Store
from windward.store.objects.object_storage import remove
from windward.testing import output
from windward.testing.dag_files import dialect_of

_IDENTITY = (
    *("run_id", "run_type", "dialect", "logical_date", "interval_start", "interval_end", "run_after"),
    *("partition_key", "partition_date", "key_unread"),
)


@dataclass
class OriginalRun:
    home: Store
    run: Run

    def copy_onto(self, scratch: Store, info: RunInfo, *, without_xcoms_of: str) -> RunInfo:
        """Give a test's run, which has not started, the id, the dates and the XComs of this one."""
        with self.home.read() as source, scratch.write() as tx:
            copy, changes = lookups.get_run(tx, info.dag_id, info.run_id), Changes()
            changes.update(copy, **{name: getattr(self.run, name) for name in _IDENTITY})
            records.save(tx, changes, sequence=0)
            for serial, (name, row) in enumerate(xcoms.of_run(source, self.run.id)):
                if row.task_id != without_xcoms_of:
                    key = TaskKey(copy.id, row.task_id, row.map_index)
                    xcoms.put(tx, key, name, row.value, serial, copy.queued_at, row.secrets)
        return run_info(copy)

    def in_context(self, job: LaunchJob) -> LaunchJob:
        """Return the job as this run would give it. Its conf stays, since it has the test's params."""
        if (job.run.dag_id, job.run.run_id) != (self.run.dag_id, self.run.run_id):
            return job
        with self.home.read() as tx:
            previous = runs.previous_success(tx, self.run)
        info = replace(run_info(self.run), conf=job.run.conf)
        return replace(job, run=info, previous_success=run_info(previous) if previous else None)

    def reply_to(self, question: object, scratch: Store, tested_dags: Collection[str]) -> Reply | None:
        """Answer a read about this run's events, its tasks or other runs. None leaves it to the test's database."""
        match question:
            case GetTriggeringEvents() | GetAssetEvents() | FindAssets():
                return answer(self.home, question)
            case ListXComs(runs=wanted) if wanted.run_ids == [self.run.run_id]:
                return None
            case (FindRuns() as wanted) | FindTasks(runs=wanted) | ListXComs(runs=wanted):
                started_here = set(tested_dags) - {self.run.dag_id}
                return answer(self.home, question) if started_here.isdisjoint(wanted.dag_ids) else None
            case GetXComs(dag_id=self.run.dag_id) if question.run_id != self.run.run_id:
                return answer(self.home, question)
            case GetXComs(dag_id=self.run.dag_id) if question.up_to:
                return Reply.of(self._with_prior_dates(question, scratch))
        return None

    def _with_prior_dates(self, query: GetXComs, scratch: Store) -> list[XComRow]:
        """Return the test's own values, and then those of the earlier runs in the home."""
        own: list[XComRow] = answer(scratch, query).unwrap(query.reply_type)
        up_to = self.run.logical_date - timedelta(microseconds=1) if self.run.logical_date else query.up_to
        prior: list[XComRow] = answer(self.home, replace(query, run_id="", up_to=up_to)).unwrap(query.reply_type)
        if not query.all_runs:
            found = {(row.task_id, row.map_index) for row in own}
            prior = [row for row in prior if (row.task_id, row.map_index) not in found]
        rows = own + prior
        return rows[:1] if query.newest_only else rows


T = TypeVar("T")

#: How often a sensor looks at a DAG outside the test, whose changes cannot wake it.
OUTSIDE_POKE = timedelta(seconds=2)


class Sandbox:
    """It is the SDK's runtime and the runner's line, in place of a supervisor."""

    def __init__(self, store: Store, settings: Settings, masker: Masker) -> None:
        self.store = store
        self.dags: dict[str, DAG] = {}
        self.jobs: deque[LaunchJob] = deque()
        self.on_notice: Callable[[Notice], None] = lambda _: None
        self._settings, self.masker = settings, masker
        #: The run in the home that the test's own stands for.
        self.original: OriginalRun | None = None
        self._scheduler = self._new_scheduler()
        self._outside: set[str] = set()
        self._paths: dict[str, str] = {}
        self._lock = threading.RLock()
        self._triggers: dict[str, RunningTrigger] = {}
        self._fired: queue.SimpleQueue[TriggerFired] = queue.SimpleQueue()

    def add(self, dag: DAG, described: SerializedDag) -> None:
        """Its retries come at once, and its pools have no limit."""
        tasks = tuple(replace(task, retry_delay=timedelta(), retry_factor=0) for task in described.graph.tasks)
        self._take_in(dag, described, tasks)

    def repeat(self, original: OriginalRun, trigger: TriggerDagRun, task_id: str) -> RunInfo:
        """Start a run that stands for one in the home. A trigger alone could make only a manual one."""
        self.ask(SetPaused([trigger.dag_id], paused=True))
        run = original.copy_onto(self.store, self.ask(trigger), without_xcoms_of=task_id)
        self.original = original
        self._scheduler = self._new_scheduler()  # It reads the changed run from the store.
        self.ask(SetPaused([trigger.dag_id], paused=False))
        return run

    def _new_scheduler(self) -> Scheduler:
        one_at_a_time = replace(self._settings, core=replace(self._settings.core, parallelism=1))
        # It runs only what the test triggers, at once and in this process.
        policy = Policy(creates_runs=False, uses_executors=False, waits_until_due=False, checks_deployment=False)
        return Scheduler(self.store, one_at_a_time, policy)

    def _take_in(self, dag: DAG, described: SerializedDag, tasks: tuple[TaskSpec, ...]) -> None:
        spec = described.spec
        reading = SerializedDag(spec, replace(described.graph, tasks=tasks, alerts=()))
        # A path of its own, or adding a second DAG of one file would remove the first.
        path = self._paths.setdefault(dag.dag_id, f"{dag.fileloc} ({dag.dag_id})" if self.dags else dag.fileloc)
        self.dags[dag.dag_id] = dag
        loaded = ParsedDag(dag_id=spec.dag_id, by_dialect={spec.dialect: reading})
        self.send(
            FileParsed(
                ParseResult(
                    path=path, marks=DialectEvidence(DialectSign(spec.dialect, "a test", path, 1)), dags=[loaded]
                )
            )
        )
        self.ask(SetPaused([spec.dag_id], paused=False))
        for pool in {task.pool for task in tasks}:
            self.ask(SetPool(pool, slots=-1))

    def send(self, message: Message) -> Reply:
        match message:
            case Suspended(awaited=ExternalTaskWait(dag_id=dag_id) | IntervalWait(dag_id=dag_id)) if (
                dag_id not in self.dags
            ):
                self._tell_of_outside(dag_id)
                message = replace(message, awaited=TimeWait(runtime.now() + OUTSIDE_POKE))
            case Finished(retry_delay=timedelta()):
                message = replace(message, retry_delay=None)
        return self._submit(message)

    def _submit(self, message: Message) -> Reply:
        replies: list[Reply] = []
        with self._lock, interrupts.held():
            self._scheduler.submit(message, replies.append)
            self._catch_up()
        return replies[0]

    def _tell_of_outside(self, dag_id: str) -> None:
        if dag_id not in self._outside:
            self._outside.add(dag_id)
            print(
                f"Note: this test does not run DAG {dag_id!r}, so the task waits for a server to. "
                "To go on without it, stop with Ctrl-C and name the task in --mark-success-pattern."
            )

    def wait(self) -> bool:
        """Sleep until a trigger fires or an alarm is due. False if there is neither to wait for."""
        alarm = self._scheduler.next_timer()
        if not alarm and not self._triggers:
            return False
        with contextlib.suppress(queue.Empty):
            fired = self._fired.get(timeout=max((alarm - runtime.now()).total_seconds(), 0) if alarm else None)
            self._triggers.pop(fired.wait, None)
            self.send(fired)
        self._catch_up()
        return True

    def ask(self, question: Request[T]) -> T:
        value: T = self._reply_to(question).unwrap(question.reply_type)
        return value

    def tell(self, news: Started | Rendered | SetTimeout | SensorSleeping) -> None:
        pass  # Nothing else runs meanwhile, and a timeout is raised in the task itself.

    def settle(self, result: Finished) -> TaskState | None:
        state: TaskState | None = self.send(result).unwrap(TaskState | None)
        return state

    def dialect_of(self, path: str) -> Dialect:
        return dialect_of(path)

    def test(self, dag: object, **options: Any) -> NoReturn:
        raise WindwardError('dag.test() was called as the file was loaded. Put it under `if __name__ == "__main__":`.')

    def _reply_to(self, question: Any) -> Reply:
        from_home = self.original.reply_to(question, self.store, self.dags) if self.original else None
        if from_home is not None:
            return from_home
        match question:
            case MaskSecrets() | MaskText():
                return output.answer_mask_request(question, self.masker)
            case (
                GetExternalState(ExternalTaskWait(dag_id=dag_id))
                | GetIntervalProgress(IntervalWait(dag_id=dag_id))
                | GetDagOutline(dag_id)
                | GetXComs(dag_id=dag_id)
            ):
                if dag_id not in self.dags and Store.exists(self._settings):
                    with Store.open(self._settings) as home:
                        return answer(home, question)
            case TriggerDagRun(dag_id=dag_id) if dag_id not in self.dags:
                if other := self._find(dag_id):
                    self.add(other, serialize_dag(other))
        return answer(self.store, question) if isinstance(question, Query) else self.send(question)

    def _find(self, dag_id: str) -> DAG | None:
        first = next(iter(self.dags.values()))
        return DagBag(first.fileloc).get_dag(dag_id) or DagBag().get_dag(dag_id)

    def _start(self, job: TriggerJob) -> RunningTrigger:
        return RunningTrigger(job, self._fired.put)

    def _catch_up(self) -> None:
        while self._scheduler.has_work(now := runtime.now()):
            self._act(self._scheduler.step(now))

    def _act(self, actions: Actions) -> None:
        self.jobs += actions.launches
        for job in actions.triggers:
            self._triggers[job.id] = self._start(job)
        for order in actions.stops:
            if stopped := self._triggers.pop(order.launch, None):
                stopped.stop(for_good=order.for_good)
        for call in actions.runner_calls:
            if isinstance(call, EvaluateTimetable):
                self._scheduler.submit(evaluate_timetable(call, self.dags[call.dag_id]))
        for notice in actions.notices:
            self.on_notice(notice)


@contextlib.contextmanager
def open_sandbox(masker: Masker) -> Iterator[Sandbox]:
    """It starts with the home's Variables and connections, and leaves the home as it was."""
    settings = runtime.settings()
    with tempfile.TemporaryDirectory(prefix="windward-test-") as folder, Store.scratch(Path(folder), settings) as store:
        with store.read() as tx:
            for secrets in variables_and_connections.secrets_by_source(
                tx, store.cipher, settings.core.sensitive_var_conn_names
            ).values():
                masker.add(secret for secret in secrets if not is_common(secret))
        box = Sandbox(store, settings, masker)
        with runtime.using(box), _scratch_removed(store):
            yield box


@contextlib.contextmanager
def _scratch_removed(store: Store) -> Iterator[None]:
    """A setting may have put it outside the test's own folder."""
    try:
        yield
    finally:
        with store.write() as tx:
            runs.release_scratch_folders(tx)
            places = [each.place for each in retention.list_orphans(tx)]
        for place in places:
            try:
                remove(place)
            except WindwardError as error:
                print(f"Note: {error}. Delete it yourself.")
