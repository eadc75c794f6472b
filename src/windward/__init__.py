"""Windward: a workflow orchestrator that runs Airflow 2 and 3 DAG files.

These are the objects that `airflow.sdk` gives. Each is imported when it is first used, so commands start quickly.
"""

import importlib
from typing import TYPE_CHECKING

from windward.model.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from windward.model.states import TriggerRule as TriggerRule
    from windward.operators.bash import BashOperator as BashOperator
    from windward.operators.decorators import setup as setup
    from windward.operators.decorators import task as task
    from windward.operators.decorators import teardown as teardown
    from windward.operators.empty import EmptyOperator as EmptyOperator
    from windward.operators.latest_only import LatestOnlyOperator as LatestOnlyOperator
    from windward.operators.python import BranchPythonOperator as BranchPythonOperator
    from windward.operators.python import PythonOperator as PythonOperator
    from windward.operators.python import ShortCircuitOperator as ShortCircuitOperator
    from windward.operators.sensors.code import PythonSensor as PythonSensor
    from windward.operators.sensors.external import ExternalTaskSensor as ExternalTaskSensor
    from windward.operators.sensors.files import FileSensor as FileSensor
    from windward.operators.sensors.wait_for import WaitFor as WaitFor
    from windward.operators.trigger_dagrun import TriggerDagRunOperator as TriggerDagRunOperator
    from windward.sdk.asset_decorator import asset as asset
    from windward.sdk.assets import Asset as Asset
    from windward.sdk.assets import AssetAlias as AssetAlias
    from windward.sdk.assets import Dataset as Dataset
    from windward.sdk.assets import Metadata as Metadata
    from windward.sdk.connections import BaseHook as BaseHook
    from windward.sdk.connections import Connection as Connection
    from windward.sdk.context import Context as Context
    from windward.sdk.context import get_current_context as get_current_context
    from windward.sdk.dag import DAG as DAG
    from windward.sdk.decorators import dag as dag
    from windward.sdk.decorators import task_group as task_group
    from windward.sdk.exceptions import AirflowException as AirflowException
    from windward.sdk.exceptions import AirflowFailException as AirflowFailException
    from windward.sdk.exceptions import AirflowSkipException as AirflowSkipException
    from windward.sdk.groups import TaskGroup as TaskGroup
    from windward.sdk.notifiers import BaseNotifier as BaseNotifier
    from windward.sdk.operator import BaseOperator as BaseOperator
    from windward.sdk.params import Param as Param
    from windward.sdk.secret import Secret as Secret
    from windward.sdk.sensors import BaseSensorOperator as BaseSensorOperator
    from windward.sdk.sensors import PokeReturnValue as PokeReturnValue
    from windward.sdk.storage import ObjectStoragePath as ObjectStoragePath
    from windward.sdk.templates import literal as literal
    from windward.sdk.triggers import BaseTrigger as BaseTrigger
    from windward.sdk.triggers import TriggerEvent as TriggerEvent
    from windward.sdk.variables import Variable as Variable
    from windward.sdk.wiring import Label as Label
    from windward.sdk.wiring import chain as chain
    from windward.sdk.wiring import chain_linear as chain_linear
    from windward.sdk.wiring import cross_downstream as cross_downstream
    from windward.sdk.xcom_arg import XComArg as XComArg
else:

    def __getattr__(name: str) -> object:
        from windward.compat.table import exported_by_windward

        if (home := exported_by_windward().get(name)) is None:
            raise AttributeError(f"module 'windward' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(home.module), home.name)
        return globals()[name]
