"""Read the links that a plugin adds to the web UI's menu, in the forms of Airflow 1, 2 and 3."""

from collections.abc import Mapping
from typing import Any, get_args

from windward.model.plugins import LinkScope, MenuLink

MENU_PARTS = ("menu_links", "appbuilder_menu_items", "external_views")
#: A link to a path on the server usually leads to one of these, which are skipped.
_VIEW_PARTS = ("admin_views", "appbuilder_views", "flask_blueprints", "fastapi_apps", "react_apps")
_MAX_NAME, _MAX_URL = 100, 2000


def read_menu_links(plugin: type) -> tuple[list[MenuLink], list[str]]:
    """Return a plugin's menu links, and a notice for each one that is skipped."""
    has_views = any(getattr(plugin, part, None) for part in _VIEW_PARTS)
    links, notices = [], []
    for part in MENU_PARTS:
        items = getattr(plugin, part, None) or ()
        for item in items if isinstance(items, list | tuple) else [items]:
            fields = item if isinstance(item, Mapping) else getattr(item, "__dict__", {})
            name, url = _text(fields.get("label") or fields.get("name")), _text(fields.get("href") or fields.get("url"))
            scope: Any = fields.get("destination") or "nav"
            if problem := _problem_with(name, url, scope, has_views=has_views):
                notices.append(f"The link {name[:_MAX_NAME]!r} of its {part} is skipped. {problem}.")
            else:
                links.append(MenuLink(name[:_MAX_NAME], url, _text(fields.get("category"))[:_MAX_NAME], scope))
    return list(dict.fromkeys(links)), notices  # A plugin for several versions has each link in several forms.


def _text(value: Any) -> str:
    return value.encode(errors="replace").decode().strip() if isinstance(value, str) else ""


def _problem_with(name: str, url: str, scope: object, *, has_views: bool) -> str | None:
    if not name or not url:
        return "Give it a name and an href"
    if scope not in get_args(LinkScope):
        return f"Give it one of the destinations {', '.join(get_args(LinkScope))}"
    if len(url) > _MAX_URL or not url.isprintable():
        return f"Give it an href of one line, with at most {_MAX_URL} characters"
    if url.startswith("/") and not url.startswith(("//", "/\\")):
        return "It leads to a view of the plugin. Give it the full URL of an app of your own" if has_views else None
    if not url.lower().startswith(("http://", "https://", "mailto:")):
        return "Start its href with https://, http://, mailto: or /"
    return None
