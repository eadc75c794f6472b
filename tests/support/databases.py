"""Empty databases for Windward's tables, on servers that are set up with unfavourable defaults on purpose.

With TEST_DATABASE=postgres or mysql, every `WindwardInstance` and `Simulation` gets one in place of its SQLite file.
"""

import atexit
import contextlib
import functools
import os
import uuid
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from windward.store import migrations
from windward.store.db.backends import backend_from_settings

from support import servers

URL_VARIABLE = "WINDWARD__DATABASE__SQL_ALCHEMY_CONN"
SELECTED = os.environ.get("TEST_DATABASE", "sqlite")
#: Test parameters. The tests of one database share a pytest worker, so that its server starts once.
POSTGRES, MYSQL = (
    pytest.param(kind, marks=[pytest.mark.drill, pytest.mark.xdist_group(kind)]) for kind in ("postgres", "mysql")
)
sqlite_only = pytest.mark.skipif(SELECTED != "sqlite", reason="it opens windward.db")

_SCHEMES = {"postgres": "postgresql", "mysql": "mysql"}
_DRIVERS = {"postgres": "postgresql+psycopg", "mysql": "mysql+pymysql"}
_CREATE_OPTIONS = {
    "postgres": "TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en-US'",
    "mysql": "CHARACTER SET latin1",
}


@functools.cache
def server(kind):
    """Return this process's PostgreSQL or MySQL server, which is started on first use."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    if kind == "postgres":
        return stack.enter_context(servers.postgres("-c", "timezone=Asia/Seoul", "-c", "datestyle=German"))
    defaults = "--character-set-server=latin1 --default-time-zone=+09:00 --default-storage-engine=MyISAM"
    more = "--sql-mode=ANSI,NO_BACKSLASH_ESCAPES --max-allowed-packet=16M"
    return stack.enter_context(servers.mysql(*defaults.split(), *more.split()))


def engine(kind, url=None):
    """Return an engine that connects as another program would, to the database at `url` if there is one."""
    address = server(kind).url(_DRIVERS[kind], url and sa.make_url(url).database)
    return sa.create_engine(address, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")


def execute(kind, statement, url=None):
    """Run a statement as another program would, in the database at `url` if there is one, and return its rows."""
    with engine(kind, url).connect() as connection:
        result = connection.execute(sa.text(statement))
        return result.all() if result.returns_rows else None


def fresh(kind, options=None):
    """Create an empty database and return its URL, or "" for SQLite."""
    if kind == "sqlite":
        return ""
    name = f"test_{uuid.uuid4().hex}"
    execute(kind, f"CREATE DATABASE {name} {options or _CREATE_OPTIONS[kind]}")
    return server(kind).url(_SCHEMES[kind], name)


def create_schema(settings, revision):
    """Create the tables of the configured database as they were after that migration."""
    settings.make_home()
    config = Config()
    config.set_main_option("script_location", str(Path(migrations.__file__).parent))
    made = backend_from_settings(settings).engine()
    with made.begin() as tx:
        config.attributes["connection"] = tx
        command.upgrade(config, revision)
    made.dispose()


def environment(kind=SELECTED):
    """Create an empty database and return the variables that point Windward at it."""
    return {URL_VARIABLE: url} if (url := fresh(kind)) else {}
