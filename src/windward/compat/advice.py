"""What to do about an import from `airflow`, or an attribute of one of its objects, that we cannot answer."""

import linecache
import re
import sys
import traceback
from types import ModuleType

from windward.compat import alternatives
from windward.compat.table import aliases
from windward.model.errors import suggestion
from windward.sdk.plugins import NO_PAGES

_NOT_SERVED = "It is not among the parts of Airflow that Windward has, which its page on compatibility lists."
_WANTED_NAME = re.compile(r"cannot import name '(\w+)'")
_WEB_FRAMEWORKS = ("flask", "flask_admin", "flask_appbuilder", "fastapi")


def advice_on(error: ImportError) -> str:
    module = error.name or ""
    if module.partition(".")[0] in _WEB_FRAMEWORKS and _in_a_plugin(error):
        return f"{NO_PAGES}."
    if instead := alternatives.of_module(module) or alternatives.of_module(_module_wanted(error)):
        return f"{instead}."
    if module.partition(".")[0] != "airflow":
        missing = isinstance(error, ModuleNotFoundError)
        return "Install its package beside Windward, or put it in the DAG folder or in plugins/." if missing else ""
    if (wanted := _WANTED_NAME.search(str(error))) and module in aliases():
        return _advice_on_name(module, wanted[1])
    if module.startswith("airflow.providers.") and not module.startswith("airflow.providers.standard"):
        return "It belongs to an Airflow provider package, which is not installed. Install that beside Windward."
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


def _module_wanted(error: ImportError) -> str:
    """In `from a import b`, b may be a module."""
    wanted = _WANTED_NAME.search(str(error))
    return f"{error.name}.{wanted[1]}" if wanted else ""


def _in_a_plugin(error: ImportError) -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    return any("AirflowPlugin)" in line for file in files if file.endswith(".py") for line in linecache.getlines(file))
