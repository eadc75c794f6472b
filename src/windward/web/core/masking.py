"""Users' values as they may be shown: masked, and fit for any JSON reader."""

import base64
import json
import math
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

from windward.model.errors import WindwardError
from windward.model.i18n import Phrase
from windward.model.records import TaskKey, stored_secrets
from windward.protocol.reports import Rendering
from windward.protocol.task_api import XComRow
from windward.protocol.values import TAG
from windward.queries.listings import XComEntry
from windward.secrets.masking import MASK, Masker, secrets_in
from windward.store import xcoms
from windward.web.core.context import RequestContext

#: JSON libraries give up on nesting not far beyond this.
MAX_DEPTH = 100


def json_safe(value: Any, text: Callable[[str], str] = str, depth: int = 0) -> Any:
    """Without lone surrogates, NaN or endless nesting. Each string passes through `text`."""
    match value:
        case str():
            return text(value).encode(errors="backslashreplace").decode()
        case float() if not math.isfinite(value):
            return str(value)
        case dict() | list() | tuple() if depth > MAX_DEPTH:
            return "..."
        case dict():
            return {json_safe(str(key), text): json_safe(item, text, depth + 1) for key, item in value.items()}
        case list() | tuple():
            return [json_safe(item, text, depth + 1) for item in value]
    return value


def mask_value(visit: RequestContext, value: Any, name: str = "", secrets: Iterable[str] = ()) -> Any:
    """With known secrets hidden, and whatever stands under a sensitive name, however short it is.

    `secrets` are those of this value alone, which the server's masker does not know.
    """
    masker = Masker([*secrets, *map(json_safe, stored_secrets(value))], within=visit.masker)
    return masker.mask_value(json_safe(value), name, visit.site.settings.core.sensitive_var_conn_names)


def mask_text(masker: Masker, text: str) -> str:
    """A phrase that holds no secret stays a phrase."""
    safe: str = json_safe(text, masker.mask)
    return text if safe == text else safe


def error_message(masker: Masker, error: WindwardError) -> str:
    return mask_text(masker, error.args[0] if error.args and isinstance(error.args[0], Phrase) else str(error))


def xcom_keys(visit: RequestContext, entries: Sequence[XComEntry]) -> list[str]:
    """Return the entries' keys with secrets masked. A masked key ends in a hash for `stored_xcom_key`."""
    held = xcoms.secrets_by_key(visit.tx, [(entry.task, entry.key) for entry in entries])
    keys = []
    for entry in entries:
        secrets = [*held.get((entry.task, entry.key), ()), *stored_secrets(entry.run.conf), *secrets_in(entry.key)]
        key = Masker(secrets, within=visit.masker).mask(entry.key)
        keys.append(key if key == entry.key else key + _key_suffix(visit, entry.key))
    return keys


def stored_xcom_key(visit: RequestContext, task: TaskKey, key: str) -> str:
    """Return the stored key that a key from `xcom_keys` stands for. Any other key is returned as it is."""
    if MASK in key:
        for stored in xcoms.keys_of(visit.tx, task):
            if key.endswith(_key_suffix(visit, stored)):
                return stored
    return key


def _key_suffix(visit: RequestContext, key: str) -> str:
    return "~" + visit.site.store.cipher.keyed_hash(key.encode())[:12]


def mask_xcom(visit: RequestContext, row: XComRow, key: str) -> Any:
    """As plain JSON. No class that the value names is imported."""
    own = Masker(row.secrets, within=visit.masker)

    def untagged(fields: dict[str, Any]) -> Any:
        content: Any = fields.get("value")
        match fields.get(TAG), content:
            case "secret", _:
                return MASK
            case "dict", pairs:
                return dict(pairs)
            case "datetime" | "pendulum", [moment, _]:
                return moment
            case "timedelta", parts:
                return str(timedelta(*parts))
            case "dataframe", _ if not fields.get("searchable"):
                return MASK
            case "bytes" | "dataframe", encoded:
                text = base64.b64decode(encoded).decode(errors="replace")
                return encoded if own.mask(text) == text else MASK
            case "serialized" | "model" | "fields" | "object", [_, state, *_]:
                return state
            case str(), plain:
                return plain
        return fields

    return mask_value(visit, json.loads(row.value, object_hook=untagged), key, row.secrets)


def mask_rendered_fields(visit: RequestContext, rendering: Rendering | None) -> dict[str, Any]:
    fields = rendering.fields if rendering else {}
    return {name: mask_value(visit, parse_rendered_field(field.rendered), name) for name, field in fields.items()}


def mask_executor_config(visit: RequestContext, config: dict[str, Any]) -> str:
    """As JSON. A pod's variable has its name beside its value, where masking by key would not see it."""

    def by_name(fields: dict[str, Any]) -> dict[str, Any]:
        is_variable = fields.keys() == {"name", "value"}
        return fields | {"value": mask_value(visit, fields["value"], str(fields["name"]))} if is_variable else fields

    return json.dumps(mask_value(visit, json.loads(json.dumps(config), object_hook=by_name)), ensure_ascii=False)


def parse_rendered_field(text: str) -> Any:
    """A field that was cut short is no longer JSON, and stays text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
