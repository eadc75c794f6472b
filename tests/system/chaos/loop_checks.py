"""Invariants of task loops."""

from windward.model.loops import Position

from system.chaos.invariants import require
from system.chaos.random_dags import GATE, tasks_in_loop
from system.chaos.reference_rules import TERMINAL, iterations
from system.chaos.snapshot import key_of, why


def check(commit):
    after = commit.after
    for run in {task.run for task in commit.tasks}:
        if members := tasks_in_loop(commit.ledger.graphs[after.runs[run].graph]):
            _check_iterations(after, run, members)
    for task in commit.tasks:
        earlier = commit.before.tasks.get(key_of(task))
        was_absent = not earlier or why(earlier) == "iteration_removed"
        number = Position.of(task.map_index).iteration
        if task.task_id == GATE and number > 1 and was_absent and why(task) not in ("iteration_removed", "not_in_dag"):
            _check_new_iteration(commit, after.tasks[task.run, GATE, Position(number - 1).stored_index])
    for xcom in after.xcoms:
        require(why(after.tasks[key_of(xcom)]) != "iteration_removed", "a removed iteration has no XComs", xcom)


def _check_iterations(stored, run, members):
    gates = iterations(stored, run, GATE)
    require(sorted(gates) == list(range(1, len(gates) + 1)), "a loop skips no iteration", gates)
    for task_id in members:
        found = iterations(stored, run, task_id)
        require(found.keys() == gates.keys(), "an iteration has all the tasks of its loop", task_id, found, gates)
    for number, [gate] in gates.items():
        has_successor = number + 1 in gates
        require(not has_successor or gate.state in TERMINAL, "an iteration follows only a gate with a result", gate)
        require(why(gate) != "loop_continued" or has_successor, "a gate that continues adds an iteration", gate)
        require(why(gate) != "loop_ended" or not has_successor, "a gate that stops ends its loop", gate)


def _check_new_iteration(commit, gate):
    """Check that the process of the gate before a new iteration has asked for it."""
    ledger = commit.ledger
    attempts = [key for key in commit.after.attempts if key[:3] == key_of(gate)]
    ended_now = [key for key in attempts if commit.after.attempts[key] != commit.before.attempts.get(key)]
    decisions = [
        result.loop_decision for launch, result in ledger.results.items() if ledger.attempts[launch] in ended_now
    ]
    require(any(decision and not decision.stop for decision in decisions), "only a gate adds an iteration", gate)
