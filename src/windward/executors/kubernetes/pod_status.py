"""Watch the pods of an installation, and work out what each pod's status means for its launch."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

from windward.executors.base import ExecutorReport
from windward.executors.kubernetes.cluster import Cluster, ClusterError
from windward.executors.kubernetes.manifests import BASE_URL_ANNOTATION, EPOCH_ANNOTATION, INSTALLATION_LABEL
from windward.model.reasons import Failure
from windward.protocol.pods import BASE_CONTAINER, Manifest
from windward.protocol.reports import Finished, Interrupted, NotStarted, Outcome

_MAX_WORDS = 500
#: Why a container waits, when waiting alone is unlikely to help.
_STUCK = ("Err", "ImagePullBackOff", "Invalid", "Error", "CrashLoopBackOff", "RegistryUnavailable")


class PodStage(Enum):
    WAITING = auto()
    STUCK = auto()
    RUNNING = auto()
    #: It is being evicted, preempted or deleted, or has been.
    REMOVED = auto()
    OUT_OF_MEMORY = auto()
    FAILED = auto()
    EXITED = auto()


@dataclass(frozen=True)
class PodStatus:
    name: str
    #: Of the scheduler that made it.
    epoch: int
    stage: PodStage
    #: The cluster's own, as far as it has any.
    words: str
    #: Its kubelet has said that the task's container has ended. Nothing else proves that.
    is_dead: bool
    #: None of its containers runs or will run, as far as the cluster knows.
    is_idle: bool
    is_terminating: bool
    #: The `[api] base_url` of the server that made it. None if the pod does not say.
    base_url: str | None


def pod_status_from(pod: Manifest) -> PodStatus:
    metadata, status = pod["metadata"], pod.get("status") or {}
    states = {each["name"]: each.get("state") or {} for each in status.get("containerStatuses") or ()}
    ended = states.get(BASE_CONTAINER, {}).get("terminated") or {}
    is_over = status.get("phase") in ("Succeeded", "Failed")
    stage, words = _stage(pod, status, states.get(BASE_CONTAINER, {}))
    annotations = metadata.get("annotations") or {}
    epoch = annotations.get(EPOCH_ANNOTATION, "")
    return PodStatus(
        name=metadata["name"],
        epoch=int(epoch) if epoch.isdecimal() else 0,
        stage=stage,
        words=words,
        is_dead=(bool(ended) and ended.get("reason") != "ContainerStatusUnknown")
        or (is_over and status.get("reason") == "Evicted"),
        is_idle=is_over or (bool(ended) and all("terminated" in each for each in states.values())),
        is_terminating="deletionTimestamp" in metadata,
        base_url=annotations.get(BASE_URL_ANNOTATION),
    )


def _stage(pod: Manifest, status: Manifest, base: Manifest) -> tuple[PodStage, str]:
    conditions = {each["type"]: each for each in status.get("conditions") or ()}
    ended, disruption = base.get("terminated"), conditions.get("DisruptionTarget", {})
    if ended and ended.get("reason") == "OOMKilled":
        container: Manifest = next((each for each in pod["spec"]["containers"] if each["name"] == BASE_CONTAINER), {})
        limit = container.get("resources", {}).get("limits", {}).get("memory")
        return PodStage.OUT_OF_MEMORY, f"its limit is {limit}" if limit else "it has no limit, so its node had no more"
    if ended and ended.get("exitCode") == 0:
        return PodStage.EXITED, "exit status 0"
    if status.get("reason") == "Evicted":
        return PodStage.REMOVED, _said(status)
    is_terminating = "deletionTimestamp" in pod["metadata"]
    if disruption.get("status") == "True" and (is_terminating or status.get("phase") == "Failed"):
        return PodStage.REMOVED, _said(disruption)
    if is_terminating:
        return PodStage.REMOVED, "Deleted"
    if ended and not status.get("reason"):
        return PodStage.FAILED, _exit(ended)
    helpers = [each for each in status.get("initContainerStatuses") or () if each.get("state")]
    if status.get("phase") in ("Failed", "Succeeded"):
        for each in helpers:
            if each["state"].get("terminated", {}).get("exitCode"):
                return PodStage.FAILED, f"init container {each['name']}: {_exit(each['state']['terminated'])}"
        return PodStage.FAILED, _said(status) or status["phase"]
    if status.get("phase") == "Unknown" or "NodeLost" in status.get("reason", ""):
        return PodStage.WAITING, f"its node {pod['spec'].get('nodeName')} does not answer"
    if "running" in base:
        return PodStage.RUNNING, "Running, but it has not asked for its task yet"
    for each in (*helpers, *(status.get("containerStatuses") or ())):
        waiting = (each.get("state") or {}).get("waiting", {})
        if any(word in waiting.get("reason", "") for word in _STUCK):
            return PodStage.STUCK, _said(waiting)
    if (scheduled := conditions.get("PodScheduled", {})).get("status") == "False":
        return PodStage.WAITING, _said(scheduled)
    return PodStage.WAITING, _said(base.get("waiting", {})) or "Pending"


def _exit(ended: Manifest) -> str:
    return ": ".join(filter(None, (f"exit status {ended.get('exitCode')}", _tail(ended.get("message")))))


def _said(about: Manifest) -> str:
    return ": ".join(filter(None, (about.get("reason"), " ".join(about.get("message", "").split())[:_MAX_WORDS])))


def _tail(text: Any) -> str:
    """Of a log, where the cause comes last."""
    return " ".join(str(text or "").split())[-_MAX_WORDS:]


_MORE_MEMORY = "Give it more in its executor_config, or in the pod template."
_NO_START = "Its image needs windward[kubernetes] in the server's version, and a way to [api] base_url."


def failed_report(launch: str, failure: Failure) -> Finished:
    return Finished(launch=launch, outcome=Outcome.FAILED, failure=failure)


def report_for_unclaimed(launch: str, pod: PodStatus) -> NotStarted | Interrupted | Finished | None:
    """None if it may still ask for its task."""
    match pod.stage:
        case PodStage.REMOVED:
            return Interrupted(launch, f"its pod {pod.name} was removed ({pod.words})", planned=True)
        case PodStage.OUT_OF_MEMORY:
            return _out_of_memory(launch, pod)
        case PodStage.FAILED | PodStage.EXITED:
            fix = _NO_START if pod.is_dead else ""
            said = f"its pod {pod.name} ended without asking for its task ({pod.words}). {fix}"
            return NotStarted(launch, Failure("PodFailed", said.removesuffix(". ")))
    return None


def reports_for_claimed(launch: str, pod: PodStatus) -> list[ExecutorReport]:
    """Nothing while its process may live: if it does, it reports, and if not, its lease runs out."""
    # One that exited well has reported, or is a second pod of that name, which found the launch taken.
    if not pod.is_dead or pod.stage is PodStage.EXITED:
        return []
    lost = Interrupted(
        launch, f"its pod {pod.name} {'was removed' if pod.stage is PodStage.REMOVED else 'died'} ({pod.words})"
    )
    # The second has an effect only if the task had its result already, and its callbacks were cut off.
    return [_out_of_memory(launch, pod), lost] if pod.stage is PodStage.OUT_OF_MEMORY else [lost]


def _out_of_memory(launch: str, pod: PodStatus) -> Finished:
    return failed_report(
        launch, Failure("OutOfMemory", f"its pod {pod.name} was killed: {pod.words}", fix=_MORE_MEMORY)
    )


log = logging.getLogger(__name__)

RELIST_SECONDS = 1.0


class PodInformer:
    """Its attributes change only in the loop."""

    def __init__(self, cluster: Cluster, installation: str, on_change: Callable[[PodStatus], None]) -> None:
        """`on_change` is called for each pod of a listing too, and a last time for one that is gone."""
        self.pods: dict[str, PodStatus] = {}
        #: On the monotonic clock. A pod that was made before then, and is not in `pods`, is gone.
        self.listed_at: float | None = None
        self.trouble: str | None = None
        self._cluster, self._selector, self._on_change = cluster, f"{INSTALLATION_LABEL}={installation}", on_change
        self._loop, self._over = asyncio.get_running_loop(), threading.Event()

    def open(self) -> None:
        threading.Thread(target=self._keep_watching, name="pods", daemon=True).start()

    def close(self) -> None:
        self._over.set()

    def _keep_watching(self) -> None:
        while not self._over.is_set():
            began, version = time.monotonic(), ""
            try:
                pods, version = self._cluster.listing(self._selector, pod_status_from)
                self._soon(partial(self._listed, pods, began))
                for pod, is_gone in self._cluster.changes(self._selector, version):
                    if self._over.is_set():
                        return
                    self._soon(partial(self._changed, pod_status_from(pod), is_gone))
            except Exception as error:
                if not isinstance(error, ClusterError):
                    log.exception("A pod's status cannot be read.")
                if not version:  # A watch that breaks is no trouble, as long as listing works.
                    self._soon(partial(self._set_trouble, str(error)))
            self._over.wait(began + RELIST_SECONDS - time.monotonic())

    def _listed(self, pods: list[PodStatus], began: float) -> None:
        self.pods, self.listed_at = {each.name: each for each in pods}, began
        self._set_trouble(None)
        for each in pods:
            self._on_change(each)

    def _changed(self, pod: PodStatus, is_gone: bool) -> None:
        if is_gone:
            self.pods.pop(pod.name, None)
        else:
            self.pods[pod.name] = pod
        self._on_change(pod)

    def _set_trouble(self, trouble: str | None) -> None:
        if trouble and not self.trouble:
            log.error("The cluster at %s cannot be used: %s", self._cluster.url, trouble)
        elif self.trouble and not trouble:
            log.info("The cluster answers again.")
        self.trouble = trouble

    def _soon(self, call: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            self._loop.call_soon_threadsafe(lambda: None if self._over.is_set() else call())
