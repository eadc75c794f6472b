import math
from dataclasses import dataclass
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pendulum
import pytest
from hypothesis import given
from hypothesis import strategies as st

from windward.protocol.values import UnencodableError, decode, encode

SCALARS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(), st.binary(), st.uuids()),
    *(st.dates(), st.timedeltas(), st.decimals(allow_nan=False), st.datetimes(timezones=st.none() | st.just(UTC))),
)
VALUES = st.recursive(
    SCALARS | st.sets(st.integers()),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.just("__type__"), inner),
    max_leaves=12,
)


@dataclass
class Order:
    number: int
    placed: datetime


@given(VALUES)
def test_a_value_comes_back_equal_and_of_its_type(value):
    back = decode(encode(value))

    assert (back, type(back)) == (value, type(value))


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
