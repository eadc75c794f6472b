"""Airflow 2's SubDagOperator, which runs another DAG of the same file as one task."""

from enum import Enum
from typing import Any

from windward.model.errors import WindwardError
from windward.model.spec import DEFAULT_POOL
from windward.model.states import RunState, TaskState
from windward.model.waits import ExternalTaskWait
from windward.operators.standard.trigger_dagrun import encode_conf
from windward.protocol.commands import TriggerDagRun
from windward.protocol.task_api import GetExternalState
from windward.sdk import dates, parse_context, runtime
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.sensors import BaseSensorOperator
from windward.sdk.exceptions import AirflowException, InvalidArgumentError
from windward.sdk.execution.context import Context
from windward.sdk.execution.dag_run import DagRun


class SkippedStatePropagationOptions(Enum):
    """Which of a SubDAG's last tasks must be skipped for the tasks after it to be skipped too."""

    ALL_LEAVES = "all_leaves"
    ANY_LEAF = "any_leaf"


class SubDagOperator(BaseSensorOperator):
    """Runs `subdag` with the dates of this task's run, and waits for it without a process.

    A retry reruns only the tasks that failed in the SubDAG.
    """

    ui_color = "#555"
    ui_fgcolor = "#fff"
    subdag: DAG

    def __init__(
        self,
        *,
        subdag: DAG,
        session: Any = None,
        conf: dict[str, Any] | None = None,
        propagate_skipped_state: SkippedStatePropagationOptions | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        parse_context.record_airflow2_usage("SubDagOperator", "Use a TaskGroup")
        subject = f"SubDagOperator {self.task_id!r}"
        if not isinstance(subdag, DAG):
            raise InvalidArgumentError(f"{subject} has subdag={subdag!r}. If a function builds the DAG, return it.")
        if not self.has_dag():
            raise InvalidArgumentError(f"{subject} is in no DAG. Make it inside `with DAG(...)`, or pass dag=.")
        expected = f"{self.dag_id}.{kwargs['task_id']}"
        if subdag.dag_id != expected:
            raise InvalidArgumentError(f"{subject} has the SubDAG {subdag.dag_id!r}. Give that the id {expected!r}.")
        if any(other.dag_id == expected for other in self.dag.child_dags):
            raise InvalidArgumentError(f"{subject} runs {expected!r}, as another task does. Rename one of the two.")
        if propagate_skipped_state not in (None, *SkippedStatePropagationOptions):
            raise InvalidArgumentError(
                f"{subject} has propagate_skipped_state={propagate_skipped_state!r}. "
                "Use SkippedStatePropagationOptions.ANY_LEAF or ALL_LEAVES."
            )
        self.subdag = subdag
        self.conf = conf
        self.propagate_skipped_state = propagate_skipped_state
        subdag.parent_task, subdag.is_subdag = self, True
        for dag in (subdag, *subdag.subdags):
            dag.parent_dag = self.dag.parent_dag or self.dag
        self.dag.child_dags.append(subdag)

    @property
    def is_poke_sensor(self) -> bool:
        """Whether it keeps its pool while it waits. It does not if the SubDAG needs that pool, which could deadlock."""
        pools = {task.pool for dag in (self.subdag, *self.subdag.subdags) for task in dag.tasks}
        return super().is_poke_sensor and self.pool not in pools - {DEFAULT_POOL}

    def execute(self, context: Context) -> Any:
        if not context["ti"].resumed:
            try:
                run = runtime.ask(TriggerDagRun(dag_id=self._subdag_id, conf=encode_conf(self.conf), as_subdag=True))
            except WindwardError as error:
                raise AirflowException(f"The SubDAG was not started. {error}") from None
            self.log.info("Running SubDAG %s, run %s", run.dag_id, run.run_id)
        return super().execute(context)

    def poke(self, context: Context) -> bool:
        return runtime.ask(GetExternalState(self.wait_condition(context))) is not None

    def wait_condition(self, context: Context) -> ExternalTaskWait:
        return ExternalTaskWait(
            dag_id=self._subdag_id,
            logical_dates=(dates.to_stdlib_utc(context["dag_run"].logical_date),),
            allowed=(RunState.SUCCESS.value,),
            failed=(RunState.FAILED.value,),
        )

    def post_execute(self, context: Context, result: Any = None) -> Any:
        """Fail if the SubDAG did. That is not done in `poke`, since `soft_fail` applies only to a timeout."""
        outcome = super().post_execute(context, result)
        run = self._get_dagrun(context["dag_run"].logical_date)
        if run is None:  # A test has replaced `execute`.
            return outcome
        if run.state is RunState.FAILED:
            failed = sorted({ti.task_id for ti in run.get_task_instances(TaskState.FAILED)})
            detail = f" Its failed tasks are: {', '.join(failed)}." if failed else ""
            raise AirflowException(f"Run {run.run_id} of SubDAG {run.dag_id} failed.{detail}")
        if self.propagate_skipped_state and self._should_skip_downstream(run):
            self.skip(tasks=self.downstream_list)
        return outcome

    def _get_dagrun(self, execution_date: Any) -> DagRun | None:
        return self.subdag.get_dagrun(execution_date)

    @property
    def _subdag_id(self) -> str:
        return str.__str__(self.subdag.dag_id)

    def _should_skip_downstream(self, run: DagRun) -> bool:
        leaves = {task.task_id for task in self.subdag.leaves}
        skipped = [ti.state is TaskState.SKIPPED for ti in run.get_task_instances() if ti.task_id in leaves]
        return any(skipped) if self.propagate_skipped_state is SkippedStatePropagationOptions.ANY_LEAF else all(skipped)
