from datetime import timedelta

import pendulum
import pytest
from msgspec.structs import replace

from windward import DAG, EmptyOperator, ExternalTaskSensor, TaskGroup, TriggerDagRunOperator, WaitFor
from windward.engine import wait_for as covering
from windward.model.dialects import Dialect
from windward.model.schedules import Custom, Interval, Timing
from windward.model.states import TaskState
from windward.model.waits import ExternalTaskWait, IntervalWait
from windward.protocol.commands import BackfillRequest, CreateBackfill, DeleteDag, DeleteRun, SetPaused, UpdateBackfill
from windward.protocol.reports import Suspended
from windward.queries import wait_for, why
from windward.scheduler.messages import FileRemoved
from windward.sdk import dates, parse_context
from windward.sdk.serialization import serialize_dag
from windward.sdk.timetables import EventsTimetable
from windward.timetables import Period, period_of, runs_between

from support.simulation import START, work

HOUR, DAY = timedelta(hours=1), timedelta(days=1)
TWO, THREE = Dialect.TWO, Dialect.THREE


def made(dag_id, schedule, dialect=TWO, task=work, **options):
    with parse_context.parsing(parse_context.ParseContext(f"/dags/{dag_id}.py", dialect)):
        with DAG(dag_id, schedule=schedule, **{"start_date": START, "catchup": True, **options}) as dag:
            task(task_id=f"{dag_id}_task")
        assert dag.dialect is dialect
    return dag


def load(sim, *args, **options):
    dag = made(*args, **options)
    with parse_context.parsing(parse_context.ParseContext(f"/dags/{dag.dag_id}.py", dag.dialect)):
        sim.load(dag, path=f"/dags/{dag.dag_id}.py")
    return dag


def wanted(start, end, **more):
    return IntervalWait(dag_id="up", start=start, end=end, **{"task_ids": ("up_task",), **more})


def count(sim, start, end, **more):
    with sim.store.read() as tx:
        return wait_for.wait_progress(tx, wanted(start, end, **more)).counts


def wait(sim, awaited):
    sim.send(Suspended(launch=sim.start("down_task").id, awaited=awaited, state=TaskState.DEFERRED, resume_state=b"{}"))


@pytest.mark.parametrize("dialect", [TWO, THREE])
@pytest.mark.parametrize("schedule", ["@hourly", HOUR])
def test_a_daily_wait_counts_hourly_runs_across_a_restart_and_ends_with_the_last(sim, schedule, dialect):
    sim.now = START + 17 * HOUR
    load(sim, "up", schedule, dialect, task=EmptyOperator)
    sim.trigger(down := made("down", None))
    wait(sim, wanted(START, START + DAY))
    hour = 17 if dialect is TWO else 18
    assert sim.why(down, "down_task") == f"17 of 24, waiting for up.up_task of 2024-01-01 {hour}:00:00 UTC"

    sim.restart()
    sim.wait(hours=6)
    assert (sim.why(down, "down_task")[:8], sim.launched) == ("23 of 24", [])
    sim.wait(hours=1)

    assert sim.launched == ["down_task"]
    sim.finish("down_task")
    assert sim.scheduler.state.waits.on_intervals == {}


@pytest.mark.parametrize("whole_dag", [False, True])
def test_a_wait_ends_when_a_run_that_it_needs_is_deleted(sim, whole_dag):
    sim.now = START + 17 * HOUR
    up = load(sim, "up", "@hourly", task=EmptyOperator)
    sim.trigger(made("down", None))
    wait(sim, wanted(START, START + DAY))
    if whole_dag:
        sim.send(FileRemoved("/dags/up.py"))
    assert sim.launched == []

    sim.ask(DeleteDag("up") if whole_dag else DeleteRun("up", sim.runs(up)[3].run_id))

    assert sim.launched == ["down_task"]


@pytest.mark.parametrize("theirs", [TWO, THREE])
@pytest.mark.parametrize("ours", [TWO, THREE])
@pytest.mark.parametrize(("month", "day", "hours"), [(3, 31, 23), (10, 27, 25), (6, 1, 24)])
def test_a_day_with_a_clock_change_needs_23_or_25_hourly_runs(sim, ours, theirs, month, day, hours):
    midnight = pendulum.datetime(2024, month, day, tz="Europe/Berlin")
    load(sim, "up", "@hourly", theirs, start_date=midnight)
    with parse_context.parsing(parse_context.ParseContext("/dags/down.py", ours)):
        daily = DAG("down", schedule="@daily", start_date=midnight).schedule_data
    date = dates.to_stdlib_utc(midnight if ours is TWO else midnight.add(days=1))
    [run] = runs_between(daily, date, date)

    found = count(sim, *period_of(daily, run.start, run.end))

    assert (found.done, found.total, found.problem) == (0, hours, None)


@pytest.mark.parametrize(("dialect", "date"), [(TWO, START + 10 * DAY), (THREE, START + 11 * DAY)])
@pytest.mark.parametrize("schedule", ["@daily", DAY])
def test_an_hour_needs_the_day_that_covers_it_and_a_moment_the_last_whole_day(sim, schedule, dialect, date):
    load(sim, "up", schedule, dialect, task=EmptyOperator)

    found = count(sim, sim.now - HOUR, sim.now)
    moment = count(sim, sim.now, sim.now)

    assert (found.done, found.total, found.date, found.problem) == (0, 1, date, None)
    assert (moment.done, moment.total) == (1, 1)


def test_periods_that_do_not_line_up_need_both_ends(sim):
    load(sim, "up", 5 * HOUR, start_date=START + HOUR, task=EmptyOperator, end_date=START + 3 * DAY)
    assert (count(sim, START + DAY, START + 2 * DAY).done, count(sim, START + DAY, START + 2 * DAY).total) == (6, 6)


def test_a_delta_that_fell_behind_has_missed_no_run(sim):
    sim.now = START
    load(sim, "up", HOUR, THREE, task=EmptyOperator, catchup=False)
    for minutes in (60, 70, 60):
        sim.wait(minutes=minutes)

    found = count(sim, START, START + 3 * HOUR)

    assert (found.done, found.total) == (3, 3)


def test_the_runs_of_an_earlier_schedule_count(sim):
    sim.now = START + 12 * HOUR
    load(sim, "up", "0 */6 * * *", task=EmptyOperator)
    load(sim, "up", "@hourly", task=EmptyOperator)
    found = count(sim, START, START + DAY)
    assert (found.done, found.total, found.problem) == (2, 14, None)


def test_a_failure_ends_the_wait_though_earlier_runs_are_not_done(sim):
    sim.now = START + 2 * HOUR
    load(sim, "up", "@hourly")
    sim.trigger(made("down", None))
    wait(sim, wanted(START, START + DAY))
    sim.start("up_task")

    sim.finish("up_task", "failed")

    assert sim.launched == ["down_task"]
    problem = count(sim, START, START + DAY).problem
    assert "scheduled__2024-01-01T01:00:00+00:00 of DAG 'up' has task 'up_task' in the state failed" in problem
    assert "ended as failed" in count(sim, START, START + DAY, task_ids=()).problem


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"start_date": START + HOUR}, "before its start_date"),
        ({"end_date": START + 22 * HOUR}, "after the end of its schedule"),
        ({"catchup": False}, "has skipped that date"),
    ],
)
def test_a_run_that_will_never_exist_is_a_problem_unless_that_is_allowed(sim, options, cause):
    sim.now = START + DAY
    load(sim, "up", "@hourly", task=EmptyOperator, **options)

    assert cause in count(sim, START, START + DAY).problem
    assert count(sim, START, START + DAY, missing_ok=True).is_complete


def test_the_wait_ends_when_a_paused_dag_skips_a_required_run(sim):
    sim.now = START + HOUR
    load(sim, "up", "@hourly", task=EmptyOperator, catchup=False)
    sim.ask(SetPaused(["up"], paused=True))
    sim.trigger(made("down", None))
    wait(sim, wanted(START, START + DAY))
    sim.wait(hours=5)
    with sim.store.read() as tx:
        assert why.explain_dag(tx, "down", server_is_up=True)[-1].state == "paused"

    sim.ask(SetPaused(["up"], paused=False))

    assert sim.launched == ["down_task"]


def test_the_wait_lasts_until_a_covering_backfill_is_cancelled(sim):
    load(sim, "up", "@hourly", catchup=False)
    intervals = list(runs_between(sim.dag("up").spec.timing.schedule, START, START + 23 * HOUR))
    order = BackfillRequest(dag_id="up", start=START, end=START + 23 * HOUR, intervals=intervals, max_active_runs=1)
    key = sim.ask(CreateBackfill(order))
    sim.trigger(made("down", None))
    wait(sim, wanted(START, START + DAY))
    assert "down_task" not in sim.launched

    sim.ask(UpdateBackfill(key, "cancel"))

    assert "down_task" in sim.launched


def test_a_manual_run_stands_in_for_a_period_that_gets_no_other(sim):
    up = load(sim, "up", "@daily", task=EmptyOperator, catchup=False)
    sim.trigger(up, logical_date=START + DAY + 9 * HOUR)
    assert count(sim, START, START + DAY).is_complete


def test_a_dag_with_no_schedule_is_waited_for_until_it_has_a_run(sim):
    sim.trigger(made("down", None))
    wait(sim, wanted(START, START + DAY))
    up = load(sim, "up", None, task=EmptyOperator)
    assert sim.launched == []

    sim.trigger(up, logical_date=START + HOUR)

    assert sim.launched == ["down_task"]


def test_listed_events_stand_for_the_time_since_the_one_before(sim):
    events = [START + 5 * HOUR, START + 30 * HOUR, START + 60 * HOUR]
    load(sim, "up", EventsTimetable(events), task=EmptyOperator)

    assert (count(sim, START, START + DAY).done, count(sim, START, START + DAY).total) == (2, 2)
    assert count(sim, sim.now, sim.now).is_complete
    assert "after the end of its schedule" in count(sim, START + 2 * DAY, START + 3 * DAY).problem


def test_a_custom_timetable_is_followed_until_its_next_run_is_past_the_interval(sim):
    up = load(sim, "up", "0 */12 * * *", task=EmptyOperator, end_date=START)
    dag, known = sim.dag("up"), sim.runs(up)
    dag.spec = replace(dag.spec, timing=Timing(schedule=Custom("mine", "", "")))

    def needed(coming):
        dag.next_interval = coming
        return [
            (slot.date, bool(slot.run)) for slot in covering.required_runs(dag, Period(START, START + DAY), known, None)
        ]

    assert needed(None) == [(START, True), (None, False)]
    assert needed(Interval(START + 12 * HOUR, START + DAY)) == [(START, True), (START + 12 * HOUR, False)]
    assert needed(Interval(START + DAY, START + 2 * DAY)) == [(START, True)]


def test_a_group_needs_all_its_tasks_and_a_wrong_name_is_a_problem(sim):
    with DAG("up", schedule="@daily", start_date=START, end_date=START) as up, TaskGroup("stage"):
        EmptyOperator(task_id="a") >> work("b")
    sim.load(up)

    assert count(sim, START, START + DAY, task_ids=(), group="stage").subject == "up.stage.b"
    assert "Did you mean 'stage'" in count(sim, START, START + DAY, task_ids=(), group="stgae").problem
    assert "Did you mean 'stage.a'" in count(sim, START, START + DAY, task_ids=("stag.a",)).problem
    sim.finish("stage.b")
    assert count(sim, START, START + DAY, task_ids=(), group="stage").is_complete


@pytest.mark.parametrize(
    ("ours", "theirs", "options", "delta", "said"),
    [
        ("0 6 * * *", "@daily", {}, 0, "execution_delta=timedelta(hours=6) would fit"),
        ("0 6 * * *", "30 2 * * *", {}, 5, "execution_delta=timedelta(hours=3, minutes=30) would fit"),
        ("0 6 * * *", "0 2 * * *", {"dialect": THREE}, 0, "execution_delta=timedelta(hours=4) would fit"),
        ("0 6 * * *", DAY, {"start_date": START + HOUR}, 0, "execution_delta=timedelta(hours=5) would fit"),
        ("0 6 * * *", "@weekly", {}, 0, "would fit this run but not all, so use WaitFor"),
        ("0 6 * * *", "@daily", {"start_date": pendulum.datetime(2024, 1, 1, tz="Europe/Berlin")}, 0, "use WaitFor"),
        ("@daily", "@daily", {"catchup": False}, 0, "skipped that date, or the run was deleted"),
        ("@daily", "@daily", {}, 48, "before its start_date"),
        ("@daily", None, {}, 0, "it has no schedule"),
        ("@daily", "@daily", {}, -24 * 30, None),
    ],
)
def test_a_sensor_whose_date_will_never_come_is_told_so(sim, ours, theirs, options, delta, said):
    load(sim, "up", theirs, task=EmptyOperator, **options)
    down = load(sim, "down", ours, start_date=START + DAY, end_date=START + DAY + 7 * HOUR)
    date = sim.runs(down)[0].logical_date - delta * HOUR
    wait(sim, ExternalTaskWait(dag_id="up", logical_dates=(date,), allowed=("success",)))

    with sim.store.read() as tx:
        last = why.explain_dag(tx, "down", server_is_up=True)[-1]

    assert last.dead_end == bool(said)
    assert last.text.endswith(said or "")


def test_mapped_tasks_name_the_dags_that_they_depend_on(airflow2):
    with DAG("d", schedule=None) as dag:
        WaitFor.partial(task_id="a", external_task_id="t").expand(external_dag_id=["x", "y"])
        ExternalTaskSensor.partial(task_id="b", external_dag_id="x").expand(external_task_id=["t", "u"])
        TriggerDagRunOperator.partial(task_id="c").expand_kwargs([{"trigger_dag_id": "z"}])

    assert [(each.kind, each.name, each.task_id, each.targets) for each in serialize_dag(dag).spec.references] == [
        ("watches", "x", "a", ("t",)),
        ("watches", "y", "a", ("t",)),
        ("watches", "x", "b", ("t", "u")),
        ("triggers", "z", "c", ()),
    ]


def test_a_state_that_a_run_cannot_have_is_rejected(airflow2):
    with pytest.raises(Exception, match="Use some of: queued, running, success, failed"):
        WaitFor(task_id="t", external_dag_id="up", allowed_states=["skipped"])
