"""Load the executors that the settings name. Their libraries are optional, and slow to import."""

import importlib.util
from collections.abc import Callable

from windward.executors.base import Executor, ExecutorListener
from windward.model.errors import WindwardError
from windward.model.nodes import ExecutorName
from windward.settings import Settings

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
