"""The limits that take minutes or gigabytes to reach, in processes whose memory is capped."""

import contextlib
import re
from pathlib import Path

import pytest

from support import instance
from support.instance import WindwardInstance
from support.resource_limits import memory_limited
from support.web_client import WebClient, create_user

pytestmark = pytest.mark.soak

MIB = 1 << 20


@contextlib.contextmanager
def started(tmp_path, cap, body, **settings):
    with WindwardInstance(tmp_path, command=memory_limited(cap), **settings) as windward:
        windward.write_dag("dags.py", body)
        windward.start().wait(windward.files)
        assert windward.import_errors() == {}
        admin = WebClient(windward, create_user(windward, "root", "Admin"))
        admin.post("dags/heavy/dagRuns", {"dag_run_id": "one"})
        yield windward, admin
        assert admin.send("GET", "/health").ok
        assert "MemoryError" not in windward.output


def test_a_log_of_2_gb_keeps_its_head_and_tail_within_1_gib(tmp_path):
    body = """
    with DAG("heavy"):
        @task
        def flood():
            print("the head", flush=True)
            for _ in range(1000):
                os.write(1, (b"x" * 999 + b"\\n") * 1000)
            for _ in range(1000):
                os.write(1, b"y" * 999_999 + b"\\xff")
            print("\\nthe tail")

        flood()
    """
    with started(tmp_path, 512, body) as (windward, admin):
        assert windward.wait_for_runs("heavy")[0].state == "success"
        [log] = [path for path in (windward.home / "logs").rglob("*") if path.is_file()]
        try:
            size, address = log.stat().st_size, "dags/heavy/dagRuns/one/taskInstances/flood/logs/1"
            first = admin.send("GET", address).text
            with log.open("rb") as file:
                file.seek(-2 * MIB, 2)
                end = file.read()
            whole = admin.send("GET", address, params={"full_content": True}, stream=True)

            assert 1022 * MIB < size <= 1024 * MIB
            assert "the head" in first
            assert b"bytes left out: this log passed its size limit of 1 GiB]" in end
            assert "the tail" in admin.send("GET", "/dags/heavy/grid?run=one&task=flood&tab=logs").text
            assert sum(map(len, whole.iter_content(MIB))) > size
        finally:
            log.unlink()


def test_an_xcom_may_have_256_mib(tmp_path):
    body = """
    with DAG("heavy"):
        at, past = (task(lambda n: "x" * ((256 << 20) - 2 + n), task_id=f"make{n}")(n) for n in (0, 1))
        task(lambda value: note("got", value.count("x")), task_id="use")(at)
    """
    with started(tmp_path, 2048, body) as (windward, admin):
        windward.wait_for_runs("heavy")

        assert windward.notes("got") == [str(256 * MIB - 2)]
        assert "the limit is 256 MiB. Write it to a file" in str(windward.attempts("heavy", "make1")[0].failure)
        assert len(admin.send("GET", "/dags/heavy/grid?run=one&task=make0&tab=xcom").text) < 100_000


def test_a_dag_of_20_000_tasks_loads_runs_and_is_shown(tmp_path):
    """One in a thousand has a process, which builds the whole DAG again."""
    body = """
    with DAG("heavy"):
        last = EmptyOperator(task_id="start")
        for layer in range(20):
            join = task(lambda: note("joined"), task_id=f"join{layer}")()
            last >> [EmptyOperator(task_id=f"step{layer}_{n}") for n in range(999 - (not layer))] >> join
            last = join
    """
    with started(tmp_path, 768, body) as (windward, admin):
        assert windward.wait_for_runs("heavy")[0].state == "success"

        done = admin.get("dags/heavy/dagRuns/one/taskInstances", state="success", limit=1)["total_entries"]
        assert (done, len(windward.notes("joined"))) == (20_000, 20)
        assert [admin.send("GET", f"/dags/heavy/{page}?run=one").status_code for page in ("grid", "graph")] == [200] * 2


def test_a_mapped_task_may_have_100_000_instances(tmp_path):
    body = """
    with DAG("heavy"):
        rows, at, past = (task(lambda n: list(range(n)), task_id=f"of{n}")(n) for n in (1000, 100, 101))
        for name, columns in (("at", at), ("past", past)):
            task(lambda row, column: None, task_id=name, pool="missing").expand(row=rows, column=columns)
    """
    with started(tmp_path, 1024, body) as (windward, admin):
        tasks = "dags/heavy/dagRuns/one/taskInstances"
        windward.wait(lambda: admin.get(f"{tasks}/past")["state"] == "failed")
        windward.wait(lambda: admin.get(f"{tasks}/at/listMapped", limit=1)["total_entries"] == 100_000)

        said = " ".join(windward.run("why", "heavy", "past").stdout.split())
        assert "101,000 tasks, and the limit is 100,000; map over batches instead" in said


def test_callbacks_are_stopped_after_5_minutes(tmp_path, monkeypatch):
    body = """
    with DAG("heavy"):
        task(lambda: None, task_id="work", on_success_callback=lambda context: time.sleep(3600))()
    """
    monkeypatch.setattr(instance, "WAIT_TIMEOUT", 600)
    with started(tmp_path, 512, body) as (windward, _):
        windward.wait_for_output("still running after the limit for callbacks")

        assert windward.tasks("heavy")["work"].state == "success"


def test_a_task_that_has_not_begun_is_launched_again_5_times_at_no_cost(tmp_path):
    body = """
    from airflow.sdk import get_parsing_context

    if name := get_parsing_context().task_id:
        note(name)
        if len(Path(os.environ["SIGNALS"], f"{name}.notes").read_text()) <= int(name[-1]):
            os.kill(os.getppid(), 9)
            time.sleep(600)

    with DAG("heavy", max_active_tasks=1):
        for deaths in (5, 6):
            task(lambda: None, task_id=f"dies{deaths}")()
    """
    with started(tmp_path, 512, body) as (windward, _):
        windward.wait_for_runs("heavy")

        tasks = windward.tasks("heavy").values()
        assert [(task.state, task.try_number) for task in tasks] == [("success", 1), ("failed", 1)]
        assert "It was launched 6 times" in str(windward.attempts("heavy", "dies6")[-1].failure)


def test_a_file_has_30_s_to_parse_and_a_task_that_ignores_sigterm_is_killed(tmp_path):
    body = """
    import signal

    with DAG("heavy"):
        @task(execution_timeout=timedelta(seconds=1))
        def deaf():
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGALRM])
            time.sleep(3600)

        deaf()
    """
    with started(tmp_path, 512, body) as (windward, _):
        windward.write_dag("slow.py", "time.sleep(20); dag = DAG('slow')")
        windward.write_dag("slower.py", "time.sleep(32); dag = DAG('slower')")
        errors = windward.wait(lambda: windward.dag("slow") and windward.import_errors())
        windward.wait_for_runs("heavy")

        assert list(errors) == ["slower.py"]
        assert "after 30 s. Move slow or endless work into a task, or raise [core]" in str(errors["slower.py"])
        assert "still running after execution_timeout" in str(windward.attempts("heavy", "deaf")[0].failure)


def test_a_simulation_may_have_20_000_runs(tmp_path):
    windward = WindwardInstance(tmp_path, command=memory_limited(1024))
    windward.write_dag("dags.py", "dag = DAG('often', schedule='* * * * *', start_date=datetime(2024, 1, 1))")
    words = ("dags", "simulate", "-S", windward.folder, "--from=2024-01-01T00:00")

    assert len(windward.run(*words, "--to=2024-01-14T21:19").stdout.splitlines()) == 1 + 20_000
    assert "more than 20,000 runs, which is the limit" in windward.error_of(*words, "--to=2024-01-14T21:21")


def test_a_reduce_over_800_mb_of_results_grows_neither_the_server_nor_its_worker(tmp_path):
    body = """
    with DAG("heavy"):
        @task
        def part(n):
            return str(n % 10) * 2_000_000

        @task
        def total(parts):
            note("total", sum(map(len, parts)))

        total(part.expand(n=list(range(400))))
    """
    with WindwardInstance(tmp_path) as windward:
        windward.write_dag("dags.py", body)
        windward.start().run("dags", "trigger", "heavy")

        assert windward.wait_for_runs("heavy")[0].state == "success"
        assert windward.notes("total") == ["800000000"]
        [worker] = windward.local_workers()
        for pid in (windward.server.pid, worker.pid):
            peak_kib = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
            assert int(peak_kib) < 300 << 10
