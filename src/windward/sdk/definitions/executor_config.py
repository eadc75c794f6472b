"""Convert a task's `executor_config` to plain data, without importing the Kubernetes client."""

import enum
import os
from collections.abc import Mapping
from datetime import date
from typing import Any

from windward.model.errors import suggestion
from windward.protocol.pods import BASE_CONTAINER, OVERRIDE_KEY, TEMPLATE_KEY, Manifest, pod_problem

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
