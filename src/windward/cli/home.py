"""Access to the database and the DAG folder from a command, whether or not a server is running.

Modules that only some commands need are imported inside functions, so that the other commands start quickly.
"""

import contextlib
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from windward.cli import options, output
from windward.model.errors import NotFoundError, WindwardError
from windward.model.records import Dag, Run
from windward.model.schedules import Interval
from windward.model.spec import GraphSpec
from windward.protocol.jobs import ParseResult, SerializedDag
from windward.protocol.task_api import Request
from windward.queries import lookups
from windward.settings import Settings, load_settings
from windward.settings.schema import UNKNOWN_EXECUTOR
from windward.store import dags, leader_lock
from windward.store.db.database import Store, Transaction

T = TypeVar("T")

NO_SERVER = "No server is running, so unfinished runs wait for `windward standalone`."


class Home:
    """An open database and its settings. If `subdir` is given, only that part of the DAG folder is parsed."""

    def __init__(self, settings: Settings, store: Store, subdir: Path | None = None) -> None:
        self.settings, self.store = settings, store
        self._subdir = subdir
        #: The results of the last parse that this command made, by path.
        self._parsed: dict[str, ParseResult] | None = None

    @property
    def parses_whole_folder(self) -> bool:
        return self._subdir in (None, self.settings.dags_folder)

    @property
    def server_is_up(self) -> bool:
        return leader_lock.server_is_up(self.store, self.settings)

    def read(self, dag_id: str | None = None) -> contextlib.AbstractContextManager[Transaction]:
        """Open a read transaction. If `dag_id` is given, first make sure that this DAG exists and has been parsed."""
        if dag_id is not None:
            self.get_dag(dag_id)
        return self.store.read()

    def read_parsed(self) -> contextlib.AbstractContextManager[Transaction]:
        """Open a read transaction, after making sure that the whole DAG folder has been parsed."""
        self.parse_dags()
        return self.store.read()

    def send(self, command: Request[T]) -> T:
        """Send a scheduler command and return its reply. With no server running, this process applies it."""
        from windward import client

        try:
            with output.progress_line() as show_progress:
                return client.send(self.store, self.settings, command, on_progress=show_progress)
        except client.BulkCommandInterrupt:
            if self.server_is_up:
                output.note("The command has been accepted, and the server goes on with it.")
            else:
                output.note(
                    "The command is partly done. The next server, or command that changes anything, finishes it."
                )
            raise

    def parse_dags(self, dag_id: str | None = None) -> None:
        """Parse the DAG folder, or just enough of it to find `dag_id`, unless a running server already does so."""
        if self.server_is_up:
            return
        if not self.settings.dags_folder.is_dir():
            raise WindwardError(
                f"The DAG folder {self.settings.dags_folder} does not exist. "
                "Start `windward standalone FOLDER` once, or set WINDWARD__CORE__DAGS_FOLDER."
            )
        from windward import client

        only = None if self.parses_whole_folder else str(self._subdir)
        self._parsed = _results_in(client.sync_dag_folder(self.store, self.settings, dag_id, only))

    def output_of_files_without_dags(self) -> dict[str, str]:
        """Return what each file that made no DAG printed and logged, by path. Silent files are left out."""
        if self._parsed is None and self.server_is_up:  # The server does not keep the output of its parses.
            import asyncio

            from windward import client

            with self.read() as tx:
                with_dags = {dag.path for dag in lookups.current_dags(tx)}
                paths = [path for path in lookups.stored_files(tx) if path not in with_dags]
            self._parsed = {}
            for path in paths:
                self._parsed |= _results_in(asyncio.run(client.parse_dag_folder(self.store, self.settings, None, path)))
        return {path: result.output for path, result in sorted((self._parsed or {}).items()) if result.output}

    def skipped_policies(self) -> dict[str, str]:
        """Return a notice for each package whose cluster policies this command's last parse had to skip."""
        results = (self._parsed or {}).values()
        return {package: notice for result in results for package, notice in result.skipped_policies.items()}

    def get_dag(self, dag_id: str, *, fresh: bool = False) -> Dag:
        """Return a DAG. Its file is parsed first if `fresh` is set, or if the DAG is not in the database yet."""
        with self.read() as tx:
            stored = dags.get_dag(tx, dag_id)
        if fresh or not stored:
            self.parse_dags(dag_id)
        with self.read() as tx:
            try:
                return lookups.get_dag(tx, dag_id)
            except NotFoundError as error:
                raise _import_error_of(tx, dag_id) or error from None

    def get_graph(self, digest: str) -> GraphSpec:
        """Return the stored graph of a DAG or a run."""
        with self.read() as tx:
            return dags.get_graph(tx, digest)

    def upcoming_intervals(self, dag: Dag, count: int) -> list[Interval]:
        """Return the intervals of the DAG's next scheduled runs."""
        from windward import client

        return client.upcoming_intervals(self.store, self.settings, dag, count)

    def delete_orphans(self) -> None:
        """Delete the files of rows that were just deleted, since there may be no server to do it."""
        from windward.server import garbage_collection

        if problem := garbage_collection.delete_orphans(self.store, self.settings.log_folders):
            output.note(problem)

    def lacks_server_for(self, runs: Iterable[Run]) -> bool:
        """Return whether some runs are unfinished and no server is running. After a crash, they still say "running"."""
        return not all(run.ended_at for run in runs) and not self.server_is_up


@contextlib.contextmanager
def open_home(subdir: Path | None = None) -> Iterator[Home]:
    """Open the home. A `subdir` other than its DAG folder gets a temporary database, so that nothing changes."""
    settings = _load_settings(subdir)
    if subdir and options.absolute(subdir) != settings.dags_folder:
        with open_temporary_home(subdir) as home:
            yield home
    else:
        with Store.open(settings) as store:
            yield Home(settings, store)


@contextlib.contextmanager
def open_temporary_home(subdir: Path | None) -> Iterator[Home]:
    """Open an empty, temporary home that has the real one's settings, Variables, connections and pools."""
    settings = _load_settings(subdir)
    folder, path = resolve_subdir(subdir)
    with tempfile.TemporaryDirectory(prefix="windward-") as scratch, Store.scratch(Path(scratch), settings) as store:
        with contextlib.suppress(FileNotFoundError):  # Runners read this file themselves.
            shutil.copy(settings.home / "windward.cfg", scratch)
        local = load_settings(dags_folder=folder)
        core = replace(local.core, plugins_folder=str(local.plugins_folder), config_folder=str(local.config_folder))
        yield Home(replace(settings, home=Path(scratch), core=core), store, path)


def send(command: Request[T]) -> T:
    """Open the home, send one scheduler command, and return its reply."""
    with open_home() as home:
        return home.send(command)


def get_run(tx: Transaction, dag_id: str, run_ref: str | None) -> Run:
    """Return the run that a RUN argument names by id or logical date, or the latest run if there is no argument."""
    return lookups.get_run(tx, dag_id, run_ref, options.date_or_none(run_ref))


def resolve_subdir(subdir: Path | None) -> tuple[Path, Path]:
    """Return the folder to use as the DAG folder, and the file or folder in it to parse."""
    dags_folder = _load_settings(subdir).dags_folder
    path = options.absolute(subdir) if subdir else dags_folder
    if not path.exists():
        hint = "" if subdir else ", with -S"
        raise WindwardError(f"{path} does not exist. Give a DAG file, or a folder of them{hint}.")
    if path.is_relative_to(dags_folder):
        return dags_folder, path
    return (path if path.is_dir() else path.parent), path


def _load_settings(subdir: Path | None) -> Settings:
    """Load the settings. If no DAG folder is configured and the home has none, use `./dags`."""
    settings = load_settings()
    if subdir is None and not settings.core.dags_folder and not settings.dags_folder.is_dir() and Path("dags").is_dir():
        return load_settings(dags_folder=Path("dags").absolute())
    return settings


def _results_in(messages: Iterable[object]) -> dict[str, ParseResult]:
    from windward.scheduler.messages import FileParsed

    return {message.result.path: message.result for message in messages if isinstance(message, FileParsed)}


def _import_error_of(tx: Transaction, dag_id: str) -> WindwardError | None:
    """Return the import error of a file that seems to define the DAG, having its id as a string or a function name."""
    name = re.escape(dag_id)
    defines = re.compile(rf"""["']{name}["']|\bdef {name}\(""")
    for file in dags.broken_files(tx):
        with contextlib.suppress(OSError):
            if file.error and defines.search(Path(file.path).read_text("utf-8", "replace")):
                location = file.error.location or file.path
                return NotFoundError(f"DAG {dag_id!r} failed to import. {location}: {file.error}")
    return None


def find_dag_to_test(dag_id: str | None, subdir: Path | None) -> Dag:
    """Return the DAG for `dags test` or `tasks test`: the one with this id, or else the only one in `subdir`."""
    with open_home(subdir) as home:
        try:
            dag = _named_dag_to_test(home, dag_id) if dag_id else _only_dag_to_test(home, subdir)
            if dag.removed_at:
                raise NotFoundError(f"DAG {dag.dag_id!r} cannot be run: {dag.problem}.")
        except WindwardError:
            _note_output_of_files_without_dags(home)
            raise
        _skip_policies_that_do_not_load(home, dag.path)
    os.environ["WINDWARD__CORE__DAGS_FOLDER"] = str(home.settings.dags_folder)  # For the file's local imports.
    return dag


def _skip_policies_that_do_not_load(home: Home, path: str) -> None:
    """Keep a package whose policies hang or crash out of this process, which is about to execute the DAG file."""
    import asyncio

    from windward import client
    from windward.runner import dag_files
    from windward.sdk.policies import find_installed_policies

    dag_files.skipped_policy_packages.update(home.skipped_policies())
    entry_points, _ = find_installed_policies()
    if entry_points and home.server_is_up:  # This command has then parsed nothing.
        for result in _results_in(asyncio.run(client.parse_dag_folder(home.store, home.settings, None, path))).values():
            dag_files.skipped_policy_packages.update(result.skipped_policies)


def _note_output_of_files_without_dags(home: Home) -> None:
    """Show why a file may have made no DAG: a package that generates DAGs often logs an error instead of raising it."""
    for path, text in home.output_of_files_without_dags().items():
        output.note(f"{path} made no DAG. Its output was:")
        for line in text.splitlines():
            output.note(f"    {line}")


def _named_dag_to_test(home: Home, dag_id: str) -> Dag:
    try:
        dag = home.get_dag(dag_id, fresh=True)
    except WindwardError:
        rejected = _dags_with_unknown_executor(home)
        if dag_id not in rejected:
            raise
        return rejected[dag_id]
    return _dags_with_unknown_executor(home).get(dag_id, dag) if dag.removed_at else dag


def _only_dag_to_test(home: Home, file: Path | None) -> Dag:
    home.parse_dags()
    rejected = _dags_with_unknown_executor(home)
    with home.read() as tx:
        found = {dag.dag_id: dag for dag in lookups.current_dags(tx)} | rejected
        for broken in dags.broken_files(tx):
            if broken.error and broken.error.kind != UNKNOWN_EXECUTOR:
                raise WindwardError(f"{broken.error.location or file}: {broken.error}")
    if not found:
        raise NotFoundError(f"{file} defines no DAG. If it has a @dag function, call it.")
    first = next(iter(found))
    if len(found) > 1:
        example = shlex.join(["windward", "dags", "test", first, "-f", str(file)])
        raise WindwardError(f"{file} has several DAGs: {', '.join(found)}. Name one, as in `{example}`.")
    return found[first]


def _dags_with_unknown_executor(home: Home) -> dict[str, Dag]:
    """Return, by id, the DAGs that were rejected because their executor is not configured. A test needs no executor."""
    with home.read() as tx:
        paths = [file.path for file in dags.broken_files(tx) if file.error and file.error.kind == UNKNOWN_EXECUTOR]
        if not paths:
            return {}
        known_paths = {dag.dag_id: dag.path for dag in lookups.current_dags(tx)}

    import asyncio

    from windward import client
    from windward.scheduler.messages import FileParsed
    from windward.testing.in_process import dialect_of

    found: dict[str, Dag] = {}
    for path in paths:
        for message in asyncio.run(client.parse_dag_folder(home.store, home.settings, None, only=path)):
            if not isinstance(message, FileParsed):
                continue
            for parsed in message.result.dags:
                serialized = parsed.by_dialect.get(dialect_of(path))
                if isinstance(serialized, SerializedDag) and known_paths.get(parsed.dag_id, path) == path:
                    found[parsed.dag_id] = Dag(
                        dag_id=parsed.dag_id, path=path, spec=serialized.spec, graph="", dialect_reason="", paused=False
                    )
    return found
