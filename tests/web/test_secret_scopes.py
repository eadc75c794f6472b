"""How far each kind of secret reaches, and for how long."""

import json

from callers import Caller

FILES = {
    "scopes.py": """
from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.providers.standard.triggers.temporal import TimeDeltaTrigger
from airflow.sdk import BaseOperator

passed = Asset("passed")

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


def test_a_value_keeps_its_secret_after_the_password_changes_and_the_server_restarts(windward, admin, finish):
    connection, dsn = {"connection_id": "db", "conn_type": "generic"}, {"dsn": "db://0ld-pass"}
    admin.post("connections", connection | {"password": "0ld-pass"})
    run = finish("bystander", "old", **dsn)
    admin.post("variables", {"key": "dsn", "value": dsn})
    [asset] = admin.get("assets", name_pattern="refunds")["assets"]
    admin.post("assets/events", {"asset_id": asset["id"], "extra": dsn})
    admin.patch("connections/db", connection | {"password": "n3w-pass"})

    windward.stop()
    admin.base = Caller(windward.start()).base
    admin.patch("variables/dsn", {"key": "dsn", "value": {"dsn": "db://***", "more": 1}})

    assert admin.get(run)["conf"] == {"dsn": "db://***"}
    assert json.loads(admin.get("variables/dsn")["value"]) == {"dsn": "db://***", "more": 1}
    assert admin.get("assets/events", asset_id=asset["id"])["asset_events"][0]["extra"] == {"dsn": "db://***"}
