"""A simple implementation of the trigger rules, which shares no code with the engine."""

from collections import defaultdict

from windward.model.loops import Position

from system.chaos.random_dags import LOOP, tasks_in_loop
from system.chaos.snapshot import why

PASSED, FAILED = {"success", "skipped"}, {"failed", "upstream_failed"}
TERMINAL = PASSED | FAILED | {"removed"}

_RULES = {
    "all_success": lambda states: states <= {"success"},
    "all_failed": lambda states: states <= FAILED,
    "all_skipped": lambda states: states <= {"skipped"},
    "all_done": lambda states: states <= TERMINAL,
    "all_done_setup_success": lambda states: states <= TERMINAL,
    "all_done_min_one_success": lambda states: states <= TERMINAL - {"skipped"} and "success" in states,
    "one_success": lambda states: "success" in states,
    "one_failed": lambda states: bool(states & FAILED),
    "one_done": lambda states: bool(states & {"success", "failed"}),
    "none_failed": lambda states: states <= PASSED,
    "none_failed_min_one_success": lambda states: states <= PASSED and "success" in states,
    "none_skipped": lambda states: states <= TERMINAL - {"skipped"},
    "always": lambda _: True,
}


def allows(rule, states):
    """Return whether the rule lets a task run, given the set of its upstream states."""
    return not states or _RULES[rule](states)


def could_allow(rule, states):
    """Return whether the rule can still let the task run, once its unfinished upstream tasks have ended."""
    over = states & TERMINAL
    return allows(rule, states) or (over != states and any(allows(rule, over | {end}) for end in PASSED | FAILED))


def upstream_states(stored, graph, task):
    """Return the set of states of the task instances that are upstream of one."""
    specs = {spec.task_id: spec for spec in graph.tasks}
    spec, states = specs[task.task_id], set()
    iteration, map_index = Position.of(task.map_index)
    in_loop = tasks_in_loop(graph)
    for name in spec.upstream:
        members = stored.instances[task.run, name]
        if name in in_loop and members:  # A task sees its own iteration, and from outside the loop the latest.
            found = iterations(stored, task.run, name)
            members = found[iteration or max(found)]
        if spec.group not in (None, LOOP) and spec.group == specs[name].group and map_index >= 0:
            members = [other for other in members if Position.of(other.map_index).map_index in (-1, map_index)]
        states |= {other.state for other in members}
    return states - {"removed"}


def iterations(stored, run, task_id):
    """Return the instances of a task in a loop by iteration, without the iterations that a clear has removed."""
    found = defaultdict(list)
    for task in stored.instances[run, task_id]:
        if why(task) != "iteration_removed":
            found[Position.of(task.map_index).iteration].append(task)
    return dict(found)
