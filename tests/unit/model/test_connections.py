import pytest
from hypothesis import given, strategies as st

from windward.model.connections import ConnectionSpec, connection_uri, parse_connection
from windward.model.errors import WindwardError

WORDS = st.text(st.characters(codec="utf-8"), min_size=1, max_size=8)


@given(WORDS, WORDS, WORDS)
def test_any_login_password_and_schema_survive_a_uri(login, password, schema):
    spec = ConnectionSpec(
        conn_id="c", conn_type="a_b", host="db", port=1, login=login, password=password, schema=schema
    )

    assert parse_connection("c", connection_uri(spec)) == spec


def test_an_error_does_not_quote_the_password():
    with pytest.raises(WindwardError, match="percent-encoded") as error:
        parse_connection("c", "postgres://me:hunter2#@db:x/y")

    assert "hunter2" not in str(error.value)


def test_an_unknown_field_is_named():
    with pytest.raises(WindwardError, match=r"unknown field 'pasword'\. Did you mean 'password'"):
        parse_connection("shop", '{"conn_type": "http", "pasword": "hunter22"}')
