"""Arithmetic on lengths of time. It is done in UTC, so a day is always 24 hours."""

from datetime import datetime, timedelta
from functools import lru_cache
from typing import TYPE_CHECKING

from msgspec.structs import asdict

from windward.model.schedules import CalendarDelta, Span

if TYPE_CHECKING:
    from dateutil.relativedelta import relativedelta

#: The least difference between two datetimes.
INSTANT = timedelta(microseconds=1)


def span_of(delta: "timedelta | relativedelta") -> Span:
    if isinstance(delta, timedelta):
        # A plain copy, since pendulum's subclass cannot be stored.
        return timedelta(seconds=delta.total_seconds())
    whole = delta.normalized()
    fields = {name: getattr(whole, name) for name in CalendarDelta.__struct_fields__}
    if whole.weekday is not None:
        fields["weekday"] = (whole.weekday.weekday, whole.weekday.n or 1)
    return CalendarDelta(**fields)


def plus(moment: datetime, span: Span) -> datetime:
    return moment + (span if isinstance(span, timedelta) else _relativedelta(span))


def minus(moment: datetime, span: Span) -> datetime:
    return moment - (span if isinstance(span, timedelta) else _relativedelta(span))


def months_in(span: Span) -> int:
    return 0 if isinstance(span, timedelta) else 12 * span.years + span.months


def nominal_length(span: Span) -> timedelta:
    """The length of `span`, if every month had 30 days and every year 365."""
    if isinstance(span, timedelta):
        return span
    days = 365 * span.years + 30 * span.months + span.days
    return timedelta(days, span.seconds, span.microseconds, hours=span.hours, minutes=span.minutes)


@lru_cache(maxsize=256)
def _relativedelta(span: CalendarDelta) -> "relativedelta":
    from dateutil.relativedelta import relativedelta, weekday

    fields = asdict(span)
    if span.weekday is not None:
        fields["weekday"] = weekday(*span.weekday)
    return relativedelta(**fields)
