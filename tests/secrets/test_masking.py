import json
from urllib.parse import quote

from windward.secrets.masking import Masker, secrets_of_environment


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
