"""A first look at all of Airflow's runs: where each schedule stands, and which old runs scheduling still needs."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

from windward import timetables
from windward.migrating import cells
from windward.migrating.job import Job
from windward.migrating.source import Row
from windward.model.records import Dag, Run
from windward.model.schedules import CronIntervals, DeltaIntervals, Interval, Once
from windward.model.states import ACTIVE, RunState, RunType

_STATES = {str(each): each for each in RunState}
_TYPES = {
    **{str(each): each for each in RunType},
    "dataset_triggered": RunType.ASSET_TRIGGERED,
    "asset_materialization": RunType.MANUAL,
}
_OF_THE_SCHEDULE = (RunType.SCHEDULED, RunType.BACKFILL)


def outline(job: Job, row: Row) -> Run:
    """A run's names, dates and state. Its id is still Airflow's."""
    dag_id, kind = cells.name(row.dag_id, "dag_id"), cells.choice(row.run_type, "run_type", _TYPES)
    date = cells.maybe_moment(row.logical_date, "logical date")
    start = cells.maybe_moment(row.data_interval_start, "data_interval_start")
    end = cells.maybe_moment(row.data_interval_end, "data_interval_end")
    if date and not (start and end):
        start, end = date, _end_of(job.step.state.dags.get(dag_id), date) if kind in _OF_THE_SCHEDULE else date
    due = cells.moment(row.run_after or (end if kind in _OF_THE_SCHEDULE else date), "run_after")
    return Run(
        id=row.id,
        dag_id=dag_id,
        run_id=cells.name(row.run_id, "run_id"),
        run_type=kind,
        dialect=job.source.dialect,
        graph="",
        logical_date=date,
        interval_start=start,
        interval_end=end,
        run_after=due,
        partition_key=cells.label(row.partition_key, "partition_key"),
        partition_date=cells.maybe_moment(row.partition_date, "partition_date"),
        state=cells.choice(row.state, "state", _STATES),
        queued_at=due,
    )


class Survey:
    def __init__(self, job: Job) -> None:
        self._job, self._since = job, job.memo.since
        self.dags = {row.dag_id: row for row in job.source.dags()}
        #: By DAG: the date that Airflow has noted for its next run, and the run that the schedule goes on from.
        self.next_dates: dict[str, datetime | None] = {}
        self.positions: dict[str, Interval] = {}
        self.last_triggered: dict[str, datetime] = {}
        self._open_since: dict[str, datetime] = {}
        self._last_scheduled: dict[str, datetime] = {}
        for run in self._runs():
            if run.run_type is RunType.SCHEDULED:
                self._last_scheduled[run.dag_id] = _date(run)
            if run.run_type is RunType.SCHEDULED or (run.run_type is RunType.BACKFILL and run.logical_date):
                self.positions[run.dag_id] = _position(run)
            elif run.run_type is RunType.ASSET_TRIGGERED:
                self.last_triggered[run.dag_id] = run.run_after
            if run.state in ACTIVE:
                self._open_since.setdefault(run.dag_id, _date(run))
        for row in self.dags.values():
            with job.reading(f"DAG {row.dag_id!r}"):
                self.next_dates[row.dag_id] = date = cells.maybe_moment(row.next_dagrun, "next_dagrun")
                if (
                    not row.is_stale
                    and (dag := job.step.state.dags.get(row.dag_id))
                    and (noted := self._noted(dag, date))
                ):
                    self.positions[row.dag_id] = noted
        self._watched_since = self._watched() if self._since else {}
        self._needed = self._looked_back_at() if self._since else set()

    def wants(self, run: Run) -> bool:
        return self._is_recent(run) or run.id in self._needed

    def _noted(self, dag: Dag, next_date: datetime | None) -> Interval | None:
        """Airflow goes by its note, also where runs have been deleted, or a backfill has gone ahead of it."""
        timing, now, last_scheduled = dag.spec.timing, self._job.step.now, self._last_scheduled.get(dag.dag_id)
        ours = timetables.next_run(timing, self.positions.get(dag.dag_id), now)
        if not next_date:
            is_over = isinstance(timing.schedule, Once) or (timing.end is not None and timing.end < now)
            has_no_runs = dag.dag_id not in self.positions
            return timetables.latest_due(timing, None, now) if ours and ours.dated and is_over and has_no_runs else None
        if not timing.catchup or (ours and ours.start == next_date) or (last_scheduled and next_date <= last_scheduled):
            return None
        date = timetables.preceding(timing.schedule, next_date)
        before = next(timetables.between(timing.schedule, date, date), None) if date else None
        after = timetables.next_run(timing, before, now) if before else None
        return before if after and after.dated and after.start == next_date else None

    def _is_recent(self, run: Run) -> bool:
        """Or under way, or on a date that the schedule has yet to reach, and would otherwise run again."""
        if not self._since or run.state in ACTIVE:
            return True
        if max(run.run_after, _date(run)) >= self._watched_since.get(run.dag_id, self._since):
            return True
        dag, position, date = (
            self._job.step.state.dags.get(run.dag_id),
            self.positions.get(run.dag_id),
            run.logical_date,
        )
        if not dag or not date or (position and date <= position.start):
            return False
        return timetables.following(dag.spec.timing.schedule, date - timetables.INSTANT) == date

    def _watched(self) -> dict[str, datetime]:
        """A DAG that is behind will look for old runs of those that its sensors watch."""
        found: dict[str, datetime] = {}
        for dag in self._job.step.state.dags.values():
            position = self.positions.get(dag.dag_id)
            behind = (position.start if position else dag.spec.timing.start) if dag.spec.timing.catchup else None
            for name in (each.name for each in dag.spec.references if each.kind == "watches"):
                found[name] = min(
                    filter(None, (self._since, found.get(name), behind, self._open_since.get(dag.dag_id)))
                )
        return found

    def _looked_back_at(self) -> set[int]:
        """What `depends_on_past` and `prev_..._success` ask for, before each run that is taken and after the last."""
        needed: set[int] = set()
        latest: dict[str, dict[str, int]] = defaultdict(dict)
        for run in self._runs():
            before, is_recent = latest[run.dag_id], self._is_recent(run)
            roles = ["any", *["scheduled"] * (run.run_type in _OF_THE_SCHEDULE), *["good"] * (run.state == "success")]
            if is_recent:
                needed.update(before.values())
                before.clear()
            else:
                before |= dict.fromkeys(roles, run.id)
        return needed.union(*(each.values() for each in latest.values()))

    def _runs(self) -> Iterator[Run]:
        for row in self._job.source.run_outlines():
            with contextlib.suppress(cells.UnreadableError):  # It is named when the history is read.
                yield outline(self._job, row)


def _date(run: Run) -> datetime:
    return run.logical_date or run.run_after


def _position(run: Run) -> Interval:
    start, end = run.interval_start or run.run_after, run.interval_end or run.run_after
    return Interval(
        start,
        end,
        run_after=run.run_after if run.run_type is RunType.SCHEDULED and run.run_after != end else None,
        partition_key=run.partition_key,
        partition_date=run.partition_date,
        dated=run.logical_date is not None,
    )


def _end_of(dag: Dag | None, date: datetime) -> datetime:
    """For a run from before Airflow stored intervals."""
    schedule = dag.spec.timing.schedule if dag else None
    return (
        timetables.following(schedule, date) if isinstance(schedule, CronIntervals | DeltaIntervals) else None
    ) or date
