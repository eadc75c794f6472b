import jsonschema
import pytest

from windward.model.params import schema_problem

VALID = {
    "date-time": ["2024-05-06T09:00:00+09:00", "2024-02-29t23:59:59.123456789z"],
    "duration": ["P1DT12H", "PT0.5S", "P2W", "P1Y2M3DT4H5M6S", "-PT15M"],
    "uri": [
        "https://a:b@example.com:8080/a%20b?c=d+e#f",
        "s3://bucket/key",
        "mailto:a@b.c",
        "http://[::1]/",
        "file:///a",
    ],
    "uri-reference": ["", "../a:b?c", "//host/a", "s3://bucket"],
}
INVALID = {
    "date-time": ["yesterday", "2024-05-06", "2024-05-06T09:00:00", "2023-02-29T00:00:00Z", "2024-05-06T09:00:00Z\n"],
    "duration": ["", "5 minutes", "P", "PT", "P1DT", "P1H", "PT1D", "P1", "P\u0661D"],
    "uri": ["", "not a uri", "example.com/a", "http://a b", "http://a/%zz", "http://a:b/", "http://[a]", "s3://판매"],
    "uri-reference": ["a b", "1:b", "#a#b"],
}


@pytest.fixture(autouse=True)
def no_optional_checkers(monkeypatch):
    """As on a plain install, whatever else the development environment has brought in."""
    for name in VALID:
        monkeypatch.delitem(jsonschema.FormatChecker.checkers, name, raising=False)


@pytest.mark.parametrize("name", VALID)
def test_a_param_takes_only_text_of_its_format(name):
    schema = {"type": ["string", "null"], "format": name}

    assert [value for value in [None, *VALID[name], *INVALID[name]] if schema_problem(value, schema)] == INVALID[name]


def test_the_error_shows_a_valid_value():
    assert schema_problem("1h", {"format": "duration"}) == "'1h' is not a 'duration', such as P1DT12H"
