"""Evaluate custom timetables and partition mappers for the scheduler, which runs no user code."""

import time
from collections.abc import Iterable, Mapping
from datetime import datetime
from itertools import islice

from windward.model.assets import KeyedEvent, MappedEvent, PartitionTarget, RequiredKeys, partition_key_problem
from windward.model.ids import run_id_problem
from windward.model.reasons import Failure
from windward.model.schedules import Backlog, Interval
from windward.protocol.jobs import CountDue, DueRuns, EvaluateTimetable, TimetableResult
from windward.runner.failures import failure_from_exception
from windward.sdk import dates, runtime
from windward.sdk.definitions.dag import DAG
from windward.sdk.execution.instances import DagRunType
from windward.sdk.partition_mappers import PartitionMapper, WaitForAll, downstream_keys
from windward.sdk.serialization import serialize_timing
from windward.sdk.timetables import (
    DagRunInfo,
    DataInterval,
    PartitionedAssetTimetable,
    TimeRestriction,
    Timetable,
    to_dagrun_info,
)

#: One more than a backfill takes, so that it can tell.
MAX_SPAN = 10_000


def evaluate_timetable(job: EvaluateTimetable, dag: DAG) -> TimetableResult:
    try:
        manual = [_manual(dag, moment) for moment in job.manual]
        timetable = dag.timetable
        mappers = timetable.mappers() if isinstance(timetable, PartitionedAssetTimetable) else {}
        placed = map_events(job.events, mappers)
        return TimetableResult(
            question=job,
            following=next_run(dag, job.last, _restriction(dag)),
            manual=manual,
            ahead=_ahead(dag, job.last, job.ahead),
            due=_due_runs(dag, job.last, job.due) if job.due else None,
            span=_span(dag, job.span),
            dates=[_partition_date(dag, key) for key in job.keys],
            placed=placed,
            needs=required_keys(placed, mappers),
        )
    except Exception as error:
        return TimetableResult(question=job, error=failure_from_exception(error))


def _restriction(dag: DAG) -> TimeRestriction:
    timing = serialize_timing(dag)
    return TimeRestriction(dates.convert_to_utc(timing.start), dates.convert_to_utc(timing.end), timing.catchup)


def _ahead(dag: DAG, last: Interval | None, count: int) -> list[Interval]:
    found: list[Interval] = []
    while len(found) < count and (last := next_run(dag, last, _restriction(dag))):
        found.append(last)
    return found


def _due_runs(dag: DAG, last: Interval | None, wanted: CountDue) -> DueRuns:
    due, following = _walk(dag, last, wanted)
    if not due:
        return DueRuns(upcoming=following)
    if not following or following.due > wanted.until:
        backlog = Backlog(len(due), due[0], due[-1])
        return DueRuns(backlog=backlog, listed=due[: wanted.listed], latest=due[-1], upcoming=following)
    latest, upcoming = _skip_to_latest(dag, due[-1], wanted) if wanted.listed else (None, None)
    backlog = Backlog(len(due), due[0], due[-1], truncated=True)
    return DueRuns(backlog=backlog, listed=due[: wanted.listed], latest=latest, upcoming=upcoming)


def _walk(dag: DAG, last: Interval | None, wanted: CountDue) -> tuple[list[Interval], Interval | None]:
    """Return the due runs after `last` that are found in the time allowed, and the run after those."""
    deadline, restriction = time.monotonic() + wanted.seconds, _restriction(dag)
    due: list[Interval] = []
    while following := next_run(dag, last, restriction):
        if last and following.start <= last.start:
            raise ValueError("it does not move forward")
        if following.due > wanted.until or (due and time.monotonic() >= deadline):
            break
        due.append(following)
        last = following
    return due, following


def _skip_to_latest(dag: DAG, last: Interval, wanted: CountDue) -> tuple[Interval | None, Interval | None]:
    """Return the last due run and the one after it, by asking the timetable what it would do without catch-up."""
    limits = _restriction(dag)
    recent = next_run(dag, last, TimeRestriction(limits.earliest, limits.latest, catchup=False))
    if not recent or recent.due > wanted.until:
        return None, None
    due, following = _walk(dag, recent, wanted)
    if following and following.due <= wanted.until:
        return None, None
    return due[-1] if due else recent, following


def _span(dag: DAG, span: tuple[datetime, datetime] | None) -> list[Interval]:
    if span and dag.timetable.partitioned:
        earliest, latest = map(dates.convert_to_utc, span)
        infos = dag.timetable.iter_partition_dagrun_infos(earliest=earliest, latest=latest)
        return [_interval(dag, info) for info in islice(infos, MAX_SPAN + 1)]
    found: list[Interval] = []
    while span and len(found) <= MAX_SPAN:
        limits = TimeRestriction(dates.convert_to_utc(span[0]), dates.convert_to_utc(span[1]), catchup=True)
        interval = next_run(dag, found[-1] if found else None, limits)
        if not interval or interval.start > span[1] or (found and interval.start <= found[-1].start):
            break
        found.append(interval)
    return found


def next_run(dag: DAG, last: Interval | None, restriction: TimeRestriction) -> Interval | None:
    info = dag.timetable.next_dagrun_info_v2(
        last_dagrun_info=to_dagrun_info(last) if last else None, restriction=restriction
    )
    return None if info is None else _interval(dag, info)


def _interval(dag: DAG, info: DagRunInfo) -> Interval:
    covered, key = info.data_interval or DataInterval.exact(info.run_after), info.partition_key
    if key is not None and (problem := partition_key_problem(key)):
        raise ValueError(f"The partition key {key!r:.60} {problem}.")
    return Interval(
        dates.to_stdlib_utc(covered.start),
        dates.to_stdlib_utc(covered.end),
        dates.to_stdlib_utc(info.run_after),
        _run_id(dag, info, covered),
        partition_key=key,
        partition_date=dates.to_stdlib_utc(info.partition_date),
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
        return dates.to_stdlib_utc(dag.timetable.resolve_partition_date(key))
    except Exception as error:
        return failure_from_exception(error)


def _manual(dag: DAG, moment: datetime) -> Interval:
    covered = dag.timetable.infer_manual_data_interval(run_after=dates.convert_to_utc(moment))
    return Interval(dates.to_stdlib_utc(covered.start), dates.to_stdlib_utc(covered.end))


#: One answer is one commit. The events beyond this are asked about again.
MAX_PLACES = 5000


def map_events(events: Iterable[KeyedEvent], mappers: Mapping[str, PartitionMapper]) -> list[MappedEvent]:
    placed, count = [], 0
    for event in events:
        try:
            places = [
                each for asset in event.assets if asset in mappers for each in _places(event, asset, mappers[asset])
            ]
            placed.append(MappedEvent(event.id, places, None if places else "its mapper gave no key"))
        except Exception as error:
            placed.append(MappedEvent(event.id, error=_said(error)))
        if (count := count + len(placed[-1].targets)) >= MAX_PLACES:
            break
    return placed


def required_keys(
    placed: Iterable[MappedEvent], mappers: Mapping[str, PartitionMapper]
) -> dict[str, dict[str, RequiredKeys]]:
    """For each partition, what each rollup waits for."""
    partitions = {place.partition for each in placed for place in each.targets}
    rollups = {asset: mapper for asset, mapper in mappers.items() if mapper.is_rollup}
    return {key: {asset: _need(mapper, key) for asset, mapper in rollups.items()} for key in partitions}


def _places(event: KeyedEvent, asset: str, mapper: PartitionMapper) -> list[PartitionTarget]:
    keys = list(dict.fromkeys(downstream_keys(mapper, event.key)))
    limit = mapper.max_downstream_keys or runtime.settings().scheduler.partition_mapper_max_downstream_keys
    if len(keys) > limit:
        raise ValueError(f"It maps to {len(keys):,} keys, and the limit is {limit:,}. Raise max_downstream_keys.")
    for key in keys:
        if problem := partition_key_problem(key):
            raise ValueError(f"The key {key!r:.60} from {type(mapper).__name__} {problem}.")
    carried = dates.to_stdlib_utc(mapper.carry_partition_date(dates.convert_to_utc(event.date)))
    return [PartitionTarget(str(key), asset, (own := _date(mapper, key)) or carried, carried=not own) for key in keys]


def _date(mapper: PartitionMapper, key: str) -> datetime | None:
    try:
        return dates.to_stdlib_utc(mapper.to_partition_date(key))
    except ValueError:  # An output_format need not be one that can be read back.
        return None


def _need(mapper: PartitionMapper, partition: str) -> RequiredKeys:
    try:
        keys = tuple(sorted(set(map(str, mapper.to_upstream(partition)))))  # type: ignore[attr-defined]
        return RequiredKeys(keys, getattr(mapper, "wait_policy", WaitForAll()).required_count(len(keys)))
    except Exception as error:
        return RequiredKeys(problem=_said(error))


def _said(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".encode(errors="replace").decode().replace("\0", "")
