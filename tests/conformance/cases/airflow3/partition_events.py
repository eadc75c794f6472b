"""Which events get a key, who hears of them, and what a key that comes again does."""
# trigger: a3_pev

import probe
from airflow.sdk import DAG, Asset, AssetAlias, PartitionedAssetTimetable, PartitionedAtRuntime, asset, task

left, right, bare, relayed, aliased = (Asset(f"a3_pev_{name}") for name in ("left", "right", "bare", "relayed", "aliased"))
alias = AssetAlias("a3_pev_alias")


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except (TypeError, ValueError) as error:
        return type(error).__name__


with DAG("a3_pev", schedule=PartitionedAtRuntime()):

    @task(outlets=[left])
    def first(outlet_events=None):
        outlet_events[left].add_partitions("a")
        outlet_events[left].extra = {"rows": 3}
        probe.record("refused", [outcome(outlet_events[left].add_partitions, key) for key in ("", " ", "x" * 251, ["b", ""])])
        probe.record("kept", outlet_events[left].partition_keys)

    @task(outlets=[bare])
    def later(dag_run=None, **context):
        probe.record("later in the run", [dag_run.partition_key, context.get("partition_key", "absent")])

    @task(outlets=[left, right])
    def again(outlet_events=None):
        probe.wait_for("either a", seconds=100)
        outlet_events[left].add_partitions("a")
        outlet_events[right].add_partitions("b")

    @task(inlets=[left, bare])
    def read(inlet_events=None):
        probe.record("read", [[[event.partition_key, event.extra] for event in inlet_events[each]] for each in (left, bare)])

    first() >> later() >> again() >> read()

with DAG("a3_pev_either", schedule=PartitionedAssetTimetable(assets=left | right)):

    @task
    def look(dag_run=None, triggering_asset_events=None):
        probe.record(f"either {dag_run.partition_key}", sorted(each.name for each in triggering_asset_events))
        probe.count(f"either {dag_run.partition_key}")

    look()


@asset(schedule=PartitionedAssetTimetable(assets=right))
def a3_pev_middle(context):
    run = context["dag_run"]
    probe.record("middle", [context["partition_key"], run.run_type.value, run.logical_date, "ds" in context])


with DAG("a3_pev_relay", schedule=PartitionedAssetTimetable(assets=a3_pev_middle)):

    @task(outlets=[relayed, alias])
    def relay(outlet_events=None):
        probe.record("alias refuses", outcome(outlet_events[alias].add_partitions, "z"))
        outlet_events[alias].add(aliased)

    @task(inlets=[relayed, alias])
    def read_relayed(inlet_events=None):
        for name, each in (("relayed", relayed), ("aliased", alias)):
            probe.record(name, [[event.partition_key, event.source_dag_run.partition_key] for event in inlet_events[each]])

    relay() >> read_relayed()

for name, schedule in (("plain", [right]), ("plain_bare", [bare]), ("by_alias", PartitionedAssetTimetable(assets=alias))):
    with DAG(f"a3_pev_{name}", schedule=schedule):
        task(lambda: None, task_id="nothing")()
