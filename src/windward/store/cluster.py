"""Queries for nodes, heartbeats, leases and leadership. Ages are measured by the database's clock."""

import contextlib
import uuid
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.model.nodes import ExecutorName, Node, NodeKind
from windward.model.records import TaskKey
from windward.protocol.worker_api import RequiredFiles
from windward.store import dags
from windward.store.db.columns import Now
from windward.store.db.database import Transaction
from windward.store.db.schema import callback, dag, launch, lease, node, owner, run

#: A worker counts as unreachable after this long without a heartbeat. It sends one every few seconds.
HEARTBEAT_TIMEOUT = timedelta(seconds=15)
NODE_RETENTION = timedelta(minutes=10)

_LEASE_LOG = sa.select(lease.c.log).where(
    lease.c.id == sa.bindparam("launch"), lease.c.holder == sa.bindparam("holder")
)

_LEADERSHIP_LOST = "Another process has taken over scheduling for this database."

_COUNTERS = sa.select(owner.c.sequence, owner.c.last_id)
_NODES = sa.select(node.c.about, node.c.seen_at, Now(), node.c.proof, sa.select(owner.c.holder).scalar_subquery())
_FENCE = owner.update().where(owner.c.epoch == sa.bindparam("held"))


class NodeStatus(NamedTuple):
    """A node, with the time and the age of its last heartbeat."""

    node: Node
    seen_at: datetime
    heartbeat_age: timedelta
    is_leader: bool
    #: A server's id, encrypted, so that another server can check that it has the same key.
    proof: bytes | None


class HeldLease(NamedTuple):
    """A launch's lease that a node has claimed."""

    launch: str
    holder: str
    #: How often the holder has renewed its leases, or None if it has no row in the `node` table.
    renewals: int | None
    is_local: bool


class LocalLaunch(NamedTuple):
    """A task or a callback that a local worker runs."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    is_callback: bool


class LeadershipLostError(WindwardError):
    """Another process has become the leader, so this one must not commit."""


@dataclass
class Counters:
    """The number of the leader's last commit, and the last id that it gave to a row."""

    sequence: int
    last_id: int

    def next_id(self) -> int:
        """Return an unused id."""
        self.last_id += 1
        return self.last_id


def put_node(tx: Transaction, about: Node, proof: bytes | None = None) -> None:
    """Record a node's heartbeat, and add the node if it is new."""
    values = {"kind": about.kind, "about": about, "seen_at": Now(), "proof": proof}
    if not tx.execute(node.update().where(node.c.id == about.id).values(values)).rowcount:
        with contextlib.suppress(sa.exc.IntegrityError):  # Another server has just added it.
            tx.execute(node.insert().values(id=about.id, renewals=0, **values))


def delete_node(tx: Transaction, node_id: str) -> None:
    """Remove a node."""
    tx.execute(node.delete().where(node.c.id == node_id))


def renew_leases(tx: Transaction, node_id: str) -> bool:
    """Renew all of a node's leases. Return False if the node is unknown."""
    update = node.update().where(node.c.id == node_id).values(renewals=node.c.renewals + 1, seen_at=Now())
    return bool(tx.execute(update).rowcount)


def list_nodes(tx: Transaction, kind: NodeKind | None = None) -> list[NodeStatus]:
    """Return the nodes of one kind or of all, sorted by kind and name."""
    rows = tx.execute(_NODES if kind is None else _NODES.where(node.c.kind == kind))
    found = [
        NodeStatus(about, at, now - at, about.id == holder, proof)
        for about, at, now, proof, holder in rows
        if isinstance(about, Node)
    ]
    return sorted(found, key=lambda status: (status.node.kind, status.node.name, status.node.started_at))


def live_servers(tx: Transaction, timeout: float) -> list[NodeStatus]:
    """Return the servers that have sent a heartbeat within `timeout` seconds."""
    return [server for server in list_nodes(tx, NodeKind.SERVER) if server.heartbeat_age.total_seconds() < timeout]


def node_exists(tx: Transaction, node_id: str) -> bool:
    """Return whether a node is registered."""
    return tx.scalar(sa.select(node.c.id).where(node.c.id == node_id)) is not None


def leases_of(tx: Transaction, holder: str) -> dict[str, str | None]:
    """Return the launch ids that a node holds, each with the reason to stop it, or None if it may continue."""
    return {row.id: row.stop for row in tx.execute(sa.select(lease.c.id, lease.c.stop).filter_by(holder=holder))}


def lease_log(tx: Transaction, launch_id: str, holder: str) -> str | None:
    """Return the log name of a launch, or None unless that node holds its lease."""
    log: str | None = tx.scalar(_LEASE_LOG, {"launch": launch_id, "holder": holder})
    return log


def required_files(tx: Transaction, holder: str) -> RequiredFiles:
    """Return the files and folders that are needed by the launches that a node holds."""
    leased_runs = launch.join(run).join(lease, lease.c.id == launch.c.id)
    dag_ids = sa.select(run.c.dag_id).select_from(leased_runs).where(lease.c.holder == holder)
    files: list[str] = []
    folders: list[str] = []
    for path, spec in tx.execute(sa.select(dag.c.path, dag.c.spec).where(dag.c.dag_id.in_(dag_ids))).all():
        if file := dags.get_file(tx, path):
            required = RequiredFiles.of(file, spec)
            files += required.files
            folders += required.folders
    return RequiredFiles(tuple(files), tuple(folders))


def lease_holders(tx: Transaction, local_as: str | None = None) -> dict[TaskKey, str | None]:
    """Return the node id of each task instance that has a lease, or None if no node has claimed it yet.

    With `local_as`, that id stands for all local workers.
    """
    holder: sa.ColumnElement[str | None] = lease.c.holder
    if local_as is not None:
        holder = sa.case((lease.c.executor == ExecutorName.LOCAL, local_as), else_=holder)
    query = sa.select(launch.c.run, launch.c.task_id, launch.c.map_index, holder)
    return {TaskKey(*row[:3]): row[3] for row in tx.execute(query.join(lease, lease.c.id == launch.c.id))}


def held_leases(tx: Transaction) -> list[HeldLease]:
    """Return all leases that have been claimed."""
    query = sa.select(lease.c.id, lease.c.holder, node.c.renewals, lease.c.executor == ExecutorName.LOCAL)
    query = query.outerjoin(node, node.c.id == lease.c.holder).where(lease.c.holder.is_not(None))
    return [HeldLease(*row) for row in tx.execute(query)]


def local_launches(tx: Transaction, holders: list[str]) -> list[LocalLaunch]:
    """Return the launches whose leases these local workers hold, sorted by DAG."""
    found = {}
    for table, launch_id in ((callback, callback.c.launch), (launch, launch.c.id)):
        query = sa.select(lease.c.id, run.c.dag_id, run.c.run_id, table.c.task_id, table.c.map_index)
        query = query.select_from(table.join(run).join(lease, lease.c.id == launch_id))
        for row in tx.execute(query.where(lease.c.holder.in_(holders))):
            found[row.id] = LocalLaunch(row.dag_id, row.run_id, row.task_id, row.map_index, table is callback)
    return sorted(found.values())


def leader_epoch(tx: Transaction, timeout: float) -> int | None:
    """Return the leader's epoch, or None if no leader has sent a heartbeat within `timeout` seconds."""
    has_leader = any(server.is_leader for server in live_servers(tx, timeout))
    return tx.scalar(sa.select(owner.c.epoch)) if has_leader else None


def give_up_leadership(tx: Transaction, server: str) -> None:
    """Let another server take the leadership at once, if this one has it."""
    tx.execute(owner.update().where(owner.c.holder == server).values(holder=None))


def take_leadership(tx: Transaction, server: str | None, timeout: float) -> int:
    """Begin and return a new epoch, after which no former leader can commit. A CLI command has no `server`."""
    if any(other.is_leader and other.node.id != server for other in live_servers(tx, timeout)):
        raise LeadershipLostError(_LEADERSHIP_LOST)
    installation = sa.func.coalesce(owner.c.installation, uuid.uuid4().hex)
    tx.execute(owner.update().values(epoch=owner.c.epoch + 1, holder=server, installation=installation))
    return int(tx.execute(sa.select(owner.c.epoch)).scalar_one())


def installation_id(tx: Transaction) -> str:
    """Return the installation's unique id, which exists once `take_leadership` has run."""
    return str(tx.execute(sa.select(owner.c.installation)).scalar_one())


def read_counters(tx: Transaction) -> Counters:
    """Return the counters as of the leader's last commit."""
    return Counters(*tx.execute(_COUNTERS).one())


def fence(tx: Transaction, epoch: int, counters: Counters) -> None:
    """Store the counters, or raise if the epoch is over. This is the last statement of each scheduler transaction."""
    if not tx.execute(_FENCE, {"held": epoch, "sequence": counters.sequence, "last_id": counters.last_id}).rowcount:
        raise LeadershipLostError(_LEADERSHIP_LOST)


def last_commit(tx: Transaction, epoch: int) -> int:
    """Return the sequence number of the last commit, or raise if the epoch is over."""
    if (sequence := tx.scalar(sa.select(owner.c.sequence).where(owner.c.epoch == epoch))) is None:
        raise LeadershipLostError(_LEADERSHIP_LOST)
    return int(sequence)


def bump_secrets_version(tx: Transaction) -> None:
    """Record that a Variable or a connection has changed, so that every server reloads the secrets to mask."""
    tx.execute(owner.update().values(secrets=owner.c.secrets + 1))


def secrets_version(tx: Transaction) -> int:
    """Return a number that rises whenever a Variable or a connection changes."""
    return int(tx.execute(sa.select(owner.c.secrets)).scalar_one())
