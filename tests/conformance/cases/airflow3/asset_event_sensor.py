"""AssetEventSensor, and the filters of `inlet_events` that it uses."""

# env: AIRFLOW__API__REGEXP_QUERY_TIMEOUT=5

from datetime import datetime, timedelta

import probe
from airflow.providers.standard.sensors.asset import AssetEventSensor, LogicalDate, RunStart
from airflow.sdk import DAG, Asset, AssetAlias, task

ORDERS = Asset(name="a3_event_sensor_orders", uri="s3://a3-event-sensor/orders")
ALIAS = AssetAlias("a3-event-sensor-alias")


def refusal(**arguments):
    try:
        AssetEventSensor(task_id="refused", asset=ORDERS, **arguments)
    except Exception as error:
        return type(error).__name__
    return None


probe.parsed(
    "refusals",
    [
        refusal(),
        refusal(extra={}),
        refusal(partition_key="a", expected_count=-1),
        refusal(partition_key="a", limit=0),
        refusal(partition_key="a", count_policy="most"),
        refusal(partition_key="a", limit=1, expected_count=2),
        refusal(partition_key="a", limit=1, count_policy="exact"),
        refusal(partition_key="a", limit=1, expected_count=2, process_result=list),
    ],
)

with DAG("a3_event_sensor", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task(outlets=[ORDERS])
    def emit(key, extra, outlet_events=None):
        outlet_events[ORDERS].extra = extra
        outlet_events[ORDERS].add_partitions(key)

    @task(outlets=[ALIAS])
    def emit_by_alias(outlet_events=None):
        outlet_events[ALIAS].add(ORDERS, extra={"region": "alias"})

    @task(inlets=[ORDERS])
    def filters(inlet_events=None):
        def keys(events):
            return [event.partition_key for event in events]

        probe.record("by key", keys(inlet_events[ORDERS].partition_key("us|1")))
        probe.record("by pattern", keys(inlet_events[ORDERS].partition_key_regexp_pattern(r"\|1$")))
        probe.record("by extra", keys(inlet_events[ORDERS].extra("region", "eu").extra("rows", "2")))
        probe.record("by a number as text", keys(inlet_events[ORDERS].extra("rows", "1")))
        probe.record("limit first", keys(inlet_events[ORDERS].limit(1).ascending(False).extra("region", "eu")))
        events = inlet_events[ORDERS]
        events.partition_key("eu|2")
        probe.record("in place", keys(events))

    def sensor(task_id, **arguments):
        return AssetEventSensor(task_id=task_id, **{"asset": ORDERS, "poke_interval": 1, "timeout": 1} | arguments)

    def regions(events):
        return sorted({event.extra["region"] for event in events})

    @task(trigger_rule="all_done")
    def results(ti=None):
        for name in ("since_start", "newest", "none", "by_alias", "by_reference"):
            probe.record(name, [[event["partition_key"], event["extra"]] for event in ti.xcom_pull(name) or []])
        probe.record("processed", ti.xcom_pull("processed"))
        [event] = ti.xcom_pull("newest")
        probe.record("fields", sorted(event))
        probe.record("source", [event[name] for name in ("asset", "source_dag_id", "source_task_id", "source_map_index")])
        probe.record("timestamp", [type(event["timestamp"]).__name__, event["timestamp"][-1]])

    last = (
        emit("eu|1", {"region": "eu", "rows": 1})
        >> emit("us|1", {"region": "us"})
        >> emit("eu|2", {"region": "eu", "rows": "2"})
        >> emit_by_alias()
    )
    sensors = [
        sensor("since_start", after=RunStart(), expected_count=4),
        sensor("newest", extra={"region": "{{ 'eu' }}"}, ascending=False, limit=1),
        sensor("none", before=LogicalDate(offset=timedelta(days=1)), expected_count=0, count_policy="exact"),
        sensor("processed", after="2024-01-01T00:00:00Z", process_result=regions, expected_count=3),
        sensor("by_alias", asset=ALIAS, after=lambda context, jinja_env: context["logical_date"]),
        sensor("by_reference", asset=Asset.ref(name=ORDERS.name), partition_key_regexp_pattern="^us"),
        sensor("too_many", extra={"region": "eu"}, count_policy="exact", soft_fail=True),
    ]
    last >> [*sensors, filters()] >> results()
