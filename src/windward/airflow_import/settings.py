"""Import Airflow's settings into windward.cfg."""

import configparser
import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from windward.airflow_import.airflow_home import INDIRECT_SUFFIXES, SettingName
from windward.airflow_import.job import Baseline, ImportJob, fingerprint
from windward.model.errors import WindwardError
from windward.settings import KEYS, sources
from windward.settings.schema import LOCAL_SETTINGS

_HEADING = re.compile(r"\s*\[(.+)\]")


class SettingsFile:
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
        """None if nothing has changed."""
        return None if self.text.strip() == self._original.strip() else self.text.encode()

    def get(self, section: str, key: str) -> str | None:
        """As it was before any edit."""
        return self._parser.get(section, key, fallback="") or None

    def set(self, section: str, key: str, text: str | None) -> None:
        start, end, indent = self._place(section, key)
        value = (text or "").replace("\n", f"\n{indent}    ")
        self._lines[start:end] = f"{indent}{key} = {value}".split("\n") if text else []

    def _place(self, section: str, key: str) -> tuple[int, int, str]:
        """The lines that the key has, or else the end of its section, and how far they are indented."""
        entries = list(self._entries())
        own = [each for each in entries if each[0] == section]
        if not own:
            self._lines += [""] * bool(self._lines) + [f"[{section}]"]
            return len(self._lines), len(self._lines), ""
        _, name, start, end = next((each for each in own if each[1] == key), own[-1])
        indent = self._lines[start][: -len(self._lines[start].lstrip())]
        return start if name == key else end, end, indent

    def _entries(self) -> list[tuple[str, str | None, int, int]]:
        """Each heading and each key: its section, its name if it is a key, and its lines."""
        entries: list[tuple[str, str | None, int, int]] = []
        section, depth = "", 0
        for at, line in enumerate(self._lines):
            if not (bare := line.lstrip()) or bare.startswith(("#", ";")):
                continue
            if entries and entries[-1][1] and len(line) - len(bare) > depth:
                entries[-1] = *entries[-1][:3], at + 1
                continue
            depth, heading = len(line) - len(bare), _HEADING.match(line)
            section = heading[1] if heading else section
            entries.append((section, None if heading else re.split("[=:]", bare)[0].strip().lower(), at, at + 1))
        return entries


@contextlib.contextmanager
def replace_file(path: Path, content: bytes | None) -> Iterator[None]:
    """The file has that content from the start of the block, and is put back if the block fails."""
    if content is None:
        yield
        return
    path = path.resolve()
    before = path.read_bytes() if path.exists() else None
    try:
        _write(path, content)
    except OSError as error:
        raise WindwardError(f"{path} cannot be written: {error.strerror}. Nothing was imported.") from None
    try:
        yield
    except BaseException:
        path.unlink() if before is None else _write(path, before)
        raise


def _write(path: Path, content: bytes) -> None:
    """For its owner alone, since it may now hold a password."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


#: Of these, only the keys that Windward has too can mean anything here. Other sections are read by tasks.
_AIRFLOWS_OWN = {
    *KEYS.keys() - {"email"},
    *("admin", "atlas", "callbacks", "celery_broker_transport_options", "celery_kubernetes_executor", "cli"),
    *("celery_result_backend_transport_options", "common.io", "common_io", "connection_test", "dag_processor", "dask"),
    *("debug", "edge", "elasticsearch", "elasticsearch_configs", "execution_api", "fab", "kerberos", "kubernetes"),
    *("keycloak_auth_manager", "lineage", "local_kubernetes_executor", "metrics", "opensearch", "opensearch_configs"),
    *("profiling", "sdk", "sentry", "smart_sensor", "traces", "triggerer", "webserver", "workers"),
}
_LEFT = {
    **dict.fromkeys(sources.NEVER_FROM_AIRFLOW, "Windward has its own"),
    **{("api", key): "Airflow may still be using that address" for key in ("host", "port", "base_url")},
    **dict.fromkeys(
        [("core", "execute_tasks_new_python_interpreter"), ("scheduler", "parsing_processes")],
        "it follows the machine",
    ),
}
#: Airflow's default for each, and what follows from any other value.
_WITHOUT_EFFECT = {
    ("core", "xcom_backend"): ("BaseXCom", "XComs come as they are in the database, which may be only a reference"),
    ("core", "multi_team"): ("False", "Variables, connections and pools are for all teams here"),
    ("core", "default_impersonation"): ("", "tasks run as the server's user"),
    ("scheduler", "use_job_schedule"): ("True", "every DAG that is on follows its schedule"),
}
#: Airflow writes this into every file. Here it would come before the connection that has the real server.
_NO_MAIL_SERVER = {"smtp_host": "localhost", "smtp_port": "25", "smtp_mail_from": "airflow@example.com"}


def import_settings(job: ImportJob, file: SettingsFile) -> None:
    """A value that the user has set or removed stays so. One that an import wrote follows Airflow."""
    agreed, report = job.memo.agreed.setdefault("setting", {}), job.report
    count, wanted = report.count("settings"), _wanted(job)
    for title in agreed if job.is_same_source else ():
        section, _, key = title[1:].rpartition("] ")
        wanted.setdefault((section, key), None)
    for name, text in wanted.items():
        title, own = _title(name), _own(name, file)
        before = agreed.get(title, Baseline())
        if own == text:
            count.unchanged += text is not None
        elif fingerprint(own) != before.ours or (own is None and before.theirs):
            report.settings_left[title] = "you have set it here"
        elif not (text and own is None and _is_our_default(name, text)):
            file.set(*name, text)
            agreed[title] = Baseline(fingerprint(text), fingerprint(text))
            report.settings_taken.append(title)
            count.new += own is None
            count.removed += text is None
            count.changed += bool(own and text)


def _wanted(job: ImportJob) -> dict[SettingName, str | None]:
    left, rules = job.report.settings_left, job.source.dialect.rules
    # Written out, so that a file with the other version's marks keeps the dates that this Airflow gave it.
    wanted: dict[SettingName, str | None] = {
        ("core", "dialect"): str(job.source.dialect),
        ("scheduler", "catchup_by_default"): str(rules.catchup),
        ("scheduler", "create_cron_data_intervals"): str(rules.data_intervals),
    }
    for name, text in _given(job):
        if name in _WITHOUT_EFFECT and text.rpartition(".")[2].lower() != _WITHOUT_EFFECT[name][0].lower():
            job.report.notes.append(f"{_title(name)} has no effect in Windward: {_WITHOUT_EFFECT[name][1]}.")
        if name[0] in _AIRFLOWS_OWN and name[1] not in KEYS.get(name[0], ()):
            job.report.skip("settings that only Airflow has")
        elif why := _why_left(job, name, text):
            left[_title(name)] = why
        else:
            wanted[name] = text
    for key in ("dags", "plugins"):
        folder = _folder(job, key)
        wanted["core", f"{key}_folder"] = str(folder) if folder.is_dir() else None
    has_policies = ((config := job.home.path / "config") / f"{LOCAL_SETTINGS}.py").is_file()
    wanted["core", "config_folder"] = str(config) if has_policies else None
    return wanted


def _given(job: ImportJob) -> Iterator[tuple[SettingName, str]]:
    """Under our names. Airflow 3 reads secrets for tasks from a section of their own."""
    ours = {other: name for name, other in sources.OTHER_NAMES.items()}
    ours |= {("workers", f"secrets_{key}"): ("secrets", key) for key in ("backend", "backend_kwargs")}
    for name in sorted(job.home.names(), key=lambda name: name in ours):
        if text := job.home.get(*name):
            yield ours.get(name, name), text


def _why_left(job: ImportJob, name: SettingName, text: str) -> str | None:
    section, key = name
    if name in _LEFT:
        return _LEFT[name]
    if section in ("smtp", "secrets") and key.endswith(INDIRECT_SUFFIXES):
        job.report.notes.append(f"{_title(name)} is never followed. Set [{section}] {key.rpartition('_')[0]} itself.")
        return "it names a command or a secret"
    if section == "smtp" and not job.home.get("smtp", "smtp_user"):
        is_unset = all(job.home.get("smtp", each) in (None, usual) for each, usual in _NO_MAIL_SERVER.items())
        if is_unset and key in _NO_MAIL_SERVER:
            return "it is only Airflow's placeholder"
    try:
        if key in KEYS.get(section, ()):
            sources.parse_setting(section, key, text)
        text.encode()
    except (WindwardError, UnicodeError):
        job.report.notes.append(f"{_title(name)} has a value that Windward does not take, so the default applies.")
        return "Windward does not take its value"
    return None


def _folder(job: ImportJob, usual_name: str) -> Path:
    given = job.order.dags_folder if usual_name == "dags" else None
    return given or job.home.folder(usual_name)


def _own(name: SettingName, file: SettingsFile) -> str | None:
    names = [name, *filter(None, [sources.OTHER_NAMES.get(name)])]
    found = (os.environ.get(sources.variable_name("WINDWARD", *each)) or file.get(*each) for each in names)
    return next(filter(None, found), None)


def _is_our_default(name: SettingName, text: str) -> bool:
    with contextlib.suppress(KeyError):
        default = sources.parse_setting(*name, None)
        return default in (sources.parse_setting(*name, text), text.upper())  # Airflow writes `utc`.
    return False


def _title(name: SettingName) -> str:
    return "[{}] {}".format(*name)
