"""The kill drill. `KILLS=100 pytest -s` makes it long and shows its figures, and KILLS_SEED picks other moments."""

import contextlib
import itertools
import os
import random
import signal
import statistics
import time
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta

import psutil
import pytest

from windward.model.assets import name_key
from windward.model.states import TaskState
from windward.store import assets, runs

from support import task_journal
from support.instance import WindwardInstance

pytestmark = pytest.mark.drill

KILLS, SEED = int(os.environ.get("KILLS", 5)), int(os.environ.get("KILLS_SEED", 1))
FIRST_DAY = datetime(2000, 1, 1, tzinfo=UTC)

DAGS = """
import subprocess
from task_journal import task_lock, stubborn_child, record_event

done = Asset("drill://done")
arguments = dict(
    retries=9, retry_delay=timedelta(0), on_success_callback=lambda context: record_event("called back", context["ti"])
)

with DAG("days", schedule="@daily", start_date=datetime(2000, 1, 1), end_date=LAST_DAY, catchup=True,
         max_active_runs=2, default_args=arguments,
         on_success_callback=lambda context: note("run_callbacks", context["run_id"])):

    @task
    def first(ti=None, ds=None):
        with task_lock(ti) as lock:
            child = stubborn_child(lock, stderr=subprocess.DEVNULL)
            time.sleep(0.3)
            child.kill(), child.wait()
            return [f"{ds} a", f"{ds} b"]

    @task
    def each(item, ti=None):
        with task_lock(ti):
            time.sleep(0.1)
            return item

    @task
    def flaky(items, ti=None):
        with task_lock(ti):
            assert ti.try_number > 1
            return list(items)

    @task(outlets=[done])
    def last(items, ti=None, outlet_events=None):
        with task_lock(ti):
            outlet_events[done].extra = {"items": items}

    last(flaky(each.expand(item=first())))

with DAG("consumer", schedule=[done], max_active_runs=1, default_args=arguments):

    @task
    def take(ti=None, triggering_asset_events=None):
        with task_lock(ti, events=[[e.source_run_id, e.extra["items"]] for e in triggering_asset_events[done]]):
            time.sleep(0.1)

    take()
"""
UPSTREAM = {"each": [("first", -1)], "flaky": [("each", 0), ("each", 1)], "last": [("flaky", -1)]}


class Drill:
    def __init__(self, windward):
        self.windward, self.random = windward, random.Random(SEED)
        self.confirmed, self.kills = set(), Counter()
        #: Seconds from each restart, or each death of a warm parent, to the next start of a task.
        self.delays = []

    def run(self):
        self.write(last_day=None)
        self.windward.start()
        self.see_a_task_begin(0)
        kinds = [self.everything, self.server_alone, self.warm_parent, self.all_of_python, self.twice_in_a_row]
        rounds = (self.random.sample(kinds, len(kinds)) for _ in itertools.count())
        for kill in itertools.islice(itertools.chain.from_iterable(rounds), KILLS):
            time.sleep(self.random.uniform(0, 1.5))
            self.kills[kill.__name__] += 1
            kill()
            killed_at = time.monotonic()
            if self.windward.server:
                self.delays.append(self.see_a_task_begin(killed_at) - killed_at)
            else:
                self.delays.append(self.restart())
        return self.wind_down()

    def everything(self, spared=()):
        family = self.family()
        self.server_alone()
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name() not in spared:
                    process.kill()

    def all_of_python(self):
        """As `pkill -9 python` would: nothing is left to clean up after the tasks' commands."""
        self.everything(spared=("sh", "sleep"))

    def server_alone(self):
        self.windward.stop(signal.SIGKILL)

    def twice_in_a_row(self):
        """The second time while it starts, or recovers from the first."""
        self.all_of_python()
        self.windward.spawn()
        time.sleep(self.random.uniform(0.3, 2.5))
        self.server_alone()

    def warm_parent(self):
        for parent in psutil.Process(self.windward.server.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                parent.kill()

    def family(self):
        return psutil.Process(self.windward.server.pid).children(recursive=True)

    def restart(self):
        assert "Traceback" not in self.windward.output
        restarted_at = time.monotonic()
        self.windward.spawn()
        self.confirm()
        return self.see_a_task_begin(restarted_at) - restarted_at

    def confirm(self):
        """Whatever the store has once called a success must never begin again."""
        stored = self.windward.query(runs.instances_in_states, [TaskState.SUCCESS])
        keys = {(run.dag_id, run.run_id, task.task_id, task.map_index) for run, task in stored}
        assert self.confirmed <= keys
        for key in keys - self.confirmed:
            task_journal.record(self.windward.root, "confirmed", key=key)
        self.confirmed = keys

    def see_a_task_begin(self, since):
        """An orphan may still begin one, so it takes a task that a parent of the present server has forked."""

        def found():
            lines = task_journal.journal(self.windward.root)
            parents = {each.pid for each in psutil.Process(self.windward.server.pid).children()}
            return [each for each in lines if each["what"] == "began" and each["at"] > since and each["of"] in parents]

        return self.windward.wait(found, "for a task to begin")[0]["at"]

    def wind_down(self):
        """Gives how many days there are in all."""
        self.server_alone()
        days = len(self.windward.runs("days")) + 2
        self.write(last_day=(FIRST_DAY + timedelta(days - 1)).timetuple()[:3])
        self.restart()
        self.windward.wait_for_runs("days", days)
        self.windward.wait(lambda: not self.windward.query(assets.pending_deliveries), "for every event to make a run")
        self.windward.wait(lambda: not self.windward.query(runs.live_runs), "for every run to end")
        self.confirm()
        return days

    def write(self, last_day):
        self.windward.write_dag("days.py", DAGS.replace("LAST_DAY", f"datetime{last_day}" if last_day else "None"))


def check_order(lines):
    """Nothing begins beside itself, before its upstream, or after it or a task that follows it has been relied on."""
    ended, relied_on = set(), set()
    for line in lines:
        key = tuple(line["key"])
        assert line["what"] != "overlapped", line
        if line["what"] == "began":
            needs = {(*key[:2], *each) for each in UPSTREAM.get(key[2], ())}
            needs |= {("days", run_id, "last", -1) for run_id, _ in line.get("events", ())}
            assert needs <= ended, f"too early: {line}"
            assert key not in relied_on, f"once too often: {line}"
            relied_on |= needs
            ended.discard(key)
        elif line["what"] == "ended":
            ended.add(key)
        else:
            assert key in ended, f"a success that never was: {line}"
            relied_on.add(key)


def test_kills_at_any_moment_lose_and_double_nothing(tmp_path):
    with WindwardInstance(tmp_path) as windward:
        task_journal.install(windward)
        drill = Drill(windward)
        days = [FIRST_DAY + timedelta(each) for each in range(drill.run())]
        made, consumers = windward.runs("days"), windward.runs("consumer")

        def called_back():
            return {tuple(line["key"]) for line in task_journal.journal(tmp_path) if line["what"] == "called back"}

        windward.wait(lambda: called_back() == drill.confirmed, "for every task's callback")
        windward.wait(lambda: set(windward.notes("run_callbacks")) == {run.run_id for run in made}, "for the runs'")
        lines = task_journal.journal(tmp_path)

        check_order(lines)
        assert [run.logical_date for run in made] == days
        assert {run.state for run in (*made, *consumers)} == {"success"}
        assert len(drill.confirmed) == 5 * len(made) + len(consumers)
        taken = defaultdict(list)
        for line in (line for line in lines if "events" in line):
            assert taken[line["key"][1]] in ([], line["events"]), "a run's events changed between its attempts"
            taken[line["key"][1]] = line["events"]
        assert sorted(itertools.chain(*taken.values())) == [
            [run.run_id, [f"{run.logical_date:%F} {letter}" for letter in "ab"]] for run in made
        ]
        assert len(windward.query(assets.events_of_asset, name_key("drill://done"))) == len(made)

    begun = Counter(tuple(line["key"]) for line in lines if line["what"] == "began")
    print(
        f"\n{KILLS} kills {dict(drill.kills)}, seed {SEED}: {len(made) + len(consumers)} runs, {len(begun)} tasks, "
        f"{begun.total()} starts. To the next start of a task: "
        f"median {statistics.median(drill.delays):.1f} s, worst {max(drill.delays):.1f} s, "
        f"at a load average of {os.getloadavg()[2]:.1f}."
    )
