"""Builds the engine's inputs directly, with no store and no scheduler."""

import itertools
from datetime import UTC, datetime

from windward.engine import attempts, run_creation
from windward.engine.graph import Graph
from windward.engine.state import ActiveRun, Effects
from windward.model.dialects import Dialect
from windward.model.records import Dag
from windward.model.schedules import Interval, Never, Timing
from windward.model.spec import DagSpec, GraphSpec, TaskSpec
from windward.protocol.reports import Finished, Outcome, Started

NOW = datetime(2024, 1, 20, 12, tzinfo=UTC)

_ids = itertools.count(1)


def day(number):
    return datetime(2024, 1, number, tzinfo=UTC)


def new_effects(now=NOW):
    return Effects(now, lambda: str(next(_ids)))


def new_dag(timing=None, dialect=Dialect.TWO, **spec):
    spec = DagSpec(dag_id="d", dialect=dialect, timing=timing or Timing(schedule=Never()), **spec)
    return Dag(dag_id="d", path="d.py", spec=spec, graph="g", dialect_reason="", paused=False)


def new_graph(*tasks):
    """Return a graph of tasks, each given as a dict of `TaskSpec` fields."""
    return Graph(GraphSpec(tasks=tuple(TaskSpec(**{"operator": "Work", **task}) for task in tasks)))


def new_run(dag, graph, number=1):
    """Return a queued run for that day of January 2024."""
    record = run_creation.scheduled_run(dag, Interval(day(number), day(number + 1)), NOW)
    record.id = next(_ids)
    return ActiveRun(record, graph, run_creation.create_instances(record, dag, graph))


def execute(effects, task, outcome=Outcome.SUCCESS, **report):
    """Take a scheduled task instance through a whole attempt."""
    launch = attempts.launch(effects, task).id
    attempts.start(effects, task, Started(launch=launch))
    attempts.finish(effects, task, Finished(launch=launch, outcome=outcome, **report))
    attempts.close_launch(effects, task)
