"""The order that a TriggerDagRunOperator would give, with the plain templates of a date filled in."""

import re
from datetime import datetime
from typing import Any

from windward.model.records import Run
from windward.protocol.commands import Trigger
from windward.sdk import dates
from windward.sdk.authoring import NOTSET
from windward.testing.simulation.effects import Start, is_templated
from windward.testing.simulation.notes import Kind, Notes

_PLAIN = re.compile(r"\{\{\s*(?:dag_run\.)?(\w+)\s*(\|\s*ds\s*)?\}\}")
_FIELDS = {
    **dict.fromkeys(("logical_date", "execution_date", "ts", "ds"), "logical_date"),
    "data_interval_start": "interval_start",
    "data_interval_end": "interval_end",
    "run_after": "run_after",
}


def order_of(start: Start, source: Run, notes: Notes) -> Trigger:
    """Its logical date is None where the operator would take the time, too."""

    def unknown(argument: str, instead: str) -> None:
        text = f"the {argument} that {source.dag_id}.{start.task.task_id} gives {start.dag_id}. {instead}"
        notes.add(source.dag_id, Kind.UNKNOWN, text)

    def moment(argument: str, given: Any) -> datetime | None:
        if given is NOTSET or not given:
            return None
        if not is_templated(given):
            literal: datetime = dates.plain(given)
            return literal
        if not (date := _filled_in(given, source)):
            unknown(argument, "The time of the trigger is shown.")
        return date

    if templated := is_templated(start.run_id):
        unknown("run id", "The usual one is shown.")
    return Trigger(
        dag_id=start.dag_id,
        run_id=str(start.run_id) if start.run_id and not templated else None,
        logical_date=moment("logical date", start.logical_date),
        run_after=moment("run_after", start.run_after),
        keep_microseconds=True,
        launch=start.task.task_id,
    )


def takes_the_time(start: Start, source: Run) -> bool:
    """Whether a run that was given no date gets that of the trigger, or stays without."""
    undated = start.logical_date is None and not source.dialect.rules.always_dated
    return not undated and not (start.run_after and start.logical_date in (NOTSET, None))


def _filled_in(template: object, source: Run) -> datetime | None:
    found = _PLAIN.fullmatch(template.strip()) if isinstance(template, str) else None
    if not found or found[1] not in _FIELDS or not (date := getattr(source, _FIELDS[found[1]])):
        return None
    filled: datetime = dates.plain(date.date().isoformat() if found[1] == "ds" or found[2] else date)
    return filled
