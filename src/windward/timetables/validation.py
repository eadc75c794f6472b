"""Refuse a schedule that cannot be followed, and say how to mend it."""

import re
from datetime import UTC, datetime, timedelta

from windward.model.assets import partition_key_problem
from windward.model.errors import ScheduleError, suggestion
from windward.model.schedules import CronIntervals, CronTriggers, DeltaIntervals, DeltaTriggers, Schedule, Span, Zone
from windward.timetables.datetimes import plus, tzinfo_of
from windward.timetables.descriptions import describe_span
from windward.timetables.ticks import ALL_PRESETS, cron_fields, parse_cron

#: Each field's name and what it takes, in order.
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


def validate(schedule: Schedule) -> None:
    """Raise ScheduleError if `schedule` is malformed. One that is well formed but never fires is allowed."""
    match schedule:
        case CronIntervals(cron, zone):
            _check_crons((cron,), zone)
        case CronTriggers(crons, zone):
            _check_crons(crons, zone)
            if schedule.key_format is not None and (
                problem := partition_key_problem(_ANY_DATE.strftime(schedule.key_format))
            ):
                raise ScheduleError(f"The keys from the key_format {schedule.key_format!r:.60} {problem}.")
        case DeltaIntervals(delta) | DeltaTriggers(delta):
            _check_delta(delta)


def _check_delta(delta: Span) -> None:
    name = f"A schedule of {describe_span(delta)}"
    try:
        # Two steps, since a delta that only sets a field, like `hour=5`, moves a date once and then never again.
        first = plus(_ANY_DATE, delta)
        second = plus(first, delta)
    except (OverflowError, ValueError):
        raise ScheduleError(f"{name} leaves the calendar. Use a shorter one, or '@once' for a single run.") from None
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
            raise ScheduleError(f"The schedule {cron!r} {_fault_in(cron)}")


def _is_cron(fields: list[str]) -> bool:
    # croniter draws a new number for R at each reading, so no two processes would agree on the ticks.
    if any(_RANDOM.fullmatch(field) for field in fields):
        return False
    try:
        parse_cron(" ".join(fields))
    except ValueError:
        return False
    return True


def _fault_in(cron: str) -> str:
    fields = cron_fields(cron)
    if len(fields) <= 1:
        return _fault_in_word(cron.strip())
    if not 5 <= len(fields) <= 7:
        return f"has {len(fields)} fields. A cron has five: minute, hour, day of month, month and day of week."
    if reordered := _from_quartz(fields):
        return (
            "seems to start with seconds, as in Quartz. Here minutes come first, and seconds are an optional "
            f"sixth field. Did you mean {reordered!r}?"
        )
    return _fault_in_field(fields)


def _fault_in_word(word: str) -> str:
    if word.lower() in ("none", "@none", "null"):
        return "is text. For a DAG that runs only when triggered, use None without quotes."
    if not word:
        return "is empty. Give a cron expression, or None for a DAG that runs only when triggered."
    otherwise = f"Use five fields, such as '0 6 * * *', or one of: {', '.join(_PRESETS)}."
    fix = suggestion("@" + word.lower().removeprefix("@"), _PRESETS, otherwise)
    return f"is neither a cron expression nor a known preset. {fix}"


def _from_quartz(fields: list[str]) -> str | None:
    """The same schedule in our order, if `fields` make sense with their seconds first."""
    if len(fields) == 5:
        return None
    second, *usual = fields[:6]
    year = [field for field in fields[6:] if field != "*"]
    reordered = usual if second == "0" and not year else [*usual, second, *year]
    return " ".join(reordered) if _is_cron(reordered) else None


def _fault_in_field(fields: list[str]) -> str:
    for index, (field, (name, allowed)) in enumerate(zip(fields, _FIELDS.items(), strict=False)):
        alone = [field if other == index else "*" for other in range(len(fields))]
        if not _is_cron(alone):
            return f"has {field!r} as its {name}. {_fix_for(field) or f'That field takes {allowed}.'}"
    return "has fields that cannot be combined. Set either the day of month or the day of week to '*'."


def _fix_for(field: str) -> str | None:
    if re.search(r"/0+(,|$)", field):
        return "A step must be 1 or more."
    if last := re.fullmatch(r"([0-7])L", field, re.IGNORECASE):
        return f"For the last such weekday of a month, write 'L{last[1]}' as the day of week."
    if _RANDOM.fullmatch(field) or field.upper().startswith("H"):
        return "Random and hashed values are not supported; choose a number."
    return None
