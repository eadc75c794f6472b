import json

import pytest

from windward.store import variables_and_connections
from windward.store.db.database import Store
from windward.web.app import ROUTERS

SECRET = "pa55-w0rd-비밀"
FILES = {
    "leaky.py": """
with DAG("leaky"):
    @task
    def fetch():
        return {"dsn": "db://me:" + BaseHook.get_connection("db").password}

    @task
    def use(value):
        note("length", len(value["dsn"]))
        print(value)
        raise ValueError(value["dsn"])

    use(fetch())
    command = "echo {{ conn.db.password }} {{ dag_run.conf.api_key }} {{ ti.xcom_pull('fetch') }}"
    BashOperator(task_id="echo", bash_command=command).set_downstream(
        BashOperator(task_id="never", bash_command=command, trigger_rule="all_failed")
    )
"""
}
SETTINGS = {"WINDWARD__API__EXPOSE_CONFIG": "True", "WINDWARD__SMTP__SMTP_PASSWORD": "mail-s3cret"}


@pytest.fixture(scope="module")
def run(admin, finish):
    extra = json.dumps({"region": "eu", "token": "extra-s3cret"})
    admin.post("connections", {"connection_id": "db", "conn_type": "generic", "password": SECRET, "extra": extra})
    admin.post("variables", {"key": "slack_token", "value": "variable-s3cret"})
    return finish("leaky", "one", api_key="conf-s3cret")


def leaks(text):
    return "s3cret" in text or "pa55-w0rd" in text


def test_a_secret_reaches_the_next_task_but_no_response(windward, admin, run):
    names = {"dag_id": "leaky", "dag_run_id": "one", "connection_id:path": "db", "variable_key:path": "slack_token"}
    names |= {"xcom_key:path": "return_value", "try_number": "1", "task_try_number": "1"}
    answers = []
    for task_id in ("fetch", "use", "echo"):
        for path in (route.path for router in ROUTERS for route in router.routes if "GET" in route.methods):
            if path == "/events":
                continue
            for name, value in (names | {"task_id": task_id}).items():
                path = path.replace(f"{{{name}}}", value)
            answers.append(admin.send("GET", path).text)

        for tab in ("logs", "rendered", "xcom", "details"):
            answers.append(admin.send("GET", f"/dags/leaky/grid?run=one&task={task_id}&tab={tab}").text)
    for page in ("grid?run=one", "log?run=one&task=use", "xcom?run=one&task=fetch&key=return_value"):
        answers.append(admin.send("GET", f"/dags/leaky/{page}").text)
    for page in ("connections/edit?id=db", "variables/edit?id=slack_token"):
        answers.append(admin.send("GET", f"/admin/{page}").text)

    assert windward.notes("length") == [str(len(f"db://me:{SECRET}"))]
    assert sum("db://me:***" in text for text in answers) >= 4
    assert list(filter(leaks, answers)) == []


def test_a_secret_is_in_the_clear_in_no_file_of_the_home(windward, run):
    files = [windward.root / "server.log", *filter(lambda path: path.is_file(), windward.home.rglob("*"))]

    assert len(files) > 5
    assert [path for path in files if leaks(path.read_text("utf-8", "replace"))] == []


def test_what_is_sent_back_masked_keeps_its_value(windward, admin, run):
    shown = admin.get("connections/db")
    assert (shown["password"], json.loads(shown["extra"])) == ("***", {"region": "eu", "token": "***"})

    admin.patch("connections/db", shown | {"extra": shown["extra"].replace("eu", "us")})

    [real] = windward.rows("connections", "get", "db", "--show-values")
    assert (real["password"], json.loads(real["extra"])) == (SECRET, {"region": "us", "token": "extra-s3cret"})


def test_the_preview_of_a_task_that_never_ran_is_masked(admin, run):
    page = admin.send("GET", "/dags/leaky/grid?run=one&task=never&tab=rendered").text

    assert ("This is a preview" in page, "echo *** *** " in page, "db://me:***" in page, leaks(page)) == (
        True,
        True,
        True,
        False,
    )


def test_a_bulk_overwrite_with_what_was_read_keeps_the_secrets(windward, admin, run):
    for path, entity in (
        ("connections", admin.get("connections/db")),
        ("variables", {"key": "slack_token", "value": "***"}),
    ):
        action = {"action": "create", "action_on_existence": "overwrite", "entities": [entity]}
        assert admin.patch(path, {"actions": [action]})["create"]["errors"] == []

    with Store.open(windward.settings) as store, store.read() as tx:
        assert variables_and_connections.get_connection(tx, "db").password == SECRET
        assert variables_and_connections.get_variable(tx, "slack_token") == "variable-s3cret"
