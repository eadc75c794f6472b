"""Queries take lists of any length: more than a database allows parameters, or terms in an expression."""

from datetime import timedelta

import pytest
import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.model.states import RunState, TaskState
from windward.queries import listings
from windward.queries.listings import Op, Search
from windward.store import runs
from windward.store.db import schema
from windward.store.db.columns import among
from windward.store.db.schema import run

from support.instance import WindwardInstance
from support.sample_rows import FAR_FUTURE, add
from support.web_client import WebClient, create_user

#: More than PostgreSQL takes as parameters.
MANY = 66_000
NAMES = ["Load", "load", "적재 🚚", "a'\"\\%s{,}", "NULL"]

GENERATED = """
for number in range(1050):
    with DAG(f"dag_{number}", schedule="@once", start_date=datetime(2024, 1, 1)) as dag:
        EmptyOperator(task_id=f"task_{number}", queue=f"queue_{number % 2}")
    globals()[dag.dag_id] = dag
"""


@pytest.fixture
def tx(store):
    with store.write() as tx:
        add(tx, schema.dag)
        for key, name in enumerate(NAMES):
            add(tx, run, id=key, run_id=name, graph=f"{key:032}", run_after=FAR_FUTURE + timedelta(microseconds=key))
            for task_id in ("first", "second"):
                add(tx, schema.task_instance, run=key, task_id=task_id)
        yield tx


def test_a_long_list_matches_what_a_short_one_does(tx):
    def keys(condition):
        return tx.scalars(sa.select(run.c.id).where(condition).order_by(run.c.id)).all()

    names = [*NAMES[1:], *map(str, range(MANY))]
    times = [FAR_FUTURE + timedelta(microseconds=count) for count in range(3, 1000)]

    assert keys(among(run.c.run_id, names)) == [1, 2, 3, 4]
    assert keys(~among(run.c.run_id, names)) == [0]
    assert keys(among(run.c.run_id, names[1:])) == [2, 3, 4]
    assert keys(among(run.c.id, [2**40, *range(2, MANY)])) == [2, 3, 4]
    assert keys(among(run.c.run_after, times)) == [3, 4]
    assert keys(among(run.c.state, [RunState.QUEUED], packed=True)) == [0, 1, 2, 3, 4]
    assert keys(among(run.c.id, [], packed=True)) == []
    assert listings.runs(tx, Search().where("run_id", Op.NOT_AMONG, names)).total == 1


def test_tasks_are_filtered_and_ordered_by_what_thousands_of_graphs_say(tx):
    others = {f"{key:032}": [f"task_{key}"] for key in range(10, 5000)}
    only = others | {f"{1:032}": ["first"], f"{2:032}": ["first", "second"]}
    operators = {"B": others | {f"{1:032}": ["first"], f"{2:032}": ["first"]}, "A": {f"{2:032}": ["second"]}}

    first = listings.task_instances(tx, Search(order=["operator"], limit=2, cursor=""), only, operators)
    second = listings.task_instances(tx, Search(order=["operator"], limit=2, cursor=first.next_cursor), only, operators)

    found = [(task.run, task.task_id) for _, task in first.rows + second.rows]
    assert found == [(2, "second"), (1, "first"), (2, "first")]


def test_tasks_come_with_their_runs_in_two_statements(tx):
    statements = []
    sa.event.listen(tx, "before_cursor_execute", lambda *arguments: statements.append(arguments[2]))

    found = runs.instances_in_states(tx, list(TaskState))

    assert [owner.run_id for owner, task in found if task.task_id == "first"] == NAMES
    assert len(statements) == 2


@pytest.mark.parametrize("how", [Op.LIKE, Op.PREFIXED])
def test_a_pattern_with_too_many_parts_is_rejected(tx, how):
    assert listings.runs(tx, Search().where("run_id", how, "x|" * 899 + "적")).total == 1
    with pytest.raises(WindwardError, match="1,000 parts"):
        listings.runs(tx, Search().where("run_id", how, "x|" * 1000))


@pytest.mark.drill
def test_the_api_filters_the_tasks_of_a_thousand_dags(tmp_path):
    with WindwardInstance(tmp_path) as windward:
        windward.write_dag("generated.py", GENERATED)
        admin = WebClient(windward.start(), create_user(windward, "admin2", "Admin"))

        def count(**filters):
            return admin.get("dags/~/dagRuns/~/taskInstances", **filters)["total_entries"]

        windward.wait(lambda: count(state="success") == 1050)

        assert count(pool="default_pool") == count(operator="EmptyOperator") == count(order_by="operator") == 1050
        assert count(queue="queue_1") == 525
