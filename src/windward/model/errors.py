"""Errors that people can act on."""

import difflib
from collections.abc import Iterable


class WindwardError(Exception):
    """A problem whose message names its cause and fix, so it is shown without a traceback."""


class NotFoundError(WindwardError):
    """Something was asked for by a name that nothing has."""


class ConflictError(WindwardError):
    """What was asked for clashes with what is there."""


class StaleVersionError(ConflictError):
    """An edit started from a version that has since been replaced."""


class ForbiddenError(WindwardError):
    """Whoever asked may not."""


class ScheduleError(WindwardError, ValueError):
    """A schedule that can never be followed."""


def closest_match(given: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(given, list(map(str, known)), n=1)), None)


def suggestion(given: str, known: Iterable[str], otherwise: str = "") -> str:
    """Name the nearest known word, as a sentence that can end a message."""
    return otherwise if (close := closest_match(given, known)) is None else f"Did you mean {close!r}?"
