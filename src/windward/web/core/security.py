"""The one gate that every request passes. A route that does not say what it needs is closed to all."""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from windward.model.access import OVER_DAGS, Right
from windward.model.errors import ForbiddenError
from windward.web import logins
from windward.web.site import Site
from windward.web.visit import ANY, Visit

F = TypeVar("F", bound=Callable[..., Any])


class Open(Enum):
    TO_ALL = auto()
    TO_USERS = auto()


NEEDS: dict[Callable[..., Any], Right | Open] = {}

_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def needs(right: Right | Open) -> Callable[[F], F]:
    """A right over DAGs is checked on the DAG in the path. With none there, it is needed on some DAG."""

    def declare(endpoint: F) -> F:
        NEEDS[endpoint] = right
        return endpoint

    return declare


async def site_of(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


Here = Annotated[Site, Depends(site_of)]


def admit(request: Request, site: Here, bearer: _Bearer) -> Iterator[Visit | None]:
    if (need := NEEDS.get(request.scope["endpoint"])) is None:
        raise ForbiddenError("Nobody may use this address.")
    if request.method not in ("GET", "HEAD") and not bearer and not _is_from_here(request, site):
        raise ForbiddenError("The request came from a page of another site, so nothing was changed.")
    if need is Open.TO_ALL:
        yield None
        return
    visit = _visit(site, bearer.credentials if bearer else request.cookies.get(logins.cookie_name(site)))
    request.state.visit = visit  # For the page that tells of a refusal.
    try:
        if isinstance(need, Right):
            _check(visit, need, request.path_params.get("dag_id", ANY))
        yield visit
    except Exception as error:
        visit.close(error)
        raise
    finally:
        visit.close()


Visiting = Annotated[Visit, Depends(admit)]


def _is_from_here(request: Request, site: Site) -> bool:
    """A browser sends at least one of these headers with a write. Without either, no page is behind it."""
    if fetched := request.headers.get("sec-fetch-site"):
        return fetched in ("same-origin", "none")
    origin, own = request.headers.get("origin"), (request.headers.get("host"), urlsplit(site.settings.base_url).netloc)
    return origin is None or origin.partition("://")[2] in own


def _visit(site: Site, secret: str | None) -> Visit:
    if not secret:
        raise logins.NotLoggedInError("Log in first: POST /auth/token gives a token for `Authorization: Bearer`.")
    with site.store.read() as tx:
        if user := logins.holder(tx, secret):
            return Visit(site, user, secret)
    raise logins.NotLoggedInError("The token is unknown, has expired or was revoked. POST /auth/token gives another.")


def _check(visit: Visit, right: Right, dag_id: str) -> None:
    if right not in OVER_DAGS.values():
        visit.require(right)
        if dag_id != ANY:
            visit.dag(dag_id)
    elif dag_id != ANY:
        visit.dag(dag_id, right)
    elif not (visit.may(right) or visit.dags(right)):
        visit.require(right)
