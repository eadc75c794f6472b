"""Says why a value does not fit a Param's schema, in a sentence that can be translated."""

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
from windward.web.ui.templating import first_line
from windward.web.ui.view import View

#: For each JSON Schema keyword, the sentence for a value and the keyword's limit.
_SENTENCES: dict[str, Callable[..., Phrase]] = {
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


def _describe_violation(view: View, name: str, value: Any, schema: Mapping[str, Any]) -> str | None:
    """Return what is wrong with the value, or None. A rarer keyword gets the validator's own English message."""
    violation = schema_violation(value, schema)
    if violation is None:
        return None
    if violation.keyword not in _SENTENCES:
        return str(view.masked(violation.message))
    shown, limit = view.masked(violation.value, name), view.masked(violation.limit)
    return _SENTENCES[violation.keyword](value=_quoted(shown), limit=_quoted(limit))


def _quoted(value: Any) -> str:
    return first_line(f"'{value}'" if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


_KINDS = {bool: "boolean", int: "number", float: "number", str: "string"}


@dataclass(frozen=True)
class ParamField:
    name: str
    spec: ParamSpec
    #: `checkbox`, `select`, `multiple`, `json`, `textarea`, or the type of an HTML input.
    kind: str
    #: Its default, masked.
    default: Any
    #: For each choice, its JSON and its words.
    choices: dict[str, str]
    #: The choices that hold a secret, each by the text that the form has in place of its JSON.
    masked_choices: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def field(self) -> str:
        return f"param:{self.name}"

    @property
    def title(self) -> str:
        return str(self.spec.schema.get("title") or self.name)

    @property
    def initial(self) -> str:
        for text, value in self.masked_choices.items():
            if value == self.spec.default:
                return text
        if self.default is None:
            return "null" if self.kind == "select" and "null" in self.choices and self.spec.has_default else ""
        as_it_is = isinstance(self.default, str) and self.kind not in ("select", "json")
        if as_it_is:  # A browser sends every line ending alike.
            return str(self.default).replace("\r\n", "\n").replace("\r", "\n")
        return _as_json(self.default, indent=2 if self.kind == "json" else None)

    @property
    def initial_choices(self) -> list[str]:
        return [_as_json(each) for each in self.default] if isinstance(self.default, list) else []

    def value_of(self, choice: str) -> Any:
        return self.masked_choices[choice] if choice in self.masked_choices else json.loads(choice)

    @property
    def is_required(self) -> bool:
        return not self.spec.has_default or (self.spec.default is None and bool(schema_problem(None, self.spec.schema)))

    @property
    def takes_text(self) -> bool:
        """It is a box for JSON, in which plain words stand for a string."""
        types = _types(self.spec)
        return self.kind == "json" and ("string" in types or (not types and self.spec.default is None))


def param_fields(view: View, params: Mapping[str, ParamSpec]) -> list[ParamField]:
    return [_input(view, name, spec) for name, spec in params.items()]


def read_conf(view: View, inputs: list[ParamField]) -> dict[str, Any]:
    """The free `conf` field goes over the rest."""
    more = view.form.object("conf")
    conf, unfilled = {}, []
    for param in inputs:
        if param.name in more:
            continue
        if _is_unfilled(view, param):
            unfilled.append(param)
            continue
        value = _value(view, param)
        problem = _describe_violation(view, param.name, value, param.spec.schema)
        if problem and value is None:  # The field was emptied, and the Param does not take null.
            unfilled.append(param)
        elif problem:
            raise _refusal(param, problem)
        conf[param.name] = value
    if unfilled:
        names = ", ".join(each.title for each in unfilled)
        raise MissingValueError(unfilled[0].field, Phrase("Give a value for {names}.", names=names))
    return conf | more


def _input(view: View, name: str, spec: ParamSpec) -> ParamField:
    """A field that could not hold the default would send something else, so such a default gets a plainer one."""
    schema, default, types = spec.schema, view.masked(spec.default, name), _types(spec)
    named = [each for each in types if each != "null"]
    kind = (named[0] if len(named) == 1 else "any") if types else _KINDS.get(type(spec.default), "any")
    is_shown = default == spec.default

    def with_choices(kind: str, values: list[Any]) -> ParamField:
        labels, choices = _part(schema, "values_display"), {}
        masked_choices: dict[str, Any] = {}
        for value in values:
            text = _as_json(value)
            if view.ctx.masker.mask(text) != text:
                text = f"{MASK}{len(masked_choices)}"
                masked_choices[text] = value
            choices[text] = str(labels.get(str(value), value))
        return ParamField(name, spec, kind, default, choices, masked_choices)

    if isinstance(listed := schema.get("enum"), list) and listed:
        return with_choices("select", listed)
    listed = _part(schema, "items").get("enum") or schema.get("examples")
    if kind == "array" and isinstance(listed, list) and listed and is_shown and isinstance(default, list | None):
        return with_choices("multiple", [*listed, *(default or ())])
    if kind == "boolean" and is_shown:
        if isinstance(default, bool) and "null" not in types:
            return ParamField(name, spec, "checkbox", default, {})
        return with_choices("select", [True, False, *([None] if "null" in types else [])])
    if kind in ("integer", "number") and is_shown and _is_number(default):
        return ParamField(name, spec, "number", default, {})
    if kind != "string":
        return ParamField(name, spec, "json", default, {})
    if schema.get("format") == "multiline" or {"\n", "\r"} & set(str(default)):
        return ParamField(name, spec, "textarea", default, {})
    return ParamField(
        name, spec, "date" if schema.get("format") == "date" and _is_date(default) else "text", default, {}
    )


def _is_unfilled(view: View, each: ParamField) -> bool:
    return each.is_required and each.kind != "multiple" and not view.form.raw(each.field)


def _value(view: View, each: ParamField) -> Any:
    """A field that is as it began gives the default itself, also one that is shown masked."""
    form, text, takes_null = view.form, view.form.raw(each.field, each.initial), "null" in _types(each.spec)
    if each.kind == "checkbox":
        return form.flag(each.field, bool(each.default))
    if each.kind == "multiple":
        chosen = form.every(each.field) if "seen" in form.given else each.initial_choices
        if set(chosen) == set(each.initial_choices) and not each.is_required:
            return each.spec.default
        return [each.value_of(choice) for choice in chosen if choice in each.choices] or (None if takes_null else [])
    if text == each.initial:
        return each.spec.default
    if text in each.masked_choices:
        return each.value_of(text)
    if each.kind == "number":
        return _number(each, text.strip())
    if each.kind in ("select", "json"):
        return _parsed(view, each, text)
    return text if text or not (takes_null or schema_problem("", each.spec.schema)) else None


def _parsed(view: View, each: ParamField, text: str) -> Any:
    try:
        return view.form.json(each.field)
    except FieldError as error:
        if each.takes_text and not text.lstrip().startswith(("{", "[", '"')):
            return text
        raise _refusal(each, error.args[0]) from None


def _number(param: ParamField, text: str) -> int | float | None:
    if not text:
        return None
    types = _types(param.spec)
    is_integer = "integer" in types if types else isinstance(param.spec.default, int)
    number = parse_number(text, prefer_integer=is_integer)
    if number is None:
        raise _refusal(param, Phrase("'{text}' is not a number.", text=text[:50]))
    return number


def _refusal(param: ParamField, cause: str) -> FieldError:
    return FieldError(param.field, Phrase("{name}: {cause}", name=param.title, cause=cause))


def _types(spec: ParamSpec) -> list[Any]:
    types = spec.schema.get("type") or []
    return types if isinstance(types, list) else [types]


def _is_number(default: Any) -> bool:
    return default is None or type(default) is int or (type(default) is float and math.isfinite(default))


def _is_date(default: Any) -> bool:
    try:
        return default is None or date.fromisoformat(default).isoformat() == default
    except (TypeError, ValueError):
        return False


def _part(schema: dict[str, Any], name: str) -> dict[str, Any]:
    return part if isinstance(part := schema.get(name), dict) else {}


def _as_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent, default=str)
