"""Dynamic task mapping: `partial()`, `expand()` and `expand_kwargs()`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from windward.model.spec import CombinedLength, MapLength, evaluate_length, length_sources
from windward.sdk import parse_context
from windward.sdk.arguments import as_list
from windward.sdk.definitions.operator import BaseOperator, argument_names, merge_default_args, unknown_argument_error
from windward.sdk.definitions.task_group import TaskGroup, current_group
from windward.sdk.definitions.xcom_arg import XComArg
from windward.sdk.exceptions import NotFullyPopulated
from windward.sdk.execution import templates
from windward.sdk.execution.context import Context
from windward.sdk.execution.xcoms import RETURN_KEY, as_items

#: The attributes that each unmapped operator takes from the mapped task, such as its position in the DAG.
_COPIED_ATTRIBUTES = (
    *("_dag", "task_group", "upstream_task_ids", "downstream_task_ids", "defined_at", "is_setup", "is_teardown"),
    *("start_date", "end_date", "inlets", "outlets", "_own_params", "_params", "is_map_input"),
    *("on_execute_callback", "on_success_callback", "on_failure_callback", "on_retry_callback", "on_skipped_callback"),
)


class ExpandInput:
    """The input of a mapped task or group: its length, and the arguments for each map index."""

    #: The value from the DAG file, which may contain XComArgs.
    given: Any

    @property
    def length(self) -> MapLength:
        """The expression from which the scheduler computes the number of instances."""
        raise NotImplementedError

    def arguments(self, context: Context) -> tuple[dict[str, Any], set[str]]:
        """Return the arguments for the running map index, and the names of those that must not be rendered."""
        raise NotImplementedError

    def references(self) -> Iterator[tuple[BaseOperator, str]]:
        """Yield the task and the key of each XCom in the input."""
        return XComArg.iter_xcom_references(self.given)

    @property
    def value(self) -> Any:
        return self.given

    def get_parse_time_mapped_ti_count(self) -> int:
        if source := next(length_sources(self.length), None):
            raise NotFullyPopulated(f"The number of instances is known only after task {source!r} has run.")
        return evaluate_length(self.length, {})

    def mark_map_inputs(self, mapped: BaseOperator | TaskGroup) -> None:
        """Mark the tasks whose results determine the length, so that they check that they can be mapped over."""
        counted = set(length_sources(self.length))
        for task, _ in self.references():
            if task.task_id in counted and task.enclosing_loop not in (None, mapped.enclosing_loop):
                raise ValueError(
                    f"{mapped.node_id!r} cannot be mapped over {task.task_id!r}, which has a result for each iteration "
                    "of its loop. Add a task after the loop that returns the list to map over."
                )
            task.is_map_input = task.is_map_input or task.task_id in counted


class ProductExpandInput(ExpandInput):
    """The input of `expand(a=..., b=...)`: every combination, in which the last argument changes fastest."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        if not given:
            raise TypeError("expand() needs something to map over, as in expand(name=[1, 2]).")
        for name, value in given.items():
            if not isinstance(value, XComArg | Sequence | Mapping) or isinstance(value, str | bytes):
                raise ValueError(
                    f"expand() cannot map {name} over a {type(value).__name__}. "
                    "Give it a list, a dict or a task's result; what is the same for all goes in partial()."
                )
        self.given = dict(given)

    @property
    def length(self) -> MapLength:
        return CombinedLength("product", tuple(map(_map_length, self.given.values())))

    def arguments(self, context: Context) -> tuple[dict[str, Any], set[str]]:
        remaining = context["ti"].map_index
        found = {}
        for position, (name, value) in reversed(list(enumerate(self.given.items()))):
            items = value.items_in(context) if isinstance(value, XComArg) else as_items(value)
            # Skip the first argument's length: it is not needed, and may cost a request.
            remaining, index = divmod(remaining, len(items)) if position else (0, remaining)
            found[name] = items[index]
        return dict(reversed(found.items())), {name for name in found if isinstance(self.given[name], XComArg)}


class KwargsExpandInput(ExpandInput):
    """The input of `expand_kwargs([{...}, ...])`: one dict of arguments for each instance."""

    def __init__(self, given: XComArg | Sequence[Any]) -> None:
        is_list = isinstance(given, Sequence) and all(isinstance(item, Mapping | XComArg) for item in given)
        if not is_list and not isinstance(given, XComArg):
            raise TypeError("expand_kwargs() takes a list of dicts, or the result of a task that returns one.")
        self.given = given

    @property
    def length(self) -> MapLength:
        return _map_length(self.given)

    def arguments(self, context: Context) -> tuple[dict[str, Any], set[str]]:
        items = self.given.items_in(context) if isinstance(self.given, XComArg) else self.given
        item = items[context["ti"].map_index]
        if isinstance(item, XComArg):
            item = item.resolve(context)
        if not isinstance(item, Mapping) or not all(isinstance(name, str) for name in item):
            raise ValueError(
                f"expand_kwargs() needs a dict with text keys for each task, not this {type(item).__name__}."
            )
        return dict(item), set()  # Airflow renders these wherever they came from, and DAGs rely on it.


class MappedArgument(XComArg):
    """An argument of a mapped task group's function. A task resolves it to the value for its map index."""

    def __init__(self, expansion: ExpandInput, name: str) -> None:
        self._expansion, self._name = expansion, name

    def iter_references(self) -> Iterator[tuple[BaseOperator, str]]:
        return self._expansion.references()

    def resolve(self, context: Context) -> Any:
        value = self._expansion.arguments(context)[0][self._name]
        return value.resolve(context) if isinstance(value, XComArg) else value

    def __str__(self) -> str:
        raise TypeError(
            f"{self._name} has no value yet, since its group is mapped. Pass it to a task, and build the text there."
        )


class OperatorPartial:
    """An operator with the arguments that all its mapped instances share. It joins the DAG when it is expanded."""

    def __init__(self, operator_class: type[BaseOperator], kwargs: Mapping[str, Any]) -> None:
        self.operator_class = operator_class
        self.kwargs = {"task_group": current_group(kwargs.get("dag")), **kwargs}
        if unknown := kwargs.keys() - argument_names(operator_class) - {"provide_context"}:
            raise unknown_argument_error(operator_class, kwargs.get("task_id"), min(unknown))

    def expand(self, **mapped: Any) -> MappedOperator:
        """Map the operator over a list. With several arguments, map it over every combination."""
        for name in mapped:
            if name not in argument_names(self.operator_class):
                raise unknown_argument_error(self.operator_class, self.kwargs.get("task_id"), name)
            if name in argument_names(BaseOperator) - {"params"}:
                raise TypeError(f"{name} must be the same for all instances of a task. Move it to partial().")
            if name in self.kwargs:
                raise TypeError(f"{name} is given to both partial() and expand(). Remove it from one.")
        return self.to_mapped_operator(ProductExpandInput(mapped))

    def expand_kwargs(self, kwargs: XComArg | Sequence[Any], *, strict: bool = True) -> MappedOperator:
        """Map the operator over a list of dicts. If `strict`, they may not repeat an argument of `partial`."""
        return self.to_mapped_operator(KwargsExpandInput(kwargs), strict=strict)

    def to_mapped_operator(
        self, expansion: ExpandInput, *, strict: bool = True, into: str | None = None
    ) -> MappedOperator:
        common = {name: value for name, value in self.kwargs.items() if name in argument_names(BaseOperator)}
        return MappedOperator(partial=self, expansion=expansion, strict=strict, into=into, **common)


class MappedOperator(BaseOperator):
    """A task that is expanded at run time into one instance for each item of its input."""

    joins_scopes = False

    def __init__(
        self, *, partial: OperatorPartial, expansion: ExpandInput, strict: bool, into: str | None, **kwargs: Any
    ):
        """`into` names a dict argument, such as `op_kwargs`, that receives the mapped arguments."""
        group = kwargs.get("task_group")
        if group and group.enclosing_mapped_group:
            raise NotImplementedError(
                f"Task {kwargs.get('task_id')!r} is mapped inside a mapped task group, which is not supported. "
                "Map over a flat list of the combinations instead."
            )
        super().__init__(**kwargs)
        self.expansion: ExpandInput = expansion
        self.partial_kwargs = partial.kwargs
        self._class, self._strict, self._into = partial.operator_class, strict, into
        self._defaults = merge_default_args(partial.kwargs)
        self.ui_color, self.ui_fgcolor = self._class.ui_color, self._class.ui_fgcolor
        self.template_fields, self.template_ext = self._class.template_fields, self._class.template_ext
        self.template_fields_renderers = self._class.template_fields_renderers
        self.inherits_from_empty_operator = self._class.inherits_from_empty_operator
        links = self._class.operator_extra_links
        if isinstance(links, Collection):  # If it is a property, it needs the unmapped task.
            self.operator_extra_links = links
        expansion.mark_map_inputs(self)

    @property
    def operator_class(self) -> type[BaseOperator]:
        return self._class

    @property
    def operator_name(self) -> str:
        return self._class.custom_operator_name or self.task_type

    @property
    def own_template_fields(self) -> Collection[str]:
        return ()

    @property
    def expand_input(self) -> ExpandInput:
        return self.expansion

    def iter_mapped_dependencies(self) -> Iterator[BaseOperator]:
        """Yield the tasks whose results it is mapped over."""
        return (task for task, _ in self.expansion.references())

    def __repr__(self) -> str:
        return f"<Mapped({self.task_type}): {self.task_id}>"

    @property
    def is_poke_sensor(self) -> bool:
        given = self._defaults | self.partial_kwargs
        return hasattr(self._class, "poke") and given.get("mode", "poke") == "poke" and not given.get("deferrable")

    def known_arguments(self) -> list[dict[str, Sequence[Any]]]:
        """Return the arguments that the DAG file spells out, as dicts from a name to the values that it can have."""
        accepted = argument_names(self._class)
        shared: dict[str, Sequence[Any]] = {
            name: [value] for name, value in (self._defaults | self.partial_kwargs).items() if name in accepted
        }
        given = None if self._into else self.expansion.given
        if isinstance(given, dict):
            return [shared | {name: values for name, values in given.items() if isinstance(values, list | tuple)}]
        rows = [row for row in given if isinstance(row, Mapping)] if isinstance(given, list | tuple) else []
        return [shared | {name: [value] for name, value in row.items()} for row in rows] or [shared]

    def set_xcomargs_dependencies(self) -> None:
        shared = [self.partial_kwargs.get(name) for name in templates.field_names(self._class.template_fields)]
        for argument in templates.find(XComArg, [shared, self.expansion.given]):
            self.set_upstream(argument)

    def unmap(self, resolve: Mapping[str, Any]) -> BaseOperator:
        """Return the operator that gets these mapped arguments."""
        return self._with_arguments(dict(resolve))

    def unmap_for(self, context: Context) -> tuple[BaseOperator, set[int]]:
        """Return the operator for the running map index, and the `id()` of each value that must not be rendered."""
        mapped, from_tasks = self.expansion.arguments(context)
        return self._with_arguments(mapped), {id(mapped[name]) for name in from_tasks}

    def _with_arguments(self, mapped: dict[str, Any]) -> BaseOperator:
        arguments = {name: value for name, value in self.partial_kwargs.items() if name not in ("dag", "task_group")}
        shared = arguments.get(self._into, {}) if self._into else arguments
        repeated = mapped.keys() & shared.keys()
        if repeated and self._strict:
            name = min(repeated)
            raise TypeError(f"{name} is given to both partial() and expand_kwargs(). Remove one, or pass strict=False.")
        arguments |= {self._into: shared | mapped} if self._into else mapped
        with parse_context.outside_any_dag():
            task = self._class(**arguments | {"task_id": self.task_id, "default_args": self._defaults})
        # The operator's constructor may have added outlets.
        self.outlets += [outlet for outlet in as_list(task.outlets) if outlet not in self.outlets]
        vars(task).update({name: getattr(self, name) for name in _COPIED_ATTRIBUTES})
        if "params" in mapped and not self._into:
            task.params = {**(self._own_params or {}), **mapped["params"]}
        return task


def _map_length(value: Any) -> MapLength:
    if not isinstance(value, XComArg):
        return len(value)
    for operator, key in value.iter_references():
        if key != RETURN_KEY:
            raise ValueError(
                f"A task cannot be mapped over the key {key!r} of {operator.task_id!r}, only over a whole result. "
                "Add a task that returns just that list."
            )
    return value.length
