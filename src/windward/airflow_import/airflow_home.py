"""An Airflow home, with its settings as Airflow would find them."""

import configparser
import contextlib
import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from windward.model.errors import WindwardError

SettingName = tuple[str, str]

DATABASE = "database", "sql_alchemy_conn"
#: Settings with these endings name a command or a secrets backend that has the value.
INDIRECT_SUFFIXES = ("_cmd", "_secret")

_OLD_NAMES = {
    DATABASE: ("core", "sql_alchemy_conn"),
    ("database", "sql_alchemy_schema"): ("core", "sql_alchemy_schema"),
    ("core", "max_active_tasks_per_dag"): ("core", "dag_concurrency"),
    ("core", "sensitive_var_conn_names"): ("admin", "sensitive_variable_fields"),
    ("operators", "default_queue"): ("celery", "default_queue"),
    **{
        ("logging", key): ("core", key)
        for key in ("base_log_folder", "remote_logging", "remote_base_log_folder", "logging_level")
    },
}
_FOLDERS = {
    "dags": ("core", "dags_folder"),
    "plugins": ("core", "plugins_folder"),
    "logs": ("logging", "base_log_folder"),
}
_SQLITE = re.compile(r"sqlite(?:\+\w+)?:///([^?]*)")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")


class AirflowHome:
    def __init__(self, given: Path | None, environ: Mapping[str, str] = os.environ) -> None:
        usual = _absolute(environ.get("AIRFLOW_HOME") or "~/airflow")
        self.path, self._environ = _absolute(given) if given else usual, environ
        self.file = self.path / "airflow.cfg"
        if (other := environ.get("AIRFLOW_CONFIG")) and (self.path == usual or not self.file.exists()):
            self.file = _absolute(other)
        if self.path.is_file() or (given and not self.path.is_dir()):
            raise WindwardError(f"{self.path} is not a folder. Give Airflow's home, which holds airflow.cfg.")
        self._parser = _parsed(self.file)
        #: Set if its file speaks of another place, as that of a copy does.
        self.former_path = self._former_path()

    def get(self, section: str, key: str) -> str | None:
        found = self._find((section, key), ("",))
        return found[1] if found else None

    def names(self) -> list[SettingName]:
        """Of all that is set, under today's names."""
        in_file = [(section, key) for section in self._parser.sections() for key in self._parser[section]]
        dotted = {section.replace(".", "_").lower(): section for section, _ in in_file}
        parts = (name.lower().split("__", 2)[1:] for name in self._environ if name.startswith("AIRFLOW__"))
        given = [*in_file, *((dotted.get(each[0], each[0]), each[1]) for each in parts if len(each) == 2 and all(each))]
        renamed = {old: new for new, old in _OLD_NAMES.items()}
        return list(dict.fromkeys(renamed.get(name, name) for name in given))

    def guarded(self, name: SettingName, option: str) -> str | None:
        """A setting that Airflow may get from a command or a secrets backend. Neither is ever asked."""
        if not (found := self._find(name, ("", *INDIRECT_SUFFIXES))):
            return None
        if found[0].lower().endswith(INDIRECT_SUFFIXES):
            raise WindwardError(
                f"Airflow gets its {name[1]} by way of {found[0]}, which the import never follows. "
                f"Give the value itself, with {option} or in {_variable(*name)}."
            )
        return found[1]

    def database(self) -> str | Path:
        """A URL, or an SQLite file."""
        if not (url := self.guarded(DATABASE, "--database")):
            return self.path / "airflow.db"
        if not (sqlite := _SQLITE.match(url)) or self._from_environment(DATABASE):
            return url
        named = self.path / sqlite[1]
        if (path := self._moved(named)) != named:
            return path
        if (nearby := self.path / named.name).is_file() and nearby.resolve() != named.resolve():
            raise WindwardError(
                f"{self.file} names the database {named}, but the home has one too. "
                f"Say which to read, as in --database sqlite:///{nearby}"
            )
        return named

    def folder(self, usual_name: str) -> Path:
        """That of `dags`, `plugins` or `logs`."""
        name, nearby = _FOLDERS[usual_name], self.path / usual_name
        named = self.path / ((usual_name == "dags" and self._only_bundle()) or self.get(*name) or nearby)
        path = named if self._from_environment(name) else self._moved(named)
        return nearby if nearby.is_dir() and not path.is_dir() else path

    def log_root(self) -> str:
        is_remote = (self.get("logging", "remote_logging") or "").lower() in ("true", "t", "1")
        remote = self.get("logging", "remote_base_log_folder") if is_remote else None
        return (remote or str(self.folder("logs"))).rstrip("/")

    def bundles(self) -> list[str | None]:
        """The folder of each of Airflow 3's DAG bundles; "" for the DAG folder, and None for one that is not local."""
        with contextlib.suppress(ValueError, TypeError, AttributeError, KeyError):
            listed = json.loads(self.get("dag_processor", "dag_bundle_config_list") or "[]")
            return [
                str(each.get("kwargs", {}).get("path") or "") if each["classpath"].endswith(".LocalDagBundle") else None
                for each in listed
            ]
        return [None]

    def _only_bundle(self) -> str | None:
        return bundles[0] if len(bundles := self.bundles()) == 1 else None

    def _former_path(self) -> Path | None:
        """Airflow writes its home into four settings. DAGs and plugins alone are often kept together elsewhere."""
        sqlite = _SQLITE.match(self._in_file(*DATABASE) or self._in_file(*_OLD_NAMES[DATABASE]))
        named = {usual: Path(self._in_file(*name)) for usual, name in _FOLDERS.items()}
        named["airflow.db"] = Path(sqlite[1] if sqlite else "")
        homes = {usual: path.parent for usual, path in named.items() if path.name == usual and path.is_absolute()}
        if any(each.resolve() == self.path.resolve() for each in homes.values()):
            return None
        votes = Counter(homes.values())
        return next((homes[each] for each in ("airflow.db", "logs") if each in homes and votes[homes[each]] > 1), None)

    def _moved(self, path: Path) -> Path:
        if not self.former_path or not path.is_relative_to(self.former_path):
            return path
        here = self.path / path.relative_to(self.former_path)
        return here if here.exists() or not path.exists() else path

    def _from_environment(self, name: SettingName) -> bool:
        found = self._find(name, ("",))
        return found is not None and found[0].startswith("AIRFLOW__")

    def _find(self, name: SettingName, endings: tuple[str, ...]) -> tuple[str, str] | None:
        """The first source that sets it, and its text."""
        spellings = [(each[0], each[1] + end) for end in endings for each in (name, _OLD_NAMES.get(name)) if each]
        for section, key in spellings:
            if (text := self._environ.get(_variable(section, key))) is not None:
                return _variable(section, key), self._expanded(text)
        for section, key in spellings:
            if text := self._in_file(section, key):
                return f"[{section}] {key}", text
        return None

    def _in_file(self, section: str, key: str) -> str:
        try:
            text = self._parser.get(section, key, fallback="")
        except configparser.InterpolationError:
            text = self._parser.get(section, key, raw=True)
        return self._expanded(
            text.replace("${AIRFLOW_HOME}", "{AIRFLOW_HOME}").replace("{AIRFLOW_HOME}", str(self.path))
        )

    def _expanded(self, text: str) -> str:
        known = {**self._environ, "AIRFLOW_HOME": str(self.path)}
        return os.path.expanduser(_VARIABLE.sub(lambda found: known.get(found[1] or found[2], found[0]), text.strip()))


def _parsed(path: Path) -> configparser.ConfigParser:
    parser = configparser.ConfigParser()
    try:
        parser.read_string(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        pass  # All of it may be in the environment.
    except OSError as error:
        raise WindwardError(f"{path} cannot be read: {error.strerror}. Run this as a user who may read it.") from None
    except (configparser.Error, UnicodeDecodeError) as error:
        line = getattr(error, "lineno", None) or next(iter(getattr(error, "errors", [])), [None])[0]
        raise WindwardError(
            f"{path}{f', line {line}' if line else ''} cannot be read. "
            "It must be UTF-8, with [section] lines and `key = value` lines, each given once."
        ) from None
    return parser


def _variable(section: str, key: str) -> str:
    return f"AIRFLOW__{section.replace('.', '_')}__{key}".upper()


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))
