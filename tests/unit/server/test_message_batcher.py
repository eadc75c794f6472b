"""When workers' messages are passed to the scheduler, and in which batches."""

import asyncio

import pytest

from windward.protocol.commands import TriggerDagRun
from windward.protocol.reports import Finished, Outcome, Started
from windward.protocol.task_api import Reply
from windward.protocol.worker_api import Claim, TaskMessage
from windward.server.message_batcher import ACTIVE_SECONDS, MAX_DELAY_SECONDS, MessageBatcher
from windward.store.db.database import StoreUnavailableError

from support import virtual_time


class Leader:
    """Replies to each message with the id of its launch, and records the time and the size of each batch."""

    def __init__(self):
        self.batcher, self.batches, self.is_down = MessageBatcher(self._commit), [], False

    async def _commit(self, messages):
        self.batches.append((virtual_time.now(), len(messages)))
        if self.is_down:
            raise StoreUnavailableError("on purpose")
        if any(isinstance(getattr(message, "request", None), TriggerDagRun) for message in messages):
            await asyncio.sleep(5)
        return [ValueError() if message.launch == "bad" else Reply.of(message.launch) for message in messages]

    async def send(self, *messages):
        replies = await asyncio.gather(*map(self.batcher.submit, messages), return_exceptions=True)
        return [reply.unwrap(str) if isinstance(reply, Reply) else type(reply) for reply in replies]

    async def load(self):
        """Have 40 launches claimed, so that they are active, and return the time after that."""
        await self.send(*(Claim(str(number)) for number in range(40)))
        self.batches.clear()
        return virtual_time.now()


def started(launch):
    return TaskMessage(launch=launch, serial=1, progress=[Started(launch=launch)])


def finished(launch):
    return TaskMessage(launch=launch, serial=2, request=Finished(launch=launch, outcome=Outcome.SUCCESS))


@pytest.fixture
def leader():
    return Leader()


def test_no_message_of_a_chain_is_delayed(leader):
    async def chain():
        for launch in map(str, range(100)):
            for message in (Claim(launch), started(launch), finished(launch)):
                assert await leader.send(message) == [launch]

    virtual_time.run(chain())

    assert leader.batches == [(0, 1)] * 300


def test_under_load_a_batch_is_sent_when_it_is_full_or_old(leader):
    async def main():
        now, launches = await leader.load(), [str(number) for number in range(23)]

        assert await leader.send(*map(started, launches)) == launches
        assert leader.batches == [(now, 10), (now, 10), (now + MAX_DELAY_SECONDS, 3)]

    virtual_time.run(main())


def test_launches_that_run_quietly_delay_nothing(leader):
    async def main():
        await leader.load()
        await asyncio.sleep(2 * ACTIVE_SECONDS)
        now = virtual_time.now()
        await leader.send(Claim("new"))

        assert leader.batches == [(now, 1)]

    virtual_time.run(main())


def test_a_trigger_that_waits_for_a_parse_delays_no_other_message(leader):
    async def main():
        now = await leader.load()
        trigger = asyncio.create_task(leader.send(TaskMessage(launch="0", serial=1, request=TriggerDagRun(dag_id="d"))))
        await leader.send(started("1"))

        assert virtual_time.now() == now + MAX_DELAY_SECONDS
        assert await trigger == ["0"]

    virtual_time.run(main())


def test_an_error_reaches_each_sender_that_it_concerns(leader):
    async def main():
        await leader.load()
        assert await leader.send(started("0"), started("bad"), started("1")) == ["0", ValueError, "1"]

        leader.is_down = True
        assert await leader.send(started("2"), started("3")) == [StoreUnavailableError] * 2

    virtual_time.run(main())
