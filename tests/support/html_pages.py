"""Reading a page and sending its form, as a browser without scripts does."""

import html
import re
from html.parser import HTMLParser
from urllib.parse import urlsplit


def page_text(answer):
    assert answer.ok, answer.text
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", answer.text.partition("<main")[2])).split())


def submit(caller, page, **changes):
    """Press the main button of a page's form."""
    hidden = re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', page.text.partition('id="sheet"')[2])
    fields = [(name, html.unescape(value)) for name, value in hidden if name not in changes]
    return caller.send("POST", urlsplit(page.url).path, data=[*fields, *changes.items(), ("confirm", "")])


class _FormReader(HTMLParser):
    """Collects what a browser would send for the fields of a form, with the changes that it makes to line ends."""

    def __init__(self):
        super().__init__()
        self.fields, self._area = [], None

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        if tag == "textarea":
            self._area = [given["name"], ""]
        elif tag == "input" and given["type"] in ("checkbox", "radio"):
            if "checked" in given:
                self.fields.append((given["name"], given.get("value", "on")))
        elif tag == "input":
            self.fields.append((given["name"], re.sub(r"[\r\n]", "", given.get("value") or "")))

    def handle_data(self, data):
        if self._area:
            self._area[1] += data

    def handle_endtag(self, tag):
        if tag == "textarea":
            name, text = self._area
            self.fields.append((name, re.sub(r"\r\n|\r|\n", "\r\n", text).removeprefix("\r\n")))
            self._area = None


def form_fields(page):
    reader = _FormReader()
    reader.feed(page.text.partition('id="sheet"')[2])
    return reader.fields


def save(caller, page, **changes):
    """Press the main button of a page's form, and send its inputs and text areas as they are filled in."""
    fields = [(name, value) for name, value in form_fields(page) if name not in changes]
    return caller.send("POST", urlsplit(page.url).path, data=[*fields, *changes.items(), ("confirm", "")])
