"""Airflow's `DEFAULT_LOGGING_CONFIG`, which local settings copy and change. Windward never applies it."""

from typing import Any

_FILTERS = ("mask_secrets", "mask_secrets_core")
_FORMATTERS = ("airflow", "airflow_coloured", "source_processor")
_HANDLERS = ("console", "task", "processor", "processor_to_stdout")
_LOGGERS = ("airflow.processor", "airflow.task", "flask_appbuilder")

#: It has the entries of both Airflow 2 and Airflow 3.
DEFAULT_LOGGING_CONFIG: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "filters": {name: {} for name in _FILTERS},
    "formatters": {name: {"format": "%(levelname)s - %(message)s"} for name in _FORMATTERS},
    "handlers": {name: {"class": "logging.StreamHandler", "formatter": "airflow", "filters": []} for name in _HANDLERS},
    "loggers": {name: {"handlers": [], "level": "INFO", "propagate": True, "filters": []} for name in _LOGGERS},
    "root": {"handlers": ["console"], "level": "INFO", "filters": []},
}
