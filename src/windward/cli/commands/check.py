import linecache
import os
import sys
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

import click

from windward.cli import home, options, output
from windward.lint import cross_dag
from windward.model.errors import WindwardError
from windward.model.findings import Finding, LintRule
from windward.model.records import Dag, DagFile
from windward.model.schedules import Interval
from windward.queries import formatting, lookups
from windward.store import dags

NEXT_RUNS = 3


@click.command("check", cls=options.Command)
@click.argument("folder", type=options.PATH, required=False)
@click.option("--strict", is_flag=True, help="Let warnings fail it too.")
@click.option(
    "--ignore", multiple=True, type=click.Choice([*map(str, LintRule)]), metavar="KIND", help="Leave these out."
)
@click.option("-o", "--output", "form", type=click.Choice(["text", "json", "yaml"]), default="text")
def command(folder: Path | None, strict: bool, ignore: tuple[str, ...], form: str) -> None:
    """Load a folder of DAG files, or one file, and report what is wrong. The exit status is 1 if there is an error.

    It needs no server and stores nothing. The files' top-level code is run, but no task.
    """
    with home.on_scratch(folder) as here:
        here.refresh()
        with here.read() as tx:
            examiner = cross_dag.CrossDagLinter(tx, here.settings, sees_all=here.is_whole)
            by_file = defaultdict(list)
            for dag in lookups.current_dags(tx):
                by_file[dag.path].append(dag)
            rows = [_of_file(here, file, by_file[file.path], examiner, ignore) for file in dags.list_files(tx)]
    if not (rows := [row for row in rows if row["dags"] or row["findings"] or not row["loads"]]):
        raise WindwardError(
            f"There are no DAGs in {folder or here.settings.dags_folder}. Give the folder that has them."
        )
    severities = [each["severity"] for row in rows for each in row["findings"]]
    if form == "text":
        _show(rows, severities)
    else:
        output.show(rows, form)
    sys.exit(1 if "error" in severities or (strict and severities) else 0)


def _of_file(
    here: home.Home, file: DagFile, own: list[Dag], examiner: cross_dag.CrossDagLinter, ignored: Collection[str]
) -> dict[str, Any]:
    found = {*file.findings, *(each for dag in own for each in examiner.of_dag(dag))}
    found = {each for each in found if not cross_dag.is_silenced(linecache.getline(each.path, each.line))}
    if error := file.error:
        path, line = (error.frames[0].path, error.frames[0].line) if error.frames else (file.path, 1)
        found = {each for each in found if (each.path, each.line, each.rule) != (path, line, LintRule.MISSING_IMPORT)}
        found.add(Finding(path, line, LintRule.DOES_NOT_LOAD, str(error), is_error=True))
    coming: dict[str, list[Interval]] = {}
    for dag in own:
        if dag.pause_reason:
            message = f"DAG {dag.dag_id!r} would start paused: {dag.pause_reason}."
            found.add(Finding(dag.path, dag.spec.line, LintRule.UNCLEAR_DIALECT, message))
        try:
            coming[dag.dag_id] = here.coming_intervals(dag, NEXT_RUNS)
        except WindwardError as failure:
            found.add(Finding(dag.path, dag.spec.line, LintRule.DOES_NOT_LOAD, str(failure), is_error=True))
    return {
        "file": file.path,
        "loads": not error,
        "dags": [_of_dag(dag, coming.get(dag.dag_id, [])) for dag in own],
        "findings": [
            {
                "file": each.path,
                "line": each.line,
                "severity": "error" if each.is_error else "warning",
                "kind": each.rule,
                "message": each.message,
            }
            for each in sorted(found)
            if each.rule not in ignored
        ],
    }


def _of_dag(dag: Dag, coming: list[Interval]) -> dict[str, Any]:
    return {
        "dag_id": dag.dag_id,
        "dialect": dag.spec.dialect.value,
        "dialect_reason": dag.dialect_reason,
        "schedule": formatting.schedule(dag.spec.timing),
        "next_runs": [{"logical_date": each.start, "run_after": each.due} for each in coming],
    }


def _show(rows: list[dict[str, Any]], severities: list[str]) -> None:
    for row in rows:
        output.say((_short(row["file"]), "bold"), " ", ("loads", "green") if row["loads"] else ("does not load", "red"))
        for dag in row["dags"]:
            output.say(
                f"  {dag['dag_id']}: {dag['schedule']}; read as Airflow {dag['dialect']}: {dag['dialect_reason']}"
            )
            if dates := [f"{each['logical_date']:%Y-%m-%d %H:%M}" for each in dag["next_runs"]]:
                output.say((f"    next runs, by logical date in UTC: {', '.join(dates)}", "dim"))
        for each in row["findings"]:
            severity = each["severity"], "red" if each["severity"] == "error" else "yellow"
            place, message = f"  {_short(each['file'])}:{each['line']}: ", " ".join(each["message"].split())[:2000]
            output.say(place, severity, f": {message} ", (f"[{each['kind']}]", "dim"))
    counts = {"file": len(rows), "DAG": sum(len(row["dags"]) for row in rows)}
    counts |= {name: severities.count(name) for name in ("error", "warning")}
    output.say("\n" + ", ".join(formatting.pluralize(number, noun) for noun, number in counts.items()) + ".")


def _short(path: str) -> str:
    return path.removeprefix(os.path.join(os.getcwd(), ""))
