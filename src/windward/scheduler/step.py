"""One transaction of the scheduler, while it is open."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum, auto
from typing import Any

from windward.engine.run import ActiveRun
from windward.engine.state import Changes, Effects
from windward.model.errors import NotFoundError, WindwardError
from windward.model.records import (
    Backfill,
    Dag,
    DagFile,
    Run,
    SecretDict,
    SecretText,
    TaskInstance,
    TaskKey,
    stored_secrets,
)
from windward.scheduler.messages import Actions
from windward.scheduler.state import State
from windward.secrets.cipher import Cipher
from windward.secrets.masking import MASK, Masker, SharedMasker, secrets_of_value
from windward.settings import Settings
from windward.store import runs
from windward.store.db import records
from windward.store.db.database import Transaction


class Role(Enum):
    SERVER = auto()
    #: Runs what is triggered, and nothing of its own accord.
    TEST = auto()
    #: Stands in for a server, to run one command's backfill and nothing else.
    ERRAND = auto()
    #: Records a command while no server is up, and starts nothing.
    CLERK = auto()


@dataclass
class Step:
    tx: Transaction
    turn: Effects
    state: State
    role: Role
    settings: Settings
    cipher: Cipher
    #: The secrets of the whole server. Those of a conf or an XCom travel with it instead.
    masker: SharedMasker
    #: When each file was last loaded by this process.
    loaded_at: dict[str, datetime]
    #: This server's node, if others can share its database.
    server: str | None = None
    actions: Actions = field(default_factory=Actions)
    #: DAGs that may now be able to make or start a run. A dict keeps the order repeatable.
    to_tend: dict[str, None] = field(default_factory=dict)
    #: While any run is watched: the runs that have changed, each with its changed tasks, and None for itself.
    touched: dict[int, set[str | None]] = field(default_factory=dict)
    #: Likewise the DAGs whose coming runs may have changed.
    replanned: set[str] = field(default_factory=set)
    #: Rows were changed behind the back of `state`, so it is to be read again after the commit.
    reload_state: bool = False
    #: Who sent the command that is being handled.
    actor: str | None = None

    @property
    def now(self) -> datetime:
        return self.turn.now

    @property
    def changes(self) -> Changes:
        return self.turn.changes

    def tend(self, dag_id: str) -> None:
        self.to_tend[dag_id] = None

    def flushed(self) -> Transaction:
        """The transaction, with everything decided so far written, so that a query sees it."""
        if self.changes:
            records.save(self.tx, self.changes, self.state.counters.sequence)
            if self.state.with_watchers or self.state.running_watchers:
                saved = (*self.changes.added, *self.changes.changed)
                self.state.watchers_due |= any(isinstance(each, Dag | DagFile) for each in saved)
            is_watched = self.state.watchings or self.state.coverings
            for record in (*self.changes.added, *self.changes.changed) if is_watched else ():
                if isinstance(record, Run):
                    self.touched.setdefault(record.id, set()).add(None)
                elif isinstance(record, TaskInstance):
                    self.touched.setdefault(record.run, set()).add(record.task_id)
                elif isinstance(record, Dag | Backfill):
                    self.replanned.add(record.dag_id)
            self.turn.changes = Changes()
        return self.tx

    def with_runs_of(self, dag_id: str) -> Transaction:
        """For a query on one DAG's runs. Writing for each of many DAGs in turn would cost ten times as much."""
        return self.flushed() if dag_id in self.changes.runs_of else self.tx

    def run_named(self, dag_id: str, run_id: str) -> ActiveRun:
        """A run in memory, even one that is over."""
        if not (record := runs.by_run_id(self.flushed(), dag_id, run_id)):
            raise NotFoundError(f"DAG {dag_id!r} has no run {run_id!r}. `windward dags list-runs` shows them.")
        lingering = (task.run for task in self.state.launches.values() if task.run.record.id == record.id)
        return self.state.active[dag_id].get(record.id) or next(lingering, None) or self.read_run(record)

    def read_run(self, record: Run) -> ActiveRun:
        if isinstance(record.conf, SecretDict) and record.conf.lost:
            raise WindwardError(f"The conf of run {record.run_id} was encrypted with a key that is gone.")
        latest = {key: attempts[-1] for key, attempts in runs.attempts(self.tx, record.id).items()}
        run = ActiveRun(
            record, self.state.graph(self.tx, record.graph), runs.task_instances(self.tx, record.id), latest
        )
        for launch in runs.launches(self.tx, record.id):
            if task := run.find(TaskKey(launch.run, launch.task_id, launch.map_index)):
                task.launch = launch
        for wait in runs.waits(self.tx, record.id):
            if task := run.find(TaskKey(wait.run, wait.task_id, wait.map_index)):
                task.wait = wait
        return run

    def recheck_past(self, dag_id: str) -> None:
        for held in self.state.held_by_past.pop(dag_id, {}).values():
            self.turn.need_past += held

    def secrets_in(self, encoded: bytes, also: Iterable[str] = ()) -> list[str]:
        """Those that the whole server knows, and those of `also`, which only its sender does."""
        return Masker(also, within=self.masker).found_in(encoded)

    def encrypt_if_secret(self, given: dict[str, Any], also: Iterable[str] = ()) -> dict[str, Any]:
        """Marked for encryption, if it holds a secret or has a sensitive name in it."""
        if not given:
            return given
        named = secrets_of_value(given, more_names=self.settings.core.sensitive_var_conn_names)
        sealed = SecretDict(given)
        sealed.secrets = sorted({*named, *self.secrets_in(json.dumps(given).encode(), also)})
        return sealed if sealed.secrets else given

    def stored_text(self, given: str, also: Iterable[str] = (), old: str | None = None) -> str:
        """Return a note or a description to store, marked for encryption if it holds a secret.

        `old` is the text that it replaces. If `given` is only that text as it is shown, with masks, `old` is kept.
        """
        masker = Masker([*also, *stored_secrets(old)], within=self.masker)
        if old and MASK in given and given == masker.mask(old):
            given = old
        secrets = masker.found_in(given.encode())
        if not secrets:
            return given
        sealed = SecretText(given)
        sealed.secrets = secrets
        return sealed

    def stored_note(self, run: Run, note: str | None, old: str | None = None) -> str | None:
        """Return a note to store on a run or on one of its tasks."""
        return self.stored_text(note, stored_secrets(run.conf), old) if note else None
