"""The differences that are not Windward's: races that Airflow has with itself, and bugs of Airflow's.

Each is recognised from the plan and from Airflow's result, with none of the engine's code.
"""

from conformance.differential.results import instances_of

SKIPPED, BLOCKED = "skipped", "upstream_failed"
BAD = {"failed", BLOCKED}

#: What a rule makes of a task as soon as one parent ends in a state.
_AT_ONCE = {
    "all_success": {"skipped": SKIPPED, **dict.fromkeys(BAD, BLOCKED)},
    "all_failed": dict.fromkeys(("success", "skipped"), SKIPPED),
    "all_skipped": dict.fromkeys(("success", *BAD), SKIPPED),
    "all_done_min_one_success": {"skipped": SKIPPED},
    "none_skipped": {"skipped": SKIPPED},
    "none_failed": dict.fromkeys(BAD, BLOCKED),
    "none_failed_min_one_success": dict.fromkeys(BAD, BLOCKED),
}
_NEED_ONE = ("one_success", "one_failed", "one_done", "none_failed_min_one_success", "all_done_min_one_success")


def find(task, dialect, result, ours):
    theirs = instances_of(task, result)
    if theirs.keys() == ours.keys():
        differing = [index for index in theirs if theirs[index] != ours[index]]
        if all(_is_tie(task, index, result, theirs[index], ours[index]) for index in differing):
            return "a race between a skip and a failure"
    if any(_was_overruled(parent, result) for parent in task.parents):
        return "a race with the branch that skips a parent"
    if _misjudged_in_group(task, dialect, result):
        return "Airflow's bug: the rule is not judged index by index"
    if theirs == {-1: [BLOCKED]} and any(_is_expanded_in_group(each, result) for each in task.sources):
        return "Airflow's bug: it cannot map over a task of a mapped group"
    if dialect == 3 and _missed_by_short_circuit(task, result, ours):
        return "Airflow's bug: a short circuit misses a mapped task"
    if dialect == 3 and _was_unwrapped(task, theirs, ours):
        return "Airflow's bug: a mapped group's results are no list if there is just one"
    return None


def _was_unwrapped(task, theirs, ours):
    def wrapped(seen):
        return [seen[0], *([*each[:3], each[3:]] for each in seen[1:])]

    from_group = task.reads and task.reads.in_mapped_group and task.reads.group is not task.group
    return bool(from_group) and {index: wrapped(seen) for index, seen in theirs.items()} == ours


def _is_tie(task, index, result, theirs, ours):
    """One cause would skip it and another would block it, and the one that the scheduler sees first decides."""
    causes = _causes(task, index, result)
    first = {verdict for cause in causes if not _comes_after(cause, causes) for verdict in causes[cause]}
    return {theirs[0], ours[0]} == {SKIPPED, BLOCKED} and len(theirs) == len(ours) == 1 and first == {SKIPPED, BLOCKED}


def _causes(task, index, result):
    """The tasks whose ends are enough to decide an instance, with what each decides."""
    rule = _AT_ONCE.get(task.rule, {}) if task.role != "teardown" else {}
    causes = {each: {rule.get(state) for state in _states(task, index, each, result)} for each in task.parents}
    for source in task.sources:
        if whole := instances_of(source, result).get(-1):
            causes.setdefault(source, set()).add(_AT_ONCE["all_success"].get(whole[0]))
    return {cause: verdicts - {None} for cause, verdicts in causes.items() if verdicts - {None}}


def _states(task, index, parent, result):
    instances = instances_of(parent, result)
    if task.in_mapped_group and parent.group is task.group and index in instances:
        return {instances[index][0]}
    return {seen[0] for seen in instances.values()}


def _comes_after(task, causes):
    """Whether it hangs from one of `causes` by a single line, and so cannot end first."""
    while len(task.parents) == 1 and task.rule != "always":
        [task] = task.parents
        if task in causes and not task.mapped:
            return True
    return False


def _was_overruled(task, result):
    """Whether a branch skipped it that a failure may have blocked first. Its children go by the state they see."""
    return any(_has_succeeded(each, result) for each in task.skippers) and any(
        seen == [SKIPPED] and any(BLOCKED in verdicts for verdicts in _causes(task, index, result).values())
        for index, seen in instances_of(task, result).items()
    )


def _has_succeeded(task, result):
    return any(seen[0] == "success" for seen in instances_of(task, result).values())


def _is_expanded_in_group(task, result):
    return task.in_mapped_group and -1 not in instances_of(task, result)


def _misjudged_in_group(task, dialect, result):
    in_step = [each for each in task.parents if task.in_mapped_group and each.group is task.group]
    if task.rule not in _NEED_ONE or not any(_is_expanded_in_group(each, result) for each in in_step):
        return False
    if -1 in instances_of(task, result):  # It was given up as a whole, and never expanded.
        return True
    if task.rule == "none_failed_min_one_success":
        return dialect == 2 and bool(task.sources)
    return dialect == 2 and any(len(_states(task, -1, each, result)) > 1 for each in in_step)


def _missed_by_short_circuit(task, result, ours):
    """It reaches only its own children, and instances with no index."""
    far = [each for each in task.skippers if each not in task.parents and each.gives == [False]]
    return (
        any(_has_succeeded(each, result) for each in far)
        and -1 not in instances_of(task, result)
        and all(seen == [SKIPPED] for seen in ours.values())
    )
