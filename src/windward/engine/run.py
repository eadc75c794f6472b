"""A run in progress: which of its tasks may go next, and when it is over."""

from collections.abc import Iterable
from datetime import datetime

from windward.engine.graph import Graph
from windward.engine.rules import Verdict, judge
from windward.engine.task import Task
from windward.engine.turn import Turn
from windward.model.reasons import Failure, Reason, Why
from windward.model.records import UNMAPPED, Callback, Run, TaskInstance, TaskKey
from windward.model.states import BAD, FINAL, CallbackEvent, RunState, TaskState, TriggerRule
from windward.protocol.jobs import Stop

_WAITS_FOR_UPSTREAM = (Why.UPSTREAM, Why.UPSTREAM_ABSENT)


class ActiveRun:
    def __init__(self, record: Run, graph: Graph, instances: Iterable[TaskInstance]) -> None:
        self.record = record
        self.graph = graph
        in_order = sorted(instances, key=lambda instance: graph.position[instance.task_id])
        self.tasks = {each.task_id: Task(self, graph.tasks[each.task_id], each) for each in in_order}
        self.unfinished = {task: None for task in self.tasks.values() if task.state not in FINAL}
        for task in self.tasks.values():
            task.upstream.pending = len(task.spec.upstream)
            for parent in map(self.tasks.get, task.spec.upstream):
                if parent and parent.state in FINAL:
                    task.upstream.settle(parent.state)

    @property
    def deadline(self) -> datetime | None:
        timeout, started = self.graph.spec.run_timeout, self.record.started_at
        return started + timeout if started and timeout else None

    def task(self, key: TaskKey) -> Task:
        return self.tasks[key.task_id]

    def start(self, turn: Turn) -> None:
        turn.changes.update(self.record, state=RunState.RUNNING, reason=None, started_at=turn.now)
        self.carry_on(turn)

    def carry_on(self, turn: Turn) -> None:
        """Look at every unfinished task: at the start, and when the run is read back from the store."""
        if self.deadline:
            turn.alarms.append((self.deadline, self))
        for task in list(self.unfinished):
            if task.state is TaskState.NONE:
                if self._decide(turn, task):
                    self._spread(turn, task)
            elif task.state not in FINAL:
                self.offer(turn, task)
        self._end_if_over(turn)

    def reconsider(self, turn: Turn, task: Task) -> None:
        if task.state is TaskState.NONE and self._decide(turn, task):
            self._spread(turn, task)
        self._end_if_over(turn)

    def offer(self, turn: Turn, task: Task) -> None:
        """Put a task whose dependencies are met in line for a slot, or set the alarm for when it may be."""
        not_before = task.record.not_before
        if task.state not in (TaskState.SCHEDULED, TaskState.UP_FOR_RETRY):
            return
        if not_before and not_before > turn.now:
            task.explain(turn, Reason(Why.RETRY, until=not_before))
            turn.alarms.append((not_before, task))
        elif task.launch:
            task.explain(turn, Reason(Why.LAST_PROCESS))
        else:
            if task.state is not TaskState.SCHEDULED:
                task.move(turn, TaskState.SCHEDULED)
            turn.ready.append(task)

    def settle(
        self, turn: Turn, task: Task, state: TaskState, reason: Reason | None = None, *, skip: Iterable[str] = ()
    ) -> None:
        """End a task, and follow the consequences. `skip` names the tasks that it has ruled out."""
        task.move(turn, state, reason)
        ruled_out = [other for other in map(self.tasks.get, skip) if other and other.state is TaskState.NONE]
        for other in ruled_out:
            other.move(turn, TaskState.SKIPPED, Reason(Why.SKIPPED_BY, task.spec.task_id))
        if state is TaskState.FAILED and self.graph.spec.fail_fast:
            ruled_out += self._cut_short(turn, Reason(Why.FAIL_FAST, task.spec.task_id), TaskState.FAILED)
        self._spread(turn, task, *ruled_out)
        self._end_if_over(turn)

    def time_out(self, turn: Turn) -> None:
        if self.record.state is RunState.RUNNING:
            reason = Reason(Why.RUN_TIMEOUT, detail=str(self.graph.spec.run_timeout))
            self._spread(turn, *self._cut_short(turn, reason, TaskState.SKIPPED))
            self._end(turn, RunState.FAILED, reason)

    def _cut_short(self, turn: Turn, reason: Reason, state_if_in_flight: TaskState) -> list[Task]:
        victims = [task for task in self.unfinished if task.state not in FINAL]
        for task in victims:
            state = state_if_in_flight if task.in_flight else TaskState.SKIPPED
            if task.launch and task.in_flight:
                turn.stops.append(Stop(task.launch.id, str(reason)))
            if task.attempt and not task.attempt.ended_at:
                failure = Failure("Stopped", str(reason))
                turn.changes.update(task.attempt, state=state, ended_at=turn.now, failure=failure)
            task.move(turn, state, reason)
        return victims

    def _spread(self, turn: Turn, *ended: Task) -> None:
        """Tell the children of tasks that have ended, and theirs if that ends them too."""
        news = list(ended)
        while news:
            parent = news.pop()
            del self.unfinished[parent]
            turn.settled.append(parent)
            for child in map(self.tasks.get, self.graph.children[parent.spec.task_id]):
                if child:
                    child.upstream.settle(parent.state)
                    if child.state is TaskState.NONE and self._decide(turn, child, parent):
                        news.append(child)

    def _decide(self, turn: Turn, task: Task, after: Task | None = None) -> bool:
        """Apply a waiting task's trigger rule. True if that ended it."""
        spec = task.spec
        verdict = judge(spec.trigger_rule, task.upstream)
        if verdict is Verdict.WAIT:
            task.explain(turn, self._unfinished_upstream(task))
            return False
        minds_past = verdict is Verdict.RUN or (verdict is Verdict.SKIP and spec.wait_for_past_before_skipping)
        if minds_past and spec.depends_on_past and not task.past_allows and spec.trigger_rule is not TriggerRule.ALWAYS:
            task.explain(turn, Reason(Why.PREVIOUS_RUN))
            turn.need_past.append(task)
            return False
        if verdict is not Verdict.RUN:
            state = TaskState.SKIPPED if verdict is Verdict.SKIP else TaskState.UPSTREAM_FAILED
            cause = after.spec.task_id if after else spec.upstream[-1]
            task.move(turn, state, Reason(Why.TRIGGER_RULE, cause, spec.trigger_rule))
            return True
        if spec.trivial:
            task.record.started_at = turn.now
            task.move(turn, TaskState.SUCCESS)
            return True
        task.move(turn, TaskState.SCHEDULED)
        self.offer(turn, task)
        return False

    def _unfinished_upstream(self, task: Task) -> Reason:
        upstream = task.spec.upstream
        while task.upstream_cursor < len(upstream) - 1:
            parent = self.tasks.get(upstream[task.upstream_cursor])
            if not parent or parent.state not in FINAL:
                break
            task.upstream_cursor += 1
        name = upstream[task.upstream_cursor]
        return Reason(Why.UPSTREAM if name in self.tasks else Why.UPSTREAM_ABSENT, name)

    def _end_if_over(self, turn: Turn) -> None:
        if self.record.state is not RunState.RUNNING:
            return
        if not self.unfinished:
            deciding = filter(None, map(self.tasks.get, self.graph.deciding))
            if blocked := next((task for task in deciding if task.state in BAD), None):
                self._end(turn, RunState.FAILED, Reason(Why.TASK_FAILED, self._root_of(blocked).spec.task_id))
            else:
                self._end(turn, RunState.SUCCESS, Reason(Why.NO_TASKS) if not self.tasks and self.graph.tasks else None)
        elif len(self.tasks) < len(self.graph.tasks) and all(
            task.record.reason and task.record.reason.why in _WAITS_FOR_UPSTREAM for task in self.unfinished
        ):
            self._end(turn, RunState.FAILED, Reason(Why.DEADLOCK, next(iter(self.unfinished)).spec.task_id))

    def _root_of(self, task: Task) -> Task:
        """The failure that `task` is a consequence of."""
        while task.state is TaskState.UPSTREAM_FAILED:
            parents = filter(None, map(self.tasks.get, task.spec.upstream))
            if not (parent := next((each for each in parents if each.state in BAD), None)):
                break
            task = parent
        reason = task.record.reason
        return self.tasks[reason.subject] if reason and reason.why is Why.FAIL_FAST else task

    def _end(self, turn: Turn, state: RunState, reason: Reason | None) -> None:
        turn.changes.update(self.record, state=state, reason=reason, ended_at=turn.now)
        turn.ended.append(self)
        event = CallbackEvent.SUCCESS if state is RunState.SUCCESS else CallbackEvent.FAILURE
        if event not in self.graph.spec.callbacks:
            return
        task = self.tasks.get(reason.subject if reason else "") or next(reversed(self.tasks.values()), None)
        attempt = task and task.attempt
        callback = Callback(
            id=turn.new_id(),
            run=self.record.id,
            of_dag=True,
            task_id=task.spec.task_id if task else "",
            map_index=task.record.map_index if task else UNMAPPED,
            try_number=task.record.try_number if task else 0,
            event=event,
            log=attempt.log if attempt else turn.new_log(),
        )
        turn.changes.add(callback)
        turn.callbacks.append(callback)
