"""Mask the secrets in users' values, and restore them when a masked value is edited and sent back.

The web server masks the secrets that it knows in every response. The functions here also handle what it cannot know:
secrets that belong to one value, values under sensitive names, and the passwords of URLs.
"""

import base64
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

from msgspec.structs import replace

from windward.model.connections import ConnectionSpec, parse_extra
from windward.model.errors import WindwardError
from windward.model.i18n import Phrase
from windward.model.params import ParamSpec
from windward.model.records import TaskKey, stored_secrets
from windward.protocol import values
from windward.protocol.reports import Rendering
from windward.protocol.task_api import VariableRow, XComRow
from windward.queries.formatting import json_safe
from windward.queries.listings import XComEntry
from windward.queries.lookups import unknown_name_error
from windward.queries.reader import Reader
from windward.secrets import masking
from windward.secrets.masking import MASK, Masker, mask_url_passwords, secrets_of_connection, secrets_of_variable
from windward.store import variables_and_connections, xcoms
from windward.store.db.columns import cipher_of

STILL_MASKED = Phrase("A part that was changed still has *** in it, which would replace a secret. Write it in full.")
AMBIGUOUS = Phrase(
    "It is not clear which secret each *** stands for. Write those secrets in full, or save one change at a time."
)

#: The keys that lead to a plain value inside an entry, and that value.
Field = tuple[tuple[str, ...], Any]


def mask_value(reader: Reader, value: Any, name: str = "", secrets: Iterable[str] = ()) -> Any:
    """Return a value as plain JSON, masking known secrets and whatever has a sensitive name, however short.

    `secrets` are those of this value alone, which the server's masker does not know.
    """
    masker = Masker([*secrets, *map(json_safe, stored_secrets(value))], parent=reader.masker)
    return masker.mask_value(json_safe(value), name, reader.settings.core.sensitive_var_conn_names)


def mask_params(reader: Reader, params: Mapping[str, ParamSpec]) -> dict[str, Any]:
    """Return the params of a DAG or a question in the form of Airflow's API, with their defaults masked."""
    masked = {}
    for name, param in params.items():
        value = mask_value(reader, param.default, name)
        masked[name] = {"value": value, "description": param.description, "schema": param.schema}
    return masked


def mask_rendered_fields(reader: Reader, rendering: Rendering | None) -> dict[str, Any]:
    """Return a task instance's rendered template fields, masked."""
    fields = rendering.fields if rendering else {}
    return {name: mask_value(reader, parse_rendered_field(field.rendered), name) for name, field in fields.items()}


def parse_rendered_field(text: str) -> Any:
    """Return the value of a stored template field. A truncated one is not valid JSON, and is returned as text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def mask_executor_config(reader: Reader, config: dict[str, Any]) -> str:
    """Return a task's executor_config as masked JSON."""

    def mask_pod_variable(fields: dict[str, Any]) -> dict[str, Any]:
        # A pod's environment variable has its name beside its value, where masking by key would not see it.
        if fields.keys() == {"name", "value"}:
            return fields | {"value": mask_value(reader, fields["value"], str(fields["name"]))}
        return fields

    parsed = json.loads(json.dumps(config), object_hook=mask_pod_variable)
    return json.dumps(mask_value(reader, parsed), ensure_ascii=False)


def mask_xcom(reader: Reader, row: XComRow, key: str) -> Any:
    """Return an XCom's value as masked plain JSON, without importing any class that it names."""
    masker = Masker(row.secrets, parent=reader.masker)

    def holds_secret(content: bytes) -> bool:
        text = content.decode(errors="replace")
        return masker.mask(text) != text

    def untag(fields: dict[str, Any]) -> Any:
        content: Any = fields.get("value")
        match fields.get(values.TAG), content:
            case "secret", _:
                return MASK
            case "dict", pairs:
                return dict(pairs)
            case "datetime" | "pendulum", [moment, _]:
                return moment
            case "timedelta", parts:
                return str(timedelta(*parts))
            case "dataframe", encoded:
                content = values.searchable_frame_content(fields)
                return MASK if content is None or holds_secret(content) else encoded
            case "bytes", encoded:
                return MASK if holds_secret(base64.b64decode(encoded)) else encoded
            case "serialized" | "model" | "fields" | "object", [_, state, *_]:
                return state
            case str(), plain:
                return plain
        return fields

    return mask_value(reader, json.loads(row.value, object_hook=untag), key, row.secrets)


def xcom_keys(reader: Reader, entries: Sequence[XComEntry]) -> list[str]:
    """Return the entries' keys with secrets masked. A masked key ends in a hash, for `stored_xcom_key`."""
    # 0.1.0 stored only the secrets of a value, so a key's secret may be known only from another XCom of its task.
    recorded = xcoms.secrets_by_task(reader.tx, [entry.task for entry in entries])
    keys = []
    for entry in entries:
        secrets = [*recorded[entry.task], *stored_secrets(entry.run.conf), *masking.secrets_in(entry.key)]
        key = Masker(secrets, parent=reader.masker).mask(entry.key)
        keys.append(key if key == entry.key else key + _key_suffix(reader, entry.key))
    return keys


def xcom_secrets(reader: Reader, task: TaskKey, key: str) -> list[str]:
    """Return the secrets in an XCom's key, and those that are stored with its task instance's XComs."""
    return [*masking.secrets_in(key), *xcoms.secrets_by_task(reader.tx, [task])[task]]


def stored_xcom_key(reader: Reader, task: TaskKey, key: str) -> str:
    """Return the stored key that a key from `xcom_keys` stands for. Any other key is returned as it is."""
    if MASK in key:
        for stored in xcoms.keys_of(reader.tx, task):
            if key.endswith(_key_suffix(reader, stored)):
                return stored
    return key


def masked_variable(reader: Reader, key: str) -> str | None:
    """Return a Variable's value, masked, or None if its encryption key is lost."""
    return _mask_variable(reader, key, _stored_variable(reader, key))


def masked_variables(reader: Reader, keys: Sequence[str]) -> dict[str, str | None]:
    """Return the masked value of each stored Variable among `keys`, by key."""
    found = variables_and_connections.list_variables(reader.tx, keys)
    return {key: _mask_variable(reader, key, stored) for key, stored in found.items()}


def _mask_variable(reader: Reader, key: str, stored: VariableRow | None) -> str | None:
    if stored is None:
        return None
    text, recorded, more_names = stored.text, stored.secrets, reader.settings.core.sensitive_var_conn_names
    if found := secrets_of_variable(key, text, more_names):
        if masking.has_sensitive_name(key, more_names):
            return MASK
        try:
            return json.dumps(mask_value(reader, json.loads(text), secrets=recorded), ensure_ascii=False)
        except ValueError:  # It is plain text with a URL in it.
            text = mask_url_passwords(text)
            recorded = [*recorded, *itertools.filterfalse(masking.is_common, found)]
    return Masker(recorded, parent=reader.masker).mask(text)


def masked_connection(reader: Reader, conn_id: str) -> ConnectionSpec:
    """Return a connection with its password and other secrets masked."""
    return _mask_connection(reader, _stored_connection(reader, conn_id))


def masked_connections(reader: Reader, conn_ids: Sequence[str] | None = None) -> dict[str, ConnectionSpec]:
    """Return these connections, or all, masked and by id."""
    found = variables_and_connections.list_connections(reader.tx, conn_ids)
    return {conn_id: _mask_connection(reader, stored) for conn_id, stored in found.items()}


def _mask_connection(reader: Reader, stored: ConnectionSpec) -> ConnectionSpec:
    # The server's masker omits short or common secrets. Masking one in the login or host would reveal it.
    secrets = secrets_of_connection(stored, reader.settings.core.sensitive_var_conn_names)
    if fields := parse_extra(stored):
        extra: str | None = json.dumps(mask_value(reader, fields, secrets=secrets), ensure_ascii=False)
    else:  # Free text has no names that show which parts are secret.
        extra = stored.extra if (stored.extra or "").strip() in ("", "{}") else MASK
    return replace(
        stored,
        host=stored.host and reader.masker.mask(mask_url_passwords(stored.host)),
        login=stored.login and reader.masker.mask(stored.login),
        schema=stored.schema and reader.masker.mask(stored.schema),
        description=stored.description and Masker(secrets, parent=reader.masker).mask(stored.description),
        password=stored.password and MASK,
        extra=extra,
    )


def edited_variable(reader: Reader, key: str, edited: str | None) -> str:
    """Return the text to store for an edited Variable, with its secrets restored. None keeps the stored text."""
    stored = _stored_variable(reader, key)
    shown = _mask_variable(reader, key, stored)
    stored_text = stored.text if stored else None
    text = restore_secrets(shown if edited is None else edited, shown, stored_text)
    if text is None:
        message = Phrase("Variable {key!r} was encrypted with a key that is gone. Give it a new value.", key=key)
        raise WindwardError(message)
    return str(text)


def edited_connection(reader: Reader, conn_id: str, changes: dict[str, Any]) -> ConnectionSpec:
    """Return the stored connection with some fields changed, and the secrets in those fields restored."""
    stored, shown = _stored_connection(reader, conn_id), masked_connection(reader, conn_id)
    fields = {name: restore_secrets(new, getattr(shown, name), getattr(stored, name)) for name, new in changes.items()}
    return replace(stored, **fields)


def edited_xcom(reader: Reader, row: XComRow, key: str, edited: Any) -> bytes | None:
    """Return an edited XCom value, encoded and with its secrets restored, or None if it has no mask to restore."""
    shown = mask_xcom(reader, row, key)
    if not _has_mask(edited) or not _has_mask(shown):
        return None
    if edited == shown:
        return row.value
    if values.TAG.encode() in row.value:
        raise WindwardError(f"The XCom is not plain JSON, so {MASK} cannot stand for a part of it. Write it in full.")
    return values.encode(restore_secrets(edited, shown, json.loads(row.value)))


def edited_text(reader: Reader, edited: str | None, stored: str | None) -> Any:
    """Return the note or description to store for an edit, with the secrets of the stored one restored."""
    return restore_secrets(edited, mask_value(reader, stored), stored)


def restore_secrets(edited: Any, shown: Any, stored: Any) -> Any:
    """Return `edited`, with the stored secret in place of each mask that the user left as it was.

    `stored` has the secrets, `shown` is `stored` with masks in their place, and `edited` is what came back. If it is
    not certain which secret a mask stands for, this raises. So a mask never replaces a secret or moves one.
    """
    if json.dumps(edited) == json.dumps(shown):
        return stored
    if shown == stored or not _has_mask(edited):
        return edited
    match edited, shown, stored:
        case dict(), dict(), dict():
            return _restore_object(edited, shown, stored)
        case list(), list(), list():
            return _restore_list(edited, shown, stored)
        case str(), str(), str():
            return _restore_json_text(edited, shown, stored)
    raise WindwardError(STILL_MASKED)


def _restore_json_text(edited: str, shown: str, stored: str) -> str:
    try:
        parsed = [json.loads(text) for text in (edited, shown, stored)]
        return json.dumps(restore_secrets(*parsed), ensure_ascii=False)
    except (ValueError, RecursionError):
        raise WindwardError(STILL_MASKED) from None


def _restore_object(edited: dict[str, Any], shown: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    old_entries = {key: _canonical(item) for key, item in shown.items()}
    old_texts = set(old_entries.values())
    restored = {}
    for key, item in edited.items():
        if key not in shown or key not in stored:
            if _has_mask([key, item]):
                raise WindwardError(STILL_MASKED)
            restored[key] = item
            continue
        text = _canonical(item)
        # An entry that now looks like its neighbour may have been swapped with it.
        if MASK in text and text != old_entries[key] and text in old_texts:
            raise WindwardError(AMBIGUOUS)
        restored[key] = restore_secrets(item, shown[key], stored[key])
    return restored


def _restore_list(edited: list[Any], shown: list[Any], stored: list[Any]) -> list[Any]:
    origins = _match_unchanged(edited, shown, stored)
    origins |= _match_changed(edited, shown, origins)
    restored = list(edited)
    for index, origin in origins.items():
        restored[index] = restore_secrets(edited[index], shown[origin], stored[origin])
    return restored


def _match_unchanged(edited: list[Any], shown: list[Any], stored: list[Any]) -> dict[int, int]:
    """Return the original index of each list entry that the user did not change, by its index in `edited`."""
    before, after = _indexes_by_content(shown), _indexes_by_content(edited)
    origins: dict[int, int] = {}
    for content in before.keys() & after.keys():
        old, new = before[content], after[content]
        has_different_secrets = len({_canonical(stored[index]) for index in old}) > 1
        # Entries that look alike have only their order to tell them apart.
        if len(new) != len(old) and has_different_secrets:
            raise WindwardError(AMBIGUOUS)
        origins.update(zip(new, old, strict=False))
    return origins


def _match_changed(edited: list[Any], shown: list[Any], unchanged: dict[int, int]) -> dict[int, int]:
    """Return the original index of each changed list entry that still has a mask, by its index in `edited`."""
    changed = [index for index in range(len(edited)) if index not in unchanged]
    candidates = sorted(set(range(len(shown))) - set(unchanged.values()))
    if len(changed) == 1 and changed == candidates and all(new == old for new, old in unchanged.items()):
        return {changed[0]: changed[0]}  # One entry was edited where it stands.

    owners = _identifying_fields(shown)
    fields_of: dict[int, set[Field]] = defaultdict(set)
    for field, owner in owners.items():
        fields_of[owner].add(field)
    unclaimed, origins = set(candidates), {}
    for index in changed:
        if not _has_mask(edited[index]):
            continue
        kept = {field for field in _fields(edited[index]) if field in owners}
        suggested = {owners[field] for field in kept}
        if len(suggested) != 1 or not suggested <= unclaimed:
            raise WindwardError(AMBIGUOUS)
        origin = suggested.pop()
        # A number alone cannot identify an entry: it may be a position that changed when the entries were reordered.
        if kept != fields_of[origin] and not any(isinstance(value, str) for _, value in kept):
            raise WindwardError(AMBIGUOUS)
        origins[index] = origin
        unclaimed.remove(origin)
    return origins


def _identifying_fields(entries: list[Any]) -> dict[Field, int]:
    """Return each field that only one entry has, such as its name, with that entry's index."""
    holders: dict[Field, set[int]] = defaultdict(set)
    for index, entry in enumerate(entries):
        for field in _fields(entry):
            holders[field].add(index)
    return {field: indexes.pop() for field, indexes in holders.items() if len(indexes) == 1}


def _fields(value: Any, path: tuple[str, ...] = ()) -> Iterator[Field]:
    """Yield each plain value inside a list entry that is not a mask, with the keys that lead to it."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _fields(item, (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from _fields(item, path)
    elif value != MASK:
        yield path, value


def _indexes_by_content(entries: list[Any]) -> dict[str, list[int]]:
    indexes = defaultdict(list)
    for index, entry in enumerate(entries):
        indexes[_canonical(entry)].append(index)
    return indexes


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _has_mask(value: Any) -> bool:
    return MASK in json.dumps(value)


def _key_suffix(reader: Reader, key: str) -> str:
    return "~" + cipher_of(reader.tx).keyed_hash(key.encode())[:12]


def _stored_variable(reader: Reader, key: str) -> VariableRow | None:
    """Return a Variable unmasked, or None if its encryption key is lost."""
    found = variables_and_connections.list_variables(reader.tx, [key])
    if key not in found:
        raise unknown_name_error("Variable", key, variables_and_connections.variable_keys(reader.tx))
    return found[key]


def _stored_connection(reader: Reader, conn_id: str) -> ConnectionSpec:
    connection = variables_and_connections.list_connections(reader.tx, [conn_id]).get(conn_id)
    if not connection:
        raise unknown_name_error("connection", conn_id, variables_and_connections.connection_ids(reader.tx))
    return connection
