"""Where each DAG's schedule goes on from, and who may run it."""

from datetime import timedelta

from windward import timetables
from windward.engine import planning
from windward.migrating import cells
from windward.migrating.arrivals import title_of
from windward.migrating.job import DagMemo, Job
from windward.migrating.outlines import Survey
from windward.migrating.report import DagLine
from windward.migrating.source import Row
from windward.model.reasons import AWAITS_CUT_OVER, Reason, Why
from windward.model.records import Dag, Run
from windward.model.schedules import Custom, Interval
from windward.scheduler.handlers import runs
from windward.scheduler.reading import plans
from windward.store import backfills
from windward.store import runs as stored

_JOBS = {"SchedulerJob": "scheduler", "BackfillJob": "backfill", "LocalTaskJob": "task"}
#: How many dates with a run already are looked past, in search of the next.
_MAX_PASSED = 1000


def sign_of_life(job: Job) -> str | None:
    """Airflow's own measure of a scheduler's health decides. A heartbeat from the future counts too."""
    given = job.home.get("scheduler", "scheduler_health_check_threshold") or ""
    patience = timedelta(seconds=max(int(given) if given.isdecimal() else 0, 30))
    for row in sorted(job.source.heartbeats(), key=lambda row: row.job_type != "SchedulerJob"):
        with job.reading(f"The job of Airflow's {_JOBS[row.job_type]}"):
            if (beat := cells.maybe_moment(row.latest_heartbeat, "heartbeat")) and job.step.now - beat < patience:
                return (
                    f"Airflow's {_JOBS[row.job_type]} on {row.hostname} is still running: its last heartbeat was at "
                    f"{beat:%Y-%m-%d %H:%M:%S} UTC, and counts for {patience.total_seconds():.0f} s"
                )
    return None


def settle_all(job: Job, survey: Survey, *, airflow_is_alive: bool) -> None:
    step, theirs = job.step, survey.dags
    unfinished: dict[str, list[Run]] = {}
    for run in stored.live(step.flushed()):
        unfinished.setdefault(run.dag_id, []).append(run)
    for dag_id in sorted(theirs.keys() | survey.positions.keys() | unfinished.keys()):
        row, dag = theirs.get(dag_id), step.state.dags.get(dag_id)
        line = DagLine(dag_id=dag_id, in_airflow=_status(row), is_paused=True)
        line.next_run_in_airflow = survey.next_dates.get(dag_id)
        held = [run for run in unfinished.get(dag_id, ()) if planning.held_for_airflow(run)]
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


def _place(job: Job, dag: Dag, theirs: Interval | None) -> None:
    """A place that Windward has reached by itself is never given up for an earlier one."""
    step, memo = job.step, job.memo.dags[dag.dag_id]
    own = dag.last_interval if dag.last_interval != memo.position else None
    step.changes.update(dag, last_interval=max(filter(None, (theirs, own)), key=lambda each: each.start, default=None))
    memo.position = None if own and dag.last_interval == own else theirs
    runs.plan_next(step, dag)


def _set_flag(job: Job, dag: Dag, line: DagLine, airflow_is_alive: bool) -> None:
    is_on, is_first = line.in_airflow == "on", dag.dag_id not in job.memo.dags
    memo, update = job.memo.dags.setdefault(dag.dag_id, DagMemo()), job.step.changes.update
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


def _release(job: Job, dag: Dag, held: list[Run]) -> None:
    for run in held if job.memo.dags[dag.dag_id].handed_over else ():
        if run.id in job.in_doubt:
            job.report.notes.append(
                f"{title_of(run)} stays on hold, since it is not clear what Airflow has done of it."
            )
        else:
            job.step.changes.update(run, reason=Reason(Why.PAUSED if dag.paused else Why.STOPPING))


def _describe(job: Job, dag: Dag, line: DagLine, held: list[Run]) -> None:
    tx, now, timing = job.step.tx, job.step.now, dag.spec.timing
    line.unfinished = len(held)
    coming = zip(range(_MAX_PASSED), plans.coming_intervals(dag, now), strict=False)
    following = next((each for _, each in coming if not stored.in_place_of(tx, dag.dag_id, each)), None)
    line.next_run = following.start if following else None
    if following and following.due <= now and (owed := timetables.backlog(timing, dag.last_interval, now)):
        line.due = owed.runs - backfills.count_filled(tx, dag.dag_id, owed.first.start, owed.last.start)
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


def _discrepancy(job: Job, dag: Dag, following: Interval, line: DagLine) -> str:
    timing, theirs = dag.spec.timing, line.next_run_in_airflow
    if not theirs or theirs == following.start or stored.dated(job.step.tx, dag.dag_id, theirs):
        return ""
    if timing.catchup:
        return f"Airflow's next run is {theirs.isoformat()}: check its schedule and its timezone"
    if line.in_airflow == "on" and theirs < following.start and timetables.is_periodic(timing.schedule):
        return f"catchup is off, so as in Airflow the dates from {theirs.isoformat()} up to its next run get none"
    return ""
