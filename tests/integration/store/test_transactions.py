"""Writers take turns, readers never wait, and only an outage is called one."""

import ctypes
import socket
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.settings import load_settings
from windward.store import auth, cluster, variables_and_connections
from windward.store.db import schema
from windward.store.db.database import Store, StoreUnavailableError

from support import databases
from support.databases import MYSQL, POSTGRES
from support.instance import WAIT_TIMEOUT
from support.sample_rows import add

on_servers = pytest.mark.parametrize("kind", [POSTGRES, MYSQL])


@pytest.fixture
def other(store):
    """The same database, as another process has it."""
    with Store.open(load_settings()) as other:
        yield other


@pytest.fixture
def hasty(store, monkeypatch):
    """Likewise, and cut off after a second of silence."""
    monkeypatch.setenv("WINDWARD__SCHEDULER__LEASE_TIMEOUT", "1")
    with Store.open(load_settings()) as hasty:
        yield hasty


def roles(store):
    with store.read() as tx:
        return auth.custom_roles(tx)


def write_role(store, name, timeout=WAIT_TIMEOUT, then=lambda tx: None):
    with store.write(timeout) as tx:
        auth.add_role(tx, name)
        then(tx)


def socket_of(tx):
    connection = tx.connection.driver_connection
    return socket.socket(fileno=socket.dup((getattr(connection, "_sock", None) or connection).fileno()))


def test_writers_are_serialized(store):
    def count(_):
        with store.write() as tx:
            tx.execute(schema.owner.update().values(secrets=cluster.secrets_version(tx) + 1))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(count, range(40)))

    with store.read() as tx:
        assert cluster.secrets_version(tx) == 40


def test_a_reader_waits_for_no_writer_and_keeps_its_view(store, other):
    with store.read() as view:
        with other.write() as tx:
            auth.add_role(tx, "new")
            assert auth.custom_roles(view) == []
        assert auth.custom_roles(view) == []
    assert roles(store) == ["new"]


def test_a_writer_gives_up_at_its_timeout(store, other):
    with other.write(), pytest.raises(StoreUnavailableError, match=r"another writer holds it|locked"):
        write_role(store, "late", timeout=0)

    assert store.accepts_writes(0)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_write_that_raises_is_undone_and_lets_the_next_one_in(store, other, error):
    def fail(_):
        raise error

    with pytest.raises(error):
        write_role(store, "undone", then=fail)
    write_role(other, "next", timeout=5)

    assert roles(store) == ["next"]


@pytest.mark.parametrize("statement", ["SELECT no_such_function(1)", "SELECT name FROM role, pool", "SELEKT"])
def test_a_statement_that_can_never_work_is_not_an_outage(store, statement):
    with pytest.raises(sa.exc.DBAPIError), store.write() as tx:
        tx.exec_driver_sql(statement)


def test_too_many_parameters_are_not_an_outage(store, kind):
    query = sa.select(schema.run.c.id).where(schema.run.c.id.in_(range(70_000)))
    try:
        with store.read() as tx:
            assert tx.execute(query).all() == []
    except sa.exc.DBAPIError:
        assert kind != "mysql"


@pytest.mark.parametrize("kind", [MYSQL])
def test_a_value_over_max_allowed_packet_is_rejected_and_is_not_an_outage(store):
    with pytest.raises(WindwardError, match="max_allowed_packet is 16,777,216") as caught, store.write() as tx:
        variables_and_connections.set_variable(tx, "large", "x" * 2**24, None)

    assert caught.type is WindwardError


@pytest.mark.parametrize("kind", [MYSQL])
def test_text_is_never_cut_short_in_silence(store):
    with pytest.raises(sa.exc.DataError):
        write_role(store, "x" * 251)


@on_servers
def test_an_unlocked_write_waits_for_no_writer(store, other):
    with other.write():
        with store.write_unlocked() as tx:
            add(tx, schema.role, name="jotted")
        assert roles(store) == ["jotted"]


@on_servers
def test_a_dropped_connection_is_an_outage_in_a_write_and_is_replaced_in_the_pool(store):
    def drop(tx):
        with socket_of(tx) as link:
            link.shutdown(socket.SHUT_RDWR)

    with pytest.raises(StoreUnavailableError):
        write_role(store, "lost", then=drop)
    with store.read() as tx:
        link = socket_of(tx)
    with link:
        link.shutdown(socket.SHUT_RDWR)
    write_role(store, "kept")

    assert roles(store) == ["kept"]


@on_servers
@pytest.mark.skipif(sys.platform != "linux", reason="needs a socket filter")
def test_a_connection_that_drops_packets_times_out(store, monkeypatch):
    attach_filter, drop_all = 26, ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))

    def go_deaf(tx):
        with socket_of(tx) as link:
            link.setsockopt(socket.SOL_SOCKET, attach_filter, struct.pack("HP", 1, ctypes.addressof(drop_all)))
        auth.custom_roles(tx)

    monkeypatch.setattr(f"{type(store.backend).__module__}.NETWORK_TIMEOUT", 2)
    with Store.open(load_settings()) as deaf, pytest.raises(StoreUnavailableError), deaf.read() as tx:
        go_deaf(tx)


@on_servers
def test_a_server_that_accepts_and_never_responds_times_out(kind, empty_home, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = f"{kind}://user@127.0.0.1:{mute.getsockname()[1]}/windward?connect_timeout=1"
        monkeypatch.setenv(databases.URL_VARIABLE, address)

        with pytest.raises(StoreUnavailableError, match="time"):
            Store.open(load_settings())


@on_servers
def test_a_frozen_writer_is_disconnected_and_can_commit_nothing(store, hasty):
    with pytest.raises(StoreUnavailableError):
        write_role(hasty, "frozen", then=lambda _: write_role(store, "next"))

    assert roles(store) == ["next"]


@pytest.mark.parametrize("kind", [POSTGRES])
def test_a_writer_that_froze_in_the_middle_of_a_batch_is_disconnected(store, hasty):
    def freeze(tx):
        link = tx.connection.driver_connection.pgconn
        link.enter_pipeline_mode()
        link.send_query_params(b"SELECT 1", None)
        link.send_flush_request()
        link.flush()
        write_role(hasty, "next")
        tx.invalidate()
        raise InterruptedError

    with pytest.raises(InterruptedError):
        write_role(hasty, "frozen", then=freeze)

    assert roles(store) == ["next"]


@on_servers
def test_a_writer_that_was_disconnected_while_working_gets_a_longer_timeout(store, hasty, monkeypatch):
    monkeypatch.setattr(time, "process_time", time.monotonic)  # As if it had a core to itself, and used it.

    def work(_):
        threading.Event().wait(2)

    with pytest.raises(StoreUnavailableError):
        write_role(hasty, "slow", then=work)
    write_role(hasty, "slow", then=work)

    assert roles(store) == ["slow"]


@on_servers
def test_a_database_that_has_become_read_only_is_an_outage_until_it_takes_writes(kind, url):
    name = sa.make_url(url).database
    switch = {
        "postgres": f"ALTER DATABASE {name} SET default_transaction_read_only = {{}}",
        "mysql": "SET GLOBAL super_read_only = {0}, GLOBAL read_only = {0}",
    }[kind]
    with Store.open(load_settings()) as store:
        store.close()
        databases.execute(kind, switch.format("on"))
        try:
            with pytest.raises(StoreUnavailableError, match=r"read.only"):
                write_role(store, "refused")
        finally:
            databases.execute(kind, switch.format("off"))
        write_role(store, "taken")

        assert roles(store) == ["taken"]
