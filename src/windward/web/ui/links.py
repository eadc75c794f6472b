"""Build the URLs of pages."""

import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, urlencode

from msgspec.structs import replace

from windward.model.ids import numeric_id
from windward.model.plugins import MenuLink
from windward.model.records import UNMAPPED, Run

#: The ids that a page must have selected to show a plugin's link.
_IDS_OF_SCOPE = {
    "nav": (),
    "dag": ("DAG_ID",),
    "dag_run": ("RUN_ID",),
    "task": ("TASK_ID",),
    "task_instance": ("RUN_ID", "TASK_ID"),
}


def to(path: str, /, **query: Any) -> str:
    """Add a query to a path. A list repeats its parameter, empty values are omitted, and `from_` means `from`."""
    parameters = {name.rstrip("_"): value for name, value in query.items() if value not in (None, "", [])}
    return f"{path}?{urlencode(parameters, doseq=True, safe=':')}" if parameters else path


def dag(dag_id: str, tab: str = "grid", /, **query: Any) -> str:
    """Return the URL of one of a DAG's tabs or actions."""
    return to(f"/dags/{quote(dag_id, safe='')}/{tab}", **query)


def run(run: Run, task_id: str | None = None, map_index: int = UNMAPPED, **query: Any) -> str:
    """Return the URL of the grid with a run, and optionally a task instance, selected."""
    return dag(run.dag_id, run=run.run_id, task=task_id, map=None if map_index == UNMAPPED else map_index, **query)


def asset(uri: str) -> str:
    """Return the URL of an asset's page."""
    return f"/datasets/{numeric_id(uri)}"


def plugin_menu(menu_links: Iterable[MenuLink], selection: Any = None) -> list[MenuLink]:
    """Return the plugins' links that are safe and apply to a page, with the ids of its `PageSelection` filled in."""
    ids: dict[str, object] = {}
    if selection:
        ids = {
            "DAG_ID": selection.dag.dag_id,
            "RUN_ID": selection.run and selection.run.run_id,
            "TASK_ID": selection.task_id,
            "MAP_INDEX": UNMAPPED if selection.map_index is None else selection.map_index,
        }
    shown = []
    for link in menu_links:
        if not all(ids.get(name) for name in _IDS_OF_SCOPE[link.scope]):
            continue
        url = link.url
        for name, value in ids.items():
            if value is not None:
                url = url.replace(f"{{{name}}}", quote(str(value), safe=""))
        if is_web(url):
            shown.append(replace(link, url=url))
    return shown


def local(url: str) -> str:
    """Return a URL if it is a path on this server, and otherwise the home page."""
    return url if re.fullmatch(r"/(?![/\\])[!-~]*", url) else "/"


def is_web(url: str) -> bool:
    """Return whether a link that a user wrote is safe to follow, unlike a `javascript:` URL."""
    return url.lower().startswith(("http://", "https://", "mailto:")) or url == local(url)
