"""Run task, DAG, SLA and deadline callbacks. One that fails changes no state and does not stop the next."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec

from windward.compat.unsupported import Session
from windward.model.reasons import Failure, ReasonCode
from windward.model.states import CallbackEvent
from windward.operators.smtp import operators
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
from windward.sdk.execution.instances import DagRun, TaskInstance

_RUN_REASONS = {ReasonCode.RUN_TIMEOUT: "timed_out", ReasonCode.DEADLOCK: "all_tasks_deadlocked"}


def call_callbacks(owner: DAG | BaseOperator, event: str, context: Context) -> Failure | None:
    """Returns the first failure."""
    calls = [functools.partial(each, context) for each in as_list(getattr(owner, f"on_{event}_callback") or None)]
    failure = _call_each(f"on_{event}_callback", calls)
    if isinstance(owner, BaseOperator):
        failure = _call_each("Sending email", [lambda: operators.send_alert(context, event)]) or failure
    return failure


def run_callback(job: RunCallback, dag: DAG) -> CallbacksDone:
    """For the DAG's own callbacks, and those of a task whose process died."""
    run, task = DagRun(job.run, dag), dag.task_dict.get(job.task.task_id)
    if job.event is CallbackEvent.DEADLINE:
        times: dict[str, datetime] = {}
        failure = _call_each("A deadline's reference", [lambda: times.update(deadline_times(job, dag))])
        failure = failure or _call_each("A deadline's callback", [lambda: call_deadline(job, dag, run)])
        return CallbacksDone(job.id, failure, times)
    if job.event is CallbackEvent.SLA_MISS:
        arguments = sla_arguments(job, dag, run)
        calls = [functools.partial(each, *arguments) for each in as_list(dag.sla_miss_callback)]
        late = filter(None, map(dag.task_dict.get, job.late))
        if addresses := sorted({address for each in late for address in iterable_to_list(each.email)}):
            calls.append(functools.partial(operators.send_sla_alert, dag, addresses, arguments[1]))
        return CallbacksDone(job.id, _call_each("Reporting a missed SLA", calls))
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
        return CallbacksDone(job.id, call_callbacks(owner, job.event, context) if owner else None)


def _context_of(job: RunCallback, run: DagRun, task: BaseOperator) -> Context:
    context = build_context(TaskInstance(job.task, run, task, job.id), job.previous_success)
    with contextlib.suppress(exceptions.ParamValidationError):
        context["params"] = validated_params(context["ti"])
    return context


def _call_each(what: str, calls: Iterable[Callable[[], object]]) -> Failure | None:
    failures = []
    for each in calls:
        try:
            each()
        except (Exception, SystemExit) as error:
            failures.append(log_failure(f"{what} failed", error))
    return failures[0] if failures else None


@dataclass
class SlaMiss:
    dag_id: str
    task_id: str
    execution_date: datetime | None
    timestamp: datetime


def sla_arguments(job: RunCallback, dag: DAG, run: DagRun) -> tuple[DAG, str, str, list[SlaMiss], list[Any]]:
    """The DAG, the late tasks and the tasks that hold them up as text, and then both as objects."""
    misses = [SlaMiss(dag.dag_id, task_id, run.logical_date, dates.utcnow()) for task_id in job.late]
    concerned = {each for name in job.late if name in dag.task_dict for each in _with_upstream(dag, name)}
    blocking = [
        ti for ti in run.get_task_instances() if ti.task_id in concerned and ti.state not in ("success", "skipped")
    ]
    date = run.logical_date and run.logical_date.isoformat()
    late_text, blocking_text = ("\n".join(f"{each.task_id} on {date}" for each in some) for some in (misses, blocking))
    return dag, late_text, blocking_text, misses, blocking


def deadline_times(job: RunCallback, dag: DAG) -> Iterator[tuple[str, datetime]]:
    for position, alert in enumerate(dag.deadline):
        name, question = alert.names(position)
        if question in job.late and isinstance(reference := alert.reference, BaseDeadlineReference):
            about = {"session": Session(), "dag_id": job.run.dag_id, "run_id": job.run.run_id}
            if since := reference._evaluate_with(**determine_kwargs(reference._evaluate_with, (), about)):
                yield name, dates.to_stdlib_utc(since) + alert.resolved_interval


def call_deadline(job: RunCallback, dag: DAG, run: DagRun) -> None:
    for position, alert in enumerate(dag.deadline):
        if alert.names(position)[0] in job.late:
            about = msgspec.to_builtins(job.run, builtin_types=[bytes]) | {"dag_run_id": run.run_id, "conf": run.conf}
            context = Context(dag_run=about, deadline={"name": alert.name, "deadline_time": dates.utcnow().isoformat()})
            function, given = alert.callback.function, alert.callback.kwargs or {}
            if inspect.isclass(function) and issubclass(function, BaseNotifier):
                function(**given)(context)
            else:
                run_to_completion(function(**given | determine_kwargs(function, (), {"context": context})), context)


def _with_upstream(dag: DAG, task_id: str) -> set[str]:
    return {task_id, *dag.task_dict[task_id].get_flat_relative_ids(upstream=True)}
