"""Run a real Airflow on `dags/`, and record its home in `homes/`. From tests/:

    python -m integration.airflow_import.record PATH/TO/airflow sqlite|postgres|mysql [PATH/TO/NEWER/airflow]

`first.sql` is the database while the scheduler is running, and `later.sql` after more runs and a stop.
A newer Airflow upgrades the database between the two.
"""

import configparser
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import sqlalchemy as sa

from conformance.differential import systems
from support import servers
from support.instance import clean_environment

HERE = Path(__file__).parent
#: Replaces the path of the temporary home in the recording.
PLACE = "/srv/airflow"
KEY = "d2luZHdhcmQtdGVzdHMtb25seS0wMTIzNDU2Nzg5YWI="
TABLES = """alembic_version connection variable slot_pool job log_template dag dag_run dag_run_note task_instance
task_instance_history task_instance_note task_map xcom dataset dataset_event dataset_dag_run_queue dagrun_dataset_event
dataset_alias dataset_alias_dataset_event asset asset_event asset_dag_run_queue dagrun_asset_event asset_alias
asset_alias_asset_event asset_partition_dag_run partitioned_asset_key_log task_state_store asset_state_store
dynamic_region xcom_v1 xcom_v2 legacy_task_data_owner"""
#: The keys of airflow.cfg that are recorded. The whole file would be too long.
SETTINGS = {
    "core": "dags_folder plugins_folder default_timezone executor parallelism dags_are_paused_at_creation fernet_key "
    "execute_tasks_new_python_interpreter killed_task_cleanup_time dag_ignore_file_syntax xcom_backend",
    "database": "sql_alchemy_conn",
    "logging": "base_log_folder remote_logging simple_log_format",
    "scheduler": "catchup_by_default create_cron_data_intervals scheduler_health_check_threshold",
    "webserver": "base_url web_server_host web_server_port",
    "api": "host port",
    "smtp": "smtp_host smtp_port smtp_mail_from",
    "secrets": "backend backend_kwargs",
}
#: One process runs all the commands, since Airflow needs seconds to start.
_COMMANDS = """
import json, os, sys
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
from airflow.cli.cli_parser import get_parser
for line in sys.stdin:
    words = json.loads(line)
    if words[0] == "python":
        exec(words[1])
    else:
        arguments = get_parser().parse_args(words)
        arguments.func(arguments)
    print(file=answers, flush=True)
"""
_NOTES = """
from airflow.models import DagRun
from airflow.utils.session import create_session
with create_session() as session:
    run = session.query(DagRun).filter_by(run_id="tour").one()
    run.note = "확인 필요"
    run.get_task_instance("broken", session=session).note = "known to fail"
"""
_CLEAR_FIRST_GATE = """
from airflow.models.taskinstance import TaskInstance, clear_loop_task_instances
from airflow.utils.session import create_session
with create_session() as session:
    gate = session.query(TaskInstance).filter_by(run_id="cleared", task_id="work.is_enough", region_index=1).one()
    clear_loop_task_instances([gate], session=session)
"""


class Airflow:
    """A real Airflow with a temporary home and database."""

    def __init__(self, program, home, database, stack):
        self.program, self.home, self.stack = program, home, stack
        self.version = systems.version_of(program, home.parent)
        self.is_3, self.port = self.version.startswith("3"), servers.free_port()
        theirs, ours = self._urls(database)
        settings = {
            "CORE__FERNET_KEY": KEY,
            "CORE__LOAD_EXAMPLES": False,
            "CORE__HOSTNAME_CALLABLE": "platform.system",
            "CORE__PARALLELISM": 2,
            "CORE__EXECUTOR": "SequentialExecutor" if database == "sqlite" and not self.is_3 else "LocalExecutor",
            "CORE__EXECUTION_API_SERVER_URL": f"http://{servers.HOST}:{self.port}/execution/",
            "DATABASE__SQL_ALCHEMY_CONN": theirs,
            "DATABASE__LOAD_DEFAULT_CONNECTIONS": False,
            "API__HOST": servers.HOST,
            "API__PORT": self.port,
            "API_AUTH__JWT_SECRET": os.urandom(64).hex(),
            "SCHEDULER__SCHEDULE_AFTER_TASK_EXECUTION": False,
            "SCHEDULER__MIN_FILE_PROCESS_INTERVAL": 86400,
            "DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": 86400,
        }
        self.environment = clean_environment() | {
            "AIRFLOW_HOME": str(home),
            "SIGNALS": str(home.parent),
            "PATH": os.pathsep.join([str(program.parent), os.environ["PATH"]]),
            "no_proxy": servers.HOST,
            **{f"AIRFLOW__{name}": str(value) for name, value in settings.items()},
        }
        self.engine = sa.create_engine(ours, poolclass=sa.NullPool)
        self.commands = subprocess.Popen(
            [program.parent / "python", "-c", _COMMANDS],
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stack.enter_context(open(home / "commands.log", "wb")),  # noqa: SIM115
            text=True,
        )
        stack.callback(self.commands.kill)

    def _urls(self, database):
        if database == "sqlite":
            return [f"sqlite:///{self.home}/airflow.db"] * 2
        server = self.stack.enter_context(getattr(servers, database)())
        drivers = ("postgresql+psycopg2", "postgresql+psycopg") if database == "postgres" else ["mysql+pymysql"] * 2
        return map(server.url, drivers)

    def do(self, *words):
        """Run an Airflow command and wait for it."""
        print(json.dumps(words), file=self.commands.stdin, flush=True)
        assert self.commands.stdout.readline(), (self.home / "commands.log").read_text()[-3000:]

    def start(self, *words):
        return self.stack.enter_context(systems.run_process([self.program, *words], self.environment, self.home))

    def wait_for(self, count, rows):
        """Wait until `SELECT count(*) FROM {rows}` reaches `count`."""
        deadline = time.monotonic() + systems.TIMEOUT
        while True:
            with self.engine.connect() as connection:
                if connection.scalar(sa.text(f"SELECT count(*) FROM {rows}")) >= count:
                    return
            assert time.monotonic() < deadline, f"there are not {count} of {rows}"
            time.sleep(1)

    def dump(self, path):
        with self.engine.connect() as connection:
            if self.engine.name == "sqlite":
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            present = sa.inspect(connection).get_table_names()
            lines = [line for table in TABLES.split() if table in present for line in _statements(connection, table)]
        path.write_text("".join(lines).replace(str(self.home), PLACE), "utf-8")

    def copy_settings(self, path):
        whole, kept = configparser.RawConfigParser(), configparser.RawConfigParser()
        whole.read(self.home / "airflow.cfg")
        whole["core"]["fernet_key"] = KEY
        for section, keys in SETTINGS.items():
            if found := {key: whole[section][key] for key in keys.split() if whole.has_option(section, key)}:
                kept[section] = {key: text.replace(str(self.home), PLACE) for key, text in found.items()}
        with path.open("w") as file:
            kept.write(file)


def _statements(connection, table):
    """Yield the SQL that recreates a table, with the database's own column types and literals."""
    quote, kind = connection.dialect.identifier_preparer.quote, connection.dialect.name
    columns = connection.exec_driver_sql(
        {
            "sqlite": f"SELECT name, type FROM pragma_table_info('{table}')",
            "postgresql": "SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute "
            f"WHERE attrelid = '{table}'::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum",
            "mysql": "SELECT column_name, column_type FROM information_schema.columns "
            f"WHERE table_schema = DATABASE() AND table_name = '{table}' ORDER BY ordinal_position",
        }[kind]
    ).all()
    yield f"CREATE TABLE {quote(table)} ({', '.join(f'{quote(name)} {type_}' for name, type_ in columns)});\n"

    def literal(name, type_):
        if kind == "mysql" and "blob" in type_:
            return f"COALESCE(CONCAT('x''', HEX({quote(name)}), ''''), 'NULL')"
        spelled = {"sqlite": "quote({})", "postgresql": "quote_nullable({})", "mysql": "QUOTE(CAST({} AS CHAR))"}
        return spelled[kind].format(quote(name))

    for row in connection.exec_driver_sql(f"SELECT {', '.join(literal(*column) for column in columns)} FROM {table}"):
        yield f"INSERT INTO {quote(table)} VALUES ({','.join(row)});\n"


def record(airflow, folder, newer):
    do, wait_for = airflow.do, airflow.wait_for
    do("db", "migrate")
    for key, value in {"closed_from": "2024-01-02", "retry_seconds": "86400", "api_token": "tok-한글-123"}.items():
        do("variables", "set", key, value)
    do("connections", "add", "shop", "--conn-uri", "postgres://ann:p%40ss-word@db.example:5433/shop?sslmode=require")
    do("pools", "set", "warehouse", "3", "Loads", "--include-deferred")
    if airflow.is_3:
        airflow.start("api-server", "--apps", "execution")
        airflow.start("dag-processor")
        systems.wait_for_api(airflow.port)
        wait_for(13, "dag")
    else:
        do("dags", "reserialize")
    dates = ("2024-01-03", "2024-01-04")
    if airflow.is_3:
        do("backfill", "create", "--dag-id", "refilled", "--from-date", dates[0], "--to-date", dates[1])
    else:
        assert not airflow.start("dags", "backfill", "refilled", "-s", dates[0], "-e", dates[1], "-m").wait()
    for dag_id in ["consumer", "both", "producer", "ledger", "showcase", "slow", "retired"]:
        do("dags", "unpause", dag_id)
    for dag_id in ["latest", "delta", "seoul", "plain"]:
        do("dags", "unpause", dag_id)
    do("dags", "trigger", "showcase", "-r", "tour", "-c", '{"city": "서울", "sizes": [1, 2.5, null, true]}')
    scheduler = airflow.start("scheduler", "--skip-serve-logs")
    wait_for(3, "dag_run WHERE dag_id IN ('showcase', 'consumer', 'retired') AND state IN ('success', 'failed')")
    wait_for(1, "task_instance WHERE dag_id = 'ledger' AND state = 'up_for_retry'")
    do("python", _NOTES)
    do("dags", "trigger", "slow", "-r", "long", "-c", '{"region": "east"}')
    wait_for(1, "task_instance WHERE task_id = 'wait' AND state = 'running'")
    airflow.dump(folder / "first.sql")

    (airflow.home.parent / "slow.open").touch()
    wait_for(1, "dag_run WHERE dag_id = 'slow' AND state = 'success'")
    do("variables", "set", "closed_from", "2024-01-03")
    do("variables", "delete", "api_token")
    do("dags", "unpause", "refilled")
    do("tasks", "clear", "ledger", "-t", "load", "-s", "2024-01-02", "-e", "2024-01-02", "--yes")
    wait_for(1, "dag_run WHERE dag_id = 'refilled' AND run_type = 'scheduled' AND state = 'success'")
    wait_for(1, "task_instance WHERE run_id LIKE '%2024-01-03%' AND state = 'up_for_retry'")
    scheduler.terminate()
    scheduler.wait()
    if newer:
        subprocess.run([newer, "db", "migrate"], env=airflow.environment, check=True)
    airflow.dump(folder / "later.sql")
    airflow.copy_settings(folder / "airflow.cfg")


def record_loops(airflow, folder):
    """Record three runs of a loop: a whole one, one that was cleared from its first gate, and an unfinished one."""
    do, wait_for = airflow.do, airflow.wait_for
    shutil.copy(HERE / "loop_dags" / "refine.py", airflow.home / "dags")
    do("dags", "reserialize")
    do("dags", "unpause", "refine")
    for run_id in ("whole", "cleared", "midway"):
        do("dags", "trigger", "refine", "-r", run_id)
    scheduler = airflow.start("scheduler", "--skip-serve-logs")
    wait_for(2, "dag_run WHERE dag_id = 'refine' AND state = 'success'")
    do("python", _CLEAR_FIRST_GATE)
    wait_for(2, "dag_run WHERE dag_id = 'refine' AND state = 'success'")
    wait_for(1, "task_instance WHERE run_id = 'midway' AND task_id = 'work.double' AND state = 'up_for_retry'")
    scheduler.terminate()
    scheduler.wait()
    airflow.dump(folder / "loops.sql")
    logs = airflow.home / "logs"
    names = sorted(str(path.relative_to(logs)) for path in logs.glob("dag_id=refine/**/*.log"))
    (folder / "loop_logs.txt").write_text("".join(f"{name}\n" for name in names))


def main(program, database, newer=None):
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        shutil.copytree(HERE / "dags", (home := Path(scratch, "home")) / "dags")
        airflow = Airflow(Path(program).absolute(), home, database, stack)
        versions = f"{airflow.version}-to-{systems.version_of(Path(newer), home.parent)}" if newer else airflow.version
        (folder := HERE / "homes" / f"{versions}-{database}").mkdir(exist_ok=True)
        try:
            record(airflow, folder, newer)
            if tuple(map(int, airflow.version.split(".")[:2])) >= (3, 4):
                record_loops(airflow, folder)
        except BaseException:
            for log in home.glob("*.log"):
                print(log.name, log.read_text(errors="replace")[-3000:], sep="\n", file=sys.stderr)
            raise


if __name__ == "__main__":
    main(*sys.argv[1:])
