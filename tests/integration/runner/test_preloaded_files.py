"""A task that is forked after its DAG file was executed sees what executing the file again would have given it."""

import asyncio
import os
import random
import socket
import sys
from datetime import timedelta

import psutil
import pytest

from windward.dag_processor.parse_cache import ParseCache
from windward.model.dialects import Dialect
from windward.protocol.fork_server import VolatileFile, current_dates
from windward.protocol.jobs import ParseFile
from windward.worker.supervisor import fork_servers, preloaded_files

from support import servers
from support.supervised_tasks import SupervisedTasks, wait_until_settled

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="macOS preloads nothing")

DAG_FILE = """
import datetime, glob, json, os, pathlib, random, signal, socket, subprocess, sys, time, uuid
from airflow import DAG
from airflow.hooks.base import BaseHook
from airflow.models import Variable
from airflow.operators.python import PythonOperator

HERE = pathlib.Path(__file__).parent
{top}

def report():
    from windward.runner import dag_files
    return [{value}, dag_files.preloaded is not None]

with DAG("example", description=str({described})):
    PythonOperator(task_id="only", python_callable=report)
"""


def write_dag(tasks, top, value="VALUE", described="None"):
    tasks.dag_file.write_text(DAG_FILE.format(top=top, value=value, described=described))
    wait_until_settled(tasks.dags.parent)


def is_preloaded(result):
    return result[1]


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    """A supervisor that tries to preload a file at every launch."""
    monkeypatch.setattr(preloaded_files, "LAUNCHES_BEFORE_PRELOAD", 0)
    tasks = SupervisedTasks(tmp_path, monkeypatch, dagbag_import_timeout=600)  # A slow parse is not observed.
    (tasks.dags / "data").mkdir()
    for name in ("data/a.txt", "one.txt", "helper.py"):
        (tasks.dags / name).write_text("NAME = 'old'")
    for name, target in {"link": "one.txt", "dangling": "nowhere", "current": "data"}.items():
        (tasks.dags / name).symlink_to(target)
    tasks.variables["key"] = tasks.passwords["db"] = "old-value"
    return tasks


def write(name, text="NAME = 'new'"):
    return lambda tasks: (tasks.dags / name).write_text(text)


def relink(tasks, name="link", target="helper.py"):
    (tasks.dags / name).unlink()
    (tasks.dags / name).symlink_to(target)


#: What a file reads, and a change that gives it another value.
INPUTS = {
    "Variable.get('key')": lambda tasks: tasks.variables.update(key="new-value"),
    "Variable.get('absent', None)": lambda tasks: tasks.variables.update(absent="new-value"),
    "len(BaseHook.get_connection('db').password)": lambda tasks: tasks.passwords.update(db="longer-value"),
    "(HERE / 'one.txt').read_text()": write("one.txt"),
    "(HERE / 'data/b.txt').exists()": write("data/b.txt"),
    "sorted(os.listdir(HERE))": write("two.txt"),
    "sorted(glob.glob(f'{HERE}/**/*.txt', recursive=True))": write("data/b.txt"),
    "os.path.getsize(HERE / 'one.txt')": write("one.txt", "longer than before"),
    "[entry.stat().st_size for entry in os.scandir(HERE / 'data')]": write("data/a.txt", "longer than before"),
    "(HERE / 'data').stat().st_mtime_ns": write("data/b.txt"),
    "os.readlink(HERE / 'link')": relink,
    "os.readlink(HERE / 'dangling')": lambda tasks: relink(tasks, "dangling", "elsewhere"),
    "os.chdir(HERE / 'current') or os.getcwd()": lambda tasks: relink(tasks, "current", "."),
    "__import__('helper').NAME": write("helper.py"),
    "bool(__import__('importlib.util').util.find_spec('optional'))": write("optional.py"),
}


def test_the_very_next_task_sees_a_change_to_anything_that_the_file_has_read(tasks):
    async def steps(tasks):
        for expression, change in INPUTS.items():
            (tasks.dags / "data/b.txt").unlink(missing_ok=True)
            write_dag(tasks, f"VALUE = {expression}")
            before, _ = await tasks.run_until(is_preloaded)
            assert await tasks.run() == [before, True], expression

            change(tasks)

            after, _ = await tasks.run()
            assert after != before, expression
            assert await tasks.run_until(is_preloaded) == [after, True], expression

    tasks.scenario(steps)


#: What a file does, and the start of the reason for which each task executes it.
VOLATILE = {
    "time.time()": "reads the clock",
    "datetime.date.today()": "reads the clock",
    "__import__('pendulum').now()": "reads the clock",
    "list(map(datetime.datetime.now, [None]))": "reads the clock",
    "str(__import__('numpy').datetime64('now'))": "reads the clock",
    "__import__('functools').partial(datetime.datetime.now)().isoformat()": "reads the clock",
    "use_compiled_library()": "uses the compiled library rpds",
    "signal.signal(signal.SIGTERM, signal.SIG_DFL)": "sets a signal handler",
    "uuid.uuid4()": "draws a random value",
    "random.random()": "seeds or draws",
    "random.Random().random()": "draws a random value",
    "'WINDWARD_JOB' in os.environ": "asks which task",
    "os.getpid()": "reads its process id",
    "subprocess.getoutput('true')": "starts a process",
    "__import__('threading').Thread(target=int).start()": "starts a thread",
    "socket.socket(), time.sleep(0.01)": "opens a connection",
    "open(HERE / 'one.txt')": "leaves a file or a connection open",
    "(HERE / 'written').write_text('')": "changes a file",
    "(HERE / 'made').mkdir(exist_ok=True)": "changes a file",
    "os.chmod(HERE / 'one.txt', 0o600)": "changes a file",
    "open('/dev/urandom', 'rb').read(1)": "reads the state of the machine",
    "__import__('signal').alarm(1000)": "sets a timer",
    "read_in_c()": "reads a file in",
    "Variable.set('key', 'other')": "sends the request SetVariable",
    "__import__('airflow.sdk').sdk.get_parsing_context()": "asks which task",
}
READ_IN_C = """
def use_compiled_library():
    import rpds
    return rpds.List()

def read_in_c():
    import ssl
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(f"{HERE}/one.txt")
    except ssl.SSLError:
        pass
"""


def test_observation_stops_at_the_first_act_that_could_differ_and_has_no_side_effects(tasks):
    async def steps(tasks):
        for code, why in VOLATILE.items():
            write_dag(tasks, f"{READ_IN_C}\nVALUE = {code}")
            job = ParseFile(str(tasks.dag_file), Dialect.TWO, is_observed=True)

            result = (await tasks.supervisor.run_short_job(job, (), tasks)).result

            assert isinstance(result, VolatileFile), (code, result)
            assert result.what.startswith(why), (code, result)
        assert not {"written", "made"} & set(os.listdir(tasks.dags))

    tasks.scenario(steps)


@pytest.mark.drill
@pytest.mark.parametrize("driver", ["psycopg2", "psycopg"])
def test_a_file_that_queries_a_database_through_a_library_is_volatile(tasks, driver):
    (tasks.packages / "hook.py").write_text(
        f"import contextlib, {driver}\n"
        "def query(url):\n"
        f"    with contextlib.closing({driver}.connect(url)) as connection:\n"
        "        connection.cursor().execute('SELECT 1')"
    )

    async def steps(tasks):
        job = ParseFile(str(tasks.dag_file), Dialect.TWO, is_observed=True)
        result = (await tasks.supervisor.run_short_job(job, (), tasks)).result
        assert isinstance(result, VolatileFile)
        assert result.line == tasks.dag_file.read_text().splitlines().index(f"hook.query({url!r})") + 1

    with servers.postgres() as database:
        url = database.url("postgresql")
        write_dag(tasks, f"import hook\nhook.query({url!r})")
        tasks.scenario(steps)


def test_each_task_executes_a_volatile_file_exactly_once(tasks):
    write_dag(tasks, "with open(HERE.parent / 'count', 'a') as file:\n    VALUE = file.tell()\n    file.write('.')")

    async def steps(tasks):
        assert [await tasks.run() for _ in range(3)] == [[0, False], [1, False], [2, False]]

    tasks.scenario(steps)


def test_tasks_of_a_preloaded_file_share_no_state_and_no_random_numbers(tasks):
    top = "SEEN, OWN, SEEDED = [], random.Random(), random.Random(1)"
    write_dag(tasks, top, "[SEEN.append(1) or len(SEEN), SEEDED.random(), OWN.random(), random.random()]")

    async def steps(tasks):
        (first, _), (second, _) = await tasks.run_until(is_preloaded), await tasks.run_until(is_preloaded)
        assert first[:2] == second[:2] == [1, random.Random(1).random()]
        assert len({*first[2:], *second[2:]}) == 4

    tasks.scenario(steps)


def test_each_task_logs_what_its_preloaded_file_printed_with_its_secrets_masked(tasks):
    top = "VALUE = BaseHook.get_connection('db').password\n__import__('logging').info('at the top %s', VALUE)"
    write_dag(tasks, f"{top}\n__import__('atexit').register(print, 'at exit')", "print('in the task', VALUE)")

    async def steps(tasks):
        for _ in range(2):
            await tasks.run_until(is_preloaded)
            lines = [line.split(" ", 1)[1] for line in tasks.log.splitlines() if "Returned" not in line]
            assert lines == ["INFO - at the top ***", "in the task ***", "at exit"]

    tasks.scenario(steps)


def test_a_file_that_uses_days_ago_is_preloaded_until_midnight(tasks, monkeypatch):
    write_dag(tasks, "from airflow.utils.dates import days_ago\nSTART = days_ago(1)", "os.getppid()")

    async def steps(tasks):
        fork_server, _ = await tasks.run_until(is_preloaded)
        tomorrow = tuple(day + timedelta(days=1) for day in current_dates())
        monkeypatch.setattr(preloaded_files, "current_dates", lambda: tomorrow)
        assert (await tasks.run())[0] != fork_server

    tasks.scenario(steps)


def test_a_files_fork_server_is_replaced_if_it_or_its_parent_dies_and_ends_when_idle(tasks, monkeypatch):
    write_dag(tasks, "", "os.getppid()")

    async def steps(tasks):
        first = psutil.Process((await tasks.run_until(is_preloaded))[0])
        first.kill()
        orphan = psutil.Process((await tasks.run_until(is_preloaded))[0])
        orphan.parent().kill()
        second = psutil.Process((await tasks.run_until(lambda result: result[1] and result[0] != orphan.pid))[0])
        assert first not in (orphan, second)
        monkeypatch.setattr(fork_servers, "FILE_IDLE_SECONDS", 0)
        while second.is_running():
            tasks.supervisor.fork_servers.close_idle()
            await asyncio.sleep(0.01)

    tasks.scenario(steps)


def test_a_file_is_preloaded_only_after_several_launches(tmp_path, monkeypatch):
    tasks = SupervisedTasks(tmp_path, monkeypatch)
    write_dag(tasks, "VALUE = 1")

    async def steps(tasks):
        assert [(await tasks.run())[1] for _ in range(3)] == [False] * 3
        await tasks.run_until(is_preloaded)

    tasks.scenario(steps)


def test_a_parse_is_used_again_until_anything_that_the_file_has_read_changes(tasks, monkeypatch):
    executions, parse_file = [], tasks.jobs.parse_file
    monkeypatch.setattr(tasks.jobs, "parse_file", lambda job: executions.append(job) or parse_file(job))

    async def describe(cache):
        result = await cache.parse(tasks.jobs, ParseFile(str(tasks.dag_file), Dialect.TWO))
        return result.dags[0].by_dialect[Dialect.TWO].spec.description

    async def steps(tasks):
        for expression, change in INPUTS.items():
            (tasks.dags / "data/b.txt").unlink(missing_ok=True)
            write_dag(tasks, "", described=expression)
            cache = ParseCache()
            before = await describe(cache)
            wait_until_settled(tasks.dags.parent)
            assert await describe(cache) == before
            executions.clear()
            cache.on_secrets_changed({"Variable unrelated"})
            assert (await describe(cache), executions) == (before, []), expression

            change(tasks)
            if "Variable" in expression or "connection" in expression:
                cache.on_secrets_changed({"Variable key", "Variable absent", "connection db"})

            assert await describe(cache) != before, expression

    tasks.scenario(steps)


TASK_IMPORTS = """
import gc, os
from airflow import DAG
from airflow.decorators import task
from airflow.operators.python import PythonOperator, PythonVirtualenvOperator

def first():
    "A docstring."
    import json, library
    from package import part as renamed
    was_preloaded = id(library) not in map(id, gc.get_objects())  # A fork server freezes its objects.
    return [library.VALUE, was_preloaded]

def after_a_statement():
    os.environ["STAGE"] = "set by the task"
    import library

def after_a_local_module():
    import helper
    import library

with DAG("example"):
    for function in (first, after_a_statement, after_a_local_module):
        PythonOperator(task_id=function.__name__, python_callable=function)
    task(first, task_id="mapped").expand_kwargs([{}])
    task(first, task_id="mapped_with_a_hook", pre_execute=print).expand_kwargs([{}])
    PythonOperator(task_id="with_a_hook", python_callable=first, on_execute_callback=print)
    PythonVirtualenvOperator(task_id="elsewhere", python_callable=first)
"""


def test_only_the_libraries_that_a_task_imports_before_any_other_user_code_may_be_preloaded(tasks):
    for name in ("library", "package"):
        (tasks.packages / f"{name}.py").write_text("VALUE = part = 1")

    async def task_libraries(text):
        tasks.dag_file.write_text(text)
        return (await tasks.jobs.parse_file(ParseFile(str(tasks.dag_file), Dialect.TWO))).dags[0].task_libraries

    async def steps(tasks):
        assert await task_libraries(TASK_IMPORTS) == {name: ["library", "package:part"] for name in ("first", "mapped")}

    tasks.scenario(steps)


def test_a_tasks_library_is_imported_after_the_file_and_its_output_is_logged(tasks):
    (tasks.packages / "library.py").write_text("import os\nVALUE = os.environ['STAGE']\nprint('imported')")
    (tasks.packages / "package.py").write_text("part = 1")
    tasks.dag_file.write_text(f"{TASK_IMPORTS}\nos.environ['STAGE'] = 'set by the file'")

    async def steps(tasks):
        value, _ = await tasks.run_until(is_preloaded, "first", task_libraries=["library", "package"])
        assert (value, tasks.log.count("imported")) == ("set by the file", 1)

    tasks.scenario(steps)


@pytest.mark.parametrize("environment", ["os.environ", "dict(os.environ)"])
def test_each_task_imports_a_library_that_reads_its_context(tasks, environment):
    (tasks.packages / "library.py").write_text(f"import os\nVALUE = {environment}.get('AIRFLOW_CTX_TASK_ID')")
    (tasks.packages / "package.py").write_text("part = 1")
    tasks.dag_file.write_text(TASK_IMPORTS)
    wait_until_settled(tasks.dags.parent)

    async def steps(tasks):
        for _ in range(3):
            assert await tasks.run("first", task_libraries=["library", "package"]) == ["first", False]

    tasks.scenario(steps)


#: Top-level statements whose values are the same in any two interpreters that see the same inputs.
REPEATABLE = [*INPUTS, "os.environ.get('STAGE')", "os.environ.setdefault('STAGE', Variable.get('key'))", "ask_server()"]
#: Those whose values must differ from each task to the next.
UNIQUE = ["time.time_ns()", "str(datetime.datetime.now())", "uuid.uuid4().hex", "random.random()"]
ASK_SERVER = """
def ask_server():
    with socket.create_connection(("127.0.0.1", {port})) as connection:
        return connection.recv(100).decode()
"""


@pytest.mark.parametrize(
    "seeds", [pytest.param(range(3), marks=pytest.mark.drill), pytest.param(range(3, 60), marks=pytest.mark.soak)]
)
def test_each_task_of_a_generated_file_sees_what_a_new_interpreter_sees(tasks, tmp_path, monkeypatch, seeds):
    fresh = SupervisedTasks(tmp_path, monkeypatch, execute_tasks_new_python_interpreter=True)
    fresh.variables, fresh.passwords, answer = tasks.variables, tasks.passwords, [""]

    def change_something(rng):
        text = "NAME = " + str(rng.randrange(10 ** rng.randint(1, 4)))
        name = rng.choice(
            ["one.txt", "helper.py", "data/a.txt", "data/b.txt", "optional.py", "key", "absent", "db", ""]
        )
        if name in ("data/b.txt", "optional.py") and (tasks.dags / name).exists():
            (tasks.dags / name).unlink()
        elif "." in name:
            (tasks.dags / name).write_text(text)
        elif name:
            (tasks.passwords if name == "db" else tasks.variables)[name] = text
        answer[0] = text

    async def steps(tasks):
        def reply(_, writer):
            writer.write(answer[0].encode())
            writer.close()

        listener = socket.create_server(("127.0.0.1", 0))
        functions, preloaded = ASK_SERVER.format(port=listener.getsockname()[1]), 0
        async with await asyncio.start_server(reply, sock=listener):
            for seed in seeds:
                rng = random.Random(seed)
                repeatable, unique = rng.sample(REPEATABLE, 5), rng.sample(UNIQUE, seed % 3 // 2)
                write_dag(tasks, f"{functions}\nVALUE = [[{', '.join(repeatable)}], [{', '.join(unique)}]]")
                seen = []
                for _ in range(6):
                    (values, own), was_preloaded = await tasks.run()
                    assert values == (await fresh.run())[0][0], (seed, repeatable)
                    assert not own or own not in seen, (seed, unique)
                    seen.append(own)
                    preloaded += was_preloaded
                    if rng.random() < 0.7:
                        change_something(rng)
        assert preloaded
        fresh.supervisor.fork_servers.close()

    tasks.scenario(steps, 3600)
