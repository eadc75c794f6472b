"""A DAG is rebuilt from its stored form, for code that runs without the DAG's file."""

from windward import DAG, EmptyOperator, TaskGroup
from windward.protocol.task_api import StoredDag
from windward.sdk.serialization import serialize_dag
from windward.sdk.stored_dag import rebuild_dag


def test_nested_groups_keep_their_ids(airflow3):
    with DAG("d") as dag, TaskGroup("outer"), TaskGroup("inner", prefix_group_id=False), TaskGroup("plain"):
        EmptyOperator(task_id="a")
    serialized = serialize_dag(dag)

    rebuilt = rebuild_dag(StoredDag(path="d.py", spec=serialized.spec, graph=serialized.graph))

    assert list(rebuilt.task_group_dict) == ["outer", "outer.inner", "plain"]
    assert rebuilt.get_task("plain.a").task_group.parent_group.group_id == "outer.inner"
