"""The scheduler itself: take messages, let the engine decide, commit, and say what to do next.

It has no clock, loop or process of its own. The server, `dags test` and the tests each drive it.
"""

import itertools
import logging
import uuid
from collections import deque
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

import msgspec

from windward.engine import alerts
from windward.engine.run import ActiveRun
from windward.engine.task import Task
from windward.engine.turn import Turn
from windward.logs.files import remove_logs
from windward.model.errors import WindwardError
from windward.model.ids import MAX_ID_LENGTH
from windward.model.reasons import Failure
from windward.model.records import Observation
from windward.protocol import commands
from windward.protocol.jobs import Consulted, Examined, Loaded, RunWatcher
from windward.protocol.reports import (
    Closed,
    Dozing,
    Finished,
    Fired,
    Interrupted,
    NotStarted,
    Outcome,
    Rendered,
    Started,
    Suspended,
)
from windward.protocol.requests import ClaimScratch, PushXCom, Reply, SetState, SetVariable
from windward.scheduler import (
    admin,
    assets,
    auditing,
    backfills,
    callbacks,
    catalog,
    consulting,
    deleting,
    gates,
    queries,
    repairs,
    runs,
    state_stores,
    tasks,
    waits,
    watchers,
)
from windward.scheduler.messages import Actions, FileGone, FileLoaded, FromInbox, Message, Stopping
from windward.scheduler.restore import restore
from windward.scheduler.state import State
from windward.scheduler.step import Role, Step
from windward.settings import Settings
from windward.store import blobs, inbox, ownership
from windward.store.database import Store, StoreUnavailableError

log = logging.getLogger(__name__)

T = TypeVar("T")
OnReply = Callable[[Reply], object]

MAX_BATCH = 500

_HANDLERS: dict[type, Callable[[Step, Any], object]] = {
    Started: tasks.started,
    PushXCom: tasks.push_xcom,
    ClaimScratch: tasks.claim_scratch,
    SetState: state_stores.set_value,
    Rendered: tasks.rendered,
    Dozing: tasks.dozing,
    Suspended: tasks.suspended,
    Fired: waits.fired,
    Consulted: consulting.answered,
    Examined: gates.answered,
    commands.Observe: watchers.observe,
    Finished: tasks.finished,
    NotStarted: tasks.cut_off,
    Interrupted: tasks.cut_off,
    Closed: tasks.closed,
    FileLoaded: catalog.file_loaded,
    FileGone: catalog.file_gone,
    commands.Trigger: runs.trigger,
    commands.Clear: repairs.clear,
    commands.Mark: repairs.mark,
    commands.MarkRuns: repairs.mark_runs,
    commands.SetNote: repairs.set_note,
    commands.SetXCom: repairs.set_xcom,
    commands.CreateBackfill: backfills.create,
    commands.SteerBackfill: backfills.steer,
    commands.Respond: waits.respond,
    commands.EmitEvent: assets.emit_by_hand,
    commands.DropEvents: assets.drop_events,
    commands.DeleteRun: deleting.delete_run,
    commands.DeleteDag: deleting.delete_dag,
    commands.Prune: deleting.prune,
    commands.DropExpiredState: state_stores.drop_expired,
    commands.SetPaused: admin.set_paused,
    commands.SetPool: admin.set_one,
    commands.SetConnection: admin.set_one,
    SetVariable: admin.set_one,
    commands.SetMany: admin.set_many,
    commands.RotateKey: admin.rotate_key,
}


class _HalfDoneError(Exception):
    """A part of a `Together` was refused after others had been applied."""

    def __init__(self, refusal: Reply) -> None:
        self.refusal = refusal


class Scheduler:
    """Whoever makes one must hold the lease."""

    def __init__(
        self, store: Store, settings: Settings, role: Role, new_id: Callable[[], str] = lambda: uuid.uuid4().hex
    ) -> None:
        #: None until the first step, and after one that failed. Others may read it, and must not change it.
        self.state: State | None = None
        self._store, self._settings, self._role, self._new_id = store, settings, role, new_id
        self._waiting: deque[tuple[Message, OnReply | None]] = deque()
        self._suspects = 0
        #: As of the last commit. They run on while the state is read again, and the store does not know of them.
        self._watchers: dict[str, RunWatcher] = {}
        self._stopping = False
        self.loaded_at: dict[str, datetime] = {}
        with store.write() as tx:
            self._epoch = ownership.take_over(tx)
            blobs.give_up_all(tx)  # Whoever was writing them has died.
            #: A task can come by a secret without asking for it, so the stored ones are known from the start.
            self.masker = queries.known_secrets(tx, settings)

    def submit(self, message: Message, on_reply: OnReply | None = None) -> None:
        """`on_reply` is called once the message's effects have committed."""
        self._waiting.append((message, on_reply))

    def has_work(self, now: datetime) -> bool:
        alarm = self.next_alarm()
        return bool(self._waiting) or self.state is None or (alarm is not None and alarm <= now)

    def next_alarm(self) -> datetime | None:
        times = (
            (self.state.alarms.earliest(), self.state.queue.relabel_at)
            if self.state and self._role is not Role.CLERK
            else ()
        )
        return min(filter(None, times), default=None)

    def step(self, now: datetime) -> Actions:
        """Commit the messages that wait, and all that follows from them. If this raises, none is lost."""
        # After a failure, first step with no message: if that fails too, no message is to blame.
        size = 0 if self._suspects and self.state is None else 1 if self._suspects else MAX_BATCH
        batch = list(itertools.islice(self._waiting, size))
        try:
            replies, actions = self._commit([message for message, _ in batch], now)
        except _HalfDoneError:  # The batch comes again, with a refusal in that command's place.
            self.state = None
            return Actions()
        except BaseException as error:
            self.state = None
            outside = isinstance(error, StoreUnavailableError | ownership.LeaseLostError)
            if outside or not batch or not isinstance(error, Exception):
                raise
            log.exception("A step failed, and has been rolled back")
            if self._suspects:
                self._set_aside(error)
            self._suspects = self._suspects or len(batch)
            return Actions()
        self._suspects = max(self._suspects - len(replies), 0)
        for reply in replies:
            if on_reply := self._waiting.popleft()[1]:
                on_reply(reply)
        return actions

    def _commit(self, messages: list[Message], now: datetime) -> tuple[list[Reply], Actions]:
        with self._store.write() as tx:
            state = self.state or State(tx, self._settings)
            state.counters.sequence += 1
            self._stopping = state.limits.stopping = self._stopping or Stopping() in messages
            turn = Turn(now, self._new_id)
            step = Step(tx, turn, state, self._role, self._settings, self._store.cipher, self.masker, self.loaded_at)
            if self.state is None:
                state.running_watchers = dict(self._watchers)
                restore(step)
            replies = []
            for position, message in enumerate(messages):
                try:
                    replies.append(_handle(step, message))
                except _HalfDoneError as error:
                    self._refuse(position, error.refusal)
                    raise
                _follow_up(step)
                if step.start_afresh:  # The rest wait for the next step.
                    break
            if self._role is not Role.CLERK and not step.start_afresh:
                _advance(step)
            ownership.seal(step.flushed(), self._epoch, state.counters)
        self.state = None if step.start_afresh else state
        self._watchers = dict(state.running_watchers)
        if step.actions.retire_old_keys:
            self._store.cipher.retire_old_keys()
        remove_logs(self._settings.log_folder, step.actions.stale_logs)
        return replies, step.actions

    def _refuse(self, position: int, refusal: Reply) -> None:
        message, on_reply = self._waiting[position]
        refused = FromInbox(message.row, refusal, message.actor) if isinstance(message, FromInbox) else refusal
        self._waiting[position] = refused, on_reply

    def _set_aside(self, error: Exception) -> None:
        """Replace the message that cannot be applied, so that what waits for it learns why and goes on."""
        message, on_reply = self._waiting.popleft()
        failure = Failure("InternalError", f"it could not be stored ({type(error).__name__}); see the server's output")
        refusal = Reply(refusal=str(failure))
        match message:
            case Suspended(launch=launch):
                self._waiting.appendleft((Finished(launch=launch, outcome=Outcome.FAILED, failure=failure), on_reply))
            case Finished() if message.failure != failure:
                plain = Finished(
                    launch=message.launch, outcome=Outcome.FAILED, failure=failure, lingers=message.lingers
                )
                self._waiting.appendleft((plain, on_reply))
            case FileLoaded(loaded) if loaded.error != failure:
                self._waiting.appendleft((FileLoaded(Loaded(path=loaded.path, error=failure)), on_reply))
            case FromInbox(row, command, actor) if not isinstance(command, Reply):
                self._waiting.appendleft((FromInbox(row, refusal, actor), on_reply))
            case _ if on_reply:
                on_reply(refusal)


def _handle(step: Step, message: Message, actor: str | None = None) -> Reply:
    match message:
        case Reply():
            return message
        case Stopping():
            return Reply()
        case FromInbox(row, command, by):
            # The reply commits with the effects, so a command applies once, or never if it was withdrawn.
            if inbox.is_waiting(step.tx, row):
                inbox.answer(step.tx, row, msgspec.msgpack.encode(_handle(step, command, by)))
            return Reply()
        case commands.Together():
            return _handle_together(step, message, actor)
    if isinstance(message, commands.Command) and (task := step.state.launches.get(getattr(message, "launch", ""))):
        actor = f"task {task.run.record.dag_id}.{task.spec.task_id}"
    step.actor = actor and actor[:MAX_ID_LENGTH]
    try:
        result = _HANDLERS[type(message)](step, message)
    except WindwardError as refusal:  # Handlers refuse before they change anything.
        return Reply.refusing(type(refusal)(step.masker.mask(str(refusal))))
    if step.actor:
        auditing.record(step, step.actor, message, result)
    return Reply.of(result)


def _handle_together(step: Step, together: commands.Together, actor: str | None) -> Reply:
    replies: list[Reply] = []
    for part in together.commands:
        reply = _handle(step, part, actor)
        if reply.refusal is not None:
            if replies:
                raise _HalfDoneError(reply)
            return reply
        replies.append(reply)
        _follow_up(step)
    return Reply.of(replies)


def _advance(step: Step) -> None:
    state = step.state
    for sleeper in list(state.alarms.due(step.now)):
        if isinstance(sleeper, Task):
            sleeper.run.offer(step.turn, sleeper)
        elif isinstance(sleeper, ActiveRun):
            alerts.ring(step.turn, sleeper)
        elif isinstance(sleeper, Observation):
            state.to_examine[sleeper.id] = None
        elif isinstance(sleeper, str):
            step.tend(sleeper)
        else:
            state.watchers_due = True
    _follow_up(step)
    due, step.to_tend = step.to_tend, {}
    for dag_id in due:
        runs.tend(step, state.dags[dag_id])
        _follow_up(step)
    # Runs that ended as they began make room for more, in the next step: a long catch-up must not be one commit.
    for dag_id in step.to_tend:
        state.alarms.set(dag_id, step.now)
    waits.review(step)
    _follow_up(step)
    tasks.launch_ready(step)
    callbacks.launch_owed(step)
    waits.start_triggers(step)
    watchers.review(step)
    consulting.ask_all(step)
    gates.ask_all(step)


def _follow_up(step: Step) -> None:
    """Act on what the engine has decided, until that leads to nothing more."""
    turn, state = step.turn, step.state
    while True:
        for when, sleeper in _drain(turn.alarms):
            state.alarms.set(sleeper, when)
        for wait in _drain(turn.dropped_waits):
            waits.forget(step, wait)
        for task in _drain(turn.abandoned):
            tasks.claim(step, task)
        for task in _drain(turn.ready):
            state.queue.add(task)
        for task in _drain(turn.settled):
            tasks.settled(step, task)
            state_stores.settled(step, task)
        for run in _drain(turn.ended):
            runs.ended(step, run)
        for callback in _drain(turn.callbacks):
            callbacks.take_on(step, callback)
        step.actions.stops += _drain(turn.stops)
        if not turn.need_past:
            return
        for task in _drain(turn.need_past):
            tasks.consult_past(step, task)


def _drain(items: list[T]) -> list[T]:
    taken = items.copy()
    items.clear()
    return taken
