from datetime import UTC, datetime
from types import SimpleNamespace

from windward import DAG, EmptyOperator, TaskGroup
from windward.model.states import RunState, RunType
from windward.protocol.jobs import RunInfo
from windward.protocol.task_api import StoredDag
from windward.sdk import runtime
from windward.sdk.serialization import serialize_dag
from windward.sdk.stored_dag import StoredDagRun


def dag_that_a_listener_gets(task_id):
    with DAG("d") as dag, TaskGroup("outer"), TaskGroup("inner"):
        EmptyOperator(task_id=task_id)
    serialized, now = serialize_dag(dag), datetime.now(UTC)
    dates = dict.fromkeys(("logical_date", "interval_start", "interval_end", "run_after", "queued_at"), now)
    run = RunInfo(dag_id="d", run_id="r", run_type=RunType.MANUAL, dialect=dag.dialect, state=RunState.RUNNING, **dates)
    with runtime.using(SimpleNamespace(ask=lambda _: StoredDag("d.py", serialized.spec, serialized.graph))):
        return StoredDagRun(run).dag


def test_events_share_a_rebuilt_dag_until_it_changes(airflow3):
    first, again, changed = map(dag_that_a_listener_gets, ("a", "a", "b"))

    assert first is again
    assert (first.task_ids, changed.task_ids) == (["outer.inner.a"], ["outer.inner.b"])
