"""The one command that runs everything on one machine."""

import asyncio
import contextlib
import os
import resource
import signal
from datetime import UTC, datetime
from ipaddress import ip_address
from pathlib import Path

import click
from msgspec.structs import replace

from windward.cli import options
from windward.cli.narration import Narrator
from windward.model.errors import WindwardError
from windward.scheduler.accounts import Registry
from windward.scheduler.client import local_user
from windward.scheduler.lease import server_lease
from windward.scheduler.server import Server
from windward.settings import Settings, load_settings
from windward.store.database import Store
from windward.web import hosting
from windward.web.site import Site


@click.command("standalone", cls=options.Verb)
@click.argument("folder", type=options.PATH, required=False)
@click.option("-p", "--port", type=click.IntRange(0, 65535), help="By default, 8080.")
def command(folder: Path | None, port: int | None) -> None:
    """Schedule and run the DAGs of a folder, until it is stopped. Later commands remember the folder."""
    settings = _settings_for(folder)
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(Store.open(settings))
        stack.enter_context(server_lease(settings.home, f"for {settings.dags_folder}"))
        listener = stack.enter_context(hosting.listen(settings.api.host, settings.api.port if port is None else port))
        settings = replace(settings, api=replace(settings.api, port=listener.getsockname()[1]))
        if folder:
            settings.folder_note.write_bytes(os.fsencode(settings.dags_folder))
        elif not settings.core.dags_folder:
            settings.dags_folder.mkdir(exist_ok=True)
        _allow_many_files()
        with store.write() as tx:
            registry = Registry(tx, local_user(), datetime.now(UTC))
            password = registry.create_first_admin()
            # Where others can reach the port, the output tends to go to a log that others can read.
            is_private = ip_address(listener.getsockname()[0]).is_loopback and not settings.api.base_url
            link = registry.link_for_first_admin() if is_private else None
        narrator = Narrator(settings, store, password, link)
        server = Server(settings, store, narrator.tell)
        stack.enter_context(hosting.serving(listener, Site(settings, store, server)))
        asyncio.run(_run(server, narrator))


def _settings_for(folder: Path | None) -> Settings:
    settings = load_settings(dags_folder=folder and Path(os.path.abspath(folder.expanduser())))
    if settings.dags_folder.is_file():
        raise WindwardError(f"{settings.dags_folder} is a file. Give its folder, or try it with `windward dags test`.")
    if settings.core.dags_folder and not settings.dags_folder.is_dir():
        raise WindwardError(f"The DAG folder {settings.dags_folder} does not exist. Create it, or give another.")
    return settings


async def _run(server: Server, narrator: Narrator) -> None:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()

    def on_signal() -> None:
        if not stop.is_set():
            narrator.stopping()
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # Under nohup, a hang-up is not meant to stop it.
            loop.add_signal_handler(number, on_signal)
    try:
        await server.run(stop, narrator.introduce)
    except* WindwardError as errors:
        first: BaseException = errors
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        raise first from None


def _allow_many_files() -> None:
    """Each running task holds three descriptors, and macOS starts with room for 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(8192, hard) if hard > 0 else 8192), hard))
