"""Windward: a workflow orchestrator that runs Airflow 2 and 3 DAG files.

This module exports the same objects as `airflow.sdk`. They are imported on first use, so that commands start quickly.
"""

import importlib
from typing import TYPE_CHECKING

from windward.model.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from windward.model.states import TriggerRule as TriggerRule
    from windward.operators.standard.bash import BashOperator as BashOperator
    from windward.operators.standard.control_flow import (
        EmptyOperator as EmptyOperator,
        LatestOnlyOperator as LatestOnlyOperator,
    )
    from windward.operators.standard.decorators import setup as setup, task as task, teardown as teardown
    from windward.operators.standard.external_task import ExternalTaskSensor as ExternalTaskSensor, WaitFor as WaitFor
    from windward.operators.standard.python import (
        BranchPythonOperator as BranchPythonOperator,
        PythonOperator as PythonOperator,
        ShortCircuitOperator as ShortCircuitOperator,
    )
    from windward.operators.standard.sensors import FileSensor as FileSensor, PythonSensor as PythonSensor
    from windward.operators.standard.trigger_dagrun import TriggerDagRunOperator as TriggerDagRunOperator
    from windward.sdk.assets import Asset as Asset, AssetAlias as AssetAlias, Dataset as Dataset, Metadata as Metadata
    from windward.sdk.definitions.callbacks import BaseNotifier as BaseNotifier
    from windward.sdk.definitions.dag import DAG as DAG
    from windward.sdk.definitions.decorators import asset as asset, dag as dag, task_group as task_group
    from windward.sdk.definitions.edges import (
        Label as Label,
        chain as chain,
        chain_linear as chain_linear,
        cross_downstream as cross_downstream,
    )
    from windward.sdk.definitions.operator import BaseOperator as BaseOperator
    from windward.sdk.definitions.params import Param as Param
    from windward.sdk.definitions.sensors import (
        BaseSensorOperator as BaseSensorOperator,
        PokeReturnValue as PokeReturnValue,
    )
    from windward.sdk.definitions.task_group import TaskGroup as TaskGroup
    from windward.sdk.definitions.xcom_arg import XComArg as XComArg
    from windward.sdk.exceptions import (
        AirflowException as AirflowException,
        AirflowFailException as AirflowFailException,
        AirflowSkipException as AirflowSkipException,
    )
    from windward.sdk.execution.context import Context as Context, get_current_context as get_current_context
    from windward.sdk.execution.templates import literal as literal
    from windward.sdk.execution.variables_and_connections import (
        BaseHook as BaseHook,
        Connection as Connection,
        Variable as Variable,
    )
    from windward.sdk.logs import Secret as Secret
    from windward.sdk.storage import ObjectStoragePath as ObjectStoragePath
    from windward.sdk.triggers import BaseTrigger as BaseTrigger, TriggerEvent as TriggerEvent
else:

    def __getattr__(name: str) -> object:
        # `from windward import client` asks here first, and must not wait for the table of Airflow's names.
        if name in ("auth", "client", "timetables"):
            return importlib.import_module(f"windward.{name}")
        from windward.compat.names import exported_by_windward

        if (home := exported_by_windward().get(name)) is None:
            raise AttributeError(f"module 'windward' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(home.module), home.name)
        return globals()[name]
