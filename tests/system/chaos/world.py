"""One history: a period of work with faults, and then a period without them until all the work has ended."""

import dataclasses
import itertools
import json
import logging
import random
from datetime import timedelta

import msgspec

from windward.model.plans import Selection
from windward.model.states import TaskState
from windward.protocol.commands import ClearTaskInstances, MarkTaskInstances, SetPaused, SetPool, UpdateBackfill
from windward.protocol.task_api import Reply
from windward.scheduler.step import SERVER
from windward.settings import Settings
from windward.settings.schema import Core

from system.chaos import idle_checks, limit_checks, loop_checks, mutation_hook, subdag_checks
from system.chaos.faulty_store import GlitchError
from system.chaos.invariants import Commit, InvariantError, check_final_state, require
from system.chaos.ledger import Ledger
from system.chaos.network import Network
from system.chaos.random_dags import FIRST_DATE, HOUR, LAST_DATE, POOL
from system.chaos.reference_rules import FAILED, PASSED
from system.chaos.servers import Server
from system.chaos.snapshot import Snapshot, why
from system.chaos.users import DagFolder, User
from system.chaos.workers import LocalWorker, RemoteWorker

FAULTY_TICKS, MAX_TICKS_TO_FINISH = 500, 10_000
LINES_SHOWN = 40


class Rng(random.Random):
    def chance(self, probability):
        return self.random() < probability


class World:
    """Everything around the scheduler: the clock, servers, workers, DAG files and users."""

    def __init__(self, store, seed):
        self.store, self.seed, self.rng, self.history = store, seed, Rng(seed), []
        rng, self._ids = self.rng, itertools.count(1)
        self.now, self.is_shared = FIRST_DATE + 1.5 * HOUR, rng.chance(0.5)
        # Some histories have few faults, and so get further, and some have many.
        self._fault_rate = rng.choice([0.3, 1, 2])
        # In some, a server stays down for long enough that tasks finish without it.
        self._restart_weight = rng.choice([30, 30, 6])
        executors = rng.choice([["LocalExecutor"], ["LocalExecutor", "CeleryExecutor"]])
        core = Core(
            dags_are_paused_at_creation=False,
            executor=",".join(executors),
            parallelism=rng.choice([2, 4, 32]),
            default_pool_task_slot_count=rng.choice([3, 128]),
        )
        self.settings = Settings(home=store.home, core=core)
        #: In a tenth of the histories, a step does so little that most commands become bulk commands.
        self.has_small_steps = seed % 10 == 4
        self.mode = dataclasses.replace(SERVER, work_per_step=40) if self.has_small_steps else SERVER
        # These depend on the seed's number, and not on `rng`, so that a new one leaves the other histories as they are.
        self.has_loops = seed % 20 in (1, 4, 5, 9)
        self.has_subdag = seed % 20 in (3, 14, 15)
        self.has_mutation_hook = seed % 20 in (9, 12, 15, 17)
        store.empty()
        self.stored, self.ledger, self.network = Snapshot(store.raw_connection), Ledger(self), Network(self)
        self.folder, self.user = DagFolder(self, executors), User(self)
        self._remote_workers = [RemoteWorker(self, name) for name in ("w1", "w2")]
        self.servers = [Server(self, name) for name in ("s1", "s2")[: 1 + self.is_shared]]
        self.leader = self.servers[0]

    def new_id(self):
        return f"{next(self._ids):08x}"

    def has_fault(self, probability):
        """Return whether a fault with this base probability happens now."""
        return self.rng.chance(probability * self._fault_rate)

    def log(self, *words):
        self.history.append((self.now, *words))

    def run(self):
        """Run the history. Raise InvariantError, with the seed and the end of the history, if an invariant fails."""
        logging.getLogger("windward").addHandler(handler := _RaiseOnLoggedError())
        try:
            self.user.send(SetPool(POOL, 2))
            disruptions = list(self._disruptions())
            for _ in range(FAULTY_TICKS):
                self._tick([*self._normal_actions(), *disruptions, *self._reloads()])
            self._run_without_faults()
        except Exception as error:
            broken = error if isinstance(error, InvariantError) else InvariantError("nothing raises", repr(error))
            broken.add_note(
                f"Seed {self.seed}. In tests/, `python -m system.chaos {self.seed}` prints its history, which ends:"
            )
            broken.add_note(self.format_history(LINES_SHOWN))
            if broken is error:
                raise
            raise broken from error
        finally:
            logging.getLogger("windward").removeHandler(handler)

    def totals(self):
        stored, lines = self.stored, [str(line[1]) for line in self.history]
        return {
            "runs": len(stored.runs),
            "attempts": len(stored.attempts),
            "events": len(stored.events),
            "commands": len(stored.replies),
            "bulk commands": len(stored.bulk_commands),
            "steps": sum("steps" in line for line in lines),
            "failed commits": sum("steps:" in line for line in lines),
            "changes of leader": sum("becomes the leader" in line for line in lines) - 1,
            "killed local workers": sum(line.startswith("s") and line.endswith(" dies") for line in lines),
            "lost machines": sum(line.endswith("loses power") for line in lines),
            "messages through an outbox": sum(line.endswith("outbox") for line in lines),
        }

    def format_history(self, lines=None):
        formatted = (f"{when:%d %T} {' '.join(map(_brief, words))}" for when, *words in self.history[-(lines or 0) :])
        return "\n".join(formatted)

    def check(self, *, by_the_leader):
        """Take a snapshot after a step, check the invariants against the previous one, and return the commit."""
        before, self.stored = self.stored, Snapshot(self.store.raw_connection)
        require(by_the_leader or self.stored == before, "a former leader writes nothing")
        commit = Commit(before, self.stored, self.ledger)
        for task in commit.tasks:
            self.log("   ", task[:3], task.state, why(task) or "")
        for run in commit.runs:
            self.log("    run", run.id, run.dag_id, run.run_id, run.state, why(run) or "")
        commit.check()
        limit_checks.check(commit, self.settings.core)
        self.ledger.tries.check(commit)
        if self.has_loops:
            loop_checks.check(commit)
        if self.has_subdag:
            subdag_checks.check(commit)
        if self.has_mutation_hook:
            mutation_hook.check(commit)
        for worker in self._remote_workers:
            worker.start_arrivals()
        return commit

    def _tick(self, choices):
        actions, weights = zip(*choices, strict=True)
        self.rng.choices(actions, weights)[0]()
        self.now += timedelta(milliseconds=10)

    def _normal_actions(self):
        """Yield the ordinary things that can happen next, each with its weight."""
        rng, leader, local_workers = self.rng, self.leader, self._local_workers()
        if not leader.scheduler:
            yield self._elect, self._restart_weight
        for actor in (*self.servers, *local_workers):
            yield from actor.actions()
        if leader.offers:
            yield lambda: rng.choice(self._remote_workers).claim(rng.choice(list(leader.offers))), 10
        workers = local_workers + self._remote_workers
        processes = [process for worker in workers if not worker.is_frozen for process in worker.processes]
        if processes:
            yield lambda: self._advance(rng.choice(processes)), 60
        if self.stored.leases or processes:
            yield lambda: self._check_heartbeats(workers), 3
        if self.user.is_waiting:
            yield self.user.resend, 3

    def _disruptions(self):
        """Yield the faults and user actions that can happen at any time, each with its weight."""
        rng, rate = self.rng, self._fault_rate
        yield self.user.act, 3
        yield self.folder.edit, 0.5
        yield lambda: self._move_clock(timedelta(minutes=rng.randint(1, 10))), 1.5
        yield lambda: self._move_clock(rng.choice([-HOUR, HOUR])), 0.2 * rate
        yield self.network.repeat_old_message, 2 * rate
        yield lambda: rng.choice(self.servers).crash(), 0.3 * rate
        yield lambda: rng.choice(self.servers).stop(), 0.15 * rate
        yield lambda: rng.choice(self.servers).restart_machine(), 0.1 * rate
        yield lambda: rng.choice(self.servers).replace_machine(), 0.04 * rate
        yield lambda: rng.choice(self._remote_workers).lose(), 0.3 * rate
        yield lambda: rng.choice(self._remote_workers).kill(), 0.2 * rate
        yield lambda: rng.choice(self._remote_workers).kill_fork_server(), 0.05 * rate
        yield lambda: self._disrupt_a_local_worker(LocalWorker.kill), 0.25 * rate
        yield lambda: self._disrupt_a_local_worker(LocalWorker.kill_fork_server), 0.1 * rate
        yield lambda: self._disrupt_a_local_worker(LocalWorker.freeze), 0.1 * rate
        yield lambda: self._disrupt_a_local_worker(LocalWorker.terminate), 0.05 * rate
        if self.is_shared:
            yield self._change_leader, 0.6 * rate
            yield lambda: rng.choice(self.servers).freeze_machine(), 0.2 * rate

    def _reloads(self):
        if self.leader.scheduler and not self.leader.has_work:
            yield self.leader.reload, 2

    def _advance(self, process):
        process.advance()
        worker = process.worker
        # Aim some faults at the short time in which only a journal knows what a process is doing.
        if worker.is_local and process.has_unsent_progress and self.has_fault(0.2 if process.has_woken else 0.02):
            self.rng.choice([worker.kill, worker.server.restart_machine, worker.server.crash])()

    def _local_workers(self):
        return [worker for server in self.servers for worker in server.workers]

    def _disrupt_a_local_worker(self, fault):
        if running := [worker for worker in self._local_workers() if not worker.has_ended]:
            fault(self.rng.choice(running))

    def _check_heartbeats(self, workers):
        """Have every worker send a heartbeat, and the leader end the leases of those whose machine is gone."""
        for worker in workers:
            worker.heartbeat()
        if self.leader.scheduler:
            known = {None, *(worker.name for worker in workers)}
            self.leader.end_local_leases([lease.id for lease in self.stored.leases if lease.holder not in known])

    def _move_clock(self, by):
        self.now += by
        self.log("the clock moves by", by.total_seconds())

    def _elect(self):
        """Have a server lead while none does. Sometimes that takes so long that timeouts fall due meanwhile."""
        if self.has_fault(0.3):
            self._move_clock(timedelta(minutes=6))
        self.rng.choice(self.servers).lead()

    def _change_leader(self):
        next(server for server in self.servers if server is not self.leader).lead()

    def _run_without_faults(self):
        self.log("the faults stop")
        self._fault_rate = 0
        self.folder.fix()
        for ticks in itertools.count():
            require(ticks < MAX_TICKS_TO_FINISH, "all work ends", self.stored.launches, self.stored.leases)
            if actions := list(self._normal_actions()):
                self._tick(actions)
            elif timer := self.leader.scheduler.next_timer():
                self._move_clock(timer - self.now)
            elif self.now < LAST_DATE + HOUR:
                self._move_clock(LAST_DATE + HOUR - self.now)
            elif not self._unblock():
                break
        self.user.check_bulk_results()
        replies = {row: self.store.cipher.decrypt(reply, "It") for row, reply in self.stored.replies.items()}
        accepted = [row for row, reply in replies.items() if msgspec.msgpack.decode(reply, type=Reply).error is None]
        check_final_state(self.stored, self.ledger, [self.ledger.commands[row] for row in accepted])

    def _unblock(self):
        """Send the commands that blocked work needs, such as an unpause. Return False if there are none."""
        stored = self.stored
        commands = [SetPaused([name], False) for name in stored.paused_dag_ids()]
        if stored.pools.get(POOL, 0) < 2:
            commands.append(SetPool(POOL, 2))
        commands += [
            UpdateBackfill(key, "unpause")
            for key, backfill in stored.backfills.items()
            if backfill.paused and not backfill.ended_at
        ]
        for command in commands or self._unblock_depends_on_past():
            self.user.send(command)
        return self.user.is_waiting

    def _unblock_depends_on_past(self):
        """Yield a clear or a mark for each task that waits for a previous run."""
        stored = self.stored
        idle_checks.check_no_deadlock(stored)
        for task in stored.tasks.values():
            run = stored.runs[task.run]
            if why(task) == "previous_run" and run.state == "running":
                reason = json.loads(task.reason)
                past = next(
                    other
                    for other in stored.runs.values()
                    if (other.dag_id, other.run_id) == (run.dag_id, reason["subject"])
                )
                states = {task.state for task in stored.instances[past.id, reason["detail"]]}
                require(not states or states - PASSED, "a reason is true", task, states)
                chosen = Selection(dag_id=run.dag_id, run_ids=[run.run_id], tasks=[(task.task_id, None)])
                if states & FAILED and self.rng.chance(0.7):
                    yield ClearTaskInstances(Selection(dag_id=run.dag_id, run_ids=[past.run_id], only_failed=True))
                else:
                    yield MarkTaskInstances(chosen, TaskState.SKIPPED)


class _RaiseOnLoggedError(logging.Handler):
    """Turns a logged exception into a failure. The scheduler survives its own bugs, and only logs them."""

    def emit(self, record):
        if record.exc_info and not isinstance(record.exc_info[1], GlitchError):
            raise InvariantError("no step fails", repr(record.exc_info[1]))


def _brief(thing):
    """Format a message without the fields that have their default values."""
    if isinstance(thing, list):
        return f"[{', '.join(map(_brief, thing))}]"
    if isinstance(thing, msgspec.Struct):
        given = [
            field.name
            for field in msgspec.structs.fields(thing)
            if getattr(thing, field.name) not in (field.default, [], {})
        ]
        return f"{type(thing).__name__}({', '.join(f'{name}={_brief(getattr(thing, name))}' for name in given)})"
    return _brief(thing.command) if hasattr(thing, "command") else str(thing)[:200]
