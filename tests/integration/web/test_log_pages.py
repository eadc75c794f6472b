"""A task's log in its panel, as it is written and afterwards, whether it is kept in a file or in the database."""

import html
import re

import pytest

from support.instance import WindwardInstance
from support.web_client import WebClient, create_user

DAG = r"""
import logging
from airflow.sdk.log import mask_secret

with DAG("talk"):
    @task
    def work():
        mask_secret("hunter-2-secret")
        print("\x1b[1mÉtape\x1b[0m une")
        try:
            {}["total"]
        except KeyError:
            logging.exception("no total\nin the row")
        print("going on")
        mask_secret("ab\ncd\nef")
        print("4%", end="")
        logging.error("no key\nab\ncd\nef\nin the file")
        print("going on")
        print("\r10%\r40% as hunter-", end="", flush=True)
        pass_gate("work")
        print("2-secret, done")
        print("90%", end="", flush=True)
        raise ValueError("first line\nsecond line")

    work()
    wait = "until [ -e $SIGNALS/work.open ]; do sleep 0.05; done"
    BashOperator(task_id="shell", bash_command=f"printf copying...; {wait}")
"""


def lines_in(answer):
    assert answer.ok, answer.text
    return [
        html.unescape(text) for text in re.findall(r'<div class="line[^>]*><a .*?</a><span>(.*?)</span>', answer.text)
    ]


@pytest.mark.parametrize("place", ["file", "database"])
def test_progress_shows_at_once_and_search_and_the_level_filter_miss_nothing(tmp_path, place):
    # With a URL, a log is in the database until its task has ended.
    folder = f"local://{tmp_path}/remote" if place == "database" else str(tmp_path / "logs")
    with WindwardInstance(tmp_path, WINDWARD__LOGGING__BASE_LOG_FOLDER=folder) as windward:
        windward.write_dag("talk.py", DAG)
        windward.start().wait(lambda: windward.dag("talk"))
        admin = WebClient(windward, create_user(windward, "root", "Admin"))
        admin.post("dags/talk/dagRuns", {"dag_run_id": "one"})

        def panel(task="work", **query):
            return admin.send("GET", "/dags/talk/grid", params={"run": "one", "task": task, **query})

        def log(**query):
            return admin.send("GET", "/dags/talk/log", params={"run": "one", "task": "work", **query})

        windward.wait(lambda: lines_in(panel())[-2:] == ["10%", "40% as "], "for the progress")
        windward.wait(lambda: lines_in(panel("shell"))[-1:] == ["copying..."], "for the command's progress")
        end = re.search(r'data-end="(\d+)"', panel().text)[1]
        so_far = admin.get("dags/talk/dagRuns/one/taskInstances/work/logs/1")
        assert lines_in(log(after=end)) == ["40% as "]
        assert log().text.endswith("40% as \n")
        assert so_far["content"][-1]["event"] == "40% as "

        windward.open_gate("work")
        windward.wait_for_runs("talk")

        rest = admin.get("dags/talk/dagRuns/one/taskInstances/work/logs/1", token=so_far["continuation_token"])
        assert rest["content"][0]["event"] == "***, done"
        assert lines_in(log(after=end))[0] == "40% as ***, done"
        assert "hunter" not in windward.log("talk", "work")
        assert lines_in(panel(find="étape UNE")) == ["Étape une"]
        assert lines_in(panel(find="%")) == ["4%", "10%", "40% as ***, done", "90%"]
        errors = lines_in(panel(level="error"))
        assert [line for line in errors if not line.lstrip("\t").startswith(" ")] == [
            "ERROR - no total",
            "\tin the row",
            "\tTraceback (most recent call last):",
            "\tKeyError: 'total'",
            "ERROR - no key",
            "\t***",
            "\tin the file",
            "Failed: ValueError: first line",
            "second line",
        ]
        assert sum(line.lstrip("\t").startswith("  File ") for line in errors) == 2
        assert any((tmp_path / "logs").rglob("*.log")) == (place == "file")
