"""Users' values as JSON that remembers their types. Nothing is ever pickled."""

import abc
import base64
import dataclasses
import io
import json
import math
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import pendulum

#: The key that marks an object as a typed value: {"__type__": "date", "value": "2024-05-06"}.
TAG = "__type__"
_SECRET = b'{"__type__":"secret",'
_FRAME = b'{"__type__":"dataframe","value":"'


class UnencodableError(TypeError):
    pass


class UndecodableError(ValueError):
    pass


class Concealed(abc.ABC):
    """What the encoding knows of the SDK's `Secret`."""

    __slots__ = ()

    @abc.abstractmethod
    def reveal(self) -> object: ...


def encode(value: object, *, keep_nested_tuples: bool = True) -> bytes:
    flatten = not keep_nested_tuples and not isinstance(value, tuple)
    try:
        return json.dumps(_to_json(value, flatten), separators=(",", ":")).encode()
    except RecursionError:
        raise UnencodableError("the value contains itself, or is nested too deeply") from None
    except ValueError as error:
        if not _is_about_digits(error):
            raise
        digits = sys.get_int_max_str_digits()
        raise UnencodableError(f"an integer has over {digits:,} digits. Store it as bytes or as text") from None


def decode(data: bytes) -> Any:
    """Rebuild a value. This imports the classes that it names, so only runners may call it."""
    try:
        return json.loads(data, object_hook=_from_json if TAG.encode() in data else None)
    except (ValueError, RecursionError) as error:
        if not (
            isinstance(error, json.JSONDecodeError | UnicodeDecodeError | RecursionError) or _is_about_digits(error)
        ):
            raise  # It is from a user's class.
        raise UndecodableError(f"A stored value is damaged ({type(error).__name__}). Set it again.") from None


def _is_about_digits(error: Exception) -> bool:
    """Python has no class of error for an integer that is too long."""
    return "integer string conversion" in str(error)


def conceals(data: bytes) -> bool:
    """Whether it holds a `Secret`. In text the quotes would be escaped, so nothing else looks like one."""
    return _SECRET in data


def head(data: bytes, length: int) -> bytes:
    """Its start, but nothing of a frame, in whose Parquet a secret cannot be found."""
    return b"".join(data[:length].partition(_FRAME)[:2])


def fields_of(value: Any) -> dict[str, Any] | None:
    """The arguments that rebuild an instance of a dataclass or an attrs class."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(kind) if f.init}
    if hasattr(kind, "__attrs_attrs__"):
        return {f.alias: getattr(value, f.name) for f in kind.__attrs_attrs__ if f.init}
    return None


def _tagged(kind: str, value: object) -> dict[str, object]:
    return {TAG: kind, "value": value}


def _to_json(value: Any, flatten: bool = False) -> object:
    if isinstance(value, Enum):
        return _to_json(value.value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else _tagged("float", str(value))
    if isinstance(value, Mapping):
        items = {_key(key): _to_json(item, flatten) for key, item in value.items()}
        return _tagged("dict", list(items.items())) if TAG in items else items
    if isinstance(value, bytes | bytearray):
        return _tagged("bytes", base64.b64encode(value).decode())
    if isinstance(value, tuple) and not flatten:
        return _tagged("tuple", [_to_json(item) for item in value])
    if isinstance(value, Sequence):
        return [_to_json(item, flatten) for item in value]
    if isinstance(value, set | frozenset):
        return _tagged("set" if isinstance(value, set) else "frozenset", [_to_json(item) for item in value])
    return _scalar_to_json(value) or _object_to_json(value)


def _key(key: object) -> str:
    plain = _to_json(key)
    if isinstance(plain, str):
        return plain
    if isinstance(plain, dict) and conceals(encode(key)):
        raise UnencodableError("a Secret cannot be a key of a dict. Make it a value")
    return str(key) if isinstance(plain, dict | list) else json.dumps(plain)


def _scalar_to_json(value: object) -> object | None:
    match value:
        case datetime():
            zone = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)
            kind = "pendulum" if isinstance(value, pendulum.DateTime) else "datetime"
            return _tagged(kind, [datetime.isoformat(value), zone])
        case date():
            return _tagged("date", value.isoformat())
        case time():
            return _tagged("time", value.isoformat())
        case timedelta():
            exact = timedelta.__add__(timedelta(), value)  # A pendulum Duration splits its fields differently.
            return _tagged("timedelta", [exact.days, exact.seconds, exact.microseconds])
        case Concealed():
            return _tagged("secret", _to_json(value.reveal()))
        case Decimal():
            return _tagged("decimal", str(value))
        case UUID():
            return _tagged("uuid", str(value))
        case PurePath() if type(value).__module__.startswith("pathlib"):
            return _tagged("path", str(value))
    return None


def _object_to_json(value: Any) -> object:
    kind = type(value)
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    if numpy and isinstance(value, numpy.generic):
        return _to_json(value.item())
    if pandas and isinstance(value, pandas.DataFrame):
        return _tagged("dataframe", base64.b64encode(_parquet(value)).decode())
    if hasattr(kind, "serialize") and hasattr(kind, "deserialize"):
        how, state = "serialized", [value.serialize(), getattr(kind, "__version__", 0)]
    elif hasattr(kind, "model_validate"):
        how, state = "model", [value.model_dump(mode="json", by_alias=True)]
    elif (fields := fields_of(value)) is not None:
        how, state = "fields", [fields]
    else:
        raise UnencodableError(
            f"a value of type {kind.__qualname__} cannot be stored. Use JSON types, dates, sets, bytes, "
            "a dataclass, or a class with serialize() and deserialize()"
        )
    if "<locals>" in kind.__qualname__:
        raise UnencodableError(f"class {kind.__name__} is defined inside a function. Move it to the top of its file")
    return _tagged(how, [f"{kind.__module__}:{kind.__qualname__}", *map(_to_json, state)])


def _parquet(frame: Any) -> bytes:
    try:
        return bytes(frame.to_parquet())
    except ImportError:
        raise UnencodableError("a DataFrame is stored as Parquet, which needs `pip install pyarrow`") from None
    except (ValueError, TypeError, NotImplementedError, OverflowError) as error:
        cause = "; ".join(map(str, error.args))
        raise UnencodableError(
            f"this DataFrame cannot be stored as Parquet ({cause}). Give each column its own name and one plain type"
        ) from None


def _datetime(text: str, zone: str | None) -> datetime:
    moment = datetime.fromisoformat(text)
    if not zone:
        return moment
    # Converting would move a time that the clocks skip, and overflow in the years 1 and 9999.
    readings = (moment.replace(tzinfo=ZoneInfo(zone), fold=fold) for fold in (0, 1))
    same = next((each for each in readings if each.utcoffset() == moment.utcoffset()), None)
    return same or moment.astimezone(ZoneInfo(zone))


def _dataframe(text: str) -> object:
    return pkgutil.resolve_name("pandas:read_parquet")(io.BytesIO(base64.b64decode(text)))


_BUILDERS: dict[str, Callable[[Any], object]] = {
    "float": float,
    "dict": dict,
    "bytes": base64.b64decode,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "datetime": lambda parts: _datetime(*parts),
    "pendulum": lambda parts: pendulum.instance(_datetime(*parts), tz=None),
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "timedelta": lambda parts: timedelta(*parts),
    "decimal": Decimal,
    "uuid": UUID,
    "path": Path,
    "dataframe": _dataframe,
    "secret": lambda content: pkgutil.resolve_name("windward.sdk.secret:Secret")(content),
}
#: What a class must have to be rebuilt in each way. So a stored name can call no function, and make no other object.
_MARKS = {
    "serialized": ("deserialize",),
    "model": ("model_validate",),
    "fields": ("__dataclass_fields__", "__attrs_attrs__"),
}
#: For a value from Airflow, which does not record the way. It is the first that the class allows.
ANY_WAY = "object"
_DAG_MODULE = re.compile(r"windward_dag_[0-9a-f]{12}_(?P<file>.*)")


def _from_json(fields: dict[str, Any]) -> object:
    match fields:
        case {"__type__": str(how), "value": [str(name), state, *more]} if how in (*_MARKS, ANY_WAY) and ":" in name:
            return _instance(how, name, state, more)
        case {"__type__": how}:
            try:
                return _BUILDERS[how](fields["value"])
            except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError, OSError) as error:
                raise UndecodableError(f"A stored value of type {how!r:.40} is damaged. Set it again.") from error
    return fields


def _current_name(name: str) -> str:
    """Return the name that a stored class has in this process.

    A DAG file's module is named after the file's path, which changes when the DAG folder moves.
    """
    module, _, qualified = name.partition(":")
    stored = _DAG_MODULE.fullmatch(module)
    if not stored or module in sys.modules:
        return name
    for loaded in list(sys.modules):
        match = _DAG_MODULE.fullmatch(loaded)
        if match and match["file"] == stored["file"]:
            return f"{loaded}:{qualified}"
    return name


def _instance(how: str, name: str, state: Any, more: list[Any]) -> object:
    kind: Any = pkgutil.resolve_name(_current_name(name))
    ways = [way for way, marks in _MARKS.items() if how in (way, ANY_WAY) and any(hasattr(kind, m) for m in marks)]
    if not isinstance(kind, type) or not ways:
        raise UndecodableError(
            f"A stored value names {name}, which is no class that values are stored as. Set it again."
        )
    way = ways[0]
    build: Any = kind if way == "fields" else getattr(kind, _MARKS[way][0])
    return build(**state) if way == "fields" else build(state, *more if way == "serialized" else ())
