"""Dates as people type them."""

import contextlib
import re
from datetime import UTC, datetime, tzinfo

from windward.model.errors import WindwardError
from windward.model.phrases import Phrase

_KOREAN = re.compile(r"(\d{4})\s*[년.]\s*(\d{1,2})\s*[월.]\s*(\d{1,2})\s*[일.]?")
_HOW = Phrase("Write it as 2024-05-06 or 2024-05-06T07:08:09+00:00.")


def parse_moment(text: str, zone: tzinfo) -> datetime:
    """In UTC. A date without an offset is taken in `zone`."""
    text = text.strip()
    try:
        moment = _read(text)
        return (moment if moment.tzinfo else moment.replace(tzinfo=zone, fold=1)).astimezone(UTC)
    except (ValueError, OverflowError):
        raise WindwardError(Phrase("{text!r} is not a date. {fix}", text=text[:60], fix=_HOW)) from None


def _read(text: str) -> datetime:
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(text)
    from dateutil import parser  # Slow to import, and ISO dates do not need it.

    spelled = _KOREAN.sub(r"\1-\2-\3 ", text[:100])
    year_first = bool(re.match(r"\d{4}", spelled))
    # Two different defaults show up any part of the date that the text leaves out.
    one = parser.parse(spelled, default=datetime(2000, 1, 1), tzinfos=_only_offsets)
    other = parser.parse(spelled, default=datetime(2004, 3, 3), tzinfos=_only_offsets, dayfirst=not year_first)
    if not re.search(r"\d{4}", spelled) or {one.day, one.month} != {other.day, other.month}:
        raise ValueError(text)
    if one != other:
        readings = {"one": f"{one:%d %B}", "other": f"{other:%d %B}"}
        raise WindwardError(Phrase("{text!r} could be {one} or {other}. {fix}", text=text, fix=_HOW, **readings))
    return one


def _only_offsets(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise WindwardError(
            Phrase("The time zone {name} means different things in different places. {fix}", name=name, fix=_HOW)
        )
    return offset
