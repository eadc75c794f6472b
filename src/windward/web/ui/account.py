"""Logging in and out, and a reader's preferences."""

import zoneinfo
from functools import cache

from fastapi import Response

from windward import auth
from windward.model.i18n import Phrase
from windward.model.ids import digest
from windward.queries import etags
from windward.web.core import security
from windward.web.core.security import Open, requires
from windward.web.ui import links
from windward.web.ui.components.forms import EditForm, FieldError
from windward.web.ui.view import GET_AND_POST, CurrentPublicView, CurrentView, PublicView, View, find_zone, ui_router

login_router = ui_router()


@login_router.api_route("/login", methods=GET_AND_POST)
@requires(Open.TO_ALL)
def login(view: CurrentPublicView) -> Response:
    form, app, client = view.form, view.app, view.request.client
    with form.attempt():
        if form.posted:
            address = client.host if client else ""
            return _enter(view, app.logins.log_in(form.text("username"), form.raw("password"), address))
        if form.text("token"):
            return _enter(view, app.logins.log_in_by_link(form.text("token")))
    return view.page("login.html")


@login_router.post("/logout")
@requires(Open.TO_USERS)
def logout(view: CurrentView) -> Response:
    view.app.logins.log_out(view.ctx.token)
    response = view.done(to="/login")
    response.delete_cookie(security.cookie_name(view.app))
    return response


@login_router.api_route("/preferences", methods=GET_AND_POST)
@requires(Open.TO_ALL)
def preferences(view: CurrentPublicView) -> Response:
    """They are kept in the browser, so they hold on the login page too."""
    form = view.form
    with form.attempt():
        if form.confirms():
            if form.text("zone") and not find_zone(form.text("zone")):
                raise FieldError("zone", Phrase("There is no such time zone. Choose one from the list."))
            response = view.done()
            for name in form.given.keys() & {"language", "zone", "theme", "keys"}:
                view.keep_preference(response, name, form.text(name)[:64])
            return response
    return view.page("sheets/preferences.html", zones=_zones())


@login_router.get("/keys")
@requires(Open.TO_USERS)
def keys(view: CurrentView) -> Response:
    return view.page("sheets/keys.html")


def _enter(view: PublicView, token: str) -> Response:
    app, response = view.app, view.done(to=links.local(view.form.text("next")))
    secure = view.request.url.scheme == "https" or app.settings.base_url.startswith("https:")
    seconds = int(app.logins.lifetime.total_seconds())
    response.set_cookie(security.cookie_name(app), token, seconds, httponly=True, samesite="lax", secure=secure)
    return response


@cache
def _zones() -> list[str]:
    return sorted(zoneinfo.available_timezones() - {"localtime", "Factory"})


router = ui_router()


@router.api_route("/account", methods=GET_AND_POST)
@requires(Open.TO_USERS)
def account(view: CurrentView) -> Response:
    form, ctx = view.form, view.ctx
    user = auth.get_user(ctx.tx, ctx.user.username)
    edit = EditForm(form, etags.user_etag(ctx.tx, user.username), {"email": user.email})
    with form.attempt():
        if form.confirms():
            etag = edit.checked_etag()
            _check_current_password(view)
            if form.raw("password") != form.raw("repeated"):
                raise FieldError("repeated", Phrase("The two new passwords differ."))
            hashed = auth.hash_password(form.raw("password")) if form.raw("password") else None
            with ctx.user_manager() as registry:
                etags.check(etag, etags.user_etag(registry.tx, user.username))
                registry.set_email(user.username, edit.line("email"))
                if hashed:
                    registry.set_password(user.username, hashed, keep_token=digest(ctx.token))
            return view.done(Phrase("Saved {name}.", name=user.username))
    return view.page("sheets/account.html", edit=edit)


def _check_current_password(view: View) -> None:
    username, password = view.ctx.user.username, view.form.raw("current_password")
    if not password:
        raise FieldError("current_password", Phrase("Fill in the field that is marked."))
    address = view.request.client.host if view.request.client else ""
    if not view.app.logins.check_password(username, password, address):
        raise FieldError("current_password", Phrase("The current password is wrong."))
