"""Add the graphs that a run had before a re-run gave it a newer one."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0004"
down_revision = "0003"

Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
Digest = sa.String(32).with_variant(sa.Text(collation="C"), "postgresql")
Instant = sa.DateTime().with_variant(mysql.DATETIME(fsp=6), "mysql")


def upgrade() -> None:
    connection = op.get_bind()
    if sa.inspect(connection).has_table("former_graph"):  # An interrupted upgrade on MySQL has made it.
        return
    collation = "utf8mb4_nopad_bin" if getattr(connection.dialect, "is_mariadb", False) else "utf8mb4_0900_bin"
    options: dict[str, Any] = {"mysql_charset": "utf8mb4", "mysql_collate": collation}
    op.create_table(
        "former_graph",
        sa.Column("run", Id, nullable=False, autoincrement=False),
        sa.Column("id", Digest, nullable=False),
        sa.Column("graph", Digest, nullable=False),
        sa.Column("replaced_at", Instant, nullable=False),
        sa.PrimaryKeyConstraint("run", "id", name="pk_former_graph"),
        sa.ForeignKeyConstraint(["run"], ["run.id"], name="fk_former_graph_run", ondelete="CASCADE"),
        mysql_engine="InnoDB",
        mysql_row_format="DYNAMIC",
        **options,
    )
