"""Pod manifests as plain data: the names that DAG files, the executor and a pod share, and `executor_config`.

Nothing here imports the Kubernetes client.
"""

import enum
import os
from collections.abc import Mapping
from datetime import date
from typing import Any

import msgspec
from msgspec import Struct

from windward.model.errors import suggestion

#: The keys of a spec's `executor_config`: part of a pod's manifest, and an absolute path on the server.
OVERRIDE_KEY, TEMPLATE_KEY = "pod_override", "pod_template_file"
#: The container that runs the task.
BASE_CONTAINER = "base"
TOKEN_VARIABLE = "WINDWARD_LAUNCH_TOKEN"

Manifest = dict[str, Any]

_LEGACY_KEY = "KubernetesExecutor"
EXECUTOR_CONFIG_KEYS = (OVERRIDE_KEY, TEMPLATE_KEY, _LEGACY_KEY)

#: Fields whose keys the user chooses, so they are not converted to camel case.
_FREE_FORM = {
    *("annotations", "labels", "matchLabels", "nodeSelector"),
    *("limits", "requests", "overhead", "options", "volumeAttributes"),
}
_ACRONYMS = {"api", "fqdn", "id", "io", "ip", "ipc", "pid"}

#: The path in a pod for each key of the legacy `{"KubernetesExecutor": {...}}` form. `base` is the task's container.
_LEGACY_PATHS = {
    **{key: f"metadata.{key}" for key in ("namespace", "labels", "annotations")},
    **{key: f"spec.{key}" for key in ("affinity", "dns_policy", "host_network", "image_pull_secrets")},
    **{key: f"spec.{key}" for key in ("init_containers", "node_selector", "priority_class_name")},
    **{key: f"spec.{key}" for key in ("security_context", "service_account_name", "tolerations", "volumes")},
    "node_selectors": "spec.node_selector",
    "dnspolicy": "spec.dns_policy",
    "hostnetwork": "spec.host_network",
    "schedulername": "spec.scheduler_name",
    **{key: f"base.{key}" for key in ("image", "image_pull_policy", "ports", "resources", "volume_mounts")},
    "cmds": "base.command",
    "envs": "base.env",
    **{
        f"{bound}_{resource}": f"base.resources.{bound}s.{resource.replace('_', '-')}"
        for bound in ("request", "limit")
        for resource in ("cpu", "memory", "ephemeral_storage")
    },
    "limit_gpu": "base.resources.limits.nvidia.com/gpu",
}


class _Named(Struct):
    name: str


class _Variable(_Named):
    value: str = ""


class _Mount(_Named, rename="camel"):
    mount_path: str


class _Container(Struct, rename="camel"):
    name: str = ""
    image: str = ""
    command: list[str] = []
    env: list[_Variable] = []
    env_from: list[Manifest] = []
    ports: list[Manifest] = []
    volume_mounts: list[_Mount] = []
    volume_devices: list[Manifest] = []
    resources: dict[str, Any] = {}


class _Spec(Struct, rename="camel"):
    containers: list[_Container] = []
    init_containers: list[_Container] = []
    volumes: list[_Named] = []
    node_selector: dict[str, str] = {}


class _Metadata(Struct):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _Pod(Struct, rename="camel", forbid_unknown_fields=True):
    api_version: str = ""
    kind: str = "Pod"
    metadata: _Metadata | None = None
    spec: _Spec | None = None
    status: Any = None


def pod_problem(manifest: object) -> str | None:
    """Return what is wrong with a pod manifest, or None. Only the parts that Windward merges are checked."""
    try:
        kind = msgspec.convert(manifest, _Pod).kind
    except msgspec.ValidationError as error:
        return str(error).replace("`$.", "`")
    return None if kind == "Pod" else f"It is a {kind}, and must be a Pod"


def serialize_executor_config(given: object, folder: str) -> dict[str, Any]:
    """Return `executor_config` as plain data, or raise ValueError. A relative template path starts at `folder`."""
    if not isinstance(given, Mapping):
        raise ValueError(f"it is a {type(given).__name__}. Give a dict, as in {{'{OVERRIDE_KEY}': V1Pod(...)}}.")
    override, legacy = given.get(OVERRIDE_KEY), given.get(_LEGACY_KEY)
    config: dict[str, Any] = {}
    if override and legacy:
        raise ValueError(f"it has both {OVERRIDE_KEY} and {_LEGACY_KEY}. Move the second into the first.")
    if override or legacy:
        config[OVERRIDE_KEY] = _to_manifest(override or _from_legacy(legacy))
        if problem := pod_problem(config[OVERRIDE_KEY]):
            raise ValueError(f"{OVERRIDE_KEY if override else _LEGACY_KEY} does not describe a pod. {problem}.")
    if template := given.get(TEMPLATE_KEY):
        config[TEMPLATE_KEY] = os.path.abspath(os.path.join(folder, os.path.expanduser(str(template))))
        if not os.path.isfile(config[TEMPLATE_KEY]):
            raise ValueError(f"there is no file {config[TEMPLATE_KEY]}, which is its {TEMPLATE_KEY}.")
    return config


def _from_legacy(legacy: object) -> Manifest:
    if not isinstance(legacy, Mapping):
        raise ValueError(f"{_LEGACY_KEY} is a {type(legacy).__name__}. Give a dict, or use {OVERRIDE_KEY}.")
    base: Manifest = {"name": BASE_CONTAINER}
    pod: Manifest = {"base": base, "spec": {"containers": [base]}}
    for key, value in sorted(legacy.items(), key=lambda item: item[0] != "resources"):
        if key not in _LEGACY_PATHS:
            fix = suggestion(str(key), _LEGACY_PATHS, f"Use {OVERRIDE_KEY}.")
            raise ValueError(f"{_LEGACY_KEY} has no key {key!r}. {fix}")
        if key == "envs" and isinstance(value, Mapping):
            value = [{"name": name, "value": text} for name, text in value.items()]
        elif key == "image_pull_secrets" and isinstance(value, str):
            value = [{"name": name.strip()} for name in value.split(",")]
        elif key == "resources":
            value = _to_manifest(value)
            if not isinstance(value, dict):
                raise ValueError(f"resources of {_LEGACY_KEY} must be a dict with requests and limits.")
        *path, last = _LEGACY_PATHS[key].split(".", 3)
        parent = pod
        for part in path:
            parent = parent.setdefault(part, {})
        parent[last] = value
    del pod["base"]
    return pod


def _to_manifest(value: Any, *, free_form: bool = False) -> Any:
    """Convert client objects and dicts to a manifest. A dict's keys may be in camel case or in snake case."""
    if names := getattr(type(value), "attribute_map", None):
        value = {field: getattr(value, attribute) for attribute, field in names.items()}
    if isinstance(value, Mapping):
        named = {
            str(key) if free_form else _camel_case(str(key)): item for key, item in value.items() if item is not None
        }
        return {key: _to_manifest(item, free_form=key in _FREE_FORM) for key, item in named.items()}
    if isinstance(value, list | tuple):
        return [_to_manifest(item) for item in value]
    if isinstance(value, enum.Enum):
        return _to_manifest(value.value)
    if isinstance(value, date | os.PathLike):
        return value.isoformat() if isinstance(value, date) else os.fspath(value)
    if isinstance(value, str | int | float):
        return str.__str__(value) if isinstance(value, str) else value
    raise ValueError(f"a pod cannot hold a value of type {type(value).__name__}. Give plain data, or V1 objects.")


def _camel_case(name: str) -> str:
    first, *rest = name.lstrip("_").split("_")
    return first + "".join(word.upper() if word in _ACRONYMS else word.capitalize() for word in rest)
