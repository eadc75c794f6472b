"""Connect to the Celery broker, for both servers and workers. Every call here blocks."""

import contextlib
import json
import logging
import re
import ssl
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import amqp
import celery
import msgspec
import redis.exceptions
from kombu.connection import Connection
from kombu.utils.url import parse_url

from windward.model.errors import WindwardError
from windward.protocol.worker_api import WorkerHeartbeat
from windward.secrets.masking import MASK
from windward.settings import BROKER_OPTIONS_SECTION, Settings, section_values
from windward.settings.schema import Celery

TASK_NAME = "windward.launch"
_HEARTBEAT_EVENT = "worker-presence"
_MAX_AMQP_NAME_BYTES = 255
URL_SETTING = "[celery] broker_url"
NETWORK_SECONDS = 5

_SOCKET_OPTIONS = {
    "socket_connect_timeout": NETWORK_SECONDS,
    "socket_timeout": NETWORK_SECONDS,
    "socket_keepalive": True,
}
_AMQP_SCHEMES = ("amqp", "amqps", "pyamqp")
_REDIS_SCHEMES = ("redis", "rediss", "sentinel")
_PASSWORD = re.compile(r"^([^:]*://[^:]*:)(.*)@", re.DOTALL)


@dataclass(frozen=True)
class ConnectionOptions:
    """What Celery needs to connect to the broker."""

    #: More than one URL for a failover list, or for Redis Sentinel.
    urls: list[str]
    #: Celery's `broker_use_ssl`. It is empty without TLS.
    tls: dict[str, Any]
    transport: dict[str, Any]
    #: `broker_url` with every password masked.
    shown_url: str
    passwords: list[str]

    @property
    def is_amqp(self) -> bool:
        return _scheme(self.urls[0]) in _AMQP_SCHEMES

    def mask(self, text: str) -> str:
        """Return the text with the broker's passwords masked."""
        for password in sorted(self.passwords, key=len, reverse=True):
            # Mask only whole words, so that a password such as `redis` does not garble the message.
            text = re.sub(rf"(?<!\w){re.escape(password)}(?!\w|://)", MASK, text)
        return text


class VerifiedConnection(Connection):
    """Checks an AMQP broker's certificate against the name of the host in use.

    Kombu's own would keep the first name of a failover list for all its hosts, and replace `localhost` by an address.
    """

    ssl: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._expect_hostname()

    def switch(self, conn_str: str) -> None:
        super().switch(conn_str)  # type: ignore[no-untyped-call]
        self._expect_hostname()

    def _expect_hostname(self) -> None:
        if self.ssl and "server_hostname" in self.ssl:
            self.ssl = {**self.ssl, "server_hostname": self.hostname}


def connection_options(settings: Settings) -> ConnectionOptions:
    """Return the options for the settings' broker. Raises if a setting is malformed."""
    urls = _checked_urls(settings.celery.broker_url or "")
    transport = _transport_options(settings, urls)
    passwords = [match[2] for match in map(_PASSWORD.match, urls) if match]
    passwords += [*map(unquote, passwords), transport.get("sentinel_kwargs", {}).get("password")]
    return ConnectionOptions(
        urls=[_without_tls_query(url) for url in urls],
        tls=_tls_options(settings.celery, urls),
        transport=transport,
        shown_url=";".join(_PASSWORD.sub(rf"\1{MASK}@", url) for url in urls),
        passwords=[str(password) for password in passwords if password],
    )


def _checked_urls(broker_url: str) -> list[str]:
    urls = [url.strip() for url in broker_url.split(";") if url.strip()]
    if not urls or "://" not in urls[0]:
        raise WindwardError(
            f"Celery needs a URL in {URL_SETTING}, as in WINDWARD__CELERY__BROKER_URL=redis://host:6379/0."
        )
    if not all(map(_is_well_formed, urls)):
        # Leave the URL out of the message, since any part of a malformed URL may be the password.
        raise WindwardError(
            f"{URL_SETTING} is malformed. Check its ports and its ssl_cert_reqs, and percent-encode "
            "any of / ? # ; [ ] in a password, as in %2F for /."
        )
    return urls


def _is_well_formed(url: str) -> bool:
    if "://" not in url:  # A failover list may name its other brokers by host alone.
        return "@" not in url
    if _scheme(url) not in _AMQP_SCHEMES + _REDIS_SCHEMES:
        return True
    try:
        parse_url(url)
    except (ValueError, KeyError, TypeError):
        return False
    parts = urlsplit(url)
    return "@" in parts.netloc or "@" not in url


def _scheme(url: str) -> str:
    return url.partition("://")[0].lower()


def _is_tls_parameter(name: str) -> bool:
    return name == "ssl" or name.startswith("ssl_")


def _without_tls_query(url: str) -> str:
    """Return the URL without its TLS parameters, which Kombu would use in place of all of our TLS options."""
    address, _, query = url.partition("?")
    parameters = parse_qsl(query)
    others = [(name, value) for name, value in parameters if not _is_tls_parameter(name)]
    if others == parameters:
        return url
    return f"{address}?{urlencode(others)}" if others else address


def _asks_for_tls(url: str) -> bool:
    parameters = parse_qsl(url.partition("?")[2])
    return _scheme(url) in ("amqps", "rediss") or any(_is_tls_parameter(name) for name, _ in parameters)


def _tls_options(celery: Celery, urls: list[str]) -> dict[str, Any]:
    scheme = _scheme(urls[0])
    if not (celery.ssl_active or any(map(_asks_for_tls, urls))):
        return {}
    if scheme in _AMQP_SCHEMES:
        return {"cert_reqs": ssl.CERT_REQUIRED, "server_hostname": None, **_tls_files(celery)}
    if scheme not in _REDIS_SCHEMES:
        raise WindwardError(f"Windward can set up TLS only for RabbitMQ and Redis, and {URL_SETTING} is {scheme}://.")
    options = _redis_tls_options(celery)
    for url in urls:
        in_url = parse_url(url).get("ssl")
        if isinstance(in_url, dict):
            options |= in_url
    if options["ssl_cert_reqs"] == ssl.CERT_NONE:
        options["ssl_check_hostname"] = False
    return options


def _redis_tls_options(celery: Celery) -> dict[str, Any]:
    files = {f"ssl_{name}": path for name, path in _tls_files(celery).items()}
    return {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True, **files}


def _tls_files(celery: Celery) -> dict[str, str]:
    files = {}
    for option, key in (("ca_certs", "ssl_cacert"), ("certfile", "ssl_cert"), ("keyfile", "ssl_key")):
        if not getattr(celery, key):
            continue
        path = Path(getattr(celery, key)).expanduser()
        try:
            is_pem = b"-----BEGIN " in path.read_bytes()
        except OSError as error:
            raise WindwardError(f"[celery] {key} is {path}, which cannot be read: {error.strerror}.") from None
        if not is_pem:
            raise WindwardError(f"[celery] {key} is {path}, which is not a PEM file.")
        files[option] = str(path)
    if celery.ssl_key and not celery.ssl_cert:
        raise WindwardError("[celery] ssl_key is set without its certificate. Set [celery] ssl_cert too.")
    return files


def _transport_options(settings: Settings, urls: list[str]) -> dict[str, Any]:
    # One try for each broker of a failover list. Windward does further retries, and reports them.
    options: dict[str, Any] = {**_SOCKET_OPTIONS, "max_retries": len(urls) - 1}
    options |= {key: _decoded(text) for key, text in section_values(settings, BROKER_OPTIONS_SECTION).items()}
    if _scheme(urls[0]) == "sentinel" and "master_name" not in options:
        raise WindwardError(f"A sentinel:// broker needs [{BROKER_OPTIONS_SECTION}] master_name.")
    if "sentinel_kwargs" in options:
        sentinel_options = options["sentinel_kwargs"]
        if not isinstance(sentinel_options, dict):
            raise WindwardError(
                f'[{BROKER_OPTIONS_SECTION}] sentinel_kwargs must be a JSON object, as in {{"password": "..."}}.'
            )
        tls = _redis_tls_options(settings.celery) if sentinel_options.get("ssl") else {}
        options["sentinel_kwargs"] = _SOCKET_OPTIONS | tls | sentinel_options
    return options


def _decoded(text: str) -> Any:
    """Return an option's value: a boolean, a number or other JSON, and otherwise the text itself."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return json.loads(text)
    except ValueError:
        return text


class QueueRejectedError(Exception):
    """The broker is reachable, but does not accept messages for a queue."""


def broker_queue_name(name: str) -> str:
    """Return a queue's name on the broker. The prefix keeps it apart from an Airflow on the same broker."""
    return f"windward.{name}"


class Broker:
    """The Celery application, which carries launch offers to workers and their heartbeats back.

    An offer has only a launch's id and token. The worker gets the rest from a server by HTTP.
    """

    def __init__(self, options: ConnectionOptions) -> None:
        self.shown, self._options = options.shown_url, options
        # Celery logs a lost connection with a traceback at each try. Windward logs it once.
        for name in ("celery", "kombu", "amqp"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        self.app = celery.Celery("windward", backend="disabled", set_as_current=False, fixups=[])
        self.app.conf.update(
            # Unlike broker_url, these two are not overridden by a CELERY_BROKER_URL that is set for users' DAGs.
            broker_read_url=";".join(options.urls),
            broker_write_url=";".join(options.urls),
            broker_use_ssl=options.tls or False,
            broker_connection_timeout=NETWORK_SECONDS,
            broker_connection_max_retries=None,
            broker_connection_retry_on_startup=True,
            broker_channel_error_retry=True,
            # A full worker blocks Celery's loop, which then could not send AMQP heartbeats.
            broker_heartbeat=0,
            broker_transport_options=options.transport,
            accept_content=["json"],
            event_exchange="windward.events",
            # RabbitMQ 4.3 refuses a queue that is neither durable nor exclusive.
            event_queue_exclusive=True,
            task_ignore_result=True,
            task_publish_retry=False,
            # These options keep a worker with no free slot from holding a message that another worker could take.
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
        except Exception as error:  # Each transport raises its own error types.
            raise broker.startup_error(error) from None
        return broker

    def describe(self, error: BaseException) -> str:
        """Return the first line of a transport's error, with passwords masked."""
        return self._options.mask(str(error).partition("\n")[0].rstrip(".")) or type(error).__name__

    @staticmethod
    def is_rejection(error: BaseException) -> bool:
        """Return whether the broker answered with an error, as opposed to being unreachable."""
        return isinstance(error, amqp.ChannelError | amqp.AMQPNotImplementedError | redis.exceptions.NoPermissionError)

    def startup_error(self, error: BaseException) -> WindwardError:
        """Return an error that says why the broker cannot be used, and how to fix that."""
        cause, fix = self.describe(error), f"Check {URL_SETTING}."
        if "mismatch" in cause and "certificate" in cause:
            fix = f"In {URL_SETTING}, use a host name that the certificate has."
        elif "CERTIFICATE_VERIFY_FAILED" in cause:
            fix = "If a private CA issued its certificate, set [celery] ssl_cacert to that CA's."
        elif self.is_rejection(error):
            fix = "Check the user's permissions, and delete any queue `windward.*` that was declared in another way."
        return WindwardError(f"The broker {self.shown} cannot be used: {cause}. {fix}")

    def publish(self, launch: str, token: str, queue: str) -> None:
        """Send a launch's offer to a queue. Raise `QueueRejectedError` if the broker does not accept that queue."""
        name = broker_queue_name(queue)
        if self._options.is_amqp and len(name.encode()) > _MAX_AMQP_NAME_BYTES:
            raise QueueRejectedError(f"the name of a queue may have up to {_MAX_AMQP_NAME_BYTES} bytes")
        try:
            with self._sending() as connection:
                options = {"queue": name, "task_id": launch, "argsrepr": launch, "ignore_result": True}
                self.app.send_task(TASK_NAME, (launch, token), connection=connection, **options)
        except Exception as error:
            if not self.is_rejection(error.__cause__ or error):
                raise
            raise QueueRejectedError(self.describe(error)) from None

    def announce(self, heartbeat: WorkerHeartbeat) -> None:
        """Send a worker's heartbeat to the servers."""
        with (
            self._sending() as connection,
            self.app.events.Dispatcher(connection, buffer_while_offline=False) as dispatcher,
        ):
            dispatcher.send(_HEARTBEAT_EVENT, presence=msgspec.to_builtins(heartbeat))

    @contextlib.contextmanager
    def _sending(self) -> Iterator[Any]:
        """Yield the connection for sending, replaced after an error. Celery's pool has no `VerifiedConnection`s."""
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
        self, on_heartbeat: Callable[[WorkerHeartbeat], None], on_ready: Callable[[], None], stopping: threading.Event
    ) -> None:
        """Receive workers' heartbeats until `stopping` is set. Raise if the connection is lost."""

        def on_event(event: dict[str, Any]) -> None:
            with contextlib.suppress(msgspec.ValidationError):  # Ignore other Windward versions.
                on_heartbeat(msgspec.convert(event.get("presence"), WorkerHeartbeat))

        with self.app.connection_for_read() as connection:
            receiver = self.app.events.Receiver(connection, handlers={_HEARTBEAT_EVENT: on_event})
            receiver.connect_max_retries = len(self._options.urls)
            receiver.on_iteration = lambda: setattr(receiver, "should_stop", stopping.is_set())
            receiver.on_consume_ready = lambda *_, **__: on_ready()
            receiver.capture(wakeup=False)
