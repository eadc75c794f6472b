import json
import math
from dataclasses import dataclass
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pendulum
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from windward.protocol.values import UndecodableError, UnencodableError, decode, encode

SCALARS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(), st.binary(), st.uuids()),
    *(st.times(), st.text(st.characters(categories=["Cs"]), max_size=1), st.sampled_from([2**64, -(10**400)])),
    *(st.dates(), st.timedeltas(), st.decimals(allow_nan=False), st.datetimes(timezones=st.none() | st.just(UTC))),
)
VALUES = st.recursive(
    SCALARS | st.sets(st.integers()) | st.frozensets(st.tuples(st.text(), st.binary())),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.just("__type__"), inner),
    max_leaves=12,
)


@dataclass
class Order:
    number: int
    placed: datetime


def types_in(value):
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return type(value), [types_in(item) for item in items]


@given(VALUES)
def test_a_value_comes_back_equal_and_of_its_type(value):
    back = decode(encode(value))

    assert (back, types_in(back)) == (value, types_in(value))


ZONES = st.sampled_from(["America/New_York", "Asia/Seoul", "Australia/Lord_Howe", "Europe/Dublin"]).map(ZoneInfo)
#: The ends of time, an hour that New York skips, and one that it has twice.
ODD_TIMES = st.sampled_from([datetime.min, datetime.max, datetime(2024, 3, 10, 2, 30), datetime(2024, 11, 3, 1, 30)])


@given(ODD_TIMES | st.datetimes(), ZONES, st.integers(0, 1))
def test_a_time_keeps_its_wall_clock_its_offset_and_its_zone(wall, zone, fold):
    moment = wall.replace(tzinfo=zone, fold=fold)

    back = decode(encode(moment))

    assert (back.isoformat(), back.tzinfo) == (moment.isoformat(), zone)


TAGS = [
    *("float", "dict", "bytes", "tuple", "set", "frozenset", "datetime", "pendulum", "date", "time", "timedelta"),
    *("decimal", "uuid", "path", "serialized", "model", "fields", "pickle", "", None, []),
]
ATOMS = st.sampled_from([None, True, -1, 10**30, 0.5, "", "x", "2024-05-06", "../../etc", "Asia", "\0", {}])
FORGED = st.recursive(
    ATOMS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.fixed_dictionaries({"__type__": st.sampled_from(TAGS)}, optional={"value": inner})
    ),
    max_leaves=6,
)


@st.composite
def damaged(draw):
    data = encode(draw(VALUES))
    at = draw(st.integers(0, len(data)))
    return data[:at] + draw(st.binary(max_size=2)) + data[at + draw(st.integers(0, 3)) :]


@settings(max_examples=300)
@given(st.binary() | damaged() | FORGED.map(lambda value: json.dumps(value).encode()))
@example(b"[" * 100_000)
@example(b"1" * 100_000)
def test_any_bytes_give_a_value_that_can_be_stored_or_one_kind_of_error(data):
    try:
        outcome = encode(decode(data))
    except UndecodableError as error:
        outcome = str(error)

    assert isinstance(outcome, bytes) or "Set it again" in outcome


@pytest.mark.parametrize("how", ["fields", "model", "serialized"])
@pytest.mark.parametrize("name", ["os:mkdir", "logging:FileHandler"])
def test_a_stored_name_calls_no_function_and_builds_no_other_class(tmp_path, how, name):
    state = {"path" if name == "os:mkdir" else "filename": str(tmp_path / "made")}

    with pytest.raises(UndecodableError, match=f"names {name}"):
        decode(json.dumps({"__type__": how, "value": [name, state]}).encode())
    assert list(tmp_path.iterdir()) == []


def test_nan_survives():
    assert math.isnan(decode(encode([math.nan]))[0])


def test_a_time_zone_and_a_class_survive():
    order = Order(1, datetime(2024, 5, 6, tzinfo=ZoneInfo("Asia/Seoul")))

    assert decode(encode(order)).placed.tzinfo.key == "Asia/Seoul"
    assert decode(encode(pendulum.datetime(2024, 5, 6, tz="Asia/Seoul"))).timezone_name == "Asia/Seoul"


def test_what_cannot_be_stored_is_named():
    loop = []
    loop.append(loop)

    with pytest.raises(UnencodableError, match="type object cannot be stored"):
        encode({"a": object()})
    with pytest.raises(UnencodableError, match="contains itself"):
        encode(loop)
    with pytest.raises(UnencodableError, match="an integer has over 4,300 digits"):
        encode(10**5000)
