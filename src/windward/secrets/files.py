"""Read and write Variables and connections in the file formats of Airflow's import and export: JSON, YAML and .env."""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import yaml
from msgspec.structs import asdict

from windward.model.connections import ConnectionSpec, connection_uri, parse_connection, parse_extra
from windward.model.errors import WindwardError
from windward.model.i18n import Phrase

_QUOTED = re.compile(r"""(["'])(.*)\1(\s+#.*)?""")
_COMMENT = re.compile(r"\s+#.*")
_UNUSUAL_BREAK = re.compile("[\x85\u2028\u2029]")


class _VerbatimLoader(yaml.SafeLoader):
    """Keeps a number or a date as text unless it would be written the same way. YAML reads 012345 as 5349."""

    def construct_verbatim(self, node: yaml.ScalarNode) -> Any:
        with contextlib.suppress(ValueError):
            number = json.loads(node.value)
            if json.dumps(number) == node.value:
                return number
        return node.value


for _kind in ("int", "float", "timestamp"):
    _VerbatimLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", _VerbatimLoader.construct_verbatim)


class TextFile(Protocol):
    """A path, or a file that was uploaded."""

    @property
    def name(self) -> str: ...

    def read_text(self, encoding: str) -> str: ...


@dataclass(frozen=True)
class InMemoryFile:
    """A file that is not on a disk, such as an upload."""

    name: str
    content: bytes

    def read_text(self, encoding: str) -> str:
        return self.content.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")

    def __str__(self) -> str:
        return self.name


class StoredVariable(NamedTuple):
    """A Variable's value and description."""

    value: str
    description: str | None = None


def read_variables(path: TextFile) -> dict[str, StoredVariable]:
    """Return the Variables in a file, by key."""
    return {key: _entry_to_variable(value) for key, value in _read_entries(path).items()}


def read_connections(path: TextFile) -> list[ConnectionSpec]:
    """Return the connections in a file."""
    entries = _read_entries(path)
    for name, value in entries.items():
        if not value:
            raise WindwardError(
                Phrase("{path}: connection {conn_id!r} is empty. Give its URI, or remove it.", path=path, conn_id=name)
            )
    try:
        return [parse_connection(conn_id, _connection_text(value)) for conn_id, value in entries.items()]
    except WindwardError as error:
        raise WindwardError(Phrase("{path}: {error}", path=path, error=error.args[0])) from None


def variables_text(variables: Mapping[str, StoredVariable], form: str = "json") -> str:
    """Return the text of an export file with these Variables."""
    return mapping_text({key: _variable_to_entry(variable, form) for key, variable in variables.items()}, form)


def connections_text(connections: Iterable[ConnectionSpec], form: str, *, as_uris: bool | None = None) -> str:
    """Return the text of an export file. In .env, a connection is a URI by default, or JSON if a URI loses data."""
    if form != "env":
        return mapping_text({connection.conn_id: _fields(connection) for connection in connections}, form)
    lines = []
    for connection in connections:
        conn_id = connection.conn_id
        if "=" in conn_id or conn_id != conn_id.strip() or conn_id.startswith(("#", "export ", "\ufeff")):
            raise WindwardError(f"A .env file cannot hold the id {conn_id!r}. Export to a .json or .yaml file.")
        uri = connection_uri(connection)
        use_uri = _read_back(conn_id, f"{conn_id}={uri}", "env") == connection if as_uris is None else as_uris
        lines.append(f"{conn_id}={uri if use_uri else json.dumps(_fields(connection))}\n")
    return "".join(lines)


def changed_by_export(connections: Iterable[ConnectionSpec], form: str, *, as_uris: bool | None = None) -> list[str]:
    """Return the connections that an export and import would change, each as "id (fields)"."""
    changed = []
    for connection in connections:
        text = connections_text([connection], form, as_uris=as_uris)
        before, after = _comparable_fields(connection), _comparable_fields(_read_back(connection.conn_id, text, form))
        if names := [name for name in before if before[name] != after[name]]:
            changed.append(f"{connection.conn_id} ({', '.join(names)})")
    return changed


def mapping_text(entries: dict[str, Any], form: str) -> str:
    """Return a mapping as the text of a JSON or YAML file."""
    if form != "yaml":
        return json.dumps(entries, indent=2, ensure_ascii=False) + "\n"
    # Go through JSON, since PyYAML rejects subclasses of str. It also changes rare line breaks unless it escapes.
    text = json.dumps(entries, ensure_ascii=False)
    return yaml.safe_dump(json.loads(text), allow_unicode=not _UNUSUAL_BREAK.search(text), sort_keys=False)


def _fields(connection: ConnectionSpec) -> dict[str, Any]:
    return {name: value for name, value in asdict(connection).items() if name != "conn_id"}


def _read_back(conn_id: str, text: str, form: str) -> ConnectionSpec:
    try:
        return read_connections(InMemoryFile(f"export.{form}", text.encode()))[0]
    except WindwardError:
        return ConnectionSpec(conn_id=conn_id)


def _comparable_fields(connection: ConnectionSpec) -> dict[str, Any]:
    """Return a connection's fields in a form in which empty equals absent, and spacing in the extra is ignored."""
    fields = _fields(connection) | {"extra": parse_extra(connection) or connection.extra}
    return {name: None if value == "" else value for name, value in fields.items()}


def format_of(path: TextFile) -> str:
    """Return `env`, `yaml` or `json`, by the file's name."""
    name = path.name.lower()
    if name.endswith(".env"):
        return "env"
    return "yaml" if name.endswith((".yaml", ".yml")) else "json"


def read_text(path: TextFile) -> str:
    """Return the text of a UTF-8 file, or raise an error that says why it cannot be read."""
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise WindwardError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise WindwardError(
            Phrase("{path}, line {line}, is not UTF-8. Save the file as UTF-8.", path=path, line=str(line))
        ) from None


def read_mapping(path: TextFile) -> dict[str, Any]:
    """Return the mapping in a JSON or YAML file. Errors never quote the file, which holds secrets."""
    text = read_text(path)
    try:
        entries = yaml.load(text, _VerbatimLoader) if format_of(path) == "yaml" else json.loads(text)
    except (RecursionError, ValueError, yaml.YAMLError) as error:
        raise WindwardError(_describe_syntax_error(path, error)) from None
    if not isinstance(entries, dict):
        raise WindwardError(Phrase('{path} must map each name to its value, as in {{"name": ...}}.', path=path))
    return {str(key): value for key, value in entries.items()}


def _describe_syntax_error(path: TextFile, error: Exception) -> Phrase:
    if isinstance(error, json.JSONDecodeError):
        line, cause = str(error.lineno), error.msg
        return Phrase("{path}, line {line}, is not valid JSON: {cause}. Correct it.", path=path, line=line, cause=cause)
    if not isinstance(error, yaml.YAMLError):
        return Phrase("{path} is nested too deeply, or has too long a number. Quote it.", path=path)
    if mark := getattr(error, "problem_mark", None):
        return Phrase("{path}, line {line}, is not valid YAML. Correct it.", path=path, line=str(mark.line + 1))
    return Phrase("{path} is not valid YAML. Correct it.", path=path)


def _read_entries(path: TextFile) -> dict[str, Any]:
    if format_of(path) != "env":
        return read_mapping(path)
    entries = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        key, equals, value = line.partition("=")
        if not equals or not key.strip():
            raise WindwardError(
                Phrase("{path}, line {line}, is not of the form name=value. Correct it.", path=path, line=str(number))
            )
        entries[key.strip().removeprefix("export ").strip()] = _unquote(value.strip())
    return entries


def _unquote(value: str) -> str:
    """Return a .env value without the quotes or the comment that a shell would drop. JSON is left as it is."""
    if quoted := _QUOTED.fullmatch(value):
        return quoted[2]
    return value if value.startswith(("{", "[")) else _COMMENT.sub("", value)


def _entry_to_variable(entry: Any) -> StoredVariable:
    described = isinstance(entry, dict) and entry.keys() == {"value", "description"}
    value, description = (entry["value"], entry["description"]) if described else (entry, None)
    text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False, default=str)
    return StoredVariable(text, description and str(description))


def _variable_to_entry(variable: StoredVariable, form: str) -> Any:
    """Return a Variable's entry in a file. In a JSON file, a JSON value is nested if it imports as the same text."""
    value: Any = variable.value
    with contextlib.suppress(ValueError, RecursionError):
        decoded = json.loads(value)
        json.dumps(decoded, allow_nan=False, ensure_ascii=False).encode()  # Raises for what a JSON file cannot hold.
        if form == "json" and _entry_to_variable(decoded) == (value, None):
            value = decoded
    return {"value": value, "description": variable.description} if variable.description else value


def _connection_text(entry: Any) -> str:
    if not isinstance(entry, dict):
        return str(entry).strip()
    fields = {name: value for name, value in entry.items() if name not in ("id", "is_encrypted", "is_extra_encrypted")}
    if extra := fields.pop("extra_dejson", None):
        fields["extra"] = extra
    return json.dumps(fields, default=str)
