"""Where settings come from."""

import configparser
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from windward.model.errors import WindwardError
from windward.settings.schema import Settings

_SECTIONS = {field.name: field.type for field in msgspec.structs.fields(Settings) if field.name != "home"}

#: The names of our own settings, by section.
KEYS: dict[str, tuple[str, ...]] = {section: kind.__struct_fields__ for section, kind in _SECTIONS.items()}

#: A shell that is set up for Airflow must not point Windward at Airflow's own storage, workers or key.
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

#: A section whose keys are the broker's own. `AIRFLOW__*` sets none of them, as it does not set the broker.
BROKER_OPTIONS_SECTION = "celery_broker_transport_options"

#: Where Airflow's other version keeps the same setting.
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

#: Parts of the variables that only the server may see.
_SERVER_ONLY = (
    "__SQL_ALCHEMY_CONN",
    "__FERNET_KEY",
    "__BROKER_URL",
    "__CELERY_BROKER_TRANSPORT_OPTIONS__",
    "__RESULT_BACKEND",
    "__SECRET_KEY",
    "__JWT_SECRET",
)


#: Sections and keys that are about one machine, or about the server, and so are not handed to workers.
_NOT_FOR_WORKERS = re.compile(
    "__(API|API_AUTH|WEBSERVER|DATABASE|STORAGE|CELERY[A-Z_]*|KUBERNETES_EXECUTOR)__"
    "|_FOLDER$|__EXECUTOR$|__EXECUTE_TASKS_NEW_PYTHON_INTERPRETER$"
)


def load_settings(*, dags_folder: Path | None = None, environ: Mapping[str, str] = os.environ) -> Settings:
    home = Path(os.path.abspath(os.path.expanduser(environ.get("WINDWARD_HOME") or "~/windward")))
    file = _read_file(home / "windward.cfg")
    sections = {name: _read_section(name, kind, environ, file) for name, kind in _SECTIONS.items()}
    settings = Settings(home, **sections)
    if (
        dags_folder is None
        and settings.dags_folder_pointer.is_file()
        and not _find("core", "dags_folder", environ, None)
    ):
        dags_folder = Path(os.fsdecode(settings.dags_folder_pointer.read_bytes()))
    if dags_folder is None:
        return settings
    core = msgspec.structs.replace(settings.core, dags_folder=str(dags_folder))
    return msgspec.structs.replace(settings, core=core)


def lookup(settings: Settings, section: str, key: str) -> str | None:
    """Any setting as text, also one that only a DAG or a provider knows."""
    section, key = section.lower(), key.lower()
    if key in ("dags_folder", "plugins_folder", "config_folder") and section == "core":
        return str(getattr(settings, key))
    if found := _find(section, key, os.environ, _read_file(settings.home / "windward.cfg")):
        return found[1]
    section, key = next((ours for ours, other in OTHER_NAMES.items() if other == (section, key)), (section, key))
    derived = {("api", "base_url"): settings.base_url, ("logging", "base_log_folder"): settings.log_folder}
    value = derived.get((section, key)) or getattr(getattr(settings, section, None), key, None)
    return None if value is None else str(value)


def parse_setting(section: str, key: str, text: str | None) -> object:
    """What a text would mean for one of our own settings. With none, its default."""
    field = {each.name: each for each in msgspec.structs.fields(_SECTIONS[section])}[key]
    return field.default if text is None else _converted(field, f"[{section}] {key}", text)


def section_values(settings: Settings, section: str) -> dict[str, str]:
    """Each key of it that has a value."""
    file, starts = _read_file(settings.home / "windward.cfg"), [variable_name(each, section, "") for each in _PREFIXES]
    keys = {*KEYS.get(section, ()), *(file.options(section) if file.has_section(section) else ())}
    keys |= {name.removeprefix(start).lower() for name in os.environ for start in starts if name.startswith(start)}
    return {key: text for key in sorted(keys) if (text := lookup(settings, section, key)) is not None}


def secrets_backend(settings: Settings) -> tuple[str, str, str] | None:
    """The setting that names one, the path of its class, and its arguments as JSON."""
    for section, key in (("workers", "secrets_backend"), ("secrets", "backend")):
        if path := lookup(settings, section, key):
            return f"[{section}] {key}", path, lookup(settings, section, f"{key}_kwargs") or "{}"
    return None


def masked_settings(settings: Settings) -> dict[str, dict[str, str | None]]:
    """Our own settings, by section, as they may be shown."""

    def shown(section: str, key: str) -> str | None:
        value = lookup(settings, section, key)
        return value and ("***" if f"__{key.upper()}" in _SERVER_ONLY else value)

    return {section: {key: shown(section, key) for key in keys} for section, keys in KEYS.items()}


def ignored_airflow_settings(environ: Mapping[str, str] = os.environ) -> list[str]:
    known = {(section, key) for section, keys in KEYS.items() for key in keys}
    honoured = {variable_name("AIRFLOW", *name) for name in (known | {*OTHER_NAMES.values()}) - NEVER_FROM_AIRFLOW}
    theirs = (name for name in environ if name.startswith("AIRFLOW__") and not name.startswith(_READ_BY_TASKS))
    return sorted(name for name in theirs if name not in honoured)


def runner_environment(settings: Settings) -> dict[str, str]:
    """Our own environment, less the server's secrets, plus the choices that a runner must share."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith(("AIRFLOW__", "WINDWARD__")) and any(part in name for part in _SERVER_ONLY))
    }
    if settings.core.plugins_folder:
        kept["WINDWARD__CORE__PLUGINS_FOLDER"] = str(settings.plugins_folder)
    if settings.core.config_folder:
        kept["WINDWARD__CORE__CONFIG_FOLDER"] = str(settings.config_folder)
    return kept | {
        "WINDWARD_HOME": str(settings.home),
        "WINDWARD__CORE__DAGS_FOLDER": str(settings.dags_folder),
        "WINDWARD__API__BASE_URL": settings.base_url,
    }


def worker_environment(settings: Settings) -> dict[str, str]:
    """The settings that decide how a DAG file is read and run, under the prefix that a worker's own can override."""
    found = _file_as_variables(settings)
    for prefix in ("AIRFLOW__", "WINDWARD__"):
        found |= {
            f"AIRFLOW__{name.removeprefix(prefix)}": text
            for name, text in os.environ.items()
            if name.startswith(prefix)
        }
    return {
        name: text
        for name, text in found.items()
        if not _NOT_FOR_WORKERS.search(name) and not any(part in name for part in _SERVER_ONLY)
    }


def environment_with_file(settings: Settings) -> dict[str, str]:
    """Return the environment, with the options of windward.cfg added as variables. Tasks can read both."""
    return {**_file_as_variables(settings), **os.environ}


def _file_as_variables(settings: Settings) -> dict[str, str]:
    file = _read_file(settings.home / "windward.cfg")
    return {
        variable_name("AIRFLOW", section, key): text
        for section in file.sections()
        for key, text in file[section].items()
    }


def _read_file(path: Path) -> configparser.ConfigParser:
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read(path, encoding="utf-8-sig")
    except (configparser.Error, UnicodeDecodeError) as error:
        line = getattr(error, "lineno", None) or next(iter(getattr(error, "errors", [])), [None])[0]
        where = f"{path}, line {line}" if line else str(path)
        raise WindwardError(
            f"{where} cannot be read. Save it as UTF-8, with [section] lines and `key = value` lines, each given once."
        ) from None
    return parser


def _read_section(section: str, kind: Any, environ: Mapping[str, str], file: configparser.ConfigParser) -> Any:
    values = {}
    for field in msgspec.structs.fields(kind):
        other = OTHER_NAMES.get((section, field.name))
        found = _find(section, field.name, environ, file) or (other and _find(*other, environ, file))
        if found:
            values[field.name] = _converted(field, *found)
    return kind(**values)


def _converted(field: msgspec.structs.FieldInfo, source: str, text: str) -> object:
    try:
        return msgspec.convert(text.upper() if field.name == "logging_level" else text, field.type, strict=False)
    except msgspec.ValidationError as error:
        problem = str(error).replace(", got `str`", "")
        raise WindwardError(f"{source} is {text!r}. {problem}; its default is {field.default}.") from None


def _find(
    section: str, key: str, environ: Mapping[str, str], file: configparser.ConfigParser | None
) -> tuple[str, str] | None:
    """The first source that sets the key, and its text."""
    is_only_ours = (section, key) in NEVER_FROM_AIRFLOW or section == BROKER_OPTIONS_SECTION
    for prefix in ("WINDWARD",) if is_only_ours else _PREFIXES:
        if text := environ.get(variable_name(prefix, section, key), "").strip():
            return variable_name(prefix, section, key), text
    if file and (text := file.get(section, key, fallback="")):
        return f"[{section}] {key} in windward.cfg", text
    return None


def variable_name(prefix: str, section: str, key: str) -> str:
    return f"{prefix}__{section.replace('.', '_')}__{key}".upper()
