"""With `batch_asset_events=False`, each event gets a run of its own."""

from datetime import datetime

import probe
from airflow.sdk import (
    DAG,
    Asset,
    AssetOrTimeSchedule,
    AssetTriggeredTimetable,
    CronTriggerTimetable,
    task,
)

FIRST, SECOND = Asset("s3://a3-batching/first"), Asset("s3://a3-batching/second")
PAST = CronTriggerTimetable("0 6 1 6 *", timezone="UTC")
SCHEDULES = {
    "off": AssetTriggeredTimetable(assets=FIRST | SECOND, batch_asset_events=False),
    "on": AssetTriggeredTimetable(assets=FIRST | SECOND, batch_asset_events=True),
    "or_time": AssetOrTimeSchedule(timetable=PAST, assets=FIRST | SECOND, batch_asset_events=False),
}


@task
def work(dag_run=None, triggering_asset_events=None):
    probe.record(dag_run.dag_id, sum(len(events) for events in triggering_asset_events.values()))


for name, schedule in SCHEDULES.items():
    with DAG(f"a3_batching_{name}", schedule=schedule):
        work()

with DAG("a3_batching_producer", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task(outlets=[FIRST, SECOND])
    def emit():
        pass

    emit()

try:
    DAG("refused", schedule=AssetTriggeredTimetable(FIRST & SECOND, batch_asset_events=False)).validate()
except Exception:
    probe.parsed("both assets without batching", "refused")
