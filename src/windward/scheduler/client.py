"""Changes run state from outside the server: through its inbox if it is up, otherwise under the lease."""

import time
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import TypeVar

import msgspec

from windward.model.errors import WindwardError
from windward.protocol.requests import Question, Reply
from windward.scheduler import bell
from windward.scheduler.lease import try_lease
from windward.scheduler.messages import FromInbox, Message
from windward.scheduler.owner import Scheduler
from windward.scheduler.step import Role
from windward.settings import Settings
from windward.store import inbox
from windward.store.database import Store

T = TypeVar("T")

PATIENCE = timedelta(seconds=60)


def send(store: Store, settings: Settings, command: Question[T]) -> T:
    """Apply a command exactly once, or raise and leave it unapplied."""
    row, body, now = uuid.uuid4().hex, msgspec.msgpack.encode(command), datetime.now(UTC)
    with store.write() as tx:
        inbox.post(tx, row, body, now, now + PATIENCE)
    bell.ring(settings.home)
    deadline = time.monotonic() + PATIENCE.total_seconds()
    try:
        while time.monotonic() < deadline and not apply_if_no_server(store, settings, [FromInbox.of(row, body)]):
            time.sleep(0.01)
            with store.read() as tx:
                if inbox.reply_to(tx, row):
                    break
    finally:
        with store.write() as tx:
            reply = inbox.withdraw(tx, row)
    if reply is None:
        raise WindwardError(
            f"The server did not answer in {PATIENCE.seconds} s, so nothing was changed. See its output."
        )
    value: T = msgspec.msgpack.decode(reply, type=Reply).open(command.answer)
    return value


def apply_if_no_server(store: Store, settings: Settings, messages: Sequence[Message]) -> bool:
    with try_lease(settings.home) as held:
        if held:
            clerk = Scheduler(store, settings, Role.CLERK)
            for message in messages:
                clerk.submit(message)
            while clerk.has_work(now := datetime.now(UTC)):
                clerk.step(now)
        return held
