"""Errors that are reported to the user, and "Did you mean" suggestions."""

import difflib
from collections.abc import Iterable

from windward.model.i18n import Phrase


class WindwardError(Exception):
    """An error whose message gives the cause and the fix. It is shown without a traceback."""


class NotFoundError(WindwardError):
    """The requested object does not exist."""


class ConflictError(WindwardError):
    """The request conflicts with the current state, as when an object already exists."""


class StaleVersionError(ConflictError):
    """An edit was based on a version of the object that has since been replaced."""


class ForbiddenError(WindwardError):
    """The user does not have the permission for the request."""


class ScheduleError(WindwardError, ValueError):
    """A DAG's schedule is invalid."""


def closest_match(given: str, known: Iterable[str]) -> str | None:
    """Return the known word that is most like `given`, or None if none is close."""
    return next(iter(difflib.get_close_matches(given, list(map(str, known)), n=1)), None)


def suggestion(given: str, known: Iterable[str], otherwise: str = "") -> str:
    """Return a "Did you mean ...?" sentence with the closest known word, or `otherwise` if none is close."""
    close = closest_match(given, known)
    return otherwise if close is None else f"Did you mean {close!r}?"


def not_found(cause: Phrase, given: str, known: Iterable[str], otherwise: str = "") -> NotFoundError:
    """Return a translatable error for an unknown name. It suggests the closest known name, or else adds `otherwise`."""
    close = closest_match(given, known)
    fix = otherwise if close is None else Phrase("Did you mean {close!r}?", close=close)
    return NotFoundError(Phrase("{cause} {fix}", cause=cause, fix=fix) if fix else cause)
