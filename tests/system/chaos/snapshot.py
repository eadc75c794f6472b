"""A snapshot of the database, read with plain SQL."""

import functools
import json
from collections import defaultdict, namedtuple

import msgspec

from windward.model.spec import DagSpec


def key_of(row):
    return row.run, row.task_id, row.map_index


def why(row):
    """Return the row's reason code, or None."""
    return _code_of(row.reason) if row.reason else None


@functools.lru_cache(1024)
def _code_of(reason):
    return json.loads(reason)["why"]


@functools.lru_cache(64)
def spec_of(dag):
    return msgspec.json.decode(dag.spec, type=DagSpec)


@functools.cache
def _row_type(columns):
    return namedtuple("Row", [column.split()[-1] for column in columns.split(",")])._make


class Snapshot:
    def __init__(self, connection):
        def rows(table, columns, where="1"):
            return map(_row_type(columns), connection.execute(f"SELECT {columns} FROM {table} WHERE {where}"))

        task = "run, task_id, map_index"
        self.dags = {row.dag_id: row for row in rows("dag", "dag_id, spec, graph, paused, problem, removed_at")}
        self.runs = {
            row.id: row
            for row in rows(
                "run", "id, dag_id, run_id, run_type, dialect, graph, logical_date, conf, backfill, state, reason"
            )
        }
        self.tasks = {
            row[:3]: row
            for row in rows("task_instance", f"{task}, state, reason, try_number, max_tries, ended_at, mutation")
        }
        self.attempts = {row[:4]: row for row in rows("attempt", f"{task}, try_number, state, ended_at, failure")}
        self.launches = {row.id: row for row in rows("launch", f"{task}, try_number, id")}
        self.waits = {row[:3]: row for row in rows("wait", f"{task}, keeps_place AS holds_slots, awaited, timed_out")}
        self.xcoms = list(rows("xcom", f"{task}, value"))
        self.leases = list(rows("lease", "id, holder, stop"))
        self.callbacks = list(rows("callback", "id"))
        self.pools = dict(rows("pool", "name, slots"))
        self.events = {row.id: row for row in rows("asset_event", "id, uri, extra")}
        self.deliveries = {row[:2]: row for row in rows("delivery", "event, dag_id, fate AS status, run")}
        self.backfills = {
            row.id: row for row in rows("backfill", "id, max_active_runs, paused, despite_pause, ended_at")
        }
        self.counters = list(rows("owner", "sequence, last_id"))
        self.bulk_commands = dict(rows("bulk_command", "id, done"))
        self.replies = dict(rows("inbox", "id, reply", "reply IS NOT NULL"))

    def __eq__(self, other):
        return all(value == getattr(other, name) for name, value in vars(self).items() if name != "instances")

    def paused_dag_ids(self):
        """Return the ids of the paused DAGs, without SubDAGs, which follow their parents."""
        return [name for name, dag in self.dags.items() if dag.paused and not spec_of(dag).parent]

    def run_on(self, dag_id, logical_date):
        return next(
            (run for run in self.runs.values() if (run.dag_id, run.logical_date) == (dag_id, logical_date)), None
        )

    def states(self):
        return {(key, run.state) for key, run in (*self.runs.items(), *self.tasks.items())}

    @functools.cached_property
    def instances(self):
        """The task instances by run and task id."""
        found = defaultdict(list)
        for task in self.tasks.values():
            found[task.run, task.task_id].append(task)
        return found
