"""`BaseOperator`, the base class of every task, and its handling of `default_args`."""

from __future__ import annotations

import asyncio
import copy
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from enum import StrEnum
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar

import jinja2

from windward.model.dialects import Dialect
from windward.model.errors import suggestion
from windward.model.ids import id_problem
from windward.model.spec import DEFAULT_POOL
from windward.model.states import TriggerRule, WeightRule
from windward.sdk import dates, parse_context, plugins, runtime
from windward.sdk.arguments import NAMED_PARAMETER_KINDS, as_list, declare_arguments
from windward.sdk.assets import LineageEntity, resolve_inlets
from windward.sdk.definitions import strategies
from windward.sdk.definitions.containers import CallbackList
from windward.sdk.definitions.edges import TaskNode
from windward.sdk.definitions.params import ParamsDict
from windward.sdk.definitions.task_group import TaskGroup, current_group
from windward.sdk.definitions.xcom_arg import PlainXComArg, XComArg
from windward.sdk.exceptions import InvalidArgumentError, TaskDeferralError, TaskDeferralTimeout, TaskDeferred
from windward.sdk.execution import history, templates
from windward.sdk.execution.dag_run import DagRun
from windward.sdk.execution.task_instance import TaskInstance
from windward.sdk.execution.xcoms import RETURN_KEY
from windward.sdk.logs import LoggingMixin
from windward.sdk.parse_context import NOTSET
from windward.sdk.renamed_arguments import rename_advice, successor_of

if TYPE_CHECKING:
    from windward.sdk.definitions.dag import DAG
    from windward.sdk.definitions.mapping import OperatorPartial
    from windward.sdk.execution.context import Context
    from windward.sdk.triggers import BaseTrigger, StartTriggerArgs

#: The method name that a task resumes with when its trigger has failed or timed out.
DEFERRAL_FAILED = "__fail__"
_BUILT_IN_PACKAGE = "windward.operators."

E = TypeVar("E", bound=StrEnum)
Callback = Callable[[Any], object]
Callbacks = Callback | Sequence[Callback] | None

_argument_names: dict[type, set[str]] = {}


def merge_default_args(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the DAG's `default_args`, overridden by the group's and then by the task's own."""
    group = arguments.get("task_group") or current_group(arguments.get("dag"))
    own = arguments.get("default_args") or {}
    return {**group.dag.default_args, **group.default_args, **own} if group else dict(own)


def apply_default_args(init: Callable[..., None]) -> Callable[..., None]:
    """Wrap an operator's `__init__` so that it gets `default_args`. Each task runs its DAG file, so keep this fast."""
    parameters = list(inspect.signature(init).parameters.values())[1:]
    named = {parameter.name: parameter for parameter in parameters if parameter.kind in NAMED_PARAMETER_KINDS}
    accepted = frozenset(named)
    required = frozenset(name for name, parameter in named.items() if parameter.default is parameter.empty)
    passes_on = "default_args" in named or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)

    @functools.wraps(init)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        if args:
            raise InvalidArgumentError(f"{type(self).__name__} takes only named arguments, as in task_id={args[0]!r}.")
        outermost = "defined_at" not in self.__dict__
        if outermost:
            self.defined_at = parse_context.calling_line()
        defaults = merge_default_args(kwargs)
        for name in accepted.intersection(defaults):
            kwargs.setdefault(name, defaults[name])
        if missing := required.difference(kwargs):
            raise _missing_arguments_error(type(self), missing, kwargs)
        if passes_on:
            kwargs["default_args"] = defaults
        init(self, **kwargs)
        if outermost:
            self._after_constructors()

    construct.takes_defaults = True  # type: ignore[attr-defined]
    return construct


def argument_names(cls: type) -> set[str]:
    """Return the names of all the arguments that the constructors of a class and its bases take."""
    if cls not in _argument_names:
        parameters = _constructor_parameters(cls.__mro__[:-1])
        names = {parameter.name for parameter in parameters if parameter.kind in NAMED_PARAMETER_KINDS}
        _argument_names[cls] = names - {"self"}
    return _argument_names[cls]


def is_overridden(task: object, method: str) -> bool:
    """Return whether a task has that method from a user's subclass or a mock, and not from a built-in class."""
    return not str(getattr(getattr(task, method), "__module__", "")).startswith("windward.")


def _constructor_parameters(classes: Iterable[type]) -> list[inspect.Parameter]:
    constructors = [vars(cls)["__init__"] for cls in classes if "__init__" in vars(cls)]
    return [parameter for init in constructors for parameter in inspect.signature(init).parameters.values()]


def unknown_argument_error(kind: type, task_id: object, name: str) -> InvalidArgumentError:
    """Return the error for an argument that an operator does not take, with its successor or the closest name."""
    accepted = argument_names(kind)
    fix = rename_advice(name, accepted) or suggestion(name, accepted, "Remove it.")
    return InvalidArgumentError(f"{kind.__name__} {task_id!r} has no argument {name!r}. {fix}")


class _CallbackAttribute:
    """A task's callbacks for one event: as they were given in Airflow 2, and always a list in Airflow 3.

    The list is made when it is first read, because the dialect may not be known yet when the task is created.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, task: BaseOperator | None, owner: type | None = None) -> Any:
        if task is None:
            return self
        given = vars(task).get(self._name)
        if not isinstance(given, CallbackList) and not task._airflow_dialect.rules.legacy_context:
            given = vars(task)[self._name] = CallbackList(as_list(given or None))
        return given

    def __set__(self, task: BaseOperator, callbacks: Callbacks) -> None:
        vars(task)[self._name] = callbacks


def _has_callback(event: str) -> property:
    return property(lambda task: bool(task.callbacks_for(event)))


class BaseOperator(TaskNode, templates.Templated, LoggingMixin):
    """The base class of every task. Subclass it, pass `**kwargs` on to its constructor, and define `execute`."""

    ui_color = "#fff"
    ui_fgcolor = "#000"
    custom_operator_name: str | None = None
    operator_extra_links: Collection[Any] = ()
    shallow_copy_attrs: Sequence[str] = ()
    start_from_trigger = False
    start_trigger_args: StartTriggerArgs | None = None
    #: Whether other tasks are mapped over its result.
    is_map_input = False
    #: Whether its result is also the result of the DAG run.
    returns_dag_result = False
    #: For an ExternalTaskMarker: the DAG id and the task id of the task that depends on it.
    external_marker: tuple[str, str] | None = None
    #: For a SubDagOperator: the DAG that it runs.
    subdag: DAG | None = None
    inherits_from_empty_operator = False
    task_concurrency: int | None = None
    #: There are no tasks in other languages.
    is_stub = False
    supports_lineage = False
    #: Whether the templated fields are stored again after `execute`, which may have changed them.
    overwrite_rtif_after_execution = False

    on_execute_callback = _CallbackAttribute()
    on_success_callback = _CallbackAttribute()
    on_failure_callback = _CallbackAttribute()
    on_retry_callback = _CallbackAttribute()
    on_skipped_callback = _CallbackAttribute()
    has_on_execute_callback = _has_callback("execute")
    has_on_success_callback = _has_callback("success")
    has_on_failure_callback = _has_callback("failure")
    has_on_retry_callback = _has_callback("retry")
    has_on_skipped_callback = _has_callback("skipped")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Wrap an inherited constructor too, if it comes from a mixin that is not an operator.
        if not getattr(cls.__init__, "takes_defaults", False) or "__init__" in vars(cls):
            cls.__init__ = apply_default_args(cls.__init__)  # type: ignore[method-assign]
            if cls.__module__.startswith(_BUILT_IN_PACKAGE):
                # Airflow's class of the same name lists the arguments that ours leaves to its bases.
                bases = [base for base in cls.__mro__[1:] if base.__module__.startswith(_BUILT_IN_PACKAGE)]
                declare_arguments(cls.__init__, _constructor_parameters(bases))

    @apply_default_args
    def __init__(
        self,
        *,
        task_id: str,
        dag: DAG | None = None,
        task_group: TaskGroup | None = None,
        default_args: Mapping[str, Any] | None = None,
        params: Mapping[str, Any] | None = None,
        owner: str = NOTSET,
        start_date: datetime | None = None,
        end_date: datetime | None = None,
        trigger_rule: str = TriggerRule.ALL_SUCCESS,
        depends_on_past: bool = False,
        ignore_first_depends_on_past: bool = NOTSET,
        wait_for_past_depends_before_skipping: bool = False,
        wait_for_downstream: bool = False,
        retries: int | None = NOTSET,
        retry_delay: timedelta | float = NOTSET,
        retry_exponential_backoff: float = False,
        max_retry_delay: timedelta | float | None = None,
        retry_policy: strategies.RetryPolicy | None = None,
        execution_timeout: timedelta | None = NOTSET,
        sla: timedelta | None = None,
        pool: str | None = None,
        pool_slots: int = 1,
        priority_weight: int = 1,
        weight_rule: str | strategies.PriorityWeightStrategy = NOTSET,
        max_active_tis_per_dag: int | None = None,
        max_active_tis_per_dagrun: int | None = None,
        task_concurrency: int | None = None,
        queue: str = NOTSET,
        executor: str | None = None,
        executor_config: Mapping[str, Any] | None = None,
        resources: Mapping[str, Any] | None = None,
        run_as_user: str | None = None,
        on_execute_callback: Callbacks = None,
        on_success_callback: Callbacks = None,
        on_failure_callback: Callbacks = None,
        on_retry_callback: Callbacks = None,
        on_skipped_callback: Callbacks = None,
        pre_execute: Callback | None = None,
        post_execute: Callable[[Any, Any], object] | None = None,
        email: str | Iterable[str] | None = None,
        email_on_retry: bool = NOTSET,
        email_on_failure: bool = NOTSET,
        do_xcom_push: bool = True,
        multiple_outputs: bool = False,
        inlets: Any = None,
        outlets: Any = None,
        render_template_as_native_obj: bool | None = None,
        map_index_template: str | None = None,
        task_display_name: str | None = None,
        doc: str | None = None,
        doc_md: str | None = None,
        doc_json: str | None = None,
        doc_yaml: str | None = None,
        doc_rst: str | None = None,
        logger_name: str | None = None,
        allow_nested_operators: bool = True,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise unknown_argument_error(type(self), task_id, next(iter(unknown)))
        super().__init__()
        group = task_group or current_group(dag)
        self.task_id = group.child_id(task_id) if group and isinstance(task_id, str) else task_id
        if problem := id_problem(self.task_id):
            raise InvalidArgumentError(f"The task id {str(self.task_id)[:300]!r} {problem}.")
        settings = runtime.settings()
        core, mail = settings.core, settings.email
        zone = group.dag.timezone if group else None

        self.upstream_task_ids, self.downstream_task_ids = set(), set()
        self.default_args = default_args or {}
        self._own_params = params
        self._params: ParamsDict | None = None
        self.owner = settings.operators.default_owner if owner is NOTSET else owner
        self.start_date = dates.coerce_datetime(start_date, zone)
        self.end_date = dates.coerce_datetime(end_date, zone)
        self.trigger_rule = _parse_enum(self.task_id, "trigger_rule", TriggerRule, trigger_rule)
        self.depends_on_past = depends_on_past or wait_for_downstream
        self._ignore_first_depends_on_past = ignore_first_depends_on_past
        self.wait_for_past_depends_before_skipping = wait_for_past_depends_before_skipping
        self.wait_for_downstream = wait_for_downstream

        retries = core.default_task_retries if retries is NOTSET else retries
        self.retries = _parse_int(self.task_id, "retries", retries or 0)
        retry_delay = core.default_task_retry_delay if retry_delay is NOTSET else retry_delay
        self.retry_delay = dates.to_timedelta(retry_delay, "retry_delay")
        self.retry_exponential_backoff = retry_exponential_backoff
        self.max_retry_delay = dates.to_timedelta(max_retry_delay, "max_retry_delay") if max_retry_delay else None
        if isinstance(execution_timeout, int | float) and execution_timeout:
            raise InvalidArgumentError(f"Task {self.task_id!r} has a number for execution_timeout. Use a timedelta.")
        timeout = core.default_task_execution_timeout if execution_timeout is NOTSET else execution_timeout
        self.execution_timeout = dates.to_timedelta(timeout, "execution_timeout") if timeout else None
        self.retry_policy = retry_policy
        self.sla = sla

        self.pool = pool or DEFAULT_POOL
        self.pool_slots = _parse_int(self.task_id, "pool_slots", pool_slots, least=1)
        self.priority_weight = _parse_int(self.task_id, "priority_weight", priority_weight)
        weight_rule = core.default_task_weight_rule if weight_rule is NOTSET else weight_rule
        if not strategies.is_custom_weight_rule(weight_rule):
            weight_rule = _parse_enum(self.task_id, "weight_rule", WeightRule, weight_rule)
        self.weight_rule: Any = weight_rule
        self.max_active_tis_per_dag = task_concurrency if max_active_tis_per_dag is None else max_active_tis_per_dag
        self.max_active_tis_per_dagrun = max_active_tis_per_dagrun
        self.queue = settings.operators.default_queue if queue is NOTSET else queue
        self.executor = executor
        self.executor_config = executor_config or {}
        self.resources = resources
        self.run_as_user = run_as_user

        attributes = self.__dict__  # Faster than going through `_CallbackAttribute`.
        attributes["on_execute_callback"] = on_execute_callback
        attributes["on_success_callback"] = on_success_callback
        attributes["on_failure_callback"] = on_failure_callback
        attributes["on_retry_callback"] = on_retry_callback
        attributes["on_skipped_callback"] = on_skipped_callback
        self._pre_execute_hook = pre_execute
        self._post_execute_hook = post_execute
        self.email = email
        self.email_on_retry = mail.default_email_on_retry if email_on_retry is NOTSET else email_on_retry
        self.email_on_failure = mail.default_email_on_failure if email_on_failure is NOTSET else email_on_failure

        self.do_xcom_push = do_xcom_push
        self.multiple_outputs = multiple_outputs
        self.inlets = as_list(inlets)
        self.outlets = as_list(outlets)
        self.render_template_as_native_obj = render_template_as_native_obj
        self.map_index_template = map_index_template
        self._task_display_name = task_display_name
        self.doc, self.doc_md, self.doc_json, self.doc_yaml, self.doc_rst = doc, doc_md, doc_json, doc_yaml, doc_rst
        self._logger_name = logger_name
        self.allow_nested_operators = allow_nested_operators

        if task_concurrency is not None and "task_concurrency" not in self.default_args:
            parse_context.record_airflow2_usage("task_concurrency=", "Write max_active_tis_per_dag=")
        if trigger_rule in ("dummy", "none_failed_or_skipped"):
            parse_context.record_airflow2_usage(f"trigger_rule={trigger_rule!r}", f"Write {self.trigger_rule.value!r}")
        if group:
            group.dag.add_task(self, group)

    def execute(self, context: Context) -> Any:
        """Do the task's work. What it returns becomes its XCom."""
        raise NotImplementedError(f"{type(self).__name__} must define execute(self, context).")

    def pre_execute(self, context: Context) -> Any:
        return self._pre_execute_hook(context) if self._pre_execute_hook else None

    def post_execute(self, context: Context, result: Any = None) -> Any:
        return self._post_execute_hook(context, result) if self._post_execute_hook else None

    def on_kill(self) -> None:
        """Stop whatever the task started elsewhere. Called when the task times out or is stopped."""

    def defer(
        self,
        *,
        trigger: BaseTrigger,
        method_name: str,
        kwargs: dict[str, Any] | None = None,
        timeout: timedelta | float | None = None,
    ) -> NoReturn:
        """End the process. A new one calls `method_name(context, event=..., **kwargs)` when the trigger fires."""
        raise TaskDeferred(trigger=trigger, method_name=method_name, kwargs=kwargs, timeout=timeout)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        """Continue a deferred task in `next_method`, or raise if its trigger failed or timed out."""
        if next_method != DEFERRAL_FAILED:
            return getattr(self, next_method)(context, **next_kwargs or {})
        if error := (next_kwargs or {}).get("error"):
            raise TaskDeferralError(f"Its trigger failed: {error}")
        kind = TaskDeferralTimeout if parse_context.dialect().rules.has_deferral_timeout_error else TaskDeferralError
        raise kind("Its trigger did not fire within the deferral's timeout or the task's execution_timeout.")

    @classmethod
    def partial(cls, **kwargs: Any) -> OperatorPartial:
        """Start a mapped task with the arguments that all its instances share. `.expand(...)` gives the others."""
        from windward.sdk.definitions.mapping import OperatorPartial  # Avoids an import cycle.

        return OperatorPartial(cls, kwargs)

    def unmap(self, resolve: Any) -> BaseOperator:
        """Return the operator for one instance of a mapped task. A task that is not mapped returns itself."""
        return self

    def has_callback_for(self, event: str) -> bool:
        """Return whether the task has a callback or an email alert for an event, such as "failure"."""
        emails = self.email and getattr(self, f"email_on_{event}", False)
        return bool(self.callbacks_for(event) or emails)

    def callbacks_for(self, event: str) -> list[Callback]:
        """Return the task's callbacks for an event, whatever its dialect."""
        return as_list(vars(self).get(f"on_{event}_callback") or None)

    @property
    def _airflow_dialect(self) -> Dialect:
        return self._dag.dialect if self._dag else parse_context.dialect(self.defined_at.path)

    @property
    def ignore_first_depends_on_past(self) -> bool:
        given = self._ignore_first_depends_on_past
        return self._airflow_dialect.rules.ignore_first_depends_on_past if given is NOTSET else given

    @ignore_first_depends_on_past.setter
    def ignore_first_depends_on_past(self, ignore: bool) -> None:
        self._ignore_first_depends_on_past = ignore

    @functools.cached_property
    def logger_name(self) -> str | None:
        return self._logger_name

    @property
    def has_retry_policy(self) -> bool:
        return self.retry_policy is not None

    @property
    def inherits_from_skipmixin(self) -> bool:
        """Whether it is an operator that may skip downstream tasks. Sensors do not count."""
        return hasattr(self.operator_class, "skip_all_except") and not hasattr(self.operator_class, "poke")

    @property
    def params(self) -> ParamsDict:
        """The DAG's params, overridden by the task's own."""
        if self._params is None:
            self._params = ParamsDict(self._dag.params if self._dag else None)
            self._params.update(self._own_params or {})
            self._params.update(self.default_args.get("params") or {})
        return self._params

    @params.setter
    def params(self, params: Mapping[str, Any] | None) -> None:
        self._own_params, self._params = params, None

    @property
    def output(self) -> XComArg:
        """An XComArg for the task's return value."""
        return PlainXComArg(self)

    @property
    def task_type(self) -> str:
        return self.operator_class.__name__

    @property
    def operator_class(self) -> type[BaseOperator]:
        """The operator's class. For a mapped task, that is the class of its instances."""
        return type(self)

    @property
    def operator_name(self) -> str:
        return self.custom_operator_name or self.task_type

    @property
    def task_display_name(self) -> str:
        return self._task_display_name or self.task_id

    @property
    def is_noop(self) -> bool:
        """Whether the task does nothing, so that the scheduler can mark it a success without starting a process."""
        return False

    @property
    def priority_weight_total(self) -> int:
        if self.weight_rule == WeightRule.ABSOLUTE or strategies.is_custom_weight_rule(self.weight_rule):
            return self.priority_weight
        relatives: list[BaseOperator] = self.get_flat_relatives(upstream=self.weight_rule == WeightRule.UPSTREAM)
        return self.priority_weight + sum(task.priority_weight for task in relatives)

    @property
    def is_poke_sensor(self) -> bool:
        """Whether it is a sensor that keeps its process between pokes."""
        return False

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(getattr(self, "aexecute", None) or getattr(self, "python_callable", None))

    def get_task_instances(
        self, start_date: datetime | None = None, end_date: datetime | None = None, session: Any = None
    ) -> list[TaskInstance]:
        """Return this task's instances in the runs with a logical date in the range, oldest first."""
        found = history.find_tasks(history.runs_query(self.dag_id, start=start_date, end=end_date), self.task_id)
        return [TaskInstance(info, DagRun(run, self._dag), self) for run, info in found]

    @property
    def operator_extra_link_dict(self) -> dict[str, Any]:
        """The task's own links and those that plugins give its class, by name."""
        return {link.name: link for link in (*self.operator_extra_links, *plugins.links_for_class(self.operator_class))}

    @property
    def global_operator_extra_link_dict(self) -> dict[str, Any]:
        return {link.name: link for link in plugins.global_links()}

    @property
    def extra_links(self) -> list[str]:
        return sorted(self.global_operator_extra_link_dict | self.operator_extra_link_dict)

    def get_extra_links(self, ti: TaskInstance, link_name: str) -> str | None:
        """Return the URL of the link with this name, or None if the task has no such link."""
        link = (self.global_operator_extra_link_dict | self.operator_extra_link_dict).get(link_name)
        return link.get_link(self, ti_key=ti.key) if link else None

    def add_inlets(self, inlets: Iterable[Any]) -> None:
        self.inlets += inlets

    def add_outlets(self, outlets: Iterable[Any]) -> None:
        self.outlets += outlets

    def get_inlet_defs(self) -> list[Any]:
        return self.inlets

    def get_outlet_defs(self) -> list[Any]:
        return self.outlets

    @staticmethod
    def xcom_push(context: Context, key: str, value: Any, execution_date: datetime | None = None) -> None:
        context["ti"].xcom_push(key, value)

    @staticmethod
    def xcom_pull(
        context: Context,
        task_ids: str | list[str] | None = None,
        dag_id: str | None = None,
        key: str = RETURN_KEY,
        include_prior_dates: bool = False,
        session: Any = None,
    ) -> Any:
        return context["ti"].xcom_pull(task_ids, dag_id, key, include_prior_dates)

    def get_template_env(self, dag: DAG | None = None) -> jinja2.Environment:
        dag, native = dag or self._dag, self.render_template_as_native_obj
        return super().get_template_env(dag) if native is None else templates.create_environment(dag, native=native)

    def prepare_for_execution(self) -> Self:
        """Return a copy for one attempt, so that rendering and added outlets do not change the DAG's own task."""

        def copy_entities(items: list[Any]) -> list[Any]:
            return [copy.deepcopy(item) if isinstance(item, LineageEntity) else item for item in items]

        task = copy.copy(self)
        task.inlets = copy_entities(resolve_inlets(self))
        task.outlets = copy_entities(self.outlets)
        return task

    def render_template_fields(self, context: Context, jinja_env: jinja2.Environment | None = None) -> None:
        super().render_template_fields(context, jinja_env)
        if entities := [item for item in (*self.inlets, *self.outlets) if isinstance(item, LineageEntity)]:
            self.render_template(entities, context, jinja_env)

    def set_xcomargs_dependencies(self) -> None:
        """Set upstream each task whose XComArg is in a templated field."""
        for name in templates.field_names(self.template_fields):
            value = getattr(self, name, None)
            if not templates.is_plain_data(value):
                for argument in templates.find(XComArg, value):
                    self.set_upstream(argument)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        own = memo[id(self)] = object.__new__(type(self))
        for name, value in vars(self).items():
            vars(own)[name] = copy.copy(value) if name in self.shallow_copy_attrs else copy.deepcopy(value, memo)
        return own

    def __repr__(self) -> str:
        return f"<Task({self.task_type}): {getattr(self, 'task_id', '?')}>"

    def _after_constructors(self) -> None:
        """Run after the outermost constructor, when all the templated fields have been set."""
        if "upstream_task_ids" not in self.__dict__:
            raise InvalidArgumentError(f"{self.task_type}.__init__ must call super().__init__(**kwargs).")
        if not parse_context.detached.get():
            self.set_xcomargs_dependencies()


class BaseAsyncOperator(BaseOperator):
    """The base of operators that run a coroutine. Subclass it and define `async def aexecute`."""

    async def aexecute(self, context: Context) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define `async def aexecute(self, context)`.")

    def execute(self, context: Context) -> Any:
        return asyncio.run(self.aexecute(context))


class BaseOperatorLink:
    """The base of links from a task to an external page, such as the job that it started."""

    name: str
    operators: Sequence[type] = ()

    @property
    def xcom_key(self) -> str:
        return f"_link_{type(self).__name__}"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        raise NotImplementedError(f"{type(self).__name__} must define get_link(self, operator, *, ti_key).")


def _missing_arguments_error(cls: type, missing: frozenset[str], given: Mapping[str, Any]) -> InvalidArgumentError:
    for name in given:
        if successor_of(name, missing) and name not in argument_names(cls):
            return unknown_argument_error(cls, given.get("task_id"), name)
    subject = f"{cls.__name__} {given['task_id']!r}" if "task_id" in given else cls.__name__
    hint = next((f" Is {name!r} a typo?" for name in given if suggestion(name, missing)), "")
    return InvalidArgumentError(f"{subject} needs {' and '.join(sorted(missing))}.{hint}")


def _parse_enum(task_id: str, name: str, kind: type[E], value: Any) -> E:
    try:
        return value if type(value) is kind else kind(value)
    except ValueError:
        fix = suggestion(str(value).lower(), kind, f"Use one of: {', '.join(kind)}.")
        raise InvalidArgumentError(f"Task {task_id!r} has the unknown {name} {value!r}. {fix}") from None


def _parse_int(task_id: str, name: str, value: Any, least: int | None = None) -> int:
    try:
        number = int(value)
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"Task {task_id!r} has {name}={value!r}. Use a whole number.") from None
    if least is not None and number < least:
        raise InvalidArgumentError(f"Task {task_id!r} has {name}={value!r}. Use {least} or more.")
    return number
