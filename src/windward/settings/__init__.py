"""Configuration: `WINDWARD__SECTION__KEY`, then `AIRFLOW__SECTION__KEY`, then `windward.cfg`."""

from windward.settings.schema import Settings
from windward.settings.sources import (
    KEYS,
    environment_with_file,
    ignored_airflow_settings,
    load_settings,
    lookup,
    masked_settings,
    runner_environment,
    secrets_backend,
    section_values,
    worker_environment,
)

__all__ = [
    "KEYS",
    "Settings",
    "environment_with_file",
    "ignored_airflow_settings",
    "load_settings",
    "lookup",
    "masked_settings",
    "runner_environment",
    "secrets_backend",
    "section_values",
    "worker_environment",
]
