"""A loop on a real server, through the API, the pages and the command line."""

import re

import pytest

from windward.model.loops import Position

from support.html_pages import page_text

LOOP = """
from airflow.sdk import LoopDecision, task_group
from airflow.sdk.log import mask_secret

with DAG("looped"):
    @task
    def items(*, loop, task_state_store):
        print("iteration", loop.index, "state", task_state_store.get("seen"))
        task_state_store.set("seen", True)
        return list(range(loop.index))

    @task
    def each(item, *, loop, ti, params):
        if (loop.index, item, ti.try_number) == (2, 1, 1) and params.get("fail"):
            raise ValueError("second item")
        ti.xcom_push("count", ti.expanded_ti_count)
        return [loop.index, item]

    def enough(loop, ti):
        mask_secret("hunter2hunter2")
        return LoopDecision(loop.index >= (3 if ti.try_number == 1 else 2), f"<b>{loop.index}</b> hunter2hunter2")

    @task_group
    def body():
        each.expand(item=items())

    @task
    def after(ti):
        mask_secret("hunter2hunter2")
        ti.update_dagrun_note("결과 hunter2hunter2")
        ti.update_dagrun_note(None)
        ti.xcom_push("counts", ti.xcom_pull("body.each", key="count"))
        return ti.xcom_pull("body.items")

    body.loop(max_iterations=5, until=enough) >> after()
"""
FILES = {"looped.py": LOOP}


def instances(admin, run, task_id):
    return admin.get(f"{run}/taskInstances", task_id=task_id)["task_instances"]


def result(admin, run, task_id, **query):
    return admin.get(f"{run}/taskInstances/{task_id}/xcomEntries/return_value", **query)["value"]


def wait_for_success(windward, admin, run):
    windward.wait(lambda: admin.get(run)["state"] == "success")


@pytest.fixture(scope="module")
def run(finish):
    return finish("looped", "whole")


def test_the_api_gives_each_instance_its_iteration(admin, run):
    listed = instances(admin, run, "body.each")

    positions = [(found["loop_iteration"]["iteration"], found["map_index"]) for found in listed]
    assert positions == [(1, 0), (2, 0), (2, 1), (3, 0), (3, 1), (3, 2)]
    assert result(admin, run, "body.each", map_index=listed[2]["instance_index"]) == [2, 1]
    assert result(admin, run, "body.each", map_index=1) == [3, 1]
    assert admin.get(f"{run}/taskInstances/body.items")["loop_iteration"] == {"loop_id": "body", "iteration": 3}
    assert admin.get(f"{run}/taskInstances/after")["in_loop"] is False


def test_a_mapped_task_counts_the_instances_of_its_own_iteration(admin, run):
    assert admin.get(f"{run}/taskInstances/after/xcomEntries/counts")["value"] == [1, 2, 2, 3, 3, 3]


def test_a_task_sets_the_note_of_its_run_without_secrets(admin, run):
    assert admin.get(run)["note"] == "결과 ***"


def test_a_gate_shows_its_reason_without_secrets(admin, run):
    assert [gate["reason"] for gate in instances(admin, run, "body.enough")][1:] == [
        "it started the next iteration: <b>2</b> ***",
        "it ended the loop: <b>3</b> ***",
    ]


def test_the_pages_name_an_instance_by_its_iteration(admin, run):
    def page(tab, **query):
        return admin.send("GET", f"/dags/looped/{tab}", params={"run": "whole", **query})

    assert "body.each#2[1]" in page_text(page("grid", task="body.each", iteration=2, map=1))
    assert "&lt;b&gt;2&lt;/b&gt;" in page("grid", task="body.enough", iteration=2).text
    assert "loop ≤ 5" in page_text(page("graph"))
    assert re.findall(r'class="iteration[^>]*>#(\d)', page("grid", task="body.each").text) == ["1", "2", "3"]


def test_the_gantt_chart_follows_the_loop_through_its_gates(admin, run):
    html = admin.send("GET", "/dags/looped/gantt", params={"run": "whole"})

    names = list(dict.fromkeys(re.findall(r"body\.(?:items|enough)#\d", page_text(html))))
    assert names == [f"body.{name}#{number}" for number in (1, 2, 3) for name in ("items", "enough")]
    assert html.text.count('aria-label="Critical path"') == 10


@pytest.mark.parametrize(("iteration", "warns"), [(2, True), (3, False)])
def test_a_re_run_says_if_it_removes_iterations(admin, run, iteration, warns):
    query = {"dag": "looped", "run": "whole", "task": "body.items", "map": Position(iteration).stored_index}

    assert ("A loop restarts" in admin.send("GET", "/rerun", params={**query, "scope": "all"}).text) is warns


def test_a_failed_iteration_is_explained_and_resumed(windward, admin, finish):
    run = finish("looped", "fails", fail=True)

    explained = windward.run("why", "looped", "fails").stdout
    assert "body.each#2[1]" in explained
    assert "--iteration 2 --map-index 1" in explained
    log = windward.run("tasks", "logs", "looped", "body.items", "fails", "--iteration", "1").stdout
    assert "iteration 1 state None" in log

    admin.post("dags/looped/clearTaskInstances", {"dag_run_id": "fails", "only_failed": True, "dry_run": False})
    wait_for_success(windward, admin, run)

    assert [found["try_number"] for found in instances(admin, run, "body.each")] == [1, 1, 2, 1, 1, 1]


def test_a_clear_of_a_gate_removes_the_later_iterations_with_their_values(windward, admin, finish):
    run = finish("looped", "cleared")

    windward.run("tasks", "clear", "looped", "--run", "cleared", "-T", "body.enough", "--iteration", "1", "-d", "-y")
    wait_for_success(windward, admin, run)

    assert [gate["state"] for gate in instances(admin, run, "body.enough")] == ["success", "success", "removed"]
    assert result(admin, run, "after") == [[0], [0, 1]]
    assert "iteration 2 state None" in windward.run("tasks", "logs", "looped", "body.items", "cleared").stdout
