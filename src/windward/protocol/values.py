"""Users' values as JSON that remembers their types. Nothing is ever pickled.

A value comes back as it was given, or is refused when it is encoded. The exceptions are those of Airflow: a subclass of
str, int, float, list or dict comes back as that plain type, and a dict's keys come back as text.
"""

import abc
import collections
import contextlib
import dataclasses
import functools
import inspect
import json
import math
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any

from windward.protocol.stored_names import import_stored_name, stored_name
from windward.protocol.value_types import READERS, WRITERS, tagged, type_name
from windward.protocol.value_types import TAG as TAG
from windward.protocol.value_types import UnencodableError as UnencodableError

_SECRET = b'{"__type__":"secret",'
_FRAME = b'{"__type__":"dataframe","value":"'


class UndecodableError(ValueError):
    pass


class SecretValue(abc.ABC):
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


def contains_secret(data: bytes) -> bool:
    """Whether it holds a `Secret`. In text the quotes would be escaped, so nothing else looks like one."""
    return _SECRET in data


def truncate(data: bytes, length: int) -> bytes:
    """Its start, but nothing of a frame, in which a secret cannot be masked."""
    return b"".join(data[:length].partition(_FRAME)[:2])


def init_fields(value: Any) -> dict[str, Any] | None:
    """The arguments that rebuild an instance of a dataclass or an attrs class."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(kind) if f.init}
    if hasattr(kind, "__attrs_attrs__"):
        return {f.alias: getattr(value, f.name) for f in kind.__attrs_attrs__ if f.init}
    return None


def _to_json(value: Any, flatten: bool = False) -> object:
    """`flatten` asks for what Airflow 2 gives within a value: a list for a tuple, and a float for numpy's."""
    kind = type(value)
    if value is None or kind is str or kind is int:
        return value
    if kind is not float and _is_numpy_scalar(value):
        return _numpy_to_json(value, flatten)
    if isinstance(value, Enum):
        return _enum_to_json(value)
    if isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else tagged("float", str(float(value)))
    if isinstance(value, dict):
        return _mapping_to_json(value, flatten)
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return _named_tuple_to_json(value)
    if isinstance(value, list) or (flatten and isinstance(value, tuple)):
        return [_to_json(item, flatten) for item in value]
    if kind in (tuple, set, frozenset):
        return tagged(kind.__name__, [_to_json(item) for item in value])
    if kind is collections.deque:
        return tagged("deque", [_to_json(item) for item in value], maxlen=value.maxlen)
    if isinstance(value, SecretValue):
        return tagged("secret", _to_json(value.reveal()))
    if type_name(kind) in WRITERS:
        return WRITERS[type_name(kind)](value)
    if type_name(kind) == "sqlalchemy.Row":
        return _row_to_json(value)
    # Our own containers, such as `params`, stand for a dict or a list.
    if isinstance(value, Mapping) and kind.__module__.startswith("windward."):
        return _mapping_to_json(value, flatten)
    if isinstance(value, Sequence) and kind.__module__.startswith("windward."):
        return [_to_json(item, flatten) for item in value]
    return _object_to_json(value)


def _mapping_to_json(value: Mapping[Any, Any], flatten: bool = False) -> object:
    items = {key if type(key) is str else _key(key): _to_json(item, flatten) for key, item in value.items()}
    if len(items) < len(value):
        [(text, _)] = collections.Counter(map(_key, value)).most_common(1)
        raise UnencodableError(f"a dict's keys are stored as text, and two of them read {text!r:.60}. Rename one")
    return tagged("dict", list(items.items())) if TAG in items else items


def _key(key: Any) -> str:
    if isinstance(key, Enum):
        return _key(key.value)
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
    kind: Any = type(value)
    fields = _mapping_to_json(dict(zip(kind._fields, value, strict=True)))
    if _has_only_fields(kind):
        # A reader that cannot import such a class, as with a database driver's rows, makes one like it.
        of = _import_name(kind) if _is_importable(kind) else None
        return tagged("namedtuple", fields, of=of, name=kind.__name__)
    return tagged("namedtuple", fields, of=_import_name(kind))


def _row_to_json(row: Any) -> object:
    """Return a row of a SQLAlchemy result as the named tuple that it acts as."""
    if len(set(row._fields)) < len(row):
        raise UnencodableError("a Row has two columns of one name. Name each with AS, or convert it with tuple()")
    return tagged("namedtuple", _mapping_to_json(dict(zip(row._fields, row, strict=True))), name="Row")


@functools.lru_cache(maxsize=64)
def _has_only_fields(kind: Any) -> bool:
    own = {name for base in kind.__mro__ if issubclass(base, tuple) and base is not tuple for name in vars(base)}
    return all(name in kind._fields or name.startswith("_") for name in own)


def _object_to_json(value: Any) -> object:
    kind: Any = type(value)
    if hasattr(kind, "serialize") and hasattr(kind, "deserialize"):
        _check_call(kind, kind.deserialize, "its deserialize() does not take (data, version)", None, 0)
        name = _import_name(kind)
        return tagged("serialized", [name, _to_json(value.serialize()), _to_json(getattr(kind, "__version__", 0))])
    if hasattr(kind, "model_validate"):
        return tagged("model", [_import_name(kind), _model_to_json(value)])
    fields = init_fields(value)
    if fields is None:
        raise _unsupported(kind)
    _check_constructor(kind, tuple(fields))
    assigned = dict(_assigned_fields(value))
    return tagged("fields", [_import_name(kind), _to_json(fields), *([assigned] if assigned else [])])


def _assigned_fields(value: Any) -> Iterator[tuple[str, object]]:
    """Yield the fields with `init=False`. One that cannot be stored, such as a lock, is the constructor's to make."""
    kind = type(value)
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else kind.__attrs_attrs__:
        if not field.init and hasattr(value, field.name):
            with contextlib.suppress(UnencodableError):
                yield field.name, _to_json(getattr(value, field.name))


def _model_to_json(model: Any) -> object:
    """Return the state of a Pydantic model: its own JSON if that rebuilds it, or else its typed values."""
    state = model.model_dump(mode="json", by_alias=True)
    if _rebuilds(model, state):
        return _to_json(state)
    typed = model.model_dump(by_alias=True, round_trip=True)
    if _has_hidden_text(typed):
        raise UnencodableError(
            f"model {type(model).__name__} has a SecretStr or SecretBytes, which would arrive as asterisks. "
            "Pass that value in a windward.Secret"
        )
    if _rebuilds(model, typed):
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


def _rebuilds(model: Any, state: object) -> bool:
    try:
        return bool(model.model_validate(state) == model)
    except ValueError:
        return False


def _has_hidden_text(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_has_hidden_text, value.values()))
    if isinstance(value, list | tuple | set | frozenset):
        return any(map(_has_hidden_text, value))
    return hasattr(value, "get_secret_value")


@functools.lru_cache(maxsize=64)
def _check_constructor(kind: type, names: tuple[str, ...]) -> None:
    _check_call(kind, kind, "its constructor does not take just its fields", **dict.fromkeys(names))


def _check_call(kind: type, build: Callable[..., object], problem: str, /, *args: object, **kwargs: object) -> None:
    """Raise here what would otherwise fail in the reader."""
    try:
        inspect.signature(build).bind(*args, **kwargs)
    except TypeError:
        raise UnencodableError(
            f"a value of type {kind.__qualname__} could not be rebuilt, since {problem}. Return its data instead"
        ) from None


def _is_importable(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    if "<locals>" in kind.__qualname__:
        return False
    return module is None or hasattr(module, kind.__qualname__.partition(".")[0])


def _import_name(kind: type) -> str:
    if not _is_importable(kind):
        raise UnencodableError(f"class {kind.__name__} is defined inside a function. Move it to the top of its file")
    return stored_name(kind)


def _unsupported(kind: type) -> UnencodableError:
    for base in kind.__mro__[1:]:
        if type_name(base) in WRITERS or base in (tuple, set, frozenset, collections.deque):
            return UnencodableError(
                f"a value of type {kind.__qualname__} would arrive as a plain {base.__name__}. Convert it to one"
            )
    if issubclass(kind, Mapping | Sequence):
        fix = "dict()" if issubclass(kind, Mapping) else "list()"
        return UnencodableError(f"a value of type {kind.__qualname__} cannot be stored. Convert it with {fix}")
    return UnencodableError(
        f"a value of type {kind.__qualname__} cannot be stored. Use JSON types, dates, sets, bytes, "
        "a dataclass, or a class with serialize() and deserialize()"
    )


def _read_enum(value: object, of: str) -> object:
    return _class_named(of, lambda kind: issubclass(kind, Enum))(value)


def _read_named_tuple(fields: dict[str, Any], of: str | None = None, name: str | None = None) -> object:
    kind = None
    if of:
        try:
            kind = _class_named(of, lambda kind: issubclass(kind, tuple) and hasattr(kind, "_fields"))
        except UndecodableError:
            if name is None:
                raise
    if kind is None or kind._fields != tuple(fields):
        kind = _named_tuple_class(name or kind.__name__, tuple(fields))  # type: ignore[union-attr]
    return tuple.__new__(kind, fields.values())


@functools.lru_cache(maxsize=64)
def _named_tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


def _class_named(name: str, is_allowed: Callable[[type], bool]) -> Any:
    try:
        kind = import_stored_name(_current_name(name))
    except (ImportError, AttributeError) as error:
        raise UndecodableError(
            f"A stored value is of class {name}, which cannot be imported here ({error}). "
            "Define the class in a module that both tasks can import."
        ) from error
    if not isinstance(kind, type) or not is_allowed(kind):
        raise UndecodableError(
            f"A stored value names {name}, which is no class that values are stored as. Set it again."
        )
    return kind


_READERS: dict[str, Callable[..., object]] = {
    **READERS,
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
#: What a class must have to be rebuilt in each way. So a stored name can call no function, and make no other object.
_MARKS = {
    "serialized": ("deserialize",),
    "model": ("model_validate",),
    "fields": ("__dataclass_fields__", "__attrs_attrs__"),
}
#: For a value from Airflow, which does not record the way. It is the first that the class allows.
ANY_OBJECT_TAG = "object"
_DAG_MODULE = re.compile(r"windward_dag_[0-9a-f]{12}_(?P<file>.*)")


def _from_json(fields: dict[str, Any]) -> object:
    match fields:
        case {"__type__": str(how), "value": [str(name), state, *more]} if (
            how in (*_MARKS, ANY_OBJECT_TAG) and ":" in name
        ):
            return _instance(how, name, state, more)
        case {"__type__": how, **details}:
            try:
                return _READERS[how](details.pop("value"), **details)
            except UndecodableError:
                raise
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
    def ways_of(kind: type) -> list[str]:
        allowed = _MARKS if how == ANY_OBJECT_TAG else [how]
        return [way for way in allowed if any(hasattr(kind, mark) for mark in _MARKS[way])]

    kind = _class_named(name, lambda kind: bool(ways_of(kind)))
    way = ways_of(kind)[0]
    if way == "serialized":
        return kind.deserialize(state, *more)
    if way == "model":
        return kind.model_validate(state)
    instance = kind(**state)
    if how == "fields" and more:
        for field, value in more[0].items():
            object.__setattr__(instance, field, value)  # Also for a frozen class.
    return instance
