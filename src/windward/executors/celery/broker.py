"""The Celery application that servers and workers share. Every call here blocks."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

import amqp
import celery
import msgspec
import redis.exceptions

from windward.executors.celery.connection_options import (
    NETWORK_SECONDS,
    URL_SETTING,
    ConnectionOptions,
    VerifiedConnection,
    connection_options,
)
from windward.model.errors import WindwardError
from windward.protocol.workers import Presence
from windward.settings import Settings

TASK = "windward.launch"
_PRESENCE = "worker-presence"
_MAX_AMQP_NAME_BYTES = 255


class QueueRefusedError(Exception):
    pass


def queue_named(name: str) -> str:
    """An Airflow on the same broker must not take our messages, nor we its."""
    return f"windward.{name}"


class Broker:
    def __init__(self, options: ConnectionOptions) -> None:
        self.shown, self._options = options.shown_url, options
        # Celery tells of a lost connection with a traceback at each try. We say it once, ourselves.
        for name in ("celery", "kombu", "amqp"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        self.app = celery.Celery("windward", backend="disabled", set_as_current=False, fixups=[])
        self.app.conf.update(
            # Unlike broker_url, these two are not overridden by the CELERY_BROKER_URL of someone's DAGs.
            broker_read_url=";".join(options.urls),
            broker_write_url=";".join(options.urls),
            broker_use_ssl=options.tls or False,
            broker_connection_timeout=NETWORK_SECONDS,
            broker_connection_max_retries=None,
            broker_connection_retry_on_startup=True,
            broker_channel_error_retry=True,
            # A full worker does not come round to send one.
            broker_heartbeat=0,
            broker_transport_options=options.transport,
            accept_content=["json"],
            event_exchange="windward.events",
            # RabbitMQ 4.3 refuses a queue that is neither durable nor exclusive.
            event_queue_exclusive=True,
            task_ignore_result=True,
            task_publish_retry=False,
            # Together these keep a full worker from holding a message that another could take.
            task_acks_late=True,
            worker_prefetch_multiplier=1,
            worker_enable_prefetch_count_reduction=False,
            worker_enable_remote_control=False,
            worker_cancel_long_running_tasks_on_connection_loss=False,
        )
        self.app.amqp.Connection = VerifiedConnection
        self._connection: Any = None
        self._connection_lock = threading.Lock()

    @classmethod
    def checked(cls, settings: Settings) -> "Broker":
        """Return the settings' broker. Raises unless it accepts a connection."""
        options = connection_options(settings)
        broker = cls(options)
        try:
            with broker.app.connection_for_write() as connection:
                connection.ensure_connection(max_retries=len(options.urls), reraise_as_library_errors=False)
        except Exception as error:  # Each transport has errors of its own.
            raise broker.unusable(error) from None
        return broker

    def describe(self, error: BaseException) -> str:
        """Return the first line of a transport's error, with passwords masked."""
        return self._options.mask(str(error).partition("\n")[0].rstrip(".")) or type(error).__name__

    @staticmethod
    def is_refusal(error: BaseException) -> bool:
        """Return whether the broker answered and said no, as opposed to being out of reach."""
        return isinstance(error, amqp.ChannelError | amqp.AMQPNotImplementedError | redis.exceptions.NoPermissionError)

    def unusable(self, error: BaseException) -> WindwardError:
        """Return the error that stops a start-up."""
        cause, fix = self.describe(error), f"Check {URL_SETTING}."
        if "mismatch" in cause and "certificate" in cause:
            fix = f"In {URL_SETTING}, use a host name that the certificate has."
        elif "CERTIFICATE_VERIFY_FAILED" in cause:
            fix = "If a private CA issued its certificate, set [celery] ssl_cacert to that CA's."
        elif self.is_refusal(error):
            fix = "Check the user's permissions, and delete any queue `windward.*` that was declared in another way."
        return WindwardError(f"The broker {self.shown} cannot be used: {cause}. {fix}")

    def publish(self, launch: str, token: str, queue: str) -> None:
        """Raises `QueueRefusedError` if the broker is there, but will not take messages for this queue."""
        name = queue_named(queue)
        if self._options.is_amqp and len(name.encode()) > _MAX_AMQP_NAME_BYTES:
            raise QueueRefusedError(f"the name of a queue may have up to {_MAX_AMQP_NAME_BYTES} bytes")
        try:
            with self._sending() as connection:
                options = {"queue": name, "task_id": launch, "argsrepr": launch, "ignore_result": True}
                self.app.send_task(TASK, (launch, token), connection=connection, **options)
        except Exception as error:
            if not self.is_refusal(error.__cause__ or error):
                raise
            raise QueueRefusedError(self.describe(error)) from None

    def announce(self, presence: Presence) -> None:
        with (
            self._sending() as connection,
            self.app.events.Dispatcher(connection, buffer_while_offline=False) as dispatcher,
        ):
            dispatcher.send(_PRESENCE, presence=msgspec.to_builtins(presence))

    @contextlib.contextmanager
    def _sending(self) -> Iterator[Any]:
        """Give the connection for sending, which is replaced after an error.

        Celery's pool is not used, since its connections are not `VerifiedConnection`s.
        """
        with self._connection_lock:
            self._connection = self._connection or self.app.connection_for_write()
            try:
                yield self._connection
            except Exception:
                failed, self._connection = self._connection, None
                with contextlib.suppress(Exception):
                    failed.collect()
                raise

    def listen(
        self, on_presence: Callable[[Presence], None], on_ready: Callable[[], None], over: threading.Event
    ) -> None:
        """Until `over` is set. Raises if the connection is lost."""

        def hear(event: dict[str, Any]) -> None:
            with contextlib.suppress(msgspec.ValidationError):  # It is from another version.
                on_presence(msgspec.convert(event.get("presence"), Presence))

        with self.app.connection_for_read() as connection:
            receiver = self.app.events.Receiver(connection, handlers={_PRESENCE: hear})
            receiver.connect_max_retries = len(self._options.urls)
            receiver.on_iteration = lambda: setattr(receiver, "should_stop", over.is_set())
            receiver.on_consume_ready = lambda *_, **__: on_ready()
            receiver.capture(wakeup=False)
