"""Finds modules that have kept the time of their import.

The profiler is not told when compiled code reads the clock, as Pydantic does for `default_factory=datetime.now` and
`functools.partial` for `time.time`. The value that it read is still there to be found.
"""

import gc
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import UTC, date, datetime
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, NoneType

#: How many references are followed from a module's globals. This reaches a field of a model within a model.
_MAX_DEPTH = 5
_NEVER_SEARCHED = frozenset({str, bytes, bool, NoneType, ModuleType, FunctionType, BuiltinFunctionType, CodeType})


def modules_holding_a_time(names: Iterable[str], since: float, ignored: object) -> Iterator[str]:
    """Yield each module that holds a time between `since` and now.

    A shared object counts for the first of `names`. `ignored` is the caller, which a copy of the built-ins leads to.
    """
    period = _Period(since, time.time())
    namespaces = {name: _namespace(module) for name, module in list(sys.modules.items())}
    seen = {id(namespace) for namespace in namespaces.values()} | {id(ignored)}
    for name in names:
        if any(map(period.contains, _values_of(name, namespaces.get(name, {}), seen))):
            yield name


def _namespace(module: object) -> dict[str, object]:
    """Return a module's globals without waking a lazy module."""
    if not issubclass(type(module), ModuleType):
        return {}
    namespace: dict[str, object] = ModuleType.__getattribute__(module, "__dict__")
    return namespace


def _values_of(module: str, namespace: dict[str, object], seen: set[int]) -> Iterator[object]:
    """Yield the numbers and dates that a module's globals lead to. No code of the objects on the way is run."""
    level = [value for name, value in namespace.items() if name not in ("__spec__", "__loader__")]
    for _ in range(_MAX_DEPTH):
        containers = []
        for value in level:
            kind = type(value)
            if type(kind) is type and kind in _NEVER_SEARCHED:  # Hashing another class could run its metaclass.
                continue
            if kind is int or kind is float or issubclass(kind, date):
                yield value
            elif not issubclass(kind, type) or _is_defined_in(module, value):
                identity = id(value)
                if identity not in seen:
                    seen.add(identity)
                    containers.append(value)
        level = gc.get_referents(*containers)


def _is_defined_in(module: str, kind: object) -> bool:
    owner = type.__getattribute__(kind, "__dict__").get("__module__")
    return type(owner) is str and owner == module


class _Period:
    def __init__(self, start: float, end: float) -> None:
        self._start, self._end = start, end
        # A time with no zone may be local or UTC.
        self._naive = [
            [datetime.fromtimestamp(moment, zone).replace(tzinfo=None) for moment in (start, end)]
            for zone in (None, UTC)
        ]

    def contains(self, value: object) -> bool:
        if isinstance(value, float):
            return self._start <= value <= self._end
        if isinstance(value, int):
            return self._start * 1e9 <= value <= self._end * 1e9
        if not isinstance(value, datetime):
            return any(end.date() == value for _, end in self._naive)
        if all(value.year != end.year for _, end in self._naive):  # Also pandas' NaT, and years that overflow.
            return False
        if value.tzinfo:
            return self._start <= value.timestamp() <= self._end
        return any(start <= value <= end for start, end in self._naive)
