"""Listeners: objects whose `@hookimpl` methods are called when a task, a run, an asset or an import error changes.

pluggy is imported only once there is a listener, so that other tasks do not pay for it.
"""

import functools
import inspect
from typing import Any

from windward.model.errors import WindwardError, suggestion
from windward.model.plugins import LISTENER_HOOKS

_PROJECT = "airflow"

#: The arguments of each hook. A listener may take any of them; `session` is from Airflow 2.
_TASK_ARGUMENTS = ("previous_state", "task_instance", "session")
_ARGUMENTS = {
    **dict.fromkeys(("on_starting", "before_stopping"), ("component",)),
    **{f"on_task_instance_{state}": _TASK_ARGUMENTS for state in ("running", "success", "skipped")},
    "on_task_instance_failed": (*_TASK_ARGUMENTS, "error"),
    **{f"on_dag_run_{state}": ("dag_run", "msg") for state in ("running", "success", "failed")},
    **dict.fromkeys(("on_asset_created", "on_asset_changed"), ("asset",)),
    **dict.fromkeys(("on_dataset_created", "on_dataset_changed"), ("dataset",)),
    "on_asset_alias_created": ("asset_alias",),
    "on_dataset_alias_created": ("dataset_alias",),
    "on_asset_event_emitted": ("asset_event",),
    **dict.fromkeys(("on_new_dag_import_error", "on_existing_dag_import_error"), ("filename", "stacktrace")),
}


def hookimpl(function: Any = None, **options: Any) -> Any:
    """Mark a function as a listener's hook."""
    import pluggy

    return pluggy.HookimplMarker(_PROJECT)(function, **options)


class ListenerManager:
    """The listeners of this process."""

    def __init__(self) -> None:
        self.has_listeners = False

    @functools.cached_property
    def pm(self) -> Any:
        """The pluggy manager that holds them."""
        import pluggy

        manager = pluggy.PluginManager(_PROJECT)
        specs = {name: pluggy.HookspecMarker(_PROJECT)(_function_with(_ARGUMENTS[name])) for name in LISTENER_HOOKS}
        manager.add_hookspecs(type("ListenerSpecs", (), specs))
        return manager

    @property
    def hook(self) -> Any:
        return self.pm.hook

    def add_listener(self, listener: object) -> None:
        """Register a module or an object. Raise, and register none of its hooks, if one has a wrong signature."""
        if self.pm.is_registered(listener):
            return
        if inspect.isclass(listener) and _has_plain_methods(self.pm, listener):
            raise WindwardError(
                f"The listener {listener.__name__} is a class. Give an instance: {listener.__name__}()."
            )
        if problem := _signature_problem(self.pm, listener):
            raise WindwardError(problem)
        self.pm.register(listener, str(id(listener)))
        self.has_listeners = True

    def clear(self) -> None:
        """Remove all listeners."""
        for listener in self.pm.get_plugins():
            self.pm.unregister(listener)
        self.has_listeners = False

    def implementations(self, hook: str) -> list[Any]:
        """Return pluggy's record of each function that implements a hook, in the order in which they are called."""
        return getattr(self.hook, hook).get_hookimpls()[::-1] if self.has_listeners else []

    def implemented_hooks(self) -> list[str]:
        """Return the hooks that have a listener."""
        return [hook for hook in LISTENER_HOOKS if self.implementations(hook)]

    def unknown_hooks(self, listener: object) -> list[str]:
        """Return a notice for each of a listener's hooks that nothing calls."""
        names = [caller.name for caller in self.pm.get_hookcallers(listener) or () if not caller.has_spec()]
        return [f"{name} is not a listener hook. {suggestion(name, LISTENER_HOOKS)}".strip() for name in names]


@functools.cache
def get_listener_manager() -> ListenerManager:
    """Return the listeners that this process has loaded."""
    return ListenerManager()


def _has_plain_methods(manager: Any, listener: type) -> bool:
    """Return whether any of a class's hooks needs an instance."""
    hooks = (name for name in LISTENER_HOOKS if hasattr(listener, name) and manager.parse_hookimpl_opts(listener, name))
    return any("self" in inspect.signature(getattr(listener, name)).parameters for name in hooks)


def _signature_problem(manager: Any, listener: object) -> str | None:
    """Return which of a listener's hooks asks for an argument that it is not given."""
    for name in LISTENER_HOOKS:
        if hasattr(listener, name) and manager.parse_hookimpl_opts(listener, name):
            function = getattr(listener, name)
            for parameter in inspect.signature(function).parameters.values():
                is_required = parameter.kind is parameter.POSITIONAL_OR_KEYWORD and parameter.default is parameter.empty
                if is_required and parameter.name not in _ARGUMENTS[name]:
                    allowed = ", ".join(_ARGUMENTS[name])
                    return f"The listener {function.__qualname__} takes {parameter.name!r}. Use any of: {allowed}."
    return None


def _function_with(arguments: tuple[str, ...]) -> Any:
    """Return a function that has these parameters, from which pluggy reads a hook's specification."""

    def spec() -> None:
        pass

    spec.__code__ = spec.__code__.replace(co_varnames=arguments, co_argcount=len(arguments), co_nlocals=len(arguments))
    return spec
