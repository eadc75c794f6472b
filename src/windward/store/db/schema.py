"""The tables. Invariants that a database can enforce are constraints here.

Tables and columns keep their released names. A comment gives today's word where that differs.
"""

from datetime import datetime
from typing import Any

import sqlalchemy as sa

from windward.model.access import TokenKind
from windward.model.assets import RequiredKeys
from windward.model.dialects import Dialect
from windward.model.events import Change
from windward.model.nodes import ExecutorName, Node, NodeKind
from windward.model.plugins import PluginReport, PluginSource
from windward.model.reasons import Failure, Finding, Reason
from windward.model.records import DeliveryStatus, Reprocess
from windward.model.schedules import Backlog, Interval, ParseDelay
from windward.model.spec import DagSpec, GraphSpec, Mutation
from windward.model.states import CallbackEvent, RunState, RunType, TaskState
from windward.model.waits import WaitCondition
from windward.protocol.reports import Rendering
from windward.store.db.columns import (
    Blob,
    Digest,
    EnumText,
    Id,
    Key,
    LongText,
    Name,
    StructJson,
    UserJson,
    UserText,
    UtcDateTime,
)

#: The newest migration.
REVISION = "0008"
VERSION_TABLE = "windward_version"

metadata = sa.MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "ck": "ck_%(table_name)s_%(constraint_name)s",
    }
)


def revision_of(tx: sa.Connection) -> str | None:
    """Return the last migration that a database has had, or None if it has had none."""
    return stored_revision(tx) if sa.inspect(tx).has_table(VERSION_TABLE) else None


def stored_revision(tx: sa.Connection) -> str | None:
    """Like `revision_of`, but faster, for a database that is known to have its tables."""
    revision: str | None = tx.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()
    return revision


def create_tables(tx: sa.Connection) -> None:
    """Create all tables in an empty SQLite database, and the row of `owner`."""
    metadata.create_all(tx)
    tx.execute(owner.insert().values(id=1, epoch=0, sequence=0, last_id=0, secrets=0))


def _table(name: str, *parts: Any) -> sa.Table:
    return sa.Table(name, metadata, *parts)


def _key(name: str, kind: Any, *more: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, *more, primary_key=True, autoincrement=False)


def _column(name: str, kind: Any, *more: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, *more, nullable=False)


def _optional(name: str, kind: Any, *more: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, *more, nullable=True)


def _run_fk() -> sa.ForeignKey:
    return sa.ForeignKey("run.id", ondelete="CASCADE")


def _dag_fk() -> sa.ForeignKey:
    return sa.ForeignKey("dag.dag_id", ondelete="CASCADE")


def _task_key() -> list[sa.Column[Any]]:
    return [_key("run", Id, _run_fk()), _key("task_id", Name), _key("map_index", sa.Integer)]


def _state_store_columns() -> list[sa.Column[Any]]:
    return [_key("key", Key), _column("set_at", UtcDateTime), _column("sealed", sa.Boolean), _column("value", Blob)]


def _sequence() -> sa.Column[Any]:
    """Return the column for the number of the commit that last changed a row, by which readers find changes."""
    return _column("sequence", sa.BigInteger)


#: Leadership, in one row. Every commit of the scheduler checks `epoch`, which rises with each new leader.
owner = _table(
    "owner",
    _key("id", sa.Integer),
    _column("epoch", sa.BigInteger),
    _sequence(),
    _column("last_id", sa.BigInteger),
    # Rises with each change of a Variable or a connection, so that every server learns what to mask.
    _column("secrets", sa.BigInteger),
    # The leader's node id, on a database that several servers can share.
    _optional("holder", Digest),
    # Set by the first leader. It labels this installation's pods in a Kubernetes cluster that others use too.
    _optional("installation", Digest),
)

#: Servers and workers. Whichever server gets a node's heartbeat writes its row, outside the scheduler's transactions.
node = _table(
    "node",
    _key("id", Digest),
    _column("kind", EnumText(NodeKind)),
    _column("about", StructJson(Node, lenient=True)),
    _column("seen_at", UtcDateTime),
    # Rises each time that the node renews its leases. It is a count, so that no two clocks need to agree.
    _column("renewals", sa.BigInteger),
    # A server's id, encrypted, so that another server can check that it has the same key.
    _optional("proof", Blob),
)

lease = _table(
    "lease",
    _key("id", Digest),
    _column("executor", EnumText(ExecutorName)),
    _column("log", Name),
    _optional("holder", Digest),
    _optional("stop", LongText),
    _column("serial", sa.BigInteger),
    _optional("reply", Blob),
    sa.Index(None, "holder"),
)

inbox = _table(
    "inbox",
    _key("id", Digest),
    _column("command", Blob),
    _column("actor", Name),
    _column("created_at", UtcDateTime),
    _column("expires_at", UtcDateTime),
    _optional("reply", Blob),
)

#: A command in the inbox that is applied in several commits, and how far it has got.
bulk_command = _table(
    "bulk_command",
    _key("id", Digest, sa.ForeignKey("inbox.id", ondelete="CASCADE")),
    _column("serial", sa.BigInteger),
    *(_column(name, sa.BigInteger) for name in ("operation", "stage", "chunk", "done", "total")),
)

#: The plans and the results of a bulk command, encrypted.
bulk_chunk = _table(
    "bulk_chunk",
    _key("command", Digest, sa.ForeignKey("bulk_command.id", ondelete="CASCADE")),
    _key("number", sa.Integer),
    _column("content", Blob),
)

plugin = _table(
    "plugin",
    _key("id", Digest),
    _column("position", sa.Integer),
    _column("source", StructJson(PluginSource)),
    _optional("report", StructJson(PluginReport, lenient=True)),
)

#: The event stream, and the last event that each of its consumers has handled.
event = _table("event", _key("id", Id), _column("created_at", UtcDateTime), _column("change", StructJson(Change)))
event_cursor = _table("event_cursor", _key("consumer", Digest), _column("position", sa.BigInteger))

source = _table("source", _key("digest", Digest), _column("content", Blob))

code_version = _table(
    "code_version",
    _key("version", Digest),
    _column("sources", StructJson(dict[str, str])),
    _column("created_at", UtcDateTime),
)

graph = _table("graph", _key("digest", Digest), _column("spec", StructJson(GraphSpec, lenient=True)))

dag_file = _table(
    "dag_file",
    _key("id", Digest),
    _column("path", LongText),
    _optional("version", Digest),
    _column("sources", StructJson(list[str])),
    _column("libraries", StructJson(list[str])),
    _column("data_files", StructJson(list[str])),
    _column("findings", StructJson(list[Finding])),
    _optional("error", StructJson(Failure, lenient=True)),
    _sequence(),
)

dag = _table(
    "dag",
    _key("dag_id", Name),
    _column("path", LongText),
    _column("spec", StructJson(DagSpec, lenient=True)),
    _column("graph", Digest),
    _column("dialect_reason", LongText),
    _column("paused", sa.Boolean),
    _optional("pause_reason", LongText),
    _optional("problem", LongText),
    _optional("removed_at", UtcDateTime),
    _column("borrowed", sa.Boolean),
    _optional("last_interval", StructJson(Interval)),
    _optional("next_interval", StructJson(Interval)),
    _optional("backlog", StructJson(Backlog, lenient=True)),
    _optional("parse_delay", StructJson(ParseDelay, lenient=True)),
    _sequence(),
    sa.Index(None, "graph"),
)

#: The versions of each DAG's code, numbered from 1.
dag_version = _table(
    "dag_version",
    _key("dag_id", Name, _dag_fk()),
    _key("number", sa.Integer),
    _column("version", Digest),
    _column("created_at", UtcDateTime),
)

run = _table(
    "run",
    _key("id", Id),
    _column("dag_id", Name, _dag_fk()),
    _column("run_id", Name),
    _column("run_type", EnumText(RunType)),
    _column("dialect", EnumText(Dialect)),
    _column("graph", Digest),
    _optional("logical_date", UtcDateTime),
    _optional("interval_start", UtcDateTime),
    _optional("interval_end", UtcDateTime),
    _column("run_after", UtcDateTime),
    _optional("partition_key", Name),
    _optional("partition_date", UtcDateTime),
    _column("key_unread", sa.Boolean),
    _column("conf", UserJson),
    _optional("note", UserText),
    _optional("triggered_by", Name),
    sa.Column("clear_number", sa.Integer, nullable=False, server_default="0"),
    _optional("backfill", Id),
    _column("alerts", StructJson(dict[str, datetime])),
    _column("state", EnumText(RunState)),
    _optional("reason", StructJson(Reason, lenient=True)),
    _column("queued_at", UtcDateTime),
    _optional("started_at", UtcDateTime),
    _optional("ended_at", UtcDateTime),
    _sequence(),
    sa.UniqueConstraint("dag_id", "run_id"),
    sa.UniqueConstraint("dag_id", "logical_date"),
    sa.CheckConstraint("(state IN ('success', 'failed')) = (ended_at IS NOT NULL)", name="ended"),
    sa.Index(None, "dag_id", "state", "logical_date"),
    sa.Index(None, "dag_id", "run_after", "id"),
    sa.Index(None, "dag_id", "partition_key"),
    sa.Index(None, "state", "ended_at"),
    sa.Index(None, "run_after"),
    sa.Index(None, "backfill"),
    sa.Index(None, "graph"),
    sa.Index(None, "sequence"),
)

former_graph = _table(
    "former_graph",
    _key("run", Id, _run_fk()),
    _key("id", Digest),
    _column("graph", Digest),
    _column("replaced_at", UtcDateTime),
)

task_instance = _table(
    "task_instance",
    *_task_key(),
    _column("state", EnumText(TaskState)),
    _optional("reason", StructJson(Reason, lenient=True)),
    _column("try_number", sa.Integer),
    _column("max_tries", sa.BigInteger),
    _column("relaunches", sa.Integer),
    _optional("not_before", UtcDateTime),
    _optional("waiting_since", UtcDateTime),
    _column("suspensions", sa.Integer),
    _optional("result_length", sa.BigInteger),
    _column("ruled_out", StructJson(list[str])),
    _optional("label", Name),
    _optional("note", UserText),
    _optional("started_at", UtcDateTime),
    _optional("ended_at", UtcDateTime),
    _optional("mutation", StructJson(Mutation)),
    _sequence(),
    sa.CheckConstraint(
        "state NOT IN ('success', 'failed', 'upstream_failed', 'skipped') OR ended_at IS NOT NULL", name="ended"
    ),
    sa.Index(None, "sequence"),
    sa.Index(None, "state", "run"),
    # The orders in which the API lists the tasks of every run.
    sa.Index(None, "map_index", "run", "task_id"),
    sa.Index(None, "started_at", postgresql_ops={"started_at": "NULLS FIRST"}),
    sa.Index(None, "ended_at", postgresql_ops={"ended_at": "NULLS FIRST"}),
)

attempt = _table(
    "attempt",
    *_task_key(),
    _key("try_number", sa.Integer),
    _column("state", EnumText(TaskState)),
    _column("log", Name),
    _column("queued_at", UtcDateTime),
    _optional("started_at", UtcDateTime),
    _optional("ended_at", UtcDateTime),
    _optional("code_version", Digest),
    _optional("hostname", Name),
    _optional("failure", StructJson(Failure, lenient=True)),
    _optional("mutation", StructJson(Mutation)),
)

launch = _table(
    "launch",
    _key("id", Digest),
    _column("run", Id, _run_fk()),
    _column("task_id", Name),
    _column("map_index", sa.Integer),
    _column("try_number", sa.Integer),
    _column("created_at", UtcDateTime),
    # A task instance has at most one launch at a time.
    sa.UniqueConstraint("run", "task_id", "map_index"),
)

#: What a suspended task instance waits for. `notes` is its resume state, and `news` the event that ends the wait.
wait = _table(
    "wait",
    _key("id", Digest),
    _column("run", Id, _run_fk()),
    _column("task_id", Name),
    _column("map_index", sa.Integer),
    _column("awaited", StructJson(WaitCondition)),
    _column("created_at", UtcDateTime),
    _optional("timeout_at", UtcDateTime),
    _column("keeps_place", sa.Boolean),
    _column("notes", Blob),
    _optional("news", Blob),
    _column("timed_out", sa.Boolean),
    sa.UniqueConstraint("run", "task_id", "map_index"),
)

callback = _table(
    "callback",
    _key("id", Digest),
    _column("run", Id, _run_fk()),
    _column("of_dag", sa.Boolean),
    _column("task_id", Name),
    _column("map_index", sa.Integer),
    _column("try_number", sa.Integer),
    _column("event", EnumText(CallbackEvent)),
    _column("log", Name),
    _optional("failure", StructJson(Failure, lenient=True)),
    _column("late", StructJson(list[str])),
    _optional("launch", Digest),
)

xcom = _table(
    "xcom",
    *_task_key(),
    _key("key", Key),
    # Orders pushes, since a clock can step back.
    _column("serial", sa.BigInteger),
    _column("created_at", UtcDateTime),
    _column("size", sa.BigInteger),
    _column("sealed", sa.Boolean),
    # Encrypted if `sealed`. It is only the start of the value if the XCom has a `blob`.
    _column("value", Blob),
    _optional("blob", Digest),
)

#: The file of a large XCom. Deleting the XCom clears the owner by a foreign key, so the file is always collected.
blob = _table(
    "blob",
    _key("id", Digest),
    _column("location", LongText),
    _column("file_key", Blob),
    # It is being written, and has no owner yet.
    _column("pending", sa.Boolean),
    _column("begun_at", UtcDateTime),
    _optional("run", Id),
    _optional("task_id", Name),
    _optional("map_index", sa.Integer),
    _optional("key", Key),
    sa.ForeignKeyConstraint(["run", "task_id", "map_index", "key"], list(xcom.primary_key), ondelete="SET NULL"),
    sa.Index(None, "run", "task_id", "map_index"),
)

#: The chunks of a `blob` that is stored in the database.
blob_piece = _table("blob_piece", _key("blob", Digest), _key("start", sa.BigInteger), _column("content", Blob))

#: The chunks of the logs that are stored in the database.
log_piece = _table(
    "log_piece",
    _key("log", Name),
    _key("start", sa.BigInteger),
    _column("size", sa.Integer),
    # Identifies the append, so that a repeated one is ignored.
    _column("source", Name),
    _column("written_at", UtcDateTime),
    _column("content", Blob),
    sa.UniqueConstraint("log", "source"),
)

#: The start of a log, in an object store. A row without a `log` is an orphan.
log_object = _table(
    "log_object",
    _key("id", Digest),
    _optional("log", Name),
    _column("location", LongText),
    _column("size", sa.BigInteger),
    _column("pending", sa.Boolean),
    _column("written_at", UtcDateTime),
    sa.Index(None, "log"),
    sa.Index(None, "pending", "log"),
)

#: Logs whose run has been deleted, and whose files, chunks and objects have yet to be deleted.
stale_log = _table("stale_log", _key("log", Name))

log_folder = _table("log_folder", _key("id", Digest), _column("path", LongText))

scratch = _table(
    "scratch",
    _key("id", Digest),
    _column("location", LongText),
    _optional("run", Id, sa.ForeignKey("run.id", ondelete="SET NULL")),
    sa.UniqueConstraint("run"),
)

task_state = _table(
    "task_state",
    *_task_key(),
    *_state_store_columns(),
    _optional("expires_at", UtcDateTime),
    sa.Index(None, "expires_at"),
)

#: `asset` is a digest of the URI, which can be too long for a key.
asset_state = _table("asset_state", _key("asset", Digest), *_state_store_columns())

rendering = _table("rendering", *_task_key(), _column("content", StructJson(Rendering, lenient=True)))

backfill = _table(
    "backfill",
    _key("id", Id),
    _column("dag_id", Name, _dag_fk()),
    _column("start", UtcDateTime),
    _column("end", UtcDateTime),
    _column("task_ids", StructJson(list[str])),
    _column("reprocess", EnumText(Reprocess)),
    _column("max_active_runs", sa.BigInteger),
    _column("backwards", sa.Boolean),
    _column("conf", UserJson),
    sa.Column("replaces_conf", sa.Boolean, nullable=False, server_default=sa.false()),
    _column("paused", sa.Boolean),
    _column("cancelled", sa.Boolean),
    _column("despite_pause", sa.Boolean),
    _column("created_at", UtcDateTime),
    _optional("ended_at", UtcDateTime),
    _sequence(),
    sa.Index(None, "dag_id"),
)

backfill_item = _table(
    "backfill_item",
    _key("backfill", Id, sa.ForeignKey("backfill.id", ondelete="CASCADE")),
    _key("position", sa.Integer),
    _column("interval", StructJson(Interval)),
    _optional("run", Id),
    _optional("left_alone", LongText),
    _optional("result", EnumText(RunState)),
    sa.Column("despite_pause", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Index(None, "run", "backfill", "position"),
)

asset_event = _table(
    "asset_event",
    _key("id", Id),
    _column("uri", LongText),
    _column("name", LongText),
    _column("aliases", StructJson(list[str])),
    _column("extra", UserJson),
    _column("created_at", UtcDateTime),
    _optional("partition_key", Name),
    _optional("partition_date", UtcDateTime),
    _optional("run", Id, sa.ForeignKey("run.id", ondelete="SET NULL")),
    _optional("task_id", Name),
    _column("map_index", sa.Integer),
    _optional("watcher", Digest),
    sa.Index(None, "run"),
)

#: Finds events by any of their keys. A URI can be too long for an index, so this holds a digest.
asset_event_key = _table(
    "asset_event_key",
    _key("digest", Digest),
    _key("event", Id, sa.ForeignKey("asset_event.id", ondelete="CASCADE")),
    sa.Index(None, "event"),
)

#: One asset event for one consumer DAG. `fate` is the delivery's status.
delivery = _table(
    "delivery",
    _key("event", Id, sa.ForeignKey("asset_event.id", ondelete="CASCADE")),
    _key("dag_id", Name, _dag_fk()),
    _column("keys", StructJson(list[str])),
    _column("fate", EnumText(DeliveryStatus)),
    _optional("run", Id, sa.ForeignKey("run.id", ondelete="SET NULL")),
    _optional("detail", LongText),
    sa.Index(None, "fate", "dag_id"),
    sa.Index(None, "dag_id", "event"),
    sa.Index(None, "run"),
)

#: Asset cursors: how far a watcher or an event filter has got, and its current problem.
observation = _table(
    "observation",
    _key("id", Digest),
    _column("uri", LongText),
    _optional("dag_id", Name, _dag_fk()),
    _column("since", UtcDateTime),
    _optional("position", LongText),
    _optional("problem", LongText),
    _optional("problem_since", UtcDateTime),
)

asset_partition = _table(
    "asset_partition",
    _key("id", Id),
    _column("dag_id", Name, _dag_fk()),
    _column("key", Name),
    _column("needs", StructJson(dict[str, RequiredKeys])),
    _column("complete", sa.Boolean),
    _optional("run", Id, _run_fk()),
    sa.Index(None, "dag_id", "run", "key"),
    sa.Index(None, "run"),
)

#: The events that count for each partition.
partition_share = _table(
    "partition_share",
    _key("partition", Id, sa.ForeignKey("asset_partition.id", ondelete="CASCADE")),
    _key("event", Id, sa.ForeignKey("asset_event.id", ondelete="CASCADE")),
    _column("assets", StructJson(list[str])),
    _column("key", Name),
    _optional("date", UtcDateTime),
    _column("carried", sa.Boolean),
    sa.Index(None, "event"),
)

pool = _table(
    "pool",
    _key("name", Name),
    _column("slots", sa.BigInteger),
    _column("description", UserText),
    _column("include_deferred", sa.Boolean),
)

#: Values in these two are encrypted.
variable = _table("variable", _key("key", Name), _column("value", Blob), _optional("description", UserText))
connection = _table("connection", _key("conn_id", Name), _column("value", Blob))

audit = _table(
    "audit",
    sa.Column("id", Id, primary_key=True, autoincrement=True),
    _column("at", UtcDateTime),
    _column("actor", Name),
    _column("event", Name),
    _optional("dag_id", Name),
    _optional("run_id", Name),
    _optional("task_id", Name),
    _column("detail", LongText),
    sa.Index(None, "dag_id", "id"),
    sa.Index(None, "at"),
)

#: Quarantined rows: copies of rows that had an undecodable value. Windward itself never reads them.
set_aside = _table(
    "set_aside",
    sa.Column("id", Id, primary_key=True, autoincrement=True),
    _column("at", UtcDateTime),
    _column("place", LongText),
    _column("content", LongText),
)

#: The state of the last Airflow import, in one row. It is encrypted, since it has digests of passwords.
import_memo = _table(
    "import_memo", _key("id", sa.Integer), _column("awaits_cut_over", sa.Boolean), _column("content", Blob)
)

#: Rows in these two outlive their run or event, so that a later import does not bring back what was deleted here.
imported_run = _table(
    "imported_run",
    _key("id", Digest),
    _column("dag_id", Name, _dag_fk()),
    _column("run", Id),
    _column("theirs", Digest),
    _column("ours", Digest),
    _column("unfinished", sa.Boolean),
    _optional("graph", Digest),
    _column("logs", LongText),
    _column("seen", sa.BigInteger),
    sa.Index(None, "dag_id"),
    sa.Index(None, "run"),
)
imported_event = _table("imported_event", _key("id", Digest), _column("event", Id), sa.Index(None, "event"))

account = _table(
    "account",
    _key("username", Name),
    _column("password_hash", LongText),
    # True for the first admin, until someone chooses its password.
    _column("provisional", sa.Boolean),
    _column("roles", StructJson(list[str])),
    _column("email", Name),
    _column("first_name", Name),
    _column("last_name", Name),
    _column("created_at", UtcDateTime),
    _optional("last_login", UtcDateTime),
)

#: The roles beyond the four that are built in.
role = _table("role", _key("name", Name))

token = _table(
    "token",
    _key("id", Digest),
    _column("username", Name, sa.ForeignKey("account.username", ondelete="CASCADE")),
    _column("kind", EnumText(TokenKind)),
    _column("name", Name),
    _column("created_at", UtcDateTime),
    _optional("expires_at", UtcDateTime),
    sa.Index(None, "username"),
)
