"""Find how DAGs start each other, by asset updates and triggers, and note what their files do not show."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any, NamedTuple

from msgspec.structs import replace

from windward.engine import trigger_rules
from windward.engine.graph import Graph, reachable
from windward.engine.state import StateCounts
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

#: Stands for a value that only a running task has.
UNKNOWN: Any = object()
_TRIGGER_FIELDS = ("trigger_dag_id", "trigger_run_id", "logical_date", "execution_date", "run_after", "reset_dag_run")
#: A template that is just one date of the run, and the field of `Run` that each such name means.
_DATE_TEMPLATE = re.compile(r"\{\{\s*(?:dag_run\.)?(\w+)\s*(\|\s*ds\s*)?\}\}")
_DATE_FIELDS = {
    **dict.fromkeys(("logical_date", "execution_date", "ts", "ds"), "logical_date"),
    "data_interval_start": "interval_start",
    "data_interval_end": "interval_end",
    "run_after": "run_after",
}


class NoteKind(StrEnum):
    """The heading under which a note is printed."""

    ASSUMED = "Assumed"
    UNKNOWN = "Not known"
    NO_RUN = "No run"
    CYCLE = "Cycle"
    LEFT_OUT = "Left out"


class Note(NamedTuple):
    """Something that a simulation assumed, could not know or left out."""

    kind: NoteKind
    text: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"


class Notes:
    """Collects notes by DAG, without duplicates."""

    def __init__(self) -> None:
        self._notes: dict[tuple[str, Note], None] = {}

    def add(self, dag_id: str, kind: NoteKind, text: str) -> None:
        self._notes[dag_id, Note(kind, text)] = None

    def about(self, dag_ids: set[str]) -> list[Note]:
        """Return the notes on those DAGs, grouped by kind."""
        notes = dict.fromkeys(note for dag_id, note in self._notes if dag_id in dag_ids)
        return sorted(notes, key=lambda note: list(NoteKind).index(note.kind))


class Cause(NamedTuple):
    """A task of one simulated run that leads to another run."""

    by: "SimulatedRun"
    task_id: str
    #: The asset that the task updated, or None if the task triggered the run.
    uri: str | None = None


@dataclass(eq=False)
class SimulatedRun:
    """A run, the time at which it starts, and what caused it."""

    at: datetime
    run: Run
    #: Empty for a scheduled run.
    causes: tuple[Cause, ...] = ()
    #: The longest chain of DAGs that started each other at this time, ending in its own.
    chain: tuple[str, ...] = ()
    #: True if it is an earlier run that a trigger has cleared.
    again: bool = False


class TriggerTask(NamedTuple):
    """One instance of a TriggerDagRunOperator. Its dates and its run id are as written, and may be templates."""

    task: TaskSpec
    dag_id: str
    logical_date: Any
    run_after: Any
    run_id: Any
    reset_dag_run: bool


@dataclass
class DagOutputs:
    """What a run of a DAG does to other DAGs if all its tasks succeed."""

    updates: list[tuple[TaskSpec, AssetSpec]] = field(default_factory=list)
    triggers: list[TriggerTask] = field(default_factory=list)


class LinkedDags:
    """The DAGs of a simulation, and which of them can start which."""

    def __init__(self, definitions: Mapping[str, DAG], notes: Notes) -> None:
        self.definitions = definitions
        serialized = {dag_id: serialize_dag(definitions[dag_id]) for dag_id in sorted(definitions)}
        self.dags: dict[str, Dag] = {}
        #: For each asset key, the DAGs whose schedule names it.
        self.consumers: dict[str, set[str]] = defaultdict(set)
        for dag_id, dag in serialized.items():
            spec = replace(dag.spec, params={})  # Params cannot be checked, since a trigger's conf is not known.
            self.dags[dag_id] = Dag(dag_id=dag_id, path="", spec=spec, graph="", dialect_reason="", paused=False)
            for key in expression_keys(spec.timing.assets):
                self.consumers[key].add(dag_id)
        declared = {key: use.asset for dag in self.dags.values() for use in dag.spec.assets for key in use.asset.keys}
        self.outputs = {
            dag_id: _find_outputs(definitions[dag_id], dag.graph, declared, notes) for dag_id, dag in serialized.items()
        }
        self._children: dict[str, set[str]] = {}
        self._parents: dict[str, set[str]] = defaultdict(set)
        updated_keys = set()
        for dag_id, outputs in self.outputs.items():
            keys = {key for _, asset in outputs.updates for key in asset.keys}
            updated_keys |= keys
            children = {trigger.dag_id for trigger in outputs.triggers if trigger.dag_id in self.dags}
            self._children[dag_id] = children.union(*(self.consumers.get(key, ()) for key in keys))
            for child in self._children[dag_id]:
                self._parents[child].add(dag_id)
        for record in self.dags.values():
            _note_condition(record, updated_keys, notes)

    def related_to(self, dag_ids: Iterable[str]) -> set[str]:
        """Return the DAGs, all that they can start, and all that can start any of those."""
        downstream = {*dag_ids, *reachable(dag_ids, self._children)}
        return downstream | reachable(downstream, self._parents)


def trigger_command(trigger: TriggerTask, source: Run, notes: Notes) -> TriggerDagRun:
    """Return the command that a TriggerDagRunOperator in `source` would send, with simple date templates filled in.

    Its logical date is None also where the operator would use the current time.
    """

    def note_unknown(argument: str, instead: str) -> None:
        text = f"the {argument} that {source.dag_id}.{trigger.task.task_id} gives {trigger.dag_id}. {instead}"
        notes.add(source.dag_id, NoteKind.UNKNOWN, text)

    def resolve_date(argument: str, value: Any) -> datetime | None:
        if value is NOTSET or not value:
            return None
        date: datetime | None = _render_date(value, source) if _is_templated(value) else dates.to_stdlib_utc(value)
        if not date:
            note_unknown(argument, "The time of the trigger is shown.")
        return date

    run_id = trigger.run_id
    if _is_templated(run_id):
        note_unknown("run id", "The usual one is shown.")
        run_id = None
    return TriggerDagRun(
        dag_id=trigger.dag_id,
        run_id=str(run_id) if run_id else None,
        logical_date=resolve_date("logical date", trigger.logical_date),
        run_after=resolve_date("run_after", trigger.run_after),
        keep_microseconds=True,
        launch=trigger.task.task_id,
    )


def defaults_to_now(trigger: TriggerTask, source: Run) -> bool:
    """Return whether a triggered run that is given no logical date gets the current time, rather than none."""
    if trigger.logical_date is None and not source.dialect.rules.always_has_logical_date:
        return False
    return not (trigger.run_after and trigger.logical_date in (NOTSET, None))


def _find_outputs(dag: DAG, spec: GraphSpec, declared: Mapping[str, AssetSpec], notes: Notes) -> DagOutputs:
    """Return a DAG's asset updates and triggers. `declared` has all assets of the folder, by key."""
    outputs = DagOutputs()
    # The number of instances of each mapped task, or None if it depends on a result.
    counts = {
        task_id: None if any(length_sources(length)) else evaluate_length(length, {})
        for task_id, length in Graph(spec).lengths.items()
    }
    for task_spec in _tasks_that_run(spec, counts):
        task = dag.task_dict[task_spec.task_id]
        updated = list(_updated_assets(task, declared, notes))
        outputs.updates += [(task_spec, asset) for asset in updated]
        triggers = []
        if issubclass(task.operator_class, TriggerDagRunOperator):
            triggers = list(_triggers(task_spec, task, counts.get(task.task_id, 1), notes))
        outputs.triggers += triggers
        if updated or triggers:
            for branch in sorted(other.task_id for other in task.get_flat_relatives(True) if _is_branch(other)):
                text = f"whether {dag.dag_id}.{branch} skips {task.task_id}. It is shown as if it never did."
                notes.add(dag.dag_id, NoteKind.UNKNOWN, text)
    return outputs


def _tasks_that_run(spec: GraphSpec, counts: Mapping[str, int | None]) -> Iterator[TaskSpec]:
    """Yield the tasks that run if none fails. Those that run only after a failure, and what follows, are skipped."""
    states: dict[str, TaskState] = {}
    for task in spec.tasks:
        upstream = StateCounts.of(states[task_id] for task_id in task.upstream)
        decision = trigger_rules.evaluate_rule(task.trigger_rule, upstream)
        if decision is trigger_rules.RUN and counts.get(task.task_id) != 0:
            states[task.task_id] = TaskState.SUCCESS
            yield task
        else:
            states[task.task_id] = TaskState.SKIPPED


def _updated_assets(task: BaseOperator, declared: Mapping[str, AssetSpec], notes: Notes) -> Iterator[AssetSpec]:
    for outlet in task.outlets:
        if isinstance(outlet, AssetAlias):
            text = f"which datasets {task.dag_id}.{task.task_id} updates through the alias {outlet.name!r}."
            notes.add(task.dag_id, NoteKind.UNKNOWN, text)
        elif isinstance(outlet, Asset):
            yield outlet.spec
        elif isinstance(outlet, AssetRef):
            name = outlet.key.partition(":")[2]
            yield declared.get(outlet.key) or AssetSpec(name, name)


def _triggers(spec: TaskSpec, task: BaseOperator, count: int | None, notes: Notes) -> Iterator[TriggerTask]:
    name = f"{task.dag_id}.{task.task_id}"
    if count is None:
        notes.add(task.dag_id, NoteKind.UNKNOWN, f"how many instances {name} has. One is shown.")
    for arguments in itertools.islice(itertools.cycle(_trigger_arguments(task, count)), count or 1):
        target = arguments.get("trigger_dag_id", UNKNOWN)
        if _is_templated(target):
            how = f"is the template {target!r}" if isinstance(target, str) else "is set as it runs"
            text = f"which DAG {name} triggers, since its id {how}. No run is shown."
            notes.add(task.dag_id, NoteKind.UNKNOWN, text)
            continue
        yield TriggerTask(
            task=spec,
            dag_id=str.__str__(target) if isinstance(target, str) else str(target),  # An enum member gives its value.
            logical_date=arguments.get("execution_date") or arguments.get("logical_date", NOTSET),
            run_after=arguments.get("run_after"),
            run_id=arguments.get("trigger_run_id"),
            reset_dag_run=bool(arguments.get("reset_dag_run")),
        )


def _trigger_arguments(task: BaseOperator, count: int | None) -> Iterator[Mapping[str, Any]]:
    """Yield the arguments of each instance of a task, or one set for all where they cannot be told apart."""
    if not isinstance(task, MappedOperator):
        yield {name: getattr(task, name) for name in _TRIGGER_FIELDS if hasattr(task, name)}
        return
    shared, mapped = {**task.default_args, **task.partial_kwargs}, task.expansion.given
    if isinstance(task.expansion, ProductExpandInput):
        choices = [[UNKNOWN] if isinstance(values, XComArg) else list(values) for values in mapped.values()]
        for combination in itertools.product(*choices):
            yield shared | dict(zip(mapped, combination, strict=True))
    elif count is None:
        yield shared
    else:
        for kwargs in mapped:
            yield shared | kwargs if isinstance(kwargs, dict) else shared


def _is_branch(task: BaseOperator) -> bool:
    return issubclass(task.operator_class, SkipMixin) and not issubclass(task.operator_class, BaseSensorOperator)


def _is_templated(value: object) -> bool:
    if isinstance(value, str):
        return "{{" in value or "{%" in value
    return value is UNKNOWN or isinstance(value, XComArg)


def _render_date(template: object, source: Run) -> datetime | None:
    """Return the date for a template such as `{{ ds }}`, or None for any other."""
    match = _DATE_TEMPLATE.fullmatch(template.strip()) if isinstance(template, str) else None
    date = getattr(source, _DATE_FIELDS[match[1]]) if match and match[1] in _DATE_FIELDS else None
    if not match or not date:
        return None
    rendered: datetime = dates.to_stdlib_utc(date.date().isoformat() if match[1] == "ds" or match[2] else date)
    return rendered


def _note_condition(dag: Dag, updated_keys: set[str], notes: Notes) -> None:
    """Note the parts of a DAG's asset condition that a simulation cannot evaluate."""
    dag_id = dag.dag_id
    for event_filter in dag.spec.timing.event_filters:
        used = [f"{name}()" for name in ("after_run", "changed", "checked") if getattr(event_filter, name)]
        if used:
            text = f"every update of {event_filter.uri} passes {' and '.join(used)} for {dag_id}."
            notes.add(dag_id, NoteKind.ASSUMED, text)
    watched = {key for watcher in dag.spec.watchers for key in watcher.asset.keys}
    for key in dict.fromkeys(expression_keys(dag.spec.timing.assets)):
        name = key.partition(":")[2]
        if key in watched:
            notes.add(dag_id, NoteKind.UNKNOWN, f"when {name} is updated from outside, which {dag_id} watches for.")
        elif key not in updated_keys:
            text = f"when {name} is updated. {dag_id} waits for it, and no task here has it as an outlet that runs."
            notes.add(dag_id, NoteKind.UNKNOWN, text)
