"""The form in which users change their own email and password."""

from fastapi import Response

from windward.model.ids import digest
from windward.model.phrases import Phrase
from windward.scheduler import accounts
from windward.store import accounts as stored
from windward.store import etags
from windward.web import logins
from windward.web.guard import Open, needs
from windward.web.pages.edits import Edit
from windward.web.pages.forms import FieldError
from windward.web.pages.view import GET_AND_POST, View, Viewing, routes

router = routes()


@router.api_route("/account", methods=GET_AND_POST)
@needs(Open.TO_USERS)
def account(view: Viewing) -> Response:
    form, visit = view.form, view.visit
    user = accounts.user(visit.tx, visit.user.username)
    edit = Edit(form, etags.of_user(visit.tx, user.username), {"email": user.email})
    with form.attempt():
        if form.confirms():
            etag = edit.checked_etag()
            _check_current_password(view)
            if form.raw("password") != form.raw("repeated"):
                raise FieldError("repeated", Phrase("The two new passwords differ."))
            hashed = accounts.hash_of(form.raw("password")) if form.raw("password") else None
            with visit.registry() as registry:
                etags.check(etag, etags.of_user(registry.tx, user.username))
                registry.set_email(user.username, edit.line("email"))
                if hashed:
                    registry.set_password(user.username, hashed, keep_token=digest(visit.token))
            return view.done(Phrase("Saved {name}.", name=user.username))
    return view.page("sheets/account.html", edit=edit)


def _check_current_password(view: View) -> None:
    username, password = view.visit.user.username, view.form.raw("current_password")
    if not password:
        raise FieldError("current_password", Phrase("Fill in the field that is marked."))
    address = view.request.client.host if view.request.client else ""
    if not logins.check_password(view.site, username, password, address, stored.password_hash(view.visit.tx, username)):
        raise FieldError("current_password", Phrase("The current password is wrong."))
