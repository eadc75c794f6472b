"""Reads `[core] executor`, and picks a task's."""

from functools import cache

from windward.model.errors import WindwardError, suggestion
from windward.model.fleet import ExecutorName

#: The kind of import error of a DAG that names an executor which is not configured.
UNKNOWN_EXECUTOR = "UnknownExecutorException"

_LOCAL, _CELERY, _KUBERNETES = ExecutorName
#: Airflow 2's pairs send the tasks of this queue to Kubernetes.
_QUEUE_FOR_PODS = "kubernetes"
_MEANINGS = {
    **{str(name): [name] for name in ExecutorName},
    "SequentialExecutor": [_LOCAL],
    "CeleryKubernetesExecutor": [_CELERY, _KUBERNETES],
    "LocalKubernetesExecutor": [_LOCAL, _KUBERNETES],
}


class Executors:
    def __init__(self, setting: str) -> None:
        self.names: list[ExecutorName] = []
        self._spellings: dict[str, ExecutorName] = {}
        self._by_queue = False
        for entry in setting.split(","):
            alias, _, path = entry.strip().rpartition(":")
            if not (meant := _MEANINGS.get(_last_part(path))):
                fix = suggestion(path, list(_MEANINGS), f"Use {', '.join(ExecutorName)}, or several with commas.")
                raise WindwardError(f"[core] executor has {entry.strip()!r}, which is not an executor. {fix}")
            self.names += [name for name in meant if name not in self.names]
            self._spellings |= {str(name): name for name in meant} | ({alias: meant[0]} if alias else {})
            self._by_queue |= len(meant) > 1

    def named(self, given: str) -> ExecutorName | None:
        return self._spellings.get(_last_part(given))

    def of_task(self, executor: str | None, queue: str) -> ExecutorName:
        """Return a task's executor. Only a test meets one that is not configured, and counts it as not given."""
        default = _KUBERNETES if self._by_queue and queue == _QUEUE_FOR_PODS else self.names[0]
        return (self.named(executor) if executor else None) or default


executors_in = cache(Executors)


def _last_part(path: str) -> str:
    return path.rpartition(".")[2]
