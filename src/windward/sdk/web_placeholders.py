"""Placeholders for the web frameworks that a plugin's views import, so that the plugin's other parts can load.

Only the plugin's own files get a placeholder, and only for a module that is missing. None enters `sys.modules`, so a
task that needs Flask still gets an error that says to install it.
"""

import builtins
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

#: Airflow brings these for its own web server. A name also covers the modules below it.
_WEB_MODULES = (
    *("flask", "flask_admin", "flask_appbuilder", "flask_babel", "flask_caching", "flask_login", "flask_wtf"),
    *("connexion", "marshmallow", "werkzeug", "wtforms"),
    *("airflow.www", "airflow.api_connexion", "airflow.api_fastapi", "airflow.auth", "airflow.security"),
    *("airflow.api.auth", "airflow.api.common", "airflow.providers.fab"),
    *("airflow.models.base", "airflow.utils.sqlalchemy"),  # For the tables that a view shows.
)
#: The class of the banners in `airflow_local_settings.py`, in Airflow 2 and 3.
UI_ALERTS = ("airflow.www.utils.UIAlert", "airflow.api_fastapi.common.types.UIAlert")


class _WebPlaceholderType(type):
    def __getattr__(cls, name: str) -> Any:
        return _attribute(name)


class WebPlaceholder(metaclass=_WebPlaceholderType):
    """Stands for any module, class, function or decorator of a web framework."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        vars(self).update(kwargs)  # A `MenuLink` of Flask-Admin is only its arguments.

    def __getattr__(self, name: str) -> Any:
        return _attribute(name)

    def __call__(self, *args: Any, **kwargs: Any) -> "WebPlaceholder":
        return WebPlaceholder()

    def __iter__(self) -> Iterator[Any]:
        return iter(())


@contextlib.contextmanager
def web_placeholders(own_path: str, modules: Sequence[str] = _WEB_MODULES) -> Iterator[None]:
    """Within the block, give each file whose path contains `own_path` a placeholder for a missing web module."""
    original = builtins.__import__

    def import_or_placeholder(
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        try:
            return original(name, globals, locals, fromlist or (), level)
        except ImportError:
            wanted = [f"{name}.{part}" for part in fromlist or ()] or [name]
            is_own = own_path in str((globals or {}).get("__file__"))
            if level or not is_own or not all(is_web_module(path, modules) for path in wanted):
                raise
            # `import airflow.www.views` binds the name `airflow`, which must stay the real one.
            return original("airflow") if name.startswith("airflow.") and not fromlist else WebPlaceholder

    builtins.__import__ = import_or_placeholder
    try:
        yield
    finally:
        builtins.__import__ = original


def is_web_module(name: str, modules: Sequence[str] = _WEB_MODULES) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def _attribute(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (WebPlaceholder,), {})  # A class of its own, since a view can have several as its bases.
