"""Run the seeds' DAGs under Airflow's or Windward's real scheduler, and read the results."""

import contextlib
import json
import os
import signal
import subprocess
import time
from http.client import HTTPConnection

import sqlalchemy as sa

from windward.compat.finder import activate_airflow_shim
from windward.model.dialects import Dialect
from windward.sdk import parse_context

from conformance.differential import edges, nested_dags
from conformance.differential.dag_source import dag_id, files_of
from conformance.differential.results import result_of
from support import servers
from support.instance import WindwardInstance, clean_environment

#: Airflow's scheduler looks at every active run in each pass, so more would only cost time.
ACTIVE_RUNS = 12
#: Seconds in which some run must end.
TIMEOUT = 300


def on_windward(seeds, dialect, folder):
    """Run the seeds' DAGs on Windward, and yield each seed with its result."""
    (tries := folder / "tries").mkdir(parents=True)
    with WindwardInstance(folder, DIFFERENTIAL_TRIES=str(tries), WINDWARD__CORE__DIALECT=str(dialect)) as windward:
        for name, source in files_of(seeds, dialect).items():
            windward.write(name, source)
        windward.start()
        for seed in seeds:
            name = dag_id(seed)
            windward.wait(lambda name=name: windward.import_errors() or windward.runs(name), f"for {name}")
            if errors := windward.import_errors():
                raise RuntimeError(f"Windward cannot load {errors}")
            [run] = windward.wait_for_runs(name)
            rows = [(task.task_id, task.map_index, task.state) for task, _ in windward.instances(name)]
            yield seed, result_of(run.state, rows, tries / name)


def edges_on_windward(seed, dialect):
    activate_airflow_shim()
    with parse_context.parsing(parse_context.ParseContext("nesting.py", Dialect(dialect))):
        return edges.edges_of(nested_dags.file_of(seed, dialect))


def edges_on_airflow(airflow, seeds, dialect, folder):
    """Return each seed's edges, or None where Airflow rejects the file."""
    output = subprocess.check_output(
        [airflow.with_name("python"), "-P", edges.__file__],
        input=json.dumps([nested_dags.file_of(seed, dialect) for seed in seeds]),
        env=clean_environment() | {"AIRFLOW_HOME": str(folder)},
        text=True,
    )
    answers = [line.removeprefix(edges.PREFIX) for line in output.splitlines() if line.startswith(edges.PREFIX)]
    return dict(zip(seeds, map(json.loads, answers), strict=True))


def version_of(airflow, folder):
    environment = clean_environment() | {"AIRFLOW_HOME": str(folder / "version")}
    return subprocess.check_output([airflow, "version"], env=environment, text=True).split()[-1]


def on_airflow(airflow, seeds, dialect, folder):
    """Run the seeds' DAGs on Airflow, and yield each seed with its result.

    This reads Airflow's tables, since each of its commands takes seconds.
    """
    for name in ("dags", "tries"):
        (folder / name).mkdir(parents=True)
    for name, source in files_of(seeds, dialect).items():
        (folder / "dags" / name).write_text(source, "utf-8")
    with servers.postgres() as server, contextlib.ExitStack() as stack:
        url = server.url("postgresql+psycopg")
        database = stack.enter_context(sa.create_engine(url, isolation_level="AUTOCOMMIT").connect())
        environment = _environment(airflow, folder, server.url("postgresql+psycopg2"))
        with run_process([airflow, "db", "migrate"], environment, folder) as migration:
            if migration.wait():
                raise RuntimeError(f"Airflow cannot make its tables: see {folder}/db.log")
        commands = [["scheduler", "--skip-serve-logs"]]
        if dialect == 3:
            commands += [["api-server", "--apps", "execution"], ["dag-processor"]]
        processes = [stack.enter_context(run_process([airflow, *command], environment, folder)) for command in commands]
        if dialect == 3:
            wait_for_api(int(environment["AIRFLOW__API__PORT"]))
        yield from _poll_results(database, seeds, processes, folder)


def wait_for_api(port):
    """Wait until Airflow 3's API is up. Tasks that start before then fail."""
    deadline = time.monotonic() + TIMEOUT
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), contextlib.closing(HTTPConnection(servers.HOST, port, TIMEOUT)) as api:
            api.request("GET", "/execution/health")
            api.getresponse()
            return
        time.sleep(1)
    raise RuntimeError("Airflow's API does not answer")


def _poll_results(database, seeds, processes, folder):
    """Unpause a few DAGs at a time, and yield each seed with its result as its run ends."""

    def execute(statement, **values):
        return database.execute(sa.text(statement), values)

    left, deadline = {dag_id(seed): seed for seed in seeds}, time.monotonic() + TIMEOUT
    while left:
        time.sleep(1)
        if errors := execute("SELECT filename, stacktrace FROM import_error").all():
            raise RuntimeError(f"Airflow cannot load {errors}")
        if time.monotonic() > deadline or any(process.poll() is not None for process in processes):
            raise RuntimeError(f"Airflow did not finish {', '.join(left)}: see the logs in {folder}")
        loaded = execute("SELECT dag_id FROM dag WHERE dag_id = ANY(:left) ORDER BY is_paused, dag_id", left=list(left))
        execute(
            "UPDATE dag SET is_paused = false WHERE is_paused AND dag_id = ANY(:due)",
            due=loaded.scalars().all()[:ACTIVE_RUNS],
        )
        for name, state in execute("SELECT dag_id, state FROM dag_run WHERE state IN ('success', 'failed')").all():
            if name in left:
                if execute("SELECT 1 FROM log WHERE event = 'state mismatch' AND dag_id = :name", name=name).all():
                    raise RuntimeError(f"Airflow lost a task of {name}, as it can on a busy machine: try again")
                rows = execute("SELECT task_id, map_index, state FROM task_instance WHERE dag_id = :name", name=name)
                yield left.pop(name), result_of(state, rows, folder / "tries" / name)
                deadline = time.monotonic() + TIMEOUT


def _environment(airflow, folder, url):
    port = servers.free_port()
    settings = {
        "CORE__EXECUTOR": "LocalExecutor",
        "CORE__PARALLELISM": 4,
        "CORE__LOAD_EXAMPLES": False,
        "CORE__DAGBAG_IMPORT_TIMEOUT": TIMEOUT,
        "CORE__EXECUTION_API_SERVER_URL": f"http://{servers.HOST}:{port}/execution/",
        "DATABASE__SQL_ALCHEMY_CONN": url,
        "API__HOST": servers.HOST,
        "API__PORT": port,
        "API_AUTH__JWT_SECRET": os.urandom(64).hex(),
        # Airflow 2 would otherwise do part of the scheduler's work again after each task.
        "SCHEDULER__SCHEDULE_AFTER_TASK_EXECUTION": False,
        # Each file is loaded once. The two versions keep this in different sections.
        "SCHEDULER__MIN_FILE_PROCESS_INTERVAL": 86400,
        "DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": 86400,
    }
    return clean_environment() | {
        "AIRFLOW_HOME": str(folder),
        "DIFFERENTIAL_TRIES": str(folder / "tries"),
        "PATH": os.pathsep.join([str(airflow.parent), os.environ["PATH"]]),
        "no_proxy": servers.HOST,
        **{f"AIRFLOW__{name}": str(value) for name, value in settings.items()},
    }


@contextlib.contextmanager
def run_process(command, environment, folder):
    """Run a command with a log in `folder`. End its process group when the block ends."""
    with open(folder / f"{command[1]}.log", "wb") as log:
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
        )
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(15)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
