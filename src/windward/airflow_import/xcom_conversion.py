"""Convert Airflow's XComs to Windward's encoding and store them."""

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
_IN_A_DAG_FILE = re.compile(r"unusual_prefix_[0-9a-f]+_(?P<file>[^.]*)\.(?P<kind>.+)")
_SHORT_NAMES = {
    **{name: f"builtins.{name}" for name in ("tuple", "set", "frozenset", "dict")},
    **{name: f"datetime.{name}" for name in ("datetime", "timedelta")},
}


class ConvertedValue(NamedTuple):
    value: bytes
    #: How many items a task that is mapped over it gets. None for no value.
    length: int | None
    #: False if an object in it is left as the JSON that Airflow wrote.
    is_whole: bool


def convert_value(document: Any) -> ConvertedValue:
    strangers: list[str] = []
    try:
        ours = _ours(document, strangers)
        return ConvertedValue(json.dumps(ours, separators=(",", ":")).encode(), _length(ours), not strangers)
    except RecursionError:
        raise UnreadableRowError("its value is nested too deeply") from None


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
        return _tagged(values.ANY_OBJECT_TAG, [f"{module}:{kind}", _ours(data, strangers), version])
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


_BATCH_ROWS, _BATCH_BYTES = 2000, 4 << 20


def read_xcom_digests(job: ImportJob, arrivals: Mapping[int, IncomingRun]) -> None:
    """Enough to tell whether they have changed, and in which order they were pushed."""
    for row in job.source.xcoms(list(arrivals)):
        value = digest(row.value if isinstance(row.value, bytes) else str(row.value))
        arrivals[row.dag_run_id].xcom_rows.append((str(row.timestamp), row.task_id, row.map_index, row.key, value))


def import_xcoms(job: ImportJob, arrivals: Mapping[int, IncomingRun]) -> None:
    """Their runs are stored, but not yet their tasks, which get their lengths and choices from here."""
    batch, size = list[xcoms.NewXCom](), 0
    for new in _converted(job, arrivals):
        batch.append(new)
        if (size := size + len(new.value)) > _BATCH_BYTES or len(batch) == _BATCH_ROWS:
            _store(job, batch)
            batch, size = [], 0
    _store(job, batch)


def _converted(job: ImportJob, arrivals: Mapping[int, IncomingRun]) -> Iterator[xcoms.NewXCom]:
    owners = {(key, *task.key[1:]): task for key, each in arrivals.items() for task in each.tasks}
    serials = {
        (key, *row[1:4]): job.step.state.counters.next_id()
        for key, each in arrivals.items()
        for row in sorted(each.xcom_rows, key=lambda row: row[0])
    }
    for row in job.source.xcoms([key for key, each in arrivals.items() if each.xcom_rows]):
        arrival, task = arrivals[row.dag_run_id], owners.get((row.dag_run_id, row.task_id, row.map_index))
        try:
            if task and (value := _value(job, arrival, task, row)) is not None:
                key, serial = columns.identifier(row.key, "key", MAX_XCOM_KEY_LENGTH), serials[tuple(row[:4])]
                secrets = [*secrets_of_xcom(key, value, job.step.settings.core.sensitive_var_conn_names)]
                secrets += Masker(stored_secrets(arrival.run.conf)).found_in(b"%s\n%s" % (key.encode(), value))
                yield xcoms.NewXCom(
                    task.key, key, value, serial, columns.timestamp(row.timestamp, "timestamp"), secrets
                )
                arrival.serials.append(serial)
        except columns.UnreadableRowError as error:
            run = run_title(arrival.run).replace("Run", "run", 1)
            job.cannot_read(f"XCom {row.key!r} of task {row.task_id!r} in {run}", error)


def _value(job: ImportJob, arrival: IncomingRun, task: TaskInstance, row: Row) -> bytes | None:
    if columns.is_pickle(row.value):
        job.report.skip("pickled XComs")
        if arrival.run.state in ACTIVE_RUN_STATES:
            job.report.notes.append(
                f"{run_title(arrival.run)} is unfinished, and comes without the pickled XCom {row.key!r} "
                f"of task {row.task_id!r}. Let Airflow finish it, or clear that task after the cut-over."
            )
        return None
    document = columns.json_value(row.value, "value")
    value, length, is_whole = convert_value(document)
    if len(value) > MAX_XCOM_BYTES:
        job.report.skip("XComs over 256 MiB")
        return None
    job.report.skip("classes of XComs that cannot be rebuilt, whose values come as plain JSON", not is_whole)
    if task.state is TaskState.SUCCESS and row.key == RETURN_KEY and task.result_length is None:
        task.result_length = length
    elif task.state is TaskState.SUCCESS and row.key == SKIP_KEY:
        run_conversion.apply_branch_choice(task, lookups.get_graph(job.step.unflushed_tx, arrival.run.graph), document)
    return value


def _store(job: ImportJob, batch: list[xcoms.NewXCom]) -> None:
    # One search of the whole batch, since there can be hundreds of secrets and few values hold any.
    present = Masker(job.step.secrets_in(b"\n".join(new.value for new in batch)))
    xcoms.add_all(
        job.step.unflushed_tx,
        [new._replace(secrets=sorted({*new.secrets, *present.found_in(new.value)})) for new in batch],
    )
