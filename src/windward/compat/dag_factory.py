"""Let dag-factory read YAML that was written for Airflow 2.

From 0.23, it chooses between two formats of the schedule by Airflow's version, which is 3 here. The two formats can be
told apart, so each DAG is built with the version that its YAML was written for.
"""

import functools
from collections.abc import Mapping
from importlib import metadata
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from windward.model.version import AIRFLOW_2_VERSION

BUILDER_MODULE = "dagfactory.dagbuilder"
_VERSION = "INSTALLED_AIRFLOW_VERSION"


class BuilderLoader(SourceFileLoader):
    """Loads dag-factory's `DagBuilder`, and makes it choose Airflow's version for each DAG."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        names = vars(module)
        if _VERSION not in names or not hasattr(names.get("DagBuilder"), "build"):
            return
        reported, build = names[_VERSION], module.DagBuilder.build

        @functools.wraps(build)
        def build_for_its_version(builder: Any, *args: Any, **kwargs: Any) -> Any:
            config = {**getattr(builder, "default_config", {}), **getattr(builder, "dag_config", {})}
            if _is_for_airflow_2(config):
                names[_VERSION] = type(reported)(AIRFLOW_2_VERSION)
            try:
                return build(builder, *args, **kwargs)
            finally:
                names[_VERSION] = reported

        module.DagBuilder.build = build_for_its_version


def _is_for_airflow_2(config: Mapping[str, Any]) -> bool:
    """Return whether dag-factory accepts a DAG's schedule only on Airflow 2."""
    schedule = config.get("schedule")
    if isinstance(schedule, Mapping) and "datasets" in schedule:
        return True
    is_uris = isinstance(schedule, list) and all(isinstance(item, str) for item in schedule)
    return (is_uris or "schedule" not in config) and _is_before_1()


@functools.cache
def _is_before_1() -> bool:
    return any(found.version.startswith("0.") for found in metadata.distributions(name="dag-factory"))
