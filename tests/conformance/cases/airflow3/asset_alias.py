"""An event added through an alias starts consumers of what it names, and is read back through inlets."""

from datetime import datetime

import probe
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Asset, AssetAlias, task

ALIAS, TARGET = AssetAlias("a3_alias_out"), Asset("s3://a3-alias/target")

with DAG("a3_alias_producer", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task(outlets=[ALIAS])
    def emit(outlet_events=None):
        outlet_events[ALIAS].add(TARGET, extra={"rows": 1})

    @task(outlets=[AssetAlias("a3_alias_unused")])
    def quiet():
        pass

    @task(inlets=[ALIAS, TARGET])
    def read(inlet_events=None):
        probe.record("inlets", [[event.extra for event in inlet_events[key]] for key in (ALIAS, TARGET)])

    [emit(), quiet()] >> read()

with DAG("a3_alias_target_consumer", start_date=datetime(2024, 1, 1), schedule=[TARGET]):

    @task
    def consume(triggering_asset_events=None):
        probe.record("consumer", [events[-1].extra for events in triggering_asset_events.values()])

    consume()

with DAG("a3_alias_unused_consumer", start_date=datetime(2024, 1, 1), schedule=[AssetAlias("a3_alias_unused")]):
    EmptyOperator(task_id="never")

with DAG("a3_alias_consumer", schedule=[ALIAS]):
    EmptyOperator(task_id="started")
