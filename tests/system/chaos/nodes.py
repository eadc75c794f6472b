"""The nodes that run processes, and their leases. They keep the rules of `Crew` and `monitor`, without the timers."""

from windward.protocol.reports import Interrupted
from windward.protocol.worker_api import LAST_SERIAL, Claim, TaskMessage

from system.chaos.processes import Process

WORKERS = ("w1", "w2")


class Nodes:
    def __init__(self, world):
        self.processes = []
        self._world, self._dice = world, world.dice
        #: Letters, by launch and node.
        self._claims, self._disownings = {}, {}
        #: The leases, with their holders, that have run out.
        self._expired = set()
        #: Jobs that have been claimed in the step under way, each with its node.
        self._arrivals = []

    def on(self, node):
        return [each for each in self.processes if each.node == node]

    def start(self, job, node):
        if (job.id, node) not in self._disownings and (job.id, node) not in self._expired:
            self.processes.append(Process(self._world, job, node, leased=self._world.is_shared or node in WORKERS))

    def advance_a_process(self):
        process = self._dice.choice(self.processes)
        process.go_on()
        if process.is_over:
            self.processes.remove(process)

    def lose(self, node):
        for process in self.on(node):
            process.kill()
            self.processes.remove(process)
        self._claims = {key: letter for key, letter in self._claims.items() if key[1] != node}

    def claim(self, launch):
        """A broker may hand one message to several workers, or to one several times."""
        key = launch, self._dice.choice(WORKERS)
        if key in self._claims:
            self._world.mail.insist(self._claims[key])
        elif all(each.job.id != launch for each in self.on(key[1])) and key not in self._disownings:
            letter = self._claims[key] = self._world.mail.send(Claim(*key), lambda _: self._claimed(key, letter))

    def renew(self):
        """Each node learns which leases it has."""
        world = self._world
        for letter in self._claims.values():
            world.mail.insist(letter)
        held = {(lease.id, lease.holder): lease for lease in world.stored.leases if lease.holder}
        for process in self.processes:
            lease = held.pop((process.job.id, process.node), None)
            if (lease and lease.stop) or (not lease and (world.is_shared or process.node in WORKERS)):
                process.stop("its lease says so")
        for launch, node in (key for key in held if key not in self._claims):
            if letter := self._disownings.get((launch, node)):
                world.mail.insist(letter)
            else:
                report = Interrupted(launch, "its supervisor died")
                post = TaskMessage(launch=launch, serial=LAST_SERIAL, holder=node, request=report)
                self._disownings[launch, node] = world.mail.send(post)

    def cut_off(self, node):
        """It has been silent for a whole lease, and has stopped its processes by now."""
        world = self._world
        world.note(f"{node} is lost")
        self.lose(node)
        for lease in (each for each in world.stored.leases if each.holder == node):
            self._expired.add((lease.id, node))
            world.mail.send(Interrupted(lease.id, "its worker was lost"))

    def _claimed(self, key, letter):
        if self._claims.get(key) is letter:
            del self._claims[key]
            if answer := letter.reply.unwrap(Claim.reply_type):
                self._arrivals.append((answer[0], key[1]))

    def start_arrivals(self):
        while self._arrivals:
            self.start(*self._arrivals.pop(0))
