"""Encode users' values, such as XComs, as JSON with type tags. Nothing is ever pickled.

A value either decodes to what was encoded, or is rejected when it is encoded. The exceptions match Airflow: a subclass
of str, int, float, list or dict decodes as its base type, and dict keys decode as strings.
"""

import abc
import base64
import collections
import contextlib
import dataclasses
import functools
import inspect
import io
import json
import math
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from enum import Enum
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import pendulum

from windward.protocol.stored_names import import_stored_name, stored_name

#: The key that marks an object as a typed value: {"__type__": "date", "value": "2024-05-06"}.
TAG = "__type__"

#: A larger data frame with text is compressed, so its cells cannot be searched for secrets.
MAX_SEARCHABLE_FRAME_BYTES = 32 << 20

Tagged = dict[str, object]
_SECRET = b'{"__type__":"secret",'
_FRAME = b'{"__type__":"dataframe","value":"'
#: For each object tag, the attributes of which a class must have one. This stops a stored value from calling an
#: arbitrary function or constructor.
_REQUIRED_ATTRIBUTES = {
    "serialized": ("deserialize",),
    "model": ("model_validate",),
    "fields": ("__dataclass_fields__", "__attrs_attrs__"),
}
#: The tag of an object imported from Airflow, which does not record how it was serialized. The first tag above that its
#: class supports is used.
ANY_OBJECT_TAG = "object"
_DAG_MODULE = re.compile(r"windward_dag_[0-9a-f]{12}_(?P<file>.*)")


class UnencodableError(TypeError):
    """A value cannot be stored in a form from which it could be rebuilt."""


class UndecodableError(ValueError):
    """A stored value is damaged, or its class cannot be imported."""


class PlainSet(set[str]):
    """The base class of the SDK's sets that only add convenience, and so are encoded as a plain set."""


class SecretValue(abc.ABC):
    """The base class of the SDK's `Secret`, by which the encoder recognizes one without importing the SDK."""

    __slots__ = ()

    @abc.abstractmethod
    def reveal(self) -> object: ...


def encode(value: object, *, keep_nested_tuples: bool = True) -> bytes:
    """Return a value as type-tagged JSON, or raise UnencodableError.

    Without `keep_nested_tuples`, a tuple inside a list or dict is encoded as a list, as in Airflow 2.
    """
    flatten = not keep_nested_tuples and not isinstance(value, tuple)
    try:
        return json.dumps(_to_json(value, flatten), separators=(",", ":")).encode()
    except RecursionError:
        raise UnencodableError("the value contains itself, or is nested too deeply") from None
    except ValueError as error:
        if not _is_digit_limit_error(error):
            raise
        digits = sys.get_int_max_str_digits()
        raise UnencodableError(f"an integer has over {digits:,} digits. Store it as bytes or as text") from None


def decode(data: bytes) -> Any:
    """Rebuild a value from type-tagged JSON. This imports users' classes, so only runners may call it."""
    try:
        return json.loads(data, object_hook=_from_json if TAG.encode() in data else None)
    except (ValueError, RecursionError) as error:
        is_malformed = isinstance(error, json.JSONDecodeError | UnicodeDecodeError | RecursionError)
        if not (is_malformed or _is_digit_limit_error(error)):
            raise  # A user's class raised it.
        raise UndecodableError(f"A stored value is damaged ({type(error).__name__}). Set it again.") from None


def contains_secret(data: bytes) -> bool:
    """Return whether an encoded value contains a `Secret`. A string cannot match, as its quotes are escaped."""
    return _SECRET in data


def truncate(data: bytes, length: int) -> bytes:
    """Return the first bytes of an encoded value, stopping before any data frame, whose secrets cannot be masked."""
    return b"".join(data[:length].partition(_FRAME)[:2])


def searchable_frame_content(frame: dict[str, Any]) -> bytes | None:
    """Return a tagged data frame's bytes with its text uncompressed, or None if that is too large or not possible."""
    data = base64.b64decode(frame["value"])
    if "searchable" in frame:
        return data if frame["searchable"] else None
    # 0.1.0 and Airflow compress every frame.
    try:
        from pyarrow import ArrowException, ipc, parquet
    except ImportError:
        return None
    content = io.BytesIO()
    try:
        if "polars" in frame:
            file = ipc.open_file(data)
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            batches = parquet.ParquetFile(io.BytesIO(data)).iter_batches(batch_size=1024)
        for batch in batches:
            with ipc.new_stream(content, batch.schema) as writer:
                writer.write_batch(batch)
            if content.tell() > MAX_SEARCHABLE_FRAME_BYTES:
                return None
    except (ArrowException, OSError):
        return None
    return data + content.getvalue()


def tagged(tag: str, value: object, **details: object) -> Tagged:
    """Return a type-tagged JSON object. The web UI shows `value`, and `details` are also needed to rebuild it."""
    return {TAG: tag, "value": value, **{name: detail for name, detail in details.items() if detail is not None}}


def type_name(cls: type) -> str:
    """Return a type's package and name, which stay the same when a library moves it between its modules."""
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"


def init_fields(value: Any) -> dict[str, Any] | None:
    """Return the constructor arguments of a dataclass or attrs instance, or None for any other value."""
    cls = type(value)
    if dataclasses.is_dataclass(cls):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(cls) if f.init}
    if hasattr(cls, "__attrs_attrs__"):
        return {f.alias: getattr(value, f.name) for f in cls.__attrs_attrs__ if f.init}
    return None


def _is_digit_limit_error(error: Exception) -> bool:
    """Return whether the error is about Python's limit on the digits of an integer, which has no class of its own."""
    return "integer string conversion" in str(error)


# Encoding containers, enums and users' classes


def _to_json(value: Any, flatten: bool = False) -> object:
    """Convert a value to plain JSON types.

    With `flatten`, tuples become lists and NumPy floats become floats, as they do inside a value in Airflow 2.
    """
    cls = type(value)
    if value is None or cls is str or cls is int:
        return value
    if cls is not float and _is_numpy_scalar(value):
        return _numpy_to_json(value, flatten)
    if isinstance(value, Enum):
        return _enum_to_json(value)
    if isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else tagged("float", str(float(value)))
    if isinstance(value, dict):
        return _mapping_to_json(value, flatten)
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        return _named_tuple_to_json(value)
    if isinstance(value, list) or (flatten and isinstance(value, tuple)):
        return [_to_json(item, flatten) for item in value]
    if isinstance(value, PlainSet):
        return _to_json(set(value))
    if cls in (tuple, set, frozenset):
        return tagged(cls.__name__, [_to_json(item) for item in value])
    if cls is collections.deque:
        return tagged("deque", [_to_json(item) for item in value], maxlen=value.maxlen)
    if isinstance(value, SecretValue):
        return tagged("secret", _to_json(value.reveal()))
    if type_name(cls) in WRITERS:
        return WRITERS[type_name(cls)](value)
    if type_name(cls) == "sqlalchemy.Row":
        return _row_to_json(value)
    # Windward's own containers, such as `params`, are stored as a plain dict or list.
    if isinstance(value, Mapping) and cls.__module__.startswith("windward."):
        return _mapping_to_json(value, flatten)
    if isinstance(value, Sequence) and cls.__module__.startswith("windward."):
        return [_to_json(item, flatten) for item in value]
    return _object_to_json(value)


def _mapping_to_json(value: Mapping[Any, Any], flatten: bool = False) -> object:
    items = {key if type(key) is str else _key_to_string(key): _to_json(item, flatten) for key, item in value.items()}
    if len(items) < len(value):
        [(text, _)] = collections.Counter(map(_key_to_string, value)).most_common(1)
        raise UnencodableError(f"a dict's keys are stored as text, and two of them become {text!r:.60}. Rename one")
    return tagged("dict", list(items.items())) if TAG in items else items


def _key_to_string(key: Any) -> str:
    if isinstance(key, Enum):
        return _key_to_string(key.value)
    plain = _to_json(key)
    if isinstance(plain, str):
        return plain
    if isinstance(plain, dict) and contains_secret(encode(key)):
        raise UnencodableError("a Secret cannot be a key of a dict. Make it a value")
    return str(key) if isinstance(plain, dict | list) else json.dumps(plain)


def _is_numpy_scalar(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.generic)


def _numpy_to_json(value: Any, flatten: bool) -> object:
    dtype = value.dtype
    if dtype.kind == "U" or (flatten and dtype.name == "float64"):
        return _to_json(value.item())
    if dtype.kind == "M":
        return tagged("numpy", str(value), dtype=dtype.name)
    if dtype.kind == "m":
        return tagged("numpy", int(value.astype("int64")), dtype=dtype.name)
    if dtype.kind in "biuf" and dtype.itemsize <= 8:
        return tagged("numpy", _to_json(value.item()), dtype=dtype.name)
    raise _unsupported(type(value))


def _enum_to_json(member: Enum) -> object:
    if isinstance(member, str | int | float):
        return _to_json(member.value)
    return tagged("enum", _to_json(member.value), of=_import_name(type(member)))


def _named_tuple_to_json(value: Any) -> object:
    cls: Any = type(value)
    fields = _mapping_to_json(dict(zip(cls._fields, value, strict=True)))
    if _has_only_fields(cls):
        # If the decoder cannot import the class, as with a database driver's rows, it creates an equivalent one.
        of = _import_name(cls) if _is_importable(cls) else None
        return tagged("namedtuple", fields, of=of, name=cls.__name__)
    return tagged("namedtuple", fields, of=_import_name(cls))


def _row_to_json(row: Any) -> object:
    """Convert a row of a SQLAlchemy result to a tagged named tuple."""
    if len(set(row._fields)) < len(row):
        raise UnencodableError(
            "a Row has two columns with the same name. Name each with AS, or convert it with tuple()"
        )
    return tagged("namedtuple", _mapping_to_json(dict(zip(row._fields, row, strict=True))), name="Row")


@functools.lru_cache(maxsize=64)
def _has_only_fields(cls: Any) -> bool:
    """Return whether a named tuple class has no public methods or attributes besides its fields."""
    own = {name for base in cls.__mro__ if issubclass(base, tuple) and base is not tuple for name in vars(base)}
    return all(name in cls._fields or name.startswith("_") for name in own)


def _object_to_json(value: Any) -> object:
    cls: Any = type(value)
    if hasattr(cls, "serialize") and hasattr(cls, "deserialize"):
        _check_call(cls, cls.deserialize, "its deserialize() does not take (data, version)", None, 0)
        name = _import_name(cls)
        return tagged("serialized", [name, _to_json(value.serialize()), _to_json(getattr(cls, "__version__", 0))])
    if hasattr(cls, "model_validate"):
        return tagged("model", [_import_name(cls), _model_to_json(value)])
    fields = init_fields(value)
    if fields is None:
        raise _unsupported(cls)
    _check_constructor(cls, tuple(fields))
    assigned = dict(_assigned_fields(value))
    return tagged("fields", [_import_name(cls), _to_json(fields), *([assigned] if assigned else [])])


def _assigned_fields(value: Any) -> Iterator[tuple[str, object]]:
    """Yield the encoded fields with `init=False`, skipping any that cannot be stored, such as a lock."""
    cls = type(value)
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else cls.__attrs_attrs__
    for field in fields:
        if not field.init and hasattr(value, field.name):
            with contextlib.suppress(UnencodableError):
                yield field.name, _to_json(getattr(value, field.name))


def _model_to_json(model: Any) -> object:
    """Convert a Pydantic model: to its own JSON if that round-trips, or else to its type-tagged field values."""
    state = model.model_dump(mode="json", by_alias=True)
    if _round_trips(model, state):
        return _to_json(state)
    typed = model.model_dump(by_alias=True, round_trip=True)
    if _has_pydantic_secret(typed):
        raise UnencodableError(
            f"model {type(model).__name__} has a SecretStr or SecretBytes, which would be read back as asterisks. "
            "Pass that value in a windward.Secret"
        )
    if _round_trips(model, typed):
        with contextlib.suppress(UnencodableError):
            return _to_json(typed)
    # Equality also fails for NaN and for private attributes. As in Airflow, the model then travels as its own JSON.
    try:
        model.model_validate(state)
    except ValueError:
        raise UnencodableError(
            f"model {type(model).__name__} does not accept its own model_dump(). Check its aliases and excluded fields"
        ) from None
    return _to_json(state)


def _round_trips(model: Any, state: object) -> bool:
    try:
        return bool(model.model_validate(state) == model)
    except ValueError:
        return False


def _has_pydantic_secret(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_has_pydantic_secret, value.values()))
    if isinstance(value, list | tuple | set | frozenset):
        return any(map(_has_pydantic_secret, value))
    return hasattr(value, "get_secret_value")


@functools.lru_cache(maxsize=64)
def _check_constructor(cls: type, names: tuple[str, ...]) -> None:
    _check_call(cls, cls, "its constructor cannot be called with just its fields", **dict.fromkeys(names))


def _check_call(cls: type, build: Callable[..., object], problem: str, /, *args: object, **kwargs: object) -> None:
    """Raise UnencodableError if `build` does not accept these arguments, since decoding would then fail."""
    try:
        inspect.signature(build).bind(*args, **kwargs)
    except TypeError:
        raise UnencodableError(
            f"a value of type {cls.__qualname__} could not be rebuilt, since {problem}. Return its data instead"
        ) from None


def _is_importable(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    if "<locals>" in cls.__qualname__:
        return False
    return module is None or hasattr(module, cls.__qualname__.partition(".")[0])


def _import_name(cls: type) -> str:
    if not _is_importable(cls):
        raise UnencodableError(f"class {cls.__name__} is defined inside a function. Move it to the top of its file")
    return stored_name(cls)


def _unsupported(cls: type) -> UnencodableError:
    for base in cls.__mro__[1:]:
        if type_name(base) in WRITERS or base in (tuple, set, frozenset, collections.deque):
            return UnencodableError(
                f"a value of type {cls.__qualname__} would be read back as a plain {base.__name__}. Convert it to one"
            )
    if issubclass(cls, Mapping | Sequence):
        fix = "dict()" if issubclass(cls, Mapping) else "list()"
        return UnencodableError(f"a value of type {cls.__qualname__} cannot be stored. Convert it with {fix}")
    return UnencodableError(
        f"a value of type {cls.__qualname__} cannot be stored. Use JSON types, dates, sets, bytes, "
        "a dataclass, or a class with serialize() and deserialize()"
    )


# Decoding them


def _read_enum(value: object, of: str) -> object:
    return _import_class(of, lambda cls: issubclass(cls, Enum))(value)


def _read_named_tuple(fields: dict[str, Any], of: str | None = None, name: str | None = None) -> object:
    cls = None
    if of:
        try:
            cls = _import_class(of, lambda cls: issubclass(cls, tuple) and hasattr(cls, "_fields"))
        except UndecodableError:
            if name is None:
                raise
    if cls is None or cls._fields != tuple(fields):
        cls = _named_tuple_class(name or cls.__name__, tuple(fields))  # type: ignore[union-attr]
    return tuple.__new__(cls, fields.values())


@functools.lru_cache(maxsize=64)
def _named_tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


def _import_class(name: str, is_allowed: Callable[[type], bool]) -> Any:
    """Import the class that a stored value names, and check that it is a kind of class that may be rebuilt."""
    try:
        cls = import_stored_name(_current_name(name))
    except (ImportError, AttributeError) as error:
        raise UndecodableError(
            f"A stored value is of class {name}, which cannot be imported here ({error}). "
            "Define the class in a module that both tasks can import."
        ) from error
    if not isinstance(cls, type) or not is_allowed(cls):
        raise UndecodableError(f"A stored value names {name}, which is not a class that can be rebuilt. Set it again.")
    return cls


def _from_json(fields: dict[str, Any]) -> object:
    match fields:
        case {"__type__": str(tag), "value": [str(name), state, *more]} if (
            tag in (*_REQUIRED_ATTRIBUTES, ANY_OBJECT_TAG) and ":" in name
        ):
            return _rebuild_object(tag, name, state, more)
        case {"__type__": tag, **details}:
            try:
                return READERS[tag](details.pop("value"), **details)
            except UndecodableError:
                raise
            except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError, OSError) as error:
                raise UndecodableError(f"A stored value of type {tag!r:.40} is damaged. Set it again.") from error
    return fields


def _current_name(name: str) -> str:
    """Return a stored class's name in this process, since a DAG file's module name changes when its folder moves."""
    module, _, qualified = name.partition(":")
    stored = _DAG_MODULE.fullmatch(module)
    if not stored or module in sys.modules:
        return name
    for loaded in list(sys.modules):
        match = _DAG_MODULE.fullmatch(loaded)
        if match and match["file"] == stored["file"]:
            return f"{loaded}:{qualified}"
    return name


def _rebuild_object(tag: str, name: str, state: Any, more: list[Any]) -> object:
    """Rebuild an instance of a class with `deserialize()`, a Pydantic model, a dataclass or an attrs class."""

    def supported_tags(cls: type) -> list[str]:
        allowed = _REQUIRED_ATTRIBUTES if tag == ANY_OBJECT_TAG else [tag]
        return [known for known in allowed if any(hasattr(cls, attr) for attr in _REQUIRED_ATTRIBUTES[known])]

    cls = _import_class(name, lambda cls: bool(supported_tags(cls)))
    method = supported_tags(cls)[0]
    if method == "serialized":
        return cls.deserialize(state, *more)
    if method == "model":
        return cls.model_validate(state)
    instance = cls(**state)
    if tag == "fields" and more:
        for field, value in more[0].items():
            object.__setattr__(instance, field, value)  # Also for a frozen class.
    return instance


# Types with a fixed tag: dates, data frames and others


def _zone_name(zone: tzinfo | None) -> str | None:
    """Return the IANA name of a zoneinfo, pendulum, pytz or dateutil time zone, or None if it has none."""
    if type_name(type(zone)) == "dateutil.tzfile":
        path = str(getattr(zone, "_filename", ""))
        return path.partition("zoneinfo/")[2] or None
    return getattr(zone, "key", None) or getattr(zone, "zone", None)


def _write_datetime(value: datetime) -> Tagged:
    return tagged("datetime", [value.isoformat(), _zone_name(value.tzinfo)], fold=value.fold or None)


def _write_pendulum(value: pendulum.DateTime) -> Tagged:
    # pendulum sets `fold` on every value, and with a zone the UTC offset already disambiguates the hour.
    fold = value.fold if value.tzinfo is None else None
    return tagged("pendulum", [datetime.isoformat(value), _zone_name(value.tzinfo)], fold=fold)


def _read_datetime(parts: list[Any], fold: int | None = None) -> datetime:
    text, zone = parts
    moment = datetime.fromisoformat(text)
    if not zone:
        return moment.replace(fold=fold or 0)
    # `astimezone` would shift a time in a daylight saving gap, and overflow in the years 1 and 9999.
    folds = (1, 0) if fold else (0, 1)
    for candidate_fold in folds:
        candidate = moment.replace(tzinfo=ZoneInfo(zone), fold=candidate_fold)
        if candidate.utcoffset() == moment.utcoffset():
            return candidate
    return moment.astimezone(ZoneInfo(zone))


def _read_pendulum(parts: list[Any], fold: int | None = None) -> pendulum.DateTime:
    return pendulum.instance(_read_datetime(parts, fold), tz=None)


def _write_time(tag: str, value: time) -> Tagged:
    return tagged(tag, value.isoformat(), zone=_zone_name(value.tzinfo), fold=value.fold or None)


def _read_time(text: str, zone: str | None = None, fold: int = 0, *, cls: type[time] = time) -> time:
    read = time.fromisoformat(text)
    time_zone = ZoneInfo(zone) if zone else read.tzinfo
    return cls(read.hour, read.minute, read.second, read.microsecond, time_zone, fold=fold)


def _write_timedelta(value: timedelta, **details: object) -> Tagged:
    exact = timedelta.__add__(timedelta(), value)  # A pendulum Duration splits its fields differently.
    return tagged("timedelta", [exact.days, exact.seconds, exact.microseconds], **details)


def _write_duration(value: pendulum.Duration) -> Tagged:
    parts = [value.years, value.months, value.weeks, value.remaining_days, value.seconds, value.microseconds]
    return _write_timedelta(value, duration=parts)


def _write_interval(value: "pendulum.Interval[Any]") -> Tagged:
    return _write_timedelta(value, interval=[WRITERS[type_name(type(end))](end) for end in (value.start, value.end)])


def _read_timedelta(parts: list[int], duration: list[int] | None = None, interval: list[Any] | None = None) -> object:
    if interval:
        return pendulum.Interval(*interval)
    if duration:
        names = ("years", "months", "weeks", "days", "seconds", "microseconds")
        return pendulum.Duration(**dict(zip(names, duration, strict=True)))
    return timedelta(*parts)


def _write_timestamp(value: Any) -> Tagged:
    return tagged("pandas.Timestamp", value.isoformat(), zone=_zone_name(value.tzinfo), unit=value.unit)


def _read_timestamp(text: str, unit: str, zone: str | None = None) -> object:
    stamp = pkgutil.resolve_name("pandas:Timestamp")(text).as_unit(unit)
    return stamp.tz_convert(zone) if zone else stamp


def _write_pandas_timedelta(value: Any) -> Tagged:
    return tagged("pandas.Timedelta", str(value), count=int(value.to_timedelta64().astype("int64")), unit=value.unit)


def _read_pandas_timedelta(_shown: str, count: int, unit: str) -> object:
    return pkgutil.resolve_name("pandas:Timedelta")(pkgutil.resolve_name("numpy:timedelta64")(count, unit))


def _tagged_frame(write: Callable[[bool], bytes], has_text: bool, **details: object) -> Tagged:
    """Return a data frame as tagged base64. `write(compress)` returns the frame's bytes.

    A frame with text is left uncompressed, so that it can be searched for secrets. One that is too large for
    that is marked as not `searchable`, and is served only to tasks.
    """
    data, searchable = write(True), not has_text
    if has_text and len(data) <= MAX_SEARCHABLE_FRAME_BYTES:
        plain = write(False)
        if len(plain) <= MAX_SEARCHABLE_FRAME_BYTES:
            data, searchable = plain, True
    return tagged("dataframe", base64.b64encode(data).decode(), searchable=searchable, **details)


def _write_pandas_frame(frame: Any) -> Tagged:
    has_text = any(dtype.kind not in "biufMm" for dtype in (*frame.dtypes, frame.index.dtype))
    try:
        return _tagged_frame(lambda compress: frame.to_parquet(compression="snappy" if compress else None), has_text)
    except ImportError:
        raise UnencodableError("a DataFrame is stored as Parquet, which needs `pip install pyarrow`") from None
    except (ValueError, TypeError, NotImplementedError, OverflowError) as error:
        cause = "; ".join(map(str, error.args))
        raise UnencodableError(
            f"this DataFrame cannot be stored as Parquet ({cause}). Give each column its own name and one plain type"
        ) from None


def _write_polars(frame: Any, layout: str) -> Tagged:
    for name, dtype in frame.schema.items():
        if dtype == pkgutil.resolve_name("polars:Object"):
            raise UnencodableError(f"the polars column {name!r} contains Python objects. Give it a plain type")

    def write(compress: bool) -> bytes:
        # Arrow's IPC format preserves every polars type, and Parquet does not.
        data: bytes = frame.write_ipc(None, compression="lz4" if compress else "uncompressed").getvalue()
        return data

    has_text = not all(dtype.is_numeric() or dtype.is_temporal() for dtype in frame.dtypes)
    return _tagged_frame(write, has_text, polars=layout)


def _read_frame(text: str, polars: str | None = None, **_details: object) -> object:
    data = io.BytesIO(base64.b64decode(text))
    if polars is None:
        return pkgutil.resolve_name("pandas:read_parquet")(data)
    frame = pkgutil.resolve_name("polars:read_ipc")(data)
    return frame.to_series() if polars == "series" else frame


def _read_numpy(item: object, dtype: str) -> object:
    numpy = pkgutil.resolve_name("numpy")
    if numpy.dtype(dtype).kind not in "biufMm":
        raise ValueError(dtype)
    return numpy.array(item, dtype=dtype)[()]


def _read_bytes(text: str, mutable: bool = False) -> object:
    data = base64.b64decode(text)
    return bytearray(data) if mutable else data


#: The encoder for each `type_name`. With exact names, a subclass is never mistaken for its base class, and no library
#: has to be imported to check a type. freezegun's types replace the standard ones in users' tests.
WRITERS: dict[str, Callable[[Any], Tagged]] = {
    "builtins.bytes": lambda value: tagged("bytes", base64.b64encode(value).decode()),
    "builtins.bytearray": lambda value: tagged("bytes", base64.b64encode(value).decode(), mutable=True),
    "builtins.range": lambda value: tagged("range", [value.start, value.stop, value.step]),
    "datetime.datetime": _write_datetime,
    "datetime.date": lambda value: tagged("date", value.isoformat()),
    "datetime.time": lambda value: _write_time("time", value),
    "datetime.timedelta": _write_timedelta,
    "freezegun.FakeDatetime": _write_datetime,
    "freezegun.FakeDate": lambda value: tagged("date", value.isoformat()),
    "zoneinfo.ZoneInfo": lambda value: tagged("zone", value.key),
    "pendulum.Timezone": lambda value: tagged("pendulum.Timezone", value.name),
    "pendulum.FixedTimezone": lambda value: tagged("pendulum.FixedTimezone", value.offset, name=value.name),
    "pendulum.DateTime": _write_pendulum,
    "pendulum.Date": lambda value: tagged("pendulum.Date", value.isoformat()),
    "pendulum.Time": lambda value: _write_time("pendulum.Time", value),
    "pendulum.Duration": _write_duration,
    "pendulum.AbsoluteDuration": _write_duration,
    "pendulum.Interval": _write_interval,
    "decimal.Decimal": lambda value: tagged("decimal", str(value)),
    "uuid.UUID": lambda value: tagged("uuid", str(value)),
    "pathlib.PosixPath": lambda value: tagged("path", str(value)),
    "pathlib.PurePosixPath": lambda value: tagged("PurePosixPath", str(value)),
    "pathlib.PureWindowsPath": lambda value: tagged("PureWindowsPath", str(value)),
    "pandas.Timestamp": _write_timestamp,
    "pandas.Timedelta": _write_pandas_timedelta,
    "pandas.NaTType": lambda _: tagged("pandas.NaT", None),
    "pandas.NAType": lambda _: tagged("pandas.NA", None),
    "pandas.DataFrame": _write_pandas_frame,
    "polars.DataFrame": lambda frame: _write_polars(frame, "frame"),
    "polars.Series": lambda series: _write_polars(series.to_frame(), "series"),
}

#: The decoder for each tag. It takes the value, and the details as keyword arguments.
READERS: dict[str, Callable[..., object]] = {
    "bytes": _read_bytes,
    "range": lambda parts: range(*parts),
    "datetime": _read_datetime,
    "date": date.fromisoformat,
    "time": _read_time,
    "timedelta": _read_timedelta,
    "zone": ZoneInfo,
    "pendulum": _read_pendulum,
    "pendulum.Timezone": pendulum.Timezone,
    "pendulum.FixedTimezone": pendulum.FixedTimezone,
    "pendulum.Date": pendulum.Date.fromisoformat,
    "pendulum.Time": lambda text, **details: _read_time(text, **details, cls=pendulum.Time),
    "decimal": Decimal,
    "uuid": UUID,
    "path": Path,
    "PurePosixPath": PurePosixPath,
    "PureWindowsPath": PureWindowsPath,
    "numpy": _read_numpy,
    "pandas.Timestamp": _read_timestamp,
    "pandas.Timedelta": _read_pandas_timedelta,
    "pandas.NaT": lambda _: pkgutil.resolve_name("pandas:NaT"),
    "pandas.NA": lambda _: pkgutil.resolve_name("pandas:NA"),
    "dataframe": _read_frame,
    "float": float,
    "dict": dict,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "deque": collections.deque,
    "enum": _read_enum,
    "namedtuple": _read_named_tuple,
    "secret": lambda content: pkgutil.resolve_name("windward.sdk.logs:Secret")(content),
}
