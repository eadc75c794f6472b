import json
from urllib.parse import quote

import pytest

from windward.protocol import values
from windward.secrets.masking import (
    MAX_PER_VALUE,
    MAX_RECENT,
    Masker,
    SharedMasker,
    secrets_in,
    secrets_of_environment,
    secrets_of_variable,
    secrets_of_xcom,
)


def test_a_secret_is_masked_as_it_appears_in_urls_reprs_and_json():
    secret = 'a"b\\c d/é'

    masked = Masker([secret]).mask(f"{secret} {quote(secret, safe='')} {secret!r} {json.dumps(secret)}")

    assert masked == "*** *** '***' \"***\""


def test_only_what_has_a_sensitive_name_is_a_secret():
    environment = {
        "AIRFLOW_VAR_REGION": "seoul",
        "AIRFLOW_VAR_API_KEY": "key-1",
        "AIRFLOW_VAR_SETUP": '{"host": "db", "auth": {"password": "pass-2"}}',
        "AIRFLOW_CONN_DB": "postgres://me:pass%403@db/x?token=token-4&sslmode=off",
    }

    assert set(secrets_of_environment(environment)) == {"key-1", "pass-2", "pass@3", "token-4"}


def test_a_secret_is_masked_as_bytes_are_printed():
    assert Masker(["pässwört-비밀"]).mask(str("pässwört-비밀".encode())) == "b'***'"


def test_numbers_under_a_sensitive_name_are_hidden_but_flags_are_not():
    value = {"password": 73519246, "pwd": 7, "use_token": True, "copy": 73519246, "port": 5432}

    assert Masker().mask_value(value) == value | {"password": "***", "pwd": "***", "copy": "***"}


def test_a_nested_masker_inherits_its_parents_secrets_and_adds_none_to_it():
    server = Masker()
    task = Masker(["word"], parent=server)
    server.add(["sword-fish"])

    assert (task.mask("sword-fish word"), server.mask("word")) == ("*** ***", "word")


def test_an_xcom_brings_a_bounded_number_of_secrets():
    encoded = values.encode({"rows": 12345, "tokens": tuple(f"word-{n}" for n in range(5000))})

    assert secrets_of_xcom("return_value", encoded) == [f"word-{n}" for n in range(MAX_PER_VALUE)]


def test_a_number_is_secret_only_under_a_name_that_ends_in_a_sensitive_word():
    value = {"db_password": 73519246, "max_tokens": 4096, "secret": {"port": 5432, "key": "text"}}

    assert Masker().mask_value(value) == {
        "db_password": "***",
        "max_tokens": 4096,
        "secret": {"port": 5432, "key": "***"},
    }
    assert list(secrets_in(value)) == ["73519246", "text"]


@pytest.mark.parametrize(
    "name",
    [
        "X-API-Key",
        "stripe-api-key",
        "apiKey",
        "API KEY",
        "api.key",
        "AccessKeyId",
        "Private-Key",
        "PASS_WORD",
        "PinCode",
    ],
)
def test_a_name_is_sensitive_whatever_its_separators_and_case(name):
    value = {"headers": {name: "s3cret"}}

    assert Masker().mask_value(value, more_names="pin_code") == {"headers": {name: "***"}}
    assert secrets_of_variable(name, "s3cret", "pin_code") == ["s3cret"]
    assert secrets_of_xcom("return_value", values.encode(value), "pin_code") == ["s3cret"]


@pytest.mark.parametrize("name", ["ship_to_kenya", "sec_retention", "map_wd_id", "api_url"])
def test_letters_of_neighbouring_words_make_no_sensitive_name(name):
    assert secrets_of_variable(name, "s3cret") == []


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("webhook_enabled", "true"),
        ("use_token", "False"),
        ("api_key", "null"),
        ("max_tokens", "4096"),
        ("maxToken", "4096"),
        ("prompt_tokens", "1000000"),
        ("token_price", "0.002"),
        ("token_ttl", "30 minutes"),
        ("token_type", "Bearer"),
        ("PASSWORD_MIN_LENGTH", "12"),
        ("secret_name", "prod/warehouse"),
        ("aws_secrets_region", "us-east-1"),
        ("password_changed_on", "2024-05-06"),
        ("token_expires_at", "2024-05-06T07:08:09.5+00:00"),
    ],
)
def test_flags_and_plain_settings_are_not_secrets(key, text):
    assert secrets_of_variable(key, text) == secrets_of_variable("settings", json.dumps({key: text})) == []
    assert Masker().mask_value({key: text}) == {key: text}


@pytest.mark.parametrize(
    ("key", "text"),
    [("db_password", "4096"), ("api_key_prod", "81726354"), ("webhook_url", "https://h/T0"), ("license_type", "gold")],
)
def test_what_only_looks_like_a_setting_is_a_secret(key, text):
    assert set(secrets_of_variable(key, text, "license_type")) == {text}


def test_a_common_password_in_the_environment_is_masked_only_within_its_connection():
    uri = "postgres://postgres:postgres@db/shop"

    masker = SharedMasker(secrets_of_environment({"AIRFLOW_CONN_DB": uri}))

    assert masker.mask(f"postgres is up; AIRFLOW_CONN_DB={uri}") == "postgres is up; AIRFLOW_CONN_DB=***"


def test_a_secret_setting_in_the_environment_is_masked():
    environment = {
        "AIRFLOW__SMTP__SMTP_PASSWORD": "mail-s3cret",
        "AIRFLOW__SMTP__SMTP_HOST": "mail.example",
        "AIRFLOW__OTHER__PASSWORD": "airflow",
        "WINDWARD__WORKERS__SECRETS_BACKEND": "company.vault.Backend",
        "WINDWARD__WORKERS__SECRETS_BACKEND_KWARGS": '{"token": "vault-s3cret", "mount_point": "team-data"}',
    }

    assert SharedMasker(secrets_of_environment(environment)).own_secrets == ["mail-s3cret", "vault-s3cret"]


def test_a_server_masks_no_short_or_common_value():
    common, distinctive = ["postgres", "Airflow", "ab12", "12345678", "development"], ["hunter2", "supersecret"]
    common.append("2024-05-06")
    masker = SharedMasker()

    masker.set_source("connection db", [*common, distinctive[0]])
    masker.add_recent([*common, distinctive[1]])

    assert masker.own_secrets == distinctive


def test_a_server_masks_no_common_line_of_a_longer_secret():
    secret = "postgres\n5432\nhunter2-and-more"
    server = SharedMasker()
    server.set_source("variable db_secret", [secret])

    assert server.mask("postgres on 5432 with hunter2-and-more") == "postgres on 5432 with ***"
    assert Masker([secret], parent=server).mask("postgres on 5432") == "*** on ***"


def test_a_server_keeps_a_bounded_number_of_tokens_and_all_present_secrets():
    masker = SharedMasker(["from-environment"])
    masker.set_source("connection db", ["BEGIN KEY\nold-password"])
    masker.set_source("connection db", ["BEGIN KEY\nnew-password"])
    masker.add_recent(["from-environment", "BEGIN KEY\nnew-password"])
    assert masker.mask("old-password") == "***"

    for number in range(3 * MAX_RECENT):
        masker.add_recent([f"token-{number:04}"])
        masker.set_source("variable rotating_token", [f"rotating-{number:04}"])

    assert len(masker.own_secrets) == MAX_RECENT + 3
    assert masker.mask("from-environment, BEGIN KEY, new-password, token-0767") == "***, ***, ***, ***"
    assert masker.mask("old-password token-0000") == "old-password token-0000"


@pytest.mark.parametrize(
    "text",
    ["http://host:8080?to=ana@example.com", '{"url":"http://h:80","to":"a@b"}', "ssh://git@host", "db://me:{pw}@host"],
)
def test_a_port_or_a_placeholder_in_a_url_is_no_password(text):
    assert secrets_of_variable("target", text) == []


def test_a_short_or_common_secret_of_a_variable_in_the_environment_is_masked_only_within_that():
    environment = {"AIRFLOW_VAR_PWD": "on3", "AIRFLOW_VAR_DB": "postgres://me:postgres@db"}

    masker = SharedMasker(secrets_of_environment(environment))

    assert masker.mask("on3 postgres AIRFLOW_VAR_PWD=on3 postgres://me:postgres@db") == "on3 postgres *** ***"
