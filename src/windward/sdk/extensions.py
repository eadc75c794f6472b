"""Code that an installation adds: optional libraries, provider packages, plugins and cluster policies."""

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
from typing import Any, ClassVar, NamedTuple

from windward.model.dialects import Dialect
from windward.model.errors import WindwardError
from windward.model.nodes import ExecutorName
from windward.model.states import CALLBACK_FOR_STATE
from windward.sdk import exceptions, parse_context, runtime
from windward.settings.schema import LOCAL_SETTINGS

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

_SUPPORTED_POLICIES = ("dag_policy", "task_policy", "pod_mutation_hook", "get_airflow_context_vars")
#: Policies that would have to run in the server, which runs no user code, and what to do instead.
_UNSUPPORTED_POLICIES = {
    "task_instance_mutation_hook": "Set the task's queue, pool or priority in task_policy",
    "get_dagbag_import_timeout": "Set [core] dagbag_import_timeout",
}
_NO_POD_HOOK = "With KubernetesExecutor, use a pod_template_file, or set executor_config in task_policy"

_policies: dict[str, list[Callable[..., Any]]] = {}


def import_string(dotted_path: str) -> Any:
    """Import the object at a dotted path, such as `package.module.Class`."""
    try:
        return pkgutil.resolve_name(":".join(dotted_path.rsplit(".", 1)))
    except (AttributeError, ValueError) as error:
        raise ImportError(f"{dotted_path!r} cannot be imported: {error}") from None


class Provider(NamedTuple):
    """An installed provider package."""

    package: str
    version: str
    #: What its entry point returns. Empty if loading failed, and `problem` then says why.
    data: Mapping[str, Any]
    problem: str = ""


@functools.cache
def installed_providers() -> list[Provider]:
    """Return the installed providers, by name. This imports the top module of each, so call it only when needed."""
    entry_points = metadata.entry_points(group="apache_airflow_provider")
    return sorted(map(_load_provider, entry_points), key=lambda provider: provider.package)


def provider_entries(section: str) -> Iterator[tuple[Provider, Any]]:
    """Yield each entry that a provider declares in a section, such as "connection-types", with its provider."""
    return ((provider, entry) for provider in installed_providers() for entry in provider.data.get(section) or ())


def hook_paths() -> dict[str, str]:
    """Return the dotted path of the providers' hook for each connection type."""
    return {entry["connection-type"]: entry["hook-class-name"] for _, entry in provider_entries("connection-types")}


def decorator_paths() -> dict[str, str]:
    """Return the dotted path of each `@task.NAME` decorator that providers add, by name."""
    return {entry["name"]: entry["class-name"] for _, entry in provider_entries("task-decorators")}


def provider_config_defaults(section: str) -> dict[str, str]:
    """Return the default values of the settings that providers add to a section."""
    defaults: dict[str, str] = {}
    for provider in installed_providers():
        options = provider.data.get("config", {}).get(section, {}).get("options", {})
        defaults |= {key: option["default"] for key, option in options.items() if option.get("default") is not None}
    return defaults


def provider_errors() -> list[str]:
    """Return a message for each provider that failed to load."""
    return [provider.problem for provider in installed_providers() if provider.problem]


class AirflowPlugin:
    """The base of plugins, which add macros. Timetables, priority strategies and deadline references need none."""

    name: str | None = None
    macros: Sequence[Any] = ()
    timetables: Sequence[type] = ()

    _all: ClassVar[list[type["AirflowPlugin"]]] = []

    def __init_subclass__(cls) -> None:
        AirflowPlugin._all.append(cls)
        # Only the plugin's own file gets the error, so that DAGs can still use its macros.
        parse = parse_context.current_parse()
        if not parse or parse.target or parse.path != parse_context.importing_file():
            return
        for part, fix in _UNSUPPORTED_PLUGIN_PARTS.items():
            if getattr(cls, part, None):
                raise WindwardError(f"Plugin {cls.name or cls.__name__!r} has {part}, which are not supported. {fix}.")

    @classmethod
    def on_load(cls, *args: Any, **kwargs: Any) -> None:
        """Called once in a process, after all plugins have been imported."""


def plugin_macros(name: str) -> SimpleNamespace | None:
    """Return the macros of the plugin with this name, or None if there is no such plugin."""
    errors = _load_plugins()
    for plugin in AirflowPlugin._all:
        if plugin.name == name:
            return SimpleNamespace(**{macro.__name__: macro for macro in plugin.macros})
    if errors:
        raise WindwardError(f"There is no macro or plugin {name!r}. These did not load: {'; '.join(errors)}")
    return None


def hookimpl(function: Any = None, **_: Any) -> Any:
    """Mark a function as a policy. It does nothing, because policies are found by their names."""
    return function or hookimpl


def load_policies(folders: Iterable[str]) -> None:
    """Load the cluster policies of packages and of the local settings module. `folders` must be on `sys.path`."""
    entry_points, has_local_settings = find_installed_policies()
    modules = [entry_point.load() for entry_point in entry_points]
    if has_local_settings or any(os.path.isfile(os.path.join(folder, f"{LOCAL_SETTINGS}.py")) for folder in folders):
        modules.append(importlib.import_module(LOCAL_SETTINGS))
    _policies.clear()
    for module in modules:
        for name in (*_SUPPORTED_POLICIES, *_UNSUPPORTED_POLICIES):
            function = getattr(module, name, None)
            if callable(function) and name in getattr(module, "__all__", [name]):
                _check_supported(name, function)
                _policies.setdefault(name, []).append(function)


@functools.cache
def find_installed_policies() -> tuple[list[metadata.EntryPoint], bool]:
    """Return the policies' entry points, and whether an installed package has `airflow_local_settings`."""
    return list(metadata.entry_points(group="airflow.policy")), bool(machinery.PathFinder.find_spec(LOCAL_SETTINGS))


def apply_policies(dag: Any, dialect: Dialect) -> bool:
    """Run the cluster policies on a DAG and its tasks, and return False if one says to skip the DAG.

    An error from a policy is kept in `dag.policy_violation`, which serialization reports.
    """
    if not _policies or dag.policies_applied:
        return True
    dag.dialect, dag.policies_applied = dialect, True
    if dialect is Dialect.THREE:
        _use_airflow3_types(dag)
    subject, place = f"DAG {dag.dag_id!r}", dag.defined_at
    try:
        _call_policies("dag_policy", dag)
        for task in dag.tasks:
            subject, place = f"Task {task.task_id!r} of DAG {dag.dag_id!r}", task.defined_at
            _call_policies("task_policy", task)
    except exceptions.AirflowClusterPolicySkipDag:
        dag.policies_applied = False
        return False
    except Exception as error:
        dag.policy_violation = _policy_error_message(subject, error), place
    return True


def pod_mutation_hook(pod: Any) -> None:
    """Run the installation's pod policies on a pod. KubernetesPodOperator calls this."""
    _call_policies("pod_mutation_hook", pod)


def context_variables(context: Any) -> dict[str, str]:
    """Return the extra context variables that `get_airflow_context_vars` policies define."""
    variables: dict[str, str] = {}
    for result in _call_policies("get_airflow_context_vars", context):
        variables.update(result or {})
    return variables


def import_if_installed(name: str) -> Any:
    """Return a module, or None if it is not installed. One that is installed but broken raises its own error."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return None


def import_required(name: str, needed_by: str, package: str | None = None) -> Any:
    """Return a module, or raise an error that says how to install it for the feature `needed_by`."""
    if module := import_if_installed(name):
        return module
    raise exceptions.AirflowOptionalProviderFeatureException(
        f"{needed_by} needs {name}, which is not installed. Run `pip install '{package or name}'` beside Windward."
    )


def _load_provider(entry: metadata.EntryPoint) -> Provider:
    package, version = (entry.dist.name, entry.dist.version) if entry.dist else (entry.module, "")
    try:
        return Provider(package, version, entry.load()())
    except Exception as error:
        return Provider(package, version, {}, f"The provider at {entry.module} cannot be loaded: {error!r}.")


@functools.cache
def _load_plugins() -> list[str]:
    """Import all plugins, and return the errors of those that failed. Most tasks never need this."""
    errors: list[str] = []

    @contextlib.contextmanager
    def recording_errors(what: object) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            errors.append(f"{what} ({type(error).__name__}: {error})")

    folder = runtime.settings().plugins_folder
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    for file in sorted(folder.rglob("*.py")):
        with recording_errors(file):
            if b"AirflowPlugin" in file.read_bytes():
                parts = file.relative_to(folder).with_suffix("").parts
                importlib.import_module(".".join(parts).removesuffix(".__init__"))
    for entry in metadata.entry_points(group="airflow.plugins"):
        with recording_errors(entry.name):
            entry.load()
    for plugin in AirflowPlugin._all:
        with recording_errors(plugin.name):
            plugin.on_load()
    return errors


def _call_policies(name: str, subject: object) -> list[Any]:
    return [function(subject) for function in _policies.get(name, ())]


def _policy_error_message(subject: str, error: Exception) -> str:
    if isinstance(error, exceptions.AirflowClusterPolicyViolation):
        return f"{subject} breaks a cluster policy: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in frames if frame.filename != __file__), frames[-1])
    return f"{subject} makes a cluster policy fail: {error!r} ({frame.filename}, line {frame.lineno})"


def _check_supported(name: str, function: Callable[..., Any]) -> None:
    makes_pods = name == "pod_mutation_hook" and runtime.settings().executors.named(ExecutorName.KUBERNETES)
    instead = _NO_POD_HOOK if makes_pods else _UNSUPPORTED_POLICIES.get(name)
    if instead:
        code = getattr(inspect.unwrap(function), "__code__", None)
        where = f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
        raise WindwardError(
            f"The cluster policy {name}{where} cannot run, since no user code runs in the server. "
            f"{instead}, and remove it."
        )


def _use_airflow3_types(dag: Any) -> None:
    """Make tags a set and callbacks lists, which policies written for Airflow 3 expect."""
    vars(dag)["tags"] = set(dag.tags)
    for task in dag.tasks:
        for name in (f"on_{event}_callback" for event in ("execute", *CALLBACK_FOR_STATE.values())):
            given = getattr(task, name)
            setattr(task, name, [given] if callable(given) else list(given or ()))
