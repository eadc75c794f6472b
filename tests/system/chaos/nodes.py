"""Simulated nodes with their processes and leases. They act like the real workers and servers, without the timers."""

from windward.protocol.reports import Interrupted
from windward.protocol.worker_api import LAST_SERIAL, Claim, TaskMessage

from system.chaos.processes import Process

WORKERS = ("w1", "w2")


class Nodes:
    def __init__(self, world):
        self.processes = []
        self._world, self._rng = world, world.rng
        #: The envelopes that claim a launch and that give one back, by launch id and node.
        self._claims, self._releases = {}, {}
        #: The expired leases, as (launch id, node).
        self._expired = set()
        #: Jobs that have been claimed in the current step, each with its node.
        self._arrivals = []

    def on(self, node):
        """Return the processes on a node."""
        return [process for process in self.processes if process.node == node]

    def start(self, job, node):
        if (job.id, node) not in self._releases and (job.id, node) not in self._expired:
            self.processes.append(Process(self._world, job, node, leased=self._world.is_shared or node in WORKERS))

    def advance_a_process(self):
        process = self._rng.choice(self.processes)
        process.advance()
        if process.is_over:
            self.processes.remove(process)

    def lose(self, node):
        """Kill the node's processes and forget its claims, as a crash does."""
        for process in self.on(node):
            process.kill()
            self.processes.remove(process)
        self._claims = {key: envelope for key, envelope in self._claims.items() if key[1] != node}

    def claim(self, launch):
        """Have a random worker claim a launch. A broker may deliver a message to several workers, or several times."""
        key = launch, self._rng.choice(WORKERS)
        if key in self._claims:
            self._world.network.resend(self._claims[key])
        elif all(process.job.id != launch for process in self.on(key[1])) and key not in self._releases:
            envelope = self._claims[key] = self._world.network.send(Claim(*key), lambda _: self._claimed(key, envelope))

    def heartbeat(self):
        """Tell each node its leases. It stops the processes that have none, and gives back leases with no process."""
        world = self._world
        for envelope in self._claims.values():
            world.network.resend(envelope)
        held = {(lease.id, lease.holder): lease for lease in world.stored.leases if lease.holder}
        for process in self.processes:
            lease = held.pop((process.job.id, process.node), None)
            if (lease and lease.stop) or (not lease and (world.is_shared or process.node in WORKERS)):
                process.stop("its lease says so")
        for launch, node in (key for key in held if key not in self._claims):
            if envelope := self._releases.get((launch, node)):
                world.network.resend(envelope)
            else:
                report = Interrupted(launch, "its supervisor died")
                post = TaskMessage(launch=launch, serial=LAST_SERIAL, holder=node, request=report)
                self._releases[launch, node] = world.network.send(post)

    def expire_leases(self, node):
        """Expire a node's leases. By then it has stopped its processes."""
        world = self._world
        world.log(f"{node} is lost")
        self.lose(node)
        for lease in (lease for lease in world.stored.leases if lease.holder == node):
            self._expired.add((lease.id, node))
            world.network.send(Interrupted(lease.id, "its worker was lost"))

    def _claimed(self, key, envelope):
        if self._claims.get(key) is envelope:
            del self._claims[key]
            if answer := envelope.reply.unwrap(Claim.reply_type):
                self._arrivals.append((answer[0], key[1]))

    def start_arrivals(self):
        while self._arrivals:
            self.start(*self._arrivals.pop(0))
