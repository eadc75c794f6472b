"""What the scheduler needs of an executor that sends launches elsewhere."""

from typing import Protocol

from windward.protocol.reports import Finished, Interrupted, NotStarted, OfferDelayed, OfferRevoked
from windward.protocol.worker_api import Offer, WorkerHeartbeat

#: The last three end the lease whoever holds it, and so are for when no process of the launch can be left.
ExecutorReport = OfferDelayed | OfferRevoked | NotStarted | Interrupted | Finished


class ExecutorListener(Protocol):
    #: The same for every server of one database.
    installation: str
    #: Higher for each scheduler than for the one before, which may not know yet that it has been replaced.
    epoch: int

    def tell(self, report: ExecutorReport) -> None: ...

    def on_worker_heartbeat(self, presence: WorkerHeartbeat) -> None: ...


class Executor(Protocol):
    """It gets a worker to claim each launch. The worker then reports to the servers, whichever of them schedules.

    One lives for as long as its server schedules. It is called in the scheduler's loop, and so must never block.
    """

    def offer(self, offer: Offer) -> None:
        """Called again when a node takes it, and for every launch whenever the scheduler reads its state afresh."""

    def release(self, launch: str) -> None:
        """Its lease is over."""

    async def run(self) -> None:
        """Begins after the first offers, which are all that there are. When it is cancelled, launches live on."""
