"""List, trigger, pause and test DAGs."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from windward.cli import options, output
from windward.cli.options import Bundle, DagId, Format, Output, Subdir, Verbose, Yes
from windward.model.errors import NotFoundError, WindwardError, suggestion
from windward.model.states import RunState

if TYPE_CHECKING:
    from windward.cli.home import Home

app = typer.Typer()

Conf = Annotated[str | None, typer.Option("-c", "--conf", help="A JSON object. It overrides the DAG's params.")]
AsRegex = Annotated[bool, typer.Option("--treat-dag-id-as-regex", help="Take every DAG whose id matches.")]
#: With no server, the folder is always read afresh.
Local = Annotated[bool, typer.Option("-l", "--local", hidden=True)]


@app.command("list")
def list_dags(
    subdir: Subdir = None,
    columns: Annotated[str | None, typer.Option(help="The fields to show, separated by commas.")] = None,
    format: Output = Format.TABLE,
    _local: Local = False,
    _bundle: Bundle = None,
    _verbose: Verbose = False,
) -> None:
    """List the DAGs, each with its schedule and the Airflow version that it is read as."""
    from windward.cli import home, rows
    from windward.scheduler import queries, wording
    from windward.store import dags

    with home.opened(subdir) as here:
        here.refresh()
        with here.read() as tx:
            found, broken = [rows.of_dag(dag) for dag in queries.current_dags(tx)], dags.broken_files(tx)
    names = [name.strip() for name in columns.split(",")] if columns else []
    for name in names if found else ():
        if name not in found[0]:
            raise WindwardError(f"There is no column {name!r}. {suggestion(name, found[0], 'See -o json for all.')}")
    found = [{name: row[name] for name in names} for row in found] if names else found
    output.show(found, format, names or rows.DAG_COLUMNS, if_empty=f"There are no DAGs in {here.settings.dags_folder}.")
    if broken:
        output.note(f"{wording.counted(len(broken), 'file')} did not load; see `windward dags list-import-errors`.")


@app.command()
def list_import_errors(
    subdir: Subdir = None,
    format: Output = Format.TABLE,
    _local: Local = False,
    _bundle: Bundle = None,
    _verbose: Verbose = False,
) -> None:
    """Show the files that do not load, and why. The exit status is 1 if there are any."""
    from windward.cli import home, rows
    from windward.store import dags

    with home.opened(subdir) as here:
        here.refresh()
        with here.read() as tx:
            broken = dags.broken_files(tx)
    if format is Format.TABLE and broken:
        for file in broken:
            rows.show_import_error(file)
    else:
        output.show([rows.of_broken_file(file) for file in broken], format, if_empty="Every file loads.")
    raise typer.Exit(1 if broken else 0)


@app.command()
def list_runs(
    dag_id: Annotated[str | None, typer.Argument(metavar="DAG")] = None,
    by_flag: Annotated[str | None, typer.Option("-d", "--dag-id", help="The DAG, as Airflow 2 takes it.")] = None,
    state: Annotated[RunState | None, typer.Option(help="Only runs in this state.")] = None,
    start: Annotated[str | None, typer.Option("-s", "--start-date", help="No runs dated before this.")] = None,
    end: Annotated[str | None, typer.Option("-e", "--end-date", help="No runs dated after this.")] = None,
    no_backfill: Annotated[bool, typer.Option("--no-backfill", help="Leave out the runs of backfills.")] = False,
    format: Output = Format.TABLE,
    _verbose: Verbose = False,
) -> None:
    """List a DAG's runs, newest first."""
    from windward.cli import home, rows
    from windward.store import runs

    if not (dag_id := dag_id or by_flag):
        raise WindwardError("Name the DAG, as in `windward dags list-runs my_dag`.")
    with home.opened() as here:
        here.dag(dag_id)
        with here.read() as tx:
            states = [state] if state else []
            found = runs.listing(tx, dag_id, states=states, start=options.moment(start), end=options.moment(end))
    found = [run for run in found if not (no_backfill and run.run_id.startswith("backfill__"))]
    output.show([rows.of_run(run) for run in found], format, rows.RUN_COLUMNS, if_empty="There are no such runs.")


@app.command()
def trigger(
    dag_id: DagId,
    conf: Conf = None,
    run_id: Annotated[str | None, typer.Option("-r", "--run-id", help="By default, manual__ and the time.")] = None,
    date: Annotated[
        str | None, typer.Option("-l", "--logical-date", "-e", "--exec-date", help="The run's logical date.")
    ] = None,
    keep_microseconds: Annotated[bool, typer.Option("--no-replace-microseconds", hidden=True)] = False,
    format: Output = Format.TABLE,
    _verbose: Verbose = False,
) -> None:
    """Make a run now."""
    from windward.cli import home, rows
    from windward.protocol.commands import Trigger
    from windward.scheduler import queries

    command = Trigger(
        dag_id=dag_id,
        run_id=run_id,
        logical_date=options.moment(date),
        conf=json.dumps(options.json_object(conf, "--conf")).encode(),
        keep_microseconds=keep_microseconds,
    )
    with home.opened() as here:
        if not (server_is_up := here.server_is_up):
            here.dag(dag_id, fresh=True)
        made = here.send(command)
        with here.read() as tx:
            dag, run = queries.dag(tx, dag_id), queries.run(tx, dag_id, made.run_id)
    output.show([rows.of_run(run)], format, ("dag_id", "run_id", "state", "logical_date"))
    if dag.paused:
        output.note(f"The DAG is paused, so the run waits for `windward dags unpause {dag_id}`.")
    if dag.problem:
        output.note(f"The run waits, because {dag.problem}.")
    if not server_is_up:
        output.note("No server is running, so the run waits for `windward standalone`.")


@app.command()
def pause(
    dag_id: DagId, as_regex: AsRegex = False, yes: Yes = False, format: Output = Format.TABLE, _verbose: Verbose = False
) -> None:
    """Start no more runs or tasks of a DAG. Tasks that are running finish."""
    _set_paused(dag_id, as_regex, yes, format, paused=True)


@app.command()
def unpause(
    dag_id: DagId, as_regex: AsRegex = False, yes: Yes = False, format: Output = Format.TABLE, _verbose: Verbose = False
) -> None:
    """Let a DAG run."""
    _set_paused(dag_id, as_regex, yes, format, paused=False)


@app.command("test")
def try_dag(
    dag_id: Annotated[str, typer.Argument(metavar="DAG", help="A DAG's id, or a file that holds one DAG.")],
    date: Annotated[str | None, typer.Argument(metavar="[DATE]", help="The logical date; by default, now.")] = None,
    conf: Conf = None,
    subdir: Subdir = None,
    mark_success_pattern: Annotated[str | None, typer.Option(help="Do not run the tasks that match.")] = None,
    _use_executor: Annotated[bool, typer.Option("--use-executor", hidden=True)] = False,
    _bundle: Bundle = None,
    _verbose: Verbose = False,
) -> None:
    """Run a DAG once, here, with no server and no trace in the database. The exit status is 1 if it fails."""
    from windward.cli import locating

    arguments = options.moment(date), json.dumps(options.json_object(conf, "--conf")).encode()
    _compiled(mark_success_pattern or "")
    is_file = dag_id.endswith(".py") and Path(dag_id).is_file()
    dag = locating.dag_to_test(None, Path(dag_id)) if is_file else locating.dag_to_test(dag_id, subdir)

    from windward.testing.commands import test_dag

    raise typer.Exit(0 if test_dag(dag.path, dag.spec.dialect, dag.dag_id, *arguments, mark_success_pattern) else 1)


def _set_paused(dag_id: str, as_regex: bool, yes: bool, format: Format, *, paused: bool) -> None:
    from windward.cli import home
    from windward.protocol.commands import SetPaused

    with home.opened() as here:
        dag_ids = _matching(here, dag_id) if as_regex else [dag_id]
        if as_regex and not yes:
            typer.confirm(f"{'Pause' if paused else 'Unpause'} {', '.join(dag_ids)}?", abort=True, err=True)
        if not as_regex and not here.server_is_up:
            here.dag(dag_id)
        here.send(SetPaused(dag_ids, paused))
    output.show([{"dag_id": each, "is_paused": paused} for each in dag_ids], format)


def _matching(here: "Home", pattern: str) -> list[str]:
    from windward.scheduler import queries

    here.refresh()
    with here.read() as tx:
        if found := [dag.dag_id for dag in queries.current_dags(tx) if _compiled(pattern).search(dag.dag_id)]:
            return found
    raise NotFoundError(f"No DAG's id matches {pattern!r}. `windward dags list` shows them all.")


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise WindwardError(f"{pattern!r} is not a regular expression: {error}. For anything, write '.*'.") from None
