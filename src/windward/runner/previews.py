"""Jobs that run user code for a page: rendering a task that has not run, and testing a connection."""

import json
import os

from msgspec.structs import asdict

from windward.model.states import TaskState
from windward.protocol.jobs import Preview, TryConnection
from windward.protocol.reports import ConnectionTried, Finished, Previewed, Rendered, Rendering
from windward.runner.attempt import Attempt, task_not_found
from windward.runner.failures import failure_of
from windward.runner.loading import find_dag, prepare
from windward.runner.user_files import search_path
from windward.sdk import authoring, runtime
from windward.sdk.authoring import Reading
from windward.sdk.connections import Connection
from windward.sdk.context import set_current_context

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


def preview(job: Preview) -> Previewed:
    """Render the task's templates as its first attempt would. Nothing of the task is executed."""
    launch, keeper = job.launch, _RenderingKeeper()
    wanted = (launch.run.dag_id, launch.task.task_id)
    with authoring.within(Reading(launch.code.path, launch.run.dialect, wanted=wanted)) as reading:
        try:
            task = find_dag(reading, launch.run.dag_id).task_dict.get(launch.task.task_id)
            if not task:
                return Previewed(error=task_not_found(launch))
            attempt = Attempt(launch, task, keeper, test_mode=False)
            with set_current_context(attempt.context):
                attempt.render()
        except BaseException as error:
            return Previewed(keeper.rendering, failure_of(error))
    return Previewed(keeper.rendering)


def try_connection(job: TryConnection) -> ConnectionTried:
    # Hooks look a connection up by its id, and this one need not be stored.
    os.environ[f"AIRFLOW_CONN_{_TRIAL_CONN_ID.upper()}"] = json.dumps(asdict(job.connection))
    try:
        prepare(*search_path(os.path.join(runtime.settings().dags_folder, "")))
        works, message = Connection.get(_TRIAL_CONN_ID).test_connection()
    except BaseException as error:
        works, message = False, str(failure_of(error))
    return ConnectionTried(bool(works), str(message).encode(errors="backslashreplace").decode())
