"""Writes each command to the audit log: what it changed and how, but none of the user's data."""

from collections.abc import Mapping
from typing import Any

import msgspec

from windward.protocol import commands
from windward.protocol.jobs import RunInfo
from windward.protocol.task_api import SetVariable
from windward.scheduler.step import Step
from windward.secrets.masking import Masker
from windward.store import auth

#: The only fields of a command that are recorded. The log is not encrypted, so add none that can hold a user's data.
_AUDITED_FIELDS = frozenset(
    {
        # What changed.
        *("dag_id", "dag_ids", "run_id", "run_ids", "task_id", "task_ids", "tasks", "map_index"),
        *("id", "key", "name", "conn_id", "uri", "partition_key"),
        # Which dates.
        *("logical_date", "run_after", "start", "end", "before", "past", "future"),
        # The choices made.
        *("upstream", "downstream", "only_failed", "only_running", "state", "action", "paused", "catch_up"),
        *("reprocess", "max_active_runs", "backwards", "slots", "include_deferred", "options", "user", "interval"),
    }
)
#: Fields that hold a struct, whose own fields are recorded in their place.
_NESTED_FIELDS = frozenset({"selection", "request"})


def record(step: Step, command: Any, result: object = None, more_fields: Mapping[str, Any] | None = None) -> None:
    """Write an entry for a command that `step.actor` has sent, one for each DAG that it names."""
    if not step.actor:
        return
    fields = {**_audited_fields(command), **(more_fields or {})}
    if isinstance(result, RunInfo):
        fields["run_id"] = result.run_id
    elif isinstance(command, commands.CreateBackfill):
        fields["id"] = result
    dag_ids = fields.pop("dag_ids", None) or [fields.pop("dag_id", None)]
    where = {name: fields.pop(name, None) for name in ("run_id", "task_id")}
    masker = Masker(command.secrets, parent=step.masker) if isinstance(command, commands.SetXCom) else step.masker
    detail = {name: masker.mask_strings(msgspec.to_builtins(value)) for name, value in fields.items()}
    event = _event_name(command)
    for dag_id in dag_ids:
        auth.add_audit_entry(step.unflushed_tx, step.now, step.actor, event, dag_id=dag_id, detail=detail, **where)
        step.add_work(statements=1)


def _audited_fields(command: msgspec.Struct) -> dict[str, Any]:
    """Return the fields to record. An option that is unset is left out, but a number is kept even if it is 0."""
    found = {}
    for name, value in msgspec.structs.asdict(command).items():
        if name in _NESTED_FIELDS:
            found.update(_audited_fields(value))
        elif name in _AUDITED_FIELDS and (value or type(value) is int):
            found[name] = value
    return found


def _event_name(command: msgspec.Struct) -> str:
    match command:
        case commands.SetPaused(paused=paused):
            return "pause" if paused else "unpause"
        case commands.UpdateBackfill(action=action):
            return f"{action}_backfill"
        case (
            SetVariable(value=None)
            | commands.SetConnection(connection=None)
            | commands.SetPool(slots=None)
            | commands.SetXCom(value=None)
        ):
            return _snake_case_tag(command).replace("set_", "delete_")
    return _snake_case_tag(command)


def _snake_case_tag(command: msgspec.Struct) -> str:
    """Return the command's wire tag in snake case. Unlike the class name, the tag never changes."""
    name = str(command.__struct_config__.tag).replace("XCom", "Xcom")
    return "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in name)[1:]
