import functools
import operator

from simulation import work

from windward import DAG, Dataset
from windward.protocol.commands import SetPaused
from windward.protocol.requests import GetTriggeringEvents
from windward.scheduler.reading.answers import answer

ORDERS = Dataset("s3://shop/orders")


def pair(sim, condition, producers=1, **options):
    with DAG("producer", schedule=None) as producer:
        for number in range(producers):
            work(f"p{number}")
    with DAG("consumer", schedule=condition, **options) as consumer:
        work("consume")
    sim.load(producer, consumer)
    sim.trigger(producer)
    return consumer


def sources(sim, run):
    events = answer(sim.store, GetTriggeringEvents(run.dag_id, run.run_id)).open(GetTriggeringEvents.answer)
    return [event.task_id for event in events]


def test_the_consumer_starts_with_the_producing_task_not_its_run(sim):
    pair(sim, [ORDERS], producers=2)

    sim.produce("p0", ORDERS)

    assert sim.launched == ["p1", "consume"]


def test_events_for_a_busy_consumer_wait_across_a_restart_and_share_its_next_run(sim):
    consumer = pair(sim, [ORDERS], producers=3, max_active_runs=1)
    for name in ("p0", "p1", "p2"):
        sim.produce(name, ORDERS)
    sim.restart()

    sim.finish("consume")
    sim.wait(seconds=1)

    assert [sources(sim, run) for run in sim.runs(consumer)] == [["p0"], ["p1", "p2"]]


def test_a_run_needs_all_sixteen_assets_and_lists_them(sim):
    assets = [Dataset(f"s3://shop/{number}") for number in range(16)]
    consumer = pair(sim, functools.reduce(operator.and_, assets), producers=16)
    for number in range(15):
        sim.produce(f"p{number}", assets[number])
    assert sim.runs(consumer) == []

    sim.produce("p15", assets[15])

    assert [len(sources(sim, run)) for run in sim.runs(consumer)] == [16]


def test_a_paused_consumer_does_not_get_the_event_later(sim):
    consumer = pair(sim, [ORDERS])
    sim.ask(SetPaused(["consumer"], paused=True))

    sim.produce("p0", ORDERS)
    sim.ask(SetPaused(["consumer"], paused=False))

    assert sim.runs(consumer) == []


def test_events_in_the_same_instant_make_runs_with_dates_of_their_own(sim):
    consumer = pair(sim, [ORDERS], producers=2)

    sim.produce("p0", ORDERS)
    sim.produce("p1", ORDERS)
    sim.wait(seconds=1)

    assert [sources(sim, run) for run in sim.runs(consumer)] == [["p0"], ["p1"]]
