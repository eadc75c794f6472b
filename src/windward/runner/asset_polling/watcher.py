"""Polls a source for as long as it is wanted, and stores each step with the events that it found."""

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

#: After a slow look it rests this many times as long, so that a large folder does not keep a core busy.
REST_FACTOR = 4


async def poll(watcher: WatcherSpec, source: AssetSource) -> NoReturn:
    looker = _looker(watcher.asset.uri, source)
    while True:
        if stored := runtime.ask(GetAssetCursor(watcher.key)):
            await _follow(watcher, looker, source.every.total_seconds(), *stored)
        await asyncio.sleep(source.every.total_seconds())


async def _follow(watcher: WatcherSpec, looker: Poller, every: float, since: datetime, position: str | None) -> None:
    """Returns if the stored position turns out to be another."""
    said: tuple[str | None, str | None] | None = None
    well_at = time.monotonic()
    while True:
        began = time.monotonic()
        look = await _look(looker, position, since)
        if (look.position, look.problem) != said:
            if not runtime.ask(_report(watcher, position, look)):
                return
            position, said = look.position, (look.position, look.problem)
        now = time.monotonic()
        if look.problem:
            await asyncio.sleep(backoff_delay(timedelta(seconds=now - well_at)).total_seconds())
        else:
            rest = max(every, min((now - began) * REST_FACTOR, 60)) if look.soon is None else min(every, look.soon)
            await asyncio.sleep(rest)
            well_at = time.monotonic()


async def _look(looker: Poller, position: str | None, since: datetime) -> PollResult:
    limit = runtime.settings().scheduler.asset_check_timeout
    looking = asyncio.ensure_future(asyncio.to_thread(looker, position, since))
    if not (await asyncio.wait([looking], timeout=limit))[0]:
        return PollResult(
            position, problem=f"It gave no answer in {limit:g} s, which is [scheduler] asset_check_timeout."
        )
    if error := looking.exception():
        return PollResult(position, problem=str(failure_from_exception(error)).removeprefix("WindwardError: "))
    return looking.result()


def _report(watcher: WatcherSpec, old: str | None, look: PollResult) -> AdvanceCursor:
    asset = watcher.asset
    events = [
        EmitAssetEvent(asset.uri, asset.name, json.dumps(each.extra).encode(), each.partition_key)
        for each in look.updates
    ]
    return AdvanceCursor(key=watcher.key, old=old, new=look.position, events=events, problem=look.problem)


def _looker(uri: str, source: AssetSource) -> Poller:
    match source:
        case QuerySource():
            return functools.partial(sql.poll_query, source)
        case RemoteInstance():
            return RemoteInstancePoller(uri, source.conn_id, after_run=source.after_run)
    return FilePoller(assets.storage_path_of(uri) or uri, source.conn_id)
