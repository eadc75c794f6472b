"""The conditions that a suspended task can wait for without a process."""

from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum

from msgspec import Struct

from windward.model.params import ParamSpec


class TimeWait(Struct, frozen=True, tag="until"):
    """A wait until a fixed time."""

    moment: datetime


class ExternalState(StrEnum):
    """The outcome of an `ExternalTaskWait`: which of its lists of states was matched."""

    ALLOWED = "allowed"
    FAILED = "failed"
    SKIPPED = "skipped"


class ExternalTaskWait(Struct, frozen=True, kw_only=True, omit_defaults=True, tag="watching"):
    """A wait for some runs of a DAG, or tasks in them, to reach a state, as with `ExternalTaskSensor`."""

    dag_id: str
    run_ids: tuple[str, ...] = ()
    logical_dates: tuple[datetime, ...] = ()
    #: If empty, the states of the runs themselves are checked.
    task_ids: tuple[str, ...] = ()
    allowed: tuple[str, ...]
    failed: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()

    def evaluate(self, found: Sequence[Sequence[str]]) -> ExternalState | None:
        """Return the outcome of the wait, or None if it must continue.

        `found` has a list of states for each awaited run or task: empty if it is missing, and several if it is mapped.
        """
        states = {state for group in found for state in group}
        if not states.isdisjoint(self.failed):
            return ExternalState.FAILED
        if not states.isdisjoint(self.skipped):
            return ExternalState.SKIPPED
        return ExternalState.ALLOWED if all(found) and states.issubset(self.allowed) else None

    def __str__(self) -> str:
        runs = [*self.run_ids, *(date.isoformat() for date in self.logical_dates)]
        text = f"DAG {self.dag_id} ({_first_three(runs)}) to be {' or '.join(self.allowed)}"
        return f"{_first_three(self.task_ids)} of {text}" if self.task_ids else text


def _first_three(names: Sequence[str]) -> str:
    text = ", ".join(names[:3])
    return f"{text} and others" if len(names) > 3 else text


class IntervalWait(Struct, frozen=True, kw_only=True, omit_defaults=True, tag="covering"):
    """A wait for all the runs of a DAG that cover a time range, or for tasks in them, as with `WaitFor`."""

    dag_id: str
    start: datetime
    end: datetime
    task_ids: tuple[str, ...] = ()
    group: str | None = None
    allowed: tuple[str, ...] = ("success",)
    #: Whether to ignore runs that will never be created.
    missing_ok: bool = False

    def __str__(self) -> str:
        ends = dict.fromkeys(end.isoformat() for end in (self.start, self.end))
        return f"the runs of DAG {self.dag_id} that cover {' to '.join(ends)}"


class IntervalProgress(Struct, frozen=True, kw_only=True):
    """How many of the runs that an `IntervalWait` needs are done."""

    done: int
    total: int
    #: The DAG and task of the first run that is not done, and that run's date if it is known.
    subject: str = ""
    date: datetime | None = None
    #: Why the wait can never complete.
    problem: str | None = None

    @property
    def is_complete(self) -> bool:
        return self.done == self.total


class TriggerWait(Struct, frozen=True, tag="triggered"):
    """A wait for the first event of a trigger, which runs in a triggerer."""

    classpath: str
    #: The trigger's arguments that show what it waits for, as `name=value` text.
    about: str = ""


class QuestionWait(Struct, frozen=True, kw_only=True, omit_defaults=True, tag="asking"):
    """A question that a task asks a user, and the wait for its answer (human in the loop)."""

    subject: str
    body: str = ""
    options: tuple[str, ...]
    defaults: tuple[str, ...] = ()
    multiple: bool = False
    params: dict[str, ParamSpec] = {}
    #: The users who may answer. If empty, anyone may.
    users: tuple[str, ...] = ()


WaitCondition = TimeWait | ExternalTaskWait | IntervalWait | TriggerWait | QuestionWait
