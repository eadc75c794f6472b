"""The triggerer process: run the triggers of deferred tasks and of asset watchers."""

import asyncio
import contextlib
import contextvars
import io
import json
import logging
import sys
import threading
import time
from collections.abc import Callable
from datetime import date
from typing import Any, NoReturn

from windward.model.spec import WatcherSpec
from windward.protocol import values
from windward.protocol.commands import EmitAssetEvent
from windward.protocol.jobs import RunTrigger, RunWatcher, Stop, TriggerJob
from windward.protocol.reports import TriggerFired, TriggerOutput
from windward.protocol.stored_names import import_stored_name
from windward.runner.dag_files import find_dag
from windward.runner.deferral import event_fields
from windward.runner.failures import log_failure
from windward.sdk import runtime
from windward.sdk.execution.instances import DagRun, TaskInstance
from windward.sdk.parse_context import ParseContext
from windward.sdk.serialization import trigger_watchers
from windward.sdk.triggers import BaseTrigger, TriggerEvent

#: A trigger that has ended starts again after this long, so one that fires at once cannot flood the server.
PAUSE_SECONDS = 1.0

TriggerOf = Callable[[WatcherSpec], BaseTrigger]


def triggers_in(reading: ParseContext, dag_id: str) -> TriggerOf:
    """Finds a watcher's trigger. If the file is broken, each watcher fails with that error."""
    try:
        found, broken = trigger_watchers(find_dag(reading, dag_id)), None
    except (Exception, SystemExit) as error:
        found, broken = {}, error

    def trigger_of(wanted: WatcherSpec) -> BaseTrigger:
        # An argument such as the present time gives another version at each run of the file.
        alike = (each for spec, each in found.items() if (spec.asset, spec.name) == (wanted.asset, wanted.name))
        if watcher := found.get(wanted) or next(alike, None):
            return watcher.trigger
        raise broken or LookupError(f"DAG {dag_id!r} no longer has the watcher {wanted.name!r}.")

    return trigger_of


async def run_watcher(watcher: WatcherSpec, trigger_of: TriggerOf) -> NoReturn:
    if watcher.source:
        from windward.runner.asset_polling.watcher import poll  # Its libraries are too heavy for every task's parent.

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
                runtime.ask(EmitAssetEvent(watcher.asset.uri, watcher.asset.name, extra))
                await asyncio.sleep(0)  # A stop must get through to a trigger that never awaits.
        finally:
            await trigger.cleanup()
        await asyncio.sleep(PAUSE_SECONDS)


def _as_text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.isoformat() if isinstance(value, date) else str(value)


# Runs the triggers of one DAG file.
#
# Each has an event loop, in a thread, to itself: one that blocks its loop then holds up no other.


#: A trigger whose loop does not come round for this long is named in its log.
BLOCKED_SECONDS = 2.0

_running: contextvars.ContextVar[str] = contextvars.ContextVar("wait")


class RunningTrigger:
    """Follows a trigger to its first event or its failure, either of which is news for its task.

    A watcher's has no last event, so its only news is a failure.
    """

    def __init__(
        self,
        job: TriggerJob,
        on_end: Callable[[TriggerFired], None],
        trigger_of: TriggerOf | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self.job = job
        self._on_end, self._trigger_of = on_end, trigger_of
        self._for_good = self._named = False
        self._came_round = threading.Event()
        self._came_round.set()
        self._loop = loop or asyncio.new_event_loop()
        context = contextvars.copy_context()
        context.run(_running.set, job.id)
        self._task = self._loop.create_task(self._first_news(), context=context)
        threading.Thread(target=self._follow, daemon=True).start()

    def stop(self, *, for_good: bool) -> None:
        self._for_good = for_good
        self._soon(self._task.cancel)

    def newly_blocked(self) -> bool:
        if not self._came_round.is_set():
            first_time, self._named = not self._named, True
            return first_time
        self._came_round.clear()
        self._soon(self._came_round.set)
        return False

    def _follow(self) -> None:
        news = b""  # Nobody waits for a trigger that was stopped, but its supervisor must hear that it is gone.
        with contextlib.closing(self._loop):
            with contextlib.suppress(asyncio.CancelledError):
                news = self._loop.run_until_complete(self._task)
            self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._on_end(TriggerFired(self.job.id, news))

    async def _first_news(self) -> bytes:
        try:
            if isinstance(self.job, RunWatcher):
                assert self._trigger_of
                await run_watcher(self.job.watcher, self._trigger_of)
            trigger = _rebuilt(self.job)
            try:
                return values.encode(await _first_event(trigger))
            except asyncio.CancelledError:
                if not self._task.cancelling():
                    raise RuntimeError("The trigger cancelled itself.") from None
                if self._for_good:
                    await trigger.on_kill()
                raise
            finally:
                await trigger.cleanup()
        except (Exception, SystemExit) as error:
            print(end="\r")  # End any unfinished line.
            failure = log_failure("The trigger failed", error)
            return values.encode({"error": f"{failure.location}: {failure}".removeprefix(": ")})

    def _soon(self, action: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # It has just ended by itself.
            self._loop.call_soon_threadsafe(action)


class TriggerHost:
    def __init__(
        self, tell: Callable[[TriggerFired | TriggerOutput], None], trigger_of: TriggerOf | None = None
    ) -> None:
        self._tell, self._trigger_of = tell, trigger_of
        self._runs: dict[str, RunningTrigger] = {}
        self._lock = threading.Lock()
        sys.stdout = sys.stderr = stream = _ToItsLog(tell)
        for handler in logging.getLogger().handlers:
            if isinstance(handler, logging.StreamHandler):
                handler.setStream(stream)
        threading.Thread(target=self._name_blockers, daemon=True).start()

    def obey(self, order: TriggerJob | Stop) -> None:
        with self._lock:
            if isinstance(order, TriggerJob):
                self._runs[order.id] = RunningTrigger(order, self._on_end, self._trigger_of)
            elif stopped := self._runs.get(order.launch):
                stopped.stop(for_good=order.for_good)

    def _on_end(self, fired: TriggerFired) -> None:
        with self._lock:
            del self._runs[fired.wait]
        self._tell(fired)

    def _name_blockers(self) -> None:
        while True:
            time.sleep(BLOCKED_SECONDS)
            for run in list(self._runs.values()):
                if run.newly_blocked():
                    advice = "Use `await`, or asyncio.to_thread, for whatever takes time."
                    job = run.job
                    name = job.watcher.name if isinstance(job, RunWatcher) else values.decode(job.notes).get("trigger")
                    self._tell(
                        TriggerOutput(run.job.id, f"WARNING - {name} is blocking its event loop. {advice}\n".encode())
                    )


class _ToItsLog(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, tell: Callable[[TriggerOutput], None]) -> None:
        self._tell = tell

    def write(self, text: str) -> int:
        if wait := _running.get(None):
            self._tell(TriggerOutput(wait, text.encode(errors="backslashreplace")))
        return len(text)


def _rebuilt(job: RunTrigger) -> BaseTrigger:
    notes = values.decode(job.notes)
    if "error" in notes:
        raise RuntimeError(notes["error"])
    try:
        kind = import_stored_name(notes["trigger"])
    except (ImportError, AttributeError, ValueError) as error:
        error.add_note(f"serialize() must give a path by which its class can be imported, not {notes['trigger']!r}.")
        raise
    trigger: BaseTrigger = kind(**notes["arguments"])
    trigger.task_instance, trigger.trigger_id = TaskInstance(job.task, DagRun(job.run)), job.id
    return trigger


async def _first_event(trigger: BaseTrigger) -> dict[str, Any]:
    async for event in trigger.run():
        if not isinstance(event, TriggerEvent):
            raise TypeError(f"{type(trigger).__name__} yielded a {type(event).__name__}. Wrap it in TriggerEvent().")
        return event_fields(event)
    raise RuntimeError(f"{type(trigger).__name__} ended without yielding an event.")
