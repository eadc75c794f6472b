"""Retry policies and priority weight strategies, which users can define for a task."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum
from typing import TYPE_CHECKING, Any, NoReturn, Self

from windward.model.records import UNMAPPED

if TYPE_CHECKING:
    from windward.sdk.definitions.operator import BaseOperator


class RetryAction(StrEnum):
    RETRY = "retry"
    FAIL = "fail"
    DEFAULT = "default"


@dataclass(frozen=True)
class RetryDecision:
    """A task is never retried more often than its `retries` allow."""

    action: RetryAction = RetryAction.DEFAULT
    retry_delay: timedelta | None = None
    reason: str | None = None

    @classmethod
    def retry(cls, delay: timedelta | None = None, reason: str | None = None) -> Self:
        return cls(RetryAction.RETRY, delay, reason)

    @classmethod
    def fail(cls, reason: str | None = None) -> Self:
        return cls(RetryAction.FAIL, None, reason)

    @classmethod
    def default(cls) -> Self:
        return cls()


class RetryPolicy:
    def evaluate(self, exception: BaseException, try_number: int, max_tries: int, context: Any = None) -> RetryDecision:
        raise NotImplementedError(f"{type(self).__name__} must define evaluate.")


@dataclass
class RetryRule:
    #: A class, its dotted path, or a list of either.
    exception: Any
    action: RetryAction = RetryAction.RETRY
    retry_delay: timedelta | None = None
    reason: str | None = None
    match_subclasses: bool = True

    def matches(self, error: BaseException) -> bool:
        given = self.exception if isinstance(self.exception, list | tuple) else [self.exception]
        kinds = tuple(pkgutil.resolve_name(each) if isinstance(each, str) else each for each in given)
        return isinstance(error, kinds) if self.match_subclasses else type(error) in kinds


@dataclass
class ExceptionRetryPolicy(RetryPolicy):
    """The first rule that matches decides."""

    rules: Sequence[RetryRule]
    default: RetryAction = RetryAction.DEFAULT

    def evaluate(self, exception: BaseException, try_number: int, max_tries: int, context: Any = None) -> RetryDecision:
        rule = next((rule for rule in self.rules if rule.matches(exception)), None)
        return RetryDecision(rule.action, rule.retry_delay, rule.reason) if rule else RetryDecision(self.default)


@dataclass
class ChainRetryPolicy(RetryPolicy):
    """The first policy that does not leave it to the default decides."""

    policies: Sequence[RetryPolicy]

    def __post_init__(self) -> None:
        if not self.policies or not all(isinstance(each, RetryPolicy) for each in self.policies):
            raise ValueError("ChainRetryPolicy takes a list of one or more retry policies.")

    def evaluate(self, exception: BaseException, try_number: int, max_tries: int, context: Any = None) -> RetryDecision:
        decisions = (policy.evaluate(exception, try_number, max_tries, context) for policy in self.policies)
        return next((each for each in decisions if each.action is not RetryAction.DEFAULT), RetryDecision())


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


class WeightNeedsRun(BaseException):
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
        raise WeightNeedsRun(name)


def is_custom_weight_rule(rule: object) -> bool:
    """A strategy, or the dotted path of its class."""
    return "." in rule if isinstance(rule, str) else isinstance(rule, PriorityWeightStrategy)


def custom_weights(task: BaseOperator) -> tuple[int, ...]:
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
