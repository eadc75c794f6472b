"""A TCP proxy whose connections a test can break."""

import contextlib
import socket
import threading

#: When a trap breaks its connection: before the server gets the data, or after that but before the client gets a reply.
BEFORE, AFTER = "before", "after"


class TcpProxy(contextlib.AbstractContextManager):
    """Listens on `port`, and forwards each connection to `to_port` on the loopback address."""

    def __init__(self, to_port, host="127.0.0.1"):
        self._to_port, self._listener = to_port, socket.create_server((host, 0))
        self.port = self._listener.getsockname()[1]
        self._is_cut, self._open = False, set()
        #: Called with a dict that lasts for the connection, and the client's data. It may return `BEFORE` or `AFTER`.
        self.trap = lambda state, data: None
        #: Sockets whose next data breaks the connection, and sockets whose data is dropped.
        self._breaking, self._silent = set(), set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __exit__(self, *_):
        self._is_cut = True
        self._shut_down(self._listener, *self._open)
        self._listener.close()

    @contextlib.contextmanager
    def cut(self):
        """Break the open connections, and close each new one until the block ends."""
        self._is_cut = True
        self._shut_down(*self._open)
        try:
            yield
        finally:
            self._is_cut = False

    def silence(self):
        """Keep the current connections open, but forward no more data on them."""
        self._silent = set(self._open)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(("127.0.0.1", self._to_port)) as server:
            self._open |= {client, server}
            if not self._is_cut:
                back = threading.Thread(target=self._forward, args=(server, client), daemon=True)
                back.start()
                self._forward(client, server, {})
                back.join()
            self._open -= {client, server}

    def _forward(self, source, sink, state=None):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(1 << 16)) and source not in self._breaking:
                when = None if state is None else self.trap(state, data)
                if when == BEFORE:
                    break
                if when == AFTER:
                    self._breaking.add(sink)
                if source not in self._silent:
                    sink.sendall(data)
        self._shut_down(source, sink)

    def _shut_down(self, *ends):
        for end in ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
