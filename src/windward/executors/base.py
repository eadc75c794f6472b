from typing import Protocol

from windward.protocol.jobs import Stop, Work


class Executor(Protocol):
    """Takes launches. Each one must lead to a last report, which says that its process is gone."""

    def launch(self, job: Work) -> None: ...

    def stop(self, order: Stop) -> None: ...

    async def shut_down(self) -> None:
        """Return when every launch has made its last report."""
