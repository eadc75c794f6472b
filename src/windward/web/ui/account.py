"""Logging in and out, and a reader's preferences."""

import zoneinfo
from functools import cache

from fastapi import Response

from windward.model.phrases import Phrase
from windward.web import logins
from windward.web.guard import Open, needs
from windward.web.pages import links
from windward.web.pages.forms import FieldError
from windward.web.pages.view import GET_AND_POST, PublicView, PublicViewing, Viewing, routes, zone_named

router = routes()


@router.api_route("/login", methods=GET_AND_POST)
@needs(Open.TO_ALL)
def login(view: PublicViewing) -> Response:
    form, site, client = view.form, view.site, view.request.client
    with form.attempt():
        if form.posted:
            address = client.host if client else ""
            return _enter(view, logins.log_in(site, form.text("username"), form.raw("password"), address))
        if form.text("token"):
            return _enter(view, logins.follow_link(site, form.text("token")))
    return view.page("login.html")


@router.post("/logout")
@needs(Open.TO_USERS)
def logout(view: Viewing) -> Response:
    logins.log_out(view.site, view.visit.token)
    response = view.done(to="/login")
    response.delete_cookie(logins.cookie_name(view.site))
    return response


@router.api_route("/preferences", methods=GET_AND_POST)
@needs(Open.TO_ALL)
def preferences(view: PublicViewing) -> Response:
    """They are kept in the browser, so they hold on the login page too."""
    form = view.form
    with form.attempt():
        if form.confirms():
            if form.text("zone") and not zone_named(form.text("zone")):
                raise FieldError("zone", Phrase("There is no such time zone. Choose one from the list."))
            response = view.done()
            for name in form.given.keys() & {"language", "zone", "theme", "keys"}:
                view.keep_preference(response, name, form.text(name)[:64])
            return response
    return view.page("sheets/preferences.html", zones=_zones())


@router.get("/keys")
@needs(Open.TO_USERS)
def keys(view: Viewing) -> Response:
    return view.page("sheets/keys.html")


def _enter(view: PublicView, token: str) -> Response:
    site, response = view.site, view.done(to=links.local(view.form.text("next")))
    secure = view.request.url.scheme == "https" or site.settings.base_url.startswith("https:")
    seconds = int(logins.lifetime(site).total_seconds())
    response.set_cookie(logins.cookie_name(site), token, seconds, httponly=True, samesite="lax", secure=secure)
    return response


@cache
def _zones() -> list[str]:
    return sorted(zoneinfo.available_timezones() - {"localtime", "Factory"})
