"""Answer the read requests of running tasks, directly from the store."""

import contextlib
import json
from collections.abc import Callable
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from windward.model.access import ADMIN, ROLES
from windward.model.errors import WindwardError
from windward.model.events import RUN_FIELDS, AssetEventStored, RunChanged, TaskEndedOutside
from windward.model.loops import Position
from windward.model.records import UNMAPPED, AssetEvent, Attempt, Dag, Event, Run, TaskInstance, stored_secrets
from windward.model.spec import TaskSpec
from windward.model.states import TaskState
from windward.protocol import task_api
from windward.protocol.jobs import DagCode, RenderTemplates, RunInfo, RunTask, TaskDetails, TaskInfo
from windward.protocol.task_api import AssetEventInfo, DagOutline, EventInfo, Query, Reply
from windward.queries import lookups, wait_for
from windward.store import assets, dags, events, runs, state_stores, variables_and_connections, xcoms
from windward.store.db.database import DamagedRowError, Store, StoreUnavailableError, Transaction
from windward.store.objects.object_storage import MissingFileError

S = TypeVar("S", bound=Struct)


def run_info(run: Run) -> RunInfo:
    """Return a run as user code sees it."""
    secrets = [*stored_secrets(run.conf), *stored_secrets(run.note)]
    return _convert(run, RunInfo, conf=json.dumps(run.conf).encode(), secrets=secrets, note=run.note and str(run.note))


def task_info(task: TaskInstance) -> TaskInfo:
    """Return a task instance as user code sees it."""
    return _convert(task, TaskInfo, details=None)


def render_job(tx: Transaction, dag: Dag, run: Run, instance: TaskInstance) -> RenderTemplates:
    """Return the job that renders the templates of a task instance as if its first attempt were starting."""
    lookups.check_defined(dag)
    file, previous = dags.get_file(tx, dag.path), runs.previous_success(tx, run)
    spec = lookups.get_graph(tx, run.graph).tasks.get(instance.task_id)
    iteration, map_index = Position.of(instance.map_index)
    if map_index == UNMAPPED and spec and spec.map_length:
        map_index = 0  # A mapped task that has not expanded is shown as its first instance.
    map_index = Position(iteration, map_index).stored_index
    launch = RunTask(
        id="preview",
        code=DagCode(path=dag.path, libraries=file.libraries_to_preload() if file else []),
        log="",
        run=run_info(run),
        task=replace(task_info(instance), map_index=map_index, try_number=1, state=TaskState.RUNNING),
        previous_success=run_info(previous) if previous else None,
    )
    return RenderTemplates(launch)


def answer(store: Store, query: Query, *, read_files: bool = True) -> Reply:
    """Answer a task's query. Without `read_files`, an XCom that is stored in a file raises `StoredInFileError`."""
    return _reply(store, lambda tx: _look_up(tx, query, read_files))


def answer_if_small(store: Store, query: Query) -> Reply | None:
    """Answer a task's query if that takes only a few lookups by key, and otherwise return None."""
    match query:
        case task_api.GetVariable() | task_api.GetConnection() | task_api.GetState() | task_api.GetAssetCursor():
            return answer(store, query)
        case task_api.GetXComs():
            with contextlib.suppress(xcoms.LargePullError, xcoms.StoredInFileError):
                return _reply(store, lambda tx: xcoms.find_small(tx, query))
    return None


def read_events(store: Store, position: int, limit: int) -> list[EventInfo]:
    """Return the events of the stream that follow a position."""
    with store.read() as tx:
        return [_with_subject(tx, event) for event in events.read_after(tx, position, limit)]


def _with_subject(tx: Transaction, event: Event) -> EventInfo:
    """Add the run or the asset event that an event refers to. A run has the state that it had at the event."""
    change = event.change
    if isinstance(change, AssetEventStored):
        for found in assets.events_by_id(tx, change.asset_event):
            return EventInfo(event.id, change, asset_event=_event_info(*found))
    elif isinstance(change, RunChanged | TaskEndedOutside):
        for run in runs.by_keys(tx, [change.run]):
            info = run_info(run)
            if isinstance(change, RunChanged):
                info = replace(info, **{name: getattr(change, name) for name in RUN_FIELDS})
            return EventInfo(event.id, change, info)
    return EventInfo(event.id, change)


def _stored_dag(tx: Transaction, dag_id: str, run_id: str) -> task_api.StoredDag | None:
    dag, run = dags.get_dag(tx, dag_id), runs.by_run_id(tx, dag_id, run_id)
    return task_api.StoredDag(dag.path, dag.spec, dags.get_graph(tx, run.graph)) if dag and run else None


def _gate_history(tx: Transaction, query: task_api.GetGateHistory) -> list[int]:
    run = runs.by_run_id(tx, query.dag_id, query.run_id)
    by_instance = runs.attempts(tx, run.id, query.task_id) if run else {}
    ends = [
        (attempt.ended_at, Position.of(attempt.map_index).iteration)
        for attempts in by_instance.values()
        for attempt in attempts
        if attempt.state is TaskState.SUCCESS and attempt.ended_at
    ]
    return [iteration for _, iteration in sorted(ends)]


def _reply(store: Store, read: Callable[[Transaction], object]) -> Reply:
    """Return a reply with what `read` returns, or with its error."""
    try:
        # A value may be replaced, and its file deleted, between reading the row and the file.
        with contextlib.suppress(MissingFileError), store.read() as tx:
            return Reply.of(read(tx))
        with store.read() as tx:
            return Reply.of(read(tx))
    except DamagedRowError as error:  # Asking again would not help.
        return Reply.from_error(error)
    except (StoreUnavailableError, xcoms.StoredInFileError):
        raise
    except WindwardError as error:
        return Reply.from_error(error)


def _look_up(tx: Transaction, query: Query, read_files: bool) -> object:
    match query:
        case task_api.GetVariable(key):
            return variables_and_connections.variable_row(tx, key)
        case task_api.GetConnection(conn_id):
            return variables_and_connections.get_connection(tx, conn_id)
        case task_api.ListNames(of_connections):
            return lookups.connection_ids(tx) if of_connections else lookups.variable_keys(tx)
        case task_api.GetXComs():
            return xcoms.find(tx, query, read_files=read_files)
        case task_api.ListXComs():
            return xcoms.list_xcoms(tx, query, read_files=read_files)
        case task_api.CountXComs(matching):
            return xcoms.count(tx, matching)
        case task_api.FindRuns():
            return [run_info(run) for run in runs.find_runs(tx, query)]
        case task_api.FindTasks():
            return [(run_info(run), _task_infos(tx, run, query)) for run in runs.find_runs(tx, query.runs)]
        case task_api.GetDagOutline(dag_id, asking_dag_id):
            return _outline(tx, dag_id, asking_dag_id)
        case task_api.GetStoredDag(dag_id, run_id):
            return _stored_dag(tx, dag_id, run_id)
        case task_api.NextEvent():
            return task_api.NextEventReply(stop=True)
        case task_api.GetExternalState(wait):
            return runs.external_state(tx, wait)
        case task_api.GetIntervalProgress(wait):
            return wait_for.wait_progress(tx, wait).counts
        case task_api.GetGateHistory():
            return _gate_history(tx, query)
        case task_api.GetAssetEvents(key):
            return [_event_info(*found) for found in assets.events_of_asset(tx, key)]
        case task_api.FindAssets(key):
            uses = (use for dag in lookups.current_dags(tx) for use in dag.spec.assets if key in use.asset.keys)
            return [use.asset for use in uses][:1] or assets.assets_with_events(tx, key)
        case task_api.GetAssetCursor(key):
            cursor = assets.get_cursor(tx, key)
            return (cursor.since, cursor.position) if cursor else None
        case task_api.GetState(scope, key):
            owner = state_stores.owner_of(tx, scope)
            return state_stores.get(tx, owner, key) if owner else None
        case task_api.GetTriggeringEvents(dag_id, run_id):
            run = runs.by_run_id(tx, dag_id, run_id)
            return [_event_info(*found) for found in assets.triggering_events(tx, run.id)] if run else []


def _task_infos(tx: Transaction, run: Run, query: task_api.FindTasks) -> list[TaskInfo]:
    found = []
    for task_id in [None] if query.task_ids is None else query.task_ids:
        attempts = runs.attempts(tx, run.id, task_id) if query.with_details else None
        for task in runs.task_instances(tx, run.id, task_id):
            details = None if attempts is None else _task_details(tx, run, task, attempts.get(task.key, []))
            found.append(replace(task_info(task), details=details))
    return found


def _task_details(tx: Transaction, run: Run, task: TaskInstance, attempts: list[Attempt]) -> TaskDetails:
    graph = lookups.get_graph(tx, run.graph)
    spec = graph.tasks.get(task.task_id) or TaskSpec(task_id=task.task_id)
    return TaskDetails(
        operator=spec.operator,
        task_display_name=spec.display_name or spec.task_id,
        pool=spec.pool,
        pool_slots=spec.pool_slots,
        queue=spec.queue,
        priority_weight=graph.priority(spec.task_id) if spec.task_id in graph.tasks else 1,
        hostname=(attempts[-1].hostname or "") if attempts else "",
        queued_at=attempts[-1].queued_at if attempts else None,
        not_before=task.not_before,
        note=task.note and str(task.note),
        secrets=stored_secrets(task.note),
    )


def _outline(tx: Transaction, dag_id: str, asking_dag_id: str | None) -> DagOutline | None:
    """Return a DAG's task ids and groups, or None if no file defines the DAG."""
    dag = dags.get_dag(tx, dag_id)
    if dag is None or dag.removed_at:
        return None
    graph = lookups.get_graph(tx, dag.graph)
    groups: dict[str, list[str]] = {group_id: [] for group_id in graph.groups}
    for task_id in graph.tasks:
        for group in graph.groups_of(task_id):
            groups[group.group_id].append(task_id)
    asking = dags.get_dag(tx, asking_dag_id) if asking_dag_id else None
    hidden = bool(asking and _roles_that_see(asking) - _roles_that_see(dag))
    return DagOutline(dag.paused, list(graph.tasks), groups, hidden)


def _roles_that_see(dag: Dag) -> set[str]:
    grants = dag.spec.access_control
    return {ADMIN, *(role for role in grants if "read" in grants[role])} if grants else set(ROLES)


def _event_info(event: AssetEvent, run: Run | None) -> AssetEventInfo:
    extra, secrets = json.dumps(event.extra).encode(), stored_secrets(event.extra)
    return _convert(event, AssetEventInfo, extra=extra, secrets=secrets, run=run_info(run) if run else None)


def _convert(record: Struct, kind: type[S], **fields: object) -> S:
    """Return a `kind` with the given fields. The others come from the record's fields of the same name."""
    return kind(**{name: getattr(record, name) for name in kind.__struct_fields__ if name not in fields}, **fields)
