"""The kill drill: the server, the local worker and the fork server are killed, frozen and restarted during a catch-up.

Each kind of fault comes once. `KILLS=100 pytest -s` makes each test longer and shows its figures, and KILLS_SEED picks
other moments.
"""

import contextlib
import itertools
import os
import random
import re
import signal
import statistics
import time
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta

import psutil
import pytest

from windward.logs.reader import read_log
from windward.model.assets import name_key
from windward.model.states import TaskState
from windward.queries.log_reader import LogReader
from windward.store import assets, runs

from support import task_journal
from support.instance import WindwardInstance

pytestmark = pytest.mark.drill

KILLS, SEED = int(os.environ.get("KILLS", 0)), int(os.environ.get("KILLS_SEED", 1))
FIRST_DAY = datetime(2000, 1, 1, tzinfo=UTC)

DAGS = """
import asyncio, subprocess
from airflow.sdk import BaseOperator, BaseSensorOperator
from airflow.triggers.base import BaseTrigger, TriggerEvent
from task_journal import task_lock, stubborn_child, record_event

done = Asset("drill://done")
with_retries = dict(retries=9, retry_delay=timedelta(0))
with_callback = dict(with_retries, on_success_callback=lambda context: record_event("called back", context["ti"]))

def work(seconds, numbers=range(10)):
    for number in numbers:
        print(f"<line {number}>", flush=True)
        time.sleep(seconds / len(numbers))

def on_failure(context):
    record_event("told of failure", context["ti"])

class Sensor(BaseSensorOperator):
    def execute(self, context):
        self.pokes = 0
        with task_lock(context["ti"]):
            super().execute(context)

    def poke(self, context):
        work(0.02, [self.pokes])
        self.pokes += 1
        return self.pokes == 10

class Pause(BaseTrigger):
    def __init__(self, run_id):
        super().__init__()
        self.of_run = run_id

    def serialize(self):
        return f"{__name__}.Pause", {"run_id": self.of_run}

    async def run(self):
        note("triggers", self.of_run)
        await asyncio.sleep(1)
        yield TriggerEvent(self.of_run)

class Deferring(BaseOperator):
    def execute(self, context):
        with task_lock(context["ti"]):
            work(0.2, range(5))
        self.defer(trigger=Pause(context["run_id"]), method_name="resume")

    def resume(self, context, event):
        with task_lock(context["ti"], is_resumed=True):
            assert event == context["run_id"]
            work(0.2, range(5, 10))

def note_run(context):
    note("run_callbacks", context["run_id"])

with DAG("days", schedule="@daily", start_date=datetime(2000, 1, 1), end_date=LAST_DAY, catchup=True,
         max_active_runs=2, on_success_callback=note_run, on_failure_callback=note_run):

    @task(**with_callback)
    def first(ti=None, ds=None):
        with task_lock(ti) as lock:
            child = stubborn_child(lock, stderr=subprocess.DEVNULL)
            work(0.3)
            child.kill(), child.wait()
            return [f"{ds} a", f"{ds} b"]

    @task(**with_callback)
    def each(item, ti=None):
        with task_lock(ti):
            work(0.1)
            return item

    @task(**with_callback)
    def flaky(items, ti=None):
        with task_lock(ti):
            assert ti.try_number > 1
            work(0)
            return list(items)

    @task(outlets=[done], **with_callback)
    def last(items, ti=None, outlet_events=None):
        with task_lock(ti):
            work(0)
            outlet_events[done].extra = {"items": items}

    @task(on_failure_callback=on_failure)
    def pay(ti=None, ds=None):
        with task_lock(ti):
            work(0.8, range(5))
            ti.xcom_push("receipt", ds)
            assert ti.xcom_pull("pay", key="receipt") == ds
            work(0.8, range(5, 10))

    last(flaky(each.expand(item=first())))
    pay()
    Sensor(task_id="sensor", poke_interval=0.15, **with_retries)
    Deferring(task_id="deferring", on_failure_callback=on_failure)

with DAG("consumer", schedule=[done], max_active_runs=1):

    @task(**with_callback)
    def take(ti=None, triggering_asset_events=None):
        with task_lock(ti, events=[[e.source_run_id, e.extra["items"]] for e in triggering_asset_events[done]]):
            work(0.1)

    take()
"""
UPSTREAM = {"each": [("first", -1)], "flaky": [("each", 0), ("each", 1)], "last": [("flaky", -1)]}
WITHOUT_RETRIES = {"pay", "deferring"}
WITH_SUCCESS_CALLBACK = {"first", "each", "flaky", "last", "take"}
INSTANCES_PER_DAY = 8


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Faults:
    """The faults that the drill causes. The drill restarts the server if one leaves none."""

    def __init__(self, windward, rng):
        self.windward, self.random = windward, rng

    # These must cost no task anything.

    def kill_server(self):
        self.windward.stop(signal.SIGKILL)

    def kill_server_for_long(self):
        self.kill_server()
        time.sleep(self.random.uniform(1, 3))

    def kill_server_twice(self):
        """Kill the next server too, while it starts or adopts the tasks."""
        self.kill_server()
        self._kill_starting_server()

    def terminate_server(self):
        assert self.windward.stop(signal.SIGTERM) == 0

    def freeze_server(self):
        self._freeze([psutil.Process(self.windward.server.pid)], longest=8)

    def freeze_worker(self):
        self._freeze(self.windward.local_workers(), longest=4)

    def freeze_fork_server(self):
        self._freeze(self.windward.fork_servers(), longest=4)

    # These interrupt the tasks that are running.

    def kill_worker(self):
        send(self.windward.local_workers(), signal.SIGKILL)

    def terminate_worker(self):
        send(self.windward.local_workers(), signal.SIGTERM)

    def kill_fork_server(self):
        send(self.windward.fork_servers(), signal.SIGKILL)

    def terminate_fork_server(self):
        send(self.windward.fork_servers(), signal.SIGTERM)

    def kill_server_then_worker(self):
        self.kill_server()
        time.sleep(self.random.uniform(0, 1))
        self.kill_worker()

    def kill_everything(self, spared=()):
        processes = self.windward.processes()
        self.kill_server()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name() not in spared:
                    process.kill()

    def kill_python_twice(self):
        """Leave nothing to clean up after the tasks' commands, and kill the next server while it recovers."""
        self.kill_everything(spared=("sh", "sleep"))
        self._kill_starting_server()

    def _kill_starting_server(self):
        self.windward.spawn()
        time.sleep(self.random.uniform(0.3, 2.5))
        self.kill_server()

    def _freeze(self, processes, longest):
        assert processes
        send(processes, signal.SIGSTOP)
        try:
            time.sleep(self.random.uniform(0.2, longest))
        finally:
            send(processes, signal.SIGCONT)


HARMLESS = [
    Faults.kill_server,
    Faults.kill_server_for_long,
    Faults.kill_server_twice,
    Faults.terminate_server,
    Faults.freeze_server,
    Faults.freeze_worker,
    Faults.freeze_fork_server,
]
INTERRUPTING = [
    Faults.kill_worker,
    Faults.terminate_worker,
    Faults.kill_fork_server,
    Faults.terminate_fork_server,
    Faults.kill_server_then_worker,
    Faults.kill_everything,
    Faults.kill_python_twice,
]


class Drill:
    """Causes faults at random moments of a catch-up, and then lets it finish."""

    def __init__(self, windward):
        self.windward, self.random = windward, random.Random(SEED)
        #: The keys of the task instances that the store has shown as successful.
        self.confirmed = set()
        #: Seconds from each fault, or from the restart that follows it, to the next start of a task.
        self.delays = []
        self.days = []

    def run(self, kinds):
        task_journal.install(self.windward)
        self._write_dags(last_day=None)
        self.windward.start()
        self._wait_for_a_start(since=0)
        faults = Faults(self.windward, self.random)
        rounds = (self.random.sample(kinds, len(kinds)) for _ in itertools.count())
        for fault in itertools.islice(itertools.chain.from_iterable(rounds), KILLS or len(kinds)):
            time.sleep(self.random.uniform(0, 1.5))
            fault(faults)
            self.delays.append(self._resume())
        self._finish()

    def _resume(self):
        """Start a server if there is none, and return the seconds until a task begins."""
        assert "Traceback" not in self.windward.output
        since = time.monotonic()
        if not self.windward.server:
            self.windward.spawn()
        self._confirm()
        return self._wait_for_a_start(since) - since

    def _confirm(self):
        """Record the successes in the journal. Such a task must never begin again."""
        stored = self.windward.query(runs.instances_in_states, [TaskState.SUCCESS])
        keys = {(run.dag_id, run.run_id, task.task_id, task.map_index) for run, task in stored}
        assert self.confirmed <= keys
        for key in keys - self.confirmed:
            task_journal.record(self.windward.root, "confirmed", key=key)
        self.confirmed = keys

    def _wait_for_a_start(self, since):
        """Return when a task began under the present server. An earlier server's worker may still begin one too."""

        def starts():
            own = {process.pid for process in psutil.Process(self.windward.server.pid).children(recursive=True)}
            lines = task_journal.journal(self.windward.root)
            return [line for line in lines if line["what"] == "began" and line["at"] > since and line["of"] in own]

        return self.windward.wait(starts, "for a task to begin")[0]["at"]

    def _finish(self):
        windward = self.windward
        windward.stop(signal.SIGKILL)
        self.days = [FIRST_DAY + timedelta(day) for day in range(len(windward.runs("days")) + 2)]
        self._write_dags(last_day=self.days[-1].timetuple()[:3])
        self._resume()
        windward.wait_for_runs("days", len(self.days))
        windward.wait(lambda: not windward.query(assets.pending_deliveries), "for every event to make a run")
        windward.wait(lambda: not windward.query(runs.live_runs), "for every run to end")
        self._confirm()

    def _write_dags(self, last_day):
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
        elif line["what"] in ("confirmed", "called back"):
            assert key in ended, f"a success that never was: {line}"
            relied_on.add(key)


def check_events(windward, lines):
    """Each day's event reached one run of the consumer."""
    days, taken = windward.runs("days"), defaultdict(list)
    for line in (line for line in lines if "events" in line):
        assert taken[line["key"][1]] in ([], line["events"]), "a run's events changed between its attempts"
        taken[line["key"][1]] = line["events"]
    assert sorted(itertools.chain(*taken.values())) == [
        [run.run_id, [f"{run.logical_date:%F} {letter}" for letter in "ab"]] for run in days
    ]
    assert len(windward.query(assets.events_of_asset, name_key("drill://done"))) == len(days)


def check_logs(windward, attempts):
    """A successful attempt's log has each of its lines once, in order. Any other has the first of them."""
    for key, of_task in attempts.items():
        for attempt in of_task:
            log = "".join(read_log(LogReader(windward.store, windward.settings, attempt.log)))
            numbers = [int(number) for number in re.findall(r"<line (\d+)>", log)]
            assert numbers == list(range(10 if attempt.state == "success" else len(numbers))), (key, log)


def check_callbacks(drill, failed):
    windward = drill.windward

    def keys(what):
        return {tuple(line["key"]) for line in task_journal.journal(windward.root) if line["what"] == what}

    succeeded = {key for key in drill.confirmed if key[2] in WITH_SUCCESS_CALLBACK}
    run_ids = {run.run_id for run in windward.runs("days")}
    windward.wait(lambda: keys("called back") == succeeded, "for the success callbacks")
    windward.wait(lambda: keys("told of failure") == failed, "for the failure callbacks")
    windward.wait(lambda: set(windward.notes("run_callbacks")) == run_ids, "for the runs' callbacks")


def run_drill(windward, kinds):
    """Run the drill and check what holds under any fault. Return each task's attempts, and the count of its starts."""
    drill = Drill(windward)
    drill.run(kinds)
    days, consumers = windward.runs("days"), windward.runs("consumer")
    attempts = {
        (run.dag_id, run.run_id, task.task_id, task.map_index): of_task
        for run in (*days, *consumers)
        for task, of_task in windward.instances(run.dag_id, run.run_id)
    }
    failed = attempts.keys() - drill.confirmed
    check_callbacks(drill, failed)
    assert windward.stop() == 0
    windward.wait(lambda: not windward.processes(), "for every process to end")

    lines = task_journal.journal(windward.root)
    starts = Counter((*line["key"], "is_resumed" in line) for line in lines if line["what"] == "began")
    check_order(lines)
    check_events(windward, lines)
    check_logs(windward, attempts)
    assert "Traceback" not in windward.output
    assert [run.logical_date for run in days] == drill.days
    assert len(attempts) == INSTANCES_PER_DAY * len(days) + len(consumers)
    assert {key: count for key, count in starts.items() if key[2] in WITHOUT_RETRIES and count > 1} == {}
    assert {key[2] for key in failed} <= WITHOUT_RETRIES
    assert {attempt.failure.kind for key in failed for attempt in attempts[key]} <= {"Interrupted"}
    assert {run.run_id for run in (*days, *consumers) if run.state != "success"} == {key[1] for key in failed}

    print(
        f"\n{len(drill.delays)} faults, seed {SEED}: {len(days) + len(consumers)} runs, {len(attempts)} tasks, "
        f"{starts.total()} starts, {len(failed)} failed without retries. To the next start of a task: "
        f"median {statistics.median(drill.delays):.1f} s, worst {max(drill.delays):.1f} s, "
        f"at a load average of {os.getloadavg()[2]:.1f}."
    )
    return attempts, starts


def test_a_lost_server_or_a_short_freeze_at_any_moment_fails_and_repeats_nothing(tmp_path):
    with WindwardInstance(tmp_path) as windward:
        attempts, starts = run_drill(windward, HARMLESS)

        for key, of_task in attempts.items():
            expected = ["failed", "success"] if key[2] == "flaky" else ["success"]
            assert [attempt.state for attempt in of_task] == expected, (key, of_task)
            assert starts[*key, False] == len(expected), key
        assert sorted(windward.notes("triggers")) == [run.run_id for run in windward.runs("days")]


def test_a_lost_worker_or_fork_server_at_any_moment_repeats_no_task_without_retries(tmp_path):
    with WindwardInstance(tmp_path) as windward:
        attempts, _ = run_drill(windward, INTERRUPTING)

    assert any(of_task[-1].state == "failed" for of_task in attempts.values()), "no fault hit a task without retries"
