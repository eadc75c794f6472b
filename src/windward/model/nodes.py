"""Executor names, and nodes: the server and worker processes of an installation."""

from datetime import datetime
from enum import StrEnum

from msgspec import Struct


class ExecutorName(StrEnum):
    """The supported executors."""

    LOCAL = "LocalExecutor"
    CELERY = "CeleryExecutor"
    KUBERNETES = "KubernetesExecutor"


class NodeKind(StrEnum):
    """The kind of process that a node is."""

    SERVER = "server"
    WORKER = "worker"
    POD = "pod"
    LOCAL = "local"


class Node(Struct, frozen=True, kw_only=True):
    """A server, a local worker, a Celery worker or a task's Kubernetes pod."""

    #: A digest of the secret token that proves the node's ownership of its leases.
    id: str
    kind: NodeKind
    name: str
    started_at: datetime
    #: This and `dags_folder` are set for a server.
    url: str | None = None
    dags_folder: str | None = None
    #: This and the fields below are set for a worker.
    queues: list[str] = []
    slots: int = 0
    busy: int = 0
    draining: bool = False
