"""Loads the DAG folder for a command that finds no server running."""

import asyncio
import contextlib
from collections.abc import Callable
from datetime import UTC, datetime
from itertools import islice
from pathlib import PurePath
from typing import Any

from windward.engine import planning
from windward.model.errors import WindwardError
from windward.model.records import Dag
from windward.model.schedules import Custom, Interval
from windward.model.states import RunType
from windward.protocol.commands import Write
from windward.protocol.jobs import Code, Consult, Consulted, CountDue, DueRuns
from windward.protocol.reports import Report
from windward.protocol.requests import Query, Reply, SetVariable
from windward.scheduler import client
from windward.scheduler.folder import Folder
from windward.scheduler.messages import FileGone, FileLoaded
from windward.scheduler.reading import plans, queries
from windward.scheduler.reading.answers import answer
from windward.settings import Settings
from windward.store.database import Store
from windward.supervisor.supervisor import Supervisor


def refresh(store: Store, settings: Settings, dag_id: str | None = None, only: str | None = None) -> None:
    """Bring the store up to date with the folder, or with as little of it as it takes to find one DAG.

    No file is run unless it is `only`, or below it.
    """
    news = asyncio.run(load(store, settings, dag_id, only))
    # If a server has come up meanwhile, it is doing the same.
    client.apply_if_no_server(store, settings, news)


async def load(store: Store, settings: Settings, dag_id: str | None, only: str | None) -> list[FileLoaded | FileGone]:
    news: list[FileLoaded | FileGone] = []

    async def collect(message: FileLoaded | FileGone) -> None:
        news.append(message)

    def allowed(path: str) -> bool:
        return only is None or PurePath(path).is_relative_to(only)

    def found() -> bool:
        loads = (each.loaded for each in news if isinstance(each, FileLoaded))
        return any(dag.dag_id == dag_id and not dag.borrowed for loaded in loads for dag in loaded.dags)

    supervisor = Supervisor(settings, Link(store, settings), owner="a command")
    with store.read() as tx:
        stored, likely = queries.stored_files(tx), _likely_to_hold(dag_id, queries.path_of(tx, dag_id or ""))
    try:
        async with asyncio.TaskGroup() as group:
            folder = Folder(supervisor, group, collect, stored)
            await folder.scan(only=lambda path: allowed(path) and likely(path))
            await folder.settle(until=found)
            for path in [] if found() else [path for path in folder.files if allowed(path) and not likely(path)]:
                folder.load(path)
            await folder.settle(until=found)
            folder.close()
    except* WindwardError as errors:
        raise errors.exceptions[0] from None
    finally:
        supervisor.parents.close()
    return news


def _likely_to_hold(dag_id: str | None, last_path: str | None) -> Callable[[str], bool]:
    def likely(path: str) -> bool:
        if dag_id is None or last_path:
            return dag_id is None or path == last_path
        try:
            with open(path, "rb") as file:
                return dag_id.encode(errors="replace") in file.read()
        except OSError:
            return False

    return likely


class Link:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._settings = store, settings

    async def ask(self, message: Query | Write | Report) -> Reply:
        if isinstance(message, Query):
            return answer(self._store, message)
        assert isinstance(message, SetVariable), "a file that is only being loaded has no launch"
        try:
            return Reply.of(client.send(self._store, self._settings, message))
        except WindwardError as error:
            return Reply(error=str(error))

    def tell(self, report: Report) -> None:
        raise AssertionError("a file that is only being loaded has no launch")


def ask_timetable(store: Store, settings: Settings, dag: Dag, start: datetime, end: datetime) -> list[Interval]:
    """The runs of a user's own timetable in a range."""
    return _consult(store, settings, dag, last=None, span=(start, end)).span


def due_runs(store: Store, settings: Settings, dag: Dag, wanted: CountDue) -> DueRuns:
    """Return the runs that a custom timetable has due."""
    return _consult(store, settings, dag, last=dag.last_interval, due=wanted).due or DueRuns()


def coming_intervals(store: Store, settings: Settings, dag: Dag, count: int) -> list[Interval]:
    if isinstance(dag.spec.timing.schedule, Custom) and planning.allows(dag, RunType.SCHEDULED):
        return _consult(store, settings, dag, last=dag.last_interval, ahead=count).ahead
    return list(islice(plans.coming_intervals(dag, datetime.now(UTC)), count))


def _consult(store: Store, settings: Settings, dag: Dag, **about: Any) -> Consulted:
    """With a runner of the caller's own."""
    question = Consult(code=Code(path=dag.path), dag_id=dag.dag_id, dialect=dag.spec.dialect, **about)

    async def ask() -> Consulted:
        supervisor = Supervisor(settings, Link(store, settings), owner="a command")
        with contextlib.closing(supervisor.parents):
            return await supervisor.consult(question)

    if error := (answered := asyncio.run(ask())).error:
        raise WindwardError(f"The timetable of DAG {dag.dag_id!r} fails. {error.location}: {error}")
    return answered
