"""Styles and scripts. Their address changes with their content, so browsers may keep them for good."""

from functools import cache
from importlib.resources import files

from fastapi import APIRouter, Response

from windward.model.errors import NotFoundError
from windward.model.ids import digest
from windward.web import cues
from windward.web.guard import Open, needs

router = APIRouter(include_in_schema=False)

_TYPES = {"css": "text/css", "js": "text/javascript"}


@cache
def _contents() -> dict[str, bytes]:
    """The sheets of `styles/` are served as one, which saves a cold page as many requests."""
    root = files("windward.web")
    sheets = [each.read_bytes() for each in sorted((root / "styles").iterdir(), key=lambda each: each.name)]
    whole = b"\n".join([*sheets, cues.as_css().encode()])
    return {each.name: each.read_bytes() for each in (root / "static").iterdir()} | {"windward.css": whole}


@cache
def folder() -> str:
    return f"/static/{digest(repr(sorted(_contents().items())))[:8]}"


@router.get("/static/{version}/{name}")
@needs(Open.TO_ALL)
async def static(version: str, name: str) -> Response:
    if name not in _contents():
        raise NotFoundError("There is no such file.")
    kept = {"Cache-Control": "public, max-age=31536000, immutable"} if folder().endswith(f"/{version}") else {}
    return Response(_contents()[name], media_type=_TYPES[name.rpartition(".")[2]], headers=kept)
