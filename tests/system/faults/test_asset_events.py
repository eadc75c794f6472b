"""Each event reaches its consumer once, however close the next one, and wherever a crash falls."""

import signal
import sys

import pytest

from windward.model.assets import name_key
from windward.protocol.commands import Batch, EmitAssetEvent
from windward.store import assets

from support.instance import WAIT_TIMEOUT, WindwardInstance

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("asset_events")]

CONSUMER = """
def consumer(dag_id, names):
    with DAG(dag_id, schedule=[Asset(name) for name in names], max_active_runs=1):
        @task
        def take(triggering_asset_events=None):
            note(dag_id, sorted(event.extra["n"] for name in names for event in triggering_asset_events[Asset(name)]))
            pass_gate(dag_id)

        take()
"""

#: The real command, killed when the database has taken a statement and not yet committed it.
DYING = """
import os, signal, sys
import sqlalchemy as sa
from windward.cli import main

@sa.event.listens_for(sa.Engine, "after_cursor_execute")
def die(connection, cursor, statement, *_):
    if statement.startswith(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)

main(sys.argv[2:])
"""


@pytest.fixture(scope="module")
def windward(tmp_path_factory):
    with WindwardInstance(tmp_path_factory.mktemp("events")) as instance:
        instance.write_dag(
            "dags.py", CONSUMER + "consumer('busy', ['one']), consumer('wide', [f'part{n}' for n in range(16)])"
        )
        instance.start().wait(lambda: instance.dag("wide"))
        yield instance


def event(name, number):
    return EmitAssetEvent(name, name, b'{"n": %d}' % number)


def test_events_in_quick_succession_reach_a_busy_consumer_with_no_later_one_to_push_them(windward):
    windward.send(event("one", 0))
    windward.wait(lambda: windward.notes("busy"))

    windward.send(event("one", 1))
    windward.send(Batch([event("one", 2), event("one", 3)]))  # These two have the very same time.
    windward.open_gate("busy")

    windward.wait_for_runs("busy", 2)
    assert windward.notes("busy") == ["[0]", "[1, 2, 3]"]
    assert len(windward.runs("busy")) == 2


def test_a_consumer_of_sixteen_assets_waits_for_the_last_and_gets_them_all(windward):
    windward.open_gate("wide")
    for number in range(15):
        windward.send(event(f"part{number}", number))
    assert "15 of 16, waiting for part15" in windward.run("why", "wide").stdout
    assert windward.runs("wide") == []

    windward.send(event("part15", 15))

    assert [run.state for run in windward.wait_for_runs("wide")] == ["success"]
    assert windward.notes("wide") == [str([*range(16)])]


def test_a_crash_in_a_commit_separates_no_success_from_its_event_and_no_event_from_its_run(tmp_path):
    body = """
consumer("taker", ["made"])
with DAG("maker", schedule="@once", start_date=datetime(2024, 1, 1)):
    @task(outlets=[Asset("made")])
    def make(outlet_events=None):
        outlet_events[Asset("made")].extra = {"n": 1}

    make()
"""

    def facts():
        deliveries = [each.status for each, *_ in windward.query(assets.latest_deliveries, "taker", 9)]
        successes = int(windward.tasks("maker")["make"].state == "success")
        events = len(windward.query(assets.events_of_asset, name_key("made")))
        return {successes, events, len(deliveries)}, {deliveries.count("triggered"), len(windward.runs("taker"))}

    with WindwardInstance(tmp_path) as windward:
        windward.write_dag("dags.py", CONSUMER + body)
        windward.open_gate("taker")
        whole = windward.command
        for statement in ("INSERT INTO asset_event ", "INSERT INTO delivery ", "UPDATE delivery "):
            windward.command = [sys.executable, "-c", DYING, statement]
            windward.spawn()
            assert windward.server.wait(WAIT_TIMEOUT) == -signal.SIGKILL, windward.output
            assert [len(each) for each in facts()] == [1, 1]

        windward.command = whole
        windward.start().wait_for_runs("taker")

        assert facts() == ({1}, {1})
        assert windward.notes("taker") == ["[1]"]
