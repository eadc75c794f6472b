"""Airflow's `conf` object, through which DAGs and providers read settings, including their own sections."""

import contextlib
import functools
import json
import os
from collections.abc import Callable
from datetime import timedelta
from enum import Enum
from typing import Any

from windward.model.dialects import Dialect
from windward.sdk import extensions, runtime
from windward.sdk.exceptions import AirflowConfigException
from windward.sdk.parse_context import NOTSET, current_parse, dialect
from windward.settings import BROKER_OPTIONS_SECTION, KEYS, airflow_options, given_options, lookup, variable_name
from windward.settings.airflow_options import OptionName

_BOOLEANS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}
#: What DAG code reads in place of the server's addresses and keys. The database's is the one that Airflow 3 gives.
_WITHHELD = {
    ("database", "sql_alchemy_conn"): "airflow-db-not-allowed:///",
    ("database", "sql_alchemy_conn_async"): "airflow-db-not-allowed:///",
    ("core", "fernet_key"): "",
    ("celery", "broker_url"): "",
    ("celery", "result_backend"): "",
}
#: Airflow generates these, so they read as a random value: an empty key would let anyone sign with it.
_SIGNING_KEYS = {("api", "secret_key"), ("api_auth", "jwt_secret"), ("core", "internal_api_secret_key")}
#: `as_dict` hides the value of a key that ends with one of these.
_SENSITIVE_ENDINGS = ("password", "secret", "_key", "_kwargs", "_dsn", "_auth", "token", "sql_alchemy_engine_args")


class Configuration:
    """Reads Windward's settings through the methods of Airflow's `conf`.

    An option that is not set reads as Airflow's default, unless `uses_airflow_defaults` is false.
    """

    def __init__(self, *, uses_airflow_defaults: bool = True) -> None:
        self._uses_airflow_defaults = uses_airflow_defaults

    def get(self, section: str, key: str, fallback: Any = NOTSET, **_: Any) -> Any:
        text = self._find(section, key, has_fallback=fallback is not NOTSET)
        if text is None and fallback is NOTSET:
            variable = variable_name("WINDWARD", section, key)
            raise AirflowConfigException(f"[{section}] {key} is not set. Set it in windward.cfg, or as {variable}.")
        return fallback if text is None else text

    def get_mandatory_value(self, section: str, key: str, **options: Any) -> Any:
        return _require_value(section, key, self.get(section, key, **options))

    def get_mandatory_list_value(self, section: str, key: str, **options: Any) -> Any:
        return _require_value(section, key, self.getlist(section, key, **options))

    def getboolean(self, section: str, key: str, fallback: Any = NOTSET, **_: Any) -> Any:
        return self._convert(section, key, fallback, _parse_boolean, "true or false")

    def getint(self, section: str, key: str, fallback: Any = NOTSET, **_: Any) -> Any:
        return self._convert(section, key, fallback, _parse_integer, "a whole number")

    def getfloat(self, section: str, key: str, fallback: Any = NOTSET, **_: Any) -> Any:
        value = self._convert(section, key, fallback, float, "a number")
        return float(value) if isinstance(value, int) else value

    def gettimedelta(self, section: str, key: str, fallback: Any = None, **_: Any) -> Any:
        seconds = self._convert(section, key, fallback, float, "a number of seconds")
        return timedelta(seconds=seconds) if isinstance(seconds, int | float) else seconds

    def getjson(self, section: str, key: str, fallback: Any = None, **_: Any) -> Any:
        if not self.get(section, key, None):
            return fallback
        return self._convert(section, key, fallback, json.loads, "JSON")

    def getlist(self, section: str, key: str, delimiter: str = ",", fallback: Any = NOTSET, **_: Any) -> Any:
        def split(text: str) -> list[str]:
            return [item.strip() for item in text.split(delimiter)] if text else []

        return self._convert(section, key, fallback, split, "a list")

    def getenum(self, section: str, key: str, enum_class: type[Enum], fallback: Any = NOTSET, **_: Any) -> Any:
        expected = f"one of {', '.join(enum_class.__members__)}"
        return self._convert(section, key, fallback, lambda name: enum_class[name], expected)

    def getenumlist(self, section: str, key: str, enum_class: type[Enum], **options: Any) -> list[Enum]:
        """Return the members that an option lists by name. Other names are left out."""
        names = self.getlist(section, key, **options) or ()
        return [enum_class[name] for name in names if name in enum_class.__members__]

    def getimport(self, section: str, key: str, fallback: Any = NOTSET, **_: Any) -> Any:
        """Import the object that a setting names by its dotted path."""
        path = self.get(section, key, fallback)
        try:
            return extensions.import_string(path) if path else None
        except ImportError as error:
            raise AirflowConfigException(f"[{section}] {key} cannot be imported ({error}). Correct it.") from None

    def get_default_value(self, section: str, key: str, fallback: Any = None, **_: Any) -> Any:
        """Return Airflow's default for an option, whatever is set."""
        default = _airflow_default(airflow_options.all_names((section, key)), include_providers=True)
        return fallback if default is None else default

    def has_option(self, section: str, option: str, **_: Any) -> bool:
        return self._find(section, option, has_fallback=False) is not None

    def has_section(self, section: str) -> bool:
        return bool(self.options(section))

    __contains__ = has_section

    def sections(self) -> list[str]:
        return sorted({section for section, _ in _known_options()})

    get_sections_including_defaults = sections

    def options(self, section: str) -> list[str]:
        keys = sorted(key for known, key in _known_options() if known == section.lower())
        return [key for key in keys if self.has_option(section, key)]

    get_options_including_defaults = options

    def items(self, section: str, **_: Any) -> list[tuple[str, str]]:
        return [(key, self.get(section, key)) for key in self.options(section)]

    def __getitem__(self, section: str) -> dict[str, str]:
        if values := dict(self.items(section)):
            return values
        raise KeyError(section)

    def getsection(self, section: str, **_: Any) -> dict[str, Any] | None:
        """Return a section's options, with numbers and booleans converted, or None if it has none."""
        return {key: _to_number_or_boolean(text) for key, text in self.items(section)} or None

    def as_dict(self, display_source: bool = False, display_sensitive: bool = False, **_: Any) -> dict[str, Any]:
        """Return all options by section. With `display_source`, each value is a pair of its text and its source."""
        given = given_options(runtime.settings())
        sections: dict[str, Any] = {}
        for section, key in sorted(_known_options()):
            text = self._find(section, key, has_fallback=False)
            if text is None:
                continue
            if text and key.endswith(_SENSITIVE_ENDINGS) and not display_sensitive:
                text = "< hidden >"
            source = given.get((section, key), "default")
            sections.setdefault(section, {})[key] = (text, source) if display_source else text
        return sections

    def add_section(self, section: str) -> None:
        """Do nothing, since `set` accepts any section."""

    def set(self, section: str, option: str, value: object) -> None:
        """Override a setting for this process only."""
        os.environ[variable_name("WINDWARD", section, option)] = str(value)

    def remove_option(self, section: str, option: str, **_: Any) -> None:
        """Undo `set`."""
        os.environ.pop(variable_name("WINDWARD", section, option), None)

    def _convert(self, section: str, key: str, fallback: Any, convert: Callable[[str], Any], expected: str) -> Any:
        text = self.get(section, key, fallback)
        if text == "" and fallback is not NOTSET:
            text = fallback
        if not isinstance(text, str):
            return text
        try:
            return convert(text)
        except (KeyError, ValueError):
            raise AirflowConfigException(f"[{section}] {key} is {text!r}, but must be {expected}.") from None

    def _find(self, section: str, key: str, *, has_fallback: bool) -> str | None:
        """Return an option's text, or None. A fallback replaces a provider's default, which is slow to find."""
        settings = runtime.settings()
        if not self._uses_airflow_defaults:
            return lookup(settings, section, key)
        names = airflow_options.all_names((section.lower(), key.lower()))
        for name in names:
            if name in _WITHHELD:
                return _WITHHELD[name]
            if name in _SIGNING_KEYS:
                return _random_key(name)
            if name[0] == BROKER_OPTIONS_SECTION:
                return None
        for name in names:
            if (text := lookup(settings, *name)) is not None:
                return expand_env_var(text)
        if (text := _implied_value(names[0])) is not None:
            return text
        if (text := _airflow_default(names, include_providers=not has_fallback)) is not None:
            return text
        return "" if names[0] in given_options(settings) else None


def expand_env_var(text: str | None) -> str | None:
    """Return a text with its environment variables and a leading `~` expanded."""
    return text and os.path.expanduser(os.path.expandvars(text))


def get_airflow_home() -> str:
    """Return `AIRFLOW_HOME` if it is set, or else Windward's home."""
    return os.environ.get("AIRFLOW_HOME") or str(runtime.settings().home)


def _implied_value(name: OptionName) -> str | None:
    """Return the value in force for an option that is not set, where that is not always Airflow's default."""
    settings = runtime.settings()
    match name:
        case ("core", "load_examples"):
            return "False"
        case ("scheduler", "create_delta_data_intervals"):
            return lookup(settings, "scheduler", "create_cron_data_intervals")
        case ("kubernetes_executor", "in_cluster"):
            return str(not (settings.kubernetes_executor.config_file or settings.kubernetes_executor.cluster_context))
    return None


def _airflow_default(names: list[OptionName], *, include_providers: bool) -> str | None:
    for name in names:
        if (default := airflow_options.default_of(name, "core", _dialect_for_default)) is not None:
            return default.replace("{AIRFLOW_HOME}", get_airflow_home())
    if include_providers:
        installed = extensions.provider_config_defaults()
        for name in names:
            if name in installed:
                return installed[name]
            if (default := airflow_options.default_of(name, "providers", _dialect_for_default)) is not None:
                return default
    return None


def _dialect_for_default() -> Dialect:
    """Return the current dialect, and record that the DAG file has read a default which depends on it."""
    if parse := current_parse():
        parse.reads_dialect_default = True
    return dialect()


def _known_options() -> set[OptionName]:
    defaults = (*airflow_options.names_with_defaults(), *extensions.provider_config_defaults())
    ours = ((section, key) for section, keys in KEYS.items() for key in keys)
    return {*defaults, *ours, *_WITHHELD, *_SIGNING_KEYS, *given_options(runtime.settings())}


@functools.cache
def _random_key(name: OptionName) -> str:
    return os.urandom(16).hex()


def _require_value(section: str, key: str, value: Any) -> Any:
    if value is None:
        raise ValueError(f"[{section}] {key} is not set. Set it in windward.cfg.")
    return value


def _parse_boolean(text: str) -> bool:
    return _BOOLEANS[text.partition("#")[0].strip().lower()]


def _parse_integer(text: str) -> int:
    return int(text.removesuffix(".0"))


def _to_number_or_boolean(text: str) -> object:
    for convert in (int, float):
        with contextlib.suppress(ValueError):
            return convert(text)
    return _BOOLEANS.get(text.lower(), text)


conf = Configuration()
#: For Windward's own code, where it matters whether the user has set an option.
explicit_conf = Configuration(uses_airflow_defaults=False)

# Airflow 2 also has these as functions of `airflow.configuration`.
get = conf.get
getboolean = conf.getboolean
getfloat = conf.getfloat
getint = conf.getint
getsection = conf.getsection
has_option = conf.has_option
as_dict = conf.as_dict
