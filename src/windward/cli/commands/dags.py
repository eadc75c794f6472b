import json
import re
import sys
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import click

from windward.cli import failures, find_dag, graphs, home, options, output, previews, rows
from windward.cli.commands import backfill, clear_and_mark, simulate
from windward.engine import run_creation
from windward.engine.graph import Graph
from windward.model.errors import NotFoundError, WindwardError, suggestion
from windward.model.states import RunState
from windward.protocol.commands import Batch, DeleteDag, SetPaused, TriggerDagRun
from windward.queries import backfills, formatting, lookups
from windward.store import airflow_imports, dags, runs

command = options.Group("dags", help="List, trigger, pause, backfill, test and simulate DAGs.")
command.add_command(backfill.create_and_wait)
command.add_command(clear_and_mark.mark_runs)
command.add_command(simulate.simulate)

_CATCH_UP: dict[str, backfills.CatchUp] = {"all": "as_specified", "latest": "latest", "none": "none"}

as_regex = click.option("--treat-dag-id-as-regex", "as_regex", is_flag=True, help="Take every DAG whose id matches.")


@command.command("list")
@click.option("--columns", default="", help="The fields to show, separated by commas.")
@options.subdir
@options.form
@options.bundle
@options.without_effect("-l", "--local")
def list_dags(columns: str, subdir: Path | None, form: str) -> None:
    """List the DAGs. Each has its schedule, and the Airflow version that it is read as."""
    with home.opened(subdir) as here:
        here.refresh()
        with here.read() as tx:
            found, broken = [rows.of_dag(dag) for dag in lookups.current_dags(tx)], dags.broken_files(tx)
    names = columns.replace(",", " ").split()
    for name in names if found else ():
        if name not in found[0]:
            raise WindwardError(f"There is no column {name!r}. {suggestion(name, found[0], 'See -o json for all.')}")
    found = [{name: row[name] for name in names} for row in found] if names else found
    if_empty = f"There are no DAGs in {subdir or here.settings.dags_folder}."
    output.show(found, form, names or rows.DAG_COLUMNS, spare=() if names else rows.SPARE_COLUMNS, if_empty=if_empty)
    if broken:
        output.note(
            f"{formatting.pluralize(len(broken), 'file')} did not load; see `windward dags list-import-errors`."
        )


@command.command()
@options.subdir
@options.form
@options.bundle
@options.without_effect("-l", "--local")
def list_import_errors(subdir: Path | None, form: str) -> None:
    """Show the files that do not load, and why. The exit status is 1 if there are any."""
    with home.opened(subdir) as here:
        here.refresh()
        with here.read() as tx:
            broken = dags.broken_files(tx)
    if form == "table" and broken:
        for file in broken:
            failures.show_import_error(file)
    else:
        output.show([rows.of_broken_file(file) for file in broken], form, if_empty="Every file loads.")
    sys.exit(1 if broken else 0)


@command.command()
@click.argument("dag_id", metavar="DAG", required=False)
@click.option("-d", "--dag-id", "by_flag", help="The DAG, as Airflow 2 takes it.")
@click.option(
    "--state", type=click.Choice([*map(str, RunState)], case_sensitive=False), help="Only runs in this state."
)
@click.option("-s", "--start-date", "start", type=options.DATE, help="No runs dated before this.")
@click.option("-e", "--end-date", "end", type=options.DATE, help="No runs dated after this.")
@click.option("--no-backfill", is_flag=True, help="Leave out the runs of backfills.")
@options.form
def list_runs(
    dag_id: str | None,
    by_flag: str | None,
    state: str | None,
    start: datetime | None,
    end: datetime | None,
    no_backfill: bool,
    form: str,
) -> None:
    """List a DAG's runs, newest first."""
    if not (dag_id := dag_id or by_flag):
        raise WindwardError("Name the DAG, as in `windward dags list-runs my_dag`.")
    with home.opened() as here:
        here.dag(dag_id)
        with here.read() as tx:
            found = runs.list_runs(tx, dag_id, states=[RunState(state)] if state else [], start=start, end=end)
            listed = [
                rows.of_run(run, runs.task_instances(tx, run.id) if run.state is RunState.RUNNING else ())
                for run in found
                if not (no_backfill and run.run_id.startswith("backfill__"))
            ]
    if_empty = "There are no such runs." if state or start or end or no_backfill else f"{dag_id} has no runs yet."
    keyed = any(run.partition_key for run in found)
    columns = [("partition_key" if keyed and name == "logical_date" else name) for name in rows.RUN_COLUMNS]
    output.show(listed, form, columns, spare=rows.SPARE_COLUMNS, if_empty=if_empty)
    here.note_if_stalled(found)


@command.command()
@options.dag_id
@options.conf
@click.option("-r", "--run-id", help="By default, manual__ and the time.")
@click.option("-e", "--exec-date", "-l", "--logical-date", "date", type=options.DATE, help="The run's logical date.")
@click.option("--partition-key", help="The partition that the run is for, if the DAG is partitioned.")
@click.option("--no-replace-microseconds", "exact", is_flag=True, hidden=True)
@options.form
def trigger(
    dag_id: str,
    conf: dict[str, Any],
    run_id: str | None,
    date: datetime | None,
    partition_key: str | None,
    exact: bool,
    form: str,
) -> None:
    """Make a run now."""
    order = TriggerDagRun(
        dag_id=dag_id,
        run_id=run_id,
        logical_date=date,
        conf=json.dumps(conf).encode(),
        keep_microseconds=exact,
        partition_key=partition_key,
    )
    with home.opened() as here:
        if not (server_is_up := here.server_is_up):
            here.dag(dag_id, fresh=True)
        made = here.send(order)
        with here.read() as tx:
            dag, run = lookups.get_dag(tx, dag_id), lookups.get_run(tx, dag_id, made.run_id)
            no_tasks = run_creation.no_tasks_reason(run, dag, Graph(dags.get_graph(tx, run.graph)))
    output.show([rows.of_run(run)], form, ("dag_id", "run_id", "state", "logical_date"))
    if no_tasks:
        output.note(f"The run is made, but {no_tasks}. Give another date, or backfill this one.")
        return
    if run.ended_at:
        if run.reason:
            output.note(f"The run is over already: {run.reason}.")
        return
    if dag.paused:
        output.note(f"The DAG is paused, so the run waits for `windward dags unpause {dag_id}`.")
    if dag.problem:
        output.note(f"The run waits, because {dag.problem}.")
    if not server_is_up:
        output.note("No server is running, so the run waits for `windward standalone`.")


@command.command()
@options.dag_id
@as_regex
@options.yes
@options.form
def pause(dag_id: str, as_regex: bool, yes: bool, form: str) -> None:
    """Start no more runs or tasks of a DAG. Tasks that are running finish."""
    _set_paused(dag_id, as_regex, yes, form, paused=True)


@command.command()
@options.dag_id
@as_regex
@click.option(
    "--catch-up",
    "choice",
    type=click.Choice(list(_CATCH_UP)),
    default="all",
    help="Which of the runs that are due to make: all (the default), only the latest, or none.",
)
@options.dry_run
@options.yes
@options.form
def unpause(dag_id: str, as_regex: bool, choice: str, dry_run: bool, yes: bool, form: str) -> None:
    """Let a DAG run."""
    if not dry_run:
        _set_paused(dag_id, as_regex, yes, form, paused=False, choice=choice)
        return
    if as_regex:
        raise WindwardError("--dry-run previews one DAG. Give its id.")
    with home.opened() as here:
        preview = _unpause_preview(here, dag_id, choice)
    previews.agreed(preview.plan, "start", form, dry_run=True, yes=yes)
    if choice == "all" and preview.due and preview.due.runs > 1:
        count = f"Over {preview.due.runs:,}" if preview.due.truncated else f"{preview.due.runs:,}"
        output.note(f"{count} runs are due. To skip them, add `--catch-up latest` or `--catch-up none`.")


@command.command("state")
@options.dag_id
@click.argument("run", required=False)
def run_state(dag_id: str, run: str | None) -> None:
    """Print the state of a run: by its id or logical date, or else the latest."""
    with home.opened() as here, here.read_about(dag_id) as tx:
        print(lookups.get_run(tx, dag_id, run, options.as_date(run)).state)


@command.command()
@options.dag_id
@click.option("-n", "--num-executions", "count", type=click.IntRange(1, 10_000), default=1)
def next_execution(dag_id: str, count: int) -> None:
    """Print the logical dates of the next runs."""
    with home.opened() as here:
        dag = here.dag(dag_id, fresh=True)
        coming = here.coming_intervals(dag, count)
    if not coming:
        output.note("No run is scheduled.")
    for interval in coming:
        print(interval.start.isoformat())
    if dag.paused:
        output.note(f"The DAG is paused, so it gets no runs until `windward dags unpause {dag_id}`.")


@command.command()
@options.dag_id
@options.subdir
@options.bundle
def show(dag_id: str, subdir: Path | None) -> None:
    """Print the graph in Graphviz's language, for `dot -Tsvg`."""
    with home.opened(subdir) as here:
        dag = here.dag(dag_id, fresh=True)
        with here.read() as tx:
            print(output.safe("\n".join(graphs.dot(dag_id, dags.get_graph(tx, dag.graph)))))


@command.command()
@options.dag_id
@options.yes
def delete(dag_id: str, yes: bool) -> None:
    """Delete a DAG with its runs and logs. If its file is still there, it stays, paused."""
    with home.opened() as here:
        stays = not here.dag(dag_id, fresh=True).removed_at
        previews.confirm("delete", f"DAG {dag_id} with all its runs and logs", yes=yes)
        here.send(DeleteDag(dag_id))
        here.sweep()
    print(f"DAG {dag_id} is deleted.")
    if stays:
        output.note("Its file is still there, so it stays in the list, paused. Delete the file too.")


@command.command("test")
@options.dag_id
@click.argument("date", type=options.DATE, required=False)
@options.conf
@options.subdir
@click.option("--mark-success-pattern", "marked", type=options.REGEX, help="Do not run the tasks that match.")
@options.bundle
@options.without_effect("--use-executor")
def try_dag(
    dag_id: str, date: datetime | None, conf: dict[str, Any], subdir: Path | None, marked: re.Pattern[str] | None
) -> None:
    """Run a DAG once, here. It needs no server, and leaves no run in the database.

    DAG is an id, or a file that holds one DAG. DATE is the logical date, by default now.
    The exit status is 1 if the run fails.
    """
    is_file = "/" in dag_id or (dag_id.endswith(".py") and subdir is None)
    dag = find_dag.dag_to_test(None, Path(dag_id)) if is_file else find_dag.dag_to_test(dag_id, subdir)

    from windward.testing import dag_test  # It brings in the SDK, which no other verb needs.

    sys.exit(0 if dag_test.run_dag_test(dag, date, json.dumps(conf).encode(), marked) else 1)


def _set_paused(dag_id: str, as_regex: bool, yes: bool, form: str, *, paused: bool, choice: str = "all") -> None:
    with home.opened() as here:
        dag_ids = _matching(here, dag_id) if as_regex else [dag_id]
        if as_regex and not yes:
            click.confirm(f"{'Pause' if paused else 'Unpause'} {', '.join(dag_ids)}?", abort=True, err=True)
        if not as_regex and not here.server_is_up:
            here.dag(dag_id)
        if choice == "all":
            here.send(SetPaused(dag_ids, paused))
        else:
            here.send(Batch([_unpause_preview(here, name, choice).command for name in dag_ids]))
        with here.read() as tx:
            if not paused and airflow_imports.awaits_cut_over(tx):
                output.note(
                    "There has been no cut-over yet. What Airflow has too must be paused there, or both run it."
                )
    output.show([{"dag_id": each, "is_paused": paused} for each in dag_ids], form)


def _unpause_preview(here: home.Home, dag_id: str, choice: str) -> backfills.UnpausePreview:
    from windward import client  # Slow to import.

    dag = here.dag(dag_id, fresh=True)
    if dag.problem:
        output.note(f"DAG {dag_id!r} gets no runs for now, since {dag.problem}.")
    with here.read() as tx:
        count_due = partial(client.due_runs, here.store, here.settings)
        return backfills.preview_unpause(tx, dag, count_due, _CATCH_UP[choice], datetime.now(UTC))


def _matching(here: home.Home, text: str) -> list[str]:
    pattern = options.pattern(text)
    here.refresh()
    with here.read() as tx:
        if found := [dag.dag_id for dag in lookups.current_dags(tx) if pattern.search(dag.dag_id)]:
            return found
    raise NotFoundError(f"No DAG's id matches {text!r}. `windward dags list` shows them all.")
