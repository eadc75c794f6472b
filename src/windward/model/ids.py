"""Validation of ids and names, and content digests."""

import hashlib
import re

from windward.model.i18n import Phrase

MAX_ID_LENGTH = 250

_KEY = re.compile(r"[\w.-]+")
_RUN_ID = re.compile(r"[\w.~:+-]+")
_DOTS = (".", "..")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


def id_problem(text: object) -> str | None:
    """Return why `text` is not a valid DAG, task or group id, or None if it is valid."""
    return _problem(text, _KEY, "letters, digits, '_', '-' and '.'")


def name_problem(text: str) -> str | None:
    """Return why the name of a Variable, connection, pool or XCom cannot be used in a URL, or None if it can."""
    if text in _DOTS:
        return Phrase("cannot be '.' or '..'")
    return Phrase("cannot contain a control character") if _CONTROL.search(text) else None


def run_id_problem(text: str) -> str | None:
    """Return why `text` is not a valid run id, or None if it is valid."""
    if text in (*_DOTS, "~"):
        return Phrase("has another meaning in a URL. Choose another")
    return _problem(text, _RUN_ID, Phrase("letters, digits and _ . ~ : + -"))


def _problem(text: object, pattern: re.Pattern[str], allowed: str) -> str | None:
    if not isinstance(text, str):
        return f"must be text, not {type(text).__name__}"
    if len(text) > MAX_ID_LENGTH:
        return Phrase(
            "has {size} characters, and the limit is {limit}. Shorten it", size=len(text), limit=MAX_ID_LENGTH
        )
    if not pattern.fullmatch(text):
        return Phrase("may contain only {allowed}", allowed=allowed)
    return None


def digest(content: bytes | str) -> str:
    """Return a hash of the content, as 32 hexadecimal digits."""
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def numeric_id(name: str) -> int:
    """Return a stable integer id for a name, for APIs that need one. It fits a JavaScript number exactly."""
    return int(digest(name)[:13], 16)
