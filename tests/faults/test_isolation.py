"""Tasks are forked from one parent, and yet share nothing that they should not."""

import json
import socket
import sys

import psutil
import pytest
from instance import Instance

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("isolation")]

ONCE = "schedule='@once', start_date=datetime(2024, 1, 1)"

#: Each leaves something behind when it is imported, and `probe` gives what a task then has of it.
MODULES = {
    "connects": """
        import os, socket
        link = socket.create_connection(("127.0.0.1", int(os.environ["PEER"])))
        def probe():
            return link.getsockname()[1]
    """,
    "locks": """
        import os, queue, threading
        lock, held, asked = threading.Lock(), threading.Event(), threading.Event()
        def hold():
            with lock:
                held.set(), asked.wait()
        threading.Thread(target=hold, daemon=True).start()
        held.wait()
        def probe():
            asked.set()
            assert lock.acquire(timeout=60), "the thread that holds it is in another process"
            return os.getpid()
    """,
}


@pytest.fixture(scope="module")
def windward(tmp_path_factory):
    root = tmp_path_factory.mktemp("isolation")
    with socket.create_server(("127.0.0.1", 0), backlog=100) as peer:
        given = {"PEER": str(peer.getsockname()[1]), "PYTHONPATH": str(root / "site-packages")}
        with Instance(root, **given) as instance:
            for name, text in MODULES.items():
                instance.write(f"own_{name}.py", text)
                instance.write(f"../site-packages/installed_{name}.py", text)
            instance.peer = peer.getsockname()
            yield instance.start()


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize("place", ["own", "installed"])
def test_a_socket_or_a_thread_from_an_import_is_each_tasks_own(windward, place, kind):
    name = f"{place}_{kind}"
    body = f"""
        from {name} import probe
        with DAG({name!r}, {ONCE}):
            task(lambda n: note({name!r}, probe()), task_id="each").expand(n=[0, 1, 2])
    """
    windward.write_dag(f"uses_{name}.py", body)

    assert windward.wait_for_runs(name)[0].state == "success"
    assert len(set(windward.notes(name))) == 3
    assert windward.peer not in [each.raddr for each in psutil.Process(windward.server.pid).net_connections()]


def test_tasks_draw_different_random_values_though_numpy_is_kept_warm(windward):
    body = f"""
        import random, uuid, numpy.random
        with DAG("draws", {ONCE}):
            @task
            def draw(number):
                drawn = [random.random(), numpy.random.random(), numpy.random.default_rng().random(), uuid.uuid4().int]
                note("drawn", drawn)
                note("parents", "numpy.random" in psutil.Process().parent().cmdline())

            draw.expand(number=[0, 1, 2])
        import psutil
    """
    windward.write_dag("draws.py", body)

    assert windward.wait_for_runs("draws")[0].state == "success"
    assert windward.notes("parents") == ["True"] * 3
    assert len({each for line in windward.notes("drawn") for each in json.loads(line)}) == 12


def test_a_child_that_still_holds_the_output_holds_up_no_attempt_and_no_slot(windward):
    body = f"""
        import subprocess
        linger = 'until [ -e "$SIGNALS/lingering.open" ]; do echo; sleep 0.2; done'
        with DAG("lingering", {ONCE}, max_active_tasks=1):
            BashOperator(task_id="bash", bash_command=f"({{linger}}) &")
            task(lambda: subprocess.Popen(linger, shell=True).pid, task_id="python")()
            task(lambda: subprocess.Popen(linger, shell=True, start_new_session=True).pid, task_id="daemon")()
            task(lambda: os.fork() or pass_gate("lingering"), task_id="fork")()
    """
    windward.write_dag("lingering.py", body)

    try:
        assert windward.wait_for_runs("lingering")[0].state == "success"
    finally:
        windward.open_gate("lingering")


def test_on_macos_a_task_gets_a_new_interpreter_and_can_resolve_a_host_name(tmp_path):
    """Elsewhere, the default that macOS has is passed on by hand."""
    ask = (
        "import sys, msgspec, windward.model.spec; sys.platform = 'darwin'; "
        "from windward.settings import load_settings; print(load_settings().core.execute_tasks_new_python_interpreter)"
    )
    body = f"""
        import socket
        with DAG("resolves", {ONCE}):
            task(lambda: note("resolved", [socket.gethostbyname("localhost"), sys.orig_argv[-2]]), task_id="a")()
    """
    with Instance(tmp_path) as windward:
        if sys.platform != "darwin":
            default = windward.python("-c", ask).stdout.strip()
            windward.environment["WINDWARD__CORE__EXECUTE_TASKS_NEW_PYTHON_INTERPRETER"] = default
        windward.write_dag("resolves.py", body)

        assert windward.start().wait_for_runs("resolves")[0].state == "success"
        assert windward.notes("resolved") == ["['127.0.0.1', 'child']"]
