"""Executors, which get each launch to a process: on this machine, a Celery worker or a Kubernetes pod."""

import importlib.util
from collections.abc import Callable
from typing import Protocol

from windward.model.errors import WindwardError
from windward.model.nodes import ExecutorName
from windward.protocol.jobs import PodResult
from windward.protocol.pods import Manifest
from windward.protocol.reports import Finished, Interrupted, NotStarted, OfferDelayed, OfferRevoked
from windward.protocol.worker_api import Offer, WorkerHeartbeat
from windward.settings import Settings

#: `NotStarted`, `Interrupted` and `Finished` end any holder's lease, so send them only once the launch has no process.
ExecutorReport = OfferDelayed | OfferRevoked | NotStarted | Interrupted | Finished


class ExecutorListener(Protocol):
    """The leader, as an executor sees it."""

    #: The same for every server of one database.
    installation: str
    #: Increases with each new leader. The former leader may not know yet that it has been replaced.
    epoch: int

    def tell(self, report: ExecutorReport) -> None:
        """Pass a report about a launch to the scheduler."""

    def on_worker_heartbeat(self, heartbeat: WorkerHeartbeat) -> None:
        """Record a worker's heartbeat that came through the broker."""

    async def mutate_pod(self, manifest: Manifest, token: str) -> PodResult:
        """Have a runner call `pod_mutation_hook` on a pod's manifest, which holds this launch token."""


class Executor(Protocol):
    """Gets a worker to claim each launch. The worker then reports to the servers directly.

    An executor lives for as long as its server is the leader. It is called in the scheduler's loop, and must not block.
    """

    def offer(self, offer: Offer) -> None:
        """Offer a launch. This is called again when it is claimed, and whenever the scheduler reloads its state."""

    def release(self, launch: str) -> None:
        """Forget a launch whose lease has ended."""

    async def run(self) -> None:
        """Run the background loop, after existing launches are offered. Launches keep running if it is cancelled."""


ExecutorFactory = Callable[[ExecutorListener], Executor]


def require_extra(extra: str, *modules: str) -> None:
    """Raise unless the modules that one of Windward's extras installs are available."""
    for module in ("aiohttp", *modules):
        if not importlib.util.find_spec(module):
            raise WindwardError(f"This needs {module}. Install Windward with its extra: windward[{extra}].")


def load_executors(settings: Settings) -> dict[ExecutorName, ExecutorFactory]:
    """Return a factory for each remote executor in use. Raise if its extra, broker or cluster is unavailable."""
    factories: dict[ExecutorName, ExecutorFactory] = {}
    if ExecutorName.CELERY in settings.executors.names:
        require_extra("celery", "celery")
        from windward.executors.celery_executor import CeleryExecutor
        from windward.worker.celery_broker import Broker

        broker = Broker.checked(settings)
        factories[ExecutorName.CELERY] = lambda listener: CeleryExecutor(broker, listener)
    if ExecutorName.KUBERNETES in settings.executors.names:
        require_extra("kubernetes", "kubernetes")
        from windward.executors.kubernetes.executor import KubernetesExecutor, connect_to_cluster

        cluster = connect_to_cluster(settings)
        factories[ExecutorName.KUBERNETES] = lambda listener: KubernetesExecutor(settings, cluster, listener)
    return factories
