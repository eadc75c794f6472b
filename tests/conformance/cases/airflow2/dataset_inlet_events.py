"""Each mapped index emits an event, a failed try emits none, and events pile up until an & condition is met."""

from datetime import datetime, timedelta

import probe
from airflow import DAG
from airflow.datasets import Dataset
from airflow.decorators import task

PARTS, DONE = Dataset("s3://a2-inlet/parts"), Dataset("s3://a2-inlet/done")

with DAG("a2_inlet_producer", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task(outlets=[PARTS])
    def part(n, outlet_events=None):
        outlet_events[PARTS].extra = {"n": n}

    @task(outlets=[PARTS], retries=1, retry_delay=timedelta(seconds=5))
    def last(outlet_events=None, ti=None):
        outlet_events[PARTS].extra = {"n": 10 * ti.try_number}
        if ti.try_number == 1:
            raise ValueError("once")

    @task(inlets=[PARTS, DONE], outlets=[DONE])
    def finish(inlet_events=None):
        events = inlet_events[PARTS]
        probe.record("inlets", [len(events), events[-1].extra, events[-1].source_run_id, len(inlet_events[DONE])])
        probe.record("sources", sorted([e.source_task_id, e.source_map_index] for e in events))

    part.expand(n=[1, 2]) >> last() >> finish()

with DAG("a2_inlet_consumer", start_date=datetime(2024, 1, 1), schedule=PARTS & DONE):

    @task
    def consume(triggering_dataset_events=None):
        probe.record(
            "consumed", sorted(e.extra.get("n", 0) for events in triggering_dataset_events.values() for e in events)
        )

    consume()
