"""Authenticate each request, and check the permission that its route declares."""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from windward.auth import NotLoggedInError
from windward.model.access import DAG_PERMISSIONS, Permission
from windward.model.errors import ForbiddenError
from windward.model.ids import digest
from windward.web.core.context import ANY, AppState, RequestContext

F = TypeVar("F", bound=Callable[..., Any])


class RouteAccess(Enum):
    """Who may use a route that needs no permission."""

    TO_ALL = auto()
    TO_USERS = auto()


Requirement = Permission | RouteAccess
_requirements: dict[Callable[..., Any], Requirement] = {}


class Router:
    """A group of routes, each of which declares what it requires. A route that declares nothing rejects every request.

    A DAG permission is checked on the DAG in the path. If the path has none, the user needs it on at least one DAG.
    """

    def __init__(self, **options: Any) -> None:
        self.api_router = APIRouter(**options)

    def route(self, methods: list[str], path: str, requirement: Requirement, **options: Any) -> Callable[[F], F]:
        """Return a decorator that adds a route. The options are those of FastAPI."""

        def add(endpoint: F) -> F:
            declared = _requirements.setdefault(endpoint, requirement)
            assert declared is requirement, "All the paths of one endpoint must require the same."
            self.api_router.add_api_route(path, endpoint, methods=methods, **options)
            return endpoint

        return add

    def get(self, path: str, requirement: Requirement, **options: Any) -> Callable[[F], F]:
        return self.route(["GET"], path, requirement, **options)

    def post(self, path: str, requirement: Requirement, **options: Any) -> Callable[[F], F]:
        return self.route(["POST"], path, requirement, **options)

    def put(self, path: str, requirement: Requirement, **options: Any) -> Callable[[F], F]:
        return self.route(["PUT"], path, requirement, **options)

    def patch(self, path: str, requirement: Requirement, **options: Any) -> Callable[[F], F]:
        return self.route(["PATCH"], path, requirement, **options)

    def delete(self, path: str, requirement: Requirement) -> Callable[[F], F]:
        return self.route(["DELETE"], path, requirement, status_code=204)


def cookie_name(app: AppState) -> str:
    """Return the name of the login cookie. It differs by home, since browsers share cookies among a host's ports."""
    return f"windward_{digest(str(app.settings.home))[:8]}"


async def _app_state(request: Request) -> AppState:
    app: AppState = request.app.state.app
    return app


App = Annotated[AppState, Depends(_app_state)]
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def authorize(request: Request, app: App, bearer: _Bearer) -> Iterator[RequestContext | None]:
    """Check a request against its route's requirement, and yield its context. Every route depends on this."""
    requirement = _requirements.get(request.scope["endpoint"])
    if requirement is None:
        raise ForbiddenError("This route declares no permission, so nobody may use it.")
    if request.method not in ("GET", "HEAD") and not bearer and not _is_same_origin(request, app):
        raise ForbiddenError("The request came from a page of another site, so nothing was changed.")
    if requirement is RouteAccess.TO_ALL:
        yield None
        return
    ctx = _authenticate(app, bearer.credentials if bearer else request.cookies.get(cookie_name(app)))
    request.state.ctx = ctx  # For the error page.
    try:
        if isinstance(requirement, Permission):
            _check_permission(ctx, requirement, request.path_params.get("dag_id", ANY))
        yield ctx
    except Exception as error:
        ctx.close(error)
        raise
    finally:
        ctx.close()


Ctx = Annotated[RequestContext, Depends(authorize)]


def _is_same_origin(request: Request, app: AppState) -> bool:
    """Return whether a request comes from one of this server's pages, or not from a browser at all."""
    # A browser sends at least one of these two headers with a write.
    if fetch_site := request.headers.get("sec-fetch-site"):
        return fetch_site in ("same-origin", "none")
    origin = request.headers.get("origin")
    own_hosts = (request.headers.get("host"), urlsplit(app.settings.base_url).netloc)
    return origin is None or origin.partition("://")[2] in own_hosts


def _authenticate(app: AppState, token: str | None) -> RequestContext:
    if not token:
        raise NotLoggedInError("Log in first: POST /auth/token gives a token for `Authorization: Bearer`.")
    if (user := app.logins.user_for_token(token)) is None:
        raise NotLoggedInError("The token is unknown, has expired or was revoked. POST /auth/token gives another.")
    return RequestContext(app, user, token)


def _check_permission(ctx: RequestContext, permission: Permission, dag_id: str) -> None:
    if permission not in DAG_PERMISSIONS.values():
        ctx.require(permission)
        if dag_id != ANY:
            ctx.dag(dag_id)
    elif dag_id != ANY:
        ctx.dag(dag_id, permission)
    elif not (ctx.may(permission) or ctx.dags(permission)):
        ctx.require(permission)
