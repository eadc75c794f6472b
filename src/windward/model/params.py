"""Params as data, and the check that the server and the runner share."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec import Struct

from windward.model.formats import EXAMPLES, FORMATS


class ParamSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    has_default: bool = True
    default: Any = None
    description: str | None = None
    schema: dict[str, Any] = {}


class Violation(Struct, frozen=True):
    """How a value breaks a schema. It has no keyword if the schema itself is at fault."""

    message: str
    #: The JSON Schema keyword, such as `minimum`, with its own value and the part of the value that breaks it.
    keyword: str | None = None
    limit: Any = None
    value: Any = None


def schema_problem(value: object, schema: Mapping[str, Any]) -> str | None:
    violation = schema_violation(value, schema)
    return violation.message if violation else None


def schema_violation(value: object, schema: Mapping[str, Any]) -> Violation | None:
    if not schema:
        return None
    import jsonschema  # Slow to import, and most DAGs have no schemas.
    import referencing

    checker = jsonschema.FormatChecker()
    for name in FORMATS:
        checker.checks(name)(partial(_has_format, name))
    kind = jsonschema.validators.validator_for(schema)
    try:
        kind.check_schema(dict(schema))
        # An empty registry, so that a `$ref` never makes the server fetch a URL.
        validator = kind(schema, format_checker=checker, registry=referencing.Registry())
        error = jsonschema.exceptions.best_match(validator.iter_errors(value))  # type: ignore[arg-type]
    except jsonschema.SchemaError as invalid:
        return Violation(f"its schema is not valid JSON Schema: {invalid.message}")
    except referencing.exceptions.Unresolvable as missing:
        return Violation(f"its schema refers to {missing.ref!r}, which is not part of it")
    if not error:
        return None
    message = error.message
    if error.validator == "format" and error.validator_value in EXAMPLES:
        message += f", such as {EXAMPLES[error.validator_value]}"
    return Violation(message, error.validator, error.validator_value, error.instance)


def _has_format(name: str, value: object) -> bool:
    """A format says nothing about a value that is not text."""
    return not isinstance(value, str) or FORMATS[name](value)


def params_problem(params: Mapping[str, ParamSpec], conf: Mapping[str, Any]) -> str | None:
    """Why a run with this conf cannot have valid params, or None if it can."""
    for name, param in params.items():
        if name not in conf and not param.has_default:
            return f"param {name!r} has no default. Give it a value in the run's conf"
        if problem := schema_problem(conf.get(name, param.default), param.schema):
            return f"param {name!r} is invalid: {problem}"
    return None
