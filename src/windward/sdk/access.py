"""A DAG's `access_control`, in each of the ways that Airflow lets it be written."""

from collections.abc import Iterable, Mapping
from typing import Any

from windward.model.errors import suggestion

ACTION_CAN_CREATE = "can_create"
ACTION_CAN_READ = "can_read"
ACTION_CAN_EDIT = "can_edit"
ACTION_CAN_DELETE = "can_delete"
ACTION_CAN_ACCESS_MENU = "menu_access"
DEPRECATED_ACTION_CAN_DAG_READ = "can_dag_read"
DEPRECATED_ACTION_CAN_DAG_EDIT = "can_dag_edit"
DAG_ACTIONS = {ACTION_CAN_READ, ACTION_CAN_EDIT, ACTION_CAN_DELETE}
RESOURCE_DAG = "DAGs"
RESOURCE_DAG_RUN = "DAG Runs"

#: Nobody can act on what they cannot see, so each action includes reading.
_MEANINGS: dict[str, dict[str, tuple[str, ...]]] = {
    RESOURCE_DAG: {
        ACTION_CAN_READ: ("read",),
        ACTION_CAN_EDIT: ("read", "trigger", "edit"),
        ACTION_CAN_DELETE: ("read", "delete_runs", "delete"),
        DEPRECATED_ACTION_CAN_DAG_READ: ("read",),
        DEPRECATED_ACTION_CAN_DAG_EDIT: ("read", "trigger", "edit"),
    },
    RESOURCE_DAG_RUN: {
        ACTION_CAN_READ: ("read",),
        ACTION_CAN_ACCESS_MENU: ("read",),
        ACTION_CAN_CREATE: ("read", "trigger"),
        ACTION_CAN_DELETE: ("read", "delete_runs"),
    },
}


def grants_of(access_control: Any) -> dict[str, tuple[str, ...]]:
    if not isinstance(access_control, Mapping):
        raise ValueError("access_control must be a dict from role to actions, such as {'team': {'can_read'}}.")
    return {str(role): tuple(sorted(_rights(role, given))) for role, given in access_control.items()}


def _rights(role: str, given: Any) -> set[str]:
    rights: set[str] = set()
    for resource, actions in (given if isinstance(given, Mapping) else {RESOURCE_DAG: given}).items():
        meanings = _MEANINGS[_known(resource, _MEANINGS, role)]
        for action in [actions] if isinstance(actions, str) else actions:
            rights.update(meanings[_known(action, meanings, role)])
    return rights


def _known(name: str, known: Iterable[str], role: str) -> str:
    if name not in known:
        fix = suggestion(str(name), known, f"Use one of: {', '.join(known)}.")
        raise ValueError(f"access_control gives role {role!r} the unknown {name!r}. {fix}")
    return name
