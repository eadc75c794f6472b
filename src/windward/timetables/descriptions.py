"""Schedules as people read them."""

import re
from datetime import timedelta
from functools import lru_cache

from msgspec.structs import asdict

from windward.model.i18n import Phrase
from windward.model.schedules import (
    CalendarDelta,
    Continuous,
    CronIntervals,
    CronTriggers,
    Custom,
    DeltaIntervals,
    DeltaTriggers,
    Events,
    Never,
    Once,
    Schedule,
    Span,
)
from windward.timetables.ticks import cron_fields

_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def summary(schedule: Schedule) -> str:
    """A label short enough for a table."""
    match schedule:
        case Never():
            return ""
        case Once():
            return "@once"
        case Continuous():
            return "@continuous"
        case CronIntervals(cron):
            return cron
        case CronTriggers(crons):
            return ", ".join(crons)
        case DeltaIntervals(delta) | DeltaTriggers(delta):
            return describe_span(delta)
        case Custom():
            return schedule.summary
        case Events(dates):
            return schedule.description or _count(len(dates), "events")


def cron_of(schedule: Schedule) -> str:
    return summary(schedule) if isinstance(schedule, CronIntervals | CronTriggers) else ""


def describe(schedule: Schedule, locale: str = "en_US") -> str:
    """A phrase for someone who does not read cron. Times of day are in the schedule's own zone."""
    match schedule:
        case Never():
            return Phrase("Only when triggered")
        case Once():
            return Phrase("A single run")
        case Continuous():
            return Phrase("Again as soon as the previous run ends")
        case CronIntervals(cron):
            return _cron_in_words(cron, locale)
        case CronTriggers(crons):
            return "; ".join(_cron_in_words(cron, locale) for cron in crons)
        case DeltaIntervals(delta) | DeltaTriggers(delta):
            return "Every " + re.sub(r"^1 (?=[a-z]+(?: \(|$))", "", describe_span(delta))
        case Custom():
            return schedule.description or schedule.summary
        case Events(dates) if dates and not schedule.description:
            return f"{summary(schedule)}, from {dates[0]:%Y-%m-%d} to {dates[-1]:%Y-%m-%d}"
        case Events():
            return summary(schedule)


def describe_span(span: Span) -> str:
    if isinstance(span, timedelta):
        return ("minus " if span < timedelta(0) else "") + describe_span(_in_units(abs(span)))
    fields = asdict(span)
    if span.weekday:
        day, nth = span.weekday
        fields["weekday"] = _WEEKDAYS[day] + (f" {nth:+}" if nth != 1 else "")
    added = [_count(value, name) for name, value in fields.items() if name.endswith("s") and value]
    fixed = [f"{name} {value}" for name, value in fields.items() if not name.endswith("s") and value is not None]
    return (" ".join(added) or "0 seconds") + (f" ({', '.join(fixed)})" if fixed else "")


def _in_units(span: timedelta) -> CalendarDelta:
    minutes, seconds = divmod(span.seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return CalendarDelta(days=span.days, hours=hours, minutes=minutes, seconds=seconds, microseconds=span.microseconds)


def _count(number: int, plural: str) -> str:
    return f"{number} {plural.removesuffix('s') if number == 1 else plural}"


@lru_cache(maxsize=1024)
def _cron_in_words(cron: str, locale: str) -> str:
    fields = ["*" if field == "?" else field.upper() for field in cron_fields(cron)]
    try:
        minute, hour, day, month, weekday, *rest = fields
        minute, hour = _without_overshoot(minute, 60), _without_overshoot(hour, 24)
        # cron-descriptor reads Quartz: seconds come first, and the last Friday is 5L.
        time, year = [*rest[:1], minute, hour], rest[1:]
        weekday = re.sub(r"L(\d)", r"\1L", weekday)
        if "*" in (day, weekday) or re.search("#|L", weekday) or day.endswith("W"):
            return _describe([*time, day, month, weekday, *year], locale)
        # With both kinds of day given, either one is enough.
        by_day = _describe([*time, day, month, "*", *year], locale)
        by_weekday = _describe([*time, "*", month, weekday, *year], locale)
        return Phrase("{days}; also {weekdays}", days=by_day, weekdays=by_weekday[0].lower() + by_weekday[1:])
    except Exception:  # It raises all sorts for syntax that it does not know, and a caption must not break a page.
        return cron


def _without_overshoot(field: str, size: int) -> str:
    """`*/90` looks like every 90 minutes, but steps start again each hour, so it means minute 0."""
    step = re.fullmatch(r"\*/(\d+)", field)
    return "0" if step and int(step[1]) >= size else field


def _describe(fields: list[str], locale: str) -> str:
    from cron_descriptor import ExpressionDescriptor, Options  # type: ignore[import-untyped]

    options = Options()
    options.locale_code = locale
    options.use_24hour_time_format = True
    return str(ExpressionDescriptor(" ".join(fields), options).get_description())
