"""The `Consult` job: put the scheduler's questions to a user's own timetable."""

from datetime import datetime

from windward.model.ids import run_id_problem
from windward.model.schedules import Interval
from windward.protocol.jobs import Consult, Consulted
from windward.runner.failures import failure_of
from windward.sdk import dates
from windward.sdk.dag import DAG
from windward.sdk.describing import timing_of
from windward.sdk.instances import DagRunType
from windward.sdk.timetables import DataInterval, TimeRestriction

#: One more than a backfill takes, so that it can tell.
MAX_SPAN = 10_000


def consult(job: Consult, dag: DAG) -> Consulted:
    try:
        manual = [_manual(dag, moment) for moment in job.manual]
        return Consulted(
            question=job,
            following=_following(dag, job.last, _restriction(dag)),
            manual=manual,
            span=_span(dag, job.span),
        )
    except Exception as error:
        return Consulted(question=job, error=failure_of(error))


def _restriction(dag: DAG) -> TimeRestriction:
    timing = timing_of(dag)
    return TimeRestriction(dates.convert_to_utc(timing.start), dates.convert_to_utc(timing.end), timing.catchup)


def _span(dag: DAG, span: tuple[datetime, datetime] | None) -> list[Interval]:
    found: list[Interval] = []
    while span and len(found) <= MAX_SPAN:
        limits = TimeRestriction(dates.convert_to_utc(span[0]), dates.convert_to_utc(span[1]), catchup=True)
        interval = _following(dag, found[-1] if found else None, limits)
        if not interval or interval.start > span[1] or (found and interval.start <= found[-1].start):
            break
        found.append(interval)
    return found


def _following(dag: DAG, last: Interval | None, restriction: TimeRestriction) -> Interval | None:
    timetable = dag.timetable
    covered = DataInterval(dates.convert_to_utc(last.start), dates.convert_to_utc(last.end)) if last else None
    info = timetable.next_dagrun_info(last_automated_data_interval=covered, restriction=restriction)
    if info is None:
        return None
    covered = info.data_interval or DataInterval.exact(info.run_after)
    when = (
        {"logical_date": covered.start}
        if dag.dialect.rules.names_runs_by_logical_date
        else {"run_after": info.run_after}
    )
    run_id = timetable.generate_run_id(run_type=DagRunType.SCHEDULED, data_interval=covered, **when)
    if problem := run_id_problem(run_id):
        raise ValueError(f"The run id {run_id!r} from generate_run_id {problem}.")
    return Interval(dates.plain(covered.start), dates.plain(covered.end), dates.plain(info.run_after), run_id)


def _manual(dag: DAG, moment: datetime) -> Interval:
    covered = dag.timetable.infer_manual_data_interval(run_after=dates.convert_to_utc(moment))
    return Interval(dates.plain(covered.start), dates.plain(covered.end))
