"""What a run of a DAG does to other DAGs if all its tasks succeed, as far as its file shows that."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from windward.engine import rules
from windward.engine.graph import Graph
from windward.model.assets import AssetSpec
from windward.model.lengths import evaluate, sources_of
from windward.model.spec import GraphSpec, TaskSpec
from windward.model.states import TaskState
from windward.operators.trigger_dagrun import TriggerDagRunOperator
from windward.sdk.assets import Asset, AssetAlias, AssetRef
from windward.sdk.authoring import NOTSET
from windward.sdk.dag import DAG
from windward.sdk.expansion import EveryCombination
from windward.sdk.mapping import MappedOperator
from windward.sdk.operator import BaseOperator
from windward.sdk.sensors import BaseSensorOperator
from windward.sdk.skipping import SkipMixin
from windward.sdk.xcom_arg import XComArg
from windward.testing.simulation.notes import Kind, Notes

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
class Effects:
    updates: list[Update] = field(default_factory=list)
    starts: list[Start] = field(default_factory=list)


def effects_of(dag: DAG, spec: GraphSpec, declared: Mapping[str, AssetSpec], notes: Notes) -> Effects:
    """`declared` has the folder's assets by key."""
    effects, lengths = Effects(), Graph(spec).lengths
    counts = {name: None if any(sources_of(length)) else evaluate(length, {}) for name, length in lengths.items()}
    for each in _tasks_that_run(spec, counts):
        task, name = dag.task_dict[each.task_id], f"{dag.dag_id}.{each.task_id}"
        before = len(effects.updates), len(effects.starts)
        for outlet in task.outlets:
            if isinstance(outlet, AssetAlias):
                notes.add(dag.dag_id, Kind.UNKNOWN, f"which datasets {name} updates through the alias {outlet.name!r}.")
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
                notes.add(dag.dag_id, Kind.UNKNOWN, text)
    return effects


def is_templated(value: object) -> bool:
    return (
        value is UNKNOWN or isinstance(value, XComArg) or (isinstance(value, str) and ("{{" in value or "{%" in value))
    )


def _tasks_that_run(spec: GraphSpec, counts: Mapping[str, int | None]) -> Iterator[TaskSpec]:
    """Where nothing fails, a task that is there for failures is skipped, and so is what follows it."""
    states: dict[str, TaskState] = {}
    for task in spec.tasks:
        verdict = rules.judge(task.trigger_rule, rules.Tally.of(states[name] for name in task.upstream))
        runs = verdict is rules.RUN and counts.get(task.task_id) != 0
        states[task.task_id] = TaskState.SUCCESS if runs else TaskState.SKIPPED
        if runs:
            yield task


def _chooses(task: BaseOperator) -> bool:
    return issubclass(task.operator_class, SkipMixin) and not issubclass(task.operator_class, BaseSensorOperator)


def _starts(spec: TaskSpec, task: BaseOperator, count: int | None, notes: Notes) -> Iterator[Start]:
    name = f"{task.dag_id}.{task.task_id}"
    if count is None:
        notes.add(task.dag_id, Kind.UNKNOWN, f"how many instances {name} has. One is shown.")
    for given in itertools.islice(itertools.cycle(_arguments(task, count)), count or 1):
        if is_templated(target := given.get("trigger_dag_id", UNKNOWN)):
            how = f"is the template {target!r}" if isinstance(target, str) else "is set as it runs"
            notes.add(task.dag_id, Kind.UNKNOWN, f"which DAG {name} triggers, since its id {how}. No run is shown.")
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
    if isinstance(task.expansion, EveryCombination):
        choices = [[UNKNOWN] if isinstance(each, XComArg) else list(each) for each in mapped.values()]
        if count or math.prod(map(len, choices)):
            yield from (shared | dict(zip(mapped, each, strict=True)) for each in itertools.product(*choices))
    else:
        yield from (shared | (each if isinstance(each, dict) else {}) for each in ([{}] if count is None else mapped))
