"""Libraries that are imported only where they are used, and may not be installed."""

import importlib
from typing import Any

from windward.sdk.exceptions import AirflowOptionalProviderFeatureException


def installed(name: str) -> Any:
    """The module, or None. One that is there but broken shows its own error."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return None


def required(name: str, needed_by: str, package: str | None = None) -> Any:
    if module := installed(name):
        return module
    raise AirflowOptionalProviderFeatureException(
        f"{needed_by} needs {name}, which is not installed. Run `pip install '{package or name}'` beside Windward."
    )
