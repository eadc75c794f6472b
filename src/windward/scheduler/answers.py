"""Answers user code's questions. Reads go straight to the store."""

import json

from windward.model.errors import WindwardError
from windward.protocol.requests import (
    EventInfo,
    GetAssetEvents,
    GetConnection,
    GetTriggeringEvents,
    GetVariable,
    GetXComs,
    ListNames,
    Query,
    Reply,
)
from windward.scheduler.jobs import run_info
from windward.store import assets, runs, vault, xcoms
from windward.store.database import Store, StoreUnavailableError, Transaction


def answer(store: Store, query: Query) -> Reply:
    try:
        with store.read() as tx:
            return Reply.of(_look_up(store, tx, query))
    except StoreUnavailableError:
        raise
    except WindwardError as error:
        return Reply(refusal=str(error))


def _look_up(store: Store, tx: Transaction, query: Query) -> object:
    match query:
        case GetVariable(key):
            return vault.get_variable(tx, store.cipher, key)
        case GetConnection(conn_id):
            return vault.get_connection(tx, store.cipher, conn_id)
        case ListNames(of_connections):
            return vault.connection_ids(tx) if of_connections else vault.variable_keys(tx)
        case GetXComs():
            return xcoms.find(tx, query)
        case GetAssetEvents(key):
            return _described(assets.of_asset(tx, key))
        case GetTriggeringEvents(dag_id, run_id):
            run = runs.named(tx, dag_id, run_id)
            return _described(assets.that_triggered(tx, run.id)) if run else []


def _described(events: list[assets.Sourced]) -> list[EventInfo]:
    return [
        EventInfo(
            id=event.id,
            uri=event.uri,
            name=event.name,
            extra=json.dumps(event.extra).encode(),
            created_at=event.created_at,
            task_id=event.task_id,
            map_index=event.map_index,
            run=run_info(run) if run else None,
        )
        for event, run in events
    ]
