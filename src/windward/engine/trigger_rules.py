"""Trigger rules: from a count of upstream states to a verdict."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto

from windward.model.states import TERMINAL_STATES, TaskState, TriggerRule


class Decision(Enum):
    WAIT = auto()
    RUN = auto()
    SKIP = auto()
    UPSTREAM_FAILED = auto()


WAIT, RUN, SKIP, UPSTREAM_FAILED = Decision


@dataclass(slots=True)
class StateCounts:
    pending: int = 0
    success: int = 0
    failed: int = 0
    upstream_failed: int = 0
    skipped: int = 0

    @classmethod
    def of(cls, states: Iterable[TaskState]) -> "StateCounts":
        tally = cls()
        for state in states:
            tally.pending += 1
            if state in TERMINAL_STATES:
                tally.settle(state)
        return tally

    def settle(self, state: TaskState) -> bool:
        """Count one pending task as having ended in `state`. True if it is the first to."""
        self.pending -= 1
        if state is TaskState.REMOVED:  # It just leaves the count.
            return False
        setattr(self, state, count := getattr(self, state) + 1)
        return bool(count == 1)

    def reopen(self, state: TaskState) -> None:
        """Count one task that had ended in `state` as pending again."""
        self.pending += 1
        setattr(self, state, getattr(self, state) - 1)

    def __add__(self, other: "StateCounts") -> "StateCounts":
        return StateCounts(
            self.pending + other.pending,
            self.success + other.success,
            self.failed + other.failed,
            self.upstream_failed + other.upstream_failed,
            self.skipped + other.skipped,
        )

    @property
    def bad(self) -> int:
        return self.failed + self.upstream_failed

    @property
    def total(self) -> int:
        return self.pending + self.success + self.bad + self.skipped


def evaluate_rule(rule: TriggerRule, upstream: StateCounts, setups: StateCounts | None = None) -> Decision:
    """`upstream` counts every direct upstream task; `setups` counts the setup tasks among them."""
    if rule is TriggerRule.ALWAYS or not upstream.total:
        return RUN
    early, in_the_end = _RULES[rule]
    if verdict := early(upstream):
        return verdict
    if upstream.pending:
        return WAIT
    if rule is TriggerRule.ALL_DONE_SETUP_SUCCESS and setups and setups.total:
        return _if_any_succeeded(setups)
    return in_the_end(upstream)


def _if_any_succeeded(up: StateCounts) -> Decision:
    return RUN if up.success else UPSTREAM_FAILED if up.bad else SKIP


#: For each rule: what can be decided while tasks are still pending, and what otherwise holds once none is.
_RULES: dict[TriggerRule, tuple[Callable[[StateCounts], Decision | None], Callable[[StateCounts], Decision]]] = {
    TriggerRule.ALL_SUCCESS: (lambda up: UPSTREAM_FAILED if up.bad else SKIP if up.skipped else None, lambda _: RUN),
    TriggerRule.ALL_FAILED: (lambda up: SKIP if up.success or up.skipped else None, lambda _: RUN),
    TriggerRule.ALL_SKIPPED: (lambda up: SKIP if up.success or up.bad else None, lambda _: RUN),
    TriggerRule.ALL_DONE: (lambda _: None, lambda _: RUN),
    TriggerRule.ALL_DONE_SETUP_SUCCESS: (lambda _: None, lambda _: RUN),
    TriggerRule.ALL_DONE_MIN_ONE_SUCCESS: (lambda up: SKIP if up.skipped else None, _if_any_succeeded),
    TriggerRule.ONE_SUCCESS: (lambda up: RUN if up.success else None, _if_any_succeeded),
    TriggerRule.ONE_FAILED: (lambda up: RUN if up.bad else None, lambda _: SKIP),
    TriggerRule.ONE_DONE: (lambda up: RUN if up.success or up.failed else None, lambda _: SKIP),
    TriggerRule.NONE_FAILED: (lambda up: UPSTREAM_FAILED if up.bad else None, lambda _: RUN),
    TriggerRule.NONE_FAILED_MIN_ONE_SUCCESS: (lambda up: UPSTREAM_FAILED if up.bad else None, _if_any_succeeded),
    TriggerRule.NONE_SKIPPED: (lambda up: SKIP if up.skipped else None, lambda _: RUN),
}
