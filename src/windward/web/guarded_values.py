"""Variables and connections, whose secrets are write-only: shown as a mask, and kept if the mask is sent back."""

import itertools
import json
from typing import Any

from msgspec.structs import replace

from windward.model.connections import ConnectionSpec, extra_of
from windward.model.errors import NotFoundError, WindwardError, suggestion
from windward.model.ids import MAX_ID_LENGTH
from windward.model.phrases import Phrase
from windward.protocol import values
from windward.protocol.requests import XComRow
from windward.secrets.masking import (
    MASK,
    Masker,
    has_sensitive_name,
    is_common,
    secrets_of_connection,
    secrets_of_variable,
    without_url_password,
)
from windward.store import vault
from windward.web.masked_edits import restore
from windward.web.showing import shown, xcom
from windward.web.visit import Visit


def variable(visit: Visit, key: str) -> str | None:
    """None if its key is lost."""
    more_names = visit.site.settings.core.sensitive_var_conn_names
    if (text := _real_variable(visit, key)) is None:
        return None
    held, own = vault.secrets_held(visit.tx, key), secrets_of_variable(key, text, more_names)
    if own and has_sensitive_name(key, more_names):
        return MASK
    if own:
        try:
            return json.dumps(shown(visit, json.loads(text), secrets=held), ensure_ascii=False)
        except ValueError:  # It is plain text with a URL in it.
            text, held = without_url_password(text), [*held, *itertools.filterfalse(is_common, own)]
    return Masker(held, within=visit.masker).mask(text)


def edited_variable(visit: Visit, key: str, given: str | None) -> str:
    """With nothing given, it stays as it is."""
    real, hidden = _real_variable(visit, key), variable(visit, key)
    if (text := restore(hidden if given is None else given, hidden, real)) is None:
        raise WindwardError(
            Phrase("Variable {key!r} was encrypted with a key that is gone. Give it a new value.", key=key)
        )
    return str(text)


def connection(visit: Visit, conn_id: str) -> ConnectionSpec:
    real = _real_connection(visit, conn_id)
    # The server's masker lacks those that are short or common. To mask one in the login or host would give it away.
    own = secrets_of_connection(real, visit.site.settings.core.sensitive_var_conn_names)
    if fields := extra_of(real):
        extra: str | None = json.dumps(shown(visit, fields, secrets=own), ensure_ascii=False)
    else:  # Free text has no names to go by.
        extra = real.extra if (real.extra or "").strip() in ("", "{}") else MASK
    texts = {name: getattr(real, name) for name in ("login", "schema")}
    texts["host"] = real.host and without_url_password(real.host)
    masked = {name: text and visit.masker.mask(text) for name, text in texts.items()}
    masked["description"] = real.description and Masker(own, within=visit.masker).mask(real.description)
    return replace(real, password=real.password and MASK, extra=extra, **masked)


def edited_connection(visit: Visit, conn_id: str, changes: dict[str, Any]) -> ConnectionSpec:
    real, hidden = _real_connection(visit, conn_id), connection(visit, conn_id)
    kept = {name: restore(given, getattr(hidden, name), getattr(real, name)) for name, given in changes.items()}
    return replace(real, **kept)


def edited_xcom(visit: Visit, row: XComRow, key: str, given: Any) -> bytes | None:
    """The value with the secrets that were sent back masked, encoded; or None if it has no mask to undo."""
    hidden = xcom(visit, row, key)
    if MASK not in json.dumps(given) or MASK not in json.dumps(hidden):
        return None
    if given == hidden:
        return row.value
    if values.TAG.encode() in row.value:
        raise WindwardError(f"The XCom is not plain JSON, so {MASK} cannot stand for a part of it. Write it in full.")
    return values.encode(restore(given, hidden, json.loads(row.value)))


def _real_variable(visit: Visit, key: str) -> str | None:
    try:
        text = vault.get_variable(visit.tx, visit.site.store.cipher, key)
    except WindwardError:
        return None
    if text is None:
        raise _unknown("Variable", key, vault.variable_keys(visit.tx))
    return text


def _real_connection(visit: Visit, conn_id: str) -> ConnectionSpec:
    try:
        found = vault.get_connection(visit.tx, visit.site.store.cipher, conn_id)
    except WindwardError as error:  # One under a lost key must not hide the others.
        return ConnectionSpec(conn_id=conn_id, description=str(error))
    if not found:
        raise _unknown("connection", conn_id, vault.connection_ids(visit.tx))
    return found


def _unknown(kind: str, name: str, known: list[str]) -> NotFoundError:
    return NotFoundError(f"There is no {kind} {name[:MAX_ID_LENGTH]!r}. {suggestion(name, known)}".strip())
