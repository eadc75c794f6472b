"""Runs launches under leases. It renews them, and if it cannot, stops the launches before another may start them."""

import asyncio
import contextlib
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn, Protocol

from msgspec.structs import replace

from windward.executors.posting import PostingLink
from windward.protocol.jobs import Work
from windward.protocol.parents import PATIENCE_VARIABLE
from windward.protocol.reports import Interrupted
from windward.protocol.requests import Reply
from windward.protocol.workers import LAST_SERIAL, Post, Progress, Renewal
from windward.supervisor.seats import Seat
from windward.supervisor.supervisor import Supervisor
from windward.supervisor.watch import Watch, Watches

RENEW_SECONDS = 2.0
#: A renewal that takes longer counts as failed.
RENEWAL_PATIENCE = 3.0
#: Before a lease ends: TERM, then KILL, and in case this process is frozen, the warm parent's own TERM.
STOP_AHEAD, KILL_AHEAD, BACKSTOP_AHEAD = 10.0, 5.0, 6.0


class Office(Protocol):
    """The servers, as a holder of leases sees them."""

    async def post(self, post: Post) -> Reply:
        """Returns once it is answered, however long that takes. If the lease is over, the reply is a refusal."""

    async def renew(self) -> Renewal | None:
        """One try, of at most `RENEWAL_PATIENCE`."""


def backstop(lease_seconds: float) -> dict[str, str]:
    """For the environment of a crew's runners."""
    return {PATIENCE_VARIABLE: str(lease_seconds - BACKSTOP_AHEAD)}


@dataclass
class _Lease:
    #: When it was last known to be ours, on the monotonic clock.
    since: float
    seconds: float


class Crew(Watches):
    def __init__(self, office: Office, seat: Seat, group: asyncio.TaskGroup, on_renewal: Callable[[], None]) -> None:
        super().__init__(group)
        self._office, self._seat, self._on_renewal = office, seat, on_renewal
        self._leases: dict[str, _Lease] = {}
        self._claiming: list[str] = []
        self._disowning: set[str] = set()

    @contextlib.contextmanager
    def claiming(self, launch: str) -> Iterator[None]:
        """Meanwhile its lease may be ours without a process, and must not be taken for one of a former life."""
        self._claiming.append(launch)
        try:
            yield
        finally:
            self._claiming.remove(launch)

    def has(self, launch: str) -> bool:
        return launch in self._watches or launch in self._claiming or launch in self._disowning

    def launch(
        self,
        job: Work,
        supervisor: Supervisor,
        since: float,
        lease_seconds: float,
        on_progress: Callable[[Progress], None] = lambda _: None,
    ) -> asyncio.Task[None]:
        """`since` is a time, on the monotonic clock, at which the lease had not begun yet."""
        log = f"{job.id}/{uuid.uuid4().hex}.log"
        link = PostingLink(job.id, self._seat.spool / log, self._office.post)
        link.on_progress = on_progress
        watch = Watch(supervisor.linked_to(link, self._seat.spool), replace(job, log=log))
        if job.id in self._disowning:  # Its commit was confirmed late, and the scheduler is about to start another.
            watch.stop("its lease has ended")
        self._leases[job.id] = _Lease(since, lease_seconds)
        return self._begin(job.id, watch, self._see_through(job.id, watch, link))

    async def keep_leases(self) -> NoReturn:
        self._group.create_task(self._stop_in_time())
        while True:
            began = time.monotonic()
            await self._renew()
            await asyncio.sleep(began + RENEW_SECONDS - time.monotonic())

    async def _see_through(self, launch: str, watch: Watch, link: PostingLink) -> None:
        # This process may have been frozen since it got the lease, and another may be running the task by now.
        while time.monotonic() - self._leases[launch].since > RENEWAL_PATIENCE and not watch.is_stopped:
            if not await self._renew():
                await asyncio.sleep(RENEW_SECONDS)
        posting = self._group.create_task(link.keep_posting())
        try:
            await watch.run()
        finally:
            posting.cancel()
            del self._leases[launch]
            shutil.rmtree(self._seat.spool / launch, ignore_errors=True)

    async def _renew(self) -> bool:
        asked_at, running, claiming = time.monotonic(), dict(self._watches), set(self._claiming)
        if not (renewal := await self._office.renew()) or time.monotonic() - asked_at > RENEWAL_PATIENCE:
            return False
        self._on_renewal()
        for launch, (watch, _) in running.items():
            if why := renewal.leases.get(launch, "its lease has ended"):
                watch.stop(why, None if launch in renewal.leases else 1)
            if launch in renewal.leases and (lease := self._leases.get(launch)):
                lease.since = max(asked_at, lease.since)
        for launch in renewal.leases.keys() - running.keys() - claiming:
            if not self.has(launch):
                self._disowning.add(launch)
                self._group.create_task(self._disown(launch))
        return True

    async def _disown(self, launch: str) -> None:
        """It is from before a restart. Taking the seat has ended its process."""
        await self._office.post(
            Post(launch=launch, serial=LAST_SERIAL, asked=Interrupted(launch, "its supervisor died"))
        )
        self._disowning.discard(launch)

    async def _stop_in_time(self) -> NoReturn:
        while True:
            await asyncio.sleep(0.5)
            for launch, lease in self._leases.items():
                if (left := lease.since + lease.seconds - time.monotonic()) < STOP_AHEAD:
                    why = f"no server could be reached for {lease.seconds - STOP_AHEAD:g} s"
                    self._watches[launch][0].stop(why, max(left - KILL_AHEAD, 0.1))
