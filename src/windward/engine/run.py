"""Advances a DAG run: schedules the tasks whose dependencies are met, expands mapped tasks, and ends the run.

When a task instance ends, only its downstream tasks are evaluated again, so the work is proportional to the change.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta

from windward.engine import loops, trigger_rules
from windward.engine.graph import MAX_INSTANCES
from windward.engine.state import (
    ActiveInstance,
    ActiveRun,
    CheckPreviousRun,
    Effects,
    RunFinished,
    RunStarted,
    SetTimer,
    TaskFinished,
    TaskInstances,
    TaskReady,
    transition_run,
)
from windward.engine.trigger_rules import RUN, SKIP, WAIT, Decision, check_dependencies, root_cause
from windward.model.loops import Position
from windward.model.reasons import STOPPED_WITH_RUN, Reason, ReasonCode
from windward.model.records import UNMAPPED, TaskInstance
from windward.model.states import ACTIVE_RUN_STATES, FAILED_STATES, TERMINAL_STATES, CallbackEvent, RunState, TaskState
from windward.model.waits import TimeWait, TriggerWait
from windward.protocol.jobs import Stop

_BETWEEN_LAUNCHES = (TaskState.SCHEDULED, TaskState.UP_FOR_RETRY)


def start_run(effects: Effects, run: ActiveRun) -> None:
    transition_run(effects, run.record, RunState.RUNNING, None, started_at=effects.now)
    effects.add(RunStarted(run))
    reevaluate_all(effects, run)


def preempt_run(effects: Effects, run: ActiveRun, reason: Reason) -> None:
    """Queue a running run again, so that an earlier one can start. None of its tasks may be executing."""
    transition_run(effects, run.record, RunState.QUEUED, reason, started_at=None)
    for task in run.unfinished:
        if task.state is TaskState.NONE:
            task.set_reason(effects, Reason(ReasonCode.RUN_QUEUED))


def reevaluate_all(effects: Effects, run: ActiveRun) -> None:
    """Evaluate every unfinished task instance: when the run starts, after a clear, and after a restart."""
    set_run_timer(effects, run)
    for task in list(run):
        if task.state is TaskState.NONE:
            run.undecided.append(task)
        elif task.state not in TERMINAL_STATES:
            _reschedule(effects, task)
        elif task.state is TaskState.SUCCESS:
            _skip_unchosen(effects, task)
    _propagate(effects, run)


def reevaluate(effects: Effects, task: ActiveInstance) -> None:
    """Evaluate the dependencies of one task instance that has no state yet."""
    task.run.undecided.append(task)
    _propagate(effects, task.run)


def try_schedule(effects: Effects, task: ActiveInstance) -> None:
    """Report a scheduled, retrying or suspended task instance as ready, or set a timer for when it will be."""
    _reschedule(effects, task)
    if task.run.undecided:
        _propagate(effects, task.run)


def finish_task(effects: Effects, task: ActiveInstance, state: TaskState, reason: Reason | None = None) -> None:
    """End a task instance with the result of its attempt, and evaluate the tasks that depend on it."""
    run = task.run
    _end_task(effects, task, state, reason)
    no_longer_failed = _skip_upstream_failed(effects, task)
    _skip_unchosen(effects, task)
    if state is TaskState.FAILED and run.graph.spec.fail_fast:
        others = [other for other in run.unfinished if not other.spec.is_teardown]
        _abort_tasks(effects, others, Reason(ReasonCode.FAIL_FAST, task.spec.task_id), TaskState.FAILED)
    _propagate(effects, run)
    # A task with a rule such as one_failed may have been scheduled because of a failure that is now a skip.
    for skipped in no_longer_failed:
        for child in run.dependents(skipped, run.graph.children[skipped.spec.task_id]):
            for instance in list(child.instances.values()):
                if instance.state in _BETWEEN_LAUNCHES:
                    try_schedule(effects, instance)


def continue_loop(effects: Effects, gate: ActiveInstance, reason: Reason) -> None:
    """End a gate that has decided on another iteration, and start that iteration."""
    run = gate.run
    _end_task(effects, gate, TaskState.SUCCESS, reason)
    loops.add_iteration(effects, gate)
    # What a branch before the loop has skipped stays skipped in every iteration.
    members = run.graph.loops[gate.spec.task_id]
    outside = {parent for task_id in members for parent in run.graph.parents[task_id]}.difference(members)
    for parent in run.tasks_named(sorted(outside)):
        for instance in parent.instances.values():
            if instance.state is TaskState.SUCCESS:
                _skip_unchosen(effects, instance)
    _propagate(effects, run)


def timeout_at(run: ActiveRun) -> datetime | None:
    """Return when the run's `dagrun_timeout` expires, if it has one and is running."""
    timeout, record = run.graph.spec.run_timeout, run.record
    if timeout and record.started_at and record.state is RunState.RUNNING:
        return record.started_at + timeout
    return None


def set_run_timer(effects: Effects, run: ActiveRun) -> None:
    """Set a timer for the run's next deadline, SLA or timeout."""
    times = [when for when in (timeout_at(run), *run.record.alerts.values()) if when]
    if times:
        effects.add(SetTimer(run, min(times)))


def postpone_timer(effects: Effects, owner: ActiveRun | ActiveInstance) -> None:
    """Set a timer that is due to fire again shortly."""
    effects.add(SetTimer(owner, effects.now + timedelta(seconds=0.25)))


def time_out_run(effects: Effects, run: ActiveRun) -> None:
    """Fail a run whose `dagrun_timeout` has expired, and skip its unfinished tasks."""
    reason = Reason(ReasonCode.RUN_TIMEOUT, detail=str(run.graph.spec.run_timeout))
    if not run.record.dialect.rules.timeout_skips_unready:
        for task in list(run.unfinished):
            if task.state is TaskState.NONE:
                task.set_reason(effects, reason)
                del run.unfinished[task]
    _abort_tasks(effects, list(run.unfinished), reason, TaskState.SKIPPED)
    _drain_work_lists(effects, run)
    end_run(effects, run, RunState.FAILED, reason)


def end_run(
    effects: Effects,
    run: ActiveRun,
    state: RunState,
    reason: Reason | None,
    *,
    forced: bool = False,
    with_callback: bool = True,
) -> None:
    """Give the run its final state, and queue the DAG's success or failure callback."""
    record = run.record
    if record.state in ACTIVE_RUN_STATES:
        effects.add(RunFinished(run))
    transition_run(effects, record, state, reason, forced=forced, ended_at=record.ended_at or effects.now, alerts={})
    event = CallbackEvent.SUCCESS if state is RunState.SUCCESS else CallbackEvent.FAILURE
    if with_callback and event in run.graph.spec.callbacks:
        effects.enqueue_callback(event, run, _callback_instance(run, reason))


def final_state(run: ActiveRun) -> tuple[RunState, Reason | None]:
    """Return the state of a run whose tasks have all ended. If a backfill excluded a leaf, use its upstream tasks."""
    task_ids, seen = list(run.graph.leaves), set(run.graph.leaves)
    for task_id in task_ids:
        task = run.tasks.get(task_id)
        if not task:
            continue
        for instance in (
            instance for iteration in run.iterations_of(task_id) for instance in iteration.instances.values()
        ):
            if instance.state in FAILED_STATES:
                return RunState.FAILED, Reason(ReasonCode.TASK_FAILED, root_cause(instance).spec.task_id)
        if not task.counts.total:
            task_ids += [parent for parent in task.spec.upstream if parent not in seen]
            seen.update(task.spec.upstream)
    if reason := _stop_reason(run):
        return RunState.FAILED, reason
    if run.graph.tasks and not run.tasks:
        return RunState.SUCCESS, Reason(ReasonCode.NO_TASKS)
    return RunState.SUCCESS, None


def _stop_reason(run: ActiveRun) -> Reason | None:
    """Return why the run was stopped early, if it was. Stopped tasks are skipped, so the leaves do not show it."""
    if run.graph.spec.fail_fast:
        for task in run:
            if task.state in FAILED_STATES and not task.spec.is_teardown:
                return Reason(ReasonCode.TASK_FAILED, root_cause(task).spec.task_id)
    for task in run:
        reason = task.record.reason
        if reason and reason.code in STOPPED_WITH_RUN:
            return Reason(ReasonCode.MARKED) if reason.code is ReasonCode.RUN_MARKED else reason
    return None


def _callback_instance(run: ActiveRun, reason: Reason | None) -> ActiveInstance | None:
    """Return the task instance whose context a DAG callback gets: the one that failed, or else the last."""
    if not run.tasks:
        return None
    task = run.tasks.get(reason.subject if reason else "") or next(reversed(run.tasks.values()))
    instances = list(task.instances.values())
    return next((instance for instance in instances if instance.state in FAILED_STATES), instances[-1])


def _reschedule(effects: Effects, task: ActiveInstance) -> None:
    """Schedule the task's next launch, unless a clear or a mark upstream means that its dependencies are not met."""
    starts_attempt = task.state in _BETWEEN_LAUNCHES and not task.wait
    if not starts_attempt or not task.spec.upstream or check_dependencies(task)[0] is RUN:
        _schedule(effects, task)
        return
    if task.attempt and not task.attempt.ended_at:  # The attempt's process never started.
        task.abort_attempt(effects, TaskState.RESTARTING, "a task upstream was changed")
        task.record.max_tries += 1
    task.transition(effects, TaskState.NONE)
    task.run.undecided.append(task)


def _schedule(effects: Effects, task: ActiveInstance) -> None:
    if task.is_suspended:
        _resume_if_due(effects, task)
    if task.state not in _BETWEEN_LAUNCHES:
        return
    not_before = task.record.not_before
    if task.run.record.state is RunState.QUEUED:  # Its wait ended after the run was preempted.
        task.set_reason(effects, Reason(ReasonCode.RUN_QUEUED))
    elif not_before and not_before > effects.now:
        task.set_reason(effects, Reason(ReasonCode.RETRY, until=not_before))
        effects.add(SetTimer(task, not_before))
    elif task.launch:
        task.set_reason(effects, Reason(ReasonCode.PREVIOUS_PROCESS_ALIVE))
    else:
        if task.state is not TaskState.SCHEDULED:
            task.transition(effects, TaskState.SCHEDULED)
        effects.add(TaskReady(task))


def _resume_if_due(effects: Effects, task: ActiveInstance) -> None:
    """Schedule a suspended task if the time that it waits for, or its timeout, has come. Otherwise set a timer."""
    wait = task.wait
    assert wait, "a suspended task has a wait"
    resume_at = wait.awaited.moment if isinstance(wait.awaited, TimeWait) else None
    due = min((when for when in (resume_at, wait.timeout_at) if when), default=None)
    if not due:
        return
    if due > effects.now:
        effects.add(SetTimer(task, due))
        return
    if isinstance(wait.awaited, TriggerWait):
        if not effects.times_out_triggers:
            return
        if effects.awaits_results:
            postpone_timer(effects, task)
            return
        effects.add(Stop(wait.id, "it timed out", task_ended=False))
    effects.changes.update(wait, timed_out=due != resume_at)
    task.transition(effects, TaskState.SCHEDULED)


def _propagate(effects: Effects, run: ActiveRun) -> None:
    """Apply all consequences of the latest changes, and end the run if nothing in it can run any more."""
    _drain_work_lists(effects, run)
    if run.record.state is not RunState.RUNNING:
        return
    if not run.unfinished:
        end_run(effects, run, *final_state(run))
    elif len(run.tasks) < len(run.graph.tasks) and all(map(_waits_for_upstream, run.unfinished)):
        blocked = next(iter(run.unfinished))
        end_run(effects, run, RunState.FAILED, Reason(ReasonCode.DEADLOCK, blocked.spec.task_id))


def _waits_for_upstream(task: ActiveInstance) -> bool:
    reason = task.record.reason
    return reason is not None and reason.code in (ReasonCode.UPSTREAM, ReasonCode.UPSTREAM_ABSENT)


def _drain_work_lists(effects: Effects, run: ActiveRun) -> None:
    # Counting comes first, so that no trigger rule is evaluated on counts that are out of date.
    while run.uncounted or run.undecided:
        if run.uncounted:
            _count_finished(effects, run.uncounted.pop())
            continue
        task = run.undecided.popleft()
        if task.state is TaskState.NONE and task in run.unfinished:
            _decide(effects, task)


def _end_task(
    effects: Effects, task: ActiveInstance, state: TaskState, reason: Reason | None = None, *, forced: bool = False
) -> None:
    task.transition(effects, state, reason, forced=forced)
    del task.run.unfinished[task]
    task.run.uncounted.append(task)


def _count_finished(effects: Effects, task: ActiveInstance) -> None:
    """Add a finished instance to the state counts, and queue the instances that depend on it for evaluation."""
    run, task_id, map_index = task.run, task.spec.task_id, task.map_index
    counts = task.siblings.counts
    counts.finish(task.state)
    effects.add(TaskFinished(task))
    for child in run.dependents(task.siblings, run.graph.children[task_id]):
        if run.graph.same_mapped_group(task_id, child.spec.task_id):
            run.undecided += child.for_index(map_index)
        # Only the first instance to reach a state, or the last to finish, can change a trigger rule's result.
        elif child.upstream_counts.finish(task.state) or not counts.pending:
            run.undecided += child.instances.values()
    for dependent in run.dependents(task.siblings, run.graph.indirect_dependents.get(task_id, ())):
        if run.graph.same_mapped_group(task_id, dependent.spec.task_id):
            run.undecided += dependent.for_index(map_index)
        elif not counts.pending:
            run.undecided += dependent.instances.values()
            if counts.failures or counts.skipped:
                # After a clear, a task can still be scheduled because of this task's earlier result.
                for instance in dependent.instances.values():
                    if instance.state in _BETWEEN_LAUNCHES:
                        _reschedule(effects, instance)


def _decide(effects: Effects, task: ActiveInstance) -> None:
    """Evaluate the dependencies of an instance with no state, expanding its task first if that is mapped."""
    run, task_id = task.run, task.spec.task_id
    own = task.siblings
    # In a mapped group, trigger rules apply per index, so this task must expand once an upstream task has.
    group_parents = run.find_dependencies(own, run.graph.mapped_group_parents.get(task_id, ()))
    must_expand = not own.expanded and any(parent.expanded for parent in group_parents)
    decision, reason = (RUN, None) if must_expand else check_dependencies(task)
    if decision is RUN and not own.length_known:
        length = trigger_rules.map_length(task, run.graph.lengths[task_id])
        if isinstance(length, int):
            for mapped in _expanded_together(run, own):
                _expand(effects, run, mapped, length)
            return
        decision, reason = length
    _apply_decision(effects, task, decision, reason)


def _apply_decision(effects: Effects, task: ActiveInstance, decision: Decision, reason: Reason | None) -> None:
    if decision is WAIT:
        task.set_reason(effects, reason)
    elif trigger_rules.must_check_previous_run(task, decision):
        task.set_reason(effects, Reason(ReasonCode.PREVIOUS_RUN))
        effects.add(CheckPreviousRun(task))
    elif decision is not RUN:
        _end_task(effects, task, TaskState.SKIPPED if decision is SKIP else TaskState.UPSTREAM_FAILED, reason)
    elif task.spec.is_noop:
        task.record.started_at = task.record.ended_at = effects.now
        _end_task(effects, task, TaskState.SUCCESS)
    else:
        task.transition(effects, TaskState.SCHEDULED)
        _schedule(effects, task)


def _expanded_together(run: ActiveRun, task: TaskInstances) -> list[TaskInstances]:
    """Return this task and its upstream tasks in the mapped group, which must get the same map indexes."""
    together, seen = [task], {task}
    for member in together:
        for parent in run.find_dependencies(member, run.graph.mapped_group_parents.get(member.spec.task_id, ())):
            if parent not in seen and parent.expanded and not parent.length_known:
                seen.add(parent)
                together.append(parent)
    return together


def _expand(effects: Effects, run: ActiveRun, task: TaskInstances, length: int) -> None:
    """Give a mapped task `length` instances. After a clear it may already have more or fewer."""
    task_id = task.spec.task_id
    task.length_known = True
    placeholder = task.instances.get(UNMAPPED)
    if placeholder and not length:
        _end_task(effects, placeholder, TaskState.SKIPPED, Reason(ReasonCode.EMPTY_MAP))
        return
    if length > MAX_INSTANCES:
        reason = Reason(ReasonCode.MAP_TOO_LONG, "", f"{length:,}", MAX_INSTANCES)
        _end_undecided(effects, task.instances.values(), TaskState.FAILED, reason)
        return
    count_before = len(task.instances)
    if placeholder:
        del task.instances[UNMAPPED], run.unfinished[placeholder]
        effects.changes.remove(placeholder.record)
    for index in range(length):
        if index not in task.instances:
            stored_index = Position(task.iteration, index).stored_index
            record = TaskInstance(
                run=run.record.id, task_id=task_id, map_index=stored_index, max_tries=task.spec.retries
            )
            if placeholder and index == 0:
                record.note = placeholder.record.note
            run.unfinished[run.add_instance(record)] = None
            effects.changes.add(record)
    surplus = [instance for index, instance in task.instances.items() if index >= length]
    _end_undecided(effects, surplus, TaskState.REMOVED, Reason(ReasonCode.MAP_SHRANK))
    run.undecided += task.instances.values()
    added = len(task.instances) - count_before
    task.counts.pending += added
    for child in run.dependents(task, run.graph.children[task_id]):
        if run.graph.same_mapped_group(task_id, child.spec.task_id):
            run.undecided += child.instances.values()
        else:
            child.upstream_counts.pending += added


def _end_undecided(effects: Effects, tasks: Iterable[ActiveInstance], state: TaskState, reason: Reason) -> None:
    for task in tasks:
        if task.state is TaskState.NONE:
            _end_task(effects, task, state, reason)


def _skip_unchosen(effects: Effects, branch: ActiveInstance) -> None:
    """Skip the tasks that a branch or a short circuit did not choose. A mapped one skips only its own index."""
    map_index = branch.map_index
    for task in branch.run.dependents(branch.siblings, branch.record.skipped_task_ids):
        reason = Reason(ReasonCode.SKIPPED_BY, branch.spec.task_id)
        if map_index == UNMAPPED:
            _end_undecided(effects, task.instances.values(), TaskState.SKIPPED, reason)
        elif map_index in task.instances:
            _end_undecided(effects, [task.instances[map_index]], TaskState.SKIPPED, reason)


def _skip_upstream_failed(effects: Effects, branch: ActiveInstance) -> list[TaskInstances]:
    """Skip the unchosen tasks that are already `upstream_failed` because of another parent, and return them."""
    run, skipped = branch.run, []
    for unchosen in run.dependents(branch.siblings, branch.record.skipped_task_ids):
        task_id, task = unchosen.spec.task_id, unchosen.instances.get(branch.map_index)
        if not task or task.state is not TaskState.UPSTREAM_FAILED:
            continue
        unchosen.counts.reopen(task.state)
        for child in run.dependents(unchosen, run.graph.children[task_id]):
            if not run.graph.same_mapped_group(task_id, child.spec.task_id):
                child.upstream_counts.reopen(task.state)
        run.unfinished[task] = None
        _end_task(effects, task, TaskState.SKIPPED, Reason(ReasonCode.SKIPPED_BY, branch.spec.task_id))
        skipped.append(unchosen)
    return skipped


def _abort_tasks(effects: Effects, tasks: list[ActiveInstance], reason: Reason, state_if_started: TaskState) -> None:
    """Stop the tasks because their run is stopped. Those that have not started are skipped."""
    for task in tasks:
        state = state_if_started if task.in_flight or task.is_suspended else TaskState.SKIPPED
        task.abort_attempt(effects, state, str(reason))
        _end_task(effects, task, state, reason, forced=True)
