"""`retry_policy`: lets the exception decide whether, and when, a task is retried."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum
from typing import Any, Self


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
