"""Users' own timetables are code, so a runner is asked for their dates."""

from windward.model.records import Dag, Run
from windward.model.schedules import Custom
from windward.model.states import RunState, RunType
from windward.protocol.jobs import Consult, Consulted
from windward.scheduler import jobs
from windward.scheduler.messages import DagChanged
from windward.scheduler.step import Role, Step


def is_custom(dag: Dag) -> bool:
    return isinstance(dag.spec.timing.schedule, Custom)


def ask_all(step: Step) -> None:
    """One question for each DAG at a time. Another that comes up meanwhile waits for the answer."""
    state = step.state
    for dag_id in [each for each in state.to_consult if each not in state.consulting]:
        del state.to_consult[dag_id]
        if is_custom(dag := state.dags[dag_id]) and not dag.problem and step.role is not Role.CLERK:
            state.consulting.add(dag_id)
            question = Consult(
                code=jobs.code_of(step, dag_id),
                dag_id=dag_id,
                dialect=dag.spec.dialect,
                last=dag.last_interval,
                manual=[run.logical_date or run.run_after for run in _without_interval(step, dag_id)],
            )
            step.actions.consultations.append(question)


def answered(step: Step, answer: Consulted) -> None:
    question = answer.question
    step.state.consulting.discard(question.dag_id)
    dag = step.state.dags[question.dag_id]
    if not is_custom(dag) or dag.problem:
        return
    repeats = answer.following and question.last and answer.following.start <= question.last.start
    if answer.error or repeats:
        why = f"{answer.error.place}: {answer.error}".removeprefix(": ") if answer.error else "it does not move forward"
        step.changes.update(dag, problem=f"its timetable fails ({why})")
        step.actions.notices.append(DagChanged(dag, "stuck"))
        return
    if question.last == dag.last_interval and dag.dag_id not in step.state.to_consult:
        allowed = dag.spec.allowed_run_types is None or RunType.SCHEDULED in dag.spec.allowed_run_types
        step.changes.update(dag, next_interval=answer.following if allowed else None)
    intervals = dict(zip(question.manual, answer.manual, strict=True))
    for run in _without_interval(step, dag.dag_id):
        if interval := intervals.get(run.logical_date or run.run_after):
            step.changes.update(run, interval_start=interval.start, interval_end=interval.end)
    step.tend(dag.dag_id)


def _without_interval(step: Step, dag_id: str) -> list[Run]:
    queued = (run.record for run in step.state.active[dag_id].values() if run.record.state is RunState.QUEUED)
    return [run for run in queued if run.logical_date and not run.interval_start]
