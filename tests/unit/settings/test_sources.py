import re

import msgspec
import pytest

from windward.model.errors import WindwardError
from windward.settings import Settings, ignored_airflow_settings, load_settings, runner_environment
from windward.worker.supervisor.supervisor import Supervisor

from support.instance import ROOT


def test_a_secret_setting_of_the_file_is_masked_in_logs(empty_home):
    empty_home.mkdir()
    (empty_home / "windward.cfg").write_text("[smtp]\nsmtp_password = k7-Zq91-xw4T\nsmtp_host = mail.example.com\n")

    masker = Supervisor(load_settings(), owner="test").masker

    assert masker.mask("k7-Zq91-xw4T at mail.example.com") == "*** at mail.example.com"


def test_windwards_variable_beats_airflows_which_beats_the_file(empty_home, monkeypatch):
    empty_home.mkdir()
    (empty_home / "windward.cfg").write_bytes("\ufeff[core]\r\n# 설정\r\nparallelism = 1\r\n".encode())
    seen = [load_settings().core.parallelism]
    for value, name in enumerate(("AIRFLOW__CORE__PARALLELISM", "WINDWARD__CORE__PARALLELISM"), 2):
        monkeypatch.setenv(name, str(value))
        seen.append(load_settings().core.parallelism)

    assert seen == [1, 2, 3]


def test_a_bad_value_names_where_it_came_from(empty_home, monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__PARALLELISM", "many")

    with pytest.raises(WindwardError, match=r"AIRFLOW__CORE__PARALLELISM is 'many'.*default is 32"):
        load_settings()


def test_airflows_key_is_ignored_and_no_key_reaches_a_runner(empty_home, monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__FERNET_KEY", "theirs")
    assert load_settings().core.fernet_key is None
    assert ignored_airflow_settings() == ["AIRFLOW__CORE__FERNET_KEY"]

    monkeypatch.setenv("WINDWARD__CORE__FERNET_KEY", "ours")
    assert not {"theirs", "ours"} & set(runner_environment(load_settings()).values())


def test_a_package_s_own_section_is_not_reported_as_ignored():
    given = {"AIRFLOW__COSMOS__ENABLE_TELEMETRY": "False", "AIRFLOW__TRIGGERER__CAPACITY": "5"}

    assert ignored_airflow_settings(given) == ["AIRFLOW__TRIGGERER__CAPACITY"]


def test_every_setting_is_in_the_manual():
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/settings.md").read_text("utf-8")))
    sections = [field.type for field in msgspec.structs.fields(Settings) if field.name != "home"]

    assert {key for section in sections for key in section.__struct_fields__} - documented == set()
