"""Runs launches on this machine, under the server's own supervisor."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from windward.protocol.jobs import Stop, Work
from windward.supervisor.supervisor import Supervisor
from windward.supervisor.watch import Watch

#: At a stop, tasks get this long to finish, and then this long to clean up. Service managers allow about 10 s.
FINISH_SECONDS = 3
CLEAN_UP_SECONDS = 5


class Watches:
    """The launches that one process sees through."""

    def __init__(self, group: asyncio.TaskGroup) -> None:
        self._group = group
        self._watches: dict[str, tuple[Watch, asyncio.Task[None]]] = {}

    def stop(self, order: Stop) -> None:
        if order.launch in self._watches:
            self._watches[order.launch][0].stop(order.why)

    async def shut_down(self, why: str = "the server was stopped", *, planned: bool = True) -> None:
        """Return when every launch has made its last report."""
        if tasks := [task for _, task in self._watches.values()]:
            await asyncio.wait(tasks, timeout=FINISH_SECONDS)
            for watch, _ in list(self._watches.values()):
                watch.stop(why, CLEAN_UP_SECONDS, planned=planned)
            await asyncio.wait(tasks)

    def _begin(self, launch: str, watch: Watch, run: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._group.create_task(run)
        self._watches[launch] = watch, task
        task.add_done_callback(lambda _: self._watches.pop(launch))
        return task


class LocalExecutor(Watches):
    """For a database with one server, whose launches need no lease: they end with it."""

    def __init__(self, supervisor: Supervisor, group: asyncio.TaskGroup) -> None:
        super().__init__(group)
        self._supervisor = supervisor

    def launch(self, job: Work) -> None:
        watch = Watch(self._supervisor, job)
        self._begin(job.id, watch, watch.run())
