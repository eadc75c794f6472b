"""Users, their roles and their tokens."""

from fastapi import Response

from windward.model.access import ADMIN, ROLES, Right, TokenKind, User
from windward.model.errors import WindwardError
from windward.model.phrases import Phrase
from windward.scheduler import accounts
from windward.store import accounts as stored
from windward.web.guard import needs
from windward.web.pages.admin import sections
from windward.web.pages.forms import FieldError
from windward.web.pages.paging import window
from windward.web.pages.view import GET_AND_POST, Viewing, routes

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
        roles={role: [dag.dag_id for dag in dags if role in dag.spec.grants] for role in accounts.roles(tx)},
        built_in=ROLES,
        tokens=[token for token in stored.tokens(tx, view.visit.now) if token.kind is TokenKind.API],
    )


@router.api_route("/admin/users/edit", methods=GET_AND_POST)
@needs(Right.ADMINISTER)
def edit(view: Viewing) -> Response:
    form, visit, name = view.form, view.visit, view.form.raw("id")
    current = accounts.user(visit.tx, name) if name else User(username="", roles=["Viewer"], created_at=visit.now)
    with form.attempt():
        if form.confirms():
            username, roles = name or form.needed("name"), form.every("role")
            if name == visit.user.username and ADMIN not in roles:
                raise FieldError("role", Phrase("You cannot take Admin from yourself. Ask another Admin."))
            if not name:
                form.needed("password")
            hashed = accounts.hash_of(form.raw("password")) if form.raw("password") else None
            with visit.registry() as registry:
                if hashed and not name:
                    registry.create_user(
                        User(username=username, roles=roles, email=form.text("email"), created_at=visit.now), hashed
                    )
                elif hashed:
                    registry.set_password(name, hashed)
                if name and roles != current.roles:
                    registry.set_roles(name, roles)
            return view.done(Phrase("Saved {name}.", name=username))
    return view.page("sheets/user.html", current=current, roles=accounts.roles(visit.tx))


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
    with view.form.attempt():
        if view.form.confirms():
            with view.visit.registry() as registry:
                registry.revoke(view.form.text("id"))
            return view.done(Phrase("The token is revoked."))
    return view.page("sheets/revoke.html")
