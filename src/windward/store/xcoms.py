"""Queries for XComs, whose values the store never decodes.

An XCom that holds secrets is encrypted together with a list of them. The row of a large XCom has only the start of its
value, and reading the rest reads a file, which may be slow.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec
import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.model.loops import stored_indexes
from windward.model.records import TaskKey
from windward.protocol import task_api, values
from windward.protocol.task_api import GetXComs, ListedXCom, ListXComs, OffloadedValue, OmittedValue, XComRow
from windward.store import runs
from windward.store.db.batches import WriteBatch
from windward.store.db.columns import among, cipher_of, ordered
from windward.store.db.database import Transaction
from windward.store.db.schema import run, xcom
from windward.store.objects import blobs

_TASK = [xcom.c[name] == sa.bindparam(name) for name in TaskKey._fields]
_KEY = [*_TASK, xcom.c.key == sa.bindparam("key")]
_CLEAR, _DELETE, _INSERT = xcom.delete().where(*_TASK), xcom.delete().where(*_KEY), xcom.insert()
_CONTENTS = sa.select(xcom.c.task_id, xcom.c.map_index, xcom.c.key, xcom.c.value, xcom.c.sealed, xcom.c.blob)
#: A search reads only small values, since it cannot know beforehand how many it will find.
_SMALL_BYTES = 1 << 10
_VALUE_IF_SMALL = sa.case((xcom.c.size <= _SMALL_BYTES, xcom.c.value)).label("value")
_CONTENT_IF_SMALL = _VALUE_IF_SMALL, xcom.c.sealed, xcom.c.blob, xcom.c.size
_VALUE = _CONTENTS.where(*_KEY)
_OF_TASK_IN_RUN = (
    sa.select(*xcom.primary_key, xcom.c.serial, run.c.dag_id, run.c.run_id, *_CONTENT_IF_SMALL)
    .join(run)
    .where(
        *(column == sa.bindparam(column.name) for column in (run.c.dag_id, run.c.run_id, xcom.c.task_id, xcom.c.key))
    )
    .limit(sa.bindparam("limit"))
)
_OF_INSTANCE_IN_RUN = _OF_TASK_IN_RUN.where(xcom.c.map_index == sa.bindparam("map_index"))
#: A pull is small if it needs no more lookups by key than this, and finds no more XComs.
MAX_SMALL_PULL = 16
_MAX_REFERENCE_BYTES = 8192


class StoredInFileError(WindwardError):
    """An XCom's value is in a file, and the caller has asked not to read files."""


class LargePullError(Exception):
    """A pull may match many XComs, and the caller has asked for a small one."""


@dataclass
class NewXCom:
    """An XCom to store. `serial` orders pushes, and `secrets` are the known secrets in its key and value."""

    task: TaskKey
    key: str
    value: bytes
    serial: int
    created_at: datetime
    secrets: Sequence[str]


def put(
    tx: Transaction,
    task: TaskKey,
    key: str,
    value: bytes,
    serial: int,
    now: datetime,
    secrets: Sequence[str] = (),
    offloaded: OffloadedValue | None = None,
) -> None:
    """Store an XCom, replacing any with the same key. If it is `offloaded` to a blob, `value` is only its start."""
    row = _to_columns(tx, NewXCom(task, key, value, serial, now, secrets))
    if offloaded:
        blobs.check_pending(tx, offloaded.blob)
        row |= {"size": offloaded.size, "blob": offloaded.blob}
    delete(tx, task, key)
    tx.execute(_INSERT, row)
    if offloaded:
        blobs.attach(tx, offloaded.blob, task, key)


def put_in_batch(tx: Transaction, batch: WriteBatch, new: NewXCom) -> None:
    """Have a batch store an XCom in its row, replacing any with the same key."""
    batch.replace(xcom, _to_columns(tx, new))


def has_unwritten(batch: WriteBatch, task: TaskKey) -> bool:
    """Return whether a batch holds an XCom of a task instance."""
    return any((row["run"], row["task_id"], row["map_index"]) == task for row in batch.replacements(xcom))


def add_all(tx: Transaction, xcoms: Sequence[NewXCom]) -> None:
    """Insert new XComs. Each value is stored in its row, however large it is."""
    if xcoms:
        tx.execute(_INSERT, [_to_columns(tx, new) for new in xcoms])


def delete(tx: Transaction, task: TaskKey, key: str) -> None:
    """Delete an XCom."""
    tx.execute(_DELETE, task._asdict() | {"key": key})


def clear(tx: Transaction, task: TaskKey) -> None:
    """Delete all XComs of a task instance."""
    tx.execute(_CLEAR, task._asdict())


def exists(tx: Transaction, task: TaskKey, key: str) -> bool:
    """Return whether a task instance has an XCom with this key."""
    return tx.scalar(sa.select(xcom.c.serial).where(*_KEY), task._asdict() | {"key": key}) is not None


def get(tx: Transaction, task: TaskKey, key: str) -> XComRow | None:
    """Return an XCom with its whole value, or None."""
    row = tx.execute(_VALUE, task._asdict() | {"key": key}).first()
    return _to_xcom_row(tx, row) if row else None


def head(tx: Transaction, task: TaskKey, key: str, length: int) -> bytes | None:
    """Return the start of an XCom's value, without the content of a data frame. Return None if it is encrypted."""
    query = sa.select(sa.func.substr(xcom.c.value, 1, length, type_=sa.LargeBinary)).where(*_KEY, ~xcom.c.sealed)
    start = tx.scalar(query, task._asdict() | {"key": key})
    return start and values.truncate(start, length)


def keys_of(tx: Transaction, task: TaskKey) -> list[str]:
    """Return the keys of a task instance's XComs."""
    return list(tx.scalars(sa.select(xcom.c.key).where(*_TASK), task._asdict()))


def references_of(tx: Transaction, task: TaskKey) -> list[tuple[str, XComRow]]:
    """Return a task instance's XComs that are small enough to be a backend's references, with their keys."""
    query = sa.select(xcom).filter_by(**task._asdict()).where(xcom.c.size <= _MAX_REFERENCE_BYTES)
    found = []
    for row in tx.execute(query).all():
        with contextlib.suppress(WindwardError):  # One that cannot be decrypted must not keep its task from running.
            found.append((row.key, _to_xcom_row(tx, row, read_files=False)))
    return found


def secrets_by_task(tx: Transaction, tasks: Sequence[TaskKey]) -> dict[TaskKey, set[str]]:
    """Return the secrets that are stored with any XCom of these task instances."""
    of_tasks = [among(xcom.c[name], {getattr(task, name) for task in tasks}) for name in TaskKey._fields]
    found = defaultdict(set)
    for row in tx.execute(_CONTENTS.add_columns(xcom.c.run).where(xcom.c.sealed, *of_tasks)):
        try:
            secrets = _decrypt(tx, row.value, "An XCom")[1]
        except WindwardError:  # Its encryption key is lost, so any part of its key may be a secret.
            secrets = [row.key]
        found[TaskKey(row.run, row.task_id, row.map_index)].update(secrets)
    return found


def add_secrets(tx: Transaction, task: TaskKey, key: str, secrets: Sequence[str]) -> None:
    """Store more secrets with an XCom, and so encrypt it."""
    row = tx.execute(_VALUE, task._asdict() | {"key": key}).one()
    value, known = _decrypt(tx, row.value, "An XCom") if row.sealed else (row.value, [])
    if not set(known).issuperset(secrets):
        where = [xcom.c[name] == part for name, part in (task._asdict() | {"key": key}).items()]
        tx.execute(xcom.update().where(*where).values(sealed=True, value=_encrypt(tx, value, [*known, *secrets])))


def find(tx: Transaction, wanted: GetXComs, *, read_files: bool = False) -> list[XComRow]:
    """Return the XComs that a pull asks for. Across keys or earlier runs, each instance's newest XCom wins."""
    query = _matching(wanted)
    if wanted.position is not None:
        query = query.order_by(xcom.c.map_index).offset(wanted.position).limit(1)
    else:
        query = query.order_by(*_newest_first(tx)).limit(1 if wanted.newest_only else None)
    rows = tx.execute(query.add_columns(run.c.dag_id, run.c.run_id, *_CONTENT_IF_SMALL)).all()
    keeps_all = wanted.key is not None and (wanted.all_runs or not wanted.up_to)
    if not keeps_all:
        newest: dict[tuple[str, int], Any] = {}
        for row in rows:
            newest.setdefault((row.task_id, row.map_index), row)
        rows = list(newest.values())
    return _with_values(tx, rows, read_files)


def find_small(tx: Transaction, wanted: GetXComs) -> list[XComRow]:
    """Return what `find` does, from a few lookups by key, or else raise `LargePullError` or `StoredInFileError`."""
    if wanted.task_ids is None or wanted.key is None or wanted.up_to or wanted.position is not None:
        raise LargePullError
    indexes = [None] if wanted.map_indexes is None else wanted.map_indexes
    if wanted.iteration is not None or len(wanted.task_ids) * len(indexes) > MAX_SMALL_PULL:
        raise LargePullError
    bound = {"dag_id": wanted.dag_id, "run_id": wanted.run_id, "key": wanted.key, "limit": MAX_SMALL_PULL + 1}
    rows: list[Any] = []
    for task_id, index in set(itertools.product(wanted.task_ids, indexes)):
        query = _OF_TASK_IN_RUN if index is None else _OF_INSTANCE_IN_RUN
        rows += tx.execute(query, bound | {"task_id": task_id, "map_index": index})
        if len(rows) > MAX_SMALL_PULL:
            raise LargePullError
    rows.sort(key=lambda row: row.serial, reverse=True)
    return _with_values(tx, rows[:1] if wanted.newest_only else rows, read_files=False)


def list_xcoms(tx: Transaction, wanted: ListXComs, *, read_files: bool = False) -> list[ListedXCom]:
    """Return the XComs that match a task's search across runs, newest first."""
    query = (
        sa.select(*xcom.primary_key, xcom.c.created_at, *_CONTENT_IF_SMALL)
        .add_columns(run.c.dag_id, run.c.run_id, run.c.logical_date)
        .join_from(xcom, run)
        .where(*runs.conditions_of(wanted.runs))
    )
    if wanted.key is not None:
        query = query.where(xcom.c.key == wanted.key)
    for column, allowed in ((xcom.c.task_id, wanted.task_ids), (xcom.c.map_index, wanted.map_indexes)):
        if allowed is not None:
            query = query.where(among(column, allowed))
    rows = tx.execute(query.order_by(*_newest_first(tx)).limit(wanted.limit)).all()
    return [
        ListedXCom(row.dag_id, row.run_id, row.logical_date, row.key, row.created_at, value)
        for row, value in zip(rows, _with_values(tx, rows, read_files), strict=True)
    ]


def serial_if_larger(tx: Transaction, wanted: GetXComs, size: int) -> int | None:
    """Return the serial of the one matching XCom if it has over `size` bytes. A serial is new at each write."""
    query = _matching(wanted).with_only_columns(xcom.c.serial).where(xcom.c.size > size)
    serial: int | None = tx.scalar(query)
    return serial


def count(tx: Transaction, wanted: GetXComs) -> int:
    """Count the XComs that match a pull."""
    return tx.execute(sa.select(sa.func.count()).select_from(_matching(wanted).subquery())).scalar_one()


def of_run(tx: Transaction, run_key: int) -> list[tuple[str, XComRow]]:
    """Return all XComs of a run with their keys, in the order in which they were pushed."""
    rows = tx.execute(sa.select(xcom).where(xcom.c.run == run_key).order_by(xcom.c.serial))
    return [(row.key, _to_xcom_row(tx, row)) for row in rows]


def _to_columns(tx: Transaction, new: NewXCom) -> dict[str, object]:
    sealed = bool(new.secrets) or values.contains_secret(new.value)  # A `Secret` need not contain any text.
    return new.task._asdict() | {
        "key": new.key,
        "value": _encrypt(tx, new.value, new.secrets) if sealed else new.value,
        "sealed": sealed,
        "size": len(new.value),
        "blob": None,
        "serial": new.serial,
        "created_at": new.created_at,
    }


def _newest_first(tx: Transaction) -> list[sa.ColumnElement[Any]]:
    return [ordered(tx, run.c.logical_date, descends=True), xcom.c.serial.desc()]


def _matching(wanted: GetXComs) -> sa.Select[Any]:
    in_runs = run.c.run_id == wanted.run_id
    if wanted.up_to:
        in_runs |= run.c.logical_date <= wanted.up_to
    query = sa.select(*xcom.primary_key).join(run).where(run.c.dag_id == wanted.dag_id, in_runs)
    if wanted.task_ids is not None:
        query = query.where(among(xcom.c.task_id, wanted.task_ids))
    if wanted.map_indexes is not None:
        query = query.where(among(xcom.c.map_index, wanted.map_indexes))
    if wanted.iteration is not None:
        indexes = stored_indexes(wanted.iteration)
        query = query.where(xcom.c.map_index.between(indexes[0], indexes[-1]))
    return query if wanted.key is None else query.where(xcom.c.key == wanted.key)


def _with_values(tx: Transaction, rows: Sequence[Any], read_files: bool) -> list[XComRow]:
    """Add the larger values to the rows of a search. If together they would not fit one reply, all are omitted."""
    larger = [row for row in rows if row.value is None]
    fits = len(larger) == 1 or sum(row.size for row in larger) <= task_api.MAX_XCOM_BATCH_BYTES
    contents = _read_contents(tx, larger) if fits else {}
    found = []
    for row in rows:
        whole = row if row.value is not None else contents.get((row.run, row.task_id, row.key, row.map_index))
        if whole:
            found.append(_to_xcom_row(tx, whole, read_files))
        else:
            omitted = OmittedValue(row.dag_id, row.run_id, row.key, row.size)
            found.append(XComRow(row.task_id, row.map_index, b"", omitted=omitted))
    return found


def _read_contents(tx: Transaction, rows: Sequence[Any]) -> dict[tuple[int, str, str, int], Any]:
    """Read the values of these rows, with one query for all the instances of a mapped task."""
    indexes = defaultdict(list)
    for row in rows:
        indexes[row.run, row.task_id, row.key].append(row.map_index)
    contents = {}
    for (run_key, task_id, key), map_indexes in indexes.items():
        query = _CONTENTS.where(xcom.c.run == run_key, xcom.c.task_id == task_id, xcom.c.key == key)
        for content in tx.execute(query.where(among(xcom.c.map_index, map_indexes))):
            contents[run_key, task_id, key, content.map_index] = content
    return contents


def _encrypt(tx: Transaction, value: bytes, secrets: Sequence[str]) -> bytes:
    return cipher_of(tx).encrypt(msgspec.msgpack.encode((value, secrets)))


def _decrypt(tx: Transaction, token: bytes, what: str) -> tuple[bytes, list[str]]:
    return msgspec.msgpack.decode(cipher_of(tx).decrypt(token, what), type=tuple[bytes, list[str]])


def _to_xcom_row(tx: Transaction, row: Any, read_files: bool = True) -> XComRow:
    """Return a database row as an `XComRow`, decrypted and with the content of its blob."""
    if not row.sealed and not row.blob:
        return XComRow(row.task_id, row.map_index, row.value)
    name = "An XCom" if row.sealed else f"XCom {row.key!r}"  # The key of an encrypted one may hold a secret.
    what, value, secrets = f"{name} of task {row.task_id!r}", row.value, list[str]()
    if row.blob and not read_files:
        raise StoredInFileError(f"{what} is over 64 KiB, which is too large for this use. Set a smaller one.")
    if row.sealed:
        value, secrets = _decrypt(tx, value, what)
    return XComRow(row.task_id, row.map_index, blobs.read(tx, row.blob, what) if row.blob else value, secrets)
