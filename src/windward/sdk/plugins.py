"""Plugins, from the plugins folder and from installed packages."""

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
_UNSUPPORTED_PLUGIN_PARTS = {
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
    """The base of plugins, which add macros. Timetables, priority strategies and deadline references need none."""

    name: str | None = None
    macros: Sequence[Any] = ()
    timetables: Sequence[type] = ()

    _all: ClassVar[list[type["AirflowPlugin"]]] = []

    def __init_subclass__(cls) -> None:
        AirflowPlugin._all.append(cls)
        # Only the plugin's own file gets the error, so that DAGs can still use its macros.
        parse = parse_context.current_parse()
        if not parse or parse.target or parse.path != parse_context.importing_file():
            return
        for part, fix in _UNSUPPORTED_PLUGIN_PARTS.items():
            if getattr(cls, part, None):
                raise WindwardError(f"Plugin {cls.name or cls.__name__!r} has {part}, which are not supported. {fix}.")

    @classmethod
    def on_load(cls, *args: Any, **kwargs: Any) -> None:
        """Called once in a process, after all plugins have been imported."""


def plugin_macros(name: str) -> SimpleNamespace | None:
    """Return the macros of the plugin with this name, or None if there is no such plugin."""
    errors = _load_plugins()
    for plugin in AirflowPlugin._all:
        if plugin.name == name:
            return SimpleNamespace(**{macro.__name__: macro for macro in plugin.macros})
    if errors:
        raise WindwardError(f"There is no macro or plugin {name!r}. These did not load: {'; '.join(errors)}")
    return None


@functools.cache
def _load_plugins() -> list[str]:
    """Import all plugins, and return the errors of those that failed. Most tasks never need this."""
    errors: list[str] = []

    @contextlib.contextmanager
    def recording_errors(what: object) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            errors.append(f"{what} ({type(error).__name__}: {error})")

    folder = runtime.settings().plugins_folder
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    for file in sorted(folder.rglob("*.py")):
        with recording_errors(file):
            if b"AirflowPlugin" in file.read_bytes():
                parts = file.relative_to(folder).with_suffix("").parts
                importlib.import_module(".".join(parts).removesuffix(".__init__"))
    for entry in metadata.entry_points(group="airflow.plugins"):
        with recording_errors(entry.name):
            entry.load()
    for plugin in AirflowPlugin._all:
        with recording_errors(plugin.name):
            plugin.on_load()
    return errors
