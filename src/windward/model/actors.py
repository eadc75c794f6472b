"""Who has done something, as the audit log and a run's `triggered_by` name them."""

import re

from windward.model.states import RunType

#: Ends the name of someone who acts without a login. No username can have brackets.
COMMAND_LINE_SUFFIX = "(command line)"

_MEANS_BY_RUN_TYPE = {
    RunType.SCHEDULED: "timetable",
    RunType.BACKFILL: "backfill",
    RunType.ASSET_TRIGGERED: "asset",
    RunType.OPERATOR_TRIGGERED: "operator",
}


def means_of_trigger(run_type: RunType, actor: str | None) -> str | None:
    """Return how a run was triggered, by the names of Airflow's `triggered_by`."""
    if run_type in _MEANS_BY_RUN_TYPE:
        return _MEANS_BY_RUN_TYPE[run_type]
    if not actor:
        return None
    if actor.endswith(COMMAND_LINE_SUFFIX):
        return "cli"
    # In Airflow 2, a run that a task triggers is a manual one too.
    return "operator" if re.fullmatch(r"task \S+\.\S+", actor) else "rest_api"
