"""A server accepts a worker by its protocol, whatever its version."""

import asyncio
import contextlib
from datetime import UTC, datetime

import pytest

from windward.model.errors import WindwardError
from windward.model.nodes import Node, NodeKind
from windward.model.version import VERSION
from windward.protocol import worker_api
from windward.worker.http_client import HttpClient

from support.web_client import WebClient

WORKER = Node(id="w", kind=NodeKind.WORKER, name="w", started_at=datetime(2026, 1, 1, tzinfo=UTC))


def test_only_workers_of_an_accepted_protocol_connect(windward, monkeypatch):
    async def greet():
        async with contextlib.aclosing(HttpClient(f"http://127.0.0.1:{windward.port}", "secret")) as client:
            await client.greet(WORKER)

    windward.start()
    asyncio.run(greet())

    monkeypatch.setattr(worker_api, "PROTOCOL", worker_api.PROTOCOL + 1)
    with pytest.raises(WindwardError, match=r"the worker uses protocol \d+\. Upgrade every server first\.$"):
        asyncio.run(greet())

    # 0.1.0 sends its version and no protocol. It shows the text of a response that has the version's header.
    response = WebClient(windward, "secret").send("POST", "/workers/renew", headers={"Windward-Version": VERSION})
    assert (response.status_code, response.headers["Windward-Version"]) == (409, VERSION)
    assert response.text.endswith("from before protocol 1. Upgrade the worker")
