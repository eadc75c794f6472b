"""Plugins, as far as DAGs use them: macros and timetables."""

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib import metadata
from types import SimpleNamespace
from typing import Any, ClassVar

from windward.model.errors import WindwardError
from windward.sdk import authoring, runtime

_PAGES = "Windward has no UI plugins. Serve the page from an app of your own"
_REFUSED = {
    **dict.fromkeys(
        ("admin_views", "appbuilder_views", "appbuilder_menu_items", "menu_links", "flask_blueprints"), _PAGES
    ),
    **dict.fromkeys(("fastapi_apps", "fastapi_root_middlewares", "external_views", "react_apps"), _PAGES),
    **dict.fromkeys(("operator_extra_links", "global_operator_extra_links"), "Put them on the operator's own class"),
    "listeners": "No user code runs in the server. Use callbacks, such as on_failure_callback in default_args",
    "executors": "Use one of the built-in executors",
    "priority_weight_strategies": "Use priority_weight and weight_rule",
    "ti_deps": "Use a sensor or a trigger rule",
}


class AirflowPlugin:
    """A timetable needs no plugin here: a DAG can use any class that its file imports."""

    name: str | None = None
    macros: Sequence[Any] = ()
    timetables: Sequence[type] = ()

    _all: ClassVar[list[type["AirflowPlugin"]]] = []

    def __init_subclass__(cls) -> None:
        AirflowPlugin._all.append(cls)
        # Only the plugin's own file gets the error, so that DAGs can still use its macros.
        if (reading := authoring.reading()) and not reading.wanted and reading.path == authoring.importing():
            for part, instead in _REFUSED.items():
                if getattr(cls, part, None):
                    raise WindwardError(
                        f"Plugin {cls.name or cls.__name__!r} has {part}, which are not supported. {instead}."
                    )

    @classmethod
    def on_load(cls, *args: Any, **kwargs: Any) -> None:
        pass


def macros_of(name: str) -> SimpleNamespace | None:
    plugin = next((each for each in _plugins() if each.name == name), None)
    return SimpleNamespace(**{macro.__name__: macro for macro in plugin.macros}) if plugin else None


@functools.cache
def _plugins() -> list[type[AirflowPlugin]]:
    """Imported when a template first asks, since most tasks need none."""
    folder = runtime.settings().plugins_folder
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    for file in sorted(folder.rglob("*.py")):
        if b"AirflowPlugin" in file.read_bytes():
            importlib.import_module(".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__"))
    for entry in metadata.entry_points(group="airflow.plugins"):
        entry.load()
    for plugin in AirflowPlugin._all:
        plugin.on_load()
    return AirflowPlugin._all
