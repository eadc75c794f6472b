"""Whether a waiting task may go: by its trigger rule, its setups, and what it is mapped over."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from windward.engine.state import ActiveInstance, TaskInstances
from windward.engine.trigger_rules import RUN, SKIP, UPSTREAM_FAILED, WAIT, Decision, StateCounts, evaluate_rule
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import UNMAPPED
from windward.model.spec import MapLength, evaluate_length, length_sources
from windward.model.states import FAILED_STATES, TERMINAL_STATES, TaskState, TriggerRule

Ruling = tuple[Decision, Reason | None]


def ruling_on(task: ActiveInstance) -> Ruling:
    verdict, reason = _by_upstream(task)
    if verdict is UPSTREAM_FAILED or task.spec.task_id not in task.run.graph.lengths:
        return verdict, reason
    lost = _lost_input(task.run.graph.lengths[task.spec.task_id], task.run.families)
    if lost and lost[0] is not verdict:
        return lost
    if verdict is RUN and (by := _skipper_at_index(task)):
        return SKIP, Reason(ReasonCode.SKIPPED_BY, by)
    return verdict, reason


def _by_upstream(task: ActiveInstance) -> Ruling:
    spec, graph = task.spec, task.run.graph
    family = task.run.families[spec.task_id]
    in_step, setups = graph.mapped_group_parents.get(spec.task_id), graph.setups.get(spec.task_id, ())
    upstream = family.upstream + _tally(task, in_step) if in_step else family.upstream
    verdict = evaluate_rule(spec.trigger_rule, upstream, _tally(task, setups) if spec.is_teardown else None)
    if setups and not spec.is_teardown and spec.trigger_rule is not TriggerRule.ALWAYS:
        by_setups = evaluate_rule(TriggerRule.ALL_SUCCESS, _tally(task, setups))
        if by_setups in (SKIP, UPSTREAM_FAILED):
            return by_setups, Reason(ReasonCode.SETUP, _cause(task, setups, by_setups))
        if by_setups is WAIT and verdict is RUN:
            return WAIT, Reason(ReasonCode.UPSTREAM, _cause(task, setups, WAIT))
    if verdict is RUN:
        return RUN, None
    if verdict is WAIT:
        return WAIT, _unfinished_parent(task, family)
    return verdict, Reason(ReasonCode.TRIGGER_RULE, _cause(task, spec.upstream, verdict), spec.trigger_rule)


def length_of(length: MapLength, families: Mapping[str, TaskInstances]) -> int | Ruling:
    """How many instances there are to be, or what becomes of the task for want of that number."""
    results = {}
    for name in length_sources(length):
        if not (source := families.get(name)) or source.own.pending:
            return WAIT, Reason(ReasonCode.UPSTREAM if source else ReasonCode.UPSTREAM_ABSENT, name)
        lengths = [each.record.result_length for each in source.members.values() if each.state is TaskState.SUCCESS]
        if not source.expanded and (not lengths or lengths[0] is None):
            return UPSTREAM_FAILED if source.own.bad or lengths else SKIP, Reason(ReasonCode.NO_MAP_INPUT, name)
        results[name] = sum(each is not None for each in lengths) if source.expanded else lengths[0] or 0
    return evaluate_length(length, results)


def _lost_input(length: MapLength, families: Mapping[str, TaskInstances]) -> Ruling | None:
    """A task that is mapped over one that failed or was skipped as a whole shares its fate, whatever its own rule."""
    whole = {
        name: family.own for name in length_sources(length) if (family := families.get(name)) and not family.expanded
    }
    if failed := next((name for name, own in whole.items() if own.bad), None):
        return UPSTREAM_FAILED, Reason(ReasonCode.NO_MAP_INPUT, failed)
    if skipped := next((name for name, own in whole.items() if own.skipped), None):
        return SKIP, Reason(ReasonCode.NO_MAP_INPUT, skipped)
    return None


def _skipper_at_index(task: ActiveInstance) -> str | None:
    """The mapped branch that ruled out this index, which may not have existed at the time."""
    if task.record.map_index == UNMAPPED or task.state is not TaskState.NONE:
        return None
    for parent in filter(None, map(task.run.families.get, task.spec.upstream)):
        by = parent.members.get(task.record.map_index)
        if by and by.state is TaskState.SUCCESS and task.spec.task_id in by.record.ruled_out:
            return parent.spec.task_id
    return None


def _tally(task: ActiveInstance, task_ids: Iterable[str]) -> StateCounts:
    total = StateCounts()
    for name in task_ids:
        if not (family := task.run.families.get(name)):
            total.pending += 1
        elif task.run.graph.same_mapped_group(task.spec.task_id, name):
            total += StateCounts.of(each.state for each in family.at(task.record.map_index))
        else:
            total += family.own
    return total


def _cause(task: ActiveInstance, task_ids: Iterable[str], verdict: Decision) -> str:
    """The one of `task_ids` that best accounts for the verdict."""

    def weight(name: str) -> tuple[int, ...]:
        tally = _tally(task, [name])
        ranked = {WAIT: (tally.pending,), UPSTREAM_FAILED: (tally.bad,)}.get(verdict, (tally.skipped, tally.success))
        return tuple(map(bool, ranked))

    return max(task_ids, key=weight)


def _unfinished_parent(task: ActiveInstance, family: TaskInstances) -> Reason:
    families, parents = task.run.families, task.spec.upstream
    for name in task.run.graph.mapped_group_parents.get(task.spec.task_id, ()):
        if name in families and any(
            each.state not in TERMINAL_STATES for each in families[name].at(task.record.map_index)
        ):
            return Reason(ReasonCode.UPSTREAM, name)
    while family.cursor < len(parents) - 1:
        parent = families.get(name := parents[family.cursor])
        if not parent or (parent.own.pending and not task.run.graph.same_mapped_group(task.spec.task_id, name)):
            break
        family.cursor += 1
    name = parents[family.cursor]
    return Reason(ReasonCode.UPSTREAM if name in families else ReasonCode.UPSTREAM_ABSENT, name)


def root_of(task: ActiveInstance) -> ActiveInstance:
    """The failure that `task` is a consequence of. After a clear, two tasks may blame each other."""
    seen = {task}
    while (reason := task.record.reason) and (
        task.state is TaskState.UPSTREAM_FAILED or reason.code is ReasonCode.FAIL_FAST
    ):
        if not (family := task.run.families.get(reason.subject)):
            break
        in_step = task.run.graph.same_mapped_group(task.spec.task_id, reason.subject)
        members = family.at(task.record.map_index) if in_step else family.members.values()
        causes = (
            each
            for each in members
            if each.state in FAILED_STATES and each.record.reason != reason and each not in seen
        )
        if not (cause := next(causes, None)):
            break
        seen.add(task := cause)
    return task
