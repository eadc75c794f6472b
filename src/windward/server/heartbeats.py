"""Ends the leases of nodes that have fallen silent. It goes by its own monotonic clock, and so trusts no other."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import NoReturn

from windward.model.fleet import NodeKind
from windward.protocol.reports import Interrupted
from windward.protocol.workers import Presence
from windward.settings import Settings
from windward.store import nodes
from windward.store.database import Store, StoreUnavailableError
from windward.supervisor import seats

LOOK_SECONDS = 1.0
#: After an outage, holders get this long to come back with their results.
GRACE_SECONDS = 10.0
#: A worker's row is written when the worker has changed, and otherwise this often.
NOTE_SECONDS = 5.0


class LeaseMonitor:
    def __init__(self, store: Store, settings: Settings, tell: Callable[[Interrupted], None]) -> None:
        self._store, self._settings, self._tell = store, settings, tell
        #: When each lease was first seen with its holder's present count of renewals.
        self._since: dict[nodes.Held, float] = {}
        self._heard: dict[str, Presence] = {}
        self._noted: dict[str, tuple[Presence, float]] = {}

    def heard(self, presence: Presence) -> None:
        self._heard[presence.node.id] = presence

    async def keep_watch(self) -> NoReturn:
        calm_from = looked_at = time.monotonic()
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            began = time.monotonic()
            heard, self._heard = self._heard, {}
            with contextlib.suppress(StoreUnavailableError):
                held, seen, vacated = await asyncio.to_thread(self._look, list(heard.values()))
                if began - looked_at > GRACE_SECONDS:
                    calm_from = began
                looked_at, is_calm = began, began - calm_from > GRACE_SECONDS
                self._since = {each: self._since.get(each, time.monotonic()) for each in held}
                for each, since in self._since.items():
                    name, silence = _name_of(seen.get(each.holder)), began - since
                    if each.holder in vacated:
                        self._tell(Interrupted(each.launch, f"its {name} died"))
                    elif is_calm and silence > self._settings.scheduler.launch_lease_timeout:
                        self._tell(Interrupted(each.launch, f"its {name} was lost: it was silent for {silence:.0f} s"))

    def _look(self, heard: list[Presence]) -> tuple[list[nodes.Held], dict[str, nodes.Seen], set[str]]:
        with self._store.read() as tx:
            held, seen = nodes.held(tx), {each.node.id: each for each in nodes.listing(tx)}
        holders = {each.holder for each in held}
        gone = [key for key, each in seen.items() if key not in holders and _is_forgotten(each)]
        self._note(heard, gone)
        # A node of this very home need not be waited for: its seat shows at once that it is dead.
        timeout = self._settings.scheduler.lease_timeout
        silent = {
            each.node.kind for key, each in seen.items() if key in holders and each.silence.total_seconds() > timeout
        }
        return held, seen, {node for kind in silent for node in seats.vacated(self._settings.home, kind)}

    def _note(self, heard: list[Presence], gone: list[str]) -> None:
        now = time.monotonic()
        self._noted = {key: each for key, each in self._noted.items() if now - each[1] < NOTE_SECONDS}
        news = [
            each
            for each in heard
            if each.gone or each.node.id not in self._noted or self._noted[each.node.id][0].node != each.node
        ]
        if news or gone:
            with self._store.jot() as tx:
                for each in news:
                    nodes.put(tx, each.node)
                for key in (*gone, *(each.node.id for each in news if each.gone)):
                    nodes.remove(tx, key)
        self._noted |= {each.node.id: (each, now) for each in news}


def _is_forgotten(seen: nodes.Seen) -> bool:
    return seen.node.kind is NodeKind.POD or seen.silence > nodes.FORGOTTEN_AFTER


def _name_of(seen: nodes.Seen | None) -> str:
    return f"{seen.node.kind} {seen.node.name}" if seen else "worker"
