"""Calls callbacks. One that fails changes no state and does not stop the next."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from datetime import datetime

from windward.model.failures import Failure
from windward.model.reasons import Why
from windward.model.states import CallbackEvent
from windward.operators.mail import alerts
from windward.protocol.jobs import RunCallback
from windward.protocol.reports import Closed
from windward.runner import lateness
from windward.runner.failures import log_failure
from windward.sdk import exceptions
from windward.sdk.arguments import as_list, listed
from windward.sdk.context import Context, set_current_context
from windward.sdk.context_builder import checked_params, context_for
from windward.sdk.dag import DAG
from windward.sdk.instances import DagRun, TaskInstance
from windward.sdk.operator import BaseOperator

_RUN_REASONS = {Why.RUN_TIMEOUT: "timed_out", Why.DEADLOCK: "all_tasks_deadlocked"}


def call(owner: DAG | BaseOperator, event: str, context: Context) -> Failure | None:
    """Returns the first failure."""
    calls = [functools.partial(each, context) for each in as_list(getattr(owner, f"on_{event}_callback") or None)]
    failure = _call_each(f"on_{event}_callback", calls)
    if isinstance(owner, BaseOperator):
        failure = _call_each("Sending email", [lambda: alerts.send_alert(context, event)]) or failure
    return failure


def run_callback(job: RunCallback, dag: DAG) -> Closed:
    """For the DAG's own callbacks, and those of a task whose process died."""
    run, task = DagRun(job.run, dag), dag.task_dict.get(job.task.task_id)
    if job.event is CallbackEvent.DEADLINE:
        times: dict[str, datetime] = {}
        failure = _call_each("A deadline's reference", [lambda: times.update(lateness.deadline_times(job, dag))])
        failure = failure or _call_each("A deadline's callback", [lambda: lateness.call_deadline(job, dag, run)])
        return Closed(job.id, failure, times)
    if job.event is CallbackEvent.SLA_MISS:
        arguments = lateness.sla_arguments(job, dag, run)
        calls = [functools.partial(each, *arguments) for each in as_list(dag.sla_miss_callback)]
        late = filter(None, map(dag.task_dict.get, job.late))
        if addresses := sorted({address for each in late for address in listed(each.email)}):
            calls.append(functools.partial(alerts.send_sla_alert, dag, addresses, arguments[1]))
        return Closed(job.id, _call_each("Reporting a missed SLA", calls))
    context = _context_of(job, run, task) if task else Context(dag=dag, dag_run=run, run_id=run.run_id)
    if job.of_dag:
        failed = _RUN_REASONS.get(job.reason.code, "task_failure") if job.reason else "task_failure"
        context["reason"] = "success" if job.event is CallbackEvent.SUCCESS else failed
    elif job.failure:
        timed_out = job.failure.kind == exceptions.AirflowTaskTimeout.__name__
        context["exception"] = (exceptions.AirflowTaskTimeout if timed_out else exceptions.AirflowException)(
            job.failure
        )
    owner = dag if job.of_dag else task
    with set_current_context(context):
        return Closed(job.id, call(owner, job.event, context) if owner else None)


def _context_of(job: RunCallback, run: DagRun, task: BaseOperator) -> Context:
    context = context_for(TaskInstance(job.task, run, task, job.id), job.previous_success)
    with contextlib.suppress(exceptions.ParamValidationError):
        context["params"] = checked_params(context["ti"])
    return context


def _call_each(what: str, calls: Iterable[Callable[[], object]]) -> Failure | None:
    failures = []
    for each in calls:
        try:
            each()
        except (Exception, SystemExit) as error:
            failures.append(log_failure(f"{what} failed", error))
    return failures[0] if failures else None
