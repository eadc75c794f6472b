"""Finds the executors that the settings name. Their libraries are extras, and slow to import."""

import importlib.util
from collections.abc import Callable

from windward.executors.base import Executor, Listener
from windward.model.errors import WindwardError
from windward.model.fleet import ExecutorName
from windward.settings import Settings

Maker = Callable[[Listener], Executor]


def need_extra(extra: str, *modules: str) -> None:
    for module in ("aiohttp", *modules):
        if not importlib.util.find_spec(module):
            raise WindwardError(f"This needs {module}. Install Windward with its extra: windward[{extra}].")


def checked_makers(settings: Settings) -> dict[ExecutorName, Maker]:
    """Raises for a missing extra, or a broker or a cluster that cannot be used."""
    makers: dict[ExecutorName, Maker] = {}
    if ExecutorName.CELERY in settings.executors.names:
        need_extra("celery", "celery")
        from windward.executors.celery.broker import Broker
        from windward.executors.celery.executor import CeleryExecutor

        broker = Broker.checked(settings)
        makers[ExecutorName.CELERY] = lambda listener: CeleryExecutor(broker, listener)
    if ExecutorName.KUBERNETES in settings.executors.names:
        need_extra("kubernetes", "kubernetes")
        from windward.executors.kubernetes.checks import checked_cluster
        from windward.executors.kubernetes.executor import KubernetesExecutor

        cluster = checked_cluster(settings)
        makers[ExecutorName.KUBERNETES] = lambda listener: KubernetesExecutor(settings, cluster, listener)
    return makers
