"""Build email messages, so that no value can break out of its header."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from email.header import Header
    from email.mime.multipart import MIMEMultipart

Addresses = str | Iterable[str] | None
Files = Iterable[str | os.PathLike[str]] | None

#: Matches up to the next comma or semicolon that is not inside a quoted name.
_ONE_ADDRESS = re.compile(r'(?:"(?:[^"\\]|\\.)*"|[^,;])+')
_NAMED = re.compile(r"(?P<name>[^<>]*)<(?P<address>[^<>]*)>")
_ADDRESS = re.compile(r"(?P<local>[\w.!#$%&'*+/=?^`{|}~-]+)(?:@(?P<domain>[^\s@<>()\",;]+))?", re.ASCII)
_HEADER_NAME = re.compile(r"[!-9;-~]+")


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
