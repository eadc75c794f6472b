"""Runs user code for a request. It runs as a supervised job, like a load: never in the server, nor with its keys."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec.structs import replace

from windward.model.connections import ConnectionSpec
from windward.model.errors import ForbiddenError, WindwardError
from windward.model.i18n import Phrase
from windward.model.records import UNMAPPED, Run, TaskInstance
from windward.model.states import TaskState
from windward.protocol.jobs import DagCode, RenderTemplates, RunTask, TryConnection
from windward.protocol.reports import RenderResult
from windward.queries import lookups
from windward.queries.task_api import run_info, task_info
from windward.store import dags, runs
from windward.web.core.context import RequestContext
from windward.web.core.state import AppState
from windward.worker.supervisor.supervisor import Supervisor

T = TypeVar("T")

_at_once = threading.BoundedSemaphore(2)


def render_templates(visit: RequestContext, run: Run, task: TaskInstance) -> RenderResult:
    """Render the templates of a task that has not run, with the code as it is now. The result is masked."""
    dag = visit.dag(run.dag_id)
    lookups.check_defined(dag)
    file, previous = dags.get_file(visit.tx, dag.path), runs.previous_success(visit.tx, run)
    spec = visit.graph(run).tasks.get(task.task_id)
    # A mapped task that has not expanded is shown as its first instance.
    map_index = 0 if task.map_index == UNMAPPED and spec and spec.map_length else task.map_index
    launch = RunTask(
        id="preview",
        code=DagCode(path=dag.path, libraries=file.libraries or [] if file else []),
        log="",
        run=run_info(run),
        task=replace(task_info(task), map_index=map_index, try_number=1, state=TaskState.RUNNING),
        previous_success=run_info(previous) if previous else None,
    )
    return _run(visit.site, lambda supervisor: supervisor.preview(RenderTemplates(launch)))


def test_connection(site: AppState, connection: ConnectionSpec) -> tuple[bool, str]:
    """Return whether the connection works, and its hook's message, masked."""
    if site.settings.core.test_connection.lower() != "enabled":
        raise ForbiddenError(
            Phrase(
                "Testing connections is off, since it makes the server call out. Set [core] test_connection to Enabled."
            )
        )
    result = _run(site, lambda supervisor: supervisor.try_connection(TryConnection(connection)))
    return result.works, result.message


def _run(site: AppState, job: Callable[[Supervisor], Awaitable[T]]) -> T:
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
