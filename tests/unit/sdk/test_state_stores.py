import asyncio
from datetime import datetime, timedelta

import pendulum
import pytest

from windward import DAG, Asset, task
from windward.protocol.task_api import MaskSecrets, StateValue, TaskScope
from windward.sdk import runtime
from windward.sdk.execution.state_stores import NEVER_EXPIRE, AssetStateStores, TaskStateStore

ORDERS, STOCK = Asset("s3://shop/orders"), Asset("s3://shop/stock")
STORE = TaskStateStore("launch", TaskScope("d", "r", "a", -1))


class Listener(list):
    reply = None

    def ask(self, question):
        self.append(question)
        return self.reply


@pytest.fixture
def asked(empty_home):
    with runtime.using(listener := Listener()):
        yield listener


def test_an_async_task_finds_on_a_retry_what_it_awaited(airflow3):
    seen = []

    async def resume(ti, task_state_store, asset_state_store):
        for store in (task_state_store, asset_state_store):
            seen.append(await asyncio.gather(*(store.aget(key, "none") for key in "abc")))
            await store.aset("c", 3)
            await store.aclear()
            await asyncio.gather(store.aset("a", [1]), store.aset("b", 2))
            await store.adelete("b")
        assert ti.try_number == 2

    with DAG("d") as dag:
        task(resume, retries=1, outlets=[ORDERS])()

    assert dag.test().state == "success"
    assert seen == [["none"] * 3] * 2 + [[[1], "none", "none"]] * 2


@pytest.mark.parametrize(
    ("days", "given", "sent"),
    [
        ("", None, timedelta(days=30)),
        ("0", None, None),
        ("2", NEVER_EXPIRE, None),
        ("2", timedelta(0), timedelta(0)),
        ("2", pendulum.duration(hours=1), timedelta(hours=1)),
    ],
)
def test_the_retention_follows_the_setting_unless_it_is_given(asked, monkeypatch, days, given, sent):
    monkeypatch.setenv("AIRFLOW__STATE_STORE__DEFAULT_RETENTION_DAYS", days)

    STORE.set("k", 1, retention=given)

    assert (asked[0].retention, type(asked[0].retention)) == (sent, type(sent))


def test_a_reader_masks_the_secrets_of_a_value(asked):
    asked.reply = StateValue(b'"hunter2"', ["hunter2"])

    assert STORE.get("k") == "hunter2"
    assert asked[-1] == MaskSecrets(["hunter2"])


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("k", None, "'k' in task_state_store is None. To remove it, call delete"),
        ("k", {"at": [datetime.min]}, "holds a datetime, which is not JSON"),
        ("k", float("nan"), "holds nan"),
        ("k", {1: 2}, "has the key 1, which is not text"),
        ("k", lambda: "x" * (17 << 20), "the limit is 16 MiB"),
        ("", 1, "1 to 512 characters"),
        ("k" * 513, 1, "1 to 512 characters"),
    ],
    ids=range(7),
)
def test_what_cannot_be_kept_is_rejected_before_it_is_sent(asked, key, value, message):
    with pytest.raises(ValueError, match=message):
        STORE.set(key, value() if callable(value) else value)
    assert asked == []


def test_a_task_with_two_assets_must_choose_one_of_those(asked):
    stores = AssetStateStores("launch", [ORDERS], [STOCK])

    with pytest.raises(ValueError, match=r"the task has 2. Choose one"):
        stores.get("k")
    with pytest.raises(KeyError, match="Add it to the task's inlets or outlets"):
        stores[Asset("s3://shop/other")]
