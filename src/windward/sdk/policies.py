"""Cluster policies, from `airflow_local_settings` and from installed packages. They are pluggy hooks, as in Airflow."""

import functools
import importlib
import inspect
import math
import os
import traceback
from collections.abc import Callable, Iterable
from datetime import timedelta
from importlib import machinery, metadata
from types import ModuleType, SimpleNamespace
from typing import Any

import pluggy

from windward.model.dialects import Dialect
from windward.model.errors import WindwardError
from windward.model.spec import Policy
from windward.model.states import CALLBACK_FOR_STATE
from windward.sdk import exceptions, runtime
from windward.settings.schema import LOCAL_SETTINGS

_ENTRY_POINT_GROUP = "airflow.policy"
_hookspec = pluggy.HookspecMarker(_ENTRY_POINT_GROUP)
hookimpl = pluggy.HookimplMarker(_ENTRY_POINT_GROUP)

#: Gets a package's name and the function that loads its policies. Returns that function's error, or why it was not run.
ImportGuard = Callable[[str, Callable[[], str | None]], str | None]


class _Specs:
    """The signatures of the policies."""

    @_hookspec
    def dag_policy(self, dag: Any) -> None: ...

    @_hookspec
    def task_policy(self, task: Any) -> None: ...

    @_hookspec
    def task_instance_mutation_hook(self, task_instance: Any, dag_run: Any) -> None: ...

    @_hookspec
    def pod_mutation_hook(self, pod: Any) -> None: ...

    @_hookspec(firstresult=True)
    def get_airflow_context_vars(self, context: Any) -> Any: ...

    @_hookspec(firstresult=True)
    def get_dagbag_import_timeout(self, dag_file_path: str) -> Any: ...


#: The policies that have at least one implementation.
_hooks: dict[Policy, pluggy.HookCaller] = {}
#: The modules of the installed packages whose policies are in force.
package_modules: list[str] = []
#: A message for each installed package whose policies are not in force.
skipped: list[str] = []


def load_policies(folders: Iterable[str], guard: ImportGuard) -> None:
    """Load the cluster policies of packages and of the local settings module. `folders` must be on `sys.path`.

    A package whose policies do not load is skipped, and listed in `skipped`. An error in the local settings is raised.
    """
    entry_points, has_local_settings = find_installed_policies()
    files = (os.path.join(folder, f"{LOCAL_SETTINGS}.py") for folder in folders)
    has_local_settings = has_local_settings or any(map(os.path.isfile, files))
    for loaded in (_hooks, package_modules, skipped):
        loaded.clear()
    if not (entry_points or has_local_settings):
        return
    manager = pluggy.PluginManager(_ENTRY_POINT_GROUP)
    manager.add_hookspecs(_Specs)
    for entry_point in entry_points:
        _register_package(manager, entry_point, guard)
    if has_local_settings:  # pluggy calls what was registered last first.
        manager.register(_local_plugin(importlib.import_module(LOCAL_SETTINGS)), LOCAL_SETTINGS)
    for policy in Policy:
        hook = getattr(manager.hook, policy)
        if hook.get_hookimpls():
            _hooks[policy] = hook


@functools.cache
def find_installed_policies() -> tuple[list[metadata.EntryPoint], bool]:
    """Return the policies' entry points, and whether an installed package has `airflow_local_settings`."""
    return list(metadata.entry_points(group="airflow.policy")), bool(machinery.PathFinder.find_spec(LOCAL_SETTINGS))


def is_defined(policy: Policy) -> bool:
    """Return whether the installation has this policy."""
    return policy in _hooks


def apply_policies(dag: Any, dialect: Dialect) -> bool:
    """Run the cluster policies on a DAG and its tasks, and return False if one says to skip the DAG.

    An error from a policy is kept in `dag.policy_violation`, which serialization reports.
    """
    if not _hooks or dag.policies_applied:
        return True
    dag.dialect, dag.policies_applied = dialect, True
    if dialect is Dialect.THREE:
        _use_airflow3_types(dag)
    subject, place = f"DAG {dag.dag_id!r}", dag.defined_at
    try:
        _call(Policy.DAG, dag=dag)
        for task in dag.tasks:
            subject, place = f"Task {task.task_id!r} of DAG {dag.dag_id!r}", task.defined_at
            _call(Policy.TASK, task=task)
    except exceptions.AirflowClusterPolicySkipDag:
        dag.policies_applied = False
        return False
    except Exception as error:
        dag.policy_violation = _policy_error_message(subject, error), place
    return True


def task_instance_mutation_hook(task_instance: Any, dag_run: Any = None) -> None:
    """Run the installation's policies on a task instance that is about to be queued."""
    _call(Policy.TASK_INSTANCE, task_instance=task_instance, dag_run=dag_run)


def pod_mutation_hook(pod: Any) -> None:
    """Run the installation's policies on a pod of KubernetesExecutor or KubernetesPodOperator."""
    _call(Policy.POD, pod=pod)


def context_variables(context: Any) -> dict[str, str]:
    """Return the extra context variables that `get_airflow_context_vars` defines."""
    return _call(Policy.CONTEXT_VARIABLES, context=context) or {}


def import_timeout(path: str) -> timedelta | None:
    """Return how long `get_dagbag_import_timeout` lets a DAG file run. None means no limit."""
    seconds = _call(Policy.IMPORT_TIMEOUT, dag_file_path=path)
    if seconds is None:
        seconds = runtime.settings().core.dagbag_import_timeout
    if not isinstance(seconds, int | float) or math.isnan(seconds):
        raise WindwardError(
            f"The cluster policy {Policy.IMPORT_TIMEOUT} returned {seconds!r} for {path}. "
            "Return a number of seconds, or 0 for no limit."
        )
    return timedelta(seconds=seconds) if 0 < seconds < timedelta(days=365).total_seconds() else None


def _call(policy: Policy, **arguments: Any) -> Any:
    hook = _hooks.get(policy)
    return hook(**arguments) if hook else None


def _register_package(manager: pluggy.PluginManager, entry_point: metadata.EntryPoint, guard: ImportGuard) -> None:
    if manager.has_plugin(entry_point.value):
        return
    package = f"{entry_point.value} of package {entry_point.dist.name}" if entry_point.dist else entry_point.value

    def register() -> str | None:
        try:
            manager.register(entry_point.load(), entry_point.value)
        except (Exception, SystemExit) as error:
            if manager.has_plugin(entry_point.value):  # A wrong signature is found after some hooks have been added.
                manager.unregister(name=entry_point.value)
            return f"{type(error).__name__}: {error}"
        return None

    if why := guard(package, register):
        skipped.append(f"The cluster policies in {package} are skipped. {why}")
    else:
        package_modules.append(entry_point.module)


def _local_plugin(module: ModuleType) -> SimpleNamespace:
    """Return the policies of the local settings module as a plugin. They need no `hookimpl`."""
    plugin = SimpleNamespace()
    for policy in Policy:
        function = getattr(module, policy, None)
        if callable(function) and policy in getattr(module, "__all__", [policy]):
            setattr(plugin, policy, hookimpl(_with_signature_of(getattr(_Specs, policy), function)))
    return plugin


def _with_signature_of(spec: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function whose parameters may be fewer than the spec's, or have other names."""
    _self, *names = inspect.signature(spec).parameters
    parameters = inspect.signature(function).parameters.values()
    by_name = [p.name for p in parameters if p.name in names and p.kind is p.KEYWORD_ONLY]
    positional = [p.name for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]

    @functools.wraps(spec)
    def call(*values: Any) -> Any:
        given = dict(zip(names, values, strict=True))
        arguments = [given.get(name, value) for name, value in zip(positional, values, strict=False)]
        return function(*arguments, **{name: given[name] for name in by_name})

    return call


def _policy_error_message(subject: str, error: Exception) -> str:
    if isinstance(error, exceptions.AirflowClusterPolicyViolation):
        return f"{subject} breaks a cluster policy: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    framework_paths = (__file__, os.path.dirname(pluggy.__file__))
    frame = next((frame for frame in frames if not frame.filename.startswith(framework_paths)), frames[-1])
    return f"{subject} makes a cluster policy fail: {error!r} ({frame.filename}, line {frame.lineno})"


def _use_airflow3_types(dag: Any) -> None:
    """Make tags a set and callbacks lists, which policies written for Airflow 3 expect."""
    vars(dag)["tags"] = set(dag.tags)
    for task in dag.tasks:
        for name in (f"on_{event}_callback" for event in ("execute", *CALLBACK_FOR_STATE.values())):
            given = getattr(task, name)
            setattr(task, name, [given] if callable(given) else list(given or ()))
