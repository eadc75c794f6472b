"""Tasks that wait without a process: for another DAG, a trigger or a person. The engine minds the clock."""

import json
from collections.abc import Iterator
from datetime import datetime

import msgspec
from msgspec.structs import replace

from windward.engine import waiting
from windward.engine.state import ActiveInstance
from windward.model.errors import ConflictError, WindwardError, suggestion
from windward.model.i18n import Phrase
from windward.model.params import params_problem
from windward.model.reasons import ReasonCode
from windward.model.records import Wait
from windward.model.states import SUSPENDED_STATES
from windward.model.waits import ExternalTaskWait, InputWait, IntervalWait, TriggerWait
from windward.protocol import values
from windward.protocol.commands import RespondToApproval
from windward.protocol.jobs import Resume, RunTrigger
from windward.protocol.reports import Suspended, TriggerFired
from windward.queries import lookups, wait_for
from windward.queries.task_api import run_info, task_info
from windward.scheduler import launches
from windward.scheduler.assets import watchers
from windward.scheduler.messages import InputRequested
from windward.scheduler.step import Step
from windward.store import runs


def suspend(step: Step, task: ActiveInstance, report: Suspended) -> None:
    notes = step.cipher.encrypt(msgspec.msgpack.encode((report.notes, list(report.secrets))))
    waiting.suspend(step.turn, task, replace(report, notes=notes))
    if isinstance(report.awaited, InputWait):
        assert task.wait
        question_id = lookups.question_id(task.wait)
        step.actions.notices.append(InputRequested(task.run.record, task.record, report.awaited, question_id))


def take_up(step: Step, task: ActiveInstance) -> None:
    """Begin to look out for what a task waits for: when its process has gone, and after a restart."""
    if not (wait := task.wait) or task.state not in SUSPENDED_STATES:
        return
    step.state.waits[wait.id] = task
    if isinstance(wait.awaited, ExternalTaskWait):
        for key in _keys(wait.awaited):
            step.state.watchings[key][wait.id] = wait.awaited
        _look(step, wait.id, wait.awaited)
    elif isinstance(wait.awaited, IntervalWait):
        step.state.coverings[wait.awaited.dag_id][wait.id] = wait.awaited
        _count(step, wait.id, wait.awaited)
    elif isinstance(wait.awaited, TriggerWait):
        step.state.unstarted_triggers[wait.id] = None


def forget(step: Step, wait: Wait) -> None:
    step.state.waits.pop(wait.id, None)
    step.state.unstarted_triggers.pop(wait.id, None)
    for key in _keys(wait.awaited) if isinstance(wait.awaited, ExternalTaskWait) else ():
        step.state.watchings[key].pop(wait.id, None)
        if not step.state.watchings[key]:
            del step.state.watchings[key]
    if isinstance(wait.awaited, IntervalWait):
        step.state.coverings[wait.awaited.dag_id].pop(wait.id, None)
        if not step.state.coverings[wait.awaited.dag_id]:
            del step.state.coverings[wait.awaited.dag_id]


def review(step: Step) -> None:
    """Look again for the tasks that watch a run which has changed."""
    step.flushed()
    touched, step.touched = step.touched, {}
    replanned, step.replanned = step.replanned, set()
    stale: dict[str, IntervalWait] = {}
    for dag_id in sorted(replanned.intersection(step.state.coverings)):
        coming = step.state.dags[dag_id].next_interval
        for wait_id, wanted in step.state.coverings[dag_id].items():
            reason = step.state.waits[wait_id].record.reason
            if not (reason and reason.code is ReasonCode.WAIT_FOR) or _may_matter(
                coming.due if coming else None, wanted
            ):
                stale[wait_id] = wanted
    for key, task_ids in touched.items():
        run = runs.by_id(step.tx, key)
        for name in (run.run_id, run.logical_date):
            for wait_id, watching in list(step.state.watchings.get((run.dag_id, name), {}).items()):
                if not task_ids.isdisjoint(watching.task_ids or [None]):
                    _look(step, wait_id, watching)
        for wait_id, wanted in step.state.coverings.get(run.dag_id, {}).items():
            is_wanted = wanted.group or not task_ids.isdisjoint([None, *wanted.task_ids])
            if is_wanted and _may_matter(run.interval_end or run.logical_date or run.run_after, wanted):
                stale[wait_id] = wanted
    for wait_id, wanted in stale.items():
        _count(step, wait_id, wanted)


def start_triggers(step: Step) -> None:
    for wait_id in [] if step.state.limits.stopping else list(step.state.unstarted_triggers):
        task = step.state.waits[wait_id]
        run = task.run.record
        if step.state.dags[run.dag_id].removed_at:
            continue
        del step.state.unstarted_triggers[wait_id]
        if task.wait and task.attempt and task.state in SUSPENDED_STATES:
            notes, secrets = _notes(step, task.wait)
            job = RunTrigger(
                id=wait_id,
                code=launches.code_of(step, run.dag_id),
                log=task.attempt.log,
                run=run_info(run),
                task=task_info(task.record),
                notes=notes,
                secrets=secrets,
            )
            step.actions.triggers.append(job)


def fired(step: Step, report: TriggerFired) -> None:
    if task := step.state.waits.get(report.wait):
        waiting.wake(step.turn, task, step.cipher.encrypt(report.news))
    else:
        watchers.ended(step, report)


def respond(step: Step, answer: RespondToApproval) -> None:
    run = step.run_named(answer.dag_id, answer.run_id)
    family = run.families.get(answer.task_id)
    task = family.members.get(answer.map_index) if family else None
    if not (
        task and task.wait and task.state in SUSPENDED_STATES and isinstance(asking := task.wait.awaited, InputWait)
    ):
        raise ConflictError(
            Phrase(
                "Task {task_id!r} is not waiting for an answer in run {run_id}.",
                task_id=answer.task_id,
                run_id=answer.run_id,
            )
        )
    lookups.check_question_is_current(answer.question_id, task.wait)
    answer = replace(answer, options=[_unmasked_option(step, asking, option) for option in answer.options])
    given = json.loads(answer.params)
    if problem := _problem_with(answer, asking) or params_problem(asking.params, given):
        if not isinstance(problem, Phrase):
            problem = problem.partition(". Give it")[0]
        stop = "" if problem.endswith("?") else "."
        raise WindwardError(Phrase("The answer was not taken: {problem}{stop}", problem=problem, stop=stop))
    event = {
        "chosen_options": answer.options,
        "params_input": {name: param.default for name, param in asking.params.items()} | given,
        "responded_at": step.now,
        "responded_by_user": {"id": answer.user, "name": answer.user},
    }
    waiting.wake(step.turn, task, step.cipher.encrypt(values.encode({"event": event})))


def _unmasked_option(step: Step, asking: InputWait, chosen: str) -> str:
    """Return the option that is shown as `chosen`, since one that holds a secret is shown masked."""
    shown_so = [option for option in asking.options if step.masker.mask(option) == chosen]
    return shown_so[0] if len(shown_so) == 1 else chosen


def resume_of(step: Step, wait: Wait) -> Resume:
    notes, secrets = _notes(step, wait)
    return Resume(notes=notes, secrets=secrets, news=wait.news and _opened(step, wait.news), timed_out=wait.timed_out)


def _notes(step: Step, wait: Wait) -> tuple[bytes, list[str]]:
    """With the secrets that the attempt had come by."""
    try:
        content = step.cipher.decrypt(wait.notes, "The task's deferral")
    except WindwardError as error:
        return values.encode({"error": str(error)}), []
    return msgspec.msgpack.decode(content, type=tuple[bytes, list[str]])


def _opened(step: Step, sealed: bytes) -> bytes:
    """Under a lost key there is nothing to resume from. The runner then fails that attempt, and no other."""
    try:
        return step.cipher.decrypt(sealed, "The task's deferral")
    except WindwardError as error:
        return values.encode({"error": str(error)})


def _problem_with(answer: RespondToApproval, asking: InputWait) -> str | None:
    if asking.users and answer.user not in asking.users:
        return Phrase("only {users} may answer", users=", ".join(asking.users))
    for option in answer.options:
        if option not in asking.options:
            others = f"The options are: {', '.join(asking.options)}"
            return f"{option!r} is not an option. {suggestion(option, asking.options, others)}"
    if not answer.options or (len(answer.options) > 1 and not asking.multiple):
        return f"choose {'some' if asking.multiple else 'one'} of: {', '.join(asking.options)}"
    return None


def _look(step: Step, wait_id: str, watching: ExternalTaskWait) -> None:
    task = step.state.waits[wait_id]
    if task.state in SUSPENDED_STATES and runs.external_state(step.flushed(), watching):
        waiting.wake(step.turn, task)


def _may_matter(due: datetime | None, wanted: IntervalWait) -> bool:
    """A DAG that is catching up changes all the time, which should cost nothing for days that it has not reached."""
    return due is None or due > wanted.start or wanted.start == wanted.end


def _count(step: Step, wait_id: str, wanted: IntervalWait) -> None:
    task = step.state.waits[wait_id]
    if task.state in SUSPENDED_STATES:
        waiting.count(step.turn, task, wanted, wait_for.wait_progress(step.flushed(), wanted).coverage)


def _keys(watching: ExternalTaskWait) -> Iterator[tuple[str, str | datetime | None]]:
    names: set[str | datetime] = {*watching.run_ids, *watching.logical_dates}
    return ((watching.dag_id, name) for name in names)
