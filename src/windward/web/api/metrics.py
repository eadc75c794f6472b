"""The Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from windward.model.states import ACTIVE_RUN_STATES, TERMINAL_STATES, TaskState
from windward.queries import lookups, runs
from windward.web.core.context import RequestContext


def render_metrics(ctx: RequestContext) -> bytes:
    """Return the metrics of the DAGs that the user may see, in Prometheus's text format."""
    return generate_latest(_MetricsCollector(ctx))


@dataclass
class _MetricsCollector(Collector):
    ctx: RequestContext

    def collect(self) -> Iterator[Metric]:
        yield from _gauges(self.ctx)
        yield from _counters(self.ctx)
        yield from ProcessCollector(registry=None).collect()


def _gauges(ctx: RequestContext) -> Iterator[Metric]:
    yield _gauge("scheduler_healthy", "1 while the scheduler is running.", {(): ctx.app.is_scheduling})
    heartbeat_age = ctx.app.heartbeat_age.total_seconds()
    yield _gauge("scheduler_silence_seconds", "Time since the scheduler's last heartbeat.", {(): heartbeat_age})
    yield _gauge("import_errors", "Files with an import error.", {(): len(lookups.broken_files(ctx.tx))})
    dags = ctx.current_dags()
    yield _gauge("dag_paused", "1 if the DAG is paused.", {(dag.dag_id,): dag.paused for dag in dags}, "dag_id")
    due = {dag.dag_id: dag.next_interval.due for dag in dags if dag.next_interval and not dag.paused}
    overdue = {(dag_id,): max((ctx.now - moment).total_seconds(), 0) for dag_id, moment in due.items()}
    yield _gauge("dag_overdue_seconds", "How long the DAG's next run has been due.", overdue, "dag_id")
    yield _gauge("runs", "Active runs.", runs.count_by_state(ctx.tx, states=ACTIVE_RUN_STATES), "dag_id", "state")
    instances = runs.instances_in_states(ctx.tx, set(TaskState) - TERMINAL_STATES - {TaskState.NONE})
    counts = Counter((run.dag_id, task.state, task.reason.code if task.reason else "") for run, task in instances)
    yield _gauge("tasks", "Active task instances, by the reason that they wait.", counts, "dag_id", "state", "reason")
    pools, usage = ctx.pools(), ctx.usage_by_pool()
    sizes = {(name,): pool.slots for name, pool in pools.items()}
    yield _gauge("pool_slots", "The pool's size, or -1 for no limit.", sizes, "pool")
    yield _gauge("pool_occupied_slots", "Slots in use.", {(name,): usage[name].occupied for name in pools}, "pool")


def _counters(ctx: RequestContext) -> Iterator[Metric]:
    # These are kept in memory, where the transaction cannot filter them.
    counters, hidden = ctx.app.server.metrics, ctx.hidden_dags()
    for name, description, totals in (
        ("windward_run_duration_seconds", "Runs that have ended.", counters.runs),
        ("windward_task_duration_seconds", "Tasks that have reached a final state, or a retry.", counters.tasks),
    ):
        summary = SummaryMetricFamily(name, description, labels=["dag_id", "state"])
        for labels, total in totals.copy().items():
            if labels[0] not in hidden:
                summary.add_metric(labels, total.count, total.seconds)
        yield summary
    failures = CounterMetricFamily("windward_callback_failures", "Callbacks that raised.", labels=["dag_id"])
    for dag_id, count in counters.failed_callbacks.copy().items():
        if dag_id not in hidden:
            failures.add_metric([dag_id], count)
    yield failures


def _gauge(name: str, description: str, values: Mapping[Any, float], *labels: str) -> Metric:
    """Return a gauge. Each key of `values` is a tuple with a value for each label."""
    gauge = GaugeMetricFamily(f"windward_{name}", description, labels=labels)
    for label_values, value in values.items():
        gauge.add_metric(label_values, value)
    return gauge
