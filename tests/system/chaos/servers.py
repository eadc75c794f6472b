"""A simulated server around a real scheduler. It carries out each step's actions as the leader loop does."""

from windward.protocol.reports import Interrupted, TriggerFired
from windward.scheduler.recovery import launches_without_lease
from windward.scheduler.scheduler import Scheduler
from windward.scheduler.step import SERVER
from windward.store.cluster import LeadershipLostError
from windward.store.db.database import StoreUnavailableError

from system.chaos import idle_checks
from system.chaos.faulty_store import CommitFault, Crash, GlitchError
from system.chaos.invariants import require


class Server:
    def __init__(self, world, name):
        self.name, self._world, self._envelopes = name, world, []
        self._reset()

    def lead(self):
        """Become the leader. The previous leader is not told."""
        world = self._world
        world.log(f"{self.name} becomes the leader")
        self._reset()
        node = self.name if world.is_shared else None
        self.scheduler = Scheduler(world.store, world.settings, SERVER, world.new_id, server=node)
        self.scheduler.local_worker = node
        self.files_to_parse, world.leader = dict.fromkeys(world.folder.paths), self
        with world.store.read() as tx:
            for launch in launches_without_lease(tx):
                self.scheduler.submit(Interrupted(launch, "the server died"))

    def crash(self):
        self._world.log(f"{self.name} crashes")
        self._reset()
        self._world.nodes.lose(self.name)

    def take(self, envelope):
        """Submit a delivered message to the scheduler."""
        self._envelopes.append(envelope)
        self.scheduler.submit(envelope.message, lambda reply: self._answer(envelope, reply))

    @property
    def has_work(self):
        return bool(self.scheduler and self.scheduler.has_work(self._world.now))

    def reload(self):
        """Check that an idle scheduler still finds nothing to do after it reloads its state from the store."""
        idle_checks.check_free_slots(self._world)
        before, self.scheduler.state = self._world.stored, None
        self._step_with(None)
        missed = self._world.stored.states() - before.states()
        require(not missed, "a reload changes nothing", missed)

    def step(self):
        world = self._world
        # The scheduler would rightly blame a second glitch on a message, and drop that task's result.
        possible = [fault for fault in CommitFault if fault is not CommitFault.GLITCH or not self._has_glitched]
        self._step_with(world.rng.choice(possible) if world.has_fault(0.06) else None)

    def _step_with(self, fault):
        world = self._world
        world.store.fault = fault
        self._has_glitched |= fault is CommitFault.GLITCH
        world.log(f"{self.name} steps" + (f": {fault.name}" if fault else ""))
        actions = None
        try:
            actions = self.scheduler.step(world.now)
        except Crash:
            self.crash()
        except LeadershipLostError:
            self._reset()
        except (StoreUnavailableError, GlitchError):
            pass
        world.check(by_the_leader=world.leader is self)
        if actions:
            if self.scheduler.state:
                self.scheduler.state.validate()
            self._act(actions)

    def parse_a_file(self):
        path = self._world.rng.choice(list(self.files_to_parse))
        del self.files_to_parse[path]
        self.scheduler.submit(self._world.folder.load(path))

    def fire_a_trigger(self):
        wait = self._world.rng.choice(list(self.triggers))
        del self.triggers[wait]
        for _ in range(1 + self._world.has_fault(0.3)):
            self.scheduler.submit(TriggerFired(wait, b""))

    def _answer(self, envelope, reply):
        self._envelopes.remove(envelope)
        self._world.network.answer(envelope, reply)

    def _act(self, actions):
        nodes = self._world.nodes
        for job in actions.launches:
            nodes.start(job, self.name)
        self.offers |= {offer.id: None for offer in actions.offers if not offer.claimed}
        for gone in (*(offer for offer in actions.offers if offer.claimed), *actions.released):
            self.offers.pop(gone.id, None)
        self.triggers |= {trigger.id: None for trigger in actions.triggers}
        for order in actions.stops:
            self.triggers.pop(order.launch, None)
            for process in nodes.on(self.name):
                if process.job.id == order.launch:
                    process.stop(order.why)
        self.files_to_parse |= dict.fromkeys(sorted(actions.files_to_parse))

    def _reset(self):
        for envelope in self._envelopes:
            envelope.copies -= 1
        self.scheduler, self._envelopes, self._has_glitched = None, [], False
        # Dicts, since a set's order would not be determined by the seed.
        self.offers, self.triggers, self.files_to_parse = {}, {}, {}
