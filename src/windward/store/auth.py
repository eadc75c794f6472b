"""Queries for users, roles, tokens and the audit log."""

from collections.abc import Mapping
from datetime import datetime

import msgspec
import sqlalchemy as sa
from msgspec.structs import asdict

from windward.model.access import Token, TokenKind, User
from windward.model.ids import MAX_ID_LENGTH
from windward.store.db.database import Transaction
from windward.store.db.schema import account, audit, role, token

_USERS = sa.select(*(account.c[name] for name in User.__struct_fields__))

MAX_AUDIT_DETAIL = 4096


def list_users(tx: Transaction) -> list[User]:
    """Return all users, sorted by username."""
    return [User(**row) for row in tx.execute(_USERS.order_by(account.c.username)).mappings()]


def get_user(tx: Transaction, username: str) -> User | None:
    """Return a user, or None if there is none with that name."""
    row = tx.execute(_USERS.where(account.c.username == username)).mappings().first()
    return User(**row) if row else None


def password_hash(tx: Transaction, username: str) -> str | None:
    """Return a user's password hash, or None if there is no such user."""
    found: str | None = tx.scalar(sa.select(account.c.password_hash).where(account.c.username == username))
    return found


def add_user(tx: Transaction, new: User, hashed: str) -> None:
    """Add a user with a password hash."""
    tx.execute(account.insert().values(password_hash=hashed, **asdict(new)))


def update_user(tx: Transaction, username: str, **fields: object) -> None:
    """Set these columns of a user."""
    tx.execute(account.update().where(account.c.username == username).values(fields))


def delete_user(tx: Transaction, username: str) -> None:
    """Delete a user and all of the user's tokens."""
    tx.execute(account.delete().where(account.c.username == username))


def custom_roles(tx: Transaction) -> list[str]:
    """Return the names of the roles that are not built in."""
    return list(tx.scalars(sa.select(role.c.name).order_by(role.c.name)))


def add_role(tx: Transaction, name: str) -> None:
    """Add a custom role."""
    tx.execute(role.insert().values(name=name))


def delete_role(tx: Transaction, name: str) -> None:
    """Delete a custom role."""
    tx.execute(role.delete().where(role.c.name == name))


def add_token(tx: Transaction, new: Token) -> None:
    """Add a token, and delete all that have expired."""
    tx.execute(token.delete().where(token.c.expires_at <= new.created_at))
    tx.execute(token.insert().values(asdict(new)))


def list_tokens(tx: Transaction, now: datetime, username: str | None = None) -> list[Token]:
    """Return the valid tokens of one user or of all, oldest first."""
    query = sa.select(token).where(_valid_at(now)).order_by(token.c.created_at, token.c.id)
    if username is not None:
        query = query.where(token.c.username == username)
    return [Token(**row) for row in tx.execute(query).mappings()]


def token_user(tx: Transaction, token_id: str, kinds: list[TokenKind], now: datetime) -> User | None:
    """Return the user of a token, or None unless the token is valid and of one of these kinds."""
    query = _USERS.join_from(account, token).where(token.c.id == token_id, token.c.kind.in_(kinds), _valid_at(now))
    row = tx.execute(query).mappings().first()
    return User(**row) if row else None


def delete_token(tx: Transaction, token_id: str) -> None:
    """Delete a token."""
    tx.execute(token.delete().where(token.c.id == token_id))


def delete_tokens_of(tx: Transaction, username: str, keep_id: str = "") -> None:
    """Delete all of a user's tokens except `keep_id`."""
    tx.execute(token.delete().where(token.c.username == username, token.c.id != keep_id))


def add_audit_entry(
    tx: Transaction,
    at: datetime,
    actor: str,
    event: str,
    *,
    dag_id: str | None = None,
    run_id: str | None = None,
    task_id: str | None = None,
    detail: Mapping[str, object] = {},
) -> None:
    """Add an audit log entry, which commits with its change. `detail` is not encrypted and must hold no secret."""
    names = {"actor": actor, "dag_id": dag_id, "run_id": run_id, "task_id": task_id}
    truncated = {column: name and name[:MAX_ID_LENGTH] for column, name in names.items()}
    tx.execute(audit.insert().values(at=at, event=event, detail=_encode_detail(detail), **truncated))


def _valid_at(now: datetime) -> sa.ColumnElement[bool]:
    return token.c.expires_at.is_(None) | (token.c.expires_at > now)


def _encode_detail(detail: Mapping[str, object]) -> str:
    """Return the detail as JSON. If it is too long, drop the longest values, which keeps the name of what changed."""
    fields = dict(detail)
    longest_last = sorted(fields, key=lambda name: len(msgspec.json.encode(fields[name])))
    while len(text := msgspec.json.encode(fields).decode()) > MAX_AUDIT_DETAIL:
        del fields[longest_last.pop()]
        fields["too_long_to_keep"] = True
    return text
