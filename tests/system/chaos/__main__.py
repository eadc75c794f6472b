"""In tests/, `python -m system.chaos SEED` prints one history, and `python -m system.chaos FIRST COUNT` lives many."""

import functools
import multiprocessing
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from system.chaos.faulty_store import FaultyStore
from system.chaos.invariants import InvariantError
from system.chaos.world import World

#: Seconds of CPU. A history takes a fraction of one.
ENDLESS = 30


@functools.cache
def store_in(folder):
    return FaultyStore(Path(tempfile.mkdtemp(dir=folder)))


def interrupt(_, frame):
    raise InvariantError("every step ends", *traceback.format_stack(frame, 3))


def live(folder, seed):
    world = World(store_in(folder), seed)
    signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, ENDLESS)
    try:
        world.live()
    except InvariantError as broken:
        return seed, broken.args, world.totals()
    return seed, None, world.totals()


def main(folder, first, count=None):
    if count is None:
        world = World(store_in(folder), first)
        try:
            world.live()
        except InvariantError as broken:
            del broken.__notes__
            print(world.story(), "".join(traceback.format_exception(broken)), sep="\n")
            return 1
        print(world.story())
        return 0
    totals = Counter(broken=0)
    with multiprocessing.Pool() as pool:
        for seed, broken, counts in pool.imap_unordered(
            functools.partial(live, folder), range(first, first + count), 10
        ):
            totals.update(counts, seeds=1, broken=bool(broken))
            if broken:
                print(f"Seed {seed} breaks a promise:", *broken, flush=True)
    print(", ".join(f"{number:,} {name}" for name, number in totals.items()))
    return int(totals["broken"] > 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="chaos-") as scratch:
        sys.exit(main(scratch, *map(int, sys.argv[1:])))
