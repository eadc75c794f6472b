import asyncio
import os
import subprocess
import sys

from windward.dag_processor import file_watch
from windward.settings import Settings


class QuietFolder:
    files = {}  # noqa: RUF012

    def has_unwatched_changes(self):
        return False

    def retry_failed(self):
        pass

    async def scan(self):
        pass


def test_a_stop_that_comes_together_with_a_file_event_is_not_lost(tmp_path, monkeypatch):
    async def stop_at_an_event():
        async def listen(path, hint):
            hint.set()
            await asyncio.sleep(0)
            watch.cancel()

        monkeypatch.setattr(file_watch, "_listen", listen)
        watch = asyncio.create_task(file_watch.watch_dag_folder(QuietFolder(), Settings(tmp_path)))
        await asyncio.wait([watch], timeout=30)
        return watch.cancelled()

    assert asyncio.run(stop_at_an_event())


WATCH_AND_WRITE = """
import asyncio, pathlib, sys, watchfiles
from windward.dag_processor import file_watch

async def main(root):
    watches, awatch, hint = [], watchfiles.awatch, asyncio.Event()
    watchfiles.awatch = lambda *paths, **options: watches.append(paths) or awatch(*paths, **options)
    listener = asyncio.create_task(file_watch._listen(root, hint))

    async def hinted():
        await asyncio.wait_for(hint.wait(), 30)
        hint.clear()

    await hinted()  # The recursive watch has failed.
    await hinted()  # The next one has begun.
    for folder in root.glob("team*"):
        (folder / "dag.py").touch()
        await hinted()
    print(len(watches))

asyncio.run(main(pathlib.Path(sys.argv[1])))
"""


def test_an_unreadable_subfolder_neither_restarts_the_watch_nor_hides_the_folders_beside_it(tmp_path):
    (tmp_path / "lost+found").mkdir(mode=0)
    for number in range(6):
        (tmp_path / f"team{number}").mkdir()
    # Root reads any folder, unless it gives up the right to.
    as_a_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []

    watches = subprocess.check_output([*as_a_user, sys.executable, "-c", WATCH_AND_WRITE, tmp_path], timeout=120)

    assert int(watches) == 2
