"""The Celery application that servers and workers share. Every call here blocks."""

import contextlib
import logging
import threading
from collections.abc import Callable
from typing import Any

import celery
import msgspec

from windward.model.errors import WindwardError
from windward.protocol.workers import Presence
from windward.secrets.masking import without_url_password
from windward.settings import Settings

TASK = "windward.launch"
_PRESENCE = "worker-presence"
_SETTING = "[celery] broker_url"
_NETWORK_SECONDS = 5


def queue_named(name: str) -> str:
    """An Airflow on the same broker must not take our messages, nor we its."""
    return f"windward.{name}"


class Broker:
    def __init__(self, url: str) -> None:
        self.shown = without_url_password(url)
        # Celery tells of a lost connection with a traceback at each try. We say it once, ourselves.
        for name in ("celery", "kombu", "amqp"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        self.app = celery.Celery("windward", backend="disabled", set_as_current=False, fixups=[])
        self.app.conf.update(
            # Unlike broker_url, these two are not overridden by the CELERY_BROKER_URL of someone's DAGs.
            broker_read_url=url,
            broker_write_url=url,
            broker_connection_timeout=_NETWORK_SECONDS,
            broker_connection_max_retries=None,
            broker_connection_retry_on_startup=True,
            broker_channel_error_retry=True,
            # A full worker does not come round to send one.
            broker_heartbeat=0,
            broker_transport_options={
                "socket_connect_timeout": _NETWORK_SECONDS,
                "socket_timeout": _NETWORK_SECONDS,
                "socket_keepalive": True,
                "max_retries": 0,
            },
            accept_content=["json"],
            event_exchange="windward.events",
            task_ignore_result=True,
            task_publish_retry=False,
            # Together these keep a full worker from holding a message that another could take.
            task_acks_late=True,
            worker_prefetch_multiplier=1,
            worker_enable_prefetch_count_reduction=False,
            worker_enable_remote_control=False,
            worker_cancel_long_running_tasks_on_connection_loss=False,
        )

    @classmethod
    def checked(cls, settings: Settings) -> "Broker":
        if "://" not in (url := settings.celery.broker_url or ""):
            raise WindwardError(
                f"Celery needs a URL in {_SETTING}, as in WINDWARD__CELERY__BROKER_URL=redis://host:6379/0."
            )
        broker = cls(url)
        try:
            with broker.app.connection_for_write() as connection:
                connection.connect()
        except Exception as error:  # Each transport has errors of its own.
            raise WindwardError(f"The broker {broker.shown} cannot be used: {said(error)}. Check {_SETTING}.") from None
        return broker

    def publish(self, launch: str, token: str, queue: str) -> None:
        self.app.send_task(
            TASK, (launch, token), queue=queue_named(queue), task_id=launch, argsrepr=launch, ignore_result=True
        )

    def announce(self, presence: Presence) -> None:
        with self.app.events.default_dispatcher() as dispatcher:
            dispatcher.send(_PRESENCE, presence=msgspec.to_builtins(presence))

    def listen(
        self, on_presence: Callable[[Presence], None], on_ready: Callable[[], None], over: threading.Event
    ) -> None:
        """Until `over` is set. Raises if the connection is lost."""

        def hear(event: dict[str, Any]) -> None:
            with contextlib.suppress(msgspec.ValidationError):  # It is from another version.
                on_presence(msgspec.convert(event.get("presence"), Presence))

        with self.app.connection_for_read() as connection:
            receiver = self.app.events.Receiver(connection, handlers={_PRESENCE: hear})
            receiver.connect_max_retries = 1
            receiver.on_iteration = lambda: setattr(receiver, "should_stop", over.is_set())
            receiver.on_consume_ready = lambda *_, **__: on_ready()
            receiver.capture(wakeup=False)


def said(error: Exception) -> str:
    return without_url_password(str(error).partition("\n")[0].rstrip(".")) or type(error).__name__
