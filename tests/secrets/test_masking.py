import json
from urllib.parse import quote

from windward.protocol import values
from windward.secrets.masking import MAX_PER_VALUE, Masker, secrets_in, secrets_of_environment, secrets_of_xcom


def test_a_secret_is_masked_as_it_appears_in_urls_reprs_and_json():
    secret = 'a"b\\c d/é'

    masked = Masker([secret]).mask(f"{secret} {quote(secret, safe='')} {secret!r} {json.dumps(secret)}")

    assert masked == "*** *** '***' \"***\""


def test_only_what_has_a_sensitive_name_is_a_secret():
    environment = {
        "AIRFLOW_VAR_REGION": "seoul",
        "AIRFLOW_VAR_API_KEY": "key-1",
        "AIRFLOW_VAR_SETUP": '{"host": "db", "auth": {"password": "pass-2"}}',
        "AIRFLOW_CONN_DB": "postgres://me:pass%403@db/x?token=tok-4&sslmode=off",
    }

    assert set(secrets_of_environment(environment)) == {"key-1", "pass-2", "pass@3", "tok-4"}


def test_a_secret_is_masked_as_bytes_are_printed():
    assert Masker(["pässwört-비밀"]).mask(str("pässwört-비밀".encode())) == "b'***'"


def test_numbers_under_a_sensitive_name_are_hidden_but_flags_are_not():
    value = {"password": 73519246, "pwd": 7, "use_token": True, "copy": 73519246, "port": 5432}

    assert Masker().mask_value(value) == value | {"password": "***", "pwd": "***", "copy": "***"}


def test_a_masker_follows_the_one_that_it_is_within_and_adds_nothing_to_it():
    server = Masker()
    task = Masker(["word"], within=server)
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
