"""`windward celery worker` and `windward kubernetes run-task`: the processes that run tasks for a server."""

import asyncio
import logging
import os
import socket

import click

from windward.async_utils import service_group
from windward.cli import options, output, signals
from windward.executors import require_extra
from windward.model.errors import WindwardError
from windward.model.loops import Position
from windward.model.nodes import NodeKind
from windward.model.version import VERSION
from windward.protocol.jobs import RunTask
from windward.protocol.pods import TOKEN_VARIABLE
from windward.protocol.reports import Finished, Interrupted, NotStarted
from windward.settings import Settings, load_settings

log = logging.getLogger(__name__)

WORKER_STOP_SECONDS = 12
#: Less than the 30 s that Kubernetes gives a pod to stop by default.
POD_STOP_SECONDS = 20

celery = options.Group("celery", help="Run a Celery worker, which executes tasks for the servers.")
kubernetes = options.Group("kubernetes", help="Commands that KubernetesExecutor runs in a task's pod.")


@celery.command()
@click.option("-q", "--queues", help="Queue names, separated by commas. Default: [operators] default_queue.")
@click.option("-c", "--concurrency", type=click.IntRange(1), help="Default: 16. Sleeping sensors do not count.")
@click.option("-H", "--celery-hostname", "--name", "name", help="The worker's name. Default: the host and process id.")
def worker(queues: str | None, concurrency: int | None, name: str | None) -> None:
    """Run tasks from the broker at [celery] broker_url, fetching their code from [api] base_url.

    On SIGTERM or Ctrl-C, the worker lets its running tasks finish. A second signal stops them, which uses a try of
    each.
    """
    settings = load_settings()
    require_extra("celery", "celery")
    listed = settings.operators.default_queue if queues is None else queues
    queue_names = [queue.strip() for queue in listed.split(",")]
    if not all(queue_names):
        raise WindwardError(f"--queues is {queues!r}, which has an empty name. Write it as in --queues default,gpu.")
    signals.log_to_terminal()
    signals.raise_open_file_limit()
    asyncio.run(_run_celery_worker(settings, queue_names, concurrency or settings.celery.worker_concurrency, name))


@kubernetes.command("run-task")
@click.argument("launch")
def run_task(launch: str) -> None:
    """Run one task for the server at [api] base_url. KubernetesExecutor starts each pod with this command.

    The exit status is 0 if the task's result was reported to the server, even if the task failed.
    """
    require_extra("kubernetes")
    token = os.environ.pop(TOKEN_VARIABLE, "")
    if not token:
        raise WindwardError(f"{TOKEN_VARIABLE} is not set. To run a task by hand, use `windward tasks test`.")
    signals.log_to_terminal()
    asyncio.run(_run_pod(load_settings(), launch, token))


async def _run_celery_worker(settings: Settings, queues: list[str], slots: int, name: str | None) -> None:
    # These need optional packages, so they are imported after `require_extra`.
    from windward.worker.celery_broker import Broker
    from windward.worker.celery_consumer import CeleryConsumer
    from windward.worker.worker import running_worker

    broker, stop_signals = Broker.checked(settings), asyncio.Semaphore(0)
    async with (
        running_worker(settings, NodeKind.WORKER, name=name, queues=queues, slots=slots) as node,
        service_group() as group,
    ):
        node.on_result = _log_result
        consumer = CeleryConsumer(broker, node)
        await consumer.wait_until_started()
        signals.on_stop(lambda _: stop_signals.release())
        heartbeats = group.create_task(consumer.send_broker_heartbeats())
        ready = f" worker {node.node.name} is ready. Ctrl-C lets its tasks finish."
        output.print_line((f"Windward {VERSION}", "bold"), ready)
        output.print_line("  Queues  ", f"{', '.join(queues)} ({slots} at a time)")
        output.print_line("  Broker  ", broker.shown)
        output.print_line("  Server  ", settings.base_url)

        await stop_signals.acquire()
        log.info("Draining: the worker takes no more tasks. Another signal stops the running ones.")
        draining = group.create_task(consumer.drain())
        await asyncio.wait([draining, group.create_task(stop_signals.acquire())], return_when=asyncio.FIRST_COMPLETED)
        stopping = group.create_task(node.lease_holder.shut_down("its worker was stopped"))
        await asyncio.wait([stopping], timeout=WORKER_STOP_SECONDS)
        heartbeats.cancel()
        await consumer.announce(gone=True)


def _log_result(job: RunTask, report: object) -> None:
    index = Position.of(job.task.map_index).suffix
    subject = f"{job.run.dag_id}.{job.task.task_id}{index}  {job.run.run_id}"
    match report:
        case Finished(outcome=outcome):
            log.info("%-8s %s", outcome.partition("_")[0], subject)
        case Interrupted(why=cause) | NotStarted(failure=cause):
            log.info("stopped  %s  %s", subject, cause)


async def _run_pod(settings: Settings, launch: str, token: str) -> None:
    from windward.worker.worker import running_worker

    name, stop = os.environ.get("HOSTNAME") or socket.gethostname(), asyncio.Event()
    async with running_worker(settings, NodeKind.POD, name=name, queues=[], slots=1) as node, service_group() as group:
        signals.on_stop(lambda _: stop.set())
        output.print_line(f"Running a task for {settings.base_url}. The task's log is on that server.")
        node.take(launch, token)
        draining = group.create_task(node.drain())
        await asyncio.wait([draining, group.create_task(stop.wait())], return_when=asyncio.FIRST_COMPLETED)
        if draining.done():
            return
        # This is not a planned stop, since the task's own use of disk or time may be what ends its pod each time.
        cause = f"its pod {name} was evicted, deleted or past its deadline"
        stopping = group.create_task(node.lease_holder.shut_down(cause, planned=False))
        await asyncio.wait([stopping], timeout=POD_STOP_SECONDS)
        await asyncio.wait([draining], timeout=0.1)
        if not draining.done():
            raise WindwardError("The pod was stopped before it could report to a server.")
