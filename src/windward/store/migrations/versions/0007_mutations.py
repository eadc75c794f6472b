"""Add what `task_instance_mutation_hook` has set on a task instance, and on each of its attempts."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0007"
down_revision = "0006"

Json = sa.Text().with_variant(mysql.LONGTEXT(), "mysql").with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    for table in ("task_instance", "attempt"):
        present = {column["name"] for column in sa.inspect(op.get_bind()).get_columns(table)}
        if "mutation" not in present:  # An interrupted upgrade on MySQL may have added it.
            op.add_column(table, sa.Column("mutation", Json))
