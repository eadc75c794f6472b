"""Starts a server in this process, for `standalone` and `server`."""

import asyncio
import contextlib
import os
from datetime import UTC, datetime
from ipaddress import ip_address
from pathlib import Path

from msgspec.structs import replace

from windward.auth import UserManager
from windward.cli import signals
from windward.cli.server_console import ServerConsole
from windward.client import local_user
from windward.dag_processor.processor import DagProcessor
from windward.model.errors import WindwardError
from windward.scheduler.scheduler import tune_garbage_collector
from windward.server.leader_lock import hold_leader_lock
from windward.server.server import OnReady, Server
from windward.settings import Settings, load_settings
from windward.store.db import database
from windward.store.db.backends import backend_from_settings
from windward.store.db.database import Store
from windward.web.core.context import AppState
from windward.web.server import listen, serve_in_thread


def serve(folder: Path | None, port: int | None, *, alone: bool) -> None:
    """`alone`, it prints a link that logs the local admin in."""
    settings = _settings_for(folder)
    with contextlib.ExitStack() as stack:
        backend_from_settings(settings).check_disk_is_local()
        store = stack.enter_context(Store.open(settings))
        stack.enter_context(hold_leader_lock(store, f"for {settings.dags_folder}"))
        listener = stack.enter_context(listen(settings.api.host, settings.api.port if port is None else port))
        settings = replace(settings, api=replace(settings.api, port=listener.getsockname()[1]))
        if alone and store.backend.is_shared:
            settings = settings.with_local_storage()
        if folder:
            settings.dags_folder_pointer.write_bytes(os.fsencode(settings.dags_folder))
        elif not settings.core.dags_folder:
            settings.dags_folder.mkdir(exist_ok=True)
        signals.allow_many_files()
        tune_garbage_collector()
        narrator = ServerConsole(settings, store)
        server = Server(settings, store, narrator.tell)
        database.write_database_pointer(settings, store.backend)
        # Where others can reach the port, the output tends to go to a log that others can read.
        is_private = alone and ip_address(listener.getsockname()[0]).is_loopback and not settings.api.base_url

        def on_ready(loaded: DagProcessor | None) -> None:
            with store.write() as tx:  # Not before, since a start that fails would never show the password.
                registry = UserManager(tx, local_user(), datetime.now(UTC))
                narrator.first_password = registry.create_first_admin()
                narrator.link = registry.link_for_first_admin() if is_private else None
            narrator.introduce(loaded)

        stack.enter_context(serve_in_thread(listener, AppState(settings, store, server)))
        asyncio.run(_run(server, narrator, on_ready))


def _settings_for(folder: Path | None) -> Settings:
    settings = load_settings(dags_folder=folder and Path(os.path.abspath(folder.expanduser())))
    if settings.dags_folder.is_file():
        raise WindwardError(f"{settings.dags_folder} is a file. Give its folder, or try it with `windward dags test`.")
    if settings.core.dags_folder and not settings.dags_folder.is_dir():
        raise WindwardError(f"The DAG folder {settings.dags_folder} does not exist. Create it, or give another.")
    return settings


async def _run(server: Server, narrator: ServerConsole, on_ready: OnReady) -> None:
    stop = asyncio.Event()

    def on_signal() -> None:
        if not stop.is_set():
            narrator.stopping()
        stop.set()

    signals.on_stop(on_signal)
    await server.run(stop, on_ready)
