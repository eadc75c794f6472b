from datetime import timedelta

import pytest
from msgspec.structs import replace

from windward import DAG
from windward.protocol.commands import DeleteDag, SetPaused
from windward.protocol.jobs import CountDue
from windward.queries import backfills
from windward.runner.schedules import evaluate_timetable
from windward.scheduler.messages import FileRemoved
from windward.sdk.timetables import DagRunInfo, DataInterval, Timetable

from support.simulation import START, work


class EveryThirdDay(Timetable):
    """Each run is due an hour after its interval."""

    broken = False

    def next_dagrun_info(self, *, last_automated_data_interval, restriction):
        if self.broken:
            raise ValueError("no calendar")
        start = last_automated_data_interval.end if last_automated_data_interval else restriction.earliest
        return DagRunInfo(start.add(days=3, hours=1), DataInterval(start, start.add(days=3)))

    def infer_manual_data_interval(self, *, run_after):
        return DataInterval(run_after.subtract(days=3), run_after)


def loaded(sim, timetable=EveryThirdDay, **options):
    with DAG("d", start_date=START, schedule=timetable(), **options) as dag:
        work("a")
    sim.load(dag)
    return dag


def answer_all(sim, dag):
    while sim.timetable_calls:
        sim.send(evaluate_timetable(sim.timetable_calls.pop(), dag))


def test_runs_follow_the_timetable_as_a_runner_evaluates_it(sim):
    answer_all(sim, dag := loaded(sim))
    assert [run.logical_date.day for run in sim.runs(dag)] == [1, 4, 7]

    sim.restart()
    answer_all(sim, dag)
    sim.wait(days=1, hours=12, minutes=59)
    assert len(sim.runs(dag)) == 3
    sim.wait(minutes=1)
    assert sim.runs(dag)[-1].run_after == START + timedelta(days=12, hours=1)


def test_a_manual_run_waits_for_its_interval(sim):
    answer_all(sim, dag := loaded(sim))
    sim.trigger(dag)
    assert "waits for its timetable to compute its data interval" in str(sim.runs(dag)[-1].reason)

    answer_all(sim, dag)

    run = sim.runs(dag)[-1]
    assert (run.state, run.interval_end - run.interval_start) == ("running", timedelta(days=3))


def test_a_timetable_that_raises_sets_its_dag_aside_until_the_file_is_fixed(sim):
    dag = loaded(sim)
    dag.timetable.broken = True
    answer_all(sim, dag)
    assert "ValueError: no calendar" in sim.dag("d").problem

    answer_all(sim, dag := loaded(sim))

    assert len(sim.runs(dag)) == 3


@pytest.mark.parametrize(("choice", "days"), [("as_specified", [1, 4, 7]), ("latest", [7]), ("none", [])])
def test_a_paused_dag_knows_its_due_runs_and_can_skip_them(sim, choice, days):
    answer_all(sim, dag := loaded(sim, is_paused_upon_creation=True))
    with sim.store.read() as tx:
        due = backfills.runs_due(tx, sim.dag("d"), sim.now)
    assert (due.runs, due.truncated) == (3, False)

    sim.ask(SetPaused(["d"], False, choice, due.last))
    answer_all(sim, dag)

    assert [run.logical_date.day for run in sim.runs(dag)] == days
    assert (sim.dag("d").next_interval.start.day, sim.dag("d").backlog) == (10, None)


class EveryThirdDayOrTheLatest(EveryThirdDay):
    def next_dagrun_info(self, *, last_automated_data_interval, restriction):
        last = last_automated_data_interval
        if not restriction.catchup:
            last = DataInterval(restriction.earliest.add(days=3), restriction.earliest.add(days=6))
        return super().next_dagrun_info(last_automated_data_interval=last, restriction=restriction)


@pytest.mark.parametrize(("timetable", "latest"), [(EveryThirdDay, None), (EveryThirdDayOrTheLatest, 7)])
def test_a_count_that_runs_out_of_time_says_so_and_never_takes_an_old_run_for_the_latest(sim, timetable, latest):
    dag = loaded(sim, timetable, is_paused_upon_creation=True)
    until = sim.now if latest else sim.now + timedelta(days=100)

    due = evaluate_timetable(
        replace(sim.timetable_calls.pop(), due=CountDue(until=until, seconds=0, listed=5)), dag
    ).due

    assert (due.backlog.runs, due.backlog.truncated, due.latest and due.latest.start.day) == (1, True, latest)


def test_the_result_for_a_dag_that_has_been_deleted_meanwhile_is_dropped(sim):
    dag = loaded(sim)
    sim.send(FileRemoved("/dags/a.py"))
    sim.ask(DeleteDag("d"))

    assert sim.send(evaluate_timetable(sim.timetable_calls.pop(), dag)).error is None
    answer_all(sim, dag := loaded(sim))
    assert len(sim.runs(dag)) == 3
