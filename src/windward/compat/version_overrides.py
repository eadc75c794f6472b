"""Make Cosmos and dag-factory see Airflow 2 while they work for an Airflow 2 DAG.

Both keep Airflow's version, which is 3 here, in a global variable, and choose by it where the DAG must decide.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from importlib import metadata
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from windward.model.dialects import Dialect
from windward.model.version import AIRFLOW_2_VERSION
from windward.sdk import parse_context

_COSMOS_VERSION = "AIRFLOW_VERSION"
_DAG_FACTORY_VERSION = "INSTALLED_AIRFLOW_VERSION"


class CosmosLoader(SourceFileLoader):
    """Loads a module of Cosmos, and makes it build its models' URIs for the Airflow version of the running DAG.

    From 1.10, Cosmos chooses between `db.schema.table` and `db/schema/table` by version. A consumer that waits for the
    other form would never start.
    """

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if hasattr(module, "construct_dataset_uri") and module.__name__ == "cosmos.dataset":
            vars(module)["construct_dataset_uri"] = _for_dialect(module.construct_dataset_uri)
        operator = getattr(module, "AbstractDbtLocalBase", None)  # Older versions build the URIs in this class.
        if operator and hasattr(operator, "_create_asset_uri"):
            operator._create_asset_uri = staticmethod(_for_dialect(operator._create_asset_uri))


class DagFactoryLoader(SourceFileLoader):
    """Loads dag-factory's `DagBuilder`, and makes it build each DAG with the version that its YAML was written for.

    From 0.23, dag-factory chooses between two formats of the schedule by version. The formats can be told apart.
    """

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        names = vars(module)
        if _DAG_FACTORY_VERSION not in names or not hasattr(names.get("DagBuilder"), "build"):
            return
        build = module.DagBuilder.build

        @functools.wraps(build)
        def build_for_its_version(builder: Any, *args: Any, **kwargs: Any) -> Any:
            config = {**getattr(builder, "default_config", {}), **getattr(builder, "dag_config", {})}
            with _airflow_2_if(_is_for_airflow_2(config), names, _DAG_FACTORY_VERSION):
                return build(builder, *args, **kwargs)

        module.DagBuilder.build = build_for_its_version


#: The loader for each module that needs one.
LOADERS: dict[str, type[SourceFileLoader]] = {
    "cosmos.dataset": CosmosLoader,
    "cosmos.operators.local": CosmosLoader,
    "dagfactory.dagbuilder": DagFactoryLoader,
}


@contextlib.contextmanager
def _airflow_2_if(condition: bool, module_globals: dict[str, Any], name: str) -> Iterator[None]:
    """Within the block, set a module's version variable to Airflow 2's if `condition` is true."""
    reported = module_globals[name]
    if condition:
        module_globals[name] = type(reported)(AIRFLOW_2_VERSION)
    try:
        yield
    finally:
        module_globals[name] = reported


def _for_dialect(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function of Cosmos so that it sees the Airflow version of the running DAG."""
    if _COSMOS_VERSION not in function.__globals__:
        return function

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        parse = parse_context.current_parse()
        with _airflow_2_if(parse is not None and parse.dialect is Dialect.TWO, function.__globals__, _COSMOS_VERSION):
            return function(*args, **kwargs)

    return call


def _is_for_airflow_2(config: Mapping[str, Any]) -> bool:
    """Return whether dag-factory accepts a DAG's schedule only on Airflow 2."""
    schedule = config.get("schedule")
    if isinstance(schedule, Mapping) and "datasets" in schedule:
        return True
    is_uris = isinstance(schedule, list) and all(isinstance(item, str) for item in schedule)
    return (is_uris or "schedule" not in config) and _is_dag_factory_0()


@functools.cache
def _is_dag_factory_0() -> bool:
    return any(found.version.startswith("0.") for found in metadata.distributions(name="dag-factory"))
