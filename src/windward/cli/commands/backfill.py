"""Backfills, under Airflow 3's verbs and Airflow 2's `dags backfill`."""

import re
import sys
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

import click

from windward.cli import home, options, output, previews
from windward.cli.commands import clear_and_mark
from windward.cli.output import Row
from windward.model.errors import WindwardError
from windward.model.records import Backfill, BackfillProgress, Reprocess
from windward.protocol.commands import CreateBackfill, UpdateBackfill
from windward.queries import backfills, plans
from windward.queries.backfills import BackfillStatus

command = options.Group("backfill", help="Run a DAG for a range of past dates.")

_REPROCESS = {"none": Reprocess.MISSING, "completed": Reprocess.ALL} | {each.value: each for each in Reprocess}
_COLUMNS = ("id", "dag_id", "from_date", "to_date", "state", "progress")

backfill_id = click.argument("key", metavar="ID", type=click.IntRange(1))
shared = options.together(
    click.option("-t", "--task-regex", type=options.REGEX, help="Only the tasks that match, and what leads to them."),
    click.option("-i", "--ignore-dependencies", is_flag=True, help="With -t, leave out what leads to them."),
    click.option("-B", "--run-backwards", "backwards", is_flag=True, help="The latest date first."),
    click.option("--max-active-runs", type=int, help="By default 10, or the DAG's own limit if that is lower."),
    click.option(
        "-c", "--conf", "--dag-run-conf", type=options.JSON, help="A JSON object. Without it, runs keep their own."
    ),
    options.dry_run,
    options.form,
)


@command.command()
@click.option("--dag-id", required=True)
@click.option("--from-date", "start", type=options.DATE, required=True, help="The first logical date.")
@click.option("--to-date", "end", type=options.DATE, required=True, help="The last logical date.")
@click.option(
    "--reprocess-behavior",
    type=click.Choice(list(_REPROCESS), case_sensitive=False),
    default="missing",
    help="Which dates to run: those with no run (the default), also those that failed, or all.",
)
@click.option("-w", "--wait", is_flag=True, help="Follow it to its end, as `backfill wait` does.")
@shared
def create(reprocess_behavior: str, **how: Any) -> None:
    """Store a backfill, which the server then runs."""
    _create(reprocess=_REPROCESS[reprocess_behavior], **how)


@click.command("backfill", cls=options.Command)
@options.dag_id
@click.option("-s", "--start-date", "start", type=options.DATE, help="The first logical date.")
@click.option("-e", "--end-date", "end", type=options.DATE, help="The last logical date.")
@click.option("--rerun-failed-tasks", is_flag=True, help="Also run again what failed in those dates.")
@click.option("--reset-dagruns", is_flag=True, help="Run all of every date again.")
@shared
@options.without_effect("-y", "--yes")
@options.without_effect("-l", "--local")
@options.without_effect("-x", "--donot-pickle")
@options.without_effect("--continue-on-failures")
def create_and_wait(
    start: datetime | None, end: datetime | None, rerun_failed_tasks: bool, reset_dagruns: bool, **how: Any
) -> None:
    """Run a range of dates, and wait for the result. The exit status is 1 unless every run succeeds."""
    if not (start or end):
        raise WindwardError("Give the dates to fill, with --start-date and --end-date.")
    reprocess = Reprocess.ALL if reset_dagruns else Reprocess.FAILED if rerun_failed_tasks else Reprocess.MISSING
    _create(start=start or end, end=end or start, reprocess=reprocess, wait=True, **how)


@command.command("list")
@click.option("--dag-id", help="Only this DAG's.")
@options.form
def list_backfills(dag_id: str | None, form: str) -> None:
    """List the backfills, newest first, each with how far it has come."""
    with home.opened() as here, here.read_about(dag_id) if dag_id else here.read() as tx:
        found = [
            _row(backfill, backfills.backfill_status(tx, backfill)) for backfill in backfills.list_backfills(tx, dag_id)
        ]
    _show(found, form)


@command.command("wait")
@backfill_id
@options.form
def wait_for(key: int, form: str) -> None:
    """Follow a backfill to its end, running it here if no server is up. The exit status is 1 unless all succeed."""
    with home.opened() as here:
        _report(here, key, form, wait=True)


def _steering(action: Literal["pause", "unpause", "cancel", "retry"], purpose: str) -> None:
    @command.command(action, help=purpose)
    @backfill_id
    @options.form
    def steer(key: int, form: str) -> None:
        with home.opened() as here:
            here.send(UpdateBackfill(min(key, sys.maxsize), action))
            _report(here, key, form, wait=False)


_steering("pause", "Start no more of its dates. Runs that have started finish.")
_steering("unpause", "Let it go on.")
_steering("cancel", "Drop the dates that have not started. Runs that are at work finish.")
_steering("retry", "Run its failed dates again, and no others. One that is paused or cancelled stays so.")


def _create(
    dag_id: str,
    task_regex: re.Pattern[str] | None,
    ignore_dependencies: bool,
    dry_run: bool,
    wait: bool,
    form: str,
    **fields: Any,
) -> None:
    from windward import client  # Slow to import.

    with home.opened() as here:
        dag = here.dag(dag_id, fresh=True)
        with here.read() as tx:
            task_ids = clear_and_mark.tasks_matching(tx, dag_id, task_regex) if task_regex else []
            ask_timetable = partial(client.timetable_intervals, here.store, here.settings)
            order = backfills.build_request(
                tx, dag, ask_timetable, task_ids=task_ids, with_upstream=not ignore_dependencies, **fields
            )
            plan = plans.plan_backfill(tx, order, datetime.now(UTC))
        if dry_run or not plan.runs:
            previews.agreed(plan, "run", form, dry_run=True, yes=False)
        else:
            previews.tell_of_effects(plan)
            _report(here, here.send(CreateBackfill(order, plan.digest)), form, wait=wait)
        if wait and not dry_run and "already failed" in plan.skip_reasons:
            raise WindwardError("Some of those dates had failed before, and still have. Ask to run failed ones again.")


def _report(here: home.Home, key: int, form: str, *, wait: bool) -> None:
    def look() -> tuple[Backfill, BackfillProgress]:
        with here.read() as tx:
            found = backfills.get_backfill(tx, key)
            return found, backfills.progress(tx, found)

    if wait and not look()[0].ended_at:
        from windward.cli import backfill_progress  # It brings in the server.

        backfill_progress.to_its_end(here, look)
    with here.read() as tx:
        backfill = backfills.get_backfill(tx, key)
        status = backfills.backfill_status(tx, backfill)
    _show([_row(backfill, status)], form)
    if not backfill.ended_at and not here.server_is_up:
        output.note(f"No server is running, so it waits for `windward standalone` or `windward backfill wait {key}`.")
    if wait and status.name != "success":
        sys.exit(1)


def _show(rows: list[Row], form: str) -> None:
    columns = [*_COLUMNS, "reason"] if any(row["reason"] for row in rows) else _COLUMNS
    output.show(rows, form, columns, if_empty="There are no backfills.")


def _row(backfill: Backfill, status: BackfillStatus) -> Row:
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
