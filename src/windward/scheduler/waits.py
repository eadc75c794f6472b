"""Handles tasks that wait without a process: for another DAG, a trigger or an answer. The engine handles time."""

import json
from datetime import datetime

import msgspec
from msgspec.structs import replace

from windward.engine import attempts
from windward.engine.run import try_schedule
from windward.engine.state import ActiveInstance
from windward.model.errors import ConflictError, WindwardError, suggestion
from windward.model.i18n import Phrase
from windward.model.params import params_problem
from windward.model.reasons import ReasonCode
from windward.model.records import Wait
from windward.model.waits import ExternalTaskWait, IntervalWait, QuestionWait, TriggerWait
from windward.protocol import values
from windward.protocol.commands import AnswerQuestion
from windward.protocol.jobs import Resume, RunTrigger
from windward.protocol.reports import Suspended, TriggerFired
from windward.queries import lookups, wait_for
from windward.queries.task_api import run_info, task_info
from windward.scheduler import launches
from windward.scheduler.assets import watchers
from windward.scheduler.messages import QuestionAsked, RestartTriggers
from windward.scheduler.step import Step
from windward.store import runs


def suspend(step: Step, task: ActiveInstance, report: Suspended) -> None:
    """Store what a task waits for. Its resume state is encrypted, since it can hold a trigger's credentials."""
    encrypted = step.cipher.encrypt(msgspec.msgpack.encode((report.resume_state, list(report.secrets))))
    attempts.suspend(step.effects, task, replace(report, resume_state=encrypted))
    if isinstance(report.awaited, QuestionWait):
        assert task.wait
        question_id = lookups.question_id(task.wait)
        step.actions.notices.append(QuestionAsked(task.run.record, task.record, report.awaited, question_id))


def register(step: Step, task: ActiveInstance) -> None:
    """Start to track a suspended task's wait, and resume the task at once if that is already over."""
    wait, index = task.wait, step.state.waits
    if not wait or not task.is_suspended:
        return
    index.tasks[wait.id] = task
    awaited = wait.awaited
    if isinstance(awaited, ExternalTaskWait):
        for key in _run_keys(awaited):
            index.on_runs.setdefault(key, {})[wait.id] = awaited
        _check_external_task(step, wait.id, awaited)
    elif isinstance(awaited, IntervalWait):
        index.on_intervals.setdefault(awaited.dag_id, {})[wait.id] = awaited
        _check_interval(step, wait.id, awaited)
    elif isinstance(awaited, TriggerWait):
        index.unstarted_triggers[wait.id] = None


def unregister(step: Step, wait: Wait) -> None:
    """Stop tracking a wait that has been removed."""
    index, awaited = step.state.waits, wait.awaited
    if not index.tasks.pop(wait.id, None):
        return
    index.unstarted_triggers.pop(wait.id, None)
    if isinstance(awaited, ExternalTaskWait):
        for key in _run_keys(awaited):
            del index.on_runs[key][wait.id]
            if not index.on_runs[key]:
                del index.on_runs[key]
    elif isinstance(awaited, IntervalWait):
        del index.on_intervals[awaited.dag_id][wait.id]
        if not index.on_intervals[awaited.dag_id]:
            del index.on_intervals[awaited.dag_id]


def note_changes(step: Step) -> None:
    """Add to `WaitIndex.to_check` the waits for other DAGs whose runs or schedules have changed."""
    index = step.state.waits
    if index.on_runs or index.on_intervals:
        step.flush()  # The index learns of changes when they are saved.
    changed_runs, changed_dags = dict(index.changed_runs), sorted(index.changed_dags)
    index.changed_runs.clear()
    index.changed_dags.clear()
    for dag_id in changed_dags:
        for wait_id, awaited in index.on_intervals.get(dag_id, {}).items():
            upcoming, reason = step.state.dags[dag_id].next_interval, index.tasks[wait_id].record.reason
            shows_progress = reason and reason.code is ReasonCode.WAIT_FOR
            if not shows_progress or not upcoming or _can_affect(upcoming.due, awaited):
                index.to_check[wait_id] = None
    for run in runs.by_keys(step.tx, list(changed_runs)) if changed_runs else []:
        task_ids = changed_runs[run.id]
        for name in (run.run_id, run.logical_date):
            for wait_id, external in index.on_runs.get((run.dag_id, name), {}).items():
                if not task_ids.isdisjoint(external.task_ids or [None]):
                    index.to_check[wait_id] = None
        for wait_id, awaited in index.on_intervals.get(run.dag_id, {}).items():
            is_relevant = awaited.group or not task_ids.isdisjoint([None, *awaited.task_ids])
            if is_relevant and _can_affect(run.interval_end or run.logical_date or run.run_after, awaited):
                index.to_check[wait_id] = None


def check(step: Step, wait_id: str) -> None:
    """Check a wait for another DAG again, unless it has ended."""
    task = step.state.waits.tasks.get(wait_id)
    awaited = task.wait.awaited if task and task.wait else None
    if isinstance(awaited, ExternalTaskWait):
        _check_external_task(step, wait_id, awaited)
    elif isinstance(awaited, IntervalWait):
        _check_interval(step, wait_id, awaited)


def start_trigger(step: Step, wait_id: str) -> None:
    """Hand the trigger of a newly deferred task to the triggerer, unless its wait has ended or its DAG is gone."""
    index = step.state.waits
    task = index.tasks.get(wait_id)
    if not task or step.state.dags[task.run.record.dag_id].removed_at:
        return
    run = task.run.record
    del index.unstarted_triggers[wait_id]
    if task.wait and task.attempt and task.is_suspended:
        step.add_work(statements=1)  # Decrypting its state and sending it cost about as much.
        resume = resume_info(step, task.wait)
        job = RunTrigger(
            id=wait_id,
            code=launches.dag_code(step, run.dag_id),
            log=task.attempt.log,
            run=run_info(run),
            task=task_info(task.record),
            resume_state=resume.resume_state,
            secrets=resume.secrets,
        )
        step.actions.triggers.append(job)


def restart_triggers(step: Step, _: RestartTriggers) -> list[str]:
    """Start the triggers of all deferred tasks and all watchers, and return the ids of those triggers."""
    index = step.state.waits
    deferred = [
        wait_id
        for wait_id, task in index.tasks.items()
        if task.is_suspended and task.wait and isinstance(task.wait.awaited, TriggerWait)
    ]
    index.unstarted_triggers |= dict.fromkeys(deferred)
    for wait_id in deferred:
        try_schedule(step.effects, index.tasks[wait_id])  # Its timeout may have been put off until now.
    if not step.state.limits.stopping:
        step.actions.triggers += step.state.watchers.running.values()
    return deferred


def on_trigger_fired(step: Step, report: TriggerFired) -> None:
    """Resume the deferred task whose trigger has ended, or handle the end of an asset watcher."""
    if task := step.state.waits.tasks.get(report.wait):
        attempts.resume(step.effects, task, step.cipher.encrypt(report.event))
    else:
        watchers.on_ended(step, report)


def answer_question(step: Step, answer: AnswerQuestion) -> None:
    """Check a user's answer to a question, and resume its task with it."""
    task = step.get_run(answer.dag_id, answer.run_id).find(answer.task_id, answer.map_index)
    if not (task and task.wait and task.is_suspended and isinstance(task.wait.awaited, QuestionWait)):
        message = Phrase(
            "Task {task_id!r} is not waiting for an answer in run {run_id}.",
            task_id=answer.task_id,
            run_id=answer.run_id,
        )
        raise ConflictError(message)
    question = task.wait.awaited
    lookups.check_question_is_current(answer.question_id, task.wait)
    answer = replace(answer, options=[_unmasked_option(step, question, option) for option in answer.options])
    params = json.loads(answer.params)
    if problem := _answer_problem(answer, question) or params_problem(question.params, params):
        if not isinstance(problem, Phrase):
            problem = problem.partition(". Give it")[0]
        stop = "" if problem.endswith("?") else "."
        raise WindwardError(Phrase("The answer was rejected: {problem}{stop}", problem=problem, stop=stop))
    event = {
        "chosen_options": answer.options,
        "params_input": {name: param.default for name, param in question.params.items()} | params,
        "responded_at": step.now,
        "responded_by_user": {"id": answer.user, "name": answer.user},
    }
    attempts.resume(step.effects, task, step.cipher.encrypt(values.encode({"event": event})))


def resume_info(step: Step, wait: Wait) -> Resume:
    """Decrypt what a suspended attempt needs to continue. If the key is lost, the runner gets that error instead."""
    event = None
    try:
        decrypted = step.cipher.decrypt(wait.resume_state, "The task's deferral")
        state, secrets = msgspec.msgpack.decode(decrypted, type=tuple[bytes, list[str]])
        if wait.event:
            event = step.cipher.decrypt(wait.event, "The task's deferral")
    except WindwardError as error:
        state, secrets = values.encode({"error": str(error)}), []
        event = state if wait.event else None
    return Resume(resume_state=state, secrets=secrets, event=event, timed_out=wait.timed_out)


def _unmasked_option(step: Step, question: QuestionWait, chosen: str) -> str:
    """Return the option that is displayed as `chosen`, since one that holds a secret is displayed masked."""
    matching = [option for option in question.options if step.masker.mask(option) == chosen]
    return matching[0] if len(matching) == 1 else chosen


def _answer_problem(answer: AnswerQuestion, question: QuestionWait) -> str | None:
    if question.users and answer.user not in question.users:
        return Phrase("only {users} may answer", users=", ".join(question.users))
    listed = ", ".join(question.options)
    for option in answer.options:
        if option not in question.options:
            return f"{option!r} is not an option. {suggestion(option, question.options, f'The options are: {listed}')}"
    if not answer.options or (len(answer.options) > 1 and not question.multiple):
        return f"choose {'some' if question.multiple else 'one'} of: {listed}"
    return None


def _check_external_task(step: Step, wait_id: str, awaited: ExternalTaskWait) -> None:
    task = step.state.waits.tasks[wait_id]
    if task.is_suspended and runs.external_state(step.tx, awaited):
        attempts.resume(step.effects, task)


def _check_interval(step: Step, wait_id: str, awaited: IntervalWait) -> None:
    task = step.state.waits.tasks[wait_id]
    if task.is_suspended:
        attempts.report_progress(step.effects, task, awaited, wait_for.wait_progress(step.tx, awaited).counts)


def _can_affect(due: datetime, awaited: IntervalWait) -> bool:
    """Return whether a run that is due at `due` can affect the wait. Runs before the awaited window cannot."""
    return due > awaited.start or awaited.start == awaited.end


def _run_keys(awaited: ExternalTaskWait) -> set[tuple[str, str | datetime]]:
    names: list[str | datetime] = [*awaited.run_ids, *awaited.logical_dates]
    return {(awaited.dag_id, name) for name in names}
