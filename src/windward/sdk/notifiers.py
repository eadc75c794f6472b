import asyncio
import copy
from typing import Any

from windward.sdk.context import Context
from windward.sdk.logs import LoggingMixin
from windward.sdk.templates import Templated, field_names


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
