"""Fetch every page and API route of an instance, so that a test can search all the responses."""

import html
import itertools
import re
from urllib.parse import parse_qsl, quote, urlsplit

from windward.web.app import ROUTERS

_PARAMETER = re.compile(r"{(\w+)(?::path)?}")
_LINK = re.compile(r'href="(/[^"#]*)')
#: Query parameters that choose a page's subject. All their values are tried, and one value of any other parameter.
_SUBJECT = {"dag", "task", "tab", "id", "version"}
_ENDLESS = re.compile(r"/events$|/wait$")


def crawl(client, places, ids, more=()):
    """Request every route that only reads, follow every link, and return the text of each response by its address.

    `places` are (dag_id, run_id, task_id), and `ids` gives the values to try for other parameters; the default is 1.
    """
    responses, queue = {}, list(more)
    for route in (route for router in ROUTERS for route in router.routes):
        if route.path.endswith("/list"):
            path = _PARAMETER.sub("~", route.path)
            responses[f"POST {path}"] = client.send("POST", path, {}).text
        elif "GET" in route.methods and (route.path == "/api/v2/assets/events" or not _ENDLESS.search(route.path)):
            queue += _concrete_paths(route.path, places, ids)
    seen = set()
    for address in queue:
        url = urlsplit(address)
        query = dict(parse_qsl(url.query))
        subject = frozenset((name, query[name]) for name in query.keys() & _SUBJECT)
        features = {(url.path, subject), *((url.path, name) for name in query)}
        if features <= seen or url.path.startswith("/static/"):
            continue
        seen |= features
        response = client.send("GET", address)
        assert response.status_code < 500, f"{address}: {response.text}"
        responses[address] = response.text + response.headers.get("Location", "")
        queue += map(html.unescape, _LINK.findall(response.text))
    return responses


def containing(responses, marker):
    """Return the text around the marker in each response that has it."""
    found = {address: re.search(rf".{{0,60}}{marker}.{{0,40}}", text) for address, text in responses.items()}
    return {address: match[0] for address, match in found.items() if match}


def _concrete_paths(path, places, ids):
    """Yield the route's path with each combination of values for its parameters."""
    others = [name for name in _PARAMETER.findall(path) if name not in ("dag_id", "dag_run_id", "task_id")]
    for dag_id, run_id, task_id in [*places, ("~", "~", "~")]:
        for values in itertools.product(*(ids.get(name, [1]) for name in others)):
            given = {
                "dag_id": dag_id,
                "dag_run_id": run_id,
                "task_id": task_id,
                **dict(zip(others, values, strict=True)),
            }
            yield _PARAMETER.sub("{\\1}", path).format_map({name: quote(str(value)) for name, value in given.items()})
