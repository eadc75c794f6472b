"""Tasks are forked from one parent, and yet share nothing that they should not."""

import json
import socket
import sys
import time

import psutil
import pytest

from windward.runner.import_observer import RECENT_CHANGE_SECONDS

from support.instance import WindwardInstance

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
        with WindwardInstance(root, **given) as instance:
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
    for process in (psutil.Process(windward.server.pid), *windward.local_workers()):
        assert windward.peer not in [connection.raddr for connection in process.net_connections()]


def test_tasks_draw_different_random_values_though_numpy_is_preloaded(windward):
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


def in_three_tasks(windward, name, imports, expression):
    """The value of `expression` in each task of a chain, and what the parent of each had preloaded."""
    body = f"""
        {imports}
        with DAG({name!r}, {ONCE}):
            @task
            def look():
                import psutil
                note({name!r}, repr({expression}))
                note("{name}_parents", " ".join(psutil.Process().parent().cmdline()[6:]))

            look() >> look() >> look()
    """
    windward.write_dag(f"uses_{name}.py", body)
    assert windward.wait_for_runs(name)[0].state == "success"
    return windward.notes(name), windward.notes(f"{name}_parents")


def test_faker_and_factory_boy_stay_preloaded_and_give_each_task_its_own_values(windward):
    expression = "(faker.Faker().sha1(), factory.fuzzy.FuzzyText(length=20).fuzz())"
    values, parents = in_three_tasks(windward, "fakes", "import faker, factory.fuzzy", expression)

    assert len({text for value in values for text in eval(value)}) == 6
    assert parents == ["faker factory.fuzzy"] * 3


def test_a_module_that_keeps_an_id_runs_in_each_task_on_top_of_its_preloaded_libraries(windward):
    windward.write("../site-packages/in_house.py", "import pandas, boto3, uuid\nRUN = uuid.uuid4()")
    values, parents = in_three_tasks(windward, "in_house", "import in_house", "in_house.RUN")

    assert len(set(values)) == 3
    assert parents == ["pandas boto3"] * 3
    assert "Each task imports in_house for itself, because it draws a random value" in windward.output


def test_a_library_that_seeds_the_global_generators_gives_every_task_the_same_numbers(windward):
    windward.write("../site-packages/seeds.py", "import random, numpy\nrandom.seed(1), numpy.random.seed(1)")
    values, _ = in_three_tasks(windward, "seeds", "import seeds", "(seeds.random.random(), seeds.numpy.random.rand())")

    assert values == ["(0.13436424411240122, 0.417022004702574)"] * 3


def test_the_next_task_sees_a_token_file_that_was_rotated(windward):
    token = windward.root / "token"
    token.write_text("x")
    windward.write("../site-packages/tokens.py", f"import pathlib\nTOKEN = pathlib.Path({str(token)!r}).read_text()")
    windward.wait(lambda: time.time() - token.stat().st_ctime > RECENT_CHANGE_SECONDS)
    rotate = f"Path({str(token)!r}).write_text(tokens.TOKEN + 'x') and tokens.TOKEN"
    values, parents = in_three_tasks(windward, "rotation", "import tokens", rotate)

    assert values == ["'x'", "'xx'", "'xxx'"]
    assert parents[0] == "tokens"


def test_a_preloaded_librarys_exit_handler_runs_in_each_task_and_nowhere_else(windward):
    library = """
        import atexit, os
        buffer = []

        @atexit.register
        def flush():
            if buffer:
                with open(os.environ["SIGNALS"] + "/flushed.notes", "a") as file:
                    print(*buffer, file=file)
    """
    windward.write("../site-packages/buffers.py", library)
    _, parents = in_three_tasks(windward, "buffers", "import buffers", "buffers.buffer.append('row')")

    assert windward.notes("flushed") == ["row"] * 3
    assert parents == ["buffers"] * 3


def test_a_library_finds_the_settings_module_of_the_dag_folder(windward):
    library = "try:\n    from team_settings import MODE\nexcept ImportError:\n    MODE = 'default'"
    windward.write("../site-packages/configurable.py", library)
    windward.write("team_settings.py", "MODE = 'ours'")

    assert in_three_tasks(windward, "configured", "import configurable", "configurable.MODE")[0] == ["'ours'"] * 3


def test_a_library_sees_the_environment_that_an_earlier_call_has_set(windward):
    windward.write("../site-packages/regional.py", "import os\nREGION = os.environ.get('TEAM_REGION')")
    # By its name alone, the call looks harmless.
    imports = "resolve = os.environ.setdefault; resolve('TEAM_REGION', 'seoul'); import regional"

    assert in_three_tasks(windward, "regional", imports, "regional.REGION")[0] == ["'seoul'"] * 3


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_a_process_pool_finds_the_files_functions_and_variables_with_any_start_method(windward, method):
    windward.run("variables", "set", "exponent", "2")
    body = f"""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        from dataclasses import dataclass

        AT_THE_TOP = int(Variable.get("exponent"))

        @dataclass
        class Result:
            value: int

        def power(n):
            return Result(n ** int(Variable.get("exponent")) + AT_THE_TOP)

        with DAG("pool_{method}", {ONCE}):
            @task
            def powers():
                with ProcessPoolExecutor(2, mp_context=multiprocessing.get_context({method!r})) as pool:
                    note({method!r}, list(pool.map(power, range(3))))

            powers()
    """
    windward.write_dag(f"pool_{method}.py", body)

    assert windward.wait_for_runs(f"pool_{method}")[0].state == "success", windward.log(f"pool_{method}", "powers")
    assert windward.notes(method) == ["[Result(value=2), Result(value=3), Result(value=6)]"]
    windward.run("dags", "test", f"pool_{method}")
    assert windward.notes(method)[1] == windward.notes(method)[0]


def test_a_task_that_leaves_a_pool_or_a_thread_behind_still_ends(windward):
    body = f"""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

        pools = []

        with DAG("open_pools", {ONCE}):
            @task
            def forgets():
                pools.append(ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")))
                pools[0].submit(int).result()
                ThreadPoolExecutor().submit(pass_gate, "never")

            forgets()
    """
    windward.write_dag("open_pools.py", body)

    assert windward.wait_for_runs("open_pools")[0].state == "success"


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
    with WindwardInstance(tmp_path) as windward:
        if sys.platform != "darwin":
            default = windward.python("-c", ask).stdout.strip()
            windward.environment["WINDWARD__CORE__EXECUTE_TASKS_NEW_PYTHON_INTERPRETER"] = default
        windward.write_dag("resolves.py", body)

        assert windward.start().wait_for_runs("resolves")[0].state == "success"
        assert windward.notes("resolved") == ["['127.0.0.1', 'child']"]
