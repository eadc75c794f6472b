"""Reading a page and sending its form, as a browser without scripts does."""

import html
import re
from urllib.parse import urlsplit


def text_of(answer):
    assert answer.ok, answer.text
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", answer.text.partition("<main")[2])).split())


def submit(caller, page, **changes):
    """Press the main button of a page's form."""
    hidden = re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', page.text.partition('id="sheet"')[2])
    fields = [(name, html.unescape(value)) for name, value in hidden if name not in changes]
    return caller.send("POST", urlsplit(page.url).path, data=[*fields, *changes.items(), ("confirm", "")])
