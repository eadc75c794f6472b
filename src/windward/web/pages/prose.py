"""Users' documents and values, as text for a page. Markup in them stays text."""

import json
import textwrap
from functools import cache
from typing import Any

from markdown_it import MarkdownIt
from markupsafe import Markup

MAX_DOCUMENT = 200_000


@cache
def _parser() -> MarkdownIt:
    # An image would be a request to another host.
    return MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable("image")


def markdown(text: str) -> Markup:
    first, newline, rest = pretty(text, MAX_DOCUMENT).partition("\n")  # A docstring's first line has no indent.
    parser = _parser()
    tokens = parser.parse(first + newline + textwrap.dedent(rest))
    for token in tokens:
        token.attrs.pop("style", None)  # A table's alignment, which the content security policy would refuse.
        for child in token.children or ():
            if child.type == "link_open":
                child.attrSet("rel", "noreferrer")  # As every link that a DAG's author wrote.
    return Markup(parser.renderer.render(tokens, parser.options, {}))


def pretty(value: Any, most: int = 10_000) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2, default=str)
    return text if len(text) <= most else f"{text[:most]}…"


def fields(text: str) -> dict[str, Any]:
    """Of a JSON object. Masking can leave one that is no longer JSON."""
    try:
        return dict(json.loads(text or "{}"))
    except (ValueError, TypeError):
        return {"": text}


def brief(value: object, most: int = 200) -> str:
    """Its first line."""
    line, _, rest = str(value).strip().partition("\n")
    return line[:most] + "…" * bool(rest or line[most:])
