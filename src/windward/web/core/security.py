"""Authenticate each request, and check the right that its route declares."""

import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from enum import Enum, auto
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from windward import auth as passwords
from windward.auth import UserManager
from windward.model.access import DAG_PERMISSIONS, Permission, TokenKind, User
from windward.model.errors import ForbiddenError, WindwardError
from windward.model.i18n import Phrase
from windward.model.ids import digest
from windward.store import auth
from windward.store.db.database import Transaction
from windward.web.core.context import ANY, RequestContext
from windward.web.core.state import AppState


class NotLoggedInError(WindwardError):
    pass


def log_in(site: AppState, username: str, password: str, address: str) -> str:
    with site.store.read() as tx:
        stored = auth.password_hash(tx, username)
    site.throttle.attempt(username, address, time.monotonic(), password_hash=stored)
    right = passwords.verify_password(password, stored)
    with site.store.write() as tx:
        # The password may have been reset while it was being checked.
        if right and auth.password_hash(tx, username) == stored:
            site.throttle.succeeded(username, address)
            return _begin(site, tx, username)
        if stored:  # An unknown name is not recorded, since it is often a password in the wrong box.
            auth.add_audit_entry(tx, datetime.now(UTC), username, "failed_login")
    raise NotLoggedInError(Phrase("The username or the password is wrong."))


def check_password(site: AppState, username: str, password: str, address: str, stored: str | None) -> bool:
    """Check the password of a user who is logged in. A wrong one counts towards the limit on failed logins."""
    site.throttle.attempt(username, address, time.monotonic(), password_hash=stored)
    if not passwords.verify_password(password, stored):
        return False
    site.throttle.succeeded(username, address)
    return True


def log_in_by_link(site: AppState, secret: str) -> str:
    """A link is good once."""
    with site.store.write() as tx:
        if user := auth.token_user(tx, digest(secret), [TokenKind.LINK], datetime.now(UTC)):
            auth.delete_token(tx, digest(secret))
            return _begin(site, tx, user.username)
    raise NotLoggedInError(Phrase("That link was used already, or is over an hour old. Log in with a password."))


def log_out(site: AppState, secret: str) -> None:
    with site.store.write() as tx:
        if user := auth.token_user(tx, digest(secret), [TokenKind.LOGIN], datetime.now(UTC)):
            auth.delete_token(tx, digest(secret))
            auth.add_audit_entry(tx, datetime.now(UTC), user.username, "logout")


def cookie_name(site: AppState) -> str:
    """Browsers share a host's cookies among its ports, and so among instances."""
    return f"windward_{digest(str(site.settings.home))[:8]}"


def user_for_token(tx: Transaction, secret: str) -> User | None:
    return auth.token_user(tx, digest(secret), [TokenKind.API, TokenKind.LOGIN], datetime.now(UTC))


def login_lifetime(site: AppState) -> timedelta:
    return timedelta(seconds=site.settings.api_auth.jwt_expiration_time)


def _begin(site: AppState, tx: Transaction, username: str) -> str:
    return UserManager(tx, username, datetime.now(UTC)).create_token(username, TokenKind.LOGIN, login_lifetime(site))


F = TypeVar("F", bound=Callable[..., Any])


class Open(Enum):
    TO_ALL = auto()
    TO_USERS = auto()


REQUIRED_RIGHTS: dict[Callable[..., Any], Permission | Open] = {}

_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def requires(right: Permission | Open) -> Callable[[F], F]:
    """A right over DAGs is checked on the DAG in the path. With none there, it is needed on some DAG."""

    def declare(endpoint: F) -> F:
        REQUIRED_RIGHTS[endpoint] = right
        return endpoint

    return declare


async def app_state(request: Request) -> AppState:
    site: AppState = request.app.state.site
    return site


App = Annotated[AppState, Depends(app_state)]


def authorize(request: Request, site: App, bearer: _Bearer) -> Iterator[RequestContext | None]:
    if (need := REQUIRED_RIGHTS.get(request.scope["endpoint"])) is None:
        raise ForbiddenError("Nobody may use this address.")
    if request.method not in ("GET", "HEAD") and not bearer and not _is_from_here(request, site):
        raise ForbiddenError("The request came from a page of another site, so nothing was changed.")
    if need is Open.TO_ALL:
        yield None
        return
    visit = _visit(site, bearer.credentials if bearer else request.cookies.get(cookie_name(site)))
    request.state.visit = visit  # For the page that tells of a refusal.
    try:
        if isinstance(need, Permission):
            _check(visit, need, request.path_params.get("dag_id", ANY))
        yield visit
    except Exception as error:
        visit.close(error)
        raise
    finally:
        visit.close()


Ctx = Annotated[RequestContext, Depends(authorize)]


def _is_from_here(request: Request, site: AppState) -> bool:
    """A browser sends at least one of these headers with a write. Without either, no page is behind it."""
    if fetched := request.headers.get("sec-fetch-site"):
        return fetched in ("same-origin", "none")
    origin, own = request.headers.get("origin"), (request.headers.get("host"), urlsplit(site.settings.base_url).netloc)
    return origin is None or origin.partition("://")[2] in own


def _visit(site: AppState, secret: str | None) -> RequestContext:
    if not secret:
        raise NotLoggedInError("Log in first: POST /auth/token gives a token for `Authorization: Bearer`.")
    with site.store.read() as tx:
        if user := user_for_token(tx, secret):
            return RequestContext(site, user, secret)
    raise NotLoggedInError("The token is unknown, has expired or was revoked. POST /auth/token gives another.")


def _check(visit: RequestContext, right: Permission, dag_id: str) -> None:
    if right not in DAG_PERMISSIONS.values():
        visit.require(right)
        if dag_id != ANY:
            visit.dag(dag_id)
    elif dag_id != ANY:
        visit.dag(dag_id, right)
    elif not (visit.may(right) or visit.dags(right)):
        visit.require(right)
