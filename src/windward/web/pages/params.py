"""A form built from Params, and the conf that comes back from it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from windward.model.params import ParamSpec, schema_problem
from windward.model.phrases import Phrase
from windward.web.pages.forms import FieldError
from windward.web.pages.view import View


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

    @property
    def field(self) -> str:
        return f"param:{self.name}"

    @property
    def title(self) -> str:
        return str(self.spec.schema.get("title") or self.name)

    @property
    def initial(self) -> str:
        if self.default is None:
            return ""
        as_it_is = isinstance(self.default, str) and self.kind not in ("select", "json")
        return self.default if as_it_is else _as_json(self.default, indent=2 if self.kind == "json" else None)

    @property
    def initial_choices(self) -> list[str]:
        return [_as_json(each) for each in self.default] if isinstance(self.default, list) else []

    @property
    def is_required(self) -> bool:
        return not self.spec.has_default or (self.spec.default is None and bool(schema_problem(None, self.spec.schema)))


def inputs_for(view: View, params: Mapping[str, ParamSpec]) -> list[Input]:
    return [_input(view, name, spec) for name, spec in params.items()]


def conf_from(view: View, inputs: list[Input]) -> dict[str, Any]:
    """The free `conf` field goes over the rest."""
    more = view.form.object("conf")
    conf = {each.name: _value(view, each) for each in inputs if each.name not in more}
    for each in (each for each in inputs if each.name in conf):
        if problem := schema_problem(conf[each.name], each.spec.schema):
            raise FieldError(each.field, f"{each.title}: {view.visit.masker.mask(problem)}")
    return conf | more


def _input(view: View, name: str, spec: ParamSpec) -> Input:
    schema, default = spec.schema, view.masked(spec.default, name)
    types = schema.get("type") or {bool: "boolean", int: "number", float: "number", str: "string"}.get(
        type(spec.default), "any"
    )
    [kind, *others] = [each for each in (types if isinstance(types, list) else [types]) if each != "null"] or ["any"]
    items = _part(schema, "items")
    listed = schema.get("enum") or ((items.get("enum") or schema.get("examples")) if kind == "array" else None) or []
    labels = _part(schema, "values_display")
    choices = {_as_json(each): str(labels.get(str(each), each)) for each in listed} if isinstance(listed, list) else {}
    if choices:
        kind = "select" if "enum" in schema else "multiple"
    elif others or kind not in ("boolean", "integer", "number", "string") or default != spec.default:
        kind = "text" if kind == "string" and not others else "json"
    elif kind == "string":
        many_lines = schema.get("format") == "multiline" or "\n" in str(default)
        kind = "textarea" if many_lines else "date" if schema.get("format") == "date" else "text"
    return Input(name, spec, {"boolean": "checkbox", "integer": "number"}.get(kind, kind), default, choices)


def _value(view: View, each: Input) -> Any:
    form, text = view.form, view.form.raw(each.field, each.initial)
    if each.kind == "checkbox":
        return form.flag(each.field, bool(each.default))
    if each.kind == "multiple":
        chosen = form.every(each.field) if "seen" in form.given else each.initial_choices
        return [json.loads(choice) for choice in chosen if choice in each.choices]
    if not text and each.is_required:
        raise FieldError(each.field, Phrase("{name} has no default. Give it a value.", name=each.title))
    if text == each.initial:  # Which also keeps a default that is shown masked.
        return each.spec.default
    if each.kind in ("select", "number", "json"):
        return form.json(each.field)
    return text if text or not schema_problem("", each.spec.schema) else None


def _part(schema: dict[str, Any], name: str) -> dict[str, Any]:
    return part if isinstance(part := schema.get(name), dict) else {}


def _as_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent, default=str)
