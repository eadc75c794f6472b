"""Evaluates a task instance's dependencies: its trigger rule, its setups, its map input and `depends_on_past`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from windward.engine.state import ActiveInstance, ActiveRun, StateCounts
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import UNMAPPED, Run
from windward.model.spec import MapLength, evaluate_length, length_sources
from windward.model.states import FAILED_STATES, SUCCESS_STATES, TERMINAL_STATES, TaskState, TriggerRule
from windward.model.waits import ExternalTaskWait, IntervalWait


class Decision(Enum):
    """What to do with a task instance that has no state yet."""

    WAIT = auto()
    RUN = auto()
    SKIP = auto()
    UPSTREAM_FAILED = auto()


WAIT, RUN, SKIP, UPSTREAM_FAILED = Decision

DecisionWithReason = tuple[Decision, Reason | None]


def evaluate_rule(rule: TriggerRule, upstream: StateCounts, setups: StateCounts | None = None) -> Decision:
    """Evaluate a trigger rule. `upstream` counts all direct upstream tasks, and `setups` the setups among them."""
    if rule is TriggerRule.ALWAYS or not upstream.total:
        return RUN
    decide_early, decide_at_end = _RULES[rule]
    if decision := decide_early(upstream):
        return decision
    if upstream.pending:
        return WAIT
    if rule is TriggerRule.ALL_DONE_SETUP_SUCCESS and setups and setups.total:
        return _run_if_any_succeeded(setups)
    return decide_at_end(upstream)


def _run_if_any_succeeded(upstream: StateCounts) -> Decision:
    if upstream.success:
        return RUN
    return UPSTREAM_FAILED if upstream.failures else SKIP


def _stop_unless_all_succeed(upstream: StateCounts) -> Decision | None:
    if upstream.failures:
        return UPSTREAM_FAILED
    return SKIP if upstream.skipped else None


#: For each rule: its early decision while upstream tasks are pending, and its decision once all have finished.
_RULES: dict[TriggerRule, tuple[Callable[[StateCounts], Decision | None], Callable[[StateCounts], Decision]]] = {
    TriggerRule.ALL_SUCCESS: (_stop_unless_all_succeed, lambda _: RUN),
    TriggerRule.ALL_FAILED: (lambda up: SKIP if up.success or up.skipped else None, lambda _: RUN),
    TriggerRule.ALL_SKIPPED: (lambda up: SKIP if up.success or up.failures else None, lambda _: RUN),
    TriggerRule.ALL_DONE: (lambda _: None, lambda _: RUN),
    TriggerRule.ALL_DONE_SETUP_SUCCESS: (lambda _: None, lambda _: RUN),
    TriggerRule.ALL_DONE_MIN_ONE_SUCCESS: (lambda up: SKIP if up.skipped else None, _run_if_any_succeeded),
    TriggerRule.ONE_SUCCESS: (lambda up: RUN if up.success else None, _run_if_any_succeeded),
    TriggerRule.ONE_FAILED: (lambda up: RUN if up.failures else None, lambda _: SKIP),
    TriggerRule.ONE_DONE: (lambda up: RUN if up.success or up.failed else None, lambda _: SKIP),
    TriggerRule.NONE_FAILED: (lambda up: UPSTREAM_FAILED if up.failures else None, lambda _: RUN),
    TriggerRule.NONE_FAILED_MIN_ONE_SUCCESS: (
        lambda up: UPSTREAM_FAILED if up.failures else None,
        _run_if_any_succeeded,
    ),
    TriggerRule.NONE_SKIPPED: (lambda up: SKIP if up.skipped else None, lambda _: RUN),
}


def check_dependencies(task: ActiveInstance) -> DecisionWithReason:
    """Decide whether a task instance runs, waits or ends, from the other tasks of its run."""
    decision, reason = _check_upstream(task)
    length = task.run.graph.lengths.get(task.spec.task_id)
    if decision is UPSTREAM_FAILED or length is None:
        return decision, reason
    by_input = _check_map_input(task, length)
    if by_input and by_input[0] is not decision:
        return by_input
    if decision in (RUN, WAIT) and (branch := _skipping_branch(task)):
        return SKIP, Reason(ReasonCode.SKIPPED_BY, branch)
    return decision, reason


def map_length(task: ActiveInstance, length: MapLength) -> int | DecisionWithReason:
    """Return how many instances a mapped task needs, or what to do with the task if its input is not there."""
    input_lengths = {}
    for task_id in length_sources(length):
        source = task.run.find_dependency(task.siblings, task_id)
        if not source:
            return WAIT, Reason(ReasonCode.UPSTREAM_ABSENT, task_id)
        if source.counts.pending:
            return WAIT, Reason(ReasonCode.UPSTREAM, task_id)
        succeeded = (instance for instance in source.instances.values() if instance.state is TaskState.SUCCESS)
        results = [instance.record.result_length for instance in succeeded]
        if source.expanded:
            input_lengths[task_id] = sum(result is not None for result in results)
        elif results and results[0] is not None:
            input_lengths[task_id] = results[0]
        else:
            decision = UPSTREAM_FAILED if source.counts.failures or results else SKIP
            return decision, Reason(ReasonCode.NO_MAP_INPUT, task_id)
    return evaluate_length(length, input_lengths)


def root_cause(task: ActiveInstance) -> ActiveInstance:
    """Return the task instance whose failure led to the failure of `task`, which may be `task` itself."""
    seen = {task}  # After a clear, two tasks can name each other as the cause.
    while cause := next((cause for cause in _direct_causes(task) if cause not in seen), None):
        seen.add(cause)
        task = cause
    return task


def _direct_causes(task: ActiveInstance) -> list[ActiveInstance]:
    reason = task.record.reason
    if not reason or not (task.state is TaskState.UPSTREAM_FAILED or reason.code is ReasonCode.FAIL_FAST):
        return []
    named = _dependency_instances(task, reason.subject)
    return [cause for cause in named if cause.state in FAILED_STATES and cause.record.reason != reason]


def _dependency_instances(task: ActiveInstance, task_id: str) -> Iterable[ActiveInstance]:
    """Return the instances of another task that matter to `task`: in a mapped group, only those at its index."""
    other = task.run.find_dependency(task.siblings, task_id)
    if not other:
        return []
    if task.run.graph.same_mapped_group(task.spec.task_id, task_id):
        return other.for_index(task.map_index)
    return other.instances.values()


def _check_upstream(task: ActiveInstance) -> DecisionWithReason:
    """Evaluate the task's trigger rule, and require that the setups it runs under have succeeded."""
    spec, graph = task.spec, task.run.graph
    upstream = task.siblings.upstream_counts
    if group_parents := graph.mapped_group_parents.get(spec.task_id):
        upstream = upstream + _count_states(task, group_parents)
    setups = graph.setups.get(spec.task_id, ())
    decision = evaluate_rule(spec.trigger_rule, upstream, _count_states(task, setups) if spec.is_teardown else None)
    if setups and not spec.is_teardown and spec.trigger_rule is not TriggerRule.ALWAYS:
        by_setups = evaluate_rule(TriggerRule.ALL_SUCCESS, _count_states(task, setups))
        if by_setups in (SKIP, UPSTREAM_FAILED):
            return by_setups, Reason(ReasonCode.SETUP, _best_cause(task, setups, by_setups))
        if by_setups is WAIT and decision is RUN:
            return WAIT, Reason(ReasonCode.UPSTREAM, _best_cause(task, setups, WAIT))
    if decision is RUN:
        return RUN, None
    if decision is WAIT:
        return WAIT, _waiting_reason(task)
    return decision, Reason(ReasonCode.TRIGGER_RULE, _best_cause(task, spec.upstream, decision), spec.trigger_rule)


def _check_map_input(task: ActiveInstance, length: MapLength) -> DecisionWithReason | None:
    """Fail or skip a mapped task, whatever its trigger rule, if the task that it maps over failed or was skipped."""
    sources = [
        source for source in task.run.find_dependencies(task.siblings, length_sources(length)) if not source.expanded
    ]
    for source in sources:
        if source.counts.failures:
            return UPSTREAM_FAILED, Reason(ReasonCode.NO_MAP_INPUT, source.spec.task_id)
    for source in sources:
        if source.counts.skipped:
            return SKIP, Reason(ReasonCode.NO_MAP_INPUT, source.spec.task_id)
    return None


def _skipping_branch(task: ActiveInstance) -> str | None:
    """Return the id of a mapped branch task that skipped this map index, perhaps before the instance existed."""
    if task.map_index == UNMAPPED or task.state is not TaskState.NONE:
        return None
    for upstream in task.run.find_dependencies(task.siblings, task.spec.upstream):
        parent = upstream.instances.get(task.map_index)
        if parent and parent.state is TaskState.SUCCESS and task.spec.task_id in parent.record.skipped_task_ids:
            return upstream.spec.task_id
    return None


def _count_states(task: ActiveInstance, task_ids: Iterable[str]) -> StateCounts:
    counts = StateCounts()
    for task_id in task_ids:
        other = task.run.find_dependency(task.siblings, task_id)
        if not other:
            counts.pending += 1
        elif task.run.graph.same_mapped_group(task.spec.task_id, task_id):
            counts += StateCounts.of(instance.state for instance in other.for_index(task.map_index))
        else:
            counts += other.counts
    return counts


def _best_cause(task: ActiveInstance, task_ids: Iterable[str], decision: Decision) -> str:
    def relevance(task_id: str) -> tuple[bool, ...]:
        counts = _count_states(task, [task_id])
        if decision is WAIT:
            return (counts.pending > 0,)
        if decision is UPSTREAM_FAILED:
            return (counts.failures > 0,)
        return counts.skipped > 0, counts.success > 0

    return max(task_ids, key=relevance)


def _waiting_reason(task: ActiveInstance) -> Reason:
    """Return a reason that names one unfinished upstream task."""
    run, spec = task.run, task.spec
    for task_id in run.graph.mapped_group_parents.get(spec.task_id, ()):
        if any(parent.state not in TERMINAL_STATES for parent in _dependency_instances(task, task_id)):
            return Reason(ReasonCode.UPSTREAM, task_id)
    # The search resumes where it stopped, so a task with thousands of upstream tasks reads each only once.
    own = task.siblings
    while own.upstream_position < len(spec.upstream) - 1:
        task_id = spec.upstream[own.upstream_position]
        parent = run.find_dependency(own, task_id)
        if not parent or (parent.counts.pending and not run.graph.same_mapped_group(spec.task_id, task_id)):
            break
        own.upstream_position += 1
    task_id = spec.upstream[own.upstream_position]
    return Reason(ReasonCode.UPSTREAM if task_id in run.tasks else ReasonCode.UPSTREAM_ABSENT, task_id)


@dataclass(frozen=True)
class PreviousRun:
    """What `depends_on_past` needs to know about the run before a task instance's own."""

    run: Run
    #: The states of the instances of each of `required_in_previous_run`.
    states: Mapping[str, list[TaskState]]
    #: Whether any earlier run has had this task.
    task_ran_before: bool


def must_check_previous_run(task: ActiveInstance, decision: Decision) -> bool:
    """Return whether `depends_on_past` must be satisfied before the decision is applied."""
    spec = task.spec
    if not spec.depends_on_past or task.past_is_met or spec.trigger_rule is TriggerRule.ALWAYS:
        return False
    return decision is RUN or (decision is SKIP and spec.wait_for_past_before_skipping)


def required_in_previous_run(task: ActiveInstance) -> list[str]:
    """Return the ids of the tasks that must have succeeded or been skipped in the previous run."""
    task_id = task.spec.task_id
    return [task_id, *task.run.graph.children[task_id]] if task.spec.wait_for_downstream else [task_id]


def check_previous_run(task: ActiveInstance, previous: PreviousRun) -> str | None:
    """Return the id of the task in the previous run that blocks this one, or None if none does."""
    spec = task.spec
    if spec.start and previous.run.logical_date and previous.run.logical_date < spec.start:
        return None
    if spec.task_id not in previous.states:
        return None if spec.ignore_first_depends_on_past and not previous.task_ran_before else spec.task_id
    for task_id in required_in_previous_run(task):
        if not SUCCESS_STATES.issuperset(previous.states.get(task_id, ())):
            return task_id
    return None


def only_waits_for_other_runs(run: ActiveRun) -> bool:
    """Return whether the run can do nothing until another run of its DAG makes progress."""
    is_waiting = False
    for task in run.unfinished:
        if _waits_for_own_dag(task):
            is_waiting = True
        elif task.state is not TaskState.NONE:
            return False
    return is_waiting


def _waits_for_own_dag(task: ActiveInstance) -> bool:
    if task.is_suspended and task.wait:
        awaited = task.wait.awaited
        return isinstance(awaited, ExternalTaskWait | IntervalWait) and awaited.dag_id == task.run.record.dag_id
    return task.record.reason is not None and task.record.reason.code is ReasonCode.PREVIOUS_RUN
