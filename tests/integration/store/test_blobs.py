"""The ledger of large XComs' files, at each point where a process can die or a store can fail."""

import asyncio
import os
import threading
from datetime import timedelta

import pytest
from msgspec.structs import replace

from windward.model.errors import WindwardError
from windward.protocol.task_api import PushXCom, Reply
from windward.secrets.masking import Masker
from windward.server.garbage_collection import delete_orphans
from windward.server.server import Server
from windward.server.xcom_storage import XComStorage
from windward.settings import load_settings
from windward.settings.schema import Storage
from windward.store import retention
from windward.store.db import schema
from windward.store.objects import blobs, object_storage

#: A server that starts gives up unfinished files only where it is the only one.
on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


@on_sqlite
def test_a_file_is_kept_while_it_is_written_and_collected_if_its_writer_died(store, empty_home):
    blobs.write(store, "xcoms", "a", b"value")
    assert delete_orphans(store, []) is None
    assert (empty_home / "xcoms/a").exists()

    Server(load_settings(), store, on_notice=print)

    with store.read() as tx, pytest.raises(WindwardError, match="Set it again"):
        blobs.check_pending(tx, "a")
    assert delete_orphans(store, []) is None
    assert not (empty_home / "xcoms/a").exists()


def test_a_file_that_is_cut_short_or_gone_is_never_taken_for_the_value(store, empty_home):
    blobs.write(store, "xcoms", "a", b"value" * 100)
    file = empty_home / "xcoms/a"
    with store.read() as tx:
        assert blobs.read(tx, "a", "It") == b"value" * 100
        for length in (400, 0):
            file.write_bytes(file.read_bytes()[:length])
            with pytest.raises(WindwardError, match="damaged"):
                blobs.read(tx, "a", "It")
        file.unlink()
        with pytest.raises(WindwardError, match=r"xcoms/a cannot be read.*clear the task"):
            blobs.read(tx, "a", "It")


def test_what_cannot_be_deleted_stays_on_the_list_and_holds_up_nothing_else(store, empty_home):
    with pytest.raises(WindwardError, match="cannot be written"):
        blobs.write(store, "nosuchstore://bucket", "a", b"value")
    blobs.write(store, "xcoms", "b", b"value")
    blobs.abandon(store, "a")
    blobs.abandon(store, "b")

    assert "nosuchstore://bucket/a cannot be deleted" in delete_orphans(store, [])

    with store.read() as tx:
        assert [each.id for each in retention.list_orphans(tx)] == ["a"]
    assert not (empty_home / "xcoms/b").exists()


def test_a_write_that_outlasts_the_timeout_fails_and_is_collected_once_it_ends(store, empty_home, monkeypatch):
    may_write, given_up = threading.Event(), threading.Event()
    write, give_up = object_storage.write, blobs.abandon
    monkeypatch.setattr(object_storage, "write", lambda *given: may_write.wait() and write(*given))
    monkeypatch.setattr(blobs, "abandon", lambda *given: (give_up(*given), given_up.set()))
    transfers = XComStorage(store, replace(load_settings(), storage=Storage(xcom_path="xcoms", timeout=0.01)), Masker())

    async def commit(_):
        return Reply()

    reply = asyncio.run(transfers.deliver(PushXCom("launch", "key", b"1" * 70_000), commit))

    assert "raise [storage] timeout" in reply.error
    may_write.set()
    assert given_up.wait(120)
    assert len(list(empty_home.glob("xcoms/*"))) == 1
    assert delete_orphans(store, []) is None
    assert list(empty_home.glob("xcoms/*")) == []


def test_a_value_in_the_database_is_whole_and_goes_with_its_entry(store, empty_home):
    value = os.urandom(2 * blobs.CHUNK_BYTES + 5)
    blobs.write(store, blobs.IN_DATABASE, "a", value)
    with store.read() as tx:
        assert blobs.read(tx, "a", "It") == value

    blobs.abandon(store, "a")

    assert delete_orphans(store, []) is None
    with store.read() as tx:
        assert tx.execute(schema.blob_piece.select()).first() is None
    assert not list(empty_home.rglob("a"))


def test_with_several_servers_a_file_becomes_an_orphan_only_by_its_age(store, empty_home):
    blobs.write(store, "xcoms", "a", b"value")

    blobs.abandon_older_than(store, timedelta(hours=1))
    delete_orphans(store, [])
    assert (empty_home / "xcoms/a").exists()

    blobs.abandon_older_than(store, timedelta(hours=-1))
    delete_orphans(store, [])
    assert not (empty_home / "xcoms/a").exists()


def test_a_writer_that_was_taken_for_dead_removes_its_own_file(store, empty_home, monkeypatch):
    def write_late(*given):
        blobs.abandon_older_than(store, timedelta(hours=-1))
        delete_orphans(store, [])
        write(*given)

    write = object_storage.write
    monkeypatch.setattr(object_storage, "write", write_late)

    with pytest.raises(WindwardError, match="was abandoned"):
        blobs.write(store, "xcoms", "a", b"value")
    assert not (empty_home / "xcoms/a").exists()
