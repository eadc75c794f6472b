"""Build a launch's pod manifest from the template, the settings and its task's override."""

import re
from pathlib import Path
from typing import Any

import msgspec
import yaml

from windward.model.errors import WindwardError
from windward.model.ids import digest
from windward.model.records import UNMAPPED
from windward.protocol.pods import BASE_CONTAINER, OVERRIDE_KEY, TEMPLATE_KEY, TOKEN_VARIABLE, Manifest, pod_problem
from windward.protocol.worker_api import Offer
from windward.settings import Settings

INSTALLATION_LABEL, EPOCH_ANNOTATION = "windward/installation", "windward/epoch"
BASE_URL_ANNOTATION = "windward/base-url"
URL_VARIABLE = "WINDWARD__API__BASE_URL"
_MAX_NAME = 63

#: An override adds to these lists. Where a field is named, an entry with the same value of it is replaced.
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
        # The kubelet then hands us the end of a failed container's log, and we need no right to read logs.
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
            "No image is named for tasks' pods. Set [kubernetes_executor] worker_container_repository, "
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
