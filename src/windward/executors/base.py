"""The interface between the scheduler and an executor that sends launches to other machines."""

from typing import Protocol

from windward.protocol.reports import Finished, Interrupted, NotStarted, OfferDelayed, OfferRevoked
from windward.protocol.worker_api import Offer, WorkerHeartbeat

#: The last three end the lease whoever holds it, so they may be sent only if no process of the launch is left.
ExecutorReport = OfferDelayed | OfferRevoked | NotStarted | Interrupted | Finished


class ExecutorListener(Protocol):
    """The leader, as an executor sees it."""

    #: The same for every server of one database.
    installation: str
    #: Higher for each leader than for the one before, which may not know yet that it has been replaced.
    epoch: int

    def tell(self, report: ExecutorReport) -> None:
        """Pass a report about a launch to the scheduler."""

    def on_worker_heartbeat(self, heartbeat: WorkerHeartbeat) -> None:
        """Record a worker's heartbeat that came through the broker."""


class Executor(Protocol):
    """Gets a worker to claim each launch. The worker then reports to the servers directly.

    An executor lives for as long as its server is the leader. It is called in the scheduler's loop, and must not block.
    """

    def offer(self, offer: Offer) -> None:
        """Offer a launch. This is called again when it is claimed, and whenever the scheduler reloads its state."""

    def release(self, launch: str) -> None:
        """Forget a launch whose lease has ended."""

    async def run(self) -> None:
        """Do the background work, once all existing launches have been offered. Cancelling it stops no launch."""
