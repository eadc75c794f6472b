"""The names under which Windward's own classes are stored, in XComs and in the state of deferred tasks.

A stored name is the module and name that the class had when it was first released. It stays the same when the class
moves, so that stored values can still be read and digests of them do not change.
"""

import pkgutil
from typing import Any

#: The classes that have moved: their stored module, their current module, and their names. All are under `windward`.
_MOVED = (
    ("operators.http.triggers", "operators.http.operators", "HttpTrigger HttpSensorTrigger HttpEventTrigger"),
    ("operators.sql.triggers", "operators.sql.operators", "SQLExecuteQueryTrigger"),
    ("operators.subprocess", "operators.standard.bash", "SubprocessResult"),
    ("compat.manager", "compat.providers_manager", "HookInfo DialectInfo"),
    ("sdk.authoring", "sdk.parse_context", "ParsingContext"),
    (
        "sdk.deadlines",
        "sdk.definitions.callbacks",
        "Reference VariableInterval SyncCallback AsyncCallback DeadlineAlert",
    ),
    ("sdk.events", "sdk.execution.asset_events", "OutletEvent"),
    ("sdk.execution.instances", "sdk.execution.dag_run", "DagRunType DagRunTriggeredByType"),
    ("sdk.execution.instances", "sdk.execution.task_instance", "DagState"),
    ("sdk.instances", "sdk.execution.task_instance", "TaskInstanceKey"),
    ("sdk.lineage", "sdk.assets", "File Tag User Column Table HookLineage"),
    ("sdk.partitions.windows", "sdk.partition_mappers", "WaitForAll MinimumCount"),
    ("sdk.retrying", "sdk.definitions.strategies", "RetryDecision RetryRule ExceptionRetryPolicy ChainRetryPolicy"),
    ("sdk.scratch", "sdk.execution.context", "Scratch"),
    ("sdk.sensors", "sdk.definitions.sensors", "PokeReturnValue"),
    ("sdk.storage.path", "sdk.storage", "ObjectStoragePath"),
    ("sdk.storage.stores", "sdk.storage", "ObjectStore"),
    ("sdk.watchers", "sdk.assets", "AssetWatcher"),
    ("sdk.xcom_access", "sdk.execution.xcoms", "Entry"),
)
_CURRENT_MODULES = {
    (f"windward.{stored}", name): f"windward.{current}" for stored, current, names in _MOVED for name in names.split()
}
_STORED_MODULES = {(current, name): stored for (stored, name), current in _CURRENT_MODULES.items()}


def stored_name(cls: type, separator: str = ":") -> str:
    """Return the module and name to store for a class. A trigger's classpath has "." as its separator."""
    module = _STORED_MODULES.get((cls.__module__, cls.__qualname__), cls.__module__)
    return f"{module}{separator}{cls.__qualname__}"


def import_stored_name(name: str) -> Any:
    """Import the class that a stored name or a trigger's classpath refers to."""
    module, _, class_name = name.rpartition(":" if ":" in name else ".")
    current_module = _CURRENT_MODULES.get((module, class_name))
    return pkgutil.resolve_name(f"{current_module}:{class_name}" if current_module else name)
