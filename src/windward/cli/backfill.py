"""Backfills, under Airflow 3's verbs and Airflow 2's `dags backfill`."""

import json
import re
import sys
from datetime import UTC, datetime
from typing import Any, Literal

import click

from windward.cli import home, options, output, previews, repairs
from windward.cli.output import Row
from windward.engine import selecting
from windward.engine.graph import Graph
from windward.model.errors import NotFoundError, WindwardError
from windward.model.records import Backfill, Dag, Progress, Reprocess
from windward.model.schedules import Interval
from windward.protocol.commands import BackfillOrder, CreateBackfill, SteerBackfill
from windward.scheduler import plans
from windward.store import backfills, code

command = options.Verbs("backfill", help="Run a DAG for a range of past dates.")

_REPROCESS = {"none": Reprocess.MISSING, "completed": Reprocess.ALL} | {each.value: each for each in Reprocess}
_COLUMNS = ("id", "dag_id", "from_date", "to_date", "state", "progress")

backfill_id = click.argument("key", metavar="ID", type=click.IntRange(1))
shared = options.together(
    click.option("-t", "--task-regex", type=options.REGEX, help="Only the tasks that match, and what leads to them."),
    click.option("-i", "--ignore-dependencies", is_flag=True, help="With -t, leave out what leads to them."),
    click.option("-B", "--run-backwards", "backwards", is_flag=True, help="The latest date first."),
    click.option("--max-active-runs", type=int, help="By default 10, or the DAG's own limit if that is lower."),
    click.option("-c", "--conf", "--dag-run-conf", type=options.JSON, default="{}", help="A JSON object."),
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


@click.command("backfill", cls=options.Verb)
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
        found = [_row(each, backfills.progress(tx, each)) for each in backfills.listing(tx, dag_id)]
    output.show(found, form, _COLUMNS, if_empty="There are no backfills.")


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
            here.send(SteerBackfill(min(key, sys.maxsize), action))
            _report(here, key, form, wait=False)


_steering("pause", "Start no more of its dates. Runs that have started finish.")
_steering("unpause", "Let it go on.")
_steering("cancel", "Drop the dates that have not started. Runs that are at work finish.")
_steering("retry", "Run its failed dates again.")


def _create(
    dag_id: str,
    task_regex: re.Pattern[str] | None,
    ignore_dependencies: bool,
    conf: dict[str, Any],
    dry_run: bool,
    wait: bool,
    form: str,
    **fields: Any,
) -> None:
    with home.opened() as here:

        def ask_timetable(dag: Dag, start: datetime, end: datetime) -> list[Interval]:
            from windward.scheduler import offline  # Slow to import, and few DAGs have a timetable of their own.

            return offline.ask_timetable(here.store, here.settings, dag, start, end)

        dag, now = here.dag(dag_id, fresh=True), datetime.now(UTC)
        intervals = plans.backfill_intervals(dag, fields["start"], fields["end"], now, ask_timetable)
        if not intervals:
            raise WindwardError(f"DAG {dag_id!r} has no logical date in that range that is due yet. Widen the range.")
        with here.read() as tx:
            task_ids = set(repairs.tasks_matching(tx, dag_id, task_regex) if task_regex else ())
            graph = Graph(code.get_graph(tx, dag.graph))
            task_ids |= set() if ignore_dependencies else graph.upstream_of(task_ids)
            task_ids |= selecting.setups_and_teardowns(task_ids, graph)
            order = BackfillOrder(
                dag_id=dag_id, intervals=intervals, task_ids=sorted(task_ids), conf=json.dumps(conf).encode(), **fields
            )
            plan = plans.to_backfill(tx, order, now)
        if dry_run or not plan.runs:
            previews.agreed(plan, "run", form, dry_run=True, yes=False)
        else:
            previews.tell_of_effects(plan)
            _report(here, here.send(CreateBackfill(order, plan.digest)), form, wait=wait)
        if wait and not dry_run and "already failed" in plan.left_alone:
            raise WindwardError("Some of those dates had failed before, and still have. Ask to run failed ones again.")


def _report(here: home.Home, key: int, form: str, *, wait: bool) -> None:
    def look() -> tuple[Backfill, Progress]:
        with here.read() as tx:
            if not (found := backfills.by_id(tx, key)):
                raise NotFoundError(f"There is no backfill {key}. `windward backfill list` shows them.")
            return found, backfills.progress(tx, found)

    if wait and not look()[0].ended_at:
        from windward.cli import following  # It brings in the server.

        following.to_its_end(here, look)
    backfill, progress = look()
    output.show([_row(backfill, progress)], form, _COLUMNS)
    if not backfill.ended_at and not here.server_is_up:
        output.note(f"No server is running, so it waits for `windward standalone` or `windward backfill wait {key}`.")
    if wait and _state(backfill, progress) != "success":
        sys.exit(1)


def _row(backfill: Backfill, progress: Progress) -> Row:
    return {
        "id": backfill.id,
        "dag_id": backfill.dag_id,
        "from_date": backfill.start,
        "to_date": backfill.end,
        "state": _state(backfill, progress),
        "progress": str(progress),
        "reprocess_behavior": backfill.reprocess,
        "max_active_runs": backfill.max_active_runs,
        "task_ids": backfill.task_ids,
        "created_at": backfill.created_at,
        "completed_at": backfill.ended_at,
    }


def _state(backfill: Backfill, progress: Progress) -> str:
    if backfill.cancelled or backfill.paused:
        return "cancelled" if backfill.cancelled else "paused"
    if not backfill.ended_at or progress.running:  # A run of it may have been cleared since.
        return "running"
    return "failed" if progress.failed else "incomplete" if progress.left_alone else "success"
