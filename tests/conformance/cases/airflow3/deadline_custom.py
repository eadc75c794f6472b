"""Deadlines that count from a reference of one's own, or whose interval is in a Variable."""

# env: AIRFLOW_VAR_A3_DEADLINE_CUSTOM=60
# trigger: a3_deadline_by_run --run-id early --logical-date 2024-02-01T00:00:00+00:00
# trigger: a3_deadline_by_run --run-id late --logical-date 2024-02-02T00:00:00+00:00
# trigger: a3_deadline_long_ago --run-id late --logical-date 2024-02-01T00:00:00+00:00
# trigger: a3_deadline_variable --run-id late --logical-date 2024-02-01T00:00:00+00:00
from datetime import timedelta
from pathlib import Path

import probe
from a3_references import ByRun, write_down
from airflow.sdk import DAG, AsyncCallback, DeadlineAlert, DeadlineReference, task
from airflow.sdk.definitions.deadline import VariableInterval


@task
def wait(ti=None):
    probe.wait_for(ti.dag_id, seconds=150)
    probe.record(ti.dag_id, Path(probe.path(ti.dag_id)).read_text())


for dag_id, reference, interval in [
    ("a3_deadline_by_run", ByRun(), timedelta(hours=1)),
    ("a3_deadline_long_ago", DeadlineReference.LongAgo, timedelta(hours=1)),
    ("a3_deadline_variable", DeadlineReference.DAGRUN_LOGICAL_DATE, VariableInterval("a3_deadline_custom")),
]:
    callback = AsyncCallback(write_down, kwargs={"path": probe.path(dag_id)})
    with DAG(dag_id, deadline=DeadlineAlert(reference=reference, interval=interval, callback=callback)):
        wait()
