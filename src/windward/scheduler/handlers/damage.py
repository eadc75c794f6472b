"""Handles `db repair` while a server schedules."""

from windward.protocol.commands import RepairRows
from windward.scheduler.step import Step
from windward.store import salvage, schema


def repair_rows(step: Step, command: RepairRows) -> int:
    """Set the damaged values aside, and return their number."""
    places = [(schema.metadata.tables[table].c[column], key) for table, column, key in command.places]
    count = salvage.set_aside(step.flushed(), places)
    step.start_afresh = True  # Runs that are in memory may have been failed in the database.
    return count
