"""Publishes each launch until a worker has claimed it, and says why when none does."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from windward.executors.base import ExecutorListener
from windward.model.reasons import Reason, ReasonCode
from windward.protocol.reports import OfferDelayed
from windward.protocol.worker_api import Offer, WorkerHeartbeat
from windward.worker.celery_broker import Broker, QueueRejectedError

log = logging.getLogger(__name__)

T = TypeVar("T")

REVIEW_SECONDS = 0.5
#: Workers announce themselves every second or two.
SILENCE_SECONDS = 6.0
#: A message is taken for lost when a worker of its queue has been idle since this long after it was sent.
LOST_SECONDS = 3.0
#: While no worker has room, a message cannot be told from a lost one, so it is sent again at doubling intervals.
BLIND_SECONDS = 60.0


@dataclass(eq=False)
class _Waiting:
    offer: Offer
    sent_at: float
    times_sent: int = 1
    told: Reason | None = None
    #: Why the broker refused its last message.
    refusal: str | None = None


class CeleryExecutor:
    def __init__(self, broker: Broker, listener: ExecutorListener) -> None:
        self._broker, self._listener, self._loop = broker, listener, asyncio.get_running_loop()
        self._waiting: dict[str, _Waiting] = {}
        self._outbox: queue.SimpleQueue[Offer | None] = queue.SimpleQueue()
        self._workers: dict[str, tuple[WorkerHeartbeat, float]] = {}
        #: Until workers have had time to announce themselves, hearing none says nothing.
        self._listening_since = float("inf")
        self._trouble: str | None = None
        self._over = threading.Event()

    def offer(self, offer: Offer) -> None:
        if offer.taken:
            self.release(offer.id)
        elif waiting := self._waiting.get(offer.id):
            waiting.offer = offer  # After a rotation of the key, only the new token is good.
        else:
            self._waiting[offer.id] = _Waiting(offer, time.monotonic(), told=Reason(ReasonCode.OFFERED, offer.queue))
            self._outbox.put(offer)

    def release(self, launch: str) -> None:
        self._waiting.pop(launch, None)

    async def run(self) -> None:
        for work in (self._keep_publishing, self._keep_listening):
            threading.Thread(target=work, name="broker", daemon=True).start()
        try:
            while True:
                await asyncio.sleep(REVIEW_SECONDS)
                self._review(time.monotonic())
        finally:
            self._over.set()
            self._outbox.put(None)

    def _review(self, now: float) -> None:
        self._workers = {key: each for key, each in self._workers.items() if now - each[1] < SILENCE_SECONDS}
        idle_at: dict[str, float] = {}
        for presence, heard_at in self._workers.values():
            for name in () if presence.node.draining else presence.node.queues:
                idle_at[name] = max(idle_at.get(name, 0), heard_at if presence.idle else 0)
        for launch, each in self._waiting.items():
            name = each.offer.queue
            reason = self._reason(each, is_served=name in idle_at, now=now)
            if each.told != reason:
                each.told = reason
                self._listener.tell(OfferDelayed(launch, reason))
            factor = 2 ** min(each.times_sent - 1, 10)
            is_lost = idle_at.get(name, 0) - each.sent_at > min(LOST_SECONDS * factor, BLIND_SECONDS)
            if not self._trouble and name in idle_at and (is_lost or now - each.sent_at > BLIND_SECONDS * factor):
                each.sent_at, each.times_sent = now, each.times_sent + 1
                self._outbox.put(each.offer)

    def _reason(self, waiting: _Waiting, *, is_served: bool, now: float) -> Reason:
        name, trouble = waiting.offer.queue, self._trouble or waiting.refusal
        if trouble:
            return Reason(ReasonCode.NO_BROKER, detail=trouble)
        return Reason(
            ReasonCode.OFFERED
            if is_served or now - self._listening_since < SILENCE_SECONDS / 2
            else ReasonCode.NO_WORKER,
            name,
        )

    def _heard(self, presence: WorkerHeartbeat) -> None:
        if not self._waiting:  # The launch that could not be published may have been withdrawn since.
            self._set_trouble(None)
        self._workers[presence.node.id] = presence, -SILENCE_SECONDS if presence.gone else time.monotonic()
        self._listener.on_worker_heartbeat(presence)

    def _set_trouble(self, trouble: str | None) -> None:
        if trouble and not self._trouble:
            log.error("The broker %s cannot be reached: %s", self._broker.shown, trouble)
        elif self._trouble and not trouble:
            log.info("The broker answers again.")
        if self._trouble or self._listening_since == float("inf"):
            self._listening_since = time.monotonic()
        self._trouble = trouble and (self._trouble or trouble)

    def _published(self, launch: str, refusal: str | None) -> None:
        waiting = self._waiting.get(launch)
        if not waiting:
            return
        if refusal and not waiting.refusal:
            log.error("The broker %s refuses queue %s: %s", self._broker.shown, waiting.offer.queue, refusal)
        waiting.refusal = refusal

    def _keep_publishing(self) -> None:
        failed = False
        while offer := self._outbox.get():
            while offer.id in self._waiting and not self._over.is_set():
                try:
                    self._broker.publish(offer.id, offer.token, offer.queue)
                    refusal = None
                except QueueRejectedError as error:  # Other queues must not wait. This is sent again like a lost one.
                    refusal = str(error)
                except Exception as error:  # Each transport has errors of its own.
                    failed = True
                    self._soon(self._set_trouble, self._broker.describe(error))
                    self._over.wait(1)
                    continue
                if failed:
                    self._soon(self._set_trouble, None)
                failed = False
                self._soon(partial(self._published, offer.id), refusal)
                break

    def _keep_listening(self) -> None:
        while not self._over.is_set():
            try:
                self._broker.listen(
                    lambda presence: self._soon(self._heard, presence),
                    lambda: self._soon(self._set_trouble, None),
                    self._over,
                )
            except Exception as error:
                self._soon(self._set_trouble, self._broker.describe(error))
                self._over.wait(1)

    def _soon(self, call: Callable[[T], None], argument: T) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            if not self._over.is_set():
                self._loop.call_soon_threadsafe(call, argument)
