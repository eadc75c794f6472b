"""Poll the data behind an asset (files, a SQL query or another installation) to find its events.

Runners import this only when they need it, since fsspec and psutil are too large for every fork server.
"""

import asyncio
import contextlib
import functools
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime
from itertools import takewhile
from typing import Any, NoReturn
from urllib.parse import quote

import msgspec
import psutil

from windward.model.assets import AssetSource, QuerySource, RemoteInstance
from windward.model.errors import WindwardError
from windward.model.records import backoff_delay
from windward.model.spec import WatcherSpec
from windward.operators.http.hooks import HttpHook
from windward.protocol.commands import AdvanceCursor, EmitAssetEvent
from windward.protocol.reports import MAX_EXTRA_BYTES
from windward.protocol.task_api import GetAssetCursor, MaskSecrets
from windward.runner.failures import failure_from_exception, sendable_text
from windward.sdk import assets, runtime
from windward.sdk.execution.variables_and_connections import BaseHook
from windward.sdk.storage import ObjectStoragePath, StatResult
from windward.sdk.storage_options import LOCAL_PROTOCOLS

#: After a slow poll, the pause is this many times as long, so that a large folder does not keep a core busy.
REST_FACTOR = 4

MAX_FILES = 100_000
#: A file counts as finished when it has stayed the same for this long, and nothing here has it open for writing.
SETTLE_SECONDS = 2.0
#: Files that come together make one event. If more keep arriving, the finished ones wait only this long.
MAX_BATCH_SECONDS = 60.0
MAX_FILE_NAMES_IN_EXTRA = 100
#: What editors, rsync, browsers, Spark and the like call a file until it is complete.
_DRAFT_ENDINGS = (".tmp", ".part", ".partial", ".crdownload", ".filepart", "~", "._COPYING_")
_VERSION_FIELDS = ("ETag", "etag", "generation", "Last-Modified", "Content-MD5", "ino")

#: A remote event is timestamped before it commits, so it can appear out of order. Each poll re-reads this period.
OVERLAP = timedelta(minutes=5)
PAGE_SIZE = 100
EVENTS_PER_POLL = 1000
REQUEST_TIMEOUT = 30
#: With `after_run()`: how many blocked events are kept in case their run is cleared and succeeds,
#: how often those runs are checked, and how many at a time.
MAX_BLOCKED = 1000
POLLS_PER_RECHECK = 12
RUNS_PER_RECHECK = 20

#: `_Key` is an event's time and id. `_Run` is a DAG id and a run id.
_Key = tuple[datetime, int]
_Run = tuple[str, str]


@dataclass(frozen=True)
class Update:
    """A change that a poll found, which becomes an asset event."""

    extra: dict[str, Any]
    partition_key: str | None = None


@dataclass(frozen=True)
class PollResult:
    """What one poll of a source found."""

    #: How far the source has been read. It is stored, and given to the next poll.
    position: str | None
    updates: list[Update] = field(default_factory=list)
    #: If more is expected shortly, the most seconds until the next poll.
    soon: float | None = None
    problem: str | None = None


#: Takes the stored position, and the time from which updates are wanted. Raises if the source cannot be reached.
Poller = Callable[[str | None, datetime], PollResult]


async def poll(watcher: WatcherSpec, source: AssetSource) -> NoReturn:
    """Poll a watcher's source until cancelled."""
    poller = _poller_for(watcher.asset.uri, source)
    while True:
        if stored := runtime.ask(GetAssetCursor(watcher.key)):
            await _poll_from(watcher, poller, source.every.total_seconds(), *stored)
        await asyncio.sleep(source.every.total_seconds())


async def _poll_from(watcher: WatcherSpec, poller: Poller, every: float, since: datetime, position: str | None) -> None:
    """Keep polling from a position. Return if the stored position turns out to be a different one."""
    reported: tuple[str | None, str | None] | None = None
    healthy_at = time.monotonic()
    while True:
        began = time.monotonic()
        result = await _poll_once(poller, position, since)
        if (result.position, result.problem) != reported:
            if not runtime.ask(_advance_cursor(watcher, position, result)):
                return
            position, reported = result.position, (result.position, result.problem)
        now = time.monotonic()
        if result.problem:
            await asyncio.sleep(backoff_delay(timedelta(seconds=now - healthy_at)).total_seconds())
        else:
            rest = max(every, min((now - began) * REST_FACTOR, 60))
            if result.soon is not None:
                rest = min(every, result.soon)
            await asyncio.sleep(rest)
            healthy_at = time.monotonic()


async def _poll_once(poller: Poller, position: str | None, since: datetime) -> PollResult:
    """Poll in a thread. An error or a timeout becomes the result's problem."""
    limit = runtime.settings().scheduler.asset_check_timeout
    polling = asyncio.ensure_future(asyncio.to_thread(poller, position, since))
    if not (await asyncio.wait([polling], timeout=limit))[0]:
        problem = f"It gave no answer in {limit:g} s, which is [scheduler] asset_check_timeout."
        return PollResult(position, problem=problem)
    if error := polling.exception():
        return PollResult(position, problem=str(failure_from_exception(error)).removeprefix("WindwardError: "))
    return polling.result()


def _advance_cursor(watcher: WatcherSpec, old: str | None, result: PollResult) -> AdvanceCursor:
    asset = watcher.asset
    events = [
        EmitAssetEvent(asset.uri, asset.name, json.dumps(update.extra).encode(), update.partition_key)
        for update in result.updates
    ]
    return AdvanceCursor(key=watcher.key, old=old, new=result.position, events=events, problem=result.problem)


def _poller_for(uri: str, source: AssetSource) -> Poller:
    match source:
        case QuerySource():
            return functools.partial(poll_query, source)
        case RemoteInstance():
            return RemoteInstancePoller(uri, source.conn_id, after_run=source.after_run)
    return FilePoller(assets.storage_path_of(uri) or uri, source.conn_id)


def poll_query(source: QuerySource, position: str | None, _: datetime) -> PollResult:
    """Report an update if the query's rows differ from those of the previous poll."""
    found = query_fingerprint(source)
    return PollResult(found, [] if position in (None, found) else [Update({"fingerprint": found})])


def query_fingerprint(source: QuerySource) -> str:
    """Run the query, and return a hash of its rows."""
    hook = BaseHook.get_hook(source.conn_id)
    if not hasattr(hook, "get_records"):
        kind = type(hook).__name__
        raise WindwardError(f"Connection {source.conn_id!r} is not a SQL database: its hook is a {kind}.")
    hook.log_sql = False
    records = hook.get_records(source.sql) or ()
    # Sorted, since without ORDER BY the same rows can come in any order.
    rows = sorted(ascii([_comparable(value) for value in _row_values(row)]) for row in records)
    return hashlib.sha256("\n".join(rows).encode()).hexdigest()


def _row_values(row: Any) -> Iterable[object]:
    return row.values() if isinstance(row, Mapping) else row


def _comparable(value: object) -> object:
    """Return a memoryview as bytes, since it would print as its address."""
    return bytes(value) if isinstance(value, memoryview) else value


@dataclass(frozen=True)
class File:
    """One file at an asset's location."""

    path: str
    #: The path relative to the location.
    name: str
    #: In seconds since 1970, or 0 if its store does not say.
    modified: float
    #: Changes when it is written. Empty if only its content can tell.
    version: str


class FileLocation:
    """The file, folder or glob pattern that an asset's URI names."""

    def __init__(self, location: str, conn_id: str | None) -> None:
        path = ObjectStoragePath(location, conn_id=conn_id)
        self.is_local, self._is_http = path.protocol in LOCAL_PROTOCOLS, path.protocol in ("http", "https")
        self._bucket = path.bucket
        self._fs, self._path = path.fs, path.path

    def files(self) -> list[File]:
        """Return the files, sorted by name. Within a folder, hidden and half-written files are left out."""
        self._fs.invalidate_cache()
        root = self._path.partition("*")[0].rpartition("/")[0] if "*" in self._path else self._path.rstrip("/")
        try:
            if "*" in self._path:
                found = self._fs.glob(self._path, detail=True)
                for folder in [path for path, info in found.items() if info["type"] == "directory"]:
                    found |= self._list_folder(folder)
            else:
                info = self._fs.info(self._path)
                if info["type"] != "directory":
                    return [_file_from_info(self._path, "", info)]
                found = self._list_folder(self._path)
        except FileNotFoundError as error:
            self._check_absence(error.__cause__)
            return []
        if len(found) > MAX_FILES:
            raise WindwardError(f"It has {len(found):,} files, and the limit is {MAX_FILES:,}. Name a smaller folder.")
        files = []
        for path, listed in sorted(found.items()):
            name, info = path.removeprefix(root).lstrip("/"), self._link_target(listed)
            if info["type"] == "file" and not _is_draft(name):
                files.append(_file_from_info(path, name, info))
        return files

    def digest_of(self, file: File) -> str:
        """Return a hash of the file's content."""
        digest = hashlib.sha256()
        with self._fs.open(file.path, "rb") as stream:
            while chunk := stream.read(1 << 22):
                digest.update(chunk)
        return digest.hexdigest()

    def fingerprint(self) -> str | None:
        """Return a hash of all names and contents, or None if there is no file."""
        parts = [(file.name, self.digest_of(file)) for file in self.files()]
        return hashlib.sha256(ascii(parts).encode()).hexdigest() if parts else None

    def _list_folder(self, folder: str) -> dict[str, dict[str, Any]]:
        # By default fsspec's walk treats an error as an empty folder. Object stores do not use it, and always raise.
        return dict(self._fs.find(folder, detail=True, **({} if self._fs.async_impl else {"on_error": "raise"})))

    def _check_absence(self, cause: BaseException | None) -> None:
        """Raise unless the file is really missing. fsspec reports an HTTP error or a missing bucket in the same way."""
        if self._is_http:
            if getattr(cause, "status", None) not in (404, 410):
                raise ConnectionError(f"{self._path} cannot be read: {str(cause or '') or 'no answer'}") from None
        elif self._fs.async_impl and not self._fs.exists(self._bucket):
            raise WindwardError(f"There is no bucket {self._bucket!r} that this login can see.") from None

    def _link_target(self, info: dict[str, Any]) -> dict[str, Any]:
        """Return the details of a link's target, since the link's own stay the same when the target changes."""
        return self._fs.info(info["name"]) if info.get("islink") and self._fs.exists(info["name"]) else info


def _file_from_info(path: str, name: str, info: dict[str, Any]) -> File:
    modified = float(StatResult(info).st_mtime)
    versions = [info[field] for field in _VERSION_FIELDS if info.get(field)]
    return File(path, name, modified, repr((info.get("size"), modified, versions)) if modified or versions else "")


def _is_draft(name: str) -> bool:
    return name.endswith(_DRAFT_ENDINGS) or any(part.startswith((".", "_temporary")) for part in name.split("/"))


class FilePoller:
    """Polls for files that are new or changed, once their writer has finished.

    Its position holds a key for each file that has been reported. Deleting a file sends no event; restoring it does.
    """

    def __init__(self, location: str, conn_id: str | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._location, self._conn_id, self._clock = location, conn_id, clock
        self._first_seen: dict[str, float] = {}

    def __call__(self, position: str | None, since: datetime) -> PollResult:
        location, now = FileLocation(self._location, self._conn_id), self._clock()
        files = {_file_key(location, file): file for file in location.files()}
        if position is None:
            known = {key for key, file in files.items() if file.modified < since.timestamp()}
        else:
            known = files.keys() & position.split()
        self._first_seen = {key: self._first_seen.get(key, now) for key in files.keys() - known}
        if not self._first_seen:
            return PollResult(_file_position(known))

        stable = {key for key, seen in self._first_seen.items() if now - seen >= SETTLE_SECONDS}
        writers = _writers([files[key].path for key in stable]) if location.is_local and stable else {}
        finished = {key for key in stable if files[key].path not in writers}
        overdue = now - min(self._first_seen.values()) >= MAX_BATCH_SECONDS
        if finished and (overdue or finished == self._first_seen.keys()):
            names = sorted(files[key].name or files[key].path.rpartition("/")[2] for key in finished)
            update = Update({"files": list(map(sendable_text, names[:MAX_FILE_NAMES_IN_EXTRA]))})
            return PollResult(_file_position(known | finished), [update])
        problems = (
            f"{sendable_text(path)} has changed, but process {pid} keeps it open for writing"
            for path, pid in writers.items()
        )
        return PollResult(_file_position(known), soon=SETTLE_SECONDS, problem=next(problems, None) if overdue else None)


def _file_key(location: FileLocation, file: File) -> str:
    identity = ascii((file.name, file.version or location.digest_of(file)))
    return hashlib.blake2b(identity.encode(), digest_size=8).hexdigest()


def _file_position(keys: Iterable[str]) -> str:
    return " ".join(sorted(keys))


def _writers(paths: list[str]) -> dict[str, int]:
    """Return the id of a process that has each file open for writing. Only Linux tells, for processes we may see."""
    wanted, found = {os.path.realpath(path): path for path in paths}, {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            for open_file in process.open_files():
                if open_file.path in wanted and getattr(open_file, "mode", "r") != "r":
                    found[wanted[open_file.path]] = process.pid
    return found


class _NotFoundError(ConnectionError):
    """The other instance answered 404."""


class _RemoteEvent(msgspec.Struct):
    id: int
    timestamp: datetime
    extra: dict[str, Any] | None = None
    partition_key: str | None = None
    source_dag_id: str | None = None
    source_task_id: str | None = None
    source_run_id: str | None = None

    @property
    def run(self) -> _Run | None:
        return (self.source_dag_id, self.source_run_id) if self.source_dag_id and self.source_run_id else None


class _RemotePosition(msgspec.Struct):
    """How far another instance's events have been read."""

    #: Events before this time are ignored.
    floor: datetime
    #: The events since `floor` that have been delivered.
    taken: set[_Key]
    #: The events whose runs had failed, oldest first. Each is delivered if its run succeeds later.
    blocked: list[tuple[_Key, _Run]] = []


class RemoteInstancePoller:
    """Polls another instance for an asset's events. With `after_run`, an event waits until its run has ended."""

    def __init__(self, uri: str, conn_id: str, *, after_run: bool = False) -> None:
        self._uri, self._api, self._after_run = uri, _RemoteApi(conn_id), after_run
        #: How far polls without events have read. It is not worth storing.
        self._read_up_to: datetime | None = None
        #: The final states of source runs as of the previous poll, so that this poll sees all of their events.
        self._ended: dict[_Run, str] = {}
        self._polls = 0

    def __call__(self, position: str | None, since: datetime) -> PollResult:
        stored = msgspec.json.decode(position, type=_RemotePosition) if position else _RemotePosition(since, set())
        floor = max(stored.floor, self._read_up_to or stored.floor)
        with self._api as api:
            asset_id, remote_time = self._asset_id(), api.remote_time
            fresh, held = self._untaken(asset_id, floor, stored.taken)
            recovered = {key for key, run in stored.blocked if self._ended.get(run) == "success"}
            events = [*self._read_again(asset_id, recovered), *fresh.values()]
            # Skip events that the other instance itself polled: two instances that follow each other would never stop.
            updates = [self._update(event) for event in events if "from_instance" not in (event.extra or {})]
            blocked = self._still_blocked(stored.blocked, fresh)
            states = {run: self._state_of(run) for run in {*held, *self._due_for_recheck(blocked)}}
        self._ended = {run: state for run, state in states.items() if state not in ("queued", "running")}
        is_full = len(fresh) == EVENTS_PER_POLL
        reached = list(held.values())
        if remote_time:
            reached.append(remote_time)
        if fresh:
            reached.append(max(fresh)[0])
        floor = max(floor, min(reached, default=floor) - OVERLAP)
        has_more = any(run in held or state != "failed" for run, state in self._ended.items())
        soon = 0 if is_full or has_more else None
        if not fresh and blocked == stored.blocked:
            self._read_up_to = floor
            return PollResult(position, soon=soon)
        moved = _RemotePosition(floor, {key for key in stored.taken | fresh.keys() if key[0] >= floor}, blocked)
        return PollResult(msgspec.json.encode(moved).decode(), updates, soon=soon)

    def _still_blocked(
        self, before: list[tuple[_Key, _Run]], fresh: dict[_Key, _RemoteEvent]
    ) -> list[tuple[_Key, _Run]]:
        """Return the events whose runs have failed and may yet succeed."""
        kept = [(key, run) for key, run in before if self._ended.get(run, "failed") == "failed"]
        for key, event in fresh.items():
            if event.run and self._ended.get(event.run) == "failed":
                kept.append((key, event.run))
        return kept[-MAX_BLOCKED:]

    def _due_for_recheck(self, blocked: list[tuple[_Key, _Run]]) -> list[_Run]:
        """Return the failed runs to check at this poll. They rotate, so that many cost no more than few."""
        rounds, remainder = divmod(self._polls, POLLS_PER_RECHECK)
        self._polls += 1
        runs = list(dict.fromkeys(run for _, run in blocked))
        if remainder or not runs:
            return []
        first = rounds * RUNS_PER_RECHECK % len(runs)
        return (runs[first:] + runs[:first])[:RUNS_PER_RECHECK]

    def _read_again(self, asset_id: int, keys: set[_Key]) -> list[_RemoteEvent]:
        if not keys:
            return []
        latest = max(keys)[0]
        in_range = takewhile(lambda event: event.timestamp <= latest, self._events(asset_id, min(keys)[0]))
        found = {(event.timestamp, event.id): event for event in in_range}  # Pages can overlap.
        return [event for key, event in found.items() if key in keys]

    def _untaken(
        self, asset_id: int, floor: datetime, taken: set[_Key]
    ) -> tuple[dict[_Key, _RemoteEvent], dict[_Run, datetime]]:
        """Return the new events to emit, and for each run that `after_run` waits for, the time of its first event."""
        fresh, held = dict[_Key, _RemoteEvent](), dict[_Run, datetime]()
        for event in self._events(asset_id, floor):
            if (event.timestamp, event.id) in taken:
                continue
            if self._after_run and event.run and event.run not in self._ended:
                held.setdefault(event.run, event.timestamp)
            else:
                fresh[event.timestamp, event.id] = event
            if len(fresh) == EVENTS_PER_POLL:
                break
        return fresh, held

    def _state_of(self, run: _Run) -> str:
        try:
            return str(self._api.get("dags/{}/dagRuns/{}".format(*(quote(part, safe="") for part in run)))["state"])
        except _NotFoundError:
            return "deleted"

    def _asset_id(self) -> int:
        # This is a LIKE pattern, in which `_` matches any character and `|` and `\` are special.
        pattern, offset = self._uri.rstrip("/").replace("|", "_").replace("\\", "_"), 0
        query = {"uri_pattern": pattern, "order_by": "id", "limit": PAGE_SIZE}
        while page := self._api.get("assets", **query, offset=offset)["assets"]:
            for asset in page:
                if asset["uri"].rstrip("/") == self._uri.rstrip("/"):
                    return int(asset["id"])
            offset += len(page)
        raise WindwardError(f"{self._api.address} has no asset {self._uri!r} that this login may see.")

    def _events(self, asset_id: int, start: datetime) -> Iterator[_RemoteEvent]:
        """Yield the events from `start` on. Pages go by time, so that deletions over there cannot hide an event."""
        query, offset = {"asset_id": asset_id, "order_by": "timestamp", "limit": PAGE_SIZE}, 0
        while True:
            found = self._api.get("assets/events", timestamp_gte=start.isoformat(), offset=offset, **query)
            page = msgspec.convert(found["asset_events"], list[_RemoteEvent])
            yield from page
            if not page or offset + len(page) >= found["total_entries"]:
                return
            offset = offset + len(page) if page[-1].timestamp == start else 0
            start = page[-1].timestamp

    def _update(self, event: _RemoteEvent) -> Update:
        origin = {name: getattr(event, name) for name in ("id", "source_dag_id", "source_task_id", "source_run_id")}
        origin |= {"conn_id": self._api.conn_id, "timestamp": event.timestamp.isoformat()}
        if event.run and self._ended.get(event.run, "success") != "success":
            origin["run_failed"] = True
        extra = {**(event.extra or {}), "from_instance": origin}
        if len(json.dumps(extra)) > MAX_EXTRA_BYTES:
            extra = {"from_instance": origin | {"extra": "left out, since it is over 1 MiB"}}
        return Update(extra, event.partition_key)


class _RemoteApi:
    """A client of the other instance's API. With a login it requests tokens; a password alone is used as the token."""

    def __init__(self, conn_id: str) -> None:
        self.conn_id, self.address = conn_id, ""
        #: The other instance's clock, as of its last response.
        self.remote_time: datetime | None = None
        self._tokens: dict[tuple[str | None, ...], str] = {}

    def __enter__(self) -> "_RemoteApi":
        hook = HttpHook(http_conn_id=self.conn_id)
        self._connection, self._session = hook.get_connection(self.conn_id), hook.get_conn()
        self._session.auth = None
        self.address = hook.url_from_endpoint(None).rstrip("/").removesuffix("/api/v2")
        return self

    def __exit__(self, *_: object) -> None:
        self._session.close()

    def get(self, path: str, **query: object) -> Any:
        login = (self.address, self._connection.login, self._connection.password)
        if login in self._tokens:
            with contextlib.suppress(PermissionError):  # The token has expired.
                return self._send("GET", f"api/v2/{path}", self._tokens[login], params=query)
        self._tokens = {login: self._new_token()}
        return self._send("GET", f"api/v2/{path}", self._tokens[login], params=query)

    def _new_token(self) -> str:
        if not self._connection.login:
            return self._connection.password or ""
        body = {"username": self._connection.login, "password": self._connection.password or ""}
        token = str(self._send("POST", "auth/token", "", json=body)["access_token"])
        runtime.ask(MaskSecrets([token]))
        return token

    def _send(self, method: str, path: str, token: str, **more: Any) -> Any:
        url, headers = f"{self.address}/{path}", {"Authorization": f"Bearer {token}"} if token else {}
        try:
            # Following a redirect would send the password to another address.
            response = self._session.request(
                method, url, headers=headers, timeout=REQUEST_TIMEOUT, allow_redirects=False, **more
            )
        except OSError as error:
            raise ConnectionError(f"{self.address} cannot be reached ({_root_cause(error)}).") from None
        if response.status_code in (401, 403):
            raise PermissionError(f"{self.address} refuses the login. Correct connection {self.conn_id!r}.")
        if response.status_code >= 300 or "json" not in response.headers.get("Content-Type", ""):
            fix = "It must be a Windward or an Airflow 3." if response.status_code < 500 else ""
            kind = _NotFoundError if response.status_code == 404 else ConnectionError
            raise kind(f"{url} answered {response.status_code} {response.reason}. {fix}".strip())
        date = response.headers.get("Date")
        self.remote_time = parsedate_to_datetime(date) if date else None
        return response.json()


def _root_cause(error: BaseException) -> BaseException:
    """Return the innermost cause of an error, which requests wraps in three others."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error
