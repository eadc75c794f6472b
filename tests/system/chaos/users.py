"""What people do meanwhile: edit files, and send commands through the inbox."""

import json

from windward.model.dialects import DialectEvidence
from windward.model.dialects import DialectSign as DialectMark
from windward.model.errors import WindwardError
from windward.model.plans import Selection
from windward.model.reasons import Failure
from windward.model.states import RunState, TaskState
from windward.protocol import commands, wire
from windward.protocol.jobs import ParsedDag, ParseResult, SerializedDag
from windward.queries import plans
from windward.scheduler.messages import FileParsed, FileRemoved, InboxMessage
from windward.store import dags, inbox

from system.chaos import random_dags
from system.chaos.random_dags import FIRST_DATE, HOUR, LAST_DATE, POOL


class DagFolder:
    def __init__(self, world, executors):
        self._world, self._dice, self._executors = world, world.dice, executors
        self.specs = {
            f"/d{number}.py": random_dags.dag(self._dice, number) for number in range(self._dice.randint(1, 3))
        }
        self.paths, self._spoilt = list(self.specs), {}
        self._graphs = {path: self._new_graph(path) for path in self.paths}

    def load(self, path):
        spec = self.specs[path]
        found = ParsedDag(dag_id=spec.dag_id, by_dialect={spec.dialect: SerializedDag(spec, self._graphs[path])})
        marks = DialectEvidence(DialectMark(spec.dialect, "a test", path, 1))
        return self._spoilt.get(path) or FileParsed(ParseResult(path=path, marks=marks, dags=[found]))

    def edit(self):
        path, kind = self._dice.choice(self.paths), self._dice.choice(["tasks"] * 4 + ["limits", "break", "delete"])
        if self._spoilt.pop(path, None):
            kind = "mend"
        elif kind == "tasks":
            self._graphs[path] = self._new_graph(path)
        elif kind == "limits":
            self.specs[path] = random_dags.with_new_limits(self._dice, self.specs[path])
        else:
            broken = FileParsed(ParseResult(path=path, error=Failure("SyntaxError", "on purpose")))
            self._spoilt[path] = broken if kind == "break" else FileRemoved(path)
        self._world.note(f"edit of {path}: {kind}")
        self._world.leader.loads[path] = None

    def mend(self):
        self._spoilt.clear()
        self._world.leader.loads |= dict.fromkeys(self.paths)

    def _new_graph(self, path):
        graph = random_dags.graph(self._dice, self.paths.index(path), self._executors)
        self._world.ledger.know(graph)
        return graph


class User:
    def __init__(self, world):
        self._world, self._dice, self._letters = world, world.dice, []

    @property
    def is_waiting(self):
        self._letters = [each for each in self._letters if not each.reply]
        return bool(self._letters)

    def insist(self):
        for letter in self._letters:
            if not letter.reply:
                self._world.mail.insist(letter)

    def send(self, command):
        world, row = self._world, self._world.new_id()
        with world.store.write() as tx:
            inbox.add_command(tx, row, wire.encode(command), "", world.now, world.now + 1000 * HOUR)
        world.ledger.commands[row] = command
        self._letters.append(world.mail.send(InboxMessage(row, command, "")))

    def act(self):
        if not (dag_ids := list(self._world.stored.dags)):
            return
        kinds = [self._trigger] * 3 + [self._clear] * 4 + [self._mark] * 2
        kinds += [self._mark_run, self._pause, self._backfill, self._steer, self._resize, self._emit]
        if command := self._dice.choice(kinds)(self._dice.choice(dag_ids)):
            self.send(command)

    def _trigger(self, dag_id):
        date = self._dice.choice([None, None, FIRST_DATE + HOUR, FIRST_DATE + HOUR / 2])
        return commands.TriggerDagRun(
            dag_id=dag_id, logical_date=date, conf=json.dumps({"by": self._world.new_id()}).encode()
        )

    def _clear(self, dag_id):
        return (chosen := self._selection(dag_id, only_failed=self._dice.chance(0.15))) and commands.ClearTaskInstances(
            chosen
        )

    def _mark(self, dag_id):
        state = self._dice.choice([TaskState.SUCCESS, TaskState.FAILED, TaskState.SKIPPED])
        return (chosen := self._selection(dag_id)) and commands.MarkTaskInstances(chosen, state)

    def _mark_run(self, dag_id):
        state = self._dice.choice([RunState.SUCCESS, RunState.FAILED, RunState.QUEUED])
        return (chosen := self._selection(dag_id)) and commands.MarkRuns(chosen, state)

    def _pause(self, dag_id):
        paused = [name for name, dag in self._world.stored.dags.items() if dag.paused]
        return commands.SetPaused(paused or [dag_id], not paused)

    def _backfill(self, dag_id):
        world, dice = self._world, self._dice
        with world.store.read() as tx:
            try:
                intervals = plans.backfill_intervals(
                    dags.get_dag(tx, dag_id), FIRST_DATE - HOUR, LAST_DATE, world.now, None
                )
            except WindwardError:
                return None
        order = commands.BackfillRequest(
            dag_id=dag_id,
            start=FIRST_DATE - HOUR,
            end=LAST_DATE,
            intervals=intervals,
            task_ids=dice.choice([[], [], ["a"], ["b", "c"]]),
            reprocess=dice.choice(list(commands.Reprocess)),
            max_active_runs=dice.choice([None, 1]),
            backwards=dice.chance(0.2),
        )
        return commands.CreateBackfill(order)

    def _steer(self, _):
        if known := list(self._world.stored.backfills):
            return commands.UpdateBackfill(self._dice.choice(known), self._dice.choice(["pause", "cancel", "retry"]))
        return None

    def _resize(self, _):
        return commands.SetPool(POOL, self._dice.choice([None, 0, 1, 2, 3]))

    def _emit(self, _):
        asset = self._dice.choice(random_dags.assets_of(0))
        return commands.EmitAssetEvent(asset.uri, asset.name, json.dumps({"by": self._world.new_id()}).encode())

    def _selection(self, dag_id, **more):
        dice, stored = self._dice, self._world.stored
        tasks = [each for each in stored.tasks.values() if stored.runs[each.run].dag_id == dag_id]
        # What is under way has the most that can go wrong.
        busy = [each for each in tasks if stored.runs[each.run].state == "running"]
        if not tasks:
            return None
        task = dice.choice(busy if busy and dice.chance(0.7) else tasks)
        index = task.map_index if task.map_index >= 0 and dice.chance(0.5) else None
        return Selection(
            dag_id=dag_id,
            run_ids=[stored.runs[task.run].run_id],
            tasks=None if dice.chance(0.15) else [(task.task_id, index)],
            downstream=dice.chance(0.5),
            upstream=dice.chance(0.1),
            future=dice.chance(0.1),
            latest_graph=dice.chance(0.8),
            **more,
        )
