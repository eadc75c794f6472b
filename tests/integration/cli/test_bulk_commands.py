"""What the sender of a command that takes many steps sees."""

import json
import os
import pty
import signal
import subprocess
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from windward import client
from windward.model.errors import WindwardError
from windward.protocol import wire
from windward.protocol.commands import SetMany
from windward.protocol.task_api import SetVariable
from windward.scheduler.messages import InboxMessage
from windward.scheduler.scheduler import Scheduler
from windward.scheduler.step import OFFLINE
from windward.store import inbox
from windward.store.db import schema
from windward.store.db.database import StoreUnavailableError

COUNT = 400
IMPORT = SetMany([SetVariable(f"key{number}", "value") for number in range(COUNT)])


def rows_in(windward, table, *conditions):
    return windward.query(lambda tx: tx.scalar(sa.select(sa.func.count()).select_from(table).where(*conditions)))


def send(windward, on_progress):
    return client.send(windward.store, windward.settings, IMPORT, on_progress=on_progress)


def play_slow_server(windward, monkeypatch, steps):
    """Take one of that many steps each time that the sender sleeps, and let 20 s pass on its clock."""
    scheduler, clock = Scheduler(windward.store, windward.settings, OFFLINE), [0]

    def sleep(_):
        clock[0] += 20
        for row, body, actor in windward.query(inbox.unanswered_commands):
            scheduler.submit(InboxMessage.decode(row, body, actor))
        if clock[0] <= 20 * steps:
            scheduler.step(datetime.now(UTC))

    monkeypatch.setattr(client, "apply_if_no_server", lambda *_: False)
    monkeypatch.setattr(client, "time", SimpleNamespace(monotonic=lambda: clock[0], sleep=sleep))
    return clock


def test_a_sender_waits_for_as_long_as_the_command_makes_progress(windward, monkeypatch):
    clock, fractions = play_slow_server(windward, monkeypatch, steps=100), []

    send(windward, fractions.append)

    assert clock[0] > 2 * client.COMMAND_TIMEOUT.total_seconds()
    assert 0 < fractions[0] < fractions[-1] < 1
    assert (rows_in(windward, schema.variable), rows_in(windward, schema.inbox)) == (COUNT, 0)


def test_a_sender_that_times_out_says_that_its_command_has_been_accepted(windward, monkeypatch):
    play_slow_server(windward, monkeypatch, steps=2)

    with pytest.raises(WindwardError, match="It has been accepted"):
        send(windward, lambda _: None)
    assert rows_in(windward, schema.bulk_command) == 1


def test_a_stopping_server_can_end_a_requests_wait_with_its_own_error(windward, monkeypatch):
    def stop(_):
        raise StoreUnavailableError("The server is stopping.")

    play_slow_server(windward, monkeypatch, steps=100)

    with pytest.raises(StoreUnavailableError, match="stopping"):
        send(windward, stop)
    assert rows_in(windward, schema.bulk_command) == 1


def test_without_a_server_the_next_command_finishes_one_that_was_interrupted(windward):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(client.BulkCommandInterrupt):
        send(windward, interrupt)
    assert 0 < rows_in(windward, schema.variable) < COUNT

    windward.send(SetVariable("other", "value"))

    assert rows_in(windward, schema.variable) == rows_in(windward, schema.audit) == COUNT + 1


def test_without_a_server_a_bulk_command_applies_the_commands_of_others_meanwhile(windward):
    is_waiting = []

    def send_another(_):
        with windward.store.write() as tx:
            if not is_waiting:
                now = inbox.database_time(tx)
                inbox.add_command(tx, "other", wire.encode(SetVariable("a", "b")), "ana", now, now + timedelta(hours=1))
            is_waiting.append(inbox.is_unanswered(tx, "other"))

    send(windward, send_another)

    assert (is_waiting[0], is_waiting[-1]) == (True, False)


@pytest.mark.drill
def test_an_import_shows_its_progress_and_outlives_both_ctrl_c_and_a_killed_server(windward):
    count, (ours, theirs) = 10_000, pty.openpty()
    (windward.root / "many.json").write_text(json.dumps({f"key{number}": "value" for number in range(count)}))
    windward.start()
    words = [*windward.command, "variables", "import", "many.json"]

    def read_until(text):
        shown = b""
        while text not in shown:
            shown += os.read(ours, 1000)

    with subprocess.Popen(words, cwd=windward.root, env=windward.environment, stderr=theirs) as command:
        os.close(theirs)
        read_until(b"Applying: ")
        command.send_signal(signal.SIGINT)
        read_until(b"the server goes on with it")
        assert command.wait() == 1
    os.close(ours)
    windward.stop(signal.SIGKILL)
    assert 0 < rows_in(windward, schema.variable) < count

    windward.start()

    windward.wait(lambda: rows_in(windward, schema.variable) == count)
    assert rows_in(windward, schema.audit, schema.audit.c.event == "set_variable") == count
