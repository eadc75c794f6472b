"""What an import does, for its preview."""

from datetime import datetime

from msgspec import Struct


class Count(Struct):
    new: int = 0
    changed: int = 0
    removed: int = 0
    unchanged: int = 0


class DagLine(Struct, kw_only=True):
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
    dags: list[DagLine] = []
    #: False for a dry run.
    applied: bool = False

    def count(self, kind: str) -> Count:
        return self.counts.get(kind) or self.counts.setdefault(kind, Count())

    def skip(self, what: str, how_many: int = 1) -> None:
        if how_many:
            self.skipped[what] = self.skipped.get(what, 0) + how_many
