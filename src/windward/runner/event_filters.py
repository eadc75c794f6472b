"""Apply a consumer's `changed()` and `checked()` filters to an asset's events."""

import asyncio
import copy
import functools
import hashlib
import inspect
import json
from collections.abc import Callable
from datetime import datetime
from typing import Any

import msgspec

from windward.model.assets import FileSource, QuerySource
from windward.model.errors import WindwardError
from windward.model.records import DeliveryStatus
from windward.protocol.jobs import EventDecision, FilterEvents, FilterResult
from windward.runner.failures import failure_from_exception
from windward.sdk import assets
from windward.sdk.assets import Asset
from windward.sdk.definitions.dag import DAG

#: A fingerprint, or else why there is none.
Fingerprint = tuple[str | None, str | None]
_LAST_WRITE = "last write "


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
    """The state of a watched asset's data when an event last passed. It is the baseline if there is no `changed()`."""

    version: str | None = None
    #: When the watcher found that event. None if it was a task's.
    watched_at: datetime | None = None


def _deduplicate_writes(
    job: FilterEvents, version: str | None, run_checks: Callable[[bytes], str | None]
) -> FilterResult:
    """Decide the events of a watched asset, passing a task's write once though both the task and the watcher report it.

    The consumer starts after `version` was read, so an event that is left out never hides data from it. Events that
    are filtered together share one run, and so are compared only with the baseline.
    """
    last = None
    if job.baseline and job.baseline.startswith(_LAST_WRITE):  # Otherwise it is from a `changed()` that is gone.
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
            location = asset_polling.FileLocation(assets.storage_path_of(asset.uri) or asset.uri, source.conn_id)
            parts += [(file.name, file.version or location.digest_of(file)) for file in location.files()]
    return hashlib.sha256(ascii(parts).encode()).hexdigest() if parts else None


def _fingerprint_from_extra(extra: dict[str, Any]) -> Fingerprint | None:
    if extra.get("fingerprint") is None:
        return None
    return hashlib.sha256(json.dumps(extra["fingerprint"], sort_keys=True).encode()).hexdigest(), None


def _content_fingerprint(asset: Asset) -> Fingerprint:
    """Return a fingerprint of the asset's query results or files."""
    from windward.runner import asset_polling  # Importing fsspec takes longer than most checks.

    if queries := [source for source in asset.sources if isinstance(source, QuerySource)]:
        return " ".join(map(asset_polling.query_fingerprint, queries)), None
    location = assets.storage_path_of(asset.uri)
    if not location:
        return None, 'taken as changed: its URI names no files, and the event has no extra["fingerprint"]'
    conn_ids = (
        asset.event_filter.conn_id,
        *(source.conn_id for source in asset.sources if isinstance(source, FileSource)),
    )
    fingerprint = asset_polling.FileLocation(location, next(filter(None, conn_ids), None)).fingerprint()
    return fingerprint, None if fingerprint else f"taken as changed: there is no file at {location} to compare"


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
