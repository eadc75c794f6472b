"""Works out what a command would touch, from the store alone. Previews and the commands themselves both use this."""

import contextlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from itertools import takewhile

from msgspec.structs import replace

from windward import timetables
from windward.engine import backfills as backfill_rules
from windward.engine import clear_and_mark, run_creation
from windward.engine.backfills import DatePlan
from windward.engine.graph import Graph
from windward.model.assets import expression_keys
from windward.model.errors import NotFoundError, WindwardError, suggestion
from windward.model.i18n import Phrase
from windward.model.plans import Plan, PlannedRun, PlannedTask, Selection
from windward.model.reasons import ReasonCode
from windward.model.records import Dag, Reprocess, Run, TaskInstance, TaskKey
from windward.model.schedules import CronTriggers, Custom, Interval
from windward.model.states import ACTIVE_RUN_STATES, FAILED_STATES, TERMINAL_STATES, RunState, RunType, TaskState
from windward.protocol.commands import BackfillRequest
from windward.protocol.task_api import FindRuns, GetXComs
from windward.queries import lookups
from windward.queries.runs import runs_with_failures
from windward.store import backfills, runs, xcoms
from windward.store.db.database import Transaction

#: One command is one commit, during which nothing else is scheduled.
MAX_RUNS = 10_000
MAX_TASKS = 200_000
_MAX_MARKERS = 10


class _Planner:
    def __init__(self, tx: Transaction) -> None:
        self.tx = tx
        self.planned: list[PlannedRun] = []
        self._emitted: set[str] = set()
        self._tasks = 0

    def graph(self, name: str) -> Graph:
        return lookups.get_graph(self.tx, name)

    def add(
        self, run: Run, tasks: Sequence[TaskInstance], *, will_run: Graph | None, unblocked: Sequence[TaskInstance] = ()
    ) -> None:
        self._tasks += len(tasks)
        if self._tasks > MAX_TASKS:
            raise WindwardError(
                Phrase("That is more than {limit} tasks, the limit of one command. Narrow the dates.", limit=MAX_TASKS)
            )
        self.planned.append(
            PlannedRun(
                dag_id=run.dag_id,
                run_id=run.run_id,
                logical_date=run.logical_date,
                partition_key=run.partition_key,
                partition_date=run.partition_date,
                state=run.state if run.id else None,
                tasks=_listed(tasks),
                unblocked=_listed(unblocked),
            )
        )
        specs = (will_run.tasks.get(each.task_id) for each in unblocked or tasks) if will_run else ()
        self._emitted.update(key for spec in specs if spec for asset in spec.outlets for key in asset.keys)

    def plan(self, **more: object) -> Plan:
        waiting = (dag for dag in lookups.current_dags(self.tx) if not dag.paused) if self._emitted else ()
        consumers = [
            dag.dag_id for dag in waiting if not self._emitted.isdisjoint(expression_keys(dag.spec.timing.assets))
        ]
        return replace(Plan(runs=self.planned, consumers=consumers), **more)


def plan_clear(tx: Transaction, selection: Selection) -> Plan:
    planner = _Planner(tx)
    pending, seen, gone = [(selection, 0)], set[TaskKey](), set[str]()
    for each, depth in pending:
        dag = lookups.get_dag(tx, each.dag_id)
        found = _runs_of(planner, each)
        for run in _with_failures(tx, found) if each.only_failed else found:
            name = dag.graph if takes_latest_graph(each, run, dag, tx) else run.graph
            graph = planner.graph(name)
            had = runs.task_instances(tx, run.id)
            stored = [task for task in had if task.task_id in graph.tasks]
            known = {task.task_id for task in stored if not _is_gone(task)}
            new = (
                [task for task in run_creation.create_instances(run, dag, graph) if task.task_id not in known]
                if run.graph != dag.graph
                else []
            )
            reach = clear_and_mark.selected_indexes(each, graph, with_setups=not each.only_failed)
            wanted = {task.key: task for task in clear_and_mark.selected_instances(each, reach, graph, stored)}
            as_it_was = _as_it_was(each, planner.graph(run.graph), had) if name != run.graph else []
            # A task that is gone may have been renamed, so what the DAG has gained runs in its place.
            if lost := {task.task_id for task in as_it_was} - graph.tasks.keys():
                gone |= lost
                wanted |= {task.key: task for task in as_it_was}
            tasks = [task for task in wanted.values() if task.key not in seen and task.task_id in known]
            stopped = clear_and_mark.stopped_by(list(wanted.values()), graph, stored)
            more = clear_and_mark.with_setups_and_teardowns(
                [*tasks, *stopped] if each.only_failed else stopped, graph, stored
            )
            tasks = list({task.key: task for task in (*tasks, *more) if task.key not in seen}.values())
            if tasks or (
                new and (lost or (reach is not None and clear_and_mark.selected_instances(each, reach, graph, new)))
            ):
                seen.update(task.key for task in tasks)
                # The new graph replaces the instances of these, whether or not they were selected.
                remapped = graph.lengths.keys() ^ planner.graph(run.graph).lengths.keys()
                others = (known & remapped) - {task.task_id for task in tasks}
                tasks += [task for task in stored if task.task_id in others]
                planner.add(run, _in_order([*tasks, *(new if name == dag.graph else ())], graph), will_run=graph)
            if each.downstream and depth < _MAX_MARKERS:
                pending += [(marked, depth + 1) for marked in _marked_elsewhere(tx, each, run, graph, tasks)]
    return planner.plan(removed_task_ids=sorted(gone))


def plan_mark(tx: Transaction, selection: Selection, state: TaskState) -> Plan:
    if state not in (TaskState.SUCCESS, TaskState.FAILED, TaskState.SKIPPED):
        raise WindwardError(f"A task cannot be marked {state}. Use success, failed or skipped, or clear it.")
    planner = _Planner(tx)
    for run in _runs_of(planner, selection):
        graph = planner.graph(run.graph)
        stored = [task for task in runs.task_instances(tx, run.id) if task.task_id in graph.tasks]
        chosen = clear_and_mark.selected_instances(
            selection, clear_and_mark.selected_indexes(selection, graph, with_setups=False), graph, stored
        )
        # A stopped task may have that state already, and the mark then accepts it as its result.
        changed = [
            task for task in chosen if task.state not in (state, TaskState.REMOVED) or clear_and_mark.is_stopped(task)
        ]
        if tasks := _in_order(changed, graph):
            blocked = [] if state in FAILED_STATES else clear_and_mark.unblocked_by_mark(tasks, graph, stored)
            marked = {task.key for task in tasks}
            rest = [task for task in stored if task.key not in marked]
            unblocked = _in_order(clear_and_mark.with_setups_and_teardowns(blocked, graph, rest), graph)
            planner.add(run, tasks, will_run=graph if unblocked else None, unblocked=unblocked)
    plan = planner.plan()
    return replace(
        plan, overridden_successes=sum(task.state is TaskState.SUCCESS for run in plan.runs for task in run.tasks)
    )


def plan_mark_runs(tx: Transaction, selection: Selection, state: RunState) -> Plan:
    if state is RunState.RUNNING:
        raise WindwardError("A run cannot be marked running. Use success, failed or queued.")
    planner = _Planner(tx)
    for run in _runs_of(planner, replace(selection, tasks=None)):
        if run.state is not state and not (state is RunState.QUEUED and run.state in ACTIVE_RUN_STATES):
            stored, graph = runs.task_instances(tx, run.id), planner.graph(run.graph)
            if state is RunState.QUEUED:
                again = clear_and_mark.with_setups_and_teardowns(
                    clear_and_mark.stopped_instances(graph, stored), graph, stored
                )
                planner.add(run, _in_order(again, graph), will_run=graph)
                continue
            owed = clear_and_mark.pending_teardowns(graph, stored) if state is RunState.FAILED else set()
            changed = [task for task in stored if clear_and_mark.changed_by_run_mark(task, state)]
            touched = [task for task in changed if task.task_id not in owed]
            planner.add(run, touched, will_run=None, unblocked=[task for task in stored if task.task_id in owed])
    return planner.plan()


def plan_backfill(tx: Transaction, order: BackfillRequest, now: datetime) -> Plan:
    dag, planner, left_alone = lookups.get_dag(tx, order.dag_id), _Planner(tx), Counter[str]()
    graph = planner.graph(dag.graph)
    backfill_rules.check_request(dag, graph, order)
    existing = {
        run.logical_date: run
        for run in runs.find_runs(tx, FindRuns(dag_ids=[dag.dag_id], start=order.start, end=order.end))
    }
    conf, differing = json.loads(order.conf), 0
    for interval in sorted(
        order.intervals, key=lambda each: each.partition_date or each.start, reverse=order.backwards
    ):
        run = existing.get(interval.start) if interval.dated else runs.for_interval(tx, dag.dag_id, interval)
        if run:
            date_plan = plan_existing_run(tx, dag, run, order.task_ids, order.reprocess)
        else:
            run = run_creation.backfill_run(dag, interval, {}, now)
            tasks = run_creation.create_instances(run, dag, graph)
            date_plan = DatePlan([task for task in tasks if not order.task_ids or task.task_id in order.task_ids])
        if date_plan.skip_reason:
            left_alone[date_plan.skip_reason] += 1
            continue
        planner.add(run, _in_order(date_plan.tasks, graph), will_run=graph)
        if run.conf and run.conf != conf:
            differing += 1
    return planner.plan(
        skip_reasons=dict(left_alone),
        conf_replaced=differing if order.replaces_conf else 0,
        conf_kept=0 if order.replaces_conf else differing,
    )


def plan_existing_run(tx: Transaction, dag: Dag, run: Run, subset: Sequence[str], reprocess: Reprocess) -> DatePlan:
    """Return what a backfill does with a date that has this run."""
    if run.state in ACTIVE_RUN_STATES:
        owner = backfills.by_id(tx, run.backfill) if run.backfill else None
        if not (owner and owner.cancelled):
            return DatePlan(skip_reason="still running")
    elif not subset and not run.backfill and (why := backfill_rules.skip_reason_for(run, reprocess)):
        return DatePlan(skip_reason=why)  # The common case, which needs no look at the tasks.
    elif run.graph != dag.graph and runs.launches(tx, run.id):
        return DatePlan(skip_reason="still running")
    return _plan_date(tx, dag, run, subset, reprocess)


def tasks_to_catch_up(tx: Transaction, dag: Dag, run: Run) -> list[TaskInstance]:
    """Return the tasks that a scheduled run would have had, but that a backfill left out of this one."""
    if not run.backfill:
        return []
    if run.state in ACTIVE_RUN_STATES:
        return [task for task in runs.task_instances(tx, run.id) if backfill_rules.is_excluded(run, task)]
    specs = lookups.get_graph(tx, dag.graph if backfill_takes_latest_graph(tx, dag, run) else run.graph).tasks
    as_scheduled = replace(run, run_type=RunType.SCHEDULED)
    tasks = _plan_date(tx, dag, run, (), Reprocess.MISSING).tasks
    return [task for task in tasks if run_creation.task_in_date_range(as_scheduled, dag, specs[task.task_id])]


def backfill_takes_latest_graph(tx: Transaction, dag: Dag, run: Run) -> bool:
    return run.graph != dag.graph and run.state not in ACTIVE_RUN_STATES and not runs.launches(tx, run.id)


def _plan_date(tx: Transaction, dag: Dag, run: Run, subset: Sequence[str], reprocess: Reprocess) -> DatePlan:
    graph = lookups.get_graph(tx, run.graph)
    stored = [task for task in runs.task_instances(tx, run.id) if task.task_id in graph.tasks]
    added: list[TaskInstance] = []
    if backfill_takes_latest_graph(tx, dag, run):
        old, graph = graph, lookups.get_graph(tx, dag.graph)
        # A task that has become mapped, or has stopped being, starts afresh.
        same = {name for name in graph.tasks if (name in graph.lengths) == (name in old.lengths)}
        stored = [task for task in stored if task.task_id in same]
        known = {task.task_id for task in stored}
        added = [task for task in run_creation.create_instances(run, dag, graph) if task.task_id not in known]
    return backfill_rules.plan_date(run, stored, added, graph, set(subset), reprocess)


def plan_trigger(tx: Transaction, dag: Dag, run: Run) -> Plan:
    planner = _Planner(tx)
    graph = planner.graph(dag.graph)
    planner.add(run, run_creation.create_instances(run, dag, graph), will_run=graph)
    return planner.plan()


def plan_unpause(
    tx: Transaction, dag_id: str, now: datetime, most: int = MAX_RUNS, coming: Iterable[Interval] | None = None
) -> Plan:
    """Return the runs that are waiting, and those that the schedule would make at once.

    `coming` takes the place of the schedule's own runs, for a custom timetable or when some are skipped.
    """
    dag, planner = lookups.get_dag(tx, dag_id), _Planner(tx)
    graph = planner.graph(dag.graph)
    for run in runs.find_runs(tx, FindRuns(dag_ids=[dag_id], states=list(ACTIVE_RUN_STATES))):
        if not run_creation.is_running_in_airflow(run):
            planner.add(
                run,
                [task for task in runs.task_instances(tx, run.id) if task.state not in TERMINAL_STATES],
                will_run=graph,
            )
    limit = min(most, MAX_TASKS // max(len(graph.tasks), 1) // 2)
    coming = upcoming_intervals(dag, now) if coming is None else coming
    for count, interval in enumerate(takewhile(lambda interval: interval.due <= now, coming)):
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
    """Worked out anew, since the stored one goes stale in a pause. Of a user's own timetable, only that is known."""
    if not run_creation.allows_run_type(dag, RunType.SCHEDULED):
        return
    timing, custom = dag.spec.timing, isinstance(dag.spec.timing.schedule, Custom)
    interval = dag.next_interval if custom else timetables.next_run(timing, dag.last_interval, now)
    while interval:
        yield interval
        interval = timetables.next_run(timing, interval, now) if timetables.is_periodic(timing.schedule) else None


def backfill_intervals(
    dag: Dag,
    start: datetime,
    end: datetime,
    now: datetime,
    ask_timetable: Callable[[Dag, datetime, datetime], list[Interval]],
) -> list[Interval]:
    """Those whose logical date is in the range, whatever the DAG's own dates, and which are due."""
    _check_range(start, end)
    schedule = dag.spec.timing.schedule
    if not run_creation.has_time_schedule(dag):
        raise WindwardError(
            Phrase(
                "DAG {dag_id!r} has no dates of its own to fill. Trigger it with a logical date instead.",
                dag_id=dag.dag_id,
            )
        )
    candidates: Iterable[Interval]
    if isinstance(schedule, CronTriggers) and schedule.key_format is not None:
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
    outdated = selection.latest_graph and run.graph != dag.graph and run.state not in ACTIVE_RUN_STATES
    return outdated and not dag.problem and not runs.launches(tx, run.id)


def _check_range(start: datetime | None, end: datetime | None) -> None:
    if start and end and start > end:
        raise WindwardError(f"The range is reversed: {start.isoformat()} is after {end.isoformat()}. Swap the dates.")


def _runs_of(planner: _Planner, selection: Selection) -> list[Run]:
    tx, start, end = planner.tx, selection.start, selection.end
    dag = lookups.get_dag(tx, selection.dag_id)
    _check_range(start, end)
    found = [lookups.get_run(tx, dag.dag_id, run_id) for run_id in dict.fromkeys(selection.run_ids)]
    if found and (selection.past or selection.future):
        dates = [run.logical_date or run.run_after for run in found]
        start, end = None if selection.past else min(dates), None if selection.future else max(dates)
    if not found or selection.past or selection.future:
        found = runs.find_runs(tx, FindRuns(dag_ids=[dag.dag_id], start=start, end=end, last=MAX_RUNS + 1))
    if len(found) > MAX_RUNS:
        raise WindwardError(
            Phrase("That is more than {limit} runs, the limit of one command. Narrow the dates.", limit=MAX_RUNS)
        )
    if selection.tasks:
        known = {
            task_id for name in {dag.graph, *(run.graph for run in found)} for task_id in planner.graph(name).tasks
        }
        for task_id in sorted({task_id for task_id, _ in selection.tasks} - known):
            is_group = task_id in planner.graph(dag.graph).groups
            fix = "It is a group: choose its tasks by a pattern." if is_group else suggestion(task_id, known)
            raise NotFoundError(f"DAG {dag.dag_id!r} has no task {task_id!r}. {fix}".strip())
    return found


def _with_failures(tx: Transaction, found: list[Run]) -> list[Run]:
    """Return the runs that may have a failed or stopped task, so that the tasks of the others need not be read."""
    failing = runs_with_failures(tx, [run.id for run in found])
    return [run for run in found if run.state is not RunState.SUCCESS or run.id in failing]


def _marked_elsewhere(
    tx: Transaction, selection: Selection, run: Run, graph: Graph, tasks: Iterable[TaskInstance]
) -> Iterator[Selection]:
    """What the ExternalTaskMarkers among `tasks` say depends on them."""
    for task in tasks:
        if marks := graph.tasks[task.task_id].external_marker:
            said = xcoms.find(tx, GetXComs(dag_id=run.dag_id, run_id=run.run_id, task_ids=[task.task_id], key="marks"))
            dag_id, task_id, date = json.loads(said[0].value) if said else (*marks, None)
            with contextlib.suppress(NotFoundError):
                date = datetime.fromisoformat(date) if date else run.logical_date or run.run_after
                if task_id in lookups.get_graph(tx, lookups.get_dag(tx, dag_id).graph).tasks:
                    yield Selection(
                        dag_id=dag_id,
                        start=date,
                        end=date,
                        tasks=[(task_id, None)],
                        downstream=True,
                        only_failed=selection.only_failed,
                    )


def _as_it_was(selection: Selection, graph: Graph, tasks: Iterable[TaskInstance]) -> list[TaskInstance]:
    """What a selection means in the graph that a run is about to give up."""
    reach = clear_and_mark.selected_indexes(selection, graph, with_setups=False)
    return clear_and_mark.selected_instances(selection, reach, graph, [task for task in tasks if not _is_gone(task)])


def _is_gone(task: TaskInstance) -> bool:
    return bool(task.reason and task.reason.code is ReasonCode.NOT_IN_DAG)


def _in_order(tasks: Iterable[TaskInstance], graph: Graph) -> list[TaskInstance]:
    known = (task for task in tasks if task.task_id in graph.position)
    return sorted(known, key=lambda task: (graph.position[task.task_id], task.map_index))


def _listed(tasks: Iterable[TaskInstance]) -> list[PlannedTask]:
    return [PlannedTask(task.task_id, task.map_index, task.state) for task in tasks]
