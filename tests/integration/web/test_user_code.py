"""The requests that run users' code: the preview of a task's templates, and testing a connection."""

import html

import pytest
from cryptography.fernet import Fernet

SETTINGS = {
    "WINDWARD__CORE__FERNET_KEY": Fernet.generate_key().decode(),
    "WINDWARD__CORE__TEST_CONNECTION": "Enabled",
}
FILES = {
    "previewed.py": """
note("keys", [name for name in os.environ if "FERNET_KEY" in name or "SQL_ALCHEMY_CONN" in name])

def meddle(ti):
    Variable.set("meddled", "yes")
    ti.xcom_push("meddled", "yes")
    return "meddled"

with DAG("previewed", user_defined_macros={"meddle": meddle, "leave": os._exit}):
    @task
    def first():
        return ["apple", "pear"]

    commands = {
        "plain": "echo {{ run_id }} {{ ti.xcom_pull('first')[1] }} {{ conn.weak.password }}",
        "writes": "echo {{ meddle(ti) }} {{ scratch }}",
        "fails": "echo {{ no_such_name }}",
        "exits": "echo {{ leave(3) }}",
    }
    never = {"trigger_rule": "all_failed"}
    first() >> [
        *(BashOperator(task_id=name, bash_command=command, **never) for name, command in commands.items()),
        BashOperator.partial(task_id="mapped", **never).expand(bash_command=["echo {{ 6 * 7 }}", "echo second"]),
    ]
"""
}


@pytest.fixture(scope="module")
def preview(admin, finish):
    admin.post("connections", {"connection_id": "weak", "conn_type": "generic", "password": "orange"})
    finish("previewed", "one")
    return lambda task_id: html.unescape(
        admin.send("GET", f"/dags/previewed/grid?run=one&task={task_id}&tab=rendered").text
    )


def test_a_preview_runs_the_file_without_the_keys_of_the_server(windward, preview):
    before = len(windward.notes("keys"))

    assert "echo one pear ***" in preview("plain")
    assert len(windward.notes("keys")) > before
    assert set(windward.notes("keys")) == {"[]"}


def test_a_preview_changes_nothing(admin, preview):
    assert "echo meddled /" in preview("writes")

    admin.get("variables/meddled", status=404)
    assert admin.get("dags/previewed/dagRuns/one/taskInstances/writes/xcomEntries")["total_entries"] == 0


@pytest.mark.parametrize(
    ("task_id", "texts"),
    [
        ("mapped", ["echo 42"]),
        ("fails", ["The preview failed", "'no_such_name' is undefined", "echo {{ no_such_name }}"]),
        ("exits", ["The preview failed", "exited with status 3"]),
    ],
)
def test_a_preview_shows_its_result_or_why_it_has_none(preview, task_id, texts):
    page = preview(task_id)

    assert [text for text in texts if text not in page] == []


def test_a_connection_is_tested_without_being_stored(admin, tmp_path):
    def tested(**fields):
        return admin.post("connections/test", {"connection_id": "new", **fields})

    assert tested(conn_type="sqlite", host=str(tmp_path / "a.db"))["status"] is True
    refused = tested(conn_type="orange", password="orange")
    assert (refused["status"], "***" in refused["message"], "orange" in refused["message"]) == (False, True, False)
    admin.get("connections/new", status=404)
