"""Queries for Variables and connections, which are stored encrypted."""

import contextlib
from collections.abc import Collection, Sequence

import msgspec
import sqlalchemy as sa

from windward.model.connections import ConnectionSpec
from windward.model.errors import WindwardError
from windward.protocol.task_api import VariableRow
from windward.secrets.masking import secrets_of_connection, secrets_of_variable
from windward.store.db.columns import among, cipher_of
from windward.store.db.database import Transaction
from windward.store.db.schema import connection, variable


def variable_keys(tx: Transaction) -> list[str]:
    """Return the keys of all Variables, sorted."""
    return list(tx.scalars(sa.select(variable.c.key).order_by(variable.c.key)))


def variable_descriptions(tx: Transaction) -> dict[str, str | None]:
    """Return the description of every Variable, by key."""
    found = tx.execute(sa.select(variable.c.key, variable.c.description).order_by(variable.c.key))
    return {row.key: row.description for row in found}


def variable_description(tx: Transaction, key: str) -> str | None:
    """Return a Variable's description, or None."""
    found: str | None = tx.scalar(sa.select(variable.c.description).where(variable.c.key == key))
    return found


def variable_row(tx: Transaction, key: str) -> VariableRow | None:
    """Return a Variable's text with the secrets that it held when it was stored, or None."""
    token = tx.scalar(sa.select(variable.c.value).where(variable.c.key == key))
    return None if token is None else _decrypt_variable(tx, key, token)


def list_variables(tx: Transaction, keys: Collection[str] | None = None) -> dict[str, VariableRow | None]:
    """Return these Variables, or all, by key. One whose encryption key is lost is None."""
    query = sa.select(variable.c.key, variable.c.value).order_by(variable.c.key)
    found: dict[str, VariableRow | None] = {}
    for key, token in tx.execute(query if keys is None else query.where(among(variable.c.key, keys))):
        try:
            found[key] = _decrypt_variable(tx, key, token)
        except WindwardError:
            found[key] = None
    return found


def get_variable(tx: Transaction, key: str) -> str | None:
    """Return a Variable's text, or None if there is no such Variable."""
    row = variable_row(tx, key)
    return row.text if row else None


def variable_secrets(tx: Transaction, key: str) -> list[str]:
    """Return the secrets that a Variable held when it was stored, or none if it cannot be read."""
    with contextlib.suppress(WindwardError):
        if row := variable_row(tx, key):
            return row.secrets
    return []


def set_variable(
    tx: Transaction, key: str, value: str | None, description: str | None, held: Sequence[str] = ()
) -> bool:
    """Set a Variable, or delete it if `value` is None. Return whether its value has changed.

    A `description` of None keeps the stored one. `held` are the known secrets in the value.
    """
    if value is None:
        return bool(tx.execute(variable.delete().where(variable.c.key == key)).rowcount)
    old, new = None, VariableRow(value, list(held))
    with contextlib.suppress(WindwardError):  # A value under a lost key can still be replaced.
        old = variable_row(tx, key)
    # An equal value keeps its ciphertext, and so its entity tag. Some DAG files set one at every parse.
    token = variable.c.value if old == new else cipher_of(tx).encrypt(msgspec.msgpack.encode(new))
    fields: dict[str, object] = {"value": token}
    if description is not None:
        fields["description"] = description
    if not tx.execute(variable.update().where(variable.c.key == key).values(fields)).rowcount:
        tx.execute(variable.insert().values(key=key, **fields))
    return old is None or old.text != value


def connection_ids(tx: Transaction) -> list[str]:
    """Return the ids of all connections, sorted."""
    return list(tx.scalars(sa.select(connection.c.conn_id).order_by(connection.c.conn_id)))


def get_connection(tx: Transaction, conn_id: str) -> ConnectionSpec | None:
    """Return a connection, or None if there is none with that id."""
    token = tx.scalar(sa.select(connection.c.value).where(connection.c.conn_id == conn_id))
    return None if token is None else _decrypt_connection(tx, conn_id, token)


def list_connections(tx: Transaction, conn_ids: Collection[str] | None = None) -> dict[str, ConnectionSpec]:
    """Return these connections, or all, by id. One whose key is lost has only that error, as its description."""
    query = sa.select(connection.c.conn_id, connection.c.value).order_by(connection.c.conn_id)
    found = {}
    for conn_id, token in tx.execute(query if conn_ids is None else query.where(among(connection.c.conn_id, conn_ids))):
        try:
            found[conn_id] = _decrypt_connection(tx, conn_id, token)
        except WindwardError as error:
            found[conn_id] = ConnectionSpec(conn_id=conn_id, description=str(error))
    return found


def set_connection(tx: Transaction, conn_id: str, spec: ConnectionSpec | None) -> None:
    """Set a connection, or delete it if `spec` is None."""
    with contextlib.suppress(WindwardError):
        if get_connection(tx, conn_id) == spec:
            return  # It keeps its ciphertext, and so its entity tag.
    token = spec and cipher_of(tx).encrypt(msgspec.json.encode(spec))
    tx.execute(connection.delete().where(connection.c.conn_id == conn_id))
    if token:
        tx.execute(connection.insert().values(conn_id=conn_id, value=token))


def copy_all(source: Transaction, target: Transaction) -> None:
    """Copy all readable Variables and connections into a store that has none, encrypted with that store's key."""
    for table in (variable, connection):
        for row in source.execute(sa.select(table)).mappings():
            with contextlib.suppress(WindwardError):
                token = cipher_of(target).encrypt(cipher_of(source).decrypt(row["value"], "It"))
                target.execute(table.insert().values({**row, "value": token}))


def secrets_by_source(tx: Transaction, more_names: str) -> dict[str, list[str]]:
    """Return the secrets of each Variable and connection, by source name. A value whose key is lost has none."""
    found = {}
    for key, row in list_variables(tx).items():
        if row:
            found[variable_source(key)] = secrets_of_variable(key, row.text, more_names)
    for conn_id, spec in list_connections(tx).items():
        found[connection_source(conn_id)] = secrets_of_connection(spec, more_names)
    return found


def variable_source(key: str) -> str:
    """Return the source name under which a `SharedMasker` keeps the secrets of a Variable."""
    return f"variable {key}"


def connection_source(conn_id: str) -> str:
    """Return the source name under which a `SharedMasker` keeps the secrets of a connection."""
    return f"connection {conn_id}"


def _decrypt_variable(tx: Transaction, key: str, token: bytes) -> VariableRow:
    return msgspec.msgpack.decode(cipher_of(tx).decrypt(token, f"Variable {key!r}"), type=VariableRow)


def _decrypt_connection(tx: Transaction, conn_id: str, token: bytes) -> ConnectionSpec:
    return msgspec.json.decode(cipher_of(tx).decrypt(token, f"Connection {conn_id!r}"), type=ConnectionSpec)
