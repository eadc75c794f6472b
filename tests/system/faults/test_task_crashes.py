"""However a task's process ends, its attempt says why, and nothing that it started is left for the next."""

import contextlib
import os
import signal
import time

import psutil
import pytest

from support import task_journal
from support.instance import WindwardInstance

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("dying")]

HEAD = """
import ctypes, resource, signal, subprocess
from task_journal import task_lock, stubborn_child, record_event

def once(dag_id, **arguments):
    callbacks = {
        f"on_{event}_callback": lambda context, event=event: record_event(event, context["ti"])
        for event in ("success", "retry", "failure")
    }
    arguments = dict(retry_delay=timedelta(0), **callbacks, **arguments)
    return DAG(dag_id, schedule="@once", start_date=datetime(2024, 1, 1), default_args=arguments)
"""

#: What a task does, and what its attempt must then say.
DEATHS = {
    "exits": ("os._exit(0)", "exited with status 0"),
    "segfaults": ("ctypes.string_at(0)", "Segmentation fault"),
    "aborts": ("os.abort()", "Aborted"),
    "is_killed": ("signal.raise_signal(signal.SIGKILL)", "run out of memory"),
    "is_terminated": ("signal.raise_signal(signal.SIGTERM)", "SIGTERM"),
    "is_hung_up_on": ("signal.raise_signal(signal.SIGHUP)", "Hangup"),
    "replaces_itself": ("os.execv('/bin/sh', ['sh', '-c', 'exit 0'])", "exited with status 0"),
    "runs_out_of_memory": ("resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30)), bytes(2 << 30)", "MemoryError"),
}
DYING = f"""
with once("dying", retries=1):
    @task
    def die(how, ti=None):
        with task_lock(ti) as lock:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            stubborn_child(lock, stderr=subprocess.DEVNULL)
            eval(how)

    die.expand(how={[how for how, _ in DEATHS.values()]})
"""

OVERRUNNING = """
with once("overrunning", execution_timeout=timedelta(seconds=3)):
    @task
    def in_c(ti=None):
        with task_lock(ti) as lock:
            # A daemon whose parent has gone, a command with no environment, and a fork in a session of its own.
            apart = dict(pass_fds=[lock.fileno()], start_new_session=True)
            subprocess.run(["sh", "-c", "sleep 300 >/dev/null 2>&1 &"], **apart)
            subprocess.run(["/bin/sh", "-c", "sleep 300 &"], env={}, **apart)
            if not (pid := os.fork()):
                os.setsid()
                os.fork() or time.sleep(300)
                os._exit(0)
            os.waitpid(pid, 0)
            warned = "trap 'echo >> $SIGNALS/warned.notes' TERM; echo; while :; do sleep 1; done"
            subprocess.Popen(["sh", "-c", warned], pass_fds=[lock.fileno()], stdout=subprocess.PIPE).stdout.readline()
            ctypes.PyDLL(None).sigblock(-1)
            record_event("stuck", ti)
            ctypes.PyDLL(None).sleep(300)

    @task
    def frozen(ti=None):
        with task_lock(ti) as lock:
            stubborn_child(lock)
            signal.raise_signal(signal.SIGSTOP)

    @task
    def in_its_child(ti=None):
        with task_lock(ti) as lock:
            subprocess.run(["sh", "-c", "trap '' TERM; (sleep 300 & wait) & wait"], pass_fds=[lock.fileno()])

    in_c(), frozen(), in_its_child()
"""

#: Told to stop, one of its tasks fails, and the other makes out that it has finished.
HELD = """
with once(NAME, retries=1):
    @task
    def hold(swallows, ti=None):
        with task_lock(ti) as lock:
            child = stubborn_child(lock, stderr=subprocess.DEVNULL)
            try:
                record_event("holding", ti)
                pass_gate(NAME)
            except BaseException:
                if swallows:
                    return
                raise
            child.kill()
            record_event("done", ti)

    hold.expand(swallows=[False, True])
"""


@contextlib.contextmanager
def serving(root):
    with WindwardInstance(root, WINDWARD__CORE__KILLED_TASK_CLEANUP_TIME="2") as instance:
        task_journal.install(instance)
        yield instance.start()


@pytest.fixture(scope="module")
def windward(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("dying")) as instance:
        yield instance


def seen(windward, what, dag_id, task_id=None, count=0):
    windward.wait(
        lambda: len(task_journal.seen(windward.root, what, dag_id, task_id)) >= count, f"for {count} of {what}"
    )
    return task_journal.seen(windward.root, what, dag_id, task_id)


def hold(windward, name):
    windward.write_dag(f"{name}.py", f"NAME = {name!r}{HEAD}{HELD}")
    return seen(windward, "holding", name, count=2)


def check_that_both_are_interrupted_and_retried(windward, name):
    windward.wait(lambda: len(seen(windward, "holding", name)) == 4 or windward.runs(name)[0].ended_at)
    windward.open_gate(name)

    assert windward.wait_for_runs(name)[0].state == "success"
    assert [len(seen(windward, what, name)) for what in ("done", "failure", "overlapped")] == [2, 0, 0]
    assert len(seen(windward, "retry", name, count=2)) == 2
    for _, (lost, retried) in windward.instances(name):
        assert (lost.state, lost.failure.kind, retried.state) == ("failed", "Interrupted", "success")


def test_a_task_that_dies_fails_with_the_cause_and_is_retried_alone_with_its_callbacks(windward):
    windward.write_dag("dying.py", HEAD + DYING)
    windward.wait_for_runs("dying")

    for (task, attempts), (_, cause) in zip(windward.instances("dying"), DEATHS.values(), strict=True):
        assert task.state == "failed"
        assert [cause in str(each.failure) for each in attempts] == [True, True], attempts
    for callback, attempt in (("retry", 1), ("failure", 2)):
        calls = seen(windward, callback, "dying", count=len(DEATHS))
        assert sorted((line["key"][3], line["attempt"]) for line in calls) == [(n, attempt) for n in range(len(DEATHS))]
    assert seen(windward, "overlapped", "dying") == []


def test_a_timeout_is_enforced_from_outside_on_all_that_the_task_started(windward):
    windward.write_dag("overrunning.py", HEAD + OVERRUNNING)
    windward.wait_for_runs("overrunning")

    for task, [attempt] in windward.instances("overrunning"):
        assert (task.state, attempt.failure.kind) == ("failed", "AirflowTaskTimeout")
    seen(windward, "failure", "overrunning", count=3)
    windward.wait(
        lambda: all(task_journal.is_free(windward.root, line) for line in seen(windward, "began", "overrunning"))
    )
    assert len(windward.notes("warned")) == len(seen(windward, "stuck", "overrunning")), "TERM comes before KILL"


def test_a_callback_that_dies_changes_no_result_and_is_not_called_for_ever(windward):
    body = """
        def die(context):
            note("callback_died")
            os._exit(1)

        with DAG("called", schedule="@once", start_date=datetime(2024, 1, 1), on_success_callback=die):
            task(lambda: None, task_id="a", on_success_callback=die)() >> EmptyOperator(task_id="b")
    """
    windward.write_dag("called.py", body)

    windward.wait(lambda: windward.output.count("exited with status 1") == 2)

    assert windward.wait_for_runs("called")[0].state == "success"
    assert len(windward.notes("callback_died")) == 2


def test_a_launch_that_never_reached_its_task_costs_no_retry(windward):
    body = """
        if "WINDWARD_JOB" in os.environ:
            note("launches")
            count = len(Path(os.environ["SIGNALS"], "launches.notes").read_text())
            if count == 1:
                os._exit(0)
            if count == 2:
                raise ConnectionRefusedError("not up yet")

        with DAG("early", schedule="@once", start_date=datetime(2024, 1, 1)):
            task(lambda ti: note("early", ti.try_number), task_id="a")()
    """
    windward.write_dag("early.py", body)

    assert windward.wait_for_runs("early")[0].state == "success"
    assert (len(windward.notes("launches")), windward.notes("early")) == (3, ["1"])


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGINT"])
def test_a_task_whose_fork_server_is_ended_is_interrupted_even_if_it_catches_the_exception(windward, name):
    os.kill(hold(windward, name)[0]["of"], signal.Signals[name])

    check_that_both_are_interrupted_and_retried(windward, name)


def test_a_parse_whose_fork_server_is_killed_is_no_import_error(windward):
    body = """
        if not Path(os.environ["SIGNALS"], "loading.notes").exists():
            note("loading", os.getppid())
            pass_gate("never")
        with DAG("innocent"): EmptyOperator(task_id="a")
    """
    windward.write_dag("innocent.py", body)

    os.kill(int(windward.wait(lambda: windward.notes("loading"))[0]), signal.SIGKILL)

    windward.wait(lambda: windward.dag("innocent"))
    assert "innocent.py" not in windward.output


def test_a_shutdown_that_terminates_every_process_at_once_interrupts_its_tasks(tmp_path):
    with serving(tmp_path) as windward:
        hold(windward, "held")
        server = psutil.Process(windward.server.pid)
        for process in [server, *server.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        windward.stop(signal.SIGCONT)

        check_that_both_are_interrupted_and_retried(windward.start(), "held")


def test_a_killed_workers_tasks_end_with_their_commands_though_no_server_is_running(tmp_path):
    with serving(tmp_path) as windward:
        held, port = hold(windward, "held"), windward.port

        windward.stop(signal.SIGKILL)
        windward.local_workers()[0].kill()

        windward.wait(lambda: all(task_journal.is_free(tmp_path, line) for line in held))
        check_that_both_are_interrupted_and_retried(windward.start(port), "held")


def test_a_success_during_a_planned_stop_is_kept_unless_the_stop_cut_the_work_short(tmp_path):
    body = """
        import atexit, signal
        with DAG("stopping", schedule="@once", start_date=datetime(2024, 1, 1)):
            @task
            def finishes():
                signal.signal(signal.SIGTERM, lambda *_: Path(os.environ["SIGNALS"], "warned.open").touch())
                note("finishes")
                pass_gate("warned")

            @task(retries=1, retry_delay=timedelta(0))
            def swallows():
                try:
                    note("swallows")
                    pass_gate("restarted")
                except BaseException:
                    pass

            @task
            def flushes():
                atexit.register(lambda: (note("flushes"), pass_gate("restarted")))

            finishes(), swallows(), flushes()
    """
    with WindwardInstance(tmp_path) as windward:
        windward.write_dag("stopping.py", body)
        windward.start().wait(lambda: all(map(windward.notes, ("finishes", "swallows", "flushes"))))
        windward.server.send_signal(signal.SIGINT)
        windward.wait_for_output("Waiting for 3 running tasks")
        windward.stop(signal.SIGINT)
        windward.open_gate("restarted")

        assert windward.start().wait_for_runs("stopping")[0].state == "success"
        assert [len(windward.notes(name)) for name in ("finishes", "swallows", "flushes")] == [1, 2, 1]


def test_a_slow_exit_handler_does_not_count_toward_execution_timeout(tmp_path):
    body = """
        import atexit, time
        from windward.worker.supervisor.task_supervisor import TIMEOUT_GRACE

        with DAG("flushing", schedule="@once", start_date=datetime(2024, 1, 1)):
            @task(execution_timeout=timedelta(seconds=1))
            def quick():
                atexit.register(lambda: (time.sleep(TIMEOUT_GRACE + 2), note("flushed")))

            quick()
    """
    with WindwardInstance(tmp_path) as windward:
        windward.write_dag("flushing.py", body)

        assert windward.start().wait_for_runs("flushing")[0].state == "success"
        assert len(windward.notes("flushed")) == 1


def test_a_frozen_server_times_out_nothing_that_finished_in_time(tmp_path):
    body = """
        if "WINDWARD_JOB" in os.environ:
            note("loading")
            pass_gate("frozen")

        def asks():
            return Variable.get("missing", None)

        with DAG("patient", schedule="@once", start_date=datetime(2024, 1, 1)):
            task(lambda: note("ran"), task_id="no_timeout")()
            task(lambda: note("ran"), task_id="quick", execution_timeout=timedelta(seconds=2))()
            task(asks, execution_timeout=timedelta(seconds=2))()
        with DAG("limited", schedule="@once", start_date=datetime(2024, 1, 1), dagrun_timeout=timedelta(seconds=8)):
            task(lambda: note("ran"), task_id="quick")()
    """
    with WindwardInstance(tmp_path, WINDWARD__CORE__DAGBAG_IMPORT_TIMEOUT="6") as windward:
        windward.write_dag("patient.py", body)
        windward.start().wait(lambda: len(windward.notes("loading")) == 4)
        windward.server.send_signal(signal.SIGSTOP)
        try:
            windward.open_gate("frozen")
            windward.wait(lambda: len(windward.notes("ran")) == 3)
            time.sleep(9)  # The freeze itself, which outlasts every limit.
        finally:
            windward.server.send_signal(signal.SIGCONT)

        assert [windward.wait_for_runs(name)[0].state for name in ("patient", "limited")] == ["success"] * 2
        assert len(windward.notes("loading")) == 4


def test_a_frozen_worker_times_out_nothing_that_finished_in_time(tmp_path):
    body = """
        def work(asks):
            note("began")
            pass_gate("frozen")
            note("worked")
            return asks and Variable.get("missing", None)

        with DAG("patient", schedule="@once", start_date=datetime(2024, 1, 1)):
            task(work, execution_timeout=timedelta(seconds=4)).expand(asks=[False, True])
    """
    with WindwardInstance(tmp_path) as windward:
        windward.write_dag("patient.py", body)
        windward.start().wait(lambda: len(windward.notes("began")) == 2)
        [worker] = windward.local_workers()
        worker.suspend()
        try:
            windward.open_gate("frozen")
            windward.wait(lambda: len(windward.notes("worked")) == 2)
            time.sleep(7)  # The freeze itself, which outlasts the limit.
        finally:
            worker.resume()

        assert windward.wait_for_runs("patient")[0].state == "success"
