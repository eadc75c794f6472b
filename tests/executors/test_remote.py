import asyncio
import contextlib
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler

import msgspec
import pytest
import servers

from windward.executors import remote
from windward.model.fleet import Node, NodeKind
from windward.model.version import VERSION
from windward.protocol.workers import VERSION_HEADER, Renewal

WORKER = Node(id="w", kind=NodeKind.WORKER, name="w", started_at=datetime(2026, 1, 1, tzinfo=UTC))


def naming(live):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header(VERSION_HEADER, VERSION)
            self.end_headers()
            self.wfile.write(msgspec.msgpack.encode(Renewal({}, live)))

        def log_message(self, *_):
            pass

    return Handler


@pytest.mark.parametrize(("memory", "is_found"), [(remote.REMEMBER_SECONDS, True), (0, False)])
def test_a_server_that_was_missed_is_still_tried_for_a_while(monkeypatch, memory, is_found):
    monkeypatch.setattr(remote, "REMEMBER_SECONDS", memory)
    live = []

    async def renew_after_losing_the_first(other):
        with servers.http(naming(live)) as first:
            line = remote.Remote(first, "secret")
            for live[:] in ([first, other], [first]):
                await line.renew_for(WORKER)
        async with contextlib.aclosing(line):
            return [await line.renew_for(WORKER) is not None for _ in range(2)]

    with servers.http(naming(live)) as other:
        assert asyncio.run(renew_after_losing_the_first(other)) == [False, is_found]
