"""Which mail server to use, from the settings or from a connection, and how to talk to it."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

from windward.operators.mail.messages import bare_address
from windward.sdk.configuration import conf
from windward.sdk.connections import Connection
from windward.sdk.exceptions import AirflowConfigException, AirflowException, AirflowNotFoundException
from windward.sdk.logs import mask_secret

if TYPE_CHECKING:
    import smtplib
    from email.message import Message

DEFAULT_CONNECTION = "smtp_default"
#: Servers on these ports greet in plain text, and start TLS when asked.
_STARTTLS_PORTS = (25, 587, 2525)

log = logging.getLogger("airflow.task.mail")


@dataclass(frozen=True, kw_only=True)
class MailServer:
    host: str
    port: int
    ssl: bool
    starttls: bool
    verify: bool
    user: str | None
    password: str | None = field(repr=False)
    token: str | None = field(default=None, repr=False)
    timeout: float
    attempts: int
    sender: str | None
    #: Where all this was set, and how TLS is turned off there. For errors.
    source: str
    without_tls: str

    def connect(self) -> smtplib.SMTP:
        import smtplib
        import ssl

        for attempts_left in reversed(range(max(self.attempts, 1))):
            try:
                return self._connect_once()
            except OSError as error:
                if attempts_left and isinstance(error, smtplib.SMTPServerDisconnected | ConnectionResetError):
                    continue
                if isinstance(error, ssl.SSLCertVerificationError):
                    fix = "To trust its certificate, name the issuer's in SSL_CERT_FILE."
                elif isinstance(error, ssl.SSLError | smtplib.SMTPNotSupportedError):
                    fix = f"If it has no TLS on this port, set {self.without_tls}."
                else:
                    fix = f"Check {self.source}."
                problem = f"The mail server {self.host}:{self.port} cannot be used: {str(error).rstrip('.')}."
                raise AirflowException(f"{problem} {fix}") from error
        raise AssertionError

    def _connect_once(self) -> smtplib.SMTP:
        import smtplib
        import ssl

        context = ssl.create_default_context() if self.ssl or self.starttls else None
        if context and not self.verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        client = (
            smtplib.SMTP_SSL(self.host, self.port, timeout=self.timeout, context=context)
            if self.ssl
            else smtplib.SMTP(self.host, self.port, timeout=self.timeout)
        )
        with contextlib.ExitStack() as on_error:
            on_error.callback(client.close)
            if self.starttls and not self.ssl:
                client.starttls(context=context)
            client.ehlo_or_helo_if_needed()
            if self.token:
                proof = f"user={self.user or self.sender}\1auth=Bearer {self.token}\1\1"
                client.auth("XOAUTH2", lambda challenge=None: proof if challenge is None else "")
            elif self.user and self.password:
                client.login(self.user, self.password)
            on_error.pop_all()
        return client


def default_conn_id() -> str:
    return str(conf.get("email", "email_conn_id", DEFAULT_CONNECTION))


def find_server(conn_id: str, *, settings_first: bool) -> MailServer | None:
    """The settings take their login from the connection, if that has one."""
    connection = find_connection(conn_id)
    host = conf.get("smtp", "smtp_host", None)
    if connection and connection.host and not (host and settings_first):
        return _from_connection(connection)
    if not host:
        return None
    server = _from_settings(host)
    if connection and connection.login:
        return dataclasses.replace(server, user=connection.login, password=connection.password)
    return server


def find_connection(conn_id: str) -> Connection | None:
    try:
        return Connection.get(conn_id)
    except AirflowNotFoundException:
        if conn_id != DEFAULT_CONNECTION:
            raise
        return None


def no_server(conn_id: str) -> NoReturn:
    raise AirflowConfigException(
        "No mail server is set, so the email was not sent. Set [smtp] smtp_host in windward.cfg or "
        f"WINDWARD__SMTP__SMTP_HOST, or give the connection {conn_id!r} a host. See docs/connections.md."
    )


def sender_for(server: MailServer | None) -> str:
    login = server.user if server and "@" in (server.user or "") else None
    return (server and server.sender) or _sender_in_settings() or login or f"windward@{socket.gethostname()}"


def deliver(client: smtplib.SMTP, sender: str, recipients: Iterable[str], message: Message) -> None:
    addresses = list(dict.fromkeys(map(bare_address, recipients)))
    # Folded, since a server may refuse a line of over 998 characters.
    refused = client.sendmail(bare_address(sender), addresses, message.as_string(maxheaderlen=78))
    # Not an error, or a retry would send it to the others again.
    for address, (code, reason) in refused.items():
        log.warning("The mail server refused %s: %s %s", address, code, reason.decode(errors="replace"))
    log.info("Sent an email to %s.", ", ".join(address for address in addresses if address not in refused))


def hang_up(client: smtplib.SMTP) -> None:
    with contextlib.closing(client), contextlib.suppress(OSError):
        client.quit()


def _from_settings(host: str) -> MailServer:
    ssl, password = conf.getboolean("smtp", "smtp_ssl", False), conf.get("smtp", "smtp_password", None)
    mask_secret(password)
    return MailServer(
        host=host,
        port=conf.getint("smtp", "smtp_port", 465 if ssl else 25),
        ssl=ssl,
        starttls=conf.getboolean("smtp", "smtp_starttls", True),
        verify=_verifies(None),
        user=conf.get("smtp", "smtp_user", None),
        password=password,
        timeout=conf.getfloat("smtp", "smtp_timeout", 30),
        attempts=conf.getint("smtp", "smtp_retry_limit", 5),
        sender=_sender_in_settings(),
        source="the [smtp] settings",
        without_tls="[smtp] smtp_ssl and smtp_starttls to False",
    )


def _from_connection(connection: Connection) -> MailServer:
    extra = connection.extra_dejson
    ssl = not _is_true(extra.get("disable_ssl")) and connection.port not in _STARTTLS_PORTS
    return MailServer(
        host=connection.host or "",
        port=connection.port or (465 if ssl else 25),
        ssl=ssl,
        starttls=not _is_true(extra.get("disable_tls")),
        verify=_verifies(extra.get("ssl_context")),
        user=connection.login,
        password=connection.password,
        timeout=float(extra.get("timeout", 30)),
        attempts=int(extra.get("retry_limit", 5)),
        sender=extra.get("from_email"),
        source=f"the connection {connection.conn_id!r}",
        without_tls=f"the extras disable_ssl and disable_tls of the connection {connection.conn_id!r} to true",
    )


def _sender_in_settings() -> str | None:
    sender: str | None = conf.get("email", "from_email", None) or conf.get("smtp", "smtp_mail_from", None)
    return sender


def _verifies(given: str | None) -> bool:
    choice = given or conf.get("email", "ssl_context", "default")
    if choice not in ("default", "none"):
        raise AirflowConfigException(f"ssl_context is {choice!r}. Use 'default', or 'none' to trust any certificate.")
    return bool(choice == "default")


def _is_true(value: Any) -> bool:
    """In a URI, every extra is text."""
    return str(value).lower() in ("true", "1", "yes")
