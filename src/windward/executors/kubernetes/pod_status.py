"""Reads what a pod's status means for its launch."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from windward.executors.kubernetes.manifests import BASE_URL_ANNOTATION, EPOCH_ANNOTATION
from windward.protocol.pods import BASE, Manifest

_MAX_WORDS = 500
#: Why a container waits, when waiting alone is unlikely to help.
_STUCK = ("Err", "ImagePullBackOff", "Invalid", "Error", "CrashLoopBackOff", "RegistryUnavailable")


class Stage(Enum):
    WAITING = auto()
    STUCK = auto()
    RUNNING = auto()
    #: It is being evicted, preempted or deleted, or has been.
    REMOVED = auto()
    OUT_OF_MEMORY = auto()
    FAILED = auto()
    EXITED = auto()


@dataclass(frozen=True)
class Sighting:
    name: str
    #: Of the scheduler that made it.
    epoch: int
    stage: Stage
    #: The cluster's own, as far as it has any.
    words: str
    #: Its kubelet has said that the task's container has ended. Nothing else proves that.
    is_dead: bool
    #: None of its containers runs or will run, as far as the cluster knows.
    is_idle: bool
    is_terminating: bool
    #: The `[api] base_url` of the server that made it. None if the pod does not say.
    base_url: str | None


def sighting_of(pod: Manifest) -> Sighting:
    metadata, status = pod["metadata"], pod.get("status") or {}
    states = {each["name"]: each.get("state") or {} for each in status.get("containerStatuses") or ()}
    ended = states.get(BASE, {}).get("terminated") or {}
    is_over = status.get("phase") in ("Succeeded", "Failed")
    stage, words = _stage(pod, status, states.get(BASE, {}))
    annotations = metadata.get("annotations") or {}
    epoch = annotations.get(EPOCH_ANNOTATION, "")
    return Sighting(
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


def _stage(pod: Manifest, status: Manifest, base: Manifest) -> tuple[Stage, str]:
    conditions = {each["type"]: each for each in status.get("conditions") or ()}
    ended, disruption = base.get("terminated"), conditions.get("DisruptionTarget", {})
    if ended and ended.get("reason") == "OOMKilled":
        container: Manifest = next((each for each in pod["spec"]["containers"] if each["name"] == BASE), {})
        limit = container.get("resources", {}).get("limits", {}).get("memory")
        return Stage.OUT_OF_MEMORY, f"its limit is {limit}" if limit else "it has no limit, so its node had no more"
    if ended and ended.get("exitCode") == 0:
        return Stage.EXITED, "exit status 0"
    if status.get("reason") == "Evicted":
        return Stage.REMOVED, _said(status)
    is_terminating = "deletionTimestamp" in pod["metadata"]
    if disruption.get("status") == "True" and (is_terminating or status.get("phase") == "Failed"):
        return Stage.REMOVED, _said(disruption)
    if is_terminating:
        return Stage.REMOVED, "Deleted"
    if ended and not status.get("reason"):
        return Stage.FAILED, _exit(ended)
    helpers = [each for each in status.get("initContainerStatuses") or () if each.get("state")]
    if status.get("phase") in ("Failed", "Succeeded"):
        for each in helpers:
            if each["state"].get("terminated", {}).get("exitCode"):
                return Stage.FAILED, f"init container {each['name']}: {_exit(each['state']['terminated'])}"
        return Stage.FAILED, _said(status) or status["phase"]
    if status.get("phase") == "Unknown" or "NodeLost" in status.get("reason", ""):
        return Stage.WAITING, f"its node {pod['spec'].get('nodeName')} does not answer"
    if "running" in base:
        return Stage.RUNNING, "Running, but it has not asked for its task yet"
    for each in (*helpers, *(status.get("containerStatuses") or ())):
        waiting = (each.get("state") or {}).get("waiting", {})
        if any(word in waiting.get("reason", "") for word in _STUCK):
            return Stage.STUCK, _said(waiting)
    if (scheduled := conditions.get("PodScheduled", {})).get("status") == "False":
        return Stage.WAITING, _said(scheduled)
    return Stage.WAITING, _said(base.get("waiting", {})) or "Pending"


def _exit(ended: Manifest) -> str:
    return ": ".join(filter(None, (f"exit status {ended.get('exitCode')}", _tail(ended.get("message")))))


def _said(about: Manifest) -> str:
    return ": ".join(filter(None, (about.get("reason"), " ".join(about.get("message", "").split())[:_MAX_WORDS])))


def _tail(text: Any) -> str:
    """Of a log, where the cause comes last."""
    return " ".join(str(text or "").split())[-_MAX_WORDS:]
