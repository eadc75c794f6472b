"""Sends each launch its way: to this server's own processes, or on offer to an executor, under a lease."""

from windward.engine.state import ActiveInstance
from windward.model.errors import WindwardError
from windward.model.nodes import ExecutorName
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import Lease, Run
from windward.protocol.jobs import DagCode, LaunchJob, RunInfo, Stop
from windward.protocol.worker_api import Offer
from windward.queries.task_api import run_info
from windward.scheduler.step import Role, Step
from windward.secrets.cipher import Cipher
from windward.store import runs

_TOKEN = b"offer of "


def executor_of(step: Step, task: ActiveInstance) -> ExecutorName:
    """A command that stands in for a server has no port, and so no workers."""
    return (
        step.settings.executors.of_task(task.spec.executor, task.spec.queue)
        if step.role is Role.SERVER
        else ExecutorName.LOCAL
    )


def run_here(step: Step, job: LaunchJob) -> None:
    if step.server:
        _add(step, Lease(id=job.id, executor=ExecutorName.LOCAL, log=job.log, holder=step.server))
    step.actions.launches.append(job)


def put_on_offer(step: Step, task: ActiveInstance, executor: ExecutorName) -> None:
    assert task.launch
    assert task.attempt
    _add(step, lease := Lease(id=task.launch.id, executor=executor, log=task.attempt.log))
    if executor is ExecutorName.CELERY:
        task.explain(step.turn, Reason(ReasonCode.OFFERED, task.spec.queue))
    tell_executor(step, task, lease)


def tell_executor(step: Step, task: ActiveInstance, lease: Lease) -> None:
    offer = Offer(
        id=lease.id,
        executor=lease.executor,
        token=step.cipher.encrypt(_TOKEN + lease.id.encode()).decode(),
        taken=lease.holder is not None,
        queue=task.spec.queue,
        dag_id=task.run.record.dag_id,
        run_id=task.run.record.run_id,
        task_id=task.spec.task_id,
        map_index=task.record.map_index,
        try_number=task.record.try_number,
        config=task.spec.executor_config,
    )
    step.actions.offers.append(offer)


def is_valid_offer_token(cipher: Cipher, token: str, launch: str) -> bool:
    """Any server can tell, and none has to store it."""
    try:
        return cipher.decrypt(token.encode(), "The token") == _TOKEN + launch.encode()
    except WindwardError:
        return False


def stop(step: Step, order: Stop) -> None:
    """Its holder learns of it with the next renewal."""
    step.actions.stops.append(order)
    if lease := step.state.leases.get(order.launch):
        step.changes.update(lease, stop=order.why)
        if not lease.holder:
            step.state.withdrawn.append(lease.id)


def end(step: Step, launch: str) -> None:
    if lease := step.state.leases.pop(launch, None):
        step.changes.remove(lease)
        step.actions.released.append(lease)


def _add(step: Step, lease: Lease) -> None:
    step.state.leases[lease.id] = lease
    step.changes.add(lease)


def code_of(step: Step, dag_id: str) -> DagCode:
    path = step.state.dags[dag_id].path
    file = step.state.files[path]
    return DagCode(path=path, version=file.version, sources=file.sources or [], libraries=file.libraries or [])


def previous_success(step: Step, run: Run) -> RunInfo | None:
    known = step.state.previous_successes[run.dag_id]
    if run.id not in known:
        previous = runs.previous_success(step.with_runs_of(run.dag_id), run)
        known[run.id] = run_info(previous) if previous else None
    return known[run.id]
