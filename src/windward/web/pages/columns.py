"""The runs across the top of the grid and the tree."""

from dataclasses import dataclass
from datetime import timedelta

from windward import timetables
from windward.model.records import Dag, Run
from windward.model.states import RunType
from windward.store import summaries
from windward.web import sources
from windward.web.pages.focus import Focus
from windward.web.pages.view import View

RUNS = 40
#: A page that stays open gains runs and loses none, so that nothing moves under the pointer. This is the end of that.
MOST_RUNS = 120
_NEWER_THAN_SELECTED = 8
#: A date takes up about this many columns.
_LABEL_WIDTH = 4


@dataclass(frozen=True)
class Column:
    run: Run
    length: timedelta | None
    #: Of the longest.
    share: float
    label: str
    #: The numbers of the code versions that it ran, and whether the run before it ran others.
    versions: list[int]
    changes_version: bool
    follows_a_gap: bool


@dataclass(frozen=True)
class Columns:
    columns: list[Column]
    longest: timedelta
    #: The keys with which the windows on either side end.
    older: int | None
    newer: int | None
    is_latest: bool


def of(view: View, focus: Focus) -> Columns:
    tx, dag_id = view.visit.tx, focus.dag.dag_id
    last, first = (_run(view, focus.dag, name) for name in ("until", "since"))
    found = summaries.before(tx, dag_id, last, MOST_RUNS if first else RUNS, first) or summaries.before(
        tx, dag_id, None, RUNS
    )
    if not last and focus.run and focus.run.id not in {run.id for run in found}:
        last = [focus.run, *summaries.after(tx, focus.run, _NEWER_THAN_SELECTED)][-1]
        found = summaries.before(tx, dag_id, last, RUNS)
    earlier = summaries.before(tx, dag_id, found[0], 2)[:-1] if found else []
    later = summaries.after(tx, last, RUNS) if last else []
    lengths = [(run.ended_at or view.visit.now) - run.started_at if run.started_at else None for run in found]
    longest = max(filter(None, lengths), default=timedelta(0))

    versions = sources.versions_of_runs(view.visit, found)
    numbers = [[version.number for version in versions[run.id]] for run in found]
    columns = [
        Column(
            run,
            length,
            length / longest if length else 0,
            label,
            number,
            at > 0 and number != numbers[at - 1],
            gap,
        )
        for at, (run, length, label, number, gap) in enumerate(
            zip(found, lengths, _labels(view, found), numbers, _gaps(focus.dag, found), strict=True)
        )
    ]
    return Columns(
        columns, longest, earlier[0].id if earlier else None, later[-1].id if len(later) == RUNS else None, not later
    )


def _run(view: View, dag: Dag, name: str) -> Run | None:
    key = view.form.number(name)
    return next((run for run in summaries.keyed(view.visit.tx, [key] if key else []) if run.dag_id == dag.dag_id), None)


def _labels(view: View, found: list[Run]) -> list[str]:
    """For every few columns: the day if it is a new one, and else the time."""
    labels, day = [""] * len(found), None
    for at in range(0, len(found), _LABEL_WIDTH):
        date = view.words.local(found[at].logical_date or found[at].run_after)
        other_year = date.year != (day.year if day else view.visit.now.year)
        labels[at] = date.strftime("%Y-%m-%d" if other_year else "%m-%d" if date.date() != day else "%H:%M")
        day = date.date()
    return labels


def _gaps(dag: Dag, found: list[Run]) -> list[bool]:
    """Whether the schedule has a date with no run just before each."""
    gaps, expected = [], None
    for run in found:
        date = run.logical_date if run.run_type in (RunType.SCHEDULED, RunType.BACKFILL) else None
        gaps.append(bool(date and expected and expected < date))
        if date or (expected and run.logical_date == expected):
            expected = timetables.following(dag.spec.timing.schedule, date or expected or run.run_after)
    return gaps
