"""What differs between SQLite, PostgreSQL and MySQL, and which of them a URL means."""

import importlib.util
import pkgutil
from pathlib import Path

import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.settings import Settings
from windward.store.backends.base import BUSY_SECONDS, SETTING, Backend
from windward.store.backends.sqlite import FILE_NAME, Sqlite

__all__ = ["BUSY_SECONDS", "FILE_NAME", "SETTING", "Backend", "Sqlite", "backend_at", "backend_for"]

#: Each with its driver and the extra that installs that. Whatever driver a URL names, it gets ours.
_SERVERS = {
    "postgresql": ("windward.store.backends.postgres:Postgres", "psycopg", "postgres"),
    "postgres": ("windward.store.backends.postgres:Postgres", "psycopg", "postgres"),
    "mysql": ("windward.store.backends.mysql:MySql", "pymysql", "mysql"),
    "mariadb": ("windward.store.backends.mysql:MySql", "pymysql", "mysql"),
}


def backend_for(settings: Settings) -> Backend:
    given = settings.database.sql_alchemy_conn
    return backend_at(given, settings.home, SETTING) if given else Sqlite(settings.home / FILE_NAME)


def backend_at(given: str, home: Path, what: str) -> Backend:
    """No refusal quotes the URL, which may hold a password."""
    try:
        url = sa.make_url(given)
    except (sa.exc.ArgumentError, ValueError):
        raise WindwardError(f"{what} is not a URL. Write it as postgresql://user:password@host/database.") from None
    if not url.database or url.database == ":memory:":
        raise WindwardError(f"{what} names no database. End it with one, as in postgresql://host/windward.")
    if url.get_backend_name() == "sqlite":
        return Sqlite(home / url.database)
    if url.get_backend_name() not in _SERVERS:
        raise WindwardError(f"{what} is for {url.get_backend_name()}. Use postgresql://, mysql:// or sqlite://.")
    if "@" in f"{url.host}{url.database}":  # The rest of a password.
        raise WindwardError(f"{what} has more than one @. Write one in a password as %40.")
    if not 0 < (url.port or 1) < 1 << 16:
        raise WindwardError(f"{what} has a port that is not from 1 to 65535.")
    kind, driver, extra = _SERVERS[url.get_backend_name()]
    if not importlib.util.find_spec(driver):
        raise WindwardError(f"{what} needs {driver}. Install Windward with its extra: windward[{extra}].")
    try:
        backend: Backend = pkgutil.resolve_name(kind)(url)
    except ImportError:  # Such as psycopg with no libpq.
        raise WindwardError(f"{what} needs {driver}, which fails to load. Install windward[{extra}].") from None
    return backend
