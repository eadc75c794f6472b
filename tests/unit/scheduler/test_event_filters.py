import json

import pytest

from windward import DAG, Dataset
from windward.model.reasons import Failure
from windward.model.states import RunState
from windward.protocol.commands import (
    AdvanceCursor,
    ClearTaskInstances,
    DeleteRun,
    DropAssetEvents,
    EmitAssetEvent,
    MarkRuns,
    Selection,
    SetPaused,
)
from windward.protocol.jobs import FilterResult
from windward.protocol.reports import EmittedEvent
from windward.queries import why
from windward.runner.schedules import filter_events
from windward.sdk.parse_context import InvalidDagError
from windward.sdk.serialization import serialize_dag
from windward.store import assets

from support.simulation import work

ORDERS, REFUNDS = Dataset("warehouse://orders"), Dataset("warehouse://refunds")


def consumer_of(sim, condition, dag_id="consumer"):
    with DAG(dag_id, schedule=condition) as dag:
        work("consume")
    sim.load(dag, path=f"/dags/{dag_id}.py")
    return dag


def producer_of_two(sim):
    with DAG("producer", schedule=None) as dag:
        work("first") >> work("second")
    return Selection(dag_id="producer", run_ids=[sim.trigger(dag)])


def emit(sim, asset=ORDERS, **extra):
    return sim.ask(EmitAssetEvent(asset.uri, asset.name, json.dumps(extra).encode()))


def examine_all(sim, dag):
    while sim.filter_calls:
        sim.send(filter_events(sim.filter_calls.pop(0), dag))


def fates(sim, dag_id="consumer"):
    with sim.store.read() as tx:
        return [delivery.status for delivery, *_ in assets.latest_deliveries(tx, dag_id, 2000)][::-1]


def said(sim, dag_id="consumer"):
    with sim.store.read() as tx:
        return "\n".join(
            line for each in why.explain_dag(tx, dag_id, server_is_up=True) for line in (each.text, *each.items)
        )


def test_after_run_fires_once_when_the_whole_run_has_succeeded(sim):
    patient, eager = consumer_of(sim, ORDERS.after_run()), consumer_of(sim, ORDERS, "eager")
    producer_of_two(sim)

    sim.produce("first", ORDERS)
    assert (len(sim.runs(patient)), len(sim.runs(eager))) == (0, 1)
    assert "from producer.first" in said(sim)
    assert "until the run that emitted it has succeeded" in said(sim)
    sim.restart()
    sim.produce("second", ORDERS)

    assert (len(sim.runs(patient)), fates(sim)) == (1, ["triggered"] * 2)


@pytest.mark.parametrize("repair", ["clear", "mark"])
def test_a_failed_run_blocks_its_events_until_it_is_repaired(sim, repair):
    consumer = consumer_of(sim, ORDERS.after_run())
    run = producer_of_two(sim)
    sim.produce("first", ORDERS)
    sim.finish("second", "failed")
    assert fates(sim) == ["run_failed"]
    assert "did not succeed" in said(sim)

    if repair == "clear":
        sim.ask(ClearTaskInstances(selection=Selection(dag_id="producer", run_ids=run.run_ids, only_failed=True)))
        assert fates(sim) == ["awaits_run"]
        sim.finish("second")
    else:
        sim.ask(MarkRuns(selection=run, state=RunState.SUCCESS))

    assert len(sim.runs(consumer)) == 1


def test_an_event_does_not_wait_for_a_run_that_has_been_deleted(sim):
    consumer_of(sim, ORDERS.after_run())
    run = producer_of_two(sim)
    sim.produce("first", ORDERS)
    sim.finish("second", "failed")
    sim.ask(SetPaused(["producer"], paused=True))
    sim.ask(ClearTaskInstances(selection=run))

    sim.ask(DeleteRun("producer", run.run_ids[0]))

    assert "its run has been deleted" in said(sim)


def test_an_event_from_outside_has_no_run_to_wait_for(sim):
    consumer = consumer_of(sim, ORDERS.after_run())
    emit(sim)
    assert len(sim.runs(consumer)) == 1


def test_only_a_new_fingerprint_counts_even_across_a_restart(sim):
    consumer = consumer_of(sim, ORDERS.changed())
    for fingerprint in ("a", "a", "b", "b", "a", 0, 0):
        emit(sim, fingerprint=fingerprint)
        examine_all(sim, consumer)
        sim.restart()

    assert [fate == "triggered" for fate in fates(sim)] == [True, False, True, False, True, True, False]
    assert "the content is unchanged" in said(sim)


def test_each_consumer_compares_with_what_it_last_took(sim):
    consumer = consumer_of(sim, ORDERS.changed())
    emit(sim, fingerprint="a")
    examine_all(sim, consumer)
    sim.ask(SetPaused(["consumer"], paused=True))
    emit(sim, fingerprint="b")
    sim.ask(SetPaused(["consumer"], paused=False))

    emit(sim, fingerprint="b")
    examine_all(sim, consumer)

    assert fates(sim) == ["triggered", "consumer_paused", "triggered"]


def test_what_cannot_be_fingerprinted_fires_and_says_so(sim):
    consumer = consumer_of(sim, ORDERS.changed())
    events = [emit(sim), emit(sim)]
    examine_all(sim, consumer)

    assert fates(sim) == ["triggered"] * 2
    with sim.store.read() as tx:
        assert "its URI names no files" in assets.deliveries_of_events(tx, [events[1]])[0][0].detail


async def refuses_later(_):
    return False


@pytest.mark.parametrize(
    ("check", "reason"),
    [
        (lambda orders: orders.extra["rows"] > 5, "the check returned False"),
        (lambda orders: orders.extra["lines"], "the check raised KeyError: 'lines'"),
        (lambda orders: None, "Return True"),
        (refuses_later, "refuses_later returned False"),
    ],
)
def test_a_check_blocks_with_its_reason(sim, check, reason):
    consumer = consumer_of(sim, ORDERS.checked(lambda _: True).checked(check))
    emit(sim, rows=3)
    examine_all(sim, consumer)

    assert (fates(sim), sim.runs(consumer)) == (["check_failed"], [])
    assert reason in said(sim)


def test_content_that_was_blocked_is_still_new_when_it_passes(sim):
    consumer = consumer_of(sim, ORDERS.changed().checked(lambda orders: orders.extra["sound"]))
    emit(sim, fingerprint="a", sound=False), emit(sim, fingerprint="a", sound=True)
    examine_all(sim, consumer)

    assert fates(sim) == ["check_failed", "triggered"]


def test_conditions_combine(sim):
    consumer = consumer_of(sim, ORDERS.changed() & REFUNDS.checked(lambda refunds: refunds.extra))
    for asset, extra in ((ORDERS, {"fingerprint": 1}), (REFUNDS, {})):
        emit(sim, asset, **extra)
        examine_all(sim, consumer)
    assert sim.runs(consumer) == []

    emit(sim, REFUNDS, rows=1)
    examine_all(sim, consumer)

    assert fates(sim) == ["triggered", "check_failed", "triggered"]


def test_an_unreachable_store_is_a_problem_that_is_retried_with_back_off_and_loses_nothing(sim):
    consumer = consumer_of(sim, ORDERS.changed())
    emit(sim, fingerprint="a")
    waits = []
    for _ in range(4):
        sim.send(FilterResult(job=sim.filter_calls.pop(), error=Failure("OSError", "no route")))
        waits.append((sim.scheduler.next_timer() - sim.now).total_seconds())
        sim.wait(seconds=waits[-1])
    assert waits == [2, 2, 4, 8]
    assert "cannot be checked for consumer" in said(sim)
    assert "OSError: no route" in said(sim)

    examine_all(sim, consumer)

    assert fates(sim) == ["triggered"]
    assert "no route" not in said(sim)


def test_an_answer_that_comes_twice_counts_once(sim):
    consumer = consumer_of(sim, ORDERS.checked(bool))
    emit(sim)
    answer = filter_events(sim.filter_calls.pop(), consumer)

    sim.send(answer), sim.send(answer)

    assert (len(sim.runs(consumer)), sim.filter_calls) == (1, [])


def test_a_held_event_can_be_dropped(sim):
    consumer = consumer_of(sim, ORDERS.changed())
    emit(sim)

    assert sim.ask(DropAssetEvents("consumer")) == 1
    examine_all(sim, consumer)

    assert fates(sim) == ["dropped"]


def test_a_held_event_is_delivered_when_its_filter_is_removed(sim):
    gated = consumer_of(sim, ORDERS.checked(lambda _: False))
    emit(sim)

    consumer_of(sim, ORDERS)
    examine_all(sim, gated)

    assert fates(sim) == ["triggered"]


def test_more_events_of_one_run_than_fit_a_batch_still_fire_once(sim):
    consumer = consumer_of(sim, ORDERS.after_run().checked(bool))
    producer_of_two(sim)
    sim.finish("first", events=[EmittedEvent(ORDERS.spec)] * 600)
    sim.finish("second")

    examine_all(sim, consumer)

    assert len(sim.runs(consumer)) == 1


def test_a_source_feeds_only_the_dags_that_follow_it_and_each_step_counts_once(sim):
    following, plain = consumer_of(sim, ORDERS.from_instance("hq")), consumer_of(sim, ORDERS, "plain")
    step = AdvanceCursor(
        key=sim.triggers[0].watcher.key, old=None, new="1", events=[EmitAssetEvent(ORDERS.uri, ORDERS.name)]
    )

    assert [sim.ask(step), sim.ask(step)] == [True, False]

    assert (len(sim.runs(following)), sim.runs(plain), fates(sim, "plain")) == (1, [], ["not_watched"])


def observe(sim, asset, **extra):
    key = sim.triggers[0].watcher.key
    old = sim.scheduler.state.assets.cursors[key].position
    sim.ask(
        AdvanceCursor(
            key=key, old=old, new=f"{old}.", events=[EmitAssetEvent(asset.uri, asset.name, json.dumps(extra).encode())]
        )
    )


def test_a_paused_follower_catches_up_though_another_kept_the_source_going(sim):
    consumer_of(sim, ORDERS.from_instance("hq"), "other")
    paused = consumer_of(sim, ORDERS.from_instance("hq"))
    sim.ask(SetPaused(["consumer"], paused=True))
    observe(sim, ORDERS)
    assert sim.runs(paused) == []

    sim.ask(SetPaused(["consumer"], paused=False))

    assert len(sim.runs(paused)) == 1


@pytest.mark.parametrize(("outcome", "fate"), [("success", "triggered"), ("failed", "run_failed")])
def test_a_change_that_is_seen_during_a_producers_run_waits_for_that_runs_outcome(sim, outcome, fate):
    file = Dataset("/data/orders.csv")
    consumer = consumer_of(sim, file.watched().after_run())
    with DAG("producer", schedule=None) as producer:
        work("write", outlets=[file])
    sim.trigger(producer)

    observe(sim, file)
    assert fates(sim) == ["awaits_run"]
    sim.finish("write", outcome)
    sim.wait(seconds=3)
    observe(sim, file)
    sim.wait(seconds=3)
    observe(sim, file)
    examine_all(sim, consumer)

    assert fates(sim) == [fate, fate, "triggered"]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("start write end watch", "triggered same_write"),
        ("start write watch end", "triggered same_write"),
        ("start write end write watch", "triggered triggered"),
        ("start write watch write end watch", "triggered triggered same_write"),
        ("write watch start end start end", "triggered triggered triggered"),
    ],
)
def test_a_tasks_write_to_a_watched_asset_counts_once_and_no_other_write_is_lost(sim, tmp_path, steps, expected):
    path = tmp_path / "orders.csv"
    file = Dataset(str(path))
    consumer = consumer_of(sim, file.watched())
    with DAG("producer", schedule=None) as producer:
        work("write", outlets=[file])
    sim.load(producer)

    for number, step in enumerate(steps.split()):
        if step == "start":
            sim.trigger(producer)
            job = sim.start("write")
        elif step == "write":
            path.write_text("row\n" * number)
        elif step == "end":
            sim.produce(job, file)
        else:
            observe(sim, file)
        examine_all(sim, consumer)
        sim.wait(seconds=1)

    assert fates(sim) == expected.split()


def test_a_watched_asset_is_compared_by_what_is_watched(sim, tmp_path):
    (tmp_path / "a.csv").write_text("1")
    file = Dataset(str(tmp_path / "a.csv"))
    consumer = consumer_of(sim, file.watched().changed())

    emit(sim, file, fingerprint="the producer's"), observe(sim, file)
    examine_all(sim, consumer)

    assert fates(sim) == ["triggered", "unchanged"]


def test_a_source_is_not_polled_for_a_dag_that_does_not_follow_it(sim):
    consumer_of(sim, ORDERS.from_instance("hq")), consumer_of(sim, ORDERS, "plain")
    sim.ask(SetPaused(["consumer"], paused=True))
    assert [order.launch for order in sim.stops] == [sim.triggers[0].id]


def test_a_condition_leaves_the_asset_itself_plain(sim):
    assert ORDERS.changed().after_run() == ORDERS
    assert serialize_dag(consumer_of(sim, ORDERS)).spec.timing.event_filters == ()


def test_one_asset_under_two_conditions_is_rejected(sim):
    with pytest.raises(InvalidDagError, match="twice, with different conditions"):
        consumer_of(sim, ORDERS.changed() | ORDERS.after_run())


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: ORDERS.watched(), "neither an absolute path nor a URL"),
        (lambda: Dataset("data/orders.csv").watched(), "neither an absolute path nor a URL"),
        (lambda: ORDERS.watched(sql="SELECT 1"), "needs both"),
        (lambda: Dataset("/data").watched(every=0), "too short"),
        (lambda: ORDERS.from_instance("https://hq"), "id of an HTTP connection"),
        (lambda: ORDERS.checked(True), "the function itself"),
        (lambda: (ORDERS & REFUNDS).changed(), "Call it on each asset itself"),
    ],
)
def test_a_wrong_argument_is_an_error_of_the_file(mistake, words):
    with pytest.raises((TypeError, ValueError, AttributeError), match=words):
        mistake()
