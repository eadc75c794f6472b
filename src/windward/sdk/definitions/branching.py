"""How a task rules out the tasks that follow it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from windward.model.errors import suggestion
from windward.model.spec import FOLLOWED, SKIP_KEY, SKIPPED
from windward.sdk.arguments import iterable_to_list
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.exceptions import AirflowException
from windward.sdk.execution.context import Context, get_current_context
from windward.sdk.execution.instances import TaskInstance
from windward.sdk.logs import LoggingMixin


class SkipMixin(LoggingMixin):
    def skip(self, *args: Any, tasks: Iterable[BaseOperator] | None = None, **_: Any) -> None:
        """Skip `tasks`. Airflow 2 passes a run and a date before them, and Airflow 3 the task instance."""
        if tasks is None:
            tasks = next(each for each in args if isinstance(each, Iterable))
        if task_ids := sorted(task.task_id for task in tasks):
            _rule_out(self, get_current_context()["ti"], task_ids, {SKIPPED: task_ids})

    def skip_downstream(self, *, everything: bool) -> None:
        """Skip the running task's children, or all that follows it. Teardowns still run."""
        task = get_current_context()["ti"].task
        following = task.get_flat_relatives() if everything else task.get_direct_relatives()
        self.skip(tasks=[each for each in following if not each.is_teardown])

    def skip_all_except(self, ti: TaskInstance, branch_task_ids: str | Iterable[str] | None) -> None:
        """Skip the direct children that were not chosen, and that follow no chosen task."""
        dag = ti.task.dag
        chosen = _chosen(dag, branch_task_ids)
        followed = chosen.union(*(dag.task_dict[task_id].get_flat_relative_ids() for task_id in chosen))
        children = ti.task.downstream_task_ids
        self.log.info("Following: %s", ", ".join(sorted(chosen)) or "nothing")
        if children:
            _rule_out(self, ti, sorted(children - followed), {FOLLOWED: sorted(children & followed)})


class BranchMixIn(SkipMixin):
    def do_branch(self, context: Context, branches_to_execute: Any) -> Any:
        self.skip_all_except(context["ti"], branches_to_execute)
        return branches_to_execute


class BaseBranchOperator(BaseOperator, BranchMixIn):
    def choose_branch(self, context: Context) -> str | Iterable[str] | None:
        """The ids of the tasks or groups to follow."""
        raise NotImplementedError(f"{type(self).__name__} must define choose_branch(self, context).")

    def execute(self, context: Context) -> Any:
        return self.do_branch(context, self.choose_branch(context))


def _rule_out(by: SkipMixin, ti: TaskInstance, task_ids: list[str], record: dict[str, list[str]]) -> None:
    if task_ids:
        by.log.info("Skipping: %s", ", ".join(task_ids))
    ti.skipped_task_ids.update(task_ids)
    ti.xcom_push(SKIP_KEY, record)


def _chosen(dag: DAG, given: object) -> set[str]:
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
