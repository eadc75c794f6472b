"""The addresses of pages."""

import re
from typing import Any
from urllib.parse import quote, urlencode

from windward.model.ids import numeric_id
from windward.model.records import UNMAPPED, Run


def to(path: str, /, **query: Any) -> str:
    """A list repeats its name, and None is left out. `from_` stands for `from`."""
    given = {name.rstrip("_"): value for name, value in query.items() if value not in (None, "", [])}
    return f"{path}?{urlencode(given, doseq=True, safe=':')}" if given else path


def dag(dag_id: str, tab: str = "grid", /, **query: Any) -> str:
    return to(f"/dags/{quote(dag_id, safe='')}/{tab}", **query)


def run(of: Run, task_id: str | None = None, map_index: int = UNMAPPED, **query: Any) -> str:
    return dag(of.dag_id, run=of.run_id, task=task_id, map=None if map_index == UNMAPPED else map_index, **query)


def dataset(uri: str) -> str:
    return f"/datasets/{numeric_id(uri)}"


def local(address: str) -> str:
    """The address if it is on this server, and else the home page."""
    return address if re.fullmatch(r"/(?![/\\])[!-~]*", address) else "/"


def is_web(address: str) -> bool:
    """Whether a user's link is safe to follow, and not a script."""
    return address.lower().startswith(("http://", "https://", "mailto:")) or address == local(address)
