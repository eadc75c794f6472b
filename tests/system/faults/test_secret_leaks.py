"""A secret on its way through tasks, and wherever its text is cut."""

import pytest

from support.instance import WindwardInstance
from support.web_client import WebClient, create_user

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("secret_leaks")]

SECRET = "QZJX-open-sesame-WVKY"
#: Each is where some text is cut: a label, a reason, a preview, the console, a field, a large XCom's start, a line.
CUTS = (250, 300, 1000, 2000, 4096, 16 << 10, 64 << 10)
DAGS = f"""
def across(cut, secret):
    return "." * (cut - 10) + secret + "." * 100

def password():
    return BaseHook.get_connection("db").password

with DAG("passed"):
    @task
    def fetch():
        print("it is", secret := password())
        os.system(f"echo a child says {{secret}} >&2")
        return secret

    @task
    def use(value):
        note("got", value)
        print("I got", value)
        raise ValueError(value)

    use(fetch())

with DAG("cut"):
    @task(map_index_template="{{{{ label }}}}")
    def write(cut, ti):
        from airflow.sdk import get_current_context
        get_current_context()["label"] = text = across(cut, password())
        ti.xcom_push("text", text)
        for at in range(0, len(text), 7 if cut < 500 else 4099):
            os.write(1, text[at : at + (7 if cut < 500 else 4099)].encode())
        raise ValueError(text)

    write.expand(cut=list({CUTS}))
    for cut in (4096, 64 << 10):
        BashOperator(task_id=f"field{{cut}}", bash_command=":" + " " * (cut - 12) + "{{{{ conn.db.password }}}}")
"""


@pytest.fixture(scope="module")
def windward(tmp_path_factory):
    root = tmp_path_factory.mktemp("secrets")
    with WindwardInstance(root, WINDWARD__LOGGING__BASE_LOG_FOLDER=f"local://{root}/remote") as instance:
        (root / "remote").mkdir()
        instance.write_dag("dags.py", DAGS)
        instance.start().wait(lambda: instance.dag("cut"))
        yield instance


@pytest.fixture(scope="module")
def admin(windward):
    admin = WebClient(windward, create_user(windward, "root", "Admin"))
    admin.post("connections", {"connection_id": "db", "conn_type": "generic", "password": SECRET})
    for dag_id in ("passed", "cut"):
        admin.post(f"dags/{dag_id}/dagRuns", {"dag_run_id": "one"})
    for dag_id in ("passed", "cut"):
        windward.wait_for_output(f"failed +{dag_id}  one")
    return admin


def leaking(texts):
    """Either end of it is enough."""
    return [name for name, text in texts.items() if SECRET[:4] in text or SECRET[-4:] in text]


def test_a_password_reaches_the_next_task_and_no_log_object_console_or_response(windward, admin):
    def moved():
        texts = {path: path.read_text() for path in (windward.root / "remote").rglob("*") if path.is_file()}
        return all(any(part in text for text in texts.values()) for part in ("it is ***", "I got ***")) and texts

    tasks = "dags/passed/dagRuns/one/taskInstances"
    shown = windward.wait(moved) | {"console": windward.output}
    shown |= {task_id: admin.send("GET", f"{tasks}/{task_id}/logs/1").text for task_id in ("fetch", "use")}

    assert windward.notes("got") == [SECRET]
    assert admin.get(f"{tasks}/fetch/xcomEntries/return_value")["value"] == "***"
    assert "a child says ***" in shown["fetch"]
    assert "ValueError: ***" in shown["console"]
    assert leaking(shown) == []


def test_no_part_of_a_secret_shows_where_text_is_cut(windward, admin):
    tasks, page = "dags/cut/dagRuns/one/taskInstances", "/dags/cut/grid?run=one&task="
    paths = [tasks, f"{page}field4096&tab=rendered", f"{page}field65536&tab=rendered"]
    for index in range(len(CUTS)):
        paths += [f"{tasks}/write/logs/1?map_index={index}", f"{tasks}/write/xcomEntries/text?map_index={index}"]
        paths += [f"{page}write&map={index}&tab={tab}" for tab in ("xcom", "details")]
    answers = {path: admin.send("GET", path) for path in paths}
    files = {path: path.read_text("utf-8", "replace") for path in windward.home.rglob("*.db*")}

    assert {answer.status_code for answer in answers.values()} == {200}
    assert all("***" in answer.text for path, answer in answers.items() if "/write/" in path)
    assert leaking({path: answer.text for path, answer in answers.items()} | {"console": windward.output}) == []
    assert [path for path, text in files.items() if SECRET[:10] in text or SECRET[-10:] in text] == []


def test_the_audit_log_holds_no_secret_whatever_field_it_came_in(admin):
    admin.post("variables", {"key": f"for-{SECRET}", "value": SECRET, "description": SECRET})
    admin.post("pools", {"name": f"of-{SECRET}", "slots": 1, "description": SECRET})
    admin.patch("dags/passed/dagRuns/one", {"note": SECRET})

    entries = admin.send("GET", "eventLogs").text

    assert all(name in entries for name in ("for-***", "of-***", "set_note", "set_connection"))
    assert leaking({"audit": entries}) == []


@pytest.mark.parametrize("logs", ["home/logs", "local://{}/remote"])
def test_a_task_without_a_server_writes_no_secret_to_any_file(tmp_path, logs):
    body = f"""
        with DAG("alone"):
            @task
            def work():
                fetched = BaseHook.get_connection("db").password
                note("began")
                pass_gate("end")
                print("fetched", fetched, "and never fetched", {SECRET[::-1]!r}[::-1].lower())
                return fetched

            @task
            def fail():
                fetched = BaseHook.get_connection("db").password
                note("began")
                pass_gate("end")
                raise ValueError(fetched)

            work(), fail()
    """
    folder = logs.format(tmp_path) if "://" in logs else str(tmp_path / logs)
    (tmp_path / "remote").mkdir()

    def files():
        paths = [*(tmp_path / "home").rglob("*"), *(tmp_path / "remote").rglob("*")]
        return {path: path.read_text("latin-1") for path in paths if path.is_file()}

    def with_secret(texts):
        return [name for name, text in texts.items() if SECRET.lower() in text.lower()]

    with WindwardInstance(tmp_path, WINDWARD__LOGGING__BASE_LOG_FOLDER=folder) as windward:
        windward.write_dag("alone.py", body)
        windward.run("connections", "add", "db", "--conn-type", "generic", "--conn-password", SECRET)
        windward.start().run("dags", "trigger", "alone")
        windward.wait(lambda: len(windward.notes("began")) == 2)
        windward.run("variables", "set", "later_password", SECRET.lower())
        windward.stop()
        windward.open_gate("end")
        windward.wait(lambda: not windward.processes())
        left = files()
        windward.start().wait_for_runs("alone")

        assert any(path.parent.name == "outbox" for path in left)
        assert with_secret(left | {"console": windward.output}) == []
        assert "fetched *** and never fetched ***" in windward.log("alone", "work")
        assert windward.attempts("alone", "fail")[0].failure.message == "***"
