"""Hands each instance of a mapped task its own item, or a long list would be read and sent once for every item."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

import msgspec
from msgspec.structs import replace

from windward.protocol.requests import GetXComs, Reply, XComRow
from windward.store import xcoms
from windward.store.database import Store

#: A shorter one costs less to send than to look after.
LEAST_BYTES = 8 << 10
MOST_KEPT, KEPT_SECONDS = 8, 10


class LongLists:
    def __init__(self, store: Store, fetch: Callable[[GetXComs], Awaitable[Reply]]) -> None:
        self._store, self._fetch = store, fetch
        #: By the serial of each value.
        self._kept: dict[int, tuple[XComRow, list[msgspec.Raw]]] = {}

    async def answer(self, query: GetXComs, position: int) -> Reply:
        with self._store.read() as tx:
            serial = xcoms.serial_if_over(tx, query, LEAST_BYTES)
        if serial not in self._kept:
            whole = await self._fetch(query)
            if serial is not None and whole.error is None and len(self._kept) < MOST_KEPT:
                self._keep(serial, whole.unwrap(query.reply_type))
            return whole
        row, items = self._kept[serial]
        if position >= len(items):
            return Reply.of([row])
        return Reply.of([replace(row, value=bytes(items[position]), list_length=len(items))])

    def _keep(self, serial: int, rows: list[XComRow]) -> None:
        if not rows or serial in self._kept:
            return
        with contextlib.suppress(msgspec.DecodeError, RecursionError):  # It is no list, or one that only Python reads.
            # Only cut apart: the server never decodes a value.
            self._kept[serial] = rows[0], msgspec.json.decode(rows[0].value, type=list[msgspec.Raw])
            asyncio.get_running_loop().call_later(KEPT_SECONDS, self._kept.pop, serial)
