"""Cluster policies: an installation's own functions that check or change each DAG, task and pod."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import traceback
from collections.abc import Callable, Iterable
from importlib import machinery, metadata
from typing import TYPE_CHECKING, Any

from windward.model.dialects import Dialect
from windward.model.errors import WindwardError
from windward.model.nodes import ExecutorName
from windward.model.states import CALLBACK_FOR_STATE
from windward.sdk import runtime
from windward.sdk.exceptions import AirflowClusterPolicySkipDag, AirflowClusterPolicyViolation
from windward.settings.schema import LOCAL_SETTINGS

if TYPE_CHECKING:
    from windward.sdk.definitions.dag import DAG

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


def load(folders: Iterable[str]) -> None:
    """`folders` must be importable. Raises WindwardError for a policy that cannot be honoured."""
    entries, is_installed = find_installed()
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
def find_installed() -> tuple[list[metadata.EntryPoint], bool]:
    """Their entry points, and whether one has the local settings. A warm parent looks once for all its tasks."""
    return list(metadata.entry_points(group="airflow.policy")), bool(machinery.PathFinder.find_spec(LOCAL_SETTINGS))


def apply_to_dag(dag: DAG, dialect: Dialect) -> bool:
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
