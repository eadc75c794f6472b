"""Users' own timetables and partition mappers are code, so a runner is asked what they say."""

from windward.engine import clear_and_mark, run_creation
from windward.model.reasons import Failure, Reason, ReasonCode
from windward.model.records import Dag, Run
from windward.model.schedules import Custom
from windward.model.states import RunState, RunType
from windward.protocol.jobs import CountDue, EvaluateTimetable, TimetableResult
from windward.scheduler import launches
from windward.scheduler.assets import partitions
from windward.scheduler.messages import DagChanged
from windward.scheduler.step import Role, Step

#: How long a paused DAG's timetable may count its due runs, at each load of its file.
COUNT_SECONDS = 1.0


def is_custom(dag: Dag) -> bool:
    return isinstance(dag.spec.timing.schedule, Custom)


def ask_all(step: Step) -> None:
    """One question for each DAG at a time. Another that comes up meanwhile waits for the answer."""
    state = step.state
    for dag_id in [each for each in state.to_consult if each not in state.consulting]:
        del state.to_consult[dag_id]
        if (dag := state.dags[dag_id]).problem or step.role is Role.CLERK:
            continue
        events = partitions.unmapped(step, dag)
        keys = [run.record.partition_key or "" for run in state.active[dag_id].values() if _has_unread_key(run.record)]
        if is_custom(dag) or events or keys:
            state.consulting.add(dag_id)
            question = EvaluateTimetable(
                code=launches.code_of(step, dag_id),
                dag_id=dag_id,
                dialect=dag.spec.dialect,
                last=dag.last_interval,
                manual=[run.logical_date or run.run_after for run in _without_interval(step, dag_id)],
                due=CountDue(until=step.now, seconds=COUNT_SECONDS) if dag.paused and is_custom(dag) else None,
                keys=keys,
                events=events,
                mappers=dag.spec.timing.mappers,
            )
            step.actions.consultations.append(question)


def answered(step: Step, answer: TimetableResult) -> None:
    question = answer.question
    step.state.consulting.discard(question.dag_id)
    dag = step.state.dags[question.dag_id]
    if dag.problem:
        return
    repeats = answer.following and question.last and answer.following.start <= question.last.start
    if answer.error or repeats:
        why = (
            f"{answer.error.location}: {answer.error}".removeprefix(": ")
            if answer.error
            else "it does not move forward"
        )
        step.changes.update(dag, problem=f"its timetable fails ({why})")
        step.actions.notices.append(DagChanged(dag, "stuck"))
        return
    partitions.take_in(step, dag, answer)
    _date_partitions(step, dag, answer)
    if is_custom(dag):
        _follow(step, dag, answer)
    step.tend(dag.dag_id)


def _date_partitions(step: Step, dag: Dag, answer: TimetableResult) -> None:
    dates = dict(zip(answer.question.keys, answer.dates, strict=True))
    for run in list(step.state.active[dag.dag_id].values()):
        if _has_unread_key(run.record) and (key := run.record.partition_key or "") in dates:
            if isinstance(date := dates[key], Failure):
                clear_and_mark.mark_run(step.turn, run, RunState.FAILED)
                step.changes.update(
                    run.record, reason=Reason(ReasonCode.BAD_PARTITION_KEY, detail=step.masker.mask(str(date)))
                )
            else:
                step.changes.update(run.record, partition_date=date, key_unread=False)


def _follow(step: Step, dag: Dag, answer: TimetableResult) -> None:
    question = answer.question
    if question.last == dag.last_interval and dag.dag_id not in step.state.to_consult:
        allowed = run_creation.allows_run_type(dag, RunType.SCHEDULED)
        step.changes.update(dag, next_interval=answer.following if allowed else None)
        step.changes.update(dag, backlog=answer.due.backlog if answer.due and dag.paused else None)
    intervals = dict(zip(question.manual, answer.manual, strict=True))
    for run in _without_interval(step, dag.dag_id):
        if interval := intervals.get(run.logical_date or run.run_after):
            step.changes.update(run, interval_start=interval.start, interval_end=interval.end)


def _has_unread_key(run: Run) -> bool:
    return run.key_unread and run.state is RunState.QUEUED


def _without_interval(step: Step, dag_id: str) -> list[Run]:
    queued = (run.record for run in step.state.active[dag_id].values() if run.record.state is RunState.QUEUED)
    return [run for run in queued if run.logical_date and not run.interval_start]
