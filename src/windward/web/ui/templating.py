"""Users' documents and values, as text for a page. Markup in them stays text."""

import json
import operator
import textwrap
from functools import cache
from typing import Any

import jinja2
from markdown_it import MarkdownIt
from markupsafe import Markup

from windward import timetables
from windward.engine import run_creation
from windward.model.access import Permission
from windward.model.errors import closest_match
from windward.model.version import VERSION
from windward.queries import dag_code, formatting
from windward.web.core import statics
from windward.web.ui import links
from windward.web.ui.i18n import LANGUAGES, RUN_TYPE_LABELS, SKIP_REASONS, STATE_LABELS, display_state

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


def json_fields(text: str) -> dict[str, Any]:
    """Of a JSON object. Masking can leave one that is no longer JSON."""
    try:
        return dict(json.loads(text or "{}"))
    except (ValueError, TypeError):
        return {"": text}


def first_line(value: object, most: int = 200) -> str:
    """Its first line."""
    line, _, rest = str(value).strip().partition("\n")
    return line[:most] + "…" * bool(rest or line[most:])


@cache
def environment() -> jinja2.Environment:
    @jinja2.pass_context
    def show(context: jinja2.runtime.Context, value: Any) -> Any:
        return value if type(value) is str else context["words"].show(value)

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("windward.web"),
        autoescape=True,
        finalize=show,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.filters |= {
        "markdown": markdown,
        "pretty": pretty,
        "brief": first_line,
        "fields": json_fields,
        "display_state": display_state,
        "merge": operator.or_,
    }
    templates.globals |= {"links": links, "wording": formatting, "timetables": timetables, "Right": Permission}
    templates.globals |= {
        "STATES": STATE_LABELS,
        "RUN_TYPES": RUN_TYPE_LABELS,
        "LANGUAGES": LANGUAGES,
        "CUES": statics.STATE_ICONS,
    }
    templates.globals |= {"LEFT_ALONE": SKIP_REASONS, "short_path": dag_code.short_path, "nearest": closest_match}
    templates.globals |= {
        "static": statics.static_prefix(),
        "VERSION": VERSION,
        "has_dates": run_creation.has_time_schedule,
    }
    return templates
