"""Poll an asset's source, and store each new position together with the events that were found."""

import asyncio
import functools
import json
import time
from datetime import datetime, timedelta
from typing import NoReturn

from windward.model.assets import AssetSource, QuerySource, RemoteInstance
from windward.model.records import backoff_delay
from windward.model.spec import WatcherSpec
from windward.protocol.commands import AdvanceCursor, EmitAssetEvent
from windward.protocol.task_api import GetAssetCursor
from windward.runner.asset_polling import Poller, PollResult, sql
from windward.runner.asset_polling.files import FilePoller
from windward.runner.asset_polling.remote_instance import RemoteInstancePoller
from windward.runner.failures import failure_from_exception
from windward.sdk import assets, runtime

#: After a slow poll, the pause is this many times as long, so that a large folder does not keep a core busy.
REST_FACTOR = 4


async def poll(watcher: WatcherSpec, source: AssetSource) -> NoReturn:
    """Poll a watcher's source until cancelled."""
    poller = _poller_for(watcher.asset.uri, source)
    while True:
        if stored := runtime.ask(GetAssetCursor(watcher.key)):
            await _poll_from(watcher, poller, source.every.total_seconds(), *stored)
        await asyncio.sleep(source.every.total_seconds())


async def _poll_from(watcher: WatcherSpec, poller: Poller, every: float, since: datetime, position: str | None) -> None:
    """Keep polling from a position. Return if the stored position turns out to be a different one."""
    reported: tuple[str | None, str | None] | None = None
    healthy_at = time.monotonic()
    while True:
        began = time.monotonic()
        result = await _poll_once(poller, position, since)
        if (result.position, result.problem) != reported:
            if not runtime.ask(_advance_cursor(watcher, position, result)):
                return
            position, reported = result.position, (result.position, result.problem)
        now = time.monotonic()
        if result.problem:
            await asyncio.sleep(backoff_delay(timedelta(seconds=now - healthy_at)).total_seconds())
        else:
            rest = max(every, min((now - began) * REST_FACTOR, 60))
            if result.soon is not None:
                rest = min(every, result.soon)
            await asyncio.sleep(rest)
            healthy_at = time.monotonic()


async def _poll_once(poller: Poller, position: str | None, since: datetime) -> PollResult:
    """Poll in a thread. An error or a timeout becomes the result's problem."""
    limit = runtime.settings().scheduler.asset_check_timeout
    polling = asyncio.ensure_future(asyncio.to_thread(poller, position, since))
    if not (await asyncio.wait([polling], timeout=limit))[0]:
        return PollResult(
            position, problem=f"It gave no answer in {limit:g} s, which is [scheduler] asset_check_timeout."
        )
    if error := polling.exception():
        return PollResult(position, problem=str(failure_from_exception(error)).removeprefix("WindwardError: "))
    return polling.result()


def _advance_cursor(watcher: WatcherSpec, old: str | None, result: PollResult) -> AdvanceCursor:
    asset = watcher.asset
    events = [
        EmitAssetEvent(asset.uri, asset.name, json.dumps(update.extra).encode(), update.partition_key)
        for update in result.updates
    ]
    return AdvanceCursor(key=watcher.key, old=old, new=result.position, events=events, problem=result.problem)


def _poller_for(uri: str, source: AssetSource) -> Poller:
    match source:
        case QuerySource():
            return functools.partial(sql.poll_query, source)
        case RemoteInstance():
            return RemoteInstancePoller(uri, source.conn_id, after_run=source.after_run)
    return FilePoller(assets.storage_path_of(uri) or uri, source.conn_id)
