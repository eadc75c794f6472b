"""Load plugins, from the plugins folder and from installed packages. One that fails does not affect the others."""

import contextlib
import importlib
import inspect
import logging
import os
import pkgutil
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib import util
from types import ModuleType, SimpleNamespace
from typing import Any

from windward.dag_processor.discovery import find_plugin_sources
from windward.model.ids import digest
from windward.sdk import runtime
from windward.sdk.listeners import ListenerManager, get_listener_manager
from windward.sdk.menu_links import read_menu_links
from windward.sdk.web_placeholders import web_placeholders

log = logging.getLogger("airflow.task")

NO_UI_PLUGINS = "Windward runs no plugin's code in its web server. Serve the page from an app of your own"
#: The parts of a plugin that are skipped, and what to do instead.
SKIPPED_PARTS = {
    **dict.fromkeys(("admin_views", "appbuilder_views", "flask_blueprints"), NO_UI_PLUGINS),
    **dict.fromkeys(("fastapi_apps", "fastapi_root_middlewares", "react_apps", "ui_actions"), NO_UI_PLUGINS),
    "ui_translations": NO_UI_PLUGINS,
    "executors": "Use one of the built-in executors",
    "ti_deps": "Use a sensor or a trigger rule",
}
#: The parts that each task's process needs.
TASK_PARTS = ("hook_lineage_readers", "operator_extra_links", "global_operator_extra_links")
#: The parts that work. Those after `macros` need no plugin here, since DAG files import the classes themselves.
PARTS = (
    *("listeners", *TASK_PARTS, "macros"),
    *("timetables", "priority_weight_strategies", "partition_mappers", "windows", "deadline_references"),
)


class AirflowPluginException(Exception):
    """A plugin is not valid."""


class AirflowPlugin:
    """The base of plugins. A subclass has a `name`, and a list for each part that it adds."""

    name: str | None = None
    source: str | None = None
    listeners: Sequence[Any] = ()
    macros: Sequence[Any] = ()
    hook_lineage_readers: Sequence[Any] = ()
    operator_extra_links: Sequence[Any] = ()
    global_operator_extra_links: Sequence[Any] = ()
    timetables: Sequence[type] = ()

    @classmethod
    def validate(cls) -> None:
        """Raise if the plugin has no name."""
        if not cls.name:
            raise AirflowPluginException(f"The plugin {cls.__name__} has no name. Give the class a `name`.")

    @classmethod
    def on_load(cls, *args: Any, **kwargs: Any) -> None:
        """Called once in each process that loads the plugin."""


@dataclass
class LoadedSource:
    """The plugins that one file or entry point has added to this process, and its errors."""

    plugins: list[type[AirflowPlugin]] = field(default_factory=list)
    errors: list[BaseException] = field(default_factory=list)


_sources: dict[str, LoadedSource] = {}


def load(location: str) -> LoadedSource:
    """Load a `PluginSource` and register its listeners, unless this process has done so."""
    if location not in _sources:
        source = _sources[location] = LoadedSource()
        try:
            found = _plugins_in_file(location) if location.endswith(".py") else _plugins_of_entry_point(location)
        except (Exception, SystemExit) as error:
            source.errors.append(error)
        else:
            for plugin in found:
                _register(plugin, source)
    return _sources[location]


def give_up(location: str, error: BaseException) -> None:
    """Record why a source cannot be loaded, so that this process does not try it."""
    _sources.setdefault(location, LoadedSource()).errors.append(error)


def ensure_plugins_loaded() -> None:
    """Load every plugin."""
    for source in find_plugin_sources(runtime.settings()):
        load(source.location)


def loaded_plugins() -> list[type[AirflowPlugin]]:
    """Return the plugins that this process has loaded. A task has loaded all that have one of `TASK_PARTS`."""
    return [plugin for source in _sources.values() for plugin in source.plugins]


def global_links() -> list[Any]:
    """Return the extra links that the loaded plugins give to every task."""
    return [link for plugin in loaded_plugins() for link in plugin.global_operator_extra_links or ()]


def links_for_class(operator_class: type) -> list[Any]:
    """Return the plugins' links that name an operator's class. A DAG file may have loaded that class a second time."""
    links = [link for plugin in loaded_plugins() for link in plugin.operator_extra_links or ()]
    return [link for link in links if operator_class.__name__ in _operator_names(link)]


def _operator_names(link: Any) -> set[str]:
    operators = getattr(link, "operators", None) or ()
    classes = operators if isinstance(operators, Iterable) else [operators]
    return {getattr(cls, "__name__", "") for cls in classes}


def unload() -> None:
    """Forget all plugins and listeners, for a process that goes on after a test run."""
    _sources.clear()
    get_listener_manager.cache_clear()


def plugin_macros(name: str) -> SimpleNamespace | None:
    """Return the macros of the plugin with this name, or None if there is no such plugin."""
    locations = (source.location for source in find_plugin_sources(runtime.settings(), with_side_effects=False))
    # Stop at the first source that has it, since a package can take a second to import.
    while not (plugin := _plugin_named(name)) and (location := next(locations, None)):
        load(location)
    if plugin:
        return SimpleNamespace(**{macro.__name__: macro for macro in plugin.macros})
    errors = [f"{location} ({error!r})" for location, source in _sources.items() for error in source.errors]
    if errors:
        log.warning("There is no macro or plugin %r. These did not load: %s", name, "; ".join(errors))
    return None


def plugins_defined_in(module: ModuleType) -> list[type[AirflowPlugin]]:
    """Return the plugins among a module's names, without any base class that has no name."""
    classes = [value for value in vars(module).values() if _is_plugin(value)]
    bases = {base for plugin in classes for base in plugin.__mro__[1:]}
    own = [plugin for plugin in classes if plugin.__module__ == module.__name__ and plugin not in bases]
    return [plugin for plugin in classes if plugin.name or plugin in own]


def skipped_notices(plugin: type[AirflowPlugin]) -> list[str]:
    """Return a notice for each group of a plugin's parts that Windward skips."""
    parts_by_advice: dict[str, list[str]] = {}
    for part, advice in SKIPPED_PARTS.items():
        if getattr(plugin, part, None):
            parts_by_advice.setdefault(advice, []).append(part)
    notices = [f"Its {' and '.join(parts)} are skipped. {advice}." for advice, parts in parts_by_advice.items()]
    return notices + read_menu_links(plugin)[1]


def listener_problems(plugin: type[AirflowPlugin]) -> list[str]:
    """Return why any of a plugin's listeners would be rejected, or has a hook that is never called."""
    manager, problems = ListenerManager(), []
    for listener in plugin.listeners:
        try:
            manager.add_listener(listener)
            problems += manager.unknown_hooks(listener)
        except Exception as error:
            problems.append(str(error))
    return problems


def _plugin_named(name: str) -> type[AirflowPlugin] | None:
    return next((plugin for plugin in loaded_plugins() if plugin.name == name), None)


def _is_plugin(value: object) -> bool:
    return inspect.isclass(value) and issubclass(value, AirflowPlugin) and value is not AirflowPlugin


def _register(plugin: type[AirflowPlugin], source: LoadedSource) -> None:
    if plugin in loaded_plugins():  # Another file has imported it.
        return
    try:
        plugin.validate()
        if other := _plugin_named(str(plugin.name)):
            raise AirflowPluginException(f"The plugin name {plugin.name!r} is taken by {other.__module__}. Rename one.")
        plugin().on_load()
    except (Exception, SystemExit) as error:
        source.errors.append(error)
        return
    source.plugins.append(plugin)
    for listener in plugin.listeners:
        try:
            get_listener_manager().add_listener(listener)
        except Exception as error:
            source.errors.append(error)


def _plugins_of_entry_point(location: str) -> list[type[AirflowPlugin]]:
    package = location.replace(":", ".").partition(".")[0]
    with web_placeholders(os.sep + package):
        plugin = pkgutil.resolve_name(location)
    if not _is_plugin(plugin):
        raise AirflowPluginException(f"The entry point {location} is not a subclass of AirflowPlugin.")
    return [plugin]


def _plugins_in_file(location: str) -> list[type[AirflowPlugin]]:
    folder = str(runtime.settings().plugins_folder)
    if folder not in sys.path:
        sys.path.append(folder)
    path = os.path.join(folder, location)
    name = location.removesuffix(".py").replace(os.sep, ".").removesuffix(".__init__")
    with web_placeholders(os.path.join(folder, "")):
        module = importlib.import_module(name) if _imports_as(name, path) else _import_by_path(path)
    return plugins_defined_in(module)


def _imports_as(name: str, path: str) -> bool:
    """Return whether a name stands for the file. An installed package or a DAG file can have the same name."""
    with contextlib.suppress(ImportError, ValueError):
        spec = util.find_spec(name)
        return bool(spec and spec.origin == path)
    return False


def _import_by_path(path: str) -> ModuleType:
    spec = util.spec_from_file_location(f"windward_plugin_{digest(path)[:12]}", path)
    assert spec
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    with open(path, "rb") as file:  # Not through the loader, whose cache misses a quick edit.
        exec(compile(file.read(), path, "exec", dont_inherit=True), vars(module))
    return module
