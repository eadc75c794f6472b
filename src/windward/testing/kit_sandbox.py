"""The kit's sandbox, which replaces the work of tasks, captures their logs, and skips waits on a virtual clock."""

import asyncio
import contextlib
import inspect
import queue
import selectors
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple, NoReturn

from msgspec.structs import replace

from windward.model.errors import WindwardError
from windward.model.loops import Position
from windward.model.plans import Selection
from windward.model.spec import TaskSpec
from windward.model.states import RunState
from windward.model.waits import TimeWait
from windward.operators.sql.operators import BranchSQLOperator
from windward.operators.standard.python import ShortCircuitOperator
from windward.protocol import reports, values
from windward.protocol.commands import MarkRuns, TriggerDagRun
from windward.protocol.jobs import RunInfo, RunTask, RunTrigger, SetTimeout, TriggerJob
from windward.protocol.reports import Finished, Outcome, Suspended, TriggerFired
from windward.protocol.task_api import Reply
from windward.runner.attempt import TaskAttempt, run_attempt, template_values
from windward.runner.channel import Reporter
from windward.runner.failures import log_failure
from windward.runner.triggers import RunningTrigger
from windward.scheduler.messages import Message, Notice
from windward.sdk import parse_context
from windward.sdk.definitions.branching import BranchMixIn
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.exceptions import AirflowException, AirflowFailException, AirflowSkipException, AirflowTaskTimeout
from windward.sdk.execution.callables import determine_kwargs, run_to_completion
from windward.sdk.execution.context import Context
from windward.sdk.parse_context import NOTSET
from windward.sdk.runtime import Clock
from windward.secrets.masking import Masker
from windward.settings import Settings
from windward.store import runs
from windward.store.db.database import Store
from windward.testing import in_process
from windward.testing.sandbox import Sandbox, show_progress

#: An attempt's first waits keep their length. Later waits double, or a week of pokes would take minutes to run.
EXACT_WAITS = 50
#: An attempt that waits more often than this fails.
MAX_WAITS = 100
_MAX_BACKOFF = timedelta(days=365)
#: Real seconds that a trigger may spend waiting on a socket or a thread before the clock skips ahead anyway.
TRIGGER_SECONDS = 30
#: The longest chain of runs that trigger each other. Without a limit, a cycle would never end.
MAX_CHAIN = 10
#: A DAG id, a run id, a task id and a map index.
InstanceKey = tuple[str, str, str, int]


class TaskName(NamedTuple):
    """A task as a test names it: `load`, `load[2]` for a map index, `load#2` for an iteration, or `other_dag:load`."""

    dag_id: str
    task_id: str
    #: None means all of the task's instances.
    map_index: int | None
    iteration: int | None = None


@dataclass(frozen=True)
class Return:
    """Make the task push `xcoms` and succeed with `value` as its result."""

    value: Any = None
    xcoms: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Fail:
    """Make the task raise `error`.

    With `times`, only that many attempts fail. The next attempt is replaced by `then`, or does the task's own work.
    """

    error: BaseException | type[BaseException] | str = "The test made it fail."
    times: int | None = None
    then: Any = NOTSET


@dataclass(frozen=True)
class Skip:
    """Make the task skip itself."""

    reason: str = "The test made it skip."


class VirtualClock(Clock):
    """The real time plus all the time that has been skipped."""

    def __init__(self, sleep: Callable[[float], None]) -> None:
        self.skipped = timedelta()
        self._sleep = sleep

    def now(self) -> datetime:
        return super().now() + self.skipped

    def sleep(self, seconds: float) -> None:
        self._sleep(seconds)

    def skip_to(self, moment: datetime) -> None:
        """Move the clock forward to `moment`, unless that is in the past."""
        self.skipped += max(moment - self.now(), timedelta())


class WaitBackoff:
    """Lengthens the waits of one attempt, so that a long timeout is reached in few steps."""

    def __init__(self) -> None:
        self._waits, self._waited = 0, timedelta()

    def next_wait(self, wait: timedelta) -> timedelta:
        """Return how long a wait of the requested length lasts. Raise if the attempt has waited too often."""
        self._waits += 1
        if self._waits > MAX_WAITS:
            raise AirflowFailException(
                f"The task still waits after {self._waited.days:,} days of skipped time, so the test gave up on it. "
                "Provide what it waits for, or name it in replace=."
            )
        if self._waits > EXACT_WAITS:
            wait = max(wait, min(self._waited, _MAX_BACKOFF), timedelta(seconds=1))
        self._waited += wait
        return wait


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """An event loop on the virtual clock.

    When only timers are pending, it calls `on_idle` with the seconds until the first, and blocks until it is woken.
    """

    def __init__(self, clock: VirtualClock, on_idle: Callable[[float], None]) -> None:
        self._clock, self._on_idle = clock, on_idle
        self._busy_threads = 0
        super().__init__(_Selector(self._real_timeout))

    def time(self) -> float:
        return time.monotonic() + self._clock.skipped.total_seconds()

    def run_in_executor(self, *args: Any) -> "asyncio.Future[Any]":  # type: ignore[override]
        future: asyncio.Future[Any] = super().run_in_executor(*args)
        self._busy_threads += 1
        future.add_done_callback(self._on_thread_done)
        return future

    def _on_thread_done(self, _: object) -> None:
        self._busy_threads -= 1

    def _real_timeout(self, timeout: float | None, files: int) -> float | None:
        """Return how long the selector really blocks."""
        # The loop itself watches one descriptor. With more, or with a busy thread, a timer may guard real work.
        if not timeout or files > 1 or self._busy_threads:
            return timeout
        self._on_idle(timeout)
        return None


class _Selector(selectors.DefaultSelector):
    """A selector that lets the loop change its timeout when no file is ready."""

    def __init__(self, real_timeout: Callable[[float | None, int], float | None]) -> None:
        super().__init__()
        self._real_timeout = real_timeout

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        return super().select(0) or super().select(self._real_timeout(timeout, len(self.get_map())))


@dataclass
class Captured:
    """What the kit captures of one task instance: the log of all its attempts, and the rest from the last one."""

    log: list[str] = field(default_factory=list)
    rendered: dict[str, Any] = field(default_factory=dict)
    error: BaseException | None = None
    events: list[reports.EmittedEvent] = field(default_factory=list)


@dataclass
class _Deferral:
    job: RunTrigger
    loop: VirtualTimeLoop
    #: When its sleep ends on the virtual clock. None while it is not sleeping.
    wakes_at: datetime | None = None


class KitSandbox(Sandbox):
    """A sandbox with a virtual clock. Whenever nothing can run, the clock skips to the next thing that can."""

    def __init__(self, store: Store, settings: Settings, masker: Masker, find_dag: Callable[[str], DAG | None]) -> None:
        super().__init__(store, settings, masker)
        self.clock = VirtualClock(self._sleep)
        self.logs = LogCapture()
        self.replacements: Mapping[TaskName, object] = {}
        self.captured: defaultdict[InstanceKey, Captured] = defaultdict(Captured)
        self._find_in_kit = find_dag
        #: By task instance and try number.
        self._backoffs: defaultdict[tuple[InstanceKey, int], WaitBackoff] = defaultdict(WaitBackoff)
        #: For each triggered run, by DAG id and run id: the ids of the DAGs that led to it.
        self._chains: dict[tuple[str, str], tuple[str, ...]] = {}
        self._running: RunTask | None = None
        #: When the running task's `execution_timeout` ends.
        self._deadline: datetime | None = None
        self._deferrals: dict[str, _Deferral] = {}
        #: From the triggers' threads: a trigger has fired, or (its id, seconds) if it has started to sleep.
        self._trigger_updates: queue.SimpleQueue[TriggerFired | tuple[str, float]] = queue.SimpleQueue()

    @contextlib.contextmanager
    def one_run(self) -> Iterator[None]:
        """Reset the captured results and capture output, for one call of `Kit.run`."""
        self.captured.clear()
        self._backoffs.clear()
        self._chains.clear()
        self.on_notice = self._show_progress
        with in_process.masked_output(self.masker, self.logs.append), in_process.intercept_os_exit():
            yield
            self._fail_unfinished_runs()

    def run_task(self, job: RunTask, dag: DAG) -> None:
        """Run one attempt of a task, or of its replacement, and capture its results."""
        task_id = job.task.task_id
        iteration, index = Position.of(job.task.map_index)
        most_exact_first = ((index, iteration), (None, iteration), (index, None), (None, None))
        names = (TaskName(dag.dag_id, task_id, *position) for position in most_exact_first)
        replacement = next((self.replacements[name] for name in names if name in self.replacements), NOTSET)
        self.start_task(job)
        self._running = job
        captured = self.captured[_key(job)]
        try:
            with self.logs.copying_to(captured.log):
                attempt = _KitAttempt(job, dag.task_dict[task_id], self, replacement, captured)
                self.send(in_process.fail_if_exited(job.id, lambda: run_attempt(attempt, job, self)))
        finally:
            self._running = self._deadline = None

    def close(self) -> None:
        """Stop the triggers that are still running."""
        for trigger in self._triggers.values():
            trigger.stop(task_ended=False)

    def send(self, message: Message) -> Reply:
        """Send a message to the scheduler. Limit the running task's waits and triggers, and capture its events."""
        if job := self._running:
            match message:
                case TriggerDagRun():
                    return self._trigger_from_task(message, job)
                case Suspended(awaited=TimeWait(moment)):
                    try:
                        message = replace(message, awaited=TimeWait(self._end_of_wait(job, moment - self.clock.now())))
                    except AirflowFailException as error:
                        self.captured[_key(job)].error = error
                        failure = log_failure("Failed", error)
                        message = Finished(launch=message.launch, outcome=Outcome.FAILED_FOR_GOOD, failure=failure)
                case Finished(outcome=Outcome.SUCCESS):
                    self.captured[_key(job)].events = message.events
        return self._submit(message)

    def tell(self, report: reports.Started | reports.Rendered | SetTimeout | reports.SensorSleeping) -> None:
        if isinstance(report, SetTimeout):
            self._deadline = None if report.timeout is None else self.clock.now() + report.timeout

    def test(self, dag: object, **options: Any) -> NoReturn:
        if parse_context.current_parse():
            super().test(dag)
        raise WindwardError("dag.test() cannot be called while a Kit is open. Call the kit's run(dag) instead.")

    def _adapt_task(self, dag: DAG, task: TaskSpec) -> TaskSpec:
        """Make a replaced empty task run. Retry delays are kept, since they take no real time."""
        if any((name.dag_id, name.task_id) == (dag.dag_id, task.task_id) for name in self.replacements):
            return replace(task, is_noop=False)
        return task

    def _find_dag(self, dag_id: str) -> DAG | None:
        return self._find_in_kit(dag_id)

    def _show_progress(self, notice: Notice) -> None:
        with self.logs.copying_to(None):
            show_progress(notice)

    def _fail_unfinished_runs(self) -> None:
        """Fail the runs that still wait, without callbacks, so that they cannot resume in a later `Kit.run`."""
        self.on_notice = lambda _: None
        with self.store.read() as tx:
            unfinished = runs.live_runs(tx)
        for run in unfinished:
            self.ask(MarkRuns(Selection(dag_id=run.dag_id, run_ids=[run.run_id]), RunState.FAILED))
        while self._jobs:
            self.send(reports.CallbacksDone(self._jobs.popleft().id))

    def _trigger_from_task(self, trigger: TriggerDagRun, job: RunTask) -> Reply:
        """Create the run that a task triggers, unless the chain of triggered runs is too long."""
        chain = (*self._chains.get((job.run.dag_id, job.run.run_id), (job.run.dag_id,)), trigger.dag_id)
        if len(chain) > MAX_CHAIN:
            problem = f"A test follows at most {MAX_CHAIN} runs that trigger each other: {' -> '.join(chain)}."
            return Reply(error=f"{problem} Name '{job.run.dag_id}:{job.task.task_id}' in replace= to end it.")
        reply = self._submit(replace(trigger, launch=job.id))
        if reply.error is None:
            self._chains[trigger.dag_id, reply.unwrap(RunInfo).run_id] = chain
        return reply

    def _start_trigger(self, job: TriggerJob) -> RunningTrigger:
        assert isinstance(job, RunTrigger), "only a server runs watchers"
        loop = VirtualTimeLoop(self.clock, lambda seconds: self._trigger_updates.put((job.id, seconds)))
        self._deferrals[job.id] = _Deferral(job, loop)
        with self.logs.copying_to(self.captured[_key(job)].log):
            return RunningTrigger(job, self._trigger_updates.put, loop=loop)

    def _wait(self) -> bool:
        """Wait for a busy trigger, or else skip to the next timer or end of a sleep. Return False if there is none."""
        self._deferrals = {wait: deferral for wait, deferral in self._deferrals.items() if wait in self._triggers}
        wake_times = [deferral.wakes_at for deferral in self._deferrals.values()]
        if None in wake_times:
            with contextlib.suppress(queue.Empty):
                self._on_trigger_update(self._trigger_updates.get(timeout=TRIGGER_SECONDS))
                self._step_scheduler()
                return True
        moment = min(filter(None, [self._scheduler.next_timer(), *wake_times]), default=None)
        if moment is None:
            return False
        self.clock.skip_to(moment)
        self._step_scheduler()
        for wait, deferral in self._deferrals.items():
            if deferral.wakes_at and deferral.wakes_at <= moment and wait in self._triggers:
                deferral.wakes_at = None
                with contextlib.suppress(RuntimeError):  # The loop is closed: the trigger's own thread woke it first.
                    deferral.loop.call_soon_threadsafe(lambda: None)
        return True

    def _on_trigger_update(self, update: TriggerFired | tuple[str, float]) -> None:
        if isinstance(update, TriggerFired):
            if self._triggers.pop(update.wait, None):
                self.send(update)
            return
        wait, seconds = update
        if deferral := self._deferrals.get(wait):
            try:
                deferral.wakes_at = self._end_of_wait(deferral.job, timedelta(seconds=seconds))
            except AirflowFailException as error:
                self._triggers.pop(wait).stop(task_ended=False)
                self.send(TriggerFired(wait, values.encode({"error": str(error)})))

    def _sleep(self, seconds: float) -> None:
        """Skip the clock ahead in place of a sleep. Raise if the task's `execution_timeout` ends first."""
        length = timedelta(seconds=seconds)
        end = self._end_of_wait(self._running, length) if self._running else self.clock.now() + length
        self.clock.skip_to(min(end, self._deadline or end))
        if self._deadline and self._deadline <= end:
            raise AirflowTaskTimeout("it was still waiting at the end of its execution_timeout")

    def _end_of_wait(self, job: RunTask | RunTrigger, length: timedelta) -> datetime:
        """Return when an attempt's wait ends, after back-off. Raise if the attempt has waited too often."""
        return self.clock.now() + self._backoffs[_key(job), job.task.try_number].next_wait(length)


class LogCapture:
    """Copies what each task prints or logs into that task's log."""

    def __init__(self) -> None:
        # A trigger inherits the context in which it was started. Threads that a task starts have no context, so their
        # output goes to the log of the running task.
        self._context_log: ContextVar[list[str] | None] = ContextVar("log", default=None)
        self._running_log: list[str] | None = None

    @contextlib.contextmanager
    def copying_to(self, log: list[str] | None) -> Iterator[None]:
        """Copy output into `log`, or into no log if it is None."""
        token = self._context_log.set(log)
        previous, self._running_log = self._running_log, log
        try:
            yield
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            self._context_log.reset(token)
            self._running_log = previous

    def append(self, text: str) -> None:
        """Add text to the log that output is being copied to, if there is one."""
        log = self._context_log.get()
        if log is None:
            log = self._running_log
        if log is not None:
            log.append(text)


class _KitAttempt(TaskAttempt):
    """An attempt that applies the task's replacement, captures its rendered fields and error, and sends no email."""

    def __init__(
        self, job: RunTask, task: BaseOperator, reporter: Reporter, replacement: object, captured: Captured
    ) -> None:
        super().__init__(job, task, reporter, test_mode=False)
        self._replacement, self._captured = replacement, captured
        captured.error = None

    def render(self) -> BaseOperator:
        task = super().render()
        self._captured.rendered = template_values(task)
        _apply_replacement(self._replacement, task, self.ti.try_number)
        return task

    def _handle_failure(self, error: BaseException) -> Finished | Suspended:
        self._captured.error = error
        self.task.email_on_failure = self.task.email_on_retry = False
        return super()._handle_failure(error)


def _apply_replacement(replacement: object, task: BaseOperator, try_number: int) -> None:
    """Replace the `execute` method of `task`, which is one attempt's rendered copy of the operator."""
    while isinstance(replacement, Fail) and replacement.times is not None and try_number > replacement.times:
        replacement, try_number = replacement.then, try_number - replacement.times
    if replacement is not NOTSET:
        task.start_from_trigger = False
        task.execute = lambda context: _apply_branching(task, context, _execute(replacement, task, context))  # type: ignore[method-assign]


def _execute(replacement: Any, task: BaseOperator, context: Context) -> Any:
    match replacement:
        case Return(value, xcoms):
            for key, pushed in xcoms.items():
                context["ti"].xcom_push(key, pushed)
            return value
        case Fail(error):
            raise AirflowException(error) if isinstance(error, str) else error
        case Skip(reason):
            raise AirflowSkipException(reason)
        case BaseException():
            raise replacement
        case type() if issubclass(replacement, BaseException | Return | Fail | Skip):
            return _execute(replacement(), task, context)
        case _ if callable(replacement):
            result = _call_function(replacement, task, context)
            return _execute(result, task, context) if isinstance(result, Return | Fail | Skip) else result
    return replacement


def _call_function(function: Callable[..., Any], task: BaseOperator, context: Context) -> Any:
    """Call a replacement function with the arguments that it names, from the context and the task's own arguments."""
    offered = {**context, **(getattr(task, "op_kwargs", None) or {})}
    original, positional = getattr(task, "python_callable", None), getattr(task, "op_args", None)
    if original and positional:
        offered |= inspect.signature(original).bind_partial(*positional).arguments
    return run_to_completion(function(**determine_kwargs(function, (), offered)), context, function)


def _apply_branching(task: BaseOperator, context: Context, result: Any) -> Any:
    """If the task is a branch or a short circuit, skip the tasks that its result rules out. Return the result."""
    if isinstance(task, BranchMixIn | BranchSQLOperator):
        task.skip_all_except(context["ti"], result)
    elif isinstance(task, ShortCircuitOperator) and not result:
        task.skip_downstream(everything=task.ignore_downstream_trigger_rules)
    return result


def _key(job: RunTask | RunTrigger) -> InstanceKey:
    return job.run.dag_id, job.run.run_id, job.task.task_id, job.task.map_index
