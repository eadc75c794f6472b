"""Clearing and marking what is under way, and the corners of mapping and waiting."""

import contextlib
import time

import pytest

from windward.model.assets import name_key
from windward.model.errors import ConflictError
from windward.model.plans import Selection
from windward.model.states import RunState, TaskState
from windward.protocol.commands import ClearTaskInstances, MarkRuns, MarkTaskInstances, TriggerDagRun
from windward.queries import plans
from windward.store import assets, runs

from support import task_journal
from support.instance import WindwardInstance

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("interventions")]

DAGS = """
import subprocess
from airflow.sdk import BaseOperator, task_group
from airflow.triggers.base import BaseTrigger, TriggerEvent
from task_journal import task_lock, stubborn_child, record_event

callbacks = {
    f"on_{event}_callback": lambda context, event=event: record_event(event, context["ti"])
    for event in ("success", "retry", "failure")
}

with DAG("cleared", default_args=callbacks):
    @task
    def hold(number, ti=None):
        with task_lock(ti) as lock:
            child = stubborn_child(lock, stderr=subprocess.DEVNULL)
            print("this is try", ti.try_number)
            record_event("holding", ti)
            pass_gate("cleared")
            child.kill()

    hold.expand(number=[0, 1])

with DAG("raced"):
    @task(outlets=[Asset("raced")], **callbacks)
    def work(ti=None, run_id=None):
        with task_lock(ti):
            pass_gate(run_id)

    work() >> EmptyOperator(task_id="after")

with DAG("abandoned", max_active_tasks=1):
    task(lambda n: (note("abandoned", n), pass_gate("abandoned")), task_id="each").expand(n=[*range(4)])

with DAG("watched"):
    @task_group
    def group(number):
        work = task(lambda number: 1 / number, task_id="work")(number)
        work >> task(lambda ti: note("watchers", ti.map_index), task_id="watch", trigger_rule="one_failed")()

    group.expand(number=[0, 1, 2])

with DAG("corners"):
    @task
    def skips():
        from airflow.exceptions import AirflowSkipException
        raise AirflowSkipException

    sources = task(lambda: [], task_id="empty")(), skips(), task(lambda: [0] * 1025, task_id="long")()
    for source in sources:
        name = source.operator.task_id
        over = task(lambda item: note("items"), task_id=f"over_{name}").expand(item=source)
        over >> task(lambda: None, task_id=f"after_{name}", trigger_rule="all_done")()
    some = task(lambda: [0] * 1000, task_id="some")()
    over = task(lambda a, b: note("items"), task_id="over_product").expand(a=some, b=some)
    over >> task(lambda: None, task_id="after_product", trigger_rule="all_done")()

with DAG("crowded", max_active_tasks=1):
    task(lambda n: (note("crowded"), pass_gate("crowded")), task_id="each", priority_weight=99).expand(n=[*range(600)])

with DAG("small"):
    task(lambda: None, task_id="only")()

class Twice(BaseTrigger):
    def serialize(self):
        return f"{__name__}.Twice", {}

    async def run(self):
        yield TriggerEvent("first")
        yield TriggerEvent("second")

class Deferring(BaseOperator):
    def execute(self, context):
        self.defer(trigger=Twice(), method_name="done")

    def done(self, context, event):
        note("resumed", event)

with DAG("deferred"):
    Deferring(task_id="waits")
"""


@pytest.fixture(scope="module")
def windward(tmp_path_factory):
    with WindwardInstance(
        tmp_path_factory.mktemp("interventions"), WINDWARD__CORE__KILLED_TASK_CLEANUP_TIME="1"
    ) as instance:
        task_journal.install(instance)
        instance.write_dag("dags.py", DAGS)
        instance.start().wait(lambda: instance.dag("deferred") or instance.import_errors())
        assert instance.import_errors() == {}
        yield instance


def trigger(windward, dag_id, run_id="one", **chosen):
    windward.send(TriggerDagRun(dag_id=dag_id, run_id=run_id))
    return Selection(dag_id=dag_id, run_ids=[run_id], **chosen)


def settle(windward, dag_id):
    """Until its runs have ended, and none of their processes is left."""
    windward.wait(lambda: dag_id not in {run.dag_id for run in windward.query(runs.live_runs)})


def states(windward, dag_id, run_id=None):
    return {(task.task_id, task.map_index): task.state for task, _ in windward.instances(dag_id, run_id)}


def test_a_cleared_task_is_dead_before_it_starts_again_and_keeps_both_logs(windward):
    chosen = trigger(windward, "cleared", tasks=[("hold", 1)])
    windward.wait(lambda: len(task_journal.seen(windward.root, "holding", "cleared")) == 2)
    windward.wait(lambda: set(states(windward, "cleared").values()) == {"running"})

    windward.send(ClearTaskInstances(chosen))
    windward.wait(lambda: len(task_journal.seen(windward.root, "holding", "cleared")) == 3)
    windward.open_gate("cleared")

    settle(windward, "cleared")
    history = [[each.state for each in attempts] for _, attempts in windward.instances("cleared")]
    assert history == [["success"], ["restarting", "success"]]
    calls = {what: len(task_journal.seen(windward.root, what, "cleared")) for what in ("success", "retry", "failure")}
    assert calls == {"success": 2, "retry": 0, "failure": 0}
    assert task_journal.seen(windward.root, "overlapped", "cleared") == []
    for number in (1, 2):
        log = windward.run("tasks", "logs", "cleared", "hold", "--map-index", 1, "--try", number).stdout
        assert f"this is try {number}" in log


@pytest.mark.parametrize("moment", ["before", 0, 0.02, 0.04, "after"])
def test_when_a_task_is_marked_failed_as_it_succeeds_everything_agrees_with_one_outcome(windward, moment):
    run_id = f"at_{moment}"

    def mine(what):
        return [line for line in task_journal.seen(windward.root, what, "raced") if line["key"][1] == run_id]

    chosen = trigger(windward, "raced", run_id, tasks=[("work", None)])
    windward.wait(lambda: mine("began"))
    preview = windward.query(plans.plan_mark, chosen, TaskState.FAILED)
    if moment != "before":
        windward.open_gate(run_id)
        settle(windward, "raced") if moment == "after" else time.sleep(moment)

    with contextlib.suppress(ConflictError):
        windward.send(MarkTaskInstances(chosen, TaskState.FAILED, preview.digest))
    windward.open_gate(run_id)

    settle(windward, "raced")
    windward.wait(lambda: mine("success") or mine("failure"))
    events = [each for each, run in windward.query(assets.events_of_asset, name_key("raced")) if run.run_id == run_id]
    found = [
        *sorted(states(windward, "raced", run_id).values()),
        len(mine("success")),
        len(mine("failure")),
        len(events),
    ]
    failed, succeeded = ["failed", "upstream_failed", 0, 1, 0], ["success", "success", 1, 0, 1]
    assert found in {"before": [failed], "after": [succeeded]}.get(moment, [failed, succeeded])


def test_no_queued_task_of_a_run_that_is_marked_failed_starts(windward):
    chosen = trigger(windward, "abandoned")
    windward.wait(lambda: windward.notes("abandoned"))

    windward.send(MarkRuns(chosen, RunState.FAILED))
    windward.open_gate("abandoned")

    settle(windward, "abandoned")
    assert (windward.runs("abandoned")[0].state, windward.notes("abandoned")) == ("failed", ["0"])
    assert [len(attempts) for _, attempts in windward.instances("abandoned")] == [1, 0, 0, 0]


def test_a_trigger_rule_in_a_mapped_group_is_evaluated_for_each_index(windward):
    trigger(windward, "watched")

    windward.wait_for_runs("watched")

    assert [states(windward, "watched")["group.watch", n] for n in range(3)] == ["success", "skipped", "skipped"]
    assert windward.notes("watchers") == ["0"]


def test_expanding_over_nothing_skips_and_over_too_much_fails_and_all_done_follows_either(windward):
    trigger(windward, "corners")

    windward.wait_for_runs("corners")

    tasks, names = windward.tasks("corners"), ("empty", "skips", "long", "product")
    assert [tasks[f"over_{name}"].state for name in names] == ["skipped", "skipped", "upstream_failed", "failed"]
    assert "max_map_length" in str(windward.attempts("corners", "long")[0].failure)
    assert "1,000,000 tasks, and the limit is" in str(tasks["over_product"].reason)
    assert [tasks[f"after_{name}"].state for name in names] == ["success"] * 4
    assert windward.notes("items") == []


def test_six_hundred_tasks_that_wait_for_their_dags_limit_hold_up_no_other_dag(windward):
    crowded = trigger(windward, "crowded")
    windward.wait(lambda: windward.notes("crowded"))

    trigger(windward, "small")

    assert windward.wait_for_runs("small")[0].state == "success"
    assert [*states(windward, "crowded").values()].count("scheduled") == 599
    windward.send(MarkRuns(crowded, RunState.FAILED))


def test_a_trigger_that_fires_twice_resumes_its_task_once(windward):
    trigger(windward, "deferred")

    settle(windward, "deferred")

    assert (windward.runs("deferred")[0].state, windward.notes("resumed")) == ("success", ["first"])
