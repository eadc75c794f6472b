"""The options, state and report of one Airflow import."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal

from msgspec import Struct

from windward.airflow_import.airflow_db import AirflowDatabase
from windward.airflow_import.airflow_home import AirflowHome
from windward.airflow_import.columns import UnreadableRowError
from windward.model.errors import WindwardError
from windward.model.ids import digest
from windward.model.schedules import Interval
from windward.protocol.commands import SetConnection, SetPool
from windward.protocol.task_api import SetVariable
from windward.scheduler.step import Step


class Count(Struct):
    new: int = 0
    changed: int = 0
    removed: int = 0
    unchanged: int = 0


class DagSummary(Struct, kw_only=True):
    dag_id: str
    #: `on`, `paused`, or `gone` if Airflow has lost its file.
    in_airflow: str
    is_paused: bool
    next_run: datetime | None = None
    next_run_in_airflow: datetime | None = None
    #: How many runs its schedule owes now.
    due: int = 0
    unfinished: int = 0
    note: str = ""


class Report(Struct, kw_only=True):
    airflow: str
    schema_version: str
    database: str
    dags_folder: str = ""
    counts: dict[str, Count] = {}
    #: By what they are, such as "pickled XComs".
    skipped: dict[str, int] = {}
    settings_taken: list[str] = []
    #: Each with why.
    settings_left: dict[str, str] = {}
    #: What has changed on both sides. Windward's stays.
    conflicts: list[str] = []
    #: Each row with what is wrong with it.
    unreadable: dict[str, str] = {}
    notes: list[str] = []
    dags: list[DagSummary] = []
    #: False for a dry run.
    applied: bool = False

    def count(self, kind: str) -> Count:
        return self.counts.get(kind) or self.counts.setdefault(kind, Count())

    def skip(self, what: str, how_many: int = 1) -> None:
        if how_many:
            self.skipped[what] = self.skipped.get(what, 0) + how_many


#: What is being read, how many of them have been, and how many there are.
OnProgress = Callable[[str, int, int], None]

_CONNECTION_FIELDS = ("conn_id", "conn_type", "description", "host", "login", "password", "schema", "port", "extra")


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    home: Path | None = None
    database: str | None = None
    fernet_keys: tuple[str, ...] = ()
    dags_folder: Path | None = None
    since: datetime | None = None
    prefer: Literal["airflow", "windward"] | None = None
    skip_unreadable: bool = False
    cut_over: bool = False
    #: Also turn on the DAGs that were on at an earlier import.
    drained: bool = False
    ignore_heartbeat: bool = False


class Baseline(Struct, frozen=True):
    """Digests of something on each side, when it was last taken. None if it was not there."""

    theirs: str | None = None
    ours: str | None = None


class DagImportState(Struct):
    #: The place in its schedule that the last import gave it.
    position: Interval | None = None
    was_on: bool = False
    handed_over: bool = False


class ImportState(Struct):
    database: str = ""
    since: datetime | None = None
    #: By kind, and then by name.
    agreed: dict[str, dict[str, Baseline]] = {}
    dags: dict[str, DagImportState] = {}


@dataclass
class ImportJob:
    order: ImportOptions
    home: AirflowHome
    source: AirflowDatabase
    step: Step
    memo: ImportState
    report: Report
    on_progress: OnProgress
    #: Runs that the cut-over must not start, since it is not known what Airflow has done of them.
    in_doubt: set[int] = field(default_factory=set)
    #: Runs that this import has emptied, and filled again from Airflow.
    replaced: set[int] = field(default_factory=set)

    @property
    def is_same_source(self) -> bool:
        """What another database lacks has not been deleted."""
        return self.memo.database == self.source.place

    @contextlib.contextmanager
    def reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except UnreadableRowError as error:
            self.cannot_read(what, error)

    def cannot_read(self, what: str, error: UnreadableRowError) -> None:
        if not self.order.skip_unreadable:
            raise WindwardError(
                f"{what} cannot be read: {error}. Nothing was imported. "
                "Repair it in Airflow, or leave such rows out with --skip-unreadable."
            ) from None
        self.report.unreadable[what] = str(error)

    def settle(self, what: str) -> Literal["airflow", "windward"] | None:
        """Which side wins, of two that have both changed something."""
        if not self.order.prefer:
            self.report.conflicts.append(what)
        return self.order.prefer


def fingerprint(value: object) -> str | None:
    """Return the digest by which a later import tells whether a value has changed."""
    return None if value is None else digest(_stable_repr(value))


def _stable_repr(value: object) -> str:
    """Return the text that stored fingerprints were made from. Unlike `repr`, it survives a change of the class."""
    match value:
        case SetVariable():
            fields = f"key={value.key!r}, value={value.value!r}, description={value.description!r}"
            return f"SetVariable({fields}, launch=None, while_loading=False, expect=None, secrets=[])"
        case SetPool():
            fields = f"name={value.name!r}, slots={value.slots!r}, description={value.description!r}"
            return f"SetPool({fields}, expect=None, include_deferred={value.include_deferred!r})"
        case SetConnection():
            fields = ", ".join(f"{name}={getattr(value.connection, name)!r}" for name in _CONNECTION_FIELDS)
            return f"SetConnection(conn_id={value.conn_id!r}, connection=ConnectionSpec({fields}), expect=None)"
    return repr(value)
