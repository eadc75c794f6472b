"""Turns the JSON of Airflow's XComs, with its tags for types, into ours. No class that it names is imported."""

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

from windward.migrating.cells import UnreadableError
from windward.protocol import values

#: Airflow's name for a class in a DAG file.
_IN_A_DAG_FILE = re.compile(r"unusual_prefix_[0-9a-f]+_(?P<file>[^.]*)\.(?P<kind>.+)")
_SHORT_NAMES = {
    **{name: f"builtins.{name}" for name in ("tuple", "set", "frozenset", "dict")},
    **{name: f"datetime.{name}" for name in ("datetime", "timedelta")},
}


class Translated(NamedTuple):
    value: bytes
    #: How many items a task that is mapped over it gets. None for no value.
    length: int | None
    #: False if an object in it is left as the JSON that Airflow wrote.
    is_whole: bool


def translated(document: Any) -> Translated:
    strangers: list[str] = []
    try:
        ours = _ours(document, strangers)
        return Translated(json.dumps(ours, separators=(",", ":")).encode(), _length(ours), not strangers)
    except RecursionError:
        raise UnreadableError("its value is nested too deeply") from None


def _length(value: Any) -> int | None:
    match value:
        case {"__type__": kind, "value": items}:
            return len(items) if kind in ("tuple", "dict") else 0
        case list() | dict():
            return len(value)
    return None if value is None else 0


def _ours(value: Any, strangers: list[str]) -> Any:
    match value:
        case float() if not math.isfinite(value):
            return _encoded(value)
        case list():
            return [_ours(each, strangers) for each in value]
        case {"__classname__": str(name), "__data__": data} | {"__type": str(name), "__var": data}:
            with contextlib.suppress(LookupError, TypeError, ValueError, ArithmeticError, OSError):
                return _object(_SHORT_NAMES.get(name, name), data, value.get("__version__", 0), strangers)
            strangers.append(name)
    if not isinstance(value, dict):
        return value
    items = {key: _ours(each, strangers) for key, each in value.items()}
    return _tagged("dict", list(items.items())) if values.TAG in items else items


def _object(name: str, data: Any, version: object, strangers: list[str]) -> Any:
    module, _, kind = name.rpartition(".")
    if name in _SCALARS:
        return _encoded(_SCALARS[name](data))
    if module == "builtins" and kind in ("tuple", "set", "frozenset") and isinstance(data, list):
        return _tagged(kind, _ours(data, strangers))
    if name == "builtins.dict" or (module == "numpy" and isinstance(data, int | float)):
        return _ours(data, strangers)
    if module.startswith("pandas") and kind == "DataFrame":
        return _tagged("dataframe", base64.b64encode(bytes.fromhex(data)).decode())
    if module and isinstance(data, dict) and not module.startswith(("builtins", "kubernetes.")):
        if found := _IN_A_DAG_FILE.fullmatch(name):
            # A reader finds a DAG file's module by the file's name, so the digest of its path can be any.
            module, kind = f"windward_dag_{0:012}_{re.sub('[^A-Za-z0-9]', '_', found['file'])}", found["kind"]
        return _tagged(values.ANY_WAY, [f"{module}:{kind}", _ours(data, strangers), version])
    raise LookupError(name)


def _datetime(data: Any) -> datetime:
    if not isinstance(data, dict):
        return datetime.fromtimestamp(data, UTC)
    if zone := _zone(data.get("tz")):
        return datetime.fromtimestamp(data["timestamp"], zone)
    return datetime.fromtimestamp(data["timestamp"])  # It had no zone, and Airflow read it as local time.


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


def _encoded(value: object) -> Any:
    return json.loads(values.encode(value))


def _tagged(kind: str, value: object) -> dict[str, object]:
    return {values.TAG: kind, "value": value}
