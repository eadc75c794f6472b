"""include_prior_dates reaches earlier runs but not later ones, and dag_id reads another DAG's run of the same id."""

from datetime import datetime

import probe
from airflow.sdk import DAG, task

with DAG(
    "a3_xcom_across_runs",
    start_date=datetime(2024, 1, 1),
    end_date=datetime(2024, 1, 3),
    schedule="@daily",
    catchup=True,
    max_active_runs=1,
):

    @task
    def push(ds=None, ti=None):
        if ds != "2024-01-03":
            ti.xcom_push("mark", ds)
        return ds

    @task
    def pull(ds=None, ti=None):
        prior = ti.xcom_pull("push", key="mark", include_prior_dates=True)
        prior = sorted(prior) if isinstance(prior, list) else prior
        probe.record(ds, {"this run": ti.xcom_pull("push", key="mark"), "prior": prior})
        probe.count("runs")

    push() >> pull()

with DAG(
    "a3_xcom_other_dag", start_date=datetime(2024, 1, 1), end_date=datetime(2024, 1, 1), schedule="@daily", catchup=True
):

    @task
    def read(ti=None):
        probe.wait_for("runs", 3)
        other = {"dag_id": "a3_xcom_across_runs", "task_ids": "push"}
        probe.record("same run id", ti.xcom_pull(**other))
        probe.record("never later", ti.xcom_pull(**other, include_prior_dates=True))
        probe.record("named run", ti.xcom_pull(**other, run_id="scheduled__2024-01-02T00:00:00+00:00"))

    read()
