"""ASGI middleware: the request size limit, security headers, the base path and masking of responses."""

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


_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class HardenRequests:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        announced = int(Headers(scope=scope).get("content-length", 0)) if scope["type"] == "http" else 0
        received = 0

        async def counting() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if max(announced, received) > MAX_BODY_BYTES:
                raise HTTPException(
                    413, "The body of a request may have up to 20 MiB. Send it in parts, or a path to the data."
                )
            return message

        async def stamping(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await self._app(scope, counting, stamping)


# Serves Windward under the path of `[api] base_url`, such as `/windward`.
#
# Routes, templates and redirects use addresses that start at `/`, and know nothing of that path. `StripBasePath`
# removes it from each request, and `AddBasePath` adds it to each response.


#: The HTML attributes that hold an address for the browser to use.
ADDRESS_ATTRIBUTES = ("href", "src", "action", "formaction", "data-address", "data-follow", "data-stream")

# Users' text cannot match these: `<` is escaped in text, and `"` in attribute values.
_TAG = re.compile(rb"<[a-z][^>]*>")
_BEFORE_ADDRESS = re.compile(rf'\s(?:{"|".join(ADDRESS_ATTRIBUTES)})="(?=/(?!/))'.encode())
#: Marks a link that a DAG's author wrote. It may lead to another application on the same host, so it is not changed.
_AUTHORS_LINK = b' rel="noreferrer"'
_ROOT_COOKIE_PATH = re.compile(rb"; Path=/(?=;|$)")


def base_path_of(base_url: str) -> str:
    """Return the URL's path, percent-encoded and without a trailing slash. It is empty for the root."""
    path = urlsplit(base_url).path
    if not path.startswith("/"):
        return ""
    return quote(unquote(path)).rstrip("/")


class StripBasePath:
    """Removes the base path from a request's path and `Referer`.

    A request without it is served too. It comes from a proxy that has removed the path already, or directly from a
    health probe or a worker.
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
    """Adds the base path to a response's redirect, to its cookies and to the addresses in its HTML."""

    def __init__(self, app: ASGIApp, base_path: str) -> None:
        self._app, self._base_path = app, base_path.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._base_path:
            await self._app(scope, receive, send)
            return
        html_start: Message | None = None
        html = bytearray()

        async def send_with_base_path(message: Message) -> None:
            nonlocal html_start
            if message["type"] == "http.response.start":
                message["headers"] = [(name, self._in_header(name, value)) for name, value in message["headers"]]
                if MutableHeaders(scope=message).get("content-type", "").startswith("text/html"):
                    html_start = message  # Held back until the new length is known.
                    return
            if html_start is None:
                await send(message)
                return
            html.extend(message.get("body", b""))
            if not message.get("more_body"):
                body = _TAG.sub(self._in_tag, bytes(html))
                MutableHeaders(scope=html_start)["content-length"] = str(len(body))
                await send(html_start)
                await send({**message, "body": body})

        await self._app(scope, receive, send_with_base_path)

    def _in_header(self, name: bytes, value: bytes) -> bytes:
        if name == b"location" and value.startswith(b"/"):
            return self._base_path + value
        if name == b"set-cookie":
            return _ROOT_COOKIE_PATH.sub(b"; Path=" + self._base_path, value)
        return value

    def _in_tag(self, match: re.Match[bytes]) -> bytes:
        tag = match[0]
        if b'="/' not in tag or _AUTHORS_LINK in tag:
            return tag
        return _BEFORE_ADDRESS.sub(rb"\g<0>" + self._base_path, tag)


# Masks the server's secrets in every page and JSON response, so that no route or template can forget to.
#
# A route still masks a value itself if it cuts or reformats it, or if the value has secrets of its own, as a conf does.
# Streams, downloads and the values of form fields are left to their routes too.


#: JSON fields that a client sends back to address something. Masking one would break the client.
_IDENTIFIER = re.compile(r"(\w+_)?(ids?|key|cursor|token)|name|pool|state|uri")
# Templates escape `<` and `>` in text and in attribute values, so these find only real tags.
_MARKUP = re.compile(r"(<textarea\b.*?</textarea>|<[^>]*>)", re.DOTALL)
_TEXT_ATTRIBUTE = re.compile(r'(\s(?:title|aria-label|alt|placeholder)=")([^"]*)')


class MaskResponses:
    def __init__(self, app: ASGIApp, masker: Masker) -> None:
        self._app, self._masker = app, masker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start: Message | None = None

        async def send_masked(message: Message) -> None:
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
                masked = await run_in_threadpool(self._mask, body, headers.get("content-type", ""))
                if masked != body:
                    headers["content-length"], message = str(len(masked)), {**message, "body": masked}
                await send(start)
                start = None
            await send(message)

        await self._app(scope, receive, send_masked)

    def _mask(self, body: bytes, content_type: str) -> bytes:
        if content_type.startswith("text/html"):
            return mask_html(self._masker, body.decode()).encode()
        if content_type.startswith("application/json") and self._masker.found_in(body):
            return json.dumps(_mask_fields(self._masker, json.loads(body)), ensure_ascii=False).encode()
        return body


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


def _mask_fields(masker: Masker, value: Any, field: str = "") -> Any:
    match value:
        case dict():
            return {name: _mask_fields(masker, item, name) for name, item in value.items()}
        case list():
            return [_mask_fields(masker, item, field) for item in value]
        case str() if not _IDENTIFIER.fullmatch(field):
            return masker.mask(value)
    return value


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
            status, detail = status_code_for(error), error_message(request.app.state.app.server.masker, error)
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
