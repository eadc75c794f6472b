"""The entry point of a runner: receive one job, do it, and report the result."""

import atexit
import contextlib
import json
import os
import socket
import time
import traceback
from typing import NoReturn

import msgspec
from msgspec.structs import asdict

from windward.lint import syntax
from windward.model.states import TaskState
from windward.protocol.fork_server import JOB_VARIABLE
from windward.protocol.jobs import (
    CALLBACK_TIMEOUT,
    FILE_STABLE_SECONDS,
    CheckPolicies,
    DetectDialects,
    DetectedDialects,
    EvaluateTimetable,
    FilterEvents,
    FilterResult,
    LaunchJob,
    ParseFile,
    PolicyCheckResult,
    RenderTemplates,
    RunTask,
    SetTimeout,
    StartTriggerer,
    TimetableResult,
    TryConnection,
)
from windward.protocol.reports import (
    ConnectionTestResult,
    Finished,
    NotStarted,
    Rendered,
    Rendering,
    RenderResult,
    Started,
)
from windward.runner import dag_files, interrupts, spawned_processes, triggers
from windward.runner.attempt import TaskAttempt, run_task, task_not_found
from windward.runner.callbacks import run_callback
from windward.runner.channel import Channel, flush_output
from windward.runner.dag_files import execute_dag_file, find_dag, prepare_imports
from windward.runner.event_filters import filter_events
from windward.runner.failures import failure_from_exception, log_failure
from windward.runner.parse import parse_file
from windward.runner.timetables import evaluate_timetable
from windward.runner.triggers import TriggerHost
from windward.sdk import parse_context, runtime
from windward.sdk.exceptions import AirflowTaskTerminated
from windward.sdk.execution.context import set_current_context
from windward.sdk.execution.variables_and_connections import Connection
from windward.sdk.parse_context import ParseContext
from windward.sdk.user_files import search_path


def run_job_and_exit(descriptor: int) -> NoReturn:
    pid, status = os.getpid(), 1
    try:
        interrupts.listen()
        os.set_inheritable(descriptor, False)
        channel = Channel(socket.socket(fileno=descriptor))
        with runtime.using(channel):
            report = _do(channel)
            if os.getpid() == pid:  # Not in a fork of the task's own that has run off its end.
                _clean_up()
                channel.tell(report)
        status = 0
    except (EOFError, ConnectionError):
        pass  # The supervisor has gone.
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        os._exit(status)


def _clean_up() -> None:
    """Do what Python does at exit. A stop interrupts this, so that the report is still sent."""
    with contextlib.suppress(AirflowTaskTerminated), interrupts.allowed(None, None):
        spawned_processes.shut_down_pools()
        atexit._run_exitfuncs()


def _do(channel: Channel) -> object:
    job = channel.job
    match job:
        case DetectDialects(paths):
            return DetectedDialects({path: syntax.dialect_evidence_if_consistent(path) for path in paths})
        case CheckPolicies():
            return _vet()
        case ParseFile():
            loaded = parse_file(job)
            return msgspec.structs.replace(loaded, reads_secrets=channel.read_secrets)
        case EvaluateTimetable():
            return _consult(job)
        case FilterEvents():
            return _examine(job)
        case RenderTemplates():
            return preview(job)
        case TryConnection():
            return try_connection(job)
        case StartTriggerer():
            _host_triggers(job, channel)
    os.environ[JOB_VARIABLE] = job.id
    with parse_context.parsing(
        ParseContext(job.code.path, job.run.dialect, target=(job.run.dag_id, job.task.task_id))
    ) as reading:
        return _work(job, reading, channel)


def _vet() -> PolicyCheckResult:
    try:
        prepare_imports(*search_path(os.path.join(runtime.settings().dags_folder, "")))
    except BaseException as error:
        return PolicyCheckResult(failure_from_exception(error))
    return PolicyCheckResult()


def _consult(job: EvaluateTimetable) -> TimetableResult:
    with parse_context.parsing(ParseContext(job.code.path, job.dialect, target=(job.dag_id, ""))) as reading:
        try:
            return evaluate_timetable(job, find_dag(reading, job.dag_id))
        except BaseException as error:
            return TimetableResult(question=job, error=failure_from_exception(error))


def _examine(job: FilterEvents) -> FilterResult:
    with parse_context.parsing(ParseContext(job.code.path, job.dialect, target=(job.dag_id, ""))) as reading:
        try:
            return filter_events(job, find_dag(reading, job.dag_id))
        except BaseException as error:
            return FilterResult(question=job, error=failure_from_exception(error))


def _host_triggers(job: StartTriggerer, channel: Channel) -> NoReturn:
    with parse_context.parsing(ParseContext(job.code.path, job.dialect, target=(job.dag_id, ""))) as reading:
        if job.dag_id:
            channel.follow_orders(TriggerHost(channel.tell, triggers.triggers_in(reading, job.dag_id)).obey)
        # The file may define a trigger, or put one's module on the path. If it is broken, most can still run.
        with contextlib.suppress(Exception, SystemExit):
            execute_dag_file(reading)
        channel.follow_orders(TriggerHost(channel.tell).obey)


def _work(job: LaunchJob, reading: ParseContext, channel: Channel) -> object:
    try:
        dag = find_dag(reading, job.run.dag_id)
    except BaseException as error:
        return NotStarted(job.id, log_failure("The DAG file does not load", error))
    if job.task.task_id and job.task.task_id not in dag.task_dict and _was_just_saved(job.code.path):
        return NotStarted(job.id, task_not_found(job))
    if not isinstance(job, RunTask):
        channel.tell(SetTimeout(CALLBACK_TIMEOUT))
        return run_callback(job, dag)
    code = dag_files.snapshot()
    is_new = code.version != job.code.version
    channel.tell(
        Started(
            launch=job.id, hostname=socket.gethostname(), code_version=code.version, snapshot=code if is_new else None
        )
    )
    return run_task(job, dag, channel)


def _was_just_saved(path: str) -> bool:
    """If so, the rest of it may still be on its way."""
    try:
        return abs(time.time() - os.stat(path).st_ctime) < FILE_STABLE_SECONDS
    except OSError:
        return True


_TRIAL_CONN_ID = "on_trial"


class _RenderingKeeper:
    """Takes an attempt's reports in place of a supervisor, and keeps only its rendered fields."""

    def __init__(self) -> None:
        self.rendering = Rendering()

    def tell(self, news: object) -> None:
        if isinstance(news, Rendered):
            self.rendering = news.content

    def settle(self, result: Finished) -> TaskState | None:
        raise AssertionError("a preview has no result")


def preview(job: RenderTemplates) -> RenderResult:
    """Render the task's templates as its first attempt would. Nothing of the task is executed."""
    launch, keeper = job.launch, _RenderingKeeper()
    wanted = (launch.run.dag_id, launch.task.task_id)
    with parse_context.parsing(ParseContext(launch.code.path, launch.run.dialect, target=wanted)) as reading:
        try:
            task = find_dag(reading, launch.run.dag_id).task_dict.get(launch.task.task_id)
            if not task:
                return RenderResult(error=task_not_found(launch))
            attempt = TaskAttempt(launch, task, keeper, test_mode=False)
            with set_current_context(attempt.context):
                attempt.render()
        except BaseException as error:
            return RenderResult(keeper.rendering, failure_from_exception(error))
    return RenderResult(keeper.rendering)


def try_connection(job: TryConnection) -> ConnectionTestResult:
    # Hooks look a connection up by its id, and this one need not be stored.
    os.environ[f"AIRFLOW_CONN_{_TRIAL_CONN_ID.upper()}"] = json.dumps(asdict(job.connection))
    try:
        prepare_imports(*search_path(os.path.join(runtime.settings().dags_folder, "")))
        works, message = Connection.get(_TRIAL_CONN_ID).test_connection()
    except BaseException as error:
        works, message = False, str(failure_from_exception(error))
    return ConnectionTestResult(bool(works), str(message).encode(errors="backslashreplace").decode())
