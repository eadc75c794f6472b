from airflow.providers.standard.triggers.file import FileDeleteTrigger
from airflow.sdk import AssetWatcher

from windward import DAG, Asset
from windward.protocol import values
from windward.protocol.commands import DeleteDag, SetPaused
from windward.protocol.reports import TriggerFired
from windward.scheduler.messages import WatcherFailed

from support.simulation import work


def waiting(dag_id, path="/inbox/flag"):
    asset = Asset("inbox", watchers=[AssetWatcher("flag", FileDeleteTrigger(path))] if path else [])
    with DAG(dag_id, schedule=[asset]) as dag:
        work("a")
    return dag


def stopped(sim):
    return [order.launch for order in sim.stops]


def test_one_watcher_runs_for_as_long_as_any_unpaused_dag_waits(sim):
    sim.load(waiting("a"), waiting("b"), waiting("c", path=None))
    [job] = sim.triggers

    sim.ask(SetPaused(["a", "b"], paused=True))
    assert stopped(sim) == []
    sim.ask(SetPaused(["c"], paused=True))
    assert stopped(sim) == [job.id]
    sim.ask(SetPaused(["b"], paused=False))
    assert len(sim.triggers) == 2


def test_a_watcher_follows_its_file(sim):
    sim.load(waiting("a"))
    sim.load(waiting("a"))
    assert (len(sim.triggers), stopped(sim)) == (1, [])

    sim.load(waiting("a", "/inbox/other"))
    sim.load(waiting("a", path=None))

    assert stopped(sim) == [job.id for job in sim.triggers]
    assert len(set(stopped(sim))) == 2


def test_a_watcher_that_fails_is_reported_and_restarted_after_a_delay(sim):
    sim.load(waiting("a"))

    sim.send(TriggerFired(sim.triggers.pop().id, values.encode({"error": "OSError: no inbox"})))

    assert [each.error for each in sim.notices if isinstance(each, WatcherFailed)] == ["OSError: no inbox"]
    sim.wait(seconds=29)
    assert sim.triggers == []
    sim.wait(seconds=1)
    assert len(sim.triggers) == 1


def test_a_watcher_that_was_still_stopping_when_it_was_wanted_again_starts_once_it_has_gone(sim):
    sim.load(waiting("a"))
    sim.ask(SetPaused(["a"], paused=True))
    sim.ask(SetPaused(["a"], paused=False))

    sim.send(TriggerFired(sim.triggers[0].id, b""))

    assert len(sim.triggers) == 3


def test_a_watcher_stops_with_the_deletion_of_its_dag(sim):
    sim.load(waiting("a"))

    sim.ask(DeleteDag("a"))

    assert stopped(sim) == [sim.triggers[0].id]
