"""Runs user code for a request. It runs as a supervised job, like a load: never in the server, nor with its keys."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec.structs import replace

from windward.model.connections import ConnectionSpec
from windward.model.errors import ForbiddenError, WindwardError
from windward.model.phrases import Phrase
from windward.model.records import UNMAPPED, Run, TaskInstance
from windward.model.states import TaskState
from windward.protocol.jobs import Code, Preview, RunTask, TryConnection
from windward.protocol.reports import Previewed
from windward.scheduler.reading import queries
from windward.scheduler.reading.infos import run_info, task_info
from windward.store import dags, runs
from windward.supervisor.supervisor import Supervisor
from windward.web.site import Site
from windward.web.visit import Visit

T = TypeVar("T")

_at_once = threading.BoundedSemaphore(2)


def render(visit: Visit, run: Run, task: TaskInstance) -> Previewed:
    """Render the templates of a task that has not run, with the code as it is now. The result is masked."""
    dag = visit.dag(run.dag_id)
    queries.check_defined(dag)
    file, previous = dags.file_at(visit.tx, dag.path), runs.previous_success(visit.tx, run)
    spec = visit.graph(run).tasks.get(task.task_id)
    # A mapped task that has not expanded is shown as its first instance.
    map_index = 0 if task.map_index == UNMAPPED and spec and spec.map_length else task.map_index
    launch = RunTask(
        id="preview",
        code=Code(path=dag.path, libraries=file.libraries or [] if file else []),
        log="",
        run=run_info(run),
        task=replace(task_info(task), map_index=map_index, try_number=1, state=TaskState.RUNNING),
        previous_success=run_info(previous) if previous else None,
    )
    return _run(visit.site, lambda supervisor: supervisor.preview(Preview(launch)))


def test_connection(site: Site, connection: ConnectionSpec) -> tuple[bool, str]:
    """Return whether the connection works, and its hook's message, masked."""
    if site.settings.core.test_connection.lower() != "enabled":
        raise ForbiddenError(
            Phrase(
                "Testing connections is off, since it makes the server call out. Set [core] test_connection to Enabled."
            )
        )
    result = _run(site, lambda supervisor: supervisor.try_connection(TryConnection(connection)))
    return result.works, result.message


def _run(site: Site, job: Callable[[Supervisor], Awaitable[T]]) -> T:
    loop = site.server.loop
    if not loop or loop.is_closed():
        raise WindwardError(Phrase("the server is not running"))
    if not _at_once.acquire(timeout=1):
        raise WindwardError(Phrase("Two such requests are under way already. Try again in a moment."))
    # The supervisor ends a job that is too slow. This limit is for a scheduler that has stalled.
    seconds = round(3 * site.settings.core.dagbag_import_timeout)
    future = asyncio.run_coroutine_threadsafe(site.server.run_read_only(job), loop)
    try:
        return future.result(seconds)
    except (TimeoutError, concurrent.futures.CancelledError):
        future.cancel()
        raise WindwardError(Phrase("There was no answer in {seconds} s.", seconds=seconds)) from None
    finally:
        _at_once.release()
