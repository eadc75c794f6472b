"""`windward standalone` and `windward server`: run a server in this process, and print what it does."""

import asyncio
import contextlib
import copy
import functools
import os
import shlex
import shutil
import sys
from datetime import UTC, datetime
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from windward.auth import FIRST_ADMIN, UserManager
from windward.cli import options, output, signals, views
from windward.cli.console_thread import ConsoleThread
from windward.cli.output import print_failure, print_line
from windward.cli.stopping import print_stopping, stops_from_signals
from windward.client import local_user
from windward.dag_processor.processor import DagProcessor
from windward.model.errors import WindwardError
from windward.model.nodes import ExecutorName
from windward.model.reasons import AWAITS_CUT_OVER, Failure
from windward.model.records import Dag, Run, TaskInstance
from windward.model.states import TaskState
from windward.model.version import VERSION
from windward.queries import lookups
from windward.queries.formatting import duration, pluralize, position_options, task_name
from windward.scheduler import messages
from windward.scheduler.scheduler import tune_garbage_collector
from windward.server.leader_election import OnReady
from windward.server.server import Server
from windward.settings import Settings, ignored_airflow_settings, load_settings
from windward.store import dags
from windward.store.db.backends import backend_from_settings
from windward.store.db.database import Store, write_database_pointer
from windward.store.leader_lock import hold_leader_lock
from windward.web.core.context import AppState
from windward.web.server import listen, serve_in_thread

MAX_LISTED = 20
_INDENT = " " * 10

server_options = options.combine(
    click.argument("folder", type=options.PATH, required=False),
    click.option("-p", "--port", type=click.IntRange(0, 65535), help="The port of the web UI and API. Default: 8080."),
)


@click.command(cls=options.Command)
@server_options
def standalone(folder: Path | None, port: int | None) -> None:
    """Run the scheduler and the web UI for a folder of DAGs. Later commands remember the folder."""
    serve(folder, port, is_standalone=True)


@click.command(cls=options.Command)
@server_options
def server(folder: Path | None, port: int | None) -> None:
    """Run one of several servers on PostgreSQL or MySQL. All serve the web UI and workers, and the leader schedules."""
    serve(folder, port, is_standalone=False)


def serve(folder: Path | None, port: int | None, *, is_standalone: bool) -> None:
    """Run a server until it is stopped. A standalone one also prints a login link for the local admin."""
    settings = _load_server_settings(folder)
    with contextlib.ExitStack() as stack:
        backend_from_settings(settings).check_disk_is_local()
        store = stack.enter_context(Store.open(settings, migrate=False))
        stack.enter_context(hold_leader_lock(store, f"for {settings.dags_folder}"))
        listener = stack.enter_context(listen(settings.api.host, settings.api.port if port is None else port))
        settings = replace(settings, api=replace(settings.api, port=listener.getsockname()[1]))
        signals.log_to_terminal()
        if not store.is_up_to_date():
            from windward.cli.server_upgrade import upgrade_database  # Slow to import, and rarely needed.

            upgrade_database(store, settings, listener)
        if is_standalone and store.backend.is_shared:
            settings = settings.with_local_storage()
        if folder:
            settings.dags_folder_pointer.write_bytes(os.fsencode(settings.dags_folder))
        elif not settings.core.dags_folder:
            settings.dags_folder.mkdir(exist_ok=True)
        signals.raise_open_file_limit()
        tune_garbage_collector()
        console = ServerConsole(settings, store, stack.enter_context(ConsoleThread()))
        running = Server(settings, store, console.print_notice)
        write_database_pointer(settings, store.backend)
        # If others can reach the port, the output is likely to go to a log that others can read.
        is_private = is_standalone and ip_address(listener.getsockname()[0]).is_loopback and not settings.api.base_url

        def on_ready(processor: DagProcessor | None) -> None:
            with store.write() as tx:  # Done last, since a failed start would never show the password.
                users = UserManager(tx, local_user(), datetime.now(UTC))
                password = users.create_first_admin()
                login_token = users.link_for_first_admin() if is_private else None
            console.print_banner(processor, password, login_token)

        stack.enter_context(serve_in_thread(listener, AppState(settings, store, running)))
        asyncio.run(_run_until_signal(running, on_ready))


def _load_server_settings(folder: Path | None) -> Settings:
    settings = load_settings(dags_folder=folder and options.absolute(folder))
    if settings.dags_folder.is_file():
        raise WindwardError(f"{settings.dags_folder} is a file. Give its folder, or try it with `windward dags test`.")
    if settings.core.dags_folder and not settings.dags_folder.is_dir():
        raise WindwardError(f"The DAG folder {settings.dags_folder} does not exist. Create it, or give another.")
    return settings


async def _run_until_signal(running: Server, on_ready: OnReady) -> None:
    await running.run(stops_from_signals(), on_ready, print_stopping)


class ServerConsole:
    """Prints a server's banner, and then a line for each finished run and each failure.

    Errors from printing are ignored, since a closed terminal is no reason to stop the server.
    """

    def __init__(self, settings: Settings, store: Store, thread: ConsoleThread) -> None:
        self._settings, self._store, self._thread = settings, store, thread
        #: Notices that arrive during the first parse, to print after the banner. None once it has been printed.
        self._pending: list[messages.Notice] | None = []

    def print_banner(self, processor: DagProcessor | None, password: str | None, login_token: str | None) -> None:
        """Print the server's addresses, its DAGs and its import errors. Only the leader has a `processor`."""
        with self._store.read() as tx:
            current, broken = lookups.current_dags(tx), dags.broken_files(tx)
        files = processor.files.values() if processor else ()
        parsing = sum(file.parsed_at is None and file.parse_task is not None for file in files)
        summary = pluralize(len(current), "DAG")
        if broken:
            summary += f", {pluralize(len(broken), 'file')} with an import error"
        if parsing:
            summary += f", {pluralize(parsing, 'file')} still being parsed"
        with contextlib.suppress(OSError):
            self._print_details(summary, processor is not None, password, login_token)
            if current:
                self._print_dags(current)
            elif not broken and not parsing:
                print_line("Save a DAG file in the folder, and it is picked up immediately.\n")
            for file in broken[:MAX_LISTED]:
                output.print_import_error(file.path, file.error)
                print_line()
            if len(broken) > MAX_LISTED:
                print_line(f"{len(broken)} files failed to import; `windward dags list-import-errors` shows them all.")
        pending, self._pending = self._pending or [], None
        for notice in pending:
            if not isinstance(notice, messages.DagChanged | messages.ImportFailed):  # The banner has shown these.
                self.print_notice(notice)

    def print_notice(self, notice: messages.Notice) -> None:
        """Print a notice from the scheduler, or keep it until the banner has been printed."""
        if self._pending is not None:
            self._pending.append(notice)
        elif not isinstance(notice, messages.TaskEnded) or (notice.attempt and notice.attempt.failure):
            fields: list[Any] = list(map(copy.copy, notice))  # The scheduler goes on changing its records.
            self._thread.submit(functools.partial(self._print_notice, type(notice)(*fields)))

    def _print_details(self, summary: str, is_leader: bool, password: str | None, login_token: str | None) -> None:
        settings, backend = self._settings, self._store.backend
        print_line((f"Windward {VERSION}", "bold"), " is running. Ctrl-C stops it.")
        print_line("  Folder  ", f"{settings.dags_folder} ({summary})")
        print_line("  Home    ", str(settings.home))
        if backend.is_shared:
            print_line("  Store   ", f"{backend} ({'this' if is_leader else 'another'} server schedules)")
        if settings.executors.names != [ExecutorName.LOCAL]:
            print_line("  Tasks   ", ", ".join(settings.executors.names))
        print_line("  Health  ", f"{settings.base_url}/health")
        print_line("  API     ", f"{settings.base_url}/docs")
        if login_token:
            print_line("  Open    ", (f"{settings.base_url}/login?token={login_token}", "bold"))
            print_line(_INDENT, (f"This link logs you in as {FIRST_ADMIN}. It works once, within an hour.", "dim"))
        else:
            print_line("  Open    ", (settings.base_url, "bold"))
        if password:
            print_line("  Log in  ", f"as {FIRST_ADMIN}, with the password ", (password, "bold"))
            print_line(_INDENT, ("It is shown only once. `windward users reset-password` sets another.", "dim"))
        if ignored := ignored_airflow_settings():
            print_line("  Ignored ", ", ".join(ignored))
        print_line()

    def _print_dags(self, current: list[Dag]) -> None:
        listed = [views.dag_row(dag) for dag in current[:MAX_LISTED]]
        output.print_rows(listed, "table", views.DAG_COLUMNS, optional=views.OPTIONAL_COLUMNS)
        if len(current) > MAX_LISTED:
            print_line(f"... and {len(current) - MAX_LISTED} more; `windward dags list` shows them all.")
        if paused := [dag.dag_id for dag in current if dag.paused]:
            hint = f"To start one: {self._command('dags unpause', paused[0])}"
            if any(dag.pause_reason == AWAITS_CUT_OVER for dag in current):
                hint = f"To take over from Airflow, stop both, and run: {self._command('import-airflow', '--cut-over')}"
            print_line("\n", (f"Paused: {output.join_names(paused, MAX_LISTED)}", "yellow"), f"\n{hint}")
        else:
            print_line(f"\nIn another terminal, try: {self._command('dags list-runs', current[0].dag_id)}")
        print_line()

    def _print_notice(self, notice: messages.Notice) -> None:
        match notice:
            case messages.RunEnded(run):
                took = duration(run.started_at, run.ended_at)
                _print_event(run.state, run.dag_id, run.run_id, took, str(run.reason or ""))
            case messages.TaskEnded(run, instance, attempt):
                if attempt and attempt.failure and attempt.state is TaskState.FAILED:
                    retry = str(instance.reason or "") if instance.state is TaskState.UP_FOR_RETRY else ""
                    status, subject = "retrying" if retry else instance.state, f"{run.dag_id}.{task_name(instance)}"
                    _print_event(status, subject, run.run_id, f"try {attempt.try_number}", retry)
                    print_failure(attempt.failure, _INDENT)
                    self._print_task_command("tasks logs", run, instance)
            case messages.QuestionAsked(run, instance, question, question_id):
                subject = f"{run.dag_id}.{task_name(instance)}"
                _print_event("asks", subject, question.subject, " | ".join(question.options))
                self._print_task_command("tasks respond", run, instance, question.options[0], "--question", question_id)
            case messages.BackfillEnded(backfill, progress):
                status = "failed" if progress.failed else "ended"
                _print_event(status, backfill.dag_id, f"backfill {backfill.id}", str(progress))
            case messages.CallbackFailed(dag_id, name, failure):
                _print_event("failed", dag_id, name)
                print_failure(failure, _INDENT)
            case messages.WatcherFailed(dag_id, name, error, log):
                _print_event("failed", dag_id, f"watcher {name}")
                print_failure(Failure(error, "", fix=f"It restarts shortly. Its log is {log}."), _INDENT)
            case messages.AssetProblem(uri, str(problem)):
                _print_event("failed", f"to read {uri}")
                print_failure(Failure(problem, "", fix="It will be retried, and no event is lost."), _INDENT)
            case messages.AssetProblem(uri, None):
                _print_event("success", f"{uri} can be read again")
            case messages.ImportFailed(file) if file.error:
                _print_event("failed", f"to import {file.path}")
                print_failure(file.error, _INDENT)
            case messages.DagChanged(dag, "found") if dag.paused:
                hint = f"paused; start it with {self._command('dags unpause', dag.dag_id)}"
                _print_event("found", dag.dag_id, hint, dag.pause_reason or "")
            case messages.DagChanged(dag, change):
                _print_event(change, dag.dag_id, dag.pause_reason or dag.problem or "")

    def _print_task_command(self, name: str, run: Run, instance: TaskInstance, *arguments: str) -> None:
        arguments += position_options(instance)
        print_line(_INDENT, (self._command(name, run.dag_id, instance.task_id, run.run_id, *arguments), "dim"))

    def _command(self, name: str, *arguments: str) -> str:
        """Return a command line that can be pasted into another terminal."""
        line = f"{_program()} {name} {shlex.join(arguments)}"
        if os.environ.get("WINDWARD_HOME"):
            return f"WINDWARD_HOME={shlex.quote(str(self._settings.home))} {line}"
        return line


@functools.cache
def _program() -> str:
    """Return the shell words that run this installation of Windward."""
    script = sys.argv[0]
    if os.path.basename(script) != "windward":
        return f"{shlex.quote(sys.executable)} -m windward"
    return "windward" if shutil.which("windward") == script else shlex.quote(os.path.abspath(script))


def _print_event(status: str, subject: str, *details: str) -> None:
    time = (f"{datetime.now():%H:%M:%S}  ", "dim")
    rest = "".join(f"  {detail}" for detail in details if detail)
    print_line(time, (f"{status:<8}", output.STATE_COLOURS.get(status, "")), " ", (subject, "bold"), rest)
