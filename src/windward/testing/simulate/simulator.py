"""Plays a period through: the scheduled runs in order of time, and after each moment's runs those that they start."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from windward import timetables
from windward.engine import assets, run_creation
from windward.model.assets import AssetExpression, KeyedEvent, expression_keys, is_met
from windward.model.errors import WindwardError, suggestion
from windward.model.records import Partition, PartitionEvent, Run
from windward.model.schedules import Custom, Interval
from windward.model.spec import TaskSpec
from windward.model.states import RunType
from windward.protocol.jobs import DagCode, EvaluateTimetable
from windward.runner.timetables import evaluate_timetable, map_events, required_keys
from windward.sdk.definitions.dag import DAG
from windward.sdk.timetables import PartitionedAssetTimetable
from windward.testing.simulate import dag_links, schedules
from windward.testing.simulate.dag_links import LinkedDags, Start
from windward.testing.simulate.results import Cause, NoteKind, Notes, SimulatedRun


class Due(NamedTuple):
    causes: tuple[Cause, ...]
    partition_key: str | None = None
    partition_date: datetime | None = None


class Consumer:
    def __init__(self, dag: DAG, condition: AssetExpression, notes: Notes) -> None:
        self._dag_id, self._condition, self._notes = dag.dag_id, condition, notes
        self._causes: list[Cause] = []
        self._updated: set[str] = set()

    def deliver(self, cause: Cause, keys: list[str]) -> None:
        if cause.by.run.partition_key:
            self._refuse(cause, "it has a partition key, and the DAG takes none")
            return
        self._causes.append(cause)
        self._updated.update(keys)

    def take_due(self) -> Iterator[Due]:
        if is_met(self._condition, self._updated):
            causes, self._causes, self._updated = self._causes, [], set()
            yield Due(tuple(causes))

    def lacks(self) -> str | None:
        """What the events that are still waiting need to become a run."""
        missing = (key.partition(":")[2] for key in expression_keys(self._condition) if key not in self._updated)
        return f"an update of {', '.join(missing)}" if self._causes else None

    def _refuse(self, cause: Cause, why: str) -> None:
        source = f"{cause.by.run.dag_id}.{cause.task_id}"
        self._notes.add(
            self._dag_id, NoteKind.NO_RUN, f"{self._dag_id} ignores {source}'s update of {cause.uri}: {why}."
        )


class PartitionConsumer(Consumer):
    def __init__(self, dag: DAG, condition: AssetExpression, notes: Notes) -> None:
        super().__init__(dag, condition, notes)
        timetable = dag.timetable
        assert isinstance(timetable, PartitionedAssetTimetable)
        self._mappers = timetable.mappers()
        self._open: dict[str, Partition] = {}
        self._shares: defaultdict[str, list[tuple[PartitionEvent, Cause]]] = defaultdict(list)
        self._touched: dict[str, None] = {}

    def deliver(self, cause: Cause, keys: list[str]) -> None:
        if not (key := cause.by.run.partition_key):
            self._refuse(cause, "it has no partition key, unless the task adds one as it runs")
            return
        [placed] = map_events([KeyedEvent(0, keys, key, cause.by.run.partition_date)], self._mappers)
        if placed.error:
            self._refuse(cause, f"its mapper refuses the key ({placed.error.partition(':')[0]})")
        if any(each.partition not in self._open for each in placed.targets):
            for name, wanted in required_keys([placed], self._mappers).items():
                self._open.setdefault(name, Partition(id=0, dag_id=self._dag_id, key=name, needs=wanted))
        for each in placed.targets:
            share = PartitionEvent(
                partition=0, event=0, assets=[each.asset], key=key, date=each.date, carried=each.carried
            )
            self._shares[each.partition].append((share, cause))
            self._touched[each.partition] = None

    def take_due(self) -> Iterator[Due]:
        touched, self._touched = self._touched, {}
        for key in touched:
            shares = [share for share, _ in self._shares[key]]
            if assets.is_partition_complete(self._open[key], shares, self._condition):
                del self._open[key]
                yield Due(
                    tuple(dict.fromkeys(cause for _, cause in self._shares.pop(key))),
                    key,
                    assets.partition_date(shares),
                )

    def lacks(self) -> str | None:
        some = ", ".join(list(self._open)[:3]) + " and others" * (len(self._open) > 3)
        return f"the rest of partition {some}" if self._open else None


def consumer_of(dag: DAG, condition: AssetExpression, notes: Notes) -> Consumer:
    kind = PartitionConsumer if isinstance(dag.timetable, PartitionedAssetTimetable) else Consumer
    return kind(dag, condition, notes)


MAX_RUNS = 20_000


class TooManyRunsError(WindwardError):
    pass


class Simulator:
    def __init__(self, world: LinkedDags, dag_ids: set[str], start: datetime, end: datetime, notes: Notes) -> None:
        self._world, self._dag_ids, self._start, self._end, self._notes = world, dag_ids, start, end, notes
        self._consumers = {
            dag_id: consumer_of(world.objects[dag_id], dag.spec.timing.assets, notes)
            for dag_id, dag in world.dags.items()
            if dag_id in dag_ids
            and dag.spec.timing.assets
            and run_creation.allows_run_type(dag, RunType.ASSET_TRIGGERED)
        }
        self._coming: list[tuple[datetime, int, SimulatedRun]] = []
        self._serial = itertools.count()
        self._counts: Counter[str] = Counter()
        self._total = 0
        #: By DAG, and logical date or run id.
        self._made: dict[tuple[str, datetime | str | None], Run] = {}
        #: Where the last search for an unused date ended, since one moment can have thousands of runs.
        self._free: dict[tuple[str, datetime], datetime] = {}

    def play(self) -> list[SimulatedRun]:
        self._schedule()
        played = []
        while self._coming:
            now, wave = self._coming[0][0], []
            while self._coming and self._coming[0][0] == now:
                each = heapq.heappop(self._coming)[2]
                # A trigger may have taken a date before the schedule came to it.
                if each.causes or not self._existing(each.run):
                    wave.append(self._kept(each))
            played += wave
            for dag_id in dict.fromkeys(consumer for each in wave for consumer in self._finish(each)):
                for due in self._consumers[dag_id].take_due():
                    self._start_consumer(dag_id, due, now)
        for dag_id, consumer in self._consumers.items():
            if lacks := consumer.lacks():
                self._notes.add(dag_id, NoteKind.NO_RUN, f"at the end of the period {dag_id} still waits for {lacks}.")
        return played

    def _schedule(self) -> None:
        for dag_id, dag in self._world.dags.items():
            if dag_id in self._dag_ids and run_creation.allows_run_type(dag, RunType.SCHEDULED):
                room, source = MAX_RUNS + 1 - self._total, self._world.objects[dag_id]
                for each in schedules.due_in(source, dag.spec.timing, self._start, self._end, room, self._notes):
                    self._expect(
                        SimulatedRun(each.due, run_creation.scheduled_run(dag, each, each.due), chain=(dag_id,))
                    )

    def _finish(self, ended: SimulatedRun) -> list[str]:
        """Returns the consumers that it gave an event."""
        effects, told = self._world.effects[ended.run.dag_id], []
        for update in effects.updates:
            keys = update.asset.keys if self._has_task(ended.run, update.task) else ()
            for dag_id in dict.fromkeys(each for key in keys for each in self._world.consumers.get(key, ())):
                if consumer := self._consumers.get(dag_id):
                    wanted = [key for key in keys if dag_id in self._world.consumers.get(key, ())]
                    consumer.deliver(Cause(ended, update.task.task_id, update.asset.uri), wanted)
                    told.append(dag_id)
        for start in effects.starts:
            if self._has_task(ended.run, start.task):
                try:
                    self._trigger(start, ended)
                except TooManyRunsError:
                    raise
                except (WindwardError, ValueError, TypeError) as error:
                    text = f"{ended.run.dag_id}.{start.task.task_id} cannot trigger {start.dag_id}. {error}"
                    self._notes.add(ended.run.dag_id, NoteKind.NO_RUN, text)
        return told

    def _has_task(self, run: Run, task: TaskSpec) -> bool:
        return run_creation.task_in_date_range(run, self._world.dags[run.dag_id], task)

    def _start_consumer(self, dag_id: str, due: Due, now: datetime) -> None:
        sources = [] if due.partition_key else [cause.by.run for cause in due.causes]
        covered = [
            Interval(each.interval_start, each.interval_end)
            for each in sources
            if each.interval_start and each.interval_end
        ]
        run = run_creation.asset_run(
            self._world.dags[dag_id], self._unused(dag_id, now), covered, f"{self._total:08}", now
        )
        run.partition_key, run.partition_date = due.partition_key, due.partition_date
        self._follow(SimulatedRun(now, run, due.causes))

    def _trigger(self, start: Start, by: SimulatedRun) -> None:
        if not (dag := self._world.dags.get(start.dag_id)):
            raise WindwardError(f"There is no such DAG here. {suggestion(start.dag_id, self._world.dags)}".strip())
        if start.dag_id not in self._dag_ids:
            return
        order = dag_links.order_of(start, by.run, self._notes)
        if not order.logical_date and dag_links.takes_the_time(start, by.run):
            # A task starts just after its run, so it never takes the date of a run that is due at the same moment.
            order = replace(order, logical_date=self._unused(dag.dag_id, by.at + timetables.MICROSECOND))
        run = run_creation.manual_run(dag, order, self._unused(dag.dag_id, by.at + timetables.MICROSECOND))
        if not run_creation.allows_run_type(dag, run.run_type):
            raise WindwardError(f"Its allowed_run_types leave out '{run.run_type}'.")
        if not (order.logical_date or order.run_id):
            run.run_id += f"_{self._total:08}"
        if (existing := self._existing(run)) and not start.resets:
            raise WindwardError("It gives a run id or a logical date that has a run already. Set reset_dag_run=True.")
        if not existing and run.logical_date and isinstance(dag.spec.timing.schedule, Custom):
            self._ask_for_interval(run, run.logical_date)
        later = max(run.run_after, run.logical_date or by.at).replace(microsecond=0)
        self._follow(
            SimulatedRun(max(by.at, later), existing or run, (Cause(by, start.task.task_id),), again=bool(existing))
        )

    def _ask_for_interval(self, run: Run, date: datetime) -> None:
        question = EvaluateTimetable(
            code=DagCode(path=""), dag_id=run.dag_id, dialect=run.dialect, last=None, manual=[date]
        )
        answer = evaluate_timetable(question, self._world.objects[run.dag_id])
        if answer.error:
            raise WindwardError(f"Its timetable fails. {answer.error.location}: {answer.error}")
        run.interval_start, run.interval_end = answer.manual[0].start, answer.manual[0].end

    def _follow(self, new: SimulatedRun) -> None:
        """A DAG may come round twice in one moment, as with `&`. It is a cycle once the same step does."""
        before = max((cause.by.chain for cause in new.causes if cause.by.at == new.at), key=len, default=())
        new.chain, steps = (*before, new.run.dag_id), list(itertools.pairwise(before))
        if (step := new.chain[-2:]) in steps:
            ring = before[steps.index(step) + 1 :]
            first = ring.index(min(ring))
            shown = " -> ".join((*ring[first:], *ring[: first + 1]))
            text = (
                f"{shown}. Each run starts the next, so it is followed once round and then stopped. "
                "On a server it goes on until a task fails or skips."
            )
            self._notes.add(new.run.dag_id, NoteKind.CYCLE, text)
        elif new.at <= self._end:
            self._expect(self._kept(new))

    def _expect(self, new: SimulatedRun) -> None:
        self._counts[new.run.dag_id] += 1
        self._total += 1
        if self._total > MAX_RUNS:
            [(busiest, count)] = self._counts.most_common(1)
            cycles = (
                note.text.partition(". ")[0] for note in self._notes.about(self._dag_ids) if note.kind is NoteKind.CYCLE
            )
            cycle = next((f" Some come from the cycle {each}." for each in cycles), "")
            raise TooManyRunsError(
                f"The period has more than {MAX_RUNS:,} runs, which is the limit. At least {count:,} are of DAG "
                f"{busiest!r}.{cycle} Give a shorter period, or name fewer DAGs."
            )
        heapq.heappush(self._coming, (new.at, next(self._serial), new))

    def _kept(self, new: SimulatedRun) -> SimulatedRun:
        run = self._made[new.run.dag_id, new.run.run_id] = new.run
        if run.logical_date:
            self._made[run.dag_id, run.logical_date] = run
        return new

    def _existing(self, run: Run) -> Run | None:
        return self._made.get((run.dag_id, run.run_id)) or self._made.get((run.dag_id, run.logical_date))

    def _unused(self, dag_id: str, moment: datetime) -> datetime:
        free = self._free.get((dag_id, moment), moment)
        while (dag_id, free) in self._made:
            free += timetables.MICROSECOND
        self._free[dag_id, moment] = free
        return free
