"""What a command would touch. A preview shows a plan, and the command then carries out the same one."""

from datetime import datetime

from msgspec import Struct, field

from windward.model.ids import digest
from windward.model.records import UNMAPPED
from windward.model.states import RunState, TaskState


class Selection(Struct, frozen=True, kw_only=True, omit_defaults=True):
    dag_id: str
    #: With none, every run from `start` to `end`.
    run_ids: list[str] = []
    start: datetime | None = None
    end: datetime | None = None
    #: Also the runs before, or after, those that are named.
    past: bool = False
    future: bool = False

    #: Each with one map index, or None for all. With no list, every task.
    tasks: list[tuple[str, int | None]] | None = None
    upstream: bool = False
    downstream: bool = False
    #: Upstream failures count as failed.
    only_failed: bool = False
    only_running: bool = False
    #: A run that is over takes up the DAG's present tasks when it is cleared.
    latest_graph: bool = True


class PlannedTask(Struct, frozen=True):
    task_id: str
    map_index: int = UNMAPPED
    #: As it is now.
    state: TaskState = TaskState.NONE


class PlannedRun(Struct, frozen=True, kw_only=True):
    dag_id: str
    run_id: str
    logical_date: datetime | None
    partition_key: str | None = None
    partition_date: datetime | None = None
    #: As it is now; None for one that is to be made.
    state: RunState | None
    tasks: list[PlannedTask] = []
    #: Tasks that are not marked themselves, but go on because of a mark.
    unblocked: list[PlannedTask] = []

    @property
    def ds(self) -> str | None:
        """The `ds` that its tasks get: the day of the logical date in UTC."""
        return self.logical_date.date().isoformat() if self.logical_date else None


class Plan(Struct, frozen=True, kw_only=True):
    runs: list[PlannedRun] = []
    #: The DAGs that the events of these tasks can start.
    consumers: list[str] = []
    #: How many dates of the range are left alone, by why.
    skip_reasons: dict[str, int] = field(default_factory=dict, name="left_alone")
    #: How many runs of a backfill have a conf of their own that it would replace, and how many keep theirs.
    conf_replaced: int = 0
    conf_kept: int = 0
    #: Tasks that were asked for, but that the DAG no longer has.
    removed_task_ids: list[str] = field(default_factory=list, name="gone")
    #: There are more runs than are listed.
    truncated: bool = False
    #: How many successes a mark would take back. Their events are out, and what follows them may have run.
    overridden_successes: int = field(default=0, name="overturned")

    @property
    def task_count(self) -> int:
        return sum(len(run.tasks) for run in self.runs)

    @property
    def digest(self) -> str:
        """The same for two plans that touch the same things, unless a task to be marked has succeeded in between."""
        touched = [
            (run.dag_id, run.run_id, [(task.task_id, task.map_index) for task in run.tasks]) for run in self.runs
        ]
        return digest(repr((touched, self.overridden_successes)))
