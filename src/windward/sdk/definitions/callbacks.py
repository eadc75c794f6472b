"""Notifiers, and deadline alerts with their callbacks."""

import asyncio
import copy
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal, TypeVar

from windward.model.spec import DeadlineSpec
from windward.sdk import dates
from windward.sdk.execution.context import Context
from windward.sdk.execution.templates import Templated, field_names
from windward.sdk.execution.variables_and_connections import Variable
from windward.sdk.logs import LoggingMixin

R = TypeVar("R", bound="type[BaseDeadlineReference]")


class BaseNotifier(Templated, LoggingMixin):
    """The base of notifiers, which are callbacks with templated fields. Subclass it and define `notify`."""

    def __init__(self, context: Context | None = None) -> None:
        self.context = context or Context()

    def notify(self, context: Context) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define notify(self, context).")

    async def async_notify(self, context: Context) -> None:
        await asyncio.to_thread(self.notify, context)

    def __call__(self, *args: Any) -> None:
        """Render the fields and notify. It takes a context, or the five arguments of an `sla_miss_callback`."""
        names = ("dag", "task_list", "blocking_task_list", "slas", "blocking_tis")
        context = Context(args[0] if len(args) == 1 else zip(names, args, strict=False))
        self._rendered(context).notify(context)

    def __await__(self) -> Any:
        context = Context(getattr(self, "context", {}))
        return self._rendered(context).async_notify(context).__await__()

    def _rendered(self, context: Context) -> "BaseNotifier":
        """Return a copy with rendered fields. One notifier often serves every task of a DAG, so it must not change."""
        context.update({name: getattr(self, name) for name in field_names(self.template_fields)})
        rendered = copy.copy(self)
        rendered.render_template_fields(context, self.get_template_env(context.get("dag")))
        return rendered


@dataclass(frozen=True)
class Reference:
    """A built-in time from which a deadline is counted. `DeadlineReference` has the available ones."""

    since: Literal["queued_at", "logical_date", "average_end", "moment"]
    moment: datetime | None = None
    #: For an average: the least and the most past runs to use.
    runs: tuple[int, int] = (0, 0)


class BaseDeadlineReference:
    """The base of custom deadline references. Define `_evaluate_with`, which a runner calls once for each run."""

    @property
    def reference_name(self) -> str:
        return type(self).__name__

    def _evaluate_with(self, *, session: Any, **kwargs: Any) -> datetime | None:
        """Return the time to count from, or None for no deadline. `kwargs` has `dag_id` and `run_id`."""
        raise NotImplementedError(f"{self.reference_name} must define _evaluate_with(self, *, session, **kwargs).")

    def serialize_reference(self) -> dict[str, Any]:
        return {"reference_type": self.reference_name}


class DeadlineReference:
    """The times from which a deadline's interval can be counted."""

    class TYPES:
        """When a reference is evaluated. The two are the same here, since a run is queued when it is created."""

        DAGRUN_CREATED, DAGRUN_QUEUED = ("created",), ("queued",)

    DAGRUN_QUEUED_AT = Reference("queued_at")
    DAGRUN_LOGICAL_DATE = Reference("logical_date")

    @staticmethod
    def FIXED_DATETIME(datetime: datetime) -> Reference:
        """Count from a fixed time."""
        return Reference("moment", dates.to_stdlib_utc(datetime))

    @staticmethod
    def AVERAGE_RUNTIME(max_runs: int = 10, min_runs: int | None = None) -> Reference:
        """Count from when the run would end at the average duration of recent runs. Too few runs give no deadline."""
        return Reference("average_end", runs=(min_runs or max_runs or 10, max_runs or 10))

    @classmethod
    def register_custom_reference(cls, reference_class: R, deadline_reference_type: object = None) -> R:
        if not (isinstance(reference_class, type) and issubclass(reference_class, BaseDeadlineReference)):
            raise ValueError(f"{reference_class!r} cannot be a deadline reference. Subclass BaseDeadlineReference.")
        if deadline_reference_type not in (None, cls.TYPES.DAGRUN_CREATED, cls.TYPES.DAGRUN_QUEUED):
            raise ValueError("A deadline reference's type is DeadlineReference.TYPES.DAGRUN_CREATED or DAGRUN_QUEUED.")
        setattr(cls, reference_class.__name__, reference_class())
        return reference_class


def deadline_reference(deadline_reference_type: Any = None) -> Any:
    """Register a custom reference class, as a decorator. Its instance becomes an attribute of DeadlineReference."""
    if isinstance(deadline_reference_type, type):
        return DeadlineReference.register_custom_reference(deadline_reference_type)
    return lambda kind: DeadlineReference.register_custom_reference(kind, deadline_reference_type)


@dataclass(frozen=True)
class VariableInterval:
    """A deadline's interval, in seconds, from a Variable. A change to the Variable has the file parsed again."""

    key: str

    def resolve(self) -> timedelta:
        text = Variable.get(self.key, None)
        if not str(text).strip().isdecimal() or not int(text):
            raise ValueError(f"Variable {self.key!r} is a deadline's interval. Set it to a number of seconds above 0.")
        return timedelta(seconds=int(text))


@dataclass
class SyncCallback:
    """A deadline's callback: a function, a notifier class or a dotted path.

    It is called with `kwargs`, and with `context` if it has such a parameter.
    """

    callback_callable: Callable[..., Any] | str
    kwargs: dict[str, Any] | None = field(default_factory=dict)
    executor: str | None = None

    @property
    def function(self) -> Callable[..., Any]:
        given = self.callback_callable
        return pkgutil.resolve_name(given) if isinstance(given, str) else given


@dataclass
class AsyncCallback(SyncCallback):
    """A deadline's callback that is an async function or a notifier."""

    #: Has no effect, since triggerers have no queues here.
    queue: str | None = None


@dataclass
class DeadlineAlert:
    """Calls `callback` if a run has not finished within `interval` of the `reference` time."""

    reference: Reference | BaseDeadlineReference
    interval: timedelta | VariableInterval
    callback: SyncCallback
    name: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.reference, Reference | BaseDeadlineReference):
            raise TypeError(
                f"{self.reference!r} cannot start a deadline. "
                "Use one of those of DeadlineReference, or an instance of your own BaseDeadlineReference."
            )
        if not isinstance(self.callback, SyncCallback):
            raise TypeError(
                "A deadline's callback must be wrapped, as in SyncCallback(function) or AsyncCallback(...)."
            )

    @property
    def resolved_interval(self) -> timedelta:
        if isinstance(self.interval, VariableInterval):
            return self.interval.resolve()
        return dates.to_timedelta(self.interval, "A deadline's interval")

    def names(self, position: int) -> tuple[str, str]:
        """Return the deadline's stored name, and that of the helper deadline that evaluates a custom reference."""
        name = f"{self.name or 'deadline'} #{position + 1}"
        return name, f"the time of {name}"

    def specs(self, position: int) -> list[DeadlineSpec]:
        """Return the specs to store for the DAG's deadline at this position."""
        name, helper_name = self.names(position)
        start, interval = self.reference, self.resolved_interval
        if isinstance(start, Reference):
            return [DeadlineSpec(name=name, since=start.since, after=interval, moment=start.moment, runs=start.runs)]
        # A custom reference is user code. A helper deadline fires at once to evaluate it, even after a crash.
        return [
            DeadlineSpec(name=helper_name, since="queued_at", after=timedelta()),
            DeadlineSpec(name=name, since="told", after=interval),
        ]
