"""A scheduler and a database of its own, for one test. Tasks run in this process, so a debugger can stop in them."""

import contextlib
import queue
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from msgspec.structs import replace

from windward.model.dialects import Dialect, Mark, Marks
from windward.model.errors import WindwardError
from windward.model.spec import TaskSpec
from windward.model.states import TaskState
from windward.model.waits import Covering, Until, Watching
from windward.protocol.commands import SetPaused, SetPool, Trigger
from windward.protocol.jobs import Deadline, Described, Hosted, Loaded, LoadedDag, RunInfo, Work
from windward.protocol.reports import Dozing, Finished, Fired, Rendered, Started, Suspended
from windward.protocol.requests import CountCovering, GetOutline, GetXComs, Look, Mask, Query, Question, Redact, Reply
from windward.runner import interrupts
from windward.runner.dagbag import DagBag
from windward.runner.timetables import consult
from windward.runner.triggers import TriggerRun
from windward.scheduler.messages import Actions, FileLoaded, Message, Notice
from windward.scheduler.owner import Scheduler
from windward.scheduler.reading.answers import answer
from windward.scheduler.step import Role
from windward.sdk import clock, runtime
from windward.sdk.dag import DAG
from windward.sdk.describing import describe
from windward.secrets.masking import Masker, is_common
from windward.settings import Settings
from windward.store import leftovers, scratches, vault
from windward.store.database import Store
from windward.store.places import remove
from windward.testing import masking
from windward.testing.dialects import dialect_of
from windward.testing.original_run import OriginalRun

T = TypeVar("T")

#: How often a sensor looks at a DAG outside the test, whose changes cannot wake it.
OUTSIDE_POKE = timedelta(seconds=2)


class Sandbox:
    """It is the SDK's runtime and the runner's line, in place of a supervisor."""

    def __init__(self, store: Store, settings: Settings, masker: Masker) -> None:
        self.store = store
        self.dags: dict[str, DAG] = {}
        self.jobs: deque[Work] = deque()
        self.on_notice: Callable[[Notice], None] = lambda _: None
        self._settings, self.masker = settings, masker
        #: The run in the home that the test's own stands for.
        self.original: OriginalRun | None = None
        self._scheduler = self._new_scheduler()
        self._outside: set[str] = set()
        self._paths: dict[str, str] = {}
        self._lock = threading.RLock()
        self._triggers: dict[str, TriggerRun] = {}
        self._fired: queue.SimpleQueue[Fired] = queue.SimpleQueue()

    def add(self, dag: DAG, described: Described) -> None:
        """Its retries come at once, and its pools have no limit."""
        tasks = tuple(replace(task, retry_delay=timedelta(), retry_factor=0) for task in described.graph.tasks)
        self._take_in(dag, described, tasks)

    def repeat(self, original: OriginalRun, trigger: Trigger, task_id: str) -> RunInfo:
        """Start a run that stands for one in the home. A trigger alone could make only a manual one."""
        self.ask(SetPaused([trigger.dag_id], paused=True))
        run = original.copy_onto(self.store, self.ask(trigger), without_xcoms_of=task_id)
        self.original = original
        self._scheduler = self._new_scheduler()  # It reads the changed run from the store.
        self.ask(SetPaused([trigger.dag_id], paused=False))
        return run

    def _new_scheduler(self) -> Scheduler:
        one_at_a_time = replace(self._settings, core=replace(self._settings.core, parallelism=1))
        return Scheduler(self.store, one_at_a_time, Role.TEST)

    def _take_in(self, dag: DAG, described: Described, tasks: tuple[TaskSpec, ...]) -> None:
        spec = described.spec
        reading = Described(spec, replace(described.graph, tasks=tasks, alerts=()))
        # A path of its own, or adding a second DAG of one file would remove the first.
        path = self._paths.setdefault(dag.dag_id, f"{dag.fileloc} ({dag.dag_id})" if self.dags else dag.fileloc)
        self.dags[dag.dag_id] = dag
        loaded = LoadedDag(dag_id=spec.dag_id, readings={spec.dialect: reading})
        self.send(FileLoaded(Loaded(path=path, marks=Marks(Mark(spec.dialect, "a test", path, 1)), dags=[loaded])))
        self.ask(SetPaused([spec.dag_id], paused=False))
        for pool in {task.pool for task in tasks}:
            self.ask(SetPool(pool, slots=-1))

    def send(self, message: Message) -> Reply:
        match message:
            case Suspended(awaited=Watching(dag_id=dag_id) | Covering(dag_id=dag_id)) if dag_id not in self.dags:
                self._tell_of_outside(dag_id)
                message = replace(message, awaited=Until(clock.now() + OUTSIDE_POKE))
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
        alarm = self._scheduler.next_alarm()
        if not alarm and not self._triggers:
            return False
        with contextlib.suppress(queue.Empty):
            fired = self._fired.get(timeout=max((alarm - clock.now()).total_seconds(), 0) if alarm else None)
            self._triggers.pop(fired.wait, None)
            self.send(fired)
        self._catch_up()
        return True

    def ask(self, question: Question[T]) -> T:
        value: T = self._reply_to(question).unwrap(question.reply_type)
        return value

    def tell(self, news: Started | Rendered | Deadline | Dozing) -> None:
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
            case Mask() | Redact():
                return masking.reply_to(question, self.masker)
            case (
                Look(Watching(dag_id=dag_id))
                | CountCovering(Covering(dag_id=dag_id))
                | GetOutline(dag_id)
                | GetXComs(dag_id=dag_id)
            ):
                if dag_id not in self.dags and Store.exists(self._settings):
                    with Store.open(self._settings) as home:
                        return answer(home, question)
            case Trigger(dag_id=dag_id) if dag_id not in self.dags:
                if other := self._find(dag_id):
                    self.add(other, describe(other))
        return answer(self.store, question) if isinstance(question, Query) else self.send(question)

    def _find(self, dag_id: str) -> DAG | None:
        first = next(iter(self.dags.values()))
        return DagBag(first.fileloc).get_dag(dag_id) or DagBag().get_dag(dag_id)

    def _start(self, job: Hosted) -> TriggerRun:
        return TriggerRun(job, self._fired.put)

    def _catch_up(self) -> None:
        while self._scheduler.has_work(now := clock.now()):
            self._act(self._scheduler.step(now))

    def _act(self, actions: Actions) -> None:
        self.jobs += actions.launches
        for job in actions.triggers:
            self._triggers[job.id] = self._start(job)
        for order in actions.stops:
            if stopped := self._triggers.pop(order.launch, None):
                stopped.stop(for_good=order.for_good)
        for question in actions.consultations:
            self._scheduler.submit(consult(question, self.dags[question.dag_id]))
        for notice in actions.notices:
            self.on_notice(notice)


@contextlib.contextmanager
def sandbox(masker: Masker) -> Iterator[Sandbox]:
    """It starts with the home's Variables and connections, and leaves the home as it was."""
    settings = runtime.settings()
    with tempfile.TemporaryDirectory(prefix="windward-test-") as folder, Store.scratch(Path(folder), settings) as store:
        with store.read() as tx:
            for secrets in vault.secrets_by_source(tx, store.cipher, settings.core.sensitive_var_conn_names).values():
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
            scratches.disown_all(tx)
            places = [each.place for each in leftovers.listed(tx)]
        for place in places:
            try:
                remove(place)
            except WindwardError as error:
                print(f"Note: {error}. Delete it yourself.")
