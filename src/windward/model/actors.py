"""The names of actors: the users, commands and tasks in the audit log and in a run's `triggered_by`."""

import re

from windward.model.states import RunType

#: Ends the name of someone who acts without a login. No username can have brackets.
COMMAND_LINE_SUFFIX = "(command line)"

_SOURCE_BY_RUN_TYPE = {
    RunType.SCHEDULED: "timetable",
    RunType.BACKFILL: "backfill",
    RunType.ASSET_TRIGGERED: "asset",
    RunType.OPERATOR_TRIGGERED: "operator",
}


def trigger_source(run_type: RunType, actor: str | None) -> str | None:
    """Return what triggered a run, as a value of Airflow's `triggered_by`, such as "cli" or "timetable"."""
    if run_type in _SOURCE_BY_RUN_TYPE:
        return _SOURCE_BY_RUN_TYPE[run_type]
    if not actor:
        return None
    if actor.endswith(COMMAND_LINE_SUFFIX):
        return "cli"
    # In Airflow 2, a run that a task triggers is a manual one too.
    return "operator" if re.fullmatch(r"task \S+\.\S+", actor) else "rest_api"
