"""Describe a schedule in words, or validate it and describe what is wrong with it."""

import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from msgspec.structs import asdict

from windward.model import schedules
from windward.model.assets import partition_key_problem
from windward.model.errors import ScheduleError, suggestion
from windward.model.i18n import Phrase
from windward.model.schedules import CalendarDelta, Schedule, Span, Zone
from windward.timetables.datetimes import plus, tzinfo_of
from windward.timetables.ticks import ALL_PRESETS, CronSchedule, cron_fields, parse_cron

_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
#: The name and the allowed values of each cron field, in order.
_FIELDS = {
    "minute": "0-59",
    "hour": "0-23",
    "day of month": "1-31, L (the last day) or 15W (the weekday nearest the 15th)",
    "month": "1-12 or JAN-DEC",
    "day of week": "0-6 or SUN-SAT, or else FRI#3 (the third Friday) or L5 (the last Friday)",
    "second": "0-59",
    "year": "1970-2099",
}
_PRESETS = [*ALL_PRESETS, "@once", "@continuous"]
_RANDOM = re.compile(r"r(\(.*\))?(/\d+)?", re.IGNORECASE)
_ANY_DATE = datetime(2001, 1, 1, tzinfo=UTC)


def summary(schedule: Schedule) -> str:
    """Return a short label for a schedule, such as its cron expression."""
    match schedule:
        case schedules.Never():
            return ""
        case schedules.Once():
            return "@once"
        case schedules.Continuous():
            return "@continuous"
        case schedules.CronIntervalSchedule(cron):
            return cron
        case schedules.CronTriggerSchedule(crons):
            return ", ".join(crons)
        case schedules.DeltaIntervalSchedule(delta) | schedules.DeltaTriggerSchedule(delta):
            return describe_span(delta)
        case schedules.Custom():
            return schedule.summary
        case schedules.Events(dates):
            return schedule.description or _pluralize(len(dates), "events")


def cron_of(schedule: Schedule) -> str:
    """Return the schedule's cron expressions, or an empty string if it has none."""
    return summary(schedule) if isinstance(schedule, CronSchedule) else ""


def describe(schedule: Schedule, locale: str = "en_US") -> str:
    """Describe a schedule for someone who does not read cron. Times are in the schedule's own zone."""
    match schedule:
        case schedules.Never():
            return Phrase("Only when triggered")
        case schedules.Once():
            return Phrase("A single run")
        case schedules.Continuous():
            return Phrase("Again as soon as the previous run ends")
        case schedules.CronIntervalSchedule(cron):
            return _describe_cron(cron, locale)
        case schedules.CronTriggerSchedule(crons):
            return "; ".join(_describe_cron(cron, locale) for cron in crons)
        case schedules.DeltaIntervalSchedule(delta) | schedules.DeltaTriggerSchedule(delta):
            return "Every " + re.sub(r"^1 (?=[a-z]+(?: \(|$))", "", describe_span(delta))
        case schedules.Custom():
            return schedule.description or schedule.summary
        case schedules.Events(dates) if dates and not schedule.description:
            return f"{summary(schedule)}, from {dates[0]:%Y-%m-%d} to {dates[-1]:%Y-%m-%d}"
        case schedules.Events():
            return summary(schedule)


def describe_span(span: Span) -> str:
    """Describe a span, as in "1 day 6 hours"."""
    if isinstance(span, timedelta):
        return f"minus {describe_span(-span)}" if span < timedelta(0) else describe_span(_split_into_units(span))
    fields = asdict(span)
    if span.weekday:
        day, nth = span.weekday
        fields["weekday"] = _WEEKDAYS[day] + (f" {nth:+}" if nth != 1 else "")
    added = [_pluralize(value, name) for name, value in fields.items() if name.endswith("s") and value]
    fixed = [f"{name} {value}" for name, value in fields.items() if not name.endswith("s") and value is not None]
    return (" ".join(added) or "0 seconds") + (f" ({', '.join(fixed)})" if fixed else "")


def validate(schedule: Schedule) -> None:
    """Raise ScheduleError if `schedule` is malformed. One that is well formed but never fires is allowed."""
    match schedule:
        case schedules.CronIntervalSchedule(cron, zone):
            _check_crons((cron,), zone)
        case schedules.CronTriggerSchedule(crons, zone):
            _check_crons(crons, zone)
            if schedule.key_format is not None and (
                problem := partition_key_problem(_ANY_DATE.strftime(schedule.key_format))
            ):
                raise ScheduleError(f"The keys from the key_format {schedule.key_format!r:.60} {problem}.")
        case schedules.DeltaIntervalSchedule(delta) | schedules.DeltaTriggerSchedule(delta):
            _check_delta(delta)


def _split_into_units(span: timedelta) -> CalendarDelta:
    minutes, seconds = divmod(span.seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return CalendarDelta(days=span.days, hours=hours, minutes=minutes, seconds=seconds, microseconds=span.microseconds)


def _pluralize(number: int, plural: str) -> str:
    return f"{number} {plural.removesuffix('s') if number == 1 else plural}"


@lru_cache(maxsize=1024)
def _describe_cron(cron: str, locale: str) -> str:
    fields = ["*" if field == "?" else field.upper() for field in cron_fields(cron)]
    try:
        minute, hour, day, month, weekday, *rest = fields
        minute, hour = _clamp_step(minute, 60), _clamp_step(hour, 24)
        # cron-descriptor reads Quartz: seconds come first, and the last Friday is 5L.
        time, year = [*rest[:1], minute, hour], rest[1:]
        weekday = re.sub(r"L(\d)", r"\1L", weekday)
        if "*" in (day, weekday) or re.search("#|L", weekday) or day.endswith("W"):
            return _describe_fields([*time, day, month, weekday, *year], locale)
        # If both day of month and day of week are set, the cron fires when either matches.
        by_day = _describe_fields([*time, day, month, "*", *year], locale)
        by_weekday = _describe_fields([*time, "*", month, weekday, *year], locale)
        return Phrase("{days}; also {weekdays}", days=by_day, weekdays=by_weekday[0].lower() + by_weekday[1:])
    except Exception:  # cron-descriptor raises many types for unknown syntax, which must not break a page.
        return cron


def _clamp_step(field: str, size: int) -> str:
    """Replace a step that exceeds its field by 0. Steps restart every hour, so `*/90` means minute 0."""
    step = re.fullmatch(r"\*/(\d+)", field)
    return "0" if step and int(step[1]) >= size else field


def _describe_fields(fields: list[str], locale: str) -> str:
    from cron_descriptor import ExpressionDescriptor, Options  # type: ignore[import-untyped]

    options = Options()
    options.locale_code = locale
    options.use_24hour_time_format = True
    return str(ExpressionDescriptor(" ".join(fields), options).get_description())


def _check_delta(delta: Span) -> None:
    name = f"A schedule of {describe_span(delta)}"
    try:
        # Two steps, since a delta that only sets a field, like `hour=5`, moves a date once and then never again.
        first = plus(_ANY_DATE, delta)
        second = plus(first, delta)
    except (OverflowError, ValueError):
        raise ScheduleError(f"{name} is out of range. Use a shorter interval, or '@once' for a single run.") from None
    if not _ANY_DATE < first < second:
        example = "timedelta(hours=1)" if isinstance(delta, timedelta) else "relativedelta(months=1)"
        raise ScheduleError(
            f"{name} never moves forward. Use a positive length such as {example}, "
            "'@continuous' for runs back to back, or None for no schedule."
        )


def _check_crons(crons: tuple[str, ...], zone: Zone) -> None:
    if not crons:
        raise ScheduleError("The timetable has no cron expression. Give it at least one, such as '0 6 * * *'.")
    tzinfo_of(zone)
    for cron in crons:
        if not _is_cron(cron_fields(cron)):
            raise ScheduleError(f"The schedule {cron!r} {_cron_problem(cron)}")


def _is_cron(fields: list[str]) -> bool:
    # croniter draws a new number for R whenever it parses, so no two processes would agree on the ticks.
    if any(_RANDOM.fullmatch(field) for field in fields):
        return False
    try:
        parse_cron(" ".join(fields))
    except ValueError:
        return False
    return True


def _cron_problem(cron: str) -> str:
    """Return the end of a sentence that says why a cron expression is invalid, and how to fix it."""
    fields = cron_fields(cron)
    if len(fields) <= 1:
        return _preset_problem(cron.strip())
    if not 5 <= len(fields) <= 7:
        return f"has {len(fields)} fields. A cron has five: minute, hour, day of month, month and day of week."
    if reordered := _from_quartz(fields):
        return (
            "seems to start with seconds, as in Quartz. Here minutes come first, and seconds are an optional "
            f"sixth field. Did you mean {reordered!r}?"
        )
    return _field_problem(fields)


def _preset_problem(word: str) -> str:
    if word.lower() in ("none", "@none", "null"):
        return "is text. For a DAG that runs only when triggered, use None without quotes."
    if not word:
        return "is empty. Give a cron expression, or None for a DAG that runs only when triggered."
    otherwise = f"Use five fields, such as '0 6 * * *', or one of: {', '.join(_PRESETS)}."
    fix = suggestion("@" + word.lower().removeprefix("@"), _PRESETS, otherwise)
    return f"is neither a cron expression nor a known preset. {fix}"


def _from_quartz(fields: list[str]) -> str | None:
    """Return the expression with its fields reordered, if it is valid with seconds first as in Quartz."""
    if len(fields) == 5:
        return None
    second, *usual = fields[:6]
    year = [field for field in fields[6:] if field != "*"]
    reordered = usual if second == "0" and not year else [*usual, second, *year]
    return " ".join(reordered) if _is_cron(reordered) else None


def _field_problem(fields: list[str]) -> str:
    for index, (field, (name, allowed)) in enumerate(zip(fields, _FIELDS.items(), strict=False)):
        alone = [field if other == index else "*" for other in range(len(fields))]
        if not _is_cron(alone):
            return f"has {field!r} as its {name}. {_fix_for_field(field) or f'That field takes {allowed}.'}"
    return "has fields that cannot be combined. Set either the day of month or the day of week to '*'."


def _fix_for_field(field: str) -> str | None:
    if re.search(r"/0+(,|$)", field):
        return "A step must be 1 or more."
    if last := re.fullmatch(r"([0-7])L", field, re.IGNORECASE):
        return f"For the last such weekday of a month, write 'L{last[1]}' as the day of week."
    if _RANDOM.fullmatch(field) or field.upper().startswith("H"):
        return "Random and hashed values are not supported; choose a number."
    return None
