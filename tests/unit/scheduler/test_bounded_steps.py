"""A step's work is bounded, and does not grow with what is waiting. The tests count rows, statements and calls."""

import dataclasses
from collections import Counter
from datetime import timedelta

import pytest
import sqlalchemy as sa

from windward import DAG, BaseSensorOperator
from windward.engine import ready_queue, run_queue
from windward.engine.admission import Limits
from windward.model.reasons import ReasonCode
from windward.model.states import TaskState
from windward.model.waits import ExternalTaskWait, TimeWait, TriggerWait
from windward.protocol.commands import SetPaused, SetPool, TriggerDagRun
from windward.protocol.reports import Finished, Outcome, SensorSleeping, Suspended
from windward.scheduler.messages import Barrier
from windward.scheduler.scheduler import Scheduler
from windward.scheduler.step import SERVER, Step
from windward.store.db import records

from support import simulation
from support.simulation import START, Simulation, work

#: With a twentieth of the usual budget, no step of these tests may write more rows than this.
MAX_ROWS = 160


@pytest.fixture
def sim(airflow2, tmp_path, monkeypatch):
    """A scheduler with small steps, which lists in `rows` how many rows each step has written."""
    monkeypatch.setattr(simulation, "SERVER", dataclasses.replace(SERVER, work_per_step=SERVER.work_per_step // 20))
    monkeypatch.setattr(ready_queue, "MAX_REFRESHES", ready_queue.MAX_REFRESHES // 20)
    sim = Simulation(tmp_path, parallelism=4, max_sleeping_sensors=1)
    sim.rows, save = Counter(), records.save

    def counting_save(target, changes, sequence):
        sim.rows[sequence] += len(changes.added) + len(changes.changed)
        save(target, changes, sequence)

    monkeypatch.setattr(records, "save", counting_save)
    yield sim
    sim.store.close()
    sim.scheduler.state.validate()


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(name) or function(*arguments))
    return calls


def record_statements(sim):
    statements = []
    with sim.store.read() as tx:
        sa.event.listen(tx.engine, "before_cursor_execute", lambda *details: statements.append(details[2]))
    return statements


def make(dag_id, tasks=1, operator=work, task_options=None, **options):
    with DAG(dag_id, **{"schedule": None, "start_date": START, **options}) as dag:
        for number in range(tasks):
            operator(task_id=f"{dag_id}_{number}", **task_options or {})
    return dag


def trigger_many(sim, dag, count):
    sim.trigger(dag)
    for number in range(1, count):
        sim.scheduler.submit(TriggerDagRun(dag_id=dag.dag_id, logical_date=START + timedelta(minutes=number)))
    sim.settle()


def reasons(rows):
    return Counter(row.reason.code for row in rows if row.reason)


def suspend_all(sim, awaited):
    while sim.launched:
        launch = sim.start(sim.launched[0]).id
        sim.send(Suspended(launch=launch, awaited=awaited, state=TaskState.DEFERRED, resume_state=b"{}"))


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"task_options": {"pool": "one"}}, ReasonCode.POOL_FULL),
        ({"task_options": {"pool": "unknown"}}, ReasonCode.POOL_MISSING),
        ({"task_options": {"max_active_tis_per_dag": 1}}, ReasonCode.MAX_ACTIVE_TIS_PER_DAG),
        ({"max_active_tasks": 1}, ReasonCode.MAX_ACTIVE_TASKS),
        ({"operator": BaseSensorOperator}, ReasonCode.MAX_SLEEPING_SENSORS),
    ],
)
def test_a_task_costs_the_same_beside_many_runs_that_wait_for_a_limit(sim, monkeypatch, options, code):
    sim.ask(SetPool("one", 1))
    trigger_many(sim, waiting := make("waiting", max_active_runs=100, **options), 100)
    if code is ReasonCode.MAX_SLEEPING_SENSORS:
        sim.send(SensorSleeping(sim.start("waiting_0").id, timedelta(seconds=10)))
    sim.wait(seconds=2)
    sim.load(make("other"))
    checks = count_calls(monkeypatch, Limits, "blocking_reason")

    sim.ask(TriggerDagRun(dag_id="other"))
    sim.finish("other_0")

    assert 0 < len(checks) < 10
    assert sim.tasks(waiting, 50)["waiting_0"].reason.code is code


def test_a_new_scheduler_reads_many_runs_in_several_steps_and_launches_nothing_meanwhile(sim, monkeypatch):
    sim.ask(SetPool("one", 1))
    trigger_many(sim, make("waiting", max_active_runs=100, task_options={"pool": "one"}), 100)
    reads = count_calls(monkeypatch, Step, "read_run")
    sim.scheduler, replies, reads_by_step = Scheduler(sim.store, sim.settings, sim.mode), [], []
    sim.scheduler.submit(SetPool("one", 2), replies.append)

    while not sim.scheduler.state:
        assert (replies, len(sim.launched)) == ([], 1)
        reads.clear()
        sim.step()
        reads_by_step.append(len(reads))
    sim.settle()

    assert (sum(reads_by_step), max(reads_by_step) < 10) == (100, True)
    assert (len(replies), len(sim.launched)) == (1, 2)


def test_the_tasks_of_paused_dags_are_not_looked_at_until_they_are_unpaused(sim, monkeypatch):
    dags = [make(f"d{number}", schedule="@once", task_options={"pool": "later"}) for number in range(100)]
    sim.load(*dags, make("other"))
    sim.ask(SetPaused([dag.dag_id for dag in dags], paused=True))
    sim.ask(SetPool("later", 9))
    sim.wait(seconds=2)
    checks = count_calls(monkeypatch, Limits, "blocking_reason")

    sim.ask(TriggerDagRun(dag_id="other"))
    sim.finish("other_0")

    assert 0 < len(checks) < 10
    assert {sim.why(dag, f"{dag.dag_id}_0") for dag in dags} == {"the DAG is paused"}
    sim.ask(SetPaused(["d70"], paused=False))
    assert sim.launched == ["d70_0"]


def test_a_new_reason_reaches_all_tasks_of_a_long_queue_over_several_steps(sim):
    sim.trigger(dag := make("d", 300, task_options={"pool": "later"}))
    sim.wait(seconds=2)
    sim.rows.clear()

    sim.ask(SetPool("later", 0))

    assert reasons(sim.tasks(dag).values()) == {ReasonCode.POOL_TOO_SMALL: 300}
    assert max(sim.rows.values()) < MAX_ROWS


def test_the_end_of_a_run_checks_only_the_first_of_the_queued_runs(sim, monkeypatch):
    trigger_many(sim, dag := make("d", max_active_runs=2), 200)
    checks = count_calls(monkeypatch, run_queue, "blocking_reason")

    sim.finish("d_0")

    assert 0 < len(checks) < 5
    assert Counter(run.state for run in sim.runs(dag)) == {"success": 1, "running": 2, "queued": 197}


def test_unpausing_gives_queued_runs_their_new_reason_over_several_steps(sim):
    trigger_many(sim, dag := make("d", max_active_runs=2, is_paused_upon_creation=True), 300)

    sim.ask(SetPaused(["d"], paused=False))

    assert [run.state for run in sim.runs(dag)[:3]] == ["running", "running", "queued"]
    assert reasons(sim.runs(dag)) == {ReasonCode.MAX_ACTIVE_RUNS: 298}
    assert max(sim.rows.values()) < MAX_ROWS


def test_dags_that_fall_due_together_take_many_steps_and_still_compete_by_priority(sim):
    due = {"schedule": "@once", "start_date": sim.now + timedelta(hours=1)}
    dags = [make(f"d{number:02}", 10, **due) for number in range(40)]
    sim.load(*dags, make("urgent", 3, task_options={"priority_weight": 9}, **due))
    sim.rows.clear()

    sim.wait(hours=1)

    assert sim.launched == ["urgent_0", "urgent_1", "urgent_2", "d00_0"]
    assert max(sim.rows.values()) < MAX_ROWS
    sim.wait(seconds=2)
    assert {code for dag in dags[1:] for code in reasons(sim.tasks(dag).values())} == {ReasonCode.PARALLELISM}


def test_a_catch_up_with_a_high_limit_takes_many_steps(sim):
    sim.load(dag := make("d", 5, schedule="@hourly", catchup=True, max_active_runs=100))

    assert Counter(run.state for run in sim.runs(dag)) == {"running": 100}
    assert {job.run.logical_date for job in sim.jobs} == {START}
    assert max(sim.rows.values()) < MAX_ROWS


def test_timers_that_fall_due_together_take_many_steps(sim):
    sim.trigger(dag := make("d", 200))
    suspend_all(sim, TimeWait(sim.now + timedelta(hours=1)))
    sim.rows.clear()

    sim.wait(hours=1)

    assert Counter(sim.states(dag).values()) == {"queued": 4, "scheduled": 196}
    assert max(sim.rows.values()) < MAX_ROWS


def test_sensors_that_one_run_wakes_take_many_steps(sim):
    sim.trigger(dag := make("d", 200))
    suspend_all(sim, ExternalTaskWait(dag_id="other", logical_dates=(START,), allowed=("success",)))
    sim.trigger(make("other"), logical_date=START)
    sim.rows.clear()

    sim.finish("other_0")

    assert Counter(sim.states(dag).values()) == {"queued": 4, "scheduled": 196}
    assert max(sim.rows.values()) < MAX_ROWS


def test_triggers_are_started_again_over_several_steps(sim):
    sim.trigger(make("d", 60))
    suspend_all(sim, TriggerWait("some.Trigger"))
    sim.scheduler.state = None

    counts = []
    while sim.scheduler.has_work(sim.now):
        counts.append(len(sim.scheduler.step(sim.now).triggers))

    assert sum(counts) == 60
    assert max(counts) < 30


def test_a_timeout_does_not_overtake_a_result_behind_many_messages(sim):
    sim.trigger(dag := make("d", dagrun_timeout=timedelta(minutes=1)))
    job = sim.start("d_0")
    for message in (*[Barrier()] * 600, Finished(launch=job.id, outcome=Outcome.SUCCESS)):
        sim.scheduler.submit(message)

    sim.wait(minutes=2)

    assert sim.runs(dag)[0].state == "success"


def test_timers_fire_although_messages_never_stop_arriving(sim):
    sim.trigger(dag := make("d", dagrun_timeout=timedelta(minutes=1)))
    sim.now += timedelta(minutes=2)

    for _ in range(20):
        for _ in range(100):
            sim.scheduler.submit(Barrier())
        sim.scheduler.step(sim.now)

    assert sim.runs(dag)[0].state == "failed"


def test_a_file_that_is_parsed_again_takes_few_statements_however_many_dags_it_has(sim):
    dags = [make(f"d{number}") for number in range(100)]
    sim.load(*dags)
    statements = record_statements(sim)

    sim.load(*dags)

    assert 0 < len(statements) < 20


def test_a_catch_up_with_depends_on_past_takes_few_statements_for_each_run(sim):
    statements = record_statements(sim)

    sim.load(dag := make("d", 50, task_options={"depends_on_past": True}, schedule="@daily", catchup=True))

    assert len(sim.runs(dag)) == 10
    assert reasons(sim.tasks(dag).values()) == {ReasonCode.PREVIOUS_RUN: 50}
    assert len(statements) < 400


def test_a_new_run_does_not_check_the_earlier_runs_that_wait_for_their_past(sim):
    trigger_many(sim, make("d", task_options={"depends_on_past": True}, max_active_runs=100), 60)
    statements = record_statements(sim)

    sim.ask(TriggerDagRun(dag_id="d", logical_date=sim.now - timedelta(hours=1)))

    assert len(statements) < 40


def test_runs_that_time_out_while_they_wait_for_their_past_are_forgotten(sim):
    options = {"schedule": "@daily", "dagrun_timeout": timedelta(hours=1)}
    sim.load(make("d", task_options={"depends_on_past": True}, catchup=False, **options))
    sim.finish("d_0", "failed")

    for _ in range(10):
        sim.wait(hours=12)

    assert len(sim.scheduler.state.runs.blocked_by_past["d"]) == 1


def test_messages_with_large_xcoms_take_many_steps(sim):
    sim.trigger(make("d", 4))
    for job in sim.jobs:
        xcoms = {f"key_{number}": b'"%s"' % (b"x" * 60_000) for number in range(4)}
        sim.scheduler.submit(Finished(launch=job.id, outcome=Outcome.SUCCESS, xcoms=xcoms))

    assert len(sim.scheduler.step(sim.now).notices) == 1
