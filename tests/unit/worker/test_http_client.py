import asyncio
import contextlib
import ssl
from datetime import UTC, datetime
from functools import partial
from http.server import BaseHTTPRequestHandler

import aiohttp
import msgspec
import pytest

from windward.model.errors import WindwardError
from windward.model.nodes import Node, NodeKind
from windward.model.version import VERSION
from windward.protocol.worker_api import VERSION_HEADER, HeartbeatResponse
from windward.worker import http_client

from support import servers

WORKER = Node(id="w", kind=NodeKind.WORKER, name="w", started_at=datetime(2026, 1, 1, tzinfo=UTC))


def naming(live):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header(VERSION_HEADER, VERSION)
            self.end_headers()
            self.wfile.write(msgspec.msgpack.encode(HeartbeatResponse({}, live)))

        def log_message(self, *_):
            pass

    return Handler


@pytest.mark.parametrize(("memory", "is_found"), [(http_client.REMEMBER_SECONDS, True), (0, False)])
def test_an_unreachable_server_is_still_tried_for_a_while(monkeypatch, memory, is_found):
    monkeypatch.setattr(http_client, "REMEMBER_SECONDS", memory)
    live = []

    async def renew_after_losing_the_first(other):
        with servers.http(naming(live)) as first:
            line = http_client.HttpClient(first, "secret")
            for live[:] in ([first, other], [first]):
                await line.heartbeat(WORKER)
        async with contextlib.aclosing(line):
            return [await line.heartbeat(WORKER) is not None for _ in range(2)]

    with servers.http(naming(live)) as other:
        assert asyncio.run(renew_after_losing_the_first(other)) == [False, is_found]


def test_a_certificate_that_is_not_trusted_stops_the_start_at_once(tmp_path):
    async def greet(url):
        async with contextlib.aclosing(http_client.HttpClient(url, "secret")) as client:
            await client.greet(WORKER)

    context, _ = servers.certificate(tmp_path)
    with (
        servers.http(naming([]), tls=context) as url,
        pytest.raises(WindwardError, match=r"not trusted.*SSL_CERT_FILE"),
    ):
        asyncio.run(greet(url))


def test_a_worker_that_was_given_https_never_turns_to_a_server_without_it(tmp_path, monkeypatch):
    context, authority = servers.certificate(tmp_path)
    trusting = partial(aiohttp.TCPConnector, ssl=ssl.create_default_context(cafile=authority))
    monkeypatch.setattr(aiohttp, "TCPConnector", trusting)

    async def renewals(plain):
        with servers.http(naming([plain]), tls=context) as first:
            client = http_client.HttpClient(first, "secret")
            before = await client.heartbeat(WORKER)
        async with contextlib.aclosing(client):
            return [before, await client.heartbeat(WORKER), await client.heartbeat(WORKER)]

    with servers.http(naming([])) as plain:
        assert [renewal is not None for renewal in asyncio.run(renewals(plain))] == [True, False, False]
