"""Plugins, as far as DAGs use them: macros and timetables."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata
from types import SimpleNamespace
from typing import Any, ClassVar

from windward.model.errors import WindwardError
from windward.sdk import parse_context, runtime

NO_UI_PLUGINS = "Windward has no UI plugins. Serve the page from an app of your own"
NO_LISTENERS = "No user code runs in the server. Use callbacks, such as on_failure_callback in default_args"
_REFUSED = {
    **dict.fromkeys(
        ("admin_views", "appbuilder_views", "appbuilder_menu_items", "menu_links", "flask_blueprints"), NO_UI_PLUGINS
    ),
    **dict.fromkeys(("fastapi_apps", "fastapi_root_middlewares", "external_views", "react_apps"), NO_UI_PLUGINS),
    **dict.fromkeys(("operator_extra_links", "global_operator_extra_links"), "Put them on the operator's own class"),
    "listeners": NO_LISTENERS,
    "hook_lineage_readers": "Give each task assets as its inlets and outlets",
    "executors": "Use one of the built-in executors",
    "ti_deps": "Use a sensor or a trigger rule",
}


class AirflowPlugin:
    """A timetable, a priority strategy or a deadline reference needs no plugin here: importing it is enough."""

    name: str | None = None
    macros: Sequence[Any] = ()
    timetables: Sequence[type] = ()

    _all: ClassVar[list[type["AirflowPlugin"]]] = []

    def __init_subclass__(cls) -> None:
        AirflowPlugin._all.append(cls)
        # Only the plugin's own file gets the error, so that DAGs can still use its macros.
        if (
            (reading := parse_context.current_parse())
            and not reading.wanted
            and reading.path == parse_context.importing_file()
        ):
            for part, instead in _REFUSED.items():
                if getattr(cls, part, None):
                    raise WindwardError(
                        f"Plugin {cls.name or cls.__name__!r} has {part}, which are not supported. {instead}."
                    )

    @classmethod
    def on_load(cls, *args: Any, **kwargs: Any) -> None:
        pass


def macros_of(name: str) -> SimpleNamespace | None:
    broken = _load_all()
    plugin = next((each for each in AirflowPlugin._all if each.name == name), None)
    if not plugin and broken:
        raise WindwardError(f"There is no macro or plugin {name!r}. These did not load: {'; '.join(broken)}")
    return SimpleNamespace(**{macro.__name__: macro for macro in plugin.macros}) if plugin else None


@functools.cache
def _load_all() -> list[str]:
    """Done when a template first asks, since most tasks need none. Returns what went wrong, which spares the rest."""
    broken: list[str] = []

    @contextlib.contextmanager
    def alone(what: object) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            broken.append(f"{what} ({type(error).__name__}: {error})")

    folder = runtime.settings().plugins_folder
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    for file in sorted(folder.rglob("*.py")):
        with alone(file):
            if b"AirflowPlugin" in file.read_bytes():
                parts = file.relative_to(folder).with_suffix("").parts
                importlib.import_module(".".join(parts).removesuffix(".__init__"))
    for entry in metadata.entry_points(group="airflow.plugins"):
        with alone(entry.name):
            entry.load()
    for plugin in AirflowPlugin._all:
        with alone(plugin.name):
            plugin.on_load()
    return broken
