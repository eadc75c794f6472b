"""Export Variables and connections without their secrets, and import such connections.

A Variable that holds a secret is left out. In a connection, each field that holds one is replaced by the mask, and an
import takes the mask to mean the stored value.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from windward.model.connections import ConnectionSpec, parse_extra
from windward.model.errors import WindwardError
from windward.model.records import stored_secrets
from windward.protocol.commands import SetConnection
from windward.queries import etags
from windward.secrets.files import StoredVariable
from windward.secrets.masking import MASK, Masker, mask_url_passwords, secrets_of_connection, secrets_of_variable
from windward.store import variables_and_connections
from windward.store.db.database import Transaction

_TEXT_FIELDS = ("description", "host", "login", "schema")


@dataclass
class ConnectionImport:
    """What importing a file of connections would do."""

    changes: list[SetConnection] = field(default_factory=list)
    #: The ids of connections that exist, and are not replaced.
    kept: list[str] = field(default_factory=list)
    #: The connections with fields that are masked in the file and have no stored value, each as "id (fields)".
    incomplete: list[str] = field(default_factory=list)


def variables_without_secrets(
    tx: Transaction, masker: Masker, more_names: str
) -> tuple[dict[str, StoredVariable], list[str]]:
    """Return the Variables that hold no secret, and the keys of the others."""
    exported, left_out = {}, []
    descriptions = variables_and_connections.variable_descriptions(tx)
    for key, row in variables_and_connections.list_variables(tx).items():
        description = descriptions[key]
        if (
            row is None
            or row.secrets
            or stored_secrets(description)
            or any(secrets_of_variable(key, row.text, more_names))
            or any(masker.mask(text) != text for text in (row.text, description or ""))
        ):
            left_out.append(key)
        else:
            exported[key] = StoredVariable(row.text, description)
    return exported, left_out


def connections_without_secrets(
    tx: Transaction, masker: Masker, more_names: str
) -> tuple[list[ConnectionSpec], list[str]]:
    """Return the connections with their secrets masked, and what is left out, each as "id (fields)"."""
    exported, left_out = [], []
    for conn_id in variables_and_connections.connection_ids(tx):
        stored = _stored_connection(tx, conn_id)
        if stored is None:
            left_out.append(conn_id)
            continue
        masked = _mask_connection(stored, masker, more_names)
        exported.append(masked)
        if masked != stored:
            left_out.append(_describe_masked(masked))
    return exported, left_out


def plan_import(tx: Transaction, connections: Iterable[ConnectionSpec], *, overwrite: bool) -> ConnectionImport:
    """Return the commands that import some connections, with stored values in place of their masks."""
    plan, existing = ConnectionImport(), set(variables_and_connections.connection_ids(tx))
    for imported in sorted(connections, key=lambda connection: connection.conn_id):
        conn_id = imported.conn_id
        if conn_id in existing and not overwrite:
            plan.kept.append(conn_id)
            continue
        stored = _stored_connection(tx, conn_id)
        filled = _fill_masks(imported, stored) if stored else imported
        if _masked_fields(filled):
            plan.incomplete.append(_describe_masked(filled))
        etag = etags.connection_etag(tx, conn_id) if filled != imported else None
        plan.changes.append(SetConnection(conn_id, _without_masks(filled), None if overwrite else "new", etag))
    return plan


def _stored_connection(tx: Transaction, conn_id: str) -> ConnectionSpec | None:
    try:
        return variables_and_connections.get_connection(tx, conn_id)
    except WindwardError:  # Its encryption key is lost.
        return None


def _mask_connection(connection: ConnectionSpec, masker: Masker, more_names: str) -> ConnectionSpec:
    def is_secret(text: str) -> bool:
        return masker.mask(mask_url_passwords(text)) != text

    changes = {name: MASK for name in _TEXT_FIELDS if is_secret(getattr(connection, name) or "")}
    # The server's masker does not have a short or common secret, but the description may contain it.
    if any(secret in (connection.description or "") for secret in secrets_of_connection(connection, more_names)):
        changes["description"] = MASK
    if connection.password:
        changes["password"] = MASK
    extra = parse_extra(connection)
    if extra and not any(map(is_secret, extra)):
        secret_keys = [
            key
            for key, value in extra.items()
            if masker.mask_value(value, key, more_names) != value or is_secret(_as_text(value))
        ]
        if secret_keys:
            changes["extra"] = _as_text(extra | dict.fromkeys(secret_keys, MASK))
    elif (connection.extra or "").strip() not in ("", "{}"):  # Free text has no names that show which parts are secret.
        changes["extra"] = MASK
    return replace(connection, **changes)


def _masked_attributes(connection: ConnectionSpec) -> list[str]:
    return [name for name in (*_TEXT_FIELDS, "password", "extra") if getattr(connection, name) == MASK]


def _masked_fields(connection: ConnectionSpec) -> list[str]:
    """Return the names of a connection's masked attributes, and of the masked keys of its extra."""
    in_extra = [f"extra.{key}" for key, value in parse_extra(connection).items() if value == MASK]
    return _masked_attributes(connection) + in_extra


def _describe_masked(connection: ConnectionSpec) -> str:
    return f"{connection.conn_id} ({', '.join(_masked_fields(connection))})"


def _fill_masks(imported: ConnectionSpec, stored: ConnectionSpec) -> ConnectionSpec:
    """Return `imported` with the stored value, where there is one, in place of each mask."""
    changes = {name: getattr(stored, name) or MASK for name in _masked_attributes(imported)}
    extra, stored_extra = parse_extra(imported), parse_extra(stored)
    if MASK in extra.values():
        filled = {key: stored_extra.get(key, MASK) if value == MASK else value for key, value in extra.items()}
        changes["extra"] = stored.extra if _as_text(filled) == _as_text(stored_extra) else _as_text(filled)
    return replace(imported, **changes)


def _without_masks(connection: ConnectionSpec) -> ConnectionSpec:
    changes: dict[str, str | None] = dict.fromkeys(_masked_attributes(connection))
    extra = parse_extra(connection)
    if MASK in extra.values():
        changes["extra"] = _as_text({key: value for key, value in extra.items() if value != MASK})
    return replace(connection, **changes)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
