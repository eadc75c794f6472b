"""The scheduler's invariants, checked on database snapshots after every commit and at the end of a history."""

import json
from collections import Counter

import msgspec

from windward.model.assets import AllOf, expression_keys
from windward.model.schedules import CronIntervalSchedule, CronTriggerSchedule, Once
from windward.model.spec import Mutation, mutated
from windward.protocol import commands

from system.chaos import reference_rules
from system.chaos.random_dags import FIRST_DATE, HOUR, LAST_DATE
from system.chaos.reference_rules import FAILED, TERMINAL
from system.chaos.snapshot import key_of, spec_of, why

ACTIVE = ("queued", "running")
STOPPED = ("fail_fast", "run_timeout", "run_marked")


class InvariantError(AssertionError):
    pass


def require(holds, invariant, *evidence):
    """Raise InvariantError unless the invariant holds."""
    if not holds:
        raise InvariantError(invariant, *map(str, evidence))


class Commit:
    """What one commit changed, from the snapshots before and after it. `check` verifies the invariants."""

    def __init__(self, before, after, ledger):
        self.before, self.after, self.ledger = before, after, ledger
        #: The commands that this commit applied or rejected.
        answered = [row for row in after.replies if row not in before.replies]
        advanced = [row for row, done in after.bulk_commands.items() if done != before.bulk_commands.get(row, 0)]
        self.commands = [ledger.commands[row] for row in dict.fromkeys(answered + advanced)]
        self.has_bulk_command = not after.bulk_commands.keys().isdisjoint(answered + advanced)
        self.launches = [row for launch, row in after.launches.items() if launch not in before.launches]
        self.tasks = [task for key, task in after.tasks.items() if task != before.tasks.get(key)]
        self.runs = [run for key, run in after.runs.items() if run != before.runs.get(key)]

    @property
    def new_leases(self):
        known = {lease.id for lease in self.before.leases}
        return [lease for lease in self.after.leases if lease.id not in known]

    @property
    def timed_out_triggers(self):
        waits = [wait for key, wait in self.after.waits.items() if wait != self.before.waits.get(key)]
        return [wait for wait in waits if wait.timed_out and "a.Trigger" in wait.awaited]

    def graph(self, row):
        return self.ledger.graphs[self.after.runs[row.run].graph]

    def spec(self, row):
        """Return the spec of a task instance's task, with its mutation applied."""
        spec = next((spec for spec in self.graph(row).tasks if spec.task_id == row.task_id), None)
        return mutated(spec, msgspec.json.decode(row.mutation, type=Mutation)) if spec and row.mutation else spec

    def check(self):
        self._check_results()
        self._check_order()
        self._check_states()
        self._check_clears_and_marks()
        self._check_events()
        self._check_commands_once()

    def _check_results(self):
        after, ledger = self.after, self.ledger
        for key, attempt in self.before.attempts.items():
            require(not attempt.ended_at or after.attempts.get(key) == attempt, "an attempt ends once", attempt)
        for key, launch in ledger.confirmed.items():
            state = ledger.results[launch].outcome.removesuffix("_for_good")
            require(after.attempts[key].state == state, "a confirmed result is stored", after.attempts[key], launch)
        for key, attempt in after.attempts.items():
            if attempt.state == "success" and not attempt.failure and attempt != self.before.attempts.get(key):
                made = [result for launch, result in ledger.results.items() if ledger.attempts[launch] == key]
                require(
                    any(result.outcome == "success" for result in made),
                    "a success comes from a successful process",
                    attempt,
                )
        for xcom in after.xcoms:
            task, by = after.tasks.get(key_of(xcom)), json.loads(xcom.value)
            require(task and why(task) != "map_shrank", "a map has only the results of its instances", xcom)
            had_it = by in self.before.launches and self.before.tasks[key_of(task)].state in ACTIVE
            require(had_it or xcom in self.before.xcoms, "only the launch that owns a task writes for it", xcom)
        for task in self.tasks:
            key = (*key_of(task), task.try_number)
            failed_itself = task.state == "failed" and not task.reason and key in after.attempts
            gave_up = any(
                result.outcome == "failed_for_good" and ledger.attempts[launch] == key
                for launch, result in ledger.results.items()
            )
            require(not failed_itself or gave_up or task.try_number > task.max_tries, "retries are used", task)

    def _check_order(self):
        after = self.after
        for launch in self.launches:
            task = after.tasks[key_of(launch)]
            require(task.try_number <= task.max_tries + 1, "retries are not exceeded", task)
            if key_of(task) not in after.waits:  # Otherwise it resumes an attempt.
                require(key_of(task) not in map(key_of, after.xcoms), "an attempt begins with no XComs", task)
                states = reference_rules.upstream_states(after, self.graph(task), task)
                require(
                    reference_rules.allows(self.spec(task).trigger_rule, states),
                    "upstream tasks come first",
                    task,
                    states,
                )
        if self.commands:
            return
        for task in self.tasks:
            if why(task) == "trigger_rule" and not self.spec(task).is_teardown:
                states = reference_rules.upstream_states(after, self.graph(task), task)
                possible = reference_rules.could_allow(self.spec(task).trigger_rule, states)
                require(not possible, "a trigger rule ends a task only if it can never run", task, states)

    def _check_states(self):
        after = self.after
        owned = Counter(map(key_of, after.launches.values()))
        for task in self.tasks:
            require(task.reason or task.state in (*TERMINAL, "running"), "whatever waits says why", task)
            require(task.state not in ACTIVE or owned[key_of(task)] == 1, "an active task has one launch", task)
            attempt = after.attempts.get((*key_of(task), task.try_number))
            require(task.state not in TERMINAL or not attempt or attempt.ended_at, "a task ends with its attempt", task)
        for run in {*self.runs, *(after.runs[task.run] for task in self.tasks)}:
            states = {task.state for task in after.tasks.values() if task.run == run.id}
            require(run.state != "queued" or run.reason, "whatever waits says why", run)
            require(run.state != "running" or states - TERMINAL, "a run ends with its last task", run)
            require(run.state in ACTIVE or states <= {*TERMINAL, "none"}, "a run that is over has no work", run, states)
            require(run.state != "success" or run.reason or self._ends_well(run), "a failure fails its run", run)

    def _ends_well(self, run):
        """Return whether the run's task states allow it to succeed."""
        work = [spec for spec in self.ledger.graphs[run.graph].tasks if not spec.is_teardown]
        last = {spec.task_id for spec in work} - {name for spec in work for name in spec.upstream}
        tasks = [task for spec in work for task in self.after.instances[run.id, spec.task_id]]
        must_succeed = {spec.task_id for spec in work} if self.ledger.graphs[run.graph].fail_fast else last
        return not any(
            why(task) in STOPPED or (task.state in FAILED and task.task_id in must_succeed) for task in tasks
        )

    def _check_clears_and_marks(self):
        before, after = self.before, self.after
        if len(self.commands) != 1:
            return
        [command] = self.commands
        if isinstance(command, commands.MarkTaskInstances | commands.MarkRuns):
            for task in self.tasks:
                earlier = before.tasks.get(key_of(task))
                if earlier and earlier.state in TERMINAL and why(task) == "marked":
                    require(task.ended_at == earlier.ended_at, "a mark keeps a task's duration", earlier, task)
        elif (
            isinstance(command, commands.ClearTaskInstances)
            and command.selection.only_failed
            and not command.selection.tasks
            and not self.has_bulk_command
        ):
            dag, run_ids = after.dags[command.selection.dag_id], command.selection.run_ids
            for key, task in before.tasks.items():
                run = before.runs[task.run]
                is_chosen = run.dag_id == dag.dag_id and run.run_id in run_ids and run.graph == dag.graph
                if is_chosen and why(task) in STOPPED:
                    require(after.tasks.get(key) != task, "a re-run of what failed takes the stopped tasks", task)

    def _check_events(self):
        before, after, ledger = self.before, self.after, self.ledger
        by = Counter(json.loads(event.extra)["by"] for event in after.events.values())
        require(max(by.values(), default=1) == 1, "an update makes one event", by)
        for launch, result in ledger.results.items():
            if result.events:
                attempt = after.attempts[ledger.attempts[launch]]
                was_accepted = attempt.state == "success" and not attempt.failure
                require(was_accepted == (launch in by), "a success and its events commit together", attempt)
        for event in (event for key, event in after.events.items() if key not in before.events):
            for dag_id, dag in before.dags.items():
                if f"uri:{event.uri}" in expression_keys(spec_of(dag).timing.assets):
                    delivery = after.deliveries.get((event.id, dag_id))
                    require(delivery, "each event has a delivery", event, dag_id)
                    if dag.removed_at:
                        continue
                    is_due = not dag.paused and not any(
                        isinstance(command, commands.SetPaused) for command in self.commands
                    )
                    require(not is_due or delivery.status in ("pending", "triggered"), "no event is lost", delivery)
        for key, delivery in before.deliveries.items():
            now = after.deliveries[key]
            require(
                now == delivery or (delivery.status, now.status) == ("pending", "triggered"),
                "an event is consumed once",
                now,
            )
        for run in self.runs:
            if run.id not in before.runs and run.run_type == "asset_triggered":
                taken = [delivery for delivery in after.deliveries.values() if delivery.run == run.id]
                require(_is_met(after, run.dag_id, taken), "a consumer runs only on its condition", run)

    def _check_commands_once(self):
        confs = Counter((run.dag_id, run.conf) for run in self.after.runs.values() if run.run_type == "manual")
        require(max(confs.values(), default=1) == 1, "a trigger makes one run", confs)
        dates = Counter((run.dag_id, run.logical_date) for run in self.after.runs.values() if run.logical_date)
        require(max(dates.values(), default=1) == 1, "an interval has one run", dates)
        require(self.before.runs.keys() <= self.after.runs.keys(), "no run is lost")


def check_final_state(stored, ledger, accepted):
    """Check that all work has ended and nothing was lost. `accepted` are the commands that were not rejected."""
    for run in stored.runs.values():
        require(
            run.state not in ACTIVE,
            "all work ends",
            run,
            [task for task in stored.tasks.values() if task.run == run.id],
        )
    for left in (stored.launches, stored.leases, stored.waits, stored.callbacks):
        require(not left, "nothing is left over", left)
    require(all(backfill.ended_at for backfill in stored.backfills.values()), "all work ends", stored.backfills)
    require(ledger.callbacks_due <= ledger.callbacks_run, "callbacks run", ledger.callbacks_due - ledger.callbacks_run)
    made = {run.conf for run in stored.runs.values()} | {event.extra for event in stored.events.values()}
    for command in accepted:
        if mark := getattr(command, "conf", None) or getattr(command, "extra", None):
            require(mark.decode() in made, "a command that was accepted took effect", command)
    for dag_id, dag in stored.dags.items():
        pending = [
            delivery
            for delivery in stored.deliveries.values()
            if delivery.dag_id == dag_id and delivery.status == "pending"
        ]
        require(not pending or not _is_met(stored, dag_id, pending), "each event reaches its consumer", pending)
        timing, runs = spec_of(dag).timing, [run for run in stored.runs.values() if run.dag_id == dag_id]
        if isinstance(timing.schedule, CronIntervalSchedule | CronTriggerSchedule) and timing.catchup:
            wanted = {f"{FIRST_DATE + n * HOUR:%F %T.%f}" for n in range((LAST_DATE - FIRST_DATE) // HOUR + 1)}
            require(wanted <= {run.logical_date for run in runs}, "no interval is missed", dag_id, runs)
        elif isinstance(timing.schedule, Once):
            require(sum(run.run_type == "scheduled" for run in runs) <= 1, "an interval has one run", runs)


def _is_met(stored, dag_id, deliveries):
    """Return whether the deliveries satisfy the DAG's asset expression."""
    condition = spec_of(stored.dags[dag_id]).timing.assets
    updated = {f"uri:{stored.events[delivery.event].uri}" for delivery in deliveries}
    return (all if isinstance(condition, AllOf) else any)(key in updated for key in expression_keys(condition))
