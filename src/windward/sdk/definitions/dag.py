"""The DAG class: its arguments and its tasks."""

from __future__ import annotations

import functools
import graphlib
import inspect
import itertools
import os
import pkgutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

import jinja2

from windward.model.errors import suggestion
from windward.model.ids import id_problem
from windward.sdk import dates, parse_context, runtime
from windward.sdk.arguments import declare_arguments, iterable_to_list
from windward.sdk.assets import Asset
from windward.sdk.definitions.containers import TagList, TagSet
from windward.sdk.definitions.dag_history import HistoryMixin
from windward.sdk.definitions.dag_schedule import ScheduleMixin
from windward.sdk.definitions.edges import SetupTeardownScope, open_scopes
from windward.sdk.definitions.params import DagParam, ParamsDict
from windward.sdk.definitions.task_group import IdRegistry, TaskGroup, stable_topological_order
from windward.sdk.definitions.xcom_arg import PlainXComArg, XComArg
from windward.sdk.exceptions import (
    AirflowDagCycleException,
    AirflowException,
    InvalidArgumentError,
    NodeNotFound,
    TaskNotFound,
)
from windward.sdk.execution import templates
from windward.sdk.execution.dag_run import DagRun
from windward.sdk.execution.xcoms import RETURN_KEY
from windward.sdk.logs import LoggingMixin
from windward.sdk.parse_context import NOTSET, InvalidDagError, SourceLine

if TYPE_CHECKING:
    from windward.sdk.definitions.callbacks import DeadlineAlert
    from windward.sdk.definitions.operator import BaseOperator, Callbacks

MAX_TAG_LENGTH = 100

#: Arguments that Airflow 3 removed, and what it has instead.
REMOVED_ARGUMENTS = {
    "schedule_interval": "schedule",
    "timetable": "schedule",
    "concurrency": "max_active_tasks",
    "fail_stop": "fail_fast",
    "default_view": None,
    "orientation": None,
    "full_filepath": None,
}


class CycleError(InvalidDagError, AirflowDagCycleException):
    """The dependencies of a DAG's tasks form a cycle."""


class DAG(ScheduleMixin, HistoryMixin, LoggingMixin):
    """A workflow: tasks, their dependencies and a schedule. Omitted arguments get the dialect's defaults."""

    policies_applied = False
    #: Always false. Airflow sets it on the result of `partial_subset`, which is not supported.
    partial = False
    #: There are no DAG bundles.
    bundle_name: str | None = None
    allow_future_exec_dates = False
    #: For a SubDAG: the task that runs it and, as in Airflow, the outermost DAG around it.
    parent_task: BaseOperator | None = None
    parent_dag: DAG | None = None
    is_subdag = False
    #: The error from a cluster policy, and the line that it is about.
    policy_violation: tuple[str, SourceLine] | None = None

    def __init__(
        self,
        dag_id: str,
        description: str | None = None,
        schedule: Any = NOTSET,
        *,
        start_date: datetime | None = None,
        end_date: datetime | None = None,
        catchup: bool = NOTSET,
        default_args: Mapping[str, Any] | None = None,
        params: Mapping[str, Any] | None = None,
        max_active_runs: int = NOTSET,
        max_active_tasks: int = NOTSET,
        max_consecutive_failed_dag_runs: int = NOTSET,
        dagrun_timeout: timedelta | None = None,
        fail_fast: bool = False,
        allowed_run_types: Collection[str] | None = None,
        is_paused_upon_creation: bool | None = None,
        on_success_callback: Callbacks = None,
        on_failure_callback: Callbacks = None,
        sla_miss_callback: Any = None,
        deadline: DeadlineAlert | Sequence[DeadlineAlert] | None = None,
        template_searchpath: str | os.PathLike[str] | Iterable[str] | None = None,
        template_undefined: type[jinja2.Undefined] = jinja2.StrictUndefined,
        user_defined_macros: Mapping[str, Any] | None = None,
        user_defined_filters: Mapping[str, Any] | None = None,
        jinja_environment_kwargs: Mapping[str, Any] | None = None,
        render_template_as_native_obj: bool = False,
        dag_display_name: str | None = None,
        doc_md: str | None = None,
        tags: Collection[str] | None = None,
        owner_links: Mapping[str, str] | None = None,
        access_control: Mapping[str, Any] | None = None,
        auto_register: bool = True,
        disable_bundle_versioning: bool = False,
        rerun_with_latest_version: bool | None = None,
        **legacy: Any,
    ) -> None:
        if problem := id_problem(dag_id):
            raise InvalidArgumentError(f"The DAG id {str(dag_id)[:300]!r} {problem}.")
        self.dag_id = dag_id
        self.defined_at = parse_context.calling_line()
        #: The file that was being imported when the DAG was created.
        self.importing_file = parse_context.importing_file()
        parse = parse_context.current_parse()
        self.fileloc = parse.path if parse else self.defined_at.path
        self._check_airflow2_arguments(legacy, schedule)
        core = runtime.settings().core

        self.default_args = dict(default_args or {})
        self.params = ParamsDict({**self.default_args.pop("params", {})})
        self.params.update(params or {})
        schedule = legacy.get("timetable") or legacy.get("schedule_interval", schedule)
        self._set_timing(schedule, start_date, end_date, catchup, self.default_args)

        self.max_active_runs = _or_default(max_active_runs, core.max_active_runs_per_dag)
        # If the dialect is not known yet, serialization makes this check.
        if parse and (parse.dialect_sign or parse.target):
            self.check_timing(self.max_active_runs, has_start=bool(start_date or self.default_args.get("start_date")))
        #: None if the DAG uses the default from the settings.
        self.own_max_active_tasks = legacy.get("concurrency") or _or_default(max_active_tasks, None)
        self.max_consecutive_failed_dag_runs = _or_default(
            max_consecutive_failed_dag_runs, core.max_consecutive_failed_dag_runs_per_dag
        )
        self.dagrun_timeout = dates.to_timedelta(dagrun_timeout, "dagrun_timeout") if dagrun_timeout else None
        self.fail_fast = self.fail_stop = legacy.get("fail_stop", fail_fast)
        self.allowed_run_types = allowed_run_types
        self.is_paused_upon_creation = is_paused_upon_creation
        self.on_success_callback = on_success_callback
        self.on_failure_callback = on_failure_callback
        self.sla_miss_callback = sla_miss_callback
        self.deadline: list[DeadlineAlert] = iterable_to_list(deadline)

        one_folder = isinstance(template_searchpath, str | os.PathLike)
        self.template_searchpath: Any = [template_searchpath] if one_folder else template_searchpath
        self.template_undefined = template_undefined
        self.user_defined_macros = user_defined_macros
        self.user_defined_filters = user_defined_filters
        self.jinja_environment_kwargs = jinja_environment_kwargs
        self.render_template_as_native_obj = render_template_as_native_obj

        self.description = description
        self.dag_display_name = dag_display_name or dag_id
        self.doc_md = doc_md
        self._given_tags = [tags] if isinstance(tags, str) else list(tags or ())
        if any(len(str(tag)) > MAX_TAG_LENGTH for tag in self._given_tags):
            raise InvalidArgumentError(f"DAG {dag_id!r} has a tag of over {MAX_TAG_LENGTH} characters. Shorten it.")
        self.owner_links = owner_links or {}
        self.access_control = access_control
        self.auto_register = auto_register
        self.default_view = legacy.get("default_view", "grid")
        self.orientation = legacy.get("orientation", "LR")
        self.disable_bundle_versioning = disable_bundle_versioning
        self.rerun_with_latest_version = rerun_with_latest_version

        #: The SubDAGs that its own tasks run.
        self.child_dags: list[DAG] = []
        self.names = IdRegistry()
        self.task_dict: dict[str, BaseOperator] = {}
        self.task_group_dict: dict[str, TaskGroup] = {}
        self.task_group = TaskGroup(None, dag=self)
        #: The `with` blocks of its setups and teardowns.
        self.scopes: list[SetupTeardownScope] = []
        self.edge_labels: dict[tuple[str, str], str] = {}
        #: The line that added each edge, in order, so that an error can point at the one that closes a cycle.
        self.edge_lines: dict[tuple[str, str], SourceLine] = {}

    def __enter__(self) -> Self:
        parse_context.open_groups.append(self.task_group)
        return self

    def __exit__(self, *_: object) -> None:
        parse_context.open_groups.pop()
        parse = parse_context.current_parse()
        if parse and self.auto_register:
            parse.dags.append(self)

    def __repr__(self) -> str:
        return f"<DAG: {self.dag_id}>"

    def __lt__(self, other: DAG) -> bool:
        return self.dag_id < other.dag_id

    def __getitem__(self, node_id: str) -> Any:
        """Return the task or the task group with this full id."""
        found = self.task_dict.get(node_id) or self.task_group_dict.get(node_id)
        if found is None:
            fix = suggestion(str(node_id), [*self.task_dict, *self.task_group_dict])
            raise NodeNotFound(f"DAG {self.dag_id!r} has no task or task group {node_id!r}. {fix}".strip())
        return found

    def __contains__(self, node_id: str) -> bool:
        return node_id in self.task_dict or node_id in self.task_group_dict

    #: Otherwise Python would iterate by calling `__getitem__` with numbers.
    __iter__ = None

    @cached_property
    def last_loaded(self) -> datetime:
        """When this was first asked for. If every DAG read the clock, no file could be preloaded."""
        return dates.utcnow()

    @cached_property
    def tags(self) -> Any:
        """A set in Airflow 3, and a list in Airflow 2."""
        return (TagList if self.dialect.rules.legacy_context else TagSet)(self._given_tags)

    def add_task(self, task: BaseOperator, group: TaskGroup | None = None) -> None:
        """Add a task to the DAG, in `group` if one is given."""
        other = task.get_dag()
        if other is self:
            return
        if other:
            raise AirflowException(
                f"Task {task.task_id!r} is in DAG {other.dag_id!r}, so it cannot join {self.dag_id!r}. "
                "Link two DAGs with an asset, a TriggerDagRunOperator or an ExternalTaskSensor."
            )
        self.names.register(task.task_id, task.defined_at.line)
        task._dag, task.task_group = self, group or task.task_group or self.task_group
        self.task_dict[task.task_id] = task.task_group.children[task.task_id] = task
        if open_scopes.scopes:
            open_scopes.record_task(task, is_work=task.joins_scopes)
        task.start_date = _tighter_date(task.start_date, self.start_date, max)
        task.end_date = _tighter_date(task.end_date, self.end_date, min)

    def add_tasks(self, tasks: Iterable[BaseOperator]) -> None:
        for task in tasks:
            self.add_task(task)

    def add_result(self, xcom_arg: XComArg) -> XComArg:
        """Make a task's return value the result of the DAG run too."""
        if not isinstance(xcom_arg, PlainXComArg) or xcom_arg.key != RETURN_KEY:
            raise ValueError(f"{xcom_arg!r} cannot be a DAG's result. Give it the whole result of one task.")
        if xcom_arg.operator.enclosing_loop:
            raise ValueError(f"{xcom_arg!r} has a value for each iteration. Give it a task after the loop.")
        xcom_arg.operator.returns_dag_result = True
        return xcom_arg

    def record_edge(self, upstream: str, downstream: str, label: str | None) -> None:
        """Record the label of a new edge, and the line that added it."""
        if not parse_context.is_parsing_for_task():
            self.edge_lines.setdefault((upstream, downstream), parse_context.calling_line())
        if label:
            self.edge_labels[upstream, downstream] = label

    def set_dependency(self, upstream_task_id: str, downstream_task_id: str) -> None:
        self.get_task(upstream_task_id).set_downstream(self.get_task(downstream_task_id))

    def get_edge_info(self, upstream_task_id: str, downstream_task_id: str) -> dict[str, str]:
        label = self.edge_labels.get((upstream_task_id, downstream_task_id))
        return {"label": label} if label else {}

    def set_edge_info(self, upstream_task_id: str, downstream_task_id: str, info: Mapping[str, str | None]) -> None:
        if label := info.get("label"):
            self.edge_labels[upstream_task_id, downstream_task_id] = label
        else:
            self.edge_labels.pop((upstream_task_id, downstream_task_id), None)

    @property
    def edge_info(self) -> dict[str, dict[str, dict[str, str]]]:
        """The label of each edge that has one, by upstream id and then by downstream id."""
        found: dict[str, dict[str, dict[str, str]]] = {}
        for (upstream, downstream), label in self.edge_labels.items():
            found.setdefault(upstream, {})[downstream] = {"label": label}
        return found

    def get_task(self, task_id: str, include_subdags: bool = False) -> BaseOperator:
        if include_subdags and task_id not in self.task_dict:
            for subdag in self.subdags:
                if task_id in subdag.task_dict:
                    return subdag.task_dict[task_id]
        if task_id not in self.task_dict:
            fix = suggestion(task_id, self.task_dict)
            raise TaskNotFound(f"DAG {self.dag_id!r} has no task {task_id!r}. {fix}".strip())
        return self.task_dict[task_id]

    def has_task(self, task_id: str) -> bool:
        return task_id in self.task_dict

    def has_task_group(self, task_group_id: str) -> bool:
        return task_group_id in self.task_group_dict

    @property
    def tasks(self) -> list[BaseOperator]:
        return list(self.task_dict.values())

    @property
    def task_ids(self) -> list[str]:
        return list(self.task_dict)

    @property
    def task_count(self) -> int:
        return len(self.task_dict)

    @property
    def roots(self) -> list[BaseOperator]:
        return [task for task in self.tasks if not task.upstream_task_ids]

    @property
    def leaves(self) -> list[BaseOperator]:
        return [task for task in self.tasks if not task.downstream_task_ids]

    def topological_sort(self) -> tuple[BaseOperator, ...]:
        """Return the tasks, each after its upstream tasks and otherwise in the order of the file. Raises CycleError."""
        tasks = self.tasks
        position = {task.task_id: index for index, task in enumerate(tasks)}
        before = [[position[task_id] for task_id in sorted(task.upstream_task_ids)] for task in tasks]
        try:
            return tuple(tasks[index] for index in stable_topological_order(before))
        except graphlib.CycleError as error:
            raise self._cycle_error([tasks[index].task_id for index in error.args[1]]) from None

    check_cycle = topological_sort

    def validate(self) -> None:
        """Raise the error that parsing the DAG would report, if any."""
        pkgutil.resolve_name("windward.sdk.serialization:serialize_dag")(self)  # By name, as it imports this module.

    validate_setup_teardown = validate_schedule_and_params = validate_executor_field = validate

    def iter_invalid_owner_links(self) -> Iterator[tuple[str, str]]:
        """Yield each owner whose link is neither a whole URL nor an email address, with the link."""
        for owner, link in self.owner_links.items():
            url = urlsplit(link)
            if not (url.path if url.scheme == "mailto" else url.scheme and url.netloc):
                yield owner, link

    def get_tree_view(self) -> str:
        """Return the tasks as indented text, with each task's downstream tasks below it."""
        lines = []
        stack = [(task, 0) for task in sorted(self.roots, key=lambda task: task.task_id, reverse=True)]
        while stack:
            task, depth = stack.pop()
            lines.append(f"{'    ' * depth}{task!r}\n")
            stack += [(child, depth + 1) for child in reversed(task.downstream_list)]
        return "".join(lines)

    def tree_view(self) -> None:
        print(self.get_tree_view(), end="")

    def get_default_view(self) -> str:
        return str(self.default_view)

    @property
    def has_on_success_callback(self) -> bool:
        return bool(self.on_success_callback)

    @property
    def has_on_failure_callback(self) -> bool:
        return bool(self.on_failure_callback)

    @property
    def safe_dag_id(self) -> str:
        return self.dag_id.replace(".", "__dot__")

    @property
    def owner(self) -> str:
        return ", ".join(sorted({task.owner for task in self.tasks}))

    @property
    def max_active_tasks(self) -> int:
        return int(_or_default(self.own_max_active_tasks, runtime.settings().core.max_active_tasks_per_dag))

    @max_active_tasks.setter
    def max_active_tasks(self, limit: int) -> None:
        self.own_max_active_tasks = limit

    concurrency = max_active_tasks

    @property
    def subdags(self) -> list[DAG]:
        """The DAG's SubDAGs at any depth, with each parent before its children."""
        return [dag for child in self.child_dags for dag in (child, *child.subdags)]

    @property
    def teardowns(self) -> list[BaseOperator]:
        return [task for task in self.tasks if task.is_teardown]

    @property
    def tasks_upstream_of_teardowns(self) -> list[BaseOperator]:
        return [task for teardown in self.teardowns for task in teardown.upstream_list if not task.is_teardown]

    @property
    def all_assets(self) -> list[Asset]:
        """The assets in the schedule, and in the inlets and outlets of the tasks."""
        used = (item for task in self.tasks for item in (*task.inlets, *task.outlets))
        return [*self.schedule_assets, *(item for item in used if isinstance(item, Asset))]

    @property
    def folder(self) -> str:
        return os.path.dirname(self.fileloc)

    @property
    def relative_fileloc(self) -> str:
        return self.fileloc.removeprefix(f"{runtime.settings().dags_folder}{os.sep}")

    filepath = relative_fileloc

    @property
    def full_filepath(self) -> str:
        return self.fileloc

    @property
    def task(self) -> Any:
        """The `@task` decorator for this DAG: `@dag.task` is `@task(dag=dag)`."""
        return functools.partial(pkgutil.resolve_name("windward:task"), dag=self)

    def param(self, name: str, default: Any = NOTSET) -> DagParam:
        """Declare a param, and return a placeholder that a task resolves to the run's value of it."""
        return DagParam(self, name, default)

    def get_template_env(self, *, force_sandboxed: bool = False) -> jinja2.Environment:
        return templates.create_environment(self, native=self.render_template_as_native_obj and not force_sandboxed)

    def resolve_template_files(self) -> None:
        """In every task, replace each name of a template file with the file's text."""
        for task in self.tasks:
            task.resolve_template_files()

    def test(
        self,
        execution_date: datetime | None = None,
        run_conf: Mapping[str, Any] | None = None,
        conn_file_path: str | None = None,
        variable_file_path: str | None = None,
        use_executor: bool = False,
        mark_success_pattern: Any = None,
        *,
        logical_date: datetime | None = None,
        run_after: datetime | None = None,
        session: Any = None,
    ) -> DagRun:
        """Run the DAG once in this process, without a server, and without writing to the home's database."""
        run: DagRun = runtime.current().test(
            self,
            logical_date=dates.to_stdlib_utc(logical_date or execution_date or run_after),
            conf=run_conf,
            connections_file=conn_file_path,
            variables_file=variable_file_path,
            mark_success=mark_success_pattern,
        )
        return run

    def cli(self) -> None:
        """Run the command line on this DAG, for `python the_file.py dags test` and `python the_file.py tasks list`."""
        pkgutil.resolve_name("windward.cli:main_for")(self.dag_id, self.fileloc)

    def _check_airflow2_arguments(self, arguments: Mapping[str, Any], schedule: Any) -> None:
        for name in arguments:
            if name not in REMOVED_ARGUMENTS:
                known = {*inspect.signature(DAG).parameters} - {*REMOVED_ARGUMENTS} | {"schedule_interval"}
                fix = suggestion(name, known, "If it is meant for the tasks, move it into default_args.")
                raise InvalidArgumentError(f"DAG {self.dag_id!r} has no argument {name!r}. {fix}")
            instead = REMOVED_ARGUMENTS[name]
            parse_context.record_airflow2_usage(f"{name}=", f"Write {instead}=" if instead else f"Remove {name}=")
        given = [schedule is not NOTSET, "schedule_interval" in arguments, bool(arguments.get("timetable"))]
        if given.count(True) > 1:
            raise InvalidArgumentError(f"DAG {self.dag_id!r} is given its schedule twice. Keep only schedule=.")

    def _cycle_error(self, cycle: list[str]) -> CycleError:
        edges = set(itertools.pairwise(cycle))
        lines = [line for edge, line in self.edge_lines.items() if edge in edges] or [self.defined_at]
        shown = " >> ".join(cycle if len(cycle) < 12 else [*cycle[:5], "...", *cycle[-5:]])
        return CycleError(f"DAG {self.dag_id!r} has a cycle: {shown}. Remove one of these edges.", lines[-1])


declare_arguments(
    DAG.__init__,
    [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=NOTSET) for name in REMOVED_ARGUMENTS],
)


def check_cycle(dag: DAG) -> None:
    """Raise AirflowDagCycleException if the DAG has a cycle."""
    dag.topological_sort()


def _or_default(value: Any, default: Any) -> Any:
    return default if value is NOTSET or value is None else value


def _tighter_date(task_date: Any, dag_date: Any, tighter: Callable[[Any, Any], Any]) -> Any:
    """Return the later start date (`max`) or the earlier end date (`min`) of a task and its DAG."""
    if task_date is None or task_date is dag_date:
        return dag_date
    return task_date if dag_date is None else tighter(task_date, dag_date)
