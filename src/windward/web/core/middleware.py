"""Middleware for every request: the size limit, security headers, the base path, masking and error responses."""

import html
import json
import logging
import re
import uuid
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from windward.auth import NotLoggedInError, TooManyAttemptsError
from windward.model.errors import ConflictError, ForbiddenError, NotFoundError, WindwardError
from windward.model.i18n import Phrase
from windward.queries.formatting import error_message, json_safe
from windward.queries.log_reader import UnreadableLogError
from windward.queries.lookups import StoreUnavailableError
from windward.secrets.masking import Masker

MAX_BODY_BYTES = 20 << 20

_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}

#: The HTML attributes that hold an address for the browser to use.
ADDRESS_ATTRIBUTES = ("href", "src", "action", "formaction", "data-address", "data-follow", "data-stream")

# Users' text cannot match these: `<` is escaped in text, and `"` in attribute values.
_TAG = re.compile(rb"<[a-z][^>]*>")
_BEFORE_ADDRESS = re.compile(rf'\s(?:{"|".join(ADDRESS_ATTRIBUTES)})="(?=/(?!/))'.encode())
#: Marks a link that a DAG's author wrote. It may lead to another application on the same host, so it is not changed.
_USER_LINK = b' rel="noreferrer"'
_ROOT_COOKIE_PATH = re.compile(rb"; Path=/(?=;|$)")

#: JSON fields that a client sends back to address something. Masking one would break the client.
_IDENTIFIER = re.compile(r"(\w+_)?(ids?|key|cursor|token)|name|pool|state|uri")
# Templates escape `<` and `>` in text and in attribute values, so these find only real tags.
_MARKUP = re.compile(r"(<textarea\b.*?</textarea>|<[^>]*>)", re.DOTALL)
_TEXT_ATTRIBUTE = re.compile(r'(\s(?:title|aria-label|alt|placeholder)=")([^"]*)')

log = logging.getLogger(__name__)

#: Errors under these paths are answered with JSON, and all others with a page.
_JSON_PATHS = ("/api/", "/auth/", "/metrics", "/health", "/openapi.json", "/events")
_STATUS_CODES = {
    NotLoggedInError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    ConflictError: 409,
    TooManyAttemptsError: 429,
    StoreUnavailableError: 503,
    UnreadableLogError: 503,
}


class HardenRequests:
    """Limit the size of each request's body, and add security headers to each response."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        declared = int(Headers(scope=scope).get("content-length", 0)) if scope["type"] == "http" else 0
        received = 0

        async def receive_limited() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if max(declared, received) > MAX_BODY_BYTES:
                detail = "A request's body may have up to 20 MiB. Send it in parts, or send a path to it."
                raise HTTPException(413, detail)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await self._app(scope, receive_limited, send_with_headers)


class StripBasePath:
    """Remove the path of `[api] base_url`, such as `/windward`, from a request's path and `Referer`.

    Routes, templates and redirects use addresses that start at `/`, and know nothing of the base path. A request
    without it is served too: it comes from a proxy that has removed it, or directly from a health probe or a worker.
    """

    def __init__(self, app: ASGIApp, base_path: str) -> None:
        self._app, self._base_path = app, base_path
        self._decoded_base_path = unquote(base_path)
        self._in_referer = re.compile(rf"^(\w+://[^/]+){re.escape(base_path)}(?:/|(?=\?)|$)".encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._base_path and scope["type"] == "http":
            headers = [
                (name, self._in_referer.sub(rb"\1/", value) if name == b"referer" else value)
                for name, value in scope["headers"]
            ]
            scope = {**scope, "headers": headers}
            if f"{scope['path']}/".startswith(f"{self._decoded_base_path}/"):
                scope["path"] = scope["path"].removeprefix(self._decoded_base_path) or "/"
                scope["raw_path"] = quote(scope["path"]).encode()
        await self._app(scope, receive, send)


class AddBasePath:
    """Add the path of `[api] base_url` to a response's redirect, its cookies and the addresses in its HTML."""

    def __init__(self, app: ASGIApp, base_path: str) -> None:
        self._app, self._base_path = app, base_path.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._base_path:
            await self._app(scope, receive, send)
            return

        async def send_with_base_path(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [(name, self._in_header(name, value)) for name, value in message["headers"]]
            await send(message)

        await self._app(scope, receive, _rewrite_body(send_with_base_path, self._in_body))

    def _in_body(self, body: bytes, content_type: str) -> bytes:
        return _TAG.sub(self._in_tag, body) if content_type.startswith("text/html") else body

    def _in_header(self, name: bytes, value: bytes) -> bytes:
        if name == b"location" and value.startswith(b"/"):
            return self._base_path + value
        if name == b"set-cookie":
            return _ROOT_COOKIE_PATH.sub(b"; Path=" + self._base_path, value)
        return value

    def _in_tag(self, match: re.Match[bytes]) -> bytes:
        tag = match[0]
        if b'="/' not in tag or _USER_LINK in tag:
            return tag
        return _BEFORE_ADDRESS.sub(rb"\g<0>" + self._base_path, tag)


class MaskResponses:
    """Mask the server's secrets in every page and JSON response, so that no route or template can forget to.

    A route still masks a value itself if it cuts or reformats it, or if the value has secrets of its own, as a conf
    does, or any text with a password in a URL. Streams, downloads and form fields are left to their routes too.
    """

    def __init__(self, app: ASGIApp, masker: Masker) -> None:
        self._app, self._masker = app, masker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, _rewrite_body(send, self._mask))

    def _mask(self, body: bytes, content_type: str) -> bytes:
        if content_type.startswith("text/html"):
            return mask_html(self._masker, body.decode()).encode()
        if content_type.startswith("application/json") and self._masker.found_in(body):
            return json.dumps(_mask_fields(self._masker, json.loads(body)), ensure_ascii=False).encode()
        return body


def base_path_of(base_url: str) -> str:
    """Return the URL's path, percent-encoded and without a trailing slash. It is empty for the root."""
    path = urlsplit(base_url).path
    return quote(unquote(path)).rstrip("/") if path.startswith("/") else ""


def mask_html(masker: Masker, page: str) -> str:
    """Return the page with secrets masked in the text that it shows. Links and form values stay usable."""

    def mask_text(escaped: str) -> str:
        text = html.unescape(escaped)
        masked = masker.mask(text)
        return escaped if masked == text else html.escape(masked)

    if mask_text(page) == page:
        return page
    parts = _MARKUP.split(page)
    parts[0::2] = map(mask_text, parts[0::2])
    parts[1::2] = [_TEXT_ATTRIBUTE.sub(lambda match: match[1] + mask_text(match[2]), tag) for tag in parts[1::2]]
    return "".join(parts)


def status_code_for(error: WindwardError) -> int:
    """Return the HTTP status code for an error."""
    return next((status for error_type, status in _STATUS_CODES.items() if isinstance(error, error_type)), 400)


def install_handlers(app: FastAPI, as_page: Callable[[Request, int, str], Response]) -> None:
    """Answer every exception with an error response: JSON for the API, and `as_page` for the web UI."""

    def handle(request: Request, error: Exception) -> Response:
        status, detail, headers = _describe_error(request, error)
        if request.url.path.startswith(_JSON_PATHS):
            return JSONResponse({"detail": json_safe(detail)}, status, headers)
        return as_page(request, status, detail if isinstance(detail, str) else "")

    for error_type in (WindwardError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(error_type, handle)


def _rewrite_body(send: Send, rewrite: Callable[[bytes, str], bytes]) -> Send:
    """Return a `send` that passes a body and its content type through `rewrite`, except in a stream or a download."""
    start: Message | None = None

    async def send_rewritten(message: Message) -> None:
        nonlocal start
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            # Only a response that is not streamed has a length.
            if "content-length" in headers and "content-disposition" not in headers:
                start = message  # Held back until the new length is known.
                return
        elif start is not None:
            headers = MutableHeaders(scope=start)
            body = message.get("body", b"")
            rewritten = await run_in_threadpool(rewrite, body, headers.get("content-type", ""))
            if rewritten != body:
                headers["content-length"], message = str(len(rewritten)), {**message, "body": rewritten}
            await send(start)
            start = None
        await send(message)

    return send_rewritten


def _mask_fields(masker: Masker, value: Any, field: str = "") -> Any:
    """Return a JSON value with secrets masked in its strings, except in the fields that are identifiers."""
    match value:
        case dict():
            return {name: _mask_fields(masker, item, name) for name, item in value.items()}
        case list():
            return [_mask_fields(masker, item, field) for item in value]
        case str() if not _IDENTIFIER.fullmatch(field):
            return masker.mask(value)
    return value


def _describe_error(request: Request, error: Exception) -> tuple[int, object, dict[str, str]]:
    headers = {}
    detail: object
    match error:
        case RequestValidationError():
            # Leave out the input, which may be a password or a megabyte.
            problems = [{name: problem[name] for name in ("loc", "msg", "type")} for problem in error.errors()[:20]]
            status, detail = 422, problems
        case HTTPException():
            status, detail, headers = error.status_code, error.detail, dict(error.headers or {})
        case WindwardError():
            status, detail = status_code_for(error), error_message(request.app.state.app.server.masker, error)
        case _:
            name = uuid.uuid4().hex[:8]
            log.error("Request %s, %s %r, failed", name, request.method, request.url.path)
            status = 500
            detail = Phrase(
                "Internal server error. The server's output has the details, under request {name}.", name=name
            )
    if isinstance(error, TooManyAttemptsError):
        headers["Retry-After"] = str(error.seconds)
    if isinstance(error, NotLoggedInError):
        headers["WWW-Authenticate"] = "Bearer"
    return status, detail, headers
