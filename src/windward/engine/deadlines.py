"""A run's own clocks: its timeout, its deadlines and its tasks' SLAs. They go off while it is still late."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from windward.engine.state import Effects
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import Run
from windward.model.spec import DeadlineSpec
from windward.model.states import CallbackEvent, RunState, RunType

if TYPE_CHECKING:
    from windward.engine.run import ActiveRun


def times_of(alerts: Iterable[DeadlineSpec], run: Run, durations: Sequence[timedelta]) -> dict[str, datetime]:
    """`durations` are those of the DAG's latest runs, newest first."""

    def start(alert: DeadlineSpec) -> datetime | None:
        if alert.since == "average_end":
            recent = durations[: alert.runs[1]]
            return (
                run.queued_at + sum(recent, timedelta()) / len(recent) if len(recent) >= max(alert.runs[0], 1) else None
            )
        if alert.since == "told" or (alert.task_ids and run.run_type is not RunType.SCHEDULED):
            return None
        return alert.moment or getattr(run, alert.since)

    return {alert.name: since + alert.after for alert in alerts if (since := start(alert))}


def set_alarm(turn: Effects, run: ActiveRun) -> None:
    if when := min(filter(None, (_timeout_at(run), *run.record.alerts.values())), default=None):
        turn.alarms.append((when, run))


def expect(turn: Effects, run: ActiveRun, times: Mapping[str, datetime]) -> None:
    turn.changes.update(run.record, alerts={**run.record.alerts, **times})
    set_alarm(turn, run)


def ring(turn: Effects, run: ActiveRun) -> None:
    pending = run.record.alerts
    for alert in run.graph.spec.alerts:
        if alert.name in pending and pending[alert.name] <= turn.now:
            _raise(turn, run, alert)
    turn.changes.update(run.record, alerts={name: when for name, when in pending.items() if when > turn.now})
    if (timeout_at := _timeout_at(run)) and timeout_at <= turn.now:
        run.give_up(turn, Reason(ReasonCode.RUN_TIMEOUT, detail=str(run.graph.spec.run_timeout)))
    else:
        set_alarm(turn, run)


def _raise(turn: Effects, run: ActiveRun, alert: DeadlineSpec) -> None:
    if not alert.task_ids:
        turn.owe(CallbackEvent.DEADLINE, run, None, late=[alert.name])
    families = filter(None, map(run.families.get, alert.task_ids))
    if late := [family for family in families if family.own.pending or family.own.bad]:
        first = next(iter(late[0].members.values()))
        turn.owe(CallbackEvent.SLA_MISS, run, first, late=[family.spec.task_id for family in late])


def _timeout_at(run: ActiveRun) -> datetime | None:
    timeout, record = run.graph.spec.run_timeout, run.record
    return record.started_at + timeout if timeout and record.started_at and record.state is RunState.RUNNING else None
