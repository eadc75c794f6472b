"""Logging in and out, and a reader's preferences."""

import contextlib
import zoneinfo
from functools import cache

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from windward.model.phrases import Phrase
from windward.web import logins
from windward.web.guard import Open, needs
from windward.web.pages import links
from windward.web.pages.forms import FieldError
from windward.web.pages.view import BOTH, Frame, Framed, View, Viewing, routes, zone_named

router = routes()


@router.api_route("/login", methods=BOTH)
@needs(Open.TO_ALL)
def login(frame: Framed) -> Response:
    form, site, client = frame.form, frame.site, frame.request.client
    with form.attempt():
        if form.posted:
            address = client.host if client else ""
            return _enter(frame, logins.log_in(site, form.text("username"), form.raw("password"), address))
        if form.text("token"):
            return _enter(frame, logins.follow_link(site, form.text("token")))
    return frame.page("login.html")


@router.post("/logout")
@needs(Open.TO_USERS)
def logout(view: Viewing) -> Response:
    logins.log_out(view.site, view.visit.token)
    response = view.done(to="/login")
    response.delete_cookie(logins.cookie_name(view.site))
    return response


@router.api_route("/preferences", methods=BOTH)
@needs(Open.TO_ALL)
def preferences(frame: Framed) -> Response:
    """They are kept in the browser, so they hold on the login page too."""
    form = frame.form
    with form.attempt():
        if form.confirms():
            if form.text("zone") and not zone_named(form.text("zone")):
                raise FieldError("zone", Phrase("There is no such time zone. Choose one from the list."))
            response = frame.done()
            for name in form.given.keys() & {"language", "zone", "theme", "keys"}:
                frame.keep_preference(response, name, form.text(name)[:64])
            return response
    return frame.page("sheets/preferences.html", zones=_zones())


@router.get("/keys")
@needs(Open.TO_USERS)
def keys(view: Viewing) -> Response:
    return view.page("sheets/keys.html")


def refusal(request: Request, status: int, detail: str) -> Response:
    frame = Frame(request)
    if status == 401:
        wanted = frame.link() if request.method == "GET" else frame.back
        return RedirectResponse(links.to("/login", next=None if wanted == "/" else wanted), 303)
    # After a fault of the server's own, the store may not be there to read.
    if status < 500 and (visit := getattr(request.state, "visit", None)):
        with contextlib.closing(visit):
            return View(request, visit, None).page("refusal.html", status, detail=detail, code=status)
    return frame.page("refusal.html", status, detail=detail, code=status)


def _enter(frame: Frame, token: str) -> Response:
    site, response = frame.site, frame.done(to=links.local(frame.form.text("next")))
    secure = frame.request.url.scheme == "https" or site.settings.base_url.startswith("https:")
    seconds = int(logins.lifetime(site).total_seconds())
    response.set_cookie(logins.cookie_name(site), token, seconds, httponly=True, samesite="lax", secure=secure)
    return response


@cache
def _zones() -> list[str]:
    return sorted(zoneinfo.available_timezones() - {"localtime", "Factory"})
