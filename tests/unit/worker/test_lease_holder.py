import asyncio
import time

import pytest

from windward import DAG
from windward.async_utils import service_group
from windward.protocol.reports import Finished, Interrupted, Outcome, Rendered, Started
from windward.protocol.task_api import PushXCom, Reply
from windward.protocol.worker_api import LAST_SERIAL, HeartbeatResponse
from windward.worker.lease_holder import Journal, LaunchReporter, LeaseHolder
from windward.worker.supervisor.supervisor import Supervisor

from support.simulation import Simulation, work


class SlowServer:
    """It lists one lease, and has yet to answer when that is given up."""

    def __init__(self, launch):
        self.launch, self.posts = launch, asyncio.Queue()

    async def heartbeat(self):
        return HeartbeatResponse({self.launch: None})

    async def post(self, post):
        self.posts.put_nowait(post)
        return await asyncio.Future() if post.serial == LAST_SERIAL else Reply()


def test_a_launch_whose_commit_is_confirmed_after_its_lease_was_given_up_does_not_start(airflow3, tmp_path):
    sim = Simulation(tmp_path)
    with DAG("late") as dag:
        work("only")
    sim.trigger(dag)
    [job] = sim.jobs

    async def reports():
        async with service_group() as group:
            holder = LeaseHolder(server := SlowServer(job.id), tmp_path, group, lambda: None)
            group.create_task(holder.send_heartbeats())
            given_up = await server.posts.get()
            await holder.launch(job, Supervisor(sim.settings, owner=str(tmp_path)), time.monotonic(), 90)
            return [given_up.request, (await server.posts.get()).request]

    assert asyncio.run(reports()) == [
        Interrupted(job.id, "its worker died"),
        Interrupted(job.id, "its lease has ended", planned=True),
    ]


@pytest.mark.parametrize("rejected", [Rendered("launch", b""), Finished(launch="launch", outcome=Outcome.SUCCESS)])
def test_a_tasks_start_is_stored_though_another_part_of_its_message_is_rejected(tmp_path, rejected):
    """Otherwise the task would still count as queued, and an interruption would run it again without a retry."""
    started, stored = Started(launch="launch"), []

    async def send(message):
        if rejected in (*message.progress, message.request):
            return Reply(error="It could not be stored.")
        stored.extend(message.progress)
        return Reply()

    async def report():
        reporter = LaunchReporter("launch", send, None, Journal(tmp_path, "launch"), lambda: None)
        await reporter.ask(started)
        reporter.tell(Rendered("launch", b""))
        return await reporter.ask(Finished(launch="launch", outcome=Outcome.SUCCESS))

    assert asyncio.run(report()).error == "It could not be stored."
    assert stored.count(started) == 1


def test_an_interruption_repeats_the_start_that_may_have_been_rejected_from_the_outbox(tmp_path):
    started, sent = Started(launch="launch"), []

    async def send(message):
        sent.append(message)
        return Reply()

    async def report():
        reporter = LaunchReporter("launch", send, None, Journal(tmp_path, "launch"), lambda: None)
        await reporter.ask(started)
        await reporter.ask(PushXCom("launch", "key", b"1"))
        await reporter.ask(Interrupted("launch", "its fork server died"))

    asyncio.run(report())

    assert [message.progress for message in sent] == [[started], [started]]
