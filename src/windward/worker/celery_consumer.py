"""Feed a worker with launch offers from the Celery broker, and send its heartbeats through the broker."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from billiard.exceptions import RestartFreqExceeded
from celery.worker import state

from windward.async_utils import call_in_loop
from windward.protocol.worker_api import WorkerHeartbeat
from windward.worker.celery_broker import TASK_NAME, Broker, broker_queue_name
from windward.worker.worker import Worker

log = logging.getLogger(__name__)


ANNOUNCE_SECONDS = 1.5
#: Celery tries again within a second or two, so it has recovered when it has logged no error for this long.
RECOVERED_SECONDS = 3.0


class _ErrorHandler(logging.Handler):
    """Passes on the errors that Celery's consumer logs. It has no other way to report them."""

    def __init__(self, on_error: Callable[[BaseException], object]) -> None:
        super().__init__()
        self._on_error = on_error

    def emit(self, record: logging.LogRecord) -> None:
        candidates = [*(record.args or ()), *(record.exc_info or ())]
        errors = [candidate for candidate in candidates if isinstance(candidate, Exception)]
        if errors and not isinstance(errors[0], RestartFreqExceeded):
            self._on_error(errors[0])


class CeleryConsumer:
    """Runs Celery's worker in a thread. Its one task passes an offer to the `Worker`, and blocks while that is full."""

    def __init__(self, broker: Broker, worker: Worker) -> None:
        self._broker, self._worker, self._loop = broker, worker, asyncio.get_running_loop()
        self._changed, self._full_at = asyncio.Event(), 0.0
        #: Resolves to None once Celery is consuming, or to the error that kept it from starting.
        self._started: asyncio.Future[BaseException | None] = self._loop.create_future()
        self._failed_at = float("-inf")
        #: The errors that have been logged since the broker last worked.
        self._reported: set[str] = set()
        worker.on_change = self._on_change

        def launch(launch_id: str, token: str) -> None:
            asyncio.run_coroutine_threadsafe(self._accept(str(launch_id), str(token)), self._loop).result()

        celery_log = logging.getLogger("celery.worker")
        celery_log.setLevel(logging.WARNING)
        celery_log.propagate = False
        celery_log.addHandler(_ErrorHandler(lambda error: call_in_loop(self._loop, self._on_consumer_error, error)))
        broker.app.task(launch, name=TASK_NAME, lazy=False, shared=False)
        self._celery = broker.app.WorkController(
            hostname=f"windward@{worker.node.name}",
            pool_cls="solo",
            concurrency=1,
            queues=[broker_queue_name(name) for name in worker.node.queues],
            without_heartbeat=True,
            without_mingle=True,
            without_gossip=True,
            ready_callback=lambda _: call_in_loop(self._loop, self._on_start, None),
        )
        self._thread = threading.Thread(target=self._consume, name="celery", daemon=True)
        self._thread.start()

    async def wait_until_started(self) -> None:
        """Return once the worker takes messages. Raises if the broker rejects it."""
        error = await self._started
        if error:
            state.should_stop = 0
            raise self._broker.startup_error(error)

    async def send_broker_heartbeats(self) -> NoReturn:
        """Tell the servers which queues this worker serves and whether it is idle, until cancelled."""
        while True:
            if not self._thread.is_alive() and not self._worker.node.draining:
                raise RuntimeError("Celery's consumer has ended.")
            self._on_change()
            # Send no heartbeat while consuming fails, or the queues would appear to have a worker.
            if time.monotonic() - self._failed_at > RECOVERED_SECONDS:
                await self.announce(idle=time.monotonic() - self._full_at > ANNOUNCE_SECONDS)
            await asyncio.sleep(ANNOUNCE_SECONDS)

    async def announce(self, *, idle: bool = False, gone: bool = False) -> None:
        """Send one heartbeat through the broker."""
        try:
            await asyncio.to_thread(self._broker.announce, WorkerHeartbeat(self._worker.node, idle, gone))
        except Exception as error:  # Each transport raises its own error types.
            self._log_error(error)
        else:
            if self._reported:
                log.info("The broker is reachable again.")
            self._reported.clear()

    async def drain(self) -> None:
        """Take no more launches, and return when the last one has ended."""
        state.should_stop = 0
        await self._worker.drain()
        await asyncio.to_thread(self._thread.join, 3)  # Let the consumer requeue a message that it just received.
        await self._worker.drain()

    def _log_error(self, error: BaseException) -> None:
        """Log the first error of an outage, and any rejection that follows it."""
        cause = self._broker.describe(error)
        if not self._reported or (self._broker.is_rejection(error) and cause not in self._reported):
            log.warning("The broker %s cannot be used: %s", self._broker.shown, cause)
            self._reported.add(cause)

    def _on_start(self, error: BaseException | None) -> None:
        if not self._started.done():
            self._started.set_result(error)

    def _on_consumer_error(self, error: BaseException) -> None:
        # A rejection is permanent. An unreachable broker may recover, or have a failover.
        if self._broker.is_rejection(error) and not self._started.done():
            self._on_start(error)
        else:
            self._failed_at = time.monotonic()
            self._log_error(error)

    def _consume(self) -> None:
        self._broker.app.set_current()  # Celery looks its task up in the thread's application.
        with contextlib.suppress(SystemExit):
            self._celery.start()
        call_in_loop(self._loop, self._on_start, RuntimeError("Celery's consumer has ended"))

    async def _accept(self, launch: str, token: str) -> None:
        self._worker.take(launch, token)
        while not self._worker.has_room and not self._worker.node.draining:
            self._changed.clear()
            await self._changed.wait()
            self._full_at = time.monotonic()

    def _on_change(self) -> None:
        if not self._worker.has_room:
            self._full_at = time.monotonic()
        self._changed.set()
