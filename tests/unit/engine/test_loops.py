import pytest

from windward.engine import attempts, backfills, clear_and_mark, loops
from windward.engine.graph import MAX_INSTANCES, Graph
from windward.engine.run import reevaluate_all, start_run
from windward.engine.state import ActiveRun, validate_state
from windward.model.loops import MAX_ITERATIONS, Position
from windward.model.plans import Selection
from windward.model.records import UNMAPPED, TaskInstance
from windward.model.spec import GraphSpec, GroupSpec, LoopSpec, TaskSpec
from windward.model.states import RunState, TaskState, TriggerRule
from windward.protocol.jobs import Stop
from windward.protocol.reports import GateDecision, Outcome
from windward.queries.formatting import task_name

from support.engine import execute, new_dag, new_effects, new_run


def loop_graph(*body, rule=TriggerRule.ALL_SUCCESS):
    """Return the graph `before >> loop >> after`. The loop has the tasks of `body` in a row, and then `gate`."""
    tasks, last = [TaskSpec(task_id="before")], "before"
    for fields in (*body, {"task_id": "gate"}):
        tasks.append(TaskSpec(group="loop", upstream=(last,), **fields))
        last = fields["task_id"]
    tasks.append(TaskSpec(task_id="after", upstream=("gate",), trigger_rule=rule))
    group = GroupSpec(group_id="loop", label="loop", loop=LoopSpec("gate", 5))
    return Graph(GraphSpec(tasks=tuple(tasks), groups=(group,)))


PLAIN = loop_graph({"task_id": "a"}, {"task_id": "b"})
MAPPED = loop_graph({"task_id": "a"}, {"task_id": "b", "map_length": "a"})


class Driver:
    def __init__(self, graph):
        self.effects, self.run = new_effects(), new_run(new_dag(), graph)
        start_run(self.effects, self.run)

    def __getitem__(self, name):
        return next(task for task in self.run if task_name(task.record) == name)

    def named(self, state):
        return [task_name(task.record) for task in self.run if task.state is state]

    def execute(self, name, **report):
        execute(self.effects, self[name], **report)
        validate_state(self.run)

    def finish(self, iterations):
        """Run all that can run, and return the names in order. `a` returns as many items as its iteration."""
        if self.run.record.state is RunState.QUEUED:
            start_run(self.effects, self.run)
        ran = []
        while scheduled := self.named(TaskState.SCHEDULED):
            iteration = self[scheduled[0]].siblings.iteration
            self.execute(scheduled[0], result_length=iteration, loop_decision=GateDecision(iteration >= iterations))
            ran.append(scheduled[0])
        return ran

    def select(self, *tasks, **flags):
        selection = Selection(dag_id="d", tasks=list(tasks) or None, **flags)
        indexes = clear_and_mark.selected_indexes(selection, self.run.graph, with_setups=True)
        records = [task.record for task in self.run]
        return clear_and_mark.selected_instances(selection, indexes, self.run.graph, records)

    def clear(self, *tasks, **flags):
        found = [self.run.find(record.task_id, record.map_index) for record in self.select(*tasks, **flags)]
        clear_and_mark.clear(self.effects, self.run, found)
        validate_state(self.run)

    def restart(self):
        attempts_by_key = {task.record.key: task.attempt for task in self.run if task.attempt}
        self.run = ActiveRun(self.run.record, self.run.graph, [task.record for task in self.run], attempts_by_key)
        reevaluate_all(self.effects, self.run)
        validate_state(self.run)


def finished(graph, iterations):
    driver = Driver(graph)
    driver.finish(iterations)
    return driver


def at(iteration, map_index=UNMAPPED):
    return Position(iteration, map_index).stored_index


@pytest.mark.parametrize("iteration", [0, 1, MAX_ITERATIONS])
@pytest.mark.parametrize("map_index", [UNMAPPED, 0, MAX_INSTANCES - 1])
def test_every_position_has_its_own_index_of_32_bits(iteration, map_index):
    assert Position.of(at(iteration, map_index)) == (iteration, map_index)
    assert at(iteration, map_index) < 2**31


def test_iterations_run_in_turn_until_the_gate_stops():
    driver = Driver(PLAIN)

    assert driver.finish(2) == ["before", "a#1", "b#1", "gate#1", "a#2", "b#2", "gate#2", "after"]
    assert driver.run.record.state is RunState.SUCCESS
    assert str(driver["gate#1"].record.reason) == "it started the next iteration"


def test_a_task_after_the_loop_sees_only_the_last_gate():
    driver = Driver(loop_graph({"task_id": "a"}, rule=TriggerRule.ONE_SUCCESS))
    driver.execute("before")
    driver.execute("a#1")
    driver.execute("gate#1", loop_decision=GateDecision(stop=False))
    assert driver["after"].state is TaskState.NONE

    driver.execute("a#2", outcome=Outcome.FAILED)

    assert driver.named(TaskState.UPSTREAM_FAILED) == ["gate#2", "after"]
    assert str(driver.run.record.reason) == "task a failed"


def test_a_gate_that_fails_after_deciding_starts_no_iteration():
    driver = Driver(loop_graph({"task_id": "a"}))
    driver.execute("before")
    driver.execute("a#1")

    driver.execute("gate#1", outcome=Outcome.FAILED, loop_decision=GateDecision(stop=False))

    assert list(driver.run.iterations["a"]) == [1]
    assert driver.run.record.state is RunState.FAILED


def test_a_mapped_task_expands_in_each_iteration():
    assert Driver(MAPPED).finish(2)[1:-1] == ["a#1", "b#1[0]", "gate#1", "a#2", "b#2[0]", "b#2[1]", "gate#2"]


@pytest.mark.parametrize("steps", range(9))
def test_a_restart_at_any_point_changes_nothing(steps):
    expected, driver = Driver(MAPPED).finish(2), Driver(MAPPED)
    for name in expected[:steps]:
        iteration = driver[name].siblings.iteration
        driver.execute(name, result_length=iteration, loop_decision=GateDecision(iteration >= 2))

    driver.restart()

    assert driver.finish(2) == expected[steps:]


def test_clearing_a_task_without_its_gate_keeps_the_later_iterations():
    driver = finished(PLAIN, 3)

    driver.clear(("a", at(2)))

    assert driver.finish(3) == ["a#2"]
    assert driver.run.record.state is RunState.SUCCESS


def test_clearing_downstream_reruns_the_loop_from_that_iteration():
    driver = finished(PLAIN, 3)

    driver.clear(("b", at(2)), downstream=True)

    assert driver.named(TaskState.REMOVED) == ["a#3", "b#3", "gate#3"]
    assert driver.finish(4) == ["b#2", "gate#2", "a#3", "b#3", "gate#3", "a#4", "b#4", "gate#4", "after"]
    assert driver["a#3"].record.try_number == 2


def test_iterations_that_a_rerun_does_not_reach_stay_removed():
    driver = finished(MAPPED, 3)
    driver.clear()
    assert driver.finish(1) == ["before", "a#1", "b#1[0]", "gate#1", "after"]

    driver.clear(("a", None), ("after", None))
    driver.restart()

    assert driver.finish(1) == ["a#1", "after"]
    assert driver.run.record.state is RunState.SUCCESS


def test_clearing_an_earlier_gate_stops_the_running_iteration():
    driver = Driver(loop_graph({"task_id": "a"}))
    driver.execute("before")
    driver.execute("a#1")
    driver.execute("gate#1", loop_decision=GateDecision(stop=False))
    launch = attempts.launch(driver.effects, driver["a#2"])

    driver.clear(("gate", at(1)))
    driver.execute("gate#1", loop_decision=GateDecision(stop=False))

    assert [effect for effect in driver.effects.pending if isinstance(effect, Stop)] == [
        Stop(launch.id, "an earlier iteration was cleared")
    ]
    assert str(driver["a#2"].record.reason) == "waits for the process of its previous attempt to exit"


def test_the_plan_of_a_clear_has_the_iterations_that_it_removes():
    driver = finished(PLAIN, 3)

    later = loops.later_iterations(driver.select(("gate", at(2))), PLAIN, [task.record for task in driver.run])

    assert list(map(task_name, later)) == ["a#3", "b#3", "gate#3"]


@pytest.mark.parametrize(
    ("index", "names"),
    [
        (None, ["b#1[0]", "b#2[0]", "b#2[1]"]),
        (0, ["b#1[0]", "b#2[0]"]),
        (at(2), ["b#2[0]", "b#2[1]"]),
        (at(2, 1), ["b#2[1]"]),
    ],
)
def test_a_selection_can_name_an_iteration_a_map_index_or_both(index, names):
    assert list(map(task_name, finished(MAPPED, 2).select(("b", index)))) == names


def test_a_clear_reruns_only_the_setup_of_its_own_iteration():
    driver = finished(loop_graph({"task_id": "a", "is_setup": True}, {"task_id": "b"}), 3)

    assert list(map(task_name, driver.select(("b", at(2))))) == ["a#2", "b#2"]


def test_marking_a_gate_successful_ends_the_loop():
    driver = Driver(loop_graph({"task_id": "a"}))
    driver.execute("before")
    driver.execute("a#1")

    clear_and_mark.mark(driver.effects, driver.run, [driver["gate#1"]], TaskState.SUCCESS, [])

    assert driver.finish(3) == ["after"]


def test_a_task_that_a_backfill_leaves_out_is_left_out_of_every_iteration():
    driver = Driver(PLAIN)
    backfills.exclude(driver.effects, driver.run, [driver["a#1"]])
    driver.restart()

    assert driver.finish(2) == ["before", "b#1", "gate#1", "b#2", "gate#2", "after"]


@pytest.mark.parametrize(
    ("graph", "created"),
    [
        (loop_graph({"task_id": "a", "retries": 3}, {"task_id": "b"}), []),
        (loop_graph({"task_id": "a"}, {"task_id": "b"}, {"task_id": "c"}), ["a#1", "b#1", "c#1", "gate#1"]),
        (MAPPED, ["a#1", "b#1", "gate#1"]),
    ],
)
def test_a_loop_starts_over_in_a_graph_that_has_changed_its_tasks(graph, created):
    driver, effects = finished(PLAIN, 2), new_effects()

    replaced = clear_and_mark.upgrade_graph(effects, driver.run, new_dag(), graph)

    assert [task_name(record) for record in effects.changes.added if isinstance(record, TaskInstance)] == created
    assert len(replaced) == (6 if created else 0)
