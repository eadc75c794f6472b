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

#: Of one asset for one consumer. With no run so far, Airflow would hand it every event that there ever was.
MAX_QUEUED = 1000


class EventImporter:
    def __init__(self, job: ImportJob, survey: RunIndex) -> None:
        self._job, self._step, self._survey = job, job.step, survey
        self._assets = {key: asset_spec(row) for key, row in job.source.assets().items()}
        self._queue = job.source.queue()
        #: By asset and consumer: the events that may be waiting, oldest first.
        self._waiting: dict[int, dict[str, deque[Row]]] = defaultdict(dict)
        for row in self._queue:
            self._waiting[row.asset_id][row.target_dag_id] = deque(maxlen=MAX_QUEUED)
        self._in_partitions: dict[int, list[str]] = defaultdict(list)
        for event, dag_id in job.source.in_open_partitions():
            self._in_partitions[event].append(dag_id)
        self._queued: list[tuple[Row, str]] = []

    def take_all(self) -> None:
        job, done, total = self._job, 0, self._job.source.count("asset_event")
        job.report.count("dataset events")
        for page in job.source.event_pages():
            self._take([row for row in page if row.asset_id in self._assets])
            job.on_progress("dataset events", done := done + len(page), total)
        self._deliver_the_queued()

    def _take(self, page: list[Row]) -> None:
        job, step = self._job, self._step
        uses: dict[int, dict[str, str]] = defaultdict(dict)
        for use in job.source.uses([row.id for row in page]):
            uses[use.event_id][use.dag_id] = run_digest(use.dag_id, use.run_id)
        started = airflow_imports.run_keys(step.tx, {name for each in uses.values() for name in each.values()})
        wanted = []
        for row in page:
            with job.reading(f"Dataset event {row.id}"):
                at = columns.timestamp(row.timestamp, "timestamp")
                self._line_up(row, at, uses[row.id])
                if not job.memo.since or at >= job.memo.since or any(map(started.get, uses[row.id].values())):
                    wanted.append(row)
                else:
                    job.report.skip("dataset events before --since")
        events, known = self._stored(wanted)
        job.report.count("dataset events").unchanged += known
        present = {
            (each.event, each.dag_id): each
            for each in airflow_imports.deliveries(step.tx, [e.id for e in events.values()])
        }
        for key, event in events.items():
            for dag_id, name in uses[key].items():
                if not (delivery := present.get((event.id, dag_id))) and name in started:
                    keys = self._keys(event, dag_id) or event.keys[:1]
                    step.changes.add(
                        Delivery(
                            event=event.id, dag_id=dag_id, keys=keys, fate=DeliveryStatus.TRIGGERED, run=started[name]
                        )
                    )
                elif delivery and delivery.fate is not DeliveryStatus.TRIGGERED:
                    step.changes.update(delivery, fate=DeliveryStatus.TRIGGERED, run=started.get(name))
        step.flush()

    def _line_up(self, row: Row, at: datetime, used_by: dict[str, str]) -> None:
        self._queued += [(row, dag_id) for dag_id in self._in_partitions.get(row.id, ())]
        for dag_id, waiting in self._waiting.get(row.asset_id, {}).items():
            last_run = self._survey.last_triggered.get(dag_id)
            if dag_id not in used_by and not (last_run and at <= last_run):
                waiting.append(row)

    def _stored(self, rows: list[Row]) -> tuple[dict[int, AssetEvent], int]:
        """By Airflow's id, less those that have been deleted here; and how many had been taken before."""
        job, step, events = self._job, self._step, {}
        names = {row.id: digest(repr((row.id, self._assets[row.asset_id].uri, str(row.timestamp)))) for row in rows}
        known = airflow_imports.event_ids(step.tx, list(names.values()))
        sources = airflow_imports.run_keys(step.tx, {run_digest(row.source_dag_id, row.source_run_id) for row in rows})
        aliases = defaultdict(list)
        for key, alias in job.source.aliases(list(names)):
            aliases[key].append(alias)
        for row in rows:
            with job.reading(f"Dataset event {row.id}"):
                event = self._event(row, sorted(aliases[row.id]), sources)
                if names[row.id] not in known:
                    event.id = step.state.counters.next_id()
                    step.changes.add(event)
                    step.changes.add(ImportedEvent(id=names[row.id], event=event.id))
                    job.report.count("dataset events").new += 1
                event.id = event.id or known[names[row.id]] or 0
                if event.id:
                    events[row.id] = event
        return events, len(known)

    def _event(self, row: Row, aliases: list[str], sources: dict[str, int]) -> AssetEvent:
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

    def _deliver_the_queued(self) -> None:
        job, step, still_queued = self._job, self._step, set()
        for entry in self._queue:
            if entry.asset_id in self._assets:
                rows = self._waiting[entry.asset_id][entry.target_dag_id] or [job.source.stand_in_for(entry)]
                self._queued += [(row, entry.target_dag_id) for row in rows]
        for row, dag_id in self._queued:
            for event in self._stored([row])[0].values():
                still_queued.add((event.id, dag_id))
                is_known = any(each.dag_id == dag_id for each in airflow_imports.deliveries(step.tx, [event.id]))
                if not is_known and (keys := self._keys(event, dag_id)):
                    step.changes.add(Delivery(event=event.id, dag_id=dag_id, keys=keys, fate=DeliveryStatus.PENDING))
                    job.report.count("queued events").new += 1
                elif not is_known:
                    job.report.skip("queued events that no DAG here waits for")
        for delivery in airflow_imports.pending_deliveries(step.tx) if job.is_same_source else ():
            if (delivery.event, delivery.dag_id) in still_queued:
                continue
            step.changes.update(delivery, fate=DeliveryStatus.DROPPED, detail="Airflow took it out of its queue")
            job.report.count("queued events").removed += 1

    def _keys(self, event: AssetEvent, dag_id: str) -> list[str]:
        dag = self._step.state.dags.get(dag_id)
        wanted = set(expression_keys(dag.spec.timing.assets)) if dag else set()
        return [key for key in event.keys if key in wanted]


def asset_spec(row: Row) -> AssetSpec:
    """Spelled as a DAG file's asset is here, which Airflow did differently from version to version."""
    with contextlib.suppress(ValueError):
        uri = normalize_uri(row.uri)
        return AssetSpec(uri, uri if row.name == row.uri and "@" in row.uri else row.name)
    return AssetSpec(row.uri, row.name)
