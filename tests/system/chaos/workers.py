"""Simulated local and remote workers, with their processes and leases. They act like the real ones, without timers."""

from msgspec.structs import replace

from windward.executors.attached_worker import lost_launch_message
from windward.protocol.reports import Finished, Interrupted, TriggerFired
from windward.protocol.worker_api import LAST_SERIAL, Claim, TaskMessage

from system.chaos.network import Envelope
from system.chaos.processes import Process


class Worker:
    """What every worker does: it runs launches, and compares them with its leases at each heartbeat."""

    is_local = is_frozen = False

    def __init__(self, world, name):
        self.name, self.processes = name, []
        self._world = world
        #: The envelopes that give a lease back, by launch id.
        self._releases = {}
        #: The launches whose leases have expired.
        self._expired = set()

    def start(self, job):
        if job.id not in self._releases and job.id not in self._expired:
            self.processes.append(Process(self._world, job, self))

    def send(self, envelope):
        """Send a message, or send it again."""
        self._world.network.resend(envelope)

    def heartbeat(self, claiming=()):
        """Stop the processes that have no lease or must stop, and give back the leases that have no process."""
        held = {lease.id: lease for lease in self._world.stored.leases if lease.holder == self.name}
        for process in self.processes:
            lease = held.pop(process.job.id, None)
            if not lease or lease.stop:
                process.stop("its lease says so")
        for launch in held:
            if launch in claiming:
                continue
            if launch not in self._releases:
                report = Interrupted(launch, "it has no process")
                message = TaskMessage(launch=launch, serial=LAST_SERIAL, holder=self.name, request=report)
                self._releases[launch] = Envelope(message)
            self.send(self._releases[launch])

    def kill_fork_server(self):
        self._world.log(f"the fork server of {self.name} dies")
        for process in self.processes:
            process.kill_runner()

    def kill(self):
        """Kill the worker and its processes. Messages that it has sent can still arrive."""
        self._world.log(f"{self.name} dies")
        for process in self.processes:
            process.kill()
        self.processes = []

    def expire_leases(self):
        """Return the launches whose leases the worker holds, and never start one of them from now on."""
        launches = [lease.id for lease in self._world.stored.leases if lease.holder == self.name]
        self._expired.update(launches)
        return launches


class RemoteWorker(Worker):
    """A Celery worker. It claims its launches, and comes back under the same name when it is killed."""

    def __init__(self, world, name):
        super().__init__(world, name)
        self._claims = {}
        #: The jobs that have been claimed in the current step.
        self._arrivals = []

    def claim(self, launch):
        """Claim a launch. A broker may deliver a message to several workers, or several times."""
        if launch in self._claims:
            self.send(self._claims[launch])
        elif all(process.job.id != launch for process in self.processes) and launch not in self._releases:
            envelope = Envelope(Claim(launch, self.name), lambda _: self._claimed(launch, envelope))
            self._claims[launch] = envelope
            self.send(envelope)

    def start_arrivals(self):
        while self._arrivals:
            self.start(self._arrivals.pop(0))

    def heartbeat(self):
        for envelope in self._claims.values():
            self.send(envelope)
        super().heartbeat(claiming=self._claims)

    def kill(self):
        super().kill()
        self._claims = {}

    def lose(self):
        """Have the worker's leases expire. By then it has stopped its processes."""
        self.kill()
        for launch in self.expire_leases():
            self._world.network.send(Interrupted(launch, "its worker was lost"))

    def _claimed(self, launch, envelope):
        if self._claims.get(launch) is envelope:
            del self._claims[launch]
            if answer := envelope.reply.unwrap(Claim.reply_type):
                self._arrivals.append(answer[0])


class LocalWorker(Worker):
    """A local worker and its folder, which outlives it until a server has stored all that it holds."""

    is_local = True

    def __init__(self, world, server):
        super().__init__(world, f"{server.name}-{world.new_id()}")
        #: It gets new work only from the server that started it, and only while their connection lasts.
        self.is_connected = True
        self.has_ended = False
        #: The waits whose triggers run here. A dict, since a set's order would not be determined by the seed.
        self.triggers = {}
        self.outbox = []
        #: For each running launch, the reports that it has recorded, in order.
        self.journals = {}
        self.server, self._journals_are_complete = server, True
        #: What its server has sent while it was frozen.
        self._unread = []
        #: The envelopes in which a server reports the launches that were lost with the worker.
        self._lost_launches = None

    def actions(self):
        """Yield the ordinary things that the worker, or a server on its behalf, can do next, each with its weight."""
        server = self.server
        if self.is_frozen:
            yield self._thaw, 2
            if server.is_up:
                yield self.kill, 1
        elif self.has_ended:
            if server.is_up and server.worker is not self:
                yield self._clean_up, 15
        else:
            if self.triggers:
                yield self._fire_a_trigger, 3
            if self.outbox and self.can_reach_a_server:
                yield self._deliver_outbox, 20
            if not (self.is_connected or self.processes or self.triggers):
                yield self._exit, 10

    @property
    def can_reach_a_server(self):
        """Whether its home has a server, or else a shared database lets it start a relay."""
        return self.server.is_up or self._world.is_shared

    def receive(self, action, *arguments):
        """Carry out a server's order, now or when the worker thaws."""
        if self.is_frozen:
            self._unread.append((action, arguments))
        elif not self.has_ended:
            action(*arguments)

    def start_trigger(self, wait):
        self.triggers[wait] = None

    def stop(self, order):
        self.triggers.pop(order.launch, None)
        for process in self.processes:
            if process.job.id == order.launch:
                process.stop(order.why)

    def drain(self, stop_tasks):
        self.triggers = {}
        for process in self.processes:
            if stop_tasks or process.is_asleep:
                process.stop("the server was stopped")

    def send(self, envelope):
        """Send a message after all that is in the outbox. One that may wait there does so if no server confirms it."""
        if envelope.is_stored:
            return
        is_blocked = self.outbox or not self.can_reach_a_server
        if envelope.is_durable and (is_blocked or (envelope.copies and self._world.has_fault(0.1))):
            self._store(envelope)
        elif not is_blocked:
            super().send(envelope)

    def heartbeat(self):
        if self.is_frozen or self.has_ended or not self.can_reach_a_server:
            return
        if self._world.leader is not self.server:  # The leader is on another machine, and runs the triggers there.
            self.triggers = {}
        super().heartbeat()

    def freeze(self):
        if not self.has_ended:
            self._world.log(f"{self.name} is frozen")
            self.is_frozen = True

    def terminate(self):
        """Send the worker SIGTERM."""
        if not self.is_frozen:
            self._world.log(f"{self.name} is told to stop")
            self.is_connected = False
            self.drain(stop_tasks=True)

    def kill(self):
        super().kill()
        self._exit()

    def lose_power(self):
        """Kill the worker together with its machine. Only the outbox is sure to have reached the disk."""
        self.kill()
        self._journals_are_complete = False
        self._world.ledger.tries.record_lost_machine(self.expire_leases())
        for journal in self.journals.values():
            del journal[self._world.rng.randint(0, len(journal)) :]

    def _exit(self):
        self.has_ended, self.is_connected, self.is_frozen, self.triggers = True, False, False, {}

    def _thaw(self):
        self._world.log(f"{self.name} thaws")
        self.is_frozen, unread, self._unread = False, self._unread, []
        for action, arguments in unread:
            action(*arguments)

    def _fire_a_trigger(self):
        wait = self._world.rng.choice(list(self.triggers))
        del self.triggers[wait]
        self._store(Envelope(TriggerFired(wait, b""), lambda _: self.server.forget_trigger(wait, self)))

    def _store(self, envelope):
        message = envelope.message
        if isinstance(message, TaskMessage) and isinstance(message.request, Finished):
            envelope.message = replace(message, request=replace(message.request, at=self._world.now))
        self._world.log(f"{self.name} puts in its outbox", envelope.message)
        envelope.is_stored = True
        self.outbox.append(envelope)

    def _deliver_outbox(self):
        while self.outbox and self.outbox[0].reply:
            del self.outbox[0]
        if self.outbox:
            self._world.network.resend(self.outbox[0])

    def _clean_up(self):
        """Do the next part of a server's clean-up: deliver the outbox, report the lost launches, delete the folder."""
        self._deliver_outbox()
        if self.outbox:
            return
        if self._lost_launches is None:
            self._lost_launches = [Envelope(self._report_as_lost(launch)) for launch in self.expire_leases()]
        self._lost_launches = [envelope for envelope in self._lost_launches if not envelope.reply]
        for envelope in self._lost_launches:
            self._world.network.resend(envelope)
        if not self._lost_launches:
            self.server.forget_worker(self)

    def _report_as_lost(self, launch):
        journal, is_complete = list(self.journals.get(launch, ())), self._journals_are_complete
        message = lost_launch_message(launch, "its local worker died", journal, is_complete=is_complete)
        return replace(message, holder=self.name)
