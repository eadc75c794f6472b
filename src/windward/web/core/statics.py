"""Serve styles, scripts and state icons at addresses that change with their content."""

from functools import cache
from importlib.resources import files
from urllib.parse import quote

from fastapi import Response

from windward.model.errors import NotFoundError
from windward.model.ids import digest
from windward.web.core.security import RouteAccess, Router

#: The icon that tells each state apart without its colour, as an SVG path in a square of 16.
STATE_ICONS = {
    "success": "M4 8.5l2.8 2.8L12 5",
    "failed": "M4.5 4.5l7 7m0-7l-7 7",
    "upstream_failed": "M8 12.5V4M4.5 7.5L8 4l3.5 3.5",
    "running": "M6 4.5v7L11.5 8zM7.5 7v2",
    "restarting": "M3.5 5v6l4-3zM9 5v6l4-3z",
    "up_for_retry": "M12 8.5a4 4 0 1 1-1.5-3.4M11.3 2.8v2.8H8.5",
    "up_for_reschedule": "M5 3.5h6l-6 9h6z",
    "deferred": "M12.3 9.5a4.5 4.5 0 1 1-5.8-5.8a4.2 4.2 0 0 0 5.8 5.8z",
    "awaiting_input": "M5.7 5.8a2.3 2.3 0 1 1 3.3 2q-1 .5-1 1.5M8 12.2v.1",
    "scheduled": "M8 3a5 5 0 1 0 0 10A5 5 0 0 0 8 3M8 5.8V8l1.6 1",
    "queued": "M3.7 8h.6M7.7 8h.6M11.7 8h.6",
    "skipped": "M11 4l-6 8",
    "cancelled": "M4.5 8h7",
}

router = Router(include_in_schema=False)

_MEDIA_TYPES = {"css": "text/css", "js": "text/javascript"}


@cache
def static_prefix() -> str:
    """Return the path of the static files. It changes with their content, so browsers can cache them for ever."""
    return f"/static/{digest(repr(sorted(_contents().items())))[:8]}"


@router.get("/static/{version}/{name}", RouteAccess.TO_ALL)
async def static(version: str, name: str) -> Response:
    if name not in _contents():
        raise NotFoundError("There is no such file.")
    is_current = static_prefix().endswith(f"/{version}")
    headers = {"Cache-Control": "public, max-age=31536000, immutable"} if is_current else {}
    return Response(_contents()[name], media_type=_MEDIA_TYPES[name.rpartition(".")[2]], headers=headers)


def _state_icons_css() -> str:
    svg = (
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 16 16' fill='none' stroke='black' stroke-width='1.8' "
        "stroke-linecap='round' stroke-linejoin='round'><path d='{}'/></svg>"
    )
    images = {state: quote(svg.format(path), safe=" '=/:") for state, path in STATE_ICONS.items()}
    return "".join(f'.s-{state} {{ --cue: url("data:image/svg+xml,{image}"); }}\n' for state, image in images.items())


@cache
def _contents() -> dict[str, bytes]:
    """Return each static file's content by name. The sheets of `styles/` are joined into one, to save requests."""
    root = files("windward.web")
    sheets = [file.read_bytes() for file in sorted((root / "styles").iterdir(), key=lambda file: file.name)]
    stylesheet = b"\n".join([*sheets, _state_icons_css().encode()])
    return {file.name: file.read_bytes() for file in (root / "static").iterdir()} | {"windward.css": stylesheet}
