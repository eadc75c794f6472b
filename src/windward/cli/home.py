"""The database and the DAG folder that a command works on, whether or not a server is up."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from windward.cli import output
from windward.model.errors import NotFoundError, WindwardError
from windward.model.records import Dag, Run
from windward.model.schedules import Interval
from windward.protocol.task_api import Request
from windward.queries import lookups
from windward.server import leader_lock
from windward.settings import Settings, load_settings
from windward.store import dags
from windward.store.db.database import Store, Transaction

if TYPE_CHECKING:
    from windward.auth import UserManager

T = TypeVar("T")


class Home:
    def __init__(self, settings: Settings, store: Store, only: Path | None = None) -> None:
        self.settings, self.store = settings, store
        self._only = only

    @property
    def is_whole(self) -> bool:
        """Whether it reads all of its DAG folder."""
        return self._only in (None, self.settings.dags_folder)

    @property
    def server_is_up(self) -> bool:
        return leader_lock.server_is_up(self.store, self.settings)

    def note_if_stalled(self, runs: Iterable[Run]) -> None:
        """After a crash the stored states still say "running"."""
        if not all(run.ended_at for run in runs) and not self.server_is_up:
            output.note("No server is running, so what is unfinished waits for `windward standalone`.")

    def read(self) -> contextlib.AbstractContextManager[Transaction]:
        return self.store.read()

    def read_about(self, dag_id: str) -> contextlib.AbstractContextManager[Transaction]:
        """A view that has the DAG, even if no command has loaded its file before."""
        self.dag(dag_id)
        return self.read()

    def send(self, command: Request[T]) -> T:
        from windward import client

        return client.send(self.store, self.settings, command)

    def sweep(self) -> None:
        """Remove the files of what has just been deleted. There may be no server to do it."""
        from windward.server import garbage_collection

        if problem := garbage_collection.delete_orphans(self.store):
            output.note(problem)

    @contextlib.contextmanager
    def registry(self) -> Iterator["UserManager"]:
        from windward import auth, client

        with self.store.write() as tx:
            yield auth.UserManager(tx, client.local_user(), datetime.now(UTC))

    def refresh(self, dag_id: str | None = None) -> None:
        """Load the folder, unless a server is keeping it loaded."""
        if self.server_is_up:
            return
        if not self.settings.dags_folder.is_dir():
            raise WindwardError(
                f"The DAG folder {self.settings.dags_folder} does not exist. "
                "Start `windward standalone FOLDER` once, or set WINDWARD__CORE__DAGS_FOLDER."
            )
        from windward import client

        client.sync_dag_folder(self.store, self.settings, dag_id, only=str(self._only) if self._only else None)

    def coming_intervals(self, dag: Dag, count: int) -> list[Interval]:
        from windward import client

        return client.upcoming_intervals(self.store, self.settings, dag, count)

    def dag(self, dag_id: str, *, fresh: bool = False) -> Dag:
        """With `fresh`, as its file is now; otherwise its file is loaded only if the DAG is new."""
        with self.read() as tx:
            known = dags.get_dag(tx, dag_id)
        if fresh or not known:
            self.refresh(dag_id)
        with self.read() as tx:
            try:
                return lookups.get_dag(tx, dag_id)
            except NotFoundError as error:
                raise _blame_a_file(tx, dag_id) or error from None


@contextlib.contextmanager
def opened(subdir: Path | None = None) -> Iterator[Home]:
    """Another file or folder than the home's own is read into a scratch database, so it changes nothing."""
    settings = _settings(subdir)
    if subdir and Path(os.path.abspath(subdir.expanduser())) != settings.dags_folder:
        with on_scratch(subdir) as here:
            yield here
    else:
        with Store.open(settings) as store:
            yield Home(settings, store)


@contextlib.contextmanager
def on_scratch(subdir: Path | None) -> Iterator[Home]:
    """An empty database with the home's settings, Variables, connections and pools."""
    settings, (folder, path) = _settings(subdir), place_to_read(subdir)
    with tempfile.TemporaryDirectory(prefix="windward-") as scratch, Store.scratch(Path(scratch), settings) as store:
        with contextlib.suppress(FileNotFoundError):  # Runners read it for themselves.
            shutil.copy(settings.home / "windward.cfg", scratch)
        there = load_settings(dags_folder=folder)
        core = replace(there.core, plugins_folder=str(there.plugins_folder), config_folder=str(there.config_folder))
        yield Home(replace(settings, home=Path(scratch), core=core), store, only=path)


def place_to_read(subdir: Path | None) -> tuple[Path, Path]:
    """The DAG folder, and the part of it that is wanted."""
    own = _settings(subdir).dags_folder
    path = Path(os.path.abspath(subdir.expanduser())) if subdir else own
    if not path.exists():
        raise WindwardError(
            f"{path} does not exist. Give a DAG file, or a folder of them{'' if subdir else ', with -S'}."
        )
    return own if path.is_relative_to(own) else path if path.is_dir() else path.parent, path


def _settings(subdir: Path | None) -> Settings:
    settings = load_settings()
    if subdir is None and not settings.core.dags_folder and not settings.dags_folder.is_dir() and Path("dags").is_dir():
        return load_settings(dags_folder=Path("dags").absolute())
    return settings


def _blame_a_file(tx: Transaction, dag_id: str) -> WindwardError | None:
    """A broken file that seems to define the DAG: it has the id as a string, or as the name of a function."""
    name = re.escape(dag_id)
    defines = re.compile(rf"""["']{name}["']|\bdef {name}\(""")
    for file in dags.broken_files(tx):
        with contextlib.suppress(OSError):
            if file.error and defines.search(Path(file.path).read_text("utf-8", "replace")):
                return NotFoundError(f"DAG {dag_id!r} did not load. {file.error.location or file.path}: {file.error}")
    return None
