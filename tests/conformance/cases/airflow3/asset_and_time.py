"""AssetAndTimeSchedule creates a scheduled run only when its assets have been updated, and consumes their events."""

from datetime import datetime

import probe
from airflow.sdk import DAG, Asset, AssetAndTimeSchedule, CronTriggerTimetable, task

FIRST, SECOND, NEVER = (Asset(f"s3://a3-and-time/{name}") for name in ("first", "second", "never"))
DAILY = CronTriggerTimetable("0 6 * * *", timezone="UTC")


@task
def work(dag_run=None, triggering_asset_events=None):
    probe.record(dag_run.dag_id, sorted(asset.uri for asset in triggering_asset_events))


for name, assets in {"both": [FIRST, SECOND], "either": FIRST | NEVER, "unmet": FIRST & NEVER}.items():
    with DAG(
        f"a3_and_time_{name}",
        start_date=datetime(2024, 1, 1),
        end_date=datetime(2024, 1, 4),
        schedule=AssetAndTimeSchedule(timetable=DAILY, assets=assets),
        catchup=True,
    ):
        work()

with DAG("a3_and_time_producer", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task(outlets=[FIRST, SECOND])
    def emit():
        pass

    emit()
