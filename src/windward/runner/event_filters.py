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
from windward.runner.asset_polling import sql
from windward.runner.failures import failure_from_exception
from windward.sdk import assets
from windward.sdk.assets import Asset
from windward.sdk.definitions.dag import DAG

#: A fingerprint, or else why there is none.
Fingerprint = tuple[str | None, str | None]
_LAST_WRITE = "last write "


def filter_events(job: FilterEvents, dag: DAG) -> FilterResult:
    """Raises if the content cannot be read, which is no verdict: the events wait for another try."""
    asset = next((each for each in dag.schedule_assets if each.gate == job.gate), None)
    if not asset:
        raise WindwardError(f"The schedule of DAG {dag.dag_id!r} has changed since its file was loaded.")
    of_content = functools.cache(lambda: _of_content(asset))
    objection_to = functools.cache(lambda extra: _objection(asset, json.loads(extra)))
    # A task's event and the watch's event of one write must have the same fingerprint.
    is_watched = any(isinstance(each, FileSource | QuerySource) for each in asset.sources)
    if is_watched and not job.gate.changed and (job.watched_at or job.task_started_at):
        return _examine_writes(job, _version_of(asset), objection_to)
    verdicts, baseline = [], job.baseline
    for event, extra in job.events.items():
        given = None if is_watched else _given(json.loads(extra))
        fingerprint, remark = (given or of_content()) if job.gate.changed else (None, None)
        if fingerprint and fingerprint == baseline:
            verdicts.append(EventDecision(event, DeliveryStatus.UNCHANGED))
        elif objection := objection_to(extra):
            verdicts.append(EventDecision(event, DeliveryStatus.CHECK_FAILED, objection))
        else:
            verdicts.append(EventDecision(event, DeliveryStatus.PENDING, remark))
            baseline = fingerprint if job.gate.changed else baseline
    return FilterResult(question=job, verdicts=verdicts, baseline=baseline)


class _LastWrite(msgspec.Struct):
    """The baseline of a watched asset without `changed()`: how its data stood when the last event counted."""

    version: str | None = None
    #: When the watch found that event. None if it was a task's.
    watched_at: datetime | None = None


def _examine_writes(
    job: FilterEvents, version: str | None, objection_to: Callable[[bytes], str | None]
) -> FilterResult:
    """Count a task's write once, though both the task and the watch tell of it.

    The consumer starts after `version` was read, so an event that is left out never hides data from it. Events that
    are examined together share one run, and so are compared only with the baseline.
    """
    last = None
    if job.baseline and job.baseline.startswith(_LAST_WRITE):  # Otherwise it is from a `changed()` that is gone.
        last = msgspec.json.decode(job.baseline.removeprefix(_LAST_WRITE), type=_LastWrite)
    verdicts, counted = [], last
    for event, extra in job.events.items():
        if last and version and last.version == version and _repeats(job, event, last):
            verdicts.append(EventDecision(event, DeliveryStatus.SAME_WRITE))
        elif objection := objection_to(extra):
            verdicts.append(EventDecision(event, DeliveryStatus.CHECK_FAILED, objection))
        else:
            verdicts.append(EventDecision(event, DeliveryStatus.PENDING))
            counted = _LastWrite(version, job.watched_at.get(event))
    baseline = _LAST_WRITE + msgspec.json.encode(counted).decode() if counted else None
    return FilterResult(question=job, verdicts=verdicts, baseline=baseline)


def _repeats(job: FilterEvents, event: int, last: _LastWrite) -> bool:
    """Return whether the event is the watch's after a task's, or that of the task during which the watch told."""
    if event in job.watched_at:
        return last.watched_at is None
    started_at = job.task_started_at.get(event)
    return bool(started_at and last.watched_at and started_at <= last.watched_at)


def _version_of(asset: Asset) -> str | None:
    """Return a digest of what the asset's watches look at, without reading files where their store has versions."""
    from windward.runner.asset_polling.files import FileLocation  # Importing fsspec takes longer than most checks.

    parts: list[object] = []
    for source in asset.sources:
        if isinstance(source, QuerySource):
            parts.append(sql.fingerprint(source))
        elif isinstance(source, FileSource):
            place = FileLocation(assets.storage_path_of(asset.uri) or asset.uri, source.conn_id)
            parts += [(file.name, file.version or place.digest_of(file)) for file in place.files()]
    return hashlib.sha256(ascii(parts).encode()).hexdigest() if parts else None


def _given(extra: dict[str, Any]) -> Fingerprint | None:
    if (given := extra.get("fingerprint")) is None:
        return None
    return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest(), None


def _of_content(asset: Asset) -> Fingerprint:
    from windward.runner.asset_polling.files import FileLocation  # Importing fsspec takes longer than most checks.

    if queries := [each for each in asset.sources if isinstance(each, QuerySource)]:
        return " ".join(map(sql.fingerprint, queries)), None
    if not (location := assets.storage_path_of(asset.uri)):
        return None, 'taken as changed: its URI names no files, and the event has no extra["fingerprint"]'
    conn_ids = (asset.gate.conn_id, *(each.conn_id for each in asset.sources if isinstance(each, FileSource)))
    fingerprint = FileLocation(location, next(filter(None, conn_ids), None)).fingerprint()
    return fingerprint, None if fingerprint else f"taken as changed: there is no file at {location} to compare"


def _objection(asset: Asset, extra: dict[str, Any]) -> str | None:
    updated = copy.copy(asset)
    updated.extra = {**asset.extra, **extra}
    for check in asset.checks:
        name = getattr(check, "__name__", type(check).__name__).replace("<lambda>", "the check")
        try:
            if not (result := _result(check, updated)):
                return f"{name} returned {result!r:.80}" + ". Return True to let an event pass" * (result is None)
        except (Exception, SystemExit) as error:
            failure = failure_from_exception(error)
            return f"{name} raised {failure}" + f" ({failure.location})" * bool(failure.location)
    return None


def _result(check: Callable[[Asset], object], asset: Asset) -> object:
    result = check(asset)
    return asyncio.run(result) if inspect.iscoroutine(result) else result
