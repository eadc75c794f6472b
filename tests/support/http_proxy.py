"""A reverse proxy that serves an instance under a path, as an ingress does."""

import contextlib
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import urlsplit

from support import servers
from support.web_client import WebClient


@dataclass
class ReverseProxy:
    """The addresses of a running reverse proxy."""

    path: str
    #: Where the instance must listen.
    server_port: int = field(default_factory=servers.free_port)
    origin: str = ""
    #: The requests outside `path`, which a real proxy would send to another application.
    strays: list = field(default_factory=list)

    @property
    def url(self):
        return self.origin + self.path

    def caller(self, token=None):
        """Return a `WebClient` that sends its requests through the proxy."""
        client = WebClient(SimpleNamespace(port=urlsplit(self.origin).port), token)
        client.base = self.url
        return client


@contextlib.contextmanager
def reverse_proxy(path, *, strips_path=False, tls=None):
    """Forward the requests under `path` to `server_port`. With `strips_path`, remove that prefix from them."""
    proxy = ReverseProxy(path)

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            if not f"{urlsplit(self.path).path}/".startswith(f"{path}/"):
                proxy.strays.append(self.path)
                self.send_error(404)
                return
            target = "/" + self.path.removeprefix(path).removeprefix("/") if strips_path else self.path
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            connection = HTTPConnection(servers.HOST, proxy.server_port)
            with contextlib.closing(connection), contextlib.suppress(OSError):
                connection.request(self.command, target, body, dict(self.headers))
                response = connection.getresponse()
                self.send_response_only(response.status)
                for name, value in response.getheaders():
                    if name.lower() != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                while chunk := response.read1():
                    self.wfile.write(chunk)

        do_GET = do_POST = do_PATCH = do_DELETE = forward

        def log_message(self, *_):
            pass

    with servers.http(Handler, tls=tls) as proxy.origin:
        yield proxy
