"""Read the settings, and decide which of them runners and workers get.

A setting comes from `WINDWARD__SECTION__KEY`, then `AIRFLOW__SECTION__KEY`, then `windward.cfg`.
"""

import configparser
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from windward.model.errors import WindwardError
from windward.settings import airflow_options
from windward.settings.schema import Settings as Settings, absolute_path

_SECTIONS = {field.name: field.type for field in msgspec.structs.fields(Settings) if field.name != "home"}

#: The keys of Windward's own settings, by section.
KEYS: dict[str, tuple[str, ...]] = {section: kind.__struct_fields__ for section, kind in _SECTIONS.items()}

#: Settings that `AIRFLOW__*` cannot set, so that Airflow's shell cannot point Windward at Airflow's storage or workers.
NEVER_FROM_AIRFLOW = {
    ("core", "fernet_key"),
    ("core", "executor"),
    ("database", "sql_alchemy_conn"),
    *(("celery", key) for key in KEYS["celery"] if key != "worker_concurrency"),
    *(("kubernetes_executor", key) for key in KEYS["kubernetes_executor"] if "worker_pods" not in key),
    ("logging", "base_log_folder"),
    ("logging", "remote_logging"),
    ("logging", "remote_base_log_folder"),
}

#: The section of options that are passed to the broker. Like the broker's URL, they are not read from `AIRFLOW__*`.
BROKER_OPTIONS_SECTION = "celery_broker_transport_options"

#: The name that the other major version of Airflow has for the same setting.
OTHER_NAMES = {
    ("api", "host"): ("webserver", "web_server_host"),
    ("api", "port"): ("webserver", "web_server_port"),
    ("api", "base_url"): ("webserver", "base_url"),
    ("api", "expose_config"): ("webserver", "expose_config"),
    ("scheduler", "min_file_process_interval"): ("dag_processor", "min_file_process_interval"),
    ("scheduler", "dag_dir_list_interval"): ("dag_processor", "refresh_interval"),
    ("scheduler", "parsing_processes"): ("dag_processor", "parsing_processes"),
}

_PREFIXES = ("WINDWARD", "AIRFLOW")
_READ_BY_TASKS = tuple(
    f"AIRFLOW__{start}"
    for start in ("SMTP__", "EMAIL__", "STANDARD__", "METRICS__STATSD_", "SECRETS__BACKEND", "WORKERS__SECRETS_BACKEND")
)

#: An environment variable with one of these in its name is a secret that only the server may see.
_SERVER_ONLY = (
    "__SQL_ALCHEMY_CONN",
    "__FERNET_KEY",
    "__BROKER_URL",
    "__CELERY_BROKER_TRANSPORT_OPTIONS__",
    "__RESULT_BACKEND",
    "__SECRET_KEY",
    "__JWT_SECRET",
)

#: Sections and keys that apply to one machine or to the server, and so are not sent to workers.
_LOCAL_ONLY = re.compile(
    "__(API|API_AUTH|WEBSERVER|DATABASE|STORAGE|CELERY[A-Z_]*|KUBERNETES_EXECUTOR)__"
    "|_FOLDER$|__EXECUTOR$|__EXECUTE_TASKS_NEW_PYTHON_INTERPRETER$"
)


def load_settings(*, dags_folder: Path | None = None, environ: Mapping[str, str] = os.environ) -> Settings:
    """Read and validate the settings. `dags_folder` overrides the configured one."""
    home = absolute_path(environ.get("WINDWARD_HOME") or "~/windward")
    file = _read_file(home)
    settings = Settings(home, **{name: _read_section(name, kind, environ, file) for name, kind in _SECTIONS.items()})
    pointer = settings.dags_folder_pointer
    if dags_folder is None and pointer.is_file() and not _find("core", "dags_folder", environ, None):
        dags_folder = Path(os.fsdecode(pointer.read_bytes()))
    if dags_folder is None:
        return settings
    core = msgspec.structs.replace(settings.core, dags_folder=str(dags_folder))
    return msgspec.structs.replace(settings, core=core)


def lookup(settings: Settings, section: str, key: str) -> str | None:
    """Return any setting as text, including one that only a DAG or a provider knows, or None if it has no value."""
    section, key = section.lower(), key.lower()
    if key in ("dags_folder", "plugins_folder", "config_folder") and section == "core":
        return str(getattr(settings, key))
    if found := _find(section, key, os.environ, _read_file(settings.home)):
        return found[1]
    section, key = next((ours for ours, other in OTHER_NAMES.items() if other == (section, key)), (section, key))
    derived = {("api", "base_url"): settings.base_url, ("logging", "base_log_folder"): settings.log_folder}
    value = derived.get((section, key)) or getattr(getattr(settings, section, None), key, None)
    return None if value is None else str(value)


def source_of(section: str, key: str) -> str:
    """Return the environment variable that gives a setting its value, or else the file in which it can be set."""
    found = _find(section, key, os.environ, None)
    return found[0] if found else "windward.cfg"


def parse_setting(section: str, key: str, text: str | None) -> object:
    """Return the value that a text gives one of Windward's own settings, or the default if `text` is None."""
    field = {field.name: field for field in msgspec.structs.fields(_SECTIONS[section])}[key]
    return field.default if text is None else _parse(field, f"[{section}] {key}", text)


def section_values(settings: Settings, section: str) -> dict[str, str]:
    """Return the keys of a section that have a value, with their values as text."""
    file, keys = _read_file(settings.home), set(KEYS.get(section, ()))
    if file.has_section(section):
        keys.update(file.options(section))
    for prefix in _PREFIXES:
        start = variable_name(prefix, section, "")
        keys.update(name.removeprefix(start).lower() for name in os.environ if name.startswith(start))
    values = {key: lookup(settings, section, key) for key in sorted(keys)}
    return {key: text for key, text in values.items() if text is not None}


def given_options(settings: Settings) -> dict[tuple[str, str], str]:
    """Return the section and key of each option that the file or the environment gives, with its source."""
    file = _read_file(settings.home)
    sources = {(section, key): "windward.cfg" for section in file.sections() for key in file[section]}
    for name in os.environ:
        prefix, *option = name.split("__", 2)
        if prefix in _PREFIXES and len(option) == 2:
            sources[option[0].lower(), option[1].lower()] = "env var"
    return sources


def secrets_backend(settings: Settings) -> tuple[str, str, str] | None:
    """Return the configured secrets backend as (setting name, class path, arguments as JSON), or None."""
    for section, key in (("workers", "secrets_backend"), ("secrets", "backend")):
        if path := lookup(settings, section, key):
            return f"[{section}] {key}", path, lookup(settings, section, f"{key}_kwargs") or "{}"
    return None


def masked_settings(settings: Settings) -> dict[str, dict[str, str | None]]:
    """Return Windward's own settings by section, with the server's secrets masked."""

    def display_value(section: str, key: str) -> str | None:
        value = lookup(settings, section, key)
        return value and ("***" if f"__{key.upper()}" in _SERVER_ONLY else value)

    return {section: {key: display_value(section, key) for key in keys} for section, keys in KEYS.items()}


def ignored_airflow_settings(environ: Mapping[str, str] = os.environ) -> list[str]:
    """Return the names of the `AIRFLOW__*` environment variables that have no effect."""
    known = {(section, key) for section, keys in KEYS.items() for key in keys}
    supported = {variable_name("AIRFLOW", *name) for name in (known | {*OTHER_NAMES.values()}) - NEVER_FROM_AIRFLOW}
    # Any other section belongs to a package, such as Cosmos, which reads it through `conf`.
    sections = {*KEYS, BROKER_OPTIONS_SECTION, *airflow_options.core_sections()}
    prefixes = tuple(variable_name("AIRFLOW", section, "") for section in sections)
    given = (name for name in environ if name.startswith(prefixes) and not name.startswith(_READ_BY_TASKS))
    return sorted(name for name in given if name not in supported)


def runner_environment(settings: Settings) -> dict[str, str]:
    """Return the environment for a runner: this process's, without the server's secrets and with its folders."""
    environ = {name: value for name, value in os.environ.items() if not _is_server_only(name)}
    environ["WINDWARD_HOME"] = str(settings.home)
    environ["WINDWARD__CORE__DAGS_FOLDER"] = str(settings.dags_folder)
    environ["WINDWARD__API__BASE_URL"] = settings.base_url
    if settings.core.plugins_folder:
        environ["WINDWARD__CORE__PLUGINS_FOLDER"] = str(settings.plugins_folder)
    if settings.core.config_folder:
        environ["WINDWARD__CORE__CONFIG_FOLDER"] = str(settings.config_folder)
    return environ


def worker_environment(settings: Settings) -> dict[str, str]:
    """Return the settings that a worker needs to parse and run DAGs, as `AIRFLOW__*`, so that it can override them."""
    environ = _file_as_variables(settings)
    for prefix in ("AIRFLOW__", "WINDWARD__"):
        for name, text in os.environ.items():
            if name.startswith(prefix):
                environ[f"AIRFLOW__{name.removeprefix(prefix)}"] = text
    return {name: text for name, text in environ.items() if not _LOCAL_ONLY.search(name) and not _is_server_only(name)}


def environment_with_file(settings: Settings) -> dict[str, str]:
    """Return the environment, with the options of windward.cfg added as variables. Tasks can read both."""
    return {**_file_as_variables(settings), **os.environ}


def invalid_config_error(path: Path, error: Exception) -> WindwardError:
    """Return the error for a .cfg file that cannot be parsed. It names the line but does not quote it."""
    line = getattr(error, "lineno", None)
    if not line and isinstance(error, configparser.ParsingError):
        line = error.errors[0][0]
    where = f"{path}, line {line}" if line else str(path)
    return WindwardError(
        f"{where} cannot be read. Save it as UTF-8, with [section] lines and `key = value` lines, each given once."
    )


def variable_name(prefix: str, section: str, key: str) -> str:
    """Return the environment variable for a setting, such as `WINDWARD__CORE__PARALLELISM`."""
    return f"{prefix}__{section.replace('.', '_')}__{key}".upper()


def _is_server_only(name: str) -> bool:
    return name.startswith(("AIRFLOW__", "WINDWARD__")) and any(part in name for part in _SERVER_ONLY)


def _file_as_variables(settings: Settings) -> dict[str, str]:
    file = _read_file(settings.home)
    return {variable_name("AIRFLOW", name, key): text for name in file.sections() for key, text in file[name].items()}


def _read_file(home: Path) -> configparser.ConfigParser:
    parser, path = configparser.ConfigParser(interpolation=None), home / "windward.cfg"
    try:
        with path.open(encoding="utf-8-sig") as file:
            parser.read_file(file)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        pass
    except PermissionError:
        raise WindwardError(
            f"UID {os.geteuid()} has no permission to read {path}. Run Windward as the owner of {home}, "
            "change the owner of that folder and its files, or set WINDWARD_HOME to another folder."
        ) from None
    except (configparser.Error, UnicodeDecodeError) as error:
        raise invalid_config_error(path, error) from None
    return parser


def _read_section(section: str, kind: Any, environ: Mapping[str, str], file: configparser.ConfigParser) -> Any:
    values = {}
    for field in msgspec.structs.fields(kind):
        other = OTHER_NAMES.get((section, field.name))
        found = _find(section, field.name, environ, file) or (other and _find(*other, environ, file))
        if found:
            values[field.name] = _parse(field, *found)
    return kind(**values)


def _parse(field: msgspec.structs.FieldInfo, source: str, text: str) -> object:
    try:
        return msgspec.convert(text.upper() if field.name == "logging_level" else text, field.type, strict=False)
    except msgspec.ValidationError as error:
        problem = str(error).replace(", got `str`", "")
        raise WindwardError(f"{source} is {text!r}. {problem}; its default is {field.default}.") from None


def _find(
    section: str, key: str, environ: Mapping[str, str], file: configparser.ConfigParser | None
) -> tuple[str, str] | None:
    """Return the name of the first source that sets a key, and the text that it gives."""
    ignores_airflow = (section, key) in NEVER_FROM_AIRFLOW or section == BROKER_OPTIONS_SECTION
    prefixes = ["WINDWARD"] if ignores_airflow else _PREFIXES
    for prefix in prefixes:
        if text := environ.get(variable_name(prefix, section, key), "").strip():
            return variable_name(prefix, section, key), text
    if file and (text := file.get(section, key, fallback="")):
        return f"[{section}] {key} in windward.cfg", text
    return None
