"""What a test can put in place of a task's own work."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from windward.operators.sql.operators import BranchSQLOperator
from windward.operators.standard.python import ShortCircuitOperator
from windward.sdk.definitions.branching import BranchMixIn
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.exceptions import AirflowException, AirflowSkipException
from windward.sdk.execution.callables import determine_kwargs, run_to_completion
from windward.sdk.execution.context import Context
from windward.sdk.parse_context import NOTSET


@dataclass(frozen=True)
class Return:
    """The task succeeds with `value` as its result, and also pushes `xcoms`."""

    value: Any = None
    xcoms: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Fail:
    """The task raises `error`. With `times`, only its first tries do, and the next is `then`, or else its own work."""

    error: BaseException | type[BaseException] | str = "The test made it fail."
    times: int | None = None
    then: Any = NOTSET


@dataclass(frozen=True)
class Skip:
    """The task skips itself."""

    reason: str = "The test made it skip."


def apply(replacement: object, task: BaseOperator, try_number: int) -> None:
    """`task` is one attempt's own copy, and has been rendered."""
    while isinstance(replacement, Fail) and replacement.times is not None and try_number > replacement.times:
        replacement, try_number = replacement.then, try_number - replacement.times
    if replacement is not NOTSET:
        task.start_from_trigger = False
        task.execute = lambda context: _steer(task, context, _result(replacement, task, context))  # type: ignore[method-assign]


def _result(replacement: Any, task: BaseOperator, context: Context) -> Any:
    match replacement:
        case Return(value, xcoms):
            for key, each in xcoms.items():
                context["ti"].xcom_push(key, each)
            return value
        case Fail(error):
            raise AirflowException(error) if isinstance(error, str) else error
        case Skip(reason):
            raise AirflowSkipException(reason)
        case BaseException():
            raise replacement
        case type() if issubclass(replacement, BaseException | Return | Fail | Skip):
            return _result(replacement(), task, context)
        case _ if callable(replacement):
            result = _called(replacement, task, context)
            return _result(result, task, context) if isinstance(result, Return | Fail | Skip) else result
    return replacement


def _called(function: Callable[..., Any], task: BaseOperator, context: Context) -> Any:
    """It takes what it names from the context and the task's own arguments, even those given by position."""
    offered = {**context, **(getattr(task, "op_kwargs", None) or {})}
    if (own := getattr(task, "python_callable", None)) and (by_position := getattr(task, "op_args", None)):
        offered |= inspect.signature(own).bind_partial(*by_position).arguments
    return run_to_completion(function(**determine_kwargs(function, (), offered)), context, function)


def _steer(task: BaseOperator, context: Context, result: Any) -> Any:
    """A branch's result is its choice, which is the reason to replace one."""
    if isinstance(task, BranchMixIn | BranchSQLOperator):
        task.skip_all_except(context["ti"], result)
    elif isinstance(task, ShortCircuitOperator) and not result:
        task.skip_downstream(everything=task.ignore_downstream_trigger_rules)
    return result
