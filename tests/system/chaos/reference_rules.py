"""A simple implementation of the trigger rules, which shares no code with the engine."""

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
    for name in spec.upstream:
        by_index = spec.group and spec.group == specs[name].group and task.map_index >= 0
        members = stored.instances[task.run, name]
        states |= {other.state for other in members if not by_index or other.map_index in (-1, task.map_index)}
    return states - {"removed"}
