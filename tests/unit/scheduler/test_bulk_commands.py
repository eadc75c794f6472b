"""Commands that take several steps. Most tests lower the work of a step, so that a few runs are enough."""

import contextlib
import dataclasses
import json
import uuid
from datetime import timedelta

import msgspec
import pytest
import sqlalchemy as sa

from windward.model.errors import ConflictError, NotFoundError, WindwardError
from windward.model.plans import Plan, Selection
from windward.model.states import RunState, TaskState
from windward.model.waits import TriggerWait
from windward.operators.standard.external_task import ExternalTaskMarker
from windward.protocol import commands, wire
from windward.protocol.commands import (
    Batch,
    ClearTaskInstances,
    DeleteDag,
    DeleteRun,
    MarkRuns,
    MarkTaskInstances,
    SetPaused,
    TriggerDagRun,
)
from windward.protocol.reports import Suspended, TriggerFired
from windward.protocol.task_api import Reply, SetVariable
from windward.queries import plans
from windward.scheduler import bulk, clear_and_mark
from windward.scheduler.messages import Barrier, FileRemoved, InboxMessage
from windward.scheduler.scheduler import Scheduler
from windward.scheduler.step import OFFLINE, SERVER
from windward.sdk.definitions.dag import DAG
from windward.store import backfills, bulk_commands, inbox, variables_and_connections
from windward.store.db import pages, schema

from support.simulation import START, work

ALL = Selection(dag_id="d")
RUNS = 8


class Sent:
    """A command in the inbox, as another process leaves it."""

    def __init__(self, sim, command):
        self.sim, self.command, self.row = sim, command, uuid.uuid4().hex
        with sim.store.write() as tx:
            now = inbox.database_time(tx)
            inbox.add_command(tx, self.row, wire.encode(command), "ana", now, now + timedelta(minutes=1))
        sim.scheduler.submit(InboxMessage(self.row, command, "ana"))
        sim.step()

    @property
    def has_ended(self):
        with self.sim.store.read() as tx:
            return not inbox.is_unanswered(tx, self.row)

    @property
    def progress(self):
        with self.sim.store.read() as tx:
            return bulk_commands.progress(tx, self.row)

    def step_until(self, condition):
        while not condition():
            assert not self.has_ended
            self.sim.step()
        assert not self.has_ended
        return self

    def result(self):
        self.sim.settle()
        with self.sim.store.read() as tx:
            reply = msgspec.msgpack.decode(inbox.replies(tx, [self.row])[self.row], type=Reply)
            chunks = bulk_commands.results(tx, self.row)
        if chunks and reply.error is None:
            reply = bulk.merged_reply(self.command, chunks)
        return reply.unwrap(self.command.reply_type)


def pipeline(tasks=2, **options):
    with DAG("d", start_date=START, schedule="@daily", catchup=False, is_paused_upon_creation=True, **options) as dag:
        for number in range(tasks):
            work(f"t{number}")
    return dag


def history(sim, dag, runs=RUNS, state=RunState.FAILED):
    """Give a paused DAG runs in that state, an hour apart."""
    sim.load(dag, path=f"/dags/{dag.dag_id}.py")
    dates = {f"r{number}": START + timedelta(hours=number) for number in range(runs)}
    sim.ask(Batch([TriggerDagRun(dag_id=dag.dag_id, run_id=name, logical_date=date) for name, date in dates.items()]))
    if state is not RunState.QUEUED:
        sim.ask(MarkRuns(Selection(dag_id=dag.dag_id), state))
    return dag


def use_small_steps(sim, monkeypatch):
    monkeypatch.setattr(pages, "ROWS_PER_PAGE", 3)
    sim.mode = dataclasses.replace(SERVER, work_per_step=30)
    sim.restart()


def crash(sim, mode=None):
    sim.scheduler = Scheduler(sim.store, sim.settings, mode or sim.mode)


def step_once_after_recovery(sim):
    """The step that ends the reading of the state also does one share of other work."""
    while not sim.scheduler.state:
        sim.step()


def count(sim, table, *conditions):
    with sim.store.read() as tx:
        return tx.scalar(sa.select(sa.func.count()).select_from(table).where(*conditions))


def states(sim, dag):
    return [run.state for run in sim.runs(dag)]


def audit_log(sim):
    with sim.store.read() as tx:
        rows = tx.execute(sa.select(schema.audit.c.event, schema.audit.c.detail).order_by(schema.audit.c.id))
        return [(event, json.loads(detail or "{}")) for event, detail in rows]


def preview_clear(sim, selection=ALL):
    with sim.store.read() as tx:
        return plans.plan_clear(tx, selection)


def new_backfill(sim, days, **options):
    start, end = START - timedelta(days=days), START - timedelta(days=1)
    intervals = plans.backfill_intervals(sim.dag("d"), start, end, sim.now, None)
    return commands.CreateBackfill(
        commands.BackfillRequest(dag_id="d", start=start, end=end, intervals=intervals, **options)
    )


def backfill_progress(sim, key):
    with sim.store.read() as tx:
        return backfills.progress(tx, backfills.by_id(tx, key))


@pytest.fixture
def dag(sim, monkeypatch):
    """A paused DAG with failed runs, and a scheduler that does little in each step."""
    made = history(sim, pipeline(max_active_runs=2))
    use_small_steps(sim, monkeypatch)
    return made


def test_a_small_command_is_one_commit(sim):
    dag = history(sim, pipeline())
    sent = Sent(sim, ClearTaskInstances(ALL))

    assert (sent.has_ended, sent.progress, states(sim, dag)) == (True, None, ["queued"] * RUNS)


@contextlib.contextmanager
def counting(sim):
    """Yield a list whose one item counts the statements that are executed, and the rows in their parameters."""
    counted = [0]

    def on_execute(_connection, _cursor, _statement, parameters, _context, is_many):
        counted[0] += len(parameters) if is_many else 1

    sa.event.listen(sim.store._engine, "before_cursor_execute", on_execute)
    yield counted
    sa.event.remove(sim.store._engine, "before_cursor_execute", on_execute)


LARGE = {
    "clear": lambda sim: ClearTaskInstances(ALL, preview_clear(sim).digest),
    "mark tasks": lambda _: MarkTaskInstances(ALL, TaskState.SUCCESS),
    "mark runs": lambda _: MarkRuns(ALL, RunState.SUCCESS),
    "delete the DAG": lambda _: DeleteDag("d"),
    "prune": lambda sim: commands.PruneRuns(sim.now + timedelta(days=1)),
    "backfill": lambda sim: new_backfill(sim, 2000),
    "batch": lambda _: Batch([DeleteRun("d", f"r{number}") for number in range(150)]),
    "import": lambda _: commands.SetMany([SetVariable(f"key{number}", "value") for number in range(500)]),
}


@pytest.mark.parametrize("name", LARGE)
def test_no_step_of_a_large_command_does_more_than_its_share(sim, name):
    history(sim, pipeline(tasks=25), runs=160)
    command, steps = LARGE[name](sim), []
    with counting(sim) as counted:
        sent = Sent(sim, command)
        instances = count(sim, schema.task_instance)
        while not sent.has_ended:
            steps.append(counted[0])
            counted[0] = 0
            sim.step()
            before, instances = instances, count(sim, schema.task_instance)
            assert before - instances <= 3000

    sent.result()
    assert len(steps) >= 2
    assert max(steps) < 1200


@pytest.mark.parametrize("mode", [SERVER, OFFLINE], ids=["server", "no server"])
def test_a_clear_changes_each_run_once_whenever_the_scheduler_crashes(sim, dag, mode):
    preview = preview_clear(sim)
    sent = Sent(sim, ClearTaskInstances(ALL, preview.digest))
    mode = dataclasses.replace(mode, work_per_step=30)
    crash(sim, mode)  # Planning starts over.
    sent.step_until(lambda: "queued" in states(sim, dag))
    sim.ask_now(MarkRuns(Selection(dag_id="d", run_ids=["r0"]), RunState.SUCCESS))
    fractions = []
    while not sent.has_ended:
        fractions.append(sent.progress.fraction)
        crash(sim, mode)
        step_once_after_recovery(sim)

    assert sent.result() == preview
    assert states(sim, dag) == ["success"] + ["queued"] * (RUNS - 1)
    assert audit_log(sim) == [("clear", {"runs": RUNS, "task_count": 2 * RUNS})]
    assert fractions == sorted(set(fractions))
    assert len(fractions) >= RUNS - 2


def test_a_large_command_whose_preview_is_out_of_date_changes_nothing(sim, dag):
    preview = preview_clear(sim)
    sim.ask(DeleteRun("d", f"r{RUNS - 1}"))
    sent = Sent(sim, ClearTaskInstances(ALL, preview.digest))
    assert not sent.has_ended

    with pytest.raises(ConflictError, match=r"Nothing was applied; preview again\.$"):
        sent.result()
    assert (set(states(sim, dag)), audit_log(sim)) == ({"failed"}, [])


def test_a_large_batch_is_checked_before_any_of_it_is_applied(sim, dag):
    with pytest.raises(NotFoundError, match="missing"):
        Sent(sim, Batch([DeleteRun("d", run_id) for run_id in ("r0", "r1", "r2", "missing")])).result()

    assert len(sim.runs(dag)) == RUNS


def test_a_large_batch_gives_the_reply_of_each_command(sim, dag):
    selections = [Selection(dag_id="d", run_ids=run_ids) for run_ids in (["r0", "r1"], ["r5"])]
    previews = [preview_clear(sim, selection) for selection in selections]
    batch = Batch([*map(ClearTaskInstances, selections), commands.SetNote("d", "r5", "again")])

    *cleared, noted = Sent(sim, batch).result()

    assert ([reply.unwrap(Plan) for reply in cleared], noted) == (previews, Reply())
    assert [event for event, _ in audit_log(sim)] == ["clear", "clear", "set_note"]


def test_an_error_that_only_shows_later_says_that_earlier_changes_stay(sim, dag):
    batch = Batch([ClearTaskInstances(ALL), commands.SetNote("d", "missing", "note")])

    with pytest.raises(NotFoundError, match=r"no run 'missing'.*its earlier changes stay"):
        Sent(sim, batch).result()
    assert set(states(sim, dag)) == {"queued"}


def test_a_clear_follows_markers_into_other_dags(sim, monkeypatch):
    with pipeline(tasks=0) as parent:
        for name in ("t0", "t1"):
            ExternalTaskMarker(task_id=f"to_{name}", external_dag_id="child", external_task_id=name)
    with DAG("child", start_date=START, schedule=None, is_paused_upon_creation=True) as child:
        work("t0"), work("t1"), work("other")
    history(sim, parent, runs=3)
    history(sim, child, runs=3, state=RunState.SUCCESS)
    use_small_steps(sim, monkeypatch)
    selection = Selection(dag_id="d", downstream=True)
    preview = preview_clear(sim, selection)

    sent = Sent(sim, ClearTaskInstances(selection, preview.digest)).step_until(lambda: "queued" in states(sim, parent))
    crash(sim)

    assert sent.result() == preview
    assert [sim.states(child, run) for run in range(3)] == [{"t0": "none", "t1": "none", "other": "success"}] * 3


def test_cleared_runs_start_oldest_first_whatever_the_order_of_the_selection(sim, dag):
    sim.ask(SetPaused(["d"], False, "none"))
    newest_first = Selection(dag_id="d", run_ids=[f"r{number}" for number in reversed(range(RUNS))])
    sent = Sent(sim, ClearTaskInstances(newest_first)).step_until(lambda: states(sim, dag).count("queued") == 3)
    assert (sim.launched, sim.runs(dag)[-1].reason.code) == ([], "bulk_command")

    sent.result()

    assert states(sim, dag) == ["running"] * 2 + ["queued"] * (RUNS - 2)
    assert sim.runs(dag)[-1].reason.code == "max_active_runs"


def test_a_cleared_task_with_depends_on_past_waits_for_a_run_that_is_cleared_later(sim, monkeypatch):
    dag = history(sim, pipeline(tasks=1, default_args={"depends_on_past": True}), runs=3, state=RunState.SUCCESS)
    with dag:
        work("slow", depends_on_past=False)
    sim.load(dag, path="/dags/d.py")
    sim.ask(SetPaused(["d"], False, "none"))
    sim.ask(ClearTaskInstances(Selection(dag_id="d", run_ids=["r2"])))
    sim.finish("t0")
    sim.start("slow")
    use_small_steps(sim, monkeypatch)

    Sent(sim, ClearTaskInstances(Selection(dag_id="d", run_ids=["r2", "r1", "r0"], tasks=[("t0", None)]))).result()

    assert [job.run.run_id for job in sim.jobs if job.task.task_id == "t0"] == ["r0"]


def test_no_run_starts_while_it_waits_to_be_marked_failed(sim, monkeypatch):
    dag = history(sim, pipeline(max_active_runs=1), state=RunState.QUEUED)
    sim.ask(SetPaused(["d"], False, "none"))
    use_small_steps(sim, monkeypatch)

    Sent(sim, MarkRuns(ALL, RunState.FAILED)).result()

    assert ({job.run.run_id for job in sim.jobs}, set(states(sim, dag))) == ({"r0"}, {"failed"})


def test_a_previewed_mark_leaves_a_run_whose_task_has_succeeded_meanwhile(sim, dag):
    sim.ask(SetPaused(["d"], False, "none"))
    sim.ask(ClearTaskInstances(Selection(dag_id="d", run_ids=[f"r{RUNS - 1}"])))
    job, selection = sim.start("t0"), Selection(dag_id="d", tasks=[("t0", None)])
    with sim.store.read() as tx:
        preview = plans.plan_mark(tx, selection, TaskState.FAILED)
    sent = Sent(sim, MarkTaskInstances(selection, TaskState.FAILED, preview.digest))
    sent.step_until(lambda: sent.progress.fraction)

    sim.finish(job)

    assert (len(sent.result().runs), sum(sent.result().skip_reasons.values())) == (RUNS - 1, 1)
    assert sim.states(dag)["t0"] == "success"


def test_a_later_command_on_the_same_dag_waits_its_turn_and_others_do_not(sim, dag):
    clear = Sent(sim, ClearTaskInstances(ALL))
    mark = Sent(sim, MarkRuns(Selection(dag_id="d", run_ids=[f"r{RUNS - 1}"]), RunState.SUCCESS))
    others = [Sent(sim, SetPaused(["d"], True)), Sent(sim, SetVariable("key", "value"))]
    sim.step()
    sim.step()
    assert [sent.has_ended for sent in (clear, mark, *others)] == [False, False, True, True]
    crash(sim)

    mark.result()

    assert states(sim, dag) == ["queued"] * (RUNS - 1) + ["success"]


def test_a_steady_stream_of_messages_does_not_stop_a_bulk_command(sim, dag):
    sent = Sent(sim, ClearTaskInstances(ALL))
    for _ in range(200):
        sim.now += timedelta(milliseconds=50)
        sim.scheduler.submit(Barrier())
        sim.step()

    assert sent.has_ended


def test_an_accepted_command_is_neither_withdrawn_nor_expired_nor_taken_twice(sim, dag):
    sent = Sent(sim, ClearTaskInstances(ALL))
    with sim.store.write() as tx:
        assert (inbox.unanswered_commands(tx), inbox.withdraw(tx, sent.row)) == ([], None)
        inbox.delete_expired(tx, inbox.database_time(tx) + timedelta(days=1))
    sim.scheduler.submit(InboxMessage(sent.row, sent.command, "ana"))

    assert (len(sent.result().runs), len(audit_log(sim))) == (RUNS, 1)
    with sim.store.write() as tx:
        inbox.delete_expired(tx, inbox.database_time(tx) + timedelta(days=1))
    assert count(sim, schema.bulk_chunk) == count(sim, schema.inbox) == 0


def test_a_bug_in_a_bulk_command_ends_it_and_does_not_block_scheduling(sim, dag, monkeypatch):
    sent = Sent(sim, ClearTaskInstances(ALL)).step_until(lambda: "queued" in states(sim, dag))
    monkeypatch.setattr(clear_and_mark.Clear, "change", lambda *_: 1 / 0)

    with pytest.raises(WindwardError, match=r"internal error.*earlier changes stay"):
        sent.result()
    sim.ask(SetPaused(["d"], False, "none"))
    assert sim.launched


@pytest.mark.parametrize("has_file", [True, False])
def test_a_dag_that_is_being_deleted_cannot_come_back(sim, dag, has_file):
    sim.ask(SetPaused(["d"], False, "none"))
    if not has_file:
        sim.send(FileRemoved("/dags/d.py"))
    sent = Sent(sim, DeleteDag("d")).step_until(lambda: len(sim.runs(dag)) < RUNS)
    crash(sim)
    sim.now += timedelta(days=3)
    for command in (TriggerDagRun(dag_id="d"), SetPaused(["d"], False), commands.SetNote("d", "r0", "note")):
        with pytest.raises(ConflictError, match="is being deleted"):
            sim.ask_now(command)
    if has_file:
        sim.load(dag, path="/dags/d.py")

    sent.result()
    sim.wait(days=3)

    assert (sim.runs(dag), sim.jobs, count(sim, schema.task_instance)) == ([], [], 0)
    if has_file:
        assert sim.dag("d").pause_reason == "it was deleted, but its file is still there"
    else:
        assert not sim.dag("d")
    assert [event for event, _ in audit_log(sim)] == ["delete_dag"]


@pytest.mark.parametrize("state", [RunState.QUEUED, RunState.FAILED])
def test_a_large_run_is_deleted_in_pages_and_never_runs_meanwhile(sim, monkeypatch, state):
    dag = history(sim, pipeline(tasks=20), runs=1, state=state)
    use_small_steps(sim, monkeypatch)
    sent = Sent(sim, DeleteRun("d", "r0")).step_until(lambda: count(sim, schema.task_instance) < 20)
    assert count(sim, schema.task_instance) > 10
    crash(sim)

    sim.ask_now(SetPaused(["d"], False, "none"))
    assert sim.ask_now(ClearTaskInstances(ALL)).runs == []

    sent.result()
    assert (sim.runs(dag), sim.jobs) == ([], [])


def test_deleting_reads_no_other_run_again(sim):
    dag = history(sim, pipeline(max_active_runs=1), runs=3, state=RunState.QUEUED)
    sim.ask(SetPaused(["d"], False, "none"))
    state = sim.scheduler.state

    sim.ask(DeleteRun("d", "r1"))
    sim.finish("t0"), sim.finish("t1")

    assert [(run.run_id, run.state) for run in sim.runs(dag)] == [("r0", "success"), ("r2", "running")]
    assert sim.scheduler.state is state


def test_a_dag_whose_tasks_had_waited_for_a_slot_can_be_deleted_and_defined_again(sim):
    dag = history(sim, pipeline(default_args={"pool": "later"}), state=RunState.QUEUED)
    sim.ask(SetPaused(["d"], False, "none"))
    sim.send(FileRemoved("/dags/d.py"))
    sim.ask(commands.SetPool("later", 4))
    sim.ask(MarkRuns(ALL, RunState.FAILED))
    sim.ask(DeleteDag("d"))

    history(sim, dag, runs=1, state=RunState.QUEUED)
    sim.ask(SetPaused(["d"], False, "none"))

    assert sim.launched == ["t0", "t1"]


def test_deleting_a_run_drops_its_callback_and_leaves_its_logs_to_garbage_collection(sim):
    dag = history(sim, pipeline(tasks=1, on_success_callback=print), runs=1, state=RunState.QUEUED)
    sim.ask(SetPaused(["d"], False, "none"))
    job = sim.start("t0")
    sim.send(FileRemoved("/dags/d.py"))  # The callback has to wait.
    sim.finish(job)
    assert count(sim, schema.callback) == 1

    sim.ask(DeleteRun("d", "r0"))
    sim.load(dag, path="/dags/d.py")

    assert (sim.jobs, count(sim, schema.stale_log, schema.stale_log.c.log == job.log)) == ([], 1)


def test_prune_counts_its_runs_across_a_crash(sim, dag):
    sent = Sent(sim, commands.PruneRuns(sim.now + timedelta(days=1), ("d",)))
    sent.step_until(lambda: len(sim.runs(dag)) < RUNS - 1)
    crash(sim)

    assert (sent.result(), len(sim.runs(dag)), len(audit_log(sim))) == (RUNS - 1, 1, 1)


def test_a_backfill_starts_only_once_it_has_all_its_dates(sim, dag):
    sent = Sent(sim, new_backfill(sim, 20)).step_until(lambda: count(sim, schema.backfill_item))
    crash(sim)
    sent.step_until(lambda: count(sim, schema.backfill_item) > 10)
    assert sim.jobs == []

    progress = backfill_progress(sim, sent.result())

    assert (progress.running, progress.waiting, count(sim, schema.backfill)) == (2, 18, 1)


def test_a_large_backfill_is_retried_and_cancelled_in_steps(sim, monkeypatch):
    sim.load(pipeline(tasks=1))
    key = sim.ask(new_backfill(sim, 150, max_active_runs=150))
    sim.ask(MarkTaskInstances(ALL, TaskState.FAILED))
    use_small_steps(sim, monkeypatch)

    retry = Sent(sim, commands.UpdateBackfill(key, "retry")).step_until(lambda: backfill_progress(sim, key).waiting)
    assert backfill_progress(sim, key).failed == 50
    crash(sim)
    cancel = Sent(sim, commands.UpdateBackfill(key, "cancel"))
    retry.result(), cancel.result()

    progress = backfill_progress(sim, key)
    assert (progress.waiting, progress.running, progress.failed + progress.left_alone) == (0, 0, 150)


def test_an_import_is_checked_first_and_then_survives_a_crash(sim, dag):
    changes = [SetVariable(f"key{number}", "value") for number in range(30)]
    with pytest.raises(WindwardError, match="must have 1 to"):
        Sent(sim, commands.SetMany([*changes, SetVariable("", "value")])).result()
    assert count(sim, schema.variable) == 0

    sent = Sent(sim, commands.SetMany(changes)).step_until(lambda: count(sim, schema.variable) > 5)
    crash(sim)
    sent.result()

    assert count(sim, schema.variable) == len(audit_log(sim)) == 30


def test_a_key_rotation_keeps_the_old_key_until_every_value_has_the_new_one(sim, dag):
    keys = [f"key{number}" for number in range(10)]
    sim.ask(commands.SetMany([SetVariable(key, "value") for key in keys]))
    earlier = Sent(sim, ClearTaskInstances(ALL))
    sim.settle()
    [old_key] = sim.store.cipher.keys()
    sent = Sent(sim, commands.RotateKey()).step_until(lambda: len(sim.store.cipher.keys()) == 2)
    for _ in range(4):
        sim.step()
    crash(sim)
    assert old_key in sim.store.cipher.keys()  # noqa: SIM118

    sent.result()

    assert len({old_key, *sim.store.cipher.keys()}) == 2 * len(sim.store.cipher.keys())
    assert len(earlier.result().runs) == RUNS
    with sim.store.read() as tx:
        assert {variables_and_connections.get_variable(tx, key) for key in keys} == {"value"}


def test_a_task_that_is_deferred_during_a_key_rotation_resumes(sim):
    history(sim, pipeline(tasks=1), runs=1, state=RunState.QUEUED)
    sim.ask(SetPaused(["d"], False, "none"))
    launch = sim.start("t0").id
    sim.send(Suspended(launch=launch, awaited=TriggerWait("a.B"), state=TaskState.DEFERRED, resume_state=b'"kept"'))

    sim.ask(commands.RotateKey())
    sim.send(TriggerFired(sim.triggers[0].id, b"1"))

    assert sim.start("t0").resume.resume_state == b'"kept"'
