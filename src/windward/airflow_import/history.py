"""Import Airflow's history: its runs and its asset events."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from windward.airflow_import import columns, run_conversion
from windward.airflow_import.airflow_db import Row
from windward.airflow_import.job import ImportJob
from windward.airflow_import.run_conversion import IncomingRun, local_state_digest, run_digest, run_title
from windward.airflow_import.schedules import RunIndex, run_outline
from windward.model.assets import AssetSpec, expression_keys
from windward.model.ids import digest
from windward.model.records import UNMAPPED, AssetEvent, Delivery, DeliveryStatus, ImportedEvent, ImportedRun, Run
from windward.model.states import ACTIVE_RUN_STATES
from windward.queries import lookups
from windward.sdk.assets import normalize_uri
from windward.store import airflow_imports, retention, runs

#: A batch has about this many task instances, or one run.
BATCH_TASKS = 4000

_DEFAULT_LOG_TEMPLATE = (
    "dag_id={dag_id}/run_id={run_id}/task_id={task_id}/"
    "{% if ti.map_index >= 0 %}map_index={map_index}/{% endif %}attempt={try_number}.log"
)

#: Runs by their id in Airflow's database.
Batch = dict[int, IncomingRun]

#: The most queued events of one asset for one consumer. Airflow would give a consumer with no runs every event ever.
MAX_QUEUED = 1000


class _LocalRuns(NamedTuple):
    """What Windward already has for one of Airflow's runs."""

    #: The record of its last import.
    entry: ImportedRun | None
    #: The runs that have its run id or its logical date.
    conflicts: list[Run]


class RunImporter:
    """Imports runs in batches. A run is imported as a whole, and again only if Airflow has changed it."""

    def __init__(self, job: ImportJob, index: RunIndex) -> None:
        self._job, self._index, self._step = job, index, job.step
        self._graphs = run_conversion.HistoricGraphs(job.step.unflushed_tx)
        self._log_root, self._log_templates = job.home.log_root(), job.source.log_templates()

    def run(self) -> None:
        """Import all runs, and then deal with those that Airflow has deleted."""
        job, done, total = self._job, 0, self._job.source.count("dag_run")
        for kind in ("runs", "task instances", "XComs"):
            job.report.count(kind)
        for page in job.source.run_pages():
            pending: Batch = {}
            for row in page:
                with job.reading_row(run_title(row)):
                    pending[row.id] = IncomingRun(row, run_outline(job, row))
            entries = airflow_imports.imported_runs(self._step.tx, [incoming.name for incoming in pending.values()])
            airflow_imports.mark_seen(self._step.tx, list(entries), self._step.state.counters.sequence)
            for key, incoming in list(pending.items()):
                if incoming.name not in entries and not self._index.should_import(incoming.run):
                    del pending[key]
                    job.report.skip("runs before --since")
            for batch in self._batches(pending):
                self._import_batch(batch, entries)
            done += len(page)
            job.on_progress("runs", done, total)
        self._handle_deleted_runs()

    def _batches(self, pending: Batch) -> Iterator[Batch]:
        """Move runs out of `pending` into batches, so that each batch's rows are freed once it has been imported."""
        counts, batch, size = self._job.source.task_counts(list(pending)), Batch(), 0
        for key in list(pending):
            batch[key] = pending.pop(key)
            size += counts.get(key, 0)
            if size >= BATCH_TASKS or not pending:
                yield batch
                batch, size = {}, 0

    def _import_batch(self, batch: Batch, entries: dict[str, ImportedRun]) -> None:
        job, step = self._job, self._step
        for row in job.source.tasks(list(batch)):
            batch[row.run].task_rows.append(row)
        for row in job.source.earlier_tries(list(batch)):
            batch[row.run].earlier_rows.append(row)
        run_conversion.read_xcom_digests(job, batch)
        changed = {key: run for key, run in batch.items() if self._has_changed(run, entries.get(run.name))}
        local, imported = self._find_local_runs(changed, entries), Batch()
        for key, incoming in changed.items():
            if self._airflow_wins(incoming, local[key]) and self._try_convert(incoming, local[key]):
                imported[key] = incoming
                self._store_run(incoming, local[key])
        for key in batch.keys() - imported.keys():
            self._count(batch[key], "unchanged")
        replaced = [incoming.run.id for key, incoming in imported.items() if local[key].conflicts]
        airflow_imports.delete_run_contents(step.tx, replaced)
        job.replaced_runs.update(replaced)
        run_conversion.import_xcoms(job, imported)
        for what, count in job.source.left_out(list(imported)).items():
            job.report.skip(what, count)
        for key, incoming in imported.items():
            run = incoming.run
            incoming.infer_reasons(lookups.get_graph(step.unflushed_tx, run.graph))
            if run.reason and run.state not in ACTIVE_RUN_STATES:
                step.changes.touch(run)
            for record in (*incoming.tasks, *incoming.attempts):
                step.changes.add(record)
            ours = local_state_digest(run, incoming.tasks, incoming.serials)
            self._record_import(incoming, ours, run.id, local[key].entry)
            self._count(incoming, "changed" if local[key].conflicts else "new")
        step.flush()

    def _has_changed(self, incoming: IncomingRun, entry: ImportedRun | None) -> bool:
        """Return whether a run is new, has changed in Airflow, or was imported for a graph that is now outdated."""
        if not entry or entry.theirs != incoming.airflow_digest:
            return True
        return entry.graph not in (None, self._step.state.dags[entry.dag_id].graph)

    def _find_local_runs(self, batch: Batch, entries: dict[str, ImportedRun]) -> dict[int, _LocalRuns]:
        by_dag: dict[str, list[Run]] = defaultdict(list)
        for incoming in batch.values():
            by_dag[incoming.run.dag_id].append(incoming.run)
        existing: dict[tuple[str, object], Run] = {}
        for dag_id, of_dag in by_dag.items():
            dates = [run.logical_date for run in of_dag if run.logical_date]
            for run in airflow_imports.conflicting_runs(self._step.tx, dag_id, [run.run_id for run in of_dag], dates):
                existing[dag_id, run.run_id] = existing[dag_id, run.logical_date or run.run_id] = run
        local = {}
        for key, incoming in batch.items():
            run = incoming.run
            matches = [existing.get((run.dag_id, run.run_id)), existing.get((run.dag_id, run.logical_date))]
            local[key] = _LocalRuns(entries.get(incoming.name), list(dict.fromkeys(filter(None, matches))))
        return local

    def _airflow_wins(self, incoming: IncomingRun, local: _LocalRuns) -> bool:
        """Return whether Airflow's run is to replace what Windward has. Record a conflict if both have changed."""
        entry, conflicts = local
        was_deleted_locally = entry and not conflicts
        if not was_deleted_locally and all(map(self._is_unchanged_locally, conflicts)):
            return True
        if entry and entry.theirs == incoming.airflow_digest:
            return False
        winner = self._job.resolve_conflict(run_title(incoming.run))
        if winner == "windward":
            self._record_import(incoming, "", entry.run if entry else 0, entry)
        elif not winner:
            self._job.uncertain_runs.update(run.id for run in conflicts)
        elif running := [run for run in conflicts if runs.launches(self._step.tx, run.id)]:
            self._job.note(f"{run_title(running[0])} stays as it is, since a task of it was started here.")
            return False
        return winner == "airflow"

    def _is_unchanged_locally(self, run: Run) -> bool:
        """Return whether a run came from Airflow and has not been changed in Windward since."""
        tx = self._step.tx
        entry = airflow_imports.imported_run_by_key(tx, run.id)
        return entry is not None and entry.ours == local_state_digest(run, *airflow_imports.run_contents(tx, run.id))

    def _try_convert(self, incoming: IncomingRun, local: _LocalRuns) -> bool:
        with self._job.reading_row(run_title(incoming.run)):
            incoming.convert(self._job, self._graphs)
            return True
        self._job.uncertain_runs.update(run.id for run in local.conflicts)
        return False

    def _store_run(self, incoming: IncomingRun, local: _LocalRuns) -> None:
        """Store a run. It takes over the row of the first conflicting run, and any other is deleted."""
        step, conflicts = self._step, [run.id for run in local.conflicts]
        for key in conflicts:
            airflow_imports.delete_imported_run(step.tx, key)
        if len(conflicts) > 1:
            retention.delete_runs(step.tx, conflicts[1:])
        if conflicts:
            incoming.assign_key(conflicts[0])
            step.changes.touch(incoming.run)
        else:
            incoming.assign_key(step.state.counters.next_id())
            step.changes.add(incoming.run)

    def _record_import(self, incoming: IncomingRun, ours: str, key: int, earlier: ImportedRun | None) -> None:
        """Record the run's digests on both sides, by which the next import tells which side has changed it."""
        dag, unfinished = self._step.state.dags[incoming.run.dag_id], incoming.run.state in ACTIVE_RUN_STATES
        if earlier:
            self._step.changes.remove(earlier)
        entry = ImportedRun(
            id=incoming.name,
            dag_id=dag.dag_id,
            run=key,
            theirs=incoming.airflow_digest,
            ours=ours,
            unfinished=unfinished,
            graph=dag.graph if unfinished or dag.removed_at else None,
            logs=f"{self._log_root}/{self._log_templates.get(incoming.row.log_template_id, _DEFAULT_LOG_TEMPLATE)}",
            seen=self._step.state.counters.sequence,
        )
        self._step.changes.add(entry)

    def _count(self, incoming: IncomingRun, outcome: str) -> None:
        stored = len(incoming.xcom_rows if outcome == "unchanged" else incoming.serials)
        for kind, number in {"runs": 1, "task instances": len(incoming.task_rows), "XComs": stored}.items():
            count = self._job.report.count(kind)
            setattr(count, outcome, getattr(count, outcome) + number)

    def _handle_deleted_runs(self) -> None:
        """Handle imported runs that Airflow no longer has. Finished ones stay, and unfinished ones must never start."""
        job, tx, sequence = self._job, self._step.tx, self._step.state.counters.sequence
        unfinished = airflow_imports.unfinished_and_unseen(tx, sequence)
        kept = airflow_imports.count_unseen(tx, sequence) - len(unfinished)
        if job.is_same_source and kept:
            job.note(f"Finished runs that Airflow has deleted stay here, and do not run again: {kept:,}.")
        for run in unfinished:
            if not job.is_same_source or job.report.unreadable:
                job.uncertain_runs.add(run.id)
                continue
            title = f"{run_title(run)}, which Airflow has deleted"
            winner = "airflow" if self._is_unchanged_locally(run) else job.resolve_conflict(title)
            if not winner or runs.launches(tx, run.id):
                job.uncertain_runs.add(run.id)
                continue
            airflow_imports.delete_imported_run(tx, run.id)
            if winner == "airflow":
                retention.delete_runs(tx, [run.id])
                job.report.count("runs").removed += 1


class EventImporter:
    """Imports asset events. They are only history, except for those that Airflow had queued for a consumer."""

    def __init__(self, job: ImportJob, index: RunIndex) -> None:
        self._job, self._step, self._index = job, job.step, index
        self._assets = {key: asset_spec(row) for key, row in job.source.assets().items()}
        entries = job.source.asset_queue()
        #: The entries of the queue that do not name their events.
        self._queue = [row for row in entries if row.asset_event_id is None]
        #: The events that may be queued, by asset and consumer, oldest first.
        self._waiting: dict[int, dict[str, deque[Row]]] = defaultdict(dict)
        for row in self._queue:
            self._waiting[row.asset_id][row.target_dag_id] = deque(maxlen=MAX_QUEUED)
        #: The consumers that are known to wait for an event, by its id.
        self._consumers: dict[int, list[str]] = defaultdict(list)
        for row in entries:
            if row.asset_event_id is not None:
                self._consumers[row.asset_event_id].append(row.target_dag_id)
        for event, dag_id in job.source.events_in_open_partitions():
            self._consumers[event].append(dag_id)
        self._queued: list[tuple[Row, str]] = []

    def run(self) -> None:
        """Import all events, and then Airflow's queue."""
        job, done, total = self._job, 0, self._job.source.count("asset_event")
        job.report.count("dataset events")
        for page in job.source.event_pages():
            self._import_page([row for row in page if row.asset_id in self._assets])
            done += len(page)
            job.on_progress("dataset events", done, total)
        self._deliver_queued()

    def _import_page(self, page: list[Row]) -> None:
        job, step, since = self._job, self._step, self._job.state.since
        #: The names of the runs that each event triggered, by event and DAG.
        triggered: dict[int, dict[str, str]] = defaultdict(dict)
        for row in job.source.triggered_runs([row.id for row in page]):
            triggered[row.event_id][row.dag_id] = run_digest(row.dag_id, row.run_id)
        run_keys = airflow_imports.run_keys(step.tx, {name for names in triggered.values() for name in names.values()})
        wanted = []
        for row in page:
            with job.reading_row(f"Dataset event {row.id}"):
                created_at = columns.timestamp(row.timestamp, "timestamp")
                self._track_if_queued(row, created_at, triggered[row.id])
                if not since or created_at >= since or any(name in run_keys for name in triggered[row.id].values()):
                    wanted.append(row)
                else:
                    job.report.skip("dataset events before --since")
        events, unchanged = self._store_events(wanted)
        job.report.count("dataset events").unchanged += unchanged
        deliveries = airflow_imports.deliveries(step.tx, [event.id for event in events.values()])
        existing = {(delivery.event, delivery.dag_id): delivery for delivery in deliveries}
        status = DeliveryStatus.TRIGGERED
        for key, event in events.items():
            for dag_id, name in triggered[key].items():
                delivery, run = existing.get((event.id, dag_id)), run_keys.get(name)
                if not delivery and run:
                    keys = self._consumed_keys(event, dag_id) or event.keys[:1]
                    step.changes.add(Delivery(event=event.id, dag_id=dag_id, keys=keys, status=status, run=run))
                elif delivery and delivery.status is not status:
                    step.changes.update(delivery, status=status, run=run)
        step.flush()

    def _track_if_queued(self, row: Row, created_at: datetime, consumers: dict[str, str]) -> None:
        """Remember an event for each consumer that may still be waiting for it in Airflow."""
        self._queued += [(row, dag_id) for dag_id in self._consumers.get(row.id, ())]
        for dag_id, waiting in self._waiting.get(row.asset_id, {}).items():
            last_run = self._index.last_triggered.get(dag_id)
            if dag_id not in consumers and not (last_run and created_at <= last_run):
                waiting.append(row)

    def _store_events(self, rows: list[Row]) -> tuple[dict[int, AssetEvent], int]:
        """Store new events. Return those that exist here, by Airflow's id, and how many were imported before."""
        job, step, events = self._job, self._step, {}
        names = {row.id: digest(repr((row.id, self._assets[row.asset_id].uri, str(row.timestamp)))) for row in rows}
        known = airflow_imports.event_ids(step.tx, list(names.values()))
        sources = airflow_imports.run_keys(step.tx, {run_digest(row.source_dag_id, row.source_run_id) for row in rows})
        aliases = defaultdict(list)
        for key, alias in job.source.aliases(list(names)):
            aliases[key].append(alias)
        for row in rows:
            with job.reading_row(f"Dataset event {row.id}"):
                event = self._convert(row, sorted(aliases[row.id]), sources)
                if names[row.id] not in known:
                    event.id = step.state.counters.next_id()
                    step.changes.add(event)
                    step.changes.add(ImportedEvent(id=names[row.id], event=event.id))
                    job.report.count("dataset events").new += 1
                else:
                    event.id = known[names[row.id]] or 0  # 0 if it has been deleted here.
                if event.id:
                    events[row.id] = event
        return events, len(known)

    def _convert(self, row: Row, aliases: list[str], sources: dict[str, int]) -> AssetEvent:
        asset, index = self._assets[row.asset_id], row.source_map_index
        return AssetEvent(
            id=0,
            uri=columns.text(asset.uri, "URI"),
            name=columns.text(asset.name, "name"),
            aliases=aliases,
            extra=self._step.encrypt_if_secret(columns.json_object(columns.json_value(row.extra, "extra"), "extra")),
            created_at=columns.timestamp(row.timestamp, "timestamp"),
            partition_key=columns.label(row.partition_key, "partition_key"),
            run=sources.get(run_digest(row.source_dag_id, row.source_run_id)),
            task_id=columns.label(row.source_task_id, "source_task_id"),
            map_index=UNMAPPED if index is None else columns.integer(index, "source_map_index"),
        )

    def _deliver_queued(self) -> None:
        """Add a pending delivery for each event that Airflow has queued, and drop those that it no longer has."""
        job, step, still_queued = self._job, self._step, set()
        for entry in self._queue:
            if entry.asset_id in self._assets:
                rows = self._waiting[entry.asset_id][entry.target_dag_id] or [job.source.placeholder_event(entry)]
                self._queued += [(row, entry.target_dag_id) for row in rows]
        for row, dag_id in self._queued:
            for event in self._store_events([row])[0].values():
                still_queued.add((event.id, dag_id))
                if any(delivery.dag_id == dag_id for delivery in airflow_imports.deliveries(step.tx, [event.id])):
                    continue
                if keys := self._consumed_keys(event, dag_id):
                    step.changes.add(Delivery(event=event.id, dag_id=dag_id, keys=keys, status=DeliveryStatus.PENDING))
                    job.report.count("queued events").new += 1
                else:
                    job.report.skip("queued events that no DAG here waits for")
        for delivery in airflow_imports.pending_deliveries(step.tx):
            if job.is_same_source and (delivery.event, delivery.dag_id) not in still_queued:
                step.changes.update(delivery, status=DeliveryStatus.DROPPED, detail="Airflow took it out of its queue")
                job.report.count("queued events").removed += 1

    def _consumed_keys(self, event: AssetEvent, dag_id: str) -> list[str]:
        """Return those of an event's asset keys that a DAG is scheduled on."""
        dag = self._step.state.dags.get(dag_id)
        wanted = set(expression_keys(dag.spec.timing.assets)) if dag else set()
        return [key for key in event.keys if key in wanted]


def asset_spec(row: Row) -> AssetSpec:
    """Return an asset with its URI normalized as Windward does it. Airflow's rules differ between versions."""
    with contextlib.suppress(ValueError):
        uri = normalize_uri(row.uri)
        return AssetSpec(uri, uri if row.name == row.uri and "@" in row.uri else row.name)
    return AssetSpec(row.uri, row.name)
