"""Variables and connections in the files that Airflow exports and imports: JSON, YAML and .env."""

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


class _Faithful(yaml.SafeLoader):
    """YAML would read the password 012345 as 5349, so a number or a date stays text unless it is spelled back alike."""

    def as_typed(self, node: yaml.ScalarNode) -> Any:
        with contextlib.suppress(ValueError):
            if json.dumps(number := json.loads(node.value)) == node.value:
                return number
        return node.value


for _kind in ("int", "float", "timestamp"):
    _Faithful.add_constructor(f"tag:yaml.org,2002:{_kind}", _Faithful.as_typed)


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
    value: str
    description: str | None = None


def read_variables(path: TextFile) -> dict[str, StoredVariable]:
    return {key: _variable(value) for key, value in _entries(path).items()}


def read_connections(path: TextFile) -> list[ConnectionSpec]:
    entries = _entries(path)
    for conn_id in [name for name, value in entries.items() if not value]:
        raise WindwardError(
            Phrase("{path}: connection {conn_id!r} is empty. Give its URI, or remove it.", path=path, conn_id=conn_id)
        )
    try:
        return [parse_connection(conn_id, _connection_text(value)) for conn_id, value in entries.items()]
    except WindwardError as error:
        raise WindwardError(Phrase("{path}: {error}", path=path, error=error.args[0])) from None


def variables_text(variables: Mapping[str, StoredVariable], form: str = "json") -> str:
    return mapping_text({key: _entry(variable, form) for key, variable in variables.items()}, form)


def connections_text(connections: Iterable[ConnectionSpec], form: str, *, as_uris: bool | None = None) -> str:
    """Return the file's text. In a .env file, by default, a connection is a URI if that holds all of it, else JSON."""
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
    """Return, each as "id (fields)", what an import of the export would not give back."""
    changed = []
    for connection in connections:
        text = connections_text([connection], form, as_uris=as_uris)
        before, after = _meaning(connection), _meaning(_read_back(connection.conn_id, text, form))
        if names := [name for name in before if before[name] != after[name]]:
            changed.append(f"{connection.conn_id} ({', '.join(names)})")
    return changed


def mapping_text(entries: dict[str, Any], form: str) -> str:
    if form != "yaml":
        return json.dumps(entries, indent=2, ensure_ascii=False) + "\n"
    # By way of JSON, since PyYAML refuses subclasses of str. It changes unusual line breaks, unless it escapes them.
    text = json.dumps(entries, ensure_ascii=False)
    return yaml.safe_dump(json.loads(text), allow_unicode=not _UNUSUAL_BREAK.search(text), sort_keys=False)


def _fields(connection: ConnectionSpec) -> dict[str, Any]:
    return {name: value for name, value in asdict(connection).items() if name != "conn_id"}


def _read_back(conn_id: str, text: str, form: str) -> ConnectionSpec:
    try:
        return read_connections(InMemoryFile(f"export.{form}", text.encode()))[0]
    except WindwardError:
        return ConnectionSpec(conn_id=conn_id)


def _meaning(connection: ConnectionSpec) -> dict[str, Any]:
    """Return the fields so that empty equals absent, and the spacing of the extra does not count."""
    fields = _fields(connection) | {"extra": parse_extra(connection) or connection.extra}
    return {name: None if value == "" else value for name, value in fields.items()}


def format_of(path: TextFile) -> str:
    name = path.name.lower()
    return "env" if name.endswith(".env") else "yaml" if name.endswith((".yaml", ".yml")) else "json"


def read_text(path: TextFile) -> str:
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
    """Errors never quote the file, which holds secrets."""
    text = read_text(path)
    try:
        entries = yaml.load(text, _Faithful) if format_of(path) == "yaml" else json.loads(text)
    except json.JSONDecodeError as error:
        raise WindwardError(
            Phrase(
                "{path}, line {line}, is not valid JSON: {cause}. Correct it.",
                path=path,
                line=str(error.lineno),
                cause=error.msg,
            )
        ) from None
    except (RecursionError, ValueError):
        raise WindwardError(
            Phrase("{path} is nested too deeply, or has too long a number. Quote it.", path=path)
        ) from None
    except yaml.YAMLError as error:
        if mark := getattr(error, "problem_mark", None):
            raise WindwardError(
                Phrase("{path}, line {line}, is not valid YAML. Correct it.", path=path, line=str(mark.line + 1))
            ) from None
        raise WindwardError(Phrase("{path} is not valid YAML. Correct it.", path=path)) from None
    if not isinstance(entries, dict):
        raise WindwardError(Phrase('{path} must map each name to its value, as in {{"name": ...}}.', path=path))
    return {str(key): value for key, value in entries.items()}


def _entries(path: TextFile) -> dict[str, Any]:
    if format_of(path) != "env":
        return read_mapping(path)
    entries = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            key, equals, value = line.partition("=")
            if not equals or not key.strip():
                raise WindwardError(
                    Phrase(
                        "{path}, line {line}, is not of the form name=value. Correct it.", path=path, line=str(number)
                    )
                )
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


def _entry(variable: StoredVariable, form: str) -> Any:
    """Return a Variable's entry. In a JSON file, JSON is written as such where importing gives the same text back."""
    value: Any = variable.value
    with contextlib.suppress(ValueError, RecursionError):
        decoded = json.loads(value)
        json.dumps(decoded, allow_nan=False, ensure_ascii=False).encode()  # Raises for what a JSON file cannot hold.
        if form == "json" and _variable(decoded) == (value, None):
            value = decoded
    return {"value": value, "description": variable.description} if variable.description else value


def _connection_text(entry: Any) -> str:
    if not isinstance(entry, dict):
        return str(entry).strip()
    fields = {name: value for name, value in entry.items() if name not in ("id", "is_encrypted", "is_extra_encrypted")}
    if extra := fields.pop("extra_dejson", None):
        fields["extra"] = extra
    return json.dumps(fields, default=str)
