"""Logging in and out, and the user's own preferences, password and email."""

import zoneinfo
from functools import cache

from fastapi import Response

from windward import auth
from windward.model.i18n import Phrase
from windward.model.ids import digest
from windward.queries import etags
from windward.web.core import security
from windward.web.core.security import RouteAccess
from windward.web.ui import links
from windward.web.ui.components.forms import EditForm, FieldError
from windward.web.ui.view import CurrentPublicView, CurrentView, PublicView, UiRouter, View, find_zone

router = UiRouter()


@router.action("/login", RouteAccess.TO_ALL)
def login(view: CurrentPublicView) -> Response:
    form, logins = view.form, view.app.logins
    with form.catch_errors():
        if form.posted:
            token = logins.log_in(form.text("username"), form.raw("password"), _client_address(view))
            return _start_session(view, token)
        if form.text("token"):
            return _start_session(view, logins.log_in_by_link(form.text("token")))
    return view.render("login.html")


@router.post("/logout", RouteAccess.TO_USERS)
def logout(view: CurrentView) -> Response:
    view.app.logins.log_out(view.ctx.token)
    response = view.redirect(to="/login")
    response.delete_cookie(security.cookie_name(view.app))
    return response


@router.action("/preferences", RouteAccess.TO_ALL)
def preferences(view: CurrentPublicView) -> Response:
    """Edit the user's preferences. They are stored in cookies, so they apply to the login page too."""
    form = view.form
    with form.catch_errors():
        if form.is_confirmed():
            if form.text("zone") and not find_zone(form.text("zone")):
                raise FieldError("zone", Phrase("There is no such time zone. Choose one from the list."))
            response = view.redirect()
            for name in form.data.keys() & {"language", "zone", "theme", "keys"}:
                view.set_preference(response, name, form.text(name)[:64])
            return response
    return view.render("dialogs/preferences.html", zones=_zone_names())


@router.get("/keys", RouteAccess.TO_USERS)
def keys(view: CurrentView) -> Response:
    return view.render("dialogs/keys.html")


@router.action("/account", RouteAccess.TO_USERS)
def account(view: CurrentView) -> Response:
    form, ctx = view.form, view.ctx
    user = auth.get_user(ctx.tx, ctx.user.username)
    edit = EditForm(form, etags.user_etag(ctx.tx, user.username), {"email": user.email})
    with form.catch_errors():
        if form.is_confirmed():
            etag = edit.checked_etag()
            _check_current_password(view)
            if form.raw("password") != form.raw("repeated"):
                raise FieldError("repeated", Phrase("The new passwords do not match."))
            hashed = auth.hash_password(form.raw("password")) if form.raw("password") else None
            with ctx.user_manager() as manager:
                etags.check(etag, etags.user_etag(manager.tx, user.username))
                manager.set_email(user.username, edit.line("email"))
                if hashed:
                    manager.set_password(user.username, hashed, keep_token=digest(ctx.token))
            return view.redirect(Phrase("Saved {name}.", name=user.username))
    return view.render("dialogs/account.html", edit=edit)


def _start_session(view: PublicView, token: str) -> Response:
    """Set the login cookie, and redirect to the page that the user wanted."""
    app, response = view.app, view.redirect(to=links.local(view.form.text("next")))
    secure = view.request.url.scheme == "https" or app.settings.base_url.startswith("https:")
    seconds = int(app.logins.lifetime.total_seconds())
    response.set_cookie(security.cookie_name(app), token, seconds, httponly=True, samesite="lax", secure=secure)
    return response


@cache
def _zone_names() -> list[str]:
    return sorted(zoneinfo.available_timezones() - {"localtime", "Factory"})


def _check_current_password(view: View) -> None:
    username, password = view.ctx.user.username, view.form.raw("current_password")
    if not password:
        raise FieldError("current_password", Phrase("Fill in the highlighted field."))
    if not view.app.logins.check_password(username, password, _client_address(view)):
        raise FieldError("current_password", Phrase("The current password is wrong."))


def _client_address(view: PublicView) -> str:
    return view.request.client.host if view.request.client else ""
