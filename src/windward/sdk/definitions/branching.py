"""Branching and skipping: how a task skips the tasks downstream of it."""

from collections.abc import Iterable
from typing import Any

from windward.model.errors import suggestion
from windward.model.spec import FOLLOWED, SKIP_KEY, SKIPPED
from windward.sdk.arguments import iterable_to_list
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.exceptions import AirflowException
from windward.sdk.execution.context import Context, get_current_context
from windward.sdk.execution.task_instance import TaskInstance
from windward.sdk.logs import LoggingMixin


class SkipMixin(LoggingMixin):
    """Lets a running task skip downstream tasks."""

    def skip(self, *args: Any, tasks: Iterable[BaseOperator] | None = None, **_: Any) -> None:
        """Skip `tasks`. Airflow 2 passes a run and a date before them, and Airflow 3 the task instance."""
        if tasks is None:
            tasks = next(argument for argument in args if isinstance(argument, Iterable))
        if task_ids := sorted(task.task_id for task in tasks):
            _record_skips(self, get_current_context()["ti"], task_ids, {SKIPPED: task_ids})

    def skip_downstream(self, *, everything: bool) -> None:
        """Skip the running task's direct children, or `everything` downstream of it. Teardowns still run."""
        task = get_current_context()["ti"].task
        following = task.get_flat_relatives() if everything else task.get_direct_relatives()
        self.skip(tasks=[other for other in following if not other.is_teardown])

    def skip_all_except(self, ti: TaskInstance, branch_task_ids: str | Iterable[str] | None) -> None:
        """Skip the direct children that were not chosen and are not downstream of a chosen task."""
        dag = ti.task.dag
        chosen = _chosen_task_ids(dag, branch_task_ids)
        followed = chosen.union(*(dag.task_dict[task_id].get_flat_relative_ids() for task_id in chosen))
        children = ti.task.downstream_task_ids
        self.log.info("Following: %s", ", ".join(sorted(chosen)) or "nothing")
        if children:
            _record_skips(self, ti, sorted(children - followed), {FOLLOWED: sorted(children & followed)})


class BranchMixIn(SkipMixin):
    """Lets a task follow some of its branches and skip the others."""

    def do_branch(self, context: Context, branches_to_execute: Any) -> Any:
        self.skip_all_except(context["ti"], branches_to_execute)
        return branches_to_execute


class BaseBranchOperator(BaseOperator, BranchMixIn):
    """The base of branching operators. Subclass it and define `choose_branch`."""

    def choose_branch(self, context: Context) -> str | Iterable[str] | None:
        """Return the ids of the tasks or groups to follow."""
        raise NotImplementedError(f"{type(self).__name__} must define choose_branch(self, context).")

    def execute(self, context: Context) -> Any:
        return self.do_branch(context, self.choose_branch(context))


def _record_skips(by: SkipMixin, ti: TaskInstance, task_ids: list[str], record: dict[str, list[str]]) -> None:
    if task_ids:
        by.log.info("Skipping: %s", ", ".join(task_ids))
    ti.skipped_task_ids.update(task_ids)
    ti.xcom_push(SKIP_KEY, record)


def _chosen_task_ids(dag: DAG, given: object) -> set[str]:
    """Return the ids of the tasks that a branch chose. A group's id stands for its root tasks."""
    chosen: set[str] = set()
    for name in iterable_to_list(given):
        if not isinstance(name, str):
            raise AirflowException(f"A branch must return a task id, a list of them or None, not {name!r}.")
        if name in dag.task_group_dict:
            chosen.update(task.task_id for task in dag.task_group_dict[name].roots)
        elif name in dag.task_dict:
            chosen.add(name)
        else:
            in_group = next((task_id for task_id in dag.task_dict if task_id.endswith(f".{name}")), name)
            fix = suggestion(in_group, dag.task_dict)
            raise AirflowException(f"The branch chose {name!r}, but the DAG has no such task. {fix}".strip())
    return chosen
