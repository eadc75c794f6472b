"""Whether a waiting task may go: by its trigger rule, its setups, and what it is mapped over."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from windward.engine.rules import RUN, SKIP, UPSTREAM_FAILED, WAIT, Tally, Verdict, judge
from windward.engine.task import Family, Task
from windward.model.lengths import Length, evaluate, sources_of
from windward.model.reasons import Reason, Why
from windward.model.records import UNMAPPED
from windward.model.states import BAD, FINAL, TaskState, TriggerRule

Ruling = tuple[Verdict, Reason | None]


def ruling_on(task: Task) -> Ruling:
    verdict, reason = _by_upstream(task)
    if verdict is UPSTREAM_FAILED or task.spec.task_id not in task.run.graph.lengths:
        return verdict, reason
    lost = _lost_input(task.run.graph.lengths[task.spec.task_id], task.run.families)
    if lost and lost[0] is not verdict:
        return lost
    if verdict is RUN and (by := _skipper_at_index(task)):
        return SKIP, Reason(Why.SKIPPED_BY, by)
    return verdict, reason


def _by_upstream(task: Task) -> Ruling:
    spec, graph = task.spec, task.run.graph
    family = task.run.families[spec.task_id]
    in_step, setups = graph.parents_in_step.get(spec.task_id), graph.setups.get(spec.task_id, ())
    upstream = family.upstream + _tally(task, in_step) if in_step else family.upstream
    verdict = judge(spec.trigger_rule, upstream, _tally(task, setups) if spec.is_teardown else None)
    if setups and not spec.is_teardown and spec.trigger_rule is not TriggerRule.ALWAYS:
        by_setups = judge(TriggerRule.ALL_SUCCESS, _tally(task, setups))
        if by_setups in (SKIP, UPSTREAM_FAILED):
            return by_setups, Reason(Why.SETUP, _cause(task, setups, by_setups))
        if by_setups is WAIT and verdict is RUN:
            return WAIT, Reason(Why.UPSTREAM, _cause(task, setups, WAIT))
    if verdict is RUN:
        return RUN, None
    if verdict is WAIT:
        return WAIT, _unfinished_parent(task, family)
    return verdict, Reason(Why.TRIGGER_RULE, _cause(task, spec.upstream, verdict), spec.trigger_rule)


def length_of(length: Length, families: Mapping[str, Family]) -> int | Ruling:
    """How many instances there are to be, or what becomes of the task for want of that number."""
    results = {}
    for name in sources_of(length):
        if not (source := families.get(name)) or source.own.pending:
            return WAIT, Reason(Why.UPSTREAM if source else Why.UPSTREAM_ABSENT, name)
        lengths = [each.record.result_length for each in source.members.values() if each.state is TaskState.SUCCESS]
        if not source.expanded and (not lengths or lengths[0] is None):
            return UPSTREAM_FAILED if source.own.bad or lengths else SKIP, Reason(Why.NO_MAP_INPUT, name)
        results[name] = sum(each is not None for each in lengths) if source.expanded else lengths[0] or 0
    return evaluate(length, results)


def _lost_input(length: Length, families: Mapping[str, Family]) -> Ruling | None:
    """A task that is mapped over one that failed or was skipped as a whole shares its fate, whatever its own rule."""
    whole = {name: family.own for name in sources_of(length) if (family := families.get(name)) and not family.expanded}
    if failed := next((name for name, own in whole.items() if own.bad), None):
        return UPSTREAM_FAILED, Reason(Why.NO_MAP_INPUT, failed)
    if skipped := next((name for name, own in whole.items() if own.skipped), None):
        return SKIP, Reason(Why.NO_MAP_INPUT, skipped)
    return None


def _skipper_at_index(task: Task) -> str | None:
    """The mapped branch that ruled out this index, which may not have existed at the time."""
    if task.record.map_index == UNMAPPED or task.state is not TaskState.NONE:
        return None
    for parent in filter(None, map(task.run.families.get, task.spec.upstream)):
        by = parent.members.get(task.record.map_index)
        if by and by.state is TaskState.SUCCESS and task.spec.task_id in by.record.ruled_out:
            return parent.spec.task_id
    return None


def _tally(task: Task, task_ids: Iterable[str]) -> Tally:
    total = Tally()
    for name in task_ids:
        if not (family := task.run.families.get(name)):
            total.pending += 1
        elif task.run.graph.in_step(task.spec.task_id, name):
            total += Tally.of(each.state for each in family.at(task.record.map_index))
        else:
            total += family.own
    return total


def _cause(task: Task, task_ids: Iterable[str], verdict: Verdict) -> str:
    """The one of `task_ids` that best accounts for the verdict."""

    def weight(name: str) -> tuple[int, ...]:
        tally = _tally(task, [name])
        ranked = {WAIT: (tally.pending,), UPSTREAM_FAILED: (tally.bad,)}.get(verdict, (tally.skipped, tally.success))
        return tuple(map(bool, ranked))

    return max(task_ids, key=weight)


def _unfinished_parent(task: Task, family: Family) -> Reason:
    families, parents = task.run.families, task.spec.upstream
    for name in task.run.graph.parents_in_step.get(task.spec.task_id, ()):
        if name in families and any(each.state not in FINAL for each in families[name].at(task.record.map_index)):
            return Reason(Why.UPSTREAM, name)
    while family.cursor < len(parents) - 1:
        parent = families.get(name := parents[family.cursor])
        if not parent or (parent.own.pending and not task.run.graph.in_step(task.spec.task_id, name)):
            break
        family.cursor += 1
    name = parents[family.cursor]
    return Reason(Why.UPSTREAM if name in families else Why.UPSTREAM_ABSENT, name)


def root_of(task: Task) -> Task:
    """The failure that `task` is a consequence of. After a clear, two tasks may blame each other."""
    seen = {task}
    while (reason := task.record.reason) and (task.state is TaskState.UPSTREAM_FAILED or reason.code is Why.FAIL_FAST):
        if not (family := task.run.families.get(reason.subject)):
            break
        in_step = task.run.graph.in_step(task.spec.task_id, reason.subject)
        members = family.at(task.record.map_index) if in_step else family.members.values()
        causes = (each for each in members if each.state in BAD and each.record.reason != reason and each not in seen)
        if not (cause := next(causes, None)):
            break
        seen.add(task := cause)
    return task
