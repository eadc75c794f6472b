"""Cluster policies, from `airflow_local_settings` and from installed packages."""

import functools
import importlib
import inspect
import os
import traceback
from collections.abc import Callable, Iterable
from importlib import machinery, metadata
from typing import Any

from windward.model.dialects import Dialect
from windward.model.errors import WindwardError
from windward.model.nodes import ExecutorName
from windward.model.states import CALLBACK_FOR_STATE
from windward.sdk import exceptions, runtime
from windward.settings.schema import LOCAL_SETTINGS

_SUPPORTED_POLICIES = ("dag_policy", "task_policy", "pod_mutation_hook", "get_airflow_context_vars")
#: Policies that would have to run in the server, which runs no user code, and what to do instead.
_UNSUPPORTED_POLICIES = {
    "task_instance_mutation_hook": "Set the task's queue, pool or priority in task_policy",
    "get_dagbag_import_timeout": "Set [core] dagbag_import_timeout",
}
_NO_POD_HOOK = "With KubernetesExecutor, use a pod_template_file, or set executor_config in task_policy"

_policies: dict[str, list[Callable[..., Any]]] = {}
#: A message for each installed package whose policies are not in force.
skipped: list[str] = []


def hookimpl(function: Any = None, **_: Any) -> Any:
    """Mark a function as a policy. It does nothing, because policies are found by their names."""
    return function or hookimpl


def load_policies(folders: Iterable[str]) -> None:
    """Load the cluster policies of packages and of the local settings module. `folders` must be on `sys.path`.

    A package's policy that cannot run is skipped, and listed in `skipped`. An error in the local settings is raised.
    """
    entry_points, has_local_settings = find_installed_policies()
    _policies.clear()
    skipped.clear()
    for entry_point in entry_points:
        try:
            _register(entry_point.load())
        except (Exception, SystemExit) as error:
            skipped.append(f"A cluster policy of {entry_point.value} is skipped. {type(error).__name__}: {error}")
    if has_local_settings or any(os.path.isfile(os.path.join(folder, f"{LOCAL_SETTINGS}.py")) for folder in folders):
        _register(importlib.import_module(LOCAL_SETTINGS))


def _register(module: object) -> None:
    for name in (*_SUPPORTED_POLICIES, *_UNSUPPORTED_POLICIES):
        function = getattr(module, name, None)
        if callable(function) and name in getattr(module, "__all__", [name]):
            _policies.setdefault(name, []).append(function)
            _check_supported(name, function)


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
