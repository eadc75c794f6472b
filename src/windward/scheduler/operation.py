"""The base class for commands whose work grows with their selection. `bulk` spreads that work over several steps."""

from collections.abc import Callable, Generator, Iterator
from typing import Any, ClassVar, Generic, TypeVar

import msgspec
from msgspec import Raw, Struct

from windward.model.plans import Plan, Selection
from windward.scheduler import audit
from windward.scheduler.state import BulkCommand
from windward.scheduler.step import Step

CommandT = TypeVar("CommandT")


class WorkPlan(Struct, omit_defaults=True):
    """What an operation has found to do. It is stored, so it must be small."""

    #: What to call `apply` with: the keys of runs, or indexes into the command.
    items: list[int] = []
    #: How many units of progress `finish` will report. Each item is one more.
    finish_size: int = 0
    #: The DAGs that it changes, besides those that the command names.
    dag_ids: list[str] = []

    # For clears and marks.
    #: The plan without its runs, and what the audit log records about those.
    summary: Plan | None = None
    audit_fields: dict[str, Any] = {}
    #: The selections of each run that is reached through an ExternalTaskMarker.
    selections: dict[int, list[Selection]] = {}
    #: How many successful tasks a mark overrides, in each run that has any.
    successes: dict[int, int] = {}


#: A generator that returns a plan. The step may end wherever it yields.
Planning = Generator[None, None, WorkPlan]


class Operation(Generic[CommandT]):
    """A command, divided into calls that each do a bounded amount of work. The scheduler makes them in this order:

    1. `prepare` checks the command and plans it. It changes nothing, and starts over after a crash.
    2. `begin` is called once, and then `apply` once for each item of the plan.
    3. `finish` does work that is safe to repeat, and starts over after a crash.

    A step may end between any two calls, and wherever a generator yields. Other messages are then handled, so use
    `self.step` again afterwards, and keep no record across a yield. A call that raises `WindwardError` must do so
    before it changes anything. Count work with `Step.add_work`.
    """

    #: Whether the DAGs that it changes create and start no runs until it has ended.
    holds_dags: ClassVar[bool] = True

    def __init__(self, command: CommandT, owner: BulkCommand, current_step: Callable[[], Step]) -> None:
        self.command, self.plan = command, WorkPlan()
        self._owner, self._current_step = owner, current_step

    @property
    def step(self) -> Step:
        return self._current_step()

    def subjects(self) -> set[str | type]:
        """Return what it changes: DAG ids, or else its own class. Commands that share one are applied in order."""
        return {type(self)}

    def prepare(self) -> Planning:
        yield from ()
        return WorkPlan()

    def begin(self) -> object:
        """Make the first change, and return the command's result."""
        return None

    def audit(self, result: object) -> None:
        """Write the audit log's entry, in the same commit as `begin`."""
        audit.record(self.step, self.command, result, self.plan.audit_fields)

    def apply(self, position: int, item: int) -> None:
        """Apply the item at that position in the plan."""
        raise NotImplementedError

    def finish(self) -> Iterator[int]:
        """Do the rest of the work, and yield how many units of progress have been made since the last yield."""
        yield from ()

    def add_result(self, value: object) -> None:
        """Store a further part of the result with this commit. `merge_results` joins the parts."""
        self._owner.results.append((self._owner.operation, Raw(msgspec.msgpack.encode(value))))

    @classmethod
    def merge_results(cls, parts: list[Raw]) -> object:
        """Return the command's result from that of `begin`, followed by those given to `add_result`."""
        return parts[0]


class CountingOperation(Operation[CommandT]):
    """An operation whose result is the sum of the numbers that it gives to `add_result`."""

    def begin(self) -> int:
        return 0

    @classmethod
    def merge_results(cls, parts: list[Raw]) -> int:
        return sum(msgspec.msgpack.decode(part, type=int) for part in parts)


class SplitOperation(Operation[CommandT]):
    """An operation that is a list of independent changes. `apply` writes an audit entry for each."""

    holds_dags = False

    def audit(self, result: object) -> None:
        pass
