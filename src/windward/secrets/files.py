"""Variables and connections in the files that Airflow exports and imports: JSON, YAML and .env."""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import yaml
from msgspec.structs import asdict

from windward.model.connections import ConnectionSpec, connection_uri, parse_connection
from windward.model.errors import WindwardError

_QUOTED = re.compile(r"""(["'])(.*)\1(\s+#.*)?""")
_COMMENT = re.compile(r"\s+#.*")


class _Faithful(yaml.SafeLoader):
    """YAML would read the password 012345 as 5349, so a number or a date stays text unless it is spelled back alike."""

    def as_typed(self, node: yaml.ScalarNode) -> Any:
        with contextlib.suppress(ValueError):
            if json.dumps(number := json.loads(node.value)) == node.value:
                return number
        return node.value


for _kind in ("int", "float", "timestamp"):
    _Faithful.add_constructor(f"tag:yaml.org,2002:{_kind}", _Faithful.as_typed)


class Source(Protocol):
    """A path, or a file that was uploaded."""

    @property
    def name(self) -> str: ...

    def read_text(self, encoding: str) -> str: ...


class StoredVariable(NamedTuple):
    value: str
    description: str | None = None


def read_variables(path: Source) -> dict[str, StoredVariable]:
    return {key: _variable(value) for key, value in _entries(path).items()}


def read_connections(path: Source) -> list[ConnectionSpec]:
    entries = _entries(path)
    for conn_id in [name for name, value in entries.items() if not value]:
        raise WindwardError(f"{path}: connection {conn_id!r} is empty. Give its URI, or remove it.")
    try:
        return [parse_connection(conn_id, _connection_text(value)) for conn_id, value in entries.items()]
    except WindwardError as error:
        raise WindwardError(f"{path}: {error}") from None


def variables_text(variables: Mapping[str, StoredVariable]) -> str:
    return json.dumps({key: _entry(each) for key, each in variables.items()}, indent=2, ensure_ascii=False) + "\n"


def connections_text(connections: Iterable[ConnectionSpec], form: str, *, as_uris: bool) -> str:
    entries = {each.conn_id: each for each in connections}
    fields = {
        conn_id: {name: value for name, value in asdict(each).items() if name != "conn_id"}
        for conn_id, each in entries.items()
    }
    if form == "env":
        lines = (connection_uri(entries[name]) if as_uris else json.dumps(fields[name]) for name in entries)
        return "".join(f"{name}={line}\n" for name, line in zip(entries, lines, strict=True))
    if form == "yaml":
        return yaml.safe_dump(fields, allow_unicode=True, sort_keys=False)
    return json.dumps(fields, indent=2, ensure_ascii=False) + "\n"


def format_of(path: Source) -> str:
    name = path.name.lower()
    return "env" if name.endswith(".env") else "yaml" if name.endswith((".yaml", ".yml")) else "json"


def read_text(path: Source) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise WindwardError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise WindwardError(f"{path}, line {line}, is not UTF-8. Save the file as UTF-8.") from None


def read_mapping(path: Source) -> dict[str, Any]:
    """Errors never quote the file, which holds secrets."""
    text = read_text(path)
    try:
        entries = yaml.load(text, _Faithful) if format_of(path) == "yaml" else json.loads(text)
    except json.JSONDecodeError as error:
        raise WindwardError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}. Correct it.") from None
    except (RecursionError, ValueError):
        raise WindwardError(f"{path} is nested too deeply, or has too long a number. Quote it.") from None
    except yaml.YAMLError as error:
        line = f", line {mark.line + 1}," if (mark := getattr(error, "problem_mark", None)) else ""
        raise WindwardError(f"{path}{line} is not valid YAML. Correct it.") from None
    if not isinstance(entries, dict):
        raise WindwardError(f'{path} must map each name to its value, as in {{"name": ...}}.')
    return {str(key): value for key, value in entries.items()}


def _entries(path: Source) -> dict[str, Any]:
    if format_of(path) != "env":
        return read_mapping(path)
    entries = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            key, equals, value = line.partition("=")
            if not equals or not key.strip():
                raise WindwardError(f"{path}, line {number}, is not of the form name=value. Correct it.")
            entries[key.strip().removeprefix("export ").strip()] = _bare(value.strip())
    return entries


def _bare(value: str) -> str:
    """Without the quotes and the comment that a shell would drop. JSON has its own."""
    if quoted := _QUOTED.fullmatch(value):
        return quoted[2]
    return value if value.startswith(("{", "[")) else _COMMENT.sub("", value)


def _variable(entry: Any) -> StoredVariable:
    described = isinstance(entry, dict) and entry.keys() == {"value", "description"}
    value, description = (entry["value"], entry["description"]) if described else (entry, None)
    text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False, default=str)
    return StoredVariable(text, description and str(description))


def _entry(variable: StoredVariable) -> Any:
    """JSON is written as JSON only where importing it gives the same text back."""
    value: Any = variable.value
    with contextlib.suppress(ValueError, RecursionError):
        if _variable(decoded := json.loads(value)) == (value, None):
            value = decoded
    return {"value": value, "description": variable.description} if variable.description else value


def _connection_text(entry: Any) -> str:
    if not isinstance(entry, dict):
        return str(entry).strip()
    fields = {name: value for name, value in entry.items() if name not in ("id", "is_encrypted", "is_extra_encrypted")}
    if extra := fields.pop("extra_dejson", None):
        fields["extra"] = extra
    return json.dumps(fields, default=str)
