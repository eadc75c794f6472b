"""An event added through an alias starts consumers of what it names, and is read back through inlets."""

from datetime import datetime

import probe
from airflow import DAG
from airflow.datasets import Dataset, DatasetAlias
from airflow.decorators import task
from airflow.operators.empty import EmptyOperator

ALIAS, TARGET = DatasetAlias("a2_alias_out"), Dataset("s3://a2-alias/target")

with DAG("a2_alias_producer", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task(outlets=[ALIAS])
    def emit(outlet_events=None):
        outlet_events[ALIAS].add(TARGET, extra={"rows": 1})

    @task(outlets=[DatasetAlias("a2_alias_unused")])
    def quiet():
        pass

    @task(inlets=[ALIAS, TARGET])
    def read(inlet_events=None):
        probe.record("inlets", [[event.extra for event in inlet_events[key]] for key in (ALIAS, TARGET)])

    [emit(), quiet()] >> read()

with DAG("a2_alias_target_consumer", start_date=datetime(2024, 1, 1), schedule=[TARGET]):

    @task
    def consume(triggering_dataset_events=None):
        probe.record("consumer", [events[-1].extra for events in triggering_dataset_events.values()])

    consume()

with DAG("a2_alias_unused_consumer", start_date=datetime(2024, 1, 1), schedule=[DatasetAlias("a2_alias_unused")]):
    EmptyOperator(task_id="never")
