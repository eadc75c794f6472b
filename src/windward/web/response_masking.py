"""Masks the server's secrets in every page and JSON response, so that no route or template can forget to.

A route still masks a value itself if it cuts or reformats it, or if the value has secrets of its own, as a conf does.
Streams, downloads and the values of form fields are left to their routes too.
"""

import html
import json
import re
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from windward.secrets.masking import Masker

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
