"""What every request to one server shares."""

import threading
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property

from windward.scheduler.serving.server import Server
from windward.settings import Settings
from windward.store.database import Store
from windward.store.impatience import Impatience
from windward.store.log_reading import Log
from windward.web.throttle import Throttle

#: The scheduler's loop comes round every few seconds even when it is idle.
STALLED_SECONDS = 30
#: How long a request waits for a part of a log in object storage.
LOG_PATIENCE = 15


@dataclass(frozen=True)
class Site:
    settings: Settings
    store: Store
    server: Server
    throttle: Throttle = field(default_factory=Throttle)
    closing: threading.Event = field(default_factory=threading.Event)
    started_at: datetime = field(default_factory=lambda: datetime.now(UTC))

    @cached_property
    def _impatience(self) -> Impatience:
        return Impatience(min(self.settings.storage.timeout, LOG_PATIENCE))

    def log(self, name: str) -> Log:
        return Log(self.store, self.settings, name, self._impatience)

    @property
    def silence(self) -> timedelta:
        """How long ago the scheduler last came round with nothing wrong."""
        return timedelta(seconds=time.monotonic() - self.server.heartbeat)

    @property
    def is_scheduling(self) -> bool:
        return not self.server.trouble and self.silence.total_seconds() < STALLED_SECONDS
