"""A deadline's callback fires with its kwargs while the run is still going; one that is met stays quiet."""

# trigger: a3_deadline_missed --run-id late --logical-date 2024-02-01T00:00:00+00:00
# trigger: a3_deadline_met --run-id in_time --logical-date 2024-02-01T00:00:00+00:00
from datetime import timedelta
from pathlib import Path

import probe
from a3_deadline_callbacks import write_down
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, AsyncCallback, DeadlineAlert, DeadlineReference, task

NOTES = Path(probe.path("notes.txt"))


def alert(reference, label):
    callback = AsyncCallback(write_down, kwargs={"path": str(NOTES), "label": label})
    return DeadlineAlert(reference=reference, interval=timedelta(hours=6), callback=callback)


with DAG("a3_deadline_missed", deadline=alert(DeadlineReference.DAGRUN_LOGICAL_DATE, "missed")):

    @task
    def late():
        probe.wait_for(NOTES.name, seconds=240)
        probe.record("notes", NOTES.read_text())

    late()

with DAG("a3_deadline_met", deadline=alert(DeadlineReference.DAGRUN_QUEUED_AT, "met")):
    EmptyOperator(task_id="quick")
