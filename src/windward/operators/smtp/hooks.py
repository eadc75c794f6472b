"""SmtpHook and `send_email`: build a message, choose a mail server, and send."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import pkgutil
import re
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self

from windward.sdk.configuration import explicit_conf
from windward.sdk.exceptions import AirflowConfigException, AirflowException, AirflowNotFoundException
from windward.sdk.execution.variables_and_connections import BaseHook, Connection, try_connecting
from windward.sdk.logs import mask_secret

if TYPE_CHECKING:
    import smtplib
    from email.header import Header
    from email.message import Message
    from email.mime.multipart import MIMEMultipart


Addresses = str | Iterable[str] | None
Files = Iterable[str | os.PathLike[str]] | None

#: Matches up to the next comma or semicolon that is not inside a quoted name.
_ONE_ADDRESS = re.compile(r'(?:"(?:[^"\\]|\\.)*"|[^,;])+')
_NAMED = re.compile(r"(?P<name>[^<>]*)<(?P<address>[^<>]*)>")
_ADDRESS = re.compile(r"(?P<local>[\w.!#$%&'*+/=?^`{|}~-]+)(?:@(?P<domain>[^\s@<>()\",;]+))?", re.ASCII)
_HEADER_NAME = re.compile(r"[!-9;-~]+")
DEFAULT_CONNECTION = "smtp_default"
#: Servers on these ports greet in plain text, and start TLS when asked.
_STARTTLS_PORTS = (25, 587, 2525)
log = logging.getLogger("airflow.task.mail")


def get_email_address_list(addresses: Addresses) -> list[str]:
    """Split a string of addresses, or a list of such strings, at commas and semicolons."""
    found: list[str] = []
    texts = [addresses] if isinstance(addresses, str) else addresses
    for text in texts or ():
        if not isinstance(text, str):
            raise TypeError(f"An email address is {text!r}. Give a string, or a list of strings.")
        found += filter(None, map(str.strip, _ONE_ADDRESS.findall(text)))
    return found


def build_mime_message(
    mail_from: str,
    to: Addresses,
    subject: str,
    html_content: str,
    files: Files = None,
    cc: Addresses = None,
    bcc: Addresses = None,
    mime_subtype: str = "mixed",
    mime_charset: str = "utf-8",
    custom_headers: Mapping[str, Any] | None = None,
) -> tuple[MIMEMultipart, list[str]]:
    """Return an HTML email with its attachments, and the list of all its recipients."""
    from email.mime.application import MIMEApplication
    from email.mime.multipart import MIMEMultipart
    from email.mime.text import MIMEText
    from email.utils import formatdate, make_msgid

    visible = {"To": get_email_address_list(to), "Cc": get_email_address_list(cc)}
    recipients = [*visible["To"], *visible["Cc"], *get_email_address_list(bcc)]
    if not recipients:
        raise ValueError("The email has no recipient. Give an address in `to`.")
    message = MIMEMultipart(_one_line(mime_subtype))
    message["Subject"] = _encode_header(subject)  # type: ignore[assignment]
    for name, addresses in {"From": [mail_from], **visible}.items():
        if addresses:
            message[name] = ", ".join(map(_format_address, addresses))
    message["Date"] = formatdate(localtime=True)
    message["Message-ID"] = make_msgid(domain=bare_address(mail_from).rpartition("@")[2])
    for name, value in (custom_headers or {}).items():
        if not _HEADER_NAME.fullmatch(name):
            raise ValueError(f"custom_headers has the name {name!r}. Use letters, digits and hyphens.")
        del message[name]
        if name.lower() in ("cc", "from", "reply-to", "sender", "to"):
            message[name] = ", ".join(map(_format_address, get_email_address_list(value)))
        else:
            message[name] = _encode_header(value)  # type: ignore[assignment]
    message.attach(MIMEText(str(html_content), "html", mime_charset))
    paths = [files] if isinstance(files, str | os.PathLike) else files
    for path in map(Path, paths or ()):
        name = _one_line(path.name)
        part = MIMEApplication(path.read_bytes(), name=name)
        part.add_header("Content-Disposition", "attachment", filename=name)
        if name.isascii():  # So that the HTML can show it, as cid:NAME.
            part["Content-ID"] = f"<{name}>"
        message.attach(part)
    return message, recipients


def bare_address(text: str) -> str:
    """Return an address without its display name."""
    return _parse_address(text)[1]


@dataclass(frozen=True, kw_only=True)
class MailServer:
    """How to reach and log in to a mail server, from the `[smtp]` settings or from a connection."""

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
    #: For error messages: where this server is configured, and how to turn TLS off there.
    source: str
    without_tls: str

    def connect(self) -> smtplib.SMTP:
        """Connect and log in. If the server drops the connection, try up to `attempts` times."""
        import smtplib
        import ssl

        import tenacity

        dropped = tenacity.retry_if_exception_type((smtplib.SMTPServerDisconnected, ConnectionResetError))
        retrying = tenacity.Retrying(retry=dropped, stop=tenacity.stop_after_attempt(self.attempts), reraise=True)
        try:
            return retrying(self._connect_once)
        except OSError as error:
            if isinstance(error, ssl.SSLCertVerificationError):
                fix = "To trust its certificate, name the issuer's in SSL_CERT_FILE."
            elif isinstance(error, ssl.SSLError | smtplib.SMTPNotSupportedError):
                fix = f"If it has no TLS on this port, set {self.without_tls}."
            else:
                fix = f"Check {self.source}."
            problem = f"The mail server {self.host}:{self.port} cannot be used: {str(error).rstrip('.')}."
            raise AirflowException(f"{problem} {fix}") from error

    def _connect_once(self) -> smtplib.SMTP:
        import smtplib
        import ssl

        context = ssl.create_default_context() if self.ssl or self.starttls else None
        if context and not self.verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        client: smtplib.SMTP
        if self.ssl:
            client = smtplib.SMTP_SSL(self.host, self.port, timeout=self.timeout, context=context)
        else:
            client = smtplib.SMTP(self.host, self.port, timeout=self.timeout)
        with contextlib.ExitStack() as on_error:
            on_error.callback(client.close)
            if self.starttls and not self.ssl:
                client.starttls(context=context)
            client.ehlo_or_helo_if_needed()
            if self.token:
                credentials = f"user={self.user or self.sender}\1auth=Bearer {self.token}\1\1"
                client.auth("XOAUTH2", lambda challenge=None: credentials if challenge is None else "")
            elif self.user and self.password:
                client.login(self.user, self.password)
            on_error.pop_all()
        return client


def default_conn_id() -> str:
    """Return the id of the connection that email uses by default."""
    return str(explicit_conf.get("email", "email_conn_id", DEFAULT_CONNECTION))


class SmtpHook(BaseHook):
    """Sends email through a connection's server, or else the one in `[smtp]`. A `with` block connects only once."""

    conn_name_attr = "smtp_conn_id"
    default_conn_name = DEFAULT_CONNECTION
    conn_type = "smtp"
    hook_name = "SMTP"

    def __init__(self, smtp_conn_id: str = default_conn_name, auth_type: str = "basic") -> None:
        super().__init__()
        self.smtp_conn_id = smtp_conn_id
        self.auth_type = auth_type
        self.smtp_client: smtplib.SMTP | None = None

    def __enter__(self) -> Self:
        return self.get_conn()

    def __exit__(self, *_: object) -> None:
        if self.smtp_client:
            _disconnect(self.smtp_client)
            self.smtp_client = None

    def get_conn(self) -> Self:
        self.smtp_client = self.smtp_client or self._connect()
        return self

    def test_connection(self) -> tuple[bool, str]:
        return try_connecting(lambda: _disconnect(self._connect()))

    def send_email_smtp(
        self,
        *,
        to: Addresses,
        subject: str | None = None,
        html_content: str | None = None,
        from_email: str | None = None,
        files: Files = None,
        dryrun: bool = False,
        cc: Addresses = None,
        bcc: Addresses = None,
        mime_subtype: str = "mixed",
        mime_charset: str = "utf-8",
        custom_headers: Mapping[str, Any] | None = None,
    ) -> None:
        """Send an email. A missing subject or content is read from the connection's template file."""
        sender = from_email or self.from_email
        subject = self._given_or_template("subject", subject)
        html_content = self._given_or_template("html_content", html_content)
        message, recipients = build_mime_message(
            sender, to, subject, html_content, files, cc, bcc, mime_subtype, mime_charset, custom_headers
        )
        if dryrun:
            return
        client = self.smtp_client or self._connect()
        try:
            _deliver(client, sender, recipients, message)
        finally:
            if client is not self.smtp_client:
                _disconnect(client)

    @property
    def from_email(self) -> str:
        return self._extra.get("from_email") or _default_sender(self._server)

    @property
    def subject_template(self) -> str | None:
        return self._extra.get("subject_template")

    @property
    def html_content_template(self) -> str | None:
        return self._extra.get("html_content_template")

    @cached_property
    def _server(self) -> MailServer | None:
        return _find_server(self.smtp_conn_id, settings_first=False)

    @cached_property
    def _extra(self) -> dict[str, Any]:
        connection = _find_connection(self.smtp_conn_id)
        return connection.extra_dejson if connection else {}

    def _connect(self) -> smtplib.SMTP:
        server = self._server or _raise_no_server(self.smtp_conn_id)
        kind = self._extra.get("auth_type", self.auth_type)
        if kind not in ("basic", "oauth2"):
            raise AirflowException(f"The auth_type of {self.smtp_conn_id!r} is {kind!r}. Use 'basic' or 'oauth2'.")
        if kind == "oauth2":
            if not (token := self._extra.get("access_token")):
                raise AirflowException(
                    f"Connection {self.smtp_conn_id!r} has no access_token, and fetching one is not built in. "
                    "Add it to the extra, or install apache-airflow-providers-smtp."
                )
            server = dataclasses.replace(server, token=token)
        return server.connect()

    def _given_or_template(self, name: str, given: str | None) -> str:
        if given is not None:
            return given
        if not (path := getattr(self, f"{name}_template")):
            raise AirflowException(
                f"The email has no {name}. Pass one, or set {name}_template in {self.smtp_conn_id!r}."
            )
        return read_template(path)


def read_template(path: str) -> str:
    """Return the text of a template file."""
    return Path(path).expanduser().read_text("utf-8-sig")


def send_email(
    to: Addresses,
    subject: str,
    html_content: str,
    files: Files = None,
    dryrun: bool = False,
    cc: Addresses = None,
    bcc: Addresses = None,
    mime_subtype: str = "mixed",
    mime_charset: str = "utf-8",
    conn_id: str | None = None,
    custom_headers: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Send an email by SMTP, or by the function that `[email] email_backend` names, which also receives `kwargs`."""
    backend = send_email_smtp
    if path := custom_backend():
        try:
            backend = pkgutil.resolve_name(path)
        except (ImportError, AttributeError, ValueError) as error:
            raise AirflowConfigException(
                f"[email] email_backend is {path!r}, which cannot be imported. Install its package, or unset it."
            ) from error
    return backend(
        ", ".join(get_email_address_list(to)),
        subject,
        html_content,
        files=files,
        dryrun=dryrun,
        cc=cc,
        bcc=bcc,
        mime_subtype=mime_subtype,
        mime_charset=mime_charset,
        conn_id=conn_id or default_conn_id(),
        custom_headers=custom_headers,
        **{"from_email": explicit_conf.get("email", "from_email", None), **kwargs},
    )


def send_email_smtp(
    to: Addresses,
    subject: str,
    html_content: str,
    files: Files = None,
    dryrun: bool = False,
    cc: Addresses = None,
    bcc: Addresses = None,
    mime_subtype: str = "mixed",
    mime_charset: str = "utf-8",
    conn_id: str | None = DEFAULT_CONNECTION,
    from_email: str | None = None,
    custom_headers: Mapping[str, Any] | None = None,
) -> None:
    """Build an email and send it by SMTP. This is the default email backend."""
    conn_id = conn_id or DEFAULT_CONNECTION
    sender = from_email or _default_sender(_find_server(conn_id, settings_first=True))
    message, recipients = build_mime_message(
        sender, to, subject, html_content, files, cc, bcc, mime_subtype, mime_charset, custom_headers
    )
    send_mime_email(sender, recipients, message, conn_id, dryrun)


def send_mime_email(
    e_from: str, e_to: Addresses, mime_msg: Message, conn_id: str | None = DEFAULT_CONNECTION, dryrun: bool = False
) -> None:
    """Send a MIME message by SMTP."""
    if dryrun:
        return
    conn_id = conn_id or DEFAULT_CONNECTION
    client = (_find_server(conn_id, settings_first=True) or _raise_no_server(conn_id)).connect()
    try:
        _deliver(client, e_from, get_email_address_list(e_to), mime_msg)
    finally:
        _disconnect(client)


def custom_backend() -> str | None:
    """Return the import path in `[email] email_backend`, unless that is the default."""
    path: str = explicit_conf.get("email", "email_backend", "")
    return None if path in ("", "airflow.utils.email.send_email_smtp") else path


def _parse_address(text: str) -> tuple[str, str]:
    """Return the display name and the validated address of `Name <address>` or of a bare address."""
    named = _NAMED.fullmatch(text.strip())
    name, address = (named["name"].strip(), named["address"]) if named else ("", text)
    if not (found := _ADDRESS.fullmatch(address.strip())):
        raise ValueError(f"{text!r} is not an email address. Write ada@example.com, or Ada <ada@example.com>.")
    if name.startswith('"') and name.endswith('"'):
        name = re.sub(r"\\(.)", r"\1", name[1:-1])
    return _one_line(name), found["local"] + (f"@{found['domain'].encode('idna').decode()}" if found["domain"] else "")


def _format_address(text: str) -> str:
    from email.utils import formataddr

    return formataddr(_parse_address(text))


def _encode_header(value: object) -> str | Header:
    from email.header import Header

    text = _one_line(value)
    # Text that only looks encoded is encoded too, or readers would decode it.
    return text if text.isascii() and "=?" not in text else Header(text, "utf-8")


def _one_line(value: object) -> str:
    return " ".join(filter(None, map(str.strip, str(value).replace("\0", "").splitlines())))


def _find_server(conn_id: str, *, settings_first: bool) -> MailServer | None:
    """Return the mail server of the connection or of the settings, preferring the latter if `settings_first`.

    A server from the settings uses the connection's login, if that has one.
    """
    connection = _find_connection(conn_id)
    host = explicit_conf.get("smtp", "smtp_host", None)
    if connection and connection.host and not (host and settings_first):
        return _from_connection(connection)
    if not host:
        return None
    server = _from_settings(host)
    if connection and connection.login:
        return dataclasses.replace(server, user=connection.login, password=connection.password)
    return server


def _find_connection(conn_id: str) -> Connection | None:
    """Return a connection. Only the default one may be missing, which gives None."""
    try:
        return Connection.get(conn_id)
    except AirflowNotFoundException:
        if conn_id != DEFAULT_CONNECTION:
            raise
        return None


def _raise_no_server(conn_id: str) -> NoReturn:
    raise AirflowConfigException(
        "No mail server is set, so the email was not sent. Set [smtp] smtp_host in windward.cfg or "
        f"WINDWARD__SMTP__SMTP_HOST, or give the connection {conn_id!r} a host. See docs/connections.md."
    )


def _default_sender(server: MailServer | None) -> str:
    login = server.user if server and "@" in (server.user or "") else None
    return (server and server.sender) or _sender_in_settings() or login or f"windward@{socket.gethostname()}"


def _deliver(client: smtplib.SMTP, sender: str, recipients: Iterable[str], message: Message) -> None:
    """Send a message over an open connection, and log who accepted it."""
    addresses = list(dict.fromkeys(map(bare_address, recipients)))
    # Fold the headers, because a server may reject a line of over 998 characters.
    refused = client.sendmail(bare_address(sender), addresses, message.as_string(maxheaderlen=78))
    # Only warn, because a retry would send the email to the other recipients again.
    for address, (code, reason) in refused.items():
        log.warning("The mail server refused %s: %s %s", address, code, reason.decode(errors="replace"))
    log.info("Sent an email to %s.", ", ".join(address for address in addresses if address not in refused))


def _disconnect(client: smtplib.SMTP) -> None:
    with contextlib.closing(client), contextlib.suppress(OSError):
        client.quit()


def _from_settings(host: str) -> MailServer:
    ssl = explicit_conf.getboolean("smtp", "smtp_ssl", False)
    password = explicit_conf.get("smtp", "smtp_password", None)
    mask_secret(password)
    return MailServer(
        host=host,
        port=explicit_conf.getint("smtp", "smtp_port", 465 if ssl else 25),
        ssl=ssl,
        starttls=explicit_conf.getboolean("smtp", "smtp_starttls", True),
        verify=_should_verify(None),
        user=explicit_conf.get("smtp", "smtp_user", None),
        password=password,
        timeout=explicit_conf.getfloat("smtp", "smtp_timeout", 30),
        attempts=explicit_conf.getint("smtp", "smtp_retry_limit", 5),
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
        verify=_should_verify(extra.get("ssl_context")),
        user=connection.login,
        password=connection.password,
        timeout=float(extra.get("timeout", 30)),
        attempts=int(extra.get("retry_limit", 5)),
        sender=extra.get("from_email"),
        source=f"the connection {connection.conn_id!r}",
        without_tls=f"the extras disable_ssl and disable_tls of the connection {connection.conn_id!r} to true",
    )


def _sender_in_settings() -> str | None:
    sender: str | None = explicit_conf.get("email", "from_email", None)
    return sender or explicit_conf.get("smtp", "smtp_mail_from", None)


def _should_verify(given: str | None) -> bool:
    choice = given or explicit_conf.get("email", "ssl_context", "default")
    if choice not in ("default", "none"):
        raise AirflowConfigException(f"ssl_context is {choice!r}. Use 'default', or 'none' to trust any certificate.")
    return bool(choice == "default")


def _is_true(value: Any) -> bool:
    """Interpret a flag in a connection's extra, which is a string if it came from a URI."""
    return str(value).lower() in ("true", "1", "yes")
