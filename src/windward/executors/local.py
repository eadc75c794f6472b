"""The local executor, which runs launches under the server's own supervisor."""

import asyncio

from windward.protocol.jobs import LaunchJob
from windward.worker.supervisor.supervisor import Supervisor
from windward.worker.supervisor.task_supervisor import RunningTasks, TaskSupervisor


class LocalExecutor(RunningTasks):
    """Runs launches on the server itself when no other server shares the database, so they need no lease."""

    def __init__(self, supervisor: Supervisor, group: asyncio.TaskGroup) -> None:
        super().__init__(group)
        self._supervisor = supervisor

    def launch(self, job: LaunchJob) -> None:
        """Start a task or a callback."""
        task = TaskSupervisor(self._supervisor, job)
        self._start(job.id, task, task.run())
