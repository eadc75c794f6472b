"""Recognise the differences that come from races and bugs in Airflow.

Each is recognised from the DAG's plan and Airflow's result, without any of the engine's code.
"""

from conformance.differential.results import instances_of

SKIPPED, UPSTREAM_FAILED = "skipped", "upstream_failed"
FAILED = {"failed", UPSTREAM_FAILED}

#: By trigger rule and a parent's final state: the state that the task gets at once.
_AT_ONCE = {
    "all_success": {"skipped": SKIPPED, **dict.fromkeys(FAILED, UPSTREAM_FAILED)},
    "all_failed": dict.fromkeys(("success", "skipped"), SKIPPED),
    "all_skipped": dict.fromkeys(("success", *FAILED), SKIPPED),
    "all_done_min_one_success": {"skipped": SKIPPED},
    "none_skipped": {"skipped": SKIPPED},
    "none_failed": dict.fromkeys(FAILED, UPSTREAM_FAILED),
    "none_failed_min_one_success": dict.fromkeys(FAILED, UPSTREAM_FAILED),
}
_NEED_ONE = ("one_success", "one_failed", "one_done", "none_failed_min_one_success", "all_done_min_one_success")


def find(task, dialect, result, ours):
    """Return the known cause of a difference in a task's instances, or None. `result` is Airflow's."""
    theirs = instances_of(task, result)
    if theirs.keys() == ours.keys():
        differing = [index for index in theirs if theirs[index] != ours[index]]
        if all(_is_tie(task, index, result, theirs[index], ours[index]) for index in differing):
            return "a race between a skip and a failure"
    if any(_was_overruled(parent, result) for parent in task.parents):
        return "a race with the branch that skips a parent"
    if _misjudged_in_group(task, dialect, result):
        return "Airflow's bug: the rule is not judged index by index"
    if theirs == {-1: [UPSTREAM_FAILED]} and any(_is_expanded_in_group(source, result) for source in task.sources):
        return "Airflow's bug: it cannot map over a task of a mapped group"
    if dialect == 3 and _missed_by_short_circuit(task, result, ours):
        return "Airflow's bug: a short circuit misses a mapped task"
    if dialect == 3 and _was_unwrapped(task, theirs, ours):
        return "Airflow's bug: a mapped group's results are no list if there is just one"
    return None


def _was_unwrapped(task, theirs, ours):
    """Return whether the only difference is that Airflow passed a single value in place of a list of one."""

    def wrapped(seen):
        return [seen[0], *([*attempt[:3], attempt[3:]] for attempt in seen[1:])]

    from_group = task.reads and task.reads.in_mapped_group and task.reads.group is not task.group
    return bool(from_group) and {index: wrapped(seen) for index, seen in theirs.items()} == ours


def _is_tie(task, index, result, theirs, ours):
    """Return whether one parent would skip the instance and another fail it, so that the first to end decides."""
    causes = _causes(task, index, result)
    first = {verdict for cause in causes if not _comes_after(cause, causes) for verdict in causes[cause]}
    return (
        {theirs[0], ours[0]} == {SKIPPED, UPSTREAM_FAILED}
        and len(theirs) == len(ours) == 1
        and first == {SKIPPED, UPSTREAM_FAILED}
    )


def _causes(task, index, result):
    """Return the tasks whose final state alone decides the instance's state, each with the states that it gives."""
    rule = _AT_ONCE.get(task.rule, {}) if task.role != "teardown" else {}
    causes = {parent: {rule.get(state) for state in _states(task, index, parent, result)} for parent in task.parents}
    for source in task.sources:
        if whole := instances_of(source, result).get(-1):
            causes.setdefault(source, set()).add(_AT_ONCE["all_success"].get(whole[0]))
    return {cause: verdicts - {None} for cause, verdicts in causes.items() if verdicts - {None}}


def _states(task, index, parent, result):
    """Return the states of the parent's instances that the instance depends on."""
    instances = instances_of(parent, result)
    if task.in_mapped_group and parent.group is task.group and index in instances:
        return {instances[index][0]}
    return {seen[0] for seen in instances.values()}


def _comes_after(task, causes):
    """Return whether the task follows one of `causes` in a plain chain, and so cannot end before it."""
    while len(task.parents) == 1 and task.rule != "always":
        [task] = task.parents
        if task in causes and not task.mapped:
            return True
    return False


def _was_overruled(task, result):
    """Return whether a branch skipped a task that may first have been upstream_failed. Its children can see either."""
    return any(_has_succeeded(skipper, result) for skipper in task.skippers) and any(
        seen == [SKIPPED] and any(UPSTREAM_FAILED in verdicts for verdicts in _causes(task, index, result).values())
        for index, seen in instances_of(task, result).items()
    )


def _has_succeeded(task, result):
    return any(seen[0] == "success" for seen in instances_of(task, result).values())


def _is_expanded_in_group(task, result):
    return task.in_mapped_group and -1 not in instances_of(task, result)


def _misjudged_in_group(task, dialect, result):
    """Return whether Airflow evaluated the trigger rule for the whole mapped group, and not for each index."""
    same_group = [parent for parent in task.parents if task.in_mapped_group and parent.group is task.group]
    if task.rule not in _NEED_ONE or not any(_is_expanded_in_group(parent, result) for parent in same_group):
        return False
    if -1 in instances_of(task, result):  # It ended before it was expanded.
        return True
    if task.rule == "none_failed_min_one_success":
        return dialect == 2 and bool(task.sources)
    return dialect == 2 and any(len(_states(task, -1, parent, result)) > 1 for parent in same_group)


def _missed_by_short_circuit(task, result, ours):
    """Return whether a short circuit missed the task. In Airflow 3 it skips only its children and unmapped tasks."""
    indirect = [skipper for skipper in task.skippers if skipper not in task.parents and skipper.gives == [False]]
    return (
        any(_has_succeeded(skipper, result) for skipper in indirect)
        and -1 not in instances_of(task, result)
        and all(seen == [SKIPPED] for seen in ours.values())
    )
