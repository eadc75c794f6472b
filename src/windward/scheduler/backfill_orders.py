"""Turns a wish for a backfill into an order. Finding its dates would hold up the scheduler, so the sender does it."""

import json
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any

from windward.engine import planning, selecting
from windward.model.errors import WindwardError
from windward.model.phrases import Phrase
from windward.model.records import Dag
from windward.model.schedules import Interval
from windward.protocol.commands import BackfillOrder
from windward.scheduler.reading import graphs, plans
from windward.settings import Settings
from windward.store.database import Store


def backfill(
    store: Store,
    settings: Settings,
    dag: Dag,
    *,
    start: datetime,
    end: datetime,
    task_ids: Collection[str],
    conf: dict[str, Any] | None,
    with_upstream: bool = True,
    **more: Any,
) -> BackfillOrder:
    """Return the order. With no `conf`, runs that exist keep their own. `more` are further fields of the order."""

    def ask_timetable(dag: Dag, start: datetime, end: datetime) -> list[Interval]:
        from windward.scheduler import offline  # Slow to import, and few DAGs have a timetable of their own.

        return offline.ask_timetable(store, settings, dag, start, end)

    if not (intervals := plans.backfill_intervals(dag, start, end, datetime.now(UTC), ask_timetable)):
        raise WindwardError(
            Phrase(
                "DAG {dag_id!r} has no logical date in that range that is due yet. Widen the range.", dag_id=dag.dag_id
            )
        )
    with store.read() as tx:
        graph = graphs.named(tx, dag.graph)
    planning.check_has_tasks(dag, graph, task_ids)
    wanted = {*task_ids, *(graph.upstream_of(task_ids) if with_upstream else ())}
    return BackfillOrder(
        dag_id=dag.dag_id,
        start=start,
        end=end,
        intervals=intervals,
        task_ids=sorted(wanted | selecting.setups_and_teardowns(wanted, graph)),
        conf=json.dumps(conf or {}).encode(),
        replaces_conf=conf is not None,
        **more,
    )
