"""Graphs and source code, stored by content."""

from datetime import datetime

import msgspec
import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.model.ids import digest
from windward.model.records import FormerGraph
from windward.model.spec import GraphSpec
from windward.protocol.jobs import Snapshot
from windward.store.database import Transaction
from windward.store.expressions import among
from windward.store.records import fetch, select
from windward.store.schema import code_version, dag, former_graph, graph, run, source

_UNUSED = [~sa.exists().where(table.c.graph == graph.c.digest) for table in (dag, run, former_graph)]


def name_of(spec: GraphSpec) -> str:
    return digest(msgspec.json.encode(spec))


def put_graph(tx: Transaction, name: str, spec: GraphSpec) -> None:
    # Replacing, rather than keeping what is there, lets a new load heal a damaged row.
    tx.execute(graph.delete().where(graph.c.digest == name))
    tx.execute(graph.insert().values(digest=name, spec=spec))


def get_graph(tx: Transaction, name: str) -> GraphSpec:
    spec = tx.scalar(sa.select(graph.c.spec).where(graph.c.digest == name))
    if not isinstance(spec, GraphSpec):
        raise WindwardError(f"its stored graph {'is damaged: ' + spec.why if spec else 'is missing'}")
    return spec


def drop_graph_if_unused(tx: Transaction, name: str) -> None:
    tx.execute(graph.delete().where(graph.c.digest == name, *_UNUSED))


def drop_unused_graphs(tx: Transaction) -> None:
    tx.execute(graph.delete().where(*_UNUSED))


def former_graphs(tx: Transaction, run_key: int) -> list[FormerGraph]:
    """Return the graphs that a run had before its present one, oldest first."""
    query = select(FormerGraph).where(former_graph.c.run == run_key)
    return fetch(tx, FormerGraph, query.order_by(former_graph.c.replaced_at, former_graph.c.id))


def put_snapshot(tx: Transaction, snapshot: Snapshot, now: datetime) -> None:
    if tx.scalar(sa.select(code_version.c.version).where(code_version.c.version == snapshot.version)):
        return
    names = {path: digest(content) for path, content in snapshot.sources.items()}
    contents = {names[path]: content for path, content in snapshot.sources.items()}
    for name in contents.keys() - set(tx.scalars(sa.select(source.c.digest).where(among(source.c.digest, contents)))):
        tx.execute(source.insert().values(digest=name, content=contents[name]))
    tx.execute(code_version.insert().values(version=snapshot.version, sources=names, created_at=now))
