"""The `windward` command line: parse the arguments, send a scheduler command or run a query, and print the result."""

import contextlib
import gc
import os
import pkgutil
import select
import signal
import sys
from collections.abc import Iterator
from typing import Any

import click

from windward.model.errors import WindwardError
from windward.model.version import VERSION
from windward.packages import environment_checks

#: Where each command is defined, under `commands/`. Modules are imported on demand, so that start-up is fast.
_COMMANDS = {
    "standalone": "server:standalone",
    "check": "check:check",
    "install": "install:install",
    "providers": "providers:group",
    "server": "server:server",
    "celery": "worker:celery",
    "kubernetes": "worker:kubernetes",
    "plugins": "plugins:plugins",
    "why": "why:explain",
    "dags": "dags:group",
    "tasks": "tasks:group",
    "backfill": "backfill:group",
    "assets": "assets:group",
    "variables": "variables_connections_pools:variables",
    "connections": "variables_connections_pools:connections",
    "pools": "variables_connections_pools:pools",
    "users": "auth:users",
    "roles": "auth:roles",
    "tokens": "auth:tokens",
    "audit": "auth:audit",
    "state-store": "tasks:state_store",
    "config": "config:group",
    "db": "db:group",
    "import-airflow": "import_airflow:import_airflow",
}
#: The commands that run until they are stopped, and so must survive the installation of another version.
_LONG_RUNNING = (["standalone"], ["server"], ["celery", "worker"])


@contextlib.contextmanager
def _quiet_if_output_is_closed() -> Iterator[None]:
    """Exit quietly with the status of SIGPIPE if the reader of the output closes it, as `head` does."""
    try:
        try:
            yield
        finally:
            sys.stdout.flush()  # Otherwise Python flushes at exit, and prints the error.
    except* BrokenPipeError:
        streams = select.poll()
        for descriptor in (1, 2):
            streams.register(descriptor, select.POLLOUT)
        closed = [descriptor for descriptor, events in streams.poll(0) if events & (select.POLLERR | select.POLLHUP)]
        if not closed:  # The error came from another pipe or a socket.
            raise
        for descriptor in closed:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        sys.exit(128 + signal.SIGPIPE)


class _LazyGroup(click.Group):
    """The top-level group, which imports a command only when it is needed."""

    def make_context(self, *arguments: Any, **options: Any) -> click.Context:
        with _quiet_if_output_is_closed():  # --help and --version print from here.
            return super().make_context(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        with _quiet_if_output_is_closed():
            return super().invoke(ctx)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        is_long_running = any(args[: len(words)] == words for words in _LONG_RUNNING)
        if is_long_running and not ctx.resilient_parsing and set(args).isdisjoint(ctx.help_option_names):
            # Before the command is imported, so that its modules come from the copy.
            from windward.code_copy import keep_code
            from windward.settings import load_settings

            keep_code(load_settings().home)
        return super().resolve_command(ctx, args)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_COMMANDS, *self.commands]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return self.commands.get(cmd_name)
        # Garbage collection during imports finds nothing, and would take a fifth of a short command's time.
        gc.disable()
        command: click.Command = pkgutil.resolve_name(f"{__name__}.commands.{_COMMANDS[cmd_name]}")
        gc.freeze()
        gc.enable()
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(VERSION, message="%(version)s", help="Print Windward's version.")
def windward() -> None:
    """Run Airflow 2 and Airflow 3 DAG files. Start with `windward standalone FOLDER`."""


@windward.command()
def version() -> None:
    """Print Windward's version."""
    print(VERSION)


def main(arguments: list[str] | None = None) -> None:
    """Run the command line. A `WindwardError` is printed without a traceback."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # The stream was closed at start-up, as with `>&-`.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        getattr(sys, name).reconfigure(errors="backslashreplace")
    words = sys.argv[1:] if arguments is None else arguments
    try:
        if any("\ud800" <= char <= "\udfff" for char in "".join(words)):  # Not quoted, since it may be a password.
            raise WindwardError("An argument is not UTF-8. Set the terminal to UTF-8, or convert it with iconv.")
        if notice := environment_checks.before_command(words[0] if words else ""):
            print(f"Warning: {notice}", file=sys.stderr)
        windward(arguments, prog_name="windward")
    except WindwardError as error:
        sys.exit(f"Error: {error}")
    except Exception as error:
        if problem := environment_checks.unmet_requirements():
            sys.exit(f"Error: {problem}\nThe command failed with {type(error).__name__}: {error}")
        raise


def main_for(dag_id: str, path: str) -> None:
    """Run the command line for `dag.cli()`, with the DAG's id and file filled in."""
    words, rest = sys.argv[1:3], sys.argv[3:]
    name = " ".join(words)
    lists_folder = name in ("dags list", "dags list-import-errors")
    if name.startswith(("dags ", "tasks ")) and not lists_folder and not words[1].startswith("-"):
        words.append(dag_id)
    if lists_folder or name in ("dags test", "tasks test", "tasks list"):
        rest += ["--subdir", os.path.abspath(path)]
    main(words + rest)
