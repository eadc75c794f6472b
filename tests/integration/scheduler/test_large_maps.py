"""Mapping over a result that is long enough to be handed out an item at a time."""

import json

from windward.model.plans import Selection
from windward.protocol.commands import ClearTaskInstances

from support.instance import WindwardInstance

DAGS = """
import json

@task
def source(ti):
    edition = ti.try_number
    return [{"n": n, "edition": edition, "at": datetime(2024, 1, 1), "pad": "x" * 20_000} for n in range(4)]

@task
def each(item, other):
    note("each", json.dumps([item["n"], item["edition"], item["at"].year, other]))

@task
def total(numbers):
    note("total", list(numbers))

with DAG("long", schedule="@once", start_date=datetime(2024, 1, 1), max_active_tasks=1):
    items = source()
    each.expand(other=["a", "b"], item=items)
    total(items.map(lambda item: item["n"]))
"""


def test_each_instance_gets_its_own_item_and_a_new_result_is_seen_at_once(tmp_path):
    with WindwardInstance(tmp_path) as windward:
        windward.write_dag("dags.py", DAGS)
        windward.start().wait_for_runs("long")
        windward.send(ClearTaskInstances(Selection(dag_id="long")))
        windward.wait(lambda: len(windward.notes("each")) == 16 and len(windward.notes("total")) == 2)

        expected = [[n, edition, 2024, other] for edition in (1, 2) for other in "ab" for n in range(4)]
        assert sorted(map(json.loads, windward.notes("each"))) == sorted(expected)
        assert windward.notes("total") == ["[0, 1, 2, 3]"] * 2
