"""Brings a run into being, whatever asked for it."""

from collections.abc import Iterable
from datetime import timedelta

from windward.engine import deadlines, run_creation
from windward.engine.run import ActiveRun
from windward.model.records import Dag, Run
from windward.model.spec import DeadlineSpec
from windward.model.states import RunState
from windward.scheduler.step import Step
from windward.store import runs


def create_run(step: Step, dag: Dag, run: Run) -> ActiveRun:
    graph = step.state.graph(step.tx, dag.graph)
    # The other dialect may have given this name to another date.
    if runs.by_run_id(step.with_runs_of(dag.dag_id), dag.dag_id, run.run_id):
        run.run_id += f"_{step.turn.new_id()[:8]}"
    run.id = step.state.counters.next_id()
    run.alerts = deadlines.times_of(graph.spec.alerts, run, _durations(step, dag, graph.spec.alerts))
    instances = run_creation.create_instances(run, dag, graph)
    for record in (run, *instances):
        step.changes.add(record)
    active = step.state.active[dag.dag_id][run.id] = ActiveRun(run, graph, instances)
    deadlines.set_alarm(step.turn, active)
    # It may have come between a waiting task's run and the one before.
    step.recheck_past(dag.dag_id)
    return active


def _durations(step: Step, dag: Dag, wanted_by: Iterable[DeadlineSpec]) -> list[timedelta]:
    if not (most := max((alert.runs[1] for alert in wanted_by), default=0)):
        return []
    latest = runs.list_runs(step.flushed(), dag.dag_id, states=[RunState.SUCCESS], limit=most)
    return [run.ended_at - run.started_at for run in latest if run.started_at and run.ended_at]
