"""Turns the events of a watcher's trigger into those of its asset."""

import asyncio
import json
from collections.abc import Callable
from datetime import date
from typing import NoReturn

from windward.model.spec import WatcherSpec
from windward.protocol.commands import EmitEvent
from windward.runner.loading import find_dag
from windward.sdk import runtime
from windward.sdk.authoring import Reading
from windward.sdk.describing import watchers_of
from windward.sdk.triggers import BaseTrigger, TriggerEvent

#: A trigger that has ended starts again after this long, so one that fires at once cannot flood the server.
PAUSE_SECONDS = 1.0

TriggerOf = Callable[[WatcherSpec], BaseTrigger]


def triggers_in(reading: Reading, dag_id: str) -> TriggerOf:
    """Finds a watcher's trigger. If the file is broken, each watcher fails with that error."""
    try:
        found, broken = watchers_of(find_dag(reading, dag_id)), None
    except (Exception, SystemExit) as error:
        found, broken = {}, error

    def trigger_of(wanted: WatcherSpec) -> BaseTrigger:
        # An argument such as the present time gives another version at each run of the file.
        alike = (each for spec, each in found.items() if (spec.asset, spec.name) == (wanted.asset, wanted.name))
        if watcher := found.get(wanted) or next(alike, None):
            return watcher.trigger
        raise broken or LookupError(f"DAG {dag_id!r} no longer has the watcher {wanted.name!r}.")

    return trigger_of


async def watch(watcher: WatcherSpec, trigger_of: TriggerOf) -> NoReturn:
    if watcher.source:
        from windward.runner.observing.polling import poll  # Its libraries are too heavy for every task's parent.

        await poll(watcher, watcher.source)
    written = trigger_of(watcher)
    while True:
        trigger = type(written)(**written.serialize()[1])
        try:
            async for event in trigger.run():
                if not isinstance(event, TriggerEvent):
                    kind = type(event).__name__
                    raise TypeError(f"{type(trigger).__name__} yielded a {kind}. Wrap it in TriggerEvent().")
                extra = json.dumps({"from_trigger": True, "payload": event.payload}, default=_as_text).encode()
                # The trigger goes on only once this is stored, so it can then acknowledge its message.
                runtime.ask(EmitEvent(watcher.asset.uri, watcher.asset.name, extra))
                await asyncio.sleep(0)  # A stop must get through to a trigger that never awaits.
        finally:
            await trigger.cleanup()
        await asyncio.sleep(PAUSE_SECONDS)


def _as_text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.isoformat() if isinstance(value, date) else str(value)
