"""The scheduler's main class: it takes messages, commits their effects in steps, and returns what to do next.

It has no clock, loop or process of its own. The server, `dags test` and the tests each drive it.
"""

import gc
import itertools
import logging
import uuid
from collections import Counter, deque
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import cast

from msgspec.structs import replace

from windward.engine.state import Effects
from windward.model.errors import WindwardError
from windward.model.reasons import Failure, Reason
from windward.protocol.jobs import ParseResult, RunWatcher
from windward.protocol.reports import Finished, Outcome, Suspended
from windward.protocol.task_api import Reply
from windward.protocol.worker_api import TaskMessage
from windward.queries import lookups
from windward.scheduler import bulk
from windward.scheduler.messages import Actions, FileParsed, InboxMessage, Message, Stopping
from windward.scheduler.recovery import Recovery
from windward.scheduler.routing import handle
from windward.scheduler.scheduling_pass import apply_effects, run_pass
from windward.scheduler.state import State
from windward.scheduler.step import SchedulerMode, Step
from windward.secrets.masking import SharedMasker
from windward.settings import Settings
from windward.store import cluster
from windward.store.db import maintenance
from windward.store.db.database import DamagedRowError, Store, StoreUnavailableError, Transaction
from windward.worker.node_dir import LocalWorkerDir

log = logging.getLogger(__name__)

OnReply = Callable[[Reply], object]

MAX_BATCH = 500
#: A bulk command is ended with an error after this many of its steps have failed.
MAX_BULK_FAILURES = 3
#: While other messages keep arriving, a bulk command gets a step this often.
BULK_INTERVAL = timedelta(milliseconds=100)
#: How long a caller should wait between two steps that only advance a bulk command, so that other writers get the lock.
BULK_PAUSE_SECONDS = 0.01


def tune_garbage_collector() -> None:
    """Make Python's garbage collections rare and short. Call this after the imports, before any state is loaded."""
    gc.freeze()  # No collection then has to walk the modules.
    # Active runs are many long-lived objects. A young collection walks at most 50,000, and a full one is rare.
    gc.set_threshold(10_000, 4, 80)


class Scheduler:
    """The only writer of run state.

    Creating one takes the leadership of a shared database, or raises. On SQLite the caller must hold the file lock.
    """

    def __init__(
        self,
        store: Store,
        settings: Settings,
        mode: SchedulerMode,
        new_id: Callable[[], str] = lambda: uuid.uuid4().hex,
        *,
        server: str | None = None,
        masker: SharedMasker | None = None,
    ) -> None:
        #: None until it has been read from the store, and after a step that failed. Others may only read it.
        self.state: State | None = None
        #: While this is set, no task starts. It takes effect at the next step.
        self.disk_shortage: Reason | None = None
        #: The node id of the worker that gets the next steps' local launches. See `Actions.local_worker`.
        self.local_worker: str | None = None
        #: While this is set, no trigger times out. `RestartTriggers` must follow.
        self.awaits_triggers = False
        #: While this is set, timeouts and deadlines wait. See `Effects.awaits_results`.
        self.awaits_results = False
        self.mode = mode
        #: When each DAG file was last parsed.
        self.parsed_at: dict[str, datetime] = {}
        self._store = store
        self._settings = settings
        self._new_id = new_id
        self._server = server
        self._stopping = False
        #: The reading of the state, between its steps.
        self._recovery: Recovery | None = None
        self._messages: deque[tuple[Message, OnReply | None]] = deque()
        #: How many messages have been answered.
        self._answered = 0
        #: While messages wait: a time, and how many had arrived by then. Timers up to that time wait for those.
        self._backlog: tuple[datetime, int] | None = None
        #: After a failed step: how many of its messages are still to be retried one at a time.
        self._retry_singly = 0
        #: The watchers that ran at the last commit. The store does not record them, and they outlive a reload.
        self._watchers: dict[str, RunWatcher] = {}
        #: A step whose commit was sent and not confirmed, with its replies.
        self._unconfirmed_commit: tuple[list[Reply], Step] | None = None
        self._bulk_advanced_at = datetime.min.replace(tzinfo=UTC)
        #: The id of the bulk command that is being advanced, so that a failed step can be attributed to it.
        self._advancing: str | None = None
        self._bulk_failures: Counter[str] = Counter()
        with store.write() as tx:
            self.epoch = cluster.take_leadership(tx, server, settings.scheduler.lease_timeout)
            self.installation = cluster.installation_id(tx)
            # A task can obtain a secret without asking the server, so all stored ones are masked from the start.
            self.masker = masker or lookups.load_masker(tx, settings)

    def submit(self, message: Message, on_reply: OnReply | None = None) -> None:
        """Queue a message for the next step. `on_reply` is called once its effects have committed."""
        self._messages.append((message, on_reply))

    def has_work(self, now: datetime) -> bool:
        """Return whether `step` has anything to do."""
        return self.has_urgent_work(now) or bool(self.state and self.state.bulk)

    def has_urgent_work(self, now: datetime) -> bool:
        """Return whether `step` has anything to do besides advancing a bulk command."""
        if self.state is None or self._messages:
            return True
        if self.mode.runs_tasks and (self.state.dirty_dags or self.state.unfinished_pass):
            return True
        timer = self.next_timer()
        return timer is not None and timer <= now

    def next_timer(self) -> datetime | None:
        """Return when the next step is needed even if no message arrives."""
        if not self.state or not self.mode.runs_tasks:
            return None
        return min(filter(None, (self.state.timers.earliest(), self.state.queue.refresh_at)), default=None)

    def step(self, now: datetime) -> Actions:
        """Commit the queued messages and all that follows from them. If this raises, no message is lost."""
        if committed := self._check_unconfirmed_commit():
            return self._after_commit(*committed)
        batch = [message for message, _ in itertools.islice(self._messages, self._batch_size(now))]
        self._advancing = None
        try:
            replies, step = self._commit(batch, now)
        except bulk.PartlyAppliedError:  # The next step repeats the batch, with an error in place of that command.
            self.state = None
        except DamagedRowError as error:
            self.quarantine(error)
        except BaseException as error:
            self.state = None
            is_external = isinstance(error, StoreUnavailableError | cluster.LeadershipLostError)
            if is_external or not isinstance(error, Exception):
                raise
            with self._store.read() as tx:  # A former leader's writes can conflict before the epoch check rejects them.
                cluster.last_commit(tx, self.epoch)
            if not batch and not self._advancing:
                raise
            log.exception("A step failed, and has been rolled back")
            if self._advancing:
                self._bulk_failures[self._advancing] += 1
            elif self._retry_singly:
                self._replace_poison_message(error)
            else:
                self._retry_singly = len(batch)
        else:
            return self._after_commit(replies, step)
        return Actions()

    def quarantine(self, error: DamagedRowError) -> None:
        """Quarantine the stored values that cannot be decoded. Raise `error` if none is found, or if offline."""
        self.state = self._recovery = None
        if not self.mode.runs_tasks:
            raise error
        with self._store.read() as tx:
            cells = maintenance.find_unreadable(tx, error.decoder)
        if not cells:
            raise error
        with self._store.write() as tx:
            cluster.last_commit(tx, self.epoch)
            maintenance.quarantine_values(tx, cells)

    def _batch_size(self, now: datetime) -> int:
        if self.state and self.state.bulk and abs(now - self._bulk_advanced_at) >= BULK_INTERVAL:
            return 0  # A bulk command advances only in a step with no messages.
        if not self._retry_singly:
            return MAX_BATCH
        # After a failure, run one pass with no messages: if that fails too, the messages are not the cause.
        current = self.state.unfinished_pass if self.state else None
        return 0 if self.state is None or (current and current.needs_another) else 1

    def _check_unconfirmed_commit(self) -> tuple[list[Reply], Step] | None:
        """Return the last step if the database committed it before the connection dropped, so it is not repeated."""
        if not self._unconfirmed_commit:
            return None
        with self._store.write() as tx:
            sequence = cluster.last_commit(tx, self.epoch)
        replies, step = self._unconfirmed_commit
        self._unconfirmed_commit = None
        return (replies, step) if sequence == step.state.counters.sequence else None

    def _commit(self, messages: list[Message], now: datetime) -> tuple[list[Reply], Step]:
        recovery, self._recovery = self._recovery, None  # If this step fails, it starts over.
        replies: list[Reply] = []
        with self._store.write() as tx:
            step = self._begin_step(tx, recovery.state if recovery else self.state or State(tx, self._settings), now)
            self._stopping = step.state.limits.stopping = self._stopping or Stopping() in messages
            if not self.state and not recovery:
                # The secrets may have been changed by another server, or by a step that was rolled back.
                lookups.load_masker(tx, self._settings, self.masker)
                step.state.watchers.running = dict(self._watchers)
                recovery = Recovery(step)
            if recovery and recovery.advance(step):
                recovery = None
            if not recovery:
                replies = self._do_work(step, messages)
            cluster.fence(step.tx, self.epoch, step.state.counters)
            self._unconfirmed_commit = replies, step
        self._unconfirmed_commit, self._recovery = None, recovery
        self.state = None if step.reload_state or recovery else step.state
        return replies, step

    def _begin_step(self, tx: Transaction, state: State, now: datetime) -> Step:
        state.counters.sequence += 1
        state.limits.disk_shortage = self.disk_shortage
        return Step(
            unflushed_tx=tx,
            effects=Effects(
                now, self._new_id, times_out_triggers=not self.awaits_triggers, awaits_results=self.awaits_results
            ),
            state=state,
            mode=self.mode,
            settings=self._settings,
            cipher=self._store.cipher,
            masker=self.masker,
            parsed_at=self.parsed_at,
            server=self._server,
            actions=Actions(local_worker=self.local_worker),
        )

    def _do_work(self, step: Step, messages: list[Message]) -> list[Reply]:
        """Handle as many of the messages as one step may, and then what is due. Return the replies so far."""
        replies, is_spent = [], step.new_budget()
        for position, message in enumerate(messages):
            try:
                replies.append(handle(step, message))
            except bulk.PartlyAppliedError as error:
                self._reject(position, error.reply)
                raise
            apply_effects(step)
            step.add_work(statements=1)
            if step.reload_state or is_spent():
                break
        if step.state.bulk and not messages:
            self._advance_bulk_command(step)
        if self.mode.runs_tasks and not step.reload_state:
            step.state.messages_until = self._handled_until(len(replies), step.now) or step.state.messages_until
            run_pass(step)
        return replies

    def _advance_bulk_command(self, step: Step) -> None:
        self._bulk_advanced_at = step.now
        command = step.state.bulk.next_turn()
        if self._bulk_failures[command.id] >= MAX_BULK_FAILURES:
            bulk.fail(
                step, command, WindwardError("The command failed with an internal error; see the server's output.")
            )
            return
        self._advancing = command.id
        bulk.advance(step, command)
        step.flush()
        self._advancing = None

    def _handled_until(self, handled: int, now: datetime) -> datetime | None:
        """Return a time up to which all messages are answered, once `handled` more are. None if none is known."""
        if handled == len(self._messages):
            return now
        if not self._backlog:
            self._backlog = now, self._answered + len(self._messages)
        arrived_by, total = self._backlog
        return arrived_by if self._answered + handled >= total else None

    def _after_commit(self, replies: list[Reply], step: Step) -> Actions:
        self._watchers = dict(step.state.watchers.running)
        if step.actions.retire_old_keys:
            for folder in LocalWorkerDir.all_in(self._store.home):
                folder.rotate_key(self._store.cipher)
            self._store.cipher.retire_old_keys()
        self._retry_singly = max(self._retry_singly - len(replies), 0)
        self._answered += len(replies)
        if self._backlog and self._answered >= self._backlog[1]:
            self._backlog = None
        for reply in replies:
            _, on_reply = self._messages.popleft()
            if on_reply:
                on_reply(reply)
        return step.actions

    def _reject(self, position: int, error: Reply) -> None:
        """Replace a queued message with the error that its sender is to get."""
        message, on_reply = self._messages[position]
        replacement = InboxMessage(message.row, error, message.actor) if isinstance(message, InboxMessage) else error
        self._messages[position] = replacement, on_reply

    def _replace_poison_message(self, error: Exception) -> None:
        """Replace the first message, which cannot be applied, so that whatever waits for it fails with a reason."""
        message, on_reply = self._messages.popleft()
        failure = Failure("InternalError", f"it could not be stored ({type(error).__name__}); see the server's output")
        if replacement := _as_failure(message, failure):
            self._messages.appendleft((replacement, on_reply))
            return
        self._answered += 1
        if on_reply:
            on_reply(Reply(error=str(failure)))


def _as_failure(message: Message, failure: Failure) -> Message | None:
    """Return a message that reports `failure` for the same task, file or inbox row, or None if there is none."""
    match message:
        case Suspended(launch=launch):
            return Finished(launch=launch, outcome=Outcome.FAILED, failure=failure)
        case Finished(launch=launch, runs_callbacks=runs_callbacks) if message.failure != failure:
            return Finished(launch=launch, outcome=Outcome.FAILED, failure=failure, runs_callbacks=runs_callbacks)
        case FileParsed(result) if result.error != failure:
            return FileParsed(ParseResult(path=result.path, error=failure))
        case TaskMessage(request=Suspended() | Finished() as report) if failed := _as_failure(report, failure):
            return replace(message, progress=[], request=failed)
        case InboxMessage(row, command, actor) if not isinstance(command, Reply):
            forwarded = cast(TaskMessage | None, _as_failure(command, failure))
            return InboxMessage(row, forwarded or Reply(error=str(failure)), actor)
    return None
