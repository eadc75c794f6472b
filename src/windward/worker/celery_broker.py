"""Turns the broker's settings into what Celery needs to connect: URLs, TLS options and transport options."""

import json
import re
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from kombu.connection import Connection
from kombu.utils.url import parse_url

from windward.model.errors import WindwardError
from windward.secrets.masking import MASK
from windward.settings import Settings, section_of
from windward.settings.schema import Celery
from windward.settings.sources import BROKER_OPTIONS_SECTION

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
    #: Several for a failover list, or for the Sentinels of one Redis.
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
            # Only as a whole word, so that a password such as `redis` does not garble the message.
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
        # The URL is not quoted, since there is no telling which part of it is the password.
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
    """Return the paths of the CA's certificate and of the client's certificate and key, where they are set."""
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
    # One try for each broker of a failover list. Windward has its own retries, and says why it waits.
    options: dict[str, Any] = {**_SOCKET_OPTIONS, "max_retries": len(urls) - 1}
    options |= {key: _decoded(text) for key, text in section_of(settings, BROKER_OPTIONS_SECTION).items()}
    if _scheme(urls[0]) == "sentinel" and "master_name" not in options:
        raise WindwardError(f"A sentinel:// broker needs [{BROKER_OPTIONS_SECTION}] master_name.")
    if "sentinel_kwargs" in options:
        given = options["sentinel_kwargs"]
        if not isinstance(given, dict):
            raise WindwardError(
                f'[{BROKER_OPTIONS_SECTION}] sentinel_kwargs must be a JSON object, as in {{"password": "..."}}.'
            )
        tls = _redis_tls_options(settings.celery) if given.get("ssl") else {}
        options["sentinel_kwargs"] = _SOCKET_OPTIONS | tls | given
    return options


def _decoded(text: str) -> Any:
    """Return an option's value: a boolean, a number or other JSON, and otherwise the text itself."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return json.loads(text)
    except ValueError:
        return text
