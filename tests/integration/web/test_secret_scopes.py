"""How far each kind of secret reaches, and for how long."""

import base64
import json
from urllib.parse import quote

import pandas
import polars
import pytest
import yaml

from windward.model.records import TaskKey
from windward.store import xcoms

from support.web_client import WebClient

FILES = {
    "scopes.py": """
from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.providers.standard.triggers.temporal import TimeDeltaTrigger
from airflow.sdk import BaseOperator
from airflow.sdk.log import mask_secret

passed = Asset("passed")

with DAG("on_schedule", schedule="@daily", start_date=datetime(2024, 1, 1), is_paused_upon_creation=True):
    EmptyOperator(task_id="nothing")

with DAG("giver"):
    @task(outlets=[passed])
    def give(dag_run, outlet_events, task_state_store):
        word = dag_run.conf["token"]
        print("given", word)
        outlet_events[passed].extra = {"said": word}
        task_state_store.set("kept", f"said {word}")
        Variable.set("relayed", f"said {word}")
        return f"said {word}"

    TriggerDagRunOperator(task_id="start", trigger_dag_id="taker", conf={"said": give()})

with DAG("taker", schedule=[passed]):
    @task
    def take(dag_run, triggering_asset_events):
        print("taken", dag_run.conf, [each.extra for events in triggering_asset_events.values() for each in events])

    @task
    def read():
        print("read", Variable.get("relayed"))

    take(), read()

with DAG("bystander"):
    BashOperator(task_id="count", bash_command="echo the subtotal is 3")

class Later(BaseOperator):
    def execute(self, context):
        kept = context["ti"].xcom_pull("login", key="api_key")
        self.defer(trigger=TimeDeltaTrigger(timedelta()), method_name="go_on", kwargs={"kept": kept})

    def go_on(self, context, event, kept):
        print("resumed with", kept)

with DAG("named", params={"db_password": "param-s3cret"}):
    @task
    def login(ti, params):
        ti.xcom_push("api_key", "-".join(["key", "s3cret"]))
        print(params)
        return {"user": "ana", "password": "-".join(["field", "s3cret"])}

    @task
    def use(given):
        note("given", json.dumps(given))
        print(given)

    import json
    use(login()) >> Later(task_id="later")

with DAG("weak"):
    @task
    def got():
        mask_secret("m1nted-token")
        password = BaseHook.get_connection("weak").password
        print("got", password, Variable.get("webhook_enabled"), Variable.get("max_tokens"), "m1nted-token")
        return password

    @task
    def handed(password):
        print("handed", password)

    handed(got()) >> BashOperator(task_id="other", bash_command="echo other postgres true 4096 m1nted-token")

with DAG("keyed"):
    @task
    def push(ti):
        for name in ("left", "right"):
            ti.xcom_push(f"for {Secret('k3y-' + name).reveal()}", name)

    from windward import Secret
    push()

with DAG("late_key"):
    @task
    def push(ti):
        ti.xcom_push("for l8", 1)
        ti.xcom_push("-".join(["amqp://me:k3y", "url@broker"]), 2)
        mask_secret("l8")

    push()

with DAG("urls"):
    @task
    def read():
        print("url", Variable.get("warehouse"))
        return "-".join(["amqp://me:xc0m", "pass@broker"])

    read()

with DAG("short"):
    @task
    def got():
        password = BaseHook.get_connection("short").password
        print("got", password, f"mysql -p{password}", "unique7zone")
        return password

    @task
    def handed(password):
        print("handed", password)

    handed(got()) >> BashOperator(task_id="other", bash_command="echo other e7z")

with DAG("tokens"):
    @task
    def mint():
        for number in range(300):
            mask_secret(f"token-{number:04}")
        print("minted token-0000 token-0299")

    mint() >> BashOperator(task_id="later", bash_command="echo later token-0000 token-0299")
"""
}


def in_the_clear(windward, text):
    files = [windward.root / "server.log", *filter(lambda path: path.is_file(), windward.home.rglob("*"))]
    return [path for path in files if text in path.read_text("utf-8", "replace")]


def test_the_secret_of_a_conf_follows_its_run_and_no_other(windward, admin, finish):
    run = finish("giver", "one", token="subtotal")
    takers = windward.wait_for_runs("taker", 2)

    assert [each.state for each in takers] == ["success", "success"]
    assert all("***" in windward.log("taker", "take", each.run_id) for each in takers)
    assert admin.get(f"{run}/taskInstances/give/xcomEntries/return_value")["value"] == "said ***"
    assert admin.get("variables/relayed")["value"] == "said ***"
    assert "subtotal" not in json.dumps([admin.get("dags/taker/dagRuns"), admin.get("assets/events")])
    assert in_the_clear(windward, "said subtotal") == in_the_clear(windward, "given subtotal") == []
    assert admin.patch(run, {"note": "subtotal"})["note"] == "***"

    other = finish("bystander", "one")
    assert "the subtotal is 3" in windward.log("bystander", "count")
    assert admin.patch(other, {"note": "subtotal"})["note"] == "subtotal"
    assert admin.post("variables", {"key": "column", "value": "subtotal"})["value"] == "subtotal"


def test_what_has_a_sensitive_name_in_an_xcom_or_a_param_is_secret(windward, finish):
    finish("named", "one")

    assert json.loads(windward.notes("given")[-1])["password"] == "field-s3cret"
    assert "resumed with ***" in windward.log("named", "later")
    assert "{'db_password': '***'}" in windward.log("named", "login")
    assert in_the_clear(windward, "key-s3cret") == in_the_clear(windward, "field-s3cret") == []


def test_an_xcom_that_is_sent_back_masked_keeps_its_secret(windward, admin, finish):
    run = finish("named", "edited")
    path = f"{run}/taskInstances/login/xcomEntries/return_value"

    admin.patch(path, {"value": {"renamed": "***"}}, status=400)
    admin.patch(path, {"value": admin.get(path)["value"] | {"user": "bo"}})
    again = {"dag_run_id": "edited", "task_ids": ["use"], "only_failed": False, "dry_run": False}
    admin.post("dags/named/clearTaskInstances", again)

    windward.wait(lambda: "bo" in windward.notes("given")[-1])
    assert json.loads(windward.notes("given")[-1]) == {"user": "bo", "password": "field-s3cret"}


def test_a_number_can_be_a_secret(windward, admin, finish):
    run = finish("bystander", "number", password=73519246)
    shown = admin.post("variables", {"key": "door", "value": {"password": 86420135, "floor": 3}})

    assert admin.get(run)["conf"] == {"password": "***"}
    assert json.loads(shown["value"]) == {"password": "***", "floor": 3}
    assert in_the_clear(windward, "73519246") == []
    admin.patch("variables/door", {"key": "door", "value": shown["value"].replace("3", "4")})
    assert json.loads(windward.run("variables", "get", "door").stdout) == {"password": 86420135, "floor": 4}


def test_a_password_is_masked_in_every_field_that_repeats_it(windward, admin):
    fields = {"host": "https://u:pw@h/", "login": "rep3ated", "schema": "rep3ated", "password": "rep3ated"}
    extra = json.dumps({"pwd": "other", "proxy": "http://me:pr0xy-pass@proxy"})
    shown = admin.post("connections", {"connection_id": "twice", "conn_type": "http", "extra": extra, **fields})
    pool = admin.post("pools", {"name": "told", "slots": 1, "description": "use rep3ated"})

    assert [shown[name] for name in fields] == ["https://u:***@h/", "***", "***", "***"]
    assert json.loads(shown["extra"]) == {"pwd": "***", "proxy": "http://me:***@proxy"}
    assert pool["description"] == "use ***"
    assert in_the_clear(windward, "rep3ated") == []
    admin.patch("connections/twice", shown)
    assert fields.items() <= windward.rows("connections", "get", "twice", "--show-values")[0].items()
    assert not {"rep3ated", fields["host"]} & set(windward.rows("connections", "get", "twice")[0].values())


def test_a_note_with_a_secret_is_shown_masked_and_stored_whole(windward, admin, finish):
    run = finish("bystander", "noted", password="n0te-s3cret")
    text = "log in with n0te-s3cret"

    for path in (run, f"{run}/taskInstances/count"):
        admin.patch(path, {"note": text})
        admin.patch(path, {"note": "log in with ***"})
        admin.patch(path, {"note": "now log in with ***"}, status=400)
        assert admin.get(path)["note"] == "log in with ***"

    assert next(stored.note for stored in windward.runs("bystander") if stored.run_id == "noted") == text
    assert in_the_clear(windward, "n0te-s3cret") == []


def test_a_common_secret_is_masked_only_in_a_task_that_got_it_and_a_setting_nowhere(windward, admin, finish):
    admin.post(
        "connections", {"connection_id": "weak", "conn_type": "generic", "login": "postgres", "password": "postgres"}
    )
    settings = {"webhook_enabled": "true", "max_tokens": "4096", "engine": "postgres"}
    for key, value in settings.items():
        admin.post("variables", {"key": key, "value": value})

    run = finish("weak", "one")

    assert "got *** true 4096 ***" in windward.log("weak", "got")
    assert "handed ***" in windward.log("weak", "handed")
    assert "other postgres true 4096 ***" in windward.log("weak", "other")
    assert admin.get(f"{run}/taskInstances/got/xcomEntries/return_value")["value"] == "***"
    assert {key: admin.get(f"variables/{key}")["value"] for key in settings} == settings
    assert admin.get("connections/weak")["login"] == "postgres"


def test_a_secret_in_an_xcoms_key_is_masked_and_the_masked_key_finds_the_xcom(windward, admin, finish):
    entries = finish("keyed", "one") + "/taskInstances/push/xcomEntries"
    keys = [entry["key"] for entry in admin.get(entries)["xcom_entries"]]
    left, right = (f"{entries}/{quote(key)}" for key in keys)
    page = admin.send("GET", "/dags/keyed/grid?run=one&task=push&tab=xcom").text
    download = admin.send("GET", f"/dags/keyed/xcom?run=one&task=push&key={quote(keys[1])}")

    assert [key[:8] for key in keys] == ["for ***~", "for ***~"]
    assert [admin.get(path)["value"] for path in (left, right)] == ["left", "right"]
    assert (keys[0] in page, "k3y" in page) == (True, False)
    assert admin.get(f"{entries}?xcom_key_pattern=k3y&limit=0")["total_entries"] == 0
    assert (download.text, "k3y" in download.headers["content-disposition"]) == ('"right"', False)

    assert "k3y" not in admin.post(entries, {"key": keys[0], "value": 1}, status=409)["detail"]
    assert admin.patch(left, {"value": "new"})["key"] == keys[0]
    admin.call("DELETE", right)
    assert [entry["key"] for entry in admin.get(entries)["xcom_entries"]] == keys[:1]
    assert "k3y" not in json.dumps(admin.get("eventLogs"))


def test_a_key_keeps_a_secret_that_was_masked_after_the_push_or_is_in_a_url(admin, finish):
    entries = finish("late_key", "one") + "/taskInstances/push/xcomEntries"
    keys = [entry["key"] for entry in admin.get(entries)["xcom_entries"]]

    assert [key.partition("~")[0] for key in keys] == ["amqp://me:***@broker", "for ***"]
    assert admin.get(f"{entries}/{quote(keys[1])}")["value"] == 1
    assert admin.get(entries, xcom_key_pattern="k3y")["total_entries"] == 0


def test_a_key_from_an_earlier_release_is_masked_if_another_xcom_has_its_secret(windward, admin, finish):
    entries = finish("bystander", "old_keys") + "/taskInstances/count/xcomEntries"
    run = next(run for run in windward.runs("bystander") if run.run_id == "old_keys")
    with windward.store.write() as tx:
        task = TaskKey(run.id, "count", -1)
        xcoms.put(tx, task, "for 0ld", b"1", 1, run.queued_at)
        xcoms.put(tx, task, "login", b'"0ld"', 2, run.queued_at, ["0ld"])

    assert admin.get(entries)["xcom_entries"][0]["key"].startswith("for ***~")


def test_the_password_of_a_url_is_a_secret_under_any_name(windward, admin, finish):
    url = "postgres://me:url%2Fpa55@db/shop"
    shown = admin.post("variables", {"key": "warehouse", "value": url})
    weak = admin.post("variables", {"key": "local", "value": "postgres://postgres:postgres@db"})
    run = finish("urls", "one", source="ftp://me:c0nf-pass@host")
    admin.patch("variables/warehouse", {"key": "warehouse", "value": shown["value"]})

    assert (shown["value"], weak["value"]) == ("postgres://me:***@db/shop", "postgres://postgres:***@db")
    assert windward.run("variables", "get", "warehouse").stdout.strip() == url
    assert "url postgres://me:***@db/shop" in windward.log("urls", "read")
    assert admin.get(run)["conf"] == {"source": "ftp://me:***@host"}
    assert admin.get(f"{run}/taskInstances/read/xcomEntries/return_value")["value"] == "amqp://me:***@broker"
    assert [path for text in ("pa55", "c0nf-pass", "xc0m-pass") for path in in_the_clear(windward, text)] == []


def test_a_short_secret_is_masked_as_a_word_in_the_tasks_that_got_it(windward, admin, finish):
    admin.post("connections", {"connection_id": "short", "conn_type": "generic", "password": "e7z"})

    run = finish("short", "one")

    assert "got *** mysql -p*** unique7zone" in windward.log("short", "got")
    assert "handed ***" in windward.log("short", "handed")
    assert "other e7z" in windward.log("short", "other")
    assert admin.get(f"{run}/taskInstances/got/xcomEntries/return_value")["value"] == "***"


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize("rows", [1, 30_000])
def test_a_compressed_frame_from_an_earlier_release_is_served_unless_it_holds_a_secret(
    windward, admin, finish, library, rows
):
    run_id = f"frames-{library}-{rows}"
    entries = finish("bystander", run_id) + "/taskInstances/count/xcomEntries"
    admin.post("variables", {"key": f"{run_id}_password", "value": "fr4me-pass"})
    [run] = [run for run in windward.runs("bystander") if run.run_id == run_id]
    encoded, pages = {}, {}
    for key, note in (("with", "fr4me-pass" * 2), ("without", "nothing to hide")):
        with windward.store.write() as tx:
            columns = {"note": [note] * rows, "n": [number**3 for number in range(rows)]}
            if library == "pandas":
                data, details = pandas.DataFrame(columns).to_parquet(compression="gzip"), {}
            else:
                data = polars.DataFrame(columns).write_ipc(None, compression="lz4").getvalue()
                details = {"polars": "frame"}
            encoded[key] = base64.b64encode(data).decode()
            stored = json.dumps({"__type__": "dataframe", "value": encoded[key], **details}, separators=",:").encode()
            xcoms.put(tx, TaskKey(run.id, "count", -1), key, stored, len(encoded), run.queued_at)
        pages[key] = admin.send("GET", f"/dags/bystander/grid?run={run_id}&task=count&tab=xcom").text

    assert [admin.get(f"{entries}/{key}")["value"] for key in ("with", "without")] == ["***", encoded["without"]]
    assert (pages["with"].count("dataframe<"), encoded["with"][:8] in pages["with"]) == (1, False)


def test_a_task_keeps_its_own_tokens_and_the_server_only_the_latest(windward, finish):
    finish("tokens", "one")

    assert "minted *** ***" in windward.log("tokens", "mint")
    assert "later token-0000 ***" in windward.log("tokens", "later")


# These restart the server, so they come last: after that, this process's own connection to SQLite is stale.
def test_a_value_keeps_its_secret_after_the_password_changes_and_the_server_restarts(windward, admin, finish):
    connection, dsn = {"connection_id": "db", "conn_type": "generic"}, {"dsn": "db://0ld-pass"}
    admin.post("connections", connection | {"password": "0ld-pass"})
    run = finish("bystander", "old", **dsn)
    admin.post("variables", {"key": "dsn", "value": dsn})
    [asset] = admin.get("assets", name_pattern="refunds")["assets"]
    admin.post("assets/events", {"asset_id": asset["id"], "extra": dsn})
    admin.patch("connections/db", connection | {"password": "n3w-pass"})

    windward.stop()
    admin.base = WebClient(windward.start()).base
    admin.patch("variables/dsn", {"key": "dsn", "value": {"dsn": "db://***", "more": 1}})

    assert admin.get(run)["conf"] == {"dsn": "db://***"}
    assert json.loads(admin.get("variables/dsn")["value"]) == {"dsn": "db://***", "more": 1}
    assert admin.get("assets/events", asset_id=asset["id"])["asset_events"][0]["extra"] == {"dsn": "db://***"}


def test_a_description_with_a_secret_is_shown_masked_and_stored_whole(windward, admin):
    text = "first line\nuse descr1bed-pass"
    connection = {"connection_id": "described", "conn_type": "generic", "password": "descr1bed-pass"}
    admin.post("connections", connection)
    admin.post("variables", {"key": "described", "value": "plain", "description": text})
    admin.post("pools", {"name": "described", "slots": 1, "description": text})
    admin.call("DELETE", "connections/described")
    windward.stop()
    admin.base = WebClient(windward.start()).base

    variable, pool = admin.get("variables/described"), admin.get("pools/described")
    admin.patch("variables/described", {"key": "described", "value": "new", "description": variable["description"]})
    admin.patch("pools/described", {"slots": 2, "description": pool["description"]})

    assert variable["description"] == pool["description"] == "first line\nuse ***"
    assert windward.rows("pools", "get", "described")[0]["description"] == "first line\nuse ***"
    assert "descr1bed" not in admin.send("GET", "/admin/variables/export").text
    assert in_the_clear(windward, "descr1bed") == []
    for kind in ("variables", "pools"):
        windward.run(kind, "export", str(windward.root / "export.yaml"))
        assert yaml.safe_load((windward.root / "export.yaml").read_text())["described"]["description"] == text


def test_a_dag_whose_id_is_a_secret_can_still_be_picked_in_a_form(admin):
    admin.post("variables", {"key": "odd_password", "value": "on_schedule"})

    page = admin.send("GET", "/backfills").text

    assert '<option value="on_schedule">***</option>' in page
