"""The DAGs of a simulation, and which of them can start which."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from windward.model.assets import keys_of
from windward.model.records import Dag
from windward.sdk.dag import DAG
from windward.sdk.describing import describe
from windward.testing.simulation.effects import effects_of
from windward.testing.simulation.notes import Kind, Notes


class World:
    def __init__(self, dags: Mapping[str, DAG], notes: Notes) -> None:
        self.objects = dags
        described = {dag_id: describe(dags[dag_id]) for dag_id in sorted(dags)}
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
            for key in dict.fromkeys(keys_of(dag.spec.timing.assets)):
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
            notes.add(dag_id, Kind.ASSUMED, f"every update of {gate.uri} passes {tests} for {dag_id}.")
    for key in dict.fromkeys(keys_of(dag.spec.timing.assets)):
        name = key.partition(":")[2]
        if key in watched:
            notes.add(dag_id, Kind.UNKNOWN, f"when {name} is updated from outside, which {dag_id} watches for.")
        elif key not in updated:
            notes.add(
                dag_id,
                Kind.UNKNOWN,
                f"when {name} is updated. {dag_id} waits for it, and no task here has it as an outlet that runs.",
            )
