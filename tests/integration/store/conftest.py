"""Each test runs on SQLite, and as a drill on PostgreSQL and MySQL."""

import functools

import pytest

from windward.settings import load_settings
from windward.store.db import schema
from windward.store.db.database import Store

from support import databases

#: MySQL takes a second to make the tables, so tests that leave those alone share them.
_shared = functools.cache(databases.fresh)


@pytest.fixture(params=["sqlite", databases.POSTGRES, databases.MYSQL])
def kind(request):
    return request.param


@pytest.fixture
def url(kind, empty_home, monkeypatch):
    """Of the configured database, which has no tables yet."""
    made = databases.fresh(kind) or f"sqlite:///{empty_home}/windward.db"
    monkeypatch.setenv(databases.URL_VARIABLE, made)
    return made


@pytest.fixture
def store(kind, empty_home, monkeypatch):
    monkeypatch.setenv(databases.URL_VARIABLE, _shared(kind))
    with Store.open(load_settings()) as store:
        with store.write() as tx:
            for table in reversed(schema.metadata.sorted_tables):
                tx.execute(table.delete())
            tx.execute(schema.owner.insert().values(id=1, epoch=0, sequence=0, last_id=0, secrets=0))
        yield store
