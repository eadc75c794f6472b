"""The Admin pages for users, roles and API tokens."""

from fastapi import Response

from windward import auth
from windward.model.access import ADMIN, Permission, TokenKind, User
from windward.model.errors import NotFoundError, WindwardError
from windward.model.i18n import Phrase
from windward.queries import etags, lookups
from windward.web.ui.admin import sections
from windward.web.ui.components.forms import EditForm, FieldError
from windward.web.ui.view import CurrentView, UiRouter, View

router = UiRouter()


@router.page("/admin/users", Permission.ADMINISTER)
def list_users(view: CurrentView) -> Response:
    tx, dags = view.ctx.tx, view.ctx.current_dags()
    users = {user.username: user for user in lookups.list_users(tx)}
    return sections.render_section(
        view,
        "users",
        page=sections.page_of_names(view, users),
        users=users,
        roles={role: [dag.dag_id for dag in dags if role in dag.spec.access_control] for role in auth.list_roles(tx)},
        tokens=[token for token in lookups.list_tokens(tx, view.ctx.now) if token.kind is TokenKind.API],
    )


@router.action("/admin/users/edit", Permission.ADMINISTER)
def edit_user(view: CurrentView) -> Response:
    form, ctx, name = view.form, view.ctx, view.form.raw("id")
    current, etag = User(username=name, roles=["Viewer"], created_at=ctx.now), None
    if name and (not form.posted or any(user.username == name for user in lookups.list_users(ctx.tx))):
        current, etag = auth.get_user(ctx.tx, name), etags.user_etag(ctx.tx, name)
    edit = EditForm(form, etag, {"email": current.email})
    with form.catch_errors():
        if form.is_confirmed():
            if name:
                _update_user(view, edit, current)
            else:
                _create_user(view)
            return view.redirect(Phrase("Saved {name}.", name=name or form.text("name")))
    # A user keeps a role that no DAG refers to any more, so the form must still offer it.
    roles = list(dict.fromkeys([*auth.list_roles(ctx.tx), *current.roles]))
    return view.render("dialogs/user.html", edit=edit, current=current, roles=roles)


@router.action("/admin/users/delete", Permission.ADMINISTER)
def delete_user_form(view: CurrentView) -> Response:
    def delete_user(name: str) -> None:
        if name == view.ctx.user.username:
            raise WindwardError(Phrase("You cannot delete yourself. Ask another Admin."))
        with view.ctx.user_manager() as manager:
            manager.delete_user(name)

    return sections.delete_form(view, "user", delete_user)


@router.action("/admin/tokens/revoke", Permission.ADMINISTER)
def revoke_token_form(view: CurrentView) -> Response:
    short_id = view.form.text("id")[: auth.SHORT_ID_LENGTH]
    tokens = lookups.list_tokens(view.ctx.tx, view.ctx.now)
    token = next((token for token in tokens if token.id[: auth.SHORT_ID_LENGTH] == short_id), None)
    if token is None:
        raise NotFoundError(Phrase("There is no token '{name}'. It may have expired or been revoked.", name=short_id))
    with view.form.catch_errors():
        if view.form.is_confirmed():
            with view.ctx.user_manager() as manager:
                manager.revoke_token(short_id)
            return view.redirect(Phrase("The token {name} is revoked.", name=token.name or short_id))
    return view.render("dialogs/revoke.html", token=token, short_id=short_id)


def _create_user(view: View) -> None:
    form = view.form
    new = User(
        username=form.required("name"), roles=form.get_all("role"), email=form.text("email"), created_at=view.ctx.now
    )
    form.required("password")
    hashed = auth.hash_password(form.raw("password"))
    with view.ctx.user_manager() as manager:
        manager.create_user(new, hashed)


def _update_user(view: View, edit: EditForm, current: User) -> None:
    form, name = view.form, current.username
    etag, roles = edit.checked_etag(), form.get_all("role")
    if name == view.ctx.user.username and ADMIN not in roles:
        raise FieldError("role", Phrase("You cannot remove your own Admin role. Ask another Admin."))
    hashed = auth.hash_password(form.raw("password")) if form.raw("password") else None
    with view.ctx.user_manager() as manager:
        etags.check(etag, etags.user_etag(manager.tx, name))
        manager.set_email(name, edit.line("email"))
        if hashed:
            manager.set_password(name, hashed)
        if set(roles) != set(current.roles):
            manager.set_roles(name, roles)
