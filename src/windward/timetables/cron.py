"""Cron expressions, matched against the wall clock. Time zones are left to `ticks`."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from copy import copy
from datetime import datetime, time
from functools import lru_cache
from itertools import product

PRESETS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@quarterly": "0 0 1 */3 *",
    "@yearly": "0 0 1 1 *",
}
ALL_PRESETS = PRESETS | {"@midnight": PRESETS["@daily"], "@annually": PRESETS["@yearly"]}

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_NUMBERS = {name: str(number) for number, name in (*enumerate(_MONTHS, 1), *enumerate(_WEEKDAYS))}
_RANGE = re.compile(r"(?<![^,])(\w+)-(\w+)(?:/0*[1-9]\d*)?(?![^,#])")
#: The year field runs from 1970 to 2099, so no two ticks lie further apart.
_YEARS_TO_SEARCH = 130


def fields_of(text: str) -> list[str]:
    """Split an expression or a preset into minute, hour, day, month, weekday and perhaps second and year."""
    expression = ALL_PRESETS.get(text.strip().lower(), text)
    return [_RANGE.sub(_narrow, field) for field in expression.split()]


def _narrow(found: re.Match[str]) -> str:
    # croniter takes a range with equal ends, like 5-5, for every value.
    low, high = (_NUMBERS.get(end.lower(), end).lstrip("0") for end in found.groups())
    return found[1] if low == high else found[0]


class Cron:
    """A parsed expression. All its times are naive: croniter's own handling of zones doubles some ticks."""

    def __init__(self, text: str) -> None:
        from croniter import croniter  # Slow to import, and most commands never get here.

        self._parsed = croniter(" ".join(fields_of(text)), 0, max_years_between_matches=_YEARS_TO_SEARCH)
        self.fires_every_hour = self._parsed.expanded[1] == ["*"]

    def after(self, wall: datetime) -> Iterator[datetime]:
        """The matching times later than `wall`, nearest first."""
        return self._walk(wall, backwards=False)

    def before(self, wall: datetime) -> Iterator[datetime]:
        """The matching times earlier than `wall`, nearest first."""
        return self._walk(wall, backwards=True)

    def count(self, first: datetime, last: datetime) -> int:
        """The matching times from `first` to `last`, at a cost that does not grow with how many a day has."""
        minutes, hours, *dates = self._parsed.expanded[:5]
        seconds, *years = self._parsed.expanded[5:] or [[0]]
        fields = ((hours, 24), (minutes, 60), (seconds, 60))
        times = list(product(*(range(size) if values == ["*"] else sorted(values) for values, size in fields)))
        if all(values == ["*"] for values in (*dates, *years)):
            days = (last.date() - first.date()).days + 1
        else:
            days, day = 1, first
            while (day := next(self.after(datetime.combine(day, time(23, 59, 59))), datetime.max)) <= last:
                days += 1
        before = bisect_left(times, (first.hour, first.minute, first.second))
        return (days - 1) * len(times) - before + bisect_right(times, (last.hour, last.minute, last.second))

    def _walk(self, wall: datetime, *, backwards: bool) -> Iterator[datetime]:
        from croniter import CroniterBadDateError

        cursor = copy(self._parsed)  # It remembers its position, and threads share this object.
        step = cursor.get_prev if backwards else cursor.get_next
        # croniter keeps time as a float, which loses microseconds in later centuries.
        wall = wall.replace(microsecond=500_000 if wall.microsecond else 0)
        try:
            while True:
                yield (wall := step(datetime, start_time=wall))
        except CroniterBadDateError:
            return


@lru_cache(maxsize=4096)
def parse(text: str) -> Cron:
    """Raises ValueError for what is not a cron; `validation` can say why."""
    return Cron(text)
