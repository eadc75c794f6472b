import functools
import operator

import pytest

from windward import DAG, Dataset
from windward.model.reasons import Failure
from windward.protocol.commands import EmitAssetEvent, SetPaused
from windward.protocol.jobs import ParseResult
from windward.protocol.task_api import GetTriggeringEvents
from windward.queries import assets as deliveries, why
from windward.queries.task_api import answer
from windward.scheduler.messages import FileParsed, FileRemoved
from windward.store import assets

from support.simulation import work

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
    events = answer(sim.store, GetTriggeringEvents(run.dag_id, run.run_id)).unwrap(GetTriggeringEvents.reply_type)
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


@pytest.mark.parametrize(
    ("situation", "starts", "words"),
    [
        ("idle", True, "triggered a run"),
        ("paused", False, "paused"),
        ("broken", False, "its file does not load"),
        ("busy", False, "max_active_runs=1"),
        ("just gone", False, "is gone"),
        ("long gone", False, "no file had defined it for over an hour"),
        ("manual only", False, "allowed_run_types does not include asset_triggered"),
    ],
)
def test_the_forecast_of_an_event_is_what_the_scheduler_does_and_the_outcome_is_recorded(sim, situation, starts, words):
    allowed = ["manual"] if situation == "manual only" else None
    with DAG("consumer", schedule=[ORDERS], max_active_runs=1, allowed_run_types=allowed) as consumer:
        work("consume")
    sim.load(consumer)
    if situation == "paused":
        sim.ask(SetPaused(["consumer"], paused=True))
    elif situation == "broken":
        sim.send(FileParsed(ParseResult(path="/dags/a.py", error=Failure("SyntaxError", "oops"))))
    elif situation == "busy":
        sim.trigger(consumer)
    elif "gone" in situation:
        sim.send(FileRemoved("/dags/a.py"))
        sim.wait(minutes=61 if situation == "long gone" else 59)
    before, dag = len(sim.runs(consumer)), sim.dag("consumer")
    with sim.store.read() as tx:
        forecast = deliveries.forecast(tx, dag, ORDERS.spec, None, sim.now)

    event = sim.ask(EmitAssetEvent(ORDERS.uri, ORDERS.name))

    assert forecast.starts == (len(sim.runs(consumer)) > before) == starts
    assert starts or words in forecast.text
    with sim.store.read() as tx:
        [outcome] = deliveries.delivery_outcomes(tx, assets.events_by_id(tx, event), sim.now)[event]
        assert words in outcome.text
        causes = why.explain_dag(tx, "consumer", server_is_up=True)
    assert starts or words in " ".join(text for cause in causes for text in (cause.text, *cause.items))
