"""In tests/, `python -m system.chaos SEED` prints one history, and `python -m system.chaos FIRST COUNT` checks many."""

import functools
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from windward.scheduler.scheduler import tune_garbage_collector

from system.chaos.faulty_store import FaultyStore
from system.chaos.invariants import InvariantError
from system.chaos.world import World

#: CPU seconds after which a history counts as hung. A normal one takes less than a second.
CPU_LIMIT = 30
SEEDS_PER_REPORT = 1000
#: A folder in memory, where Linux has one.
MEMORY_FOLDER = "/dev/shm"


@functools.cache
def store_in(folder):
    return FaultyStore(Path(tempfile.mkdtemp(dir=folder)))


def interrupt(_, frame):
    raise InvariantError("every step ends", *traceback.format_stack(frame, 3))


def check_seed(folder, seed):
    """Run one history. Return its seed, the violated invariant or None, and its totals."""
    world = World(store_in(folder), seed)
    signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_LIMIT)
    try:
        world.run()
    except InvariantError as broken:
        return seed, broken.args, world.totals()
    return seed, None, world.totals()


def main(folder, first, count=None):
    if count is None:
        world = World(store_in(folder), first)
        try:
            world.run()
        except InvariantError as broken:
            del broken.__notes__
            print(world.format_history(), "".join(traceback.format_exception(broken)), sep="\n")
            return 1
        print(world.format_history())
        return 0
    totals = Counter(broken=0)
    # One process for each core that it may use, so that `taskset` can limit them.
    processes = len(os.sched_getaffinity(0)) if sys.platform == "linux" else None
    with multiprocessing.get_context("fork").Pool(processes, tune_garbage_collector) as pool:
        # In order, so that each line of totals covers every seed up to its last.
        for seed, broken, counts in pool.imap(functools.partial(check_seed, folder), range(first, first + count), 10):
            totals.update(counts, seeds=1, broken=bool(broken))
            if broken:
                print(f"Seed {seed} violates an invariant:", *broken, flush=True)
            if totals["seeds"] % SEEDS_PER_REPORT == 0 or totals["seeds"] == count:
                figures = ", ".join(f"{number:,} {name}" for name, number in totals.items())
                print(f"Seeds {first} to {seed}: {figures}", flush=True)
    return int(totals["broken"] > 0)


if __name__ == "__main__":
    parent = MEMORY_FOLDER if os.access(MEMORY_FOLDER, os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="chaos-", dir=parent) as scratch:
        sys.exit(main(scratch, *map(int, sys.argv[1:])))
