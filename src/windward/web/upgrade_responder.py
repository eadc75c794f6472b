"""Answer HTTP requests while a server cannot use the database, because that has not been migrated yet."""

import contextlib
import socket
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import msgspec

from windward.model.ids import digest
from windward.model.version import AIRFLOW_VERSION, VERSION
from windward.protocol import worker_api

_MAX_BODY_BYTES = 4 << 20


class UpgradeResponder(ThreadingHTTPServer):
    """Renews workers' leases and answers liveness probes. Every other request gets a 503 with `status`."""

    def __init__(self, listener: socket.socket) -> None:
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.status = "it is starting"
        #: By node id, the leases as in a `HeartbeatResponse`. Set only while no other process can lead and end them.
        self.leases: dict[str, dict[str, str | None]] | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Answer requests in a thread for as long as the block lasts. The listening socket stays open."""
        threading.Thread(target=self.serve_forever, args=[0.05], name="upgrade", daemon=True).start()
        try:
            yield
        finally:
            self.leases = None
            self.shutdown()


class _Handler(BaseHTTPRequestHandler):
    server: UpgradeResponder
    timeout = 10

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        length = self.headers.get("Content-Length", "")
        if length.isdecimal():  # Closing a connection with unread data would reset it, and lose the response.
            self.rfile.read(min(int(length), _MAX_BODY_BYTES))
        status, content_type, content = self._response()
        self.send_response(status)
        self.send_header(worker_api.VERSION_HEADER, VERSION)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def log_message(self, format: str, *arguments: object) -> None:
        """Log no requests, like the web server."""

    def _response(self) -> tuple[int, str, bytes]:
        path, leases = urlsplit(self.path).path, self.server.leases
        if path.endswith("/api/v2/version"):
            versions = {"version": AIRFLOW_VERSION, "windward_version": VERSION, "git_version": None}
            return 200, "application/json", msgspec.json.encode(versions)
        if path.endswith(f"{worker_api.PATH}/renew") and leases is not None:
            if problem := worker_api.protocol_problem(self.headers.get(worker_api.PROTOCOL_HEADER)):
                return 409, "text/plain", problem.encode()
            holder = digest(self.headers.get("Authorization", "").removeprefix("Bearer "))
            response = worker_api.HeartbeatResponse(leases.get(holder, {}))
            return 200, "application/msgpack", msgspec.msgpack.encode(response)
        return 503, "text/plain", f"Windward is being upgraded: {self.server.status}".encode()
