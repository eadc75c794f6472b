"""Logs that are not files: an object in a store, if there is one, and then pieces in the database.

A log only grows, and a byte keeps its offset wherever it is. Each write here is one statement that stands alone, so
none waits for the scheduler, and any number of servers can be at work on one log.
"""

import uuid
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from windward.model.ids import digest
from windward.model.states import SUSPENDED_STATES
from windward.store.db.database import Store, Transaction
from windward.store.db.expressions import Now
from windward.store.db.schema import (
    attempt,
    callback,
    launch,
    log_folder,
    log_object,
    log_piece,
    stale_log,
    task_instance,
)
from windward.store.objects import blobs


class LogObject(NamedTuple):
    """The object that holds a log's first `size` bytes."""

    location: str
    size: int


def _of(log: object) -> sa.ColumnElement[bool]:
    return log_piece.c.log == log


_LOG = sa.bindparam("name", type_=log_piece.c.log.type)
_LAST_PIECE = sa.select((log_piece.c.start + log_piece.c.size).label("size")).where(_of(_LOG))
_MOVED = sa.select(log_object.c.location, log_object.c.size).where(log_object.c.log == _LOG, ~log_object.c.pending)
_ENDS = sa.union_all(
    sa.select(_LAST_PIECE.order_by(log_piece.c.start.desc()).limit(1).subquery()),
    _MOVED.with_only_columns(log_object.c.size),
).subquery()
_END = sa.func.coalesce(sa.func.max(_ENDS.c.size), 0)
_GIVEN = log_piece.c.size, log_piece.c.source, log_piece.c.content
# The end is found by the very statement that writes there, so a server that is paused cannot come with an old one.
_APPEND = log_piece.insert().from_select(
    [log_piece.c.log, log_piece.c.start, log_piece.c.written_at, *_GIVEN],
    sa.select(_LOG, _END, Now(), *(sa.bindparam(f"its_{each.name}", type_=each.type) for each in _GIVEN)),
)


def append(store: Store, log: str, lines: bytes, source: str) -> None:
    """Lines that come again from the same `source`, through whichever server, are left out."""
    while True:
        try:
            with store.write_unlocked() as tx:
                tx.execute(_APPEND, {"name": log, "its_size": len(lines), "its_source": source, "its_content": lines})
            return
        except sa.exc.IntegrityError:
            with store.read() as tx:
                if tx.scalar(sa.select(log_piece.c.size).where(_of(log), log_piece.c.source == source)) is not None:
                    return


def size(tx: Transaction, log: str) -> int:
    return int(tx.execute(sa.select(_END), {"name": log}).scalar_one())


def get_object(tx: Transaction, log: str) -> LogObject | None:
    row = tx.execute(_MOVED.order_by(log_object.c.size.desc()).limit(1), {"name": log}).first()
    return LogObject(*row) if row else None


def read_chunks(tx: Transaction, log: str, start: int, end: int) -> bytes:
    """Of the pieces."""
    at = log_piece.c.start
    first = tx.scalar(sa.select(at).where(_of(log), at <= start).order_by(at.desc()).limit(1))
    if first is None or start >= end:
        return b""
    found = tx.scalars(sa.select(log_piece.c.content).where(_of(log), at >= first, at < end).order_by(at))
    return b"".join(found)[start - first : end - first]


def finished_logs(tx: Transaction) -> list[str]:
    """Those with pieces, to which no task, trigger or callback is about to add."""
    waiting = sa.select(task_instance).where(task_instance.c.state.in_(sorted(SUSPENDED_STATES))).subquery()
    busy = set(tx.scalars(sa.select(callback.c.log)))
    for tasks in (launch, waiting):
        same = [attempt.c[each.name] == tasks.c[each.name] for each in attempt.primary_key]
        busy.update(tx.scalars(sa.select(attempt.c.log).where(*same)))
    return [log for log in tx.scalars(sa.select(log_piece.c.log).distinct()) if log not in busy]


def add_pending_object(store: Store, log: str, root: str, length: int) -> tuple[str, str]:
    """Its id and its location. That is new each time, so that a former scheduler can overwrite nothing."""
    key = uuid.uuid4().hex
    location = f"{root}/{log.removesuffix('.log')}.{key[:8]}.log"
    row = {"id": key, "log": log, "location": location, "size": length, "pending": True, "written_at": Now()}
    with store.write_unlocked() as tx:
        tx.execute(log_object.insert().values(row))
    return key, location


def confirm_object(store: Store, key: str) -> bool:
    """False if it has been given up meanwhile."""
    with store.write_unlocked() as tx:
        query = log_object.update().where(log_object.c.id == key, log_object.c.pending).values(pending=False)
        return bool(tx.execute(query).rowcount)


def abandon_pending_objects(store: Store) -> None:
    """Leave all that are not known to be whole to be swept."""
    with store.read() as tx:
        keys = list(tx.scalars(sa.select(log_object.c.id).where(log_object.c.pending)))
    for key in keys:
        _disown(store, log_object.c.id == key, log_object.c.pending)


def delete_archived(store: Store, log: str, kept: LogObject) -> None:
    """Drop what that object has made needless."""
    _disown(store, log_object.c.log == log, log_object.c.size < kept.size)
    blobs.delete_chunks(store, log_piece, _of(log), log_piece.c.start < kept.size)


def mark_for_deletion(tx: Transaction, logs: sa.Select[tuple[str]]) -> None:
    """Only lists them for `purge`, since deleting a large one takes too long for the scheduler."""
    names = logs.subquery()
    [name] = names.c
    stored = sa.exists().where(_of(name)) | sa.exists().where(log_object.c.log == name)
    listed = sa.exists().where(stale_log.c.log == name)
    if found := set(tx.scalars(sa.select(name).where(stored, ~listed))):
        tx.execute(stale_log.insert(), [{"log": each} for each in found])


def select_non_task_logs(before: datetime | None = None) -> sa.Select[tuple[str]]:
    """Those of DAGs' own callbacks and of watchers, that were begun before then."""
    begun = sa.union_all(
        sa.select(log_piece.c.log, log_piece.c.written_at).where(log_piece.c.start == 0),
        sa.select(log_object.c.log, log_object.c.written_at).where(log_object.c.log.is_not(None)),
    ).subquery()
    others = sa.select(begun.c.log).outerjoin(attempt, attempt.c.log == begun.c.log).where(attempt.c.log.is_(None))
    return (others.where(begun.c.written_at < before) if before else others).distinct()


def non_task_logs(tx: Transaction) -> list[str]:
    return sorted(tx.scalars(select_non_task_logs()))


def purge(store: Store) -> None:
    """Delete the pieces of the discarded logs, and leave their objects to be swept."""
    with store.read() as tx:
        stale = list(tx.scalars(sa.select(stale_log.c.log)))
    for log in stale:
        # In this order: without pieces, no further object can come of it.
        blobs.delete_chunks(store, log_piece, _of(log))
        _disown(store, log_object.c.log == log)
        with store.write_unlocked() as tx:
            tx.execute(stale_log.delete().where(stale_log.c.log == log))


def record_folder(tx: Transaction, folder: Path) -> None:
    if folder not in folders(tx):
        tx.execute(log_folder.insert().values(id=digest(str(folder)), path=str(folder)))


def folders(tx: Transaction) -> list[Path]:
    """Each that `[logging] base_log_folder` has named."""
    return [Path(each) for each in tx.scalars(sa.select(log_folder.c.path))]


def _disown(store: Store, *which: sa.ColumnElement[bool]) -> None:
    with store.read() as tx:
        if not tx.scalar(sa.select(log_object.c.id).where(*which).limit(1)):
            return
    with store.write_unlocked() as tx:
        tx.execute(log_object.update().where(*which).values(log=None, pending=False))
