"""One history: a stretch of work with faults, and then calm until all of it has ended."""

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
from windward.settings import Settings
from windward.settings.schema import Core

from system.chaos import idle_checks, limit_checks
from system.chaos.faulty_store import GlitchError
from system.chaos.invariants import Commit, InvariantError, check_final_state, require
from system.chaos.ledger import Ledger
from system.chaos.network import Network
from system.chaos.nodes import WORKERS, Nodes
from system.chaos.random_dags import FIRST_DATE, HOUR, LAST_DATE, POOL
from system.chaos.reference_rules import BAD, GOOD
from system.chaos.servers import Server
from system.chaos.snapshot import Snapshot, why
from system.chaos.users import DagFolder, User

ROUGH_TICKS, MOST_CALM_TICKS = 500, 10_000
SHOWN = 40


class Rng(random.Random):
    def chance(self, probability):
        return self.random() < probability


class World:
    def __init__(self, store, seed):
        self.store, self.seed, self.dice, self.history = store, seed, Rng(seed), []
        dice, self._ids = self.dice, itertools.count(1)
        self.now, self.is_shared = FIRST_DATE + 1.5 * HOUR, dice.chance(0.5)
        # Some histories have few faults, and so get further, and some have many.
        self._roughness = dice.choice([0.3, 1, 2])
        executors = dice.choice([["LocalExecutor"], ["LocalExecutor", "CeleryExecutor"]])
        core = Core(
            dags_are_paused_at_creation=False,
            executor=",".join(executors),
            parallelism=dice.choice([2, 4, 32]),
            default_pool_task_slot_count=dice.choice([3, 128]),
        )
        self.settings = Settings(home=store.home, core=core)
        store.empty()
        self.stored, self.ledger, self.mail = Snapshot(store.side_door), Ledger(self), Network(self)
        self.folder, self.fleet, self.operator = DagFolder(self, executors), Nodes(self), User(self)
        self.servers = [Server(self, name) for name in ("s1", "s2")[: 1 + self.is_shared]]
        self.leader = self.servers[0]

    def new_id(self):
        return f"{next(self._ids):08x}"

    def unlucky(self, probability):
        return self.dice.chance(probability * self._roughness)

    def note(self, *words):
        self.history.append((self.now, *words))

    def live(self):
        """Raises BrokenPromise, with the seed and the end of the history."""
        logging.getLogger("windward").addHandler(listener := _Listener())
        try:
            self.operator.send(SetPool(POOL, 2))
            for _ in range(ROUGH_TICKS):
                self._tick([*self._chores(), *self._upsets()])
            self._calm_down()
        except Exception as error:
            broken = error if isinstance(error, InvariantError) else InvariantError("nothing raises", repr(error))
            broken.add_note(
                f"Seed {self.seed}. In tests/, `python -m system.chaos {self.seed}` prints its history, which ends:"
            )
            broken.add_note(self.story(SHOWN))
            if broken is error:
                raise
            raise broken from error
        finally:
            logging.getLogger("windward").removeHandler(listener)

    def totals(self):
        stored, said = self.stored, [str(line[1]) for line in self.history]
        return {
            "runs": len(stored.runs),
            "attempts": len(stored.attempts),
            "events": len(stored.events),
            "commands": len(stored.replies),
            "steps": sum("steps" in each for each in said),
            "spoilt commits": sum("steps:" in each for each in said),
            "changes of leader": sum("takes the lease" in each for each in said) - 1,
        }

    def story(self, lines=None):
        told = (f"{when:%d %T} {' '.join(map(_brief, words))}" for when, *words in self.history[-(lines or 0) :])
        return "\n".join(told)

    def check(self, *, by_the_leader):
        before, self.stored = self.stored, Snapshot(self.store.side_door)
        require(by_the_leader or self.stored == before, "a former leader writes nothing")
        commit = Commit(before, self.stored, self.ledger)
        for task in commit.tasks:
            self.note("   ", task[:3], task.state, why(task) or "")
        for run in commit.runs:
            self.note("    run", run.id, run.dag_id, run.run_id, run.state, why(run) or "")
        commit.check()
        limit_checks.check(commit, self.settings.core)
        self.fleet.start_arrivals()

    def _tick(self, choices):
        actions, weights = zip(*choices, strict=True)
        self.dice.choices(actions, weights)[0]()
        self.now += timedelta(milliseconds=10)

    def _chores(self):
        """What can happen next in the ordinary way, each with its weight."""
        leader, fleet = self.leader, self.fleet
        if not leader.scheduler:
            yield self.dice.choice(self.servers).lead, 30
        for server in (each for each in self.servers if each.scheduler):
            # One that has lost the lease was frozen, and is slow to wake.
            pace = 1 if server is leader else 0.1
            if self.mail.under_way:
                yield (lambda server=server: self.mail.deliver(server)), 60 * pace
            if server.has_work:
                yield server.step, 12 * pace
            if server.loads:
                yield server.load_a_file, 20 * pace
            if server.triggers:
                yield server.fire_a_trigger, 3 * pace
        if leader.offers:
            yield lambda: fleet.claim(self.dice.choice(list(leader.offers))), 10
        if fleet.processes:
            yield fleet.advance_a_process, 60
        if self.stored.leases or fleet.processes:
            yield fleet.renew, 3
        if self.operator.is_waiting:
            yield self.operator.insist, 3

    def _upsets(self):
        dice, rough = self.dice, self._roughness
        yield self.operator.act, 3
        yield self.folder.edit, 0.5
        yield lambda: self._move_clock(timedelta(minutes=dice.randint(1, 10))), 1.5
        yield lambda: self._move_clock(dice.choice([-HOUR, HOUR])), 0.2 * rough
        yield self.mail.repeat_an_old_one, 2 * rough
        yield lambda: dice.choice(self.servers).crash(), 0.3 * rough
        yield lambda: self.fleet.cut_off(dice.choice(WORKERS)), 0.3 * rough
        yield lambda: self.fleet.lose(dice.choice(WORKERS)), 0.2 * rough
        if self.leader.scheduler and not self.leader.has_work:
            yield self.leader.reload, 2
        if self.is_shared:
            yield self._change_leader, 0.6 * rough
            yield lambda: self.fleet.cut_off(dice.choice(self.servers).name), 0.2 * rough

    def _move_clock(self, by):
        self.now += by
        self.note("the clock moves by", by.total_seconds())

    def _change_leader(self):
        next(each for each in self.servers if each is not self.leader).lead()

    def _calm_down(self):
        self.note("the faults stop")
        self._roughness = 0
        self.folder.mend()
        for ticks in itertools.count():
            require(ticks < MOST_CALM_TICKS, "all work ends", self.stored.launches, self.stored.leases)
            if chores := list(self._chores()):
                self._tick(chores)
            elif alarm := self.leader.scheduler.next_timer():
                self._move_clock(alarm - self.now)
            elif self.now < LAST_DATE + HOUR:
                self._move_clock(LAST_DATE + HOUR - self.now)
            elif not self._lift_holds():
                break
        replies = {row: self.store.cipher.decrypt(reply, "It") for row, reply in self.stored.replies.items()}
        accepted = [row for row, reply in replies.items() if msgspec.msgpack.decode(reply, type=Reply).error is None]
        check_final_state(self.stored, self.ledger, [self.ledger.commands[row] for row in accepted])

    def _lift_holds(self):
        """Undo what only a person can. False if there is nothing of the kind."""
        stored = self.stored
        holds = [SetPaused([name], False) for name, dag in stored.dags.items() if dag.paused]
        holds += [SetPool(POOL, 2)] * (stored.pools.get(POOL, 0) < 2)
        holds += [
            UpdateBackfill(key, "unpause")
            for key, each in stored.backfills.items()
            if each.paused and not each.ended_at
        ]
        for command in holds or self._held_by_the_past():
            self.operator.send(command)
        return self.operator.is_waiting

    def _held_by_the_past(self):
        stored = self.stored
        idle_checks.check_no_deadlock(stored)
        for task in stored.tasks.values():
            run = stored.runs[task.run]
            if why(task) == "previous_run" and run.state == "running":
                reason = json.loads(task.reason)
                past = next(
                    each
                    for each in stored.runs.values()
                    if (each.dag_id, each.run_id) == (run.dag_id, reason["subject"])
                )
                states = {each.state for each in stored.families[past.id, reason["detail"]]}
                require(not states or states - GOOD, "a reason is true", task, states)
                chosen = Selection(dag_id=run.dag_id, run_ids=[run.run_id], tasks=[(task.task_id, None)])
                if states & BAD and self.dice.chance(0.7):
                    yield ClearTaskInstances(Selection(dag_id=run.dag_id, run_ids=[past.run_id], only_failed=True))
                else:
                    yield MarkTaskInstances(chosen, TaskState.SKIPPED)


class _Listener(logging.Handler):
    """The scheduler survives its own bugs, and only logs them."""

    def emit(self, record):
        if record.exc_info and not isinstance(record.exc_info[1], GlitchError):
            raise InvariantError("no step fails", repr(record.exc_info[1]))


def _brief(thing):
    """A message without the fields that have their defaults."""
    if isinstance(thing, list):
        return f"[{', '.join(map(_brief, thing))}]"
    if isinstance(thing, msgspec.Struct):
        given = [
            each.name
            for each in msgspec.structs.fields(thing)
            if getattr(thing, each.name) not in (each.default, [], {})
        ]
        return f"{type(thing).__name__}({', '.join(f'{name}={_brief(getattr(thing, name))}' for name in given)})"
    return _brief(thing.command) if hasattr(thing, "command") else str(thing)[:200]
