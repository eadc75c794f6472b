"""What to do about an import from `airflow` that we cannot answer."""

import re

from windward.compat.table import aliases
from windward.model.errors import suggestion

_NOT_SERVED = "It is not among the parts of Airflow that Windward has."
_WANTED_NAME = re.compile(r"cannot import name '(\w+)'")


def advice_on(error: ImportError) -> str:
    module = error.name or ""
    if module.partition(".")[0] != "airflow":
        missing = isinstance(error, ModuleNotFoundError)
        return "Install its package beside Windward, or put it in the DAG folder or in plugins/." if missing else ""
    if (wanted := _WANTED_NAME.search(str(error))) and module in aliases():
        if homes := [path for path, alias in aliases().items() if wanted[1] in alias.names]:
            return f"Import it from {homes[0]}."
        return suggestion(wanted[1], aliases()[module].names, _NOT_SERVED)
    if module.startswith("airflow.providers.") and not module.startswith("airflow.providers.standard"):
        return "It belongs to an Airflow provider package, which is not installed."
    siblings = [path for path in aliases() if path.rpartition(".")[0] == module.rpartition(".")[0]]
    near = suggestion(module.rpartition(".")[2], [path.rpartition(".")[2] for path in siblings])
    return near or _NOT_SERVED
