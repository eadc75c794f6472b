"""The options, state and report of one Airflow import."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec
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

#: Called with what is being read, how many are done, and the total.
OnProgress = Callable[[str, int, int], None]

_CONNECTION_FIELDS = ("conn_id", "conn_type", "description", "host", "login", "password", "schema", "port", "extra")


class Count(Struct):
    """How many items of one kind an import adds, changes, removes or leaves unchanged."""

    new: int = 0
    changed: int = 0
    removed: int = 0
    unchanged: int = 0

    def record(self, *, existed: bool, exists: bool) -> None:
        """Count an item that the import has added, changed or removed."""
        if not exists:
            self.removed += 1
        elif existed:
            self.changed += 1
        else:
            self.new += 1


class DagSummary(Struct, kw_only=True):
    """One DAG's row in the report."""

    dag_id: str
    #: `on`, `paused`, or `gone` if Airflow no longer finds its file.
    in_airflow: str
    is_paused: bool
    next_run: datetime | None = None
    next_run_in_airflow: datetime | None = None
    #: How many scheduled runs are due now.
    due: int = 0
    unfinished: int = 0
    note: str = ""


class Report(Struct, kw_only=True):
    """What an import does. It is shown as the preview, and is the command's JSON output."""

    airflow: str
    schema_version: str
    database: str
    dags_folder: str = ""
    counts: dict[str, Count] = {}
    #: How many items were skipped, by description, such as "pickled XComs".
    skipped: dict[str, int] = {}
    settings_taken: list[str] = []
    #: The settings that were not imported, each with the reason.
    settings_left: dict[str, str] = {}
    #: The items that have changed on both sides, and keep Windward's version.
    conflicts: list[str] = []
    #: The rows that could not be read, each with the reason.
    unreadable: dict[str, str] = {}
    notes: list[str] = []
    dags: list[DagSummary] = []
    #: False for a dry run.
    applied: bool = False

    def count(self, kind: str) -> Count:
        """Return the counters for a kind of item, and add that kind to the report if it is new."""
        return self.counts.get(kind) or self.counts.setdefault(kind, Count())

    def skip(self, what: str, count: int = 1) -> None:
        """Count skipped items."""
        if count:
            self.skipped[what] = self.skipped.get(what, 0) + count


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    """The options of `windward import-airflow`."""

    home: Path | None = None
    database: str | None = None
    fernet_keys: tuple[str, ...] = ()
    dags_folder: Path | None = None
    since: datetime | None = None
    prefer: Literal["airflow", "windward"] | None = None
    skip_unreadable: bool = False
    cut_over: bool = False
    #: At the cut-over, also unpause the DAGs that were unpaused in Airflow at an earlier import.
    drained: bool = False
    ignore_heartbeat: bool = False


class Baseline(Struct, frozen=True):
    """The fingerprints of a value on both sides when it was last imported. None means that it did not exist."""

    theirs: str | None = None
    ours: str | None = None


class DagImportState(Struct):
    """What an import stores about one DAG for the next import."""

    #: The last scheduled interval, as the last import set it.
    position: Interval | None = None
    #: Whether it has been unpaused in Airflow at some import.
    was_on: bool = False
    #: Whether a cut-over has handed it to Windward.
    handed_over: bool = False


class ImportState(Struct):
    """What an import stores for the next one."""

    database: str = ""
    since: datetime | None = None
    #: By kind of value, and then by name.
    baselines: dict[str, dict[str, Baseline]] = msgspec.field(default_factory=dict, name="agreed")
    dags: dict[str, DagImportState] = {}


@dataclass
class ImportJob:
    """One import while it runs."""

    options: ImportOptions
    home: AirflowHome
    source: AirflowDatabase
    step: Step
    state: ImportState
    report: Report
    on_progress: OnProgress
    #: Runs that the cut-over must not start, since it is not known how far Airflow has got with them.
    uncertain_runs: set[int] = field(default_factory=set)
    #: Runs whose contents this import has replaced with Airflow's.
    replaced_runs: set[int] = field(default_factory=set)

    @property
    def is_same_source(self) -> bool:
        """Whether the last import read the same database. Only then does a missing item count as deleted."""
        return self.state.database == self.source.location

    def note(self, text: str) -> None:
        """Add a note to the report."""
        self.report.notes.append(text)

    @contextlib.contextmanager
    def reading_row(self, what: str) -> Iterator[None]:
        """Pass an `UnreadableRowError` from the block to `report_unreadable`. `what` names the row."""
        try:
            yield
        except UnreadableRowError as error:
            self.report_unreadable(what, error)

    def report_unreadable(self, what: str, error: UnreadableRowError) -> None:
        """Stop the import because of an unreadable row, or with `--skip-unreadable`, list the row in the report."""
        if not self.options.skip_unreadable:
            raise WindwardError(
                f"{what} cannot be read: {error}. Nothing was imported. "
                "Repair it in Airflow, or leave such rows out with --skip-unreadable."
            ) from None
        self.report.unreadable[what] = str(error)

    def resolve_conflict(self, what: str) -> Literal["airflow", "windward"] | None:
        """Return the side that wins when both have changed an item. Without `--prefer`, report it and return None."""
        if not self.options.prefer:
            self.report.conflicts.append(what)
        return self.options.prefer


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
