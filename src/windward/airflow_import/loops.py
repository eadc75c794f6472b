"""Compare the loops of an imported run with those of its DAG, and give a finished run the loops that it had."""

from collections.abc import Sequence

from msgspec.structs import replace

from windward.airflow_import.airflow_db import GATE_OPERATOR, Row
from windward.engine.graph import Graph
from windward.model.loops import Position
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import UNMAPPED, TaskInstance
from windward.model.spec import GraphSpec, GroupSpec, LoopSpec
from windward.model.states import TaskState


def has_same_loops(graph: Graph, rows: Sequence[Row]) -> bool:
    """Return whether the tasks that are in loops in these rows are those that the graph has in loops."""
    looped = [row for row in rows if Position.of(row.map_index).iteration]
    mapped = {row.task_id for row in looped if Position.of(row.map_index).map_index != UNMAPPED}
    expected = graph.gates.keys() if looped else graph.gates.keys() & {row.task_id for row in rows}
    return {row.task_id for row in looped} == expected and mapped <= graph.lengths.keys()


def with_loops_of(spec: GraphSpec, rows: Sequence[Row]) -> GraphSpec:
    """Return a graph with the loops of these rows instead of its own. It must have all of their tasks."""
    gates = {row.task_id for row in rows if row.operator == GATE_OPERATOR}
    looped = {row.task_id for row in rows if Position.of(row.map_index).iteration}
    groups = {group.group_id: replace(group, loop=None) for group in spec.groups}
    if not gates:
        return replace(spec, groups=tuple(groups.values()))
    count = max(Position.of(row.map_index).iteration for row in rows)
    graph, tasks = Graph(spec), []
    for task in spec.tasks:
        if task.task_id in looped:
            # The ids of a loop's tasks usually start with that of its group.
            gate = max(sorted(gates), key=lambda gate: task.task_id.startswith(f"{gate.rpartition('.')[0]}."))
            loop = gate.rpartition(".")[0] or f"{gate} loop"
            groups[loop] = GroupSpec(group_id=loop, label=loop, loop=LoopSpec(gate, count))
            tasks.append(replace(task, group=loop, map_length=0 if task.task_id in graph.lengths else None))
        else:
            tasks.append(task)
    loops = {group_id for group_id, group in groups.items() if group.loop}
    tasks = [task if task.task_id in looped or task.group not in loops else replace(task, group=None) for task in tasks]
    others = [replace(group, parent=None) if group.parent in loops else group for group in groups.values()]
    return replace(spec, tasks=tuple(tasks), groups=tuple(others))


def infer_gate_reasons(graph: Graph, tasks: Sequence[TaskInstance]) -> None:
    """Record for each gate that succeeded whether it continued or ended its loop."""
    gates = {
        (task.task_id, Position.of(task.map_index).iteration): task for task in tasks if task.task_id in graph.loops
    }
    for (task_id, iteration), gate in gates.items():
        if gate.state is TaskState.SUCCESS:
            continued = (task_id, iteration + 1) in gates
            gate.reason = Reason(ReasonCode.LOOP_CONTINUED if continued else ReasonCode.LOOP_ENDED)
