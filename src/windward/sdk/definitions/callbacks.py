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


class BaseNotifier(Templated, LoggingMixin):
    """A callback with templated fields. Subclass it and define `notify`."""

    def __init__(self, context: Context | None = None) -> None:
        self.context = context or Context()

    def notify(self, context: Context) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define notify(self, context).")

    async def async_notify(self, context: Context) -> None:
        await asyncio.to_thread(self.notify, context)

    def __call__(self, *args: Any) -> None:
        """Takes a context, or the five arguments of an `sla_miss_callback`."""
        names = ("dag", "task_list", "blocking_task_list", "slas", "blocking_tis")
        context = Context(args[0] if len(args) == 1 else zip(names, args, strict=False))
        self._rendered(context).notify(context)

    def __await__(self) -> Any:
        context = Context(getattr(self, "context", {}))
        return self._rendered(context).async_notify(context).__await__()

    def _rendered(self, context: Context) -> "BaseNotifier":
        """A copy, since one notifier often serves every task of a DAG."""
        context.update({name: getattr(self, name) for name in field_names(self.template_fields)})
        rendered = copy.copy(self)
        rendered.render_template_fields(context, self.get_template_env(context.get("dag")))
        return rendered


@dataclass(frozen=True)
class Reference:
    since: Literal["queued_at", "logical_date", "average_end", "moment"]
    moment: datetime | None = None
    runs: tuple[int, int] = (0, 0)


class BaseDeadlineReference:
    """Subclass it and define `_evaluate_with`, which a runner calls once for each run."""

    @property
    def reference_name(self) -> str:
        return type(self).__name__

    def _evaluate_with(self, *, session: Any, **kwargs: Any) -> datetime | None:
        """Gets `dag_id` and `run_id`. With None, the run has no deadline."""
        raise NotImplementedError(f"{self.reference_name} must define _evaluate_with(self, *, session, **kwargs).")

    def serialize_reference(self) -> dict[str, Any]:
        return {"reference_type": self.reference_name}


R = TypeVar("R", bound=type[BaseDeadlineReference])


class DeadlineReference:
    """What a deadline's interval is counted from."""

    class TYPES:
        """When a reference is worked out. A run is queued as it is made, so they come to the same."""

        DAGRUN_CREATED, DAGRUN_QUEUED = ("created",), ("queued",)

    DAGRUN_QUEUED_AT = Reference("queued_at")
    DAGRUN_LOGICAL_DATE = Reference("logical_date")

    @staticmethod
    def FIXED_DATETIME(datetime: datetime) -> Reference:
        return Reference("moment", dates.to_stdlib_utc(datetime))

    @staticmethod
    def AVERAGE_RUNTIME(max_runs: int = 10, min_runs: int | None = None) -> Reference:
        """When the run would end if it took as long as the latest ones. With too few of those, no deadline."""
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
    """Make a class's instance an attribute of DeadlineReference."""
    if isinstance(deadline_reference_type, type):
        return DeadlineReference.register_custom_reference(deadline_reference_type)
    return lambda kind: DeadlineReference.register_custom_reference(kind, deadline_reference_type)


@dataclass(frozen=True)
class VariableInterval:
    """As many seconds as a Variable says. It is read as the file loads, which a change to it brings about."""

    key: str

    def resolve(self) -> timedelta:
        text = Variable.get(self.key, None)
        if not str(text).strip().isdecimal() or not int(text):
            raise ValueError(f"Variable {self.key!r} is a deadline's interval. Set it to a number of seconds above 0.")
        return timedelta(seconds=int(text))


@dataclass
class SyncCallback:
    """A function, a notifier class or the dotted path of one. It gets `kwargs`, and `context` if it takes that."""

    callback_callable: Callable[..., Any] | str
    kwargs: dict[str, Any] | None = field(default_factory=dict)
    executor: str | None = None

    @property
    def function(self) -> Callable[..., Any]:
        given = self.callback_callable
        return pkgutil.resolve_name(given) if isinstance(given, str) else given


class AsyncCallback(SyncCallback):
    pass


@dataclass
class DeadlineAlert:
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
        given = self.interval
        return (
            given.resolve()
            if isinstance(given, VariableInterval)
            else dates.to_timedelta(given, "A deadline's interval")
        )

    def names(self, position: int) -> tuple[str, str]:
        """Its own, and that of the alert which has its time worked out."""
        name = f"{self.name or 'deadline'} #{position + 1}"
        return name, f"the time of {name}"

    def specs(self, position: int) -> list[DeadlineSpec]:
        (name, question), reference = self.names(position), self.reference
        if isinstance(reference, Reference):
            return [
                DeadlineSpec(
                    name=name,
                    since=reference.since,
                    after=self.resolved_interval,
                    moment=reference.moment,
                    runs=reference.runs,
                )
            ]
        # A reference of one's own is code. An alert that goes off at once gets it a runner, also across a crash.
        return [
            DeadlineSpec(name=question, since="queued_at", after=timedelta()),
            DeadlineSpec(name=name, since="told", after=self.resolved_interval),
        ]
