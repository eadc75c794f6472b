"""What is printed of each kind of record. The fields keep Airflow's names."""

from collections.abc import Sequence

from windward.cli.output import Row
from windward.model.reasons import ReasonCode
from windward.model.records import UNMAPPED, Attempt, Dag, DagFile, Run, TaskInstance, Wait
from windward.model.states import TERMINAL_STATES, TaskState
from windward.model.waits import InputWait
from windward.queries import formatting, lookups

DAG_COLUMNS = ("dag_id", "is_paused", "schedule", "next_run", "airflow", "dialect_reason", "note")
RUN_COLUMNS = ("run_id", "state", "logical_date", "start_date", "duration", "reason")
TASK_COLUMNS = ("task_id", "map_index", "rendered_map_index", "state", "try_number", "start_date", "duration", "reason")
QUESTION_COLUMNS = ("dag_id", "task_id", "map_index", "run_id", "question_id", "subject", "options", "params")
#: What a narrow terminal does without, first to last.
SPARE_COLUMNS = ("dialect_reason", "start_date", "logical_date", "airflow", "next_run")


def of_dag(dag: Dag) -> Row:
    spec = dag.spec
    notes = (dag.problem, dag.pause_reason and f"paused: {dag.pause_reason}", *spec.warnings)
    return {
        "dag_id": dag.dag_id,
        "fileloc": dag.path,
        "owners": spec.owners,
        "tags": spec.tags,
        "description": spec.description,
        "is_paused": dag.paused,
        "schedule": formatting.schedule(spec.timing),
        "next_run": dag.next_interval and dag.next_interval.end,
        "dialect": spec.dialect.value,
        "dialect_reason": dag.dialect_reason,
        "airflow": str(spec.dialect),
        "note": "; ".join(filter(None, notes)),
    }


def of_broken_file(file: DagFile) -> Row:
    assert file.error
    frame = file.error.frames[0] if file.error.frames else None
    return {
        "filepath": file.path,
        "line": frame and frame.line,
        "error": f"{file.error.location}: {file.error}".removeprefix(": "),
    }


def of_run(run: Run, tasks: Sequence[TaskInstance] = ()) -> Row:
    return {
        "dag_id": run.dag_id,
        "run_id": run.run_id,
        "dag_run_id": run.run_id,
        "run_type": run.run_type,
        "state": run.state,
        "logical_date": run.logical_date,
        "execution_date": run.logical_date,
        "run_after": run.run_after,
        "partition_key": run.partition_key,
        "partition_date": run.partition_date,
        "data_interval_start": run.interval_start,
        "data_interval_end": run.interval_end,
        "start_date": run.started_at,
        "end_date": run.ended_at,
        "duration": formatting.duration(run.started_at, run.ended_at),
        "reason": str(run.reason) if run.reason else _what_holds_up(tasks),
    }


def _what_holds_up(tasks: Sequence[TaskInstance]) -> str | None:
    """Of a run in which nothing is running."""
    if any(task.state in (TaskState.QUEUED, TaskState.RUNNING) for task in tasks):
        return None
    waiting = (
        task
        for task in tasks
        if task.state not in TERMINAL_STATES and task.reason and task.reason.code != ReasonCode.UPSTREAM
    )
    return next((f"task {formatting.task_name(task)}: {task.reason}" for task in waiting), None)


def of_task(run: Run, task: TaskInstance, attempts: list[Attempt], beyond: str = "") -> Row:
    failure = attempts[-1].failure if attempts and task.state in (TaskState.FAILED, TaskState.UP_FOR_RETRY) else None
    return {
        "dag_id": run.dag_id,
        "run_id": run.run_id,
        "logical_date": run.logical_date,
        "execution_date": run.logical_date,
        "task_id": task.task_id,
        "map_index": None if task.map_index == UNMAPPED else task.map_index,
        "state": None if task.state is TaskState.NONE else task.state,
        "rendered_map_index": task.label,
        "try_number": task.try_number,
        "start_date": task.started_at,
        "end_date": task.ended_at,
        "duration": formatting.duration(task.started_at, task.ended_at),
        "reason": "; ".join(str(each) for each in (task.reason, failure, beyond) if each) or None,
    }


def of_question(run: Run, wait: Wait, asking: InputWait) -> Row:
    return {
        "dag_id": run.dag_id,
        "task_id": wait.task_id,
        "map_index": None if wait.map_index == UNMAPPED else wait.map_index,
        "run_id": run.run_id,
        "question_id": lookups.question_id(wait),
        "subject": asking.subject,
        "body": asking.body,
        "options": asking.options,
        "params": list(asking.params),
        "assigned_users": asking.users,
        "timeout_at": wait.timeout_at,
    }
