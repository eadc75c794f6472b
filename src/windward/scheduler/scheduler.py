"""The scheduler itself: take messages, let the engine decide, commit, and say what to do next.

It has no clock, loop or process of its own. The server, `dags test` and the tests each drive it.
"""

import gc
import itertools
import logging
import uuid
from collections import deque
from collections.abc import Callable
from datetime import datetime
from typing import cast

import msgspec

from windward.engine.state import Effects
from windward.logs.writer import remove_logs
from windward.model.reasons import Failure, Reason
from windward.protocol.jobs import ParseResult, RunWatcher
from windward.protocol.reports import Finished, Outcome, Suspended
from windward.protocol.task_api import Reply
from windward.protocol.worker_api import TaskMessage
from windward.queries import lookups
from windward.scheduler.messages import Actions, FileParsed, InboxMessage, Message, Stopping
from windward.scheduler.recovery import recover
from windward.scheduler.routing import HalfDoneError, handle
from windward.scheduler.state import State
from windward.scheduler.step import Role, Step
from windward.scheduler.tick import advance, follow_up
from windward.secrets.masking import SharedMasker
from windward.settings import Settings
from windward.store import cluster
from windward.store.db import quarantine
from windward.store.db.database import DamagedRowError, Store, StoreUnavailableError
from windward.store.objects import blobs

log = logging.getLogger(__name__)

OnReply = Callable[[Reply], object]

MAX_BATCH = 500


def tune_garbage_collector() -> None:
    """For a process that schedules. Active runs are many objects that live long, and each collection walks them."""
    gc.set_threshold(20_000, 10, 20)


class Scheduler:
    """Making one takes the lease of a shared database, or raises. For SQLite, its maker must hold the file lock."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        role: Role,
        new_id: Callable[[], str] = lambda: uuid.uuid4().hex,
        *,
        server: str | None = None,
        masker: SharedMasker | None = None,
    ) -> None:
        #: None until the first step, and after one that failed. Others may read it, and must not change it.
        self.state: State | None = None
        self._store, self._settings, self._role, self._new_id = store, settings, role, new_id
        self._waiting: deque[tuple[Message, OnReply | None]] = deque()
        self._suspects = 0
        #: As of the last commit. They run on while the state is read again, and the store does not know of them.
        self._watchers: dict[str, RunWatcher] = {}
        self._stopping, self._server = False, server
        #: A step whose commit was sent and not confirmed, with its replies.
        self._in_doubt: tuple[list[Reply], Step] | None = None
        #: While this is set, no task starts. It takes effect at the next step.
        self.disk_shortage: Reason | None = None
        self.loaded_at: dict[str, datetime] = {}
        with store.write() as tx:
            self.epoch = cluster.take_leadership(tx, server, settings.scheduler.lease_timeout)
            self.installation = cluster.installation_id(tx)
            if not store.backend.is_shared:
                blobs.abandon_all(tx)  # Whoever was writing them has died.
            #: A task can come by a secret without asking for it, so the stored ones are known from the start.
            self.masker = masker or lookups.load_masker(tx, settings)

    def submit(self, message: Message, on_reply: OnReply | None = None) -> None:
        """`on_reply` is called once the message's effects have committed."""
        self._waiting.append((message, on_reply))

    def has_work(self, now: datetime) -> bool:
        alarm = self.next_timer()
        return self.state is None or bool(self._waiting or self.state.untended) or (alarm is not None and alarm <= now)

    def next_timer(self) -> datetime | None:
        times = (
            (self.state.alarms.earliest(), self.state.queue.relabel_at)
            if self.state and self._role is not Role.CLERK
            else ()
        )
        return min(filter(None, times), default=None)

    def step(self, now: datetime) -> Actions:
        """Commit the messages that wait, and all that follows from them. If this raises, none is lost."""
        if settled := self._settle_doubt():
            return self._answer(*settled)
        # After a failure, first step with no message: if that fails too, no message is to blame.
        size = 0 if self._suspects and self.state is None else 1 if self._suspects else MAX_BATCH
        batch = list(itertools.islice(self._waiting, size))
        try:
            replies, step = self._commit([message for message, _ in batch], now)
        except HalfDoneError:  # The batch comes again, with a refusal in that command's place.
            self.state = None
            return Actions()
        except DamagedRowError as error:
            self.repair(error)
            return Actions()
        except BaseException as error:
            self.state = None
            outside = isinstance(error, StoreUnavailableError | cluster.LeadershipLostError)
            if outside or not isinstance(error, Exception):
                raise
            with self._store.read() as tx:  # What a former leader writes can clash before it comes to the fence.
                cluster.last_commit(tx, self.epoch)
            if not batch:
                raise
            log.exception("A step failed, and has been rolled back")
            if self._suspects:
                self._set_aside(error)
            self._suspects = self._suspects or len(batch)
            return Actions()
        return self._answer(replies, step)

    def repair(self, error: DamagedRowError) -> None:
        """Set aside the values that keep it from scheduling. A command that only stands in for a server raises."""
        self.state = None
        if self._role is Role.CLERK:
            raise error
        with self._store.read() as tx:
            places = quarantine.find_unreadable(tx, error.decoder)
        if not places:
            raise error
        with self._store.write() as tx:
            cluster.last_commit(tx, self.epoch)
            quarantine.quarantine_values(tx, places)

    def _settle_doubt(self) -> tuple[list[Reply], Step] | None:
        """A link can drop after the database has committed. Doing that step again would do its work twice."""
        if not self._in_doubt:
            return None
        with self._store.write() as tx:
            sequence = cluster.last_commit(tx, self.epoch)
        doubted, self._in_doubt = self._in_doubt, None
        return doubted if sequence == doubted[1].state.counters.sequence else None

    def _answer(self, replies: list[Reply], step: Step) -> Actions:
        self._watchers = dict(step.state.running_watchers)
        if step.actions.retire_old_keys:
            self._store.cipher.retire_old_keys()
        remove_logs(self._settings.log_folders, step.actions.stale_logs)
        self._suspects = max(self._suspects - len(replies), 0)
        for reply in replies:
            if on_reply := self._waiting.popleft()[1]:
                on_reply(reply)
        return step.actions

    def _commit(self, messages: list[Message], now: datetime) -> tuple[list[Reply], Step]:
        with self._store.write() as tx:
            state = self.state or State(tx, self._settings)
            state.counters.sequence += 1
            self._stopping = state.limits.stopping = self._stopping or Stopping() in messages
            state.limits.disk_shortage = self.disk_shortage
            step = Step(
                tx=tx,
                turn=Effects(now, self._new_id),
                state=state,
                role=self._role,
                settings=self._settings,
                cipher=self._store.cipher,
                masker=self.masker,
                loaded_at=self.loaded_at,
                server=self._server,
            )
            if self.state is None:
                # Another server may have changed them, or a step that was rolled back.
                lookups.load_masker(tx, self._settings, self.masker)
                state.running_watchers = dict(self._watchers)
                recover(step)
            replies = []
            for position, message in enumerate(messages):
                try:
                    replies.append(handle(step, message))
                except HalfDoneError as error:
                    self._refuse(position, error.refusal)
                    raise
                follow_up(step)
                if step.reload_state:  # The rest wait for the next step.
                    break
            if self._role is not Role.CLERK and not step.reload_state:
                advance(step)
            cluster.fence(step.flushed(), self.epoch, state.counters)
            self._in_doubt = replies, step
        self.state, self._in_doubt = None if step.reload_state else state, None
        return replies, step

    def _refuse(self, position: int, refusal: Reply) -> None:
        message, on_reply = self._waiting[position]
        refused = InboxMessage(message.row, refusal, message.actor) if isinstance(message, InboxMessage) else refusal
        self._waiting[position] = refused, on_reply

    def _set_aside(self, error: Exception) -> None:
        """Replace the message that cannot be applied, so that what waits for it learns why and goes on."""
        message, on_reply = self._waiting.popleft()
        failure = Failure("InternalError", f"it could not be stored ({type(error).__name__}); see the server's output")
        if stand_in := _stand_in(message, failure):
            self._waiting.appendleft((stand_in, on_reply))
        elif on_reply:
            on_reply(Reply(error=str(failure)))


def _stand_in(message: Message, failure: Failure) -> Message | None:
    match message:
        case Suspended(launch=launch):
            return Finished(launch=launch, outcome=Outcome.FAILED, failure=failure)
        case Finished() if message.failure != failure:
            return Finished(
                launch=message.launch, outcome=Outcome.FAILED, failure=failure, runs_callbacks=message.runs_callbacks
            )
        case FileParsed(loaded) if loaded.error != failure:
            return FileParsed(ParseResult(path=loaded.path, error=failure))
        case TaskMessage(request=Suspended() | Finished() as report) if plain := _stand_in(report, failure):
            return msgspec.structs.replace(message, progress=[], request=plain)
        case InboxMessage(row, command, actor) if not isinstance(command, Reply):
            return InboxMessage(
                row, cast(TaskMessage | None, _stand_in(command, failure)) or Reply(error=str(failure)), actor
            )
    return None
