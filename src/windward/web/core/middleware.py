"""Serves Windward under the path of `[api] base_url`, such as `/windward`.

Routes, templates and redirects use addresses that start at `/`, and know nothing of that path. `StripBasePath` removes
it from each request, and `AddBasePath` adds it to each response.
"""

import re
from urllib.parse import quote, unquote, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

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
