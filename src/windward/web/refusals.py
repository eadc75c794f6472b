"""What a request gets when it cannot be granted."""

import logging
import uuid

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

from windward.model.errors import ConflictError, ForbiddenError, NotFoundError, WindwardError
from windward.store.database import StoreUnavailableError
from windward.web.logins import NotLoggedInError
from windward.web.showing import printable
from windward.web.throttle import TooManyAttemptsError

log = logging.getLogger(__name__)

_STATUSES = {
    NotLoggedInError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    ConflictError: 409,
    TooManyAttemptsError: 429,
    StoreUnavailableError: 503,
}


def status_of(error: WindwardError) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 400)


def install(app: FastAPI) -> None:
    for kind in (WindwardError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)


def _refuse(request: Request, error: Exception) -> Response:
    headers = {}
    detail: object
    match error:
        case RequestValidationError():
            # Not the input, which may be a password or a megabyte.
            status, detail = (
                422,
                [{name: each[name] for name in ("loc", "msg", "type")} for each in error.errors()[:20]],
            )
        case HTTPException():
            status, detail, headers = error.status_code, error.detail, dict(error.headers or {})
        case WindwardError():
            status, detail = status_of(error), request.app.state.site.server.masker.mask(str(error))
        case _:
            name = uuid.uuid4().hex[:8]
            log.error("Request %s, %s %r, failed", name, request.method, request.url.path)
            status, detail = 500, f"Windward has a fault. The server's output tells of it, as request {name}."
    if isinstance(error, TooManyAttemptsError):
        headers["Retry-After"] = str(error.seconds)
    if isinstance(error, NotLoggedInError):
        headers["WWW-Authenticate"] = "Bearer"
    return JSONResponse({"detail": printable(detail)}, status, headers)
