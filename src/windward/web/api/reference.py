"""The API's own description: as OpenAPI, and as a page that needs no script and no other host."""

from collections import defaultdict
from typing import Any

import jinja2
from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse, JSONResponse
from markupsafe import Markup

from windward.web import statics
from windward.web.guard import Open, needs

router = APIRouter(include_in_schema=False)


@router.get("/openapi.json")
@needs(Open.TO_ALL)
def openapi(request: Request) -> JSONResponse:
    return JSONResponse(request.app.openapi())


@router.get("/docs")
@needs(Open.TO_ALL)
def docs(request: Request) -> HTMLResponse:
    spec, by_tag = request.app.openapi(), defaultdict(list)
    for path, methods in spec["paths"].items():
        for method, operation in methods.items():
            by_tag[operation["tags"][0]].append(operation | {"method": method.upper(), "path": path})
    pages = jinja2.Environment(loader=jinja2.PackageLoader("windward.web"), autoescape=True, trim_blocks=True)
    pages.filters |= {"kind": _kind, "prose": _prose}
    page = pages.get_template("reference.html")
    return HTMLResponse(page.render(spec=spec, by_tag=by_tag, static=statics.folder()))


def _kind(schema: dict[str, Any]) -> Markup:
    """A schema in a few words, with links to those that it names."""
    if name := schema.get("$ref", "").rpartition("/")[2]:
        return Markup('<a href="#schema-{0}">{0}</a>').format(name)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return Markup(" or ").join(map(_kind, choices))
    if "enum" in schema:
        return Markup(" | ").join(schema["enum"])
    if "const" in schema:
        return Markup.escape(schema["const"])
    if "items" in schema:
        return Markup("list of {}").format(_kind(schema["items"]))
    return Markup.escape(schema.get("format") or schema.get("type", "any"))


def _prose(text: str) -> Markup:
    parts = enumerate(text.split("`"))
    return Markup().join(Markup("<code>{}</code>").format(part) if at % 2 else part for at, part in parts)
