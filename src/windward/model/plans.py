"""Selections of task instances, and plans of what a clear, mark or backfill would change.

A preview shows a plan. The scheduler then applies the command only if its plan is still the same.
"""

from datetime import datetime

from msgspec import Struct, field

from windward.model.ids import digest
from windward.model.records import UNMAPPED
from windward.model.states import RunState, TaskState


class Selection(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The runs and task instances of one DAG that a user wants to clear or mark."""

    dag_id: str
    #: If empty, every run from `start` to `end` is selected.
    run_ids: list[str] = []
    start: datetime | None = None
    end: datetime | None = None
    #: Also select the runs before (`past`) or after (`future`) the named ones.
    past: bool = False
    future: bool = False

    #: Pairs of a task id and a map index, where None means all indexes. None selects every task.
    tasks: list[tuple[str, int | None]] | None = None
    upstream: bool = False
    downstream: bool = False
    #: Select only instances that are `failed` or `upstream_failed`.
    only_failed: bool = False
    only_running: bool = False
    #: When a finished run is cleared, upgrade it to the DAG's current tasks.
    latest_graph: bool = True
    #: Leave alone the SubDAGs of the selected tasks, and the task that runs the selected DAG if that is a SubDAG.
    exclude_subdags: bool = False
    exclude_parentdag: bool = False
    #: The parent DAG or the SubDAG whose selection led to this one.
    reached_from: str | None = None


class PlannedTask(Struct, frozen=True, gc=False):
    """A task instance that a plan affects, with its current state."""

    task_id: str
    map_index: int = UNMAPPED
    state: TaskState = TaskState.NONE


class PlannedRun(Struct, frozen=True, kw_only=True):
    """A run that a plan affects or creates."""

    dag_id: str
    run_id: str
    logical_date: datetime | None
    partition_key: str | None = None
    partition_date: datetime | None = None
    #: The current state, or None if the run is yet to be created.
    state: RunState | None
    tasks: list[PlannedTask] = []
    #: Tasks that are not marked themselves, but can run because of the mark.
    unblocked: list[PlannedTask] = []

    @property
    def ds(self) -> str | None:
        """The `ds` that its tasks get: the day of the logical date in UTC."""
        return self.logical_date.date().isoformat() if self.logical_date else None

    @property
    def digest(self) -> str:
        """A hash of the run's ids and its affected task instances."""
        return digest(repr((self.dag_id, self.run_id, [(task.task_id, task.map_index) for task in self.tasks])))


class Plan(Struct, frozen=True, kw_only=True):
    """Everything that a clear, mark, backfill or unpause would change."""

    runs: list[PlannedRun] = []
    #: The DAGs that the asset events of these tasks can trigger.
    consumers: list[str] = []
    #: How many dates a backfill skips, for each reason.
    skip_reasons: dict[str, int] = field(default_factory=dict, name="left_alone")
    #: How many of a backfill's existing runs would have their own conf replaced, and how many would keep it.
    conf_replaced: int = 0
    conf_kept: int = 0
    #: Selected tasks that are no longer in the DAG.
    removed_task_ids: list[str] = field(default_factory=list, name="gone")
    #: True if there are more runs than are listed.
    truncated: bool = False
    #: How many successful tasks a mark would change. Their events have been sent, and downstream tasks may have run.
    overridden_successes: int = field(default=0, name="overturned")

    @property
    def task_count(self) -> int:
        return sum(len(run.tasks) for run in self.runs)

    @property
    def digest(self) -> str:
        """A hash of the affected runs and task instances. It also changes if a task to be marked succeeds."""
        return plan_digest([run.digest for run in self.runs], self.overridden_successes)


def plan_digest(run_digests: list[str], overridden_successes: int) -> str:
    """Return the digest of a plan from those of its runs, which can be computed one at a time."""
    return digest(repr((run_digests, overridden_successes)))
