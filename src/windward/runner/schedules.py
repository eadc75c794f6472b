"""Run the user code in a DAG's schedule for the scheduler: custom timetables, partition mappers and event filters."""

import asyncio
import copy
import functools
import hashlib
import inspect
import json
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from itertools import islice
from typing import Any

import msgspec

from windward.model import assets
from windward.model.assets import FileSource, KeyedEvent, MappedEvent, PartitionTarget, QuerySource, RequiredKeys
from windward.model.errors import WindwardError
from windward.model.ids import run_id_problem
from windward.model.reasons import Failure
from windward.model.records import DeliveryStatus
from windward.model.schedules import Backlog, Interval, ParseDelay
from windward.protocol import jobs
from windward.protocol.jobs import CountDue, DueRuns, EventDecision, FilterEvents, FilterResult, TimetableResult
from windward.runner.failures import failure_from_exception, sendable_text
from windward.sdk import dates, runtime, timetables
from windward.sdk.assets import Asset, storage_path_of
from windward.sdk.definitions.dag import DAG
from windward.sdk.execution.dag_run import DagRunType
from windward.sdk.partition_mappers import PartitionMapper, WaitForAll, downstream_keys
from windward.sdk.serialization import serialize_timing
from windward.sdk.timetables import DagRunInfo, DataInterval, TimeRestriction

#: The most runs in a backfill. One more is listed, so that the scheduler can tell that there are too many.
MAX_SPAN = 10_000
#: The most partition targets in one result, which is one commit. The remaining events are sent again.
MAX_TARGETS = 5000
#: How many runs are stepped through from a DAG's last run to its parse delay. With more, `catchup` decides.
MAX_MISSED_RUNS = 1000
#: A fingerprint, or else why there is none.
Fingerprint = tuple[str | None, str | None]
_LAST_WRITE = "last write "


def evaluate_timetable(job: jobs.EvaluateTimetable, dag: DAG) -> TimetableResult:
    """Answer all of the job's questions with the DAG's timetable and partition mappers."""
    try:
        manual = [_manual_interval(dag, moment) for moment in job.manual]
        timetable = dag.timetable
        mappers = timetable.mappers() if isinstance(timetable, timetables.PartitionedAssetTimetable) else {}
        mapped_events = map_events(job.events, mappers)
        return TimetableResult(
            job=job,
            next_run=_delayed_run(dag, job.last, job.parse_delay) or next_run(dag, job.last, _restriction(dag)),
            manual=manual,
            ahead=_next_runs(dag, job.last, job.ahead),
            due=_due_runs(dag, job.last, job.due) if job.due else None,
            span=_runs_between(dag, job.span),
            dates=[_partition_date(dag, key) for key in job.keys],
            mapped_events=mapped_events,
            required_keys=required_keys(mapped_events, mappers),
        )
    except Exception as error:
        return TimetableResult(job=job, error=failure_from_exception(error))


def _restriction(dag: DAG) -> TimeRestriction:
    timing = serialize_timing(dag)
    return TimeRestriction(dates.convert_to_utc(timing.start), dates.convert_to_utc(timing.end), timing.catchup)


def _delayed_run(dag: DAG, last: Interval | None, delay: ParseDelay | None) -> Interval | None:
    """Return the run that a slow parse delayed: the latest due when the delay began, or else the first during it."""
    if not last or not delay or not delay.until:
        return None
    limits = _restriction(dag)
    with_catchup = TimeRestriction(limits.earliest, limits.latest, catchup=True)
    latest = None
    for _ in range(MAX_MISSED_RUNS):
        following = next_run(dag, latest or last, with_catchup)
        if not following or following.due > delay.until or (latest and following.due > delay.since):
            return latest
        latest = following
    return None


def _next_runs(dag: DAG, last: Interval | None, count: int) -> list[Interval]:
    runs: list[Interval] = []
    while len(runs) < count and (last := next_run(dag, last, _restriction(dag))):
        runs.append(last)
    return runs


def _due_runs(dag: DAG, last: Interval | None, request: CountDue) -> DueRuns:
    due, following = _list_due(dag, last, request)
    if not due:
        return DueRuns(upcoming=following)
    truncated = following is not None and following.due <= request.until
    latest: Interval | None = due[-1]
    if truncated:
        latest, following = _skip_to_latest(dag, due[-1], request) if request.listed else (None, None)
    backlog = Backlog(len(due), due[0], due[-1], truncated=truncated)
    return DueRuns(backlog=backlog, listed=due[: request.listed], latest=latest, upcoming=following)


def _list_due(dag: DAG, last: Interval | None, request: CountDue) -> tuple[list[Interval], Interval | None]:
    """Return the due runs after `last` that are found in the time allowed, and the run after those."""
    deadline, restriction = time.monotonic() + request.seconds, _restriction(dag)
    due: list[Interval] = []
    while following := next_run(dag, last, restriction):
        if last and following.start <= last.start:
            raise ValueError("it does not move forward")
        if following.due > request.until or (due and time.monotonic() >= deadline):
            break
        due.append(following)
        last = following
    return due, following


def _skip_to_latest(dag: DAG, last: Interval, request: CountDue) -> tuple[Interval | None, Interval | None]:
    """Return the last due run and the one after it, by asking the timetable what it would do without catch-up."""
    limits = _restriction(dag)
    recent = next_run(dag, last, TimeRestriction(limits.earliest, limits.latest, catchup=False))
    if not recent or recent.due > request.until:
        return None, None
    due, following = _list_due(dag, recent, request)
    if following and following.due <= request.until:
        return None, None
    return due[-1] if due else recent, following


def _runs_between(dag: DAG, span: tuple[datetime, datetime] | None) -> list[Interval]:
    """Return the runs that a backfill of this span would have."""
    if span and dag.timetable.partitioned:
        earliest, latest = map(dates.convert_to_utc, span)
        infos = dag.timetable.iter_partition_dagrun_infos(earliest=earliest, latest=latest)
        return [_to_interval(dag, info) for info in islice(infos, MAX_SPAN + 1)]
    runs: list[Interval] = []
    while span and len(runs) <= MAX_SPAN:
        limits = TimeRestriction(dates.convert_to_utc(span[0]), dates.convert_to_utc(span[1]), catchup=True)
        interval = next_run(dag, runs[-1] if runs else None, limits)
        if not interval or interval.start > span[1] or (runs and interval.start <= runs[-1].start):
            break
        runs.append(interval)
    return runs


def next_run(dag: DAG, last: Interval | None, restriction: TimeRestriction) -> Interval | None:
    """Return the timetable's run after `last`, or None if there is none."""
    last_info = timetables.to_dagrun_info(last) if last else None
    info = dag.timetable.next_dagrun_info_v2(last_dagrun_info=last_info, restriction=restriction)
    return None if info is None else _to_interval(dag, info)


def _to_interval(dag: DAG, info: DagRunInfo) -> Interval:
    data_interval, key = info.data_interval or DataInterval.exact(info.run_after), info.partition_key
    if key is not None and (problem := assets.partition_key_problem(key)):
        raise ValueError(f"The partition key {key!r:.60} {problem}.")
    return Interval(
        dates.to_stdlib_utc(data_interval.start),
        dates.to_stdlib_utc(data_interval.end),
        dates.to_stdlib_utc(info.run_after),
        _run_id(dag, info, data_interval),
        partition_key=key,
        partition_date=dates.to_stdlib_utc(info.partition_date),
        dated=bool(info.data_interval or not key),
    )


def _run_id(dag: DAG, info: DagRunInfo, data_interval: DataInterval) -> str | None:
    """Return the id that the timetable gives a run, or None to leave it to the scheduler."""
    timetable = dag.timetable
    if info.partition_key and type(timetable).generate_run_id is timetables.Timetable.generate_run_id:
        return None  # The scheduler puts the key in it.
    arguments: dict[str, object] = {"run_after": info.run_after}
    if dag.dialect.rules.names_runs_by_logical_date:
        arguments = {"logical_date": data_interval.start}
    if info.partition_key:
        arguments["partition_key"] = info.partition_key
    run_id = timetable.generate_run_id(run_type=DagRunType.SCHEDULED, data_interval=data_interval, **arguments)
    if problem := run_id_problem(run_id):
        raise ValueError(f"The run id {run_id!r} from generate_run_id {problem}.")
    return run_id


def _partition_date(dag: DAG, key: str) -> datetime | Failure | None:
    try:
        return dates.to_stdlib_utc(dag.timetable.resolve_partition_date(key))
    except Exception as error:
        return failure_from_exception(error)


def _manual_interval(dag: DAG, moment: datetime) -> Interval:
    data_interval = dag.timetable.infer_manual_data_interval(run_after=dates.convert_to_utc(moment))
    return Interval(dates.to_stdlib_utc(data_interval.start), dates.to_stdlib_utc(data_interval.end))


def map_events(events: Iterable[KeyedEvent], mappers: Mapping[str, PartitionMapper]) -> list[MappedEvent]:
    """Return the consumer's partitions that each event counts for, up to `MAX_TARGETS` in all."""
    mapped, count = [], 0
    for event in events:
        try:
            targets = []
            for asset in event.assets:
                if asset in mappers:
                    targets += _targets(event, asset, mappers[asset])
            mapped.append(MappedEvent(event.id, targets, None if targets else "its mapper gave no key"))
        except Exception as error:
            mapped.append(MappedEvent(event.id, error=_error_text(error)))
        count += len(mapped[-1].targets)
        if count >= MAX_TARGETS:
            break
    return mapped


def required_keys(
    events: Iterable[MappedEvent], mappers: Mapping[str, PartitionMapper]
) -> dict[str, dict[str, RequiredKeys]]:
    """Return the upstream keys that each rollup waits for, by partition and asset."""
    partitions = {target.partition for event in events for target in event.targets}
    rollups = {asset: mapper for asset, mapper in mappers.items() if mapper.is_rollup}
    return {key: {asset: _rollup_keys(mapper, key) for asset, mapper in rollups.items()} for key in partitions}


def _targets(event: KeyedEvent, asset: str, mapper: PartitionMapper) -> list[PartitionTarget]:
    keys = list(dict.fromkeys(downstream_keys(mapper, event.key)))
    limit = mapper.max_downstream_keys or runtime.settings().scheduler.partition_mapper_max_downstream_keys
    if len(keys) > limit:
        raise ValueError(f"It maps to {len(keys):,} keys, and the limit is {limit:,}. Raise max_downstream_keys.")
    for key in keys:
        if problem := assets.partition_key_problem(key):
            raise ValueError(f"The key {key!r:.60} from {type(mapper).__name__} {problem}.")
    carried_date = dates.to_stdlib_utc(mapper.carry_partition_date(dates.convert_to_utc(event.date)))
    targets = []
    for key in keys:
        try:
            date = dates.to_stdlib_utc(mapper.to_partition_date(key))
        except ValueError:  # An output_format need not be one that can be parsed back.
            date = None
        targets.append(PartitionTarget(str(key), asset, date or carried_date, carried=not date))
    return targets


def _rollup_keys(mapper: PartitionMapper, partition: str) -> RequiredKeys:
    try:
        keys = tuple(sorted(set(map(str, mapper.to_upstream(partition)))))  # type: ignore[attr-defined]
        return RequiredKeys(keys, getattr(mapper, "wait_policy", WaitForAll()).required_count(len(keys)))
    except Exception as error:
        return RequiredKeys(problem=_error_text(error))


def _error_text(error: Exception) -> str:
    return sendable_text(f"{type(error).__name__}: {error}")


def filter_events(job: FilterEvents, dag: DAG) -> FilterResult:
    """Decide for each event whether it passes. Raise if the data cannot be read, so that the events are tried again."""
    asset = next((asset for asset in dag.schedule_assets if asset.event_filter == job.event_filter), None)
    if not asset:
        raise WindwardError(f"The schedule of DAG {dag.dag_id!r} has changed since its file was loaded.")
    content_fingerprint = functools.cache(lambda: _content_fingerprint(asset))
    run_checks = functools.cache(lambda extra: _run_checks(asset, json.loads(extra)))
    # A task's event and the watcher's event of one write must have the same fingerprint.
    is_watched = any(isinstance(source, FileSource | QuerySource) for source in asset.sources)
    if is_watched and not job.event_filter.changed and (job.watched_at or job.task_started_at):
        return _deduplicate_writes(job, _data_version(asset), run_checks)
    decisions, baseline = [], job.baseline
    for event, extra in job.events.items():
        from_extra = None if is_watched else _fingerprint_from_extra(json.loads(extra))
        fingerprint = remark = None
        if job.event_filter.changed:
            fingerprint, remark = from_extra or content_fingerprint()
        if fingerprint and fingerprint == baseline:
            decisions.append(EventDecision(event, DeliveryStatus.UNCHANGED))
        elif check_failure := run_checks(extra):
            decisions.append(EventDecision(event, DeliveryStatus.CHECK_FAILED, check_failure))
        else:
            decisions.append(EventDecision(event, DeliveryStatus.PENDING, remark))
            baseline = fingerprint if job.event_filter.changed else baseline
    return FilterResult(job=job, decisions=decisions, baseline=baseline)


class _LastWrite(msgspec.Struct):
    """The version of a watched asset's data at the last accepted event, stored to detect duplicate events."""

    version: str | None = None
    #: When the watcher found that event. None if it was a task's.
    watched_at: datetime | None = None


def _deduplicate_writes(
    job: FilterEvents, version: str | None, run_checks: Callable[[bytes], str | None]
) -> FilterResult:
    """Accept or reject a watched asset's events, dropping the duplicate when a task and a watcher report one write.

    The consumer starts after `version` was read, so it misses no data when an event is dropped. The events of one job
    trigger one run, so each is compared only with the stored baseline and not with the others.
    """
    last = None
    if job.baseline and job.baseline.startswith(_LAST_WRITE):  # Otherwise a removed `changed()` left it.
        last = msgspec.json.decode(job.baseline.removeprefix(_LAST_WRITE), type=_LastWrite)
    decisions, counted = [], last
    for event, extra in job.events.items():
        if last and version and last.version == version and _is_same_write(job, event, last):
            decisions.append(EventDecision(event, DeliveryStatus.SAME_WRITE))
        elif check_failure := run_checks(extra):
            decisions.append(EventDecision(event, DeliveryStatus.CHECK_FAILED, check_failure))
        else:
            decisions.append(EventDecision(event, DeliveryStatus.PENDING))
            counted = _LastWrite(version, job.watched_at.get(event))
    baseline = _LAST_WRITE + msgspec.json.encode(counted).decode() if counted else None
    return FilterResult(job=job, decisions=decisions, baseline=baseline)


def _is_same_write(job: FilterEvents, event: int, last: _LastWrite) -> bool:
    """Return whether the event reports the write that the other side, task or watcher, has already reported."""
    if event in job.watched_at:
        return last.watched_at is None
    started_at = job.task_started_at.get(event)
    return bool(started_at and last.watched_at and started_at <= last.watched_at)


def _data_version(asset: Asset) -> str | None:
    """Return a digest of the data that the asset's watchers poll. Files with versions are not read."""
    from windward.runner import asset_polling  # Importing fsspec takes longer than most checks.

    parts: list[object] = []
    for source in asset.sources:
        if isinstance(source, QuerySource):
            parts.append(asset_polling.query_fingerprint(source))
        elif isinstance(source, FileSource):
            location = asset_polling.FileLocation(storage_path_of(asset.uri) or asset.uri, source.conn_id)
            parts += [(file.name, file.version or location.digest_of(file)) for file in location.files()]
    return hashlib.sha256(ascii(parts).encode()).hexdigest() if parts else None


def _fingerprint_from_extra(extra: dict[str, Any]) -> Fingerprint | None:
    if extra.get("fingerprint") is None:
        return None
    return hashlib.sha256(json.dumps(extra["fingerprint"], sort_keys=True).encode()).hexdigest(), None


def _content_fingerprint(asset: Asset) -> Fingerprint:
    from windward.runner import asset_polling  # Importing fsspec takes longer than most checks.

    if queries := [source for source in asset.sources if isinstance(source, QuerySource)]:
        return " ".join(map(asset_polling.query_fingerprint, queries)), None
    location = storage_path_of(asset.uri)
    if not location:
        return None, 'treated as changed: its URI names no files, and the event has no extra["fingerprint"]'
    conn_ids = [asset.event_filter.conn_id]
    conn_ids += [source.conn_id for source in asset.sources if isinstance(source, FileSource)]
    fingerprint = asset_polling.FileLocation(location, next(filter(None, conn_ids), None)).fingerprint()
    return fingerprint, None if fingerprint else f"treated as changed: there is no file at {location} to compare"


def _run_checks(asset: Asset, extra: dict[str, Any]) -> str | None:
    """Run the asset's `checked()` functions on an event. Return why the first one failed, or None."""
    updated = copy.copy(asset)
    updated.extra = {**asset.extra, **extra}
    for check in asset.checks:
        name = getattr(check, "__name__", type(check).__name__).replace("<lambda>", "the check")
        try:
            result = check(updated)
            if inspect.iscoroutine(result):
                result = asyncio.run(result)
            if result is None:
                return f"{name} returned None. Return True to let an event pass"
            if not result:
                return f"{name} returned {result!r:.80}"
        except (Exception, SystemExit) as error:
            failure = failure_from_exception(error)
            return f"{name} raised {failure} ({failure.location})" if failure.location else f"{name} raised {failure}"
    return None
