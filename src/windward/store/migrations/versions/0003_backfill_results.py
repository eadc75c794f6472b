"""Add the results and retries of a backfill's dates, its `replaces_conf`, and the backlog of a custom timetable."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0003"
down_revision = "0002"

_TEXT = sa.Text(collation="C")
Json = sa.Text().with_variant(mysql.LONGTEXT(), "mysql").with_variant(_TEXT, "postgresql")
Word = sa.String(32).with_variant(_TEXT, "postgresql")


def upgrade() -> None:
    _add_column("dag", sa.Column("backlog", Json))
    _add_column("backfill", sa.Column("replaces_conf", sa.Boolean, nullable=False, server_default=sa.false()))
    _add_column("backfill_item", sa.Column("result", Word))
    _add_column("backfill_item", sa.Column("despite_pause", sa.Boolean, nullable=False, server_default=sa.false()))
    # Until now a backfill replaced a run's conf whenever its own was not empty.
    backfill = sa.table("backfill", sa.column("conf", sa.Text), sa.column("replaces_conf", sa.Boolean))
    op.execute(backfill.update().where(backfill.c.conf != "{}").values(replaces_conf=True))


def _add_column(table: str, column: sa.Column[Any]) -> None:
    """Add the column, unless an interrupted upgrade on MySQL has done so."""
    present = {found["name"] for found in sa.inspect(op.get_bind()).get_columns(table)}
    if column.name not in present:
        op.add_column(table, column)
