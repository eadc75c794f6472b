"""The life of a process that was made for one job."""

import atexit
import contextlib
import os
import socket
import time
import traceback
from typing import NoReturn

import msgspec

from windward.protocol.jobs import (
    CALLBACK_TIMEOUT,
    STILL_SECONDS,
    Consult,
    Consulted,
    Deadline,
    Examine,
    Examined,
    HostTriggers,
    Load,
    Preview,
    RunTask,
    Survey,
    Surveyed,
    TryConnection,
    Vet,
    Vetted,
    Work,
)
from windward.protocol.parents import JOB_VARIABLE
from windward.protocol.reports import NotStarted, Started
from windward.runner import interrupts, previews, sources, spawned_processes, survey, watchers
from windward.runner.attempt import run_task, task_not_found
from windward.runner.callbacks import run_callback
from windward.runner.channel import Channel, flush_output
from windward.runner.failures import failure_of, log_failure
from windward.runner.inspecting import inspect_file
from windward.runner.loading import find_dag, prepare, run_file
from windward.runner.observing.examining import examine
from windward.runner.timetables import consult
from windward.runner.triggers import Host
from windward.runner.user_files import search_path
from windward.sdk import authoring, runtime
from windward.sdk.authoring import Reading
from windward.sdk.exceptions import AirflowTaskTerminated


def serve(descriptor: int) -> NoReturn:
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
        case Survey(paths):
            return Surveyed({path: survey.marks_if_clear(path) for path in paths})
        case Vet():
            return _vet()
        case Load():
            loaded = inspect_file(job)
            return msgspec.structs.replace(loaded, reads_secrets=channel.read_secrets)
        case Consult():
            return _consult(job)
        case Examine():
            return _examine(job)
        case Preview():
            return previews.preview(job)
        case TryConnection():
            return previews.try_connection(job)
        case HostTriggers():
            _host_triggers(job, channel)
    os.environ[JOB_VARIABLE] = job.id
    with authoring.within(
        Reading(job.code.path, job.run.dialect, wanted=(job.run.dag_id, job.task.task_id))
    ) as reading:
        return _work(job, reading, channel)


def _vet() -> Vetted:
    try:
        prepare(*search_path(os.path.join(runtime.settings().dags_folder, "")))
    except BaseException as error:
        return Vetted(failure_of(error))
    return Vetted()


def _consult(job: Consult) -> Consulted:
    with authoring.within(Reading(job.code.path, job.dialect, wanted=(job.dag_id, ""))) as reading:
        try:
            return consult(job, find_dag(reading, job.dag_id))
        except BaseException as error:
            return Consulted(question=job, error=failure_of(error))


def _examine(job: Examine) -> Examined:
    with authoring.within(Reading(job.code.path, job.dialect, wanted=(job.dag_id, ""))) as reading:
        try:
            return examine(job, find_dag(reading, job.dag_id))
        except BaseException as error:
            return Examined(question=job, error=failure_of(error))


def _host_triggers(job: HostTriggers, channel: Channel) -> NoReturn:
    with authoring.within(Reading(job.code.path, job.dialect, wanted=(job.dag_id, ""))) as reading:
        if job.dag_id:
            channel.follow_orders(Host(channel.tell, watchers.triggers_in(reading, job.dag_id)).obey)
        # The file may define a trigger, or put one's module on the path. If it is broken, most can still run.
        with contextlib.suppress(Exception, SystemExit):
            run_file(reading)
        channel.follow_orders(Host(channel.tell).obey)


def _work(job: Work, reading: Reading, channel: Channel) -> object:
    try:
        dag = find_dag(reading, job.run.dag_id)
    except BaseException as error:
        return NotStarted(job.id, log_failure("The DAG file does not load", error))
    if job.task.task_id and job.task.task_id not in dag.task_dict and _was_just_saved(job.code.path):
        return NotStarted(job.id, task_not_found(job))
    if not isinstance(job, RunTask):
        channel.tell(Deadline(CALLBACK_TIMEOUT))
        return run_callback(job, dag)
    code = sources.snapshot()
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
        return abs(time.time() - os.stat(path).st_ctime) < STILL_SECONDS
    except OSError:
        return True
