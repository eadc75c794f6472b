"""Replacements for a task's work in a test: a return value, a failure, a skip or a function."""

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
    """Make the task push `xcoms` and succeed with `value` as its result."""

    value: Any = None
    xcoms: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Fail:
    """Make the task raise `error`.

    With `times`, only that many attempts fail. The next attempt is replaced by `then`, or does the task's own work.
    """

    error: BaseException | type[BaseException] | str = "The test made it fail."
    times: int | None = None
    then: Any = NOTSET


@dataclass(frozen=True)
class Skip:
    """Make the task skip itself."""

    reason: str = "The test made it skip."


def apply(replacement: object, task: BaseOperator, try_number: int) -> None:
    """Replace the `execute` method of `task`, which is one attempt's rendered copy of the operator."""
    while isinstance(replacement, Fail) and replacement.times is not None and try_number > replacement.times:
        replacement, try_number = replacement.then, try_number - replacement.times
    if replacement is not NOTSET:
        task.start_from_trigger = False
        task.execute = lambda context: _apply_branching(task, context, _execute(replacement, task, context))  # type: ignore[method-assign]


def _execute(replacement: Any, task: BaseOperator, context: Context) -> Any:
    """Carry out a replacement: return its result, or raise its error."""
    match replacement:
        case Return(value, xcoms):
            for key, pushed in xcoms.items():
                context["ti"].xcom_push(key, pushed)
            return value
        case Fail(error):
            raise AirflowException(error) if isinstance(error, str) else error
        case Skip(reason):
            raise AirflowSkipException(reason)
        case BaseException():
            raise replacement
        case type() if issubclass(replacement, BaseException | Return | Fail | Skip):
            return _execute(replacement(), task, context)
        case _ if callable(replacement):
            result = _call_function(replacement, task, context)
            return _execute(result, task, context) if isinstance(result, Return | Fail | Skip) else result
    return replacement


def _call_function(function: Callable[..., Any], task: BaseOperator, context: Context) -> Any:
    """Call a replacement function with the arguments that it names, from the context and the task's own arguments."""
    offered = {**context, **(getattr(task, "op_kwargs", None) or {})}
    original, positional = getattr(task, "python_callable", None), getattr(task, "op_args", None)
    if original and positional:
        offered |= inspect.signature(original).bind_partial(*positional).arguments
    return run_to_completion(function(**determine_kwargs(function, (), offered)), context, function)


def _apply_branching(task: BaseOperator, context: Context, result: Any) -> Any:
    """If the task is a branch or a short circuit, skip the tasks that its result rules out. Return the result."""
    if isinstance(task, BranchMixIn | BranchSQLOperator):
        task.skip_all_except(context["ti"], result)
    elif isinstance(task, ShortCircuitOperator) and not result:
        task.skip_downstream(everything=task.ignore_downstream_trigger_rules)
    return result
