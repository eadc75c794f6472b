"""What a task can wait for without a process."""

from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum

from msgspec import Struct

from windward.model.params import ParamSpec


class TimeWait(Struct, frozen=True, tag="until"):
    moment: datetime


class ExternalState(StrEnum):
    ALLOWED = "allowed"
    FAILED = "failed"
    SKIPPED = "skipped"


class ExternalTaskWait(Struct, frozen=True, kw_only=True, omit_defaults=True, tag="watching"):
    """Some runs of a DAG, or some tasks in each of them."""

    dag_id: str
    run_ids: tuple[str, ...] = ()
    logical_dates: tuple[datetime, ...] = ()
    #: With none, the runs themselves are watched.
    task_ids: tuple[str, ...] = ()
    allowed: tuple[str, ...]
    failed: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()

    def evaluate(self, found: Sequence[Sequence[str]]) -> ExternalState | None:
        """`found` has the states of each thing that is watched: none if it is missing, several if it is mapped."""
        states = {state for each in found for state in each}
        if not states.isdisjoint(self.failed):
            return ExternalState.FAILED
        if not states.isdisjoint(self.skipped):
            return ExternalState.SKIPPED
        return ExternalState.ALLOWED if all(found) and states.issubset(self.allowed) else None

    def __str__(self) -> str:
        tasks = ", ".join(self.task_ids[:3]) + " and others" * (len(self.task_ids) > 3)
        runs = [*self.run_ids, *(date.isoformat() for date in self.logical_dates)]
        which = ", ".join(runs[:3]) + " and others" * (len(runs) > 3)
        return f"{f'{tasks} of ' if tasks else ''}DAG {self.dag_id} ({which}) to be {' or '.join(self.allowed)}"


class IntervalWait(Struct, frozen=True, kw_only=True, omit_defaults=True, tag="covering"):
    """The runs of a DAG that cover a stretch of time, or some tasks in each of them."""

    dag_id: str
    start: datetime
    end: datetime
    task_ids: tuple[str, ...] = ()
    group: str | None = None
    allowed: tuple[str, ...] = ("success",)
    #: A run that will never exist is not needed.
    missing_ok: bool = False

    def __str__(self) -> str:
        ends = dict.fromkeys(each.isoformat() for each in (self.start, self.end))
        return f"the runs of DAG {self.dag_id} that cover {' to '.join(ends)}"


class IntervalProgress(Struct, frozen=True, kw_only=True):
    """How far the runs of a `Covering` have come."""

    done: int
    total: int
    #: The DAG and the task of the first that is not done, and its date if that is known.
    subject: str = ""
    date: datetime | None = None
    #: Why they will never all be done.
    problem: str | None = None

    @property
    def is_complete(self) -> bool:
        return self.done == self.total


class TriggerWait(Struct, frozen=True, tag="triggered"):
    """The first event of a trigger, which runs in a trigger process."""

    classpath: str
    #: Those of its arguments that say what it waits for, as they would be written.
    about: str = ""


class InputWait(Struct, frozen=True, kw_only=True, omit_defaults=True, tag="asking"):
    """A person's answer."""

    subject: str
    body: str = ""
    options: tuple[str, ...]
    defaults: tuple[str, ...] = ()
    multiple: bool = False
    params: dict[str, ParamSpec] = {}
    #: Who may answer; anyone, if nobody is named.
    users: tuple[str, ...] = ()


WaitCondition = TimeWait | ExternalTaskWait | IntervalWait | TriggerWait | InputWait
