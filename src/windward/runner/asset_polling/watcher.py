"""Polls a source for as long as it is wanted, and stores each step with the events that it found."""

import asyncio
import functools
import json
import time
from datetime import datetime, timedelta
from typing import NoReturn

from windward.model.assets import Peer, Rows, Source
from windward.model.records import back_off
from windward.model.spec import WatcherSpec
from windward.protocol.commands import EmitEvent, Observe
from windward.protocol.requests import GetObservation
from windward.runner.failures import failure_of
from windward.runner.observing import rows
from windward.runner.observing.files import FileLooker
from windward.runner.observing.looks import Look, Looker
from windward.runner.observing.peers import PeerLooker
from windward.sdk import polled, runtime

#: After a slow look it rests this many times as long, so that a large folder does not keep a core busy.
REST_FACTOR = 4


async def poll(watcher: WatcherSpec, source: Source) -> NoReturn:
    looker = _looker(watcher.asset.uri, source)
    while True:
        if stored := runtime.ask(GetObservation(watcher.key)):
            await _follow(watcher, looker, source.every.total_seconds(), *stored)
        await asyncio.sleep(source.every.total_seconds())


async def _follow(watcher: WatcherSpec, looker: Looker, every: float, since: datetime, position: str | None) -> None:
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
            await asyncio.sleep(back_off(timedelta(seconds=now - well_at)).total_seconds())
        else:
            rest = max(every, min((now - began) * REST_FACTOR, 60)) if look.soon is None else min(every, look.soon)
            await asyncio.sleep(rest)
            well_at = time.monotonic()


async def _look(looker: Looker, position: str | None, since: datetime) -> Look:
    limit = runtime.settings().scheduler.asset_check_timeout
    looking = asyncio.ensure_future(asyncio.to_thread(looker, position, since))
    if not (await asyncio.wait([looking], timeout=limit))[0]:
        return Look(position, problem=f"It gave no answer in {limit:g} s, which is [scheduler] asset_check_timeout.")
    if error := looking.exception():
        return Look(position, problem=str(failure_of(error)).removeprefix("WindwardError: "))
    return looking.result()


def _report(watcher: WatcherSpec, old: str | None, look: Look) -> Observe:
    asset = watcher.asset
    events = [
        EmitEvent(asset.uri, asset.name, json.dumps(each.extra).encode(), each.partition_key) for each in look.updates
    ]
    return Observe(key=watcher.key, old=old, new=look.position, events=events, problem=look.problem)


def _looker(uri: str, source: Source) -> Looker:
    match source:
        case Rows():
            return functools.partial(rows.look, source)
        case Peer():
            return PeerLooker(uri, source.conn_id, after_run=source.after_run)
    return FileLooker(polled.place_of(uri) or uri, source.conn_id)
