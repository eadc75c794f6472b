"""Convert a value that Airflow has serialized to the encoding of `values`. No class that it names is imported."""

import base64
import contextlib
import json
import math
import re
import zoneinfo
from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import pendulum

from windward.protocol import values

#: Airflow's name for a class in a DAG file.
_CLASS_IN_DAG_FILE = re.compile(r"unusual_prefix_[0-9a-f]+_(?P<file>[^.]*)\.(?P<kind>.+)")
_SHORT_NAMES = {
    **{name: f"builtins.{name}" for name in ("tuple", "set", "frozenset", "dict")},
    **{name: f"datetime.{name}" for name in ("datetime", "timedelta")},
}


class ConvertedValue(NamedTuple):
    """An XCom's value in Windward's encoding."""

    value: bytes
    #: How many instances a task that is mapped over it gets, or None if the value is None.
    length: int | None
    #: False if an object in it is left as the JSON that Airflow wrote.
    is_complete: bool


def convert_value(document: Any) -> ConvertedValue:
    """Convert decoded JSON with Airflow's type tags to Windward's encoding."""
    unknown_classes: list[str] = []
    converted = _retag(document, unknown_classes)
    encoded = json.dumps(converted, separators=(",", ":")).encode()
    return ConvertedValue(encoded, _map_length(converted), not unknown_classes)


def _map_length(value: Any) -> int | None:
    match value:
        case {"__type__": kind, "value": items}:
            return len(items) if kind in ("tuple", "dict") else 0
        case list() | dict():
            return len(value)
    return None if value is None else 0


def _retag(value: Any, unknown_classes: list[str]) -> Any:
    """Return a value with Windward's type tags, and add the classes that cannot be converted to the list."""
    match value:
        case float() if not math.isfinite(value):
            return _encode(value)
        case list():
            return [_retag(item, unknown_classes) for item in value]
        case {"__classname__": str(name), "__data__": data} | {"__type": str(name), "__var": data}:
            with contextlib.suppress(LookupError, TypeError, ValueError, ArithmeticError, OSError):
                return _retag_object(_SHORT_NAMES.get(name, name), data, value.get("__version__", 0), unknown_classes)
            unknown_classes.append(name)
    if not isinstance(value, dict):
        return value
    items = {key: _retag(item, unknown_classes) for key, item in value.items()}
    return _tagged("dict", list(items.items())) if values.TAG in items else items


def _retag_object(name: str, data: Any, version: object, unknown_classes: list[str]) -> Any:
    """Convert one of Airflow's tagged objects. Raise LookupError if its class is not supported."""
    module, _, kind = name.rpartition(".")
    if name in _SCALARS:
        return _encode(_SCALARS[name](data))
    if module == "builtins" and kind in ("tuple", "set", "frozenset") and isinstance(data, list):
        return _tagged(kind, _retag(data, unknown_classes))
    if name == "builtins.dict" or (module == "numpy" and isinstance(data, int | float)):
        return _retag(data, unknown_classes)
    if module.startswith("pandas") and kind == "DataFrame":
        return _tagged("dataframe", base64.b64encode(bytes.fromhex(data)).decode())
    if module and isinstance(data, dict) and not module.startswith(("builtins", "kubernetes.")):
        if found := _CLASS_IN_DAG_FILE.fullmatch(name):
            # A reader finds a DAG file's module by the file's name, so any digest of its path will do.
            module, kind = f"windward_dag_{0:012}_{re.sub('[^A-Za-z0-9]', '_', found['file'])}", found["kind"]
        return _tagged(values.ANY_OBJECT_TAG, [f"{module}:{kind}", _retag(data, unknown_classes), version])
    raise LookupError(name)


def _datetime(data: Any) -> datetime:
    if not isinstance(data, dict):
        return datetime.fromtimestamp(data, UTC)
    if zone := _zone(data.get("tz")):
        return datetime.fromtimestamp(data["timestamp"], zone)
    return datetime.fromtimestamp(data["timestamp"])  # It was naive, and Airflow took it as local time.


def _zone(given: Any) -> tzinfo | None:
    match given:
        case {"__data__": inner} | [inner, *_]:
            return _zone(inner)
        case int():
            return timezone(timedelta(seconds=given))
        case str() if given:
            with contextlib.suppress(zoneinfo.ZoneInfoNotFoundError, ValueError):
                return zoneinfo.ZoneInfo(given)
            return UTC  # Early versions wrote only an abbreviation. The moment is still the same.
    return None


_SCALARS: dict[str, Callable[[Any], object]] = {
    "datetime.datetime": _datetime,
    "pendulum.datetime.DateTime": lambda data: pendulum.instance(_datetime(data), tz=None),
    "datetime.date": date.fromisoformat,
    "pendulum.date.Date": date.fromisoformat,
    "datetime.timedelta": lambda seconds: timedelta(seconds=float(seconds)),
    "decimal.Decimal": lambda number: Decimal(str(number)),
    "uuid.UUID": lambda text: UUID(str(text)),
}


def _encode(value: object) -> Any:
    return json.loads(values.encode(value))


def _tagged(kind: str, value: object) -> dict[str, object]:
    return {values.TAG: kind, "value": value}
