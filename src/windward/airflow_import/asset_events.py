"""Dataset events. They come as history and start nothing, but for those that Airflow had queued for a consumer."""

import contextlib
from collections import defaultdict, deque
from datetime import datetime

from windward.airflow_import import columns
from windward.airflow_import.airflow_db import Row
from windward.airflow_import.job import ImportJob
from windward.airflow_import.run_conversion import run_digest
from windward.airflow_import.schedules import RunIndex
from windward.model.assets import AssetSpec, expression_keys
from windward.model.ids import digest
from windward.model.records import UNMAPPED, AssetEvent, Delivery, DeliveryStatus, ImportedEvent
from windward.sdk.assets import normalize_uri
from windward.store import airflow_imports

#: The most queued events of one asset for one consumer. Airflow would give a consumer with no runs every event ever.
MAX_QUEUED = 1000


class EventImporter:
    """Imports asset events. They are only history, except for those that Airflow had queued for a consumer."""

    def __init__(self, job: ImportJob, index: RunIndex) -> None:
        self._job, self._step, self._index = job, job.step, index
        self._assets = {key: asset_spec(row) for key, row in job.source.assets().items()}
        self._queue = job.source.asset_queue()
        #: The events that may be queued, by asset and consumer, oldest first.
        self._waiting: dict[int, dict[str, deque[Row]]] = defaultdict(dict)
        for row in self._queue:
            self._waiting[row.asset_id][row.target_dag_id] = deque(maxlen=MAX_QUEUED)
        self._in_partitions: dict[int, list[str]] = defaultdict(list)
        for event, dag_id in job.source.events_in_open_partitions():
            self._in_partitions[event].append(dag_id)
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
                    step.changes.add(Delivery(event=event.id, dag_id=dag_id, keys=keys, fate=status, run=run))
                elif delivery and delivery.fate is not status:
                    step.changes.update(delivery, fate=status, run=run)
        step.flush()

    def _track_if_queued(self, row: Row, created_at: datetime, consumers: dict[str, str]) -> None:
        """Remember an event for each consumer that may still be waiting for it in Airflow."""
        self._queued += [(row, dag_id) for dag_id in self._in_partitions.get(row.id, ())]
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
                    step.changes.add(Delivery(event=event.id, dag_id=dag_id, keys=keys, fate=DeliveryStatus.PENDING))
                    job.report.count("queued events").new += 1
                else:
                    job.report.skip("queued events that no DAG here waits for")
        for delivery in airflow_imports.pending_deliveries(step.tx):
            if job.is_same_source and (delivery.event, delivery.dag_id) not in still_queued:
                step.changes.update(delivery, fate=DeliveryStatus.DROPPED, detail="Airflow took it out of its queue")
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
