"""A fixed set of histories keeps every invariant, and would not if the scheduler had a bug."""

import inspect
import os
import subprocess
import sys
import textwrap

import pytest

from windward.engine import attempts, clear_and_mark, run, trigger_rules
from windward.executors import attached_worker
from windward.scheduler import launches, mutations, recovery, runs, tasks, waits
from windward.scheduler.scheduler import Scheduler
from windward.store import cluster
from windward.worker import lease_holder

from support.instance import ROOT
from system.chaos.faulty_store import FaultyStore
from system.chaos.invariants import InvariantError
from system.chaos.world import World

#: Histories that few seeds have: tasks that leave a graph and return, maps that grow, and relaunches after a clear.
RARE = [200_000 + seed for seed in (8, 13, 31, 47, 110, 186, 239, 266, 298, 313, 330, 333, 371, 402, 431)]
#: A task leaves its graph as it ends, and a resumed sensor is lost and starts a new try under the mutation hook.
RARE += [13_090, 13_529, 13_755]

#: For each bug: a function, a piece of its source, the replacement, and a pattern for the invariant that must fail.
BUGS = {
    "a cleared task does not wait for its old process": (
        launches.stop,
        "if not lease.holder and step.mode.runs_tasks:",
        "if True:",
        "twice at once|a lease outlasts its process",
    ),
    "a launch that lost its task can still report": (
        tasks._current_task,
        " and task.in_flight",
        "",
        "an attempt ends once|only the launch that owns|no step fails",
    ),
    "an unconfirmed commit is taken for a failed one": (
        Scheduler._check_unconfirmed_commit,
        "(replies, step) if sequence == step.state.counters.sequence else None",
        "None",
        "is sent to its worker|all work ends|nothing is left over|callbacks run|a reload changes nothing",
    ),
    "a former leader is not fenced off": (
        cluster.fence,
        '"held": epoch',
        '"held": tx.scalar(sa.select(owner.c.epoch))',
        "a former leader writes nothing",
    ),
    "pending events are forgotten at a restart": (
        recovery.Recovery.__init__,
        "self.state.assets.pending[delivery.dag_id].add(delivery)",
        "pass",
        "each event reaches its consumer|a reload changes nothing",
    ),
    "slots in use are forgotten at a restart": (
        recovery._read_run,
        "step.state.limits.update(task)",
        "pass",
        " holds|a reload changes nothing|free slots",
    ),
    "a run that was stopped can succeed": (
        run.final_state,
        "_stop_reason(run)",
        "None",
        "a failure fails its run",
    ),
    "a run keeps its place while it waits for a queued one": (
        trigger_rules.only_waits_for_other_runs,
        "return is_waiting",
        "return False",
        "no run waits for one that waits for it",
    ),
    "a lost attempt that had started is launched again for free": (
        attempts.relaunch,
        "and not was_only_waiting",
        "and False",
        "begins once for each try|uses a try",
    ),
    "the journal is ignored": (
        attached_worker.lost_launch_message,
        "progress = journal if",
        "progress = [] if",
        "begins once for each try|uses a try|costs no try",
    ),
    "a journal is trusted after its machine has lost power": (
        attached_worker.lost_launch_message,
        " + assume_started(launch)",
        "",
        "begins once for each try|uses a try",
    ),
    "a sensor on a lost machine is taken to be still asleep": (
        lease_holder.assume_started,
        ", SensorSleeping(launch, None)",
        "",
        "uses a try",
    ),
    "every launch of a dead worker counts as started": (
        attached_worker.lost_launch_message,
        "if is_complete else",
        "if False else",
        "costs no try",
    ),
    "a lost sensor uses a try": (
        attempts.relaunch,
        "record.max_tries += 1",
        "pass",
        "costs no try|retries are not exceeded",
    ),
    "a new leader ends the leases of local workers": (
        recovery._recover_lease,
        " and not lease.holder",
        "",
        "a lease outlasts its process|an active task has one launch|nothing is left over",
    ),
    "triggers are not started again": (
        waits.restart_triggers,
        "index.unstarted_triggers |= dict.fromkeys(deferred)",
        "pass",
        "all work ends",
    ),
    "a cleared gate keeps the iterations after it": (
        clear_and_mark.clear,
        "loops.remove_later_iterations(effects, run)",
        "pass",
        "an iteration follows only a gate with a result",
    ),
    "a SubDAG keeps running when its parent is paused": (
        runs._pause_subdags,
        "paused=parent.paused",
        "paused=False",
        "a SubDAG is paused with its parent",
    ),
    "a retry keeps the mutation of the try before": (
        mutations._needs_mutation,
        " and mutation.try_number == task.next_try_number",
        "",
        "the hook sees each try",
    ),
    "a trigger times out before it is adopted": (
        Scheduler._begin_step,
        ", times_out_triggers=not self.awaits_triggers, awaits_results=self.awaits_results",
        "",
        "adopted before any times out",
    ),
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with FaultyStore(tmp_path_factory.mktemp("chaos")) as faulty:
        yield faulty


def plant(monkeypatch, function, old, new):
    source, made = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(old) == 1, f"{function.__name__} has changed; plant the bug another way"
    exec(source.replace(old, new), function.__globals__, made)
    monkeypatch.setattr(function, "__code__", made[function.__name__].__code__)


@pytest.mark.parametrize("seeds", [RARE, pytest.param(range(100), marks=pytest.mark.drill)], ids=["rare", "first"])
def test_nothing_is_lost_or_doubled(store, seeds):
    count = 0
    for seed in seeds:
        (world := World(store, seed)).run()
        count += world.totals()["attempts"]

    assert count > 10 * len(seeds)


@pytest.mark.parametrize("count", [4, pytest.param(60, marks=pytest.mark.drill)])
def test_bulk_commands_survive_faults_between_their_steps(store, count):
    accepted = 0
    for seed in range(4, 10 * count, 10):
        (world := World(store, seed)).run()
        accepted += world.totals()["bulk commands"]

    assert accepted > count


@pytest.mark.drill
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(store, monkeypatch, bug):
    *change, broken = BUGS[bug]
    plant(monkeypatch, *change)

    with pytest.raises(InvariantError, match=broken) as caught:  # noqa: PT012
        for seed in range(500):
            World(store, seed).run()

    assert f"Seed {seed}." in caught.value.__notes__[0]
    assert "steps" in caught.value.__notes__[1]


@pytest.mark.drill
def test_a_seed_always_gives_the_same_history():
    def history(hash_seed):
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.check_output([sys.executable, "-m", "system.chaos", "7"], cwd=ROOT / "tests", env=environment)

    assert history("1") == history("2") != b""
