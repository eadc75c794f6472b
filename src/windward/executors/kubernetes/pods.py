"""Build a launch's pod manifest, watch the pods, and work out what each pod's status means for its launch."""

import asyncio
import logging
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import yaml

from windward.async_utils import call_in_loop
from windward.executors import ExecutorReport
from windward.executors.kubernetes.cluster import Cluster, ClusterError
from windward.model.errors import WindwardError
from windward.model.ids import digest
from windward.model.reasons import Failure
from windward.model.records import UNMAPPED
from windward.protocol.pods import BASE_CONTAINER, OVERRIDE_KEY, TEMPLATE_KEY, TOKEN_VARIABLE, Manifest, pod_problem
from windward.protocol.reports import Finished, Interrupted, NotStarted, Outcome
from windward.protocol.worker_api import Offer
from windward.settings import Settings

log = logging.getLogger(__name__)
INSTALLATION_LABEL, EPOCH_ANNOTATION = "windward/installation", "windward/epoch"
BASE_URL_ANNOTATION = "windward/base-url"
URL_VARIABLE = "WINDWARD__API__BASE_URL"
_MAX_NAME = 63
RELIST_SECONDS = 1.0
_MORE_MEMORY = "Raise the memory limit in its executor_config, or in the pod template."
_NO_START = "Its image needs windward[kubernetes] in the server's version, and access to [api] base_url."
_MAX_DETAIL = 500
#: Parts of a container's waiting reason that show that waiting is unlikely to help.
_STUCK = ("Err", "ImagePullBackOff", "Invalid", "Error", "CrashLoopBackOff", "RegistryUnavailable")

#: An override appends to these lists. If a key field is given, an entry with the same key is replaced instead.
_MERGED_LISTS = {
    "env": "name",
    "envFrom": None,
    "initContainers": "name",
    "ports": None,
    "volumeDevices": "devicePath",
    "volumeMounts": "mountPath",
    "volumes": "name",
}


def pod_name(offer: Offer) -> str:
    """Return the name of a launch's pod. It is always the same, so the cluster rejects a second pod for the launch."""
    words = re.findall("[a-z0-9]+", f"{offer.dag_id[:22]} {offer.task_id[-22:]}".lower())
    return f"{'-'.join(words)[:45].rstrip('-') or 'task'}-{digest(offer.id)[:16]}"


def label_for(text: str) -> str:
    """Return the text as a valid label value. If it has to be changed, a hash keeps it unique."""
    safe = re.sub("[^A-Za-z0-9_.-]", "", text).strip("_.-")
    if safe == text and len(text) <= _MAX_NAME:
        return text
    return f"{safe[: _MAX_NAME - 11]}-{digest(text)[:10]}".lstrip("-")


def pod_for(offer: Offer, settings: Settings, installation: str, epoch: int) -> Manifest:
    """Return the manifest of a launch's pod. The template is read each time, so a change needs no restart."""
    options, override = settings.kubernetes_executor, offer.config.get(OVERRIDE_KEY, {})
    if (namespace := override.get("metadata", {}).get("namespace", options.namespace)) != options.namespace:
        raise WindwardError(
            f"Its executor_config asks for namespace {namespace}, but every pod goes to {options.namespace}, "
            "which is [kubernetes_executor] namespace."
        )
    template = _template(offer.config.get(TEMPLATE_KEY) or options.pod_template_file)
    defaults = _base_container(
        # The pod's status then has the end of a failed container's log, so we need no permission to read logs.
        terminationMessagePolicy="FallbackToLogsOnError",
        env=[{"name": URL_VARIABLE, "value": settings.base_url}],
    )
    # In `args`, so that the image's entry point or the template's command can still wrap it.
    launch = _base_container(
        args=["windward", "kubernetes", "run-task", offer.id], env=[{"name": TOKEN_VARIABLE, "value": offer.token}]
    )
    launch["metadata"] = _metadata(offer, installation, epoch)
    launch["metadata"]["annotations"][BASE_URL_ANNOTATION] = settings.base_url
    pod = defaults
    for part in (template, _base_container(**_image(settings)), override, launch):
        pod = _merged(pod, part)
    spec = pod["spec"]
    if not spec["containers"][0].get("image"):
        raise WindwardError(
            "No image is set for task pods. Set [kubernetes_executor] worker_container_repository, "
            "or name one in the pod_template_file."
        )
    if not (spec.get("serviceAccountName") or spec.get("serviceAccount")):
        spec.setdefault("automountServiceAccountToken", False)
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": pod["metadata"] | {"name": pod_name(offer), "namespace": options.namespace},
        "spec": spec | {"restartPolicy": "Never"},
    }


def with_required_parts(changed: Manifest, original: Manifest) -> Manifest:
    """Return a pod that `pod_mutation_hook` has changed, with the parts of the original that its launch needs."""
    metadata, base = original["metadata"], original["spec"]["containers"][0]
    namespace = changed.get("metadata", {}).get("namespace", metadata["namespace"])
    if namespace != metadata["namespace"]:
        raise WindwardError(
            f"The cluster policy pod_mutation_hook asks for namespace {namespace}, but every pod goes to "
            f"{metadata['namespace']}, which is [kubernetes_executor] namespace."
        )
    containers = {container.get("name"): container for container in changed.get("spec", {}).get("containers", [])}
    if BASE_CONTAINER not in containers:
        raise WindwardError(
            f"The cluster policy pod_mutation_hook has removed or renamed the container {BASE_CONTAINER!r}, "
            "which runs the task. Keep it."
        )
    names = {variable["name"] for variable in containers[BASE_CONTAINER].get("env", [])}
    needed = {URL_VARIABLE, TOKEN_VARIABLE} - names
    required = _base_container(env=[variable for variable in base["env"] if variable["name"] in needed])
    required["metadata"] = {
        "name": metadata["name"],
        "namespace": namespace,
        "labels": {INSTALLATION_LABEL: metadata["labels"][INSTALLATION_LABEL]},
        "annotations": {key: metadata["annotations"][key] for key in (EPOCH_ANNOTATION, BASE_URL_ANNOTATION)},
    }
    required["spec"]["restartPolicy"] = "Never"
    return original | _merged(changed, required)


def _template(path: str | None) -> Manifest:
    if not path:
        return {}
    try:
        manifest: Manifest = _without_nulls(msgspec.to_builtins(yaml.safe_load(Path(path).expanduser().read_bytes())))
        problem = pod_problem(manifest)
    except OSError as error:
        problem = error.strerror
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = "It is not one YAML document" + (f": see line {mark.line + 1}" if mark else "")
    if problem:
        raise WindwardError(f"The pod template {path} cannot be used. {problem}.")
    return manifest


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _image(settings: Settings) -> dict[str, str]:
    options = settings.kubernetes_executor
    repository, tag = options.worker_container_repository, options.worker_container_tag
    if tag and not repository:
        raise WindwardError("[kubernetes_executor] has a worker_container_tag, but no worker_container_repository.")
    if not repository:
        return {}
    return {"image": f"{repository}:{tag}" if tag else repository}


def _metadata(offer: Offer, installation: str, epoch: int) -> Manifest:
    ids = {"dag_id": offer.dag_id, "task_id": offer.task_id, "run_id": offer.run_id}
    ids["try_number"] = str(offer.try_number)
    if offer.map_index != UNMAPPED:
        ids["map_index"] = str(offer.map_index)
    return {
        "labels": {key: label_for(text) for key, text in ids.items()} | {INSTALLATION_LABEL: installation},
        "annotations": ids | {EPOCH_ANNOTATION: str(epoch)},
    }


def _base_container(**base: object) -> Manifest:
    """Return a partial manifest that sets these fields of the task's container."""
    return {"spec": {"containers": [{"name": BASE_CONTAINER, **base}]}}


def _merged(under: Manifest, over: Manifest) -> Manifest:
    """Merge one manifest over another. The base container is the first in `under`, and in the result."""
    below, above = under.get("metadata", {}), over.get("metadata", {})
    metadata = below | above | {key: below.get(key, {}) | above.get(key, {}) for key in ("labels", "annotations")}
    containers = {container["name"]: container for container in under["spec"]["containers"]}
    given = over.get("spec", {}).get("containers", [])
    has_base = any(container.get("name") == BASE_CONTAINER for container in given)
    for index, container in enumerate(given):
        name = container.get("name", "")
        name = BASE_CONTAINER if index == 0 and not has_base and name not in containers else name
        containers[name] = _overlaid(containers.get(name, {}), container) | {"name": name}
    spec = _overlaid(under["spec"], over.get("spec", {})) | {"containers": list(containers.values())}
    return {"metadata": metadata, "spec": spec}


def _overlaid(under: Manifest, over: Manifest) -> Manifest:
    """Merge two pod specs or containers.

    Fields outside `_MERGED_LISTS` are replaced whole, since a task's limits could contradict the template's requests.
    """
    merged = under | {key: value for key, value in over.items() if value not in ("", [], {})}
    for key, field in _MERGED_LISTS.items():
        if entries := [*under.get(key, []), *over.get(key, [])]:
            merged[key] = list({entry.get(field) or repr(entry): entry for entry in entries}.values())
    return merged


class PodStage(Enum):
    """How far a pod has got, as it matters to its launch."""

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
    """What is known about one pod."""

    name: str
    #: The epoch of the leader that created it.
    epoch: int
    stage: PodStage
    #: The cluster's own explanation of the stage, if it gives one.
    detail: str
    #: True if the kubelet reports that the task's container has ended, which is the only proof of that.
    is_dead: bool
    #: None of its containers runs or will run, as far as the cluster knows.
    is_idle: bool
    is_terminating: bool
    #: The `[api] base_url` of the server that made it. None if the pod does not say.
    base_url: str | None


def pod_status_from(pod: Manifest) -> PodStatus:
    """Return the status of a pod as the Kubernetes API describes it."""
    metadata, status = pod["metadata"], pod.get("status") or {}
    states = {container["name"]: container.get("state") or {} for container in status.get("containerStatuses") or ()}
    ended = states.get(BASE_CONTAINER, {}).get("terminated") or {}
    is_over = status.get("phase") in ("Succeeded", "Failed")
    stage, detail = _stage(pod, status, states.get(BASE_CONTAINER, {}))
    annotations = metadata.get("annotations") or {}
    epoch = annotations.get(EPOCH_ANNOTATION, "")
    return PodStatus(
        name=metadata["name"],
        epoch=int(epoch) if epoch.isdecimal() else 0,
        stage=stage,
        detail=detail,
        is_dead=(bool(ended) and ended.get("reason") != "ContainerStatusUnknown")
        or (is_over and status.get("reason") == "Evicted"),
        is_idle=is_over or (bool(ended) and all("terminated" in state for state in states.values())),
        is_terminating="deletionTimestamp" in metadata,
        base_url=annotations.get(BASE_URL_ANNOTATION),
    )


def _stage(pod: Manifest, status: Manifest, base: Manifest) -> tuple[PodStage, str]:
    """Return the pod's stage, and the cluster's explanation of it."""
    conditions = {condition["type"]: condition for condition in status.get("conditions") or ()}
    ended, disruption = base.get("terminated"), conditions.get("DisruptionTarget", {})
    if ended and ended.get("reason") == "OOMKilled":
        containers = {container["name"]: container for container in pod["spec"]["containers"]}
        limit = containers.get(BASE_CONTAINER, {}).get("resources", {}).get("limits", {}).get("memory")
        return PodStage.OUT_OF_MEMORY, f"its limit is {limit}" if limit else "no limit is set, so its node ran out"
    if ended and ended.get("exitCode") == 0:
        return PodStage.EXITED, "exit status 0"
    if status.get("reason") == "Evicted":
        return PodStage.REMOVED, _reason_and_message(status)
    is_terminating = "deletionTimestamp" in pod["metadata"]
    if disruption.get("status") == "True" and (is_terminating or status.get("phase") == "Failed"):
        return PodStage.REMOVED, _reason_and_message(disruption)
    if is_terminating:
        return PodStage.REMOVED, "Deleted"
    if ended and not status.get("reason"):
        return PodStage.FAILED, _exit_detail(ended)
    init_containers = [container for container in status.get("initContainerStatuses") or () if container.get("state")]
    if status.get("phase") in ("Failed", "Succeeded"):
        for container in init_containers:
            if container["state"].get("terminated", {}).get("exitCode"):
                detail = _exit_detail(container["state"]["terminated"])
                return PodStage.FAILED, f"init container {container['name']}: {detail}"
        return PodStage.FAILED, _reason_and_message(status) or status["phase"]
    if status.get("phase") == "Unknown" or "NodeLost" in status.get("reason", ""):
        return PodStage.WAITING, f"its node {pod['spec'].get('nodeName')} does not answer"
    if "running" in base:
        return PodStage.RUNNING, "Running, but it has not claimed its task yet"
    for container in (*init_containers, *(status.get("containerStatuses") or ())):
        waiting = (container.get("state") or {}).get("waiting", {})
        if any(word in waiting.get("reason", "") for word in _STUCK):
            return PodStage.STUCK, _reason_and_message(waiting)
    scheduled = conditions.get("PodScheduled", {})
    if scheduled.get("status") == "False":
        return PodStage.WAITING, _reason_and_message(scheduled)
    return PodStage.WAITING, _reason_and_message(base.get("waiting", {})) or "Pending"


def _exit_detail(ended: Manifest) -> str:
    log_end = " ".join(str(ended.get("message") or "").split())[-_MAX_DETAIL:]  # The cause is usually at the end.
    return ": ".join(filter(None, (f"exit status {ended.get('exitCode')}", log_end)))


def _reason_and_message(status: Manifest) -> str:
    return ": ".join(filter(None, (status.get("reason"), " ".join(status.get("message", "").split())[:_MAX_DETAIL])))


def failed_report(launch: str, failure: Failure) -> Finished:
    """Return a report that fails the launch's attempt."""
    return Finished(launch=launch, outcome=Outcome.FAILED, failure=failure)


def report_for_unclaimed(launch: str, pod: PodStatus) -> NotStarted | Interrupted | Finished | None:
    """Return the report for a launch whose pod ended before claiming it, or None if the pod may still claim it."""
    match pod.stage:
        case PodStage.REMOVED:
            return Interrupted(launch, f"its pod {pod.name} was removed ({pod.detail})", planned=True)
        case PodStage.OUT_OF_MEMORY:
            return _out_of_memory(launch, pod)
        case PodStage.FAILED | PodStage.EXITED:
            fix = _NO_START if pod.is_dead else ""
            message = f"its pod {pod.name} ended without claiming its task ({pod.detail}). {fix}"
            return NotStarted(launch, Failure("PodFailed", message.removesuffix(". ")))
    return None


def reports_for_claimed(launch: str, pod: PodStatus) -> list[ExecutorReport]:
    """Return the reports for a claimed launch whose pod has died. A pod that may be alive is left to its lease."""
    # A pod that exited with status 0 has sent its result, or is a duplicate that found the launch already claimed.
    if not pod.is_dead or pod.stage is PodStage.EXITED:
        return []
    fate = "was removed" if pod.stage is PodStage.REMOVED else "died"
    lost = Interrupted(launch, f"its pod {pod.name} {fate} ({pod.detail})")
    # After an OOM kill, `lost` matters only if the task already had a result and its callbacks were interrupted.
    return [_out_of_memory(launch, pod), lost] if pod.stage is PodStage.OUT_OF_MEMORY else [lost]


def _out_of_memory(launch: str, pod: PodStatus) -> Finished:
    failure = Failure("OutOfMemory", f"its pod {pod.name} was killed: {pod.detail}", fix=_MORE_MEMORY)
    return failed_report(launch, failure)


class PodInformer:
    """Keeps the status of an installation's pods up to date from a thread. Its attributes change only in the loop."""

    def __init__(self, cluster: Cluster, installation: str, on_change: Callable[[PodStatus], None]) -> None:
        """Set up the informer. `on_change` is called for each pod that is listed, changed or deleted."""
        self.pods: dict[str, PodStatus] = {}
        #: When the last listing began, on the monotonic clock. An older pod that is not in `pods` is gone.
        self.listed_at: float | None = None
        self.error: str | None = None
        self._cluster, self._selector, self._on_change = cluster, f"{INSTALLATION_LABEL}={installation}", on_change
        self._loop, self._stopping = asyncio.get_running_loop(), threading.Event()

    def open(self) -> None:
        """Start listing and watching the pods."""
        threading.Thread(target=self._keep_watching, name="pods", daemon=True).start()

    def close(self) -> None:
        self._stopping.set()

    def _keep_watching(self) -> None:
        while not self._stopping.is_set():
            began, version = time.monotonic(), ""
            try:
                pods, version = self._cluster.list_pods(self._selector, pod_status_from)
                self._call_in_loop(partial(self._on_listed, pods, began))
                for pod, is_gone in self._cluster.watch_pods(self._selector, version):
                    if self._stopping.is_set():
                        return
                    self._call_in_loop(partial(self._on_changed, pod_status_from(pod), is_gone))
            except Exception as error:
                if not isinstance(error, ClusterError):
                    log.exception("A pod's status cannot be read.")
                if not version:  # A broken watch is no problem as long as listing works.
                    self._call_in_loop(partial(self._set_error, str(error)))
            self._stopping.wait(began + RELIST_SECONDS - time.monotonic())

    def _on_listed(self, pods: list[PodStatus], began: float) -> None:
        self.pods, self.listed_at = {pod.name: pod for pod in pods}, began
        self._set_error(None)
        for pod in pods:
            self._on_change(pod)

    def _on_changed(self, pod: PodStatus, is_gone: bool) -> None:
        if is_gone:
            self.pods.pop(pod.name, None)
        else:
            self.pods[pod.name] = pod
        self._on_change(pod)

    def _set_error(self, error: str | None) -> None:
        if error and not self.error:
            log.error("The cluster at %s cannot be used: %s", self._cluster.url, error)
        elif self.error and not error:
            log.info("The cluster is reachable again.")
        self.error = error

    def _call_in_loop(self, call: Callable[[], None]) -> None:
        call_in_loop(self._loop, lambda: None if self._stopping.is_set() else call())
