"""Users, roles, permissions and access tokens."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from enum import StrEnum

from msgspec import Struct


class Permission(StrEnum):
    """Something that a user can be allowed to do. The value completes the sentence "You may not ..."."""

    READ = "see DAGs"
    TRIGGER = "trigger runs"
    EDIT = "change runs and tasks"
    DELETE_RUNS = "delete runs"
    DELETE = "delete DAGs"
    BROWSE = "see assets, pools and import errors"
    EMIT = "record asset events"
    OPERATE = "manage connections, Variables and pools"
    ADMINISTER = "manage users, or see the settings and the audit log"


#: The permissions that a DAG's `access_control` can grant, by the name that its spec stores.
DAG_PERMISSIONS = {
    "read": Permission.READ,
    "trigger": Permission.TRIGGER,
    "edit": Permission.EDIT,
    "delete_runs": Permission.DELETE_RUNS,
    "delete": Permission.DELETE,
}
#: A DAG's `access_control`: for each role, the keys of DAG_PERMISSIONS that it is granted.
AccessControl = Mapping[str, Sequence[str]]

ADMIN = "Admin"
_VIEWER = frozenset({Permission.READ, Permission.BROWSE})
_USER = _VIEWER | {*DAG_PERMISSIONS.values(), Permission.EMIT}
#: The built-in roles, from least to most privileged. A custom role has only what DAGs grant it.
ROLES = {"Viewer": _VIEWER, "User": _USER, "Op": _USER | {Permission.OPERATE}, ADMIN: frozenset(Permission)}


class User(Struct, frozen=True, kw_only=True):
    """A user account."""

    username: str
    roles: list[str]
    email: str = ""
    first_name: str = ""
    last_name: str = ""
    #: True for the first admin until its generated password has been replaced.
    provisional: bool = False
    created_at: datetime
    last_login: datetime | None = None

    def may(self, permission: Permission, grants: AccessControl | None = None) -> bool:
        """Return whether the user has the permission, on a DAG with these `grants` if any are given.

        A DAG with `access_control` gives no permissions to the roles that it does not name, except Admin.
        """
        if not grants or ADMIN in self.roles or permission not in DAG_PERMISSIONS.values():
            return any(permission in ROLES.get(role, ()) for role in self.roles)
        return any(DAG_PERMISSIONS[name] is permission for role in self.roles for name in grants.get(role, ()))


def lowest_role_with(permission: Permission) -> str:
    """Return the least privileged built-in role that has the permission."""
    return next(role for role, permissions in ROLES.items() if permission in permissions)


class TokenKind(StrEnum):
    """How a token was issued."""

    #: Created with `windward tokens create`, for a script.
    API = "api"
    #: Issued to a client or a browser in exchange for a password.
    LOGIN = "login"
    #: Part of a one-time login link, and exchanged for a login token.
    LINK = "link"


class Token(Struct, frozen=True, kw_only=True):
    """A stored access token."""

    #: A hash of the token's secret. The secret itself is never stored.
    id: str
    username: str
    kind: TokenKind
    name: str
    created_at: datetime
    expires_at: datetime | None
