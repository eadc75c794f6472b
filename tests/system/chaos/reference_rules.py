"""When a task may run, said again in the plainest way and with none of the engine's code."""

GOOD, BAD = {"success", "skipped"}, {"failed", "upstream_failed"}
FINAL = GOOD | BAD | {"removed"}

_RULES = {
    "all_success": lambda states: states <= {"success"},
    "all_failed": lambda states: states <= BAD,
    "all_skipped": lambda states: states <= {"skipped"},
    "all_done": lambda states: states <= FINAL,
    "all_done_setup_success": lambda states: states <= FINAL,
    "all_done_min_one_success": lambda states: states <= FINAL - {"skipped"} and "success" in states,
    "one_success": lambda states: "success" in states,
    "one_failed": lambda states: bool(states & BAD),
    "one_done": lambda states: bool(states & {"success", "failed"}),
    "none_failed": lambda states: states <= GOOD,
    "none_failed_min_one_success": lambda states: states <= GOOD and "success" in states,
    "none_skipped": lambda states: states <= FINAL - {"skipped"},
    "always": lambda _: True,
}


def allows(rule, states):
    return not states or _RULES[rule](states)


def could_allow(rule, states):
    """However those that are not over may end."""
    over = states & FINAL
    return allows(rule, states) or (over != states and any(allows(rule, over | {end}) for end in GOOD | BAD))


def upstream_states(stored, graph, task):
    specs = {each.task_id: each for each in graph.tasks}
    spec, states = specs[task.task_id], set()
    for name in spec.upstream:
        by_index = spec.group and spec.group == specs[name].group and task.map_index >= 0
        members = stored.families[task.run, name]
        states |= {each.state for each in members if not by_index or each.map_index in (-1, task.map_index)}
    return states - {"removed"}
