"""Import Airflow's settings into windward.cfg."""

import configparser
import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from windward.airflow_import.airflow_home import INDIRECT_SUFFIXES, SettingName
from windward.airflow_import.job import Baseline, ImportJob, fingerprint
from windward.model.errors import WindwardError
from windward.settings import KEYS, NEVER_FROM_AIRFLOW, OTHER_NAMES, parse_setting, variable_name
from windward.settings.schema import LOCAL_SETTINGS, Core

_HEADING = re.compile(r"\s*\[(.+)\]")

#: From these sections, only keys that Windward has too are imported. All other sections are imported for tasks to read.
_AIRFLOW_SECTIONS = {
    *KEYS.keys() - {"email"},
    *("admin", "atlas", "callbacks", "celery_broker_transport_options", "celery_kubernetes_executor", "cli"),
    *("celery_result_backend_transport_options", "connection_test", "dag_processor", "dask"),
    *("debug", "edge", "elasticsearch", "elasticsearch_configs", "execution_api", "fab", "kerberos", "kubernetes"),
    *("keycloak_auth_manager", "lineage", "local_kubernetes_executor", "metrics", "opensearch", "opensearch_configs"),
    *("profiling", "sdk", "sentry", "smart_sensor", "traces", "triggerer", "webserver", "workers"),
}
#: The settings of the object storage XCom backend.
_XCOM_SECTION = "common.io"
#: Settings that are never imported, each with the reason.
_NOT_IMPORTED = {
    **dict.fromkeys(NEVER_FROM_AIRFLOW, "Windward has its own"),
    **{("api", key): "Airflow may still be using that address" for key in ("host", "port", "base_url")},
    ("core", "execute_tasks_new_python_interpreter"): "its default depends on the machine",
    ("scheduler", "parsing_processes"): "its default depends on the machine",
}
#: Settings that Windward ignores, each with Airflow's default and what happens if it has another value.
_WITHOUT_EFFECT = {
    ("core", "multi_team"): ("False", "Variables, connections and pools are for all teams here"),
    ("core", "default_impersonation"): ("", "tasks run as the server's user"),
    ("scheduler", "use_job_schedule"): ("True", "every unpaused DAG follows its schedule"),
}
#: Airflow writes these into every file. In Windward they would override the connection that has the real server.
_PLACEHOLDER_SMTP = {"smtp_host": "localhost", "smtp_port": "25", "smtp_mail_from": "airflow@example.com"}


@dataclass
class _Entry:
    """A section heading or a key in a .cfg file, with the range of its lines."""

    section: str
    key: str | None
    start: int
    end: int


class SettingsFile:
    """Edits windward.cfg in memory, line by line, so that the user's comments and order are kept."""

    def __init__(self, path: Path) -> None:
        self._original = path.read_text("utf-8-sig") if path.exists() else ""
        self._lines = self._original.removesuffix("\n").split("\n") if self._original else []
        self._parser = configparser.ConfigParser(interpolation=None)
        self._parser.read_string(self._original)

    @property
    def text(self) -> str:
        return "".join(f"{line}\n" for line in self._lines)

    @property
    def content(self) -> bytes | None:
        """The new content, or None if nothing has changed."""
        return None if self.text.strip() == self._original.strip() else self.text.encode()

    def get(self, section: str, key: str) -> str | None:
        """Return a setting's text as it was before any edit, or None."""
        return self._parser.get(section, key, fallback="") or None

    def set(self, section: str, key: str, text: str | None) -> None:
        """Set a setting, or remove it if `text` is None."""
        start, end, indent = self._locate(section, key)
        value = (text or "").replace("\n", f"\n{indent}    ")
        self._lines[start:end] = f"{indent}{key} = {value}".split("\n") if text else []

    def _locate(self, section: str, key: str) -> tuple[int, int, str]:
        """Return the range and the indent of a key's lines. For a new key, the range is empty and ends its section."""
        entries = [entry for entry in self._entries() if entry.section == section]
        if not entries:
            self._lines += ["", f"[{section}]"] if self._lines else [f"[{section}]"]
            return len(self._lines), len(self._lines), ""
        entry = next((entry for entry in entries if entry.key == key), entries[-1])
        line = self._lines[entry.start]
        return entry.start if entry.key == key else entry.end, entry.end, line.removesuffix(line.lstrip())

    def _entries(self) -> list[_Entry]:
        entries: list[_Entry] = []
        section, entry_indent = "", 0
        for number, line in enumerate(self._lines):
            text = line.lstrip()
            if not text or text.startswith(("#", ";")):
                continue
            indent = len(line) - len(text)
            if entries and entries[-1].key and indent > entry_indent:  # It continues a value.
                entries[-1].end = number + 1
                continue
            entry_indent, heading = indent, _HEADING.match(line)
            section = heading[1] if heading else section
            key = None if heading else re.split("[=:]", text)[0].strip().lower()
            entries.append(_Entry(section, key, number, number + 1))
        return entries


@contextlib.contextmanager
def replace_file(path: Path, content: bytes | None) -> Iterator[None]:
    """Write new content to a file, and restore the old content if the block raises. None leaves the file alone."""
    if content is None:
        yield
        return
    path = path.resolve()
    before = path.read_bytes() if path.exists() else None
    try:
        _write_private(path, content)
    except OSError as error:
        raise WindwardError(f"{path} cannot be written: {error.strerror}. Nothing was imported.") from None
    try:
        yield
    except BaseException:
        if before is None:
            path.unlink()
        else:
            _write_private(path, before)
        raise


def import_settings(job: ImportJob, file: SettingsFile) -> None:
    """Update `file` from Airflow's settings. Values that the user has set or removed in Windward are kept."""
    baselines, report = job.state.baselines.setdefault("setting", {}), job.report
    count, wanted = report.count("settings"), _settings_to_import(job)
    if job.is_same_source:  # Remove what an earlier import wrote and Airflow no longer has.
        for title in baselines:
            section, _, key = title[1:].rpartition("] ")
            wanted.setdefault((section, key), None)
    for name, text in wanted.items():
        title, local = _title(name), _local_value(name, file)
        before = baselines.get(title, Baseline())
        if local == text:
            count.unchanged += text is not None
        elif fingerprint(local) != before.ours or (local is None and before.theirs):
            report.settings_left[title] = "you have set it here"
        elif not (text and local is None and _is_our_default(name, text)):
            file.set(*name, text)
            baselines[title] = Baseline(fingerprint(text), fingerprint(text))
            report.settings_taken.append(title)
            count.record(existed=local is not None, exists=text is not None)


def _write_private(path: Path, content: bytes) -> None:
    """Replace a file atomically, and make it readable only by its owner, since it may now hold a password."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def _settings_to_import(job: ImportJob) -> dict[SettingName, str | None]:
    left, rules = job.report.settings_left, job.source.dialect.rules
    # Explicit values, so that a file that looks like the other dialect keeps the dates that this Airflow gave it.
    wanted: dict[SettingName, str | None] = {
        ("core", "dialect"): str(job.source.dialect),
        ("scheduler", "catchup_by_default"): str(rules.catchup),
        ("scheduler", "create_cron_data_intervals"): str(rules.data_intervals),
    }
    if job.source.version >= (3, 4):  # Its default differs from that of earlier versions, which is Windward's.
        wanted["scheduler", "batch_asset_events"] = "False"
    has_xcom_backend = Core(xcom_backend=job.home.get("core", "xcom_backend")).has_xcom_backend
    unused_sections = _AIRFLOW_SECTIONS if has_xcom_backend else {*_AIRFLOW_SECTIONS, _XCOM_SECTION}
    for name, text in _airflow_settings(job):
        if name in _WITHOUT_EFFECT and text.rpartition(".")[2].lower() != _WITHOUT_EFFECT[name][0].lower():
            job.note(f"{_title(name)} has no effect in Windward: {_WITHOUT_EFFECT[name][1]}.")
        if name[0] in unused_sections and name[1] not in KEYS.get(name[0], ()):
            job.report.skip("settings that only Airflow has")
        elif reason := _reason_to_skip(job, name, text):
            left[_title(name)] = reason
        else:
            wanted[name] = text
    for key in ("dags", "plugins"):
        folder = job.options.dags_folder if key == "dags" and job.options.dags_folder else job.home.folder(key)
        wanted["core", f"{key}_folder"] = str(folder) if folder.is_dir() else None
    config = job.home.path / "config"
    wanted["core", "config_folder"] = str(config) if (config / f"{LOCAL_SETTINGS}.py").is_file() else None
    return wanted


def _airflow_settings(job: ImportJob) -> Iterator[tuple[SettingName, str]]:
    """Yield Airflow's settings under Windward's names. Airflow 3's `[workers]` secrets backend comes last and wins."""
    ours = {other: name for name, other in OTHER_NAMES.items()}
    ours |= {("workers", f"secrets_{key}"): ("secrets", key) for key in ("backend", "backend_kwargs")}
    # An environment variable has no dot in the section's name.
    ours |= {(section, key): (_XCOM_SECTION, key) for section, key in job.home.names() if section == "common_io"}
    for name in sorted(job.home.names(), key=lambda name: name in ours):
        if text := job.home.get(*name):
            yield ours.get(name, name), text


def _reason_to_skip(job: ImportJob, name: SettingName, text: str) -> str | None:
    section, key = name
    if name in _NOT_IMPORTED:
        return _NOT_IMPORTED[name]
    if section in ("smtp", "secrets") and key.endswith(INDIRECT_SUFFIXES):
        job.note(f"{_title(name)} is never followed. Set [{section}] {key.rpartition('_')[0]} itself.")
        return "it names a command or a secret"
    if section == "smtp" and not job.home.get("smtp", "smtp_user"):
        is_unset = all(job.home.get("smtp", name) in (None, value) for name, value in _PLACEHOLDER_SMTP.items())
        if is_unset and key in _PLACEHOLDER_SMTP:
            return "it is only Airflow's placeholder"
    try:
        if key in KEYS.get(section, ()):
            parse_setting(section, key, text)
        text.encode()
    except (WindwardError, UnicodeError):
        job.note(f"{_title(name)} has a value that Windward does not accept, so the default applies.")
        return "Windward does not accept its value"
    return None


def _local_value(name: SettingName, file: SettingsFile) -> str | None:
    """Return the text that Windward's own environment or file gives a setting, under either of its names."""
    for section, key in (name, OTHER_NAMES.get(name, name)):
        if text := os.environ.get(variable_name("WINDWARD", section, key)) or file.get(section, key):
            return text
    return None


def _is_our_default(name: SettingName, text: str) -> bool:
    if name == ("core", "xcom_backend"):
        return not Core(xcom_backend=text).has_xcom_backend
    with contextlib.suppress(KeyError):
        default = parse_setting(*name, None)
        return default in (parse_setting(*name, text), text.upper())  # Airflow writes `utc`.
    return False


def _title(name: SettingName) -> str:
    return "[{}] {}".format(*name)
