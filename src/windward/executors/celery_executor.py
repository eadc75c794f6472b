"""The Celery executor: publish each launch until a worker has claimed it, and report why if none does."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from windward.async_utils import call_in_loop
from windward.executors import ExecutorListener
from windward.model.reasons import Reason, ReasonCode
from windward.protocol.reports import OfferDelayed
from windward.protocol.worker_api import Offer, WorkerHeartbeat
from windward.worker.celery_broker import Broker, QueueRejectedError

log = logging.getLogger(__name__)


REVIEW_SECONDS = 0.5
#: A worker counts as gone after this long without a heartbeat. It sends one every second or two.
SILENCE_SECONDS = 6.0
#: A message counts as lost if a worker of its queue is idle this long after it was sent.
LOST_SECONDS = 3.0
#: While all workers are busy, a lost message goes unnoticed, so it is resent after this long, with backoff.
RESEND_SECONDS = 60.0


@dataclass(eq=False)
class _PendingOffer:
    """An offer that no worker has claimed yet."""

    offer: Offer
    sent_at: float
    times_sent: int = 1
    reported: Reason | None = None
    rejection: str | None = None


class CeleryExecutor:
    """Offers launches to workers through the broker. One thread publishes, and another receives heartbeats."""

    def __init__(self, broker: Broker, listener: ExecutorListener) -> None:
        self._broker, self._listener, self._loop = broker, listener, asyncio.get_running_loop()
        self._pending: dict[str, _PendingOffer] = {}
        self._outbox: queue.SimpleQueue[Offer | None] = queue.SimpleQueue()
        self._workers: dict[str, tuple[WorkerHeartbeat, float]] = {}
        #: Shortly after this time, the lack of a heartbeat does not yet mean that there is no worker.
        self._listening_since = float("inf")
        self._broker_error: str | None = None
        self._stopping = threading.Event()

    def offer(self, offer: Offer) -> None:
        if offer.claimed:
            self.release(offer.id)
        elif pending := self._pending.get(offer.id):
            pending.offer = offer  # After a key rotation, only the new token is valid.
        else:
            reason = Reason(ReasonCode.OFFERED, offer.queue)
            self._pending[offer.id] = _PendingOffer(offer, time.monotonic(), reported=reason)
            self._outbox.put(offer)

    def release(self, launch: str) -> None:
        self._pending.pop(launch, None)

    async def run(self) -> None:
        for work in (self._keep_publishing, self._keep_listening):
            threading.Thread(target=work, name="broker", daemon=True).start()
        try:
            while True:
                await asyncio.sleep(REVIEW_SECONDS)
                self._review(time.monotonic())
        finally:
            self._stopping.set()
            self._outbox.put(None)

    def _review(self, now: float) -> None:
        """Update the reason of each unclaimed launch, and publish it again if its message seems lost."""
        idle_at = self._served_queues(now)
        for launch, pending in self._pending.items():
            name = pending.offer.queue
            reason = self._reason(pending, is_served=name in idle_at, now=now)
            if pending.reported != reason:
                pending.reported = reason
                self._listener.tell(OfferDelayed(launch, reason))
            if self._broker_error or name not in idle_at:
                continue
            factor = 2 ** min(pending.times_sent - 1, 10)
            is_lost = idle_at[name] - pending.sent_at > min(LOST_SECONDS * factor, RESEND_SECONDS)
            if is_lost or now - pending.sent_at > RESEND_SECONDS * factor:
                pending.sent_at, pending.times_sent = now, pending.times_sent + 1
                self._outbox.put(pending.offer)

    def _served_queues(self, now: float) -> dict[str, float]:
        """Return the queues that have a live worker, each with the time at which one was last idle, or 0."""
        idle_at: dict[str, float] = {}
        for node_id, (heartbeat, received_at) in list(self._workers.items()):
            if now - received_at >= SILENCE_SECONDS:
                del self._workers[node_id]
            elif not heartbeat.node.draining:
                for name in heartbeat.node.queues:
                    idle_at[name] = max(idle_at.get(name, 0), received_at if heartbeat.idle else 0)
        return idle_at

    def _reason(self, pending: _PendingOffer, *, is_served: bool, now: float) -> Reason:
        name, broker_error = pending.offer.queue, self._broker_error or pending.rejection
        if broker_error:
            return Reason(ReasonCode.NO_BROKER, detail=broker_error)
        if is_served or now - self._listening_since < SILENCE_SECONDS / 2:
            return Reason(ReasonCode.OFFERED, name)
        return Reason(ReasonCode.NO_WORKER, name)

    def _on_heartbeat(self, heartbeat: WorkerHeartbeat) -> None:
        if not self._pending:  # The launch that could not be published may have been withdrawn since.
            self._set_broker_error(None)
        self._workers[heartbeat.node.id] = heartbeat, -SILENCE_SECONDS if heartbeat.gone else time.monotonic()
        self._listener.on_worker_heartbeat(heartbeat)

    def _set_broker_error(self, broker_error: str | None) -> None:
        if broker_error and not self._broker_error:
            log.error("The broker %s cannot be reached: %s", self._broker.shown, broker_error)
        elif self._broker_error and not broker_error:
            log.info("The broker is reachable again.")
        if self._broker_error or self._listening_since == float("inf"):
            self._listening_since = time.monotonic()
        self._broker_error = broker_error and (self._broker_error or broker_error)

    def _on_published(self, launch: str, rejection: str | None) -> None:
        pending = self._pending.get(launch)
        if not pending:
            return
        if rejection and not pending.rejection:
            log.error("The broker %s refuses queue %s: %s", self._broker.shown, pending.offer.queue, rejection)
        pending.rejection = rejection

    def _keep_publishing(self) -> None:
        failed = was_ever_rejected = False
        while offer := self._outbox.get():
            while offer.id in self._pending and not self._stopping.is_set():
                try:
                    self._broker.publish(offer.id, offer.token, offer.queue)
                    rejection = None
                except QueueRejectedError as error:  # Do not block other queues. The message is resent later.
                    rejection, was_ever_rejected = str(error), True
                except Exception as error:  # Each transport raises its own error types.
                    failed = True
                    self._call_in_loop(self._set_broker_error, self._broker.describe(error))
                    self._stopping.wait(1)
                    continue
                if failed:
                    self._call_in_loop(self._set_broker_error, None)
                failed = False
                if was_ever_rejected:  # Until then there is nothing to record, so the loop need not wake up.
                    self._call_in_loop(self._on_published, offer.id, rejection)
                break

    def _keep_listening(self) -> None:
        while not self._stopping.is_set():
            try:
                self._broker.listen(
                    lambda heartbeat: self._call_in_loop(self._on_heartbeat, heartbeat),
                    lambda: self._call_in_loop(self._set_broker_error, None),
                    self._stopping,
                )
            except Exception as error:
                self._call_in_loop(self._set_broker_error, self._broker.describe(error))
                self._stopping.wait(1)

    def _call_in_loop(self, function: Callable[..., None], *arguments: object) -> None:
        if not self._stopping.is_set():
            call_in_loop(self._loop, function, *arguments)
