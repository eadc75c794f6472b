"""However many large values a pull matches, no reply holds more than a batch."""

import json

import pytest

from windward.model.errors import WindwardError
from windward.model.records import TaskKey
from windward.protocol.jobs import RunInfo
from windward.protocol.task_api import MAX_XCOM_BATCH_BYTES, MaskSecrets
from windward.queries.task_api import answer
from windward.sdk import runtime
from windward.sdk.execution.xcoms import XCom, XComPull
from windward.sdk.parse_context import NOTSET
from windward.settings import load_settings
from windward.store import xcoms
from windward.store.db import schema
from windward.store.db.database import Store

from support.sample_rows import FAR_FUTURE, add

SIZES = [10, 1_500_000, 50_000, 1_500_000, 1_500_000, 10, 1_500_000, 2_000, 1_500_000]
VALUES = [str(index) * size for index, size in enumerate(SIZES)]
RUN = RunInfo(
    dag_id="d",
    run_id="one",
    run_type="manual",
    dialect=3,
    state="running",
    **dict.fromkeys(("logical_date", "interval_start", "interval_end", "run_after", "queued_at"), FAR_FUTURE),
)


class Server:
    def __init__(self, store):
        self.store, self.reply_sizes, self.after_reply = store, [], lambda: None

    def ask(self, question):
        if isinstance(question, MaskSecrets):
            return None
        reply = answer(self.store, question)
        self.reply_sizes.append(len(reply.value))
        self.after_reply()
        return reply.unwrap(question.reply_type)


@pytest.fixture
def server(empty_home):
    store = Store.open(load_settings())
    with store.write() as tx:
        add(tx, schema.dag, dag_id="d")
        add(tx, schema.run, id=1, dag_id="d", run_id="one")
        for task_id in ("a", "b"):
            for index, value in enumerate(VALUES):
                xcoms.put(tx, TaskKey(1, task_id, index), "k", json.dumps(value).encode(), index, FAR_FUTURE)
    server = Server(store)
    with runtime.using(server):
        yield server
    store.close()


def pull():
    return XComPull(RUN, None, None, "k", False, None)


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda: pull().search("a", None), VALUES),
        (lambda: pull().exact(["b", "a"], NOTSET), VALUES * 2),
        (lambda: pull().exact("a", [8, 6, 4, 3, 0]), [VALUES[index] for index in (8, 6, 4, 3, 0)]),
        (lambda: XCom.get_all(key="k", dag_id="d", task_id="b", run_id="one"), VALUES),
    ],
    ids=["airflow2", "airflow3", "indexes", "get_all"],
)
def test_many_large_values_arrive_whole_and_in_order_in_bounded_replies(server, read, expected):
    is_right = read() == expected  # A failure must not print them.

    assert is_right
    assert max(server.reply_sizes) < MAX_XCOM_BATCH_BYTES + 1000
    assert len(server.reply_sizes) <= 8


def test_a_value_that_is_deleted_between_two_batches_is_an_error_and_no_gap(server):
    def delete():
        with server.store.write() as tx:
            xcoms.delete(tx, TaskKey(1, "a", 8), "k")

    server.after_reply = delete
    with pytest.raises(WindwardError, match="XCom 'k' of task 'a' was deleted while this task was reading it"):
        pull().search("a", None)
