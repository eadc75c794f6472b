"""Chooses which of Airflow's settings go into windward.cfg."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from windward.migrating.airflow_home import INDIRECT, Name
from windward.migrating.job import Agreed, Job, fingerprint
from windward.migrating.settings_file import SettingsFile
from windward.model.errors import WindwardError
from windward.settings import KEYS, sources
from windward.settings.schema import LOCAL_SETTINGS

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


def choose(job: Job, file: SettingsFile) -> None:
    """A value that the user has set or removed stays so. One that an import wrote follows Airflow."""
    agreed, report = job.memo.agreed.setdefault("setting", {}), job.report
    count, wanted = report.count("settings"), _wanted(job)
    for title in agreed if job.is_same_source else ():
        section, _, key = title[1:].rpartition("] ")
        wanted.setdefault((section, key), None)
    for name, text in wanted.items():
        title, own = _title(name), _own(name, file)
        before = agreed.get(title, Agreed())
        if own == text:
            count.unchanged += text is not None
        elif fingerprint(own) != before.ours or (own is None and before.theirs):
            report.settings_left[title] = "you have set it here"
        elif not (text and own is None and _is_our_default(name, text)):
            file.set(*name, text)
            agreed[title] = Agreed(fingerprint(text), fingerprint(text))
            report.settings_taken.append(title)
            count.new += own is None
            count.removed += text is None
            count.changed += bool(own and text)


def _wanted(job: Job) -> dict[Name, str | None]:
    left, rules = job.report.settings_left, job.source.dialect.rules
    # Written out, so that a file with the other version's marks keeps the dates that this Airflow gave it.
    wanted: dict[Name, str | None] = {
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


def _given(job: Job) -> Iterator[tuple[Name, str]]:
    """Under our names. Airflow 3 reads secrets for tasks from a section of their own."""
    ours = {other: name for name, other in sources.OTHER_NAMES.items()}
    ours |= {("workers", f"secrets_{key}"): ("secrets", key) for key in ("backend", "backend_kwargs")}
    for name in sorted(job.home.names(), key=lambda name: name in ours):
        if text := job.home.get(*name):
            yield ours.get(name, name), text


def _why_left(job: Job, name: Name, text: str) -> str | None:
    section, key = name
    if name in _LEFT:
        return _LEFT[name]
    if section in ("smtp", "secrets") and key.endswith(INDIRECT):
        job.report.notes.append(f"{_title(name)} is never followed. Set [{section}] {key.rpartition('_')[0]} itself.")
        return "it names a command or a secret"
    if section == "smtp" and not job.home.get("smtp", "smtp_user"):
        is_unset = all(job.home.get("smtp", each) in (None, usual) for each, usual in _NO_MAIL_SERVER.items())
        if is_unset and key in _NO_MAIL_SERVER:
            return "it is only Airflow's placeholder"
    try:
        if key in KEYS.get(section, ()):
            sources.converted(section, key, text)
        text.encode()
    except (WindwardError, UnicodeError):
        job.report.notes.append(f"{_title(name)} has a value that Windward does not take, so the default applies.")
        return "Windward does not take its value"
    return None


def _folder(job: Job, usual_name: str) -> Path:
    given = job.order.dags_folder if usual_name == "dags" else None
    return given or job.home.folder(usual_name)


def _own(name: Name, file: SettingsFile) -> str | None:
    names = [name, *filter(None, [sources.OTHER_NAMES.get(name)])]
    found = (os.environ.get(sources.variable("WINDWARD", *each)) or file.get(*each) for each in names)
    return next(filter(None, found), None)


def _is_our_default(name: Name, text: str) -> bool:
    with contextlib.suppress(KeyError):
        default = sources.converted(*name, None)
        return default in (sources.converted(*name, text), text.upper())  # Airflow writes `utc`.
    return False


def _title(name: Name) -> str:
    return "[{}] {}".format(*name)
