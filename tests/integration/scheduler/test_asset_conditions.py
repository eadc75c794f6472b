"""The conditions on datasets, in real servers."""

import contextlib
import json
import signal
import sqlite3

import pytest

from support import servers
from support.instance import WindwardInstance
from support.web_client import PASSWORD, WebClient, create_user

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("datasets")]

FILES = """
from pathlib import Path
from airflow import DAG, Dataset
from airflow.operators.empty import EmptyOperator
from airflow.operators.python import PythonOperator
import os

root = Path(os.environ["SIGNALS"])
orders = Dataset(f"file://{root}/orders.csv")

def has_rows(dataset):
    text = Path(dataset.uri.removeprefix("file://")).read_text()
    if not text:
        raise ValueError(f"<b>empty</b>, says {dataset.extra['api_key']}")
    return True

def write(dag_run, outlet_events):
    (root / "orders.csv").write_text(dag_run.conf["text"])
    outlet_events[orders].extra = {"api_key": "hunter2hunter2"}

with DAG("producer", schedule_interval=None):
    first, second = (PythonOperator(task_id=name, python_callable=write, outlets=[orders]) for name in "ab")
    first >> second

for name, condition in {
    "gated": orders.after_run().changed().checked(has_rows),
    "inbox": Dataset(f"{root}/inbox").watched().changed(),
    "table": Dataset("shop://orders").watched(sql="SELECT id FROM orders", conn_id="shop", every=0.2),
    "misspelt": Dataset("s3://nobucket/drop").watched(),
    "object": Dataset("s3://BUCKET/drop").watched(every=0.2).changed(),
}.items():
    with DAG(name, schedule=[condition]):
        EmptyOperator(task_id="consume")
"""


@pytest.fixture(scope="module")
def bucket():
    with servers.s3() as served:
        yield served


@pytest.fixture(scope="module")
def windward(tmp_path_factory, bucket):
    root = tmp_path_factory.mktemp("datasets")
    shop = json.dumps({"conn_type": "sqlite", "host": str(root / "shop.db")})
    with WindwardInstance(root, AIRFLOW_CONN_SHOP=shop, **bucket.environment) as instance:
        instance.write("files.py", FILES.replace("BUCKET", bucket.name))
        instance.start().wait(lambda: instance.dag("object"))
        instance.token = create_user(instance, "root", "Admin")
        yield instance


def fates(windward, dag_id, count):
    """Once that many events have had their say, oldest first."""

    def settled():
        events = WebClient(windward, windward.token).get("assets/events")["asset_events"]
        found = [(each["fates"][dag_id], each["reasons"][dag_id]) for each in events if dag_id in each["fates"]]
        return len(found) >= count and not {"awaits_run", "unexamined", "pending"} & dict(found).keys() and found

    return windward.wait(settled, f"for {count} events of {dag_id}")


def problems(caller, uri):
    return [text for each in caller.get("assets", uri_pattern=uri)["assets"] for text in each["problems"]]


def test_a_consumer_runs_once_for_each_valid_change_and_explains_skipped_events(windward):
    admin = WebClient(windward, windward.token)
    for count, text in enumerate(["1", "1", "", "2"], 1):
        admin.post("dags/producer/dagRuns", {"conf": {"text": text}})
        found = fates(windward, "gated", 2 * count)

    assert [fate for fate, _ in found[::2]] == ["triggered", "unchanged", "check_failed", "triggered"]
    assert len(windward.wait_for_runs("gated", 2)) == 2
    assert "has_rows raised ValueError: <b>empty</b>, says ***" in found[4][1]
    assert "files.py, line 13" in windward.run("why", "gated").stdout.replace("\n", "")
    [asset] = admin.get("assets", uri_pattern="orders.csv")["assets"]
    admin.send("POST", "/login", data={"username": "root", "password": PASSWORD}, headers={"Origin": admin.base})
    assert "raised ValueError: &lt;b&gt;empty" in admin.send("GET", f"/datasets/{asset['id']}").text


def test_a_query_is_watched_and_shows_its_problem_until_it_works(windward):
    admin = WebClient(windward, windward.token)
    assert "no such table" in windward.wait(lambda: problems(admin, "shop://orders"))[0]
    assert "a query on shop fails" in windward.run("why", "table").stdout

    with contextlib.closing(sqlite3.connect(windward.root / "shop.db", isolation_level=None)) as db:
        db.execute("CREATE TABLE orders (id)")
        windward.wait(lambda: not problems(admin, "shop://orders"))
        assert windward.runs("table") == []
        db.execute("INSERT INTO orders VALUES (1)")

    assert len(windward.wait_for_runs("table")) == 1


def test_objects_are_watched_and_compared_by_content(windward, bucket):
    bucket.files.pipe(f"{bucket.name}/drop/day=1/a.csv", b"1")
    fates(windward, "object", 1)
    WebClient(windward, windward.token).post("assets/events", {"asset_id": asset_id(windward, bucket.url)})
    fates(windward, "object", 2)
    bucket.files.pipe(f"{bucket.name}/drop/day=1/a.csv", b"2")

    assert [fate for fate, _ in fates(windward, "object", 3)] == ["triggered", "unchanged", "triggered"]


def test_a_missing_bucket_is_a_problem_and_a_missing_file_is_mentioned(windward):
    assert "no bucket 'nobucket'" in windward.wait(lambda: problems(WebClient(windward, windward.token), "nobucket"))[0]
    assert "there is no file at" in windward.run("why", "inbox").stdout


def asset_id(windward, pattern):
    return WebClient(windward, windward.token).get("assets", uri_pattern=pattern)["assets"][0]["id"]


def test_a_folder_is_watched_even_while_the_server_is_down(windward):
    file = windward.root / "inbox/주문.csv"
    file.parent.mkdir()
    file.write_text("1")
    fates(windward, "inbox", 1)
    file.write_text("1")
    fates(windward, "inbox", 2)

    windward.stop(signal.SIGKILL)
    file.write_text("2")
    windward.start()

    assert [fate for fate, _ in fates(windward, "inbox", 3)] == ["triggered", "unchanged", "triggered"]


def test_a_remote_instances_events_arrive_once_across_outages_of_either_side(tmp_path):
    port = str(servers.free_port())
    login = {"conn_type": "http", "host": f"http://127.0.0.1:{port}", "login": "reader", "password": PASSWORD}
    with (
        WindwardInstance(tmp_path / "hq") as peer,
        WindwardInstance(tmp_path / "branch", AIRFLOW_CONN_HQ=json.dumps(login)) as ours,
    ):
        peer.write_dag("a.py", 'with DAG("a"): EmptyOperator(task_id="a", outlets=[Asset("s3://hq/orders_1")])')
        ours.write_dag(
            "b.py",
            'with DAG("b", schedule=Asset("s3://hq/orders_1").from_instance("hq", every=0.2)):'
            ' EmptyOperator(task_id="b")',
        )
        ours.start().wait(lambda: ours.dag("b"))
        ours.token = create_user(ours, "root", "Admin")
        assert "cannot be reached" in ours.wait(lambda: problems(WebClient(ours, ours.token), "hq"))[0]

        def emit(number):
            peer.run("assets", "emit", "s3://hq/orders_1", "--extra", json.dumps({"number": number}))

        emit(1)
        create_user(peer, "reader", "Viewer")
        peer.start(port)
        fates(ours, "b", 1)
        ours.stop(signal.SIGKILL)
        emit(2), emit(3)
        ours.start()
        fates(ours, "b", 3)
        peer.stop(signal.SIGKILL)
        emit(4)
        peer.start(port)
        fates(ours, "b", 4)

        caller = WebClient(ours, ours.token)
        assert [each["extra"]["number"] for each in caller.get("assets/events")["asset_events"]] == [1, 2, 3, 4]
        assert problems(caller, "hq") == []
