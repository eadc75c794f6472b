"""What every form that edits something stored has in common.

Such a form carries the entity tag of the version that it was opened on, so that saving it cannot undo a later change.
It also gives back each text that the user did not touch exactly as it was shown, whatever the browser did to it.
"""

import re
from collections.abc import Mapping

from windward.model.errors import ChangedError
from windward.model.phrases import Phrase
from windward.secrets.masking import MASK
from windward.store import etags
from windward.web.masked_edits import STILL_MASKED, restore
from windward.web.pages.forms import FieldError, Form, marking

_LINE_END = re.compile(r"\r\n|\r|\n")


class Edit:
    """The state of an edit form. The macro `edit_state` in `fields.html` puts it on the page."""

    def __init__(self, form: Form, etag: str | None, shown: Mapping[str, str | None]) -> None:
        """`etag` and `shown`, the text of each field, describe what is stored now. With no tag, nothing is."""
        self._form = form
        self.current = etag
        self.shown = {name: text or "" for name, text in shown.items()}
        self.opened_on = form.text("etag") if form.posted and "etag" in form.given else etag

    @property
    def is_outdated(self) -> bool:
        return self.current is not None and self.opened_on != self.current

    @property
    def masked_fields(self) -> list[str]:
        """Return the fields that had a mask in them when the form was opened."""
        if self._form.posted:
            return self._form.every("masked")
        return [name for name, text in self.shown.items() if MASK in text]

    def checked_etag(self) -> str:
        """Return the tag for the write to check again, or refuse the form if it is out of date already."""
        if self.current is None:
            raise ChangedError(Phrase("Someone deleted this while you were editing it, so nothing was saved."))
        # After a conflict, the user may choose to replace the version that the form then showed.
        etags.check(self._form.text("overwrite") or self.opened_on or "", self.current)
        return self.current

    def text(self, name: str) -> str:
        """Return the text of a text area. If it had only CRLF line ends, it keeps them."""
        shown = self.shown.get(name, "")
        typed = self._typed(name)
        if typed is None or typed == _as_sent(shown, line_end="\n"):
            return shown
        if set(_LINE_END.findall(shown)) == {"\r\n"}:
            return typed.replace("\n", "\r\n")
        return typed

    def line(self, name: str) -> str:
        """Return the text of a one-line field. What the user typed is stripped."""
        shown = self.shown.get(name, "")
        typed = self._typed(name)
        if typed is None or typed in (_as_sent(shown, line_end=""), _as_sent(shown, line_end="\n")):
            return shown
        return typed.strip()

    def unmasked(self, name: str, stored: str | None) -> str:
        """Return the text of a text area that showed `stored` with its secrets masked, as it is to be saved."""
        text = self.text(name)
        with marking(name):
            return str(restore(text, self.shown[name], stored or ""))

    def _typed(self, name: str) -> str | None:
        if name not in self._form.given:
            return None
        typed = _LINE_END.sub("\n", self._form.raw(name))
        # The secret that this mask hid is no longer known, so nothing later would see that it is a mask.
        if name in self.masked_fields and MASK in typed and MASK not in self.shown.get(name, ""):
            raise FieldError(name, STILL_MASKED)
        return typed


def _as_sent(text: str, line_end: str) -> str:
    """Return what a browser sends for a field that was given this text. HTML cannot hold NUL."""
    return _LINE_END.sub(line_end, text).replace("\0", "\ufffd")
