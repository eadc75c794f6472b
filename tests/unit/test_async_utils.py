import asyncio
import contextlib

from windward.async_utils import service_group


def test_an_error_of_a_service_that_is_being_cancelled_does_not_undo_the_cancellation():
    async def fail_when_cancelled(started):
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            raise LookupError

    async def survive_errors(started):
        with contextlib.suppress(LookupError):
            async with service_group() as group:
                group.create_task(fail_when_cancelled(started))
                await asyncio.Event().wait()
        await asyncio.sleep(0)

    async def cancel():
        started = asyncio.Event()
        task = asyncio.create_task(survive_errors(started))
        await started.wait()
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(cancel())
