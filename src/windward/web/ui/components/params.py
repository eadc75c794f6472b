"""Build form fields from a DAG's Params, and read a run's conf back from them."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any

from windward.model.i18n import Phrase
from windward.model.params import ParamSpec, schema_problem, schema_violation
from windward.secrets.masking import MASK
from windward.web.ui.components.forms import FieldError, MissingValueError, parse_number
from windward.web.ui.view import View, first_line

#: The translatable message for each JSON Schema keyword. Each `Phrase` is spelled out, so that it can be extracted.
_VIOLATION_MESSAGES: dict[str, Callable[..., Phrase]] = {
    "type": lambda **parts: Phrase("{value} is not of type {limit}.", **parts),
    "enum": lambda **parts: Phrase("{value} is not one of {limit}.", **parts),
    "const": lambda **parts: Phrase("{value} must be {limit}.", **parts),
    "minimum": lambda **parts: Phrase("{value} is less than the minimum of {limit}.", **parts),
    "maximum": lambda **parts: Phrase("{value} is greater than the maximum of {limit}.", **parts),
    "exclusiveMinimum": lambda **parts: Phrase("{value} must be greater than {limit}.", **parts),
    "exclusiveMaximum": lambda **parts: Phrase("{value} must be less than {limit}.", **parts),
    "multipleOf": lambda **parts: Phrase("{value} is not a multiple of {limit}.", **parts),
    "minLength": lambda **parts: Phrase("{value} is too short. The minimum length is {limit}.", **parts),
    "maxLength": lambda **parts: Phrase("{value} is too long. The maximum length is {limit}.", **parts),
    "pattern": lambda **parts: Phrase("{value} does not match the pattern {limit}.", **parts),
    "format": lambda **parts: Phrase("{value} is not in the format {limit}.", **parts),
    "minItems": lambda **parts: Phrase("{value} has too few items. The minimum is {limit}.", **parts),
    "maxItems": lambda **parts: Phrase("{value} has too many items. The maximum is {limit}.", **parts),
    "uniqueItems": lambda **parts: Phrase("{value} has an item more than once.", **parts),
    "required": lambda **parts: Phrase("{value} must have the keys {limit}.", **parts),
}
_SCHEMA_TYPES = {bool: "boolean", int: "number", float: "number", str: "string"}


@dataclass(frozen=True)
class ParamField:
    """The form field for one Param."""

    name: str
    spec: ParamSpec
    #: `checkbox`, `select`, `multiple`, `json`, `textarea`, or the type of an HTML input.
    kind: str
    #: The Param's default, masked.
    default: Any
    #: The label of each choice, by its JSON.
    choices: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: The values of the choices that contain a secret, by the placeholder that the form has instead of their JSON.
    masked_choices: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def field(self) -> str:
        """The field's name in the form."""
        return f"param:{self.name}"

    @property
    def title(self) -> str:
        return str(self.spec.schema.get("title") or self.name)

    @property
    def initial(self) -> str:
        """The field's text in a new form."""
        for text, value in self.masked_choices.items():
            if value == self.spec.default:
                return text
        if self.default is None:
            return "null" if self.kind == "select" and "null" in self.choices and self.spec.has_default else ""
        if isinstance(self.default, str) and self.kind not in ("select", "json"):  # Browsers normalize line ends.
            return self.default.replace("\r\n", "\n").replace("\r", "\n")
        return _as_json(self.default, indent=2 if self.kind == "json" else None)

    @property
    def initial_choices(self) -> list[str]:
        return [_as_json(item) for item in self.default] if isinstance(self.default, list) else []

    def value_of(self, choice: str) -> Any:
        """Return the value of a choice that the form sent."""
        return self.masked_choices[choice] if choice in self.masked_choices else json.loads(choice)

    @property
    def is_required(self) -> bool:
        return not self.spec.has_default or (self.spec.default is None and bool(schema_problem(None, self.spec.schema)))

    @property
    def takes_text(self) -> bool:
        """Whether this is a JSON field that also accepts unquoted text as a string."""
        types = _schema_types(self.spec)
        return self.kind == "json" and ("string" in types or (not types and self.spec.default is None))


def param_fields(view: View, params: Mapping[str, ParamSpec]) -> list[ParamField]:
    """Return a form field for each Param."""
    return [_make_field(view, name, spec) for name, spec in params.items()]


def read_conf(view: View, fields: list[ParamField]) -> dict[str, Any]:
    """Validate the Params' fields and return the run's conf. The JSON in the field `conf` overrides them."""
    overrides = view.form.json_object("conf")
    conf, missing = {}, []
    for param in fields:
        if param.name in overrides:
            if problem := _describe_violation(view, param.name, overrides[param.name], param.spec.schema):
                raise FieldError("conf", Phrase("{name}: {cause}", name=param.title, cause=problem))
            continue
        if param.is_required and param.kind != "multiple" and not view.form.raw(param.field):
            missing.append(param)
            continue
        value = _read_value(view, param)
        problem = _describe_violation(view, param.name, value, param.spec.schema)
        if problem and value is None:  # The field was emptied, and the Param does not allow null.
            missing.append(param)
        elif problem:
            raise _field_error(param, problem)
        conf[param.name] = value
    if missing:
        names = ", ".join(param.title for param in missing)
        raise MissingValueError(missing[0].field, Phrase("Give a value for {names}.", names=names))
    return conf | overrides


def _describe_violation(view: View, name: str, value: Any, schema: Mapping[str, Any]) -> str | None:
    """Return why a value violates a schema, or None. Rare keywords quote the validator's English message."""
    violation = schema_violation(value, schema)
    if violation is None:
        return None
    if violation.keyword not in _VIOLATION_MESSAGES:
        return Phrase("The value does not match its schema: {cause}.", cause=view.mask(violation.message))
    shown, limit = view.mask(violation.value, name), view.mask(violation.limit)
    return _VIOLATION_MESSAGES[violation.keyword](value=_quoted(shown), limit=_quoted(limit))


def _quoted(value: Any) -> str:
    return first_line(f"'{value}'" if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _make_field(view: View, name: str, spec: ParamSpec) -> ParamField:
    """Choose the widget for a Param. If that widget could not hold the default, use a more general one."""
    schema, default, types = spec.schema, view.mask(spec.default, name), _schema_types(spec)
    non_null = [schema_type for schema_type in types if schema_type != "null"]
    kind = non_null[0] if len(non_null) == 1 else "any"
    if not types:
        kind = _SCHEMA_TYPES.get(type(spec.default), "any")
    is_unmasked = default == spec.default

    def with_choices(kind: str, values: list[Any]) -> ParamField:
        labels, choices = _subschema(schema, "values_display"), {}
        masked_choices: dict[str, Any] = {}
        for value in values:
            text = _as_json(value)
            if view.ctx.masker.mask(text) != text:
                text = f"{MASK}{len(masked_choices)}"
                masked_choices[text] = value
            choices[text] = str(labels.get(str(value), value))
        return ParamField(name, spec, kind, default, choices, masked_choices)

    listed = schema.get("enum")
    if isinstance(listed, list) and listed:
        return with_choices("select", listed)
    listed = _subschema(schema, "items").get("enum") or schema.get("examples")
    if kind == "array" and isinstance(listed, list) and listed and is_unmasked and isinstance(default, list | None):
        return with_choices("multiple", [*listed, *(default or ())])
    if kind == "boolean" and is_unmasked:
        if isinstance(default, bool) and "null" not in types:
            return ParamField(name, spec, "checkbox", default)
        return with_choices("select", [True, False, None] if "null" in types else [True, False])
    if kind in ("integer", "number") and is_unmasked and _is_number(default):
        return ParamField(name, spec, "number", default)
    if kind != "string":
        return ParamField(name, spec, "json", default)
    if schema.get("format") == "multiline" or {"\n", "\r"} & set(str(default)):
        return ParamField(name, spec, "textarea", default)
    return ParamField(name, spec, "date" if schema.get("format") == "date" and _is_date(default) else "text", default)


def _read_value(view: View, param: ParamField) -> Any:
    """Return a field's value. An unchanged field gives the Param's real default, even if it was shown masked."""
    form, text, allows_null = view.form, view.form.raw(param.field, param.initial), "null" in _schema_types(param.spec)
    if param.kind == "checkbox":
        return form.flag(param.field, bool(param.default))
    if param.kind == "multiple":
        chosen = form.get_all(param.field) if "seen" in form.data else param.initial_choices
        if set(chosen) == set(param.initial_choices) and not param.is_required:
            return param.spec.default
        return [param.value_of(choice) for choice in chosen if choice in param.choices] or (None if allows_null else [])
    if text == param.initial:
        return param.spec.default
    if text in param.masked_choices:
        return param.value_of(text)
    if param.kind == "number":
        return _read_number(param, text.strip())
    if param.kind in ("select", "json"):
        return _read_json(view, param, text)
    return text if text or not (allows_null or schema_problem("", param.spec.schema)) else None


def _read_json(view: View, param: ParamField, text: str) -> Any:
    try:
        return view.form.json(param.field)
    except FieldError as error:
        if param.takes_text and not text.lstrip().startswith(("{", "[", '"')):
            return text
        raise _field_error(param, error.args[0]) from None


def _read_number(param: ParamField, text: str) -> int | float | None:
    if not text:
        return None
    types = _schema_types(param.spec)
    is_integer = "integer" in types if types else isinstance(param.spec.default, int)
    number = parse_number(text, prefer_integer=is_integer)
    if number is None:
        raise _field_error(param, Phrase("'{text}' is not a number.", text=text[:50]))
    return number


def _field_error(param: ParamField, cause: str) -> FieldError:
    return FieldError(param.field, Phrase("{name}: {cause}", name=param.title, cause=cause))


def _schema_types(spec: ParamSpec) -> list[Any]:
    types = spec.schema.get("type") or []
    return types if isinstance(types, list) else [types]


def _is_number(default: Any) -> bool:
    return default is None or type(default) is int or (type(default) is float and math.isfinite(default))


def _is_date(default: Any) -> bool:
    try:
        return default is None or date.fromisoformat(default).isoformat() == default
    except (TypeError, ValueError):
        return False


def _subschema(schema: dict[str, Any], name: str) -> dict[str, Any]:
    part = schema.get(name)
    return part if isinstance(part, dict) else {}


def _as_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent, default=str)
