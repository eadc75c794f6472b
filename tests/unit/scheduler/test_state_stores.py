from datetime import timedelta

import pytest
from msgspec.structs import replace

from windward import DAG, Asset
from windward.model.errors import WindwardError
from windward.model.plans import Selection
from windward.model.states import TaskState
from windward.protocol.commands import (
    ClearTaskInstances,
    DeleteRun,
    DropExpiredState,
    MarkTaskInstances,
    PruneRuns,
    RotateKey,
)
from windward.protocol.task_api import AssetScope, FindAssets, GetState, SetState, SetVariable, StateValue, TaskScope
from windward.queries.task_api import answer
from windward.settings.schema import StateStore

from support.databases import sqlite_only
from support.simulation import work

ORDERS = AssetScope("s3://shop/orders")


def begin(sim, **options):
    with DAG("d", schedule=None) as dag:
        work("a", **options)
    run_id = sim.trigger(dag)
    return sim.start("a"), TaskScope("d", run_id, "a", -1)


def kept(sim, scope, key="k"):
    return answer(sim.store, GetState(scope, key)).unwrap(GetState.reply_type)


def test_state_outlives_a_failure_a_restart_a_success_and_a_clear(sim):
    job, mine = begin(sim, retries=1, retry_delay=timedelta(0))
    sim.ask(SetState(job.id, mine, "k", b"1"))

    sim.finish(job, "failed")
    sim.restart()
    sim.finish("a")
    sim.ask(ClearTaskInstances(Selection(dag_id="d")))

    assert sim.launched == ["a"]
    assert kept(sim, mine) == StateValue(b"1")


def test_a_launch_that_has_lost_its_task_can_change_neither_store(sim):
    job, mine = begin(sim)
    for scope in (mine, ORDERS):
        sim.ask(SetState(job.id, scope, "k", b"1"))
    sim.ask(ClearTaskInstances(Selection(dag_id="d")))

    for scope in (mine, ORDERS):
        for key, value in (("k", b"2"), ("k", None), (None, None)):
            with pytest.raises(WindwardError, match="no longer owns"):
                sim.ask(SetState(job.id, scope, key, value))
        assert kept(sim, scope) == StateValue(b"1")


@pytest.mark.parametrize(("ending", "left"), [("success", None), ("marked", None), ("failed", StateValue(b"1"))])
def test_clear_on_success_empties_only_the_store_of_a_task_that_succeeds(sim, ending, left):
    sim.settings = replace(sim.settings, state_store=StateStore(clear_on_success=True))
    sim.restart()
    job, mine = begin(sim)
    for scope in (mine, ORDERS):
        sim.ask(SetState(job.id, scope, "k", b"1"))

    sim.ask(MarkTaskInstances(Selection(dag_id="d"), TaskState.SUCCESS)) if ending == "marked" else sim.finish(
        job, ending
    )

    assert (kept(sim, mine), kept(sim, ORDERS)) == (left, StateValue(b"1"))


@pytest.mark.parametrize("by_db_clean", [False, True])
def test_cleaning_deletes_only_what_has_expired(sim, by_db_clean):
    job, mine = begin(sim)
    retentions = {"short": timedelta(hours=1), "long": timedelta(days=9), "never": None, "vast": timedelta(days=10**8)}
    for key, retention in retentions.items():
        sim.ask(SetState(job.id, mine, key, b"1", retention))
    sim.wait(days=1)
    assert kept(sim, mine, "short")

    sim.ask(PruneRuns(sim.now + timedelta(days=100)) if by_db_clean else DropExpiredState())

    assert [key for key in retentions if kept(sim, mine, key)] == ["long", "never", "vast"]


def test_a_deleted_run_takes_its_tasks_state_and_leaves_the_assets(sim):
    job, mine = begin(sim)
    for scope in (mine, ORDERS):
        sim.ask(SetState(job.id, scope, "k", b"1"))
    sim.finish(job)

    sim.ask(DeleteRun("d", mine.run_id))

    with sim.store.read() as tx:
        assert tx.exec_driver_sql("SELECT count(*) FROM task_state").scalar() == 0
    assert kept(sim, ORDERS) == StateValue(b"1")


@sqlite_only
def test_a_value_with_a_secret_is_encrypted_and_survives_a_new_key(sim):
    sim.ask(SetVariable("api_token", "hunter2-hunter2"))
    job, mine = begin(sim)
    for scope in (mine, ORDERS):
        sim.ask(SetState(job.id, scope, "k", b'"Bearer hunter2-hunter2"'))

    sim.ask(RotateKey())

    assert not any(b"hunter2" in file.read_bytes() for file in sim.store.backend.path.parent.glob("windward.db*"))
    assert [kept(sim, scope) for scope in (mine, ORDERS)] == [
        StateValue(b'"Bearer hunter2-hunter2"', ["hunter2-hunter2"])
    ] * 2


def test_a_name_leads_to_the_asset_that_a_dag_declares_before_it_has_any_event(sim):
    orders = Asset("orders", ORDERS.uri)
    begin(sim, outlets=[orders])

    assert answer(sim.store, FindAssets("name:orders")).unwrap(FindAssets.reply_type) == [orders.spec]
