"""The settings, masked."""

from fastapi import Response

from windward.model.access import Right
from windward.web.api import config
from windward.web.guard import needs
from windward.web.pages.admin import sections
from windward.web.pages.view import Viewing, routes

router = routes()


@router.get("/admin/config")
@needs(Right.ADMINISTER)
def settings(view: Viewing) -> Response:
    return sections.render(
        view, "config", settings=config.exposed(view.visit) if view.site.settings.api.expose_config else None
    )
