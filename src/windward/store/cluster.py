"""Queries for nodes, heartbeats, leases and leadership."""

import contextlib
import uuid
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.model.ids import digest
from windward.model.nodes import Node, NodeKind
from windward.model.records import DagFile, TaskKey
from windward.protocol.worker_api import RequiredFiles
from windward.store.db.database import Transaction
from windward.store.db.expressions import Now
from windward.store.db.records import fetch, select
from windward.store.db.schema import dag, dag_file, launch, lease, node, owner, run

#: A worker's row is written every few seconds.
HEARTBEAT_TIMEOUT = timedelta(seconds=15)
NODE_RETENTION = timedelta(minutes=10)


class NodeStatus(NamedTuple):
    node: Node
    at: datetime
    silence: timedelta
    is_leader: bool
    proof: bytes | None


class HeldLease(NamedTuple):
    launch: str
    holder: str
    #: None if its holder has no row.
    renewals: int | None


def put_node(tx: Transaction, about: Node, proof: bytes | None = None) -> None:
    values = {"kind": about.kind, "about": about, "seen_at": Now(), "proof": proof}
    if not tx.execute(node.update().where(node.c.id == about.id).values(values)).rowcount:
        with contextlib.suppress(sa.exc.IntegrityError):  # Another server has heard from it at the same moment.
            tx.execute(node.insert().values(id=about.id, renewals=0, **values))


def delete_node(tx: Transaction, node_id: str) -> None:
    tx.execute(node.delete().where(node.c.id == node_id))


def renew_leases(tx: Transaction, node_id: str) -> bool:
    """False if it has no row. A server's `seen_at` stands for its scheduler, and so is not for this to set."""
    seen_at = sa.case((node.c.kind == NodeKind.SERVER, node.c.seen_at), else_=Now())
    return bool(
        tx.execute(
            node.update().where(node.c.id == node_id).values(renewals=node.c.renewals + 1, seen_at=seen_at)
        ).rowcount
    )


def list_nodes(tx: Transaction, kind: NodeKind | None = None) -> list[NodeStatus]:
    query = sa.select(node.c.about, node.c.seen_at, Now(), node.c.proof, sa.select(owner.c.holder).scalar_subquery())
    rows = tx.execute(query if kind is None else query.where(node.c.kind == kind))
    found = [
        NodeStatus(about, at, now - at, about.id == holder, proof)
        for about, at, now, proof, holder in rows
        if isinstance(about, Node)
    ]
    return sorted(found, key=lambda each: (each.node.kind, each.node.name, each.node.started_at))


def live_servers(tx: Transaction, timeout: float) -> list[NodeStatus]:
    return [each for each in list_nodes(tx, NodeKind.SERVER) if each.silence.total_seconds() < timeout]


def node_exists(tx: Transaction, node_id: str) -> bool:
    return tx.scalar(sa.select(node.c.id).where(node.c.id == node_id)) is not None


def leases_of(tx: Transaction, holder: str) -> dict[str, str | None]:
    """Each with why it is to be stopped, if it is."""
    return {row.id: row.stop for row in tx.execute(sa.select(lease.c.id, lease.c.stop).filter_by(holder=holder))}


_LOG = sa.select(lease.c.log).where(lease.c.id == sa.bindparam("launch"), lease.c.holder == sa.bindparam("holder"))


def lease_log(tx: Transaction, launch_id: str, holder: str) -> str | None:
    """None unless that node holds the launch."""
    log: str | None = tx.scalar(_LOG, {"launch": launch_id, "holder": holder})
    return log


def required_files(tx: Transaction, holder: str) -> RequiredFiles:
    """Of all the launches that a node holds."""
    its_runs = launch.join(run).join(lease, lease.c.id == launch.c.id)
    its_dags = sa.select(run.c.dag_id).select_from(its_runs).where(lease.c.holder == holder)
    found = [
        RequiredFiles.of(file, spec)
        for path, spec in tx.execute(sa.select(dag.c.path, dag.c.spec).where(dag.c.dag_id.in_(its_dags))).all()
        for file in fetch(tx, DagFile, select(DagFile).where(dag_file.c.id == digest(path)))
    ]
    return RequiredFiles(
        tuple(path for each in found for path in each.files), tuple(path for each in found for path in each.folders)
    )


def lease_holders(tx: Transaction) -> dict[TaskKey, str | None]:
    """Of the tasks that have a lease."""
    rows = tx.execute(
        sa.select(launch.c.run, launch.c.task_id, launch.c.map_index, lease.c.holder).join(
            lease, lease.c.id == launch.c.id
        )
    )
    return {TaskKey(*row[:3]): row.holder for row in rows}


def held_leases(tx: Transaction) -> list[HeldLease]:
    query = sa.select(lease.c.id, lease.c.holder, node.c.renewals).outerjoin(node, node.c.id == lease.c.holder)
    return [HeldLease(*row) for row in tx.execute(query.where(lease.c.holder.is_not(None)))]


_TAKEN = "Another process has taken over scheduling for this database."


class LeadershipLostError(WindwardError):
    pass


@dataclass
class Counters:
    sequence: int
    last_id: int

    def next_id(self) -> int:
        self.last_id += 1
        return self.last_id


def take_leadership(tx: Transaction, server: str | None, timeout: float) -> int:
    """Begin a new epoch, after which no earlier holder of the lease can commit. A command has no `server`."""
    if any(each.is_leader and each.node.id != server for each in live_servers(tx, timeout)):
        raise LeadershipLostError(_TAKEN)
    named = sa.func.coalesce(owner.c.installation, uuid.uuid4().hex)
    tx.execute(owner.update().values(epoch=owner.c.epoch + 1, holder=server, installation=named))
    return int(tx.execute(sa.select(owner.c.epoch)).scalar_one())


def installation_id(tx: Transaction) -> str:
    """Only after `take_over`."""
    return str(tx.execute(sa.select(owner.c.installation)).scalar_one())


def read_counters(tx: Transaction) -> Counters:
    return Counters(*tx.execute(sa.select(owner.c.sequence, owner.c.last_id)).one())


_SEAL = owner.update().where(owner.c.epoch == sa.bindparam("held"))


def fence(tx: Transaction, epoch: int, now_at: Counters) -> None:
    """The last statement of each of the scheduler's transactions."""
    if not tx.execute(_SEAL, {"held": epoch, "sequence": now_at.sequence, "last_id": now_at.last_id}).rowcount:
        raise LeadershipLostError(_TAKEN)


def last_commit(tx: Transaction, epoch: int) -> int:
    """Raises if that epoch is over."""
    if (sequence := tx.scalar(sa.select(owner.c.sequence).where(owner.c.epoch == epoch))) is None:
        raise LeadershipLostError(_TAKEN)
    return int(sequence)


def bump_secrets_version(tx: Transaction) -> None:
    tx.execute(owner.update().values(secrets=owner.c.secrets + 1))


def secrets_version(tx: Transaction) -> int:
    return int(tx.execute(sa.select(owner.c.secrets)).scalar_one())
