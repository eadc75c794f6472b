"""Logs that are stored in the database. A log consists of an optional object in object storage, and then chunks.

A log only grows, and each byte keeps its offset wherever it is stored. Each write is one independent statement, so
none waits for the scheduler, and any number of servers can write to one log.
"""

import uuid
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from windward.logs.writer import remove_logs
from windward.model.ids import digest
from windward.model.states import SUSPENDED_STATES
from windward.store.db import schema
from windward.store.db.columns import Now, among
from windward.store.db.database import Store, Transaction
from windward.store.db.schema import attempt, log_folder, log_object, log_piece, stale_log
from windward.store.objects import blobs

_PURGED_AT_ONCE = 500


class LogObject(NamedTuple):
    """The object that holds a log's first `size` bytes."""

    location: str
    size: int


def _chunk_of(log: object) -> sa.ColumnElement[bool]:
    return log_piece.c.log == log


_LOG = sa.bindparam("name", type_=log_piece.c.log.type)
_CHUNK_ENDS = sa.select((log_piece.c.start + log_piece.c.size).label("size")).where(_chunk_of(_LOG))
_OBJECTS = sa.select(log_object.c.location, log_object.c.size).where(log_object.c.log == _LOG, ~log_object.c.pending)
_ENDS = sa.union_all(
    sa.select(_CHUNK_ENDS.order_by(log_piece.c.start.desc()).limit(1).subquery()),
    _OBJECTS.with_only_columns(log_object.c.size),
).subquery()
_END = sa.func.coalesce(sa.func.max(_ENDS.c.size), 0)
_APPENDED = log_piece.c.size, log_piece.c.source, log_piece.c.content
# The statement finds the log's end itself, so a server that was paused cannot write at an outdated offset.
_APPEND = log_piece.insert().from_select(
    [log_piece.c.log, log_piece.c.start, log_piece.c.written_at, *_APPENDED],
    sa.select(_LOG, _END, Now(), *(sa.bindparam(f"new_{column.name}", type_=column.type) for column in _APPENDED)),
)


def append(store: Store, log: str, lines: bytes, source: str) -> None:
    """Append lines to a log. A repeat with the same `source` id is ignored, whichever server it comes through."""
    while True:
        try:
            with store.write_unlocked() as tx:
                tx.execute(_APPEND, {"name": log, "new_size": len(lines), "new_source": source, "new_content": lines})
            return
        except sa.exc.IntegrityError:  # This is a repeat, or another append has just taken the offset.
            with store.read() as tx:
                if tx.execute(sa.select(log_piece.c.size).filter_by(log=log, source=source)).first():
                    return


def size(tx: Transaction, log: str) -> int:
    """Return a log's length in bytes."""
    return int(tx.execute(sa.select(_END), {"name": log}).scalar_one())


def get_object(tx: Transaction, log: str) -> LogObject | None:
    """Return the object that holds the start of a log, or None if the log has not been archived."""
    row = tx.execute(_OBJECTS.order_by(log_object.c.size.desc()).limit(1), {"name": log}).first()
    return LogObject(*row) if row else None


def read_chunks(tx: Transaction, log: str, start: int, end: int) -> bytes:
    """Return the bytes from `start` up to `end` of the part of a log that is in chunks."""
    offset = log_piece.c.start
    first = tx.scalar(sa.select(offset).where(_chunk_of(log), offset <= start).order_by(offset.desc()).limit(1))
    if first is None or start >= end:
        return b""
    query = sa.select(log_piece.c.content).where(_chunk_of(log), offset >= first, offset < end).order_by(offset)
    return b"".join(tx.scalars(query))[start - first : end - first]


def finished_logs(tx: Transaction) -> list[str]:
    """Return the logs that have chunks and that no task, trigger or callback is about to append to."""
    task = schema.task_instance
    waiting = sa.select(task).where(task.c.state.in_(sorted(SUSPENDED_STATES))).subquery()
    in_use = set(tx.scalars(sa.select(schema.callback.c.log)))
    for tasks in (schema.launch, waiting):
        same = [attempt.c[column.name] == tasks.c[column.name] for column in attempt.primary_key]
        in_use.update(tx.scalars(sa.select(attempt.c.log).where(*same)))
    return [log for log in tx.scalars(sa.select(log_piece.c.log).distinct()) if log not in in_use]


def add_pending_object(store: Store, log: str, root: str, length: int) -> tuple[str, str]:
    """Register an upload, and return its id and a new location, which a former leader cannot overwrite."""
    key = uuid.uuid4().hex
    location = f"{root}/{log.removesuffix('.log')}.{key[:8]}.log"
    row = {"id": key, "log": log, "location": location, "size": length, "pending": True, "written_at": Now()}
    with store.write_unlocked() as tx:
        tx.execute(log_object.insert().values(row))
    return key, location


def confirm_object(store: Store, key: str) -> bool:
    """Mark an upload as complete. Return False if it has been abandoned meanwhile."""
    with store.write_unlocked() as tx:
        query = log_object.update().where(log_object.c.id == key, log_object.c.pending).values(pending=False)
        return bool(tx.execute(query).rowcount)


def abandon_pending_objects(store: Store) -> None:
    """Leave all unconfirmed uploads to garbage collection."""
    with store.read() as tx:
        keys = list(tx.scalars(sa.select(log_object.c.id).where(log_object.c.pending)))
    for key in keys:
        _orphan_objects(store, log_object.c.id == key, log_object.c.pending)


def delete_archived(store: Store, log: str, archived: LogObject) -> None:
    """Delete the chunks and the older objects that a log's new object replaces."""
    _orphan_objects(store, log_object.c.log == log, log_object.c.size < archived.size)
    blobs.delete_chunks(store, log_piece, _chunk_of(log), log_piece.c.start < archived.size)


def mark_for_deletion(tx: Transaction, names: Iterable[str]) -> None:
    """List logs for `purge` to delete. Deleting them here would hold up the scheduler."""
    new = set(names)
    new.difference_update(tx.scalars(sa.select(stale_log.c.log).where(among(stale_log.c.log, new))))
    if new:
        tx.execute(stale_log.insert(), [{"log": log} for log in sorted(new)])


def non_task_logs(tx: Transaction, before: datetime | None = None) -> list[str]:
    """Return the names of the logs of DAG callbacks and asset watchers, or of those begun `before` a time."""
    first_writes = sa.union_all(
        sa.select(log_piece.c.log, log_piece.c.written_at).where(log_piece.c.start == 0),
        sa.select(log_object.c.log, log_object.c.written_at).where(log_object.c.log.is_not(None)),
    ).subquery()
    query = sa.select(first_writes.c.log).outerjoin(attempt, attempt.c.log == first_writes.c.log)
    if before:
        query = query.where(first_writes.c.written_at < before)
    return sorted(tx.scalars(query.where(attempt.c.log.is_(None)).distinct()))


def mark_non_task_logs(store: Store, before: datetime) -> None:
    """Mark the old logs of DAG callbacks and asset watchers for deletion. The search is slow, so it takes no lock."""
    with store.read() as tx:
        names = non_task_logs(tx, before)
    for start in range(0, len(names), _PURGED_AT_ONCE):
        with store.write() as tx:
            mark_for_deletion(tx, names[start : start + _PURGED_AT_ONCE])


def purge(store: Store, log_folders: Sequence[Path]) -> None:
    """Delete the files and chunks of the logs that are marked for deletion. Their objects become orphans."""
    is_stored = sa.exists().where(_chunk_of(stale_log.c.log)) | sa.exists().where(log_object.c.log == stale_log.c.log)
    while True:
        with store.read() as tx:
            stale = dict(tx.execute(sa.select(stale_log.c.log, is_stored).limit(_PURGED_AT_ONCE)).all())
        if not stale:
            return
        remove_logs(log_folders, stale)
        for log in filter(stale.get, stale):
            # Chunks go first, so that the log cannot be archived to a new object meanwhile.
            blobs.delete_chunks(store, log_piece, _chunk_of(log))
            _orphan_objects(store, log_object.c.log == log)
        with store.write_unlocked() as tx:
            tx.execute(stale_log.delete().where(among(stale_log.c.log, stale.keys())))


def record_folder(tx: Transaction, folder: Path) -> None:
    """Remember a log folder, so that its logs are still found after the setting has changed."""
    if folder not in folders(tx):
        tx.execute(log_folder.insert().values(id=digest(str(folder)), path=str(folder)))


def folders(tx: Transaction) -> list[Path]:
    """Return every folder that `[logging] base_log_folder` has named."""
    return [Path(path) for path in tx.scalars(sa.select(log_folder.c.path))]


def _orphan_objects(store: Store, *conditions: sa.ColumnElement[bool]) -> None:
    with store.read() as tx:
        if not tx.scalar(sa.select(log_object.c.id).where(*conditions).limit(1)):
            return
    with store.write_unlocked() as tx:
        tx.execute(log_object.update().where(*conditions).values(log=None, pending=False))
