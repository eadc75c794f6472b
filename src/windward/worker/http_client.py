"""A worker's HTTP client. It uses one server for as long as that answers heartbeats, and then tries the next."""

import asyncio
import contextlib
import errno
import io
import ipaddress
import logging
import time
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec
import tenacity

from windward.model.errors import WindwardError
from windward.model.nodes import Node
from windward.protocol import wire, worker_api
from windward.protocol.task_api import Reply
from windward.protocol.worker_api import Claim, ClaimResponse, HeartbeatResponse, SyncRequest, SyncResponse, TaskMessage
from windward.worker.lease_holder import HEARTBEAT_TIMEOUT

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25
#: The timeout doubles with each try: a lost request needs a quick retry, but a large XCom needs a long time.
FIRST_TIMEOUT, MAX_TIMEOUT = 20, 600
#: How long a starting worker waits for a server, since machines start in any order.
STARTUP_TIMEOUT = 30
#: How long a server that left the server list is still tried. It may have stalled, but its address may be reused later.
REMEMBER_SECONDS = 120


class UnreachableError(Exception):
    """No server answered the request. Another try, or another server, may succeed."""


class ServerDownError(UnreachableError):
    """The server's machine, or its proxy, answers that no server is there."""


class WrongServerError(UnreachableError):
    """What answers is not a trusted Windward server. The next address may be one."""


class IncompatibleServerError(UnreachableError):
    """The server does not accept this worker's protocol. During an upgrade, the next server may."""


class RejectedError(WindwardError):
    """A server or a proxy rejected the request, and would do so again."""


_TEMPORARY_ERRORS = (UnreachableError, ServerDownError, TimeoutError)


class HttpClient:
    """Sends a worker's requests, and fails over between the servers of an installation."""

    def __init__(self, base_url: str, secret: str) -> None:
        self.is_reachable, self._was_rejected = True, False
        self._base_url, self._servers = base_url, [base_url]
        #: The servers that were found to be down at their last heartbeat.
        self._down: set[str] = set()
        self._last_listed: dict[str, float] = {}
        self._requests: set[asyncio.Task[bytes]] = set()
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {secret}", worker_api.PROTOCOL_HEADER: str(worker_api.PROTOCOL)},
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=HEARTBEAT_TIMEOUT),
            # The server closes a connection that has been idle for 5 s.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
        )

    @property
    def servers_are_down(self) -> bool:
        """Whether every server is known to be down, and not merely cut off from this worker."""
        return self._down.issuperset(self._servers)

    async def aclose(self) -> None:
        await self._session.close()

    async def greet(self, node: Node) -> None:
        """Wait for a server at `[api] base_url`, and raise if there is none that accepts this worker."""
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(lambda error: type(error) in _TEMPORARY_ERRORS),
            stop=tenacity.stop_after_delay(STARTUP_TIMEOUT),
            wait=tenacity.wait_fixed(2 * RETRY_SECONDS),
            reraise=True,
        )
        fix = "Set [api] base_url to the address of a Windward server."
        try:
            await retrying(self._send_heartbeat, node)
        except IncompatibleServerError as error:
            raise WindwardError(f"{self._base_url} cannot be used: {error}.") from None
        except WrongServerError as error:
            raise WindwardError(f"{self._base_url} cannot be used: {error}. {fix}") from None
        except (UnreachableError, TimeoutError) as error:
            raise WindwardError(f"{self._base_url} cannot be reached ({str(error) or 'no answer'}). {fix}") from None

    async def heartbeat(self, node: Node) -> HeartbeatResponse | None:
        """Send one heartbeat. If it fails, switch to the next server and return None."""
        server = self._servers[0]
        try:
            response = msgspec.msgpack.decode(await self._send_heartbeat(node), type=HeartbeatResponse)
        except (UnreachableError, RejectedError, TimeoutError) as error:
            if self.is_reachable:
                log.warning("The server %s cannot be used: %s", server, str(error) or "it does not answer")
            self.is_reachable = False
            self._down = self._down | {server} if isinstance(error, ServerDownError) else self._down - {server}
            self._switch_from(server)
            return None
        if not self.is_reachable:
            log.info("The server %s is reachable.", server)
        self.is_reachable = True
        self._down.clear()
        self._update_servers(response.servers)
        return response

    async def claim(self, request: Claim) -> ClaimResponse | None:
        """Claim a launch. Return None if it is no longer on offer, or its token is rejected."""
        try:
            response: ClaimResponse | None = await self._retry_forever("claim", request, ClaimResponse | None)
        except RejectedError as error:
            if not self._was_rejected:
                log.warning("The server %s refuses a task: %s", self._servers[0], error)
            self._was_rejected = True
            return None
        self._was_rejected = False
        self._update_servers(response.servers if response else [])
        return response

    async def files(self, request: SyncRequest) -> SyncResponse:
        """Fetch the code that this worker's launches need."""
        response: SyncResponse = await self._retry_forever("files", request, SyncResponse)
        return response

    async def post(self, post: TaskMessage) -> Reply:
        """Send a launch's message until a server answers it."""
        try:
            reply: Reply = await self._retry_forever("post", post, Reply)
        except RejectedError as error:
            return Reply(error=str(error))
        return reply

    async def _send_heartbeat(self, node: Node) -> bytes:
        async with asyncio.timeout(HEARTBEAT_TIMEOUT):
            return await self._request("renew", node)

    async def _retry_forever(self, endpoint: str, body: object, reply_type: Any) -> Any:
        """Send a request until a server answers it, and return the decoded reply. It must be safe to repeat."""
        timeout = FIRST_TIMEOUT
        while True:
            server, request = self._servers[0], asyncio.create_task(self._request(endpoint, body))
            # A failover cancels the request, except at MAX_TIMEOUT: a large upload can itself cause failovers.
            if timeout < MAX_TIMEOUT:
                self._requests.add(request)
            try:
                done, _ = await asyncio.wait([request], timeout=timeout)
            finally:
                self._requests.discard(request)
                request.cancel()
            if not done or request.cancelled():
                timeout = min(2 * timeout, MAX_TIMEOUT)
                continue
            with contextlib.suppress(UnreachableError):
                return msgspec.msgpack.decode(request.result(), type=reply_type)
            self._switch_from(server)
            await asyncio.sleep(RETRY_SECONDS)

    def _update_servers(self, servers: list[str]) -> None:
        """Add the servers that a response lists, and drop those that have not been listed for a while."""
        others = [url for url in servers if self._may_use(url)]
        if others:
            now = time.monotonic()
            recent = {url: listed for url, listed in self._last_listed.items() if now - listed < REMEMBER_SECONDS}
            self._last_listed = recent | dict.fromkeys(others, now)
            self._servers = list(dict.fromkeys([self._servers[0], *others, *recent, self._base_url]))

    def _may_use(self, url: str) -> bool:
        """Return whether another server's address can stand in for `[api] base_url`."""
        if urlsplit(self._base_url).scheme == "https" and urlsplit(url).scheme != "https":
            return False  # Secrets would be sent unencrypted, to an unverified server.
        return is_loopback(self._base_url) or not is_loopback(url)

    def _switch_from(self, server: str) -> None:
        """Move on to the next server, and cancel the requests in flight so that they are sent there."""
        if server == self._servers[0] and len(self._servers) > 1:
            self._servers.append(self._servers.pop(0))
            for request in self._requests:
                request.cancel()

    async def _request(self, endpoint: str, body: object) -> bytes:
        url = f"{self._servers[0]}{worker_api.PATH}/{endpoint}"
        headers = {worker_api.LAUNCH_HEADER: getattr(body, "launch", "")}
        content = wire.encode(body)
        data = io.BytesIO(content) if len(content) > 1 << 20 else content
        try:
            # Following a redirect would send the secret to another address.
            async with self._session.post(url, data=data, headers=headers, allow_redirects=False) as response:
                content = await response.read()
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
            raise WrongServerError("it is not an http:// or https:// URL") from None
        except aiohttp.ClientConnectorCertificateError as error:
            raise WrongServerError(
                f"its certificate is not trusted ({error.certificate_error}). If a private CA issued it, "
                "set SSL_CERT_FILE to that CA's certificate"
            ) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            is_refused = isinstance(error, aiohttp.ClientConnectorError) and error.errno == errno.ECONNREFUSED
            raise (ServerDownError if is_refused else UnreachableError)(str(error) or type(error).__name__) from None
        is_ours = worker_api.VERSION_HEADER in response.headers
        if is_ours and response.status == 200:
            return content
        if is_ours and response.status in (400, 403):
            raise RejectedError(content.decode())
        if is_ours and response.status == 409:
            raise IncompatibleServerError(content.decode())
        if response.status == 413:
            raise RejectedError(f"A proxy in front of {url} rejects a request this large. Raise its body size limit.")
        message = content.decode() if is_ours else f"it answered {response.status} {response.reason}"
        if not is_ours and response.status in (502, 503):
            raise ServerDownError(message)
        raise (UnreachableError if response.status >= 500 else WrongServerError)(message)


def is_loopback(url: str) -> bool:
    """Return whether the URL works only on the server's own machine."""
    host = urlsplit(url).hostname or ""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback or ipaddress.ip_address(host).is_unspecified
    return host == "localhost"
