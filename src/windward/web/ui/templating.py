"""The Jinja environment of the web UI, and its filters."""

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

MAX_MARKDOWN_LENGTH = 200_000


def markdown(text: str) -> Markup:
    """Render a user's Markdown. HTML in it is escaped."""
    first, newline, rest = pretty(text, MAX_MARKDOWN_LENGTH).partition("\n")  # A docstring's first line has no indent.
    parser = _markdown_parser()
    tokens = parser.parse(first + newline + textwrap.dedent(rest))
    for token in tokens:
        token.attrs.pop("style", None)  # Table alignment, which the content security policy forbids.
        for child in token.children or ():
            if child.type == "link_open":
                child.attrSet("rel", "noreferrer")  # Do not reveal this page's URL to the linked site.
    return Markup(parser.renderer.render(tokens, parser.options, {}))


def pretty(value: Any, max_length: int = 10_000) -> str:
    """Return a string as it is, or any other value as indented JSON, truncated to `max_length`."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2, default=str)
    return text if len(text) <= max_length else f"{text[:max_length]}…"


def json_fields(text: str) -> dict[str, Any]:
    """Parse a JSON object. If masking has made it invalid, return its text under an empty key."""
    try:
        return dict(json.loads(text or "{}"))
    except (ValueError, TypeError):
        return {"": text}


def first_line(value: object, max_length: int = 200) -> str:
    """Return the first line of a value's text, with an ellipsis if anything is left out."""
    line, _, rest = str(value).strip().partition("\n")
    return f"{line[:max_length]}…" if rest or len(line) > max_length else line


@cache
def environment() -> jinja2.Environment:
    """Return the Jinja environment. It prints phrases, times and durations in the user's language and time zone."""

    @jinja2.pass_context
    def localize(context: jinja2.runtime.Context, value: Any) -> Any:
        return value if type(value) is str else context["i18n"].to_html(value)

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("windward.web"),
        autoescape=True,
        finalize=localize,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    filters = (markdown, pretty, first_line, json_fields, display_state)
    templates.filters |= {function.__name__: function for function in filters} | {"merge": operator.or_}
    templates.globals |= {
        "links": links,
        "task_name": formatting.task_name,
        "cron_of": timetables.cron_of,
        "short_path": dag_code.short_path,
        "closest_match": closest_match,
        "has_time_schedule": run_creation.has_time_schedule,
        "static": statics.static_prefix(),
        "Permission": Permission,
        "LANGUAGES": LANGUAGES,
        "RUN_TYPE_LABELS": RUN_TYPE_LABELS,
        "SKIP_REASONS": SKIP_REASONS,
        "STATE_ICONS": statics.STATE_ICONS,
        "STATE_LABELS": STATE_LABELS,
        "VERSION": VERSION,
    }
    return templates


@cache
def _markdown_parser() -> MarkdownIt:
    # Images are off, since the browser would request them from another host.
    return MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable("image")
