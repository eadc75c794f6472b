"""Changes run state from outside the server: through its inbox if it is up, otherwise under the lease."""

import contextlib
import getpass
import os
import time
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import TypeVar

import msgspec

from windward.model.errors import WindwardError
from windward.protocol import wire
from windward.protocol.requests import Question, Reply
from windward.scheduler import inbox_bell
from windward.scheduler.handlers import admin
from windward.scheduler.lease import try_lease
from windward.scheduler.messages import FromInbox, Message
from windward.scheduler.owner import Scheduler
from windward.scheduler.step import Role
from windward.settings import Settings
from windward.store import inbox
from windward.store.database import DamagedRowError, Store, StoreUnavailableError
from windward.store.ownership import LeaseLostError

T = TypeVar("T")

PATIENCE = timedelta(seconds=60)
RETRY_SECONDS = 0.25
#: Ends the name of an actor who has no login. No username can have brackets.
COMMAND_LINE = "(command line)"


def send(store: Store, settings: Settings, command: Question[T], actor: str | None = None) -> T:
    """Apply a command exactly once, or raise and leave it unapplied. `actor` is for the audit log."""
    admin.check_sizes(command)
    try:
        body = wire.encode(command)
    except (UnicodeEncodeError, OverflowError) as error:
        raise WindwardError(
            f"It holds a number that is too large, or text that is not valid Unicode ({type(error).__name__})."
        ) from None
    row, actor = uuid.uuid4().hex, actor or local_user()
    reply, trouble, is_sent = None, None, False
    try:
        with store.write() as tx:
            inbox.tidy(tx, now := inbox.clock(tx))
            inbox.post(tx, row, body, actor, now, now + PATIENCE)
            is_sent = True
    except StoreUnavailableError as error:
        if not is_sent:
            raise
        trouble = error  # The commit may have arrived all the same, and then the command will be applied.
    inbox_bell.ring(settings.home)
    try:
        reply = _awaited(store, settings, FromInbox.of(row, body, actor))
    finally:
        try:
            with store.write() as tx:
                reply = inbox.withdraw(tx, row) or reply
        except StoreUnavailableError as error:
            if reply is None:
                raise StoreUnavailableError(f"{error} The change may yet be made: look before you repeat it.") from None
    if reply is None:
        raise trouble or WindwardError(
            f"The server did not answer in {PATIENCE.seconds} s, so nothing was changed. See its output."
        )
    value: T = msgspec.msgpack.decode(reply, type=Reply).unwrap(command.reply_type)
    return value


def _awaited(store: Store, settings: Settings, message: FromInbox) -> bytes | None:
    """Its reply, or None if its row is not there or the time is up."""
    deadline = time.monotonic() + PATIENCE.total_seconds()
    while time.monotonic() < deadline:
        try:
            with store.read() as tx:
                if not inbox.is_waiting(tx, message.row):
                    return inbox.replies(tx, [message.row]).get(message.row)
            apply_if_no_server(store, settings, [message])
            time.sleep(0.004)
        except DamagedRowError:
            raise
        except StoreUnavailableError:
            time.sleep(RETRY_SECONDS)
    return None


def local_user() -> str:
    try:
        return f"{getpass.getuser()} {COMMAND_LINE}"
    except (KeyError, OSError):  # A container may run as an id that has no name.
        return f"user {os.getuid()} {COMMAND_LINE}"


def apply_if_no_server(store: Store, settings: Settings, messages: Sequence[Message]) -> bool:
    with try_lease(store, settings) as held, contextlib.suppress(LeaseLostError):
        if held:
            clerk = Scheduler(store, settings, Role.CLERK)
            for message in messages:
                clerk.submit(message)
            while clerk.has_work(now := datetime.now(UTC)):
                clerk.step(now)
        return held
    return False
