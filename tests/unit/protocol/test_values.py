import collections
import enum
import json
import math
import threading
import time as clock
from dataclasses import InitVar, dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import dateutil.tz
import numpy
import pandas
import pendulum
import polars
import pydantic
import pytest
import sqlalchemy
from hypothesis import example, given, settings, strategies as st

from windward.protocol import values
from windward.protocol.task_api import XComRow
from windward.protocol.values import UndecodableError, UnencodableError, decode, encode
from windward.queries import masking
from windward.secrets.masking import Masker
from windward.settings import Settings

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
    *(
        "decimal",
        "uuid",
        "path",
        "serialized",
        "model",
        "fields",
        "enum",
        "namedtuple",
        "deque",
        "range",
        "numpy",
        "pickle",
        "",
        None,
        [],
    ),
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


class Point(NamedTuple):
    x: int
    y: Any

    def doubled(self):
        return self.x * 2


class Colour(enum.Enum):
    RED = "red"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Size(enum.StrEnum):
    SMALL = "s"


class Moment(datetime):
    pass


@dataclass
class Counted:
    name: str
    count: int = field(init=False, default=0)
    lock: Any = field(init=False, default_factory=threading.Lock, compare=False)


@dataclass
class Seeded:
    seed: InitVar[int]


class Loose(pydantic.BaseModel):
    anything: Any


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Renamed(pydantic.BaseModel):
    name: str = pydantic.Field(serialization_alias="label")


SEOUL, NEW_YORK = ZoneInfo("Asia/Seoul"), ZoneInfo("America/New_York")
WHOLE = [
    *(Point(1, Point(2, (3,))), Colour.RED, Access.READ | Access.WRITE, collections.deque([1], maxlen=3)),
    *(range(1, 9, 2), bytearray(b"a"), Path("a"), PurePosixPath("a"), PureWindowsPath("c:/a"), SEOUL),
    *(datetime(2024, 1, 1, fold=1), datetime(2024, 11, 3, 1, 30, tzinfo=NEW_YORK, fold=1)),
    *(time(1, tzinfo=SEOUL), time(1, fold=1), Loose(anything=date(2024, 1, 1)), Loose(anything=[1])),
    *(pendulum.date(2024, 1, 1), pendulum.time(1, 2), pendulum.timezone("Asia/Seoul"), pendulum.naive(2024, 1, 1)),
    *(pendulum.duration(years=1, months=2, days=9, hours=3, microseconds=4), pendulum.duration(days=-9, seconds=1.5)),
    pendulum.datetime(2024, 1, 1, tz="Asia/Seoul") - pendulum.datetime(2024, 3, 1, tz="Asia/Seoul"),
    *(numpy.int64(1), numpy.uint64(2**64 - 1), numpy.float32(0.1), numpy.float64("nan"), numpy.True_),
    *(numpy.datetime64("2024-01-01T00:00:00.000000001"), numpy.datetime64("NaT", "s"), numpy.timedelta64(1, "ns")),
    *(pandas.Timestamp("2024-01-01 00:00:00.000000001", tz="Asia/Seoul"), pandas.Timestamp("2024-01-01")),
    *(pandas.Timestamp("2024-11-03 06:30Z").tz_convert(NEW_YORK), pandas.Timestamp("2024-01-01T00:00+05:30")),
    *(pandas.Timedelta(1), pandas.Timedelta(days=-1, hours=1).as_unit("s"), pandas.NaT, pandas.NA),
]


def facts(value):
    return type(value), repr(value), getattr(value, "unit", None)


@pytest.mark.parametrize("value", WHOLE, ids=lambda value: type(value).__name__)
def test_a_value_of_a_known_type_arrives_as_it_was_sent(value):
    assert facts(decode(encode(value))) == facts(value)
    assert facts(decode(encode({"nested": [value]}))["nested"][0]) == facts(value)


def test_airflow_2_flattens_a_nested_tuple_but_not_a_named_one():
    data = encode([(1, 2), Point(1, 2), numpy.float64(0.5)], keep_nested_tuples=False)

    assert repr(decode(data)) == "[[1, 2], Point(x=1, y=2), 0.5]"


def test_a_named_tuple_whose_class_cannot_be_imported_keeps_its_name_and_fields():
    [row] = pandas.DataFrame({"a": [1], "not a name": [2]}).itertuples()
    elsewhere = b'{"__type__":"namedtuple","value":{"a":1},"of":"another_dag_file:Row","name":"Row"}'

    assert repr(decode(encode(row))) == "Pandas(Index=0, a=1, _2=2)"
    assert repr(decode(elsewhere)) == "Row(a=1)"


@pytest.mark.parametrize("tag", ["enum", "namedtuple"])
def test_a_stored_enum_or_named_tuple_builds_no_other_class(tag):
    with pytest.raises(UndecodableError, match="names logging:FileHandler"):
        decode(json.dumps({"__type__": tag, "value": {}, "of": "logging:FileHandler"}).encode())


def test_a_zone_of_dateutil_keeps_its_rules():
    back = decode(encode(datetime(2024, 1, 1, tzinfo=dateutil.tz.gettz("America/New_York"))))

    assert (back + timedelta(days=180)).utcoffset() == timedelta(hours=-4)


def test_a_field_that_is_set_after_the_constructor_arrives():
    counted = Counted("a")
    counted.count = 5

    assert decode(encode(counted)) == counted


def test_a_polars_frame_and_series_keep_their_types():
    frame = polars.DataFrame({"at": [datetime(2024, 1, 1, tzinfo=SEOUL)], "cost": [Decimal("1.50")], "tags": [["a"]]})
    frame = frame.with_columns(size=polars.lit("s", polars.Enum(["s", "m"])))

    back, series = decode(encode([frame, frame["cost"]]))

    assert (back.schema, back.rows()) == (frame.schema, frame.rows())
    assert (series.name, series.to_list()) == ("cost", [Decimal("1.50")])


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (collections.OrderedDict(a=1), {"a": 1}),
        (collections.defaultdict(list, a=[1]), {"a": [1]}),
        (collections.Counter("aa"), {"a": 2}),
        (Size.SMALL, "s"),
        ({1: 2, numpy.int64(3): 4, Colour.RED: 5}, {"1": 2, "3": 4, "red": 5}),
    ],
)
def test_what_airflow_hands_over_as_a_plain_type_arrives_as_that(value, plain):
    assert facts(decode(encode(value))) == facts(plain)


def local_enum():
    return enum.Enum("Local", ["A"]).A


@pytest.mark.parametrize(
    ("value", "error"),
    [
        (Moment(2024, 1, 1), "Moment would be read back as a plain datetime"),
        (clock.gmtime(0), "struct_time would be read back as a plain tuple"),
        (collections.ChainMap({"a": 1}), r"Convert it with dict\(\)"),
        (collections.UserList([1]), r"Convert it with list\(\)"),
        ({1: "a", "1": "b"}, "two of them become '1'"),
        (local_enum(), "Local is defined inside a function"),
        (Seeded(1), "its constructor cannot be called with just its fields"),
        (Login(password="hunter22"), "would be read back as asterisks"),
        (Renamed(name="a"), "does not accept its own model_dump"),
        (numpy.complex128(1), "complex128 cannot be stored"),
        (polars.LazyFrame({"a": [1]}), "LazyFrame could not be rebuilt"),
        (polars.DataFrame({"a": [object()]}), "column 'a' contains Python objects"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_that_cannot_arrive_whole_fails_in_the_sender(value, error):
    with pytest.raises(UnencodableError, match=error):
        encode([value])


@pytest.mark.parametrize(
    ("stored", "value"),
    [
        ('"datetime","value":["2024-11-03T01:30:00-05:00","America/New_York"]', WHOLE[11]),
        ('"pendulum","value":["2024-01-01T00:00:00+00:00","UTC"]', pendulum.datetime(2024, 1, 1)),
        ('"time","value":"01:02:00"', time(1, 2)),
        ('"timedelta","value":[1,2,3]', timedelta(1, 2, 3)),
        ('"bytes","value":"YQ=="', b"a"),
        ('"path","value":"a/b"', Path("a/b")),
        (f'"fields","value":["{__name__}:Order",{{"number":1,"placed":null}}]', Order(1, None)),
    ],
)
def test_what_the_first_release_stored_still_decodes(stored, value):
    assert facts(decode(f'{{"__type__":{stored}}}'.encode())) == facts(value)


@pytest.mark.parametrize("library", [pandas, polars])
def test_a_known_secret_is_found_in_a_frame(library):
    secret = "hunter22-" * 5

    assert Masker([secret]).found_in(encode(library.DataFrame({"note": ["hunter22", f"is {secret}"]}))) == [secret]


@pytest.mark.parametrize("library", [pandas, polars])
def test_a_frame_with_text_that_is_too_large_to_search_reaches_only_tasks(library, monkeypatch, tmp_path):
    monkeypatch.setattr(values, "MAX_SEARCHABLE_FRAME_BYTES", 100)
    reader = SimpleNamespace(masker=Masker(), settings=Settings(home=tmp_path))
    with_text, numbers = library.DataFrame({"note": ["hunter22-" * 5]}), library.DataFrame({"count": [1]})

    assert masking.mask_xcom(reader, XComRow("task", -1, encode(with_text)), "frame") == "***"
    assert masking.mask_xcom(reader, XComRow("task", -1, encode(numbers)), "frame") != "***"
    assert decode(encode(with_text)).equals(with_text)


def test_a_row_of_sqlalchemy_arrives_as_a_named_tuple():
    engine = sqlalchemy.create_engine("sqlite://")
    with engine.connect() as connection:
        row = connection.exec_driver_sql("SELECT 'a' AS name, count(*)").one()
        ambiguous = connection.exec_driver_sql("SELECT 1 AS id, 2 AS id").one()
    engine.dispose()

    back = decode(encode(row))

    assert (back, back.name) == (("a", 1), "a")
    with pytest.raises(UnencodableError, match="two columns with the same name"):
        encode(ambiguous)


def test_a_fixed_zone_of_pendulum_arrives_as_it_was_sent():
    zone = pendulum.fixed_timezone(-12600)

    assert repr(decode(encode(zone))) == repr(zone)
