"""Let Cosmos give the models of an Airflow 2 DAG the URIs that they have in Airflow 2.

From 1.10, it chooses between `db.schema.table` and `db/schema/table` by Airflow's version, which is 3 here. A consumer
that waits for the other form would never start.
"""

import functools
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from windward.model.dialects import Dialect
from windward.model.version import AIRFLOW_2_VERSION
from windward.sdk import parse_context

#: The modules that build URIs, in newer and in older versions.
URI_MODULES = ("cosmos.dataset", "cosmos.operators.local")
_VERSION = "AIRFLOW_VERSION"


class UriLoader(SourceFileLoader):
    """Loads a module of Cosmos, and makes it build URIs for the Airflow version of the running DAG."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if hasattr(module, "construct_dataset_uri") and module.__name__ == URI_MODULES[0]:
            vars(module)["construct_dataset_uri"] = _for_dialect(module.construct_dataset_uri)
        operator = getattr(module, "AbstractDbtLocalBase", None)
        if operator and hasattr(operator, "_create_asset_uri"):
            operator._create_asset_uri = staticmethod(_for_dialect(operator._create_asset_uri))


def _for_dialect(function: Callable[..., Any]) -> Callable[..., Any]:
    if _VERSION not in function.__globals__:
        return function

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        names, parse = function.__globals__, parse_context.current_parse()
        reported = names[_VERSION]
        if parse and parse.dialect is Dialect.TWO:
            names[_VERSION] = type(reported)(AIRFLOW_2_VERSION)
        try:
            return function(*args, **kwargs)
        finally:
            names[_VERSION] = reported

    return call
