"""`windward check`: parse DAG files, and report their import errors and lint findings."""

import asyncio
import linecache
import os
import sys
from collections import defaultdict
from collections.abc import Collection
from functools import partial
from pathlib import Path

import click

from windward import client
from windward.cli import options, output
from windward.cli.home import Home, open_temporary_home
from windward.dag_processor import discovery
from windward.lint.cross_dag import CrossDagLinter, is_silenced
from windward.model.errors import WindwardError
from windward.model.reasons import Finding, LintRule
from windward.model.records import Dag, DagFile
from windward.model.schedules import Interval
from windward.queries import formatting, lookups
from windward.settings import lookup, source_of
from windward.store import dags

NEXT_RUNS_SHOWN = 3


@click.command(cls=options.Command)
@click.argument("folder", type=options.PATH, required=False)
@click.option("--strict", is_flag=True, help="Also exit with status 1 if there is a warning.")
@click.option(
    "--ignore", multiple=True, type=click.Choice([*map(str, LintRule)]), metavar="RULE", help="A lint rule to ignore."
)
@click.option("-o", "--output", "fmt", type=click.Choice(["text", "json", "yaml"]), default="text")
def check(folder: Path | None, strict: bool, ignore: tuple[str, ...], fmt: str) -> None:
    """Parse a DAG file or a folder of them, and report problems. The exit status is 1 if there is an error.

    It needs no server and stores nothing. It runs the top-level code of the files, but no tasks.
    """
    with open_temporary_home(folder) as home, home.read_parsed() as tx:
        linter = CrossDagLinter(tx, home.settings, sees_all=home.parses_whole_folder)
        dags_by_path = defaultdict(list)
        for dag in lookups.current_dags(tx):
            dags_by_path[dag.path].append(dag)
        rows = [_check_file(home, file, dags_by_path[file.path], linter, ignore) for file in dags.list_files(tx)]
        outputs = home.output_of_files_without_dags()
        installation_rows = _check_installation(home, ignore)
    is_empty = not any(row["dags"] or row["findings"] or not row["loads"] for row in rows)
    rows = [{**row, "output": outputs.get(row["file"], "")} for row in rows]
    rows = [row for row in rows if row["dags"] or row["findings"] or not row["loads"] or row["output"]]
    no_dags = f"There are no DAGs in {folder or home.settings.dags_folder}."
    if not rows:
        raise WindwardError(f"{no_dags} Give the folder that has them.")
    file_count = len(rows)
    rows += installation_rows
    severities = [finding["severity"] for row in rows for finding in row["findings"]]
    if fmt == "text":
        _print_report(rows, file_count, severities)
    else:
        output.print_rows(rows, fmt)
    if is_empty:
        raise WindwardError(f"{no_dags} The output above may say why.")
    sys.exit(1 if "error" in severities or (strict and severities) else 0)


def _check_installation(home: Home, ignored: Collection[str]) -> list[output.Row]:
    """Return a row for each skipped package of cluster policies or DAG importer, and for a faulty XCom backend."""
    if LintRule.DOES_NOT_LOAD in ignored:
        return []
    findings = {
        package: Finding(package, 0, LintRule.DOES_NOT_LOAD, notice)
        for package, notice in home.skipped_policies().items()
    }
    for (section, key), notice in discovery.importer_notices(partial(lookup, home.settings)).items():
        findings[f"[{section}] {key}"] = Finding(source_of(section, key), 0, LintRule.DOES_NOT_LOAD, notice)
    if home.settings.core.has_xcom_backend:
        failure = asyncio.run(client.check_xcom_backend(home.store, home.settings))
        if failure:
            path, line = source_of("core", "xcom_backend"), 0
            if failure.frames:
                path, line = failure.frames[0].path, failure.frames[0].line
            message = f"{failure.message.rstrip('.')}. {failure.fix}".strip()
            findings["[core] xcom_backend"] = Finding(path, line, LintRule.DOES_NOT_LOAD, message, is_error=True)
    return [
        {"file": name, "loads": False, "dags": [], "findings": [_finding_row(finding)], "output": ""}
        for name, finding in findings.items()
    ]


def _check_file(
    home: Home, file: DagFile, file_dags: list[Dag], linter: CrossDagLinter, ignored: Collection[str]
) -> output.Row:
    findings = set(file.findings).union(*map(linter.of_dag, file_dags))
    findings = {finding for finding in findings if not is_silenced(linecache.getline(finding.path, finding.line))}
    if error := file.error:
        path, line = (error.frames[0].path, error.frames[0].line) if error.frames else (file.path, 1)
        duplicate = (path, line, LintRule.MISSING_IMPORT)  # The import error already reports this.
        findings = {finding for finding in findings if (finding.path, finding.line, finding.rule) != duplicate}
        findings.add(Finding(path, line, LintRule.DOES_NOT_LOAD, str(error), is_error=True))
    dag_rows = []
    for dag in file_dags:
        if dag.pause_reason:
            message = f"DAG {dag.dag_id!r} would start paused: {dag.pause_reason}."
            findings.add(Finding(dag.path, dag.spec.line, LintRule.UNCLEAR_DIALECT, message))
        try:
            upcoming = home.upcoming_intervals(dag, NEXT_RUNS_SHOWN)
        except WindwardError as failure:
            upcoming = []
            findings.add(Finding(dag.path, dag.spec.line, LintRule.DOES_NOT_LOAD, str(failure), is_error=True))
        dag_rows.append(_dag_row(dag, upcoming))
    finding_rows = [_finding_row(finding) for finding in sorted(findings) if finding.rule not in ignored]
    return {"file": file.path, "loads": not error, "dags": dag_rows, "findings": finding_rows}


def _dag_row(dag: Dag, upcoming: list[Interval]) -> output.Row:
    return {
        "dag_id": dag.dag_id,
        "dialect": dag.spec.dialect.value,
        "dialect_reason": dag.dialect_reason,
        "schedule": formatting.schedule(dag.spec.timing),
        "next_runs": [{"logical_date": interval.start, "run_after": interval.due} for interval in upcoming],
    }


def _finding_row(finding: Finding) -> output.Row:
    return {
        "file": finding.path,
        "line": finding.line,
        "severity": "error" if finding.is_error else "warning",
        "kind": finding.rule,
        "message": finding.message,
    }


def _print_report(rows: list[output.Row], file_count: int, severities: list[str]) -> None:
    for row in rows:
        status = ("loads", "green") if row["loads"] else ("does not load", "red")
        output.print_line((_relative(row["file"]), "bold"), " ", status)
        for dag in row["dags"]:
            dialect = f"read as Airflow {dag['dialect']}: {dag['dialect_reason']}"
            output.print_line(f"  {dag['dag_id']}: {dag['schedule']}; {dialect}")
            if dates := [f"{run['logical_date']:%Y-%m-%d %H:%M}" for run in dag["next_runs"]]:
                output.print_line((f"    next runs, by logical date in UTC: {', '.join(dates)}", "dim"))
        for finding in row["findings"]:
            line_number = f":{finding['line']}" if finding["line"] else ""
            location = f"  {_relative(finding['file'])}{line_number}: "
            severity = (finding["severity"], "red" if finding["severity"] == "error" else "yellow")
            message = " ".join(finding["message"].split())[:2000]
            output.print_line(location, severity, f": {message} ", (f"[{finding['kind']}]", "dim"))
        if row["output"]:
            output.print_line("  It made no DAG. Its output was:")
            for line in row["output"].splitlines():
                output.print_line(f"    {line}")
    counts = {"file": file_count, "DAG": sum(len(row["dags"]) for row in rows)}
    counts |= {name: severities.count(name) for name in ("error", "warning")}
    output.print_line("\n" + ", ".join(formatting.pluralize(number, noun) for noun, number in counts.items()) + ".")


def _relative(path: str) -> str:
    return path.removeprefix(os.path.join(os.getcwd(), ""))
