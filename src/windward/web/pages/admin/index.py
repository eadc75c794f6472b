"""Admin has no page of its own, and opens at the first section that the user may see."""

from fastapi import Response

from windward.web.guard import Open, needs
from windward.web.pages.admin import sections
from windward.web.pages.view import Viewing, routes

router = routes()


@router.get("/admin")
@needs(Open.TO_USERS)
def admin(view: Viewing) -> Response:
    allowed = (name for name, (_, right) in sections.SECTIONS.items() if view.visit.may(right))
    return view.done(to=f"/admin/{next(allowed, 'pools')}")
