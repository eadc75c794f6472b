"""`windward backfill`, as in Airflow 3, and `windward dags backfill`, as in Airflow 2."""

import asyncio
import re
import sys
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

import click

from windward.async_utils import wait_for_event
from windward.cli import options, output, views
from windward.cli.commands.clear_and_mark import matching_task_ids
from windward.cli.home import Home, open_home
from windward.code_copy import keep_code
from windward.model.errors import WindwardError
from windward.model.records import Backfill, BackfillProgress, Reprocess
from windward.model.states import TaskState
from windward.protocol.commands import CreateBackfill, UpdateBackfill
from windward.queries import backfills, formatting, plans
from windward.store.db.database import Transaction

POLL_SECONDS = 0.2
#: After this many polls without progress, `wait` prints what the backfill is waiting for.
STALLED_POLLS = 25
_REPROCESS = {"none": Reprocess.MISSING, "completed": Reprocess.ALL} | {choice.value: choice for choice in Reprocess}
_COLUMNS = ("id", "dag_id", "from_date", "to_date", "state", "progress")

group = options.Group("backfill", help="Run a DAG for a range of past dates.")

id_argument = click.argument("backfill_id", metavar="ID", type=click.IntRange(1))
create_options = options.combine(
    click.option("-t", "--task-regex", type=options.REGEX, help="Run only the matching tasks and their upstream."),
    click.option("-i", "--ignore-dependencies", is_flag=True, help="With -t, do not run the upstream tasks."),
    click.option("-B", "--run-backwards", "backwards", is_flag=True, help="Run the latest date first."),
    click.option("--max-active-runs", type=int, help="Default: 10, or the DAG's own limit if that is lower."),
    click.option(
        "-c", "--conf", "--dag-run-conf", type=options.JSON, help="A JSON object. By default, runs keep their conf."
    ),
    options.dry_run,
    options.output,
)


@group.command()
@click.option("--dag-id", required=True)
@click.option("--from-date", "start", type=options.DATE, required=True, help="The first logical date.")
@click.option("--to-date", "end", type=options.DATE, required=True, help="The last logical date.")
@click.option(
    "--reprocess-behavior",
    type=click.Choice(list(_REPROCESS), case_sensitive=False),
    default="missing",
    help="Which dates to run: those with no run (the default), also those that failed, or all.",
)
@click.option("-w", "--wait", is_flag=True, help="Wait until it finishes, as `backfill wait` does.")
@create_options
def create(reprocess_behavior: str, **fields: Any) -> None:
    """Create a backfill, which the server then runs."""
    _create(reprocess=_REPROCESS[reprocess_behavior], **fields)


@click.command("backfill", cls=options.Command)
@options.dag_id
@click.option("-s", "--start-date", "start", type=options.DATE, help="The first logical date.")
@click.option("-e", "--end-date", "end", type=options.DATE, help="The last logical date.")
@click.option("--rerun-failed-tasks", is_flag=True, help="Also re-run the failed tasks of existing runs.")
@click.option("--reset-dagruns", is_flag=True, help="Re-run all tasks of existing runs.")
@create_options
@options.ignored("-y", "--yes")
@options.ignored("-l", "--local")
@options.ignored("-x", "--donot-pickle")
@options.ignored("--continue-on-failures")
def create_and_wait(
    start: datetime | None, end: datetime | None, rerun_failed_tasks: bool, reset_dagruns: bool, **fields: Any
) -> None:
    """Run a range of dates, and wait for the result. The exit status is 1 unless every run succeeds."""
    if not (start or end):
        raise WindwardError("Give the dates to backfill, with --start-date and --end-date.")
    reprocess = Reprocess.FAILED if rerun_failed_tasks else Reprocess.MISSING
    if reset_dagruns:
        reprocess = Reprocess.ALL
    _create(start=start or end, end=end or start, reprocess=reprocess, wait=True, **fields)


@group.command("list")
@click.option("--dag-id", help="Only this DAG's backfills.")
@options.output
def list_backfills(dag_id: str | None, fmt: str) -> None:
    """List the backfills and their progress, newest first."""
    with open_home() as home, home.read(dag_id or None) as tx:
        rows = [_row(tx, backfill) for backfill in backfills.list_backfills(tx, dag_id)]
    _print_backfills(rows, fmt)


@group.command("wait")
@id_argument
@options.output
def wait_for(backfill_id: int, fmt: str) -> None:
    """Wait until a backfill finishes, running it here if no server is up. The exit status is 1 unless it succeeds."""
    with open_home() as home:
        _report(home, backfill_id, fmt, wait=True)


def _add_update_command(action: Literal["pause", "unpause", "cancel", "retry"], help_text: str) -> None:
    @group.command(action, help=help_text)
    @id_argument
    @options.output
    def update(backfill_id: int, fmt: str) -> None:
        with open_home() as home:
            home.send(UpdateBackfill(min(backfill_id, sys.maxsize), action))
            _report(home, backfill_id, fmt, wait=False)


_add_update_command("pause", "Pause a backfill. Runs that have already started finish.")
_add_update_command("unpause", "Resume a paused backfill.")
_add_update_command("cancel", "Cancel the dates that have not started. Runs that have already started finish.")
_add_update_command("retry", "Re-run only the failed dates. A paused or cancelled backfill stays paused or cancelled.")


def _create(
    dag_id: str,
    task_regex: re.Pattern[str] | None,
    ignore_dependencies: bool,
    dry_run: bool,
    wait: bool,
    fmt: str,
    **fields: Any,
) -> None:
    from windward import client  # Slow to import.

    with open_home() as home:
        dag = home.get_dag(dag_id, fresh=True)
        with home.read() as tx:
            task_ids = matching_task_ids(tx, dag_id, task_regex)
            ask_timetable = partial(client.timetable_intervals, home.store, home.settings)
            request = backfills.build_request(
                tx, dag, ask_timetable, task_ids=task_ids, with_upstream=not ignore_dependencies, **fields
            )
            plan = plans.plan_backfill(tx, request, datetime.now(UTC))
        if dry_run or not plan.runs:
            views.preview(plan, "run", fmt)
        else:
            views.note_side_effects(plan)
            _report(home, home.send(CreateBackfill(request, plan.digest)), fmt, wait=wait)
        if wait and not dry_run and "already failed" in plan.skip_reasons:
            raise WindwardError(
                "Some of those dates had failed before, and were not run again. "
                "Add --reprocess-behavior failed, or --rerun-failed-tasks for `dags backfill`."
            )


def _report(home: Home, backfill_id: int, fmt: str, *, wait: bool) -> None:
    """Print a backfill's status. With `wait`, first wait for it to finish, and exit with 1 unless it succeeded."""
    if wait and not _read_progress(home, backfill_id)[0].ended_at:
        asyncio.run(_wait(home, backfill_id))
    with home.read() as tx:
        backfill = backfills.get_backfill(tx, backfill_id)
        row = _row(tx, backfill)
    _print_backfills([row], fmt)
    if not backfill.ended_at and not home.server_is_up:
        output.note(
            f"No server is running, so it waits for `windward standalone` or `windward backfill wait {backfill_id}`."
        )
    if wait and row["state"] != "success":
        sys.exit(1)


def _print_backfills(rows: list[output.Row], fmt: str) -> None:
    columns = [*_COLUMNS, "reason"] if any(row["reason"] for row in rows) else _COLUMNS
    output.print_rows(rows, fmt, columns, if_empty="There are no backfills.")


def _row(tx: Transaction, backfill: Backfill) -> output.Row:
    status = backfills.backfill_status(tx, backfill)
    return {
        "id": backfill.id,
        "dag_id": backfill.dag_id,
        "from_date": backfill.start,
        "to_date": backfill.end,
        "state": status.name,
        "progress": str(status.progress),
        "reason": str(status.reason) if status.reason else None,
        "reprocess_behavior": backfill.reprocess,
        "max_active_runs": backfill.max_active_runs,
        "task_ids": backfill.task_ids,
        "created_at": backfill.created_at,
        "completed_at": backfill.ended_at,
    }


async def _wait(home: Home, backfill_id: int) -> None:
    """Wait for the backfill or for Ctrl-C, which does not cancel it. Run it in this process if there is no server."""
    from windward.cli.stopping import print_stopping, stops_from_signals  # These are slow to import.
    from windward.scheduler.step import SchedulerMode
    from windward.server.server import Server, StopMode
    from windward.store.cluster import LocalLaunch
    from windward.store.leader_lock import hold_leader_lock

    stop, stops = asyncio.Event(), stops_from_signals(on_signal=lambda: stop.set())
    progress_task = asyncio.create_task(_show_progress(home, backfill_id, stop))

    def stop_server(_: object) -> None:
        if not stop.is_set():  # A signal has made its own request.
            stops.put_nowait(StopMode.DRAIN)

    progress_task.add_done_callback(stop_server)
    while not progress_task.done() and home.server_is_up:
        await asyncio.sleep(POLL_SECONDS)
    if not progress_task.done():
        keep_code(home.settings.home)
        with hold_leader_lock(home.store, f"for backfill {backfill_id}"):
            mode = SchedulerMode(backfills_only=True, creates_runs=False, uses_executors=False)

            def on_stopping(stop_mode: StopMode, launches: list[LocalLaunch]) -> None:
                if stop.is_set() and launches:
                    print_stopping(stop_mode, launches)

            await Server(home.settings, home.store, lambda _: None, mode).run(stops, lambda _: None, on_stopping)
    await progress_task


async def _show_progress(home: Home, backfill_id: int, stop: asyncio.Event) -> None:
    """Show a progress bar until the backfill ends or `stop` is set."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        bar_task = bar.add_task("")
        unchanged_polls, last_progress, last_blocker = 0, BackfillProgress(), ""
        while not stop.is_set():
            backfill, progress = _read_progress(home, backfill_id)
            if backfill.ended_at:
                return
            unchanged_polls = unchanged_polls + 1 if progress == last_progress else 1
            last_progress = progress
            if unchanged_polls % STALLED_POLLS == 0:
                blocker = _describe_blocker(home, backfill)
                if blocker and blocker != last_blocker:
                    output.note(blocker)
                last_blocker = blocker
            done = progress.total - progress.waiting - progress.running
            description = f"{progress} (paused)" if backfill.paused else str(progress)
            bar.update(bar_task, completed=done, total=progress.total, description=description)
            await wait_for_event(stop, POLL_SECONDS)


def _read_progress(home: Home, backfill_id: int) -> tuple[Backfill, BackfillProgress]:
    with home.read() as tx:
        backfill = backfills.get_backfill(tx, backfill_id)
        return backfill, backfills.progress(tx, backfill)


def _describe_blocker(home: Home, backfill: Backfill) -> str:
    """Return what the backfill is waiting for, or an empty string if a task is simply running."""
    from windward.queries import why

    with home.read() as tx:
        root = why.explain_dag(tx, backfill.dag_id, server_is_up=True)[-1]
    if root.state == TaskState.RUNNING and not root.reason:
        return ""
    subject = " ".join(filter(None, (root.dag_id, root.run_id, formatting.task_name(root.task) if root.task else "")))
    return f"Waiting on {subject} ({root.state}): {root.failure or root.text}"
