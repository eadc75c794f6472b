"""Each limit, at its edge and just past it, in processes whose memory is capped."""

import json

import pytest
import sqlalchemy as sa

from windward.model.ids import numeric_id
from windward.store.db import schema
from windward.store.db.database import Store

from support.instance import WindwardInstance
from support.resource_limits import memory_limited
from support.web_client import WebClient, create_user

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("stated_limits")]

MIB = 1 << 20
CAP = 1024

DAGS = """
import json, resource
MIB = 1 << 20

def attempt(name, action):
    try:
        action()
        note(name, "accepted")
    except Exception as error:
        note(name, f"{type(error).__name__}: {error}")

with DAG("empty"):
    EmptyOperator(task_id="only")

with DAG("inside"):
    @task
    def edges(ti, task_state_store):
        note("cap", resource.getrlimit(resource.RLIMIT_DATA)[0] // MIB)
        ti.xcom_push("login", {"password": "ZQJK", "pwd": "WVY"})
        print("short ones: ZQJK WVY xZQJKx xWVYx")
        for past in (0, 1):
            attempt("xcom key", lambda: ti.xcom_push("가" * (512 + past), 1))
            attempt("state key", lambda: task_state_store.set("가" * (512 + past), 1))
            attempt("state value", lambda: task_state_store.set("big", "x" * (16 * MIB - 2 + past)))
            attempt("asset uri", lambda: Asset("s3://b/" + "x" * (2993 + past)))
            attempt("dag id", lambda: DAG("가" * (250 + past)))
            attempt("task id", lambda: EmptyOperator(task_id="가" * (250 + past)))
            ti.xcom_push(f"row{past}", "x" * ((64 << 10) - 2 + past))
            ti.xcom_push(f"heavy{past}", "x" * (16 * MIB - 2 + past))

    edges()

with DAG("large"):
    make = task(lambda: "0123456789" * 2_000_000, task_id="make")()
    task(lambda value: note("large", value == "0123456789" * 2_000_000), task_id="use")(make)

with DAG("kept"):
    for past in (0, 1):
        task(lambda past: "r" * (4096 + past), task_id=f"result{past}")(past)
        BashOperator(task_id=f"field{past}", bash_command=":" + " " * (4092 + past) + "1")

with DAG("emits"):
    for past in (0, 1):
        @task(task_id=f"emit{past}", outlets=[Asset("made")])
        def emit(past, outlet_events):
            outlet_events[Asset("made")].extra = {"a": "x" * (MIB - 9 + past)}

        emit(past)

with DAG("mapped"):
    for past in (0, 1):
        items = task(lambda past: list(range(1024 + past)), task_id=f"items{past}")(past)
        task(lambda item: None, task_id=f"each{past}", pool="missing").expand(item=items)

with DAG("endless"):
    @task
    def line():
        for _ in range(48):
            os.write(1, b"x" * MIB)

    line()
"""


@pytest.fixture(scope="module")
def windward(tmp_path_factory):
    with WindwardInstance(tmp_path_factory.mktemp("limits"), command=memory_limited(CAP)) as instance:
        instance.write_dag("dags.py", DAGS)
        instance.start().wait(instance.files)
        assert instance.import_errors() == {}
        yield instance
        assert "MemoryError" not in instance.output


@pytest.fixture(scope="module")
def admin(windward):
    return WebClient(windward, create_user(windward, "root", "Admin"))


@pytest.fixture(scope="module")
def finish(windward, admin):
    def run(dag_id):
        admin.post(f"dags/{dag_id}/dagRuns", {"dag_run_id": "one"})
        windward.wait_for_runs(dag_id)
        return f"dags/{dag_id}/dagRuns/one/taskInstances"

    return run


@pytest.fixture(scope="module")
def inside(windward, finish):
    tasks = finish("inside")
    assert (windward.tasks("inside")["edges"].state, windward.notes("cap")) == ("success", [str(CAP)])
    return tasks


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("xcom key", "Use text of up to 512 characters"),
        ("state key", "Use text of 1 to 512 characters"),
        ("state value", "the limit is 16 MiB. Keep a file's path instead"),
        ("asset uri", "the limit of 3,000 characters. Shorten it"),
        ("dag id", "the limit is 250. Shorten it"),
        ("task id", "the limit is 250. Shorten it"),
    ],
)
def test_a_task_may_reach_a_limit_and_is_told_when_it_passes_it(windward, inside, name, words):
    at, past = windward.notes(name)

    assert at == "accepted"
    assert words in past
    assert len(past) < 500


def test_an_xcom_is_stored_apart_above_64_kib_and_warned_of_above_16_mib(windward, inside):
    with Store.open(windward.settings) as store, store.read() as tx:
        apart = set(tx.scalars(sa.select(schema.blob.c.key)))
    warnings = [line for line in windward.log("inside", "edges").splitlines() if "The limit is 256 MiB" in line]

    assert apart & {"row0", "row1"} == {"row1"}
    assert ["'heavy1' has 16 MiB" in line for line in warnings] == [True]


def test_a_secret_of_4_characters_is_masked_inside_words_and_one_of_3_only_as_a_word(windward, inside):
    assert "short ones: *** *** x***x xWVYx" in windward.log("inside", "edges")


def with_size(size):
    """An object of that many bytes, as JSON."""
    return {"a": "x" * (size - len(json.dumps({"a": ""})))}


REQUESTS = {
    "run id": ("dags/empty/dagRuns", lambda past: {"dag_run_id": "가" * (250 + past)}, "limit is 250. Shorten it"),
    "partition key": (
        "assets/events",
        lambda past: {"asset_id": numeric_id("made"), "partition_key": "가" * (250 + past)},
        "1 to 250 characters",
    ),
    "conf": ("dags/empty/dagRuns", lambda past: {"conf": with_size(MIB + past)}, "limit is 1 MiB. Pass a path"),
    "note": ("dags/empty/dagRuns", lambda past: {"note": "가" * (1000 + past)}, "limit is 1,000. Shorten it"),
    "extra": (
        "assets/events",
        lambda past: {"asset_id": numeric_id("made"), "extra": with_size(MIB + past)},
        "limit is 1 MiB. Pass a path",
    ),
    "variable": (
        "variables",
        lambda past: {"key": f"big{past}", "value": "x" * (16 * MIB + past)},
        "limit is 16 MiB. Keep it in a file",
    ),
    "connection": (
        "connections",
        lambda past: {"connection_id": f"big{past}", "conn_type": "a", "extra": json.dumps(with_size(16 * MIB + past))},
        "limit is 16 MiB. Keep it in a file",
    ),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_may_reach_a_limit_and_is_told_when_it_passes_it(admin, name):
    path, body, words = REQUESTS[name]

    at, past = (admin.send("POST", path, body(past)) for past in (0, 1))

    assert at.ok, at.text
    assert past.status_code in (400, 422)
    assert words in past.text
    assert len(past.text) < 500


def test_the_body_of_a_request_may_have_20_mib(admin):
    def post(size):
        body = b'{"name": "padded", "slots": 1}'.ljust(size)
        return admin.session.post(f"{admin.base}/api/v2/pools", body, headers={"Content-Type": "application/json"})

    assert post(20 * MIB).status_code == 201
    assert (refused := post(20 * MIB + 1)).status_code == 413
    assert "up to 20 MiB" in refused.text


def test_a_result_of_20_mb_arrives_whole_and_the_log_and_the_lists_stay_short(windward, admin, finish):
    tasks = finish("large")
    shown = [windward.log("large", "make"), admin.send("GET", f"{tasks}/make/xcomEntries").text]
    page = admin.send("GET", "/dags/large/grid?run=one&task=make&tab=xcom").text

    assert windward.notes("large") == ["True"]
    assert "a str of 20,000,000 characters" in shown[0]
    assert max(map(len, shown)) < 2000
    assert 0 < page.count("0123456789") <= 200


def test_4096_characters_are_kept_of_a_rendered_field_and_of_a_logged_result(windward, admin, finish):
    tasks = finish("kept")
    at, past = (admin.get(f"{tasks}/field{past}")["rendered_fields"]["bash_command"] for past in (0, 1))

    assert (at[-1], past[-3:], len(past)) == ("1", "...", 4096)
    assert "r" * 4096 in windward.log("kept", "result0")
    assert "a str of 4,097 characters" in windward.log("kept", "result1")


def test_a_task_may_emit_an_extra_of_1_mib(windward, finish):
    finish("emits")

    assert windward.tasks("emits")["emit0"].state == "success"
    assert "the limit is 1 MiB. Use an XCom" in str(windward.attempts("emits", "emit1")[0].failure)


def test_a_task_may_be_mapped_over_1024_items(windward, admin):
    def instances():
        return admin.get("dags/mapped/dagRuns/one/taskInstances/each0/listMapped", limit=1)["total_entries"]

    admin.post("dags/mapped/dagRuns", {"dag_run_id": "one"})
    windward.wait(lambda: instances() == 1024 and windward.tasks("mapped")["items1"].ended_at)

    failure = str(windward.attempts("mapped", "items1")[0].failure)
    assert "1,025 items, and [core] max_map_length is 1024. Return batches, or raise that limit" in failure


def test_a_line_with_no_end_is_split_at_64_kib_and_read_a_mib_at_a_time(windward, admin, finish):
    page = admin.get(f"{finish('endless')}/line/logs/1")
    lines = [line.partition(" ")[2] for line in windward.log("endless", "line").splitlines()]

    assert max(map(len, lines)) == 64 << 10
    assert sum(line.count("x") for line in lines if line.startswith("xx")) == 48 * MIB
    assert MIB - (65 << 10) < int(page["continuation_token"]) <= MIB
