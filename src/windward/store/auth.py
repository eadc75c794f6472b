"""Users, their roles and their tokens."""

from datetime import datetime

import sqlalchemy as sa
from msgspec.structs import asdict

from windward.model.access import Token, TokenKind, User
from windward.store.database import Transaction
from windward.store.schema import account, role, token

_USERS = sa.select(*(account.c[name] for name in User.__struct_fields__))


def users(tx: Transaction) -> list[User]:
    return [User(**row) for row in tx.execute(_USERS.order_by(account.c.username)).mappings()]


def user(tx: Transaction, username: str) -> User | None:
    row = tx.execute(_USERS.where(account.c.username == username)).mappings().first()
    return User(**row) if row else None


def password_hash(tx: Transaction, username: str) -> str | None:
    found: str | None = tx.scalar(sa.select(account.c.password_hash).where(account.c.username == username))
    return found


def add_user(tx: Transaction, new: User, hashed: str) -> None:
    tx.execute(account.insert().values(password_hash=hashed, **asdict(new)))


def change_user(tx: Transaction, username: str, **fields: object) -> None:
    tx.execute(account.update().where(account.c.username == username).values(fields))


def delete_user(tx: Transaction, username: str) -> None:
    tx.execute(account.delete().where(account.c.username == username))


def own_roles(tx: Transaction) -> list[str]:
    return list(tx.scalars(sa.select(role.c.name).order_by(role.c.name)))


def add_role(tx: Transaction, name: str) -> None:
    tx.execute(role.insert().values(name=name))


def delete_role(tx: Transaction, name: str) -> None:
    tx.execute(role.delete().where(role.c.name == name))


def add_token(tx: Transaction, new: Token) -> None:
    tx.execute(token.delete().where(token.c.expires_at <= new.created_at))
    tx.execute(token.insert().values(asdict(new)))


def tokens(tx: Transaction, now: datetime, username: str | None = None) -> list[Token]:
    query = sa.select(token).where(_valid_at(now)).order_by(token.c.created_at, token.c.id)
    query = query if username is None else query.where(token.c.username == username)
    return [Token(**row) for row in tx.execute(query).mappings()]


def holder(tx: Transaction, token_id: str, kinds: list[TokenKind], now: datetime) -> User | None:
    query = _USERS.join_from(account, token).where(token.c.id == token_id, token.c.kind.in_(kinds), _valid_at(now))
    row = tx.execute(query).mappings().first()
    return User(**row) if row else None


def delete_token(tx: Transaction, token_id: str) -> None:
    tx.execute(token.delete().where(token.c.id == token_id))


def delete_tokens_of(tx: Transaction, username: str, keep_id: str = "") -> None:
    tx.execute(token.delete().where(token.c.username == username, token.c.id != keep_id))


def _valid_at(now: datetime) -> sa.ColumnElement[bool]:
    return token.c.expires_at.is_(None) | (token.c.expires_at > now)
