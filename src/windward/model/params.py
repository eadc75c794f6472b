"""DAG params as plain data, and their validation against JSON Schema."""

import re
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

_DATE_TIME = r"\d{4}-\d\d-\d\dT([01]\d|2[0-3]):\d\d:\d\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_AMOUNT = r"[+-]?\d+([.,]\d+)?"
_DURATION = (
    rf"[+-]?P(?!$)({_AMOUNT}W|({_AMOUNT}Y)?({_AMOUNT}M)?({_AMOUNT}D)?"
    rf"(T(?!$)({_AMOUNT}H)?({_AMOUNT}M)?({_AMOUNT}S)?)?)"
)
_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]*:"
_CHARACTER = r"([\w.~!$&'()*+,;=-]|%[0-9A-Fa-f]{2})"
_AUTHORITY = rf"(({_CHARACTER}|:)*@)?(\[[\w:.]+\]|{_CHARACTER}*)(:\d*)?"
_REST = rf"({_CHARACTER}|[:@/?])*"
_REFERENCE = rf"({_SCHEME}|(?![^/?#]*:))(//{_AUTHORITY}(?=[/?#]|$)|(?!//)){_REST}(#{_REST})?"


def is_date_time(text: str) -> bool:
    """Return whether the text is an RFC 3339 time, which has an offset, as in 2024-05-06T09:00:00+09:00."""
    return _matches_and_parses(text.upper(), _DATE_TIME, datetime.fromisoformat)


def is_duration(text: str) -> bool:
    """Return whether the text is an ISO 8601 duration, as in P1DT12H."""
    return bool(re.fullmatch(_DURATION, text, re.ASCII))


def is_uri_reference(text: str) -> bool:
    """Return whether the text is an RFC 3986 URI, or is relative to one."""
    return _matches_and_parses(text, _REFERENCE, urlsplit)  # `urlsplit` checks an IPv6 address.


def is_uri(text: str) -> bool:
    """Return whether the text is an RFC 3986 URI, which has a scheme."""
    return bool(re.match(_SCHEME, text)) and is_uri_reference(text)


#: The formats that jsonschema checks only if optional packages are installed. Those packages would add about 25 ms of
#: imports to every task of a DAG with a typed Param, so the checks are implemented here.
FORMATS: dict[str, Callable[[str], bool]] = {
    "date-time": is_date_time,
    "duration": is_duration,
    "uri": is_uri,
    "uri-reference": is_uri_reference,
}
FORMAT_EXAMPLES = {"date-time": "2024-05-06T09:00:00+09:00", "duration": "P1DT12H", "uri": "https://example.com/a%20b"}


class ParamSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A DAG param: its default value, description and JSON Schema."""

    has_default: bool = True
    default: Any = None
    description: str | None = None
    schema: dict[str, Any] = {}


class SchemaViolation(Struct, frozen=True):
    """The reason that a value does not match a schema. `keyword` is None if the schema itself is invalid."""

    message: str
    #: The JSON Schema keyword that failed (such as `minimum`), its value in the schema, and the offending value.
    keyword: str | None = None
    limit: Any = None
    value: Any = None


def schema_problem(value: object, schema: Mapping[str, Any]) -> str | None:
    """Return a message that says why the value does not match the schema, or None if it does."""
    violation = schema_violation(value, schema)
    return violation.message if violation else None


def schema_violation(value: object, schema: Mapping[str, Any]) -> SchemaViolation | None:
    """Validate a value against a JSON Schema, and return the most relevant violation or None."""
    if not schema:
        return None
    import jsonschema  # Slow to import, and most DAGs have no schemas.
    import referencing

    checker = jsonschema.FormatChecker()
    for name in FORMATS:
        checker.checks(name)(partial(_has_format, name))
    validator_class = jsonschema.validators.validator_for(schema)
    try:
        validator_class.check_schema(dict(schema))
        # An empty registry, so that a `$ref` never makes the server fetch a URL.
        validator = validator_class(schema, format_checker=checker, registry=referencing.Registry())
        error = jsonschema.exceptions.best_match(validator.iter_errors(value))  # type: ignore[arg-type]
    except jsonschema.SchemaError as invalid:
        return SchemaViolation(f"its schema is not valid JSON Schema: {invalid.message}")
    except referencing.exceptions.Unresolvable as missing:
        return SchemaViolation(f"its schema refers to {missing.ref!r}, which is not part of it")
    if not error:
        return None
    message = error.message
    if error.validator == "format" and error.validator_value in FORMAT_EXAMPLES:
        message += f", such as {FORMAT_EXAMPLES[error.validator_value]}"
    return SchemaViolation(message, error.validator, error.validator_value, error.instance)


def _matches_and_parses(text: str, pattern: str, parse: Callable[[str], object]) -> bool:
    if not re.fullmatch(pattern, text, re.ASCII):
        return False
    try:
        parse(text)
    except ValueError:
        return False
    return True


def _has_format(name: str, value: object) -> bool:
    """Return whether the value has the named format. Formats apply only to strings."""
    return not isinstance(value, str) or FORMATS[name](value)


def params_problem(params: Mapping[str, ParamSpec], conf: Mapping[str, Any]) -> str | None:
    """Return why the DAG's params are invalid once `conf` overrides them, or None if they are valid."""
    for name, param in params.items():
        if name not in conf and not param.has_default:
            return f"param {name!r} has no default. Give it a value in the run's conf"
        if problem := schema_problem(conf.get(name, param.default), param.schema):
            return f"param {name!r} is invalid: {problem}"
    return None
