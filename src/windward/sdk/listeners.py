"""Listeners: objects whose `@hookimpl` methods are called when a task, a run, an asset or an import error changes."""

import functools
import inspect
from typing import Any

import pluggy

from windward.model.errors import WindwardError, suggestion
from windward.model.plugins import LISTENER_HOOKS

_PROJECT = "airflow"

#: Marks a function as a listener's hook.
hookimpl = pluggy.HookimplMarker(_PROJECT)


class ListenerManager:
    """The listeners of this process."""

    def __init__(self) -> None:
        self.pm = pluggy.PluginManager(_PROJECT)
        hookspec = pluggy.HookspecMarker(_PROJECT)
        specs = {name: hookspec(_function_with(hook.arguments)) for name, hook in LISTENER_HOOKS.items()}
        self.pm.add_hookspecs(type("ListenerSpecs", (), specs))

    @property
    def has_listeners(self) -> bool:
        return bool(self.pm.get_plugins())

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

    def clear(self) -> None:
        """Remove all listeners."""
        for listener in self.pm.get_plugins():
            self.pm.unregister(listener)

    def implementations(self, hook: str) -> list[Any]:
        """Return pluggy's record of each function that implements a hook, in the order in which they are called."""
        return list(reversed(getattr(self.hook, hook).get_hookimpls()))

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


def _has_plain_methods(manager: pluggy.PluginManager, listener: type) -> bool:
    """Return whether any of a class's hooks needs an instance."""
    hooks = (name for name in LISTENER_HOOKS if hasattr(listener, name) and manager.parse_hookimpl_opts(listener, name))
    return any("self" in inspect.signature(getattr(listener, name)).parameters for name in hooks)


def _signature_problem(manager: pluggy.PluginManager, listener: object) -> str | None:
    """Return which of a listener's hooks asks for an argument that it is not given."""
    for name, hook in LISTENER_HOOKS.items():
        if hasattr(listener, name) and manager.parse_hookimpl_opts(listener, name):
            function = getattr(listener, name)
            for parameter in inspect.signature(function).parameters.values():
                is_required = parameter.kind is parameter.POSITIONAL_OR_KEYWORD and parameter.default is parameter.empty
                if is_required and parameter.name not in hook.arguments:
                    allowed = ", ".join(hook.arguments)
                    return f"The listener {function.__qualname__} takes {parameter.name!r}. Use any of: {allowed}."
    return None


def _function_with(arguments: tuple[str, ...]) -> Any:
    """Return a function that has these parameters, from which pluggy reads a hook's specification."""

    def spec() -> None:
        pass

    spec.__code__ = spec.__code__.replace(co_varnames=arguments, co_argcount=len(arguments), co_nlocals=len(arguments))
    return spec
