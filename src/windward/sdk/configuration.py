"""Airflow's `conf` object, through which DAGs and providers read settings, including their own sections."""

import json
import os
from collections.abc import Callable
from typing import Any

from windward.sdk import extensions, runtime
from windward.sdk.exceptions import AirflowConfigException
from windward.sdk.parse_context import NOTSET
from windward.settings import lookup, section_values

_BOOLEANS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}
#: Unset, these read as empty text in Airflow, with or without their provider. Its example DAGs rely on that.
_EMPTY_BY_DEFAULT = {
    ("kubernetes_executor", "worker_container_repository"),
    ("kubernetes_executor", "worker_container_tag"),
    ("kubernetes_executor", "pod_template_file"),
}


class Configuration:
    """Reads Windward's settings through the methods of Airflow's `conf`."""

    def get(self, section: str, key: str, fallback: Any = NOTSET, **_: Any) -> Any:
        return self._read(section, key, fallback, str, "text")

    def getboolean(self, section: str, key: str, fallback: Any = NOTSET, **_: Any) -> Any:
        return self._read(section, key, fallback, lambda text: _BOOLEANS[text.lower()], "true or false")

    def getint(self, section: str, key: str, fallback: Any = NOTSET, **_: Any) -> Any:
        return self._read(section, key, fallback, lambda text: int(text.removesuffix(".0")), "a whole number")

    def getfloat(self, section: str, key: str, fallback: Any = NOTSET, **_: Any) -> Any:
        return self._read(section, key, fallback, float, "a number")

    def getjson(self, section: str, key: str, fallback: Any = None, **_: Any) -> Any:
        return self._read(section, key, fallback, json.loads, "JSON")

    def getlist(self, section: str, key: str, delimiter: str = ",", fallback: Any = NOTSET, **_: Any) -> Any:
        return self._read(section, key, fallback, lambda text: [item.strip() for item in text.split(delimiter)], "")

    def getimport(self, section: str, key: str, fallback: Any = NOTSET, **_: Any) -> Any:
        """Import the object that a setting names by its dotted path."""
        path = self.get(section, key, fallback)
        try:
            return extensions.import_string(path) if path else None
        except ImportError as error:
            raise AirflowConfigException(f"[{section}] {key} cannot be imported ({error}). Correct it.") from None

    def getsection(self, section: str, **_: Any) -> dict[str, str] | None:
        return extensions.provider_config_defaults(section) | section_values(runtime.settings(), section) or None

    def has_section(self, section: str) -> bool:
        return self.getsection(section) is not None

    def get_mandatory_value(self, section: str, key: str, **options: Any) -> Any:
        return self.get(section, key, **options)

    def has_option(self, section: str, option: str) -> bool:
        return self.get(section, option, None) is not None or option in extensions.provider_config_defaults(section)

    def set(self, section: str, option: str, value: object) -> None:
        """Override a setting for this process only."""
        os.environ[f"WINDWARD__{section}__{option}".upper()] = str(value)

    def _read(self, section: str, key: str, fallback: Any, convert: Callable[[str], Any], expected: str) -> Any:
        text = lookup(runtime.settings(), section, key)
        if text is None:
            if fallback is not NOTSET:
                return fallback
            text = "" if (section, key) in _EMPTY_BY_DEFAULT else extensions.provider_config_defaults(section).get(key)
        if text is None:
            variable = f"WINDWARD__{section}__{key}".upper()
            raise AirflowConfigException(f"[{section}] {key} is not set. Set it in windward.cfg, or as {variable}.")
        try:
            return convert(text)
        except (KeyError, ValueError):
            raise AirflowConfigException(f"[{section}] {key} is {text!r}, but must be {expected}.") from None


conf = Configuration()
