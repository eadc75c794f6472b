import pytest

from windward.engine import clear_and_mark
from windward.engine.run import start_run
from windward.engine.state import (
    InvalidTransitionError,
    RunFinished,
    RunStarted,
    TaskFinished,
    TaskReady,
    transition_attempt,
    transition_run,
    validate_state,
)
from windward.model.records import UNMAPPED, SecretText
from windward.model.states import RunState, TaskState

from support.engine import execute, new_dag, new_effects, new_graph, new_run

CHAIN = new_graph({"task_id": "a"}, {"task_id": "b", "upstream": ("a",)})
MAPPED = new_graph({"task_id": "a"}, {"task_id": "b", "upstream": ("a",), "map_length": "a"})


def finished_run(graph, **report):
    effects, run = new_effects(), new_run(new_dag(), graph)
    start_run(effects, run)
    execute(effects, run.find("a", UNMAPPED), **report)
    for task in list(run.tasks["b"].instances.values()):
        execute(effects, task)
    return effects, run


def test_effects_come_in_the_order_in_which_things_happen():
    effects, run = finished_run(CHAIN)

    assert [type(effect) for effect in effects.pending] == [RunStarted, *[TaskReady, TaskFinished] * 2, RunFinished]
    assert run.record.state is RunState.SUCCESS


def test_a_finished_task_changes_only_by_force():
    effects, run = finished_run(CHAIN)
    task = run.find("a", UNMAPPED)

    with pytest.raises(InvalidTransitionError, match="success -> failed"):
        task.transition(effects, TaskState.FAILED)
    with pytest.raises(InvalidTransitionError, match="success -> running"):
        task.transition(effects, TaskState.RUNNING, forced=True)
    task.transition(effects, TaskState.FAILED, forced=True)
    assert task.state is TaskState.FAILED


def test_a_finished_attempt_never_changes_and_a_finished_run_only_by_force():
    effects, run = finished_run(CHAIN)

    with pytest.raises(InvalidTransitionError):
        transition_attempt(effects, run.find("a", UNMAPPED).attempt, TaskState.FAILED)
    with pytest.raises(InvalidTransitionError):
        transition_run(effects, run.record, RunState.QUEUED, None)
    transition_run(effects, run.record, RunState.QUEUED, None, forced=True)
    assert run.record.state is RunState.QUEUED


def test_validation_notices_a_state_that_was_set_outside_the_engine():
    run = new_run(new_dag(), CHAIN)
    start_run(new_effects(), run)
    validate_state(run)

    run.find("a", UNMAPPED).record.state = TaskState.SUCCESS

    with pytest.raises(AssertionError):
        validate_state(run)


def test_the_note_of_a_mapped_task_survives_its_expansion():
    effects, run = new_effects(), new_run(new_dag(), MAPPED)
    start_run(effects, run)
    run.find("b", UNMAPPED).record.note = "watch this"

    execute(effects, run.find("a", UNMAPPED), result_length=2)

    assert [task.record.note for task in run.tasks["b"].instances.values()] == ["watch this", None]


def notes_after_upgrade(run, graph):
    effects = new_effects()
    clear_and_mark.upgrade_graph(effects, run, new_dag(), graph)
    return [record.note for record in effects.changes.added if getattr(record, "task_id", None) == "b"]


def test_a_task_that_becomes_mapped_keeps_its_note():
    _, run = finished_run(CHAIN)
    run.find("b", UNMAPPED).record.note = "checked"

    assert notes_after_upgrade(run, MAPPED) == ["checked"]


def test_a_task_that_stops_being_mapped_keeps_all_notes_and_their_secrets():
    _, run = finished_run(MAPPED, result_length=3)
    secret_note = SecretText("used hunter2")
    secret_note.secrets = ["hunter2"]
    run.find("b", 0).record.note, run.find("b", 2).record.note = "checked", secret_note

    [note] = notes_after_upgrade(run, CHAIN)

    assert (note, note.secrets) == ("checked\n\nused hunter2", ["hunter2"])
