"""Code that an installation adds: provider packages, plugins and cluster policies."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import machinery, metadata
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from windward.model.dialects import Dialect
from windward.model.errors import WindwardError
from windward.model.nodes import ExecutorName
from windward.model.states import CALLBACK_FOR_STATE
from windward.sdk import parse_context, runtime
from windward.sdk.exceptions import AirflowClusterPolicySkipDag, AirflowClusterPolicyViolation
from windward.settings.schema import LOCAL_SETTINGS

if TYPE_CHECKING:
    from windward.sdk.definitions.dag import DAG


def import_string(dotted_path: str) -> Any:
    try:
        return pkgutil.resolve_name(":".join(dotted_path.rsplit(".", 1)))
    except (AttributeError, ValueError) as error:
        raise ImportError(f"{dotted_path!r} cannot be imported: {error}") from None


class Provider(NamedTuple):
    package: str
    version: str
    #: As its entry point gives it. Empty if that fails.
    data: Mapping[str, Any]
    problem: str = ""


@functools.cache
def installed_providers() -> list[Provider]:
    """Asking imports each one's top module, so nothing does before it has to."""
    return sorted(map(_asked, metadata.entry_points(group="apache_airflow_provider")), key=lambda each: each.package)


def provider_entries(section: str) -> Iterator[tuple[Provider, Any]]:
    return ((provider, each) for provider in installed_providers() for each in provider.data.get(section) or ())


def hook_paths() -> dict[str, str]:
    """By connection type."""
    return {each["connection-type"]: each["hook-class-name"] for _, each in provider_entries("connection-types")}


def decorator_paths() -> dict[str, str]:
    return {each["name"]: each["class-name"] for _, each in provider_entries("task-decorators")}


def provider_config_defaults(section: str) -> dict[str, str]:
    """Of the settings that providers bring."""
    options = (each.data.get("config", {}).get(section, {}).get("options", {}) for each in installed_providers())
    return {
        key: about["default"] for some in options for key, about in some.items() if about.get("default") is not None
    }


def provider_errors() -> list[str]:
    return [each.problem for each in installed_providers() if each.problem]


def _asked(entry: metadata.EntryPoint) -> Provider:
    package, version = (entry.dist.name, entry.dist.version) if entry.dist else (entry.module, "")
    try:
        return Provider(package, version, entry.load()())
    except Exception as error:
        return Provider(package, version, {}, f"The provider at {entry.module} cannot be loaded: {error!r}.")


NO_UI_PLUGINS = "Windward has no UI plugins. Serve the page from an app of your own"
NO_LISTENERS = "No user code runs in the server. Use callbacks, such as on_failure_callback in default_args"
_UNSUPPORTED_PLUGIN_PARTS = {
    **dict.fromkeys(
        ("admin_views", "appbuilder_views", "appbuilder_menu_items", "menu_links", "flask_blueprints"), NO_UI_PLUGINS
    ),
    **dict.fromkeys(("fastapi_apps", "fastapi_root_middlewares", "external_views", "react_apps"), NO_UI_PLUGINS),
    **dict.fromkeys(("operator_extra_links", "global_operator_extra_links"), "Put them on the operator's own class"),
    "listeners": NO_LISTENERS,
    "hook_lineage_readers": "Give each task assets as its inlets and outlets",
    "executors": "Use one of the built-in executors",
    "ti_deps": "Use a sensor or a trigger rule",
}


class AirflowPlugin:
    """A timetable, a priority strategy or a deadline reference needs no plugin here: importing it is enough."""

    name: str | None = None
    macros: Sequence[Any] = ()
    timetables: Sequence[type] = ()

    _all: ClassVar[list[type[AirflowPlugin]]] = []

    def __init_subclass__(cls) -> None:
        AirflowPlugin._all.append(cls)
        # Only the plugin's own file gets the error, so that DAGs can still use its macros.
        if (
            (reading := parse_context.current_parse())
            and not reading.target
            and reading.path == parse_context.importing_file()
        ):
            for part, instead in _UNSUPPORTED_PLUGIN_PARTS.items():
                if getattr(cls, part, None):
                    raise WindwardError(
                        f"Plugin {cls.name or cls.__name__!r} has {part}, which are not supported. {instead}."
                    )

    @classmethod
    def on_load(cls, *args: Any, **kwargs: Any) -> None:
        pass


def plugin_macros(name: str) -> SimpleNamespace | None:
    broken = _load_all()
    plugin = next((each for each in AirflowPlugin._all if each.name == name), None)
    if not plugin and broken:
        raise WindwardError(f"There is no macro or plugin {name!r}. These did not load: {'; '.join(broken)}")
    return SimpleNamespace(**{macro.__name__: macro for macro in plugin.macros}) if plugin else None


@functools.cache
def _load_all() -> list[str]:
    """Done when a template first asks, since most tasks need none. Returns what went wrong, which spares the rest."""
    broken: list[str] = []

    @contextlib.contextmanager
    def alone(what: object) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            broken.append(f"{what} ({type(error).__name__}: {error})")

    folder = runtime.settings().plugins_folder
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    for file in sorted(folder.rglob("*.py")):
        with alone(file):
            if b"AirflowPlugin" in file.read_bytes():
                parts = file.relative_to(folder).with_suffix("").parts
                importlib.import_module(".".join(parts).removesuffix(".__init__"))
    for entry in metadata.entry_points(group="airflow.plugins"):
        with alone(entry.name):
            entry.load()
    for plugin in AirflowPlugin._all:
        with alone(plugin.name):
            plugin.on_load()
    return broken


_RUN = ("dag_policy", "task_policy", "pod_mutation_hook", "get_airflow_context_vars")
#: These would have to run in the server, where no user code does.
_REFUSED = {
    "task_instance_mutation_hook": "Set the task's queue, pool or priority in task_policy",
    "get_dagbag_import_timeout": "Set [core] dagbag_import_timeout",
}
_NO_POD_HOOK = "With KubernetesExecutor, use a pod_template_file, or set executor_config in task_policy"

_in_force: dict[str, list[Callable[..., Any]]] = {}


def hookimpl(function: Any = None, **_: Any) -> Any:
    """A policy is known by its name, so this has nothing to mark."""
    return function or hookimpl


def load_policies(folders: Iterable[str]) -> None:
    """`folders` must be importable. Raises WindwardError for a policy that cannot be honoured."""
    entries, is_installed = find_installed_policies()
    holders = [each.load() for each in entries]
    if is_installed or any(os.path.isfile(os.path.join(each, f"{LOCAL_SETTINGS}.py")) for each in folders):
        holders.append(importlib.import_module(LOCAL_SETTINGS))
    _in_force.clear()
    for holder in holders:
        for name in (*_RUN, *_REFUSED):
            if callable(function := getattr(holder, name, None)) and name in getattr(holder, "__all__", [name]):
                _check(name, function)
                _in_force.setdefault(name, []).append(function)


@functools.cache
def find_installed_policies() -> tuple[list[metadata.EntryPoint], bool]:
    """Their entry points, and whether one has the local settings. A warm parent looks once for all its tasks."""
    return list(metadata.entry_points(group="airflow.policy")), bool(machinery.PathFinder.find_spec(LOCAL_SETTINGS))


def apply_policies(dag: DAG, dialect: Dialect) -> bool:
    """False if a policy leaves it out. One that objects to it leaves a `breach` on it."""
    if not _in_force or dag.policies_applied:
        return True
    dag.dialect, dag.policies_applied = dialect, True
    if dialect is Dialect.THREE:
        _as_in_airflow_3(dag)
    subject, place = f"DAG {dag.dag_id!r}", dag.defined_at
    try:
        _call("dag_policy", dag)
        for task in dag.tasks:
            subject, place = f"Task {task.task_id!r} of DAG {dag.dag_id!r}", task.defined_at
            _call("task_policy", task)
    except AirflowClusterPolicySkipDag:
        dag.policies_applied = False
        return False
    except Exception as error:
        dag.policy_violation = _explained(subject, error), place
    return True


def pod_mutation_hook(pod: Any) -> None:
    _call("pod_mutation_hook", pod)


def context_variables(context: Any) -> dict[str, str]:
    return {name: value for some in _call("get_airflow_context_vars", context) for name, value in (some or {}).items()}


def _call(name: str, subject: object) -> list[Any]:
    return [function(subject) for function in _in_force.get(name, ())]


def _explained(subject: str, error: Exception) -> str:
    if isinstance(error, AirflowClusterPolicyViolation):
        return f"{subject} breaks a cluster policy: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((each for each in frames if each.filename != __file__), frames[-1])
    return f"{subject} makes a cluster policy fail: {error!r} ({frame.filename}, line {frame.lineno})"


def _check(name: str, function: Callable[..., Any]) -> None:
    makes_pods = name == "pod_mutation_hook" and runtime.settings().executors.named(ExecutorName.KUBERNETES)
    if instead := _NO_POD_HOOK if makes_pods else _REFUSED.get(name):
        code = getattr(inspect.unwrap(function), "__code__", None)
        where = f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
        raise WindwardError(
            f"The cluster policy {name}{where} cannot run, since no user code runs in the server. "
            f"{instead}, and remove it."
        )


def _as_in_airflow_3(dag: DAG) -> None:
    """Its policies add to a set of tags, and to lists of callbacks."""
    vars(dag)["tags"] = set(dag.tags)
    for task in dag.tasks:
        for name in (f"on_{event}_callback" for event in ("execute", *CALLBACK_FOR_STATE.values())):
            given = getattr(task, name)
            setattr(task, name, [given] if callable(given) else list(given or ()))
