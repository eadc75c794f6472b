"""The processes that make up an installation, and the ways in which a task can get one."""

from datetime import datetime
from enum import StrEnum

from msgspec import Struct


class ExecutorName(StrEnum):
    LOCAL = "LocalExecutor"
    CELERY = "CeleryExecutor"
    KUBERNETES = "KubernetesExecutor"


class NodeKind(StrEnum):
    SERVER = "server"
    WORKER = "worker"
    POD = "pod"


class Node(Struct, frozen=True, kw_only=True):
    """A server, a Celery worker or a task's pod."""

    #: A digest of the secret with which it holds its leases.
    id: str
    kind: NodeKind
    name: str
    started_at: datetime
    #: A server's.
    url: str | None = None
    dags_folder: str | None = None
    #: A worker's.
    queues: list[str] = []
    slots: int = 0
    busy: int = 0
    draining: bool = False
