"""Choose the dialect of a DAG: whether it behaves as under Airflow 2 or as under Airflow 3."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import PurePath

from windward import timetables
from windward.model.dialects import Dialect, DialectEvidence, DialectSign
from windward.model.schedules import Custom, Never, Timing


@dataclass(frozen=True)
class DialectChoice:
    """A chosen dialect, with the reason to show to the user."""

    dialect: Dialect
    reason: str
    #: True if the folder has files of both dialects, so that the choice is a guess.
    ambiguous: bool = False
    #: True if nothing pointed to either dialect.
    by_default: bool = False


def choose_dialect(
    evidence: DialectEvidence, configured: Dialect | None, stored: DialectChoice | None, neighbours: frozenset[Dialect]
) -> DialectChoice:
    """Choose a DAG's dialect by the first rule that applies. `neighbours` are the dialects of the folder's files."""
    if evidence.decisive:
        return DialectChoice(evidence.decisive.dialect, _cite(evidence.decisive))
    if configured:
        return DialectChoice(configured, "[core] dialect")
    if stored:
        return stored
    if evidence.hint:
        return DialectChoice(evidence.hint.dialect, _cite(evidence.hint))
    if len(neighbours) == 1:
        return DialectChoice(next(iter(neighbours)), "like the other files in the folder")
    if neighbours:
        return DialectChoice(Dialect.TWO, "the default, as the folder mixes Airflow 2 and 3", ambiguous=True)
    return DialectChoice(Dialect.TWO, "the default, as nothing shows the version", by_default=True)


def dialects_among(files: Iterable[DialectEvidence]) -> frozenset[Dialect]:
    """Return the dialects that some files' use of Airflow proves them to be written in."""
    return frozenset(file.decisive.dialect for file in files if file.decisive and file.decisive.from_airflow)


def changes_intervals(one: Timing, other: Timing) -> bool:
    """Return whether two timings of a DAG, one for each dialect, lead to different runs."""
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


def _cite(sign: DialectSign) -> str:
    return f"{sign.what} ({PurePath(sign.path).name}:{sign.line})"
