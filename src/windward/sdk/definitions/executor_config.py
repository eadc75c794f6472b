"""Turns a task's `executor_config` into plain data. It knows the Kubernetes client's objects without importing it."""

import enum
import os
from collections.abc import Mapping
from datetime import date
from typing import Any

from windward.model.errors import suggestion
from windward.protocol.pods import BASE_CONTAINER, OVERRIDE_KEY, TEMPLATE_KEY, Manifest, pod_problem

_OLD = "KubernetesExecutor"
EXECUTOR_CONFIG_KEYS = (OVERRIDE_KEY, TEMPLATE_KEY, _OLD)

#: Fields whose own keys are the user's words, and keep their spelling.
_FREE_FORM = {
    "annotations",
    "labels",
    "limits",
    "matchLabels",
    "nodeSelector",
    "options",
    "overhead",
    "requests",
    "volumeAttributes",
}
_CAPITALS = {"api", "fqdn", "id", "io", "ip", "ipc", "pid"}

#: Where each key of the old form goes.
_OLD_PLACES = {
    **{key: f"metadata.{key}" for key in ("namespace", "labels", "annotations")},
    **{
        key: f"spec.{key}"
        for key in (
            "affinity",
            "dns_policy",
            "host_network",
            "image_pull_secrets",
            "init_containers",
            "node_selector",
            "priority_class_name",
            "security_context",
            "service_account_name",
            "tolerations",
            "volumes",
        )
    },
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
    """Raises ValueError. A relative template is looked for in `folder`."""
    if not isinstance(given, Mapping):
        raise ValueError(f"it is a {type(given).__name__}. Give a dict, as in {{'{OVERRIDE_KEY}': V1Pod(...)}}.")
    override, old, config = given.get(OVERRIDE_KEY), given.get(_OLD), dict[str, Any]()
    if override and old:
        raise ValueError(f"it has both {OVERRIDE_KEY} and {_OLD}. Move the second into the first.")
    if override or old:
        config[OVERRIDE_KEY] = _plain(override or _from_old_form(old))
        if problem := pod_problem(config[OVERRIDE_KEY]):
            raise ValueError(f"{OVERRIDE_KEY if override else _OLD} does not describe a pod. {problem}.")
    if template := given.get(TEMPLATE_KEY):
        config[TEMPLATE_KEY] = os.path.abspath(os.path.join(folder, os.path.expanduser(str(template))))
        if not os.path.isfile(config[TEMPLATE_KEY]):
            raise ValueError(f"there is no file {config[TEMPLATE_KEY]}, which is its {TEMPLATE_KEY}.")
    return config


def _from_old_form(old: object) -> Manifest:
    if not isinstance(old, Mapping):
        raise ValueError(f"{_OLD} is a {type(old).__name__}. Give a dict, or use {OVERRIDE_KEY}.")
    base: Manifest = {"name": BASE_CONTAINER}
    pod: Manifest = {"base": base, "spec": {"containers": [base]}}
    for key, value in sorted(old.items(), key=lambda item: item[0] != "resources"):
        if key not in _OLD_PLACES:
            raise ValueError(f"{_OLD} has no key {key!r}. {suggestion(str(key), _OLD_PLACES, f'Use {OVERRIDE_KEY}.')}")
        if key == "envs" and isinstance(value, Mapping):
            value = [{"name": name, "value": text} for name, text in value.items()]
        elif key == "image_pull_secrets" and isinstance(value, str):
            value = [{"name": name.strip()} for name in value.split(",")]
        elif key == "resources" and not isinstance(value := _plain(value), dict):
            raise ValueError(f"resources of {_OLD} must be a dict with requests and limits.")
        *path, last = _OLD_PLACES[key].split(".", 3)
        place = pod
        for part in path:
            place = place.setdefault(part, {})
        place[last] = value
    del pod["base"]
    return pod


def _plain(value: Any, *, free_form: bool = False) -> Any:
    """As a manifest spells it. A dict may have those names, or the client's, as `V1Pod.to_dict()` gives them."""
    if names := getattr(type(value), "attribute_map", None):
        value = {field: getattr(value, attribute) for attribute, field in names.items()}
    if isinstance(value, Mapping):
        named = {str(key) if free_form else _camel(str(key)): each for key, each in value.items() if each is not None}
        return {key: _plain(each, free_form=key in _FREE_FORM) for key, each in named.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, enum.Enum):
        return _plain(value.value)
    if isinstance(value, date | os.PathLike):
        return value.isoformat() if isinstance(value, date) else os.fspath(value)
    if isinstance(value, str | int | float):
        return str.__str__(value) if isinstance(value, str) else value
    raise ValueError(f"a pod cannot hold a value of type {type(value).__name__}. Give plain data, or V1 objects.")


def _camel(name: str) -> str:
    first, *rest = name.lstrip("_").split("_")
    return first + "".join(word.upper() if word in _CAPITALS else word.capitalize() for word in rest)
