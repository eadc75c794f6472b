"""@asset.multi emits every outlet, and Asset.ref finds an asset by name or by URI."""

import probe
from airflow.sdk import DAG, Asset, asset, task

LEFT, RIGHT = (
    Asset(name="a3_multi_left", uri="s3://a3-multi/left"),
    Asset(name="a3_multi_right", uri="s3://a3-multi/right"),
)


@asset.multi(schedule="@once", outlets=[LEFT, RIGHT])
def a3_multi_source(context):
    context["outlet_events"][LEFT].extra = {"side": "left"}


for name, ref in {
    "name": Asset.ref(name="a3_multi_left"),
    "uri": Asset.ref(uri="s3://a3-multi/right"),
    "nothing": Asset.ref(name="a3_multi_nope"),
}.items():
    with DAG(f"a3_ref_by_{name}", schedule=[ref]):

        @task(inlets=[LEFT, RIGHT])
        def read(inlet_events=None, ti=None):
            probe.record(ti.dag_id, [[event.extra for event in inlet_events[key]] for key in (LEFT, RIGHT)])

        read()
