"""What to do about an import from `airflow` that we cannot answer."""

import linecache
import re
import traceback

from windward.compat.table import aliases
from windward.model.errors import suggestion
from windward.sdk.plugins import NO_LISTENERS, NO_PAGES

_NOT_SERVED = "It is not among the parts of Airflow that Windward has."
_WANTED_NAME = re.compile(r"cannot import name '(\w+)'")
_WEB_FRAMEWORKS = ("flask", "flask_admin", "flask_appbuilder", "fastapi")

#: By the start of a module's path.
_INSTEAD = {
    ("airflow.www", "airflow.api_fastapi", "airflow.api_connexion"): NO_PAGES,
    ("airflow.listeners",): NO_LISTENERS,
    ("airflow.api.",): "Start another DAG with TriggerDagRunOperator, or with the `windward` command",
    ("airflow.triggers.external_task", "airflow.providers.standard.triggers.external_task"): (
        "Use ExternalTaskSensor, which waits without a process"
    ),
    ("airflow.task.priority_strategy",): "Use priority_weight and weight_rule",
    ("airflow.lineage",): "Give the task assets as its inlets and outlets",
    ("airflow.stats",): "Send metrics with a StatsD or Prometheus client of your own",
}


def advice_on(error: ImportError) -> str:
    module = error.name or ""
    if module.partition(".")[0] in _WEB_FRAMEWORKS and _in_a_plugin(error):
        return f"{NO_PAGES}."
    if instead := next((text for starts, text in _INSTEAD.items() if f"{module}.".startswith(starts)), None):
        return f"{instead}."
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


def _in_a_plugin(error: ImportError) -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    return any("AirflowPlugin)" in line for file in files if file.endswith(".py") for line in linecache.getlines(file))
