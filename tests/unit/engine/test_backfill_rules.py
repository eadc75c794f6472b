import pytest

from windward.engine import backfills
from windward.engine.run import start_run
from windward.model.reasons import ReasonCode
from windward.model.records import UNMAPPED, BackfillItem, Reprocess
from windward.model.schedules import Interval
from windward.model.states import RunState, TaskState
from windward.protocol.commands import BackfillRequest
from windward.protocol.reports import Outcome

from support.engine import NOW, day, execute, new_dag, new_effects, new_graph, new_run

CHAIN = new_graph({"task_id": "a"}, {"task_id": "b", "upstream": ("a",)})


def new_backfill(**request):
    request = BackfillRequest(dag_id="d", start=day(1), end=day(9), intervals=[], **request)
    return backfills.new_backfill(1, new_dag(), request, {}, NOW)


def date(number, result=None):
    return BackfillItem(backfill=1, position=number, interval=Interval(day(number), day(number + 1)), result=result)


def active(*numbers):
    return [new_run(new_dag(), CHAIN, number).record for number in numbers]


def test_dates_start_up_to_the_backfills_limit():
    backfill, waiting = new_backfill(max_active_runs=3), [date(4), date(5), date(6)]

    assert backfills.dates_to_start(backfill, waiting, active(3)) == waiting[:2]
    assert backfills.dates_to_start(backfill, waiting, active(1, 2, 3)) == []


@pytest.mark.parametrize(("running", "backwards", "starts"), [(5, False, True), (1, False, False), (5, True, False)])
def test_a_retried_date_starts_although_later_dates_fill_the_backfill(running, backwards, starts):
    backfill, retried = new_backfill(max_active_runs=1, backwards=backwards), date(2, RunState.FAILED)

    assert backfills.dates_to_start(backfill, [retried], active(running)) == ([retried] if starts else [])


@pytest.mark.parametrize(
    ("reprocess", "cleared"), [(Reprocess.MISSING, []), (Reprocess.FAILED, ["b"]), (Reprocess.ALL, ["a", "b"])]
)
def test_reprocess_decides_which_tasks_of_a_failed_run_run_again(reprocess, cleared):
    effects, run = new_effects(), new_run(new_dag(), CHAIN)
    start_run(effects, run)
    execute(effects, run.find("a", UNMAPPED))
    execute(effects, run.find("b", UNMAPPED), Outcome.FAILED)

    plan = backfills.plan_date(run.record, [task.record for task in run], [], CHAIN, (), reprocess)
    if not plan.skip_reason:
        backfills.rerun(effects, run, backfills.tasks_to_clear(run.record, plan, reprocess), new_backfill())

    assert [task.spec.task_id for task in run if task.state is TaskState.NONE] == cleared
    assert run.record.state is (RunState.QUEUED if cleared else RunState.FAILED)


def test_a_cancel_fails_a_queued_run_and_leaves_one_that_has_started():
    effects, queued, started = new_effects(), new_run(new_dag(), CHAIN), new_run(new_dag(), CHAIN)
    start_run(effects, started)
    execute(effects, started.find("a", UNMAPPED))

    assert [backfills.cancel_if_idle(effects, run) for run in (queued, started)] == [True, False]
    assert (queued.record.reason.code, started.record.state) == (ReasonCode.BACKFILL_CANCELLED, RunState.RUNNING)
