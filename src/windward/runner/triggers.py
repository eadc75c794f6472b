"""The triggerer process: run the triggers of deferred tasks and of asset watchers.

Each trigger has its own thread and event loop, so one that blocks its loop delays no other.
"""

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
from typing import NoReturn

from windward.async_utils import call_in_loop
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
from windward.sdk.execution.dag_run import DagRun
from windward.sdk.execution.task_instance import TaskInstance
from windward.sdk.parse_context import ParseContext
from windward.sdk.serialization import trigger_watchers
from windward.sdk.shared_stream import watcher_events
from windward.sdk.triggers import BaseTrigger, TriggerEvent

#: A watcher's trigger that has ended starts again after this long, so one that fires at once cannot flood the server.
PAUSE_SECONDS = 1.0
#: A trigger that blocks its event loop for this long gets a warning in its log.
BLOCKED_SECONDS = 2.0

TriggerFinder = Callable[[WatcherSpec], BaseTrigger]

_current_job: contextvars.ContextVar[str] = contextvars.ContextVar("current_job")


class TriggerHost:
    """Starts and stops the triggers of one process, and sends their output to their own logs."""

    def __init__(self, send: Callable[[object], None], find_trigger: TriggerFinder | None = None) -> None:
        self._send, self._find_trigger = send, find_trigger
        self._running: dict[str, RunningTrigger] = {}
        self._lock = threading.Lock()
        sys.stdout = sys.stderr = stream = _TriggerLogStream(send)
        for handler in logging.getLogger().handlers:
            if isinstance(handler, logging.StreamHandler):
                handler.setStream(stream)
        threading.Thread(target=self._warn_of_blocked_loops, daemon=True).start()

    def handle(self, message: TriggerJob | Stop) -> None:
        """Start or stop a trigger."""
        with self._lock:
            if isinstance(message, TriggerJob):
                self._running[message.id] = RunningTrigger(message, self._on_end, self._find_trigger)
            elif message.launch in self._running:
                self._running[message.launch].stop(task_ended=message.task_ended)

    def _on_end(self, fired: TriggerFired) -> None:
        with self._lock:
            del self._running[fired.wait]
        self._send(fired)

    def _warn_of_blocked_loops(self) -> None:
        advice = "Use `await`, or asyncio.to_thread, for whatever takes time."
        while True:
            time.sleep(BLOCKED_SECONDS)
            for trigger in list(self._running.values()):
                if trigger.is_newly_blocked():
                    job = trigger.job
                    if isinstance(job, RunWatcher):
                        name = job.watcher.name
                    else:
                        name = values.decode(job.resume_state).get("trigger")
                    warning = f"WARNING - {name} is blocking its event loop. {advice}\n"
                    self._send(TriggerOutput(job.id, warning.encode()))


class RunningTrigger:
    """Runs one trigger in a thread: a task's until its first event, and a watcher's until it fails or is stopped."""

    def __init__(
        self,
        job: TriggerJob,
        on_end: Callable[[TriggerFired], None],
        find_trigger: TriggerFinder | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self.job = job
        self._on_end, self._find_trigger = on_end, find_trigger
        self._calls_on_kill = self._was_blocked = False
        self._responded = threading.Event()
        self._responded.set()
        self._loop = loop or asyncio.new_event_loop()
        context = contextvars.copy_context()
        context.run(_current_job.set, job.id)
        self._task = self._loop.create_task(self._run(), context=context)
        threading.Thread(target=self._run_loop, daemon=True).start()

    def stop(self, *, task_ended: bool) -> None:
        """Cancel the trigger. With `task_ended`, also call its `on_kill`."""
        self._calls_on_kill = task_ended
        call_in_loop(self._loop, self._task.cancel)

    def is_newly_blocked(self) -> bool:
        """Return True, once, if the event loop has not run since the previous call."""
        if not self._responded.is_set():
            was_blocked, self._was_blocked = self._was_blocked, True
            return not was_blocked
        self._responded.clear()
        call_in_loop(self._loop, self._responded.set)
        return False

    def _run_loop(self) -> None:
        result = b""  # No task waits for a trigger that was stopped, but its supervisor must hear that it has ended.
        with contextlib.closing(self._loop):
            with contextlib.suppress(asyncio.CancelledError):
                result = self._loop.run_until_complete(self._task)
            self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._on_end(TriggerFired(self.job.id, result))

    async def _run(self) -> bytes:
        """Run the trigger, and return its first event or its error, encoded."""
        try:
            if isinstance(self.job, RunWatcher):
                assert self._find_trigger
                await _run_watcher(self.job.watcher, self._find_trigger)
            trigger = _deserialize_trigger(self.job)
            try:
                async for event in trigger.run():
                    return values.encode(event_fields(_checked_event(trigger, event)))
                raise RuntimeError(f"{type(trigger).__name__} ended without yielding an event.")
            except asyncio.CancelledError:
                if not self._task.cancelling():
                    raise RuntimeError("The trigger cancelled itself.") from None
                if self._calls_on_kill:
                    await trigger.on_kill()
                raise
            finally:
                await trigger.cleanup()
        except (Exception, SystemExit) as error:
            print(end="\r")  # End any unfinished line.
            return values.encode({"error": log_failure("The trigger failed", error).with_location})


class _TriggerLogStream(io.TextIOBase):
    """A stream that sends what is written to the log of the trigger that writes it."""

    encoding = "utf-8"

    def __init__(self, send: Callable[[TriggerOutput], None]) -> None:
        self._send = send

    def write(self, text: str) -> int:
        if job_id := _current_job.get(None):
            self._send(TriggerOutput(job_id, text.encode(errors="backslashreplace")))
        return len(text)


def watcher_trigger_finder(context: ParseContext, dag_id: str) -> TriggerFinder:
    """Execute the DAG file, and return a function that finds a watcher's trigger or raises the file's error."""
    try:
        watchers, file_error = trigger_watchers(find_dag(context, dag_id)), None
    except (Exception, SystemExit) as error:
        watchers, file_error = {}, error

    def find_trigger(wanted: WatcherSpec) -> BaseTrigger:
        if wanted in watchers:
            return watchers[wanted].trigger
        # An argument such as the current time gives another spec each time the file runs.
        for spec, watcher in watchers.items():
            if (spec.asset, spec.name) == (wanted.asset, wanted.name):
                return watcher.trigger
        raise file_error or LookupError(f"DAG {dag_id!r} no longer has the watcher {wanted.name!r}.")

    return find_trigger


async def _run_watcher(watcher: WatcherSpec, find_trigger: TriggerFinder) -> NoReturn:
    """Emit an asset event for each event of the watcher's trigger or polled source."""
    if watcher.source:
        from windward.runner.asset_polling import poll  # Its libraries are too heavy for every fork server.

        await poll(watcher, watcher.source)
    original = find_trigger(watcher)
    while True:
        trigger = _rebuild_watcher_trigger(original)
        events = watcher_events(trigger)
        try:
            async for event in events:
                extra = {"from_trigger": True, "payload": _checked_event(trigger, event).payload}
                encoded = json.dumps(extra, default=_as_text).encode()
                # The trigger resumes only after the event is stored, so it can then safely acknowledge its message.
                runtime.ask(EmitAssetEvent(watcher.asset.uri, watcher.asset.name, encoded))
                await asyncio.sleep(0)  # A stop must get through to a trigger that never awaits.
        finally:
            await events.aclose()
            await trigger.cleanup()
        await asyncio.sleep(PAUSE_SECONDS)


def _rebuild_watcher_trigger(original: BaseTrigger) -> BaseTrigger:
    """Return a new trigger from a watcher's. One such as `MessageQueueTrigger` serializes as another class."""
    classpath, arguments = original.serialize()
    trigger_class = type(original)
    # Its own class is not imported by name, since it may be in the DAG file.
    if classpath.rpartition(".")[2] not in {base.__name__ for base in trigger_class.__mro__}:
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            trigger_class = import_stored_name(classpath)
    return trigger_class(**arguments)


def _deserialize_trigger(job: RunTrigger) -> BaseTrigger:
    state = values.decode(job.resume_state)
    if "error" in state:
        raise RuntimeError(state["error"])
    try:
        trigger_class = import_stored_name(state["trigger"])
    except (ImportError, AttributeError, ValueError) as error:
        error.add_note(f"serialize() must give a path by which its class can be imported, not {state['trigger']!r}.")
        raise
    trigger: BaseTrigger = trigger_class(**state["arguments"])
    trigger.task_instance, trigger.trigger_id = TaskInstance(job.task, DagRun(job.run)), job.id
    return trigger


def _checked_event(trigger: BaseTrigger, event: object) -> TriggerEvent:
    if not isinstance(event, TriggerEvent):
        raise TypeError(f"{type(trigger).__name__} yielded a {type(event).__name__}. Wrap it in TriggerEvent().")
    return event


def _as_text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.isoformat() if isinstance(value, date) else str(value)
