"""Our subclasses of requests' classes. They are imported on first use, because requests is slow to import."""

import socket
from collections.abc import Collection
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from urllib3.connection import HTTPConnection


class Session(requests.Session):
    """A session that drops the connection's headers when it is redirected to another host."""

    #: The headers that came from the connection. They often hold a key, which is for its own host only.
    private_headers: Collection[str] = ()

    def rebuild_auth(self, prepared_request: requests.PreparedRequest, response: requests.Response) -> None:
        if self.should_strip_auth(response.request.url, prepared_request.url):  # type: ignore[no-untyped-call]
            for name in self.private_headers:
                prepared_request.headers.pop(name, None)
        super().rebuild_auth(prepared_request, response)  # type: ignore[no-untyped-call]


class KeepAliveAdapter(HTTPAdapter):
    """Enables TCP keep-alive, so that a gateway does not drop a connection whose response is slow."""

    def __init__(self, idle: int, count: int, interval: int) -> None:
        # On macOS, TCP_KEEPIDLE is called TCP_KEEPALIVE.
        timing = {"TCP_KEEPIDLE": idle, "TCP_KEEPALIVE": idle, "TCP_KEEPCNT": count, "TCP_KEEPINTVL": interval}
        known = {getattr(socket, name): value for name, value in timing.items() if hasattr(socket, name)}
        self._socket_options = [
            *HTTPConnection.default_socket_options,
            (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
            *((socket.IPPROTO_TCP, option, value) for option, value in known.items()),
        ]
        super().__init__()

    def init_poolmanager(self, *args: Any, **kwargs: Any) -> None:
        super().init_poolmanager(*args, socket_options=self._socket_options, **kwargs)
