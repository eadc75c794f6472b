"""Feeds a worker from the broker, and tells the servers through it that the worker is there."""

import asyncio
import contextlib
import logging
import threading
import time
from typing import NoReturn

from celery.worker import state

from windward.executors.celery.broker import TASK, Broker, queue_named, said
from windward.executors.worker import Worker
from windward.protocol.workers import Presence

log = logging.getLogger(__name__)

ANNOUNCE_SECONDS = 1.5


class Consumer:
    """Celery's own worker runs in a thread, with no pool: its task hands a launch over, and waits for room."""

    def __init__(self, broker: Broker, worker: Worker) -> None:
        self._broker, self._worker, self._loop = broker, worker, asyncio.get_running_loop()
        self._changed, self._full_at, self._is_connected = asyncio.Event(), 0.0, True
        worker.on_change = self._on_change

        def launch(launch_id: str, token: str) -> None:
            asyncio.run_coroutine_threadsafe(self._accept(str(launch_id), str(token)), self._loop).result()

        broker.app.task(launch, name=TASK, lazy=False, shared=False)
        self._celery = broker.app.WorkController(
            hostname=f"windward@{worker.about.name}",
            pool_cls="solo",
            concurrency=1,
            queues=[queue_named(name) for name in worker.about.queues],
            without_heartbeat=True,
            without_mingle=True,
            without_gossip=True,
        )
        self._thread = threading.Thread(target=self._consume, name="celery", daemon=True)
        self._thread.start()

    async def keep_announcing(self) -> NoReturn:
        while True:
            if not self._thread.is_alive() and not self._worker.about.draining:
                raise RuntimeError("Celery's consumer has ended.")
            self._on_change()
            await self.announce(idle=time.monotonic() - self._full_at > ANNOUNCE_SECONDS)
            await asyncio.sleep(ANNOUNCE_SECONDS)

    async def announce(self, *, idle: bool = False, gone: bool = False) -> None:
        try:
            await asyncio.to_thread(self._broker.announce, Presence(self._worker.about, idle, gone))
        except Exception as error:  # Each transport has errors of its own.
            if self._is_connected:
                log.warning("The broker %s cannot be reached: %s", self._broker.shown, said(error))
            self._is_connected = False
        else:
            if not self._is_connected:
                log.info("The broker answers again.")
            self._is_connected = True

    async def drain(self) -> None:
        """Take nothing more, and return when the last task has ended."""
        state.should_stop = 0
        await self._worker.drain()
        await asyncio.to_thread(self._thread.join, 3)  # On its way out it puts back a message that it has just got.
        await self._worker.drain()

    def _consume(self) -> None:
        self._broker.app.set_current()  # Celery looks its task up in the thread's application.
        with contextlib.suppress(SystemExit):
            self._celery.start()

    async def _accept(self, launch: str, token: str) -> None:
        self._worker.take(launch, token)
        while not self._worker.has_room and not self._worker.about.draining:
            self._changed.clear()
            await self._changed.wait()
            self._full_at = time.monotonic()

    def _on_change(self) -> None:
        if not self._worker.has_room:
            self._full_at = time.monotonic()
        self._changed.set()
