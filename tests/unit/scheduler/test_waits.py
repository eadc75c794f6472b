from datetime import timedelta

import pytest

from windward import DAG, BaseSensorOperator
from windward.model.errors import WindwardError
from windward.model.params import ParamSpec
from windward.model.plans import Selection
from windward.model.states import TaskState
from windward.model.waits import ExternalTaskWait, QuestionWait, TimeWait, TriggerWait
from windward.protocol import values
from windward.protocol.commands import AnswerQuestion, ClearTaskInstances, SetPool
from windward.protocol.reports import SensorSleeping, Suspended, TriggerFired
from windward.sdk.definitions.callbacks import DeadlineAlert, DeadlineReference, SyncCallback

from support.databases import sqlite_only
from support.simulation import START, work


def single(dag_id="d", **options):
    with DAG(dag_id, schedule=None) as dag:
        work(f"{dag_id}_task", **options)
    return dag


def suspend(sim, name, awaited, state=TaskState.DEFERRED, **more):
    sim.send(Suspended(launch=sim.start(name).id, awaited=awaited, state=state, resume_state=b'"hunter2"', **more))


def test_sleeping_sensors_take_no_slot_even_after_a_restart(sim):
    with DAG("sensors", schedule=None) as sensors:
        for number in range(40):
            BaseSensorOperator(task_id=f"s{number}")
    sim.trigger(sensors)
    while sim.launched:
        sim.send(SensorSleeping(sim.start(sim.launched[0]).id, timedelta(seconds=10)))
    sim.restart()

    sim.trigger(single())

    assert sim.launched == ["d_task"]
    assert set(sim.states(sensors).values()) == {"running"}
    assert sim.why(sensors, "s39") == "its condition is not met yet; it pokes every 10.0 s"


@pytest.mark.parametrize(("holds_slots", "launched"), [(True, []), (False, ["other_task"])])
def test_a_suspended_poke_sensor_keeps_its_slot_in_a_named_pool(sim, holds_slots, launched):
    sim.ask(SetPool("one", 1))
    sim.trigger(single(pool="one"))
    suspend(sim, "d_task", TimeWait(sim.now + timedelta(hours=1)), holds_slots=holds_slots)
    sim.restart()

    sim.trigger(single("other", pool="one"))
    assert sim.launched == launched

    sim.wait(hours=1)
    assert sim.launched == (launched or ["d_task"])


def test_a_wait_that_gave_up_its_slot_of_the_default_pool_needs_one_to_go_on(sim):
    sim.ask(SetPool("default_pool", 1))
    sim.trigger(dag := single())
    suspend(sim, "d_task", TimeWait(sim.now + timedelta(hours=1)), holds_slots=True)
    sim.trigger(single("other"))

    sim.wait(hours=1)

    assert (sim.launched, sim.why(dag, "d_task")) == (["other_task"], "pool default_pool is full (1 slot)")


def test_a_wait_resumes_in_the_same_attempt_and_may_end_after_2038(sim):
    sim.trigger(dag := single())
    suspend(sim, "d_task", TimeWait(START.replace(year=2099)), TaskState.UP_FOR_RESCHEDULE)
    sim.restart()
    assert sim.why(dag, "d_task") == "its condition is not met yet; it pokes again at 2099-01-01 00:00:00 UTC"

    sim.wait(days=365 * 76)

    job = sim.start("d_task")
    assert (job.task.try_number, job.resume.timed_out) == (1, False)


@sqlite_only
def test_a_trigger_is_started_again_after_a_restart_and_resumes_its_task_once(sim):
    sim.trigger(single())
    suspend(sim, "d_task", TriggerWait("a.B"))
    sim.restart()
    first, again = sim.triggers
    assert (again.id, again.resume_state) == (first.id, b'"hunter2"')
    assert b"hunter2" not in sim.store.backend.path.read_bytes()

    sim.send(TriggerFired(first.id, b"1"))
    sim.send(TriggerFired(first.id, b"2"))

    assert [job.resume.event for job in sim.jobs] == [b"1"]


def test_a_trigger_that_runs_out_of_time_is_stopped_but_its_outside_job_is_not(sim):
    sim.trigger(single())
    suspend(sim, "d_task", TriggerWait("a.B"), timeout_at=sim.now + timedelta(minutes=1))

    sim.wait(minutes=1)

    assert [stop.task_ended for stop in sim.stops] == [False]
    assert sim.start("d_task").resume.timed_out


def test_the_timeouts_of_triggers_and_runs_wait_while_results_may_be_on_their_way(sim):
    sim.trigger(single())
    suspend(sim, "d_task", TriggerWait("a.B"), timeout_at=sim.now + timedelta(minutes=1))
    with DAG("limited", schedule=None, dagrun_timeout=timedelta(minutes=1)) as limited:
        work("a")
    sim.trigger(limited), sim.trigger(limited)
    in_time, _ = sim.start("a"), sim.start("a")

    sim.scheduler.awaits_results = True
    sim.wait(minutes=2)
    sim.finish(in_time)
    assert sim.stops == []
    sim.scheduler.awaits_results = False
    sim.wait(seconds=1)

    assert [run.state for run in sim.runs(limited)] == ["success", "failed"]
    assert sim.start("d_task").resume.timed_out


@pytest.mark.parametrize(("include_deferred", "launched"), [(False, ["other_task"]), (True, [])])
def test_a_deferred_task_keeps_its_slot_only_if_its_pool_says_so(sim, include_deferred, launched):
    sim.ask(SetPool("db", 1, include_deferred=include_deferred))
    sim.trigger(single(pool="db"))
    suspend(sim, "d_task", TriggerWait("a.B"))
    sim.restart()

    sim.trigger(single("other", pool="db"))

    assert sim.launched == launched


def test_clearing_a_deferred_task_stops_its_trigger_and_starts_over(sim):
    run_id = sim.trigger(single())
    suspend(sim, "d_task", TriggerWait("a.B"))

    sim.ask(ClearTaskInstances(Selection(dag_id="d", run_ids=[run_id])))
    sim.send(TriggerFired(sim.triggers[0].id, b"late"))

    job = sim.start("d_task")
    assert ([stop.task_ended for stop in sim.stops], job.task.try_number, job.resume) == ([True], 2, None)


def test_an_external_task_sensor_is_woken_by_its_commit_even_if_that_run_came_later(sim):
    sim.trigger(dag := single())
    watching = ExternalTaskWait(dag_id="other", logical_dates=(START,), task_ids=("other_task",), allowed=("success",))
    suspend(sim, "d_task", watching)
    sim.restart()
    assert sim.why(dag, "d_task") == "waits for other_task of DAG other (2024-01-01T00:00:00+00:00) to be success"

    sim.trigger(single("other"), logical_date=START)
    assert sim.launched == ["other_task"]
    sim.finish("other_task")

    assert sim.launched == ["d_task"]
    sim.finish("d_task")
    assert (sim.scheduler.state.waits.on_runs, sim.scheduler.state.waits.tasks) == ({}, {})


def test_only_a_valid_answer_from_an_assigned_user_resumes_an_approval(sim):
    where = {"dag_id": "d", "run_id": sim.trigger(single()), "task_id": "d_task"}
    size = ParamSpec(default=1, schema={"maximum": 5})
    asking = QuestionWait(subject="Ship?", options=("Yes", "No"), params={"size": size}, users=("kim",))
    suspend(sim, "d_task", asking, TaskState.AWAITING_INPUT)

    for answer, problem in [
        ({"options": ["Yes"], "user": "lee"}, "only kim may answer"),
        ({"options": ["Yess"], "user": "kim"}, "Did you mean 'Yes'"),
        ({"options": ["Yes", "No"], "user": "kim"}, "choose one of"),
        ({"options": ["Yes"], "user": "kim", "params": b'{"size": 9}'}, "greater than the maximum"),
    ]:
        with pytest.raises(WindwardError, match=problem):
            sim.ask(AnswerQuestion(**where, **answer))
    sim.ask(AnswerQuestion(**where, options=["No"], user="kim"))

    event = values.decode(sim.start("d_task").resume.event)["event"]
    assert (event["chosen_options"], event["params_input"]) == (["No"], {"size": 1})


def test_an_sla_fires_once_while_the_task_is_still_late(sim):
    with DAG("d", start_date=START, schedule="@daily", catchup=False) as dag:
        work("prompt", sla=timedelta(hours=13)) >> work("late", sla=timedelta(hours=13))
    sim.load(dag)
    sim.finish("prompt")
    sim.start("late")

    sim.wait(minutes=59)
    assert sim.jobs == []
    sim.wait(minutes=1)
    sim.restart()

    assert [(job.event, job.late) for job in sim.jobs] == [("sla_miss", ["late"])]


@pytest.mark.parametrize(("finished", "fired"), [(False, ["deadline"]), (True, [])])
def test_a_deadline_fires_only_if_the_run_is_not_done(sim, finished, fired):
    alert = DeadlineAlert(DeadlineReference.DAGRUN_QUEUED_AT, timedelta(minutes=5), SyncCallback(print))
    with DAG("d", schedule=None, deadline=alert) as dag:
        work("a")
    sim.trigger(dag)
    (sim.finish if finished else sim.start)("a")

    sim.restart()
    sim.wait(minutes=5)

    assert [job.event for job in sim.jobs] == fired
