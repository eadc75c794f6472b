"""Work out where each DAG's schedule continues, and hand DAGs over at the cut-over."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

from windward import timetables
from windward.airflow_import import columns
from windward.airflow_import.airflow_db import JOB_TYPES, Row
from windward.airflow_import.job import DagImportState, DagSummary, ImportJob
from windward.airflow_import.run_conversion import run_title
from windward.engine import run_creation
from windward.model.reasons import AWAITS_CUT_OVER, Reason, ReasonCode
from windward.model.records import Dag, Run
from windward.model.schedules import CronIntervalSchedule, Custom, DeltaIntervalSchedule, Interval, Once
from windward.model.states import ACTIVE_RUN_STATES, RunState, RunType
from windward.queries import plans
from windward.scheduler.runs import plan_next_run
from windward.store import backfills, runs

_STATES = {str(state): state for state in RunState}
_TYPES = {str(kind): kind for kind in RunType}
_TYPES |= {"dataset_triggered": RunType.ASSET_TRIGGERED, "asset_materialization": RunType.MANUAL}
_SCHEDULE_RUN_TYPES = (RunType.SCHEDULED, RunType.BACKFILL)

#: The search for a DAG's next run gives up after this many intervals that already have one.
_MAX_EXISTING_RUNS = 1000


class RunIndex:
    """A first pass over all of Airflow's runs: where each schedule stands, and which runs `--since` must keep."""

    def __init__(self, job: ImportJob) -> None:
        self._job, self._since = job, job.state.since
        self.dags = {row.dag_id: row for row in job.source.dags()}
        #: By DAG: the logical date of its next run, according to Airflow.
        self.next_dates: dict[str, datetime | None] = {}
        #: By DAG: the last interval of its schedule that has been run.
        self.positions: dict[str, Interval] = {}
        #: By DAG: when assets last triggered a run.
        self.last_triggered: dict[str, datetime] = {}
        self._oldest_unfinished: dict[str, datetime] = {}
        self._last_scheduled: dict[str, datetime] = {}
        for run in self._runs():
            if run.run_type is RunType.SCHEDULED:
                self._last_scheduled[run.dag_id] = _date(run)
            if run.run_type is RunType.SCHEDULED or (run.run_type is RunType.BACKFILL and run.logical_date):
                self.positions[run.dag_id] = _interval_of(run)
            elif run.run_type is RunType.ASSET_TRIGGERED:
                self.last_triggered[run.dag_id] = run.run_after
            if run.state in ACTIVE_RUN_STATES:
                self._oldest_unfinished.setdefault(run.dag_id, _date(run))
        for row in self.dags.values():
            with job.reading_row(f"DAG {row.dag_id!r}"):
                self.next_dates[row.dag_id] = date = columns.optional_timestamp(row.next_dagrun, "next_dagrun")
                dag = job.step.state.dags.get(row.dag_id)
                position = self._position_from_next_date(dag, date) if dag and not row.is_stale else None
                if position:
                    self.positions[row.dag_id] = position
        self._watched_since = self._sensor_lookback() if self._since else {}
        self._needed = self._predecessors() if self._since else set()

    def should_import(self, run: Run) -> bool:
        """Return whether a run is within `--since`, or is older but needed for scheduling."""
        return self._is_recent(run) or run.id in self._needed

    def _position_from_next_date(self, dag: Dag, next_date: datetime | None) -> Interval | None:
        """Return the interval before Airflow's next run, or None if the runs already give the right position.

        Airflow follows its stored next date, even if runs have been deleted or a backfill has gone past it.
        """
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
        """Return whether a run is within `--since`, unfinished, or on a date that the schedule would run again."""
        if not self._since or run.state in ACTIVE_RUN_STATES:
            return True
        if max(run.run_after, _date(run)) >= self._watched_since.get(run.dag_id, self._since):
            return True
        dag, date = self._job.step.state.dags.get(run.dag_id), run.logical_date
        position = self.positions.get(run.dag_id)
        if not dag or not date or (position and date <= position.start):
            return False
        return timetables.next_logical_date(dag.spec.timing.schedule, date - timetables.MICROSECOND) == date

    def _sensor_lookback(self) -> dict[str, datetime]:
        """Return, by DAG, the earliest date of its runs that the sensors of a DAG that is behind may look for."""
        earliest: dict[str, datetime] = {}
        for dag in self._job.step.state.dags.values():
            dates = [self._since, self._oldest_unfinished.get(dag.dag_id)]
            if dag.spec.timing.catchup:
                position = self.positions.get(dag.dag_id)
                dates.append(position.start if position else dag.spec.timing.start)
            for reference in dag.spec.references:
                if reference.kind == "watches":
                    earliest[reference.name] = min(filter(None, [*dates, earliest.get(reference.name)]))
        return earliest

    def _predecessors(self) -> set[int]:
        """Return the old runs that `depends_on_past` and `prev_..._success` need, for imported and for future runs."""
        needed: set[int] = set()
        #: By DAG: its latest old run of any kind, its latest scheduled one, and its latest successful one.
        latest: dict[str, dict[str, int]] = defaultdict(dict)
        for run in self._runs():
            if self._is_recent(run):
                needed.update(latest.pop(run.dag_id, {}).values())
                continue
            latest[run.dag_id]["any"] = run.id
            if run.run_type in _SCHEDULE_RUN_TYPES:
                latest[run.dag_id]["scheduled"] = run.id
            if run.state is RunState.SUCCESS:
                latest[run.dag_id]["success"] = run.id
        return needed.union(*(by_kind.values() for by_kind in latest.values()))

    def _runs(self) -> Iterator[Run]:
        for row in self._job.source.run_outlines():
            with contextlib.suppress(columns.UnreadableRowError):  # It is reported when the runs are imported.
                yield run_outline(self._job, row)


def run_outline(job: ImportJob, row: Row) -> Run:
    """Return a run record with only the ids, dates and state of an Airflow row. Its `id` is still Airflow's."""
    dag_id, kind = columns.identifier(row.dag_id, "dag_id"), columns.choice(row.run_type, "run_type", _TYPES)
    date = columns.optional_timestamp(row.logical_date, "logical date")
    start = columns.optional_timestamp(row.data_interval_start, "data_interval_start")
    end = columns.optional_timestamp(row.data_interval_end, "data_interval_end")
    if date and not (start and end):
        start = date
        end = _interval_end(job.step.state.dags.get(dag_id), date) if kind in _SCHEDULE_RUN_TYPES else date
    due = columns.timestamp(row.run_after or (end if kind in _SCHEDULE_RUN_TYPES else date), "run_after")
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


def live_heartbeat(job: ImportJob) -> str | None:
    """Describe a recent heartbeat that shows that Airflow is still running, or return None.

    The timeout is Airflow's own threshold for a healthy scheduler. A heartbeat from the future counts as recent.
    """
    threshold = job.home.get("scheduler", "scheduler_health_check_threshold") or ""
    timeout = max(int(threshold), 30) if threshold.isdecimal() else 30
    for row in sorted(job.source.heartbeats(), key=lambda row: row.job_type != "SchedulerJob"):
        with job.reading_row(f"The job of Airflow's {JOB_TYPES[row.job_type]}"):
            heartbeat = columns.optional_timestamp(row.latest_heartbeat, "heartbeat")
            if heartbeat and (job.step.now - heartbeat).total_seconds() < timeout:
                return (
                    f"Airflow's {JOB_TYPES[row.job_type]} on {row.hostname} is still running: its last heartbeat was "
                    f"at {heartbeat:%Y-%m-%d %H:%M:%S} UTC, and counts for {timeout} s"
                )
    return None


def update_schedules(job: ImportJob, index: RunIndex, *, airflow_is_alive: bool) -> None:
    """Set each DAG's paused flag and its position in its schedule, and add the DAG to the report."""
    step, theirs = job.step, index.dags
    unfinished: dict[str, list[Run]] = {}
    for run in runs.live_runs(step.tx):
        unfinished.setdefault(run.dag_id, []).append(run)
    for dag_id in sorted(theirs.keys() | index.positions.keys() | unfinished.keys()):
        row, dag = theirs.get(dag_id), step.state.dags.get(dag_id)
        summary = DagSummary(dag_id=dag_id, in_airflow=_airflow_status(row), is_paused=True)
        summary.next_run_in_airflow = index.next_dates.get(dag_id)
        held = [run for run in unfinished.get(dag_id, ()) if run_creation.is_running_in_airflow(run)]
        if dag and (row or held or dag_id in index.positions):
            _set_paused(job, dag, summary, airflow_is_alive)
            _set_last_interval(job, dag, index.positions.get(dag_id))
            if job.state.dags[dag_id].handed_over:
                _release_held_runs(job, dag, held)
            _summarize(job, dag, summary, held)
        elif summary.in_airflow == "on":
            summary.note = "no file here defines it"
        else:
            continue
        job.report.dags.append(summary)
    for dag in step.state.dags.values():
        if job.options.cut_over and dag.pause_reason == AWAITS_CUT_OVER and dag.dag_id not in job.state.dags:
            step.changes.update(dag, pause_reason="Airflow did not have it at the cut-over")


def _date(run: Run) -> datetime:
    return run.logical_date or run.run_after


def _interval_of(run: Run) -> Interval:
    start, end = run.interval_start or run.run_after, run.interval_end or run.run_after
    return Interval(
        start,
        end,
        run_after=run.run_after if run.run_type is RunType.SCHEDULED and run.run_after != end else None,
        partition_key=run.partition_key,
        partition_date=run.partition_date,
        dated=run.logical_date is not None,
    )


def _interval_end(dag: Dag | None, date: datetime) -> datetime:
    """Return the end of the data interval of a run that is older than Airflow's data intervals."""
    if dag and isinstance(dag.spec.timing.schedule, CronIntervalSchedule | DeltaIntervalSchedule):
        return timetables.next_logical_date(dag.spec.timing.schedule, date) or date
    return date


def _airflow_status(row: Row | None) -> str:
    if not row or row.is_stale:
        return "gone"
    return "paused" if row.is_paused else "on"


def _set_last_interval(job: ImportJob, dag: Dag, theirs: Interval | None) -> None:
    """Move a DAG's schedule to Airflow's position, unless Windward has already got further by itself."""
    step, state = job.step, job.state.dags[dag.dag_id]
    own = dag.last_interval if dag.last_interval != state.position else None
    latest = max(filter(None, (theirs, own)), key=lambda interval: interval.start, default=None)
    step.changes.update(dag, last_interval=latest)
    state.position = None if own and dag.last_interval == own else theirs
    plan_next_run(step, dag)


def _set_paused(job: ImportJob, dag: Dag, summary: DagSummary, airflow_is_alive: bool) -> None:
    """Keep a DAG paused while Airflow runs it, and unpause it at the cut-over if Airflow had it unpaused."""
    is_on, is_first = summary.in_airflow == "on", dag.dag_id not in job.state.dags
    state, update = job.state.dags.setdefault(dag.dag_id, DagImportState()), job.step.changes.update
    if is_first or (is_on and (airflow_is_alive or not state.handed_over)):
        if not dag.paused and not job.options.cut_over:
            summary.note = "it was unpaused in Windward, and is now paused so that only Airflow runs it"
        update(dag, paused=True, pause_reason=None if dag.removed_at else AWAITS_CUT_OVER)
        state.handed_over = False
    was_drained = state.was_on and summary.in_airflow == "paused"
    if job.options.cut_over and not dag.problem and (not state.handed_over or (was_drained and job.options.drained)):
        # A DAG that is unpaused here and paused in Airflow has been moved over by hand.
        unpause = is_on or not dag.paused or (was_drained and job.options.drained)
        update(dag, paused=not unpause, pause_reason=None)
        state.handed_over = True
        if was_drained and not unpause:
            summary.note = "it was unpaused at an earlier import; --drained unpauses it"
    state.was_on = is_on or (state.was_on and dag.paused)
    summary.is_paused = dag.paused


def _release_held_runs(job: ImportJob, dag: Dag, held: list[Run]) -> None:
    """Let the scheduler continue the runs that Airflow has not finished."""
    for run in held:
        if run.id in job.uncertain_runs:
            job.note(f"{run_title(run)} stays on hold, since it is not clear how far Airflow has got with it.")
        else:
            job.step.changes.update(run, reason=Reason(ReasonCode.PAUSED if dag.paused else ReasonCode.STOPPING))


def _summarize(job: ImportJob, dag: Dag, summary: DagSummary, held: list[Run]) -> None:
    """Fill in a DAG's row of the report: its next run, its due runs, and anything that needs attention."""
    tx, now, timing = job.step.tx, job.step.now, dag.spec.timing
    summary.unfinished = len(held)
    intervals = itertools.islice(plans.upcoming_intervals(dag, now), _MAX_EXISTING_RUNS)
    upcoming = next((interval for interval in intervals if not runs.for_interval(tx, dag.dag_id, interval)), None)
    summary.next_run = upcoming.start if upcoming else None
    backlog = timetables.backlog(timing, dag.last_interval, now) if upcoming and upcoming.due <= now else None
    if backlog:
        backfilled = backfills.count_complete_runs(tx, {dag.dag_id: (backlog.first.start, backlog.last.start)}).total()
        summary.due = backlog.runs - backfilled
    notes = [summary.note]
    if dag.problem and summary.in_airflow == "on":
        notes.append(f"it cannot run here, since {dag.problem}")
    elif dag.problem:
        notes.append("only its history is imported")
    elif summary.in_airflow == "gone":
        notes.append("Airflow no longer finds its file, so the cut-over does not unpause it")
    elif dag.spec.dialect != job.source.dialect:
        notes.append(f"it is read as Airflow {dag.spec.dialect}, because of {dag.dialect_reason}")
    if isinstance(timing.schedule, Custom) and not upcoming and not dag.problem:
        theirs = f", and Airflow's is {summary.next_run_in_airflow.isoformat()}" if summary.next_run_in_airflow else ""
        notes.append(f"its own timetable will be asked for the next run{theirs}")
    if upcoming and summary.in_airflow != "gone":
        notes.append(_explain_difference(job, dag, upcoming, summary))
    summary.note = "; ".join(filter(None, notes))


def _explain_difference(job: ImportJob, dag: Dag, upcoming: Interval, summary: DagSummary) -> str:
    """Return a note if Windward's next run differs from Airflow's, or else empty text."""
    timing, theirs = dag.spec.timing, summary.next_run_in_airflow
    if not theirs or theirs == upcoming.start or runs.by_logical_date(job.step.tx, dag.dag_id, theirs):
        return ""
    if timing.catchup:
        return f"Airflow's next run is {theirs.isoformat()}: check its schedule and its timezone"
    if summary.in_airflow == "on" and theirs < upcoming.start and timetables.is_periodic(timing.schedule):
        return f"catchup is off, so as in Airflow the dates from {theirs.isoformat()} to its next run are skipped"
    return ""
