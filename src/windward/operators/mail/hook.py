from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from windward.operators.mail import servers
from windward.operators.mail.messages import Addresses, Files, build_mime_message
from windward.sdk.connections import BaseHook
from windward.sdk.exceptions import AirflowException

if TYPE_CHECKING:
    import smtplib


class SmtpHook(BaseHook):
    """Sends through a connection's server, or else that of the `[smtp]` settings. In a `with`, it connects once."""

    conn_name_attr = "smtp_conn_id"
    default_conn_name = servers.DEFAULT_CONNECTION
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
            servers.hang_up(self.smtp_client)
            self.smtp_client = None

    def get_conn(self) -> Self:
        self.smtp_client = self.smtp_client or self._connect()
        return self

    def test_connection(self) -> tuple[bool, str]:
        try:
            servers.hang_up(self._connect())
        except Exception as error:
            return False, str(error)
        return True, "The connection works."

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
            servers.deliver(client, sender, recipients, message)
        finally:
            if client is not self.smtp_client:
                servers.hang_up(client)

    @property
    def from_email(self) -> str:
        return self._extra.get("from_email") or servers.sender_for(self._server)

    @property
    def subject_template(self) -> str | None:
        return self._extra.get("subject_template")

    @property
    def html_content_template(self) -> str | None:
        return self._extra.get("html_content_template")

    @cached_property
    def _server(self) -> servers.MailServer | None:
        return servers.find_server(self.smtp_conn_id, settings_first=False)

    @cached_property
    def _extra(self) -> dict[str, Any]:
        connection = servers.find_connection(self.smtp_conn_id)
        return connection.extra_dejson if connection else {}

    def _connect(self) -> smtplib.SMTP:
        server = self._server or servers.no_server(self.smtp_conn_id)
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
    return Path(path).expanduser().read_text("utf-8-sig")
