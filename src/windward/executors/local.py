"""Runs launches on this machine, under the server's own supervisor."""

import asyncio

from windward.protocol.jobs import LaunchJob
from windward.worker.supervisor.supervisor import Supervisor
from windward.worker.supervisor.task_supervisor import RunningTasks, TaskSupervisor


class LocalExecutor(RunningTasks):
    """For a database with one server, whose launches need no lease: they end with it."""

    def __init__(self, supervisor: Supervisor, group: asyncio.TaskGroup) -> None:
        super().__init__(group)
        self._supervisor = supervisor

    def launch(self, job: LaunchJob) -> None:
        watch = TaskSupervisor(self._supervisor, job)
        self._begin(job.id, watch, watch.run())
