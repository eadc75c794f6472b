import os
import signal
import time
from pathlib import Path
from typing import Any

import click
import msgspec

from windward.airflow_import import importer
from windward.airflow_import.job import ImportOptions, Report
from windward.cli import home, options, output, previews
from windward.model.errors import WindwardError
from windward.queries.formatting import pluralize
from windward.store import airflow_imports

#: Of any one list. `-o json` has them all.
MAX_SHOWN = 30
_PROGRESS_SECONDS = 2


@click.command("import-airflow", cls=options.Command)
@click.argument("airflow_home", type=options.PATH, required=False)
@click.option("--database", metavar="URL", help="Airflow's database, if not the one that its settings name.")
@click.option("--fernet-key", "fernet_keys", metavar="KEY", multiple=True, help="Airflow's key, likewise. Repeatable.")
@click.option("--dags-folder", type=options.PATH, help="The DAG folder, likewise.")
@click.option("--since", type=options.DATE, help="Leave out older history, but for what scheduling needs.")
@click.option("--prefer", type=click.Choice(["airflow", "windward"]), help="Who wins where both have changed a thing.")
@click.option("--skip-unreadable", is_flag=True, help="Name the rows that cannot be read, and go on without them.")
@click.option("--cut-over", is_flag=True, help="Top up, then take over from Airflow and restore its pause flags.")
@click.option(
    "--drained", is_flag=True, help="With --cut-over: also turn on the DAGs that were on at an earlier import."
)
@click.option(
    "--ignore-heartbeat", is_flag=True, help="With --cut-over: Airflow has stopped, whatever its database says."
)
@click.option("--made-here", is_flag=True, help="Only list the runs that Airflow does not know of, for the way back.")
@options.dry_run
@options.yes
@options.form
def command(
    airflow_home: Path | None,
    dags_folder: Path | None,
    made_here: bool,
    dry_run: bool,
    yes: bool,
    form: str,
    **how: Any,
) -> None:
    """Bring over an Airflow's settings, secrets and history. It only reads Airflow, and previews first.

    AIRFLOW_HOME is by default $AIRFLOW_HOME, or else ~/airflow. Run it again to top up. DAGs stay paused until
    --cut-over.
    """
    if made_here:
        _list_made_here(form)
        return
    order = ImportOptions(
        home=airflow_home, dags_folder=dags_folder and Path(os.path.abspath(dags_folder.expanduser())), **how
    )
    if (order.drained or order.ignore_heartbeat) and not order.cut_over:
        raise WindwardError("--drained and --ignore-heartbeat are about the cut-over. Add --cut-over.")
    is_for_people = form in ("table", "plain")

    def agree(report: Report) -> bool:
        if is_for_people:
            _show(report, form)
        elif not yes:
            with output.aside():
                _show(report, form="plain")
        previews.confirm(*_question(order, report), yes=yes)
        return True

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the copy of a database is removed.
    report = importer.import_airflow(order, None if dry_run else agree, _Progress())
    if not is_for_people:
        output.show(msgspec.to_builtins(report), form)
    elif dry_run:
        _show(report, form)
    output.note(_outcome(order, report))


class _Progress:
    def __init__(self) -> None:
        self._told_at = time.monotonic()

    def __call__(self, what: str, done: int, total: int) -> None:
        if not total:
            output.note(f"Reading {what} ...")
        elif done >= total or time.monotonic() - self._told_at > _PROGRESS_SECONDS:
            output.note(f"Read {done:,} of {total:,} {what}")
            self._told_at = time.monotonic()


def _show(report: Report, form: str) -> None:
    output.say((f"\n{report.airflow}", "bold"), f" in {report.database}, with the DAGs in {report.dags_folder}\n")
    output.show([{"what": kind, **msgspec.structs.asdict(count)} for kind, count in report.counts.items()], form)
    # Those that need a look come first, since only so many are shown.
    lines = sorted(report.dags, key=lambda line: (not line.note, not line.unfinished, -line.due))[:MAX_SHOWN]
    rows = [
        {
            **msgspec.structs.asdict(line),
            "next_logical_date": line.next_run,
            "here": "paused" if line.is_paused else "on",
            "due": line.due or "",
            "unfinished": line.unfinished or "",
        }
        for line in sorted(lines, key=lambda line: line.dag_id)
    ]
    print()
    columns = ("dag_id", "in_airflow", "here", "next_logical_date", "due", "unfinished", "note")
    output.show(rows, form, columns, if_empty="Airflow has no DAGs.")
    _tell_of_more(len(report.dags))
    if report.settings_taken:
        output.say(("\nSettings taken: ", "bold"), ", ".join(report.settings_taken))
    left = {
        why: [name for name, each in report.settings_left.items() if each == why]
        for why in report.settings_left.values()
    }
    _list("Settings left", [f"{', '.join(names)}: {why}" for why, names in left.items()])
    _list("Skipped", [f"{what}: {count:,}" for what, count in report.skipped.items()])
    _list("Left out, since they cannot be read", [": ".join(each) for each in report.unreadable.items()])
    _list("Changed on both sides. Windward's stays until you choose with --prefer", report.conflicts)
    _list("Notes", report.notes)
    print(flush=True)


def _list(title: str, lines: list[str]) -> None:
    if lines:
        output.say((f"\n{title}:", "bold"))
        for line in lines[:MAX_SHOWN]:
            output.say(f"  {line}")
        _tell_of_more(len(lines))


def _tell_of_more(count: int) -> None:
    if count > MAX_SHOWN:
        output.say(f"  ... and {count - MAX_SHOWN:,} more; -o json lists them all.")


def _question(order: ImportOptions, report: Report) -> tuple[str, str]:
    return ("cut over", f"with {_turned_on(report)} on") if order.cut_over else ("import", "this")


def _turned_on(report: Report) -> str:
    return pluralize(sum(not line.is_paused for line in report.dags), "DAG")


def _outcome(order: ImportOptions, report: Report) -> str:
    if not report.applied:
        return "Nothing was changed."
    if order.cut_over:
        return f"Windward has taken over, with {_turned_on(report)} on. Start `windward standalone`."
    if any(not line.is_paused for line in report.dags):
        return "Imported."
    return (
        "Imported, with Airflow's DAGs paused. Look around with `windward standalone`. "
        "When Airflow has stopped, run this again with --cut-over."
    )


def _list_made_here(form: str) -> None:
    with home.opened() as here, here.read() as tx:
        found = airflow_imports.runs_changed_locally(tx)
    fields = ("dag_id", "run_id", "logical_date", "state")
    rows = [
        {name: getattr(run, name) for name in fields} | {"in_airflow": "out of date" if known else "missing"}
        for run, known in found
    ]
    output.show(rows, form, if_empty="Windward has made or finished no run.")
