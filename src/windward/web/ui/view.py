"""The context of a request for a page: its user, form, language and time zone, and the rendering of templates."""

import contextlib
import json
import operator
import textwrap
from collections.abc import AsyncIterator, Callable
from datetime import tzinfo
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote, unquote, urlsplit
from zoneinfo import ZoneInfo

import jinja2
from fastapi import Depends, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from markupsafe import Markup

from windward import timetables
from windward.engine import run_creation
from windward.model.access import Permission
from windward.model.errors import closest_match
from windward.model.i18n import Phrase
from windward.model.states import TaskState
from windward.model.version import VERSION
from windward.queries import dag_code, formatting, masking, runs
from windward.web.core import statics
from windward.web.core.context import AppState, RequestContext
from windward.web.core.middleware import status_code_for
from windward.web.core.security import Ctx, F, Requirement, Router
from windward.web.ui import links
from windward.web.ui.components.forms import Form
from windward.web.ui.i18n import LANGUAGES, RUN_TYPE_LABELS, SKIP_REASONS, STATE_LABELS, Localizer, display_state

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_NOTICE_COOKIE = "windward_notice"
_PREFERENCE_SECONDS = 365 * 86400
MAX_MARKDOWN_LENGTH = 200_000


class UiRouter(Router):
    """A router for the web UI, whose routes are left out of the OpenAPI schema."""

    def __init__(self) -> None:
        super().__init__(include_in_schema=False)

    def action(self, path: str, requirement: Requirement) -> Callable[[F], F]:
        """Add the route of a form, which GET shows and POST previews or submits."""
        return self.route(["GET", "POST"], path, requirement)


def download_headers(filename: str) -> dict[str, str]:
    """Return the headers that make a browser save the response as a file."""
    return {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(filename, safe='')}"}


class PublicView:
    """A request for a page that needs no login."""

    def __init__(self, request: Request, posted: Any = None) -> None:
        self.request, self.path = request, request.url.path
        self.app: AppState = request.app.state.app
        language = self.preference("language") or request.headers.get("accept-language", "")[:2].lower()
        zone = find_zone(self.preference("zone")) or self.app.settings.zone
        self.i18n = Localizer(language if language in LANGUAGES else "en", zone)
        self.form = Form(request.query_params if posted is None else posted, zone, posted=posted is not None)
        #: Query parameters that the page filled in by itself, such as the latest run. Its links keep them.
        self.pinned_query: dict[str, str] = {}

    def preference(self, name: str) -> str:
        """Return one of the user's preferences, which are stored in cookies."""
        return unquote(self.request.cookies.get(f"windward_{name}", ""))

    def set_preference(self, response: Response, name: str, value: str) -> None:
        response.set_cookie(f"windward_{name}", quote(value, safe=""), max_age=_PREFERENCE_SECONDS)

    def link(self, **changes: Any) -> str:
        """Return this page's URL with some query parameters changed. None removes one."""
        query = self.request.query_params
        kept = {name: query.getlist(name) for name in query if name != "since"} | self.pinned_query
        return links.to(quote(self.path), **kept | {name.rstrip("_"): value for name, value in changes.items()})

    def pin_query(self, **values: str) -> None:
        """Add query parameters to the request and to the page's links."""
        self.pinned_query |= values
        self.form.add(**values)

    @property
    def back(self) -> str:
        """The URL of the page from which an action was opened."""
        with contextlib.suppress(ValueError):
            referer = urlsplit(self.request.headers.get("referer", ""))
            previous = referer._replace(scheme="", netloc="").geturl() if unquote(referer.path) != self.path else ""
            return links.local(self.form.text("back") or previous)
        return "/"

    def render(self, template: str, status: int = 200, **context: Any) -> HTMLResponse:
        """Render a template. If a submitted form has an error, that error sets the status."""
        error, notice = self.form.error, unquote(self.request.cookies.get(_NOTICE_COOKIE, ""))
        context |= {"view": self, "form": self.form, "i18n": self.i18n, "_": self.i18n.html, "notice": notice}
        context["form_error"] = formatting.error_message(self.app.server.masker, error) if error else None
        html = environment().get_template(template).render(context).encode(errors="backslashreplace")
        # An error that a preview finds is the preview's result, not a failed request.
        is_rejected = error and self.form.posted and not self.form.is_preview
        response = HTMLResponse(html, status_code_for(error) if error and is_rejected else status)
        if notice:
            response.delete_cookie(_NOTICE_COOKIE)
        return response

    def redirect(self, notice: Phrase | None = None, to: str | None = None) -> Response:
        """Redirect to `to`, or else back to where the action was opened, and show a notice there."""
        response = RedirectResponse(to or self.back, 303)
        if notice:
            text = quote(self.i18n.to_text(notice)[:300], safe="")
            response.set_cookie(_NOTICE_COOKIE, text, max_age=30, httponly=True)
        return response


class View(PublicView):
    """A request for a page by a user who is logged in."""

    def __init__(self, request: Request, ctx: RequestContext, posted: Any) -> None:
        super().__init__(request, posted)
        self.ctx = ctx

    def render(self, template: str, status: int = 200, **context: Any) -> HTMLResponse:
        """Render a template. The change position is read in the same transaction, so live updates miss nothing."""
        context["open_questions"] = sum(runs.counts_by_dag(self.ctx.tx, TaskState.AWAITING_INPUT).values())
        return super().render(template, status, ctx=self.ctx, position=self.ctx.change_position(), **context)

    def mask(self, value: Any, name: str = "") -> Any:
        """Return a value with its secrets masked. A sensitive `name` masks all of it."""
        return masking.mask_value(self.ctx, value, name)


async def _posted_form(request: Request) -> AsyncIterator[Any]:
    if request.method != "POST":
        yield None
        return
    async with request.form(max_fields=25_000, max_part_size=17 << 20) as form:
        yield form


async def _public_view(request: Request, posted: Annotated[Any, Depends(_posted_form)]) -> PublicView:
    return PublicView(request, posted)


async def _view(request: Request, ctx: Ctx, posted: Annotated[Any, Depends(_posted_form)]) -> View:
    return View(request, ctx, posted)


CurrentPublicView = Annotated[PublicView, Depends(_public_view)]
CurrentView = Annotated[View, Depends(_view)]


def find_zone(name: str) -> tzinfo | None:
    """Return the time zone with an IANA name, or None if there is none."""
    with contextlib.suppress(ValueError, LookupError, OSError):
        return ZoneInfo(name) if name else None
    return None


def error_page(request: Request, status: int, detail: str) -> Response:
    """Return the page for an HTTP error, or a redirect to the login page."""
    view = PublicView(request)
    if status == 401:
        wanted = view.link() if request.method == "GET" else view.back
        return RedirectResponse(links.to("/login", next=None if wanted == "/" else wanted), 303)
    # After a server error the database may be unreachable, so render the page without it.
    if status < 500 and (ctx := getattr(request.state, "ctx", None)):
        with contextlib.closing(ctx):
            return View(request, ctx, None).render("error.html", status, detail=detail, code=status)
    return view.render("error.html", status, detail=detail, code=status)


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
        "instance_suffix": formatting.instance_suffix,
        "position_fields": formatting.position_fields,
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
def _markdown_parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt  # Few pages need it.

    # Images are off, since the browser would request them from another host.
    return MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable("image")
