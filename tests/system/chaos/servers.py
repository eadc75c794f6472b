"""A simulated server around a real scheduler, on a machine of its own. It acts as the leader loop and executors do."""

from datetime import timedelta

from windward.protocol.jobs import Stop
from windward.protocol.reports import Interrupted
from windward.scheduler.messages import RestartTriggers, Stopping
from windward.scheduler.scheduler import Scheduler
from windward.server.server import StopMode
from windward.store.cluster import LeadershipLostError
from windward.store.db.database import StoreUnavailableError
from windward.worker.lease_holder import assume_started

from system.chaos import idle_checks, mutation_hook
from system.chaos.faulty_store import CommitFault, Crash, GlitchError
from system.chaos.invariants import require
from system.chaos.workers import LocalWorker

#: No timeout that a scheduler has postponed is due later than this.
MAX_POSTPONEMENT = timedelta(seconds=1)


class Server:
    def __init__(self, world, name):
        self.name, self._world, self._envelopes = name, world, []
        #: The local worker that gets new launches. None while the server is down.
        self.worker = None
        #: The local workers that have a folder in its home.
        self.workers = []
        #: The worker that runs each trigger, as far as the server knows.
        self._triggers = {}
        self._stop_mode = None
        self._reset()

    @property
    def is_up(self):
        return self.worker is not None

    def actions(self):
        """Yield the ordinary things that the server can do next, each with its weight."""
        world = self._world
        if not self.is_up:
            yield self._start_worker, 2
            return
        if not self.worker.is_connected:
            yield self._start_worker, 30
        if self._stop_mode and (self._has_stopped_scheduling or not self.scheduler):
            yield self._drain, 10
        if not self.scheduler:
            return
        # A former leader was frozen, and wakes slowly.
        pace = 1 if self is world.leader else 0.1
        if world.network.in_transit:
            yield lambda: world.network.deliver(self), 60 * pace
        if self.has_work:
            yield self.step, 12 * pace
        if self.files_to_parse:
            yield self.parse_a_file, 20 * pace
        if self._runner_calls:
            yield self._finish_a_runner_call, 20 * pace
        if self.scheduler.awaits_triggers:
            # It stops waiting for a worker that does not answer.
            yield self._adopt_triggers, (20 if all(map(_lists_triggers, self.workers)) else 1) * pace

    def lead(self):
        """Become the leader. The previous leader is not told."""
        world = self._world
        if not self.is_up:
            self._start_worker()
        world.log(f"{self.name} becomes the leader")
        self._reset()
        node = self.name if world.is_shared else None
        self.scheduler = Scheduler(world.store, world.settings, world.mode, world.new_id, server=node)
        self.scheduler.awaits_triggers = True
        self.files_to_parse, world.leader = dict.fromkeys(world.folder.paths), self
        if self._stop_mode:
            self._stop_scheduling()

    def stop(self):
        """Ask the server to stop, in any of the three ways. A later request replaces an earlier one."""
        if self.is_up:
            self._stop_mode = self._world.rng.choice(list(StopMode))
            self._world.log(f"{self.name} is told to stop:", self._stop_mode.name)
            if self.scheduler:
                self._stop_scheduling()

    def crash(self):
        self._world.log(f"{self.name} crashes")
        self._exit()

    def restart_machine(self):
        self._world.log(f"the machine of {self.name} loses power")
        self._exit()
        for worker in self.workers:
            worker.lose_power()

    def replace_machine(self):
        """Lose the machine for good, with the folders of its workers."""
        self.restart_machine()
        self._world.log(f"the machine of {self.name} is replaced")
        self.workers = []

    def freeze_machine(self):
        """Freeze the machine's workers until a leader on another machine ends their leases."""
        leader = self._world.leader
        if leader is self or not leader.scheduler:
            return
        for worker in self.workers:
            worker.freeze()
            worker.kill_fork_server()  # Its watchdog has fired.
            launches = worker.expire_leases()
            self._world.ledger.tries.record_lost_machine(launches)
            leader.end_local_leases(launches)

    def end_local_leases(self, launches):
        """End the leases of local workers that have no folder in this home, as the heartbeat monitor does."""
        for launch in launches:
            self._world.log(f"{self.name} ends the lease of", launch)
            for report in (*assume_started(launch), Interrupted(launch, "its local worker was lost")):
                self.scheduler.submit(report)

    def forget_trigger(self, wait, worker):
        if self._triggers.get(wait) is worker:
            del self._triggers[wait]

    def forget_worker(self, ended):
        """Delete the folder of a worker that has ended, and start its triggers again."""
        self.workers.remove(ended)
        self._triggers = {wait: worker for wait, worker in self._triggers.items() if worker is not ended}
        if self.scheduler:
            self.scheduler.submit(RestartTriggers())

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
        # A reload fires at once a timeout that has been postponed.
        self.scheduler.awaits_results = self.scheduler.awaits_triggers or self._world.now < self._postponed_until
        self._step_with(None)
        missed = self._world.stored.states() - before.states()
        require(not missed, "a reload changes nothing", missed)

    def step(self):
        world = self._world
        # The scheduler would rightly blame a second glitch on a message, and drop that task's result.
        possible = [fault for fault in CommitFault if fault is not CommitFault.GLITCH or not self._has_glitched]
        self._is_catching_up = self._is_catching_up and world.rng.chance(0.7)
        self.scheduler.awaits_results = self.scheduler.awaits_triggers or self._is_catching_up
        self._step_with(world.rng.choice(possible) if world.has_fault(0.06) else None)

    def _step_with(self, fault):
        world = self._world
        world.store.fault = fault
        self._has_glitched |= fault is CommitFault.GLITCH
        world.log(f"{self.name} steps" + (f": {fault.name}" if fault else ""))
        actions, self.scheduler.local_worker = None, self.worker.name
        may_launch, awaits_triggers = not self._has_stopped_scheduling, self.scheduler.awaits_triggers
        if self.scheduler.awaits_results:
            self._postponed_until = max(self._postponed_until, world.now + MAX_POSTPONEMENT)
        try:
            actions = self.scheduler.step(world.now)
        except Crash:
            self.crash()
        except LeadershipLostError:
            self._reset()
        except (StoreUnavailableError, GlitchError):
            self._is_catching_up = True
        commit = world.check(by_the_leader=world.leader is self)
        require(may_launch or not commit.launches, "a server that is stopping launches nothing", commit.launches)
        require(not (awaits_triggers and commit.timed_out_triggers), "triggers are adopted before any times out")
        if self.scheduler:
            self._unsent += [lease.id for lease in commit.new_leases if lease.holder == self.worker.name]
        if actions:
            unsent, self._unsent = set(self._unsent) - {job.id for job in actions.launches}, []
            require(not unsent, "a launch that is committed is sent to its worker", unsent)
            if self.scheduler.state:
                self.scheduler.state.validate()
            self._act(actions)

    def parse_a_file(self):
        path = self._world.rng.choice(list(self.files_to_parse))
        del self.files_to_parse[path]
        self.scheduler.submit(self._world.folder.load(path))

    def _finish_a_runner_call(self):
        job = self._runner_calls.pop(self._world.rng.randrange(len(self._runner_calls)))
        result = mutation_hook.call(self._world, job)
        self._world.log(
            f"{self.name} has called the hook:", [task.task_id for task in job.instances], result.error or ""
        )
        self.scheduler.submit(result)

    def _answer(self, envelope, reply):
        self._envelopes.remove(envelope)
        self._world.network.answer(envelope, reply)

    def _act(self, actions):
        for worker in self.workers:
            if worker.name == actions.local_worker and worker.is_connected:
                for job in actions.launches:
                    worker.receive(worker.start, job)
        self.offers |= {offer.id: None for offer in actions.offers if not offer.claimed}
        for gone in (*(offer for offer in actions.offers if offer.claimed), *actions.released):
            self.offers.pop(gone.id, None)
        if not self.scheduler.awaits_triggers:
            for trigger in actions.triggers:
                self._start_trigger(trigger.id)
        self._runner_calls += actions.runner_calls
        for order in actions.stops:
            self._send_stop(order)
        self.files_to_parse |= dict.fromkeys(sorted(actions.files_to_parse))

    def _start_worker(self):
        self.worker = LocalWorker(self._world, self)
        self.workers.append(self.worker)
        self._world.log(f"{self.name} starts the local worker", self.worker.name)

    def _start_trigger(self, wait):
        if wait not in self._triggers:
            self._triggers[wait] = self.worker
            if self.worker.is_connected:
                self.worker.receive(self.worker.start_trigger, wait)

    def _send_stop(self, order):
        self._triggers.pop(order.launch, None)
        for worker in self.workers:
            worker.receive(worker.stop, order)

    def _adopt_triggers(self):
        self._triggers = {wait: worker for worker in filter(_lists_triggers, self.workers) for wait in worker.triggers}
        running = list(self._triggers)
        self._world.log(f"{self.name} adopts the triggers", running)

        def stop_the_rest(reply):
            needed = reply.unwrap(set[str])
            for wait in running:
                if wait not in needed:
                    self._send_stop(Stop(wait, "its task no longer waits for it"))

        self.scheduler.awaits_triggers = False
        self.scheduler.submit(RestartTriggers(), stop_the_rest)

    def _stop_scheduling(self):
        def on_commit(_):
            self._has_stopped_scheduling = True

        self.scheduler.submit(Stopping(), on_commit)

    def _drain(self):
        """Do the next part of a stop: hand the leadership over, stop what must be stopped, and exit."""
        if self.scheduler and any(other.is_up and not other._stop_mode for other in self._world.servers):
            self._reset()
        if self._stop_mode is not StopMode.LEAVE_TASKS:
            for worker in self.workers:
                worker.receive(worker.drain, self._stop_mode is StopMode.STOP_TASKS)
            if any(worker.processes or worker.outbox or worker.is_frozen for worker in self.workers):
                return
        self._world.log(f"{self.name} exits")
        self._exit()

    def _exit(self):
        if self.worker:
            self.worker.is_connected = False
        self.worker, self._stop_mode, self._triggers = None, None, {}
        self._reset()

    def _reset(self):
        for envelope in self._envelopes:
            envelope.copies -= 1
        self.scheduler, self._envelopes = None, []
        #: The local launches that its scheduler has committed and not yet returned.
        self._unsent = []
        self._runner_calls = []
        self._has_glitched = self._has_stopped_scheduling = self._is_catching_up = False
        self._postponed_until = self._world.now
        # Dicts, since a set's order would not be determined by the seed.
        self.offers, self.files_to_parse = {}, {}


def _lists_triggers(worker):
    """Return whether a local worker answers a new leader now. It first delivers the events of its triggers."""
    return not (worker.is_frozen or worker.has_ended or worker.outbox)
