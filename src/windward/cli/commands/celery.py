import asyncio
import logging

import click

from windward.cli import options, output, signals
from windward.executors.loader import require_extra
from windward.model.errors import WindwardError
from windward.model.nodes import NodeKind
from windward.model.version import VERSION
from windward.protocol.jobs import RunTask
from windward.protocol.reports import Finished, Interrupted, NotStarted
from windward.settings import Settings, load_settings

log = logging.getLogger(__name__)

command = options.Group("celery", help="Run tasks for the servers, on any machine.")


@command.command()
@click.option("-q", "--queues", help="With commas. By default, [operators] default_queue.")
@click.option("-c", "--concurrency", type=click.IntRange(1), help="By default, 16. A sleeping sensor does not count.")
@click.option("-H", "--celery-hostname", "--name", "name", help="By default, the host and the process id.")
def worker(queues: str | None, concurrency: int | None, name: str | None) -> None:
    """Take tasks from [celery] broker_url, and their code from [api] base_url.

    SIGTERM or Ctrl-C lets its tasks finish. A second one stops them, and they run again elsewhere.
    """
    settings = load_settings()
    require_extra("celery", "celery")
    names = [each.strip() for each in (settings.operators.default_queue if queues is None else queues).split(",")]
    if not all(names):
        raise WindwardError(f"--queues is {queues!r}, which has an empty name. Write it as in --queues default,gpu.")
    signals.log_to_terminal()
    signals.allow_many_files()
    asyncio.run(_work(settings, names, concurrency or settings.celery.worker_concurrency, name))


async def _work(settings: Settings, queues: list[str], slots: int, name: str | None) -> None:
    from windward.async_utils import service_group
    from windward.worker.celery_broker import Broker
    from windward.worker.celery_consumer import CeleryConsumer
    from windward.worker.worker import running_worker

    broker, stops = Broker.checked(settings), asyncio.Semaphore(0)
    async with (
        running_worker(settings, NodeKind.WORKER, name=name, queues=queues, slots=slots) as me,
        service_group() as group,
    ):
        me.on_result = _narrate
        consumer = CeleryConsumer(broker, me)
        await consumer.wait_until_started()
        signals.on_stop(stops.release)
        announcing = group.create_task(consumer.send_broker_heartbeats())
        output.say((f"Windward {VERSION}", "bold"), f" worker {me.about.name} is ready. Ctrl-C lets its tasks finish.")
        output.say("  Queues  ", f"{', '.join(queues)} ({slots} at a time)")
        output.say("  Broker  ", broker.shown)
        output.say("  Server  ", settings.base_url)

        await stops.acquire()
        log.info("Draining: it takes no more tasks. Another signal stops those that are left.")
        draining = group.create_task(consumer.drain())
        await asyncio.wait([draining, group.create_task(stops.acquire())], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([group.create_task(me.lease_holder.shut_down("its worker was stopped"))], timeout=12)
        announcing.cancel()
        await consumer.announce(gone=True)


def _narrate(job: RunTask, report: object) -> None:
    index = f"[{job.task.map_index}]" if job.task.map_index >= 0 else ""
    subject = f"{job.run.dag_id}.{job.task.task_id}{index}  {job.run.run_id}"
    match report:
        case Finished(outcome=outcome):
            log.info("%-8s %s", outcome.partition("_")[0], subject)
        case Interrupted(why=why) | NotStarted(failure=why):
            log.info("stopped  %s  %s", subject, why)
