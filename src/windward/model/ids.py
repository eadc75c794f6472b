"""What may stand in an id."""

import hashlib
import re

from windward.model.i18n import Phrase

MAX_ID_LENGTH = 250

_KEY = re.compile(r"[\w.-]+")
_RUN_ID = re.compile(r"[\w.~:+-]+")
_DOTS = (".", "..")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


def id_problem(text: object) -> str | None:
    """Why `text` cannot name a DAG, task or group, or None if it can."""
    return _problem(text, _KEY, "letters, digits, '_', '-' and '.'")


def name_problem(text: str) -> str | None:
    """Why a URL could not name a Variable, a connection, a pool or an XCom that is called `text`."""
    if text in _DOTS:
        return Phrase("cannot be '.' or '..'")
    return Phrase("cannot hold a control character") if _CONTROL.search(text) else None


def run_id_problem(text: str) -> str | None:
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
        return Phrase("may hold only {allowed}", allowed=allowed)
    return None


def digest(content: bytes | str) -> str:
    """A name for content, 32 characters long."""
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def numeric_id(name: str) -> int:
    """For an API that numbers what we know by name. JavaScript can hold it exactly."""
    return int(digest(name)[:13], 16)
