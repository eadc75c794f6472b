"""Add the event stream, the list of plugins, and the number of times that a run has been cleared."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0008"
down_revision = "0007"

Digest = sa.String(32).with_variant(sa.Text(collation="C"), "postgresql")
Json = sa.Text().with_variant(mysql.LONGTEXT(), "mysql").with_variant(sa.Text(collation="C"), "postgresql")
Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
Time = sa.DateTime().with_variant(mysql.DATETIME(fsp=6), "mysql")


def upgrade() -> None:
    present = {column["name"] for column in sa.inspect(op.get_bind()).get_columns("run")}
    if "clear_number" not in present:  # An interrupted upgrade on MySQL may have added it.
        op.add_column("run", sa.Column("clear_number", sa.Integer, nullable=False, server_default="0"))
    _create_table(
        "plugin",
        sa.Column("id", Digest, nullable=False),
        sa.Column("position", sa.Integer, nullable=False),
        sa.Column("source", Json, nullable=False),
        sa.Column("report", Json),
        sa.PrimaryKeyConstraint("id", name="pk_plugin"),
    )
    _create_table(
        "event",
        sa.Column("id", Id, nullable=False, autoincrement=False),
        sa.Column("created_at", Time, nullable=False),
        sa.Column("change", Json, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_event"),
    )
    _create_table(
        "event_cursor",
        sa.Column("consumer", Digest, nullable=False),
        sa.Column("position", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("consumer", name="pk_event_cursor"),
    )


def _create_table(name: str, *parts: Any) -> None:
    connection = op.get_bind()
    if sa.inspect(connection).has_table(name):
        return
    collation = "utf8mb4_nopad_bin" if getattr(connection.dialect, "is_mariadb", False) else "utf8mb4_0900_bin"
    options: dict[str, Any] = {"mysql_charset": "utf8mb4", "mysql_collate": collation}
    op.create_table(name, *parts, mysql_engine="InnoDB", mysql_row_format="DYNAMIC", **options)
