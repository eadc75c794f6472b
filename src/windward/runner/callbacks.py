"""Run task, DAG, SLA and deadline callbacks. One that fails changes no state and does not stop the next."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime

import msgspec

from windward.compat.unsupported import Session
from windward.model.reasons import Failure, Reason, ReasonCode
from windward.model.states import CallbackEvent
from windward.operators.smtp.operators import send_alert, send_sla_alert
from windward.protocol.jobs import RunCallback
from windward.protocol.reports import CallbacksDone
from windward.runner.failures import log_failure
from windward.sdk import dates, exceptions
from windward.sdk.arguments import as_list, iterable_to_list
from windward.sdk.definitions.callbacks import BaseDeadlineReference, BaseNotifier
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.execution.callables import determine_kwargs, run_to_completion
from windward.sdk.execution.context import Context, set_current_context
from windward.sdk.execution.context_builder import build_context, validated_params
from windward.sdk.execution.dag_run import DagRun
from windward.sdk.execution.task_instance import TaskInstance

_RUN_REASONS = {ReasonCode.RUN_TIMEOUT: "timed_out", ReasonCode.DEADLOCK: "all_tasks_deadlocked"}


@dataclass
class SlaMiss:
    """A missed SLA, as `sla_miss_callback` receives it."""

    dag_id: str
    task_id: str
    execution_date: datetime | None
    timestamp: datetime


def call_callbacks(owner: DAG | BaseOperator, event: str, context: Context) -> Failure | None:
    """Call the owner's `on_<event>_callback`, send a task's alert email, and return the first failure."""
    name = f"on_{event}_callback"
    calls = [functools.partial(callback, context) for callback in as_list(getattr(owner, name) or None)]
    failure = _call_all(name, calls)
    if isinstance(owner, BaseOperator):
        failure = _call_all("Sending email", [lambda: send_alert(context, event)]) or failure
    return failure


def run_callback(job: RunCallback, dag: DAG) -> CallbacksDone:
    """Run callbacks outside a task's process: the DAG's own, or those of a task whose process died."""
    run, task = DagRun(job.run, dag), dag.task_dict.get(job.task.task_id)
    if job.event is CallbackEvent.DEADLINE:
        times: dict[str, datetime] = {}
        failure = _call_all("A deadline's reference", [lambda: times.update(_deadline_times(job, dag))])
        failure = failure or _call_all("A deadline's callback", [lambda: _call_deadline_callbacks(job, dag, run)])
        return CallbacksDone(job.id, failure, times)
    if job.event is CallbackEvent.SLA_MISS:
        return CallbacksDone(job.id, _report_sla_misses(job, dag, run))
    context = _task_context(job, run, task) if task else Context(dag=dag, dag_run=run, run_id=run.run_id)
    if job.of_dag:
        context["reason"] = run_message(job.event is CallbackEvent.SUCCESS, job.reason)
    elif job.failure:
        timed_out = job.failure.kind == exceptions.AirflowTaskTimeout.__name__
        exception_class = exceptions.AirflowTaskTimeout if timed_out else exceptions.AirflowException
        context["exception"] = exception_class(job.failure)
    owner = dag if job.of_dag else task
    with set_current_context(context):
        return CallbacksDone(job.id, call_callbacks(owner, job.event, context) if owner else None)


def run_message(succeeded: bool, reason: Reason | None) -> str:
    """Return Airflow's word for why a run has ended, which its callbacks and listeners get."""
    if succeeded:
        return "success"
    return _RUN_REASONS.get(reason.code, "task_failure") if reason else "task_failure"


def _task_context(job: RunCallback, run: DagRun, task: BaseOperator) -> Context:
    context = build_context(TaskInstance(job.task, run, task, job.id), job.previous_success)
    with contextlib.suppress(exceptions.ParamValidationError):
        context["params"] = validated_params(context["ti"])
    return context


def _call_all(description: str, calls: Iterable[Callable[[], object]]) -> Failure | None:
    """Make every call, log those that fail, and return the first failure."""
    failures = []
    for call in calls:
        try:
            call()
        except (Exception, SystemExit) as error:
            failures.append(log_failure(f"{description} failed", error))
    return failures[0] if failures else None


def _report_sla_misses(job: RunCallback, dag: DAG, run: DagRun) -> Failure | None:
    """Call `sla_miss_callback` with Airflow's five arguments, and email the owners of the late tasks."""
    misses = [SlaMiss(dag.dag_id, task_id, run.logical_date, dates.utcnow()) for task_id in job.late]
    late_tasks = [dag.task_dict[task_id] for task_id in job.late if task_id in dag.task_dict]
    involved: set[str] = set()
    for task in late_tasks:
        involved.update([task.task_id, *task.get_flat_relative_ids(upstream=True)])
    blocking = [
        ti for ti in run.get_task_instances() if ti.task_id in involved and ti.state not in ("success", "skipped")
    ]
    date = run.logical_date and run.logical_date.isoformat()
    late_text = "\n".join(f"{miss.task_id} on {date}" for miss in misses)
    blocking_text = "\n".join(f"{ti.task_id} on {date}" for ti in blocking)
    arguments = (dag, late_text, blocking_text, misses, blocking)
    calls = [functools.partial(callback, *arguments) for callback in as_list(dag.sla_miss_callback)]
    if addresses := sorted({address for task in late_tasks for address in iterable_to_list(task.email)}):
        calls.append(functools.partial(send_sla_alert, dag, addresses, late_text))
    return _call_all("Reporting a missed SLA", calls)


def _deadline_times(job: RunCallback, dag: DAG) -> Iterator[tuple[str, datetime]]:
    """Yield the name and time of each requested deadline whose reference is the user's own code."""
    for position, alert in enumerate(dag.deadline):
        name, request_name = alert.names(position)
        if request_name in job.late and isinstance(alert.reference, BaseDeadlineReference):
            evaluate = alert.reference._evaluate_with
            available = {"session": Session(), "dag_id": job.run.dag_id, "run_id": job.run.run_id}
            if since := evaluate(**determine_kwargs(evaluate, (), available)):
                yield name, dates.to_stdlib_utc(since) + alert.resolved_interval


def _call_deadline_callbacks(job: RunCallback, dag: DAG, run: DagRun) -> None:
    for position, alert in enumerate(dag.deadline):
        if alert.names(position)[0] in job.late:
            fields = msgspec.to_builtins(job.run, builtin_types=[bytes]) | {"dag_run_id": run.run_id, "conf": run.conf}
            deadline = {"name": alert.name, "deadline_time": dates.utcnow().isoformat()}
            context = Context(dag_run=fields, deadline=deadline)
            function, kwargs = alert.callback.function, alert.callback.kwargs or {}
            if inspect.isclass(function) and issubclass(function, BaseNotifier):
                function(**kwargs)(context)
            else:
                run_to_completion(function(**kwargs | determine_kwargs(function, (), {"context": context})), context)
