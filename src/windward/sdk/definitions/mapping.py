"""Mapped tasks: one task in the file, and as many at run time as its input has items."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from windward.sdk import authoring, templates
from windward.sdk.arguments import as_list
from windward.sdk.context import Context
from windward.sdk.defaults import argument_names, merged_defaults, unknown_argument
from windward.sdk.expansion import EachMapping, EveryCombination, Expansion
from windward.sdk.groups import group_for
from windward.sdk.operator import BaseOperator
from windward.sdk.xcom_arg import XComArg

#: What makes a task what it is in its DAG, and so passes from the mapped task to each real one.
_PLACE = (
    *("_dag", "task_group", "upstream_task_ids", "downstream_task_ids", "defined_at", "is_setup", "is_teardown"),
    *("start_date", "end_date", "inlets", "outlets", "_own_params", "_params", "feeds_a_map"),
    *("on_execute_callback", "on_success_callback", "on_failure_callback", "on_retry_callback", "on_skipped_callback"),
)


class OperatorPartial:
    """An operator with the arguments that all its instances share. It joins the DAG when it is expanded."""

    def __init__(self, operator_class: type[BaseOperator], kwargs: Mapping[str, Any]) -> None:
        self.operator_class = operator_class
        self.kwargs = {"task_group": group_for(kwargs.get("dag")), **kwargs}
        for name in kwargs.keys() - argument_names(operator_class) - {"provide_context"}:
            raise unknown_argument(operator_class, kwargs.get("task_id"), name)

    def expand(self, **mapped: Any) -> MappedOperator:
        for name in mapped:
            if name not in argument_names(self.operator_class):
                raise unknown_argument(self.operator_class, self.kwargs.get("task_id"), name)
            if name in argument_names(BaseOperator) - {"params"}:
                raise TypeError(f"{name} must be the same for all instances of a task. Move it to partial().")
            if name in self.kwargs:
                raise TypeError(f"{name} is given to both partial() and expand(). Remove it from one.")
        return self.expanded(EveryCombination(mapped))

    def expand_kwargs(self, kwargs: XComArg | Sequence[Any], *, strict: bool = True) -> MappedOperator:
        """Unless `strict` is off, the dicts may not repeat an argument of `partial`."""
        return self.expanded(EachMapping(kwargs), strict=strict)

    def expanded(self, expansion: Expansion, *, strict: bool = True, into: str | None = None) -> MappedOperator:
        common = {name: value for name, value in self.kwargs.items() if name in argument_names(BaseOperator)}
        return MappedOperator(partial=self, expansion=expansion, strict=strict, into=into, **common)


class MappedOperator(BaseOperator):
    joins_scopes = False

    def __init__(
        self, *, partial: OperatorPartial, expansion: Expansion, strict: bool, into: str | None, **kwargs: Any
    ):
        """With `into`, the mapped arguments go into that one of the operator's, as a function's go into op_kwargs."""
        group = kwargs.get("task_group")
        if group and group.mapped_by:
            raise NotImplementedError(
                f"Task {kwargs.get('task_id')!r} is mapped inside a mapped task group, which is not supported. "
                "Map over a flat list of the combinations instead."
            )
        super().__init__(**kwargs)
        self.expansion: Expansion = expansion
        self.partial_kwargs = partial.kwargs
        self._class, self._strict, self._into = partial.operator_class, strict, into
        self._defaults = merged_defaults(partial.kwargs)
        self.ui_color = self._class.ui_color
        if isinstance(links := self._class.operator_extra_links, Collection):  # A property needs the real task.
            self.operator_extra_links = links
        expansion.note_sources()

    @property
    def operator_class(self) -> type[BaseOperator]:
        return self._class

    @property
    def operator_name(self) -> str:
        return self._class.custom_operator_name or self.task_type

    @property
    def sleeps(self) -> bool:
        given = self._defaults | self.partial_kwargs
        return hasattr(self._class, "poke") and given.get("mode", "poke") == "poke" and not given.get("deferrable")

    def known_arguments(self) -> list[dict[str, Sequence[Any]]]:
        """Sets of the operator's arguments, each with the values that it can take, as far as the file gives them."""
        accepted, given = argument_names(self._class), None if self._into else self.expansion.given
        shared: dict[str, Sequence[Any]] = {
            name: [value] for name, value in (self._defaults | self.partial_kwargs).items() if name in accepted
        }
        if isinstance(given, dict):
            return [shared | {name: values for name, values in given.items() if isinstance(values, list | tuple)}]
        rows = [each for each in given if isinstance(each, Mapping)] if isinstance(given, list | tuple) else []
        return [shared | {name: [value] for name, value in row.items()} for row in rows] or [shared]

    def set_xcomargs_dependencies(self) -> None:
        shared = [self.partial_kwargs.get(name) for name in templates.field_names(self._class.template_fields)]
        for argument in templates.find(XComArg, [shared, self.expansion.given]):
            self.set_upstream(argument)

    def unmap(self, context: Context) -> tuple[BaseOperator, set[int]]:
        """The real operator for the running index, and the ids of the values that must not be rendered."""
        mapped, from_tasks = self.expansion.arguments(context)
        arguments = {name: value for name, value in self.partial_kwargs.items() if name not in ("dag", "task_group")}
        shared = arguments.get(self._into, {}) if self._into else arguments
        for name in mapped.keys() & shared.keys() if self._strict else ():
            raise TypeError(f"{name} is given to both partial() and expand_kwargs(). Remove one, or pass strict=False.")
        arguments |= {self._into: shared | mapped} if self._into else mapped
        with authoring.outside_any_dag():
            task = self._class(**arguments | {"task_id": self.task_id, "default_args": self._defaults})
        # Its constructor may have added some.
        self.outlets += [outlet for outlet in as_list(task.outlets) if outlet not in self.outlets]
        vars(task).update({name: getattr(self, name) for name in _PLACE})
        if "params" in mapped and not self._into:
            task.params = {**(self._own_params or {}), **mapped["params"]}
        return task, {id(mapped[name]) for name in from_tasks}
