"""What has ended since the server started, counted for its metrics."""

from collections import Counter
from dataclasses import dataclass

from windward.model.records import Run, TaskInstance
from windward.scheduler.messages import CallbackFailed, Notice, RunEnded, TaskEnded


@dataclass
class Total:
    count: int = 0
    seconds: float = 0


#: By DAG and state.
Totals = dict[tuple[str, str], Total]


class Tally:
    def __init__(self) -> None:
        self.runs: Totals = {}
        self.tasks: Totals = {}
        self.failed_callbacks = Counter[str]()

    def count(self, notice: Notice) -> None:
        match notice:
            case RunEnded(run):
                _add(self.runs, run.dag_id, run)
            case TaskEnded(run, task):
                _add(self.tasks, run.dag_id, task)
            case CallbackFailed(dag_id):
                self.failed_callbacks[dag_id] += 1


def _add(totals: Totals, dag_id: str, ended: Run | TaskInstance) -> None:
    total = totals.setdefault((dag_id, ended.state), Total())
    total.count += 1
    if ended.started_at and ended.ended_at:
        total.seconds += max((ended.ended_at - ended.started_at).total_seconds(), 0)
