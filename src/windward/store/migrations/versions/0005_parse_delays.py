"""Add the time during which a DAG got no runs because its file had not been parsed."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0005"
down_revision = "0004"

Json = sa.Text().with_variant(mysql.LONGTEXT(), "mysql").with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    present = {column["name"] for column in sa.inspect(op.get_bind()).get_columns("dag")}
    if "parse_delay" not in present:  # An interrupted upgrade on MySQL may have added it.
        op.add_column("dag", sa.Column("parse_delay", Json))
