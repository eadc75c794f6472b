import asyncio
import time

from simulation import Simulation, work

from windward import DAG
from windward.executors.crew import Crew
from windward.protocol.reports import Interrupted
from windward.protocol.requests import Reply
from windward.protocol.workers import LAST_SERIAL, Renewal
from windward.supervisor.groups import until_the_end
from windward.supervisor.seats import Seat
from windward.supervisor.supervisor import Supervisor


class SlowOffice:
    """It lists one lease, and has yet to answer when that is given up."""

    def __init__(self, launch):
        self.launch, self.posts = launch, asyncio.Queue()

    async def renew(self):
        return Renewal({self.launch: None})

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
        async with until_the_end() as group:
            crew = Crew(office := SlowOffice(job.id), Seat(tmp_path, "secret"), group, lambda: None)
            group.create_task(crew.keep_leases())
            given_up = await office.posts.get()
            await crew.launch(job, Supervisor(sim.settings, owner=str(tmp_path)), time.monotonic(), 90)
            return [given_up.asked, (await office.posts.get()).asked]

    assert asyncio.run(reports()) == [
        Interrupted(job.id, "its supervisor died"),
        Interrupted(job.id, "its lease has ended", planned=True),
    ]
