"""Appends to the event stream, in the commit that makes each change. It also stores which plugins want the events."""

from collections.abc import Iterator

from msgspec.structs import replace

from windward.engine.clear_and_mark import mark_failure
from windward.engine.state import ActiveInstance
from windward.model import events
from windward.model.assets import alias_key, expression_keys
from windward.model.events import Change, EventKind
from windward.model.ids import digest
from windward.model.records import AssetEvent, Event, Plugin, Run
from windward.model.spec import DagSpec
from windward.model.states import RunState, TaskState
from windward.scheduler.messages import PluginsChanged
from windward.scheduler.state import PluginIndex
from windward.scheduler.step import Step

_RESULTS = (TaskState.SUCCESS, TaskState.FAILED, TaskState.SKIPPED, TaskState.UP_FOR_RETRY)


def on_plugins_changed(step: Step, message: PluginsChanged) -> None:
    """Replace the stored sources of plugins, and their reports."""
    old = {plugin.id: plugin for plugin in step.state.plugins.records}
    plugins = []
    for position, (source, report) in enumerate(message.reports.items()):
        plugin = old.pop(digest(source.location), None)
        if plugin:
            step.changes.update(plugin, position=position, source=source, report=report)
        else:
            plugin = Plugin(id=digest(source.location), position=position, source=source, report=report)
            step.changes.add(plugin)
        plugins.append(plugin)
    for plugin in old.values():
        step.changes.remove(plugin)
    step.state.plugins = PluginIndex(plugins)


def append(step: Step, change: Change) -> None:
    """Append an event, if a consumer wants its kind."""
    if _is_wanted(step, change.kind):
        step.changes.add(Event(id=step.state.counters.next_id(), created_at=step.now, change=change))
        step.actions.has_events = True


def run_started(step: Step, run: Run) -> None:
    """Append that a run has started. It may have ended already, in the same step."""
    if _is_wanted(step, EventKind.RUN):
        append(step, replace(_run_changed(run), state=RunState.RUNNING, reason=None, ended_at=None))


def run_ended(step: Step, run: Run) -> None:
    """Append that a run has ended, unless it has been queued again since."""
    if _is_wanted(step, EventKind.RUN) and run.ended_at:
        append(step, _run_changed(run))


def task_ended_outside(step: Step, task: ActiveInstance, *, was_marked: bool = False) -> None:
    """Append that a task instance has a result, which its own process cannot tell the listeners."""
    if not _is_wanted(step, EventKind.TASK) or task.state not in _RESULTS:
        return
    failure = task.attempt.failure if task.attempt else None
    if was_marked:
        failure = mark_failure(task.state)
    fields = {name: getattr(task.record, name) for name in events.TASK_FIELDS}
    append(step, events.TaskEndedOutside(run=task.record.run, was_marked=was_marked, failure=failure, **fields))


def asset_updated(step: Step, event: AssetEvent, producer: Run | None) -> None:
    """Append that an asset event has been stored."""
    if _is_wanted(step, EventKind.ASSET_EVENT):
        uses = step.state.dags[producer.dag_id].spec.assets if producer else ()
        append(step, events.AssetEventStored(event.id, next((use for use in uses if use.asset.uri == event.uri), None)))


def dag_declared(step: Step, spec: DagSpec) -> None:
    """Append an event for each asset or alias that no stored DAG has declared. Call it before `spec` is stored."""
    if not _is_wanted(step, EventKind.NEW_ASSET):
        return
    index = step.state.plugins
    if index.declared_assets is None:
        index.declared_assets = {key for dag in step.state.dags.values() for key, _ in _declarations(dag.spec)}
    for key, change in _declarations(spec):
        if key not in index.declared_assets:
            index.declared_assets.add(key)
            append(step, change)


def _run_changed(run: Run) -> events.RunChanged:
    return events.RunChanged(run=run.id, reason=run.reason, **{name: getattr(run, name) for name in events.RUN_FIELDS})


def _declarations(spec: DagSpec) -> Iterator[tuple[str, Change]]:
    """Yield the key of each asset and alias of a DAG, with the event that says that it is new."""
    for use in spec.assets:
        yield use.asset.keys[0], events.AssetDeclared(use)
    produced = [alias_key(reference.name) for reference in spec.references if reference.kind == "alias"]
    for key in (*produced, *expression_keys(spec.timing.assets)):
        if key.startswith(alias_key("")):
            yield key, events.AssetAliasDeclared(key.removeprefix(alias_key("")))


def _is_wanted(step: Step, kind: EventKind) -> bool:
    return kind in step.state.plugins.event_kinds
