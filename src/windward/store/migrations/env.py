"""Run by Alembic, inside the transaction that `upgrade` opened."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="windward_version")
context.run_migrations()
