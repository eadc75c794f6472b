"""Call the cluster policies that change a task instance or a pod, and turn their changes into plain data."""

import copy
import time
from datetime import timedelta
from typing import Any

import msgspec
from msgspec.structs import replace

from windward.model.errors import WindwardError
from windward.model.ids import MAX_ID_LENGTH
from windward.model.nodes import ExecutorName
from windward.model.reasons import Failure
from windward.model.spec import Mutation, Policy
from windward.protocol.jobs import MutatedInstance, MutateInstances, MutationResult, SetTimeout, TaskInfo
from windward.protocol.pods import Manifest, pod_problem, serialize_executor_config
from windward.runner.channel import Reporter
from windward.runner.failures import failure_from_exception, sendable_text
from windward.sdk import policies, runtime
from windward.sdk.definitions.dag import DAG
from windward.sdk.execution.dag_run import DagRun
from windward.sdk.execution.task_instance import TaskInstance

_MAX_INTEGER = 2**31 - 1
#: A job returns what it has after this part of its time limit, so that a slow hook with many instances does not fail.
_SHARE_OF_LIMIT = 0.2


def mutate_instances(job: MutateInstances, dag: DAG, reporter: Reporter) -> MutationResult:
    """Call `task_instance_mutation_hook` on each of the job's instances. An error concerns only its own instance."""
    deadline = time.monotonic() + _SHARE_OF_LIMIT * _start_timeout(Policy.TASK_INSTANCE, reporter)
    dag_run = DagRun(job.run, dag)
    instances: list[MutatedInstance | None] = []
    failures: dict[int, Failure] = {}
    for position, info in enumerate(job.instances):
        try:
            instances.append(_mutate_instance(info, dag_run, dag))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            instances.append(None)
            failures[position] = policy_failure(Policy.TASK_INSTANCE, error)
        if time.monotonic() > deadline:
            break
    return MutationResult(job=job, instances=instances, failures=failures)


def mutate_pod(manifest: Manifest, reporter: Reporter) -> Manifest:
    """Return a pod's manifest as `pod_mutation_hook` leaves it."""
    from kubernetes.client import ApiClient

    client: Any = ApiClient()
    pod = client._ApiClient__deserialize(manifest, "V1Pod")  # The public method takes only an HTTP response.
    _start_timeout(Policy.POD, reporter)
    policies.pod_mutation_hook(pod)
    changed: Manifest = msgspec.json.decode(msgspec.json.encode(client.sanitize_for_serialization(pod)))
    if problem := pod_problem(changed):
        raise WindwardError(f"The result is not a valid pod. {problem}.")
    return changed


def policy_failure(policy: Policy, error: BaseException) -> Failure:
    """Return an error as a failure that names the policy which caused it."""
    failure = failure_from_exception(error)
    return replace(failure, message=f"in the cluster policy {policy}: {failure.message}".removesuffix(": "))


def _start_timeout(policy: Policy, reporter: Reporter) -> float:
    """Give the policy a time limit of its own, and return it in seconds."""
    seconds = runtime.settings().core.dagbag_import_timeout
    reporter.tell(SetTimeout(timedelta(seconds=seconds), policy))
    return seconds


def _mutate_instance(info: TaskInfo, dag_run: DagRun, dag: DAG) -> MutatedInstance:
    assert info.mutation
    task = dag.task_dict.get(info.task_id)
    if not task:  # Its launch reports that the file no longer has it.
        return MutatedInstance(info.mutation)
    ti: Any = TaskInstance(info, dag_run, task)
    ti.executor_config = copy.deepcopy(task.executor_config)
    policies.task_instance_mutation_hook(ti, dag_run)
    mutation = Mutation(
        try_number=info.mutation.try_number,
        queue=_checked_name("queue", ti.queue or runtime.settings().operators.default_queue),
        pool=_checked_name("pool", ti.pool),
        pool_slots=_checked_integer("pool_slots", ti.pool_slots, least=1),
        priority_weight=_checked_integer("priority_weight", ti.priority_weight),
        executor=_checked_name("executor", ti.executor) if ti.executor else None,
    )
    max_tries = _checked_integer("max_tries", ti.max_tries, least=0)
    try:
        config = serialize_executor_config(ti.executor_config or {}, dag.folder)
    except ValueError as error:
        if runtime.settings().executors.of_task(mutation.executor, mutation.queue) is ExecutorName.KUBERNETES:
            raise ValueError(f"its executor_config cannot be used: {error}") from None
        config = {}  # Only KubernetesExecutor reads it.
    if ti.executor_config != task.executor_config:
        mutation = replace(mutation, executor_config=msgspec.json.decode(msgspec.json.encode(config)))
    return MutatedInstance(mutation, None if max_tries == info.max_tries else max_tries)


def _checked_name(field: str, value: object) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_ID_LENGTH or value != sendable_text(value):
        raise ValueError(f"it set {field} to {value!r:.100}. Give a name of 1 to {MAX_ID_LENGTH} characters")
    return str.__str__(value)


def _checked_integer(field: str, value: Any, least: int = -_MAX_INTEGER) -> int:
    """Return a value as an integer. As in Airflow's database, a number in text counts, and a huge one is capped."""
    try:
        number = int(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"it set {field} to {value!r:.100}. Give a whole number") from None
    if number < least and least >= 0:
        raise ValueError(f"it set {field} to {number}. Give at least {least}")
    return max(least, min(number, _MAX_INTEGER))
