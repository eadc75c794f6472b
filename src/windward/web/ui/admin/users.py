"""Users, their roles and their tokens."""

from fastapi import Response

from windward.model.access import ADMIN, ROLES, Right, TokenKind, User
from windward.model.errors import NotFoundError, WindwardError
from windward.model.phrases import Phrase
from windward.scheduler import accounts
from windward.store import accounts as stored
from windward.store import etags
from windward.web.guard import needs
from windward.web.pages.admin import sections
from windward.web.pages.edits import Edit
from windward.web.pages.forms import FieldError
from windward.web.pages.paging import window
from windward.web.pages.view import GET_AND_POST, View, Viewing, routes

router = routes()


@router.get("/admin/users")
@needs(Right.ADMINISTER)
def users(view: Viewing) -> Response:
    tx, dags = view.visit.tx, view.visit.current_dags()
    every = {user.username: user for user in stored.users(tx)}
    return sections.render(
        view,
        "users",
        page=window(view.form, [every[name] for name in sections.matching(view, list(every))], 100),
        roles={role: [dag.dag_id for dag in dags if role in dag.spec.access_control] for role in accounts.roles(tx)},
        built_in=ROLES,
        tokens=[token for token in stored.tokens(tx, view.visit.now) if token.kind is TokenKind.API],
    )


@router.api_route("/admin/users/edit", methods=GET_AND_POST)
@needs(Right.ADMINISTER)
def edit(view: Viewing) -> Response:
    form, visit, name = view.form, view.visit, view.form.raw("id")
    current, etag = User(username=name, roles=["Viewer"], created_at=visit.now), None
    if name and (not form.posted or stored.user(visit.tx, name)):
        current, etag = accounts.user(visit.tx, name), etags.of_user(visit.tx, name)
    edit = Edit(form, etag, {"email": current.email})
    with form.attempt():
        if form.confirms():
            if name:
                _change(view, edit, current)
            else:
                _create(view)
            return view.done(Phrase("Saved {name}.", name=name or form.text("name")))
    # A user keeps a role that no DAG names any longer, so the form has to offer it.
    roles = list(dict.fromkeys([*accounts.roles(visit.tx), *current.roles]))
    return view.page("sheets/user.html", edit=edit, current=current, roles=roles)


def _create(view: View) -> None:
    form = view.form
    new = User(
        username=form.needed("name"), roles=form.every("role"), email=form.text("email"), created_at=view.visit.now
    )
    form.needed("password")
    hashed = accounts.hash_of(form.raw("password"))
    with view.visit.registry() as registry:
        registry.create_user(new, hashed)


def _change(view: View, edit: Edit, current: User) -> None:
    form, name = view.form, current.username
    etag, roles = edit.checked_etag(), form.every("role")
    if name == view.visit.user.username and ADMIN not in roles:
        raise FieldError("role", Phrase("You cannot take Admin from yourself. Ask another Admin."))
    hashed = accounts.hash_of(form.raw("password")) if form.raw("password") else None
    with view.visit.registry() as registry:
        etags.check(etag, etags.of_user(registry.tx, name))
        registry.set_email(name, edit.line("email"))
        if hashed:
            registry.set_password(name, hashed)
        if set(roles) != set(current.roles):
            registry.set_roles(name, roles)


@router.api_route("/admin/users/delete", methods=GET_AND_POST)
@needs(Right.ADMINISTER)
def delete(view: Viewing) -> Response:
    def delete_user(name: str) -> None:
        if name == view.visit.user.username:
            raise WindwardError(Phrase("You cannot delete yourself. Ask another Admin."))
        with view.visit.registry() as registry:
            registry.delete_user(name)

    return sections.deleting(view, "user", delete_user)


@router.api_route("/admin/tokens/revoke", methods=GET_AND_POST)
@needs(Right.ADMINISTER)
def revoke(view: Viewing) -> Response:
    short_id = view.form.text("id")[: accounts.SHORT_ID]
    tokens = stored.tokens(view.visit.tx, view.visit.now)
    token = next((token for token in tokens if token.id[: accounts.SHORT_ID] == short_id), None)
    if token is None:
        raise NotFoundError(Phrase("There is no token '{name}'. It may have expired or been revoked.", name=short_id))
    with view.form.attempt():
        if view.form.confirms():
            with view.visit.registry() as registry:
                registry.revoke(short_id)
            return view.done(Phrase("The token {name} is revoked.", name=token.name or short_id))
    return view.page("sheets/revoke.html", token=token, short_id=short_id)
