"""Translatable messages, which the web UI can show in another language or time zone."""

import string
from datetime import datetime
from typing import Any, Self


class EnglishFormatter(string.Formatter):
    """Formats messages in English. `{count:run}` gives `1 run` or `2,000 runs`, and times are in UTC."""

    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, datetime):
            return f"{value:%Y-%m-%d %H:%M:%S} UTC"
        if isinstance(value, int):
            noun = format_spec if value == 1 else f"{format_spec}s"
            return f"{value:,} {noun}" if format_spec else f"{value:,}"
        return str(value)


class Phrase(str):
    """An English message that keeps its template and values, so that it can be translated later."""

    template: str
    values: dict[str, Any]

    def __new__(cls, template: str, /, **values: Any) -> Self:
        phrase = super().__new__(cls, EnglishFormatter().format(template, **values))
        phrase.template, phrase.values = template, values
        return phrase

    def to_parts(self) -> tuple[str, dict[str, Any]]:
        """Return the template and the values as plain data, which can be sent to another process."""
        values: dict[str, Any] = {}
        for name, value in self.values.items():
            if isinstance(value, Phrase):
                values[name] = value.to_parts()
            else:
                values[name] = value if type(value) is int else EnglishFormatter().format_field(value, "")
        return self.template, values

    @classmethod
    def from_parts(cls, template: str, values: dict[str, Any]) -> Self:
        """Rebuild a phrase from what `to_parts` returned."""
        nested = {name: cls.from_parts(*value) for name, value in values.items() if not isinstance(value, str | int)}
        return cls(template, **values | nested)
