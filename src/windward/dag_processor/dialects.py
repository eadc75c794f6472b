"""Which dialect a DAG is read in."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import PurePath

from windward import timetables
from windward.model.dialects import Dialect, DialectEvidence, DialectSign
from windward.model.schedules import Custom, Never, Timing


@dataclass(frozen=True)
class DialectChoice:
    dialect: Dialect
    reason: str
    #: The hints disagreed, so this is a guess.
    ambiguous: bool = False
    #: There was no hint at all.
    by_default: bool = False


def choose_dialect(
    marks: DialectEvidence, configured: Dialect | None, stored: DialectChoice | None, neighbours: frozenset[Dialect]
) -> DialectChoice:
    """The first rule that applies decides. `neighbours` holds the dialects that the folder's files are marked with."""
    if marks.decisive:
        return DialectChoice(marks.decisive.dialect, _cite(marks.decisive))
    if configured:
        return DialectChoice(configured, "[core] dialect")
    if stored:
        return stored
    if marks.hint:
        return DialectChoice(marks.hint.dialect, _cite(marks.hint))
    if len(neighbours) == 1:
        return DialectChoice(next(iter(neighbours)), "like the other files in the folder")
    if neighbours:
        return DialectChoice(Dialect.TWO, "no marks, in a folder of both styles", ambiguous=True)
    return DialectChoice(Dialect.TWO, "no marks, so the default", by_default=True)


def dialects_among(marks: Iterable[DialectEvidence]) -> frozenset[Dialect]:
    return frozenset(each.decisive.dialect for each in marks if each.decisive and each.decisive.from_airflow)


def changes_intervals(one: Timing, other: Timing) -> bool:
    if one.schedule != other.schedule:
        return True
    return one.catchup != other.catchup and timetables.is_periodic(one.schedule)


def cause_of_extra_runs(two: Timing, three: Timing, now: datetime) -> str | None:
    """Return the omitted argument for which Airflow 2 would make more runs of a new DAG than Airflow 3, if any."""
    if isinstance(three.schedule, Never) and not isinstance(two.schedule, Never):
        return "schedule" if timetables.next_run(two, None, now) else None
    if not two.catchup or three.catchup:
        return None
    if isinstance(two.schedule, Custom):  # Only a runner could count its runs.
        return "catchup" if two.start and two.start < now else None
    if not timetables.is_periodic(two.schedule):
        return None
    # Without catch-up, one run can be due too.
    first = timetables.next_run(two, None, now)
    second = first and timetables.next_run(two, first, now)
    return "catchup" if second and second.due <= now else None


def _cite(mark: DialectSign) -> str:
    return f"{mark.what} ({PurePath(mark.path).name}:{mark.line})"
