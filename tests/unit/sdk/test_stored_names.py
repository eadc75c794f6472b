"""Windward's own classes are stored under the names that they had first, wherever they are now."""

import pytest
from airflow.lineage.entities import File
from airflow.models.taskinstancekey import TaskInstanceKey
from airflow.providers.common.sql.triggers.sql import SQLExecuteQueryTrigger
from airflow.providers.http.triggers.http import HttpEventTrigger, HttpSensorTrigger, HttpTrigger

from windward.protocol import values
from windward.protocol.stored_names import import_stored_name, stored_name

CLASSES = {
    "windward.compat.manager": "HookInfo DialectInfo",
    "windward.operators.http.triggers": "HttpTrigger HttpSensorTrigger HttpEventTrigger",
    "windward.operators.sql.triggers": "SQLExecuteQueryTrigger",
    "windward.operators.subprocess": "SubprocessResult",
    "windward.sdk.assets": "Asset Dataset AssetRef AssetAlias AssetAccessControl Metadata",
    "windward.sdk.authoring": "ParsingContext",
    "windward.sdk.deadlines": "Reference VariableInterval SyncCallback AsyncCallback DeadlineAlert",
    "windward.sdk.events": "OutletEvent",
    "windward.sdk.execution.instances": "DagRunType DagRunTriggeredByType DagState",
    "windward.sdk.instances": "TaskInstanceKey",
    "windward.sdk.lineage": "File Tag User Column Table HookLineage",
    "windward.sdk.partitions.windows": "WaitForAll MinimumCount",
    "windward.sdk.retrying": "RetryDecision RetryRule ExceptionRetryPolicy ChainRetryPolicy",
    "windward.sdk.scratch": "Scratch",
    "windward.sdk.sensors": "PokeReturnValue",
    "windward.sdk.storage.path": "ObjectStoragePath",
    "windward.sdk.storage.stores": "ObjectStore",
    "windward.sdk.timetables": "DataInterval TimeRestriction DagRunInfo",
    "windward.sdk.triggers": "StartTriggerArgs",
    "windward.sdk.watchers": "AssetWatcher",
    "windward.sdk.xcom_access": "Entry",
}


@pytest.mark.parametrize("name", [f"{module}:{name}" for module, names in CLASSES.items() for name in names.split()])
def test_a_stored_name_imports_a_class_that_is_stored_under_it(name):
    """If this fails after a class has moved, give it its new module in `protocol/stored_names.py`."""
    assert stored_name(import_stored_name(name)) == name


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (
            File("/a"),
            b'{"__type__":"fields","value":["windward.sdk.lineage:File",{"url":"/a","type_hint":null}]}',
        ),
        (
            TaskInstanceKey("d", "t", "r"),
            b'{"__type__":"namedtuple","value":{"dag_id":"d","task_id":"t","run_id":"r","try_number":1,"map_index":-1},'
            b'"of":"windward.sdk.instances:TaskInstanceKey","name":"TaskInstanceKey"}',
        ),
    ],
)
def test_a_value_is_written_and_read_with_its_stored_name(value, stored):
    assert values.encode(value) == stored
    assert (values.decode(stored), type(values.decode(stored))) == (value, type(value))


@pytest.mark.parametrize(
    ("trigger", "classpath"),
    [
        (HttpTrigger(), "windward.operators.http.triggers.HttpTrigger"),
        (HttpSensorTrigger(), "windward.operators.http.triggers.HttpSensorTrigger"),
        (HttpEventTrigger("checks.is_ready"), "windward.operators.http.triggers.HttpEventTrigger"),
        (SQLExecuteQueryTrigger("SELECT 1", "shop"), "windward.operators.sql.triggers.SQLExecuteQueryTrigger"),
    ],
)
def test_a_trigger_keeps_its_classpath(trigger, classpath):
    assert trigger.serialize()[0] == classpath
    assert import_stored_name(classpath) is type(trigger)
