"""Check the tries that the scheduler counts against what each launch's process really did."""

import json
from collections import Counter
from dataclasses import dataclass, field

from windward.engine.attempts import MAX_RELAUNCHES

from system.chaos.invariants import require
from system.chaos.reference_rules import TERMINAL
from system.chaos.snapshot import key_of, spec_of, why


@dataclass
class Allowance:
    """The retries that a task instance got when it was created or last cleared, and the processes that began since."""

    retries: int
    processes: list = field(default_factory=list)


class Tries:
    def __init__(self, ledger):
        self._ledger = ledger
        #: The current allowance by task instance, and the one under which it was made by launch id.
        self._allowances, self._allowance_of_launch = {}, {}
        self._launch_counts = Counter()
        #: The launches of which no server can know how far they got.
        self._on_lost_machine = set()

    def record_lost_machine(self, launches):
        self._on_lost_machine.update(launches)

    def record_body(self, process):
        """Check that a process may begin its task's code."""
        allowance, attempts = self._allowance_of_launch[process.job.id], self._ledger.attempts
        attempt = attempts[process.job.id]
        used = [attempts[other.job.id] for other in allowance.processes if other.has_used_a_try]
        is_allowed = attempt not in used and len(used) <= allowance.retries
        require(is_allowed, "a task's code begins once for each try", attempt, used, allowance.retries)
        allowance.processes.append(process)

    def check(self, commit):
        before, after = commit.before, commit.after
        for task in commit.tasks:
            if key_of(task) not in before.tasks or _may_be_cleared(commit, task):
                self._allowances[key_of(task)] = Allowance(_retries(commit, task))
        for launch in commit.launches:
            self._allowance_of_launch[launch.id] = self._allowances[key_of(launch)]
            self._launch_counts[key_of(launch)] += 1
        for lease in set(before.leases).difference(after.leases):
            process = self._ledger.processes.get(lease.id)
            if process and process.is_alive:
                require(any(other.id == lease.id for other in after.leases), "a lease outlasts its process", lease)
        for launch in before.launches.values():
            attempt = after.attempts[launch[:4]]
            if launch.id not in after.launches and attempt.failure and not before.attempts[launch[:4]].ended_at:
                self._check_end(commit, launch.id, attempt)

    def _check_end(self, commit, launch, attempt):
        """Check an attempt that has ended with a failure, together with its launch."""
        if json.loads(attempt.failure)["kind"] not in ("Interrupted", "NoProcess"):
            return
        process, key = self._ledger.processes.get(launch), key_of(attempt)
        if process and process.has_used_a_try:
            require(attempt.state == "failed", "a launch that is lost while its code runs uses a try", attempt)
        if launch in self._on_lost_machine:
            return
        require(not process or process.is_lost, "only the loss of its process interrupts a task", attempt)
        if (process and process.may_cost_a_try) or self._launch_counts[key] > MAX_RELAUNCHES:
            return
        earlier, task = commit.before.tasks[key], commit.after.tasks.get(key)
        is_free = attempt.state == "restarting" and (commit.commands or task.max_tries > earlier.max_tries)
        require(is_free, "a launch that had not begun or was only waiting costs no try", attempt, task)


def _may_be_cleared(commit, task):
    """Return whether the task instance has got new tries in a commit in which something could clear it."""
    if task.max_tries == commit.before.tasks[key_of(task)].max_tries:
        return False
    if why(commit.before.tasks[key_of(task)]) == "iteration_removed":  # Its loop has reached it again.
        return True
    is_in_subdag = spec_of(commit.after.dags[commit.after.runs[task.run].dag_id]).parent
    if is_in_subdag and commit.before.tasks[key_of(task)].state in TERMINAL:  # By its parent's retry or backfill.
        return True
    return bool(commit.commands or commit.before.runs[task.run].backfill or commit.after.runs[task.run].backfill)


def _retries(commit, task):
    """Return the task's `retries`. If this commit gave its run another graph, either graph's value may have applied."""
    runs = [stored.runs[task.run] for stored in (commit.before, commit.after) if task.run in stored.runs]
    specs = [spec for run in runs for spec in commit.ledger.graphs[run.graph].tasks]
    return max((spec.retries for spec in specs if spec.task_id == task.task_id), default=0)
