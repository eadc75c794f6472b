"""Simulated users, who edit DAG files and send commands through the inbox."""

import json

from msgspec.structs import replace

from windward.model.dialects import DialectEvidence, DialectSign
from windward.model.errors import WindwardError
from windward.model.plans import Plan, Selection
from windward.model.reasons import Failure
from windward.model.spec import Policy
from windward.model.states import RunState, TaskState
from windward.protocol import commands, wire
from windward.protocol.jobs import ParsedDag, ParseResult, SerializedDag
from windward.queries import plans
from windward.scheduler import bulk
from windward.scheduler.messages import FileParsed, FileRemoved, InboxMessage
from windward.store import bulk_commands, dags, inbox

from system.chaos import random_dags
from system.chaos.invariants import require
from system.chaos.random_dags import FIRST_DATE, HOUR, LAST_DATE, POOL
from system.chaos.snapshot import spec_of


class DagFolder:
    """A folder of random DAG files, which are edited, broken and deleted at random."""

    def __init__(self, world, executors):
        self._world, self._rng, self._executors = world, world.rng, executors
        self.specs = {f"/d{number}.py": random_dags.dag(self._rng, number) for number in range(self._rng.randint(1, 3))}
        self.paths, self._broken = list(self.specs), {}
        if world.has_mutation_hook:
            self.specs = {path: replace(spec, policies=(Policy.TASK_INSTANCE,)) for path, spec in self.specs.items()}
        #: For each file, the graph of its DAG, and then that of its SubDAG if it has one.
        self._graphs = {path: self._new_graphs(path) for path in self.paths}

    def load(self, path):
        """Return the message that parsing the file gives."""
        specs = random_dags.with_subdag(self.specs[path]) if self._has_subdag(path) else [self.specs[path]]
        found = [
            ParsedDag(dag_id=spec.dag_id, by_dialect={spec.dialect: SerializedDag(spec, graph)})
            for spec, graph in zip(specs, self._graphs[path], strict=True)
        ]
        marks = DialectEvidence(DialectSign(specs[0].dialect, "a test", path, 1))
        return self._broken.get(path) or FileParsed(ParseResult(path=path, evidence=marks, dags=found))

    def edit(self):
        path, kind = self._rng.choice(self.paths), self._rng.choice(["tasks"] * 4 + ["limits", "break", "delete"])
        if self._broken.pop(path, None):
            kind = "fix"
        elif kind == "tasks":
            self._graphs[path] = self._new_graphs(path)
        elif kind == "limits":
            self.specs[path] = random_dags.with_new_limits(self._rng, self.specs[path])
        else:
            broken = FileParsed(ParseResult(path=path, error=Failure("SyntaxError", "on purpose")))
            self._broken[path] = broken if kind == "break" else FileRemoved(path)
        self._world.log(f"edit of {path}: {kind}")
        self._world.leader.files_to_parse[path] = None

    def fix(self):
        """Restore every broken or deleted file."""
        self._broken.clear()
        self._world.leader.files_to_parse |= dict.fromkeys(self.paths)

    def _has_subdag(self, path):
        return self._world.has_subdag and path == self.paths[0]

    def _new_graphs(self, path):
        arguments = self._rng, self.paths.index(path), self._executors
        # These graphs are smaller, so that their histories take no longer than others.
        if self._has_subdag(path):
            graphs = [random_dags.parent_graph(*arguments), random_dags.graph(*arguments, sizes=(1, 2))]
        elif self._world.has_loops and self._rng.chance(0.85):
            graphs = [random_dags.with_loop(self._rng, random_dags.graph(*arguments, sizes=(1, 4)))]
        else:
            graphs = [random_dags.graph(*arguments)]
        for graph in graphs:
            self._world.ledger.record_graph(graph)
        return graphs


class User:
    """Sends random commands, and resends them until they are answered."""

    def __init__(self, world):
        self._world, self._rng, self._envelopes = world, world.rng, []

    @property
    def is_waiting(self):
        self._envelopes = [task for task in self._envelopes if not task.reply]
        return bool(self._envelopes)

    def resend(self):
        for envelope in self._envelopes:
            if not envelope.reply:
                self._world.network.resend(envelope)

    def send(self, command):
        world, row = self._world, self._world.new_id()
        with world.store.write() as tx:
            inbox.add_command(tx, row, wire.encode(command), "", world.now, world.now + 1000 * HOUR)
        world.ledger.commands[row] = command
        self._envelopes.append(world.network.send(InboxMessage(row, command, "")))

    def check_bulk_results(self):
        """Check that each bulk command has ended, and has changed no run twice."""
        world = self._world
        for row in world.stored.bulk_commands:
            require(row in world.stored.replies, "all work ends", row)
            with world.store.read() as tx:
                command, chunks = world.ledger.commands[row], bulk_commands.results(tx, row)
            if chunks and command.reply_type is Plan:
                changed = [(run.dag_id, run.run_id) for run in bulk.merged_reply(command, chunks).unwrap(Plan).runs]
                require(len(changed) == len(set(changed)), "a command changes a run once", command, changed)

    def act(self):
        if not (dag_ids := list(self._world.stored.dags)):
            return
        kinds = [self._trigger] * 3 + [self._clear] * 4 + [self._mark] * 2
        kinds += [self._mark_run, self._pause, self._backfill, self._update_backfill, self._resize_pool, self._emit]
        if command := self._rng.choice(kinds)(self._rng.choice(dag_ids)):
            self.send(command)

    def _trigger(self, dag_id):
        if spec_of(self._world.stored.dags[dag_id]).parent:
            return None
        date = self._rng.choice([None, None, FIRST_DATE + HOUR, FIRST_DATE + HOUR / 2])
        return commands.TriggerDagRun(
            dag_id=dag_id, logical_date=date, conf=json.dumps({"by": self._world.new_id()}).encode()
        )

    def _clear(self, dag_id):
        return (chosen := self._selection(dag_id, only_failed=self._rng.chance(0.15))) and commands.ClearTaskInstances(
            chosen
        )

    def _mark(self, dag_id):
        state = self._rng.choice([TaskState.SUCCESS, TaskState.FAILED, TaskState.SKIPPED])
        return (chosen := self._selection(dag_id)) and commands.MarkTaskInstances(chosen, state)

    def _mark_run(self, dag_id):
        state = self._rng.choice([RunState.SUCCESS, RunState.FAILED, RunState.QUEUED])
        return (chosen := self._selection(dag_id)) and commands.MarkRuns(chosen, state)

    def _pause(self, dag_id):
        paused = self._world.stored.paused_dag_ids()
        parent = spec_of(self._world.stored.dags[dag_id]).parent
        return commands.SetPaused(paused or [parent.dag_id if parent else dag_id], not paused)

    def _backfill(self, dag_id):
        world, rng = self._world, self._rng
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
            task_ids=rng.choice([[], [], ["a"], ["b", "c"]]),
            reprocess=rng.choice(list(commands.Reprocess)),
            max_active_runs=rng.choice([None, 1]),
            backwards=rng.chance(0.2),
        )
        return commands.CreateBackfill(order)

    def _update_backfill(self, _):
        if known := list(self._world.stored.backfills):
            return commands.UpdateBackfill(self._rng.choice(known), self._rng.choice(["pause", "cancel", "retry"]))
        return None

    def _resize_pool(self, _):
        return commands.SetPool(POOL, self._rng.choice([None, 0, 1, 2, 3]))

    def _emit(self, _):
        asset = self._rng.choice(random_dags.assets_of(0))
        return commands.EmitAssetEvent(asset.uri, asset.name, json.dumps({"by": self._world.new_id()}).encode())

    def _selection(self, dag_id, **more):
        rng, stored = self._rng, self._world.stored
        tasks = [task for task in stored.tasks.values() if stored.runs[task.run].dag_id == dag_id]
        # Most bugs involve running work, so prefer it.
        busy = [task for task in tasks if stored.runs[task.run].state == "running"]
        if not tasks:
            return None
        task = rng.choice(busy if busy and rng.chance(0.7) else tasks)
        index = task.map_index if task.map_index >= 0 and rng.chance(0.5) else None
        return Selection(
            dag_id=dag_id,
            run_ids=[stored.runs[task.run].run_id],
            tasks=None if rng.chance(0.15) else [(task.task_id, index)],
            downstream=rng.chance(0.5),
            upstream=rng.chance(0.1),
            future=rng.chance(0.1) or self._world.has_small_steps,
            past=self._world.has_small_steps and rng.chance(0.5),
            latest_graph=rng.chance(0.8),
            **more,
        )
