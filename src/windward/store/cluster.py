"""Signs of life of servers and workers, and who holds which lease. Ages go by the database's clock."""

import contextlib
from datetime import datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from windward.model.fleet import Node, NodeKind
from windward.model.ids import digest
from windward.model.records import DagFile, TaskKey
from windward.protocol.workers import Needs
from windward.store.database import Transaction
from windward.store.expressions import Now
from windward.store.records import fetch, select
from windward.store.schema import dag, dag_file, launch, lease, node, owner, run

#: A worker's row is written every few seconds.
SILENT_AFTER = timedelta(seconds=15)
FORGOTTEN_AFTER = timedelta(minutes=10)


class Seen(NamedTuple):
    node: Node
    at: datetime
    silence: timedelta
    schedules: bool
    proof: bytes | None


class Held(NamedTuple):
    launch: str
    holder: str
    #: None if its holder has no row.
    renewals: int | None


def put(tx: Transaction, about: Node, proof: bytes | None = None) -> None:
    values = {"kind": about.kind, "about": about, "seen_at": Now(), "proof": proof}
    if not tx.execute(node.update().where(node.c.id == about.id).values(values)).rowcount:
        with contextlib.suppress(sa.exc.IntegrityError):  # Another server has heard from it at the same moment.
            tx.execute(node.insert().values(id=about.id, renewals=0, **values))


def remove(tx: Transaction, node_id: str) -> None:
    tx.execute(node.delete().where(node.c.id == node_id))


def renew(tx: Transaction, node_id: str) -> bool:
    """False if it has no row. A server's `seen_at` stands for its scheduler, and so is not for this to set."""
    seen_at = sa.case((node.c.kind == NodeKind.SERVER, node.c.seen_at), else_=Now())
    return bool(
        tx.execute(
            node.update().where(node.c.id == node_id).values(renewals=node.c.renewals + 1, seen_at=seen_at)
        ).rowcount
    )


def listing(tx: Transaction, kind: NodeKind | None = None) -> list[Seen]:
    query = sa.select(node.c.about, node.c.seen_at, Now(), node.c.proof, sa.select(owner.c.holder).scalar_subquery())
    rows = tx.execute(query if kind is None else query.where(node.c.kind == kind))
    found = [
        Seen(about, at, now - at, about.id == holder, proof)
        for about, at, now, proof, holder in rows
        if isinstance(about, Node)
    ]
    return sorted(found, key=lambda each: (each.node.kind, each.node.name, each.node.started_at))


def live_servers(tx: Transaction, timeout: float) -> list[Seen]:
    return [each for each in listing(tx, NodeKind.SERVER) if each.silence.total_seconds() < timeout]


def is_known(tx: Transaction, node_id: str) -> bool:
    return tx.scalar(sa.select(node.c.id).where(node.c.id == node_id)) is not None


def leases_of(tx: Transaction, holder: str) -> dict[str, str | None]:
    """Each with why it is to be stopped, if it is."""
    return {row.id: row.stop for row in tx.execute(sa.select(lease.c.id, lease.c.stop).filter_by(holder=holder))}


_LOG = sa.select(lease.c.log).where(lease.c.id == sa.bindparam("launch"), lease.c.holder == sa.bindparam("holder"))


def log_of(tx: Transaction, launch_id: str, holder: str) -> str | None:
    """None unless that node holds the launch."""
    log: str | None = tx.scalar(_LOG, {"launch": launch_id, "holder": holder})
    return log


def needs_of(tx: Transaction, holder: str) -> Needs:
    """Of all the launches that a node holds."""
    its_runs = launch.join(run).join(lease, lease.c.id == launch.c.id)
    its_dags = sa.select(run.c.dag_id).select_from(its_runs).where(lease.c.holder == holder)
    found = [
        Needs.of(file, spec)
        for path, spec in tx.execute(sa.select(dag.c.path, dag.c.spec).where(dag.c.dag_id.in_(its_dags))).all()
        for file in fetch(tx, DagFile, select(DagFile).where(dag_file.c.id == digest(path)))
    ]
    return Needs(
        tuple(path for each in found for path in each.files), tuple(path for each in found for path in each.folders)
    )


def holders(tx: Transaction) -> dict[TaskKey, str | None]:
    """Of the tasks that have a lease."""
    rows = tx.execute(
        sa.select(launch.c.run, launch.c.task_id, launch.c.map_index, lease.c.holder).join(
            lease, lease.c.id == launch.c.id
        )
    )
    return {TaskKey(*row[:3]): row.holder for row in rows}


def held(tx: Transaction) -> list[Held]:
    query = sa.select(lease.c.id, lease.c.holder, node.c.renewals).outerjoin(node, node.c.id == lease.c.holder)
    return [Held(*row) for row in tx.execute(query.where(lease.c.holder.is_not(None)))]
