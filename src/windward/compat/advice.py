"""What to do about an import from `airflow`, or an attribute of one of its objects, that we cannot answer."""

import linecache
import re
import sys
import traceback
from types import ModuleType

from windward.compat import alternatives, packages
from windward.compat.table import aliases
from windward.model.errors import suggestion
from windward.model.providers import provider_of
from windward.sdk.plugins import NO_PAGES

_NOT_SERVED = "It is not among the parts of Airflow that Windward has, which its page on compatibility lists."
_WANTED_NAME = re.compile(r"cannot import name '(\w+)'")
_WEB_FRAMEWORKS = ("flask", "flask_admin", "flask_appbuilder", "fastapi")


def advice_on(error: ImportError) -> str:
    module = _module_named(error)
    if module.partition(".")[0] in _WEB_FRAMEWORKS and _in_a_plugin(error):
        return f"{NO_PAGES}."
    wanted = _WANTED_NAME.search(str(error))
    if wanted and module.startswith("airflow.") and (instead := alternatives.of_name(wanted[1])):
        return f"{instead}."
    if instead := alternatives.of_module(module) or alternatives.of_module(_module_wanted(error)):
        return f"{instead}."
    if module.partition(".")[0] != "airflow":
        return packages.advice_on_library(module) if isinstance(error, ModuleNotFoundError) and module else ""
    is_ours = getattr(getattr(sys.modules.get(module), "__spec__", None), "origin", None) == "windward"
    if wanted and module in aliases() and (is_ours or not provider_of(module)):
        return _advice_on_name(module, wanted[1])
    if wanted and (near := suggestion(wanted[1], dir(sys.modules.get(module)))):
        return near
    if provider_of(module) not in (None, "airflow.providers.standard"):
        return packages.advice_on_provider(module)
    siblings = [path for path in aliases() if path.rpartition(".")[0] == module.rpartition(".")[0]]
    near = suggestion(module.rpartition(".")[2], [path.rpartition(".")[2] for path in siblings])
    return near or _NOT_SERVED


def advice_on_attribute(holder: object, name: str) -> str:
    if isinstance(holder, ModuleType) and holder.__name__ in aliases():
        instead = alternatives.of_module(f"{holder.__name__}.{name}")
        return f"{instead}." if instead else _advice_on_name(holder.__name__, name)
    instead = alternatives.of_attribute(holder, name)
    return f"{instead}." if instead else suggestion(name, dir(holder))


def _advice_on_name(module: str, name: str) -> str:
    if instead := alternatives.of_name(name):
        return f"{instead}."
    if homes := [path for path, alias in aliases().items() if name in alias.names]:
        return f"Import it from {homes[0]}."
    if module.endswith(".exceptions"):
        near = suggestion(name, dir(sys.modules[module]))
        return f"Nothing raises it here. Use AirflowException. {near}".strip()
    return suggestion(name, aliases()[module].names, _NOT_SERVED)


def _module_named(error: ImportError) -> str:
    """An error names only the first part of a path that is missing, which may not tell one package from another."""
    name = error.name or ""
    if not isinstance(error, ModuleNotFoundError):
        return name
    if whole := getattr(error, "windward_wanted", None):
        return str(whole)
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        statement = linecache.getline(frame.f_code.co_filename, line)
        if found := re.match(rf"\s*(?:from|import) ({re.escape(name)}\b[\w.]*)(?: import \(?(\w+))?", statement):
            return f"{found[1]}.{found[2]}" if found[1] == "google.cloud" and found[2] else found[1]
    return name


def _module_wanted(error: ImportError) -> str:
    """In `from a import b`, b may be a module."""
    wanted = _WANTED_NAME.search(str(error))
    return f"{error.name}.{wanted[1]}" if wanted else ""


def _in_a_plugin(error: ImportError) -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    return any("AirflowPlugin)" in line for file in files if file.endswith(".py") for line in linecache.getlines(file))
