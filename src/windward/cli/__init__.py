"""The `windward` command: parse, call a command or a query, print."""

import contextlib
import gc
import importlib
import os
import select
import signal
import sys
from collections.abc import Iterator
from typing import Any

import click

from windward.model.errors import WindwardError
from windward.model.version import VERSION

#: The module that defines each command, as `command`. It is imported only when needed, so that start-up is fast.
_COMMANDS = {
    "standalone": "windward.cli.commands.standalone",
    "check": "windward.cli.commands.check",
    "providers": "windward.cli.commands.providers",
    "server": "windward.cli.commands.server",
    "celery": "windward.cli.commands.celery",
    "kubernetes": "windward.cli.commands.kubernetes",
    "why": "windward.cli.commands.why",
    "dags": "windward.cli.commands.dags",
    "tasks": "windward.cli.commands.tasks",
    "backfill": "windward.cli.commands.backfill",
    "assets": "windward.cli.commands.assets",
    "variables": "windward.cli.commands.variables",
    "connections": "windward.cli.commands.connections",
    "pools": "windward.cli.commands.pools",
    "users": "windward.cli.commands.users",
    "roles": "windward.cli.commands.roles",
    "tokens": "windward.cli.commands.tokens",
    "audit": "windward.cli.commands.audit",
    "state-store": "windward.cli.commands.state_store",
    "config": "windward.cli.commands.config",
    "db": "windward.cli.commands.db",
    "import-airflow": "windward.cli.commands.import_airflow",
}


@contextlib.contextmanager
def _quiet_if_output_is_closed() -> Iterator[None]:
    """Exit as SIGPIPE would make other programs, once the reader of the output has gone, as `head` does."""
    try:
        try:
            yield
        finally:
            sys.stdout.flush()  # Python would do it at exit, and print the error.
    except* BrokenPipeError:
        streams = select.poll()
        for descriptor in (1, 2):
            streams.register(descriptor, select.POLLOUT)
        closed = [descriptor for descriptor, events in streams.poll(0) if events & (select.POLLERR | select.POLLHUP)]
        if not closed:  # It was another pipe, or a socket.
            raise
        for descriptor in closed:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        sys.exit(128 + signal.SIGPIPE)


class _Commands(click.Group):
    def make_context(self, *arguments: Any, **options: Any) -> click.Context:
        with _quiet_if_output_is_closed():  # It prints for --help and --version.
            return super().make_context(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        with _quiet_if_output_is_closed():
            return super().invoke(ctx)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_COMMANDS, *self.commands]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return self.commands.get(cmd_name)
        # Imports make no garbage, and looking for it would take a fifth of a short command's time.
        gc.disable()
        command: click.Command = importlib.import_module(_COMMANDS[cmd_name]).command
        gc.freeze()
        gc.enable()
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(VERSION, message="%(version)s", help="Print Windward's version.")
def windward() -> None:
    """Run Airflow 2 and Airflow 3 DAG files. Start with `windward standalone FOLDER`."""


@windward.command()
def version() -> None:
    """Print Windward's version."""
    print(VERSION)


def main(arguments: list[str] | None = None) -> None:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # It was closed from the start, as by `>&-`.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        getattr(sys, name).reconfigure(errors="backslashreplace")
    try:
        for word in sys.argv[1:] if arguments is None else arguments:
            if any("\ud800" <= each <= "\udfff" for each in word):  # Not quoted, since it may be a password.
                raise WindwardError("An argument is not UTF-8. Set the terminal to UTF-8, or convert it with iconv.")
        windward(arguments, prog_name="windward")
    except WindwardError as error:
        sys.exit(f"Error: {error}")


def main_for(dag_id: str, path: str) -> None:
    """`dag.cli()`: the same verbs, with the DAG and its file filled in."""
    verb, rest = sys.argv[1:3], sys.argv[3:]
    name = " ".join(verb)
    of_folder = name in ("dags list", "dags list-import-errors")
    of_dag = name.startswith(("dags ", "tasks ")) and not of_folder and not verb[1].startswith("-")
    reads_file = of_folder or name in ("dags test", "tasks test", "tasks list")
    main([*verb, *[dag_id] * of_dag, *rest, *["--subdir", os.path.abspath(path)] * reads_file])
