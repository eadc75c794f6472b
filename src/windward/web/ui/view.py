"""One request for a page: who reads it, in what language, and how it is answered."""

import contextlib
from collections.abc import AsyncIterator
from datetime import tzinfo
from typing import Annotated, Any
from urllib.parse import quote, unquote, urlsplit
from zoneinfo import ZoneInfo

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from windward.model.i18n import Phrase
from windward.model.states import TaskState
from windward.queries import formatting, masking, runs
from windward.web.core.context import AppState, RequestContext
from windward.web.core.middleware import status_code_for
from windward.web.core.security import Ctx
from windward.web.ui import links, templating
from windward.web.ui.components.forms import Form
from windward.web.ui.i18n import LANGUAGES, Localizer

#: An action is shown by GET, and previewed or carried out by POST.
GET_AND_POST = ["GET", "POST"]
_NOTICE = "windward_notice"
_YEAR = 365 * 86400


def ui_router() -> APIRouter:
    return APIRouter(include_in_schema=False)


def download_headers(filename: str) -> dict[str, str]:
    """The headers that make a browser save the answer."""
    return {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(filename, safe='')}"}


class PublicView:
    """What needs no login."""

    def __init__(self, request: Request, posted: Any = None) -> None:
        self.request, self.path = request, request.url.path
        self.app: AppState = request.app.state.app
        asked = self.preference("language") or request.headers.get("accept-language", "")[:2].lower()
        zone = find_zone(self.preference("zone")) or self.app.settings.zone
        self.words = Localizer(asked if asked in LANGUAGES else "en", zone)
        self.form = Form(request.query_params if posted is None else posted, zone, posted=posted is not None)
        #: What the address left open and the page has settled. Its links keep that.
        self.settled: dict[str, str] = {}

    def preference(self, name: str) -> str:
        return unquote(self.request.cookies.get(f"windward_{name}", ""))

    def keep_preference(self, response: Response, name: str, value: str) -> None:
        response.set_cookie(f"windward_{name}", quote(value, safe=""), max_age=_YEAR)

    def link(self, **changes: Any) -> str:
        """This page, with some of its query changed."""
        query = self.request.query_params
        kept = {name: query.getlist(name) for name in query if name != "since"} | self.settled
        return links.to(quote(self.path), **kept | {name.rstrip("_"): value for name, value in changes.items()})

    def settle(self, **values: str) -> None:
        self.settled |= values
        self.form.assume(**values)

    @property
    def back(self) -> str:
        """The page from which an action was opened."""
        with contextlib.suppress(ValueError):
            came = urlsplit(self.request.headers.get("referer", ""))
            before = came._replace(scheme="", netloc="").geturl() if unquote(came.path) != self.path else ""
            return links.local(self.form.text("back") or before)
        return "/"

    def page(self, template: str, status: int = 200, **context: Any) -> HTMLResponse:
        problem, notice = self.form.problem, unquote(self.request.cookies.get(_NOTICE, ""))
        context |= {"view": self, "form": self.form, "words": self.words, "_": self.words.html, "notice": notice}
        context["problem"] = formatting.error_message(self.app.server.masker, problem) if problem else None
        html = templating.environment().get_template(template).render(context).encode(errors="backslashreplace")
        # A preview that shows a problem has done its job.
        refused = problem and self.form.posted and not self.form.is_preview
        response = HTMLResponse(html, status_code_for(problem) if problem and refused else status)
        if notice:
            response.delete_cookie(_NOTICE)
        return response

    def done(self, notice: Phrase | None = None, to: str | None = None) -> Response:
        response = RedirectResponse(to or self.back, 303)
        if notice:
            response.set_cookie(_NOTICE, quote(self.words.text(notice)[:300], safe=""), max_age=30, httponly=True)
        return response


class View(PublicView):
    def __init__(self, request: Request, ctx: RequestContext, posted: Any) -> None:
        super().__init__(request, posted)
        self.ctx = ctx

    def page(self, template: str, status: int = 200, **context: Any) -> HTMLResponse:
        """The position comes from the same transaction as the content, so that live updates miss nothing."""
        tx = self.ctx.tx
        open_questions = sum(runs.counts_by_dag(tx, TaskState.AWAITING_INPUT).values())
        return super().page(
            template,
            status,
            ctx=self.ctx,
            position=self.ctx.change_position(),
            open_questions=open_questions,
            **context,
        )

    def masked(self, value: Any, name: str = "") -> Any:
        return masking.mask_value(self.ctx, value, name)


async def _posted(request: Request) -> AsyncIterator[Any]:
    if request.method != "POST":
        yield None
        return
    async with request.form(max_fields=25_000, max_part_size=17 << 20) as form:
        yield form


async def _public_view(request: Request, posted: Annotated[Any, Depends(_posted)]) -> PublicView:
    return PublicView(request, posted)


async def _view(request: Request, ctx: Ctx, posted: Annotated[Any, Depends(_posted)]) -> View:
    return View(request, ctx, posted)


CurrentPublicView = Annotated[PublicView, Depends(_public_view)]
CurrentView = Annotated[View, Depends(_view)]


def find_zone(name: str) -> tzinfo | None:
    with contextlib.suppress(ValueError, LookupError, OSError):
        return ZoneInfo(name) if name else None
    return None


def error_page(request: Request, status: int, detail: str) -> Response:
    view = PublicView(request)
    if status == 401:
        wanted = view.link() if request.method == "GET" else view.back
        return RedirectResponse(links.to("/login", next=None if wanted == "/" else wanted), 303)
    # After a fault of the server's own, the store may not be there to read.
    if status < 500 and (ctx := getattr(request.state, "ctx", None)):
        with contextlib.closing(ctx):
            return View(request, ctx, None).page("refusal.html", status, detail=detail, code=status)
    return view.page("refusal.html", status, detail=detail, code=status)
