"""A closed DAG works beside open ones in every way that it can. Nothing that an Op can fetch tells of it."""

import re

import pytest

from windward.model.ids import numeric_id

from support.crawler import containing, crawl
from support.web_client import WebClient, create_user

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("closed_dags")]

#: In the id of each closed DAG, and in all that belongs to one.
MARKER = "zzhush"
CLOSED = 'access_control={"finance": {"can_read"}}'
TOGETHER = f"""
dag = DAG("NAME_open")
closed = DAG("{MARKER}_NAME", {CLOSED})
"""
FILES = {
    f"{MARKER}.py": f"""
from airflow.providers.standard.operators.hitl import request_input
from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.providers.standard.sensors.external_task import ExternalTaskSensor

shared = Asset("s3://shop/shared")
with DAG("{MARKER}_pay", tags=["{MARKER}"], default_args={{"owner": "{MARKER}"}}, {CLOSED}):
    EmptyOperator(task_id="{MARKER}_emit", outlets=[shared, Asset("s3://shop/half"), Asset("s3://{MARKER}")])
    TriggerDagRunOperator(task_id="{MARKER}_start", trigger_dag_id="started", trigger_run_id="one")

with DAG("{MARKER}_busy", {CLOSED}):
    task(lambda: pass_gate("never"), task_id="{MARKER}_hold", pool="narrow")()
    task(lambda: request_input(subject="{MARKER}?", options=["Yes"]), task_id="{MARKER}_ask")()
    task(lambda: Variable.get("{MARKER}_key"), task_id="{MARKER}_fail")()
    ExternalTaskSensor(task_id="{MARKER}_wait", external_dag_id="started", mode="reschedule", poke_interval=999)

with DAG("{MARKER}_daily", schedule="@daily", start_date=datetime(2024, 1, 1), catchup=False, {CLOSED},
         is_paused_upon_creation=True):
    EmptyOperator(task_id="{MARKER}_day")

with DAG("{MARKER}_consumer", schedule=[shared], {CLOSED}):
    EmptyOperator(task_id="{MARKER}_take")
""",
    "neighbours.py": f"""
from airflow.providers.standard.sensors.external_task import ExternalTaskMarker, ExternalTaskSensor

with DAG("started"):
    EmptyOperator(task_id="work")

with DAG("consumer", schedule=[Asset("s3://shop/shared")]):
    EmptyOperator(task_id="work")

with DAG("half_fed", schedule=[Asset("s3://shop/half"), Asset("s3://shop/shared"), Asset("s3://shop/never")]):
    EmptyOperator(task_id="work")

with DAG("crowded"):
    task(lambda: None, task_id="work", pool="narrow")()

with DAG("misspelt"):
    ExternalTaskSensor(task_id="work", external_dag_id="{MARKER[1:]}_pay")

with DAG("waiting"):
    ExternalTaskSensor(task_id="work", external_dag_id="z" + "{MARKER[1:]}_daily", deferrable=True)
""",
    "grown.py": 'dag = DAG("grown")',
    "mistyped.py": 'dag = DAG("mistyped")',
    "moved.py": TOGETHER.replace("NAME", "moved"),
    "removed.py": TOGETHER.replace("NAME", "removed"),
    "deleted.py": TOGETHER.replace("NAME", "deleted"),
    f"{MARKER}_broken.py": f'dag = DAG("{MARKER}_broken", {CLOSED})',
}
ASSETS = [numeric_id(f"s3://{name}") for name in ("shop/shared", "shop/half", MARKER)]


@pytest.fixture(scope="module")
def op(windward, admin, finish):
    def state_of(dag_id, task_id):
        return admin.get(f"dags/{dag_id}/dagRuns/one/taskInstances/{task_id}")

    admin.post("pools", {"name": "narrow", "slots": 1})
    gone = finish(f"{MARKER}_pay", f"{MARKER}_gone")
    windward.wait_for_runs("started")
    admin.call("DELETE", gone)
    finish(f"{MARKER}_pay", f"{MARKER}_run")
    admin.post("backfills", {"dag_id": f"{MARKER}_daily", "from_date": "2024-01-01", "to_date": "2024-01-02"})
    admin.post(f"dags/{MARKER}_busy/dagRuns", {"dag_run_id": "one", "logical_date": "2024-05-01T00:00:00Z"})
    for name, state in (("hold", "running"), ("ask", "awaiting_input"), ("fail", "failed")):
        windward.wait(lambda name=name, state=state: state_of(f"{MARKER}_busy", f"{MARKER}_{name}")["state"] == state)
    for dag_id in ("crowded", "waiting"):
        admin.post(f"dags/{dag_id}/dagRuns", {"dag_run_id": "one", "logical_date": "2024-05-01T00:00:00Z"})
    windward.wait(lambda: state_of("waiting", "work")["state"] == "deferred")

    for name in ("moved", "removed", "deleted"):
        windward.write_dag(f"{name}.py", f'dag = DAG("{name}_open")')
    windward.write_dag(f"{MARKER}_new.py", f'dag = DAG("{MARKER}_moved", {CLOSED})')
    windward.write_dag(f"{MARKER}_broken.py", f'dag = DAG("{MARKER}_broken", {CLOSED})\n1 / 0')
    windward.write_dag("twin.py", f'dag = DAG("{MARKER}_pay", {CLOSED})')
    windward.write_dag(f"{MARKER}_never.py", f'dag = DAG("{MARKER}_never", {CLOSED}, no_such_argument=1)')
    windward.write_dag("grown.py", f'dag = DAG("grown")\nclosed = DAG("{MARKER}_grown", {MARKER}=1, {CLOSED})')
    windward.write_dag("mistyped.py", f'dag = DAG("mistyped")\nclosed = DAG({MARKER} {MARKER}, {CLOSED})')
    windward.wait(lambda: all(windward.dag(f"{MARKER}_{name}").removed_at for name in ("removed", "deleted")))
    windward.wait(lambda: windward.dag(f"{MARKER}_moved").path.endswith("_new.py"))
    windward.wait(lambda: admin.get("importErrors")["total_entries"] == 5)
    admin.call("DELETE", f"dags/{MARKER}_deleted")
    return WebClient(windward, create_user(windward, "op", "Op"))


def test_no_page_or_route_has_the_name_of_a_hidden_dag(windward, admin, op):
    places = [(dag_id, "one", "work") for dag_id in ("started", "crowded", "waiting", "misspelt", "half_fed")]
    places += [("consumer", windward.runs("consumer")[0].run_id, "work")]
    places += [(f"{name}_open", "none", "none") for name in ("moved", "removed", "deleted")]
    places += [(dag_id, "none", "none") for dag_id in ("grown", "mistyped")]
    [backfill] = admin.get("backfills")["backfills"]
    ids = {"asset_id": ASSETS, "number": ASSETS, "pool_name": ["narrow"], "action": ["cancel"]}
    ids |= {"backfill_id": [backfill["id"]], "key": [backfill["id"]]}
    ids |= {"import_error_id": [error["import_error_id"] for error in admin.get("importErrors")["import_errors"]]}
    more = ["/search?q=hush", "/api/v2/dags/zhush_pay", "/dags/zhush_pay/grid", "/rerun?matching=all&everything"]
    for name in ("moved", "removed", "deleted"):
        more += [f"/dags/{name}_open/code?version=1", f"/api/v2/dagSources/{name}_open?version_number=1"]

    answers = crawl(op, places, ids, more)

    assert len(answers) > 300
    # A sensor's own argument and log belong to the open DAG that has it.
    own = re.compile(rf"external_dag_id(=&#34;|\":\"){MARKER}_daily|INFO.* Waiting for DAG {MARKER}_daily")
    leaks = containing({address: own.sub("", text) for address, text in answers.items()}, MARKER)
    leaks = {address: text for address, text in leaks.items() if not re.search("waiting/.*tab=rendered", address)}
    assert not leaks, "\n".join(f"{address}: {text}" for address, text in leaks.items())


def test_a_hidden_dag_is_in_no_count(admin, op):
    def told(caller):
        pool, metrics = caller.get("pools/narrow"), caller.send("GET", "/metrics").text
        return {
            "pool": pool["occupied_slots"] + pool["running_slots"],
            "pool metric": 'pool_occupied_slots{pool="narrow"} 1' in metrics,
            "import errors": "import_errors 0.0" not in metrics,
            "approvals": 'href="/approvals"' in caller.send("GET", "/runs").text,
            "last event": caller.get(f"assets/{ASSETS[0]}")["last_asset_event"]["id"],
            "dataset list": "<time" in caller.send("GET", "/datasets?q=shared").text.partition("<tbody>")[2],
            "events": caller.get("assets/events", asset_id=ASSETS[0])["total_entries"],
            "filter": caller.get("dags/~/dagRuns", triggering_user_name_pattern=MARKER)["total_entries"],
        }

    assert [name for name, value in told(admin).items() if not value] == []
    assert [name for name, value in told(op).items() if value] == []


def test_old_code_is_rejected_only_if_it_had_a_hidden_dag(admin, op):
    for name in ("moved", "removed", "deleted"):
        op.get(f"dagSources/{name}_open", version_number=1, status=403)
        assert f"{name}_open" in op.get(f"dagSources/{name}_open")["content"]
        assert MARKER in admin.get(f"dagSources/{name}_open", version_number=1)["content"]
