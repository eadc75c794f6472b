"""What user code may ask of the server while it runs for a page. It can read, and it changes nothing."""

from windward.protocol.commands import Write
from windward.protocol.reports import Report
from windward.protocol.requests import ClaimScratch, PushXCom, Query, Reply, SetState, SetVariable
from windward.scheduler.serving.transfers import Transfers
from windward.store.database import StoreUnavailableError


class ReadOnlyLink:
    def __init__(self, transfers: Transfers, scratch: str) -> None:
        """`scratch` is a temporary folder, which stands in for the run's own."""
        self._transfers, self._scratch = transfers, scratch

    async def ask(self, message: Query | Write | Report) -> Reply:
        if isinstance(message, Query):
            try:
                return await self._transfers.answer(message)
            except StoreUnavailableError as error:
                return Reply.refusing(error)
        if isinstance(message, ClaimScratch):
            return Reply.of(self._scratch)
        if isinstance(message, SetVariable | PushXCom | SetState):
            return Reply()  # Dropped and not refused, since a file that sets a Variable must still load.
        return Reply(error="A preview cannot change anything.")

    def tell(self, report: Report) -> None:
        raise AssertionError("a preview has no launch")
