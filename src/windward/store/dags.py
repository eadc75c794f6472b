"""Questions about DAGs and their files."""

from windward.model.dialects import Dialect
from windward.model.ids import digest
from windward.model.records import Dag, DagFile
from windward.model.schedules import Never, Timing
from windward.model.spec import DagSpec
from windward.store.database import Transaction
from windward.store.records import fetch, fetch_one, select
from windward.store.schema import dag, dag_file


def every(tx: Transaction) -> list[Dag]:
    return [_readable(each) for each in fetch(tx, Dag, select(Dag).order_by(dag.c.dag_id))]


def named(tx: Transaction, dag_id: str) -> Dag | None:
    found = fetch_one(tx, Dag, select(Dag).where(dag.c.dag_id == dag_id))
    return _readable(found) if found else None


def files(tx: Transaction) -> list[DagFile]:
    return sorted(fetch(tx, DagFile, select(DagFile)), key=lambda each: each.path)


def file_at(tx: Transaction, path: str) -> DagFile | None:
    return fetch_one(tx, DagFile, select(DagFile).where(dag_file.c.id == digest(path)))


def broken_files(tx: Transaction) -> list[DagFile]:
    return fetch(tx, DagFile, select(DagFile).where(dag_file.c.error.is_not(None)).order_by(dag_file.c.path))


def _readable(stored: Dag) -> Dag:
    """A DAG whose spec is damaged is set aside until its file is loaded again."""
    if not stored.spec:
        stored.spec = DagSpec(dag_id=stored.dag_id, dialect=Dialect.TWO, timing=Timing(schedule=Never()))
        stored.problem = "its stored form cannot be read; loading its file again repairs it"
        stored.dialect_reason = ""
    return stored
