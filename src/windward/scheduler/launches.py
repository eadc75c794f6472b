"""Sends each launch to where it runs: to this server's local worker, or to an executor as an offer."""

from windward.engine.state import ActiveInstance, OfferWithdrawn
from windward.model.errors import WindwardError
from windward.model.nodes import ExecutorName
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import Lease, Run
from windward.model.spec import Policy
from windward.protocol.jobs import DagCode, LaunchJob, RunInfo, Stop
from windward.protocol.worker_api import Offer
from windward.queries.task_api import run_info
from windward.scheduler.step import Step
from windward.secrets.cipher import Cipher
from windward.store import runs

_TOKEN_PREFIX = b"offer of "


def executor_of(step: Step, task: ActiveInstance) -> ExecutorName:
    if not step.mode.uses_executors:
        return ExecutorName.LOCAL
    return step.settings.executors.of_task(task.spec.executor, task.spec.queue)


def run_locally(step: Step, job: LaunchJob) -> None:
    """Launch a job on this machine, and give the local worker its lease."""
    if holder := step.actions.local_worker:
        _add_lease(step, Lease(id=job.id, executor=ExecutorName.LOCAL, log=job.log, holder=holder))
    step.actions.launches.append(job)


def offer(step: Step, task: ActiveInstance, executor: ExecutorName) -> None:
    """Create a lease for the task's launch, and offer that to the executor's workers."""
    assert task.launch
    assert task.attempt
    lease = Lease(id=task.launch.id, executor=executor, log=task.attempt.log)
    _add_lease(step, lease)
    if executor is ExecutorName.CELERY:
        task.set_reason(step.effects, Reason(ReasonCode.OFFERED, task.spec.queue))
    send_offer(step, task, lease)


def send_offer(step: Step, task: ActiveInstance, lease: Lease) -> None:
    """Tell the executor about a launch, and whether a worker has claimed it."""
    message = Offer(
        id=lease.id,
        executor=lease.executor,
        token=step.cipher.encrypt(_TOKEN_PREFIX + lease.id.encode()).decode(),
        claimed=lease.holder is not None,
        queue=task.spec.queue,
        dag_id=task.run.record.dag_id,
        run_id=task.run.record.run_id,
        task_id=task.spec.task_id,
        map_index=task.record.map_index,
        try_number=task.record.try_number,
        config=task.spec.executor_config,
        mutates_pod=Policy.POD in step.state.dags[task.run.record.dag_id].spec.policies,
    )
    step.actions.offers.append(message)


def is_valid_offer_token(cipher: Cipher, token: str, launch: str) -> bool:
    """Return whether the token was issued for that launch. It is the encrypted launch id, so none is stored."""
    try:
        return cipher.decrypt(token.encode(), "The token") == _TOKEN_PREFIX + launch.encode()
    except WindwardError:
        return False


def stop(step: Step, request: Stop) -> None:
    """Stop a launch or a trigger. A worker that holds its lease learns of that at its next heartbeat."""
    step.actions.stops.append(request)
    if lease := step.state.leases.get(request.launch):
        step.changes.update(lease, stop=request.why)
        if not lease.holder and step.mode.runs_tasks:
            step.effects.add(OfferWithdrawn(lease.id))


def release_lease(step: Step, launch: str) -> None:
    if lease := step.state.leases.pop(launch, None):
        step.changes.remove(lease)
        step.actions.released.append(lease)


def dag_code(step: Step, dag_id: str, *, loads_plugins: bool = False) -> DagCode:
    """Return what a runner needs to know about the DAG's file."""
    file = step.state.files[step.state.dags[dag_id].path]
    return DagCode(
        path=file.path,
        version=file.version,
        sources=file.sources or [],
        libraries=file.libraries_to_preload(step.state.plugins.libraries if loads_plugins else ()),
        plugins=step.state.plugins.for_tasks,
        fatal_plugins=step.state.plugins.fatal,
    )


def previous_success(step: Step, run: Run) -> RunInfo | None:
    """Return the DAG's last successful run before this one, for the task context's `prev_*` values."""
    cached = step.state.runs.previous_successes[run.dag_id]
    if run.id not in cached:
        previous = runs.previous_success(step.tx_for_runs_of(run.dag_id), run)
        cached[run.id] = run_info(previous) if previous else None
    return cached[run.id]


def _add_lease(step: Step, lease: Lease) -> None:
    step.state.leases[lease.id] = lease
    step.changes.add(lease)
