"""Remove the secrets that 0.1.0 wrote to the audit log when an XCom over 64 KiB was set through the API."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_audit = sa.table("audit", sa.column("id"), sa.column("event"), sa.column("detail"))


def upgrade() -> None:
    tx = op.get_bind()
    if tx.dialect.name == "sqlite":
        tx.exec_driver_sql("PRAGMA secure_delete = ON")  # Otherwise the old text stays in the file's free space.
    entries = tx.execute(sa.select(_audit.c.id, _audit.c.detail).where(_audit.c.event == "set_xcom")).all()
    for entry in entries:
        # The list is the last field of the last field. The text is not parsed, since 0.1.0 masked it after
        # encoding it, and so it may not be JSON.
        kept, found, _ = entry.detail.partition(',"secrets":[')
        if found:
            tx.execute(_audit.update().where(_audit.c.id == entry.id).values(detail=kept + "}}"))
