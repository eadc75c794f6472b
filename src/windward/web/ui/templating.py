"""What every template can use, and how it prints a value."""

import operator
from functools import cache
from typing import Any

import jinja2

from windward import timetables
from windward.engine import planning
from windward.model.access import Right
from windward.model.errors import nearest
from windward.model.version import VERSION
from windward.scheduler.reading import wording
from windward.web import cues, sources, statics
from windward.web.pages import links, prose
from windward.web.pages.words import LANGUAGES, LEFT_ALONE, RUN_TYPES, STATES, display_state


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
        "markdown": prose.markdown,
        "pretty": prose.pretty,
        "brief": prose.brief,
        "fields": prose.fields,
        "display_state": display_state,
        "merge": operator.or_,
    }
    templates.globals |= {"links": links, "wording": wording, "timetables": timetables, "Right": Right}
    templates.globals |= {"STATES": STATES, "RUN_TYPES": RUN_TYPES, "LANGUAGES": LANGUAGES, "CUES": cues.CUES}
    templates.globals |= {"LEFT_ALONE": LEFT_ALONE, "short_path": sources.short_path, "nearest": nearest}
    templates.globals |= {"static": statics.folder(), "VERSION": VERSION, "has_dates": planning.has_dates}
    return templates
