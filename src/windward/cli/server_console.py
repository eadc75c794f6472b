"""What the server prints: what it found, then a line for each run and each failure."""

import contextlib
import functools
import os
import shlex
import shutil
import sys
from datetime import datetime

from windward.auth import FIRST_ADMIN
from windward.cli import failures, output, rows, signals
from windward.dag_processor.processor import DagProcessor
from windward.model.nodes import ExecutorName
from windward.model.reasons import AWAITS_CUT_OVER, Failure
from windward.model.records import Dag, TaskInstance
from windward.model.states import TaskState
from windward.model.version import VERSION
from windward.queries import formatting, lookups
from windward.scheduler.messages import (
    AssetProblem,
    BackfillEnded,
    CallbackFailed,
    DagChanged,
    ImportFailed,
    InputRequested,
    Notice,
    RunEnded,
    TaskEnded,
    WatcherFailed,
)
from windward.settings import Settings, ignored_airflow_settings
from windward.store import dags
from windward.store.db.database import Store

MAX_LISTED = 20
_INDENT = " " * 10


class ServerConsole:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings, self._store = settings, store
        self.first_password: str | None = None
        self.link: str | None = None
        #: What happens while the folder loads is told after the introduction.
        self._held: list[Notice] | None = []
        signals.log_to_terminal()

    def introduce(self, folder: DagProcessor | None) -> None:
        with self._store.read() as tx:
            found, broken = lookups.current_dags(tx), dags.broken_files(tx)
        files = folder.files.values() if folder else ()
        loading = sum(file.loaded_at is None and file.loading is not None for file in files)
        summary = formatting.pluralize(len(found), "DAG")
        summary += f", {formatting.pluralize(len(broken), 'file')} that did not load" * bool(broken)
        summary += f", {formatting.pluralize(loading, 'file')} still loading" * bool(loading)
        with contextlib.suppress(OSError):
            output.say((f"Windward {VERSION}", "bold"), " is running. Ctrl-C stops it.")
            output.say("  Folder  ", f"{self._settings.dags_folder} ({summary})")
            output.say("  Home    ", str(self._settings.home))
            if self._store.backend.is_shared:
                output.say("  Store   ", f"{self._store.backend} ({'this' if folder else 'another'} server schedules)")
            if self._settings.executors.names != [ExecutorName.LOCAL]:
                output.say("  Tasks   ", ", ".join(self._settings.executors.names))
            output.say("  Health  ", f"{self._settings.base_url}/health")
            output.say("  API     ", f"{self._settings.base_url}/docs")
            if self.link:
                output.say("  Open    ", (f"{self._settings.base_url}/login?token={self.link}", "bold"))
                output.say(_INDENT, (f"It logs you in as {FIRST_ADMIN}, once, within an hour.", "dim"))
            else:
                output.say("  Open    ", (self._settings.base_url, "bold"))
            if self.first_password:
                output.say("  Log in  ", f"as {FIRST_ADMIN}, with the password ", (self.first_password, "bold"))
                output.say(
                    _INDENT, ("It is shown only this once. `windward users reset-password` sets another.", "dim")
                )
            if ignored := ignored_airflow_settings():
                output.say("  Ignored ", ", ".join(ignored))
            output.say()
            if found:
                self._list(found)
            elif not broken and not loading:
                output.say("Save a DAG file in the folder, and it is picked up at once.\n")
            for file in broken[:MAX_LISTED]:
                failures.show_import_error(file)
                output.say()
            if len(broken) > MAX_LISTED:
                output.say(f"{len(broken)} files do not load; `windward dags list-import-errors` shows them all.")
        held, self._held = self._held or [], None
        for notice in held:
            if not isinstance(notice, DagChanged | ImportFailed):
                self.tell(notice)

    def tell(self, notice: Notice) -> None:
        if self._held is not None:
            self._held.append(notice)
            return
        with contextlib.suppress(OSError):  # Nobody reads it any more, which is no reason to stop.
            self._tell(notice)

    def stopping(self) -> None:
        with contextlib.suppress(OSError):
            _line("stopping", "the server", "tasks that do not finish in a moment will run again at the next start")

    def _list(self, found: list[Dag]) -> None:
        output.show(
            [rows.of_dag(dag) for dag in found[:MAX_LISTED]], "table", rows.DAG_COLUMNS, spare=rows.SPARE_COLUMNS
        )
        if len(found) > MAX_LISTED:
            output.say(f"... and {len(found) - MAX_LISTED} more; `windward dags list` shows them all.")
        if paused := [dag.dag_id for dag in found if dag.paused]:
            names = ", ".join(paused[:MAX_LISTED]) + " ..." * (len(paused) > MAX_LISTED)
            hint = f"To start one: {self._command('dags unpause', paused[0])}"
            if any(dag.pause_reason == AWAITS_CUT_OVER for dag in found):
                hint = f"To take over from Airflow, stop both, and run: {self._command('import-airflow', '--cut-over')}"
            output.say("\n", (f"Paused: {names}", "yellow"), f"\n{hint}")
        else:
            output.say(f"\nIn another terminal, try: {self._command('dags list-runs', found[0].dag_id)}")
        output.say()

    def _tell(self, notice: Notice) -> None:
        match notice:
            case RunEnded(run):
                took = formatting.duration(run.started_at, run.ended_at)
                _line(run.state, run.dag_id, run.run_id, took, str(run.reason or ""))
            case TaskEnded(run, task, attempt) if attempt and attempt.failure and attempt.state is TaskState.FAILED:
                again = str(task.reason or "") if task.state is TaskState.UP_FOR_RETRY else ""
                _line(
                    "retrying" if again else task.state,
                    f"{run.dag_id}.{formatting.task_name(task)}",
                    run.run_id,
                    f"try {attempt.try_number}",
                    again,
                )
                failures.show(attempt.failure, _INDENT)
                output.say(
                    _INDENT,
                    (self._command("tasks logs", run.dag_id, task.task_id, run.run_id, *_index_of(task)), "dim"),
                )
            case InputRequested(run, task, asking, question_id):
                _line("asks", f"{run.dag_id}.{formatting.task_name(task)}", asking.subject, " | ".join(asking.options))
                answer = (
                    run.dag_id,
                    task.task_id,
                    run.run_id,
                    asking.options[0],
                    "--question",
                    question_id,
                    *_index_of(task),
                )
                output.say(_INDENT, (self._command("tasks respond", *answer), "dim"))
            case BackfillEnded(backfill, progress):
                _line(
                    "failed" if progress.failed else "ended", backfill.dag_id, f"backfill {backfill.id}", str(progress)
                )
            case CallbackFailed(dag_id, name, failure):
                _line("failed", dag_id, name)
                failures.show(failure, _INDENT)
            case WatcherFailed(dag_id, name, error, log):
                _line("failed", dag_id, f"watcher {name}")
                failures.show(Failure(error, "", fix=f"It starts again shortly. Its log is {log}."), _INDENT)
            case AssetProblem(uri, str(problem)):
                _line("failed", f"to look at {uri}")
                failures.show(Failure(problem, "", fix="It is tried again, and no event is lost."), _INDENT)
            case AssetProblem(uri, None):
                _line("success", f"{uri} can be looked at again")
            case ImportFailed(file) if file.error:
                _line("failed", f"to load {file.path}")
                failures.show(file.error, _INDENT)
            case DagChanged(dag, "found") if dag.paused:
                _line(
                    "found",
                    dag.dag_id,
                    f"paused; start it with {self._command('dags unpause', dag.dag_id)}",
                    dag.pause_reason or "",
                )
            case DagChanged(dag, how):
                _line(how, dag.dag_id, dag.pause_reason or dag.problem or "")

    def _command(self, verb: str, *arguments: str) -> str:
        """As it can be pasted into another terminal."""
        home = f"WINDWARD_HOME={shlex.quote(str(self._settings.home))} " * bool(os.environ.get("WINDWARD_HOME"))
        return f"{home}{_program()} {verb} {shlex.join(arguments)}"


@functools.cache
def _program() -> str:
    script = sys.argv[0]
    if os.path.basename(script) != "windward":
        return f"{shlex.quote(sys.executable)} -m windward"
    return "windward" if shutil.which("windward") == script else shlex.quote(os.path.abspath(script))


def _index_of(task: TaskInstance) -> list[str]:
    return ["--map-index", str(task.map_index)] if task.map_index >= 0 else []


def _line(what: str, subject: str, *details: str) -> None:
    rest = "".join(f"  {detail}" for detail in details if detail)
    output.say(
        (f"{datetime.now():%H:%M:%S}  ", "dim"),
        (f"{what:<8}", output.COLOURS.get(what, "")),
        " ",
        (subject, "bold"),
        rest,
    )
