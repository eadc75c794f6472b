"""Answers user code's questions. Reads go straight to the store."""

import contextlib
import json

from windward.engine.graph import Graph
from windward.model.errors import WindwardError
from windward.model.records import secrets_held
from windward.protocol.jobs import TaskInfo
from windward.protocol.requests import (
    CountCovering,
    CountXComs,
    EventInfo,
    FindAssets,
    FindRuns,
    FindTasks,
    GetAssetEvents,
    GetConnection,
    GetObservation,
    GetOutline,
    GetState,
    GetTriggeringEvents,
    GetVariable,
    GetXComs,
    ListNames,
    ListXComs,
    Look,
    Outline,
    Query,
    Reply,
)
from windward.scheduler.reading import coverage, queries
from windward.scheduler.reading.infos import run_info, task_info
from windward.store import assets, code, dags, runs, state_stores, vault, xcoms
from windward.store.database import DamagedRowError, Store, StoreUnavailableError, Transaction
from windward.store.places import MissingError


def answer(store: Store, query: Query, *, read_files: bool = True) -> Reply:
    """Without `read_files`, a large XCom raises `InAFileError`."""
    try:
        # A value may be replaced, and its file swept, between reading the row and the file.
        with contextlib.suppress(MissingError), store.read() as tx:
            return Reply.of(_look_up(store, tx, query, read_files))
        with store.read() as tx:
            return Reply.of(_look_up(store, tx, query, read_files))
    except DamagedRowError as error:  # Asking again would not help.
        return Reply.refusing(error)
    except (StoreUnavailableError, xcoms.InAFileError):
        raise
    except WindwardError as error:
        return Reply.refusing(error)


def _look_up(store: Store, tx: Transaction, query: Query, read_files: bool) -> object:
    match query:
        case GetVariable(key):
            return vault.variable_row(tx, store.cipher, key)
        case GetConnection(conn_id):
            return vault.get_connection(tx, store.cipher, conn_id)
        case ListNames(of_connections):
            return vault.connection_ids(tx) if of_connections else vault.variable_keys(tx)
        case GetXComs():
            return xcoms.find(tx, query, read_files=read_files)
        case ListXComs():
            return xcoms.listed(tx, query, read_files=read_files)
        case CountXComs(matching):
            return xcoms.count(tx, matching)
        case FindRuns():
            return [run_info(run) for run in runs.matching(tx, query)]
        case FindTasks(wanted, task_ids):
            return [(run_info(run), _tasks(tx, run.id, task_ids)) for run in runs.matching(tx, wanted)]
        case GetOutline(dag_id):
            return _outline(tx, dag_id)
        case Look(watching):
            return runs.sighting(tx, watching)
        case CountCovering(covering):
            return coverage.survey(tx, covering).coverage
        case GetAssetEvents(key):
            return _described(assets.of_asset(tx, key))
        case FindAssets(key):
            uses = (use for dag in queries.current_dags(tx) for use in dag.spec.assets if key in use.asset.keys)
            return [use.asset for use in uses][:1] or assets.updated_under(tx, key)
        case GetObservation(key):
            return (seen := assets.observed(tx, key)) and (seen.since, seen.position)
        case GetState(scope, key):
            holder = state_stores.holder_of(tx, scope)
            return state_stores.get(tx, holder, key) if holder else None
        case GetTriggeringEvents(dag_id, run_id):
            run = runs.named(tx, dag_id, run_id)
            return _described(assets.that_triggered(tx, run.id)) if run else []


def _tasks(tx: Transaction, run: int, task_ids: list[str] | None) -> list[TaskInfo]:
    found = (
        runs.tasks(tx, run) if task_ids is None else [task for each in task_ids for task in runs.tasks(tx, run, each)]
    )
    return [task_info(task) for task in found]


def _outline(tx: Transaction, dag_id: str) -> Outline | None:
    if not (dag := dags.named(tx, dag_id)) or dag.removed_at:
        return None
    graph = Graph(code.get_graph(tx, dag.graph))
    groups: dict[str, list[str]] = {group_id: [] for group_id in graph.groups}
    for task_id in graph.tasks:
        for group in graph.groups_around(task_id):
            groups[group.group_id].append(task_id)
    return Outline(dag.paused, list(graph.tasks), groups)


def _described(events: list[assets.Sourced]) -> list[EventInfo]:
    return [
        EventInfo(
            id=event.id,
            uri=event.uri,
            name=event.name,
            aliases=event.aliases,
            extra=json.dumps(event.extra).encode(),
            secrets=secrets_held(event.extra),
            created_at=event.created_at,
            partition_key=event.partition_key,
            task_id=event.task_id,
            map_index=event.map_index,
            run=run_info(run) if run else None,
        )
        for event, run in events
    ]
