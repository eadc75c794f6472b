"""Who may do what."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from enum import StrEnum

from msgspec import Struct


class Permission(StrEnum):
    """Each value finishes the sentence "You may not ..."."""

    READ = "see DAGs"
    TRIGGER = "trigger runs"
    EDIT = "change runs and tasks"
    DELETE_RUNS = "delete runs"
    DELETE = "delete DAGs"
    BROWSE = "see assets, pools and import errors"
    EMIT = "record asset events"
    OPERATE = "manage connections, Variables and pools"
    ADMINISTER = "manage users, or see the settings and the audit log"


#: What a DAG's `access_control` can give, by the name under which its spec stores each.
DAG_PERMISSIONS = {
    "read": Permission.READ,
    "trigger": Permission.TRIGGER,
    "edit": Permission.EDIT,
    "delete_runs": Permission.DELETE_RUNS,
    "delete": Permission.DELETE,
}
#: For each role that a DAG names, keys of OVER_DAGS.
AccessControl = Mapping[str, Sequence[str]]

ADMIN = "Admin"
_VIEWER = frozenset({Permission.READ, Permission.BROWSE})
_USER = _VIEWER | {*DAG_PERMISSIONS.values(), Permission.EMIT}
#: From the least to the most. Any other role has only what DAGs grant it.
ROLES = {"Viewer": _VIEWER, "User": _USER, "Op": _USER | {Permission.OPERATE}, ADMIN: frozenset(Permission)}


class User(Struct, frozen=True, kw_only=True):
    username: str
    roles: list[str]
    email: str = ""
    first_name: str = ""
    last_name: str = ""
    provisional: bool = False
    created_at: datetime
    last_login: datetime | None = None

    def may(self, right: Permission, grants: AccessControl | None = None) -> bool:
        """A DAG that has `grants` is closed to the roles that it does not name, other than Admin."""
        if not grants or ADMIN in self.roles or right not in DAG_PERMISSIONS.values():
            return any(right in ROLES.get(role, ()) for role in self.roles)
        return any(DAG_PERMISSIONS[name] is right for role in self.roles for name in grants.get(role, ()))


def lowest_role_with(right: Permission) -> str:
    return next(role for role, rights in ROLES.items() if right in rights)


class TokenKind(StrEnum):
    #: Made with `windward tokens create`, for a script.
    API = "api"
    #: Given for a password, to a client or a browser.
    LOGIN = "login"
    #: Good for one visit, which it turns into a login.
    LINK = "link"


class Token(Struct, frozen=True, kw_only=True):
    #: A hash of the secret, which is never stored.
    id: str
    username: str
    kind: TokenKind
    name: str
    created_at: datetime
    expires_at: datetime | None
