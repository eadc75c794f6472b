"""A scheduler with a scratch database, for one test. Tasks run in this process, so a debugger can stop in them."""

import contextlib
import queue
import tempfile
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from msgspec.structs import replace

from windward.engine.state import Changes
from windward.model.dialects import Dialect, DialectEvidence, DialectSign
from windward.model.errors import WindwardError
from windward.model.records import Attempt, Run, TaskInstance, TaskKey
from windward.model.schedules import Timing
from windward.model.spec import TaskSpec
from windward.model.states import TERMINAL_STATES, TaskState
from windward.model.waits import ExternalTaskWait, IntervalWait, TimeWait
from windward.protocol import jobs, task_api
from windward.protocol.commands import AnswerQuestion, SetPaused, SetPool, TriggerDagRun
from windward.protocol.jobs import LaunchJob, RunInfo, RunTask, SerializedDag, SetTimeout, TriggerJob
from windward.protocol.reports import Finished, Rendered, SensorSleeping, Started, Suspended, TriggerFired
from windward.protocol.task_api import GetXComs, ListXComs, Query, Reply, Request, XComRow
from windward.queries import lookups
from windward.queries.formatting import duration, task_name
from windward.queries.task_api import answer, run_info
from windward.runner import interrupts
from windward.runner.callbacks import run_callback
from windward.runner.channel import NullReporter
from windward.runner.dagbag import DagBag
from windward.runner.mutations import mutate_instances
from windward.runner.schedules import evaluate_timetable
from windward.runner.triggers import RunningTrigger
from windward.scheduler.messages import FileParsed, Message, Notice, TaskEnded
from windward.scheduler.scheduler import Scheduler
from windward.scheduler.step import SchedulerMode
from windward.sdk import parse_context, runtime
from windward.sdk.definitions.dag import DAG
from windward.sdk.parse_context import ParseContext
from windward.sdk.serialization import serialize_dag
from windward.secrets.masking import Masker, is_common
from windward.settings import Settings
from windward.store import retention, runs, variables_and_connections, xcoms
from windward.store.db import records
from windward.store.db.batches import WriteBatch
from windward.store.db.database import Store
from windward.store.objects.object_storage import remove
from windward.testing import in_process
from windward.testing.in_process import dialect_of

T = TypeVar("T")

#: How often a sensor checks a DAG outside the test. That DAG's changes cannot wake the sensor.
OUTSIDE_POKE_INTERVAL = timedelta(seconds=2)

#: The fields that a test's run copies from an `OriginalRun`.
_COPIED_FIELDS = (
    *("run_id", "run_type", "dialect", "logical_date", "interval_start", "interval_end", "run_after"),
    *("partition_key", "partition_date", "partition_date_pending"),
)


@dataclass
class OriginalRun:
    """A run in the user's home, whose context `tasks test` gives to the task that it tests."""

    home: Store
    run: Run

    def copy_onto(self, scratch: Store, info: RunInfo, *, without_xcoms_of: str) -> RunInfo:
        """Copy this run's id, dates and XComs to the test's run, which has not started."""
        with self.home.read() as source, scratch.write() as tx:
            copy, changes = lookups.get_run(tx, info.dag_id, info.run_id), Changes()
            changes.update(copy, **{name: getattr(self.run, name) for name in _COPIED_FIELDS})
            batch = WriteBatch()
            records.save(batch, changes, sequence=0)
            batch.write(tx)
            for serial, (name, row) in enumerate(xcoms.of_run(source, self.run.id)):
                if row.task_id != without_xcoms_of:
                    key = TaskKey(copy.id, row.task_id, row.map_index)
                    xcoms.put(tx, key, name, row.value, serial, copy.queued_at, row.secrets)
        return run_info(copy)

    def with_context(self, job: LaunchJob) -> LaunchJob:
        """Return the job with this run's context. It keeps its own conf, which has the test's params."""
        if (job.run.dag_id, job.run.run_id) != (self.run.dag_id, self.run.run_id):
            return job
        with self.home.read() as tx:
            previous = runs.previous_success(tx, self.run)
        info = replace(run_info(self.run), conf=job.run.conf)
        return replace(job, run=info, previous_success=run_info(previous) if previous else None)

    def reply_to(self, request: object, scratch: Store, tested_dags: Collection[str]) -> Reply | None:
        """Answer a query that only the home can answer, such as one about other runs. Return None for any other."""
        match request:
            case task_api.GetTriggeringEvents() | task_api.GetAssetEvents() | task_api.FindAssets():
                return answer(self.home, request)
            case ListXComs(runs=search) if search.run_ids == [self.run.run_id]:
                return None
            case (task_api.FindRuns() as search) | task_api.FindTasks(runs=search) | ListXComs(runs=search):
                started_here = set(tested_dags) - {self.run.dag_id}
                return answer(self.home, request) if started_here.isdisjoint(search.dag_ids) else None
            case GetXComs(dag_id=self.run.dag_id) if request.run_id != self.run.run_id:
                return answer(self.home, request)
            case GetXComs(dag_id=self.run.dag_id) if request.up_to:
                return Reply.of(self._with_prior_dates(request, scratch))
        return None

    def _with_prior_dates(self, query: GetXComs, scratch: Store) -> list[XComRow]:
        """Return the test's own XComs, followed by those of earlier runs in the home."""
        own: list[XComRow] = answer(scratch, query).unwrap(query.reply_type)
        up_to = self.run.logical_date - timedelta(microseconds=1) if self.run.logical_date else query.up_to
        prior: list[XComRow] = answer(self.home, replace(query, run_id="", up_to=up_to)).unwrap(query.reply_type)
        if not query.all_runs:
            found = {(row.task_id, row.map_index) for row in own}
            prior = [row for row in prior if (row.task_id, row.map_index) not in found]
        rows = own + prior
        return rows[:1] if query.newest_only else rows


class Sandbox:
    """Drives a real scheduler and runs its jobs one at a time. It is also the tasks' `Runtime` and `Reporter`."""

    def __init__(self, store: Store, settings: Settings, masker: Masker) -> None:
        self.store = store
        self.masker = masker
        self.dags: dict[str, DAG] = {}
        self.on_notice: Callable[[Notice], None] = lambda _: None
        self._settings = settings
        self._scheduler = self._new_scheduler()
        self._lock = threading.RLock()
        self._jobs: deque[LaunchJob] = deque()
        self._mutation_calls: deque[jobs.MutateInstances] = deque()
        #: The id of the job that is running.
        self._launch: str | None = None
        self._original: OriginalRun | None = None
        #: The DAGs outside the test that a note has been printed about.
        self._noted_dags: set[str] = set()
        self._paths: dict[str, str] = {}
        self._triggers: dict[str, RunningTrigger] = {}
        self._fired: queue.SimpleQueue[TriggerFired] = queue.SimpleQueue()

    def add_dag(self, dag: DAG, serialized: SerializedDag) -> None:
        """Store a DAG, unpaused, without deadline alerts, and with unlimited pools."""
        spec = serialized.spec
        tasks = tuple(self._adapt_task(dag, task) for task in serialized.graph.tasks)
        adapted = SerializedDag(spec, replace(serialized.graph, tasks=tasks, alerts=()))
        # Each DAG needs its own path, or adding a second DAG of one file would remove the first.
        path = self._paths.setdefault(dag.dag_id, f"{dag.fileloc} ({dag.dag_id})" if self.dags else dag.fileloc)
        self.dags[dag.dag_id] = dag
        evidence = DialectEvidence(DialectSign(spec.dialect, "a test", path, 1))
        parsed = jobs.ParsedDag(dag_id=spec.dag_id, by_dialect={spec.dialect: adapted})
        self.send(FileParsed(jobs.ParseResult(path=path, evidence=evidence, dags=[parsed])))
        self.ask(SetPaused([spec.dag_id], paused=False))
        for pool in {task.pool for task in tasks}:
            self.ask(SetPool(pool, slots=-1))
        for subdag in dag.child_dags:
            subdag.dialect = dag.dialect
            self.add_dag(subdag, serialize_dag(subdag))

    def trigger_copy(self, home: Store, run: Run, trigger: TriggerDagRun, task_id: str) -> RunInfo:
        """Start a copy of a run in the home, without the XComs of `task_id`. A plain trigger makes only manual runs."""
        self.ask(SetPaused([trigger.dag_id], paused=True))
        original = OriginalRun(home, run)
        info = original.copy_onto(self.store, self.ask(trigger), without_xcoms_of=task_id)
        self._original = original
        self._scheduler = self._new_scheduler()  # It reads the changed run from the store.
        self.ask(SetPaused([trigger.dag_id], paused=False))
        return info

    def run_until_idle(self, run_task: Callable[[RunTask, DAG], None], map_index: int | None = None) -> None:
        """Run jobs until nothing more can happen, passing each task to `run_task`. `map_index` overrides the jobs'."""
        while self._jobs or self._mutate_instances() or self._answer_with_defaults() or self._wait():
            if not self._jobs:
                continue
            job = self._jobs.popleft()
            if self._original:
                job = self._original.with_context(job)
            if map_index is not None:
                job = replace(job, task=replace(job.task, map_index=map_index))
            dag, self._launch = self.dags[job.run.dag_id], job.id
            with parse_context.parsing(ParseContext(dag.fileloc, dag.dialect, target=(dag.dag_id, job.task.task_id))):
                if isinstance(job, RunTask):
                    run_task(job, dag)
                else:
                    self.send(run_callback(job, dag))

    def start_task(self, job: RunTask) -> None:
        """Print that a task starts, and report it to the scheduler."""
        if job.resume:
            print(f"--> {task_name(job.task)} (resumed)")
        elif job.task.try_number > 1:
            print(f"--> {task_name(job.task)} (try {job.task.try_number})")
        else:
            print(f"--> {task_name(job.task)}")
        self.send(Started(launch=job.id))

    def send(self, message: Message) -> Reply:
        """Send a message to the scheduler. Retry delays are dropped, and a wait for a DAG outside the test polls."""
        match message:
            case Suspended(awaited=ExternalTaskWait() | IntervalWait() as wait) if wait.dag_id not in self.dags:
                self._note_outside_dag(wait.dag_id)
                message = replace(message, awaited=TimeWait(runtime.now() + OUTSIDE_POKE_INTERVAL))
            case Finished(retry_delay=timedelta()):
                message = replace(message, retry_delay=None)
        return self._submit(message)

    def ask(self, request: Request[T]) -> T:
        value: T = self._reply_to(request).unwrap(request.reply_type)
        return value

    def tell(self, report: Started | Rendered | SetTimeout | SensorSleeping) -> None:
        pass  # Nothing else runs meanwhile, and the task raises its own timeout.

    def commit_result(self, result: Finished) -> TaskState | None:
        state: TaskState | None = self.send(result).unwrap(TaskState | None)
        return state

    def dialect_of(self, path: str) -> Dialect:
        return dialect_of(path)

    def test(self, dag: object, **options: Any) -> NoReturn:
        raise WindwardError('dag.test() was called as the file was parsed. Put it under `if __name__ == "__main__":`.')

    def _new_scheduler(self) -> Scheduler:
        one_at_a_time = replace(self._settings, core=replace(self._settings.core, parallelism=1))
        # This scheduler runs only what the test triggers, at once and in this process.
        policy = SchedulerMode(creates_runs=False, uses_executors=False, waits_until_due=False, checks_deployment=False)
        return Scheduler(self.store, one_at_a_time, policy)

    def _adapt_task(self, dag: DAG, task: TaskSpec) -> TaskSpec:
        """Return the task's spec as the test's scheduler should see it: with no delay before a retry."""
        return replace(task, retry_delay=timedelta(), retry_factor=0)

    def _submit(self, message: Message) -> Reply:
        replies: list[Reply] = []
        with self._lock, interrupts.uninterruptible():
            self._scheduler.submit(message, replies.append)
            self._step_scheduler()
        return replies[0]

    def _step_scheduler(self) -> None:
        """Step the scheduler until it has no work, and carry out its actions. Task launches are only queued."""
        while self._scheduler.has_work(now := runtime.now()):
            actions = self._scheduler.step(now)
            self._jobs += actions.launches
            for job in actions.triggers:
                self._triggers[job.id] = self._start_trigger(job)
            for stop in actions.stops:
                if trigger := self._triggers.pop(stop.launch, None):
                    trigger.stop(task_ended=stop.task_ended)
            for call in actions.runner_calls:
                if isinstance(call, jobs.EvaluateTimetable):
                    self._scheduler.submit(evaluate_timetable(call, self.dags[call.dag_id]))
                elif isinstance(call, jobs.MutateInstances):
                    self._mutation_calls.append(call)
            for notice in actions.notices:
                self.on_notice(notice)

    def _mutate_instances(self) -> bool:
        """Make the next call of `task_instance_mutation_hook`, and return whether there was one."""
        if not self._mutation_calls:
            return False
        call = self._mutation_calls.popleft()
        dag = self.dags[call.run.dag_id]
        with parse_context.parsing(ParseContext(dag.fileloc, dag.dialect, target=(dag.dag_id, ""))):
            result = mutate_instances(call, dag, NullReporter())
        for pool in {instance.mutation.pool for instance in result.instances if instance}:
            self.ask(SetPool(pool, slots=-1))
        self.send(result)
        return True

    def _start_trigger(self, job: TriggerJob) -> RunningTrigger:
        return RunningTrigger(job, self._fired.put)

    def _wait(self) -> bool:
        """Sleep until a trigger fires or a timer is due. Return False if there is neither to wait for."""
        due = self._scheduler.next_timer()
        if not due and not self._triggers:
            return False
        with contextlib.suppress(queue.Empty):
            fired = self._fired.get(timeout=max((due - runtime.now()).total_seconds(), 0) if due else None)
            self._triggers.pop(fired.wait, None)
            self.send(fired)
        self._step_scheduler()
        return True

    def _answer_with_defaults(self) -> bool:
        """Answer the open questions that have default options, and return whether there were any."""
        with self.store.read() as tx:
            questions = [(run, task, wait) for run, task, wait in lookups.open_questions(tx) if wait.defaults]
        for run, task, wait in questions:
            command = AnswerQuestion(
                dag_id=run.dag_id,
                run_id=run.run_id,
                task_id=task.task_id,
                map_index=task.map_index,
                options=list(wait.defaults),
                user=wait.users[0] if wait.users else "test",
            )
            self.ask(command)
        return bool(questions)

    def _reply_to(self, request: Any) -> Reply:
        """Answer a task's request from the scratch database, or from the home if it is about a DAG outside the test."""
        from_home = self._original.reply_to(request, self.store, self.dags) if self._original else None
        if from_home is not None:
            return from_home
        match request:
            case task_api.MaskSecrets() | task_api.MaskText():
                return in_process.answer_mask_request(request, self.masker)
            case (
                task_api.GetExternalState(ExternalTaskWait(dag_id=dag_id))
                | task_api.GetIntervalProgress(IntervalWait(dag_id=dag_id))
                | task_api.GetDagOutline(dag_id)
                | GetXComs(dag_id=dag_id)
            ):
                if dag_id not in self.dags and Store.exists(self._settings):
                    with Store.open(self._settings) as home:
                        return answer(home, request)
            case TriggerDagRun(as_subdag=True):
                request = replace(request, launch=self._launch)
            case TriggerDagRun(dag_id=dag_id) if dag_id not in self.dags:
                if other := self._find_dag(dag_id):
                    self.add_dag(other, serialize_dag(other))
        return answer(self.store, request) if isinstance(request, Query) else self.send(request)

    def _find_dag(self, dag_id: str) -> DAG | None:
        """Find a DAG that a task triggers, first in the tested DAG's file and then in the DAG folder."""
        first = next(iter(self.dags.values()))
        return DagBag(first.fileloc).get_dag(dag_id) or DagBag().get_dag(dag_id)

    def _note_outside_dag(self, dag_id: str) -> None:
        if dag_id not in self._noted_dags:
            self._noted_dags.add(dag_id)
            print(
                f"Note: this test does not run DAG {dag_id!r}, so the task waits for a server to run it. "
                "To continue without it, press Ctrl-C and name the task in --mark-success-pattern."
            )


@contextlib.contextmanager
def console_sandbox() -> Iterator[Sandbox]:
    """Open a sandbox with a copy of the home's Variables and connections, and mask this process's output."""
    settings, masker = runtime.settings(), in_process.new_masker()
    with (
        in_process.masked_output(masker),
        tempfile.TemporaryDirectory(prefix="windward-test-") as folder,
        Store.scratch(Path(folder), settings) as store,
    ):
        with store.read() as tx:
            sensitive_names = settings.core.sensitive_var_conn_names
            for secrets in variables_and_connections.secrets_by_source(tx, sensitive_names).values():
                masker.add(secret for secret in secrets if not is_common(secret))
        sandbox = Sandbox(store, settings, masker)
        with runtime.using(sandbox), _removing_scratch_folders(store), in_process.intercept_os_exit():
            yield sandbox


def with_logical_date(trigger: TriggerDagRun, timing: Timing) -> TriggerDagRun:
    """Return the trigger with a logical date within the DAG's start and end dates, by default the closest to now."""
    date = trigger.logical_date
    if date is None:
        now = datetime.now(UTC)
        date = min(now, timing.end or now)
        date = max(date, timing.start or date)
    if (timing.start and date < timing.start) or (timing.end and date > timing.end):
        span = f"from {timing.start or 'the start'} to {timing.end or 'any time'}"
        raise WindwardError(f"No task would run: {date} is outside the DAG's dates, {span}. Give another date.")
    exact = bool(date.microsecond and date == timing.start)
    return replace(trigger, logical_date=date, backdated=True, keep_microseconds=exact)


def show_progress(notice: Notice) -> None:
    """Print a line if the notice is that a task has ended."""
    if not isinstance(notice, TaskEnded):
        return
    task, attempt = notice.task, notice.attempt
    note = ""
    if task.state is TaskState.UP_FOR_RETRY:
        note = "the wait is skipped"
    elif task.reason:
        note = str(task.reason)
    elif attempt:
        note = duration(attempt.started_at, attempt.ended_at)
    print(f"<-- {task_name(task)}: {task.state}" + (f" ({note})" if note else ""))


def show_summary(run: Run, tasks: Sequence[tuple[TaskInstance, list[Attempt]]]) -> None:
    """Print a run's state, the error of each failed task, and the reason of each unfinished task."""
    counts = ", ".join(f"{count} {state}" for state, count in Counter(task.state for task, _ in tasks).most_common())
    print(f"\n{run.dag_id}: {run.state if run.ended_at else 'stuck'} ({counts or run.reason or 'no tasks'})")
    for task, attempts in tasks:
        if task.state is TaskState.FAILED and attempts and (failure := attempts[-1].failure):
            print(f"  {task_name(task)}: {failure}" + (f"\n    at {failure.location}" if failure.location else ""))
        elif task.state not in TERMINAL_STATES:
            print(f"  {task_name(task)}: {task.reason}")


@contextlib.contextmanager
def _removing_scratch_folders(store: Store) -> Iterator[None]:
    """Delete the test's scratch folders afterwards, since a setting may put them outside its temporary folder."""
    try:
        yield
    finally:
        with store.write() as tx:
            runs.release_scratch_folders(tx)
            orphans = retention.list_orphans(tx)
        for orphan in orphans:
            try:
                remove(orphan.location)
            except WindwardError as error:
                print(f"Note: {error}. Delete it yourself.")
