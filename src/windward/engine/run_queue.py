"""Starts a DAG's queued runs, oldest first, with work that does not grow with the number of runs that wait."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from datetime import datetime

from windward.engine.run import preempt_run, start_run
from windward.engine.run_creation import backfill_of, blocking_reason, has_custom_timetable
from windward.engine.state import ActiveRun, Effects
from windward.engine.timers import Timers
from windward.engine.trigger_rules import only_waits_for_other_runs
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import Backfill, Dag, Run
from windward.model.states import RunState

#: A run's date and id. Runs start in this order.
_Order = tuple[datetime, int]

_AT_LIMIT = (ReasonCode.MAX_ACTIVE_RUNS, ReasonCode.BACKFILL_FULL)


class RunQueue(MutableMapping[int, ActiveRun]):
    """The queued and running runs of one DAG, by id. Store a run again after a change that may let it start.

    A queued run is checked when it is stored, and then only when what it waits for may have changed.
    """

    def __init__(self) -> None:
        #: Running runs that keep an earlier run queued. They can be preempted once they only wait for other runs.
        self.blockers: list[ActiveRun] = []
        self._runs: dict[int, ActiveRun] = {}
        self._for_timetable: dict[int, Run] = {}
        #: The runs that have been stored since the last call of `start`, and so are in none of the lists below.
        self._new: dict[int, None] = {}
        #: Sorted lists. Each backfill has its own `max_active_runs`, and so do the runs that are in no backfill.
        self._to_check: list[_Order] = []
        self._running: dict[Backfill | None, list[_Order]] = defaultdict(list)
        self._at_limit: dict[Backfill | None, list[_Order]] = defaultdict(list)
        self._listed_in: dict[int, tuple[list[_Order], _Order]] = {}
        self._not_due: Timers[int] = Timers()
        self._conditions: object = None

    def __getitem__(self, key: int) -> ActiveRun:
        return self._runs[key]

    def __iter__(self) -> Iterator[int]:
        return iter(self._runs)

    def __len__(self) -> int:
        return len(self._runs)

    def __setitem__(self, key: int, run: ActiveRun) -> None:
        self._unlist(key)
        self._runs[key], self._new[key] = run, None
        if _needs_timetable(run.record):
            self._for_timetable[key] = run.record
        else:
            self._for_timetable.pop(key, None)

    def __delitem__(self, key: int) -> None:
        del self._runs[key]
        self._unlist(key)
        self._new.pop(key, None)
        self._for_timetable.pop(key, None)

    @property
    def next_due(self) -> datetime | None:
        """When the first run with a future date is due."""
        return self._not_due.earliest()

    def waiting_for_timetable(self) -> list[Run]:
        """Return the queued runs that lack a data interval or a partition date."""
        return [run for run in self._for_timetable.values() if run.state is RunState.QUEUED]

    def start(
        self,
        effects: Effects,
        dag: Dag,
        backfills: Mapping[int, Backfill],
        now: datetime,
        must_pause: Callable[[], bool] = lambda: False,
    ) -> bool:
        """Start the runs that may start at `now`, and give the others a reason. `backfills` are the DAG's own.

        Return False if `must_pause`, which is asked after each change, stopped it first. The next call continues.
        """
        self._collect_runs_to_check(dag, backfills, now)
        self.blockers = []
        full: set[Backfill | None] = set()
        while self._to_check:
            run = self._runs[self._to_check[0][1]]
            backfill = backfill_of(run.record, backfills)
            self._unlist(run.record.id)
            reason = blocking_reason(run.record, dag, backfill, len(self._running[backfill]), now)
            if reason and reason.code in _AT_LIMIT and backfill not in full:
                if self._preempt_later_runs(effects, run, self._running[backfill], reason):
                    reason = None
                else:
                    full.add(backfill)
            is_change = not reason or reason != run.record.reason
            if not reason:
                start_run(effects, run)
                self._list(run, self._running[backfill])
            else:
                effects.changes.update(run.record, reason=reason)
                if reason.code in _AT_LIMIT:
                    self._list(run, self._at_limit[backfill])
                elif reason.until:
                    self._not_due.set(run.record.id, reason.until)
            if backfill not in full:
                self._check_first_at_limit(backfill)
            if is_change and self._to_check and must_pause():
                return False
        return True

    def _collect_runs_to_check(self, dag: Dag, backfills: Mapping[int, Backfill], now: datetime) -> None:
        of_backfills = [(other.id, other.max_active_runs, other.despite_pause) for other in backfills.values()]
        conditions = dag.paused, dag.problem, dag.spec.max_active_runs, has_custom_timetable(dag), of_backfills
        if conditions != self._conditions:
            self._conditions, self._new, self._not_due = conditions, dict.fromkeys(self._runs), Timers()
            for collection in (self._to_check, self._running, self._at_limit, self._listed_in):
                collection.clear()
        new, self._new = self._new, {}
        for key in (*new, *self._not_due.pop_due(now)):
            run = self._runs[key]
            if run.record.state is RunState.RUNNING:
                self._list(run, self._running[backfill_of(run.record, backfills)])
            elif run.record.state is RunState.QUEUED:
                self._list(run, self._to_check)
        for backfill in self._at_limit:
            self._check_first_at_limit(backfill)

    def _check_first_at_limit(self, backfill: Backfill | None) -> None:
        if waiting := self._at_limit.get(backfill):
            self._list(self._runs[waiting[0][1]], self._to_check)

    def _preempt_later_runs(self, effects: Effects, run: ActiveRun, running: list[_Order], at_limit: Reason) -> bool:
        """Queue later runs that only wait for other runs, if that lets `run` start, and return whether it does.

        Otherwise a cleared run could wait for ever for a place that is held by a run which depends on it. If there are
        too few such runs, the later runs that are still working are added to `blockers`.
        """
        assert at_limit.limit is not None
        later = [self._runs[key] for _, key in running[bisect.bisect(running, _order_of(run)) :]]
        waiting = [other for other in later if only_waits_for_other_runs(other)]
        needed = len(running) - at_limit.limit + 1
        if len(waiting) < needed:
            self.blockers += [other for other in later if other not in waiting]
            return False
        for other in waiting[-needed:]:
            preempt_run(effects, other, at_limit)
            self._list(other, self._to_check)  # It is now the one that later runs may keep queued.
        return True

    def _list(self, run: ActiveRun, orders: list[_Order]) -> None:
        """Move a run to one of the sorted lists."""
        self._unlist(run.record.id)
        order = _order_of(run)
        bisect.insort(orders, order)
        self._listed_in[run.record.id] = orders, order

    def _unlist(self, key: int) -> None:
        self._not_due.cancel(key)
        if listed := self._listed_in.pop(key, None):
            orders, order = listed
            del orders[bisect.bisect_left(orders, order)]


def _order_of(run: ActiveRun) -> _Order:
    return run.record.logical_date or run.record.run_after, run.record.id


def _needs_timetable(run: Run) -> bool:
    return run.partition_date_pending or bool(run.logical_date and not run.interval_start)
