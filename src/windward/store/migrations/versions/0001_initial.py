"""The first schema. It is a copy, so that it stays as it is when `schema.py` moves on."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0001"
down_revision = None

Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
LongText = sa.Text().with_variant(mysql.LONGTEXT(), "mysql")
Blob = sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mysql")
Instant = sa.DateTime().with_variant(mysql.DATETIME(fsp=6), "mysql")


def _table(name: str, *parts: Any) -> sa.Table:
    """Text may be in any script, and compares by code point, whatever the server's defaults."""
    for part in parts:
        if isinstance(part, sa.Column) and isinstance(part.type, sa.String):
            part.type = part.type.with_variant(sa.Text(collation="C"), "postgresql")
    # Unlike utf8mb4_bin, these do not overlook trailing spaces.
    collation = "utf8mb4_nopad_bin" if getattr(op.get_bind().dialect, "is_mariadb", False) else "utf8mb4_0900_bin"
    options: dict[str, Any] = {"mysql_charset": "utf8mb4", "mysql_collate": collation}
    return op.create_table(name, *parts, mysql_engine="InnoDB", mysql_row_format="DYNAMIC", **options)


def _required(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, autoincrement=False)


def upgrade() -> None:
    _table(
        "audit",
        sa.Column("id", Id, autoincrement=True),
        _required("at", Instant),
        _required("actor", sa.String(250)),
        _required("event", sa.String(250)),
        sa.Column("dag_id", sa.String(250)),
        sa.Column("run_id", sa.String(250)),
        sa.Column("task_id", sa.String(250)),
        _required("detail", LongText),
        sa.PrimaryKeyConstraint("id", name="pk_audit"),
        sa.Index("ix_audit_at", "at"),
        sa.Index("ix_audit_dag_id_id", "dag_id", "id"),
    )
    _table(
        "code_version",
        _required("version", sa.String(32)),
        _required("sources", LongText),
        _required("created_at", Instant),
        sa.PrimaryKeyConstraint("version", name="pk_code_version"),
    )
    _table(
        "connection",
        _required("conn_id", sa.String(250)),
        _required("value", Blob),
        sa.PrimaryKeyConstraint("conn_id", name="pk_connection"),
    )
    _table(
        "dag",
        _required("dag_id", sa.String(250)),
        _required("path", LongText),
        _required("spec", LongText),
        _required("graph", sa.String(32)),
        _required("dialect_reason", LongText),
        _required("paused", sa.Boolean),
        sa.Column("pause_reason", LongText),
        sa.Column("problem", LongText),
        sa.Column("removed_at", Instant),
        _required("borrowed", sa.Boolean),
        sa.Column("last_interval", LongText),
        sa.Column("next_interval", LongText),
        _required("sequence", sa.BigInteger),
        sa.PrimaryKeyConstraint("dag_id", name="pk_dag"),
        sa.Index("ix_dag_graph", "graph"),
    )
    _table(
        "dag_file",
        _required("id", sa.String(32)),
        _required("path", LongText),
        sa.Column("version", sa.String(32)),
        _required("sources", LongText),
        _required("libraries", LongText),
        _required("data_files", LongText),
        _required("findings", LongText),
        sa.Column("error", LongText),
        _required("sequence", sa.BigInteger),
        sa.PrimaryKeyConstraint("id", name="pk_dag_file"),
    )
    _table(
        "graph",
        _required("digest", sa.String(32)),
        _required("spec", LongText),
        sa.PrimaryKeyConstraint("digest", name="pk_graph"),
    )
    _table(
        "inbox",
        _required("id", sa.String(32)),
        _required("command", Blob),
        _required("actor", sa.String(250)),
        _required("created_at", Instant),
        _required("expires_at", Instant),
        sa.Column("reply", Blob),
        sa.PrimaryKeyConstraint("id", name="pk_inbox"),
    )
    owner = _table(
        "owner",
        _required("id", sa.Integer),
        _required("epoch", sa.BigInteger),
        _required("sequence", sa.BigInteger),
        _required("last_id", sa.BigInteger),
        _required("secrets", sa.BigInteger),
        sa.Column("holder", sa.String(32)),
        sa.Column("installation", sa.String(32)),
        sa.PrimaryKeyConstraint("id", name="pk_owner"),
    )
    _table(
        "node",
        _required("id", sa.String(32)),
        _required("kind", sa.String(32)),
        _required("about", LongText),
        _required("seen_at", Instant),
        _required("renewals", sa.BigInteger),
        sa.Column("proof", Blob),
        sa.PrimaryKeyConstraint("id", name="pk_node"),
    )
    _table(
        "lease",
        _required("id", sa.String(32)),
        _required("executor", sa.String(32)),
        _required("log", sa.String(250)),
        sa.Column("holder", sa.String(32)),
        sa.Column("stop", LongText),
        _required("serial", sa.BigInteger),
        sa.Column("reply", Blob),
        sa.PrimaryKeyConstraint("id", name="pk_lease"),
        sa.Index("ix_lease_holder", "holder"),
    )
    _table(
        "pool",
        _required("name", sa.String(250)),
        _required("slots", sa.BigInteger),
        _required("description", LongText),
        _required("include_deferred", sa.Boolean),
        sa.PrimaryKeyConstraint("name", name="pk_pool"),
    )
    _table(
        "source",
        _required("digest", sa.String(32)),
        _required("content", Blob),
        sa.PrimaryKeyConstraint("digest", name="pk_source"),
    )
    _table(
        "variable",
        _required("key", sa.String(250)),
        _required("value", Blob),
        sa.Column("description", LongText),
        sa.PrimaryKeyConstraint("key", name="pk_variable"),
    )
    _table(
        "backfill",
        _required("id", Id),
        _required("dag_id", sa.String(250)),
        _required("start", Instant),
        _required("end", Instant),
        _required("task_ids", LongText),
        _required("reprocess", sa.String(32)),
        _required("max_active_runs", sa.BigInteger),
        _required("backwards", sa.Boolean),
        _required("conf", LongText),
        _required("paused", sa.Boolean),
        _required("cancelled", sa.Boolean),
        _required("despite_pause", sa.Boolean),
        _required("created_at", Instant),
        sa.Column("ended_at", Instant),
        _required("sequence", sa.BigInteger),
        sa.PrimaryKeyConstraint("id", name="pk_backfill"),
        sa.ForeignKeyConstraint(["dag_id"], ["dag.dag_id"], name="fk_backfill_dag_id", ondelete="CASCADE"),
        sa.Index("ix_backfill_dag_id", "dag_id"),
    )
    _table(
        "run",
        _required("id", Id),
        _required("dag_id", sa.String(250)),
        _required("run_id", sa.String(250)),
        _required("run_type", sa.String(32)),
        _required("dialect", sa.String(32)),
        _required("graph", sa.String(32)),
        sa.Column("logical_date", Instant),
        sa.Column("interval_start", Instant),
        sa.Column("interval_end", Instant),
        _required("run_after", Instant),
        sa.Column("partition_key", sa.String(250)),
        sa.Column("partition_date", Instant),
        _required("key_unread", sa.Boolean),
        _required("conf", LongText),
        sa.Column("note", LongText),
        sa.Column("triggered_by", sa.String(250)),
        sa.Column("backfill", Id),
        _required("alerts", LongText),
        _required("state", sa.String(32)),
        sa.Column("reason", LongText),
        _required("queued_at", Instant),
        sa.Column("started_at", Instant),
        sa.Column("ended_at", Instant),
        _required("sequence", sa.BigInteger),
        sa.PrimaryKeyConstraint("id", name="pk_run"),
        sa.CheckConstraint("(state IN ('success', 'failed')) = (ended_at IS NOT NULL)", name="ck_run_ended"),
        sa.ForeignKeyConstraint(["dag_id"], ["dag.dag_id"], name="fk_run_dag_id", ondelete="CASCADE"),
        sa.UniqueConstraint("dag_id", "logical_date", name="uq_run_dag_id_logical_date"),
        sa.UniqueConstraint("dag_id", "run_id", name="uq_run_dag_id_run_id"),
        sa.Index("ix_run_backfill", "backfill"),
        sa.Index("ix_run_dag_id_partition_key", "dag_id", "partition_key"),
        sa.Index("ix_run_dag_id_run_after_id", "dag_id", "run_after", "id"),
        sa.Index("ix_run_dag_id_state_logical_date", "dag_id", "state", "logical_date"),
        sa.Index("ix_run_graph", "graph"),
        sa.Index("ix_run_run_after", "run_after"),
        sa.Index("ix_run_sequence", "sequence"),
        sa.Index("ix_run_state_ended_at", "state", "ended_at"),
    )
    _table(
        "asset_event",
        _required("id", Id),
        _required("uri", LongText),
        _required("name", LongText),
        _required("aliases", LongText),
        _required("extra", LongText),
        _required("created_at", Instant),
        sa.Column("partition_key", sa.String(250)),
        sa.Column("partition_date", Instant),
        sa.Column("run", Id),
        sa.Column("task_id", sa.String(250)),
        _required("map_index", sa.Integer),
        sa.Column("watcher", sa.String(32)),
        sa.PrimaryKeyConstraint("id", name="pk_asset_event"),
        sa.ForeignKeyConstraint(["run"], ["run.id"], name="fk_asset_event_run", ondelete="SET NULL"),
        sa.Index("ix_asset_event_run", "run"),
    )
    _table(
        "attempt",
        _required("run", Id),
        _required("task_id", sa.String(250)),
        _required("map_index", sa.Integer),
        _required("try_number", sa.Integer),
        _required("state", sa.String(32)),
        _required("log", sa.String(250)),
        _required("queued_at", Instant),
        sa.Column("started_at", Instant),
        sa.Column("ended_at", Instant),
        sa.Column("code_version", sa.String(32)),
        sa.Column("hostname", sa.String(250)),
        sa.Column("failure", LongText),
        sa.PrimaryKeyConstraint("run", "task_id", "map_index", "try_number", name="pk_attempt"),
        sa.ForeignKeyConstraint(["run"], ["run.id"], name="fk_attempt_run", ondelete="CASCADE"),
    )
    _table(
        "backfill_item",
        _required("backfill", Id),
        _required("position", sa.Integer),
        _required("interval", LongText),
        sa.Column("run", Id),
        sa.Column("left_alone", LongText),
        sa.PrimaryKeyConstraint("backfill", "position", name="pk_backfill_item"),
        sa.ForeignKeyConstraint(["backfill"], ["backfill.id"], name="fk_backfill_item_backfill", ondelete="CASCADE"),
        sa.Index("ix_backfill_item_run_backfill_position", "run", "backfill", "position"),
    )
    _table(
        "callback",
        _required("id", sa.String(32)),
        _required("run", Id),
        _required("of_dag", sa.Boolean),
        _required("task_id", sa.String(250)),
        _required("map_index", sa.Integer),
        _required("try_number", sa.Integer),
        _required("event", sa.String(32)),
        _required("log", sa.String(250)),
        sa.Column("failure", LongText),
        _required("late", LongText),
        sa.Column("launch", sa.String(32)),
        sa.PrimaryKeyConstraint("id", name="pk_callback"),
        sa.ForeignKeyConstraint(["run"], ["run.id"], name="fk_callback_run", ondelete="CASCADE"),
    )
    _table(
        "launch",
        _required("id", sa.String(32)),
        _required("run", Id),
        _required("task_id", sa.String(250)),
        _required("map_index", sa.Integer),
        _required("try_number", sa.Integer),
        _required("created_at", Instant),
        sa.PrimaryKeyConstraint("id", name="pk_launch"),
        sa.ForeignKeyConstraint(["run"], ["run.id"], name="fk_launch_run", ondelete="CASCADE"),
        sa.UniqueConstraint("run", "task_id", "map_index", name="uq_launch_run_task_id_map_index"),
    )
    _table(
        "rendering",
        _required("run", Id),
        _required("task_id", sa.String(250)),
        _required("map_index", sa.Integer),
        _required("content", LongText),
        sa.PrimaryKeyConstraint("run", "task_id", "map_index", name="pk_rendering"),
        sa.ForeignKeyConstraint(["run"], ["run.id"], name="fk_rendering_run", ondelete="CASCADE"),
    )
    _table(
        "task_instance",
        _required("run", Id),
        _required("task_id", sa.String(250)),
        _required("map_index", sa.Integer),
        _required("state", sa.String(32)),
        sa.Column("reason", LongText),
        _required("try_number", sa.Integer),
        _required("max_tries", sa.BigInteger),
        _required("relaunches", sa.Integer),
        sa.Column("not_before", Instant),
        sa.Column("waiting_since", Instant),
        _required("suspensions", sa.Integer),
        sa.Column("result_length", sa.BigInteger),
        _required("ruled_out", LongText),
        sa.Column("label", sa.String(250)),
        sa.Column("note", LongText),
        sa.Column("started_at", Instant),
        sa.Column("ended_at", Instant),
        _required("sequence", sa.BigInteger),
        sa.PrimaryKeyConstraint("run", "task_id", "map_index", name="pk_task_instance"),
        sa.CheckConstraint(
            "state NOT IN ('success', 'failed', 'upstream_failed', 'skipped') OR ended_at IS NOT NULL",
            name="ck_task_instance_ended",
        ),
        sa.ForeignKeyConstraint(["run"], ["run.id"], name="fk_task_instance_run", ondelete="CASCADE"),
        sa.Index("ix_task_instance_ended_at", "ended_at", postgresql_ops={"ended_at": "NULLS FIRST"}),
        sa.Index("ix_task_instance_map_index_run_task_id", "map_index", "run", "task_id"),
        sa.Index("ix_task_instance_sequence", "sequence"),
        sa.Index("ix_task_instance_started_at", "started_at", postgresql_ops={"started_at": "NULLS FIRST"}),
        sa.Index("ix_task_instance_state_run", "state", "run"),
    )
    _table(
        "wait",
        _required("id", sa.String(32)),
        _required("run", Id),
        _required("task_id", sa.String(250)),
        _required("map_index", sa.Integer),
        _required("awaited", LongText),
        _required("created_at", Instant),
        sa.Column("timeout_at", Instant),
        _required("keeps_place", sa.Boolean),
        _required("notes", Blob),
        sa.Column("news", Blob),
        _required("timed_out", sa.Boolean),
        sa.PrimaryKeyConstraint("id", name="pk_wait"),
        sa.ForeignKeyConstraint(["run"], ["run.id"], name="fk_wait_run", ondelete="CASCADE"),
        sa.UniqueConstraint("run", "task_id", "map_index", name="uq_wait_run_task_id_map_index"),
    )
    _table(
        "xcom",
        _required("run", Id),
        _required("task_id", sa.String(250)),
        _required("map_index", sa.Integer),
        _required("key", sa.String(512)),
        _required("serial", sa.BigInteger),
        _required("created_at", Instant),
        _required("size", sa.BigInteger),
        _required("sealed", sa.Boolean),
        _required("value", Blob),
        sa.Column("blob", sa.String(32)),
        sa.PrimaryKeyConstraint("run", "task_id", "map_index", "key", name="pk_xcom"),
        sa.ForeignKeyConstraint(["run"], ["run.id"], name="fk_xcom_run", ondelete="CASCADE"),
    )
    _table(
        "blob",
        _required("id", sa.String(32)),
        _required("location", LongText),
        _required("file_key", Blob),
        _required("pending", sa.Boolean),
        _required("begun_at", Instant),
        sa.Column("run", Id),
        sa.Column("task_id", sa.String(250)),
        sa.Column("map_index", sa.Integer),
        sa.Column("key", sa.String(512)),
        sa.PrimaryKeyConstraint("id", name="pk_blob"),
        sa.ForeignKeyConstraint(
            ["run", "task_id", "map_index", "key"],
            ["xcom.run", "xcom.task_id", "xcom.map_index", "xcom.key"],
            name="fk_blob_run",
            ondelete="SET NULL",
        ),
        sa.Index("ix_blob_run_task_id_map_index", "run", "task_id", "map_index"),
    )
    _table(
        "blob_piece",
        _required("blob", sa.String(32)),
        _required("start", sa.BigInteger),
        _required("content", Blob),
        sa.PrimaryKeyConstraint("blob", "start", name="pk_blob_piece"),
    )
    _table(
        "log_piece",
        _required("log", sa.String(250)),
        _required("start", sa.BigInteger),
        _required("size", sa.Integer),
        _required("source", sa.String(250)),
        _required("written_at", Instant),
        _required("content", Blob),
        sa.PrimaryKeyConstraint("log", "start", name="pk_log_piece"),
        sa.UniqueConstraint("log", "source", name="uq_log_piece_log_source"),
    )
    _table(
        "log_object",
        _required("id", sa.String(32)),
        sa.Column("log", sa.String(250)),
        _required("location", LongText),
        _required("size", sa.BigInteger),
        _required("pending", sa.Boolean),
        _required("written_at", Instant),
        sa.PrimaryKeyConstraint("id", name="pk_log_object"),
        sa.Index("ix_log_object_log", "log"),
        sa.Index("ix_log_object_pending_log", "pending", "log"),
    )
    _table("stale_log", _required("log", sa.String(250)), sa.PrimaryKeyConstraint("log", name="pk_stale_log"))
    _table(
        "log_folder",
        _required("id", sa.String(32)),
        _required("path", LongText),
        sa.PrimaryKeyConstraint("id", name="pk_log_folder"),
    )
    _table(
        "scratch",
        _required("id", sa.String(32)),
        _required("location", LongText),
        sa.Column("run", Id),
        sa.PrimaryKeyConstraint("id", name="pk_scratch"),
        sa.ForeignKeyConstraint(["run"], ["run.id"], name="fk_scratch_run", ondelete="SET NULL"),
        sa.UniqueConstraint("run", name="uq_scratch_run"),
    )
    _table(
        "task_state",
        _required("run", Id),
        _required("task_id", sa.String(250)),
        _required("map_index", sa.Integer),
        _required("key", sa.String(512)),
        _required("set_at", Instant),
        _required("sealed", sa.Boolean),
        _required("value", Blob),
        sa.Column("expires_at", Instant),
        sa.PrimaryKeyConstraint("run", "task_id", "map_index", "key", name="pk_task_state"),
        sa.ForeignKeyConstraint(["run"], ["run.id"], name="fk_task_state_run", ondelete="CASCADE"),
        sa.Index("ix_task_state_expires_at", "expires_at"),
    )
    _table(
        "asset_state",
        _required("asset", sa.String(32)),
        _required("key", sa.String(512)),
        _required("set_at", Instant),
        _required("sealed", sa.Boolean),
        _required("value", Blob),
        sa.PrimaryKeyConstraint("asset", "key", name="pk_asset_state"),
    )
    _table(
        "asset_event_key",
        _required("digest", sa.String(32)),
        _required("event", Id),
        sa.PrimaryKeyConstraint("digest", "event", name="pk_asset_event_key"),
        sa.ForeignKeyConstraint(["event"], ["asset_event.id"], name="fk_asset_event_key_event", ondelete="CASCADE"),
        sa.Index("ix_asset_event_key_event", "event"),
    )
    _table(
        "delivery",
        _required("event", Id),
        _required("dag_id", sa.String(250)),
        _required("keys", LongText),
        _required("fate", sa.String(32)),
        sa.Column("run", Id),
        sa.Column("detail", LongText),
        sa.PrimaryKeyConstraint("event", "dag_id", name="pk_delivery"),
        sa.ForeignKeyConstraint(["dag_id"], ["dag.dag_id"], name="fk_delivery_dag_id", ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["event"], ["asset_event.id"], name="fk_delivery_event", ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["run"], ["run.id"], name="fk_delivery_run", ondelete="SET NULL"),
        sa.Index("ix_delivery_fate_dag_id", "fate", "dag_id"),
        sa.Index("ix_delivery_dag_id_event", "dag_id", "event"),
        sa.Index("ix_delivery_run", "run"),
    )
    _table(
        "observation",
        _required("id", sa.String(32)),
        _required("uri", LongText),
        sa.Column("dag_id", sa.String(250)),
        _required("since", Instant),
        sa.Column("position", LongText),
        sa.Column("problem", LongText),
        sa.Column("problem_since", Instant),
        sa.PrimaryKeyConstraint("id", name="pk_observation"),
        sa.ForeignKeyConstraint(["dag_id"], ["dag.dag_id"], name="fk_observation_dag_id", ondelete="CASCADE"),
    )
    _table(
        "asset_partition",
        _required("id", Id),
        _required("dag_id", sa.String(250)),
        _required("key", sa.String(250)),
        _required("needs", LongText),
        _required("complete", sa.Boolean),
        sa.Column("run", Id),
        sa.PrimaryKeyConstraint("id", name="pk_asset_partition"),
        sa.ForeignKeyConstraint(["dag_id"], ["dag.dag_id"], name="fk_asset_partition_dag_id", ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["run"], ["run.id"], name="fk_asset_partition_run", ondelete="CASCADE"),
        sa.Index("ix_asset_partition_dag_id_run_key", "dag_id", "run", "key"),
        sa.Index("ix_asset_partition_run", "run"),
    )
    _table(
        "partition_share",
        _required("partition", Id),
        _required("event", Id),
        _required("assets", LongText),
        _required("key", sa.String(250)),
        sa.Column("date", Instant),
        _required("carried", sa.Boolean),
        sa.PrimaryKeyConstraint("partition", "event", name="pk_partition_share"),
        sa.ForeignKeyConstraint(
            ["partition"], ["asset_partition.id"], name="fk_partition_share_partition", ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(["event"], ["asset_event.id"], name="fk_partition_share_event", ondelete="CASCADE"),
        sa.Index("ix_partition_share_event", "event"),
    )
    _table(
        "dag_version",
        _required("dag_id", sa.String(250)),
        _required("number", sa.Integer),
        _required("version", sa.String(32)),
        _required("created_at", Instant),
        sa.PrimaryKeyConstraint("dag_id", "number", name="pk_dag_version"),
        sa.ForeignKeyConstraint(["dag_id"], ["dag.dag_id"], name="fk_dag_version_dag_id", ondelete="CASCADE"),
    )
    _table(
        "account",
        _required("username", sa.String(250)),
        _required("password_hash", LongText),
        _required("provisional", sa.Boolean),
        _required("roles", LongText),
        _required("email", sa.String(250)),
        _required("first_name", sa.String(250)),
        _required("last_name", sa.String(250)),
        _required("created_at", Instant),
        sa.Column("last_login", Instant),
        sa.PrimaryKeyConstraint("username", name="pk_account"),
    )
    _table(
        "set_aside",
        sa.Column("id", Id, autoincrement=True),
        _required("at", Instant),
        _required("place", LongText),
        _required("content", LongText),
        sa.PrimaryKeyConstraint("id", name="pk_set_aside"),
    )
    _table(
        "import_memo",
        _required("id", sa.Integer),
        _required("awaits_cut_over", sa.Boolean),
        _required("content", Blob),
        sa.PrimaryKeyConstraint("id", name="pk_import_memo"),
    )
    _table(
        "imported_run",
        _required("id", sa.String(32)),
        _required("dag_id", sa.String(250)),
        _required("run", Id),
        _required("theirs", sa.String(32)),
        _required("ours", sa.String(32)),
        _required("unfinished", sa.Boolean),
        sa.Column("graph", sa.String(32)),
        _required("logs", LongText),
        _required("seen", sa.BigInteger),
        sa.PrimaryKeyConstraint("id", name="pk_imported_run"),
        sa.ForeignKeyConstraint(["dag_id"], ["dag.dag_id"], name="fk_imported_run_dag_id", ondelete="CASCADE"),
        sa.Index("ix_imported_run_dag_id", "dag_id"),
        sa.Index("ix_imported_run_run", "run"),
    )
    _table(
        "imported_event",
        _required("id", sa.String(32)),
        _required("event", Id),
        sa.PrimaryKeyConstraint("id", name="pk_imported_event"),
        sa.Index("ix_imported_event_event", "event"),
    )
    _table("role", _required("name", sa.String(250)), sa.PrimaryKeyConstraint("name", name="pk_role"))
    _table(
        "token",
        _required("id", sa.String(32)),
        _required("username", sa.String(250)),
        _required("kind", sa.String(32)),
        _required("name", sa.String(250)),
        _required("created_at", Instant),
        sa.Column("expires_at", Instant),
        sa.PrimaryKeyConstraint("id", name="pk_token"),
        sa.ForeignKeyConstraint(["username"], ["account.username"], name="fk_token_username", ondelete="CASCADE"),
        sa.Index("ix_token_username", "username"),
    )
    op.bulk_insert(owner, [{"id": 1, "epoch": 0, "sequence": 0, "last_id": 0, "secrets": 0}])
