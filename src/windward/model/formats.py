"""Checks for the JSON Schema formats that jsonschema accepts unchecked unless optional packages are installed.

Those packages would add about 25 ms of imports to every task of a DAG with a typed Param.
"""

import re
from collections.abc import Callable
from datetime import datetime
from urllib.parse import urlsplit

_DATE_TIME = r"\d{4}-\d\d-\d\dT([01]\d|2[0-3]):\d\d:\d\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_AMOUNT = r"[+-]?\d+([.,]\d+)?"
_DURATION = (
    rf"[+-]?P(?!$)({_AMOUNT}W|({_AMOUNT}Y)?({_AMOUNT}M)?({_AMOUNT}D)?"
    rf"(T(?!$)({_AMOUNT}H)?({_AMOUNT}M)?({_AMOUNT}S)?)?)"
)
_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]*:"
_CHARACTER = r"([\w.~!$&'()*+,;=-]|%[0-9A-Fa-f]{2})"
_AUTHORITY = rf"(({_CHARACTER}|:)*@)?(\[[\w:.]+\]|{_CHARACTER}*)(:\d*)?"
_REST = rf"({_CHARACTER}|[:@/?])*"
_REFERENCE = rf"({_SCHEME}|(?![^/?#]*:))(//{_AUTHORITY}(?=[/?#]|$)|(?!//)){_REST}(#{_REST})?"


def is_date_time(text: str) -> bool:
    """Return whether the text is an RFC 3339 time, which has an offset, as in 2024-05-06T09:00:00+09:00."""
    text = text.upper()
    if not re.fullmatch(_DATE_TIME, text, re.ASCII):
        return False
    try:
        datetime.fromisoformat(text)
    except ValueError:
        return False
    return True


def is_duration(text: str) -> bool:
    """Return whether the text is an ISO 8601 duration, as in P1DT12H."""
    return bool(re.fullmatch(_DURATION, text, re.ASCII))


def is_uri_reference(text: str) -> bool:
    """Return whether the text is an RFC 3986 URI, or is relative to one."""
    if not re.fullmatch(_REFERENCE, text, re.ASCII):
        return False
    try:
        urlsplit(text)  # It checks an IPv6 address.
    except ValueError:
        return False
    return True


def is_uri(text: str) -> bool:
    """Return whether the text is an RFC 3986 URI, which has a scheme."""
    return bool(re.match(_SCHEME, text)) and is_uri_reference(text)


FORMATS: dict[str, Callable[[str], bool]] = {
    "date-time": is_date_time,
    "duration": is_duration,
    "uri": is_uri,
    "uri-reference": is_uri_reference,
}
#: A valid value of each, for error messages.
EXAMPLES = {"date-time": "2024-05-06T09:00:00+09:00", "duration": "P1DT12H", "uri": "https://example.com/a%20b"}
