"""What a database must provide. On each, writers take turns, and a reader has one consistent view and never waits."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

BUSY_SECONDS = 30
#: How long a database server's machine may be silent before the connection is given up.
NETWORK_SECONDS = 10
#: A writer asks anew for the lock this often. Else each thread of a frozen process would get it, and keep it, in turn.
QUEUE_SECONDS = 1
SETTING = "[database] sql_alchemy_conn"


class Backend:
    #: Whether other machines can use it too.
    is_shared = True

    def __init__(self, url: sa.URL) -> None:
        self.url = url

    def __str__(self) -> str:
        return self.url.set(drivername=self.url.get_backend_name(), query={}).render_as_string(hide_password=True)

    def engine(self, **options: Any) -> sa.Engine:
        raise NotImplementedError

    def check_disk_is_local(self) -> None:
        """Raise if the database is a file on a network file system."""

    def begin_read(self, tx: sa.Connection) -> None:
        raise NotImplementedError

    def begin_write(self, tx: sa.Connection, patience: float, silence: float) -> None:
        """A server cuts off a writer that says nothing for `silence` seconds, so that a frozen one blocks no other."""
        raise NotImplementedError

    def begin_jot(self, tx: sa.Connection) -> None:
        """A server's connection commits each statement by itself."""

    def end_write(self, tx: sa.Connection) -> None:
        """After the commit or the rollback, and also if `begin_write` raised."""

    def is_outage(self, error: Any) -> bool:
        """Whether a driver's error, on a connection that lives, would have come of any other statement too."""
        raise NotImplementedError

    def cause(self, error: Any) -> str:
        """A driver's error in a few words."""
        return str(error).partition("\n")[0].rstrip(".")

    def load(self, tx: sa.Connection, table: sa.TableClause, rows: Sequence[Sequence[Any]]) -> None:
        """Insert many rows, in the quickest way."""
        names = table.c.keys()
        tx.execute(table.insert(), [dict(zip(names, row, strict=True)) for row in rows])

    def count_on(self, tx: sa.Connection, column: sa.Column[Any]) -> None:
        """Have an automatic id go on from the highest that was loaded."""

    def analyse(self, tx: sa.Connection, table: sa.Table) -> None:
        """Tell the planner of what was loaded. Outside a transaction."""
