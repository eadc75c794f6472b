"""The two jobs about plugins: inspect one source of them, and call their listeners for the event stream."""

import inspect
import os
import sys
import time
from typing import Any

from msgspec.structs import replace

from windward.compat.unsupported import Session
from windward.model import events
from windward.model.plugins import PluginInfo, PluginReport
from windward.model.reasons import Failure, ReasonCode
from windward.model.spec import AssetUse
from windward.model.states import RunState, TaskState
from windward.protocol.jobs import RunInfo, SetTimeout, TaskInfo
from windward.protocol.task_api import EventInfo, NextEvent
from windward.runner import listeners
from windward.runner.callbacks import run_message
from windward.runner.channel import Reporter
from windward.runner.failures import failure_from_exception
from windward.runner.preload import ImportOrder
from windward.sdk import parse_context, plugins, runtime
from windward.sdk.assets import Asset, AssetAlias
from windward.sdk.execution.asset_events import AssetEvent
from windward.sdk.execution.context import Context
from windward.sdk.execution.context_builder import build_context
from windward.sdk.execution.task_instance import TaskInstance
from windward.sdk.listeners import get_listener_manager
from windward.sdk.menu_links import read_menu_links
from windward.sdk.stored_dag import StoredDagRun

#: The pause between two requests grows while there is no event.
MIN_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.01, 0.5

_RUN_HOOKS = {state: f"on_dag_run_{state}" for state in (RunState.RUNNING, RunState.SUCCESS, RunState.FAILED)}


class Job:
    """The `component` that `on_starting` and `before_stopping` get in the process that listens to the scheduler."""

    job_type = "SchedulerJob"


def inspect_source(location: str) -> PluginReport:
    """Load one source of plugins, and describe what it has added."""
    order = ImportOrder()
    sys.addaudithook(order.on_audit_event)
    source = plugins.load(location)
    hooks = get_listener_manager().implemented_hooks()
    has_task_hooks = any(hook.startswith(("on_task_instance", "on_starting", "before_stopping")) for hook in hooks)
    return PluginReport(
        plugins=[_describe(plugin) for plugin in source.plugins],
        hooks=hooks,
        is_for_tasks=has_task_hooks or any(map(_has_task_parts, source.plugins)),
        error=_as_one_failure(source.errors),
        libraries=_libraries_of(location, source, order),
        keeps_import_settings=order.keeps_import_settings([str(runtime.settings().plugins_folder)]),
    )


def run_listeners(locations: list[str], reporter: Reporter) -> None:
    """Call the listeners for each event that the server has, until it says to stop."""
    listeners.load_plugins(reporter, locations)
    with listeners.component_running(reporter, Job()):
        handled, pause = None, MIN_PAUSE_SECONDS
        while True:
            reporter.tell(SetTimeout(None))
            reply = runtime.ask(NextEvent(handled))
            if reply.stop:
                return
            if reply.event:
                notify_of_event(reporter, reply.event)
                handled, pause = reply.event.id, MIN_PAUSE_SECONDS
            else:
                # Do not wait for a reply instead: the listeners' threads and subprocesses share the socket.
                time.sleep(pause)
                pause = min(1.2 * pause, MAX_PAUSE_SECONDS)


def notify_of_event(reporter: Reporter, event: EventInfo) -> None:
    """Call the listeners for one event of the stream."""
    match event.change:
        case events.RunChanged() | events.TaskEndedOutside() as change if event.run:
            context = parse_context.ParseContext("", event.run.dialect, target=(event.run.dag_id, ""))
            with parse_context.parsing(context):
                if isinstance(change, events.RunChanged):
                    _notify_of_run(reporter, change, event.run)
                else:
                    _notify_of_task(reporter, change, event.run)
        case events.AssetDeclared(use):
            listeners.notify(reporter, "on_asset_created", asset=_asset(use))
            listeners.notify(reporter, "on_dataset_created", dataset=_asset(use))
        case events.AssetAliasDeclared(name):
            listeners.notify(reporter, "on_asset_alias_created", asset_alias=AssetAlias(name))
            listeners.notify(reporter, "on_dataset_alias_created", dataset_alias=AssetAlias(name))
        case events.AssetEventStored(use=use) if event.asset_event:
            asset_event = AssetEvent(event.asset_event)
            if use:
                asset_event.asset = asset_event.dataset = _asset(use)
            listeners.notify(reporter, "on_asset_changed", asset=asset_event.asset)
            listeners.notify(reporter, "on_dataset_changed", dataset=asset_event.asset)
            listeners.notify(reporter, "on_asset_event_emitted", asset_event=asset_event)
        case events.ParseFailed(path=path, failure=failure, is_new=is_new):
            hook = "on_new_dag_import_error" if is_new else "on_existing_dag_import_error"
            listeners.notify(reporter, hook, filename=path, stacktrace=_as_traceback(failure))


def _notify_of_run(reporter: Reporter, change: events.RunChanged, run: RunInfo) -> None:
    if change.state is RunState.RUNNING:
        message = "" if run.dialect.rules.legacy_context else "started"
    elif change.reason and change.reason.code is ReasonCode.MARKED:
        message = f"it was marked {change.state}"
    else:
        message = run_message(change.state is RunState.SUCCESS, change.reason)
    listeners.notify(reporter, _RUN_HOOKS[change.state], dag_run=StoredDagRun(run), msg=message)


def _notify_of_task(reporter: Reporter, change: events.TaskEndedOutside, run: RunInfo) -> None:
    info, dag_run = TaskInfo(**{name: getattr(change, name) for name in events.TASK_FIELDS}), StoredDagRun(run)
    task = dag_run.dag.task_dict.get(change.task_id) if dag_run.dag else None
    ti = TaskInstance(info, dag_run, task)
    ti.context = build_context(ti, None) if task else Context(dag_run=dag_run, ti=ti)
    listeners.notify(
        reporter,
        listeners.HOOK_FOR_STATE[change.state],
        previous_state=None if change.was_marked else TaskState.RUNNING,
        task_instance=ti,
        error=change.failure and str(change.failure),
        session=Session(),
    )


def _asset(use: AssetUse) -> Asset:
    return Asset(use.asset.name, use.asset.uri, group=use.group, extra=use.extra)


def _as_traceback(failure: Failure) -> str:
    lines = ["Traceback (most recent call last):"] if failure.frames else []
    for frame in reversed(failure.frames):
        lines += [f'  File "{frame.path}", line {frame.line}, in {frame.function}', f"    {frame.source}"]
    return "\n".join([*lines, f"{failure}\n"])


def _libraries_of(location: str, source: plugins.LoadedSource, order: ImportOrder) -> list[str]:
    """Return the libraries that a fork server may preload for a source that has been loaded."""
    if source.errors:
        return []
    if location.endswith(".py"):
        return order.libraries_of_file(os.path.join(runtime.settings().plugins_folder, location))
    if any(getattr(plugin, part, None) for plugin in source.plugins for part in plugins.SKIPPED_PARTS):
        return []  # A fork server would not give the package placeholders for its views' web frameworks.
    # The entry point's module may import the plugin only when it is asked for it, as Cosmos's does.
    return order.preloadable([location.partition(":")[0], *(plugin.__module__ for plugin in source.plugins)])


def _as_one_failure(errors: list[BaseException]) -> Failure | None:
    if not errors:
        return None
    first, *others = map(failure_from_exception, errors)
    return replace(first, fix=" Also: ".join([first.fix, *(other.with_location for other in others)]).strip())


def _describe(plugin: type[plugins.AirflowPlugin]) -> PluginInfo:
    parts = {part: [_name_of(item) for item in getattr(plugin, part, None) or ()] for part in plugins.PARTS}
    skipped = plugins.skipped_notices(plugin)
    for listener in plugin.listeners:
        skipped += get_listener_manager().unknown_hooks(listener)
    menu_links, _ = read_menu_links(plugin)
    parts["menu_links"] = [link.name for link in menu_links]
    present = {part: names for part, names in parts.items() if names}
    return PluginInfo(name=str(plugin.name), parts=present, skipped=skipped, menu_links=menu_links)


def _name_of(item: Any) -> str:
    return str(getattr(item, "__name__", type(item).__name__))


def _has_task_parts(plugin: type[plugins.AirflowPlugin]) -> bool:
    has_on_load = inspect.getattr_static(plugin, "on_load") is not vars(plugins.AirflowPlugin)["on_load"]
    return has_on_load or any(getattr(plugin, part, None) for part in plugins.TASK_PARTS)
