"""XCom.get_many, and the instances of one task across runs."""

from datetime import UTC, datetime

import probe
from airflow import DAG
from airflow.decorators import task
from airflow.models import XCom

FIRST, LAST = datetime(2024, 1, 1, tzinfo=UTC), datetime(2024, 1, 2, tzinfo=UTC)

with DAG("a2_xcom_get_many", start_date=FIRST, end_date=LAST, schedule="@daily", max_active_runs=1) as graph:

    @task
    def plain(ti=None, ds=None):
        ti.xcom_push("extra", {"day": ds})
        return ds

    @task
    def mapped(number):
        return number

    @task
    def read(run_id=None, ds=None, logical_date=None):
        if ds != "2024-01-02":
            return

        def rows(**given):
            found = XCom.get_many(**{"run_id": run_id, "dag_ids": graph.dag_id} | given)
            return [[x.task_id, x.key, x.map_index, x.value, x.run_id, x.dag_id, x.execution_date] for x in found]

        probe.record("all", sorted(rows(), key=str))
        probe.record("one task", rows(task_ids="plain"))
        probe.record("by date", rows(run_id=None, execution_date=logical_date, key="extra"))
        probe.record("indexes", sorted(rows(task_ids=["mapped", "nope"], map_indexes=[1]), key=str))
        probe.record("prior", rows(key="extra", include_prior_dates=True))
        probe.record("limit", rows(key="extra", include_prior_dates=True, limit=1))
        probe.record("any dag", rows(dag_ids=None, task_ids="plain", key="extra"))
        found = XCom.get_many(run_id=run_id, dag_ids=graph.dag_id, key="extra")
        nothing = XCom.get_many(run_id=run_id, dag_ids=graph.dag_id, key="nope")
        probe.record("query", [found.count(), len(found.all()), found.first().key, nothing.first(), found[0].key])

        def instances(task_id, **given):
            return [
                [ti.execution_date, ti.map_index, ti.state]
                for ti in graph.get_task(task_id).get_task_instances(**given)
            ]

        probe.record("instances", instances("plain"))
        probe.record("instances from", instances("plain", start_date=LAST))
        probe.record("instances until", instances("plain", end_date=FIRST))

    plain() >> mapped.expand(number=[5, 6]) >> read()
