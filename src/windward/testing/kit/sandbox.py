"""The kit's sandbox. Whenever nothing can run, its clock skips to the next thing that can."""

import contextlib
import functools
import queue
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NoReturn

from msgspec.structs import replace

from windward.model.errors import WindwardError
from windward.model.plans import Selection
from windward.model.states import RunState
from windward.model.waits import Until
from windward.protocol import values
from windward.protocol.commands import MarkRuns, Trigger
from windward.protocol.jobs import Deadline, Described, Hosted, RunInfo, RunTask, RunTrigger, Work
from windward.protocol.reports import Closed, Dozing, Finished, Fired, Outcome, Rendered, Started, Suspended
from windward.protocol.requests import Reply
from windward.runner.attempt import carry_out
from windward.runner.callbacks import run_callback
from windward.runner.failures import log_failure
from windward.runner.triggers import TriggerRun
from windward.scheduler.messages import Message, Notice
from windward.sdk import authoring
from windward.sdk.authoring import NOTSET, Reading
from windward.sdk.dag import DAG
from windward.sdk.exceptions import AirflowFailException, AirflowTaskTimeout
from windward.secrets.masking import Masker
from windward.settings import Settings
from windward.store import runs
from windward.store.database import Store
from windward.testing import console, exits
from windward.testing.kit.attempts import Seen, WatchedAttempt
from windward.testing.kit.names import Name
from windward.testing.kit.output import Logs
from windward.testing.kit.skipping import Patience, SkippingClock, SkippingLoop
from windward.testing.sandbox import Sandbox
from windward.testing.trial import answer_by_default

#: Real seconds for which a trigger may wait on a socket or a thread before the clock skips on regardless.
TRIGGER_SECONDS = 30

#: How long a chain of runs that trigger each other may get. A cycle would never end.
MAX_CHAIN = 10

#: A DAG, a run, a task and a map index.
Key = tuple[str, str, str, int]


@dataclass
class _Deferred:
    job: RunTrigger
    loop: SkippingLoop
    #: None while it is at work.
    wakes_at: datetime | None = None


class Rig(Sandbox):
    def __init__(self, store: Store, settings: Settings, masker: Masker, find: Callable[[str], DAG | None]) -> None:
        super().__init__(store, settings, masker)
        self.clock, self.logs = SkippingClock(self._sleep), Logs()
        self.replacements: Mapping[Name, object] = {}
        self.seen: defaultdict[Key, Seen] = defaultdict(Seen)
        self._finder = find
        self._patience: defaultdict[tuple[Key, int], Patience] = defaultdict(Patience)
        self._chains: dict[tuple[str, str], tuple[str, ...]] = {}
        self._running: RunTask | None = None
        self._deadline: datetime | None = None
        self._deferred: dict[str, _Deferred] = {}
        #: From triggers' threads: that one has ended, or for how long it sleeps.
        self._news: queue.SimpleQueue[Fired | tuple[str, float]] = queue.SimpleQueue()

    def add(self, dag: DAG, described: Described) -> None:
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
        with self.logs.kept(self.masker), exits.raised_instead():
            yield
            self._end_what_waits()

    def _end_what_waits(self) -> None:
        """Or it could wake up in the next round. The test has seen it waiting, so no callback hears of this."""
        self.on_notice = lambda _: None
        with self.store.read() as tx:
            unfinished = runs.live(tx)
        for run in unfinished:
            self.ask(MarkRuns(Selection(dag_id=run.dag_id, run_ids=[run.run_id]), RunState.FAILED))
        while self.jobs:
            self.send(Closed(self.jobs.popleft().id))

    def play(self) -> None:
        while self.jobs or answer_by_default(self) or self.wait():
            if self.jobs:
                self._do(self.jobs.popleft())

    def close(self) -> None:
        for trigger in self._triggers.values():
            trigger.stop(for_good=False)

    def send(self, message: Message) -> Reply:
        match message:
            case Trigger() if self._running:
                return self._trigger(message, self._running)
            case Suspended(awaited=Until(moment)) if self._running:
                try:
                    message = replace(message, awaited=Until(self._end_of(self._running, moment - self.clock.now())))
                except AirflowFailException as error:
                    self.seen[_key(self._running)].error, failure = error, log_failure("Failed", error)
                    message = Finished(launch=message.launch, outcome=Outcome.FAILED_FOR_GOOD, failure=failure)
            case Finished(outcome=Outcome.SUCCESS) if self._running:
                self.seen[_key(self._running)].events = message.events
        return self._submit(message)

    def _trigger(self, order: Trigger, by: RunTask) -> Reply:
        chain = (*self._chains.get((by.run.dag_id, by.run.run_id), (by.run.dag_id,)), order.dag_id)
        if len(chain) > MAX_CHAIN:
            fix = f"Name '{by.run.dag_id}:{by.task.task_id}' in replace= to end it."
            return Reply(error=f"A test follows {MAX_CHAIN} runs that trigger each other: {' -> '.join(chain)}. {fix}")
        reply = self._submit(replace(order, launch=by.id))
        if reply.error is None:
            self._chains[order.dag_id, reply.unwrap(RunInfo).run_id] = chain
        return reply

    def tell(self, news: Started | Rendered | Deadline | Dozing) -> None:
        if isinstance(news, Deadline):
            self._deadline = None if news.timeout is None else self.clock.now() + news.timeout

    def test(self, dag: object, **options: Any) -> NoReturn:
        if authoring.reading():
            super().test(dag)
        raise WindwardError("dag.test() cannot be called while a Kit is open. Call the kit's run(dag) instead.")

    def wait(self) -> bool:
        self._deferred = {wait: each for wait, each in self._deferred.items() if wait in self._triggers}
        if not all(each.wakes_at for each in self._deferred.values()):
            with contextlib.suppress(queue.Empty):
                self._hear(self._news.get(timeout=TRIGGER_SECONDS))
                self._catch_up()
                return True
        times = (self._scheduler.next_alarm(), *(each.wakes_at for each in self._deferred.values()))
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

    def _hear(self, news: Fired | tuple[str, float]) -> None:
        if isinstance(news, Fired):
            if self._triggers.pop(news.wait, None):
                self.send(news)
        elif deferred := self._deferred.get(news[0]):
            try:
                deferred.wakes_at = self._end_of(deferred.job, timedelta(seconds=news[1]))
            except AirflowFailException as error:
                self._triggers.pop(news[0]).stop(for_good=False)
                self.send(Fired(news[0], values.encode({"error": str(error)})))

    def _do(self, job: Work) -> None:
        dag, task_id = self.dags[job.run.dag_id], job.task.task_id
        with authoring.within(Reading(dag.fileloc, dag.dialect, wanted=(dag.dag_id, task_id))):
            if not isinstance(job, RunTask):
                self.send(run_callback(job, dag))
                return
            for_all = self.replacements.get(Name(dag.dag_id, task_id, None), NOTSET)
            replacement = self.replacements.get(Name(dag.dag_id, task_id, job.task.map_index), for_all)
            console.show_start(job)
            self.send(Started(launch=job.id))
            self._running, seen = job, self.seen[_key(job)]
            try:
                with self.logs.going_to(seen.log):
                    attempt = WatchedAttempt(job, dag.task_dict[task_id], self, replacement, seen)
                    self.send(exits.unless_exited(job.id, lambda: carry_out(attempt, job, self)))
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

    def _start(self, job: Hosted) -> TriggerRun:
        assert isinstance(job, RunTrigger), "only a server runs watchers"
        loop = SkippingLoop(self.clock, functools.partial(self._idle, job.id))
        self._deferred[job.id] = _Deferred(job, loop)
        with self.logs.going_to(self.seen[_key(job)].log):
            return TriggerRun(job, self._news.put, loop=loop)

    def _idle(self, wait: str, seconds: float) -> None:
        self._news.put((wait, seconds))

    def _find(self, dag_id: str) -> DAG | None:
        return self._finder(dag_id)

    def _show(self, notice: Notice) -> None:
        with self.logs.going_to(None):
            console.show_progress(notice)


def _key(job: RunTask | RunTrigger) -> Key:
    return job.run.dag_id, job.run.run_id, job.task.task_id, job.task.map_index
