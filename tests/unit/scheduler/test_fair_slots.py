"""Which of several ready tasks gets a slot, and how the slots in use are reported."""

from collections import Counter
from datetime import timedelta

import pytest

from windward.model.reasons import Reason, ReasonCode
from windward.model.states import TaskState
from windward.model.waits import TimeWait
from windward.protocol.commands import BackfillRequest, CreateBackfill, SetPool
from windward.protocol.reports import OfferDelayed, SensorSleeping, Suspended
from windward.queries import lookups, plans, pool_usage, why
from windward.sdk.definitions.dag import DAG

from support.simulation import START, Simulation, work


def fan(dag_id, width, schedule=None, **options):
    with DAG(dag_id, schedule=schedule, start_date=START, is_paused_upon_creation=bool(schedule)) as dag:
        for number in range(width):
            work(f"{dag_id}{number}", **options)
    return dag


def backfill(sim, dag, days=3):
    sim.load(dag)
    end = START + timedelta(days=days - 1)
    intervals = plans.backfill_intervals(sim.dag(dag.dag_id), START, end, sim.now, None)
    sim.ask(CreateBackfill(BackfillRequest(dag_id=dag.dag_id, start=START, end=end, intervals=intervals)))


def launched_by_dag(sim):
    return Counter(job.run.dag_id for job in sim.jobs)


def usage(sim, name):
    with sim.store.read() as tx:
        return pool_usage.usage_by_pool(tx, lookups.get_pools(tx, sim.settings))[name]


def test_a_live_task_goes_before_a_backfill_of_equal_priority(sim):
    backfill(sim, fan("old", 10, "@daily"))
    sim.trigger(fan("live", 3))

    for _ in range(3):
        sim.finish(sim.launched[0])

    assert launched_by_dag(sim) == {"live": 3, "old": 1}


def test_a_higher_priority_still_goes_first_in_a_backfill(sim):
    backfill(sim, fan("old", 10, "@daily", priority_weight=2))
    sim.trigger(fan("live", 1))

    sim.finish(sim.launched[0])

    assert launched_by_dag(sim) == {"old": 4}


def test_dags_share_the_slots_equally_whichever_has_the_older_or_the_longer_tasks(sim):
    sim.trigger(fan("slow", 12))
    sim.trigger(fan("quick", 12))
    sim.finish("slow0"), sim.finish("slow1")

    for number in range(5):
        assert launched_by_dag(sim) == {"slow": 2, "quick": 2}
        sim.finish(f"quick{number}")


def test_dags_take_turns_in_a_pool_of_one_slot(sim):
    sim.ask(SetPool("db", 1))
    for dag_id in "abc":
        sim.trigger(fan(dag_id, 3, pool="db"))

    order = [sim.finish(sim.launched[0]).run.dag_id for _ in range(9)]

    assert "".join(order) == "abcabcabc"


def test_a_backfill_does_not_take_the_slots_that_a_large_live_task_is_waiting_for(sim):
    sim.ask(SetPool("db", 3))
    backfill(sim, old := fan("old", 10, "@daily", pool="db"))
    sim.trigger(live := fan("live", 1, pool="db", pool_slots=3))

    sim.wait(seconds=1)
    sim.finish("old0")
    assert sim.why(live, "live0") == "needs 3 slots, 1 of 3 are free in pool db"
    assert sim.why(old, "old0") == "the free slots of pool db are reserved for a task ahead of this backfill"

    sim.finish("old1"), sim.finish("old2")
    assert sim.launched == ["live0"]


def test_no_slots_are_kept_for_a_task_that_other_live_work_keeps_out(sim):
    sim.ask(SetPool("db", 3))
    sim.trigger(fan("holder", 1, pool="db"))
    sim.trigger(fan("large", 1, pool="db", pool_slots=3))

    backfill(sim, fan("old", 10, "@daily", pool="db"))

    assert launched_by_dag(sim) == {"holder": 1, "old": 2}


def test_a_task_that_needs_several_slots_says_how_many_are_free_and_who_has_the_rest(sim):
    sim.ask(SetPool("db", 4))
    sim.trigger(fan("first", 1, pool="db"))
    sim.trigger(large := fan("large", 1, pool="db", pool_slots=4))
    assert sim.why(large, "large0") == "needs 4 slots, 3 of 4 are free in pool db"

    sim.trigger(fan("small", 1, pool="db"))

    with sim.store.read() as tx:
        [cause] = why.explain_task(tx, sim.runs(large)[0], "large0", None, server_is_up=True)
    assert cause.text == "needs 4 slots, 2 of 4 are free in pool db"
    assert [item.split()[2] for item in cause.items] == ["first.first0", "small.small0"]


@pytest.mark.parametrize(("pool", "held"), [("default_pool", 0), ("db", 2)])
@pytest.mark.parametrize("activity", ["no worker", "sleeping", "suspended"])
def test_the_usage_that_is_shown_is_what_the_scheduler_counts(airflow3, tmp_path, activity, pool, held):
    sim = Simulation(tmp_path, executor="CeleryExecutor" if activity == "no worker" else "LocalExecutor")
    with sim.store:
        sim.ask(SetPool(pool, 2))
        sim.trigger(fan("idle", 1, pool=pool, pool_slots=2))
        if activity == "no worker":
            sim.send(OfferDelayed(sim.offers[0].id, Reason(ReasonCode.NO_WORKER, "default")))
        elif activity == "sleeping":
            sim.send(SensorSleeping(launch=sim.start("idle0").id, interval=timedelta(minutes=1)))
        else:
            later, job = TimeWait(sim.now + timedelta(hours=1)), sim.start("idle0")
            sim.send(
                Suspended(launch=job.id, state=TaskState.DEFERRED, awaited=later, resume_state=b"", holds_slots=True)
            )
        shown = usage(sim, pool)

        sim.trigger(other := fan("other", 1, pool=pool))

        assert (shown.occupied, len(shown.holders)) == (held, held // 2)
        assert shown.slots["running"] + shown.slots["queued"] <= held
        assert sim.states(other) == {"other0": "scheduled" if held else "queued"}


def test_a_change_to_include_deferred_counts_for_sensors_that_are_asleep_already(sim):
    sim.ask(SetPool("default_pool", 1))
    sim.trigger(fan("idle", 1))
    sim.send(SensorSleeping(launch=sim.start("idle0").id, interval=timedelta(minutes=1)))

    sim.ask(SetPool("default_pool", 1, include_deferred=True))
    sim.trigger(fan("other", 1))

    assert (usage(sim, "default_pool").occupied, sim.launched) == (1, [])
