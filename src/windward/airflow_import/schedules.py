"""Work out where each DAG's schedule continues, and hand DAGs over at the cut-over."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta

from windward import timetables
from windward.airflow_import import columns
from windward.airflow_import.airflow_db import Row
from windward.airflow_import.job import DagImportState, DagSummary, ImportJob
from windward.airflow_import.run_conversion import run_title
from windward.engine import run_creation
from windward.model.reasons import AWAITS_CUT_OVER, Reason, ReasonCode
from windward.model.records import Dag, Run
from windward.model.schedules import CronIntervals, Custom, DeltaIntervals, Interval, Once
from windward.model.states import ACTIVE_RUN_STATES, RunState, RunType
from windward.queries import plans
from windward.scheduler import runs
from windward.store import backfills
from windward.store import runs as stored

_STATES = {str(each): each for each in RunState}
_TYPES = {
    **{str(each): each for each in RunType},
    "dataset_triggered": RunType.ASSET_TRIGGERED,
    "asset_materialization": RunType.MANUAL,
}
_OF_THE_SCHEDULE = (RunType.SCHEDULED, RunType.BACKFILL)


def run_outline(job: ImportJob, row: Row) -> Run:
    """A run's names, dates and state. Its id is still Airflow's."""
    dag_id, kind = columns.identifier(row.dag_id, "dag_id"), columns.choice(row.run_type, "run_type", _TYPES)
    date = columns.optional_timestamp(row.logical_date, "logical date")
    start = columns.optional_timestamp(row.data_interval_start, "data_interval_start")
    end = columns.optional_timestamp(row.data_interval_end, "data_interval_end")
    if date and not (start and end):
        start, end = date, _end_of(job.step.state.dags.get(dag_id), date) if kind in _OF_THE_SCHEDULE else date
    due = columns.timestamp(row.run_after or (end if kind in _OF_THE_SCHEDULE else date), "run_after")
    return Run(
        id=row.id,
        dag_id=dag_id,
        run_id=columns.identifier(row.run_id, "run_id"),
        run_type=kind,
        dialect=job.source.dialect,
        graph="",
        logical_date=date,
        interval_start=start,
        interval_end=end,
        run_after=due,
        partition_key=columns.label(row.partition_key, "partition_key"),
        partition_date=columns.optional_timestamp(row.partition_date, "partition_date"),
        state=columns.choice(row.state, "state", _STATES),
        queued_at=due,
    )


class RunIndex:
    def __init__(self, job: ImportJob) -> None:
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
            if run.state in ACTIVE_RUN_STATES:
                self._open_since.setdefault(run.dag_id, _date(run))
        for row in self.dags.values():
            with job.reading(f"DAG {row.dag_id!r}"):
                self.next_dates[row.dag_id] = date = columns.optional_timestamp(row.next_dagrun, "next_dagrun")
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
        date = timetables.previous_logical_date(timing.schedule, next_date)
        before = next(timetables.runs_between(timing.schedule, date, date), None) if date else None
        after = timetables.next_run(timing, before, now) if before else None
        return before if after and after.dated and after.start == next_date else None

    def _is_recent(self, run: Run) -> bool:
        """Or under way, or on a date that the schedule has yet to reach, and would otherwise run again."""
        if not self._since or run.state in ACTIVE_RUN_STATES:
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
        return timetables.next_logical_date(dag.spec.timing.schedule, date - timetables.MICROSECOND) == date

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
            with contextlib.suppress(columns.UnreadableRowError):  # It is named when the history is read.
                yield run_outline(self._job, row)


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
        timetables.next_logical_date(schedule, date) if isinstance(schedule, CronIntervals | DeltaIntervals) else None
    ) or date


_JOBS = {"SchedulerJob": "scheduler", "BackfillJob": "backfill", "LocalTaskJob": "task"}
#: How many dates with a run already are looked past, in search of the next.
_MAX_PASSED = 1000


def live_heartbeat(job: ImportJob) -> str | None:
    """Airflow's own measure of a scheduler's health decides. A heartbeat from the future counts too."""
    given = job.home.get("scheduler", "scheduler_health_check_threshold") or ""
    patience = timedelta(seconds=max(int(given) if given.isdecimal() else 0, 30))
    for row in sorted(job.source.heartbeats(), key=lambda row: row.job_type != "SchedulerJob"):
        with job.reading(f"The job of Airflow's {_JOBS[row.job_type]}"):
            if (
                beat := columns.optional_timestamp(row.latest_heartbeat, "heartbeat")
            ) and job.step.now - beat < patience:
                return (
                    f"Airflow's {_JOBS[row.job_type]} on {row.hostname} is still running: its last heartbeat was at "
                    f"{beat:%Y-%m-%d %H:%M:%S} UTC, and counts for {patience.total_seconds():.0f} s"
                )
    return None


def update_schedules(job: ImportJob, survey: RunIndex, *, airflow_is_alive: bool) -> None:
    step, theirs = job.step, survey.dags
    unfinished: dict[str, list[Run]] = {}
    for run in stored.live_runs(step.tx):
        unfinished.setdefault(run.dag_id, []).append(run)
    for dag_id in sorted(theirs.keys() | survey.positions.keys() | unfinished.keys()):
        row, dag = theirs.get(dag_id), step.state.dags.get(dag_id)
        line = DagSummary(dag_id=dag_id, in_airflow=_status(row), is_paused=True)
        line.next_run_in_airflow = survey.next_dates.get(dag_id)
        held = [run for run in unfinished.get(dag_id, ()) if run_creation.is_running_in_airflow(run)]
        if dag and (row or held or dag_id in survey.positions):
            _set_flag(job, dag, line, airflow_is_alive)
            _place(job, dag, survey.positions.get(dag_id))
            _release(job, dag, held)
            _describe(job, dag, line, held)
        elif line.in_airflow == "on":
            line.note = "no file here defines it"
        else:
            continue
        job.report.dags.append(line)
    for dag in step.state.dags.values() if job.order.cut_over else ():
        if dag.pause_reason == AWAITS_CUT_OVER and dag.dag_id not in job.memo.dags:
            step.changes.update(dag, pause_reason="Airflow did not have it at the cut-over")


def _status(row: Row | None) -> str:
    return "gone" if not row or row.is_stale else "paused" if row.is_paused else "on"


def _place(job: ImportJob, dag: Dag, theirs: Interval | None) -> None:
    """A place that Windward has reached by itself is never given up for an earlier one."""
    step, memo = job.step, job.memo.dags[dag.dag_id]
    own = dag.last_interval if dag.last_interval != memo.position else None
    step.changes.update(dag, last_interval=max(filter(None, (theirs, own)), key=lambda each: each.start, default=None))
    memo.position = None if own and dag.last_interval == own else theirs
    runs.plan_next_run(step, dag)


def _set_flag(job: ImportJob, dag: Dag, line: DagSummary, airflow_is_alive: bool) -> None:
    is_on, is_first = line.in_airflow == "on", dag.dag_id not in job.memo.dags
    memo, update = job.memo.dags.setdefault(dag.dag_id, DagImportState()), job.step.changes.update
    if is_first or (is_on and (airflow_is_alive or not memo.handed_over)):
        if not dag.paused and not job.order.cut_over:
            line.note = "it was on here, and is paused so that only Airflow runs it"
        update(dag, paused=True, pause_reason=None if dag.removed_at else AWAITS_CUT_OVER)
        memo.handed_over = False
    was_drained = memo.was_on and line.in_airflow == "paused"
    if job.order.cut_over and not dag.problem and (not memo.handed_over or (was_drained and job.order.drained)):
        # One that is on here and paused in Airflow has been moved over by hand.
        goes_on = is_on or not dag.paused or (was_drained and job.order.drained)
        update(dag, paused=not goes_on, pause_reason=None)
        memo.handed_over = True
        if was_drained and not goes_on:
            line.note = "it was on at an earlier import; --drained turns it on"
    memo.was_on = is_on or (memo.was_on and dag.paused)
    line.is_paused = dag.paused


def _release(job: ImportJob, dag: Dag, held: list[Run]) -> None:
    for run in held if job.memo.dags[dag.dag_id].handed_over else ():
        if run.id in job.in_doubt:
            job.report.notes.append(
                f"{run_title(run)} stays on hold, since it is not clear what Airflow has done of it."
            )
        else:
            job.step.changes.update(run, reason=Reason(ReasonCode.PAUSED if dag.paused else ReasonCode.STOPPING))


def _describe(job: ImportJob, dag: Dag, line: DagSummary, held: list[Run]) -> None:
    tx, now, timing = job.step.tx, job.step.now, dag.spec.timing
    line.unfinished = len(held)
    coming = zip(range(_MAX_PASSED), plans.upcoming_intervals(dag, now), strict=False)
    following = next((each for _, each in coming if not stored.for_interval(tx, dag.dag_id, each)), None)
    line.next_run = following.start if following else None
    if following and following.due <= now and (owed := timetables.backlog(timing, dag.last_interval, now)):
        line.due = owed.runs - backfills.count_complete_runs(tx, dag.dag_id, owed.first.start, owed.last.start)
    notes = [line.note]
    if dag.problem:
        notes.append(
            f"it cannot run here, since {dag.problem}" if line.in_airflow == "on" else "only its history comes"
        )
    elif line.in_airflow == "gone":
        notes.append("Airflow no longer finds its file, so the cut-over does not turn it on")
    elif dag.spec.dialect != job.source.dialect:
        notes.append(f"it is read as Airflow {dag.spec.dialect}, because of {dag.dialect_reason}")
    if isinstance(timing.schedule, Custom) and not following and not dag.problem:
        theirs = f", and Airflow's is {line.next_run_in_airflow.isoformat()}" if line.next_run_in_airflow else ""
        notes.append(f"its own timetable will be asked for the next run{theirs}")
    if following and line.in_airflow != "gone":
        notes.append(_discrepancy(job, dag, following, line))
    line.note = "; ".join(filter(None, notes))


def _discrepancy(job: ImportJob, dag: Dag, following: Interval, line: DagSummary) -> str:
    timing, theirs = dag.spec.timing, line.next_run_in_airflow
    if not theirs or theirs == following.start or stored.by_logical_date(job.step.tx, dag.dag_id, theirs):
        return ""
    if timing.catchup:
        return f"Airflow's next run is {theirs.isoformat()}: check its schedule and its timezone"
    if line.in_airflow == "on" and theirs < following.start and timetables.is_periodic(timing.schedule):
        return f"catchup is off, so as in Airflow the dates from {theirs.isoformat()} up to its next run get none"
    return ""
