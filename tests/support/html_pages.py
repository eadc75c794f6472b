"""Read a page of the web UI and submit its form, as a browser without JavaScript does."""

import html
import re
from html.parser import HTMLParser
from urllib.parse import urlsplit


def page_text(response):
    """Return the text of the page's main part, without tags."""
    assert response.ok, response.text
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", response.text.partition("<main")[2])).split())


def submit(client, page, **changes):
    """Submit the page's form with its hidden fields and `changes`."""
    hidden = re.findall(
        r'<input type="hidden" name="(\w+)" value="([^"]*)"', page.text.partition('id="dialog-form"')[2]
    )
    fields = [(name, html.unescape(value)) for name, value in hidden if name not in changes]
    return client.send("POST", urlsplit(page.url).path, data=[*fields, *changes.items(), ("confirm", "")])


class _FormReader(HTMLParser):
    """Collects the fields that a browser would send, with line endings changed as a browser changes them."""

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
    """Return the names and values of the inputs and text areas in the page's form."""
    reader = _FormReader()
    reader.feed(page.text.partition('id="dialog-form"')[2])
    return reader.fields


def save(client, page, **changes):
    """Submit the page's form with all its inputs and text areas as they are filled in, and `changes`."""
    fields = [(name, value) for name, value in form_fields(page) if name not in changes]
    return client.send("POST", urlsplit(page.url).path, data=[*fields, *changes.items(), ("confirm", "")])
