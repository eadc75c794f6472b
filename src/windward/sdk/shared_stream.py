"""Triggers that filter a stream of messages instead of defining `run`. Here each one has the stream to itself."""

import contextlib
import contextvars
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from windward.sdk.triggers import TriggerEvent

log = logging.getLogger("airflow.triggers.shared_stream")


@dataclass(frozen=True)
class AdvanceOutcome:
    """How many subscribers accepted a message, failed on it and rejected it."""

    acked: int
    failed: int
    rejected: int = 0

    @property
    def is_clean(self) -> bool:
        return bool(self.acked) and not (self.failed or self.rejected)


class AdvanceItem(NamedTuple):
    """A message that has been handled, by the broker's own reference to it."""

    broker_payload: Any
    outcome: AdvanceOutcome


class SharedStreamProducer:
    """The base of streams whose broker must be told when a message has been handled."""

    def open_stream(self) -> AsyncIterator[tuple[Any, Any]]:
        """Yield each message, with the broker's own reference to it."""
        raise NotImplementedError(f"{type(self).__name__} must define `async def open_stream(self)`.")

    async def advance(self, batch: Sequence[AdvanceItem]) -> None:
        """Tell the broker about messages whose events have been stored."""
        raise NotImplementedError(f"{type(self).__name__} must define `async def advance(self, batch)`.")

    def get_advance_lane(self, broker_payload: Any) -> Hashable:
        return None

    async def aclose(self) -> None:
        """Close the connection to the broker."""


@dataclass
class _Delivery:
    is_rejected: bool = False


_delivery: contextvars.ContextVar[_Delivery | None] = contextvars.ContextVar("delivery", default=None)


def reject_shared_stream_event() -> None:
    """Refuse the message that `filter_shared_stream` is looking at, so that its producer can set it aside."""
    if delivery := _delivery.get():
        delivery.is_rejected = True
    else:
        log.warning("reject_shared_stream_event() has no effect, since no producer's message is being filtered.")


async def watcher_events(trigger: Any) -> AsyncGenerator[TriggerEvent]:
    """Yield the events of a watcher's trigger: from its stream if it has one, or else from its `run`."""
    if not getattr(trigger, "shared_stream_key", None) or trigger.shared_stream_key() is None:
        async for event in trigger.run():
            yield event
        return
    async with contextlib.aclosing(_messages(trigger)) as messages:
        async for event in trigger.filter_shared_stream(messages):
            yield event


async def _messages(trigger: Any) -> AsyncGenerator[Any]:
    """Yield the stream's messages. A filter asks for the next one only when its events for the last are stored."""
    arguments = trigger.serialize()[1]
    if not hasattr(trigger, "create_shared_stream_producer"):
        async for message in trigger.open_shared_stream(arguments):
            yield message
        return
    async with contextlib.aclosing(trigger.create_shared_stream_producer(arguments)) as producer:
        async for message, broker_payload in producer.open_stream():
            delivery = _Delivery()
            _delivery.set(delivery)
            yield message
            outcome = AdvanceOutcome(acked=int(not delivery.is_rejected), failed=0, rejected=int(delivery.is_rejected))
            await producer.advance([AdvanceItem(broker_payload, outcome)])
