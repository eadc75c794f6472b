"""A watcher's trigger makes an event for its asset, and starts the DAG that waits for that, each time it fires."""

# trigger: a3_asset_watcher_source --run-id once --logical-date 2024-02-01T00:00:00+00:00
from pathlib import Path

import probe
from airflow.providers.standard.triggers.file import FileDeleteTrigger
from airflow.sdk import DAG, Asset, AssetWatcher, task

FLAG = Path(probe.path("flag"))
WATCHED = Asset(
    "a3_asset_watcher", watchers=[AssetWatcher(name="flag", trigger=FileDeleteTrigger(str(FLAG), poke_interval=0.5))]
)

with DAG("a3_asset_watcher_source"):

    @task
    def raise_flag():
        for times in (1, 2):
            FLAG.touch()
            probe.wait_for("seen", times, seconds=300)

    raise_flag()

with DAG("a3_asset_watcher", schedule=[WATCHED]):

    @task
    def note(triggering_asset_events=None):
        probe.record("events", [[each.extra, each.source_dag_id] for each in triggering_asset_events[WATCHED]])
        probe.record("flag left", FLAG.exists())
        probe.count("seen")

    note()
