"""Variables and connections in the files that Airflow exports and imports: JSON, YAML and .env."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from windward.model.connections import ConnectionSpec, parse_connection
from windward.model.errors import WindwardError


class StoredVariable(NamedTuple):
    value: str
    description: str | None = None


def read_variables(path: Path) -> dict[str, StoredVariable]:
    return {key: _variable(value) for key, value in _entries(path).items()}


def read_connections(path: Path) -> list[ConnectionSpec]:
    return [parse_connection(conn_id, _connection_text(value)) for conn_id, value in _entries(path).items()]


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise WindwardError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise WindwardError(f"{path}, line {line}, is not UTF-8. Save the file as UTF-8.") from None


def read_mapping(path: Path) -> dict[str, Any]:
    """Errors never quote the file, which holds secrets."""
    text = read_text(path)
    try:
        entries = yaml.safe_load(text) if path.suffix.lower() in (".yaml", ".yml") else json.loads(text)
    except json.JSONDecodeError as error:
        raise WindwardError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}. Correct it.") from None
    except yaml.YAMLError as error:
        line = f", line {mark.line + 1}," if (mark := getattr(error, "problem_mark", None)) else ""
        raise WindwardError(f"{path}{line} is not valid YAML. Correct it.") from None
    if not isinstance(entries, dict):
        raise WindwardError(f'{path} must map each name to its value, as in {{"name": ...}}.')
    return {str(key): value for key, value in entries.items()}


def _entries(path: Path) -> dict[str, Any]:
    if not path.name.lower().endswith(".env"):
        return read_mapping(path)
    entries = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            key, equals, value = line.partition("=")
            if not equals or not key.strip():
                raise WindwardError(f"{path}, line {number}, is not of the form name=value. Correct it.")
            entries[key.strip()] = value
    return entries


def _variable(entry: Any) -> StoredVariable:
    described = isinstance(entry, dict) and entry.keys() == {"value", "description"}
    value, description = (entry["value"], entry["description"]) if described else (entry, None)
    text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False, default=str)
    return StoredVariable(text, description and str(description))


def _connection_text(entry: Any) -> str:
    if not isinstance(entry, dict):
        return str(entry).strip()
    fields = {name: value for name, value in entry.items() if name not in ("id", "is_encrypted", "is_extra_encrypted")}
    if extra := fields.pop("extra_dejson", None):
        fields["extra"] = extra
    return json.dumps(fields, default=str)
