"""Fetches every page and API route of an instance, so that a test can search all the answers."""

import html
import itertools
import re
from urllib.parse import parse_qsl, quote, urlsplit

from windward.web.app import ROUTERS

_PARAMETER = re.compile(r"{(\w+)(?::path)?}")
_LINK = re.compile(r'href="(/[^"#]*)')
#: These choose what a page is about. Any other parameter of a page is tried once.
_SUBJECT = {"dag", "task", "tab", "id", "version"}
_ENDLESS = re.compile(r"/events$|/wait$")


def crawl(caller, places, ids, more=()):
    """Return the text of each answer by its address.

    It asks for every route of the app that only reads, and follows every link of every page.
    `places` are (dag_id, run_id, task_id), and `ids` gives the values to try for other parameters; the default is 1.
    """
    answers, queue = {}, list(more)
    for route in (route for router in ROUTERS for route in router.routes):
        if route.path.endswith("/list"):
            path = _PARAMETER.sub("~", route.path)
            answers[f"POST {path}"] = caller.send("POST", path, {}).text
        elif "GET" in route.methods and (route.path == "/api/v2/assets/events" or not _ENDLESS.search(route.path)):
            queue += _filled(route.path, places, ids)
    seen = set()
    for address in queue:
        url = urlsplit(address)
        query = dict(parse_qsl(url.query))
        subject = frozenset((name, query[name]) for name in query.keys() & _SUBJECT)
        features = {(url.path, subject), *((url.path, name) for name in query)}
        if features <= seen or url.path.startswith("/static/"):
            continue
        seen |= features
        answer = caller.send("GET", address)
        assert answer.status_code < 500, f"{address}: {answer.text}"
        answers[address] = answer.text + answer.headers.get("Location", "")
        queue += map(html.unescape, _LINK.findall(answer.text))
    return answers


def containing(answers, marker):
    """Return the text around the marker in each answer that has it."""
    found = {address: re.search(rf".{{0,60}}{marker}.{{0,40}}", text) for address, text in answers.items()}
    return {address: match[0] for address, match in found.items() if match}


def _filled(path, places, ids):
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
