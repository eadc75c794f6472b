"""A form built from Params, and the conf that comes back from it."""

import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any

from windward.model.params import ParamSpec, schema_problem
from windward.model.phrases import Phrase
from windward.secrets.masking import MASK
from windward.web.pages import param_errors
from windward.web.pages.forms import FieldError, UnfilledError, parse_number
from windward.web.pages.view import View

_KINDS = {bool: "boolean", int: "number", float: "number", str: "string"}


@dataclass(frozen=True)
class Input:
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


def inputs_for(view: View, params: Mapping[str, ParamSpec]) -> list[Input]:
    return [_input(view, name, spec) for name, spec in params.items()]


def conf_from(view: View, inputs: list[Input]) -> dict[str, Any]:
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
        problem = param_errors.describe(view, param.name, value, param.spec.schema)
        if problem and value is None:  # The field was emptied, and the Param does not take null.
            unfilled.append(param)
        elif problem:
            raise _refusal(param, problem)
        conf[param.name] = value
    if unfilled:
        names = ", ".join(each.title for each in unfilled)
        raise UnfilledError(unfilled[0].field, Phrase("Give a value for {names}.", names=names))
    return conf | more


def _input(view: View, name: str, spec: ParamSpec) -> Input:
    """A field that could not hold the default would send something else, so such a default gets a plainer one."""
    schema, default, types = spec.schema, view.masked(spec.default, name), _types(spec)
    named = [each for each in types if each != "null"]
    kind = (named[0] if len(named) == 1 else "any") if types else _KINDS.get(type(spec.default), "any")
    is_shown = default == spec.default

    def with_choices(kind: str, values: list[Any]) -> Input:
        labels, choices = _part(schema, "values_display"), {}
        masked_choices: dict[str, Any] = {}
        for value in values:
            text = _as_json(value)
            if view.visit.masker.mask(text) != text:
                text = f"{MASK}{len(masked_choices)}"
                masked_choices[text] = value
            choices[text] = str(labels.get(str(value), value))
        return Input(name, spec, kind, default, choices, masked_choices)

    if isinstance(listed := schema.get("enum"), list) and listed:
        return with_choices("select", listed)
    listed = _part(schema, "items").get("enum") or schema.get("examples")
    if kind == "array" and isinstance(listed, list) and listed and is_shown and isinstance(default, list | None):
        return with_choices("multiple", [*listed, *(default or ())])
    if kind == "boolean" and is_shown:
        if isinstance(default, bool) and "null" not in types:
            return Input(name, spec, "checkbox", default, {})
        return with_choices("select", [True, False, *([None] if "null" in types else [])])
    if kind in ("integer", "number") and is_shown and _is_number(default):
        return Input(name, spec, "number", default, {})
    if kind != "string":
        return Input(name, spec, "json", default, {})
    if schema.get("format") == "multiline" or {"\n", "\r"} & set(str(default)):
        return Input(name, spec, "textarea", default, {})
    return Input(name, spec, "date" if schema.get("format") == "date" and _is_date(default) else "text", default, {})


def _is_unfilled(view: View, each: Input) -> bool:
    return each.is_required and each.kind != "multiple" and not view.form.raw(each.field)


def _value(view: View, each: Input) -> Any:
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


def _parsed(view: View, each: Input, text: str) -> Any:
    try:
        return view.form.json(each.field)
    except FieldError as error:
        if each.takes_text and not text.lstrip().startswith(("{", "[", '"')):
            return text
        raise _refusal(each, error.args[0]) from None


def _number(param: Input, text: str) -> int | float | None:
    if not text:
        return None
    types = _types(param.spec)
    is_integer = "integer" in types if types else isinstance(param.spec.default, int)
    number = parse_number(text, prefer_integer=is_integer)
    if number is None:
        raise _refusal(param, Phrase("'{text}' is not a number.", text=text[:50]))
    return number


def _refusal(param: Input, cause: str) -> FieldError:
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
