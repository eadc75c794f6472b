"""What the audit log says of a command. It names what changed and how, and holds none of a user's data."""

from typing import Any

import msgspec

from windward.model.plans import Plan
from windward.protocol import commands
from windward.protocol.jobs import RunInfo
from windward.protocol.requests import SetVariable
from windward.scheduler.step import Step
from windward.store import audit

#: Values can be secret, and the rest is plumbing.
_LEFT_OUT = {
    "type",
    "value",
    "connection",
    "conf",
    "note",
    "extra",
    "params",
    "intervals",
    "expected",
    "expect",
    "launch",
    "while_loading",
    "secrets",
    "description",
    "keep_microseconds",
    "backdated",
    "covers_its_date",
    "latest_graph",
}


def record(step: Step, actor: str, command: Any, result: object) -> None:
    if isinstance(command, commands.SetMany):
        for change in command.changes:
            record(step, actor, change, None)
        return
    fields = _flat(msgspec.to_builtins(command, builtin_types=[bytes]))
    if isinstance(result, Plan):
        fields |= {"runs": len(result.runs), "task_count": result.task_count}
        fields["run_id"] = result.runs[0].run_id if len(result.runs) == 1 else None
    elif isinstance(result, RunInfo):
        fields["run_id"] = result.run_id
    elif isinstance(command, commands.CreateBackfill):
        fields["id"] = result
    dag_ids = fields.pop("dag_ids", None) or [fields.pop("dag_id", None)]
    where = {name: fields.pop(name, None) for name in ("run_id", "task_id")}
    detail = step.masker.mask(msgspec.json.encode({name: value for name, value in fields.items() if value}).decode())
    for dag_id in dag_ids:
        audit.record(step.tx, step.now, actor, _event(command), dag_id=dag_id, detail=detail, **where)


def _event(command: object) -> str:
    match command:
        case commands.SetPaused(paused=paused):
            return "pause" if paused else "unpause"
        case commands.SteerBackfill(action=action):
            return f"{action}_backfill"
        case (
            SetVariable(value=None)
            | commands.SetConnection(connection=None)
            | commands.SetPool(slots=None)
            | commands.SetXCom(value=None)
        ):
            return _in_words(command).replace("set_", "delete_")
    return _in_words(command)


def _in_words(command: object) -> str:
    name = type(command).__name__.replace("XCom", "Xcom")
    return "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in name)[1:]


def _flat(fields: dict[str, Any]) -> dict[str, Any]:
    nested = fields.pop("selection", None) or fields.pop("order", None) or {}
    return {name: value for name, value in (nested | fields).items() if name not in _LEFT_OUT}
