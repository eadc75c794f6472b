from datetime import timedelta

from simulation import START, work

from windward import DAG
from windward.runner.timetables import consult
from windward.sdk.timetables import DagRunInfo, DataInterval, Timetable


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


def loaded(sim):
    with DAG("d", start_date=START, schedule=EveryThirdDay()) as dag:
        work("a")
    sim.load(dag)
    return dag


def answer_all(sim, dag):
    while sim.consultations:
        sim.send(consult(sim.consultations.pop(), dag))


def test_runs_follow_what_a_runner_says_of_the_timetable(sim):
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
    assert "timetable is being asked" in str(sim.runs(dag)[-1].reason)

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
