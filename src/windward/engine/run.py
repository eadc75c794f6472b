"""A run in progress: which of its tasks may go next, and when it is over."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping

from windward.engine import deadlines, waiting
from windward.engine.graph import Graph
from windward.engine.readiness import length_of, root_of, ruling_on
from windward.engine.state import ActiveInstance, Effects, TaskInstances
from windward.engine.trigger_rules import RUN, SKIP, WAIT, Decision, StateCounts
from windward.model.reasons import STOPPED_WITH_RUN, Reason, ReasonCode
from windward.model.records import UNMAPPED, Attempt, Run, TaskInstance, TaskKey
from windward.model.states import (
    ACTIVE_RUN_STATES,
    FAILED_STATES,
    SUSPENDED_STATES,
    TERMINAL_STATES,
    CallbackEvent,
    RunState,
    TaskState,
    TriggerRule,
)

#: `[core] max_map_length` bounds each list, as in Airflow. This bounds their product.
MAX_INSTANCES = 100_000

_WAITS_FOR_UPSTREAM = (ReasonCode.UPSTREAM, ReasonCode.UPSTREAM_ABSENT)


class ActiveRun:
    def __init__(
        self,
        record: Run,
        graph: Graph,
        instances: Iterable[TaskInstance],
        latest_attempts: Mapping[TaskKey, Attempt] | None = None,
    ) -> None:
        self.record = record
        self._latest_attempts = latest_attempts or {}
        self.graph = graph
        self.families: dict[str, TaskInstances] = {}
        self.unfinished: dict[ActiveInstance, None] = {}
        #: Tasks that have ended but are not counted yet, and tasks to look at again.
        self._ended: list[ActiveInstance] = []
        self._undecided: deque[ActiveInstance] = deque()
        instances = list(instances)
        #: Of tasks that an earlier graph had.
        self.former = [each for each in instances if each.task_id not in graph.tasks]
        in_graph = (each for each in instances if each.task_id in graph.tasks)
        for each in sorted(in_graph, key=lambda instance: (graph.position[instance.task_id], instance.map_index)):
            self.adopt(each)
        self.recount()

    def __iter__(self) -> Iterator[ActiveInstance]:
        return (task for family in self.families.values() for task in family.members.values())

    def find(self, key: TaskKey) -> ActiveInstance | None:
        family = self.families.get(key.task_id)
        return family.members.get(key.map_index) if family else None

    def adopt(self, instance: TaskInstance) -> ActiveInstance:
        spec = self.graph.tasks[instance.task_id]
        family = self.families.setdefault(spec.task_id, TaskInstances(spec))
        task = family.members[instance.map_index] = ActiveInstance(self, spec, instance)
        task.attempt = self._latest_attempts.get(instance.key)
        # One that is made anew, after its task was removed or remapped, counts on from its earlier attempts.
        if task.attempt and (behind := task.attempt.try_number - instance.try_number) > 0:
            instance.try_number += behind
            instance.max_tries += behind
        return task

    def recount(self) -> None:
        """Work out everything that follows from the tasks' states: at first, and after a clear or a mark."""
        self.unfinished = {task: None for task in self if task.state not in TERMINAL_STATES}
        for name, family in self.families.items():
            family.own = StateCounts.of(task.state for task in family.members.values())
            family.sized, family.cursor = name not in self.graph.lengths, 0
        for name, family in self.families.items():
            shared = [parent for parent in family.spec.upstream if not self.graph.same_mapped_group(name, parent)]
            counts = (self.families[each].own if each in self.families else StateCounts(pending=1) for each in shared)
            family.upstream = sum(counts, StateCounts())

    def start(self, turn: Effects) -> None:
        turn.changes.update(self.record, state=RunState.RUNNING, reason=None, started_at=turn.now)
        self.carry_on(turn)

    def make_way(self, turn: Effects, reason: Reason) -> None:
        """Queue a running run again, so that an earlier one can start. It must have no task at work."""
        turn.changes.update(self.record, state=RunState.QUEUED, reason=reason, started_at=None)
        for task in self.unfinished:
            if task.state is TaskState.NONE:
                task.explain(turn, Reason(ReasonCode.RUN_QUEUED))

    def carry_on(self, turn: Effects) -> None:
        """Look at every unfinished task: at the start, after a clear, and when the run is read back."""
        deadlines.set_alarm(turn, self)
        for task in list(self):
            if task.state is TaskState.NONE:
                self._undecided.append(task)
            elif task.state not in TERMINAL_STATES:
                self._offer_again(turn, task)
            elif task.state is TaskState.SUCCESS:
                self._rule_out(turn, task)
        self._follow_through(turn)

    def reconsider(self, turn: Effects, task: ActiveInstance) -> None:
        self._undecided.append(task)
        self._follow_through(turn)

    def offer(self, turn: Effects, task: ActiveInstance) -> None:
        """Put a task whose dependencies were met in line for a slot, or set the alarm for when it may be."""
        self._offer_again(turn, task)
        if self._undecided:
            self._follow_through(turn)

    def _offer_again(self, turn: Effects, task: ActiveInstance) -> None:
        """A task upstream may have been cleared or marked since, and then no new attempt may begin yet."""
        is_between_attempts = task.state in (TaskState.SCHEDULED, TaskState.UP_FOR_RETRY) and not task.wait
        if is_between_attempts and task.spec.upstream and ruling_on(task)[0] is not RUN:
            if task.attempt and not task.attempt.ended_at:  # Its process never got to start.
                task.abandon(turn, TaskState.RESTARTING, "a task upstream was changed")
                task.record.max_tries += 1
            task.move(turn, TaskState.NONE)
            self._undecided.append(task)
        else:
            self._line_up(turn, task)

    def _line_up(self, turn: Effects, task: ActiveInstance) -> None:
        if task.state in SUSPENDED_STATES:
            waiting.check(turn, task)
        if task.state not in (TaskState.SCHEDULED, TaskState.UP_FOR_RETRY):
            return
        if self.record.state is RunState.QUEUED:  # Its wait ended after the run had made way.
            task.explain(turn, Reason(ReasonCode.RUN_QUEUED))
        elif (not_before := task.record.not_before) and not_before > turn.now:
            task.explain(turn, Reason(ReasonCode.RETRY, until=not_before))
            turn.alarms.append((not_before, task))
        elif task.launch:
            task.explain(turn, Reason(ReasonCode.PREVIOUS_PROCESS_ALIVE))
        else:
            if task.state is not TaskState.SCHEDULED:
                task.move(turn, TaskState.SCHEDULED)
            turn.ready.append(task)

    def settle(self, turn: Effects, task: ActiveInstance, state: TaskState, reason: Reason | None = None) -> None:
        """End a task with the result of its attempt, and follow the consequences."""
        self._end_task(turn, task, state, reason)
        overruled = self._overrule(turn, task)
        self._rule_out(turn, task)
        if state is TaskState.FAILED and self.graph.spec.fail_fast:
            others = [each for each in self.unfinished if not each.spec.is_teardown]
            self._cut_short(turn, others, Reason(ReasonCode.FAIL_FAST, task.spec.task_id), TaskState.FAILED)
        self._follow_through(turn)
        children = (self.families.get(child) for name in overruled for child in self.graph.children[name])
        for each in [each for child in children if child for each in child.members.values()]:
            if each.state in (TaskState.SCHEDULED, TaskState.UP_FOR_RETRY):  # It may have counted on that failure.
                self.offer(turn, each)

    def give_up(self, turn: Effects, reason: Reason) -> None:
        """Fail the run, and skip what is left of it."""
        if not self.record.dialect.rules.timeout_skips_unready:
            for task in [each for each in self.unfinished if each.state is TaskState.NONE]:
                task.explain(turn, reason)
                del self.unfinished[task]
        self._cut_short(turn, list(self.unfinished), reason, TaskState.SKIPPED)
        self.end(turn, RunState.FAILED, reason)
        self._follow_through(turn)

    def end(self, turn: Effects, state: RunState, reason: Reason | None, *, quietly: bool = False) -> None:
        if self.record.state in ACTIVE_RUN_STATES:
            turn.ended.append(self)
        turn.changes.update(
            self.record, state=state, reason=reason, ended_at=self.record.ended_at or turn.now, alerts={}
        )
        event = CallbackEvent.SUCCESS if state is RunState.SUCCESS else CallbackEvent.FAILURE
        if event in self.graph.spec.callbacks and not quietly:
            family = self.families.get(reason.subject if reason else "") or next(reversed(self.families.values()), None)
            members = list(family.members.values()) if family else []
            turn.owe(
                event,
                self,
                next((each for each in members if each.state in FAILED_STATES), members[-1] if members else None),
            )

    def outcome(self) -> tuple[RunState, Reason | None]:
        """Once every task has ended. A task that a backfill left out hands its say to those before it."""
        names, seen = list(self.graph.deciding), set(self.graph.deciding)
        for family in filter(None, map(self.families.get, names)):
            if blocked := next((task for task in family.members.values() if task.state in FAILED_STATES), None):
                return RunState.FAILED, Reason(ReasonCode.TASK_FAILED, root_of(blocked).spec.task_id)
            if not family.own.total:
                names += [name for name in family.spec.upstream if name not in seen]
                seen.update(family.spec.upstream)
        if reason := self._unrepaired_stop():
            return RunState.FAILED, reason
        return RunState.SUCCESS, Reason(ReasonCode.NO_TASKS) if self.graph.tasks and not self.families else None

    def _unrepaired_stop(self) -> Reason | None:
        """Return why the run was stopped, if it was. Stopped tasks are skipped, so its last tasks do not show it."""
        if self.graph.spec.fail_fast:
            for task in self:
                if task.state is TaskState.FAILED and not task.spec.is_teardown:
                    return Reason(ReasonCode.TASK_FAILED, root_of(task).spec.task_id)
        for task in self:
            reason = task.record.reason
            if reason and reason.code in STOPPED_WITH_RUN:
                return Reason(ReasonCode.MARKED) if reason.code is ReasonCode.RUN_MARKED else reason
        return None

    def _follow_through(self, turn: Effects) -> None:
        # Counts come first, so that no decision is taken on half the news.
        while self._ended or self._undecided:
            if self._ended:
                self._count(turn, self._ended.pop())
            elif (task := self._undecided.popleft()).state is TaskState.NONE and task in self.unfinished:
                self._decide(turn, task)
        self._end_if_over(turn)

    def _end_task(self, turn: Effects, task: ActiveInstance, state: TaskState, reason: Reason | None = None) -> None:
        task.move(turn, state, reason)
        del self.unfinished[task]
        self._ended.append(task)

    def _count(self, turn: Effects, task: ActiveInstance) -> None:
        name, index = task.spec.task_id, task.record.map_index
        family = self.families[name]
        family.own.settle(task.state)
        turn.settled.append(task)
        for child in filter(None, map(self.families.get, self.graph.children[name])):
            if self.graph.same_mapped_group(name, child.spec.task_id):
                self._undecided += child.at(index)
            # Only the first of its kind or the last of all can change a verdict, and a wide map has many others.
            elif child.upstream.settle(task.state) or not family.own.pending:
                self._undecided += child.members.values()
        for follower in filter(None, map(self.families.get, self.graph.indirect_dependents.get(name, ()))):
            if self.graph.same_mapped_group(name, follower.spec.task_id):
                self._undecided += follower.at(index)
            elif not family.own.pending:
                self._undecided += follower.members.values()

    def _decide(self, turn: Effects, task: ActiveInstance) -> None:
        spec, family = task.spec, self.families[task.spec.task_id]
        # In a mapped group, a parent that has expanded can only be judged index by index.
        in_step = map(self.families.get, self.graph.mapped_group_parents.get(spec.task_id, ()))
        follows = not family.expanded and any(parent and parent.expanded for parent in in_step)
        verdict, reason = (RUN, None) if follows else ruling_on(task)
        if verdict is RUN and not family.sized:
            if isinstance(length := length_of(self.graph.lengths[spec.task_id], self.families), int):
                for each in self._sized_along_with(family):
                    self._expand(turn, each, length)
                return
            verdict, reason = length
        self._apply(turn, task, verdict, reason)

    def _apply(self, turn: Effects, task: ActiveInstance, verdict: Decision, reason: Reason | None) -> None:
        spec = task.spec
        minds_past = verdict is RUN or (verdict is SKIP and spec.wait_for_past_before_skipping)
        if verdict is WAIT:
            task.explain(turn, reason)
        elif (
            minds_past and spec.depends_on_past and not task.past_allows and spec.trigger_rule is not TriggerRule.ALWAYS
        ):
            task.explain(turn, Reason(ReasonCode.PREVIOUS_RUN))
            turn.need_past.append(task)
        elif verdict is not RUN:
            self._end_task(turn, task, TaskState.SKIPPED if verdict is SKIP else TaskState.UPSTREAM_FAILED, reason)
        elif spec.is_noop:
            task.record.started_at = task.record.ended_at = turn.now
            self._end_task(turn, task, TaskState.SUCCESS)
        else:
            task.move(turn, TaskState.SCHEDULED)
            self._line_up(turn, task)

    def _sized_along_with(self, family: TaskInstances) -> list[TaskInstances]:
        """Itself, and what comes before it in its mapped group. An index must not find its parent's missing."""
        found = {family.spec.task_id: family}
        for each in (line := [family]):
            for name in self.graph.mapped_group_parents.get(each.spec.task_id, ()):
                if name not in found and (parent := self.families.get(name)) and parent.expanded and not parent.sized:
                    line.append(found.setdefault(name, parent))
        return line

    def _expand(self, turn: Effects, family: TaskInstances, length: int) -> None:
        """Give a family that many members. After a clear it may have had some other number."""
        family.sized, name = True, family.spec.task_id
        if (stand_in := family.members.get(UNMAPPED)) and not length:
            self._end_task(turn, stand_in, TaskState.SKIPPED, Reason(ReasonCode.EMPTY_MAP))
            return
        if length > MAX_INSTANCES:
            for task in [each for each in family.members.values() if each.state is TaskState.NONE]:
                self._end_task(
                    turn, task, TaskState.FAILED, Reason(ReasonCode.MAP_TOO_LONG, "", f"{length:,}", MAX_INSTANCES)
                )
            return
        before = len(family.members)
        if stand_in:
            del family.members[UNMAPPED], self.unfinished[stand_in]
            turn.changes.remove(stand_in.record)
        for index in (each for each in range(length) if each not in family.members):
            instance = TaskInstance(run=self.record.id, task_id=name, map_index=index, max_tries=family.spec.retries)
            self.unfinished[self.adopt(instance)] = None
            turn.changes.add(instance)
        for index, task in family.members.items():
            if index >= length and task.state is TaskState.NONE:
                self._end_task(turn, task, TaskState.REMOVED, Reason(ReasonCode.MAP_SHRANK))
        self._undecided += family.members.values()
        family.own.pending += len(family.members) - before
        for child in filter(None, map(self.families.get, self.graph.children[name])):
            if self.graph.same_mapped_group(name, child.spec.task_id):
                self._undecided += child.members.values()
            else:
                child.upstream.pending += len(family.members) - before

    def _rule_out(self, turn: Effects, by: ActiveInstance) -> None:
        index = by.record.map_index
        for family in filter(None, map(self.families.get, by.record.ruled_out)):
            # One instance of a mapped branch speaks only for its own index.
            speaks_for = family.members.values() if index == UNMAPPED else filter(None, [family.members.get(index)])
            for task in speaks_for:
                if task.state is TaskState.NONE:
                    self._end_task(turn, task, TaskState.SKIPPED, Reason(ReasonCode.SKIPPED_BY, by.spec.task_id))

    def _overrule(self, turn: Effects, by: ActiveInstance) -> list[str]:
        """A task that a branch leaves out is skipped even if another of its parents has failed by then."""
        overruled = []
        for family in filter(None, map(self.families.get, by.record.ruled_out)):
            task, name = family.members.get(by.record.map_index), family.spec.task_id
            if task and task.state is TaskState.UPSTREAM_FAILED:
                family.own.reopen(task.state)
                for child in filter(None, map(self.families.get, self.graph.children[name])):
                    if not self.graph.same_mapped_group(name, child.spec.task_id):
                        child.upstream.reopen(task.state)
                self.unfinished[task] = None
                self._end_task(turn, task, TaskState.SKIPPED, Reason(ReasonCode.SKIPPED_BY, by.spec.task_id))
                overruled.append(name)
        return overruled

    def _cut_short(
        self, turn: Effects, tasks: list[ActiveInstance], reason: Reason, state_if_under_way: TaskState
    ) -> None:
        for task in tasks:
            state = state_if_under_way if task.in_flight or task.state in SUSPENDED_STATES else TaskState.SKIPPED
            task.abandon(turn, state, str(reason))
            self._end_task(turn, task, state, reason)

    def _end_if_over(self, turn: Effects) -> None:
        if self.record.state is not RunState.RUNNING:
            return
        if not self.unfinished:
            self.end(turn, *self.outcome())
        elif len(self.families) < len(self.graph.tasks) and all(
            task.record.reason and task.record.reason.code in _WAITS_FOR_UPSTREAM for task in self.unfinished
        ):
            self.end(turn, RunState.FAILED, Reason(ReasonCode.DEADLOCK, next(iter(self.unfinished)).spec.task_id))
