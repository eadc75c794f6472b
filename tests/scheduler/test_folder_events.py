import asyncio

from windward.scheduler import folder_events
from windward.settings import Settings


class QuietFolder:
    files = {}  # noqa: RUF012

    def changed_unwatched(self):
        return False

    async def scan(self):
        pass


def test_a_stop_that_comes_together_with_a_file_event_is_not_lost(tmp_path, monkeypatch):
    async def stop_at_an_event():
        async def listen(path, hint):
            hint.set()
            await asyncio.sleep(0)
            watch.cancel()

        monkeypatch.setattr(folder_events, "_listen", listen)
        watch = asyncio.create_task(folder_events.watch(QuietFolder(), Settings(tmp_path)))
        await asyncio.wait([watch], timeout=30)
        return watch.cancelled()

    assert asyncio.run(stop_at_an_event())
