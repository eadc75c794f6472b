"""A DAG that is scheduled on datasets: the events that wait for it, and the runs that they add up to."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from windward.engine import partitions
from windward.model.assets import Condition, is_met, keys_of
from windward.model.partitions import KeyedEvent
from windward.model.records import Partition, Share
from windward.runner.partitions import needs, place
from windward.sdk.dag import DAG
from windward.sdk.partitions.timetables import PartitionedAssetTimetable
from windward.testing.simulation.notes import Kind, Notes
from windward.testing.simulation.runs import Cause


class Due(NamedTuple):
    causes: tuple[Cause, ...]
    partition_key: str | None = None
    partition_date: datetime | None = None


class Consumer:
    def __init__(self, dag: DAG, condition: Condition, notes: Notes) -> None:
        self._dag_id, self._condition, self._notes = dag.dag_id, condition, notes
        self._causes: list[Cause] = []
        self._updated: set[str] = set()

    def deliver(self, cause: Cause, keys: list[str]) -> None:
        if cause.by.run.partition_key:
            self._refuse(cause, "it has a partition key, and the DAG takes none")
            return
        self._causes.append(cause)
        self._updated.update(keys)

    def take_due(self) -> Iterator[Due]:
        if is_met(self._condition, self._updated):
            causes, self._causes, self._updated = self._causes, [], set()
            yield Due(tuple(causes))

    def lacks(self) -> str | None:
        """What the events that are still waiting need to become a run."""
        missing = (key.partition(":")[2] for key in keys_of(self._condition) if key not in self._updated)
        return f"an update of {', '.join(missing)}" if self._causes else None

    def _refuse(self, cause: Cause, why: str) -> None:
        source = f"{cause.by.run.dag_id}.{cause.task_id}"
        self._notes.add(self._dag_id, Kind.NO_RUN, f"{self._dag_id} ignores {source}'s update of {cause.uri}: {why}.")


class PartitionConsumer(Consumer):
    def __init__(self, dag: DAG, condition: Condition, notes: Notes) -> None:
        super().__init__(dag, condition, notes)
        timetable = dag.timetable
        assert isinstance(timetable, PartitionedAssetTimetable)
        self._mappers = timetable.mappers()
        self._open: dict[str, Partition] = {}
        self._shares: defaultdict[str, list[tuple[Share, Cause]]] = defaultdict(list)
        self._touched: dict[str, None] = {}

    def deliver(self, cause: Cause, keys: list[str]) -> None:
        if not (key := cause.by.run.partition_key):
            self._refuse(cause, "it has no partition key, unless the task adds one as it runs")
            return
        [placed] = place([KeyedEvent(0, keys, key, cause.by.run.partition_date)], self._mappers)
        if placed.error:
            self._refuse(cause, f"its mapper refuses the key ({placed.error.partition(':')[0]})")
        if any(each.partition not in self._open for each in placed.targets):
            for name, wanted in needs([placed], self._mappers).items():
                self._open.setdefault(name, Partition(id=0, dag_id=self._dag_id, key=name, needs=wanted))
        for each in placed.targets:
            share = Share(partition=0, event=0, assets=[each.asset], key=key, date=each.date, carried=each.carried)
            self._shares[each.partition].append((share, cause))
            self._touched[each.partition] = None

    def take_due(self) -> Iterator[Due]:
        touched, self._touched = self._touched, {}
        for key in touched:
            shares = [share for share, _ in self._shares[key]]
            if partitions.is_complete(self._open[key], shares, self._condition):
                del self._open[key]
                yield Due(
                    tuple(dict.fromkeys(cause for _, cause in self._shares.pop(key))), key, partitions.date_of(shares)
                )

    def lacks(self) -> str | None:
        some = ", ".join(list(self._open)[:3]) + " and others" * (len(self._open) > 3)
        return f"the rest of partition {some}" if self._open else None


def consumer_of(dag: DAG, condition: Condition, notes: Notes) -> Consumer:
    kind = PartitionConsumer if isinstance(dag.timetable, PartitionedAssetTimetable) else Consumer
    return kind(dag, condition, notes)
