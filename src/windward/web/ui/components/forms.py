"""Read a request's query or posted form: typed values, errors in fields, edit conflicts and pagination."""

import contextlib
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from decimal import Decimal
from typing import Any, Generic, TypeVar

from starlette.datastructures import ImmutableMultiDict, UploadFile

from windward.model.errors import ConflictError, ForbiddenError, StaleVersionError, WindwardError
from windward.model.i18n import Phrase
from windward.model.records import UNMAPPED
from windward.queries import etags
from windward.queries.masking import STILL_MASKED, restore_secrets
from windward.secrets.masking import MASK
from windward.timetables import MICROSECOND
from windward.timetables.datetimes import parse_datetime

S = TypeVar("S", bound=str)
#: The text that an HTML number field can send. Unlike JSON, it allows `.5` and `007`.
_NUMBER = re.compile(r"[-+]?([0-9]{1,400}\.?[0-9]{0,400}|\.[0-9]{1,400})([eE][-+]?[0-9]{1,3})?")
_LINE_END = re.compile(r"\r\n|\r|\n")
T = TypeVar("T")


class FieldError(WindwardError):
    """An error in one field of a form, which the page highlights."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class MissingValueError(FieldError):
    """A required field is empty. The page shows this as a hint until the user confirms the form."""


class Form:
    """The parameters of a request, from its query or its posted form.

    Every action's form has a hidden field `seen`, which shows that it has been rendered before, and a button `confirm`.
    """

    def __init__(self, data: ImmutableMultiDict[str, Any], zone: tzinfo, *, posted: bool) -> None:
        self.data, self.posted, self._zone = data, posted, zone
        self.error: WindwardError | None = None

    @contextlib.contextmanager
    def catch_errors(self) -> Iterator[None]:
        """Catch a WindwardError and keep it in `error`, so that the page can show it with the user's input."""
        try:
            yield
        except ForbiddenError:
            raise
        except WindwardError as error:
            self.error = error

    @property
    def is_preview(self) -> bool:
        """Whether the form was sent to update its preview, and not to be submitted."""
        return "seen" in self.data and "confirm" not in self.data

    def add(self, **values: str) -> None:
        """Add values, as if the request had contained them."""
        self.data = ImmutableMultiDict([*self.data.multi_items(), *values.items()])

    @property
    def is_incomplete(self) -> bool:
        """Whether a required field is empty and the user has not confirmed yet."""
        return isinstance(self.error, MissingValueError) and "confirm" not in self.data

    def has_error(self, name: str) -> bool:
        """Return whether the form's error is in this field."""
        return isinstance(self.error, FieldError) and self.error.field == name

    def is_confirmed(self, plan: str = "") -> bool:
        """Return whether the user confirmed the form. Raise if it showed another plan than the one with this digest."""
        if not (self.posted and "confirm" in self.data):
            return False
        if self.text("plan") != plan:
            raise ConflictError(Phrase("The plan has changed, so nothing was done. Review it and confirm again."))
        return True

    def raw(self, name: str, default: str = "") -> str:
        """Return a field's text without stripping it."""
        value = self.data.get(name, default)
        return value.replace("\r\n", "\n") if isinstance(value, str) else default

    def text(self, name: str, default: str = "") -> str:
        """Return a field's text, stripped."""
        return self.raw(name, default).strip()

    def required(self, name: str) -> str:
        """Return a field's text, or raise if it is empty."""
        if not (text := self.text(name)):
            raise FieldError(name, Phrase("Fill in the highlighted field."))
        return text

    def get_all(self, name: str) -> list[str]:
        """Return the distinct, non-empty values of a repeated field."""
        return list(dict.fromkeys(value for value in self.data.getlist(name) if value and isinstance(value, str)))

    def flag(self, name: str, default: bool = False) -> bool:
        """Return a checkbox's value. Browsers omit an unticked box, so `default` applies only to a new form."""
        return self.text(name) != "false" if name in self.data else default and "seen" not in self.data

    def choice(self, name: str, options: Iterable[S]) -> S:
        """Return the option that a field names, or else the first option."""
        options = list(options)
        return next((option for option in options if option == self.text(name)), options[0])

    def number(self, name: str) -> int | None:
        """Return a whole number, or None if the field is empty."""
        text = self.text(name)
        if not text:
            return None
        value = parse_number(text, prefer_integer=True)
        if not isinstance(value, int) or abs(value) >= 10**15:
            raise FieldError(name, Phrase("'{text}' is not a whole number.", text=text[:50]))
        return value

    def map_index(self) -> int:
        """Return the map index in the field `map`, or UNMAPPED."""
        index = self.number("map")
        return UNMAPPED if index is None else index

    def offset(self, name: str) -> int:
        """Return a field as a number that is at least 0."""
        return max(self.number(name) or 0, 0)

    def timestamp(self, name: str) -> datetime | None:
        """Return a date field in UTC, or None if it is empty. The text is read in the user's time zone."""
        if not (text := self.text(name)):
            return None
        with errors_in_field(name):
            found = parse_datetime(text, self._zone)
        if not 1000 <= found.year < 9000:
            raise FieldError(name, Phrase("The year must be from 1000 to 8999."))
        return found

    def date_range(self) -> tuple[datetime | None, datetime | None]:
        """Return the fields `from` and `to`. A `to` without a time or seconds includes its whole day or minute."""
        start, end, colons = self.timestamp("from"), self.timestamp("to"), self.text("to").count(":")
        if end and colons < 2:
            end = end.astimezone(self._zone) + (timedelta(minutes=1) if colons else timedelta(days=1)) - MICROSECOND
        if start and end and start > end:
            raise FieldError("to", Phrase("The range is reversed. Swap the dates."))
        return start, end

    def json(self, name: str) -> Any:
        """Parse a field as JSON. An empty field gives None."""
        try:
            value = json.loads(self.text(name).removeprefix("\ufeff") or "null")
            json.dumps(value, ensure_ascii=False).encode()  # Rejects lone surrogates.
        except json.JSONDecodeError as error:
            message = Phrase("Invalid JSON at line {line}, column {column}.", line=error.lineno, column=error.colno)
            raise FieldError(name, message) from None
        except (ValueError, RecursionError) as error:
            raise FieldError(name, Phrase("Invalid JSON: {cause}.", cause=str(error))) from None
        return value

    def json_object(self, name: str) -> dict[str, Any]:
        """Parse a field as a JSON object. An empty field gives an empty one."""
        value = self.json(name)
        if not isinstance(value, dict | None):
            raise FieldError(name, Phrase("It must be a JSON object, as in {example}.", example='{"key": "value"}'))
        return value or {}

    def file(self, name: str) -> UploadFile:
        """Return an uploaded file, or raise if there is none."""
        found = self.data.get(name)
        if not isinstance(found, UploadFile) or not found.filename:
            raise FieldError(name, Phrase("Choose a file."))
        return found


class EditForm:
    """A form that edits a stored item. The macro `edit_state` in `fields.html` renders its hidden fields.

    It carries the ETag of the version that it was opened on, so saving cannot undo a later change. Text that the user
    did not change is returned exactly as stored, whatever the browser did to its line ends.
    """

    def __init__(self, form: Form, etag: str | None, shown: Mapping[str, str | None]) -> None:
        """`etag` and `shown`, the text of each field, describe the stored item. The ETag is None if there is none."""
        self._form = form
        self.current = etag
        self.shown = {name: text or "" for name, text in shown.items()}
        self.original_etag = form.text("etag") if form.posted and "etag" in form.data else etag

    @property
    def is_outdated(self) -> bool:
        """Whether the item has changed since the form was opened."""
        return self.current is not None and self.original_etag != self.current

    @property
    def masked_fields(self) -> list[str]:
        """The fields that contained a masked secret when the form was opened."""
        if self._form.posted:
            return self._form.get_all("masked")
        return [name for name, text in self.shown.items() if MASK in text]

    def checked_etag(self) -> str:
        """Return the ETag to send with the write, or raise if the item has been changed or deleted."""
        if self.current is None:
            raise StaleVersionError(Phrase("Someone deleted this while you were editing it, so nothing was saved."))
        # After a conflict, the user may choose to replace the version that the form then showed.
        etags.check(self._form.text("overwrite") or self.original_etag or "", self.current)
        return self.current

    def text(self, name: str) -> str:
        """Return the value of a text area. If the stored text has only CRLF line ends, the new text gets them too."""
        shown = self.shown.get(name, "")
        typed = self._typed(name)
        if typed is None or typed == _as_sent(shown, line_end="\n"):
            return shown
        uses_crlf = set(_LINE_END.findall(shown)) == {"\r\n"}
        return typed.replace("\n", "\r\n") if uses_crlf else typed

    def line(self, name: str) -> str:
        """Return the value of a one-line field, stripped if the user changed it."""
        shown = self.shown.get(name, "")
        typed = self._typed(name)
        if typed is None or typed in (_as_sent(shown, line_end=""), _as_sent(shown, line_end="\n")):
            return shown
        return typed.strip()

    def unmasked(self, name: str, stored: str | None) -> str:
        """Return the value of a text area, with the secrets of `stored` in place of their masks."""
        text = self.text(name)
        with errors_in_field(name):
            return str(restore_secrets(text, self.shown[name], stored or ""))

    def _typed(self, name: str) -> str | None:
        if name not in self._form.data:
            return None
        typed = _LINE_END.sub("\n", self._form.raw(name))
        # The stored value no longer has this secret, so the mask would be saved as literal text.
        if name in self.masked_fields and MASK in typed and MASK not in self.shown.get(name, ""):
            raise FieldError(name, STILL_MASKED)
        return typed


@dataclass(frozen=True)
class Pagination(Generic[T]):
    """One page of a long list."""

    rows: Sequence[T]
    start: int
    total: int
    size: int
    #: The query parameter for `start`. Two lists on one page need different ones.
    parameter: str = "skip"

    @property
    def end(self) -> int:
        return self.start + len(self.rows)


@contextlib.contextmanager
def errors_in_field(field: str) -> Iterator[None]:
    """Turn a WindwardError that is raised in the block into an error in a field."""
    try:
        yield
    except WindwardError as error:
        raise FieldError(field, error.args[0]) from None


def parse_number(text: str, *, prefer_integer: bool) -> int | float | None:
    """Parse a number field, or return None if it is invalid. With `prefer_integer`, `6.0` and `1e3` give an int."""
    if not _NUMBER.fullmatch(text):
        return None
    exact = Decimal(text)
    if text.lstrip("+-").isdigit() or (prefer_integer and exact == exact.to_integral_value()):
        return int(exact)
    return float(exact) if math.isfinite(exact) else None


def paginate(form: Form, rows: Sequence[T], size: int, around: int = 0, parameter: str = "skip") -> Pagination[T]:
    """Return the page that the query asks for, or else the page that contains the row at index `around`."""
    asked = around if form.number(parameter) is None else form.offset(parameter)
    start = min(asked, max(len(rows) - 1, 0)) // size * size
    return Pagination(rows[start : start + size], start, len(rows), size, parameter)


def _as_sent(text: str, line_end: str) -> str:
    """Return what a browser sends back for a field that was rendered with this text. HTML cannot contain NUL."""
    return _LINE_END.sub(line_end, text).replace("\0", "\ufffd")
