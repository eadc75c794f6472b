"""Says why a value does not fit a Param's schema, in a sentence that can be translated."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from windward.model.params import schema_violation
from windward.model.phrases import Phrase
from windward.web.pages.prose import brief
from windward.web.pages.view import View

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


def describe(view: View, name: str, value: Any, schema: Mapping[str, Any]) -> str | None:
    """Return what is wrong with the value, or None. A rarer keyword gets the validator's own English message."""
    violation = schema_violation(value, schema)
    if violation is None:
        return None
    if violation.keyword not in _SENTENCES:
        return str(view.masked(violation.message))
    shown, limit = view.masked(violation.value, name), view.masked(violation.limit)
    return _SENTENCES[violation.keyword](value=_quoted(shown), limit=_quoted(limit))


def _quoted(value: Any) -> str:
    return brief(f"'{value}'" if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
