"""A server round a real scheduler. It does with each step's actions what `Term` does."""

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
        self.name, self._world, self._letters = name, world, []
        self._stand_down()

    def lead(self):
        """Take the lease. Whoever had it is not told."""
        world = self._world
        world.note(f"{self.name} takes the lease")
        self._stand_down()
        node = self.name if world.is_shared else None
        self.scheduler = Scheduler(world.store, world.settings, SERVER, world.new_id, server=node)
        self.loads, world.leader = dict.fromkeys(world.folder.paths), self
        with world.store.read() as tx:
            for launch in launches_without_lease(tx):
                self.scheduler.submit(Interrupted(launch, "the server died"))

    def crash(self):
        self._world.note(f"{self.name} crashes")
        self._stand_down()
        self._world.fleet.lose(self.name)

    def take(self, letter):
        self._letters.append(letter)
        self.scheduler.submit(letter.message, lambda reply: self._answer(letter, reply))

    @property
    def has_work(self):
        return bool(self.scheduler and self.scheduler.has_work(self._world.now))

    def reload(self):
        """A scheduler with nothing to do must find nothing either when it works everything out afresh."""
        idle_checks.check_free_slots(self._world)
        before, self.scheduler.state = self._world.stored, None
        self._step_with(None)
        missed = self._world.stored.states() - before.states()
        require(not missed, "a reload changes nothing", missed)

    def step(self):
        world = self._world
        # A second glitch would be taken for a message's fault, and rightly cost that task its result.
        possible = [each for each in CommitFault if each is not CommitFault.GLITCH or not self._has_glitched]
        self._step_with(world.dice.choice(possible) if world.unlucky(0.06) else None)

    def _step_with(self, mishap):
        world = self._world
        world.store.mishap = mishap
        self._has_glitched |= mishap is CommitFault.GLITCH
        world.note(f"{self.name} steps" + (f": {mishap.name}" if mishap else ""))
        actions = None
        try:
            actions = self.scheduler.step(world.now)
        except Crash:
            self.crash()
        except LeadershipLostError:
            self._stand_down()
        except (StoreUnavailableError, GlitchError):
            pass
        world.check(by_the_leader=world.leader is self)
        if actions:
            if self.scheduler.state:
                self.scheduler.state.validate()
            self._act(actions)

    def load_a_file(self):
        path = self._world.dice.choice(list(self.loads))
        del self.loads[path]
        self.scheduler.submit(self._world.folder.load(path))

    def fire_a_trigger(self):
        wait = self._world.dice.choice(list(self.triggers))
        del self.triggers[wait]
        for _ in range(1 + self._world.unlucky(0.3)):
            self.scheduler.submit(TriggerFired(wait, b""))

    def _answer(self, letter, reply):
        self._letters.remove(letter)
        self._world.mail.answer(letter, reply)

    def _act(self, actions):
        fleet = self._world.fleet
        for job in actions.launches:
            fleet.start(job, self.name)
        self.offers |= {offer.id: None for offer in actions.offers if not offer.claimed}
        for gone in (*(offer for offer in actions.offers if offer.claimed), *actions.released):
            self.offers.pop(gone.id, None)
        self.triggers |= {trigger.id: None for trigger in actions.triggers}
        for order in actions.stops:
            self.triggers.pop(order.launch, None)
            for process in fleet.on(self.name):
                if process.job.id == order.launch:
                    process.stop(order.why)
        self.loads |= dict.fromkeys(sorted(actions.files_to_parse))

    def _stand_down(self):
        for letter in self._letters:
            letter.copies -= 1
        self.scheduler, self._letters, self._has_glitched = None, [], False
        # Dicts, since the order of a set would not follow from the seed.
        self.offers, self.triggers, self.loads = {}, {}, {}
