"""`dags simulate`: list the scheduled runs of a period, and the runs that they cause, without running a task.

The engine decides which runs are created and which events trigger them. This module stands in for the store and the
clock, and treats every task as succeeding at once.
"""

import heapq
import itertools
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from windward import timetables
from windward.dag_processor import discovery
from windward.dag_processor.dialects import dialects_among
from windward.engine import assets, run_creation
from windward.engine.state import Changes
from windward.lint import syntax
from windward.model.assets import AssetSpec, KeyedEvent, expression_keys
from windward.model.errors import NotFoundError, WindwardError, suggestion
from windward.model.records import AssetEvent, Dag, Delivery, DeliveryStatus, Run
from windward.model.schedules import Continuous, Custom, DeltaTriggerSchedule, Interval, Timing
from windward.model.states import RunType
from windward.protocol.jobs import DagCode, EvaluateTimetable
from windward.runner import dag_files
from windward.runner.failures import failure_from_exception
from windward.runner.schedules import evaluate_timetable, map_events, next_run, required_keys
from windward.sdk import dates, runtime
from windward.sdk.definitions.dag import DAG
from windward.sdk.exceptions import AirflowTaskTimeout
from windward.sdk.execution.callables import timeout
from windward.sdk.parse_context import search_path
from windward.sdk.timetables import PartitionedAssetTimetable, TimeRestriction
from windward.testing import dag_links
from windward.testing.dag_links import Cause, LinkedDags, Note, NoteKind, Notes, SimulatedRun, TriggerTask
from windward.testing.in_process import dialect_from_evidence, isolated_imports, parse_dags, stored_dialects
from windward.testing.sandbox import console_sandbox

MAX_RUNS = 20_000
_WHY_IGNORED = {
    DeliveryStatus.KEY_UNWANTED: "it has a partition key, and the DAG takes none",
    DeliveryStatus.KEY_MISSING: "it has no partition key, unless the task adds one as it runs",
}
#: How many runs of a custom timetable are stepped through on the way from its start date to the period.
MAX_RUNS_BEFORE_PERIOD = 5000
_ASSUMPTIONS = Note(
    NoteKind.ASSUMED,
    "every task succeeds at once, sensors too, so updates of the same moment share a run. "
    "No DAG is paused, and no run or event is pending from before the period.",
)


class TooManyRunsError(WindwardError):
    """The period has more than `MAX_RUNS` runs."""


@dataclass
class Simulation:
    """The runs of a period, with notes on what was assumed or could not be known."""

    runs: list[SimulatedRun]
    notes: list[Note]
    #: The schedule of each DAG that was parsed.
    timings: dict[str, Timing]


def simulate_period(path: Path, dag_ids: Sequence[str], start: datetime, end: datetime) -> Simulation:
    """Simulate the DAGs under `path`. With `dag_ids`, return only their runs and the runs that those cause."""
    notes = Notes()
    with console_sandbox() as sandbox:  # Files can read the home's Variables, and what they set is discarded.
        dags, problems = _parse_files(path)
        for dag_id in dag_ids:
            if dag_id not in dags:
                fix = suggestion(dag_id, dags, f"It may be in {problems[0]}" if problems else "")
                raise NotFoundError(sandbox.masker.mask(f"There is no DAG {dag_id!r} in {path}. {fix}".strip()))
        links = LinkedDags(dags, notes)
        involved = links.related_to(dag_ids) if dag_ids else set(links.dags)
        runs = Simulator(links, involved, start, end, notes).run()
    all_notes = [_ASSUMPTIONS, *notes.about(involved), *(Note(NoteKind.LEFT_OUT, problem) for problem in problems)]
    return Simulation(
        _runs_caused_by(set(dag_ids), runs) if dag_ids else runs,
        [Note(note.kind, sandbox.masker.mask(note.text)) for note in all_notes],
        {dag_id: dag.spec.timing for dag_id, dag in links.dags.items()},
    )


class Simulator:
    """Simulates the DAGs in `dag_ids` from `start` to `end`."""

    def __init__(self, links: LinkedDags, dag_ids: set[str], start: datetime, end: datetime, notes: Notes) -> None:
        self._links, self._dag_ids, self._start, self._end, self._notes = links, dag_ids, start, end, notes
        self._ids = itertools.count()
        self._upcoming: list[tuple[datetime, int, SimulatedRun]] = []
        self._run_counts: Counter[str] = Counter()
        self._total = 0
        #: The runs so far, by DAG and by both logical date and run id.
        self._runs: dict[tuple[str, datetime | str | None], Run] = {}
        #: Where the last search for an unused date ended, since one moment can have thousands of runs.
        self._last_unused: dict[tuple[str, datetime], datetime] = {}
        #: By DAG, the scheduled runs that are due and wait for its assets.
        self._held: dict[str, list[Run]] = {}
        self._causes_by_event: dict[int, Cause] = {}
        #: By consumer: its pending events, its open partitions, and those of them that have just had an event.
        self._pending: dict[str, assets.PendingDeliveries] = defaultdict(assets.PendingDeliveries)
        self._partitions: dict[str, assets.OpenPartitions] = defaultdict(dict)
        self._changed_partitions: dict[str, list[str]] = defaultdict(list)

    def run(self) -> list[SimulatedRun]:
        """Return the runs of the period, in order."""
        self._add_scheduled_runs()
        finished: list[SimulatedRun] = []
        while self._upcoming:
            now = self._upcoming[0][0]
            consumers: list[str] = []
            for simulated in list(self._start_runs_at(now)):
                finished.append(simulated)
                consumers += self._finish(simulated)
            for dag_id in dict.fromkeys([*consumers, *self._held]):
                self._create_asset_runs(self._links.dags[dag_id], now)
        for dag in self._links.dags.values():
            if missing := self._still_waits_for(dag):
                text = f"at the end of the period {dag.dag_id} still waits for {missing}."
                self._notes.add(dag.dag_id, NoteKind.NO_RUN, text)
        return finished

    def _add_scheduled_runs(self) -> None:
        for dag_id, dag in self._links.dags.items():
            if self._is_simulated(dag, RunType.SCHEDULED):
                definition, limit = self._links.definitions[dag_id], MAX_RUNS + 1 - self._total
                for interval in _due_intervals(dag, definition, self._start, self._end, limit, self._notes):
                    run = run_creation.scheduled_run(dag, interval, interval.due)
                    self._enqueue(SimulatedRun(interval.due, run, chain=(dag_id,)))

    def _start_runs_at(self, now: datetime) -> Iterator[SimulatedRun]:
        while self._upcoming and self._upcoming[0][0] == now:
            _, _, simulated = heapq.heappop(self._upcoming)
            dag = self._links.dags[simulated.run.dag_id]
            if dag.spec.timing.waits_for_assets and not simulated.causes:
                earlier = self._held.get(dag.dag_id, []) if dag.spec.timing.catchup else []
                self._held[dag.dag_id] = [*earlier, simulated.run]
            # A trigger may have taken a date before the schedule reached it.
            elif simulated.causes or not self._existing(simulated.run):
                self._store(simulated.run)
                yield simulated

    def _finish(self, simulated: SimulatedRun) -> list[str]:
        """Emit the run's asset events and trigger its other DAGs. Return the consumers that got an event."""
        run = simulated.run
        dag, outputs = self._links.dags[run.dag_id], self._links.outputs[run.dag_id]
        consumers = []
        for task, asset in outputs.updates:
            if run_creation.task_in_date_range(run, dag, task):
                consumers += self._emit(asset, Cause(simulated, task.task_id, asset.uri))
        for trigger in outputs.triggers:
            try:
                if run_creation.task_in_date_range(run, dag, trigger.task):
                    self._trigger(trigger, simulated)
            except TooManyRunsError:
                raise
            except (WindwardError, ValueError, TypeError) as error:
                text = f"{run.dag_id}.{trigger.task.task_id} cannot trigger {trigger.dag_id}. {error}"
                self._notes.add(run.dag_id, NoteKind.NO_RUN, text)
        return consumers

    def _emit(self, asset: AssetSpec, cause: Cause) -> list[str]:
        """Deliver an event to the asset's simulated consumers, and return their ids."""
        producer = cause.by
        event = AssetEvent(id=next(self._ids), uri=asset.uri, name=asset.name, created_at=producer.at)
        event.partition_key, event.partition_date = producer.run.partition_key, producer.run.partition_date
        self._causes_by_event[event.id] = cause
        consumers = [self._links.dags[dag_id] for dag_id in assets.consumers_of(event, self._links.consumers)]
        consumers = [dag for dag in consumers if self._is_simulated(dag, _run_type_on_events(dag))]
        for dag in consumers:
            delivery = assets.new_delivery(dag, event, self._links.consumers, producer.at)
            if delivery.status is not DeliveryStatus.PENDING:
                self._note_ignored(dag, cause, _WHY_IGNORED[delivery.status])
            elif dag.spec.timing.mappers:
                self._add_to_partitions(dag, event, delivery)
                if not dag.spec.timing.batches_events:
                    self._create_asset_runs(dag, producer.at)
            else:
                self._pending[dag.dag_id].add(delivery)
        return [dag.dag_id for dag in consumers]

    def _add_to_partitions(self, dag: Dag, event: AssetEvent, delivery: Delivery) -> None:
        timetable, partitions = self._links.definitions[dag.dag_id].timetable, self._partitions[dag.dag_id]
        assert isinstance(timetable, PartitionedAssetTimetable)
        mappers = timetable.mappers()
        keyed = KeyedEvent(event.id, delivery.keys, event.partition_key or "", event.partition_date)
        [mapped] = map_events([keyed], mappers)
        if mapped.error:
            why = f"its mapper refuses the key ({mapped.error.partition(':')[0]})"
            self._note_ignored(dag, self._causes_by_event[event.id], why)
        opens_partition = any(target.partition not in partitions for target in mapped.targets)
        required = required_keys([mapped], mappers) if opens_partition else {}
        keys = assets.add_to_partitions(Changes(), dag, partitions, keyed, mapped, required, self._ids.__next__)
        self._changed_partitions[dag.dag_id] += keys

    def _create_asset_runs(self, dag: Dag, now: datetime) -> None:
        pending, partitions = self._pending[dag.dag_id], self._partitions[dag.dag_id]
        while pending.satisfy(dag):
            causes = tuple(self._causes_by_event[delivery.event] for delivery in pending.for_next_run(dag))
            if not dag.spec.timing.waits_for_assets:
                producers = [cause.by.run for cause in causes]
                run = run_creation.asset_run(dag, self._unused_date(dag, now), producers, f"{self._total:08}", now)
            elif self._held.get(dag.dag_id):
                run = self._held[dag.dag_id].pop(0)
            else:
                break
            pending.consume(Changes(), dag, run)
            self._add_caused_run(SimulatedRun(now, run, causes))
        for key in dict.fromkeys(self._changed_partitions.pop(dag.dag_id, ())):
            partition, events = partitions[key]
            if assets.is_partition_complete(partition, events, dag.spec.timing.assets):
                del partitions[key]
                run = assets.partition_run(dag, partition, events, f"{self._total:08}", self._unused_date(dag, now))
                causes = tuple(dict.fromkeys(self._causes_by_event[event.event] for event in events))
                self._add_caused_run(SimulatedRun(now, run, causes))

    def _trigger(self, trigger: TriggerTask, by: SimulatedRun) -> None:
        dag = self._links.dags.get(trigger.dag_id)
        if not dag:
            raise WindwardError(f"There is no such DAG here. {suggestion(trigger.dag_id, self._links.dags)}".strip())
        if dag.dag_id not in self._dag_ids:
            return
        command = dag_links.trigger_command(trigger, by.run, self._notes)
        # A task starts just after its run, so it never takes the date of a run that is due at the same moment.
        now = self._unused_date(dag, by.at + timetables.MICROSECOND)
        if not command.logical_date and dag_links.defaults_to_now(trigger, by.run):
            command = replace(command, logical_date=now)
        run = run_creation.manual_run(dag, command, now)
        if not run_creation.allows_run_type(dag, run.run_type):
            raise WindwardError(f"Its allowed_run_types does not include '{run.run_type}'.")
        if not (command.logical_date or command.run_id):
            run.run_id += f"_{self._total:08}"
        existing = self._existing(run)
        if existing and not trigger.reset_dag_run:
            raise WindwardError("It gives a run id or a logical date that has a run already. Set reset_dag_run=True.")
        if not existing and run.logical_date and run_creation.has_custom_timetable(dag):
            self._infer_interval(run, run.logical_date)
        starts_at = max(by.at, run_creation.due_at(run).replace(microsecond=0))
        causes = (Cause(by, trigger.task.task_id),)
        self._add_caused_run(SimulatedRun(starts_at, existing or run, causes, again=bool(existing)))

    def _infer_interval(self, run: Run, date: datetime) -> None:
        job = EvaluateTimetable(code=DagCode(path=""), dag_id=run.dag_id, dialect=run.dialect, last=None, manual=[date])
        result = evaluate_timetable(job, self._links.definitions[run.dag_id])
        if result.error:
            raise WindwardError(f"Its timetable fails. {result.error.location}: {result.error}")
        run.interval_start, run.interval_end = result.manual[0].start, result.manual[0].end

    def _add_caused_run(self, new: SimulatedRun) -> None:
        """Add a run that other runs cause, unless it repeats a cycle.

        With `&`, a DAG can run twice at one moment. It is a cycle only once one DAG starts the same other DAG again.
        """
        chain = max((cause.by.chain for cause in new.causes if cause.by.at == new.at), key=len, default=())
        new.chain = (*chain, new.run.dag_id)
        edges: list[tuple[str, ...]] = list(itertools.pairwise(chain))
        if new.chain[-2:] in edges:
            cycle = chain[edges.index(new.chain[-2:]) + 1 :]
            first = cycle.index(min(cycle))
            text = (
                f"{' -> '.join((*cycle[first:], *cycle[: first + 1]))}. Each run starts the next, so it is followed "
                "once round and then stopped. On a server it goes on until a task fails or skips."
            )
            self._notes.add(new.run.dag_id, NoteKind.CYCLE, text)
        elif new.at <= self._end:
            self._store(new.run)
            self._enqueue(new)

    def _enqueue(self, new: SimulatedRun) -> None:
        self._run_counts[new.run.dag_id] += 1
        self._total += 1
        if self._total > MAX_RUNS:
            [(busiest, count)] = self._run_counts.most_common(1)
            cycles = [note.text for note in self._notes.about(self._dag_ids) if note.kind is NoteKind.CYCLE]
            hint = f" Some come from the cycle {cycles[0].partition('. ')[0]}." if cycles else ""
            raise TooManyRunsError(
                f"The period has more than {MAX_RUNS:,} runs, which is the limit. At least {count:,} are of DAG "
                f"{busiest!r}.{hint} Give a shorter period, or name fewer DAGs."
            )
        heapq.heappush(self._upcoming, (new.at, next(self._ids), new))

    def _store(self, run: Run) -> None:
        self._runs[run.dag_id, run.run_id] = run
        if run.logical_date:
            self._runs[run.dag_id, run.logical_date] = run

    def _existing(self, run: Run) -> Run | None:
        return self._runs.get((run.dag_id, run.run_id)) or self._runs.get((run.dag_id, run.logical_date))

    def _unused_date(self, dag: Dag, moment: datetime) -> datetime:
        key = dag.dag_id, moment
        first = self._last_unused.get(key, moment)
        self._last_unused[key] = run_creation.unused_date(first, lambda date: (dag.dag_id, date) in self._runs)
        return self._last_unused[key]

    def _is_simulated(self, dag: Dag, run_type: RunType) -> bool:
        return dag.dag_id in self._dag_ids and run_creation.allows_run_type(dag, run_type)

    def _note_ignored(self, dag: Dag, cause: Cause, why: str) -> None:
        text = f"{dag.dag_id} ignores {cause.by.run.dag_id}.{cause.task_id}'s update of {cause.uri}: {why}."
        self._notes.add(dag.dag_id, NoteKind.NO_RUN, text)

    def _still_waits_for(self, dag: Dag) -> str | None:
        """Describe what the DAG's unconsumed events need to trigger a run, or return None if it has none."""
        if keys := list(self._partitions[dag.dag_id]):
            others = " and others" if len(keys) > 3 else ""
            return f"the rest of partition {', '.join(keys[:3])}{others}"
        pending = self._pending[dag.dag_id]
        missing = [key.partition(":")[2] for key in expression_keys(dag.spec.timing.assets) if key not in pending.keys]
        if pending.satisfy(dag):
            return "its next scheduled time"
        return f"an update of {', '.join(missing)}" if pending.deliveries or self._held.get(dag.dag_id) else None


def _run_type_on_events(dag: Dag) -> RunType:
    return RunType.SCHEDULED if dag.spec.timing.waits_for_assets else RunType.ASSET_TRIGGERED


def _runs_caused_by(dag_ids: set[str], runs: list[SimulatedRun]) -> list[SimulatedRun]:
    kept: dict[SimulatedRun, None] = {}
    for simulated in runs:
        if simulated.run.dag_id in dag_ids or any(cause.by in kept for cause in simulated.causes):
            kept[simulated] = None
    return list(kept)


def _parse_files(root: Path) -> tuple[dict[str, DAG], list[str]]:
    """Parse a file or a folder of the DAG folder in this process. Return its DAGs, and why any were left out."""
    settings = runtime.settings()
    dag_files.cache_bytecode = False
    files = {
        path: ignored_in
        for path, ignored_in in discovery.find_python_files(settings).items()
        if discovery.may_hold_dags(path, settings)
    }
    folder_dialects, stored = dialects_among(map(syntax.dialect_evidence_if_consistent, files)), stored_dialects()
    if root.is_file():
        files = {str(root): frozenset()}
    seconds = settings.core.dagbag_import_timeout
    dags: dict[str, DAG] = {}
    problems = []
    for path, ignored_in in files.items():
        dialect = dialect_from_evidence(syntax.dialect_evidence_if_consistent(path), stored.get(path), folder_dialects)
        if dialect in ignored_in or not Path(path).is_relative_to(root):
            continue
        try:
            with isolated_imports(), timeout(seconds, f"it was still loading after {seconds:g} s"):
                parsed = parse_dags(path, dialect)
        except WindwardError as error:
            problems.append(f"a file that does not load. {error}")
            continue
        for dag in parsed.values():
            other = dags.get(dag.dag_id)
            if not other or (_is_imported(other) and not _is_imported(dag)):
                dags[dag.dag_id] = dag
            elif not _is_imported(dag):
                problems.append(f"DAG {dag.dag_id!r} of {dag.fileloc}, since {other.fileloc} already uses that id.")
    # A timetable may import more of its own code when it is evaluated.
    folders = dict.fromkeys(folder for dag in dags.values() for folder in search_path(dag.fileloc))
    sys.path += [folder for folder in folders if folder not in sys.path]
    return dags, problems


def _is_imported(dag: DAG) -> bool:
    """Return whether the DAG was found in a file that only imports it from the module which defines it."""
    return dag.importing_file not in (dag.fileloc, None)


def _due_intervals(
    dag: Dag, definition: DAG, start: datetime, end: datetime, limit: int, notes: Notes
) -> list[Interval]:
    """Return up to `limit` of the DAG's scheduled intervals that are due from `start` to `end`."""
    dag_id, timing = dag.dag_id, dag.spec.timing
    if isinstance(timing.schedule, Continuous):
        notes.add(dag_id, NoteKind.UNKNOWN, f"when {dag_id} runs, since each run begins as the last one ends.")
        return []
    if isinstance(timing.schedule, DeltaTriggerSchedule) and not timing.catchup and (timing.start or start) <= start:
        text = f"{dag_id} counts its time from when a server first sees it, which is taken to be at --from."
        notes.add(dag_id, NoteKind.ASSUMED, text)
    is_custom = isinstance(timing.schedule, Custom)
    due: list[Interval] = []
    seconds = runtime.settings().core.dagbag_import_timeout
    try:
        with timeout(seconds, f"it was still running after {seconds:g} s"):
            for interval in _custom_intervals(definition, timing, start) if is_custom else _intervals(dag, start):
                if interval.due > end or len(due) == limit:
                    break
                if interval.due >= start:
                    due.append(interval)
    except (Exception, SystemExit, AirflowTaskTimeout) as error:
        failure = failure_from_exception(error)
        why = str(error) if isinstance(error, WindwardError) else f"{failure.location}: {failure}".removeprefix(": ")
        which = f"after {due[-1].due.isoformat()}" if due else "in the period"
        notes.add(dag_id, NoteKind.LEFT_OUT, f"the runs of {dag_id} {which}, since its timetable fails. {why}")
    return due


def _intervals(dag: Dag, start: datetime) -> Iterator[Interval]:
    """Yield the intervals of a built-in timetable, as if all runs that were due before `start` had been created."""
    timing, now = dag.spec.timing, start
    last = timetables.latest_due(timing, None, start - timetables.MICROSECOND) if timing.catchup else None
    while last := run_creation.next_interval(replace(dag, last_interval=last), now):
        yield last
        now = max(now, last.due)


def _custom_intervals(dag: DAG, timing: Timing, start: datetime) -> Iterator[Interval]:
    """Yield the intervals of a custom timetable, from near `start`."""
    earlier: list[Interval] = []
    for interval in _step_timetable(dag, timing.start or start, timing.end):
        if interval.due >= start or len(earlier) == MAX_RUNS_BEFORE_PERIOD:
            break
        earlier.append(interval)
    else:
        return
    if interval.due >= start and timing.start:
        yield interval
        yield from _step_timetable(dag, timing.start, timing.end, interval)
        return
    # Start again near the period, but far enough back for a run that begins before it and is due in it.
    longest = max(other.due - other.start for other in (*earlier, interval))
    earliest = max(start - longest, timing.start or start - longest)
    yield from _step_timetable(dag, earliest, timing.end)


def _step_timetable(
    dag: DAG, earliest: datetime, latest: datetime | None, last: Interval | None = None
) -> Iterator[Interval]:
    # With catchup=False the timetable would go by the real time.
    restriction = TimeRestriction(dates.convert_to_utc(earliest), dates.convert_to_utc(latest), catchup=True)
    while interval := next_run(dag, last, restriction):
        if last and interval.start <= last.start:
            raise WindwardError(f"It does not move forward from {last.start.isoformat()}.")
        yield interval
        last = interval
