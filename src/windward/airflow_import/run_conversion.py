"""The task instances of one of Airflow's runs, with their tries."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from windward.engine.graph import Graph
from windward.logs import airflow
from windward.migrating import cells
from windward.migrating.job import Job
from windward.migrating.source import Row
from windward.model.failures import STOPPED, Failure
from windward.model.reasons import Reason, Why
from windward.model.records import UNMAPPED, Attempt, Run, TaskInstance
from windward.model.spec import TaskSpec
from windward.model.states import ACTIVE, BAD, FINAL, SUSPENDED, RunState
from windward.model.states import TaskState as S

#: How many of a task's latest tries are kept.
MAX_TRIES = 1000

_STATES = {str(each): each for each in S} | {None: S.NONE, "shutdown": S.RESTARTING, "sensing": S.DEFERRED}
_LINED_UP = (S.SCHEDULED, S.QUEUED)
_UNDER_WAY = (S.RUNNING, S.RESTARTING, *SUSPENDED)
_FAILED = Failure("Failed", "in Airflow; its log has the cause")
_CUT_OFF = Failure(STOPPED, "Airflow had not finished this try")
_FORGOTTEN = Failure(STOPPED, "Airflow kept no record of this try")


def converted(
    job: Job, run: Run, graph: Graph, rows: Sequence[Row], earlier: Iterable[Row]
) -> tuple[list[TaskInstance], list[Attempt]]:
    history: dict[tuple[str, int], dict[int, Row]] = defaultdict(dict)
    for row in earlier:
        history[row.task_id, row.map_index][row.try_number] = row
    tasks, attempts = [], list[Attempt]()
    for row in rows:
        try:
            task, tries = _task(
                job, run, graph.tasks.get(row.task_id), row, history.get((row.task_id, row.map_index), {})
            )
        except cells.UnreadableError as error:
            raise cells.UnreadableError(f"in task {row.task_id!r}, {error}") from None
        tasks.append(task)
        attempts += tries
    return tasks, attempts


def give_key(run: Run, key: int, tasks: Iterable[TaskInstance], attempts: Iterable[Attempt]) -> None:
    run.id = key
    for task in tasks:
        task.run = key
    for position, attempt in enumerate(attempts):
        attempt.run, attempt.log = key, airflow.name_of(key, position)


def rule_out(task: TaskInstance, graph: Graph, choice: object) -> None:
    """`choice` is what a branch or a short-circuit left in its XCom."""
    children = graph.children.get(task.task_id, [])
    match choice:
        case {"followed": list(followed)}:
            task.ruled_out = [name for name in children if name not in followed]
        case {"skipped": list(skipped)}:
            task.ruled_out = [name for name in skipped if isinstance(name, str)]


def explain(run: Run, graph: Graph, tasks: Sequence[TaskInstance]) -> None:
    """Airflow records no reasons, so these are the ones that follow from the states."""
    skippers = {(name, task.map_index): task.task_id for task in tasks for name in task.ruled_out}
    bad, skipped = ({task.task_id for task in tasks if task.state in states} for states in (BAD, [S.SKIPPED]))
    for task in (
        each for each in tasks if each.state in (S.SKIPPED, S.UPSTREAM_FAILED) and each.task_id in graph.tasks
    ):
        spec, causes = graph.tasks[task.task_id], skipped if task.state is S.SKIPPED else bad
        by = skippers.get((task.task_id, task.map_index)) or skippers.get((task.task_id, UNMAPPED))
        if by and task.state is S.SKIPPED:
            task.reason = Reason(Why.SKIPPED_BY, by)
        elif parent := next((name for name in spec.upstream if name in causes), None):
            task.reason = Reason(Why.TRIGGER_RULE, parent, spec.trigger_rule)
    failed = [task.task_id for task in tasks if task.state is S.FAILED]
    if failed and run.state is RunState.FAILED and not run.reason:
        run.reason = Reason(Why.TASK_FAILED, min(failed, key=lambda name: graph.position.get(name, 0)))


def _task(
    job: Job, run: Run, spec: TaskSpec | None, row: Row, history: dict[int, Row]
) -> tuple[TaskInstance, list[Attempt]]:
    theirs, now = cells.choice(row.state, "state", _STATES), job.step.now
    is_cut_off = theirs in _UNDER_WAY or (theirs in _LINED_UP and bool(row.next_method))
    tries = cells.number(row.try_number or 0, "try_number")
    if job.source.version >= (2, 10):  # From then on a try is counted when it is scheduled.
        tries -= theirs in _LINED_UP and not is_cut_off
    else:  # Before, it was counted when it started, and taken back while it waited.
        tries += is_cut_off and theirs not in (S.RUNNING, S.RESTARTING)
    max_tries = cells.number(row.max_tries or 0, "max_tries")
    task = TaskInstance(
        run=run.id,
        task_id=cells.name(row.task_id, "task_id"),
        map_index=cells.number(row.map_index, "map_index"),
        try_number=max(tries, 0),
        max_tries=max_tries + is_cut_off,  # As after a crash, it runs again without using a retry.
        result_length=cells.number(row.length, "map length")
        if theirs is S.SUCCESS and row.length is not None
        else None,
        label=cells.label(row.rendered_map_index, "rendered_map_index"),
        note=job.step.note_on(run, cells.maybe_text(row.note, "note")),
    )
    is_open = run.state in ACTIVE
    if theirs in FINAL or (theirs is S.UP_FOR_RETRY and is_open and spec):
        task.state, task.started_at = theirs, cells.maybe_moment(row.start_date, "start_date")
        task.ended_at = cells.maybe_moment(row.end_date, "end_date") or task.started_at or run.ended_at or now
        if theirs is S.UP_FOR_RETRY and spec:
            task.not_before = min(task.ended_at, now) + spec.retry_delay
    elif is_open and not spec:
        task.state, task.ended_at = S.REMOVED, now
    if task.state not in FINAL and is_open:
        task.reason = Reason(Why.RUN_QUEUED)
    elif task.state is S.REMOVED:
        task.reason = Reason(Why.MAP_SHRANK if spec else Why.NOT_IN_DAG)
    if spec and spec.is_noop and not row.hostname:
        return task, []
    has_own = row.start_date and (is_cut_off or theirs in (S.SUCCESS, S.FAILED, S.SKIPPED, S.UP_FOR_RETRY))
    known = {task.try_number: row} | history if has_own else history
    # Clearing raises max_tries. If that never happened, only a failure can have led to another try.
    assumed = S.FAILED if spec and max_tries == spec.retries else S.RESTARTING
    numbers = range(max(task.try_number - MAX_TRIES, 0) + 1, task.try_number + 1)
    return task, [_attempt(run, task, number, known.get(number), assumed) for number in numbers]


def _attempt(run: Run, task: TaskInstance, number: int, row: Row | None, assumed: S) -> Attempt:
    state, started, ended, queued = assumed, None, None, None
    if row:
        state = cells.choice(row.state, "state", _STATES)
        state = S.FAILED if state is S.UP_FOR_RETRY else state if state in FINAL else S.RESTARTING
        started, ended = cells.maybe_moment(row.start_date, "start_date"), cells.maybe_moment(row.end_date, "end_date")
        queued = cells.maybe_moment(row.queued_dttm, "queued_dttm")
    return Attempt(
        run=run.id,
        task_id=task.task_id,
        map_index=task.map_index,
        try_number=number,
        state=state,
        log="",
        queued_at=queued or started or run.queued_at,
        started_at=started,
        ended_at=ended or started or run.queued_at,
        hostname=cells.label(row.hostname, "hostname") if row else None,
        failure={S.FAILED: _FAILED, S.RESTARTING: _CUT_OFF if row else _FORGOTTEN}.get(state),
    )
