"""The kit's sandbox, which applies replacements, captures logs and skips waits."""

import contextlib
import functools
import io
import queue
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NoReturn, TextIO

from msgspec.structs import replace

from windward.model.errors import WindwardError
from windward.model.plans import Selection
from windward.model.states import RunState
from windward.model.waits import TimeWait
from windward.protocol import values
from windward.protocol.commands import MarkRuns, TriggerDagRun
from windward.protocol.jobs import LaunchJob, RunInfo, RunTask, RunTrigger, SerializedDag, SetTimeout, TriggerJob
from windward.protocol.reports import (
    CallbacksDone,
    EmittedEvent,
    Finished,
    Outcome,
    Rendered,
    SensorSleeping,
    Started,
    Suspended,
    TriggerFired,
)
from windward.protocol.task_api import Reply
from windward.runner import attempt
from windward.runner.attempt import TaskAttempt, run_attempt
from windward.runner.callbacks import run_callback
from windward.runner.channel import Reporter
from windward.runner.failures import log_failure
from windward.runner.triggers import RunningTrigger
from windward.scheduler.messages import Message, Notice
from windward.sdk import parse_context
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.exceptions import AirflowFailException, AirflowTaskTimeout
from windward.sdk.parse_context import NOTSET, ParseContext
from windward.secrets.masking import Masker
from windward.settings import Settings
from windward.store import runs
from windward.store.db.database import Store
from windward.testing import exit_guard, output
from windward.testing.dag_test import answer_with_defaults
from windward.testing.kit import replacements
from windward.testing.kit.results import TaskName
from windward.testing.kit.virtual_time import VirtualClock, VirtualTimeLoop, WaitBackoff
from windward.testing.sandbox import Sandbox


class LogCapture:
    def __init__(self) -> None:
        #: A trigger keeps the context that it began in. A task's own threads have none, and take the running task's.
        self._own: ContextVar[list[str] | None] = ContextVar("log", default=None)
        self._running: list[str] | None = None

    @contextlib.contextmanager
    def kept(self, masker: Masker) -> Iterator[None]:
        out, err = _Copying(sys.stdout, self), _Copying(sys.stderr, self)
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), output.masked_output(masker):
            yield

    @contextlib.contextmanager
    def going_to(self, log: list[str] | None) -> Iterator[None]:
        token, before, self._running = self._own.set(log), self._running, log
        try:
            yield
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            self._own.reset(token)
            self._running = before

    def add(self, text: str) -> None:
        own = self._own.get()
        if (log := self._running if own is None else own) is not None:
            log.append(text)


class _Copying(io.StringIO):
    def __init__(self, target: TextIO, logs: LogCapture) -> None:
        super().__init__()
        self._target, self._logs = target, logs

    def write(self, text: str) -> int:
        self._logs.add(text)
        return self._target.write(text)

    def flush(self) -> None:
        self._target.flush()

    def fileno(self) -> int:
        return self._target.fileno()


@dataclass
class Captured:
    """Of one task instance. The log is of all its tries, and the rest of its last."""

    log: list[str] = field(default_factory=list)
    rendered: dict[str, Any] = field(default_factory=dict)
    error: BaseException | None = None
    events: list[EmittedEvent] = field(default_factory=list)


class KitAttempt(TaskAttempt):
    def __init__(self, job: RunTask, task: BaseOperator, line: Reporter, replacement: object, seen: Captured) -> None:
        super().__init__(job, task, line, test_mode=False)
        self._replacement, self._seen = replacement, seen
        seen.error = None

    def render(self) -> BaseOperator:
        task = super().render()
        self._seen.rendered = attempt.template_values(task)
        replacements.apply(self._replacement, task, self.ti.try_number)
        return task

    def _handle_failure(self, error: BaseException) -> Finished:
        self._seen.error = error
        self.task.email_on_failure = self.task.email_on_retry = False
        return super()._handle_failure(error)


#: Real seconds for which a trigger may wait on a socket or a thread before the clock skips on regardless.
TRIGGER_SECONDS = 30

#: How long a chain of runs that trigger each other may get. A cycle would never end.
MAX_CHAIN = 10

#: A DAG, a run, a task and a map index.
Key = tuple[str, str, str, int]


@dataclass
class _Deferred:
    job: RunTrigger
    loop: VirtualTimeLoop
    #: None while it is at work.
    wakes_at: datetime | None = None


class KitSandbox(Sandbox):
    def __init__(self, store: Store, settings: Settings, masker: Masker, find: Callable[[str], DAG | None]) -> None:
        super().__init__(store, settings, masker)
        self.clock, self.logs = VirtualClock(self._sleep), LogCapture()
        self.replacements: Mapping[TaskName, object] = {}
        self.seen: defaultdict[Key, Captured] = defaultdict(Captured)
        self._finder = find
        self._patience: defaultdict[tuple[Key, int], WaitBackoff] = defaultdict(WaitBackoff)
        self._chains: dict[tuple[str, str], tuple[str, ...]] = {}
        self._running: RunTask | None = None
        self._deadline: datetime | None = None
        self._deferred: dict[str, _Deferred] = {}
        #: From triggers' threads: that one has ended, or for how long it sleeps.
        self._news: queue.SimpleQueue[TriggerFired | tuple[str, float]] = queue.SimpleQueue()

    def add(self, dag: DAG, described: SerializedDag) -> None:
        """Its retries keep their delays, which cost nothing here."""
        replaced = {name.task_id for name in self.replacements if name.dag_id == dag.dag_id}
        tasks = (replace(task, is_noop=task.is_noop and task.task_id not in replaced) for task in described.graph.tasks)
        self._take_in(dag, described, tuple(tasks))

    @contextlib.contextmanager
    def round(self) -> Iterator[None]:
        """One call of `Kit.run`."""
        self.seen.clear()
        self._patience.clear()
        self._chains.clear()
        self.on_notice = self._show
        with self.logs.kept(self.masker), exit_guard.intercept_os_exit():
            yield
            self._end_what_waits()

    def _end_what_waits(self) -> None:
        """Or it could wake up in the next round. The test has seen it waiting, so no callback hears of this."""
        self.on_notice = lambda _: None
        with self.store.read() as tx:
            unfinished = runs.live_runs(tx)
        for run in unfinished:
            self.ask(MarkRuns(Selection(dag_id=run.dag_id, run_ids=[run.run_id]), RunState.FAILED))
        while self.jobs:
            self.send(CallbacksDone(self.jobs.popleft().id))

    def play(self) -> None:
        while self.jobs or answer_with_defaults(self) or self.wait():
            if self.jobs:
                self._do(self.jobs.popleft())

    def close(self) -> None:
        for trigger in self._triggers.values():
            trigger.stop(for_good=False)

    def send(self, message: Message) -> Reply:
        match message:
            case TriggerDagRun() if self._running:
                return self._trigger(message, self._running)
            case Suspended(awaited=TimeWait(moment)) if self._running:
                try:
                    message = replace(message, awaited=TimeWait(self._end_of(self._running, moment - self.clock.now())))
                except AirflowFailException as error:
                    self.seen[_key(self._running)].error, failure = error, log_failure("Failed", error)
                    message = Finished(launch=message.launch, outcome=Outcome.FAILED_FOR_GOOD, failure=failure)
            case Finished(outcome=Outcome.SUCCESS) if self._running:
                self.seen[_key(self._running)].events = message.events
        return self._submit(message)

    def _trigger(self, order: TriggerDagRun, by: RunTask) -> Reply:
        chain = (*self._chains.get((by.run.dag_id, by.run.run_id), (by.run.dag_id,)), order.dag_id)
        if len(chain) > MAX_CHAIN:
            fix = f"Name '{by.run.dag_id}:{by.task.task_id}' in replace= to end it."
            return Reply(error=f"A test follows {MAX_CHAIN} runs that trigger each other: {' -> '.join(chain)}. {fix}")
        reply = self._submit(replace(order, launch=by.id))
        if reply.error is None:
            self._chains[order.dag_id, reply.unwrap(RunInfo).run_id] = chain
        return reply

    def tell(self, news: Started | Rendered | SetTimeout | SensorSleeping) -> None:
        if isinstance(news, SetTimeout):
            self._deadline = None if news.timeout is None else self.clock.now() + news.timeout

    def test(self, dag: object, **options: Any) -> NoReturn:
        if parse_context.current_parse():
            super().test(dag)
        raise WindwardError("dag.test() cannot be called while a Kit is open. Call the kit's run(dag) instead.")

    def wait(self) -> bool:
        self._deferred = {wait: each for wait, each in self._deferred.items() if wait in self._triggers}
        if not all(each.wakes_at for each in self._deferred.values()):
            with contextlib.suppress(queue.Empty):
                self._hear(self._news.get(timeout=TRIGGER_SECONDS))
                self._catch_up()
                return True
        times = (self._scheduler.next_timer(), *(each.wakes_at for each in self._deferred.values()))
        if not (moment := min(filter(None, times), default=None)):
            return False
        self.clock.skip_to(moment)
        self._catch_up()
        for wait, each in self._deferred.items():
            if each.wakes_at and each.wakes_at <= moment and wait in self._triggers:
                each.wakes_at = None
                with contextlib.suppress(RuntimeError):  # A thread of its own woke it, and it has ended.
                    each.loop.call_soon_threadsafe(lambda: None)
        return True

    def _hear(self, news: TriggerFired | tuple[str, float]) -> None:
        if isinstance(news, TriggerFired):
            if self._triggers.pop(news.wait, None):
                self.send(news)
        elif deferred := self._deferred.get(news[0]):
            try:
                deferred.wakes_at = self._end_of(deferred.job, timedelta(seconds=news[1]))
            except AirflowFailException as error:
                self._triggers.pop(news[0]).stop(for_good=False)
                self.send(TriggerFired(news[0], values.encode({"error": str(error)})))

    def _do(self, job: LaunchJob) -> None:
        dag, task_id = self.dags[job.run.dag_id], job.task.task_id
        with parse_context.parsing(ParseContext(dag.fileloc, dag.dialect, target=(dag.dag_id, task_id))):
            if not isinstance(job, RunTask):
                self.send(run_callback(job, dag))
                return
            for_all = self.replacements.get(TaskName(dag.dag_id, task_id, None), NOTSET)
            replacement = self.replacements.get(TaskName(dag.dag_id, task_id, job.task.map_index), for_all)
            output.show_start(job)
            self.send(Started(launch=job.id))
            self._running, seen = job, self.seen[_key(job)]
            try:
                with self.logs.going_to(seen.log):
                    attempt = KitAttempt(job, dag.task_dict[task_id], self, replacement, seen)
                    self.send(exit_guard.fail_if_exited(job.id, lambda: run_attempt(attempt, job, self)))
            finally:
                self._running = self._deadline = None

    def _sleep(self, seconds: float) -> None:
        wait = timedelta(seconds=seconds)
        end = self._end_of(self._running, wait) if self._running else self.clock.now() + wait
        self.clock.skip_to(min(end, self._deadline or end))
        if self._deadline and self._deadline <= end:
            raise AirflowTaskTimeout("it was still waiting at the end of its execution_timeout")

    def _end_of(self, job: RunTask | RunTrigger, wait: timedelta) -> datetime:
        return self.clock.now() + self._patience[_key(job), job.task.try_number].stretched(wait)

    def _start(self, job: TriggerJob) -> RunningTrigger:
        assert isinstance(job, RunTrigger), "only a server runs watchers"
        loop = VirtualTimeLoop(self.clock, functools.partial(self._idle, job.id))
        self._deferred[job.id] = _Deferred(job, loop)
        with self.logs.going_to(self.seen[_key(job)].log):
            return RunningTrigger(job, self._news.put, loop=loop)

    def _idle(self, wait: str, seconds: float) -> None:
        self._news.put((wait, seconds))

    def _find(self, dag_id: str) -> DAG | None:
        return self._finder(dag_id)

    def _show(self, notice: Notice) -> None:
        with self.logs.going_to(None):
            output.show_progress(notice)


def _key(job: RunTask | RunTrigger) -> Key:
    return job.run.dag_id, job.run.run_id, job.task.task_id, job.task.map_index
