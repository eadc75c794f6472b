"""A DAG's tabs and its task panel show what a run really did, also after the DAG's file has changed."""

import html
import re
from datetime import UTC, datetime

import pytest

from windward.model.plans import Selection
from windward.model.reasons import Reason, ReasonCode
from windward.model.states import TaskState
from windward.protocol.commands import ClearTaskInstances, MarkTaskInstances, PruneRuns
from windward.queries import lookups
from windward.store.db.schema import task_instance

from support.html_pages import page_text

EDITED = """
with DAG({dag_id!r}):
    first = BashOperator(task_id="first", bash_command="true")
    second = BashOperator(task_id={second!r}, bash_command={command!r})
    last = BashOperator(task_id="last", bash_command="true")
    {edges}
"""
BEFORE = {"second": "old_name", "command": "false", "edges": "first >> second >> last"}
AFTER = {"second": "new_name", "command": "true", "edges": "second >> [first, last]; first >> last"}
REMAPPED = """
with DAG("remapped"):
    BashOperator(task_id="other", bash_command="true")
    BashOperator{work}
"""
FILES = {
    **{f"{dag_id}.py": EDITED.format(dag_id=dag_id, **BEFORE) for dag_id in ("renamed", "marked", "cleared")},
    "resumed.py": EDITED.format(dag_id="resumed", **BEFORE),
    "wide.py": """
from airflow.exceptions import AirflowSkipException
from airflow.sdk import TaskGroup

with DAG("wide", tags=[f"tag{n}" for n in range(10)]):
    @task(retries=1, retry_delay=timedelta(milliseconds=200))
    def part(n, ti):
        if n == 2 or (n == 1 and ti.try_number == 1):
            raise ValueError(n)

    @task
    def push(ti):
        for n in range(101):
            ti.xcom_push(f"key_{n}", n)
        return "the result"

    with TaskGroup("group"):
        part.expand(n=[0, 1, 2])
    push()

with DAG("flaky"):
    @task(retries=1, retry_delay=timedelta(milliseconds=100))
    def work(ti):
        raise AirflowSkipException() if ti.try_number == 4 else ValueError()

    work()

with DAG("active"):
    task(lambda: pass_gate("active"), task_id="busy")()
    BashOperator(task_id="bad", bash_command="false") >> BashOperator(task_id="after", bash_command="true")

with DAG("erratic"):
    @task
    def fail(run_id):
        raise type(run_id, (Exception,), {})()

    fail()

with DAG("typo", params={"table": "sales"}):
    BashOperator(task_id="inline", bash_command="echo {{ params.table }}", env={"DAY": "{{ params.tabel }}"})
    in_a_file = BashOperator(task_id="in_a_file", bash_command="load.sh")
    in_a_file >> BashOperator(task_id="later", bash_command="{{ nope }}")
""",
    "remapped.py": REMAPPED.format(work='.partial(task_id="work").expand(bash_command=["echo one", "echo two"])'),
    "many.py": """
for n in range(25):
    with DAG(f"feeder_{n}", schedule=Asset("shared")):
        BashOperator(task_id="feed", bash_command="true", pool=f"missing_{n}", outlets=[Asset("fed")])
""",
}


def page(admin, path, **query):
    answer = admin.send("GET", path, params=query)
    assert answer.status_code == 200, answer.text
    return answer


def link(answer, label):
    """The address of the link with that text or that aria-label."""
    found = re.search(rf'<a [^>]*?href="([^"]*)"[^>]*?(?:aria-label="{label}"[^>]*>|>{label}</a>)', answer.text)
    assert found, f"no link {label!r}"
    return html.unescape(found[1])


def boxes(answer):
    """The graph's tasks, each with its state."""
    return dict(re.findall(r'<a id="task%3A(\w+)" class="box [^"]*?s-(\w+)"', answer.text))


def edit(windward, dag_id, **changes):
    count = len(windward.query(lookups.versions_by_dag, [dag_id])[dag_id])
    windward.write_dag(f"{dag_id}.py", EDITED.format(dag_id=dag_id, **changes))
    windward.wait(lambda: len(windward.query(lookups.versions_by_dag, [dag_id])[dag_id]) > count, "for the new version")


def versions_of(admin, path):
    return [version["version_number"] for version in admin.get(path)["dag_versions"]]


@pytest.fixture(scope="module")
def renamed(windward, finish):
    finish("renamed", "one")
    edit(windward, "renamed", **AFTER)


@pytest.fixture(scope="module")
def wide(finish):
    finish("wide", "one")


@pytest.mark.parametrize("query", [{}, {"run": "one"}, {"task": "first"}, {"task": "old_name"}])
def test_the_graph_draws_a_run_with_the_tasks_that_it_had(admin, renamed, query):
    graph = page(admin, "/dags/renamed/graph", **query)

    assert boxes(graph) == {"first": "success", "old_name": "failed", "last": "upstream_failed"}
    assert "The DAG has changed since this run" in page_text(graph)


def test_the_current_graph_is_one_click_away_and_has_no_states_of_a_run(admin, renamed):
    current = page(admin, link(page(admin, "/dags/renamed/graph"), "Show the current graph"))
    new_task = page(admin, "/dags/renamed/graph", task="new_name")

    assert boxes(current) == boxes(new_task) == {"new_name": "none", "first": "none", "last": "none"}


@pytest.mark.parametrize("tab", ["grid", "tree"])
@pytest.mark.parametrize("query", [{}, {"run": "one"}])
def test_the_grid_and_the_tree_have_a_row_for_old_and_new_tasks(admin, renamed, tab, query):
    answer = page(admin, f"/dags/renamed/{tab}", **query)

    assert sorted(re.findall(r'data-task="(\w+)"', answer.text)) == ["first", "last", "new_name", "old_name"]
    assert re.search(r'aria-label="old_name, [^"]*, failed"', answer.text)
    assert "old_name removed" in page_text(answer)


def test_a_run_is_credited_to_the_versions_that_its_attempts_ran(windward, admin, finish):
    path = finish("marked", "one")
    edit(windward, "marked", **BEFORE | {"command": "true # second version"})
    edit(windward, "marked", **BEFORE | {"command": "true # third version"})
    assert versions_of(admin, path) == [1]

    windward.send(
        MarkTaskInstances(Selection(dag_id="marked", run_ids=["one"], tasks=[("old_name", None)]), TaskState.SUCCESS)
    )
    windward.wait(lambda: admin.get(path)["state"] == "success")

    assert versions_of(admin, path) == [1, 3]
    assert "Version v1 v3" in page_text(page(admin, "/dags/marked/grid", run="one"))
    assert "v1 v3" in page_text(page(admin, "/dags/marked/runs"))
    assert "v1 + v3" in page(admin, "/dags/marked/grid").text
    counts = re.findall(r"<b>v(\d)</b>.*?<small>(\d+) run", page(admin, "/dags/marked/code").text)
    assert counts == [("3", "1"), ("2", "0"), ("1", "1")]


def test_every_xcom_can_be_reached_and_the_return_value_comes_first(admin, wide):
    first = page(admin, "/dags/wide/grid", run="one", task="push", tab="xcom")
    second = page(admin, link(first, "Next page"))

    keys = re.findall(r"<code><b>(\w+)</b>", first.text + second.text)
    assert keys == ["return_value", *(f"key_{n}" for n in range(101))]
    assert "1 to 100 of 102" in page_text(first)
    assert "101 to 102 of 102" in page_text(second)


def test_tags_that_do_not_fit_in_the_header_are_counted_and_listed(admin):
    assert "tag9" in page_text(page(admin, link(page(admin, "/dags/wide/grid"), r"\+2")))


def test_the_code_tab_keeps_the_try_and_the_mapped_instance(admin, wide):
    grid = page(admin, "/dags/wide/grid", run="one", task="group.part", map=1, **{"try": 1})
    code = page(admin, link(grid, "Code"))
    back = page(admin, link(code, "Grid"))

    assert "The code that try 1 of group.part[1] ran" in page_text(code)
    assert "ValueError: 1" in page_text(back)


def test_the_code_tab_shows_the_instance_that_the_panel_picked(admin, wide):
    code = page(admin, link(page(admin, "/dags/wide/grid", task="group.part"), "Code"))

    assert "The code that try 2 of group.part[2] ran" in page_text(code)


@pytest.mark.parametrize("name", ["group.part", "group"])
def test_a_cell_of_many_instances_shows_a_failure_and_a_retry(admin, wide, name):
    grid = page(admin, "/dags/wide/grid", flip="group" if name == "group" else "")

    styles, cell = re.search(rf'<a class="([^"]*)"[^>]*aria-label="{name}, (.*?)</a>', grid.text).groups()
    widths = {state: float(width) for state, width in re.findall(r'class="s-(\w+)" x="\S+" width="(\S+)"', cell)}
    assert {"s-failed", "retried"} <= set(styles.split())
    assert widths["failed"] > 3 * widths["success"]


def test_the_panel_marks_the_instance_that_needed_a_retry(admin, wide):
    panel = page(admin, "/dags/wide/grid", task="group.part")

    assert re.findall(r'class="mark s-success retried"[^>]* title="([^"]*)"', panel.text) == ["[1] success on try 2"]


def test_an_instance_that_does_not_exist_is_not_passed_off_as_another(admin, wide):
    assert "This run has no instance 7" in page_text(page(admin, "/dags/wide/grid", task="group.part", map=7))


def test_a_mapped_tasks_panel_stays_with_its_instance_and_acts_on_all(windward, admin, finish):
    finish("wide", "two")
    opened = page(admin, "/dags/wide/grid", run="two", task="group.part")
    address = html.unescape(re.search(r'data-address="([^"]*)"', opened.text)[1])

    windward.send(
        MarkTaskInstances(Selection(dag_id="wide", run_ids=["two"], tasks=[("group.part", 0)]), TaskState.FAILED)
    )

    updated = page(admin, address)
    assert "group.part[2]" in page_text(opened)
    assert "group.part[2]" in page_text(updated)
    assert "map=" not in link(updated, "Mark")
    assert "map=0" in link(page(admin, link(updated, r"\[0\] failed")), "Mark")


def gantt_of(answer):
    """For each row, the titles of its bars that have a length, without that length."""
    rows = re.findall(r'<tr id="row-([^"]*)"(.*?)</tr>', answer.text, re.DOTALL)
    bar = r'<rect class="(?!fold)[^>]* width="(?!0(?:\.0)?%)[^>]*><title>([^:]*):'
    return {name: re.findall(bar, row) for name, row in rows}


def critical_path(answer):
    return re.findall(r'<tr id="row-([^"]*)"(?:(?!</tr>).)*aria-label="Critical path"', answer.text, re.DOTALL)


@pytest.fixture(scope="module")
def cleared(windward, admin, finish):
    """A run whose failed task was renamed and moved to the front before a re-run."""
    path = finish("cleared", "one")
    edit(windward, "cleared", **AFTER)
    windward.send(ClearTaskInstances(Selection(dag_id="cleared", run_ids=["one"], only_failed=True, latest_graph=True)))
    windward.wait(lambda: admin.get(path)["state"] == "success")
    windward.send(PruneRuns(datetime(2000, 1, 1, tzinfo=UTC)))
    return path


def test_the_gantt_measures_each_try_against_the_graph_that_it_ran_on(admin, cleared):
    answer = page(admin, "/dags/cleared/gantt")
    rows = gantt_of(answer)

    assert sorted(rows) == ["first", "last", "new_name", "old_name"]
    assert (rows["old_name"][0], rows["old_name"][-1]) == ("Waiting for dependencies", "Try 1, failed")
    assert "Waiting for dependencies" not in rows["first"] + rows["new_name"]
    assert critical_path(answer) == ["new_name", "last"]


def test_the_logs_of_a_task_stay_in_reach_when_it_stops_or_starts_being_mapped(windward, admin, finish):
    path = finish("remapped", "one")

    def rerun_with(work):
        count = len(windward.query(lookups.versions_by_dag, ["remapped"])["remapped"])
        windward.write_dag("remapped.py", REMAPPED.format(work=work))
        windward.wait(
            lambda: len(windward.query(lookups.versions_by_dag, ["remapped"])["remapped"]) > count,
            "for the new version",
        )
        plan = windward.send(
            ClearTaskInstances(Selection(dag_id="remapped", tasks=[("other", None)], latest_graph=True))
        )
        assert {task.task_id for task in plan.runs[0].tasks} == {"other", "work"}
        windward.wait(lambda: admin.get(path)["state"] == "success")

    def log_behind(label):
        panel = page(admin, "/dags/remapped/grid", run="one", task="work", tab="logs")
        return page_text(page(admin, link(panel, label)))

    rerun_with('(task_id="work", bash_command="echo unmapped")')
    assert "echo two" in log_behind(r"\[1\] removed")
    assert "echo two" in str(admin.get(f"{path}/taskInstances/work/logs/1", map_index=1))

    rerun_with('.partial(task_id="work").expand(bash_command=["echo three"])')
    assert "echo unmapped" in log_behind(r"\[-1\] removed")
    assert "echo unmapped" in str(admin.get(f"{path}/taskInstances/work/logs/1"))
    assert len(gantt_of(page(admin, "/dags/remapped/gantt"))) == 4


def test_a_task_that_a_re_run_removed_keeps_its_row_and_its_settings(admin, cleared):
    details = page_text(page(admin, "/dags/cleared/grid", task="old_name", tab="details"))

    assert versions_of(admin, cleared) == [1, 2]
    assert 'data-task="old_name"' in page(admin, "/dags/cleared/grid").text
    assert "Operator BashOperator Code v1" in details
    assert "Upstream first Downstream last" in details
    assert admin.get(f"{cleared}/taskInstances/old_name")["operator"] == "BashOperator"


def test_the_gantt_tells_a_retry_delay_from_a_re_run_and_explains_every_colour(windward, admin, finish):
    path = finish("flaky", "one")
    windward.send(ClearTaskInstances(Selection(dag_id="flaky", run_ids=["one"], only_failed=True)))
    windward.wait(lambda: admin.get(path)["state"] == "success")

    answer = page(admin, "/dags/flaky/gantt")

    bars = [title for title in gantt_of(answer)["work"] if title not in ("Waiting for a slot", "queued")]
    assert bars == ["Try 1, failed", "Retry delay", "Try 2, failed", "Try 3, failed", "Retry delay", "Try 4, skipped"]
    drawn = {styles.removesuffix(" critical") for styles in re.findall(r'<rect class="([^"]*)"', answer.text)}
    assert drawn <= set(re.findall(r'<i class="key ([^"]*)"', answer.text))


def test_the_gantt_draws_no_wait_for_the_time_before_a_mark(windward, admin, finish):
    path = finish("resumed", "one")
    windward.send(
        MarkTaskInstances(Selection(dag_id="resumed", run_ids=["one"], tasks=[("old_name", None)]), TaskState.SUCCESS)
    )
    windward.wait(lambda: admin.get(path)["state"] == "success")

    rows = dict(re.findall(r'<tr id="row-([^"]*)"(.*?)</tr>', page(admin, "/dags/resumed/gantt").text, re.DOTALL))

    failed_try_at = re.search(r'<rect class="work[^>]* x="([\d.]+)%', rows["old_name"])[1]
    bars_at = re.findall(r'<rect class="(?!fold)[^>]* x="([\d.]+)%', rows["last"])
    assert min(map(float, bars_at)) > float(failed_try_at)


def test_the_gantt_draws_no_slot_wait_before_a_mark_in_an_active_run(windward, admin):
    admin.post("dags/active/dagRuns", {"dag_run_id": "one"})
    windward.wait(lambda: admin.get("dags/active/dagRuns/one/taskInstances/after")["state"] == "upstream_failed")
    windward.send(
        MarkTaskInstances(Selection(dag_id="active", run_ids=["one"], tasks=[("bad", None)]), TaskState.SUCCESS)
    )
    windward.open_gate("active")
    windward.wait_for_runs("active")

    bars = gantt_of(page(admin, "/dags/active/gantt"))["after"]
    with windward.store.write() as tx:  # As an earlier version stored the mark, without its time.
        marked = task_instance.update().where(task_instance.c.run == windward.runs("active")[0].id)
        tx.execute(marked.where(task_instance.c.task_id == "bad").values(reason=Reason(ReasonCode.MARKED)))
    old_bars = gantt_of(page(admin, "/dags/active/gantt"))["after"]

    for titles in (bars, old_bars):
        assert [title for title in titles if title != "queued"] == ["Waiting for dependencies", "Try 1, success"]


def test_errors_beyond_the_commonest_are_counted(windward, admin):
    for number in range(9):
        admin.post("dags/erratic/dagRuns", {"dag_run_id": f"Error{number}"})
    windward.wait_for_runs("erratic", 9)

    assert "and 1 more" in page_text(page(admin, "/dags/erratic/runs", state="failed"))


def test_rendered_shows_the_template_that_failed(windward, admin, finish):
    windward.write("load.sh", "load {{ params.tabel }}")
    path = finish("typo", "one")

    inline, in_a_file, preview = (
        page_text(page(admin, "/dags/typo/grid", task=task_id, tab="rendered"))
        for task_id in ("inline", "in_a_file", "later")
    )

    assert 'env { "DAY": "{{ params.tabel }}" } Not rendered' in inline
    assert "bash_command echo {{ params.table }} echo sales" in inline
    assert "bash_command load {{ params.tabel }} Not rendered" in in_a_file
    assert "bash_command {{ nope }} Not rendered" in preview
    assert admin.get(f"{path}/taskInstances/inline")["rendered_fields"] == {"bash_command": "echo sales"}


@pytest.mark.parametrize(
    ("address", "notice", "count"),
    [
        ("/datasets", "and 15 more", 2),
        ("/admin/pools", "and 6 more", 1),
        ("/search?q=feeder", "There are more.", 2),
        ("/?q=wide", "+5", 1),
    ],
)
def test_a_list_that_is_cut_says_so(admin, address, notice, count):
    assert page_text(page(admin, address)).count(notice) == count


WITH_SUBDAG = """
from airflow import DAG
from airflow.operators.bash import BashOperator
from airflow.operators.subdag import SubDagOperator

with DAG("outer.section", schedule=None) as section:
    BashOperator(task_id="load", bash_command="false")
with DAG("outer", schedule=None):
    SubDagOperator(task_id="section", subdag=section)
"""


def test_a_subdag_and_its_parent_link_to_each_other(admin, windward, finish):
    windward.write("outer.py", WITH_SUBDAG)
    windward.wait(lambda: windward.dag("outer.section"), "for the SubDAG")
    finish("outer", "one")
    parent_task = page(admin, "/dags/outer/grid", run="one", task="section")
    subdag_run = page(admin, link(parent_task, "Open the SubDAG"))

    assert link(parent_task, "Open the SubDAG") == "/dags/outer.section/grid?run=one"
    assert "task load failed" in page_text(subdag_run)
    assert link(subdag_run, "outer") == "/dags/outer/grid"
    assert link(subdag_run, "outer / section").startswith("/dags/outer/grid?run=one&task=section")
