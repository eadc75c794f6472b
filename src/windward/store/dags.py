"""Queries for DAGs, their files, graphs, source code and versions."""

from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from windward.model.dialects import Dialect
from windward.model.errors import WindwardError
from windward.model.ids import digest
from windward.model.records import Dag, DagFile, FormerGraph
from windward.model.schedules import Never, Timing
from windward.model.spec import DagSpec, GraphSpec
from windward.protocol.jobs import CodeSnapshot
from windward.store.db.columns import among
from windward.store.db.database import Transaction
from windward.store.db.records import fetch, fetch_one, select
from windward.store.db.schema import attempt, code_version, dag, dag_file, dag_version, former_graph, graph, run, source

_GRAPH_IS_UNUSED = [~sa.exists().where(table.c.graph == graph.c.digest) for table in (dag, run, former_graph)]
# These run once for each DAG of a file, and building a statement costs more than executing it.
_SELECT_GRAPH = sa.select(graph.c.spec).where(graph.c.digest == sa.bindparam("name"))
_DELETE_GRAPH = graph.delete().where(graph.c.digest == sa.bindparam("name"))
_INSERT_GRAPH = graph.insert()
_SELECT_DAG = select(Dag).where(dag.c.dag_id == sa.bindparam("name"))


class DagVersion(NamedTuple):
    """One version of a DAG's code, numbered from 1."""

    dag_id: str
    number: int
    #: The hash of the file and its local imports.
    version: str
    created_at: datetime


class VersionUse(NamedTuple):
    """One run's use of one code version: when the first and the last attempt that ran it started."""

    run: int
    version: str
    first: datetime
    last: datetime


def list_dags(tx: Transaction, dag_ids: Collection[str] | None = None) -> list[Dag]:
    """Return all DAGs or those with some ids, including removed ones, sorted by id."""
    query = None if dag_ids is None else select(Dag).where(among(dag.c.dag_id, dag_ids)).order_by(dag.c.dag_id)
    return [_with_usable_spec(record) for record in fetch(tx, Dag, query)]


def get_dag(tx: Transaction, dag_id: str) -> Dag | None:
    """Return a DAG, or None if there is none with that id."""
    found = fetch_one(tx, Dag, _SELECT_DAG, name=dag_id)
    return _with_usable_spec(found) if found else None


def list_files(tx: Transaction) -> list[DagFile]:
    """Return all DAG files, sorted by path."""
    return sorted(fetch(tx, DagFile, select(DagFile)), key=lambda file: file.path)


def get_file(tx: Transaction, path: str) -> DagFile | None:
    """Return the DAG file at a path, or None if it is unknown."""
    return fetch_one(tx, DagFile, select(DagFile).where(dag_file.c.id == digest(path)))


def broken_files(tx: Transaction) -> list[DagFile]:
    """Return the DAG files that have an import error, sorted by path."""
    return fetch(tx, DagFile, select(DagFile).where(dag_file.c.error.is_not(None)).order_by(dag_file.c.path))


def graph_digest(spec: GraphSpec) -> str:
    """Return the digest under which a graph is stored."""
    return digest(msgspec.json.encode(spec))


def put_graph(tx: Transaction, name: str, spec: GraphSpec) -> None:
    """Store a graph under its digest."""
    # Replacing, rather than keeping what is there, lets a new parse repair a damaged row.
    tx.execute(_DELETE_GRAPH, {"name": name})
    tx.execute(_INSERT_GRAPH, {"digest": name, "spec": spec})


def get_graph(tx: Transaction, name: str) -> GraphSpec:
    """Return the graph with this digest, or raise if it is missing or damaged."""
    spec = tx.scalar(_SELECT_GRAPH, {"name": name})
    if not isinstance(spec, GraphSpec):
        raise WindwardError(f"its stored graph {'is damaged: ' + spec.error if spec else 'is missing'}")
    return spec


def readable_graphs(tx: Transaction, names: Collection[str]) -> set[str]:
    """Return those of the digests whose graphs are stored and not damaged."""
    rows = tx.execute(sa.select(graph.c.digest, graph.c.spec).where(among(graph.c.digest, list(names))))
    return {name for name, spec in rows if isinstance(spec, GraphSpec)}


def delete_graphs_if_unused(tx: Transaction, names: Collection[str]) -> None:
    """Delete those of the graphs that no DAG or run refers to."""
    tx.execute(graph.delete().where(among(graph.c.digest, list(names)), *_GRAPH_IS_UNUSED))


def delete_unused_graphs(tx: Transaction) -> None:
    """Delete all graphs that no DAG or run refers to."""
    tx.execute(graph.delete().where(*_GRAPH_IS_UNUSED))


def former_graphs(tx: Transaction, run_key: int) -> list[FormerGraph]:
    """Return the graphs that a run had before its present one, oldest first."""
    query = select(FormerGraph).where(former_graph.c.run == run_key)
    return fetch(tx, FormerGraph, query.order_by(former_graph.c.replaced_at, former_graph.c.id))


def put_snapshot(tx: Transaction, snapshot: CodeSnapshot, now: datetime) -> None:
    """Store the source files of a code version. Equal files are stored once."""
    if tx.scalar(sa.select(code_version.c.version).where(code_version.c.version == snapshot.version)):
        return
    names = {path: digest(content) for path, content in snapshot.sources.items()}
    contents = {names[path]: content for path, content in snapshot.sources.items()}
    for name in contents.keys() - set(tx.scalars(sa.select(source.c.digest).where(among(source.c.digest, contents)))):
        tx.execute(source.insert().values(digest=name, content=contents[name]))
    tx.execute(code_version.insert().values(version=snapshot.version, sources=names, created_at=now))


def record_version(tx: Transaction, dag_ids: Collection[str], version: str, now: datetime) -> None:
    """Add a version to each DAG unless its latest has this code. A return to earlier code is a new version too."""
    highest = sa.select(dag_version.c.dag_id, sa.func.max(dag_version.c.number).label("number"))
    last = highest.where(among(dag_version.c.dag_id, dag_ids)).group_by(dag_version.c.dag_id).subquery()
    is_last = (dag_version.c.dag_id == last.c.dag_id) & (dag_version.c.number == last.c.number)
    latest = {row.dag_id: row for row in tx.execute(sa.select(dag_version).join(last, is_last))}
    new = [
        DagVersion(dag_id, latest[dag_id].number + 1 if dag_id in latest else 1, version, now)._asdict()
        for dag_id in dag_ids
        if dag_id not in latest or latest[dag_id].version != version
    ]
    if new:
        tx.execute(dag_version.insert(), new)


def versions_used_by(tx: Transaction, run_keys: Collection[int]) -> list[VersionUse]:
    """Return the code versions that the attempts of some runs ran."""
    started = sa.func.coalesce(attempt.c.started_at, attempt.c.queued_at)
    query = sa.select(attempt.c.run, attempt.c.code_version, sa.func.min(started), sa.func.max(started))
    query = query.where(attempt.c.code_version.is_not(None)).group_by(attempt.c.run, attempt.c.code_version)
    return [VersionUse(*row) for row in tx.execute(query.where(among(attempt.c.run, list(run_keys))))]


def dags_with_version(tx: Transaction, version: str) -> list[str]:
    """Return the ids of the DAGs that this code defined."""
    return list(tx.scalars(sa.select(dag_version.c.dag_id).distinct().where(dag_version.c.version == version)))


def version_files(tx: Transaction, version: str) -> dict[str, str]:
    """Return the digest of each file of a code version, by path. It is empty once `db clean` has removed them."""
    found = tx.scalar(sa.select(code_version.c.sources).where(code_version.c.version == version))
    return found if isinstance(found, dict) else {}


def source_content(tx: Transaction, name: str) -> bytes:
    """Return the source file with this digest, or nothing if it has been removed."""
    return tx.scalar(sa.select(source.c.content).where(source.c.digest == name)) or b""


def _with_usable_spec(stored: Dag) -> Dag:
    """Give a DAG whose stored spec is damaged an empty one, and mark it as broken until its file is parsed again."""
    if not stored.spec:
        stored.spec = DagSpec(dag_id=stored.dag_id, dialect=Dialect.TWO, timing=Timing(schedule=Never()))
        stored.problem = "its stored form cannot be read; loading its file again repairs it"
        stored.dialect_reason = ""
    return stored
