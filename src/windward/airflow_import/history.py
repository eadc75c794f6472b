"""Brings Airflow's runs here, a batch at a time. A run is taken whole, and again only if Airflow has changed it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from windward.airflow_import import run_conversion, schedules, xcom_conversion
from windward.airflow_import.dag_graphs import HistoricGraphs
from windward.airflow_import.job import ImportJob
from windward.airflow_import.run_conversion import IncomingRun, local_state_digest, run_title
from windward.model.records import ImportedRun, Run
from windward.model.states import ACTIVE_RUN_STATES
from windward.queries import lookups
from windward.store import airflow_imports, retention, runs

#: A batch has about this many task instances, or one run.
BATCH_TASKS = 4000

_USUAL_LOGS = (
    "dag_id={dag_id}/run_id={run_id}/task_id={task_id}/"
    "{% if ti.map_index >= 0 %}map_index={map_index}/{% endif %}attempt={try_number}.log"
)

#: By Airflow's id of each run.
Batch = dict[int, IncomingRun]


class _Standing(NamedTuple):
    """How things are here for one of Airflow's runs."""

    entry: ImportedRun | None
    #: Those that have its id or its logical date.
    rivals: list[Run]


class RunImporter:
    def __init__(self, job: ImportJob, survey: schedules.RunIndex) -> None:
        self._job, self._survey, self._step = job, survey, job.step
        self._shapes = HistoricGraphs(job.step.unflushed_tx)
        self._log_root, self._log_templates = job.home.log_root(), job.source.log_templates()

    def take_all(self) -> None:
        job, wants, done, total = self._job, self._survey.wants, 0, self._job.source.count("dag_run")
        for kind in ("runs", "task instances", "XComs"):
            job.report.count(kind)
        for page in job.source.run_pages():
            arrivals: Batch = {}
            for row in page:
                with job.reading(run_title(row)):
                    arrivals[row.id] = IncomingRun(row, schedules.run_outline(job, row))
            entries = airflow_imports.imported_runs(self._step.tx, (each.name for each in arrivals.values()))
            airflow_imports.mark_seen(self._step.tx, list(entries), self._step.state.counters.sequence)
            for key in [key for key, each in arrivals.items() if not (each.name in entries or wants(each.run))]:
                del arrivals[key]
                job.report.skip("runs before --since")
            for batch in self._batches(arrivals):
                self._take(batch, entries)
            job.on_progress("runs", done := done + len(page), total)
        self._settle_the_vanished()

    def _batches(self, arrivals: Batch) -> Iterator[Batch]:
        """It empties `arrivals`, so that each batch's rows are let go of after it."""
        counts, batch, size = self._job.source.task_counts(list(arrivals)), Batch(), 0
        for key in list(arrivals):
            batch[key] = arrivals.pop(key)
            if (size := size + counts.get(key, 0)) >= BATCH_TASKS or not arrivals:
                yield batch
                batch, size = {}, 0

    def _take(self, batch: Batch, entries: dict[str, ImportedRun]) -> None:
        job, step = self._job, self._step
        for row in job.source.tasks(list(batch)):
            batch[row.run].task_rows.append(row)
        for row in job.source.earlier_tries(list(batch)):
            batch[row.run].earlier_rows.append(row)
        xcom_conversion.read_xcom_digests(job, batch)
        states = {key: each.state_in_airflow() for key, each in batch.items()}
        news = {key: each for key, each in batch.items() if self._is_news(each, states[key], entries.get(each.name))}
        standings, taken, replaced = self._standings(news, entries), Batch(), list[int]()
        for key, each in news.items():
            if self._airflow_wins(each, states[key], standings[key]) and self._converted(each, standings[key]):
                taken[key] = each
                replaced += self._place(each, standings[key])
        for key in batch.keys() - taken.keys():
            self._count(batch[key], "unchanged")
        airflow_imports.delete_run_contents(step.tx, replaced)
        job.replaced.update(replaced)
        xcom_conversion.import_xcoms(job, taken)
        for key, each in taken.items():
            run_conversion.infer_reasons(each.run, lookups.get_graph(step.unflushed_tx, each.run.graph), each.tasks)
            if each.run.reason and each.run.state not in ACTIVE_RUN_STATES:
                step.changes.touch(each.run)
            for record in (*each.tasks, *each.attempts):
                step.changes.add(record)
            ours = local_state_digest(each.run, each.tasks, each.serials)
            self._enter(each, states[key], ours, each.run.id, standings[key].entry)
            self._count(each, "changed" if standings[key].rivals else "new")
        step.flush()

    def _is_news(self, arrival: IncomingRun, theirs: str, entry: ImportedRun | None) -> bool:
        if not entry or entry.theirs != theirs:
            return True
        return entry.graph not in (None, self._step.state.dags[entry.dag_id].graph)

    def _standings(self, batch: Batch, entries: dict[str, ImportedRun]) -> dict[int, _Standing]:
        by_dag: dict[str, list[Run]] = defaultdict(list)
        for each in batch.values():
            by_dag[each.run.dag_id].append(each.run)
        here: dict[tuple[str, object], Run] = {}
        for dag_id, some in by_dag.items():
            dates = [run.logical_date for run in some if run.logical_date]
            for run in airflow_imports.conflicting_runs(self._step.tx, dag_id, [run.run_id for run in some], dates):
                here[dag_id, run.run_id] = here[dag_id, run.logical_date or run.run_id] = run

        def rivals(run: Run) -> list[Run]:
            found = (here.get((run.dag_id, name)) for name in (run.run_id, run.logical_date))
            return list(dict.fromkeys(filter(None, found)))

        return {key: _Standing(entries.get(each.name), rivals(each.run)) for key, each in batch.items()}

    def _airflow_wins(self, arrival: IncomingRun, theirs: str, standing: _Standing) -> bool:
        entry, rivals = standing
        if all(map(self._is_untouched, rivals)) and (rivals or not entry):
            return True
        if entry and entry.theirs == theirs:
            return False
        winner = self._job.settle(run_title(arrival.run))
        if winner == "airflow" and (busy := [run for run in rivals if runs.launches(self._step.tx, run.id)]):
            self._job.report.notes.append(f"{run_title(busy[0])} stays as it is, since a task of it was started here.")
            return False
        if winner == "windward":
            self._enter(arrival, theirs, "", entry.run if entry else 0, entry)
        elif not winner:
            self._job.in_doubt.update(run.id for run in rivals)
        return winner == "airflow"

    def _is_untouched(self, run: Run) -> bool:
        entry = airflow_imports.imported_run_by_key(self._step.tx, run.id)
        return entry is not None and entry.ours == local_state_digest(
            run, *airflow_imports.run_contents(self._step.tx, run.id)
        )

    def _converted(self, arrival: IncomingRun, standing: _Standing) -> bool:
        with self._job.reading(run_title(arrival.run)):
            arrival.convert(self._job, self._shapes)
            return True
        self._job.in_doubt.update(run.id for run in standing.rivals)
        return False

    def _place(self, arrival: IncomingRun, standing: _Standing) -> list[int]:
        """It takes the row of a run that it replaces, and gives that run's key."""
        step, replaced = self._step, [run.id for run in standing.rivals]
        for key in replaced:
            airflow_imports.delete_imported_run(step.tx, key)
        if replaced[1:]:
            retention.delete_runs(step.tx, replaced[1:])
        key = replaced[0] if replaced else step.state.counters.next_id()
        run_conversion.assign_run_key(arrival.run, key, arrival.tasks, arrival.attempts)
        step.changes.touch(arrival.run) if replaced else step.changes.add(arrival.run)
        return replaced[:1]

    def _enter(self, arrival: IncomingRun, theirs: str, ours: str, key: int, earlier: ImportedRun | None) -> None:
        dag, unfinished = self._step.state.dags[arrival.run.dag_id], arrival.run.state in ACTIVE_RUN_STATES
        if earlier:
            self._step.changes.remove(earlier)
        entry = ImportedRun(
            id=arrival.name,
            dag_id=dag.dag_id,
            run=key,
            theirs=theirs,
            ours=ours,
            unfinished=unfinished,
            graph=dag.graph if unfinished or dag.removed_at else None,
            logs=f"{self._log_root}/{self._log_templates.get(arrival.row.log_template_id, _USUAL_LOGS)}",
            seen=self._step.state.counters.sequence,
        )
        self._step.changes.add(entry)

    def _count(self, arrival: IncomingRun, how: str) -> None:
        stored = len(arrival.xcom_rows if how == "unchanged" else arrival.serials)
        for kind, more in {"runs": 1, "task instances": len(arrival.task_rows), "XComs": stored}.items():
            count = self._job.report.count(kind)
            setattr(count, how, getattr(count, how) + more)

    def _settle_the_vanished(self) -> None:
        """One that was over stays as history, as after `airflow db clean`. One that was not must never start."""
        job, tx, sequence = self._job, self._step.tx, self._step.state.counters.sequence
        unfinished = airflow_imports.unfinished_and_unseen(tx, sequence)
        if job.is_same_source and (kept := airflow_imports.count_unseen(tx, sequence) - len(unfinished)):
            job.report.notes.append(
                f"Finished runs that Airflow has deleted stay here, and do not run again: {kept:,}."
            )
        for run in unfinished:
            if not job.is_same_source or job.report.unreadable:
                job.in_doubt.add(run.id)
                continue
            winner = (
                "airflow" if self._is_untouched(run) else job.settle(f"{run_title(run)}, which Airflow has deleted")
            )
            if not winner or runs.launches(tx, run.id):
                job.in_doubt.add(run.id)
                continue
            airflow_imports.delete_imported_run(tx, run.id)
            if winner == "airflow":
                retention.delete_runs(tx, [run.id])
                job.report.count("runs").removed += 1
