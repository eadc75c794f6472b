"""Custom XCom backends: the class in `[core] xcom_backend`, through which tasks store and load each value."""

import contextlib
import inspect
import json
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar
from urllib.parse import quote

import msgspec

from windward.model.errors import WindwardError
from windward.model.ids import digest
from windward.protocol import values
from windward.protocol.task_api import XComRow
from windward.sdk import extensions, parse_context, runtime, serde

_MAX_NAME_BYTES = 200
#: How the encoding of a `bytes` value starts.
_ENCODED_BYTES = values.encode(b"").partition(b",")[0]
#: Has an item for each open `bypassed` block.
_bypasses: list[None] = []


@dataclass(frozen=True)
class XComCoordinate:
    """The task instance that an XCom belongs to, as `store_value` gets it."""

    dag_id: str
    run_id: str
    task_id: str
    ti_id: uuid.UUID | None = None
    region_id: uuid.UUID | None = None
    region_index: int | None = None

    def build_path(self, prefix: str, key: str, *, suffix: str = "", max_length: int = 1024) -> str:
        """Return a path of at most `max_length` bytes that no other task instance uses. Long ids are shortened."""
        name = quote(key, safe="")
        if len(name) > _MAX_NAME_BYTES or not name.strip("."):
            name = digest(key)
        start = [prefix.removesuffix("/")] if prefix.removesuffix("/") else []
        end = [f"ti-{self.ti_id}" if self.ti_id else f"write-{uuid.uuid4()}", name + suffix]
        ids = [self.dag_id, self.run_id, self.task_id]
        if len("/".join([*start, *ids, *end]).encode()) > max_length:
            share = (max_length - len("/".join([*start, *end]).encode())) // len(ids) - 1
            if share < 1:
                raise ValueError(f"The path of XCom {key!r} under {prefix!r} needs over {max_length} bytes.")
            ids = [text.encode()[:share].decode(errors="ignore") or "_" for text in ids]
        return "/".join([*start, *ids, *end])


class XComBackend:
    """The methods that a backend overrides. These store a value unchanged."""

    #: True if the backend is written for Airflow 3, whatever the dialect of the DAG.
    is_for_airflow3: ClassVar[bool] = False
    value: Any

    @classmethod
    def serialize_value(cls, value: Any, **where: Any) -> Any:
        """Return what to store for a value: JSON as bytes in Airflow 2, and plain data in Airflow 3."""
        return serde.encode(value) if _stores_bytes(cls) else serde.serialize(value)

    @classmethod
    def deserialize_value(cls, result: Any) -> Any:
        """Return the value for `result.value`, which is what `serialize_value` has returned."""
        return serde.decode(result.value) if isinstance(result.value, bytes) else serde.deserialize(result.value)

    @classmethod
    def store_value(cls, coordinate: XComCoordinate, key: str, value: Any) -> Any:
        """Return the plain data to store for a value. A backend overrides either this or `serialize_value`."""
        return serde.serialize(value)

    @classmethod
    def load_value(cls, stored: Any) -> Any:
        """Return the value for what `store_value` has returned."""
        return cls.deserialize_value(SimpleNamespace(value=stored))

    @classmethod
    def purge(cls, xcom: Any, *args: Any, **kwargs: Any) -> None:
        """Delete the data that an XCom refers to."""

    def orm_deserialize_value(self) -> Any:
        """Return what `XCom.get_many` gives as the value, without fetching the data that it refers to."""
        return XComBackend.deserialize_value(self)


def is_configured() -> bool:
    """Return whether the installation has a backend."""
    return runtime.settings().core.has_xcom_backend and not _bypasses


def bypassed() -> contextlib.AbstractContextManager[None]:
    """Act as if there were no backend within a `with` block, for tasks that are not real."""
    return runtime.pushed(_bypasses, None)


def resolve_xcom_backend() -> type[XComBackend]:
    """Import the configured backend, or raise an error that says why it cannot be used."""
    if not is_configured():
        return XComBackend
    path = runtime.settings().core.xcom_backend or ""
    try:
        backend = extensions.import_string(path)
    except (Exception, SystemExit) as error:
        raise WindwardError(
            f"[core] xcom_backend is {path!r}, which cannot be imported ({type(error).__name__}: {error}). Install its "
            "package or put its module in the plugins folder, and give the setting as module.Class."
        ) from error
    if not (isinstance(backend, type) and issubclass(backend, XComBackend)):
        raise WindwardError(f"[core] xcom_backend is {path!r}, which is not a subclass of BaseXCom. Name one that is.")
    return backend


def store(ti: Any, key: str, value: object) -> bytes:
    """Have the backend store a task instance's value, and return the encoded reference to it."""
    backend = resolve_xcom_backend()
    with _backend_named_in_errors("storing", key, ti.task_id):
        if _prefers(backend, "store_value", over="serialize_value"):
            coordinate = XComCoordinate(ti.dag_id, ti.run_id, ti.task_id, getattr(ti, "id", None))
            stored = backend.store_value(coordinate, key, value)
        else:
            # The stored index includes the iteration, so a path that is built from these is unique in a loop too.
            where = {"task_id": ti.task_id, "dag_id": ti.dag_id, "run_id": ti.run_id, "map_index": ti.stored_index}
            stored = serialize_with(backend, value, key=key, **where)
        if isinstance(stored, str) and _returns_json_text(backend) and _is_json(stored.encode()):
            return stored.encode()
        return _encode_stored(stored)


def serialize_with(backend: type[XComBackend], value: object, **where: Any) -> Any:
    """Call `serialize_value` with the arguments that it takes. Before Airflow 2.3 it took only the value."""
    parameters = inspect.signature(backend.serialize_value).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        where = {name: given for name, given in where.items() if name in parameters}
    if "value" in parameters and parameters["value"].kind is not inspect.Parameter.POSITIONAL_ONLY:
        return backend.serialize_value(value=value, **where)
    return backend.serialize_value(value, **where)


def load(row: XComRow, **where: Any) -> Any:
    """Have the backend load the value that a row refers to. `where` has the row's key, DAG id and run id."""
    backend = resolve_xcom_backend()
    if row.value == b"null":
        return None
    with _backend_named_in_errors("loading", where["key"], row.task_id):
        if _prefers(backend, "load_value", over="deserialize_value"):
            return backend.load_value(json.loads(row.value))
        return backend.deserialize_value(_as_result(backend, row, where))


def shallow_value(row: XComRow, **where: Any) -> Any:
    """Return a row's value without the data that it refers to, which is usually the reference itself."""
    backend = resolve_xcom_backend()
    with _backend_named_in_errors("reading", where["key"], row.task_id):
        if backend.orm_deserialize_value is XComBackend.orm_deserialize_value:
            return values.decode(row.value)
        return _as_result(backend, row, where).orm_deserialize_value()


def purge(row: XComRow, **where: Any) -> None:
    """Have the backend delete the data that a row refers to."""
    backend = resolve_xcom_backend()
    xcom = _as_result(backend, row, where)
    if _stores_bytes(backend):
        xcom.value = shallow_value(row, **where)
    others = list(inspect.signature(backend.purge).parameters.values())[1:]
    if others and others[0].kind in (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD):
        backend.purge(xcom, None)  # Airflow 2 also passes a session.
    else:
        backend.purge(xcom)


def _stores_bytes(backend: type[XComBackend]) -> bool:
    dialect = runtime.settings().core.dialect or parse_context.dialect()
    return dialect.rules.xcom_backends_store_bytes and not backend.is_for_airflow3


def _prefers(backend: type[XComBackend], method: str, *, over: str) -> bool:
    """Return whether the backend overrides a method, and no subclass of that class overrides the other one."""
    nearest = next(cls for cls in backend.__mro__ if method in vars(cls) or over in vars(cls))
    return nearest is not XComBackend and method in vars(nearest)


def _returns_json_text(backend: type[XComBackend]) -> bool:
    """Return whether the backend is an early one of common.io. Its 1.5.0 and 1.5.1 give Airflow 3 JSON as text."""
    is_common_io = any(cls.__module__.startswith("airflow.providers.common.io.") for cls in backend.__mro__)
    return is_common_io and not backend.is_for_airflow3


def _is_json(data: bytes) -> bool:
    try:
        msgspec.json.decode(data.decode(), type=msgspec.Raw)
    except (msgspec.DecodeError, UnicodeError):
        return False
    return True


def _encode_stored(stored: object) -> bytes:
    """Encode what a backend has returned. Bytes that are JSON are kept as they are, so that the UI can show them."""
    if isinstance(stored, bytes):
        return stored if _is_json(stored) and not stored.startswith(_ENCODED_BYTES) else values.encode(stored)
    try:
        return json.dumps(stored, separators=(",", ":"), allow_nan=False).encode()
    except (TypeError, ValueError):
        return values.encode(stored)


def _as_result(backend: type[XComBackend], row: XComRow, where: dict[str, Any]) -> XComBackend:
    """Return a row as an instance of the backend, whose `value` is what the backend gave to store."""
    stored: Any = row.value
    if not _stores_bytes(backend):
        stored = json.loads(stored)
    elif stored.startswith(_ENCODED_BYTES):
        stored = values.decode(stored)
    result = object.__new__(backend)
    vars(result).update(where, task_id=row.task_id, map_index=row.map_index, value=stored)
    return result


@contextlib.contextmanager
def _backend_named_in_errors(action: str, key: str | None, task_id: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        what = f"XCom {key!r}" if key else "an XCom"
        backend = runtime.settings().core.xcom_backend
        error.add_note(f"The XCom backend {backend} raised this while {action} {what} of task {task_id!r}.")
        raise
