"""Retry policies and priority weight strategies, which users can define for a task."""

import logging
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from enum import StrEnum
from typing import Any, NoReturn, Self

from windward.model.records import UNMAPPED

log = logging.getLogger("airflow.task")

#: Weights are computed for this many retries at most, and for a few more tries, which a clear can add.
#: Later tries keep the last weight.
MAX_RETRIES, SPARE_TRIES = 100, 5


class RetryAction(StrEnum):
    """What a retry policy decides: retry, fail now, run again without using a try, or leave it to `retries`."""

    RETRY = "retry"
    FAIL = "fail"
    RESCHEDULE = "reschedule"
    DEFAULT = "default"


@dataclass(frozen=True)
class RetryDecision:
    """The result of a retry policy. A task is never retried more often than its `retries` allow."""

    action: RetryAction = RetryAction.DEFAULT
    retry_delay: timedelta | None = None
    reason: str | None = None
    #: A reschedule needs one of these limits. Once a try has reached either, it fails like any other.
    max_reschedules: int | None = None
    reschedule_timeout: timedelta | None = None

    def __post_init__(self) -> None:
        has_limit = self.max_reschedules is not None or self.reschedule_timeout is not None
        if self.action is RetryAction.RESCHEDULE and not has_limit:
            raise ValueError("A reschedule needs a limit. Give it max_reschedules or reschedule_timeout.")
        if self.action is not RetryAction.RESCHEDULE and has_limit:
            raise ValueError("max_reschedules and reschedule_timeout need action=RetryAction.RESCHEDULE.")
        if self.max_reschedules is not None and self.max_reschedules < 1:
            raise ValueError(f"max_reschedules is {self.max_reschedules}. Use 1 or more.")
        if self.reschedule_timeout is not None and self.reschedule_timeout <= timedelta(0):
            raise ValueError(f"reschedule_timeout is {self.reschedule_timeout}. Use a positive timedelta.")

    def allows_reschedule(self, count: int, elapsed: timedelta) -> bool:
        """Return whether a try is rescheduled, given how often it has been, and the time since the first of those."""
        if self.action is not RetryAction.RESCHEDULE:
            return False
        if self.max_reschedules is not None and count >= self.max_reschedules:
            return False
        return self.reschedule_timeout is None or elapsed < self.reschedule_timeout

    @classmethod
    def reschedule(
        cls,
        delay: timedelta | None = None,
        *,
        max_reschedules: int | None = None,
        reschedule_timeout: timedelta | None = None,
        reason: str | None = None,
    ) -> Self:
        return cls(RetryAction.RESCHEDULE, delay, reason, max_reschedules, reschedule_timeout)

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
    """The base of a task's `retry_policy`, which decides from the exception whether and when to retry."""

    def evaluate(self, exception: BaseException, try_number: int, max_tries: int, context: Any = None) -> RetryDecision:
        raise NotImplementedError(f"{type(self).__name__} must define evaluate.")


@dataclass
class RetryRule:
    """The action to take for some types of exception."""

    #: A class, its dotted path, or a list of either.
    exception: Any
    action: RetryAction = RetryAction.RETRY
    retry_delay: timedelta | None = None
    reason: str | None = None
    match_subclasses: bool = True
    max_reschedules: int | None = None
    reschedule_timeout: timedelta | None = None

    def __post_init__(self) -> None:
        self.decision()  # Checks the limits when the file is parsed.

    def decision(self) -> RetryDecision:
        return RetryDecision(self.action, self.retry_delay, self.reason, self.max_reschedules, self.reschedule_timeout)

    def matches(self, error: BaseException) -> bool:
        given = self.exception if isinstance(self.exception, list | tuple) else [self.exception]
        kinds = tuple(pkgutil.resolve_name(kind) if isinstance(kind, str) else kind for kind in given)
        return isinstance(error, kinds) if self.match_subclasses else type(error) in kinds


@dataclass
class ExceptionRetryPolicy(RetryPolicy):
    """A retry policy in which the first rule that matches the exception decides."""

    rules: Sequence[RetryRule]
    default: RetryAction = RetryAction.DEFAULT

    def __post_init__(self) -> None:
        if self.default is RetryAction.RESCHEDULE:
            raise ValueError("The default cannot be RESCHEDULE, which needs a limit. Add a RetryRule for Exception.")

    def evaluate(self, exception: BaseException, try_number: int, max_tries: int, context: Any = None) -> RetryDecision:
        rule = next((rule for rule in self.rules if rule.matches(exception)), None)
        return rule.decision() if rule else RetryDecision(self.default)


@dataclass
class ChainRetryPolicy(RetryPolicy):
    """A retry policy that asks several policies in turn. The first whose action is not DEFAULT decides.

    A policy that raises an exception, or returns no decision, is passed over.
    """

    policies: Sequence[RetryPolicy]

    def __post_init__(self) -> None:
        if isinstance(self.policies, RetryPolicy):
            raise TypeError("ChainRetryPolicy takes a list of retry policies. Put this one in a list.")
        self.policies = list(self.policies)
        if not self.policies:
            raise ValueError("ChainRetryPolicy has no policies. Give it one or more.")
        for policy in self.policies:
            if not isinstance(policy, RetryPolicy):
                raise TypeError(f"ChainRetryPolicy has {policy!r}. Use an instance of a RetryPolicy.")

    def evaluate(self, exception: BaseException, try_number: int, max_tries: int, context: Any = None) -> RetryDecision:
        for policy in self.policies:
            name = type(policy).__name__
            try:
                decision: object = policy.evaluate(exception, try_number, max_tries, context)
            except Exception:
                log.exception("The retry policy %s failed, so the next one decides.", name)
                continue
            if not isinstance(decision, RetryDecision):
                log.error("The retry policy %s returned %r, not a RetryDecision.", name, decision)
            elif decision.action is not RetryAction.DEFAULT:
                return replace(decision, reason=f"{name}: {decision.reason or decision.action}")
        return RetryDecision()


class PriorityWeightStrategy:
    """The base of custom weight rules. Define `get_weight`, which may read the task and `ti.try_number`."""

    def get_weight(self, ti: Any) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define get_weight(self, ti).")

    def serialize(self) -> dict[str, Any]:
        return {}

    @classmethod
    def deserialize(cls, data: dict[str, Any]) -> Self:
        return cls(**data)


class WeightNeedsRun(BaseException):
    """A weight rule read an attribute that needs a run. The rule's own `except Exception` must not hide this."""


class _StandInInstance:
    """The `ti` that a weight rule gets at parse time. It has only what all instances of the task share."""

    def __init__(self, task: Any, tries: int) -> None:
        self.task, self.try_number, self.max_tries, self.operator = task, tries, task.retries, task.task_type
        for name in ("dag_id", "task_id", "pool", "pool_slots", "queue", "priority_weight", "executor_config"):
            setattr(self, name, getattr(task, name))
        if not task.is_mapped:
            self.map_index = UNMAPPED

    def __getattr__(self, name: str) -> NoReturn:
        raise WeightNeedsRun(name)


def is_custom_weight_rule(rule: object) -> bool:
    """Return whether a `weight_rule` is a PriorityWeightStrategy, or the dotted path of one."""
    return "." in rule if isinstance(rule, str) else isinstance(rule, PriorityWeightStrategy)


def custom_weights(task: Any) -> tuple[int, ...]:
    """Return a task's weight for each number of earlier tries, from its custom weight rule. Empty if it has none."""
    rule: Any = task.weight_rule
    if not is_custom_weight_rule(rule):
        return ()
    most = min(task.retries, MAX_RETRIES) + SPARE_TRIES
    try:
        strategy = pkgutil.resolve_name(rule)() if isinstance(rule, str) else rule
        weights = [int(strategy.get_weight(_StandInInstance(task, tries))) for tries in range(most + 1)]
    except Exception as error:
        raise ValueError(f"its weight_rule gives no weight: {type(error).__name__}: {error}") from error
    while len(weights) > 1 and weights[-1] == weights[-2]:
        weights.pop()
    return tuple(weights)
