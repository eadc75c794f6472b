"""The path of workers' messages from a standby through the inbox to the leader, and of their replies."""

import asyncio
import threading
from datetime import timedelta

import pytest

from windward import DAG
from windward.async_utils import service_group
from windward.client import wake_leader
from windward.protocol import wire
from windward.protocol.task_api import PushXCom
from windward.protocol.worker_api import Claim, TaskMessage
from windward.scheduler.messages import InboxMessage
from windward.server.inbox_reader import InboxReader
from windward.server.worker_api import LeaderProxy
from windward.store import inbox, xcoms
from windward.store.cluster import LeadershipLostError

from support.simulation import Simulation, work
from support.statements import recorded_statements


@pytest.fixture
def sim(airflow3, tmp_path):
    """A scheduler that has offered 12 tasks to workers."""
    sim = Simulation(tmp_path, executor="CeleryExecutor", parallelism=12)
    with DAG("d", schedule=None) as dag:
        for number in range(12):
            work(f"t{number}")
    sim.trigger(dag)
    with sim.store:
        yield sim


def forward(sim, messages):
    """Send messages as a standby does, and return the replies and the messages that the leader handled."""
    handled = []

    async def handle(message):
        handled.append(message.command)
        wake_leader(sim.store.home)  # The inbox is read again while this message is in progress.
        await asyncio.sleep(0.01)
        sim.send(message)

    async def main():
        proxy = LeaderProxy(sim.store)
        async with service_group() as group, asyncio.timeout(30):
            group.create_task(proxy.poll_replies())
            group.create_task(InboxReader(sim.store, sim.scheduler.epoch, handle).run(group))
            return await asyncio.gather(*map(proxy.send, messages))

    return asyncio.run(main()), handled


def test_each_message_is_handled_once_and_its_sender_gets_its_reply(sim):
    claims = [Claim(launch, "worker") for launch in sim.scheduler.state.leases]

    replies, handled = forward(sim, claims)

    assert [reply.unwrap(Claim.reply_type)[0].id for reply in replies] == [claim.launch for claim in claims]
    assert sorted(claim.launch for claim in handled) == sorted(claim.launch for claim in claims)


def test_a_large_message_arrives_beside_a_small_one(sim):
    values = [b"1", b"2" * (inbox.SMALL_COMMAND_BYTES + 1)]
    tasks = dict(list(sim.scheduler.state.launches.items())[:2])
    messages = []
    for launch, value in zip(tasks, values, strict=True):
        sim.ask(Claim(launch, "worker"))
        messages.append(TaskMessage(launch=launch, serial=1, request=PushXCom(launch, "k", value), holder="worker"))

    replies, _ = forward(sim, messages)

    assert [reply.error for reply in replies] == [None, None]
    with sim.store.read() as tx:
        assert [xcoms.get(tx, task.record.key, "k").value for task in tasks.values()] == values


def test_the_inbox_is_not_read_in_the_event_loop_and_takes_one_insert(sim):
    with recorded_statements(sim.store) as statements:
        forward(sim, [Claim(launch, "worker") for launch in sim.scheduler.state.leases])

    reads = [statement for statement in statements if statement.sql.startswith("SELECT inbox.")]
    assert reads
    assert threading.current_thread() not in {statement.thread for statement in reads}
    assert sum("INSERT INTO inbox" in statement.sql for statement in statements) == 1


def test_many_forwarded_messages_cost_the_leader_as_many_statements_as_one(sim):
    def statements_for(launches):
        with sim.store.write() as tx:
            bodies = {launch: wire.encode(Claim(launch, "worker")) for launch in launches}
            inbox.add_forwarded(tx, bodies, timedelta(minutes=1))
        with recorded_statements(sim.store) as statements:
            with sim.store.read_statements() as tx:
                for command in inbox.unanswered_commands(tx):
                    sim.scheduler.submit(InboxMessage.decode(*command))
            sim.settle()
        with sim.store.read() as tx:
            assert inbox.replies(tx, launches).keys() == set(launches)
        return len(statements)

    first, second, *others = sim.scheduler.state.leases
    sim.ask(Claim(first, "worker"))  # The first claim in a run also reads the previous run.

    assert statements_for([second]) == statements_for(others)


def test_an_idle_leader_notices_that_it_was_replaced(sim):
    reader = InboxReader(sim.store, sim.scheduler.epoch, asyncio.sleep)
    sim.restart()

    async def main():
        async with service_group() as group, asyncio.timeout(30):
            await reader.run(group)

    with pytest.raises(LeadershipLostError):
        asyncio.run(main())
