"""Serve HTTP from a thread, so that no request can block the scheduler's event loop."""

import contextlib
import errno
import socket
import sys
import threading
from collections.abc import Iterator

from windward.model.errors import WindwardError
from windward.web.core.context import AppState

#: How long the scheduler waits for a request's thread each time that it needs the GIL. The default is 5 ms.
SWITCH_INTERVAL = 0.0002


def listen(host: str, port: int) -> socket.socket:
    """Open the listening socket. Raise with the cause and the fix if that fails."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"Port {port} is in use. Stop the program that uses it, or choose another with --port."
            raise WindwardError(message) from None
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise WindwardError(f"Cannot listen on {host}:{port}: {cause}. Check [api] host and port.") from None
    # Connections inherit this option. asyncio does not set it on a given socket, which delays each response by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextlib.contextmanager
def serve_in_thread(listener: socket.socket, app: AppState) -> Iterator[None]:
    """Serve the web application in a thread for as long as the block lasts."""
    sys.setswitchinterval(SWITCH_INTERVAL)
    thread = threading.Thread(target=_serve, args=(listener, app), name="web", daemon=True)
    thread.start()
    try:
        yield
    finally:
        app.closing.set()
        thread.join(2)


def _serve(listener: socket.socket, app: AppState) -> None:
    # Imported here, so that the first tasks do not wait for these slow imports.
    import uvicorn

    from windward.web.app import create_app

    class StoppableServer(uvicorn.Server):
        async def on_tick(self, counter: int) -> bool:
            return app.closing.is_set() or await super().on_tick(counter)

    config = uvicorn.Config(
        create_app(app),
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=1,
        forwarded_allow_ips=app.settings.api.trusted_proxies,
    )
    StoppableServer(config).run([listener])
