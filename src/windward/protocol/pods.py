"""Names and checks that DAG files, the Kubernetes executor and a task's pod share."""

from typing import Any

import msgspec
from msgspec import Struct

#: The keys of a spec's `executor_config`: part of a pod's manifest, and an absolute path on the server.
OVERRIDE_KEY, TEMPLATE_KEY = "pod_override", "pod_template_file"
#: The container that runs the task.
BASE_CONTAINER = "base"
TOKEN_VARIABLE = "WINDWARD_LAUNCH_TOKEN"

Manifest = dict[str, Any]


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
