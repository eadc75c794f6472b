"""Work out which runs and task instances a command would change. Previews and the scheduler both use these plans."""

import json
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from datetime import datetime
from itertools import takewhile

from msgspec.structs import replace

from windward import timetables
from windward.engine import backfills as backfill_rules, clear_and_mark, loops, run_creation
from windward.engine.backfills import DatePlan
from windward.engine.clear_and_mark import selected_indexes, selected_instances, with_setups_and_teardowns
from windward.engine.graph import Graph
from windward.model.assets import expression_keys
from windward.model.errors import WindwardError, not_found
from windward.model.i18n import Phrase
from windward.model.plans import Plan, PlannedRun, PlannedTask, Selection
from windward.model.reasons import ReasonCode
from windward.model.records import Dag, Reprocess, Run, TaskInstance, TaskKey
from windward.model.schedules import CronTriggerSchedule, Custom, Interval
from windward.model.spec import MARKER_KEY
from windward.model.states import ACTIVE_RUN_STATES, FAILED_STATES, TERMINAL_STATES, RunState, RunType, TaskState
from windward.protocol.commands import BackfillRequest
from windward.protocol.task_api import FindRuns, GetXComs
from windward.queries import lookups
from windward.queries.runs import runs_with_failures
from windward.store import backfills, dags, runs, xcoms
from windward.store.db.database import Transaction

#: The most runs and task instances that one command may change. Its result lists them all.
MAX_RUNS = 10_000
MAX_TASKS = 200_000
#: How many ExternalTaskMarkers and SubDAGs in a row a command follows.
_MAX_LINK_DEPTH = 10
#: How many runs a planner reads with one query.
_RUNS_PER_QUERY = 100
#: Asks a custom timetable for its intervals in a range.
AskTimetable = Callable[[Dag, datetime, datetime], list[Interval]]


class Planner:
    """Collects the runs and task instances of a plan."""

    def __init__(self, tx: Transaction) -> None:
        #: The scheduler replaces this whenever `visit` yields, so that planning can span its transactions.
        self.tx = tx
        #: The runs that have been added, each with its key, which is 0 for a new run. The caller may empty it.
        self.planned: list[tuple[int, PlannedRun]] = []
        #: The fields of the plan that are about all its runs.
        self.summary = Plan()
        self._updated_keys: set[str] = set()
        self._task_count = 0

    def visit(self) -> Iterator[int]:
        """Add all runs to the plan. After each, yield the number of rows that it took to plan it."""
        yield from ()

    def add(
        self, run: Run, tasks: Sequence[TaskInstance], *, will_run: Graph | None, unblocked: Sequence[TaskInstance] = ()
    ) -> None:
        """Add a run with the instances that change in it. `will_run` is its graph, if tasks will run as a result."""
        self._task_count += len(tasks)
        if self._task_count > MAX_TASKS:
            raise WindwardError(
                Phrase("That is more than {limit} tasks, the limit of one command. Narrow the dates.", limit=MAX_TASKS)
            )
        planned = PlannedRun(
            dag_id=run.dag_id,
            run_id=run.run_id,
            logical_date=run.logical_date,
            partition_key=run.partition_key,
            partition_date=run.partition_date,
            state=run.state if run.id else None,
            tasks=_planned_tasks(tasks),
            unblocked=_planned_tasks(unblocked),
        )
        self.planned.append((run.id, planned))
        if will_run:
            specs = [will_run.tasks.get(task.task_id) for task in unblocked or tasks]
            self._updated_keys.update(key for spec in specs if spec for asset in spec.outlets for key in asset.keys)

    def plan(self, **fields: object) -> Plan:
        """Return the plan, with the unpaused DAGs that are scheduled on the assets which its tasks would update."""
        consumers = []
        if self._updated_keys:
            for dag in lookups.current_dags(self.tx):
                if not dag.paused and not self._updated_keys.isdisjoint(expression_keys(dag.spec.timing.assets)):
                    consumers.append(dag.dag_id)
        return replace(self.summary, runs=[run for _, run in self.planned], consumers=consumers, **fields)

    def whole_plan(self) -> Plan:
        """Visit all runs, and return the plan."""
        for _ in self.visit():
            pass
        return self.plan()


class SelectionPlanner(Planner):
    """A planner for a command that changes the runs of a selection."""

    def __init__(self, tx: Transaction, selection: Selection) -> None:
        super().__init__(tx)
        self.selection = selection
        #: By run key, the selections that change each run. Markers and SubDAGs lead to others than its own.
        self.selections: dict[int, list[Selection]] = {}
        self._linked: list[Selection] = []

    def visit(self) -> Iterator[int]:
        selections = [self.selection]
        for _ in range(_MAX_LINK_DEPTH + 1):
            self._linked = []
            for selection in selections:
                yield from self._visit_selection(selection)
            selections = self._linked

    def add_run(self, selection: Selection, dag: Dag, run: Run) -> int:
        """Add what a selection changes in one run, and return the number of task instances that were considered."""
        raise NotImplementedError

    def _visit_selection(self, selection: Selection) -> Iterator[int]:
        dag = lookups.get_dag(self.tx, selection.dag_id)
        keys = yield from self._selected_keys(selection, dag)
        for start in range(0, len(keys), _RUNS_PER_QUERY):
            page = runs.by_keys(self.tx, keys[start : start + _RUNS_PER_QUERY])
            for run in self._candidates(selection, page):
                if not run.is_being_deleted:
                    yield self.add_run(selection, dag, run)
            yield len(page)

    def _candidates(self, selection: Selection, found: list[Run]) -> list[Run]:
        """Return the runs whose tasks must be read."""
        return found

    def _selected_keys(self, selection: Selection, dag: Dag) -> Generator[int, None, list[int]]:
        """Return the keys of a selection's runs. Raise if there are too many, or if it names an unknown task."""
        start, end = selection.start, selection.end
        _check_range(start, end)
        run_ids = list(dict.fromkeys(selection.run_ids))
        named: list[Run] = []
        for first in range(0, len(run_ids), _RUNS_PER_QUERY):
            page = run_ids[first : first + _RUNS_PER_QUERY]
            by_id = {run.run_id: run for run in runs.find_runs(self.tx, FindRuns(dag_ids=[dag.dag_id], run_ids=page))}
            named += [by_id.get(run_id) or lookups.get_run(self.tx, dag.dag_id, run_id) for run_id in page]
            yield len(page)
        graphs = {run.id: run.graph for run in named}
        if named and (selection.past or selection.future):
            dates = [run.logical_date or run.run_after for run in named]
            start = None if selection.past else min(dates)
            end = None if selection.future else max(dates)
        if not named or selection.past or selection.future:
            in_range = FindRuns(dag_ids=[dag.dag_id], start=start, end=end, last=MAX_RUNS + 1)
            graphs = runs.graphs_by_key(self.tx, in_range)
            yield len(graphs)
        if len(graphs) > MAX_RUNS:
            raise WindwardError(
                Phrase("That is more than {limit} runs, the limit of one command. Narrow the dates.", limit=MAX_RUNS)
            )
        if selection.tasks:
            _check_tasks_exist(self.tx, dag, {task_id for task_id, _ in selection.tasks}, set(graphs.values()))
        return list(graphs)


class ClearPlanner(SelectionPlanner):
    """A planner for a clear, which may reach one run several times through ExternalTaskMarkers."""

    def __init__(self, tx: Transaction, selection: Selection) -> None:
        super().__init__(tx, selection)
        self._cleared: set[TaskKey] = set()

    def _candidates(self, selection: Selection, found: list[Run]) -> list[Run]:
        return _with_failures(self.tx, found) if selection.only_failed else found

    def add_run(self, selection: Selection, dag: Dag, run: Run) -> int:
        digest = dag.graph if takes_latest_graph(selection, run, dag, self.tx) else run.graph
        graph, old_graph = lookups.get_graph(self.tx, digest), lookups.get_graph(self.tx, run.graph)
        all_stored = runs.task_instances(self.tx, run.id)
        stored = [task for task in all_stored if task.task_id in graph.tasks]
        known = {task.task_id for task in stored if not _is_removed(task)}
        added = []  # Instances for the tasks that the DAG has gained since the run began.
        if run.graph != dag.graph:
            added = [task for task in run_creation.create_instances(run, dag, graph) if task.task_id not in known]

        indexes = selected_indexes(selection, graph, with_setups=not selection.only_failed)
        selected = {task.key: task for task in selected_instances(selection, indexes, graph, stored)}
        selected_before = []  # What the selection names in the run's old graph.
        if digest != run.graph:
            selected_before = _select(selection, old_graph, [task for task in all_stored if not _is_removed(task)])
        # A task that is gone may have been renamed, so the tasks that the DAG has gained run in its place.
        removed = {task.task_id for task in selected_before} - graph.tasks.keys()
        if removed:
            self.summary = replace(self.summary, removed_task_ids=sorted({*self.summary.removed_task_ids, *removed}))
            selected |= {task.key: task for task in selected_before}

        tasks = [task for task in selected.values() if task.key not in self._cleared and task.task_id in known]
        # Add what must run again with them: tasks that their failure stopped, setups, teardowns and later iterations.
        stopped = clear_and_mark.stopped_by(list(selected.values()), graph, stored)
        related = with_setups_and_teardowns([*tasks, *stopped] if selection.only_failed else stopped, graph, stored)
        related += loops.later_iterations([*tasks, *related], graph, stored)
        tasks = list({task.key: task for task in (*tasks, *related) if task.key not in self._cleared}.values())
        selects_added = removed or (indexes is not None and selected_instances(selection, indexes, graph, added))
        if tasks or (added and selects_added):
            self._cleared.update(task.key for task in tasks)
            # A task that cannot keep its instances gets new ones, whether or not it was selected.
            replaced = {task_id for task_id in known if not graph.keeps_instances(old_graph, task_id)}
            keys = {task.key for task in tasks}
            tasks += [task for task in stored if task.task_id in replaced and task.key not in keys]
            self.add(run, _in_order(tasks + added if digest == dag.graph else tasks, graph), will_run=graph)
            self.selections.setdefault(run.id, []).append(selection)
            self._linked += subdag_targets(self.tx, selection, run, graph, tasks)
            self._linked += _parent_targets(self.tx, selection, dag, run)
        if selection.downstream:
            self._linked += _marker_targets(self.tx, selection, run, graph, tasks)
        return len(all_stored) + len(added)


class MarkPlanner(SelectionPlanner):
    """A planner for a mark on task instances."""

    def __init__(self, tx: Transaction, selection: Selection, state: TaskState) -> None:
        if state not in (TaskState.SUCCESS, TaskState.FAILED, TaskState.SKIPPED):
            raise WindwardError(f"A task cannot be marked {state}. Use success, failed or skipped, or clear it.")
        super().__init__(tx, selection)
        self._state = state

    def add_run(self, selection: Selection, dag: Dag, run: Run) -> int:
        state, graph = self._state, lookups.get_graph(self.tx, run.graph)
        stored = [task for task in runs.task_instances(self.tx, run.id) if task.task_id in graph.tasks]
        chosen = _select(selection, graph, stored)
        # A stopped task may have that state already, and the mark then accepts it as its result.
        changed = [
            task for task in chosen if task.state not in (state, TaskState.REMOVED) or clear_and_mark.is_stopped(task)
        ]
        if tasks := _in_order(changed, graph):
            blocked = [] if state in FAILED_STATES else clear_and_mark.unblocked_by_mark(tasks, graph, stored)
            marked = {task.key for task in tasks}
            rest = [task for task in stored if task.key not in marked]
            unblocked = _in_order(with_setups_and_teardowns(blocked, graph, rest), graph)
            self.add(run, tasks, will_run=graph if unblocked else None, unblocked=unblocked)
            self.selections.setdefault(run.id, []).append(selection)
            self._linked += subdag_targets(self.tx, selection, run, graph, tasks)
            successes = self.summary.overridden_successes + sum(task.state is TaskState.SUCCESS for task in tasks)
            self.summary = replace(self.summary, overridden_successes=successes)
        return len(stored)


class RunMarkPlanner(SelectionPlanner):
    """A planner for a mark on whole runs."""

    def __init__(self, tx: Transaction, selection: Selection, state: RunState) -> None:
        if state is RunState.RUNNING:
            raise WindwardError("A run cannot be marked running. Use success, failed or queued.")
        super().__init__(tx, replace(selection, tasks=None))
        self._state = state

    def add_run(self, selection: Selection, dag: Dag, run: Run) -> int:
        state = self._state
        if run.state is state or (state is RunState.QUEUED and run.state in ACTIVE_RUN_STATES):
            return 0
        stored, graph = runs.task_instances(self.tx, run.id), lookups.get_graph(self.tx, run.graph)
        if state is RunState.QUEUED:
            resumed = with_setups_and_teardowns(clear_and_mark.stopped_instances(graph, stored), graph, stored)
            self.add(run, _in_order(resumed, graph), will_run=graph)
        else:
            teardowns = clear_and_mark.pending_teardowns(graph, stored) if state is RunState.FAILED else set()
            others = [task for task in stored if task.task_id not in teardowns]
            changed = [task for task in others if clear_and_mark.changed_by_run_mark(task, state)]
            self.add(run, changed, will_run=None, unblocked=[task for task in stored if task.task_id in teardowns])
        return len(stored)


class BackfillPlanner(Planner):
    """A planner for a new backfill."""

    def __init__(self, tx: Transaction, request: BackfillRequest, now: datetime) -> None:
        super().__init__(tx)
        #: For each planned run, the index of its interval in the request.
        self.interval_indexes: list[int] = []
        self._request, self._now = request, now

    def visit(self) -> Iterator[int]:
        request, intervals = self._request, self._request.intervals
        dag = lookups.get_dag(self.tx, request.dag_id)
        graph = lookups.get_graph(self.tx, dag.graph)
        backfill_rules.check_request(dag, graph, request)
        conf, skip_reasons = json.loads(request.conf), Counter[str]()
        other_conf_count = 0
        dates = [interval.partition_date or interval.start for interval in intervals]
        order = sorted(range(len(intervals)), key=dates.__getitem__, reverse=request.backwards)
        for start in range(0, len(order), _RUNS_PER_QUERY):
            page = {index: intervals[index] for index in order[start : start + _RUNS_PER_QUERY]}
            wanted = FindRuns(dag_ids=[dag.dag_id], logical_dates=[interval.start for interval in page.values()])
            existing = {run.logical_date: run for run in runs.find_runs(self.tx, wanted)}
            for index, interval in page.items():
                if interval.dated:
                    run = existing.get(interval.start)
                else:
                    run = runs.for_interval(self.tx, dag.dag_id, interval)
                if run:
                    date_plan = plan_existing_run(self.tx, dag, run, request.task_ids, request.reprocess)
                else:
                    run = run_creation.backfill_run(dag, interval, {}, self._now)
                    tasks = run_creation.create_instances(run, dag, graph)
                    if request.task_ids:
                        tasks = [task for task in tasks if task.task_id in request.task_ids]
                    date_plan = DatePlan(tasks)
                if date_plan.skip_reason:
                    skip_reasons[date_plan.skip_reason] += 1
                else:
                    self.add(run, _in_order(date_plan.tasks, graph), will_run=graph)
                    self.interval_indexes.append(index)
                    if run.conf and run.conf != conf:
                        other_conf_count += 1
                yield max(len(graph.tasks), len(date_plan.tasks))
        self.summary = Plan(
            skip_reasons=dict(skip_reasons),
            conf_replaced=other_conf_count if request.replaces_conf else 0,
            conf_kept=0 if request.replaces_conf else other_conf_count,
        )


def plan_clear(tx: Transaction, selection: Selection) -> Plan:
    """Return the task instances that clearing a selection would run again, in other DAGs too."""
    return ClearPlanner(tx, selection).whole_plan()


def plan_mark(tx: Transaction, selection: Selection, state: TaskState) -> Plan:
    """Return the task instances that a mark would change, and those that could run as a result."""
    return MarkPlanner(tx, selection, state).whole_plan()


def plan_mark_runs(tx: Transaction, selection: Selection, state: RunState) -> Plan:
    """Return the runs that marking with a state would change, with their affected task instances."""
    return RunMarkPlanner(tx, selection, state).whole_plan()


def plan_backfill(tx: Transaction, request: BackfillRequest, now: datetime) -> Plan:
    """Return the runs that a backfill would create or run again, and how many dates it would skip and why."""
    return BackfillPlanner(tx, request, now).whole_plan()


def plan_existing_run(tx: Transaction, dag: Dag, run: Run, task_ids: Sequence[str], reprocess: Reprocess) -> DatePlan:
    """Return what a backfill does with a date that has this run."""
    if run.is_being_deleted:
        return DatePlan(skip_reason="its run was deleted")
    if run.state in ACTIVE_RUN_STATES:
        owner = backfills.by_id(tx, run.backfill) if run.backfill else None
        if not (owner and owner.cancelled):
            return DatePlan(skip_reason="still running")
    elif not task_ids and not run.backfill and (reason := backfill_rules.skip_reason_for(run, reprocess)):
        return DatePlan(skip_reason=reason)  # The common case, decided without reading the tasks.
    elif run.graph != dag.graph and runs.launches(tx, run.id):
        return DatePlan(skip_reason="still running")
    return _plan_date(tx, dag, run, task_ids, reprocess)


def tasks_to_catch_up(tx: Transaction, dag: Dag, run: Run) -> list[TaskInstance]:
    """Return the tasks that a scheduled run would have had, but that a backfill left out of this one."""
    if not run.backfill or run.is_being_deleted:
        return []
    if run.state in ACTIVE_RUN_STATES:
        return [task for task in runs.task_instances(tx, run.id) if backfill_rules.is_excluded(run, task)]
    specs = lookups.get_graph(tx, dag.graph if backfill_takes_latest_graph(tx, dag, run) else run.graph).tasks
    as_scheduled = replace(run, run_type=RunType.SCHEDULED)
    tasks = _plan_date(tx, dag, run, (), Reprocess.MISSING).tasks
    return [task for task in tasks if run_creation.task_in_date_range(as_scheduled, dag, specs[task.task_id])]


def backfill_takes_latest_graph(tx: Transaction, dag: Dag, run: Run) -> bool:
    """Return whether a backfill would give an existing run its DAG's latest graph."""
    return run.graph != dag.graph and run.state not in ACTIVE_RUN_STATES and not runs.launches(tx, run.id)


def plan_trigger(tx: Transaction, dag: Dag, run: Run) -> Plan:
    """Return the task instances that a new run would have."""
    planner, graph = Planner(tx), lookups.get_graph(tx, dag.graph)
    planner.add(run, run_creation.create_instances(run, dag, graph), will_run=graph)
    return planner.plan()


def plan_unpause(
    tx: Transaction, dag_id: str, now: datetime, max_runs: int = MAX_RUNS, intervals: Iterable[Interval] | None = None
) -> Plan:
    """Return the runs that are waiting, and those that the schedule would make at once.

    `intervals` replaces the schedule's own runs, for a custom timetable or when some are skipped.
    """
    dag, planner = lookups.get_dag(tx, dag_id), Planner(tx)
    graph = lookups.get_graph(tx, dag.graph)
    for run in runs.find_runs(tx, FindRuns(dag_ids=[dag_id], states=list(ACTIVE_RUN_STATES))):
        if not run_creation.is_running_in_airflow(run):
            unfinished = [task for task in runs.task_instances(tx, run.id) if task.state not in TERMINAL_STATES]
            planner.add(run, unfinished, will_run=graph)
    limit = min(max_runs, MAX_TASKS // max(len(graph.tasks), 1) // 2)
    intervals = upcoming_intervals(dag, now) if intervals is None else intervals
    for count, interval in enumerate(takewhile(lambda interval: interval.due <= now, intervals)):
        if count == limit:
            return planner.plan(truncated=True)
        existing = runs.for_interval(tx, dag_id, interval)
        if not existing:
            run = run_creation.scheduled_run(dag, interval, now)
            planner.add(run, run_creation.create_instances(run, dag, graph), will_run=graph)
        elif existing.state not in ACTIVE_RUN_STATES and (left_out := tasks_to_catch_up(tx, dag, existing)):
            planner.add(existing, _in_order(left_out, graph), will_run=graph)
    return planner.plan()


def upcoming_intervals(dag: Dag, now: datetime) -> Iterator[Interval]:
    """Yield the intervals of a DAG's next scheduled runs. For a custom timetable, only the first is known.

    They are computed again, since the stored next interval goes stale while a DAG is paused.
    """
    if not run_creation.allows_run_type(dag, RunType.SCHEDULED):
        return
    timing, is_custom = dag.spec.timing, isinstance(dag.spec.timing.schedule, Custom)
    interval = dag.next_interval if is_custom else timetables.next_run(timing, dag.last_interval, now)
    while interval:
        yield interval
        interval = timetables.next_run(timing, interval, now) if timetables.is_periodic(timing.schedule) else None


def backfill_intervals(
    dag: Dag, start: datetime, end: datetime, now: datetime, ask_timetable: AskTimetable
) -> list[Interval]:
    """Return the due intervals whose logical date is in a range, whatever the DAG's start_date and end_date."""
    _check_range(start, end)
    schedule = dag.spec.timing.schedule
    if not run_creation.has_time_schedule(dag):
        raise WindwardError(
            Phrase("DAG {dag_id!r} has no time schedule. Trigger it with a logical date instead.", dag_id=dag.dag_id)
        )
    candidates: Iterable[Interval]
    if isinstance(schedule, CronTriggerSchedule) and schedule.key_format is not None:
        candidates = timetables.partitions_between(schedule, start, end, now)
    elif isinstance(schedule, Custom):
        candidates = ask_timetable(dag, start, end)
    else:
        candidates = timetables.runs_between(schedule, start, end)
    found: list[Interval] = []
    for interval in candidates:
        if interval.due > now:
            break
        if len(found) == MAX_RUNS:
            raise WindwardError(
                Phrase("That range has more than {limit} runs, the limit of one backfill. Split it.", limit=MAX_RUNS)
            )
        found.append(interval)
    return found


def takes_latest_graph(selection: Selection, run: Run, dag: Dag, tx: Transaction) -> bool:
    """Return whether a clear would give a run its DAG's latest graph."""
    outdated = selection.latest_graph and run.graph != dag.graph and run.state not in ACTIVE_RUN_STATES
    return outdated and not dag.problem and not runs.launches(tx, run.id)


def _plan_date(tx: Transaction, dag: Dag, run: Run, task_ids: Sequence[str], reprocess: Reprocess) -> DatePlan:
    """Return the task instances that a backfill would run in an existing run."""
    graph = lookups.get_graph(tx, run.graph)
    stored = [task for task in runs.task_instances(tx, run.id) if task.task_id in graph.tasks]
    added: list[TaskInstance] = []
    if backfill_takes_latest_graph(tx, dag, run):
        old, graph = graph, lookups.get_graph(tx, dag.graph)
        same = {name for name in graph.tasks if graph.keeps_instances(old, name)}
        stored = [task for task in stored if task.task_id in same]
        known = {task.task_id for task in stored}
        added = [task for task in run_creation.create_instances(run, dag, graph) if task.task_id not in known]
    return backfill_rules.plan_date(run, stored, added, graph, set(task_ids), reprocess)


def _check_range(start: datetime | None, end: datetime | None) -> None:
    if start and end and start > end:
        raise WindwardError(f"The range is reversed: {start.isoformat()} is after {end.isoformat()}. Swap the dates.")


def _check_tasks_exist(tx: Transaction, dag: Dag, task_ids: set[str], run_graphs: set[str]) -> None:
    """Raise if a task is neither in the DAG's latest graph nor in one of the graphs with those digests."""
    known = {task_id for digest in {dag.graph, *run_graphs} for task_id in lookups.get_graph(tx, digest).tasks}
    if unknown := task_ids - known:
        task_id = min(unknown)
        cause = Phrase("DAG {dag!r} has no task {task!r}.", dag=dag.dag_id, task=task_id)
        if task_id in lookups.get_graph(tx, dag.graph).groups:
            raise not_found(cause, task_id, (), Phrase("It is a group: choose its tasks by a pattern."))
        raise not_found(cause, task_id, known)


def _with_failures(tx: Transaction, found: list[Run]) -> list[Run]:
    """Return the runs that may have a failed or stopped task, so that the tasks of the others need not be read."""
    failing = runs_with_failures(tx, [run.id for run in found])
    return [run for run in found if run.state is not RunState.SUCCESS or run.id in failing]


def _marker_targets(
    tx: Transaction, selection: Selection, run: Run, graph: Graph, tasks: Iterable[TaskInstance]
) -> Iterator[Selection]:
    """Yield a selection for the target of each ExternalTaskMarker among some task instances."""
    for task in tasks:
        marker = graph.tasks[task.task_id].external_marker
        if not marker:
            continue
        # A marker that has run has pushed its target with templates rendered.
        pushed = xcoms.find(tx, GetXComs(dag_id=run.dag_id, run_id=run.run_id, task_ids=[task.task_id], key=MARKER_KEY))
        dag_id, task_id, date_text = json.loads(pushed[0].value) if pushed else (*marker, None)
        date = datetime.fromisoformat(date_text) if date_text else run.logical_date or run.run_after
        target = dags.get_dag(tx, dag_id)
        if target and task_id in lookups.get_graph(tx, target.graph).tasks:
            marked = Selection(dag_id=dag_id, start=date, end=date, tasks=[(task_id, None)], downstream=True)
            yield replace(marked, only_failed=selection.only_failed)


def subdag_targets(
    tx: Transaction, selection: Selection, run: Run, graph: Graph, tasks: Iterable[TaskInstance]
) -> Iterator[Selection]:
    """Yield a selection for the run of each SubDAG that some task instances have started."""
    if selection.exclude_subdags:
        return
    for task in tasks:
        spec = graph.tasks.get(task.task_id)
        if not spec or not spec.subdag or spec.subdag == selection.reached_from:
            continue
        if subdag_run := runs.on_same_date(tx, spec.subdag, run):
            yield _linked_selection(selection, run, subdag_run)


def _parent_targets(tx: Transaction, selection: Selection, dag: Dag, run: Run) -> Iterator[Selection]:
    """Yield a selection for the task that started a SubDAG's run, with the tasks downstream of it."""
    parent = dag.spec.parent
    if not parent or selection.exclude_parentdag or selection.reached_from == parent.dag_id:
        return
    parent_run = runs.on_same_date(tx, parent.dag_id, run)
    if parent_run and parent.task_id in lookups.get_graph(tx, parent_run.graph).tasks:
        yield replace(_linked_selection(selection, run, parent_run), tasks=[(parent.task_id, None)], downstream=True)


def _linked_selection(selection: Selection, source: Run, target: Run) -> Selection:
    return Selection(
        dag_id=target.dag_id,
        run_ids=[target.run_id],
        only_failed=selection.only_failed,
        only_running=selection.only_running,
        latest_graph=selection.latest_graph,
        exclude_subdags=selection.exclude_subdags,
        reached_from=source.dag_id,
    )


def _select(selection: Selection, graph: Graph, tasks: Sequence[TaskInstance]) -> list[TaskInstance]:
    """Return the task instances that a selection names in a graph, without adding their setups."""
    return selected_instances(selection, selected_indexes(selection, graph, with_setups=False), graph, tasks)


def _is_removed(task: TaskInstance) -> bool:
    return bool(task.reason and task.reason.code is ReasonCode.NOT_IN_DAG)


def _in_order(tasks: Iterable[TaskInstance], graph: Graph) -> list[TaskInstance]:
    """Return the task instances that a graph has, sorted in its order."""
    known = (task for task in tasks if task.task_id in graph.position)
    return sorted(known, key=lambda task: (graph.position[task.task_id], task.map_index))


def _planned_tasks(tasks: Iterable[TaskInstance]) -> list[PlannedTask]:
    return [PlannedTask(task.task_id, task.map_index, task.state) for task in tasks]
