import asyncio
import time

from windward import DAG
from windward.async_utils import service_group
from windward.protocol.reports import Interrupted
from windward.protocol.task_api import Reply
from windward.protocol.worker_api import LAST_SERIAL, HeartbeatResponse
from windward.worker.lease_holder import LeaseHolder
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
