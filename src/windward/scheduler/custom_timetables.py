"""Has a runner evaluate a DAG's custom timetable or partition mappers, which are user code, and applies the result."""

from windward.engine import clear_and_mark, run_creation
from windward.model.reasons import Failure, Reason, ReasonCode
from windward.model.records import Dag, Run
from windward.model.states import RunState, RunType
from windward.protocol.jobs import CountDue, EvaluateTimetable, TimetableResult
from windward.scheduler import launches
from windward.scheduler.assets import partitions
from windward.scheduler.messages import DagChanged
from windward.scheduler.state import CallKind
from windward.scheduler.step import Step

#: How long a paused DAG's timetable may spend counting its due runs, each time that its file is parsed.
COUNT_SECONDS = 1.0


def build_call(step: Step, dag_id: str) -> EvaluateTimetable | None:
    """Return the job that asks for all that the DAG needs from its timetable, or None if it needs nothing."""
    dag = step.state.dags.get(dag_id)
    if not dag or dag.problem:
        return None
    is_custom = run_creation.has_custom_timetable(dag)
    events = partitions.unmapped_events(step, dag)
    queued = _queued_runs(step, dag)
    keys = [run.partition_key or "" for run in queued if run.partition_date_pending]
    if not (is_custom or events or keys):
        return None
    return EvaluateTimetable(
        code=launches.dag_code(step, dag_id),
        dag_id=dag_id,
        dialect=dag.spec.dialect,
        last=dag.last_interval,
        parse_delay=dag.parse_delay,
        manual=[run.logical_date for run in queued if run.logical_date and not run.interval_start],
        due=CountDue(until=step.now, seconds=COUNT_SECONDS) if dag.paused and is_custom else None,
        keys=keys,
        events=events,
        mappers=dag.spec.timing.mappers,
    )


def on_result(step: Step, result: TimetableResult) -> None:
    """Store the next run, the dates of manual runs and the partitions of events that a runner has computed."""
    dag = step.state.dags.get(result.job.dag_id)
    step.state.runner_calls.finish(CallKind.TIMETABLE, result.job.dag_id)
    if not dag or dag.problem:
        return
    if problem := _problem_with(result):
        step.changes.update(dag, problem=f"its timetable fails ({problem})")
        step.actions.notices.append(DagChanged(dag, "stuck"))
        return
    partitions.apply_mapping(step, dag, result)
    _set_partition_dates(step, dag, result)
    if run_creation.has_custom_timetable(dag):
        _set_next_run(step, dag, result)
        _set_manual_intervals(step, dag, result)
    step.mark_dirty(dag.dag_id)


def _problem_with(result: TimetableResult) -> str | None:
    if result.error:
        return result.error.with_location
    last = result.job.last
    if result.next_run and last and result.next_run.start <= last.start:
        return "it does not move forward"
    return None


def _set_partition_dates(step: Step, dag: Dag, result: TimetableResult) -> None:
    """Give manual runs the dates of their partition keys, and fail those whose key is invalid."""
    dates = dict(zip(result.job.keys, result.dates, strict=True))
    for run in _queued_runs(step, dag):
        key = run.partition_key or ""
        if not run.partition_date_pending or key not in dates:
            continue
        if isinstance(dates[key], Failure):
            clear_and_mark.mark_run(step.effects, step.state.runs.active[dag.dag_id][run.id], RunState.FAILED)
            detail = step.masker.mask(str(dates[key]))
            step.changes.update(run, reason=Reason(ReasonCode.BAD_PARTITION_KEY, detail=detail))
        else:
            _update_run(step, run, partition_date=dates[key], partition_date_pending=False)


def _set_next_run(step: Step, dag: Dag, result: TimetableResult) -> None:
    is_requested_again = (CallKind.TIMETABLE, dag.dag_id) in step.state.runner_calls.requested
    if result.job.last != dag.last_interval or is_requested_again:
        return
    step.changes.update(
        dag,
        next_interval=result.next_run if run_creation.allows_run_type(dag, RunType.SCHEDULED) else None,
        backlog=result.due.backlog if result.due and dag.paused else None,
    )
    run_creation.drop_parse_delay_if_over(step.effects, dag, dag.next_interval)


def _set_manual_intervals(step: Step, dag: Dag, result: TimetableResult) -> None:
    intervals = dict(zip(result.job.manual, result.manual, strict=True))
    for run in _queued_runs(step, dag):
        if run.logical_date in intervals and not run.interval_start:
            interval = intervals[run.logical_date]
            _update_run(step, run, interval_start=interval.start, interval_end=interval.end)


def _queued_runs(step: Step, dag: Dag) -> list[Run]:
    return step.state.runs.active[dag.dag_id].waiting_for_timetable()


def _update_run(step: Step, run: Run, **fields: object) -> None:
    """Give a queued run what it has waited for, and have it checked again."""
    step.changes.update(run, **fields)
    active = step.state.runs.active[run.dag_id]
    active[run.id] = active[run.id]
