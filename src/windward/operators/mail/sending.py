"""`send_email`, and the functions beside it in `airflow.utils.email`."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from windward.operators.mail import servers
from windward.operators.mail.messages import Addresses, Files, build_mime_message, get_email_address_list
from windward.sdk.configuration import conf
from windward.sdk.exceptions import AirflowConfigException

if TYPE_CHECKING:
    from email.message import Message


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
    """By SMTP, or by the function that `[email] email_backend` names, which gets the further arguments."""
    backend = send_email_smtp
    if path := other_backend():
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
        conn_id=conn_id or servers.default_conn_id(),
        custom_headers=custom_headers,
        **{"from_email": conf.get("email", "from_email", None), **kwargs},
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
    conn_id: str | None = servers.DEFAULT_CONNECTION,
    from_email: str | None = None,
    custom_headers: Mapping[str, Any] | None = None,
) -> None:
    conn_id = conn_id or servers.DEFAULT_CONNECTION
    sender = from_email or servers.sender_for(servers.find_server(conn_id, settings_first=True))
    message, recipients = build_mime_message(
        sender, to, subject, html_content, files, cc, bcc, mime_subtype, mime_charset, custom_headers
    )
    send_mime_email(sender, recipients, message, conn_id, dryrun)


def send_mime_email(
    e_from: str,
    e_to: Addresses,
    mime_msg: Message,
    conn_id: str | None = servers.DEFAULT_CONNECTION,
    dryrun: bool = False,
) -> None:
    if dryrun:
        return
    conn_id = conn_id or servers.DEFAULT_CONNECTION
    client = (servers.find_server(conn_id, settings_first=True) or servers.no_server(conn_id)).connect()
    try:
        servers.deliver(client, e_from, get_email_address_list(e_to), mime_msg)
    finally:
        servers.hang_up(client)


def other_backend() -> str | None:
    path: str = conf.get("email", "email_backend", "")
    return None if path in ("", "airflow.utils.email.send_email_smtp") else path
