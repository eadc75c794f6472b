"""Each test runs on SQLite, and as a drill on PostgreSQL and MySQL."""

import functools

import pytest

from windward.settings import load_settings
from windward.store.db import schema
from windward.store.db.database import Store

from support import databases

#: MySQL takes a second to create the tables, so tests that do not alter them share one database.
_shared = functools.cache(databases.fresh)


@pytest.fixture(params=["sqlite", databases.POSTGRES, databases.MYSQL])
def kind(request):
    return request.param


@pytest.fixture
def url(kind, empty_home, monkeypatch):
    """Configure a database that has no tables yet, and return its URL."""
    made = databases.fresh(kind) or f"sqlite:///{empty_home}/windward.db"
    monkeypatch.setenv(databases.URL_VARIABLE, made)
    return made


@pytest.fixture
def store(kind, empty_home, monkeypatch):
    """An open store with empty tables."""
    monkeypatch.setenv(databases.URL_VARIABLE, _shared(kind))
    with Store.open(load_settings()) as store, store.write() as tx:
        for table in reversed(schema.metadata.sorted_tables):
            tx.execute(table.delete())
        tx.execute(schema.owner.insert().values(id=1, epoch=0, sequence=0, last_id=0, secrets=0))
    with Store.open(load_settings()) as store:  # Only a store that is empty when it is opened creates a key.
        yield store
