"""Import the optional libraries that hooks use."""

import importlib
from typing import Any

from windward.sdk.exceptions import AirflowOptionalProviderFeatureException


def import_if_installed(name: str) -> Any:
    """Return a module, or None if it is not installed. One that is installed but broken raises its own error."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return None


def import_required(name: str, needed_by: str, package: str | None = None) -> Any:
    """Return a module, or raise an error that says how to install it for the feature `needed_by`."""
    if module := import_if_installed(name):
        return module
    raise AirflowOptionalProviderFeatureException(
        f"{needed_by} needs {name}, which is not installed. Run `pip install '{package or name}'` beside Windward."
    )
