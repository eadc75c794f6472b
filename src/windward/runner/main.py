"""The entry point of a runner: receive one job, do it, and report the result."""

import atexit
import json
import logging
import os
import socket
import time
import traceback
from contextlib import AbstractContextManager, suppress
from typing import NoReturn

from msgspec.structs import asdict, replace

from windward.lint import syntax
from windward.model.dialects import Dialect
from windward.model.errors import WindwardError
from windward.model.spec import Policy
from windward.protocol import jobs
from windward.protocol.fork_server import JOB_VARIABLE
from windward.protocol.jobs import EvaluateTimetable, FilterEvents, FilterResult, LaunchJob, RunTask, TimetableResult
from windward.protocol.pods import Manifest
from windward.protocol.reports import ConnectionTestResult, NotStarted, Rendering, RenderResult, Started
from windward.runner import dag_files, interrupts, listeners, mutations, observed_jobs, spawned_processes, triggers
from windward.runner.attempt import TaskAttempt, run_task, task_not_found
from windward.runner.callbacks import run_callback
from windward.runner.channel import Channel, NullReporter, flush_output
from windward.runner.dag_files import execute_dag_file, find_dag, prepare_imports
from windward.runner.failures import failure_from_exception, log_failure
from windward.runner.parse import parse_file
from windward.runner.schedules import evaluate_timetable, filter_events
from windward.sdk import parse_context, plugins, policies, runtime
from windward.sdk.exceptions import AirflowTaskTerminated
from windward.sdk.execution import xcom_backends
from windward.sdk.execution.context import set_current_context
from windward.sdk.execution.variables_and_connections import Connection
from windward.sdk.parse_context import ParseContext, search_path

log = logging.getLogger("airflow.task")

_TEST_CONN_ID = "on_trial"


def run_job_and_exit(descriptor: int) -> NoReturn:
    """Receive a job from the socket with this descriptor, do it, send its last report and exit."""
    pid, status = os.getpid(), 1
    try:
        interrupts.install_handlers()
        os.set_inheritable(descriptor, False)
        channel = Channel(socket.socket(fileno=descriptor))
        with runtime.using(channel):
            report = _run_job(channel)
            if os.getpid() == pid:  # A process that the task forked can also get here.
                _run_exit_handlers()
                channel.tell(report)
        status = 0
    except (EOFError, ConnectionError):
        pass  # The supervisor has gone.
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        os._exit(status)


def _run_exit_handlers() -> None:
    """Do what Python does at exit. SIGTERM interrupts this, so that the report is still sent."""
    with suppress(AirflowTaskTerminated), interrupts.interruptible(None, None):
        spawned_processes.shut_down_pools()
        atexit._run_exitfuncs()


def _run_job(channel: Channel) -> object:
    job = channel.job
    match job:
        case jobs.DetectDialects(paths):
            return jobs.DetectedDialects({path: syntax.dialect_evidence_if_consistent(path) for path in paths})
        case jobs.CheckPolicies():
            return _check_policies()
        case jobs.CheckXComBackend():
            return _check_xcom_backend()
        case jobs.InspectPlugins() | jobs.RunListeners():
            return _run_plugin_job(job, channel)
        case jobs.ParseFile(is_observed=True):
            return observed_jobs.parse_observed(job, channel.stream)
        case jobs.ParseFile():
            return replace(parse_file(job, channel), secrets_read=sorted(channel.secrets_read))
        case EvaluateTimetable() | FilterEvents():
            return _evaluate_schedule(job, channel)
        case jobs.MutateInstances():
            return _mutate_instances(job, channel)
        case jobs.MutatePod(manifest):
            return _mutate_pod(manifest, channel)
        case jobs.RenderTemplates(launch):
            return _render_templates(launch, channel)
        case jobs.TryConnection():
            return _test_connection(job)
        case jobs.StartTriggerer():
            _run_triggerer(job, channel)
    return _run_launch(job, channel)


def _run_launch(job: LaunchJob, channel: Channel) -> object:
    os.environ[JOB_VARIABLE] = job.id
    with _parsing(job.code.path, job.run.dialect, job.run.dag_id, job.task.task_id) as context:
        try:
            dag = find_dag(context, job.run.dag_id, channel)
        except BaseException as error:
            return NotStarted(job.id, log_failure("The DAG file does not load", error))
        if job.task.task_id and job.task.task_id not in dag.task_dict and _may_be_half_written(job.code.path):
            return NotStarted(job.id, task_not_found(job))
        if not isinstance(job, RunTask):
            channel.tell(jobs.SetTimeout(jobs.CALLBACK_TIMEOUT))
            return run_callback(job, dag)
        code = dag_files.snapshot()
        new_code = code if code.version != job.code.version else None
        for location in job.code.fatal_plugins:
            plugins.give_up(location, WindwardError("Its import hangs or ends the process. Run `windward plugins`."))
        for notice in policies.skipped:
            log.warning("%s", notice)
        listeners.load_plugins(channel, job.code.plugins)
        hostname = socket.gethostname()
        channel.tell(Started(launch=job.id, hostname=hostname, code_version=code.version, snapshot=new_code))
        return run_task(job, dag, channel)


def _check_policies() -> jobs.CheckResult:
    try:
        _prepare_dags_folder()
    except BaseException as error:
        return jobs.CheckResult(failure_from_exception(error))
    return jobs.CheckResult()


def _check_xcom_backend() -> jobs.CheckResult:
    with suppress(Exception, SystemExit):  # Each DAG file reports a broken cluster policy.
        _prepare_dags_folder()
    try:
        xcom_backends.resolve_xcom_backend()
    except WindwardError as error:
        frames = failure_from_exception(error.__cause__ or error).frames
        return jobs.CheckResult(replace(failure_from_exception(error), frames=frames))
    return jobs.CheckResult()


def _run_plugin_job(job: jobs.InspectPlugins | jobs.RunListeners, channel: Channel) -> object:
    from windward.runner import plugin_jobs  # Late, to keep it out of tasks.

    with suppress(Exception):  # Each DAG file reports a broken cluster policy.
        _prepare_dags_folder()
    if isinstance(job, jobs.InspectPlugins):
        return plugin_jobs.inspect_source(job.location)
    plugin_jobs.run_listeners(job.locations, channel)
    return jobs.ListenersStopped()


def _evaluate_schedule(job: EvaluateTimetable | FilterEvents, channel: Channel) -> TimetableResult | FilterResult:
    """Run the user's code in a DAG's schedule: its timetable or its event filters."""
    with _parsing(job.code.path, job.dialect, job.dag_id) as context:
        try:
            # Event filters have a time limit of their own, which includes the file.
            dag = find_dag(context, job.dag_id, None if isinstance(job, FilterEvents) else channel)
            return filter_events(job, dag) if isinstance(job, FilterEvents) else evaluate_timetable(job, dag)
        except BaseException as error:
            if isinstance(job, FilterEvents):
                return FilterResult(job=job, error=failure_from_exception(error))
            return TimetableResult(job=job, error=failure_from_exception(error))


def _mutate_instances(job: jobs.MutateInstances, channel: Channel) -> jobs.MutationResult:
    with _parsing(job.code.path, job.run.dialect, job.run.dag_id) as context:
        try:
            dag = find_dag(context, job.run.dag_id, channel)
        except BaseException as error:
            return jobs.MutationResult(job=job, error=failure_from_exception(error))
        return mutations.mutate_instances(job, dag, channel)


def _mutate_pod(manifest: Manifest, channel: Channel) -> jobs.PodResult:
    try:
        _prepare_dags_folder()
        return jobs.PodResult(mutations.mutate_pod(manifest, channel))
    except BaseException as error:
        return jobs.PodResult(error=mutations.policy_failure(Policy.POD, error))


def _run_triggerer(job: jobs.StartTriggerer, channel: Channel) -> NoReturn:
    with _parsing(job.code.path, job.dialect, job.dag_id) as context:
        find_trigger = None
        if job.dag_id:
            find_trigger = triggers.watcher_trigger_finder(context, job.dag_id)
        else:
            # The DAG file may define a trigger or extend sys.path. If it is broken, most triggers can still run.
            with suppress(Exception, SystemExit):
                execute_dag_file(context)
        channel.receive_forever(triggers.TriggerHost(channel.tell, find_trigger).handle)


def _render_templates(launch: RunTask, channel: Channel) -> RenderResult:
    """Render a task's templates as its first attempt would, without executing it."""
    with _parsing(launch.code.path, launch.run.dialect, launch.run.dag_id, launch.task.task_id) as context:
        attempt = None
        try:
            task = find_dag(context, launch.run.dag_id, channel).task_dict.get(launch.task.task_id)
            if not task:
                return RenderResult(error=task_not_found(launch))
            attempt = TaskAttempt(launch, task, NullReporter(), test_mode=False)
            with set_current_context(attempt.context):
                attempt.render()
        except BaseException as error:
            return RenderResult(attempt.rendering if attempt else Rendering(), failure_from_exception(error))
    return RenderResult(attempt.rendering)


def _test_connection(job: jobs.TryConnection) -> ConnectionTestResult:
    # Hooks look a connection up by its id, and this one need not be stored.
    os.environ[f"AIRFLOW_CONN_{_TEST_CONN_ID.upper()}"] = json.dumps(asdict(job.connection))
    try:
        _prepare_dags_folder()
        works, message = Connection.get(_TEST_CONN_ID).test_connection()
    except BaseException as error:
        works, message = False, str(failure_from_exception(error))
    return ConnectionTestResult(bool(works), str(message).encode(errors="backslashreplace").decode())


def _parsing(path: str, dialect: Dialect, dag_id: str, task_id: str = "") -> AbstractContextManager[ParseContext]:
    return parse_context.parsing(dag_files.context_for(path, dialect, (dag_id, task_id)))


def _prepare_dags_folder() -> None:
    prepare_imports(*search_path(os.path.join(runtime.settings().dags_folder, "")))


def _may_be_half_written(path: str) -> bool:
    try:
        return abs(time.time() - os.stat(path).st_ctime) < jobs.FILE_STABLE_SECONDS
    except OSError:
        return True
