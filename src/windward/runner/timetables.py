"""The `Consult` job: put the scheduler's questions to a user's own timetable, or to partition mappers."""

from datetime import datetime
from itertools import islice

from windward.model.failures import Failure
from windward.model.ids import run_id_problem
from windward.model.partitions import key_problem
from windward.model.schedules import Interval
from windward.protocol.jobs import Consult, Consulted
from windward.runner import partitions
from windward.runner.failures import failure_of
from windward.sdk import dates
from windward.sdk.dag import DAG
from windward.sdk.describing import timing_of
from windward.sdk.instances import DagRunType
from windward.sdk.partitions.timetables import PartitionedAssetTimetable
from windward.sdk.timetables import DagRunInfo, DataInterval, TimeRestriction, Timetable, info_of

#: One more than a backfill takes, so that it can tell.
MAX_SPAN = 10_000


def consult(job: Consult, dag: DAG) -> Consulted:
    try:
        manual = [_manual(dag, moment) for moment in job.manual]
        timetable = dag.timetable
        mappers = timetable.mappers() if isinstance(timetable, PartitionedAssetTimetable) else {}
        placed = partitions.place(job.events, mappers)
        return Consulted(
            question=job,
            following=following_run(dag, job.last, _restriction(dag)),
            manual=manual,
            ahead=_ahead(dag, job.last, job.ahead),
            span=_span(dag, job.span),
            dates=[_partition_date(dag, key) for key in job.keys],
            placed=placed,
            needs=partitions.needs(placed, mappers),
        )
    except Exception as error:
        return Consulted(question=job, error=failure_of(error))


def _restriction(dag: DAG) -> TimeRestriction:
    timing = timing_of(dag)
    return TimeRestriction(dates.convert_to_utc(timing.start), dates.convert_to_utc(timing.end), timing.catchup)


def _ahead(dag: DAG, last: Interval | None, count: int) -> list[Interval]:
    found: list[Interval] = []
    while len(found) < count and (last := following_run(dag, last, _restriction(dag))):
        found.append(last)
    return found


def _span(dag: DAG, span: tuple[datetime, datetime] | None) -> list[Interval]:
    if span and dag.timetable.partitioned:
        earliest, latest = map(dates.convert_to_utc, span)
        infos = dag.timetable.iter_partition_dagrun_infos(earliest=earliest, latest=latest)
        return [_interval(dag, info) for info in islice(infos, MAX_SPAN + 1)]
    found: list[Interval] = []
    while span and len(found) <= MAX_SPAN:
        limits = TimeRestriction(dates.convert_to_utc(span[0]), dates.convert_to_utc(span[1]), catchup=True)
        interval = following_run(dag, found[-1] if found else None, limits)
        if not interval or interval.start > span[1] or (found and interval.start <= found[-1].start):
            break
        found.append(interval)
    return found


def following_run(dag: DAG, last: Interval | None, restriction: TimeRestriction) -> Interval | None:
    info = dag.timetable.next_dagrun_info_v2(last_dagrun_info=info_of(last) if last else None, restriction=restriction)
    return None if info is None else _interval(dag, info)


def _interval(dag: DAG, info: DagRunInfo) -> Interval:
    covered, key = info.data_interval or DataInterval.exact(info.run_after), info.partition_key
    if key is not None and (problem := key_problem(key)):
        raise ValueError(f"The partition key {key!r:.60} {problem}.")
    return Interval(
        dates.plain(covered.start),
        dates.plain(covered.end),
        dates.plain(info.run_after),
        _run_id(dag, info, covered),
        partition_key=key,
        partition_date=dates.plain(info.partition_date),
        dated=bool(info.data_interval or not key),
    )


def _run_id(dag: DAG, info: DagRunInfo, covered: DataInterval) -> str | None:
    timetable = dag.timetable
    if info.partition_key and type(timetable).generate_run_id is Timetable.generate_run_id:
        return None  # The scheduler puts the key in it.
    when: dict[str, object] = (
        {"logical_date": covered.start}
        if dag.dialect.rules.names_runs_by_logical_date
        else {"run_after": info.run_after}
    )
    when |= {"partition_key": info.partition_key} if info.partition_key else {}
    run_id = timetable.generate_run_id(run_type=DagRunType.SCHEDULED, data_interval=covered, **when)
    if problem := run_id_problem(run_id):
        raise ValueError(f"The run id {run_id!r} from generate_run_id {problem}.")
    return run_id


def _partition_date(dag: DAG, key: str) -> datetime | Failure | None:
    try:
        return dates.plain(dag.timetable.resolve_partition_date(key))
    except Exception as error:
        return failure_of(error)


def _manual(dag: DAG, moment: datetime) -> Interval:
    covered = dag.timetable.infer_manual_data_interval(run_after=dates.convert_to_utc(moment))
    return Interval(dates.plain(covered.start), dates.plain(covered.end))
