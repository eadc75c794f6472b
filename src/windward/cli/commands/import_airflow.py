"""`windward import-airflow`."""

import signal
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import click
import msgspec
from msgspec.structs import asdict

from windward.airflow_import import importer
from windward.airflow_import.job import ImportOptions, Report
from windward.cli import options, output
from windward.cli.home import open_home
from windward.model.errors import WindwardError
from windward.queries.formatting import pluralize
from windward.store import airflow_imports

#: The limit for each list in the report. `-o json` has no limit.
MAX_SHOWN = 30
_PROGRESS_SECONDS = 2


@click.command("import-airflow", cls=options.Command)
@click.argument("home", metavar="[AIRFLOW_HOME]", type=options.PATH, required=False)
@click.option("--database", metavar="URL", help="Airflow's database. Default: the one in Airflow's settings.")
@click.option("--fernet-key", "fernet_keys", metavar="KEY", multiple=True, help="Airflow's Fernet key. Repeatable.")
@click.option("--dags-folder", type=options.PATH, help="The DAG folder. Default: the one in Airflow's settings.")
@click.option("--since", type=options.DATE, help="Skip history before this date, except what scheduling needs.")
@click.option("--prefer", type=click.Choice(["airflow", "windward"]), help="Which side wins if both have changed.")
@click.option("--skip-unreadable", is_flag=True, help="List and skip the rows that cannot be read.")
@click.option("--cut-over", is_flag=True, help="Import, then take over from Airflow and restore its pause flags.")
@click.option(
    "--drained", is_flag=True, help="With --cut-over: also unpause DAGs that were active at an earlier import."
)
@click.option("--ignore-heartbeat", is_flag=True, help="With --cut-over: assume that Airflow has stopped.")
@click.option("--made-here", is_flag=True, help="Only list the runs that Airflow lacks, to prepare a rollback.")
@options.dry_run
@options.yes
@options.output
def import_airflow(dags_folder: Path | None, made_here: bool, dry_run: bool, yes: bool, fmt: str, **rest: Any) -> None:
    """Import settings, secrets and history from Airflow. It shows a preview first, and never changes Airflow.

    AIRFLOW_HOME defaults to $AIRFLOW_HOME, or else ~/airflow. Run the command again to import later changes.
    DAGs stay paused until --cut-over.
    """
    if made_here:
        _list_local_runs(fmt)
        return
    request = ImportOptions(dags_folder=dags_folder and options.absolute(dags_folder), **rest)
    if (request.drained or request.ignore_heartbeat) and not request.cut_over:
        raise WindwardError("--drained and --ignore-heartbeat apply only to the cut-over. Add --cut-over.")
    is_text = fmt in ("table", "plain")

    def confirm(report: Report) -> bool:
        if is_text:
            _print_report(report, fmt)
        elif not yes:
            with output.stdout_to_stderr():
                _print_report(report, "plain")
        if request.cut_over:
            output.confirm("cut over", f"with {_count_unpaused(report)} on", yes=yes)
        else:
            output.confirm("import", "this", yes=yes)
        return True

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the temporary copy of a database is deleted.
    report = importer.import_airflow(request, None if dry_run else confirm, _ProgressPrinter())
    if not is_text:
        output.print_rows(msgspec.to_builtins(report), fmt)
    elif dry_run:
        _print_report(report, fmt)
    output.note(_describe_outcome(request, report))


class _ProgressPrinter:
    """Prints the progress of an import, at most every few seconds."""

    def __init__(self) -> None:
        self._printed_at = time.monotonic()

    def __call__(self, what: str, done: int, total: int) -> None:
        if not total:
            output.note(f"Reading {what} ...")
        elif done >= total or time.monotonic() - self._printed_at > _PROGRESS_SECONDS:
            output.note(f"Read {done:,} of {total:,} {what}")
            self._printed_at = time.monotonic()


def _print_report(report: Report, fmt: str) -> None:
    source = f" in {report.database}, with the DAGs in {report.dags_folder}\n"
    output.print_line((f"\n{report.airflow}", "bold"), source)
    output.print_rows([{"what": kind, **asdict(count)} for kind, count in report.counts.items()], fmt)
    # If there are too many DAGs to show, choose those that need attention.
    shown = sorted(report.dags, key=lambda dag: (not dag.note, not dag.unfinished, -dag.due))[:MAX_SHOWN]
    rows = []
    for dag in sorted(shown, key=lambda dag: dag.dag_id):
        row = asdict(dag) | {"next_logical_date": dag.next_run, "here": "paused" if dag.is_paused else "on"}
        rows.append(row | {"due": dag.due or "", "unfinished": dag.unfinished or ""})
    print()
    columns = ("dag_id", "in_airflow", "here", "next_logical_date", "due", "unfinished", "note")
    output.print_rows(rows, fmt, columns, if_empty="Airflow has no DAGs.")
    _print_overflow(len(report.dags))
    if report.settings_taken:
        output.print_line(("\nSettings imported: ", "bold"), ", ".join(report.settings_taken))
    settings_by_reason = defaultdict(list)
    for name, reason in report.settings_left.items():
        settings_by_reason[reason].append(name)
    _print_list("Settings not imported", [f"{', '.join(names)}: {why}" for why, names in settings_by_reason.items()])
    _print_list("Skipped", [f"{what}: {count:,}" for what, count in report.skipped.items()])
    _print_list("Skipped, since they cannot be read", [f"{what}: {error}" for what, error in report.unreadable.items()])
    _print_list("Changed on both sides. Windward's version is kept until you choose with --prefer", report.conflicts)
    _print_list("Notes", report.notes)
    print(flush=True)


def _print_list(title: str, lines: list[str]) -> None:
    if lines:
        output.print_line((f"\n{title}:", "bold"))
        for line in lines[:MAX_SHOWN]:
            output.print_line(f"  {line}")
        _print_overflow(len(lines))


def _print_overflow(count: int) -> None:
    if count > MAX_SHOWN:
        output.print_line(f"  ... and {count - MAX_SHOWN:,} more; -o json lists them all.")


def _count_unpaused(report: Report) -> str:
    return pluralize(sum(not dag.is_paused for dag in report.dags), "DAG")


def _describe_outcome(request: ImportOptions, report: Report) -> str:
    if not report.applied:
        return "Nothing was changed."
    if request.cut_over:
        return f"Windward has taken over, with {_count_unpaused(report)} on. Start `windward standalone`."
    if any(not dag.is_paused for dag in report.dags):
        return "Imported."
    return (
        "Imported, with Airflow's DAGs paused. Review them with `windward standalone`. "
        "When Airflow has stopped, run this again with --cut-over."
    )


def _list_local_runs(fmt: str) -> None:
    """Print the runs that Windward has created or changed since they were imported."""
    with open_home() as home, home.read() as tx:
        local_runs = airflow_imports.runs_changed_locally(tx)
    fields = ("dag_id", "run_id", "logical_date", "state")
    rows = [
        {name: getattr(run, name) for name in fields} | {"in_airflow": "out of date" if was_imported else "missing"}
        for run, was_imported in local_runs
    ]
    output.print_rows(rows, fmt, if_empty="Windward has not created or finished any run.")
