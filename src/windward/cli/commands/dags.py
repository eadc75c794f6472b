"""`windward dags`."""

from __future__ import annotations

import json
import os
import re
import sys
from collections import Counter
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from windward import timetables
from windward.cli import options, output, views
from windward.cli.commands import backfill, clear_and_mark
from windward.cli.home import NO_SERVER, Home, find_dag_to_test, get_run, open_home, resolve_subdir
from windward.engine import run_creation
from windward.engine.graph import Graph
from windward.model.dialects import YAML_SUFFIXES
from windward.model.errors import NotFoundError, WindwardError, suggestion
from windward.model.records import DagFile
from windward.model.schedules import Timing
from windward.model.spec import GraphSpec
from windward.model.states import RunState
from windward.protocol.commands import Batch, DeleteDag, SetPaused, TriggerDagRun
from windward.queries import backfills, lookups
from windward.queries.formatting import pluralize
from windward.store import airflow_imports, dags, runs

if TYPE_CHECKING:
    from windward.testing.dag_links import SimulatedRun

MAX_CAUSES_SHOWN = 4
_CATCH_UP: dict[str, backfills.CatchUp] = {"all": "as_specified", "latest": "latest", "none": "none"}

group = options.Group("dags", help="List, trigger, pause, backfill, test and simulate DAGs.")
group.add_command(backfill.create_and_wait)
group.add_command(clear_and_mark.mark_runs)

regex_option = click.option("--treat-dag-id-as-regex", "as_regex", is_flag=True, help="Select every matching DAG.")
listing_options = options.combine(options.subdir, options.output, options.bundle, options.ignored("-l", "--local"))


@group.command("list")
@click.option("--columns", default="", help="The fields to show, separated by commas.")
@listing_options
def list_dags(columns: str, subdir: Path | None, fmt: str) -> None:
    """List the DAGs, with their schedules and the Airflow version whose behaviour they get."""
    with open_home(subdir) as home, home.read_parsed() as tx:
        listed, broken = [views.dag_row(dag) for dag in lookups.current_dags(tx)], dags.broken_files(tx)
    names = columns.replace(",", " ").split()
    if names and listed:
        for name in names:
            if name not in listed[0]:
                fix = suggestion(name, listed[0], "See -o json for all.")
                raise WindwardError(f"There is no column {name!r}. {fix}")
        output.print_rows([{name: row[name] for name in names} for row in listed], fmt, names)
    else:
        if_empty = f"There are no DAGs in {subdir or home.settings.dags_folder}."
        output.print_rows(listed, fmt, views.DAG_COLUMNS, optional=views.OPTIONAL_COLUMNS, if_empty=if_empty)
    if broken:
        output.note(f"{pluralize(len(broken), 'file')} failed to import; see `windward dags list-import-errors`.")


@group.command()
@listing_options
def list_import_errors(subdir: Path | None, fmt: str) -> None:
    """List the DAG files that fail to import, with their errors. The exit status is 1 if there are any."""
    with open_home(subdir) as home, home.read_parsed() as tx:
        broken = dags.broken_files(tx)
    if fmt == "table" and broken:
        for file in broken:
            output.print_import_error(file.path, file.error)
    else:
        output.print_rows([_import_error_row(file) for file in broken], fmt, if_empty="There are no import errors.")
    sys.exit(1 if broken else 0)


def _import_error_row(file: DagFile) -> output.Row:
    assert file.error
    line = file.error.frames[0].line if file.error.frames else None
    return {"filepath": file.path, "line": line, "error": file.error.with_location}


@group.command()
@click.argument("dag_id", metavar="DAG", required=False)
@click.option("-d", "--dag-id", "dag_id_option", help="The DAG id, as an option as in Airflow 2.")
@click.option(
    "--state", type=click.Choice([*map(str, RunState)], case_sensitive=False), help="Only runs in this state."
)
@options.date_range
@click.option("--no-backfill", is_flag=True, help="Omit the runs that backfills created.")
@options.output
def list_runs(
    dag_id: str | None, dag_id_option: str | None, state: str | None, no_backfill: bool, fmt: str, **dates: Any
) -> None:
    """List a DAG's runs, newest first."""
    dag_id = dag_id or dag_id_option
    if not dag_id:
        raise WindwardError("Name the DAG, as in `windward dags list-runs my_dag`.")
    with open_home() as home, home.read(dag_id) as tx:
        dag_runs = runs.list_runs(tx, dag_id, states=[RunState(state)] if state else [], **dates)
        listed = [
            views.run_row(run, runs.task_instances(tx, run.id) if run.state is RunState.RUNNING else ())
            for run in dag_runs
            if not (no_backfill and run.run_id.startswith("backfill__"))
        ]
        is_waiting = home.lacks_server_for(dag_runs)
    columns = list(views.RUN_COLUMNS)
    if any(run.partition_key for run in dag_runs):
        columns[columns.index("logical_date")] = "partition_key"
    is_filtered = state or no_backfill or any(dates.values())
    if_empty = "There are no such runs." if is_filtered else f"{dag_id} has no runs yet."
    output.print_rows(listed, fmt, columns, optional=views.OPTIONAL_COLUMNS, if_empty=if_empty)
    if is_waiting:
        output.note(NO_SERVER)


@group.command()
@options.dag_id
@options.conf
@click.option("-r", "--run-id", help="The run's id. Default: manual__ followed by the time.")
@click.option("-e", "--exec-date", "-l", "--logical-date", "logical_date", type=options.DATE, help="The logical date.")
@click.option("--partition-key", help="The run's partition, if the DAG is partitioned.")
@click.option("--no-replace-microseconds", "keep_microseconds", is_flag=True, hidden=True)
@options.output
def trigger(dag_id: str, conf: dict[str, Any], fmt: str, **fields: Any) -> None:
    """Create a run of a DAG now."""
    with open_home() as home:
        server_is_up = home.server_is_up
        if not server_is_up:
            home.get_dag(dag_id, fresh=True)
        run_id = home.send(TriggerDagRun(dag_id=dag_id, conf=json.dumps(conf).encode(), **fields)).run_id
        with home.read() as tx:
            dag, run = lookups.get_dag(tx, dag_id), lookups.get_run(tx, dag_id, run_id)
            no_tasks = run_creation.no_tasks_reason(run, dag, Graph(dags.get_graph(tx, run.graph)))
    output.print_rows([views.run_row(run)], fmt, ("dag_id", "run_id", "state", "logical_date"))
    if no_tasks:
        output.note(f"The run was created, but {no_tasks}. Give another date, or backfill this one.")
        return
    if run.ended_at:
        if run.reason:
            output.note(f"The run has already ended: {run.reason}.")
        return
    if dag.paused:
        output.note(f"The DAG is paused, so the run waits for `windward dags unpause {dag_id}`.")
    if dag.problem:
        output.note(f"The run waits, because {dag.problem}.")
    if not server_is_up:
        output.note("No server is running, so the run waits for `windward standalone`.")


@group.command()
@options.dag_id
@regex_option
@options.yes
@options.output
def pause(dag_id: str, as_regex: bool, yes: bool, fmt: str) -> None:
    """Pause a DAG, so that it starts no more runs or tasks. Running tasks finish."""
    _set_paused(dag_id, as_regex, yes, fmt, paused=True)


@group.command()
@options.dag_id
@regex_option
@click.option(
    "--catch-up",
    "choice",
    type=click.Choice(list(_CATCH_UP)),
    default="all",
    help="Which of the overdue runs to create: all (the default), only the latest, or none.",
)
@options.dry_run
@options.yes
@options.output
def unpause(dag_id: str, as_regex: bool, choice: str, dry_run: bool, yes: bool, fmt: str) -> None:
    """Unpause a DAG."""
    if not dry_run:
        _set_paused(dag_id, as_regex, yes, fmt, paused=False, choice=choice)
        return
    if as_regex:
        raise WindwardError("--dry-run previews one DAG. Give its id.")
    with open_home() as home:
        preview = _preview_unpause(home, dag_id, choice)
    views.preview(preview.plan, "start", fmt)
    if choice == "all" and preview.due and preview.due.runs > 1:
        count = f"Over {preview.due.runs:,}" if preview.due.truncated else f"{preview.due.runs:,}"
        output.note(f"{count} runs are due. To skip them, add `--catch-up latest` or `--catch-up none`.")


def _set_paused(dag_id: str, as_regex: bool, yes: bool, fmt: str, *, paused: bool, choice: str = "all") -> None:
    with open_home() as home:
        dag_ids = _matching_dag_ids(home, dag_id) if as_regex else [dag_id]
        if as_regex and not yes:
            click.confirm(f"{'Pause' if paused else 'Unpause'} {', '.join(dag_ids)}?", abort=True, err=True)
        if not as_regex and not home.server_is_up:
            home.get_dag(dag_id)
        if choice == "all":
            home.send(SetPaused(dag_ids, paused))
        else:
            home.send(Batch([_preview_unpause(home, name, choice).command for name in dag_ids]))
        with home.read() as tx:
            if not paused and airflow_imports.awaits_cut_over(tx):
                output.note("There has been no cut-over yet. Pause these DAGs in Airflow, or both will run them.")
    output.print_rows([{"dag_id": name, "is_paused": paused} for name in dag_ids], fmt)


def _preview_unpause(home: Home, dag_id: str, choice: str) -> backfills.UnpausePreview:
    from windward import client  # Slow to import.

    dag = home.get_dag(dag_id, fresh=True)
    if dag.problem:
        output.note(f"DAG {dag_id!r} gets no runs for now, since {dag.problem}.")
    with home.read() as tx:
        count_due = partial(client.due_runs, home.store, home.settings)
        return backfills.preview_unpause(tx, dag, count_due, _CATCH_UP[choice], datetime.now(UTC))


def _matching_dag_ids(home: Home, regex: str) -> list[str]:
    pattern = options.parse_regex(regex)
    with home.read_parsed() as tx:
        if dag_ids := [dag.dag_id for dag in lookups.current_dags(tx) if pattern.search(dag.dag_id)]:
            return dag_ids
    raise NotFoundError(f"No DAG's id matches {regex!r}. `windward dags list` shows them all.")


@group.command("state")
@options.dag_id
@options.run
def print_state(dag_id: str, run_ref: str | None) -> None:
    """Print the state of a run. RUN is a run id or a logical date, and defaults to the latest run."""
    with open_home() as home, home.read(dag_id) as tx:
        print(get_run(tx, dag_id, run_ref).state)


@group.command()
@options.dag_id
@click.option("-n", "--num-executions", "count", type=click.IntRange(1, 10_000), default=1, help="How many to print.")
def next_execution(dag_id: str, count: int) -> None:
    """Print the logical dates of the next scheduled runs."""
    with open_home() as home:
        dag = home.get_dag(dag_id, fresh=True)
        upcoming = home.upcoming_intervals(dag, count)
    if not upcoming:
        output.note("No run is scheduled.")
    for interval in upcoming:
        print(interval.start.isoformat())
    if dag.paused:
        output.note(f"The DAG is paused, so it gets no runs until `windward dags unpause {dag_id}`.")


@group.command()
@options.dag_id
@options.subdir
@options.bundle
def show(dag_id: str, subdir: Path | None) -> None:
    """Print a DAG's graph in Graphviz's DOT language, for example to pipe into `dot -Tsvg`."""
    with open_home(subdir) as home:
        print(output.escape(_to_dot(dag_id, home.get_graph(home.get_dag(dag_id, fresh=True).graph))))


def _to_dot(dag_id: str, graph: GraphSpec) -> str:
    def quote(text: str) -> str:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

    labels = {(edge.upstream, edge.downstream): f" [label={quote(edge.label)}]" for edge in graph.labels}
    lines = [f"digraph {quote(dag_id)} {{", "    rankdir=LR", "    node [shape=box, style=rounded]"]
    lines += [f"    {quote(task.task_id)}" for task in graph.tasks]
    for task in graph.tasks:
        for upstream in task.upstream:
            lines.append(f"    {quote(upstream)} -> {quote(task.task_id)}{labels.get((upstream, task.task_id), '')}")
    return "\n".join([*lines, "}"])


@group.command()
@options.dag_id
@options.yes
def delete(dag_id: str, yes: bool) -> None:
    """Delete a DAG with its runs and logs. If its file still exists, the DAG remains, paused."""
    with open_home() as home:
        dag = home.get_dag(dag_id, fresh=True)
        output.confirm("delete", f"DAG {dag_id} with all its runs and logs", yes=yes)
        home.send(DeleteDag(dag_id))
        home.delete_orphans()
    print(f"DAG {dag_id} is deleted.")
    if not dag.removed_at:
        output.note("Its file still exists, so it stays in the list, paused. Delete the file too.")


@group.command("test")
@options.dag_id
@click.argument("date", type=options.DATE, required=False)
@options.conf
@options.subdir
@click.option(
    "--mark-success-pattern", "marked", type=options.REGEX, help="Mark matching tasks success, without running."
)
@options.bundle
@options.ignored("--use-executor")
def test_dag(
    dag_id: str, date: datetime | None, conf: dict[str, Any], subdir: Path | None, marked: re.Pattern[str] | None
) -> None:
    """Run a DAG once in this process. It needs no server, and stores no run in the database.

    DAG is an id, or a file that defines one DAG. DATE is the logical date, and defaults to now.
    The exit status is 1 if the run fails.
    """
    is_file = "/" in dag_id or (dag_id.endswith((".py", *YAML_SUFFIXES)) and subdir is None)
    dag = find_dag_to_test(None, Path(dag_id)) if is_file else find_dag_to_test(dag_id, subdir)

    from windward.testing import dag_test  # Slow, since it imports the SDK.

    sys.exit(0 if dag_test.run_dag_test(dag, date, json.dumps(conf).encode(), marked) else 1)


@group.command()
@click.argument("dag_ids", metavar="[DAG]...", nargs=-1)
@click.option("--from", "start", type=options.DATE, required=True, help="The start of the period.")
@click.option("--to", "end", type=options.DATE, required=True, help="The end, inclusive. A date alone means 00:00.")
@options.subdir
@options.output
def simulate(dag_ids: tuple[str, ...], start: datetime, end: datetime, subdir: Path | None, fmt: str) -> None:
    """List the runs that a period would have, and the cause of each. No task runs, and nothing is stored.

    If DAGs are named, only their runs and the runs that those trigger are listed.
    """
    if end < start:
        raise WindwardError(f"--to is {end.isoformat()}, which is before --from. Swap them.")
    folder, path = resolve_subdir(subdir)
    os.environ["WINDWARD__CORE__DAGS_FOLDER"] = str(folder)

    from windward.testing.simulate import simulate_period  # Slow, since it imports the SDK.

    with output.stdout_to_stderr():
        result = simulate_period(path, dag_ids, start, end)
    listed = [_simulated_row(simulated, result.timings[simulated.run.dag_id]) for simulated in result.runs]
    if listed or fmt in ("json", "yaml"):
        columns = ("at", "dag_id", "logical_date", "data_interval_start", "data_interval_end", "partition_key", "cause")
        output.print_rows(listed, fmt, columns, optional=("logical_date", "data_interval_end"))
    summary = pluralize(len(listed), "run")
    if listed:
        summary += f" of {pluralize(len({row['dag_id'] for row in listed}), 'DAG')}"
    output.note(f"{summary} from {start.isoformat()} to {end.isoformat()}.")
    if not result.timings:
        output.note(f"There are no DAGs in {path}.")
    for note in result.notes:
        output.note(str(note))


def _simulated_row(simulated: SimulatedRun, timing: Timing) -> output.Row:
    run = simulated.run
    return {
        "at": simulated.at,
        "dag_id": run.dag_id,
        "run_id": run.run_id,
        "run_type": run.run_type,
        "dialect": run.dialect,
        "logical_date": run.logical_date,
        "data_interval_start": run.interval_start,
        "data_interval_end": run.interval_end,
        "partition_key": run.partition_key,
        "cause": _describe_causes(simulated, timing),
        "caused_by": [
            {"dag_id": source.run.dag_id, "run_id": source.run.run_id, "task_id": task_id, "dataset": uri}
            for source, task_id, uri in simulated.causes
        ],
    }


def _describe_causes(simulated: SimulatedRun, timing: Timing) -> str:
    if not simulated.causes:
        return f"schedule {timetables.summary(timing.schedule)}"
    counts = Counter((f"{source.run.dag_id}.{task_id}", uri) for source, task_id, uri in simulated.causes)
    parts = []
    for (task, uri), count in counts.most_common(MAX_CAUSES_SHOWN):
        if uri:
            parts.append(f"{task} updated {uri} {count} times" if count > 1 else f"{task} updated {uri}")
        else:
            parts.append(f"{task} cleared it" if simulated.again else f"{task} triggered it")
    if len(counts) > MAX_CAUSES_SHOWN:
        parts.append(f"and {len(counts) - MAX_CAUSES_SHOWN} more")
    return "; ".join(parts)
