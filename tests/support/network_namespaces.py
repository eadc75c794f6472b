"""Simulated hosts: network namespaces that are joined by an isolated bridge."""

import contextlib
import os
import subprocess

from support import servers


class Host:
    """A network namespace with one address on the bridge."""

    def __init__(self, network, name, address):
        self.name, self.address, self._ip = name, address, network.ip
        #: Put this before a command to run it on this host.
        self.prefix = [network.program, "netns", "exec", name]

    @contextlib.contextmanager
    def disconnected(self):
        """Silently drop the host's packets until the block ends."""
        self._ip("link", "set", self.name, "nomaster")
        try:
            yield
        finally:
            self._ip("link", "set", self.name, "master", self.name.rpartition("-")[0])


class Network(contextlib.ExitStack):
    """A bridge to which `host` adds hosts. `address` is this process's address on it."""

    def __enter__(self):
        self.program = servers.find_program("iproute2", ["ip"], ["/usr/sbin"])
        if os.geteuid():
            servers.skip_or_fail("This makes network namespaces, so run it as root on Linux.")
        # 198.18.0.0/15 is set aside for tests.
        self._bridge, self._subnet, self._count = f"ww{os.getpid()}", f"198.18.{os.getpid() % 256}", 1
        self.address = f"{self._subnet}.1"
        self.ip("link", "add", self._bridge, "type", "bridge")
        self.callback(self.ip, "link", "delete", self._bridge)
        self.ip("address", "add", f"{self.address}/24", "dev", self._bridge)
        # A bridge would otherwise take the address of one of its ports, and change it when that one is removed.
        self.ip("link", "set", self._bridge, "address", "02:00:00:00:00:01", "up")
        return self

    def ip(self, *words):
        subprocess.run([self.program, *words], check=True)

    def host(self):
        self._count += 1
        name, address = f"{self._bridge}-{self._count}", f"{self._subnet}.{self._count}"
        self.ip("netns", "add", name)
        self.callback(self.ip, "netns", "delete", name)
        self.ip("link", "add", name, "type", "veth", "peer", "name", "eth0", "netns", name)
        self.ip("link", "set", name, "master", self._bridge, "up")
        self.ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            self.ip("-n", name, "link", "set", device, "up")
        return Host(self, name, address)
