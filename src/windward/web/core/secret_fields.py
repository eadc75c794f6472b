"""Show Variables, connections and XComs with masks, and restore their secrets when an edit comes back.

Three versions of the value take part: `stored` has the secrets, `shown` is `stored` with masks in their place, and
`edited` is what came back. A mask gets its secret only if it is certain which secret it stands for. Otherwise the edit
is refused, so a mask never replaces a secret, and a secret never moves to another entry.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from windward.model.connections import ConnectionSpec, parse_extra
from windward.model.errors import NotFoundError, WindwardError, suggestion
from windward.model.i18n import Phrase
from windward.model.ids import MAX_ID_LENGTH
from windward.protocol import values
from windward.protocol.task_api import XComRow
from windward.secrets.masking import (
    MASK,
    Masker,
    has_sensitive_name,
    is_common,
    mask_url_passwords,
    secrets_of_connection,
    secrets_of_variable,
)
from windward.store import variables_and_connections
from windward.web.core.context import RequestContext
from windward.web.core.masking import mask_value, mask_xcom

STILL_MASKED = Phrase("A part that was changed still has *** in it, which would replace a secret. Write it in full.")
AMBIGUOUS = Phrase(
    "It is not clear which secret each *** stands for. Write those secrets in full, or save one change at a time."
)

#: The keys that lead to a plain value inside an entry, and that value.
Field = tuple[tuple[str, ...], Any]


def restore_secrets(edited: Any, shown: Any, stored: Any) -> Any:
    """Return `edited`, with the stored secret in place of each mask that was left as it was shown."""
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
    """Map the index of each entry that is as it was shown to the index that it had."""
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
    """Map the index of each changed entry that still has a mask to the index that it had."""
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
        # A number alone may be a rank, which was given out again when the entries were reordered.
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


def masked_variable(visit: RequestContext, key: str) -> str | None:
    """None if its key is lost."""
    more_names = visit.site.settings.core.sensitive_var_conn_names
    if (text := _real_variable(visit, key)) is None:
        return None
    held, own = variables_and_connections.variable_secrets(visit.tx, key), secrets_of_variable(key, text, more_names)
    if own and has_sensitive_name(key, more_names):
        return MASK
    if own:
        try:
            return json.dumps(mask_value(visit, json.loads(text), secrets=held), ensure_ascii=False)
        except ValueError:  # It is plain text with a URL in it.
            text, held = mask_url_passwords(text), [*held, *itertools.filterfalse(is_common, own)]
    return Masker(held, within=visit.masker).mask(text)


def edited_variable(visit: RequestContext, key: str, given: str | None) -> str:
    """With nothing given, it stays as it is."""
    real, hidden = _real_variable(visit, key), masked_variable(visit, key)
    if (text := restore_secrets(hidden if given is None else given, hidden, real)) is None:
        raise WindwardError(
            Phrase("Variable {key!r} was encrypted with a key that is gone. Give it a new value.", key=key)
        )
    return str(text)


def masked_connection(visit: RequestContext, conn_id: str) -> ConnectionSpec:
    real = _real_connection(visit, conn_id)
    # The server's masker lacks those that are short or common. To mask one in the login or host would give it away.
    own = secrets_of_connection(real, visit.site.settings.core.sensitive_var_conn_names)
    if fields := parse_extra(real):
        extra: str | None = json.dumps(mask_value(visit, fields, secrets=own), ensure_ascii=False)
    else:  # Free text has no names to go by.
        extra = real.extra if (real.extra or "").strip() in ("", "{}") else MASK
    texts = {name: getattr(real, name) for name in ("login", "schema")}
    texts["host"] = real.host and mask_url_passwords(real.host)
    masked = {name: text and visit.masker.mask(text) for name, text in texts.items()}
    masked["description"] = real.description and Masker(own, within=visit.masker).mask(real.description)
    return replace(real, password=real.password and MASK, extra=extra, **masked)


def edited_connection(visit: RequestContext, conn_id: str, changes: dict[str, Any]) -> ConnectionSpec:
    real, hidden = _real_connection(visit, conn_id), masked_connection(visit, conn_id)
    kept = {name: restore_secrets(given, getattr(hidden, name), getattr(real, name)) for name, given in changes.items()}
    return replace(real, **kept)


def edited_xcom(visit: RequestContext, row: XComRow, key: str, given: Any) -> bytes | None:
    """The value with the secrets that were sent back masked, encoded; or None if it has no mask to undo."""
    hidden = mask_xcom(visit, row, key)
    if MASK not in json.dumps(given) or MASK not in json.dumps(hidden):
        return None
    if given == hidden:
        return row.value
    if values.TAG.encode() in row.value:
        raise WindwardError(f"The XCom is not plain JSON, so {MASK} cannot stand for a part of it. Write it in full.")
    return values.encode(restore_secrets(given, hidden, json.loads(row.value)))


def _real_variable(visit: RequestContext, key: str) -> str | None:
    try:
        text = variables_and_connections.get_variable(visit.tx, visit.site.store.cipher, key)
    except WindwardError:
        return None
    if text is None:
        raise _unknown("Variable", key, variables_and_connections.variable_keys(visit.tx))
    return text


def _real_connection(visit: RequestContext, conn_id: str) -> ConnectionSpec:
    try:
        found = variables_and_connections.get_connection(visit.tx, visit.site.store.cipher, conn_id)
    except WindwardError as error:  # One under a lost key must not hide the others.
        return ConnectionSpec(conn_id=conn_id, description=str(error))
    if not found:
        raise _unknown("connection", conn_id, variables_and_connections.connection_ids(visit.tx))
    return found


def _unknown(kind: str, name: str, known: list[str]) -> NotFoundError:
    return NotFoundError(f"There is no {kind} {name[:MAX_ID_LENGTH]!r}. {suggestion(name, known)}".strip())
