"""A task's state outlives a retry and is its own at each map index. An asset's is shared by those that declare it."""

from datetime import datetime, timedelta

import probe
from airflow.sdk import DAG, NEVER_EXPIRE, Asset, AssetAlias, task

ledger = Asset(name="a3_state_ledger", uri="s3://a3-state/ledger")
journal, stranger, latest = Asset("a3_state_journal"), Asset("a3_state_stranger"), AssetAlias("a3_state_latest")


def outcome(call):
    try:
        return call()
    except Exception as error:
        return next((kind.__name__ for kind in (KeyError, TypeError, ValueError) if isinstance(error, kind)), "other")


def afterwards(context):
    probe.record("in the callback", context["task_state_store"].get("cursor"))


with DAG("a3_state_stores", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task(retries=1, retry_delay=timedelta(0), on_success_callback=afterwards)
    def resume(ti=None, task_state_store=None, **context):
        store = task_state_store
        probe.record("found", [store.get(key, "nothing") for key in ("cursor", "expired", "deleted", "falsy")])
        if ti.try_number == 1:
            store.set("cursor", {"page": 3, "seen": [1.5, None]}, retention=NEVER_EXPIRE)
            store.set("expired", "not cleaned yet", retention=timedelta(days=-1))
            store.set("deleted", 1)
            store.set("falsy", False)
            store.delete("deleted")
            store.delete("never set")
            raise RuntimeError("on purpose")
        probe.record("refused", [outcome(lambda v=v: store.set("k", v)) for v in (None, (1,), {1: 2}, b"x", datetime.min)])
        probe.record("bad retention", outcome(lambda: store.set("k", 1, retention=5)))
        probe.record("without assets", "asset_state_store" in context)

    @task(retries=1, retry_delay=timedelta(0))
    def each(name, ti=None, task_state_store=None):
        if ti.try_number == 1:
            task_state_store.set("name", name)
            if name == "b":
                task_state_store.clear()
            raise RuntimeError("on purpose")
        probe.record(f"index {ti.map_index}", task_state_store.get("name"))

    @task(inlets=[ledger], outlets=[journal, latest])
    def write(asset_state_store=None, outlet_events=None):
        stores = asset_state_store
        stores[ledger].set("mark", 7)
        stores[journal].set("mark", 8)
        stores[journal].clear()
        outlet_events[latest].add(ledger)
        probe.record("each its own", [stores[Asset.ref(name=ledger.name)].get("mark"), stores[journal].get("mark")])
        calls = (lambda: stores.get("mark"), lambda: stores[stranger], lambda: stores["a3_state_ledger"])
        probe.record("which asset", [outcome(call) for call in calls])

    @task
    def read(label, asset_state_store=None):
        probe.record(label, asset_state_store.get("mark"))

    resume()
    each.expand(name=["a", "b", "c"])
    inlets = {"by_name": Asset.ref(name=ledger.name), "by_uri": Asset.ref(uri=ledger.uri), "by_alias": latest}
    write() >> [read.override(task_id=label, inlets=[inlet])(label) for label, inlet in inlets.items()]
