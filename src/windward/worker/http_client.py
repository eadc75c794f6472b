"""A worker's line to the servers. It stays with one for as long as that renews its leases, and then tries the next."""

import asyncio
import contextlib
import io
import ipaddress
import logging
import time
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from windward.model.errors import WindwardError
from windward.model.nodes import Node
from windward.model.version import VERSION
from windward.protocol import wire
from windward.protocol.task_api import Reply
from windward.protocol.worker_api import (
    LAUNCH_HEADER,
    PATH,
    VERSION_HEADER,
    ClaimRequest,
    ClaimResponse,
    HeartbeatResponse,
    SyncRequest,
    SyncResponse,
    TaskMessage,
)
from windward.worker.lease_holder import HEARTBEAT_TIMEOUT

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25
#: A request can be lost on a link that stays open, but a large XCom takes long. So each try gets twice the time.
FIRST_TIMEOUT, MAX_TIMEOUT = 20, 600
#: Machines start in any order.
STARTUP_TIMEOUT = 30
#: A server that stalled may be back before a worker hears of it. But after long, its address may be a stranger's.
REMEMBER_SECONDS = 120


class UnreachableError(Exception):
    pass


class VersionMismatchError(UnreachableError):
    """Something answers there, but no server of this version. During an upgrade, the next may be one."""


class RejectedError(WindwardError):
    pass


class HttpClient:
    def __init__(self, base_url: str, secret: str) -> None:
        self.is_reachable, self._is_refused = True, False
        self._first, self._servers = base_url, [base_url]
        self._last_named: dict[str, float] = {}
        self._requests: set[asyncio.Task[bytes]] = set()
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {secret}", VERSION_HEADER: VERSION},
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=HEARTBEAT_TIMEOUT),
            # The server closes a connection that has been idle for 5 s.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def greet(self, node: Node) -> None:
        """Raises unless there is a server of this version at `[api] base_url`."""
        deadline, fix = time.monotonic() + STARTUP_TIMEOUT, "Set [api] base_url to the address of a Windward server."
        while True:
            try:
                async with asyncio.timeout(HEARTBEAT_TIMEOUT):
                    await self._request("renew", node)
                return
            except VersionMismatchError as error:
                raise WindwardError(f"{self._first} cannot be used: {error}. {fix}") from None
            except (UnreachableError, TimeoutError) as error:
                if time.monotonic() > deadline:
                    raise WindwardError(
                        f"{self._first} cannot be reached ({str(error) or 'no answer'}). {fix}"
                    ) from None
            await asyncio.sleep(2 * RETRY_SECONDS)

    async def renew_for(self, node: Node) -> HeartbeatResponse | None:
        server = self._servers[0]
        try:
            async with asyncio.timeout(HEARTBEAT_TIMEOUT):
                renewal = msgspec.msgpack.decode(await self._request("renew", node), type=HeartbeatResponse)
        except (UnreachableError, RejectedError, TimeoutError) as error:
            if self.is_reachable:
                log.warning("The server %s cannot be used: %s", server, str(error) or "it does not answer")
            self.is_reachable = False
            self._turn_from(server)
            return None
        if not self.is_reachable:
            log.info("The server %s answers.", server)
        self.is_reachable = True
        self._learn(renewal.servers)
        return renewal

    async def claim(self, bid: ClaimRequest) -> ClaimResponse | None:
        try:
            assignment: ClaimResponse | None = await self._insist("claim", bid, ClaimResponse | None)
        except RejectedError as error:
            if not self._is_refused:
                log.warning("The server %s refuses a task: %s", self._servers[0], error)
            self._is_refused = True
            return None
        self._is_refused = False
        self._learn(assignment.servers if assignment else [])
        return assignment

    async def files(self, wanted: SyncRequest) -> SyncResponse:
        shipment: SyncResponse = await self._insist("files", wanted, SyncResponse)
        return shipment

    async def post(self, post: TaskMessage) -> Reply:
        try:
            reply: Reply = await self._insist("post", post, Reply)
        except RejectedError as error:
            return Reply(error=str(error))
        return reply

    async def _insist(self, what: str, body: object, answer: Any) -> Any:
        """Each of these can be repeated without harm."""
        patience = FIRST_TIMEOUT
        while True:
            server, request = self._servers[0], asyncio.create_task(self._request(what, body))
            # One that is large enough to make renewals late must get through in the end.
            if patience < MAX_TIMEOUT:
                self._requests.add(request)
            try:
                done, _ = await asyncio.wait([request], timeout=patience)
            finally:
                self._requests.discard(request)
                request.cancel()
            if not done or request.cancelled():
                patience = min(2 * patience, MAX_TIMEOUT)
                continue
            with contextlib.suppress(UnreachableError):
                return msgspec.msgpack.decode(request.result(), type=answer)
            self._turn_from(server)
            await asyncio.sleep(RETRY_SECONDS)

    def _learn(self, servers: list[str]) -> None:
        others = [url for url in servers if self._may_use(url)]
        if others:
            now = time.monotonic()
            lately = {url: then for url, then in self._last_named.items() if now - then < REMEMBER_SECONDS}
            self._last_named = lately | dict.fromkeys(others, now)
            self._servers = list(dict.fromkeys([self._servers[0], *others, *lately, self._first]))

    def _may_use(self, url: str) -> bool:
        """Return whether another server's address can stand in for `[api] base_url`."""
        if urlsplit(self._first).scheme == "https" and urlsplit(url).scheme != "https":
            return False  # Secrets would travel in clear, and to a server that was not verified.
        return is_loopback(self._first) or not is_loopback(url)

    def _turn_from(self, server: str) -> None:
        if server == self._servers[0] and len(self._servers) > 1:
            self._servers.append(self._servers.pop(0))
            for request in self._requests:
                request.cancel()

    async def _request(self, what: str, body: object) -> bytes:
        url, headers = f"{self._servers[0]}{PATH}/{what}", {LAUNCH_HEADER: getattr(body, "launch", "")}
        data = io.BytesIO(content) if len(content := wire.encode(body)) > 1 << 20 else content
        try:
            # A redirect would take the secret along.
            async with self._session.post(url, data=data, headers=headers, allow_redirects=False) as response:
                content = await response.read()
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
            raise VersionMismatchError("it is no http:// or https:// URL") from None
        except aiohttp.ClientConnectorCertificateError as error:
            raise VersionMismatchError(
                f"its certificate is not trusted ({error.certificate_error}). If a private CA issued it, "
                "set SSL_CERT_FILE to that CA's certificate"
            ) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UnreachableError(str(error) or type(error).__name__) from None
        is_ours = VERSION_HEADER in response.headers
        if is_ours and response.status == 200:
            return content
        if is_ours and response.status in (400, 403):
            raise RejectedError(content.decode())
        if response.status == 413:
            raise RejectedError(
                f"A proxy before {url} refuses a message this large. Raise its limit on a request's body."
            )
        said = content.decode() if is_ours else f"it answered {response.status} {response.reason}"
        raise (UnreachableError if response.status >= 500 else VersionMismatchError)(said)


def is_loopback(url: str) -> bool:
    """Such an address means something only on the server's own machine."""
    host = urlsplit(url).hostname or ""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback or ipaddress.ip_address(host).is_unspecified
    return host == "localhost"
