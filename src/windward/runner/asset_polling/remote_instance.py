"""Poll an asset's events in another installation, through Airflow 3's API."""

import json
from collections.abc import Iterator
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime
from itertools import takewhile
from typing import Any
from urllib.parse import quote

import msgspec

from windward.model.errors import WindwardError
from windward.operators.http.hooks import HttpHook
from windward.protocol.reports import MAX_EXTRA_BYTES
from windward.protocol.task_api import MaskSecrets
from windward.runner.asset_polling import PollResult, Update
from windward.sdk import runtime

#: An event has its time before it commits, so it can appear behind later ones. This much is always read again.
OVERLAP = timedelta(minutes=5)
PAGE = 100
EVENTS_PER_POLL = 1000
TIMEOUT_SECONDS = 30
#: With `after_run()`: how many blocked events are kept in case their run is cleared and succeeds,
#: how often those runs are checked, and how many at a time.
MAX_BLOCKED = 1000
POLLS_PER_RECHECK = 12
RUNS_PER_RECHECK = 20


#: An event's time and id; a DAG's id and a run's.
_Key = tuple[datetime, int]
_Run = tuple[str, str]


class _NotFoundError(ConnectionError):
    pass


class _Event(msgspec.Struct):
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


class _Position(msgspec.Struct):
    #: Events before this time are ignored.
    floor: datetime
    #: The events from there on that have been taken.
    taken: set[_Key]
    #: The events whose runs had failed, oldest first. They are taken again if that run succeeds after all.
    blocked: list[tuple[_Key, _Run]] = []


class RemoteInstancePoller:
    """Polls another instance for an asset's events. With `after_run`, an event waits until its run has ended."""

    def __init__(self, uri: str, conn_id: str, *, after_run: bool = False) -> None:
        self._uri, self._api, self._after_run = uri, _Api(conn_id), after_run
        #: How far polls without events have read. It is not worth storing.
        self._read_up_to: datetime | None = None
        #: The final states of source runs as of the previous poll, so that this poll sees all of their events.
        self._ended: dict[_Run, str] = {}
        self._polls = 0

    def __call__(self, position: str | None, since: datetime) -> PollResult:
        stored = msgspec.json.decode(position, type=_Position) if position else _Position(since, set())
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
        moved = _Position(floor, {key for key in stored.taken | fresh.keys() if key[0] >= floor}, blocked)
        return PollResult(msgspec.json.encode(moved).decode(), updates, soon=soon)

    def _still_blocked(self, before: list[tuple[_Key, _Run]], fresh: dict[_Key, _Event]) -> list[tuple[_Key, _Run]]:
        """Return the events whose runs have failed and may yet succeed."""
        kept = [(key, run) for key, run in before if self._ended.get(run, "failed") == "failed"]
        kept += [
            (key, event.run) for key, event in fresh.items() if event.run and self._ended.get(event.run) == "failed"
        ]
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

    def _read_again(self, asset_id: int, keys: set[_Key]) -> list[_Event]:
        if not keys:
            return []
        latest = max(keys)[0]
        in_range = takewhile(lambda event: event.timestamp <= latest, self._events(asset_id, min(keys)[0]))
        found = {(event.timestamp, event.id): event for event in in_range}  # Pages can overlap.
        return [event for key, event in found.items() if key in keys]

    def _untaken(
        self, asset_id: int, floor: datetime, taken: set[_Key]
    ) -> tuple[dict[_Key, _Event], dict[_Run, datetime]]:
        """Return the events to take now, and the time of the first held event of each unfinished run."""
        fresh, held = dict[_Key, _Event](), dict[_Run, datetime]()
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
        # The pattern is one of LIKE, in which `_` stands for any character. `|` and `\` have meanings of their own.
        pattern, offset = self._uri.rstrip("/").replace("|", "_").replace("\\", "_"), 0
        while page := self._api.get("assets", uri_pattern=pattern, order_by="id", limit=PAGE, offset=offset)["assets"]:
            for asset in page:
                if asset["uri"].rstrip("/") == self._uri.rstrip("/"):
                    return int(asset["id"])
            offset += len(page)
        raise WindwardError(f"{self._api.address} has no asset {self._uri!r} that this login may see.")

    def _events(self, asset_id: int, start: datetime) -> Iterator[_Event]:
        """Yield the events from `start` on. Pages go by time, so that deletions over there cannot hide an event."""
        offset = 0
        while True:
            found = self._api.get(
                "assets/events",
                asset_id=asset_id,
                timestamp_gte=start.isoformat(),
                order_by="timestamp",
                limit=PAGE,
                offset=offset,
            )
            page = msgspec.convert(found["asset_events"], list[_Event])
            yield from page
            if not page or offset + len(page) >= found["total_entries"]:
                return
            offset = offset + len(page) if page[-1].timestamp == start else 0
            start = page[-1].timestamp

    def _update(self, event: _Event) -> Update:
        origin = {name: getattr(event, name) for name in ("id", "source_dag_id", "source_task_id", "source_run_id")}
        origin |= {"conn_id": self._api.conn_id, "timestamp": event.timestamp.isoformat()}
        if event.run and self._ended.get(event.run, "success") != "success":
            origin["run_failed"] = True
        extra = {**(event.extra or {}), "from_instance": origin}
        if len(json.dumps(extra)) > MAX_EXTRA_BYTES:
            extra = {"from_instance": origin | {"extra": "left out, since it is over 1 MiB"}}
        return Update(extra, event.partition_key)


class _Api:
    """A client of the other instance's API. With a login it requests tokens; a password alone is used as the token."""

    def __init__(self, conn_id: str) -> None:
        self.conn_id, self.address = conn_id, ""
        #: The other instance's clock, as of its last response.
        self.remote_time: datetime | None = None
        self._tokens: dict[tuple[str | None, ...], str] = {}

    def __enter__(self) -> "_Api":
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
            try:
                return self._send("GET", f"api/v2/{path}", self._tokens[login], params=query)
            except PermissionError:
                pass  # It has expired.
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
            # A redirect would take the password along.
            response = self._session.request(
                method, url, headers=headers, timeout=TIMEOUT_SECONDS, allow_redirects=False, **more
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
