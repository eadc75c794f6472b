"""Restore, for a test, a home that a released version recorded."""

import json
import shutil
import tarfile
from pathlib import Path

import sqlalchemy as sa

from support import databases
from support.instance import WindwardInstance

HERE = Path(__file__).parent
VERSIONS = sorted(archive.parent.name for archive in HERE.glob("*/sqlite.tar.xz"))


class Recorded(WindwardInstance):
    """An instance on a recorded home. The home and its DAG folder are at new paths, as after a move."""

    def __init__(self, root, version, kind):
        with tarfile.open(HERE / version / f"{kind}.tar.xz") as archive:
            archive.extractall(root, filter="data")
        shutil.copytree(HERE / version / "dags", root / "dags")
        self.kind, self.url = kind, databases.fresh(kind)
        self.recorded = json.loads((root / "recorded.json").read_text("utf-8"))
        super().__init__(root, folder=root / "dags", **{databases.URL_VARIABLE: self.url})

    def load_database(self):
        """Fill the database from the dump. A SQLite file is in the home already."""
        if self.kind == "sqlite":
            return self
        dump = (self.root / "database.sql").read_text("utf-8")
        with self.engine().connect() as connection:
            statements = dump.split(";\n")[:-1] if self.kind == "mysql" else [dump]
            cursor = connection.connection.cursor()
            for statement in statements:
                if getattr(connection.dialect, "is_mariadb", False):
                    statement = statement.replace("utf8mb4_0900_bin", "utf8mb4_nopad_bin")
                cursor.execute(statement)
        return self

    def engine(self):
        """Return an engine that reaches the database as another program would, with no migration."""
        if self.kind == "sqlite":
            return sa.create_engine(f"sqlite:///{self.home}/windward.db", poolclass=sa.NullPool)
        return databases.engine(self.kind, self.url)
