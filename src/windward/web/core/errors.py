"""What a request gets when it cannot be granted."""

import logging
import uuid
from collections.abc import Callable

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

from windward.model.errors import ConflictError, ForbiddenError, NotFoundError, WindwardError
from windward.model.i18n import Phrase
from windward.queries.log_reader import UnreadableLogError
from windward.store.db.database import StoreUnavailableError
from windward.web.core.masking import error_message, json_safe
from windward.web.core.security import NotLoggedInError
from windward.web.core.state import TooManyAttemptsError

log = logging.getLogger(__name__)

_FOR_PROGRAMS = ("/api/", "/auth/", "/metrics", "/health", "/openapi.json", "/events")
_STATUSES = {
    NotLoggedInError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    ConflictError: 409,
    TooManyAttemptsError: 429,
    StoreUnavailableError: 503,
    UnreadableLogError: 503,
}


def status_code_for(error: WindwardError) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 400)


def install_handlers(app: FastAPI, as_page: Callable[[Request, int, str], Response]) -> None:
    def refuse(request: Request, error: Exception) -> Response:
        status, detail, headers = _judged(request, error)
        if request.url.path.startswith(_FOR_PROGRAMS):
            return JSONResponse({"detail": json_safe(detail)}, status, headers)
        return as_page(request, status, detail if isinstance(detail, str) else "")

    for kind in (WindwardError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)


def _judged(request: Request, error: Exception) -> tuple[int, object, dict[str, str]]:
    headers = {}
    detail: object
    match error:
        case RequestValidationError():
            # Not the input, which may be a password or a megabyte.
            faults = [{name: each[name] for name in ("loc", "msg", "type")} for each in error.errors()[:20]]
            status, detail = 422, faults
        case HTTPException():
            status, detail, headers = error.status_code, error.detail, dict(error.headers or {})
        case WindwardError():
            status, detail = status_code_for(error), error_message(request.app.state.site.server.masker, error)
        case _:
            name = uuid.uuid4().hex[:8]
            log.error("Request %s, %s %r, failed", name, request.method, request.url.path)
            status, detail = (
                500,
                Phrase("Windward has a fault. The server's output tells of it, as request {name}.", name=name),
            )
    if isinstance(error, TooManyAttemptsError):
        headers["Retry-After"] = str(error.seconds)
    if isinstance(error, NotLoggedInError):
        headers["WWW-Authenticate"] = "Bearer"
    return status, detail, headers
