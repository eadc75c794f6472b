"""A `weight_rule` of the user's own. It is code, so it is asked as the file loads, once for each try."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING, Any, NoReturn, Self

from windward.model.records import UNMAPPED

if TYPE_CHECKING:
    from windward.sdk.operator import BaseOperator

#: A clear gives a task more tries than its retries. Those beyond these keep the last weight.
MAX_RETRIES, SPARE_TRIES = 100, 5


class PriorityWeightStrategy:
    """Subclass it and define `get_weight`, which may read the task and `ti.try_number`."""

    def get_weight(self, ti: Any) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define get_weight(self, ti).")

    def serialize(self) -> dict[str, Any]:
        return {}

    @classmethod
    def deserialize(cls, data: dict[str, Any]) -> Self:
        return cls(**data)


class NeedsARun(BaseException):
    """Not an Exception, so that a strategy's own fallback cannot hide that it went unanswered."""


class _AnyInstance:
    """What all instances of a task have in common, after some number of tries."""

    def __init__(self, task: BaseOperator, tries: int) -> None:
        self.task, self.try_number, self.max_tries, self.operator = task, tries, task.retries, task.task_type
        for name in ("dag_id", "task_id", "pool", "pool_slots", "queue", "priority_weight", "executor_config"):
            setattr(self, name, getattr(task, name))
        if not task.is_mapped:
            self.map_index = UNMAPPED

    def __getattr__(self, name: str) -> NoReturn:
        raise NeedsARun(name)


def is_own(rule: object) -> bool:
    """A strategy, or the dotted path of its class."""
    return "." in rule if isinstance(rule, str) else isinstance(rule, PriorityWeightStrategy)


def weights_of(task: BaseOperator) -> tuple[int, ...]:
    """By the number of tries so far."""
    rule: Any = task.weight_rule
    most = min(task.retries, MAX_RETRIES) + SPARE_TRIES
    try:
        strategy = pkgutil.resolve_name(rule)() if isinstance(rule, str) else rule
        weights = [int(strategy.get_weight(_AnyInstance(task, tries))) for tries in range(most + 1)]
    except Exception as error:
        raise ValueError(f"its weight_rule gives no weight: {type(error).__name__}: {error}") from error
    while len(weights) > 1 and weights[-1] == weights[-2]:
        weights.pop()
    return tuple(weights)
