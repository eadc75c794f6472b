"""Reads a run out of the rig's database, into what a test gets back."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from windward.model.records import Run, TaskInstance
from windward.protocol import values
from windward.scheduler.reading import queries
from windward.store import xcoms
from windward.testing import console
from windward.testing.kit.results import Event, RunResult, TaskResult
from windward.testing.kit.rig import Rig


def result_of(rig: Rig, run: Run, triggered: Sequence[RunResult] = ()) -> RunResult:
    with rig.store.read() as tx:
        tasks, rows = queries.tasks_with_attempts(tx, run), xcoms.of_run(tx, run.id)
    console.show_summary(run, tasks)
    pushed: defaultdict[tuple[str, int], dict[str, Any]] = defaultdict(dict)
    for key, row in rows:
        pushed[row.task_id, row.map_index][key] = values.decode(row.value)
    return RunResult(
        dag_id=run.dag_id,
        run_id=run.run_id,
        state=run.state,
        logical_date=run.logical_date,
        data_interval_start=run.interval_start,
        data_interval_end=run.interval_end,
        conf=dict(run.conf),
        tasks=[_task(rig, run, task, pushed[task.task_id, task.map_index]) for task, _ in tasks],
        triggered=triggered,
    )


def _task(rig: Rig, run: Run, task: TaskInstance, pushed: dict[str, Any]) -> TaskResult:
    seen = rig.seen[run.dag_id, run.run_id, task.task_id, task.map_index]
    return TaskResult(
        task_id=task.task_id,
        map_index=task.map_index,
        state=task.state,
        reason=str(task.reason or ""),
        tries=task.try_number,
        error=seen.error,
        xcoms=pushed,
        rendered=seen.rendered,
        log="".join(seen.log),
        events=[
            Event(
                each.asset.uri,
                each.asset.name,
                json.loads(each.extra),
                task.task_id,
                each.aliases,
                each.partition_key or run.partition_key,
            )
            for each in seen.events
        ],
    )
