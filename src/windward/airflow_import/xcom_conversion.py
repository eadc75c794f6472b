"""Convert Airflow's XComs to Windward's encoding and store them. No class that a value names is imported."""

import base64
import contextlib
import json
import math
import re
import zoneinfo
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import pendulum

from windward.airflow_import import columns, run_conversion
from windward.airflow_import.airflow_db import Row
from windward.airflow_import.columns import UnreadableRowError
from windward.airflow_import.job import ImportJob
from windward.airflow_import.run_conversion import IncomingRun, run_title
from windward.model.ids import digest
from windward.model.records import TaskInstance, stored_secrets
from windward.model.spec import SKIP_KEY
from windward.model.states import ACTIVE_RUN_STATES, TaskState
from windward.protocol import values
from windward.protocol.task_api import MAX_XCOM_BYTES, MAX_XCOM_KEY_LENGTH
from windward.queries import lookups
from windward.sdk.execution.xcoms import RETURN_KEY
from windward.secrets.masking import Masker, secrets_of_xcom
from windward.store import xcoms

#: Airflow's name for a class in a DAG file.
_CLASS_IN_DAG_FILE = re.compile(r"unusual_prefix_[0-9a-f]+_(?P<file>[^.]*)\.(?P<kind>.+)")
_SHORT_NAMES = {
    **{name: f"builtins.{name}" for name in ("tuple", "set", "frozenset", "dict")},
    **{name: f"datetime.{name}" for name in ("datetime", "timedelta")},
}

_BATCH_ROWS, _BATCH_BYTES = 2000, 4 << 20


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
    try:
        converted = _convert(document, unknown_classes)
        encoded = json.dumps(converted, separators=(",", ":")).encode()
        return ConvertedValue(encoded, _map_length(converted), not unknown_classes)
    except RecursionError:
        raise UnreadableRowError("its value is nested too deeply") from None


def read_xcom_digests(job: ImportJob, batch: Mapping[int, IncomingRun]) -> None:
    """Add the times and digests of their XComs to runs. They show changes, and the order of the pushes."""
    for row in job.source.xcoms(list(batch)):
        value = digest(row.value if isinstance(row.value, bytes) else str(row.value))
        batch[row.dag_run_id].xcom_rows.append((str(row.timestamp), row.task_id, row.map_index, row.key, value))


def import_xcoms(job: ImportJob, batch: Mapping[int, IncomingRun]) -> None:
    """Store the XComs of runs. Call it before their task instances are stored, which get map lengths from here."""
    pending, size = list[xcoms.NewXCom](), 0
    for new in _convert_xcoms(job, batch):
        pending.append(new)
        size += len(new.value)
        if size > _BATCH_BYTES or len(pending) == _BATCH_ROWS:
            _store_xcoms(job, pending)
            pending, size = [], 0
    _store_xcoms(job, pending)


def _map_length(value: Any) -> int | None:
    match value:
        case {"__type__": kind, "value": items}:
            return len(items) if kind in ("tuple", "dict") else 0
        case list() | dict():
            return len(value)
    return None if value is None else 0


def _convert(value: Any, unknown_classes: list[str]) -> Any:
    """Return a value with Windward's type tags, and add the classes that cannot be converted to the list."""
    match value:
        case float() if not math.isfinite(value):
            return _encode(value)
        case list():
            return [_convert(item, unknown_classes) for item in value]
        case {"__classname__": str(name), "__data__": data} | {"__type": str(name), "__var": data}:
            with contextlib.suppress(LookupError, TypeError, ValueError, ArithmeticError, OSError):
                return _convert_object(_SHORT_NAMES.get(name, name), data, value.get("__version__", 0), unknown_classes)
            unknown_classes.append(name)
    if not isinstance(value, dict):
        return value
    items = {key: _convert(item, unknown_classes) for key, item in value.items()}
    return _tagged("dict", list(items.items())) if values.TAG in items else items


def _convert_object(name: str, data: Any, version: object, unknown_classes: list[str]) -> Any:
    """Convert one of Airflow's tagged objects. Raise LookupError if its class is not supported."""
    module, _, kind = name.rpartition(".")
    if name in _SCALARS:
        return _encode(_SCALARS[name](data))
    if module == "builtins" and kind in ("tuple", "set", "frozenset") and isinstance(data, list):
        return _tagged(kind, _convert(data, unknown_classes))
    if name == "builtins.dict" or (module == "numpy" and isinstance(data, int | float)):
        return _convert(data, unknown_classes)
    if module.startswith("pandas") and kind == "DataFrame":
        return _tagged("dataframe", base64.b64encode(bytes.fromhex(data)).decode())
    if module and isinstance(data, dict) and not module.startswith(("builtins", "kubernetes.")):
        if found := _CLASS_IN_DAG_FILE.fullmatch(name):
            # A reader finds a DAG file's module by the file's name, so any digest of its path will do.
            module, kind = f"windward_dag_{0:012}_{re.sub('[^A-Za-z0-9]', '_', found['file'])}", found["kind"]
        return _tagged(values.ANY_OBJECT_TAG, [f"{module}:{kind}", _convert(data, unknown_classes), version])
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


def _convert_xcoms(job: ImportJob, batch: Mapping[int, IncomingRun]) -> Iterator[xcoms.NewXCom]:
    """Yield the runs' XComs one at a time, since each can be large."""
    tasks: dict[tuple[int, str, int], TaskInstance] = {}
    serials = {}
    for run, incoming in batch.items():
        tasks |= {(run, task.task_id, task.map_index): task for task in incoming.tasks}
        for _, task_id, map_index, key, _ in sorted(incoming.xcom_rows, key=lambda row: row[0]):
            serials[run, task_id, map_index, key] = job.step.state.counters.next_id()
    for row in job.source.xcoms([run for run, incoming in batch.items() if incoming.xcom_rows]):
        incoming, task = batch[row.dag_run_id], tasks.get((row.dag_run_id, row.task_id, row.map_index))
        try:
            value = _read_value(job, incoming, task, row) if task else None
            if task and value is not None:
                key, serial = columns.identifier(row.key, "key", MAX_XCOM_KEY_LENGTH), serials[tuple(row[:4])]
                created_at = columns.timestamp(row.timestamp, "timestamp")
                secrets = secrets_of_xcom(key, value, job.step.settings.core.sensitive_var_conn_names)
                conf_masker = Masker(stored_secrets(incoming.run.conf))
                secrets += conf_masker.found_in(key.encode()) + conf_masker.found_in(value)
                yield xcoms.NewXCom(task.key, key, value, serial, created_at, secrets)
                incoming.serials.append(serial)
        except UnreadableRowError as error:
            title = run_title(incoming.run).replace("Run", "run", 1)
            job.report_unreadable(f"XCom {row.key!r} of task {row.task_id!r} in {title}", error)


def _read_value(job: ImportJob, incoming: IncomingRun, task: TaskInstance, row: Row) -> bytes | None:
    """Return an XCom's converted value, or None to skip it. Record a map length or a branch choice in `task`."""
    if columns.is_pickle(row.value):
        job.report.skip("pickled XComs")
        if incoming.run.state in ACTIVE_RUN_STATES:
            job.note(
                f"{run_title(incoming.run)} is unfinished, and is imported without the pickled XCom {row.key!r} "
                f"of task {row.task_id!r}. Let Airflow finish it, or clear that task after the cut-over."
            )
        return None
    document = columns.json_value(row.value, "value")
    value, length, is_complete = convert_value(document)
    if len(value) > MAX_XCOM_BYTES:
        job.report.skip("XComs over 256 MiB")
        return None
    if not is_complete:
        job.report.skip("classes of XComs that cannot be rebuilt, whose values come as plain JSON")
    if task.state is TaskState.SUCCESS and row.key == RETURN_KEY and task.result_length is None:
        task.result_length = length
    elif task.state is TaskState.SUCCESS and row.key == SKIP_KEY:
        run_conversion.apply_branch_choice(task, lookups.get_graph(job.step.unflushed_tx, incoming.run.graph), document)
    return value


def _store_xcoms(job: ImportJob, batch: list[xcoms.NewXCom]) -> None:
    # One search of the whole batch, since there can be hundreds of secrets and few XComs hold any.
    present = Masker(job.step.secrets_in(b"\n".join(new.value for new in batch)))
    present.add(job.step.secrets_in("\n".join(new.key for new in batch).encode()))
    for new in batch:
        new.secrets = sorted({*new.secrets, *present.found_in(new.key.encode()), *present.found_in(new.value)})
    xcoms.add_all(job.step.unflushed_tx, batch)
