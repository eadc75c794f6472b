"""Users, their roles and their tokens."""

from fastapi import Response

from windward import auth
from windward.model.access import ADMIN, ROLES, Permission, TokenKind, User
from windward.model.errors import NotFoundError, WindwardError
from windward.model.i18n import Phrase
from windward.queries import etags, lookups
from windward.web.core.security import requires
from windward.web.ui.admin import sections
from windward.web.ui.components.forms import EditForm, FieldError, paginate
from windward.web.ui.view import GET_AND_POST, CurrentView, View, ui_router

router = ui_router()


@router.get("/admin/users")
@requires(Permission.ADMINISTER)
def users(view: CurrentView) -> Response:
    tx, dags = view.ctx.tx, view.ctx.current_dags()
    every = {user.username: user for user in lookups.list_users(tx)}
    return sections.render_section(
        view,
        "users",
        page=paginate(view.form, [every[name] for name in sections.filter_names(view, list(every))], 100),
        roles={role: [dag.dag_id for dag in dags if role in dag.spec.access_control] for role in auth.list_roles(tx)},
        built_in=ROLES,
        tokens=[token for token in lookups.list_tokens(tx, view.ctx.now) if token.kind is TokenKind.API],
    )


@router.api_route("/admin/users/edit", methods=GET_AND_POST)
@requires(Permission.ADMINISTER)
def edit(view: CurrentView) -> Response:
    form, ctx, name = view.form, view.ctx, view.form.raw("id")
    current, etag = User(username=name, roles=["Viewer"], created_at=ctx.now), None
    if name and (not form.posted or any(user.username == name for user in lookups.list_users(ctx.tx))):
        current, etag = auth.get_user(ctx.tx, name), etags.user_etag(ctx.tx, name)
    edit = EditForm(form, etag, {"email": current.email})
    with form.attempt():
        if form.confirms():
            if name:
                _change(view, edit, current)
            else:
                _create(view)
            return view.done(Phrase("Saved {name}.", name=name or form.text("name")))
    # A user keeps a role that no DAG names any longer, so the form has to offer it.
    roles = list(dict.fromkeys([*auth.list_roles(ctx.tx), *current.roles]))
    return view.page("sheets/user.html", edit=edit, current=current, roles=roles)


def _create(view: View) -> None:
    form = view.form
    new = User(
        username=form.needed("name"), roles=form.every("role"), email=form.text("email"), created_at=view.ctx.now
    )
    form.needed("password")
    hashed = auth.hash_password(form.raw("password"))
    with view.ctx.user_manager() as registry:
        registry.create_user(new, hashed)


def _change(view: View, edit: EditForm, current: User) -> None:
    form, name = view.form, current.username
    etag, roles = edit.checked_etag(), form.every("role")
    if name == view.ctx.user.username and ADMIN not in roles:
        raise FieldError("role", Phrase("You cannot take Admin from yourself. Ask another Admin."))
    hashed = auth.hash_password(form.raw("password")) if form.raw("password") else None
    with view.ctx.user_manager() as registry:
        etags.check(etag, etags.user_etag(registry.tx, name))
        registry.set_email(name, edit.line("email"))
        if hashed:
            registry.set_password(name, hashed)
        if set(roles) != set(current.roles):
            registry.set_roles(name, roles)


@router.api_route("/admin/users/delete", methods=GET_AND_POST)
@requires(Permission.ADMINISTER)
def delete(view: CurrentView) -> Response:
    def delete_user(name: str) -> None:
        if name == view.ctx.user.username:
            raise WindwardError(Phrase("You cannot delete yourself. Ask another Admin."))
        with view.ctx.user_manager() as registry:
            registry.delete_user(name)

    return sections.delete_form(view, "user", delete_user)


@router.api_route("/admin/tokens/revoke", methods=GET_AND_POST)
@requires(Permission.ADMINISTER)
def revoke(view: CurrentView) -> Response:
    short_id = view.form.text("id")[: auth.SHORT_ID_LENGTH]
    tokens = lookups.list_tokens(view.ctx.tx, view.ctx.now)
    token = next((token for token in tokens if token.id[: auth.SHORT_ID_LENGTH] == short_id), None)
    if token is None:
        raise NotFoundError(Phrase("There is no token '{name}'. It may have expired or been revoked.", name=short_id))
    with view.form.attempt():
        if view.form.confirms():
            with view.ctx.user_manager() as registry:
                registry.revoke_token(short_id)
            return view.done(Phrase("The token {name} is revoked.", name=token.name or short_id))
    return view.page("sheets/revoke.html", token=token, short_id=short_id)
