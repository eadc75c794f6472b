"""The `windward` command: parse, call a command or a query, print. Each verb imports what it needs when it runs."""

import os
import sys

import typer

from windward.cli import connections, dags, pools, standalone, tasks, variables
from windward.model.errors import WindwardError
from windward.model.version import VERSION

app = typer.Typer(
    help="Run Airflow 2 and Airflow 3 DAG files. Start with `windward standalone FOLDER`.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(standalone.standalone)
for group in (dags, tasks, variables, connections, pools):
    app.add_typer(group.app, name=group.__name__.rpartition(".")[2], help=group.__doc__, no_args_is_help=True)


@app.command()
def version() -> None:
    """Print Windward's version."""
    print(VERSION)


def main(arguments: list[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(arguments, prog_name="windward")
    except WindwardError as error:
        sys.exit(f"Error: {error}")


def main_for(dag_id: str, path: str) -> None:
    """`dag.cli()`: the same verbs, with the DAG and its file filled in."""
    group, verb, rest = sys.argv[1:2], sys.argv[2:3], sys.argv[3:]
    in_file = ["--subdir", os.path.abspath(path)] if verb in (["test"], ["list"]) else []
    main([*group, *verb, *([dag_id] if verb else []), *rest, *in_file])
