"""Restore a recorded Airflow home for a test."""

import contextlib
import hashlib
import shutil
import sqlite3
from datetime import UTC, datetime, timedelta
from pathlib import Path

import sqlalchemy as sa

from support import databases

HERE = Path(__file__).parent


class Home:
    """An Airflow home with its DAGs, airflow.cfg and database, restored from `homes/NAME`."""

    def __init__(self, path, name, stage="first"):
        self.path, self._recording = path, HERE / "homes" / name
        self.major, self.kind = int(name[0]), name.rpartition("-")[2]
        self.url = databases.fresh(self.kind, "CHARACTER SET utf8mb4" if self.kind == "mysql" else None)
        shutil.copytree(HERE / "dags", path / "dags", ignore=shutil.ignore_patterns("retired.py", "__pycache__"))
        settings = (self._recording / "airflow.cfg").read_text("utf-8").replace("/srv/airflow", str(path))
        (path / "airflow.cfg").write_text(settings, "utf-8")
        if self.url:
            driver = {"postgres": "postgresql+psycopg2", "mysql": "mysql+mysqldb"}[self.kind]
            self.set("sql_alchemy_conn", driver + self.url[self.url.index(":") :].replace("%", "%%"))
        self.move_to(stage)

    @property
    def date_column(self):
        return "logical_date" if self.major == 3 else "execution_date"

    def set(self, key, value):
        """Change an existing key of airflow.cfg."""
        file = self.path / "airflow.cfg"
        lines = file.read_text("utf-8").splitlines()
        assert any(line.startswith(f"{key} =") for line in lines)
        file.write_text(
            "\n".join(f"{key} = {value}" if line.startswith(f"{key} =") else line for line in lines), "utf-8"
        )

    def add_settings(self, text):
        with open(self.path / "airflow.cfg", "a", encoding="utf-8") as file:
            file.write(f"\n{text}\n")

    def move_to(self, stage):
        """Load the database as it was recorded at a stage: "first", "later" or "loops"."""
        script = (self._recording / f"{stage}.sql").read_text("utf-8")
        created = (line.split()[2] for line in script.splitlines() if line.startswith("CREATE TABLE"))
        script = "".join(f"DROP TABLE IF EXISTS {name};\n" for name in created) + script
        with self._connected() as connection:
            if self.kind == "sqlite":
                wal = "PRAGMA journal_mode = WAL;" if self.major == 3 else ""  # Airflow 3 uses WAL.
                connection.executescript(f"PRAGMA synchronous = OFF; {wal} BEGIN; {script} COMMIT;")
            else:
                cursor = connection.cursor()
                cursor.execute(script)
                while cursor.nextset():
                    pass
        #: When the recording was made.
        self.now = moment(self.sql("SELECT max(latest_heartbeat) FROM job")[0][0]) + timedelta(seconds=1)

    def sql(self, statement, *parameters):
        with self._connected() as connection:
            cursor = connection.cursor()
            if parameters:
                cursor.execute(statement, parameters)
            else:
                cursor.execute(statement)
            return list(cursor.fetchall()) if cursor.description else None

    def runs(self):
        """Return each run's logical date, interval start, interval end and state, by DAG id and run id."""
        rows = self.sql(
            f"SELECT dag_id, run_id, {self.date_column}, data_interval_start, data_interval_end, state FROM dag_run"
        )
        return {row[:2]: (*map(moment, row[2:5]), row[5]) for row in rows}

    def files(self):
        """Return the modification time and hash of everything in the home, by path."""
        return {
            path: (path.stat().st_mtime_ns, hashlib.sha256(path.read_bytes()).digest() if path.is_file() else None)
            for path in [self.path, *self.path.rglob("*")]
        }

    @contextlib.contextmanager
    def _connected(self):
        if self.kind == "sqlite":
            connection = sqlite3.connect(self.path / "airflow.db", isolation_level=None)
        elif self.kind == "postgres":
            import psycopg

            connection = psycopg.connect(self.url, autocommit=True, options="-c datestyle=ISO")
        else:
            import pymysql

            connection = pymysql.connect(
                **sa.make_url(self.url).translate_connect_args(username="user"),
                autocommit=True,
                client_flag=pymysql.constants.CLIENT.MULTI_STATEMENTS,
                sql_mode="",
                init_command="SET time_zone = '+00:00'",
            )
        with contextlib.closing(connection):
            yield connection


def moment(value):
    value = datetime.fromisoformat(value) if isinstance(value, str) else value
    return value and value.replace(tzinfo=value.tzinfo or UTC)
