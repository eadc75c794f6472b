"""The run in the home that `tasks test` runs a task for, and the reads that only the home can answer."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import timedelta

from msgspec.structs import replace

from windward.engine.turn import Changes
from windward.model.records import Run, TaskKey
from windward.protocol.jobs import RunInfo, Work
from windward.protocol.requests import (
    FindAssets,
    FindRuns,
    FindTasks,
    GetAssetEvents,
    GetTriggeringEvents,
    GetXComs,
    ListXComs,
    Reply,
    XComRow,
)
from windward.scheduler.reading import queries
from windward.scheduler.reading.answers import answer
from windward.scheduler.reading.infos import run_info
from windward.store import records, runs, xcoms
from windward.store.database import Store

_IDENTITY = (
    *("run_id", "run_type", "dialect", "logical_date", "interval_start", "interval_end", "run_after"),
    *("partition_key", "partition_date", "key_unread"),
)


@dataclass
class OriginalRun:
    home: Store
    run: Run

    def copy_onto(self, scratch: Store, info: RunInfo, *, without_xcoms_of: str) -> RunInfo:
        """Give a test's run, which has not started, the id, the dates and the XComs of this one."""
        with self.home.read() as source, scratch.write() as tx:
            copy, changes = queries.run(tx, info.dag_id, info.run_id), Changes()
            changes.update(copy, **{name: getattr(self.run, name) for name in _IDENTITY})
            records.save(tx, changes, sequence=0)
            for serial, (name, row) in enumerate(xcoms.of_run(source, self.run.id)):
                if row.task_id != without_xcoms_of:
                    key = TaskKey(copy.id, row.task_id, row.map_index)
                    xcoms.put(tx, key, name, row.value, serial, copy.queued_at, row.secrets)
        return run_info(copy)

    def in_context(self, job: Work) -> Work:
        """Return the job as this run would give it. Its conf stays, since it has the test's params."""
        if (job.run.dag_id, job.run.run_id) != (self.run.dag_id, self.run.run_id):
            return job
        with self.home.read() as tx:
            previous = runs.previous_success(tx, self.run)
        info = replace(run_info(self.run), conf=job.run.conf)
        return replace(job, run=info, previous_success=run_info(previous) if previous else None)

    def reply_to(self, question: object, scratch: Store, tested_dags: Collection[str]) -> Reply | None:
        """Answer a read about this run's events, its tasks or other runs. None leaves it to the test's database."""
        match question:
            case GetTriggeringEvents() | GetAssetEvents() | FindAssets():
                return answer(self.home, question)
            case ListXComs(runs=wanted) if wanted.run_ids == [self.run.run_id]:
                return None
            case (FindRuns() as wanted) | FindTasks(runs=wanted) | ListXComs(runs=wanted):
                started_here = set(tested_dags) - {self.run.dag_id}
                return answer(self.home, question) if started_here.isdisjoint(wanted.dag_ids) else None
            case GetXComs(dag_id=self.run.dag_id) if question.run_id != self.run.run_id:
                return answer(self.home, question)
            case GetXComs(dag_id=self.run.dag_id) if question.up_to:
                return Reply.of(self._with_prior_dates(question, scratch))
        return None

    def _with_prior_dates(self, query: GetXComs, scratch: Store) -> list[XComRow]:
        """Return the test's own values, and then those of the earlier runs in the home."""
        own: list[XComRow] = answer(scratch, query).unwrap(query.reply_type)
        up_to = self.run.logical_date - timedelta(microseconds=1) if self.run.logical_date else query.up_to
        prior: list[XComRow] = answer(self.home, replace(query, run_id="", up_to=up_to)).unwrap(query.reply_type)
        if not query.all_runs:
            found = {(row.task_id, row.map_index) for row in own}
            prior = [row for row in prior if (row.task_id, row.map_index) not in found]
        rows = own + prior
        return rows[:1] if query.newest_only else rows
