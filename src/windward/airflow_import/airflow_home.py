"""Read the settings of an Airflow home as Airflow would, from the environment and airflow.cfg."""

import configparser
import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from windward.model.errors import WindwardError
from windward.settings import invalid_config_error, variable_name
from windward.settings.schema import absolute_path

#: A section and a key.
SettingName = tuple[str, str]

DATABASE = "database", "sql_alchemy_conn"
#: Settings with these endings name a command or a secrets backend that has the value.
INDIRECT_SUFFIXES = ("_cmd", "_secret")

_LOGGING_KEYS = ("base_log_folder", "remote_logging", "remote_base_log_folder", "logging_level")
_OLD_NAMES = {
    DATABASE: ("core", "sql_alchemy_conn"),
    ("database", "sql_alchemy_schema"): ("core", "sql_alchemy_schema"),
    ("core", "max_active_tasks_per_dag"): ("core", "dag_concurrency"),
    ("core", "sensitive_var_conn_names"): ("admin", "sensitive_variable_fields"),
    ("operators", "default_queue"): ("celery", "default_queue"),
    **{("logging", key): ("core", key) for key in _LOGGING_KEYS},
}
_FOLDERS = {
    "dags": ("core", "dags_folder"),
    "plugins": ("core", "plugins_folder"),
    "logs": ("logging", "base_log_folder"),
}
_SQLITE = re.compile(r"sqlite(?:\+\w+)?:///([^?]*)")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")


class AirflowHome:
    """An Airflow home: the `given` folder, or else the one that Airflow would use."""

    def __init__(self, given: Path | None, environ: Mapping[str, str] = os.environ) -> None:
        default = absolute_path(environ.get("AIRFLOW_HOME") or "~/airflow")
        self.path, self._environ = absolute_path(given) if given else default, environ
        self.file = self.path / "airflow.cfg"
        if environ.get("AIRFLOW_CONFIG") and (self.path == default or not self.file.exists()):
            self.file = absolute_path(environ["AIRFLOW_CONFIG"])
        if self.path.is_file() or (given and not self.path.is_dir()):
            raise WindwardError(f"{self.path} is not a folder. Give Airflow's home, which holds airflow.cfg.")
        self._parser = _read_config(self.file)
        #: The home that airflow.cfg was written for, if this home is a copy or has been moved.
        self.former_path = self._former_path()

    def get(self, section: str, key: str) -> str | None:
        """Return a setting's text, or None if it is not set."""
        found = self._find((section, key), ("",))
        return found[1] if found else None

    def names(self) -> list[SettingName]:
        """Return the current names of all settings that are set."""
        names = [(section, key) for section in self._parser.sections() for key in self._parser[section]]
        sections = {section.replace(".", "_").lower(): section for section, _ in names}
        for variable in self._environ:
            section, _, key = variable.lower().removeprefix("airflow__").partition("__")
            if variable.startswith("AIRFLOW__") and section and key:
                names.append((sections.get(section, section), key))
        renamed = {old: new for new, old in _OLD_NAMES.items()}
        return list(dict.fromkeys(renamed.get(name, name) for name in names))

    def get_direct(self, name: SettingName, option: str) -> str | None:
        """Return a setting, or raise if Airflow gets it from a command or a secrets backend, which are never used."""
        if not (found := self._find(name, ("", *INDIRECT_SUFFIXES))):
            return None
        if found[0].lower().endswith(INDIRECT_SUFFIXES):
            raise WindwardError(
                f"Airflow gets its {name[1]} through {found[0]}, which the import never follows. "
                f"Give the value itself, with {option} or in {variable_name('AIRFLOW', *name)}."
            )
        return found[1]

    def database(self) -> str | Path:
        """Return the URL of Airflow's database, or the path of its SQLite file."""
        url = self.get_direct(DATABASE, "--database")
        if not url:
            return self.path / "airflow.db"
        sqlite = _SQLITE.match(url)
        if not sqlite or self._from_environment(DATABASE):
            return url
        named = self.path / sqlite[1]
        relocated, in_home = self._relocate(named), self.path / named.name
        if relocated == named and in_home.is_file() and in_home.resolve() != named.resolve():
            raise WindwardError(
                f"{self.file} names the database {named}, but the home has one too. "
                f"Say which to read, as in --database sqlite:///{in_home}"
            )
        return relocated

    def folder(self, default_name: str) -> Path:
        """Return Airflow's folder for `dags`, `plugins` or `logs`."""
        name, in_home = _FOLDERS[default_name], self.path / default_name
        bundles = self.bundles() if default_name == "dags" else []
        only_bundle = bundles[0] if len(bundles) == 1 else None
        named = self.path / (only_bundle or self.get(*name) or in_home)
        path = named if self._from_environment(name) else self._relocate(named)
        return in_home if in_home.is_dir() and not path.is_dir() else path

    def log_root(self) -> str:
        """Return the folder or the URL under which Airflow keeps task logs."""
        is_remote = (self.get("logging", "remote_logging") or "").lower() in ("true", "t", "1")
        remote = self.get("logging", "remote_base_log_folder") if is_remote else None
        return (remote or str(self.folder("logs"))).rstrip("/")

    def bundles(self) -> list[str | None]:
        """Return the folder of each Airflow 3 DAG bundle: "" for the DAG folder, and None if it is not local."""
        folders: list[str | None] = []
        try:
            for bundle in json.loads(self.get("dag_processor", "dag_bundle_config_list") or "[]"):
                is_local = bundle["classpath"].endswith(".LocalDagBundle")
                folders.append(str(bundle.get("kwargs", {}).get("path") or "") if is_local else None)
        except (ValueError, TypeError, AttributeError, KeyError):
            return [None]
        return folders

    def _former_path(self) -> Path | None:
        """Return the other home that airflow.cfg refers to, or None.

        Airflow writes its home into four settings. Two must agree, and one of those must be the database or the logs,
        since DAGs and plugins are often kept together elsewhere.
        """
        sqlite = _SQLITE.match(self._in_file(*DATABASE) or self._in_file(*_OLD_NAMES[DATABASE]))
        named = {default: Path(self._in_file(*name)) for default, name in _FOLDERS.items()}
        named["airflow.db"] = Path(sqlite[1] if sqlite else "")
        homes = {default: path.parent for default, path in named.items() if path.name == default and path.is_absolute()}
        if any(home.resolve() == self.path.resolve() for home in homes.values()):
            return None
        votes = Counter(homes.values())
        return next((homes[name] for name in ("airflow.db", "logs") if name in homes and votes[homes[name]] > 1), None)

    def _relocate(self, path: Path) -> Path:
        """Map a path in the former home to this home, unless only the former path exists."""
        if not self.former_path or not path.is_relative_to(self.former_path):
            return path
        here = self.path / path.relative_to(self.former_path)
        return here if here.exists() or not path.exists() else path

    def _from_environment(self, name: SettingName) -> bool:
        found = self._find(name, ("",))
        return found is not None and found[0].startswith("AIRFLOW__")

    def _find(self, name: SettingName, suffixes: tuple[str, ...]) -> tuple[str, str] | None:
        """Return the name of the first source that sets a setting, with one of these suffixes, and its text."""
        names = [name, _OLD_NAMES[name]] if name in _OLD_NAMES else [name]
        spellings = [(section, key + suffix) for suffix in suffixes for section, key in names]
        for section, key in spellings:
            variable = variable_name("AIRFLOW", section, key)
            if variable in self._environ:
                return variable, self._expand_variables(self._environ[variable])
        for section, key in spellings:
            if text := self._in_file(section, key):
                return f"[{section}] {key}", text
        return None

    def _in_file(self, section: str, key: str) -> str:
        try:
            text = self._parser.get(section, key, fallback="")
        except configparser.InterpolationError:
            text = self._parser.get(section, key, raw=True)
        text = text.replace("${AIRFLOW_HOME}", "{AIRFLOW_HOME}").replace("{AIRFLOW_HOME}", str(self.path))
        return self._expand_variables(text)

    def _expand_variables(self, text: str) -> str:
        known = {**self._environ, "AIRFLOW_HOME": str(self.path)}
        return os.path.expanduser(_VARIABLE.sub(lambda found: known.get(found[1] or found[2], found[0]), text.strip()))


def _read_config(path: Path) -> configparser.ConfigParser:
    parser = configparser.ConfigParser()
    try:
        parser.read_string(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        pass  # All settings may be in the environment.
    except OSError as error:
        raise WindwardError(f"{path} cannot be read: {error.strerror}. Run this as a user who may read it.") from None
    except (configparser.Error, UnicodeDecodeError) as error:
        raise invalid_config_error(path, error) from None
    return parser
