"""Puts an asset's events through a consumer's `changed()` and `checked()`."""

import asyncio
import copy
import functools
import hashlib
import inspect
import json
from collections.abc import Callable
from typing import Any

from windward.model.assets import Files, Rows
from windward.model.errors import WindwardError
from windward.model.records import Fate
from windward.protocol.jobs import Examine, Examined, Verdict
from windward.runner.failures import failure_of
from windward.runner.observing import rows
from windward.sdk import polled
from windward.sdk.assets import Asset
from windward.sdk.dag import DAG

#: A fingerprint, or else why there is none.
Fingerprint = tuple[str | None, str | None]


def examine(job: Examine, dag: DAG) -> Examined:
    """Raises if the content cannot be read, which is no verdict: the events wait for another try."""
    asset = next((each for each in dag.awaited_assets if each.gate == job.gate), None)
    if not asset:
        raise WindwardError(f"The schedule of DAG {dag.dag_id!r} has changed since its file was loaded.")
    of_content = functools.cache(lambda: _of_content(asset))
    objection_to = functools.cache(lambda extra: _objection(asset, json.loads(extra)))
    # A task's event and the watch's event of one write must have the same fingerprint.
    is_watched = any(isinstance(each, Files | Rows) for each in asset.sources)
    verdicts, baseline = [], job.baseline
    for event, extra in job.events.items():
        given = None if is_watched else _given(json.loads(extra))
        fingerprint, remark = (given or of_content()) if job.gate.changed else (None, None)
        if fingerprint and fingerprint == baseline:
            verdicts.append(Verdict(event, Fate.UNCHANGED))
        elif objection := objection_to(extra):
            verdicts.append(Verdict(event, Fate.CHECK_FAILED, objection))
        else:
            verdicts.append(Verdict(event, Fate.PENDING, remark))
            baseline = fingerprint
    return Examined(question=job, verdicts=verdicts, baseline=baseline)


def _given(extra: dict[str, Any]) -> Fingerprint | None:
    if (given := extra.get("fingerprint")) is None:
        return None
    return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest(), None


def _of_content(asset: Asset) -> Fingerprint:
    from windward.runner.observing.places import Place  # Importing fsspec takes longer than most checks.

    if queries := [each for each in asset.sources if isinstance(each, Rows)]:
        return " ".join(map(rows.fingerprint, queries)), None
    if not (location := polled.place_of(asset.uri)):
        return None, 'taken as changed: its URI names no files, and the event has no extra["fingerprint"]'
    conn_ids = (asset.gate.conn_id, *(each.conn_id for each in asset.sources if isinstance(each, Files)))
    fingerprint = Place(location, next(filter(None, conn_ids), None)).fingerprint()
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
            failure = failure_of(error)
            return f"{name} raised {failure}" + f" ({failure.place})" * bool(failure.place)
    return None


def _result(check: Callable[[Asset], object], asset: Asset) -> object:
    result = check(asset)
    return asyncio.run(result) if inspect.iscoroutine(result) else result
