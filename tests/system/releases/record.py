"""Record what a released Windward stores: `python -m system.releases.record WINDWARD KIND FOLDER`, from `tests/`.

WINDWARD is the released command, KIND is sqlite, postgres or mysql, and FOLDER is where the home is made.
Everything goes through the release's own command line and API. See README.md.
"""

import json
import lzma
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import sqlalchemy as sa

from support import databases, servers
from support.instance import WindwardInstance
from support.web_client import WebClient

HERE = Path(__file__).parent
PASSWORD = "correct horse 말"
#: The tasks that are under way when the server stops.
WAITING = {
    "deferred": "deferred",
    "rescheduled": "up_for_reschedule",
    "interrupted": "running",
    "wait_for": "deferred",
}


def record(command, kind, root):
    version = subprocess.check_output([command, "version"], text=True).strip()
    target = HERE / version
    root.mkdir(parents=True)
    shutil.copytree(target / "dags", root / "dags", ignore=shutil.ignore_patterns("__pycache__"))
    url = databases.fresh(kind)
    environment = {databases.URL_VARIABLE: url, "LOGNAME": "windward", "HOME": str(root)}
    with WindwardInstance(root, folder=root / "dags", command=[command], **environment) as windward:
        token = add_users_and_secrets(windward)
        windward.start(servers.free_port(), "standalone" if kind == "sqlite" else "server")
        api = WebClient(windward, token)
        add_runs(windward, api)
        answers = read_responses(api)
        windward.run("db", "backup", root / "backup.db")
        assert windward.stop() == 0
    if url:
        (root / "database.sql").write_text(dump_postgres(url) if kind == "postgres" else dump_mysql(url), "utf-8")
    recorded = {"username": "operator", "password": PASSWORD, "token": token, "answers": answers}
    (root / "recorded.json").write_text(json.dumps(recorded, indent=1, ensure_ascii=False), "utf-8")
    pack(root, target / f"{kind}.tar.xz")


def add_users_and_secrets(windward):
    windward.run("roles", "create", "finance")
    windward.run("users", "create", "-u", "operator", "-r", "Admin", "-p", PASSWORD, "-e", "operator@example.com")
    windward.run("users", "create", "-u", "reader", "-r", "Viewer", "-r", "finance", "-p", PASSWORD, "-f", "읽기")
    windward.run("variables", "set", "api_key", "variable-secret-3")
    windward.run("variables", "set", "greeting", "안녕\nhello", "--description", "Two lines")
    connection = {
        "conn_type": "postgres",
        "host": "DB.example.com",
        "port": 5432,
        "schema": "Sales",
        "login": "etl",
        "password": "connection-secret-4",
        "description": "The warehouse",
        "extra": {"sslmode": "verify-full"},
    }
    windward.run("connections", "add", "Sales.db", "--conn-json", json.dumps(connection))
    windward.run("pools", "set", "warehouse", "2", "Two at once")
    return windward.run("tokens", "create", "-u", "operator", "--name", "deploys").stdout.strip()


def add_runs(windward, api):
    def run_states(dag_id):
        return sorted(run["state"] for run in api.get(f"dags/{dag_id}/dagRuns")["dag_runs"])

    def task_states(dag_id):
        found = api.get(f"dags/{dag_id}/dagRuns/~/taskInstances")["task_instances"]
        return {task["task_id"]: task["state"] for task in found}

    windward.wait(lambda: api.get("dags")["total_entries"] == 6, "for the DAGs")
    windward.wait(lambda: run_states("orders") == ["failed", "success", "success"], "for the history")
    api.patch("dags/orders/dagRuns/scheduled__2024-03-02T00:00:00+00:00", {"note": "합계가 없음"})

    windward.run("dags", "trigger", "approval", "-r", "open", "-c", '{"city": "서울", "password": "conf-secret-2"}')
    windward.run("dags", "trigger", "stocktaking", "-r", "done")
    windward.run("dags", "trigger", "waiting", "-r", "open")
    dates = ["--from-date", "2024-03-01", "--to-date", "2024-03-04", "--max-active-runs", "1"]
    windward.run("backfill", "create", "--dag-id", "ledger", *dates, "-c", '{"book": "main"}')
    windward.wait(lambda: {"running", "success"} <= set(run_states("ledger")), "for the backfill's second date")
    [backfill] = api.get("backfills", dag_id="ledger")["backfills"]
    windward.run("backfill", "pause", backfill["id"])
    windward.open_gate("second_date")
    windward.wait(lambda: run_states("ledger").count("success") == 2, "for the backfill to pause")
    windward.wait(lambda: run_states("stocktaking") == ["success"], "for the asset event")
    windward.wait(lambda: task_states("approval")["approve"] == "awaiting_input", "for the approval")
    windward.wait(lambda: task_states("waiting") == WAITING, "for the waiting tasks")


def read_responses(api):
    """Return the API's responses by path, for everything that a restart does not change."""
    answers = {}

    def read(path):
        answers[path] = api.get(path)
        return answers[path]

    for path in ("variables", "connections", "pools/warehouse", "assets/events", "backfills?dag_id=ledger"):
        read(path)
    read("assets")
    read("eventLogs?order_by=event_log_id&limit=10")
    read("dags/approval/dagRuns/open/hitlDetails")
    for dag_id in ("orders", "ledger", "stocktaking", "approval"):
        read(f"dags/{dag_id}/tasks")
        for run in read(f"dags/{dag_id}/dagRuns")["dag_runs"]:
            tasks = f"dags/{dag_id}/dagRuns/{run['dag_run_id']}/taskInstances"
            for task in read(tasks)["task_instances"]:
                path, index = f"{tasks}/{task['task_id']}", f"map_index={task['map_index']}"
                for xcom in read(f"{path}/xcomEntries?{index}")["xcom_entries"]:
                    read(f"{path}/xcomEntries/{xcom['key']}?{index}")
                if task["state"] in ("success", "failed"):
                    for attempt in read(f"{path}/tries?{index}")["task_instances"]:
                        read(f"{path}/logs/{attempt['try_number']}?{index}")
    return answers


def dump_postgres(url):
    program = servers.find_program("PostgreSQL", ["pg_dump"], sorted(Path("/usr/lib/postgresql").glob("*/bin")))
    dump = subprocess.check_output([program, "--inserts", "--no-owner", "--no-privileges", url], encoding="utf-8")
    # These two are for psql, and the tests load the dump through a driver.
    return "".join(line for line in dump.splitlines(True) if not line.startswith(("\\restrict", "\\unrestrict")))


def dump_mysql(url):
    """Return one statement a line. MySQL's server package has no mysqldump."""
    engine = sa.create_engine(sa.make_url(url).set(drivername="mysql+pymysql"), poolclass=sa.NullPool)
    lines = ["SET foreign_key_checks = 0, sql_mode = 'STRICT_ALL_TABLES'"]
    with engine.connect() as connection:
        connection.exec_driver_sql(lines[0])
        driver = connection.connection.driver_connection

        def literal(value):
            return f"X'{value.hex()}'" if isinstance(value, bytes) else driver.escape(value)

        for table in connection.exec_driver_sql("SHOW TABLES").scalars().all():
            lines.append(connection.exec_driver_sql(f"SHOW CREATE TABLE `{table}`").one()[1].replace("\n", ""))
            for row in connection.exec_driver_sql(f"SELECT * FROM `{table}`"):
                lines.append(f"INSERT INTO `{table}` VALUES ({', '.join(map(literal, row))})")
    return "".join(f"{line};\n" for line in lines)


def pack(root, archive):
    def without_owner(member):
        if member.name == "home/cache" or member.isfifo() or member.name.endswith("__pycache__"):
            return None
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive, "w:xz", preset=9 | lzma.PRESET_EXTREME) as packed:
        for name in ("home", "backup.db", "database.sql", "recorded.json"):
            if (root / name).exists():
                packed.add(root / name, name, filter=without_owner)


if __name__ == "__main__":
    record(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
