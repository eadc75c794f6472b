"""`conf` answers with the value in force, or else with Airflow's default."""

import enum
import os
from datetime import timedelta

import pytest

from windward.sdk.configuration import conf, explicit_conf
from windward.sdk.exceptions import AirflowConfigException
from windward.settings import airflow_options


@pytest.fixture(autouse=True)
def write_config(empty_home):
    def write(text):
        empty_home.mkdir(exist_ok=True)
        (empty_home / "windward.cfg").write_text(text)

    return write


def test_every_option_with_a_default_in_airflow_has_a_value(both_dialects):
    names = list(airflow_options.names_with_defaults())
    assert len(names) > 450
    everything = conf.as_dict(display_sensitive=True)
    for section, key in names:
        assert isinstance(conf.get(section, key), str)
        assert everything[section][key] == conf.get(section.upper(), key.upper())
        assert "{AIRFLOW_HOME}" not in everything[section][key]


def test_defaults_that_differ_between_airflow_2_and_3_follow_the_dialect(both_dialects):
    rules = both_dialects.dialect.rules
    assert conf.getboolean("scheduler", "catchup_by_default") is rules.catchup
    assert conf.getboolean("scheduler", "create_cron_data_intervals") is rules.data_intervals
    assert conf.get("core", "dag_ignore_file_syntax") == rules.ignore_file_syntax


def test_the_value_in_force_comes_before_airflows_default_and_that_before_a_fallback(airflow2, write_config):
    write_config("[scheduler]\ncatchup_by_default = False\ncreate_cron_data_intervals = False\n[api]\nport = 9000")
    assert conf.getboolean("scheduler", "catchup_by_default") is False
    assert conf.getboolean("scheduler", "create_delta_data_intervals") is False
    assert conf.get("core", "executor") == "LocalExecutor"
    assert conf.get("webserver", "base_url") == "http://127.0.0.1:9000"
    assert conf.getboolean("core", "load_examples") is False
    assert conf.getint("smtp", "smtp_port", fallback=1) == 25
    assert explicit_conf.getint("smtp", "smtp_port", fallback=1) == 1
    assert conf.get_default_value("api", "port") == "8080"


def test_a_renamed_option_answers_under_each_of_its_names(write_config):
    write_config("[kubernetes_executor]\nnamespace = data\n[webserver]\ninstance_name = 운영\n[core]\nparallelism = 3")
    assert conf.get("kubernetes", "NAMESPACE") == "data"
    assert conf.get("api", "instance_name") == "운영"
    assert conf.getint("core", "dag_concurrency") == 16
    assert conf.get("core", "base_log_folder") == conf.get("logging", "base_log_folder")


def test_the_servers_addresses_and_keys_are_withheld(airflow3, write_config):
    write_config(
        "[database]\nsql_alchemy_conn = postgresql://u:hunter2@db/w\n[core]\nfernet_key = hunter2\n"
        "[celery]\nbroker_url = redis://:hunter2@broker\n[webserver]\nsecret_key = hunter2\n"
        "[celery_broker_transport_options]\nsentinel_kwargs = hunter2\n[smtp]\nsmtp_password = for-tasks"
    )
    assert conf.get("core", "sql_alchemy_conn") == "airflow-db-not-allowed:///"
    assert len(conf.get("webserver", "secret_key")) == 32
    assert "hunter2" not in str(conf.as_dict(display_sensitive=True))
    assert conf.get("smtp", "smtp_password") == "for-tasks"
    assert conf.as_dict()["smtp"]["smtp_password"] == "< hidden >"


def test_values_and_fallbacks_are_converted_as_in_airflow(monkeypatch):
    color = enum.Enum("Color", "RED GREEN")
    given = {"FLAG": "true # why", "SIZE": "12", "EMPTY": "", "PATH": "$WINDWARD_HOME/x", "COLORS": "RED, BLUE"}
    for key, text in given.items():
        monkeypatch.setenv(f"AIRFLOW__SHOP__{key}", text)
    assert conf.getboolean("shop", "flag") is True
    assert conf.getboolean("shop", "missing", fallback="False") is False
    assert conf.getint("shop", "missing", fallback="3") == 3
    assert conf.getlist("shop", "missing", fallback="a, b") == ["a", "b"]
    assert conf.getlist("core", "default_impersonation") == []
    assert conf.getjson("secrets", "backend_kwargs", fallback=5) == 5
    assert conf.gettimedelta("shop", "size") == timedelta(seconds=12)
    assert conf.gettimedelta("core", "default_task_execution_timeout") is None
    assert conf.get("shop", "empty", fallback="other") == ""
    assert conf.get("shop", "path") == os.environ["WINDWARD_HOME"] + "/x"
    assert conf.getenum("shop", "missing", color, fallback="GREEN") is color.GREEN
    assert conf.getenumlist("shop", "colors", color) == [color.RED]
    with pytest.raises(AirflowConfigException, match=r"\[shop\] flag is 'true # why', but must be a whole number"):
        conf.getint("shop", "flag")
    with pytest.raises(AirflowConfigException, match="as WINDWARD__SHOP__MISSING"):
        conf.get("shop", "missing")


def test_sections_list_their_options(airflow3, write_config):
    write_config("[shop]\nsize = 12\nopen = true")
    assert conf.getsection("shop") == {"size": 12, "open": True}
    assert conf["shop"] == dict(conf.items("shop")) == {"size": "12", "open": "true"}
    assert conf.getsection("sensors") == {"default_timeout": 604800}
    assert conf.as_dict(display_source=True)["shop"]["size"] == ("12", "windward.cfg")
    assert {"shop", "kerberos"} <= set(conf.sections())
    assert conf.getsection("missing") is None
    assert not conf.has_option("email", "from_email")
    conf.set("shop", "size", "13")
    assert conf.getint("shop", "size") == 13
    conf.remove_option("shop", "size")
    assert conf.getint("shop", "size") == 12
