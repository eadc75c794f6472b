"""Prometheus metrics, worked out when they are asked for, of the DAGs that the asker may see."""

from collections import Counter
from collections.abc import Iterator, Mapping

from fastapi import APIRouter, Response
from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from windward.model.access import Right
from windward.model.states import ACTIVE, FINAL, TaskState
from windward.scheduler.serving.tally import Totals
from windward.store import dags, runs
from windward.web.guard import Visiting, needs
from windward.web.visit import Visit

router = APIRouter(tags=["Monitoring"])


@router.get("/metrics", response_class=Response)
@needs(Right.BROWSE)
def metrics(visit: Visiting) -> Response:
    """Metrics, in Prometheus's text format."""
    return Response(generate_latest(_Snapshot(visit)), media_type="text/plain; version=0.0.4; charset=utf-8")


class _Snapshot(Collector):
    def __init__(self, visit: Visit) -> None:
        self._visit = visit
        self._hidden = visit.hidden_dags()  # The counters are in memory, where the transaction cannot filter them.

    def collect(self) -> Iterator[Metric]:
        visit, site, tally = self._visit, self._visit.site, self._visit.site.server.tally
        yield _gauge("scheduler_healthy", "1 while scheduling goes on.", {(): site.is_scheduling})
        yield _gauge(
            "scheduler_silence_seconds", "Since the scheduler last came round.", {(): site.silence.total_seconds()}
        )
        yield _gauge("import_errors", "Files that do not load.", {(): len(dags.broken_files(visit.tx))})
        yield from self._dags()
        yield from self._work()
        yield from self._pools()
        yield self._ended("run", "Runs that have ended.", tally.runs)
        yield self._ended("task", "Tasks that have reached a final state, or a retry.", tally.tasks)
        failed = CounterMetricFamily("windward_callback_failures", "Callbacks that raised.", labels=["dag_id"])
        for dag_id, count in tally.failed_callbacks.copy().items():
            if dag_id not in self._hidden:
                failed.add_metric([dag_id], count)
        yield failed
        yield from ProcessCollector(registry=None).collect()

    def _dags(self) -> Iterator[Metric]:
        current = self._visit.current_dags()
        yield _gauge("dag_paused", "1 if it is paused.", {(dag.dag_id,): dag.paused for dag in current}, "dag_id")
        late: dict[tuple[str, ...], float] = {
            (dag.dag_id,): max((self._visit.now - dag.next_interval.due).total_seconds(), 0)
            for dag in current
            if dag.next_interval and not dag.paused
        }
        yield _gauge("dag_overdue_seconds", "How long its next run has been due.", late, "dag_id")

    def _work(self) -> Iterator[Metric]:
        tx = self._visit.tx
        active = runs.counts(tx, states=ACTIVE)
        yield _gauge(
            "runs", "Runs that are not over.", {(*key,): count for key, count in active.items()}, "dag_id", "state"
        )
        tasks = Counter[tuple[str, ...]](
            (run.dag_id, task.state, task.reason.code if task.reason else "")
            for run, task in runs.tasks_in(tx, set(TaskState) - FINAL - {TaskState.NONE})
        )
        yield _gauge("tasks", "Tasks under way, by why they wait.", tasks, "dag_id", "state", "reason")

    def _pools(self) -> Iterator[Metric]:
        pools, usage = self._visit.pools(), self._visit.usage()
        yield _gauge("pool_slots", "-1 is no limit.", {(name,): pool.slots for name, pool in pools.items()}, "pool")
        yield _gauge("pool_occupied_slots", "Slots in use.", {(name,): usage[name].occupied for name in pools}, "pool")

    def _ended(self, what: str, meaning: str, totals: Totals) -> Metric:
        summary = SummaryMetricFamily(f"windward_{what}_duration_seconds", meaning, labels=["dag_id", "state"])
        for key, total in totals.copy().items():
            if key[0] not in self._hidden:
                summary.add_metric(key, total.count, total.seconds)
        return summary


def _gauge(name: str, meaning: str, values: Mapping[tuple[str, ...], float], *labels: str) -> Metric:
    gauge = GaugeMetricFamily(f"windward_{name}", meaning, labels=labels)
    for key, value in values.items():
        gauge.add_metric(key, value)
    return gauge
