"""Add the tables for commands that are applied in several commits."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0006"
down_revision = "0005"

Digest = sa.String(32).with_variant(sa.Text(collation="C"), "postgresql")
Blob = sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mysql")


def upgrade() -> None:
    counters = ("serial", "operation", "stage", "chunk", "done", "total")
    _create_table(
        "bulk_command",
        sa.Column("id", Digest, nullable=False),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in counters),
        sa.PrimaryKeyConstraint("id", name="pk_bulk_command"),
        sa.ForeignKeyConstraint(["id"], ["inbox.id"], name="fk_bulk_command_id", ondelete="CASCADE"),
    )
    _create_table(
        "bulk_chunk",
        sa.Column("command", Digest, nullable=False),
        sa.Column("number", sa.Integer, nullable=False, autoincrement=False),
        sa.Column("content", Blob, nullable=False),
        sa.PrimaryKeyConstraint("command", "number", name="pk_bulk_chunk"),
        sa.ForeignKeyConstraint(["command"], ["bulk_command.id"], name="fk_bulk_chunk_command", ondelete="CASCADE"),
    )


def _create_table(name: str, *parts: Any) -> None:
    connection = op.get_bind()
    if sa.inspect(connection).has_table(name):  # An interrupted upgrade on MySQL has made it.
        return
    collation = "utf8mb4_nopad_bin" if getattr(connection.dialect, "is_mariadb", False) else "utf8mb4_0900_bin"
    options: dict[str, Any] = {"mysql_charset": "utf8mb4", "mysql_collate": collation}
    op.create_table(name, *parts, mysql_engine="InnoDB", mysql_row_format="DYNAMIC", **options)
