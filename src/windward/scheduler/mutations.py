"""Has a runner call `task_instance_mutation_hook`, which is user code, before a task instance may wait for a slot.

One call covers all the instances of a run that have yet to start, so only a retry, a clear or an expansion needs
another.
"""

import itertools

from windward.engine import attempts
from windward.engine.run import try_schedule
from windward.engine.state import ActiveInstance, ActiveRun
from windward.model.reasons import Failure, Reason, ReasonCode
from windward.model.records import UNMAPPED, Run
from windward.model.spec import Mutation, Policy
from windward.model.states import RunState, TaskState
from windward.protocol.jobs import MutatedInstance, MutateInstances, MutationResult, TaskInfo
from windward.protocol.reports import Finished, NotStarted, Outcome
from windward.queries.task_api import run_info
from windward.scheduler import launches, tasks
from windward.scheduler.state import CallKind
from windward.scheduler.step import Step
from windward.worker.supervisor.supervisor import POLICY_TIMEOUT

#: The most instances in one call, whose result is applied in one step.
MAX_INSTANCES = 1000

_WAITING = Reason(ReasonCode.MUTATION_HOOK)


def on_task_ready(step: Step, task: ActiveInstance) -> None:
    """Put a task instance in the ready queue, unless the hook must see it first."""
    run = task.run.record
    if not step.schedules(run):
        return
    task.awaits_mutation = False
    if Policy.TASK_INSTANCE in step.state.dags[run.dag_id].spec.policies:
        if _needs_mutation(task):
            task.awaits_mutation = True
            task.set_reason(step.effects, _WAITING)
            _request_call(step, run)
            return
    elif task.record.mutation and _needs_mutation(task):  # The hook has been removed.
        step.state.queue.discard([task])
        task.set_mutation(step.effects, None)
    step.state.queue.add(task)


def on_dag_fixed(step: Step, dag_id: str) -> None:
    """Make the calls that had to wait while the DAG's file was broken."""
    for run in step.state.runs.active[dag_id].values():
        if run.record.state is RunState.RUNNING:
            _request_call(step, run.record)


def build_call(step: Step, key: str) -> MutateInstances | None:
    """Return the job for a run's instances that wait for the hook, and for those that will. None if none waits."""
    dag_id, _, run_key = key.rpartition(" ")
    run = step.state.runs.active[dag_id].get(int(run_key))
    if not run:
        return None
    waiting = filter(_is_waiting, run.unfinished)
    if problem := step.state.dags[dag_id].problem:
        for task in waiting:
            task.set_reason(step.effects, Reason(ReasonCode.DAG_BROKEN, detail=problem))
        return None
    chosen = list(itertools.islice(waiting, MAX_INSTANCES))
    if not chosen:
        return None
    for task in chosen:
        task.set_reason(step.effects, _WAITING)
    chosen += itertools.islice(filter(_can_mutate_early, run.unfinished), MAX_INSTANCES - len(chosen))
    return MutateInstances(
        code=launches.dag_code(step, dag_id),
        run=run_info(run.record),
        run_key=run.record.id,
        graph=run.record.graph,
        instances=[_before_mutation(task) for task in chosen],
    )


def on_result(step: Step, result: MutationResult) -> None:
    """Store the hook's answers and schedule their instances. One for which it failed gets a failed attempt."""
    job = result.job
    step.state.runner_calls.finish(CallKind.MUTATION, _call_key(job.run.dag_id, job.run_key))
    run = step.state.runs.active[job.run.dag_id].get(job.run_key)
    if not run:
        return
    _request_call(step, run.record)  # This result may leave some instances waiting.
    asked = _instances_awaiting(run, job)
    if result.error:
        _on_call_failed(step, list(asked.values()), result.error)
        return
    answered = {position: task for position, task in asked.items() if position < len(result.instances)}
    step.state.queue.discard(answered.values())
    for position, task in answered.items():
        answer = result.instances[position]
        failure = _unknown_executor_failure(step, answer.mutation) if answer else result.failures[position]
        if failure:
            _fail_attempt(step, task, failure, is_hooks_fault=True)
        elif answer:
            _apply(step, task, answer)


def _request_call(step: Step, run: Run) -> None:
    step.state.runner_calls.request(CallKind.MUTATION, _call_key(run.dag_id, run.id))


def _call_key(dag_id: str, run_key: int) -> str:
    return f"{dag_id} {run_key}"


def _needs_mutation(task: ActiveInstance) -> bool:
    """Return whether the hook has yet to see the instance's next try. One that resumes keeps its values."""
    mutation = task.record.mutation
    is_resuming = task.wait and task.next_try_number == task.record.try_number
    return not is_resuming and not (mutation and mutation.try_number == task.next_try_number)


def _is_waiting(task: ActiveInstance) -> bool:
    is_ready = task.state is TaskState.SCHEDULED and task.run.record.state is RunState.RUNNING
    return task.awaits_mutation and is_ready and not task.launch


def _can_mutate_early(task: ActiveInstance) -> bool:
    if task.state is not TaskState.NONE or task.launch or task.spec.is_noop or not task.may_mutate_early:
        return False
    is_placeholder = task.map_index == UNMAPPED and task.spec.task_id in task.run.graph.lengths
    return not is_placeholder and _needs_mutation(task)


def _before_mutation(task: ActiveInstance) -> TaskInfo:
    """Return an instance as the hook gets it: with its task's own values, whatever the hook set for an earlier try."""
    record, graph = task.record, task.run.graph
    spec, try_number = graph.tasks[record.task_id], task.next_try_number
    is_retry = try_number > 1 and record.started_at is not None
    return TaskInfo(
        task_id=record.task_id,
        map_index=record.map_index,
        try_number=try_number if try_number > 1 else 0,  # As in Airflow, the first try has no number yet.
        max_tries=record.max_tries,
        state=TaskState.UP_FOR_RETRY if is_retry else TaskState.NONE,
        mutation=Mutation(
            try_number=try_number,
            queue=spec.queue,
            pool=spec.pool,
            pool_slots=spec.pool_slots,
            priority_weight=graph.priority(record.task_id, record.try_number),
            executor=spec.executor,
        ),
    )


def _instances_awaiting(run: ActiveRun, job: MutateInstances) -> dict[int, ActiveInstance]:
    """Return the job's instances that still need its answer, by their position in it."""
    if run.record.graph != job.graph:
        return {}
    found = {}
    for position, info in enumerate(job.instances):
        task = run.find(info.task_id, info.map_index)
        if not task or task not in run.unfinished or task.launch or not _needs_mutation(task):
            continue
        if info.mutation and info.mutation.try_number == task.next_try_number:
            found[position] = task
    return found


def _apply(step: Step, task: ActiveInstance, answer: MutatedInstance) -> None:
    task.set_mutation(step.effects, answer.mutation)
    if answer.max_tries is not None:
        step.changes.update(task.record, max_tries=answer.max_tries)
    task.awaits_mutation = False
    try_schedule(step.effects, task)


def _unknown_executor_failure(step: Step, mutation: Mutation) -> Failure | None:
    if not mutation.executor or not step.mode.checks_deployment or step.settings.executors.named(mutation.executor):
        return None
    return Failure(
        "UnknownExecutor",
        f"the cluster policy {Policy.TASK_INSTANCE} gave it executor={mutation.executor!r}, "
        f"but [core] executor is {step.settings.core.executor!r}",
        fix="Add that executor to the setting, or correct the policy.",
    )


def _on_call_failed(step: Step, asked: list[ActiveInstance], failure: Failure) -> None:
    """Handle a call that hung, crashed or could not load the DAG file."""
    early = [task for task in asked if not _is_waiting(task)]
    for task in early:  # One of these may be the cause, so the next call is made without them.
        task.may_mutate_early = False
    if not early:
        for task in asked:
            _fail_attempt(step, task, failure, is_hooks_fault=failure.kind == POLICY_TIMEOUT)


def _fail_attempt(step: Step, task: ActiveInstance, failure: Failure, *, is_hooks_fault: bool) -> None:
    """Fail the next attempt without a process. If the hook is not the cause, it counts as a launch that is lost."""
    task.may_mutate_early = False
    if not _is_waiting(task):
        try_schedule(step.effects, task)
        return
    task.awaits_mutation = False
    task.set_mutation(step.effects, None)
    launch = attempts.launch(step.effects, task).id
    step.state.launches[launch] = task
    if is_hooks_fault:
        tasks.on_finished(step, Finished(launch=launch, outcome=Outcome.FAILED, failure=failure))
    else:
        tasks.on_interrupted(step, NotStarted(launch, failure))
