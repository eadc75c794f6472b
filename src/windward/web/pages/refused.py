"""The page for a request that is not granted."""

import contextlib

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from windward.web.pages import links
from windward.web.pages.view import PublicView, View


def refusal(request: Request, status: int, detail: str) -> Response:
    view = PublicView(request)
    if status == 401:
        wanted = view.link() if request.method == "GET" else view.back
        return RedirectResponse(links.to("/login", next=None if wanted == "/" else wanted), 303)
    # After a fault of the server's own, the store may not be there to read.
    if status < 500 and (visit := getattr(request.state, "visit", None)):
        with contextlib.closing(visit):
            return View(request, visit, None).page("refusal.html", status, detail=detail, code=status)
    return view.page("refusal.html", status, detail=detail, code=status)
