"""What a run of a DAG does to other DAGs if all its tasks succeed, as far as its file shows that."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from windward.engine import trigger_rules
from windward.engine.graph import Graph
from windward.model.assets import AssetSpec, expression_keys
from windward.model.records import Dag, Run
from windward.model.spec import GraphSpec, TaskSpec, evaluate_length, length_sources
from windward.model.states import TaskState
from windward.operators.standard.trigger_dagrun import TriggerDagRunOperator
from windward.protocol.commands import TriggerDagRun
from windward.sdk import dates
from windward.sdk.assets import Asset, AssetAlias, AssetRef
from windward.sdk.definitions.branching import SkipMixin
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.mapping import MappedOperator, ProductExpandInput
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.definitions.sensors import BaseSensorOperator
from windward.sdk.definitions.xcom_arg import XComArg
from windward.sdk.parse_context import NOTSET
from windward.sdk.serialization import serialize_dag
from windward.testing.simulate.results import NoteKind, Notes

#: Stands for a value that only a running task has.
UNKNOWN: Any = object()

_ARGUMENTS = ("trigger_dag_id", "trigger_run_id", "logical_date", "execution_date", "run_after", "reset_dag_run")


@dataclass(frozen=True)
class Update:
    task: TaskSpec
    asset: AssetSpec


@dataclass(frozen=True)
class Start:
    """One instance of a TriggerDagRunOperator. Its dates and its run id are as written, and may be templates."""

    task: TaskSpec
    dag_id: str
    logical_date: Any
    run_after: Any
    run_id: Any
    resets: bool


@dataclass
class DagOutputs:
    updates: list[Update] = field(default_factory=list)
    starts: list[Start] = field(default_factory=list)


def effects_of(dag: DAG, spec: GraphSpec, declared: Mapping[str, AssetSpec], notes: Notes) -> DagOutputs:
    """`declared` has the folder's assets by key."""
    effects, lengths = DagOutputs(), Graph(spec).lengths
    counts = {
        name: None if any(length_sources(length)) else evaluate_length(length, {}) for name, length in lengths.items()
    }
    for each in _tasks_that_run(spec, counts):
        task, name = dag.task_dict[each.task_id], f"{dag.dag_id}.{each.task_id}"
        before = len(effects.updates), len(effects.starts)
        for outlet in task.outlets:
            if isinstance(outlet, AssetAlias):
                notes.add(
                    dag.dag_id, NoteKind.UNKNOWN, f"which datasets {name} updates through the alias {outlet.name!r}."
                )
            elif isinstance(outlet, Asset):
                effects.updates.append(Update(each, outlet.spec))
            elif isinstance(outlet, AssetRef):
                plain = outlet.key.partition(":")[2]
                effects.updates.append(Update(each, declared.get(outlet.key) or AssetSpec(plain, plain)))
        if issubclass(task.operator_class, TriggerDagRunOperator):
            effects.starts += _starts(each, task, counts.get(each.task_id, 1), notes)
        if before != (len(effects.updates), len(effects.starts)):
            for branch in sorted(other.task_id for other in task.get_flat_relatives(True) if _chooses(other)):
                text = f"whether {dag.dag_id}.{branch} skips {each.task_id}. It is shown as if it never did."
                notes.add(dag.dag_id, NoteKind.UNKNOWN, text)
    return effects


def is_templated(value: object) -> bool:
    return (
        value is UNKNOWN or isinstance(value, XComArg) or (isinstance(value, str) and ("{{" in value or "{%" in value))
    )


def _tasks_that_run(spec: GraphSpec, counts: Mapping[str, int | None]) -> Iterator[TaskSpec]:
    """Where nothing fails, a task that is there for failures is skipped, and so is what follows it."""
    states: dict[str, TaskState] = {}
    for task in spec.tasks:
        verdict = trigger_rules.evaluate_rule(
            task.trigger_rule, trigger_rules.StateCounts.of(states[name] for name in task.upstream)
        )
        runs = verdict is trigger_rules.RUN and counts.get(task.task_id) != 0
        states[task.task_id] = TaskState.SUCCESS if runs else TaskState.SKIPPED
        if runs:
            yield task


def _chooses(task: BaseOperator) -> bool:
    return issubclass(task.operator_class, SkipMixin) and not issubclass(task.operator_class, BaseSensorOperator)


def _starts(spec: TaskSpec, task: BaseOperator, count: int | None, notes: Notes) -> Iterator[Start]:
    name = f"{task.dag_id}.{task.task_id}"
    if count is None:
        notes.add(task.dag_id, NoteKind.UNKNOWN, f"how many instances {name} has. One is shown.")
    for given in itertools.islice(itertools.cycle(_arguments(task, count)), count or 1):
        if is_templated(target := given.get("trigger_dag_id", UNKNOWN)):
            how = f"is the template {target!r}" if isinstance(target, str) else "is set as it runs"
            notes.add(task.dag_id, NoteKind.UNKNOWN, f"which DAG {name} triggers, since its id {how}. No run is shown.")
            continue
        date = given.get("execution_date") or given.get("logical_date", NOTSET)
        more = given.get("run_after"), given.get("trigger_run_id"), bool(given.get("reset_dag_run"))
        yield Start(spec, str.__str__(target) if isinstance(target, str) else str(target), date, *more)


def _arguments(task: BaseOperator, count: int | None) -> Iterator[Mapping[str, Any]]:
    """Those of each instance. One set stands for all where they cannot be told apart."""
    if not isinstance(task, MappedOperator):
        yield {name: getattr(task, name) for name in _ARGUMENTS if hasattr(task, name)}
        return
    shared, mapped = {**task.default_args, **task.partial_kwargs}, task.expansion.given
    if isinstance(task.expansion, ProductExpandInput):
        choices = [[UNKNOWN] if isinstance(each, XComArg) else list(each) for each in mapped.values()]
        if count or math.prod(map(len, choices)):
            yield from (shared | dict(zip(mapped, each, strict=True)) for each in itertools.product(*choices))
    else:
        yield from (shared | (each if isinstance(each, dict) else {}) for each in ([{}] if count is None else mapped))


class LinkedDags:
    def __init__(self, dags: Mapping[str, DAG], notes: Notes) -> None:
        self.objects = dags
        described = {dag_id: serialize_dag(dags[dag_id]) for dag_id in sorted(dags)}
        # Without params, since what conf a task would give is not known.
        self.dags = {
            dag_id: Dag(
                dag_id=dag_id, path="", spec=replace(each.spec, params={}), graph="", dialect_reason="", paused=False
            )
            for dag_id, each in described.items()
        }
        declared = {key: use.asset for dag in self.dags.values() for use in dag.spec.assets for key in use.asset.keys}
        self.effects = {name: effects_of(dags[name], each.graph, declared, notes) for name, each in described.items()}
        self.consumers: defaultdict[str, list[str]] = defaultdict(list)
        for dag in self.dags.values():
            for key in dict.fromkeys(expression_keys(dag.spec.timing.assets)):
                self.consumers[key].append(dag.dag_id)
        self._starts = {dag_id: self._started_by(dag_id) for dag_id in self.dags}
        updated = {key for each in self.effects.values() for update in each.updates for key in update.asset.keys}
        for dag in self.dags.values():
            _note_conditions(dag, updated, notes)

    def downstream(self, dag_ids: Iterable[str]) -> set[str]:
        return _reached(dag_ids, self._starts)

    def upstream(self, dag_ids: Iterable[str]) -> set[str]:
        started_by = defaultdict(set)
        for dag_id, others in self._starts.items():
            for other in others:
                started_by[other].add(dag_id)
        return _reached(dag_ids, started_by)

    def _started_by(self, dag_id: str) -> set[str]:
        effects = self.effects[dag_id]
        keys = (key for update in effects.updates for key in update.asset.keys)
        triggered = {start.dag_id for start in effects.starts if start.dag_id in self.dags}
        return triggered | {consumer for key in keys for consumer in self.consumers.get(key, ())}


def _reached(first: Iterable[str], edges: Mapping[str, set[str]]) -> set[str]:
    found, pending = set(first), list(first)
    while pending:
        new = edges.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return found


def _note_conditions(dag: Dag, updated: set[str], notes: Notes) -> None:
    dag_id, watched = dag.dag_id, {key for watcher in dag.spec.watchers for key in watcher.asset.keys}
    for gate in dag.spec.timing.event_filters:
        asked = {"after_run()": gate.after_run, "changed()": gate.changed, "checked()": gate.checked}
        if tests := " and ".join(name for name in asked if asked[name]):
            notes.add(dag_id, NoteKind.ASSUMED, f"every update of {gate.uri} passes {tests} for {dag_id}.")
    for key in dict.fromkeys(expression_keys(dag.spec.timing.assets)):
        name = key.partition(":")[2]
        if key in watched:
            notes.add(dag_id, NoteKind.UNKNOWN, f"when {name} is updated from outside, which {dag_id} watches for.")
        elif key not in updated:
            notes.add(
                dag_id,
                NoteKind.UNKNOWN,
                f"when {name} is updated. {dag_id} waits for it, and no task here has it as an outlet that runs.",
            )


_PLAIN = re.compile(r"\{\{\s*(?:dag_run\.)?(\w+)\s*(\|\s*ds\s*)?\}\}")
_FIELDS = {
    **dict.fromkeys(("logical_date", "execution_date", "ts", "ds"), "logical_date"),
    "data_interval_start": "interval_start",
    "data_interval_end": "interval_end",
    "run_after": "run_after",
}


def order_of(start: Start, source: Run, notes: Notes) -> TriggerDagRun:
    """Its logical date is None where the operator would take the time, too."""

    def unknown(argument: str, instead: str) -> None:
        text = f"the {argument} that {source.dag_id}.{start.task.task_id} gives {start.dag_id}. {instead}"
        notes.add(source.dag_id, NoteKind.UNKNOWN, text)

    def moment(argument: str, given: Any) -> datetime | None:
        if given is NOTSET or not given:
            return None
        if not is_templated(given):
            literal: datetime = dates.to_stdlib_utc(given)
            return literal
        if not (date := _filled_in(given, source)):
            unknown(argument, "The time of the trigger is shown.")
        return date

    if templated := is_templated(start.run_id):
        unknown("run id", "The usual one is shown.")
    return TriggerDagRun(
        dag_id=start.dag_id,
        run_id=str(start.run_id) if start.run_id and not templated else None,
        logical_date=moment("logical date", start.logical_date),
        run_after=moment("run_after", start.run_after),
        keep_microseconds=True,
        launch=start.task.task_id,
    )


def takes_the_time(start: Start, source: Run) -> bool:
    """Whether a run that was given no date gets that of the trigger, or stays without."""
    undated = start.logical_date is None and not source.dialect.rules.always_has_logical_date
    return not undated and not (start.run_after and start.logical_date in (NOTSET, None))


def _filled_in(template: object, source: Run) -> datetime | None:
    found = _PLAIN.fullmatch(template.strip()) if isinstance(template, str) else None
    if not found or found[1] not in _FIELDS or not (date := getattr(source, _FIELDS[found[1]])):
        return None
    filled: datetime = dates.to_stdlib_utc(date.date().isoformat() if found[1] == "ds" or found[2] else date)
    return filled
