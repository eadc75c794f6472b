import stat

import pytest

from windward.airflow_import.airflow_home import AirflowHome
from windward.airflow_import.settings import SettingsFile
from windward.model.errors import WindwardError
from windward.settings import load_settings, lookup


def home_with(path, text, **environ):
    (path / "airflow.cfg").write_bytes(text.encode())
    return AirflowHome(path, environ)


def test_settings_resolve_as_airflows_do(tmp_path):
    text = "\ufeff[core]\r\nsql_alchemy_conn = mysql://a:50%%@db/x\r\ndags_folder = {AIRFLOW_HOME}/flows\r\n"
    home = home_with(tmp_path, text + "[mine]\r\nrate = 5%\r\nwho = $TEAM\r\n", TEAM="data")

    assert (home.database(), home.folder("dags")) == ("mysql://a:50%@db/x", tmp_path / "flows")
    assert (home.get("mine", "rate"), home.get("mine", "who")) == ("5%", "data")
    assert home_with(tmp_path, text, AIRFLOW__DATABASE__SQL_ALCHEMY_CONN="mysql://b/y").database() == "mysql://b/y"
    assert AirflowHome(None, {"AIRFLOW_HOME": str(tmp_path / "bare")}).database() == tmp_path / "bare/airflow.db"


@pytest.mark.parametrize(
    ("text", "environ", "message"),
    [
        ("[database]\nsql_alchemy_conn_cmd = touch ran", {}, r"sql_alchemy_conn_cmd.*never follows.*--database"),
        ("[database]\nsql_alchemy_conn = sqlite:///a", {"AIRFLOW__DATABASE__SQL_ALCHEMY_CONN_SECRET": "x"}, "_SECRET"),
        ("[database]\nsql_alchemy_conn = sqlite:////elsewhere/airflow.db", {}, "the home has one too"),
        ("[core]\nfernet_key = hush\nfernet_key = hush", {}, "line 3 cannot be read"),
    ],
)
def test_what_cannot_be_resolved_says_what_to_give(tmp_path, text, environ, message):
    (tmp_path / "airflow.db").touch()

    with pytest.raises(WindwardError, match=message) as refusal:
        home_with(tmp_path, text, **environ).database()

    assert "hush" not in str(refusal.value)


def test_settings_are_imported_except_the_users_own_and_airflows_paths(make_case, monkeypatch):
    case = make_case(files=False)
    case.windward.home.mkdir()
    file = case.windward.home / "windward.cfg"
    file.write_text("# Mine\n[core]\nmax_map_length = 9\n")
    case.airflow.set("default_timezone", "Asia/Seoul")
    case.airflow.set("parallelism", "0")
    case.airflow.set("smtp_host", "mail.example")
    case.airflow.add_settings("[shop]\nrate = 5%%\nregions = east\n  west\n[celery]\nbroker_url = redis://theirs")
    monkeypatch.setenv("AIRFLOW__CORE__MAX_MAP_LENGTH", "5000")
    monkeypatch.setenv("AIRFLOW__SMTP__SMTP_PASSWORD", "mail-pass")

    report = case.run()

    monkeypatch.delenv("AIRFLOW__CORE__MAX_MAP_LENGTH")
    monkeypatch.delenv("AIRFLOW__SMTP__SMTP_PASSWORD")
    settings = load_settings()
    assert (settings.core.default_timezone, settings.core.max_map_length, settings.core.parallelism) == (
        "Asia/Seoul",
        9,
        32,
    )
    assert (settings.core.fernet_key, settings.celery.broker_url, settings.logging.base_log_folder) == (None,) * 3
    assert (settings.core.executor, settings.api.host) == ("LocalExecutor", "127.0.0.1")
    assert [lookup(settings, "shop", key) for key in ("rate", "regions")] == ["5%", "east\nwest"]
    assert (lookup(settings, "smtp", "smtp_password"), stat.S_IMODE(file.stat().st_mode)) == ("mail-pass", 0o600)
    assert {"[core] max_map_length", "[core] parallelism", "[celery] broker_url"} <= report.settings_left.keys()
    assert "mail-pass" not in repr(report)

    file.write_text(file.read_text().replace("Asia/Seoul", "Europe/Rome"))
    case.airflow.set("rate", "6")
    case.run()

    assert (lookup(settings, "shop", "rate"), load_settings().core.default_timezone) == ("6", "Europe/Rome")
    assert file.read_text().startswith("# Mine\n[core]\nmax_map_length = 9\n")


def test_editing_the_file_keeps_its_other_lines(tmp_path):
    (path := tmp_path / "windward.cfg").write_text("[a]\n  x = 1\n    [more]\n  # why\n  y: 2\n\n[b]\n")
    file = SettingsFile(path)

    for section, key, text in [("a", "x", None), ("a", "z", "3\n4"), ("b", "x", "5"), ("c", "x", "6")]:
        file.set(section, key, text)

    assert file.text == "[a]\n  # why\n  y: 2\n  z = 3\n      4\n\n[b]\nx = 5\n\n[c]\nx = 6\n"


def test_airflows_cluster_policies_stay_in_force(make_case):
    case = make_case(files=False)
    (config := case.airflow.path / "config").mkdir()
    (config / "airflow_local_settings.py").touch()

    case.run()

    assert case.windward.settings.config_folder == config


def test_a_custom_xcom_backend_is_imported_with_its_section_and_the_default_is_not(make_case, monkeypatch):
    case = make_case(files=False)
    case.run()
    assert load_settings().core.xcom_backend is None

    case.airflow.set("xcom_backend", "shop.xcoms.Backend")
    with monkeypatch.context() as patch:
        patch.setenv("AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_PATH", "s3://bucket/xcoms")
        case.run()

    settings = load_settings()
    assert settings.core.xcom_backend == "shop.xcoms.Backend"
    assert lookup(settings, "common.io", "xcom_objectstorage_path") == "s3://bucket/xcoms"
