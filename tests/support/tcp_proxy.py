"""A TCP link that a test can cut."""

import contextlib
import socket
import threading

#: When a trap cuts its connection: before the data arrives, or once it has and the answer is on its way.
BEFORE, AFTER = "before", "after"


class TcpProxy(contextlib.AbstractContextManager):
    """Leads from a port of its own to a port on loopback."""

    def __init__(self, to_port, host="127.0.0.1"):
        self._to_port, self._listener = to_port, socket.create_server((host, 0))
        self.port = self._listener.getsockname()[1]
        self._is_cut, self._open = False, set()
        #: Called with a connection's own dict and what its client sends. It may return `BEFORE` or `AFTER`.
        self.trap = lambda notes, data: None
        self._doomed = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __exit__(self, *_):
        self._is_cut = True
        self._hang_up(self._listener, *self._open)
        self._listener.close()

    @contextlib.contextmanager
    def cut(self):
        self._is_cut = True
        self._hang_up(*self._open)
        try:
            yield
        finally:
            self._is_cut = False

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, near):
        with contextlib.suppress(OSError), near, socket.create_connection(("127.0.0.1", self._to_port)) as far:
            self._open |= {near, far}
            if not self._is_cut:
                back = threading.Thread(target=self._pump, args=(far, near), daemon=True)
                back.start()
                self._pump(near, far, {})
                back.join()
            self._open -= {near, far}

    def _pump(self, source, sink, notes=None):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(1 << 16)) and source not in self._doomed:
                if (when := notes is not None and self.trap(notes, data)) == BEFORE:
                    break
                if when == AFTER:
                    self._doomed.add(sink)
                sink.sendall(data)
        self._hang_up(source, sink)

    def _hang_up(self, *ends):
        for end in ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
