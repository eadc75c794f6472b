"""What a page is given, in its address or in a posted form."""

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

#: What a number field can send, which is more than JSON allows: `.5` and `007` are numbers too.
_NUMBER = re.compile(r"[-+]?([0-9]{1,400}\.?[0-9]{0,400}|\.[0-9]{1,400})([eE][-+]?[0-9]{1,3})?")


class FieldError(WindwardError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class MissingValueError(FieldError):
    """Nobody has come to the field yet, which is no mistake until the form is confirmed."""


@contextlib.contextmanager
def errors_in_field(field: str) -> Iterator[None]:
    """Mark the field as the cause of an error that is raised inside."""
    try:
        yield
    except WindwardError as error:
        raise FieldError(field, error.args[0]) from None


def parse_number(text: str, *, prefer_integer: bool) -> int | float | None:
    """Return the number that a field's text means, or None. With `prefer_integer`, `6.0` and `1e3` give an int."""
    if not _NUMBER.fullmatch(text):
        return None
    exact = Decimal(text)
    if text.lstrip("+-").isdigit() or (prefer_integer and exact == exact.to_integral_value()):
        return int(exact)
    return float(exact) if math.isfinite(exact) else None


class Form:
    def __init__(self, given: ImmutableMultiDict[str, Any], zone: tzinfo, *, posted: bool) -> None:
        self.given, self.posted, self._zone = given, posted, zone
        self.problem: WindwardError | None = None

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """A refusal is kept, to be shown with the form as it was filled in."""
        try:
            yield
        except ForbiddenError:
            raise
        except WindwardError as error:
            self.problem = error

    @property
    def is_preview(self) -> bool:
        return "seen" in self.given and "confirm" not in self.given

    def assume(self, **values: str) -> None:
        """Go on as if these had been given."""
        self.given = ImmutableMultiDict([*self.given.multi_items(), *values.items()])

    @property
    def is_unfinished(self) -> bool:
        return isinstance(self.problem, MissingValueError) and "confirm" not in self.given

    def is_at_fault(self, name: str) -> bool:
        return isinstance(self.problem, FieldError) and self.problem.field == name

    def confirms(self, plan: str = "") -> bool:
        """Whether its button was pressed, for the plan that it was showing."""
        if not (self.posted and "confirm" in self.given):
            return False
        if self.text("plan") != plan:
            raise ConflictError(Phrase("The plan has changed, so nothing was done. Look at it, and confirm again."))
        return True

    def raw(self, name: str, default: str = "") -> str:
        value = self.given.get(name, default)
        return value.replace("\r\n", "\n") if isinstance(value, str) else default

    def text(self, name: str, default: str = "") -> str:
        return self.raw(name, default).strip()

    def needed(self, name: str) -> str:
        if not (text := self.text(name)):
            raise FieldError(name, Phrase("Fill in the field that is marked."))
        return text

    def every(self, name: str) -> list[str]:
        return list(dict.fromkeys(each for each in self.given.getlist(name) if each and isinstance(each, str)))

    def flag(self, name: str, default: bool = False) -> bool:
        """A box that is not ticked is not sent, so its default holds only until the form has been seen."""
        return self.text(name) != "false" if name in self.given else default and "seen" not in self.given

    def choice(self, name: str, options: Iterable[S]) -> S:
        """By default, the first."""
        options = list(options)
        return next((each for each in options if each == self.text(name)), options[0])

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
        return UNMAPPED if (index := self.number("map")) is None else index

    def offset(self, name: str) -> int:
        return max(self.number(name) or 0, 0)

    def moment(self, name: str, default: str = "") -> datetime | None:
        text = self.text(name, default)
        with errors_in_field(name):
            found = parse_datetime(text, self._zone) if text else None
        if found and not 1000 <= found.year < 9000:
            raise FieldError(name, Phrase("The year must be from 1000 to 8999."))
        return found

    def dates(self, first: str = "", last: str = "") -> tuple[datetime | None, datetime | None]:
        """`from` and `to`. A `to` with no time takes in its whole day, and one with no seconds its whole minute."""
        start, end, colons = self.moment("from", first), self.moment("to", last), self.text("to", last).count(":")
        if end and colons < 2:
            end = end.astimezone(self._zone) + (timedelta(minutes=1) if colons else timedelta(days=1)) - MICROSECOND
        if start and end and start > end:
            raise FieldError("to", Phrase("The range is reversed. Swap the dates."))
        return start, end

    def json(self, name: str, default: str = "") -> Any:
        try:
            value = json.loads(self.text(name, default).removeprefix("\ufeff") or "null")
            json.dumps(value, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            place = {"line": error.lineno, "column": error.colno}
            raise FieldError(
                name, Phrase("That is not JSON. The mistake is at line {line}, column {column}.", **place)
            ) from None
        except (ValueError, RecursionError) as error:
            raise FieldError(name, Phrase("That is not JSON: {cause}.", cause=str(error))) from None
        return value

    def object(self, name: str) -> dict[str, Any]:
        if not isinstance(value := self.json(name), dict | None):
            raise FieldError(name, Phrase("It must be a JSON object, as in {example}.", example='{"key": "value"}'))
        return value or {}

    def file(self, name: str) -> UploadFile:
        if not isinstance(found := self.given.get(name), UploadFile) or not found.filename:
            raise FieldError(name, Phrase("Choose a file."))
        return found


# What every form that edits something stored has in common.
#
# Such a form carries the entity tag of the version that it was opened on, so that saving it cannot undo a later change.
# It also gives back each text that the user did not touch exactly as it was shown, whatever the browser did to it.


_LINE_END = re.compile(r"\r\n|\r|\n")


class EditForm:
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
            raise StaleVersionError(Phrase("Someone deleted this while you were editing it, so nothing was saved."))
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
        with errors_in_field(name):
            return str(restore_secrets(text, self.shown[name], stored or ""))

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


T = TypeVar("T")


@dataclass(frozen=True)
class Pagination(Generic[T]):
    rows: Sequence[T]
    start: int
    total: int
    size: int
    #: The name under which the address holds `start`. Two lists on one page need different ones.
    parameter: str = "skip"

    @property
    def end(self) -> int:
        return self.start + len(self.rows)


def paginate(form: Form, rows: Sequence[T], size: int, around: int = 0, parameter: str = "skip") -> Pagination[T]:
    """Return the page of rows that the address asks for, or else the one that has the row at `around`."""
    asked = around if form.number(parameter) is None else form.offset(parameter)
    start = min(asked, max(len(rows) - 1, 0)) // size * size
    return Pagination(rows[start : start + size], start, len(rows), size, parameter)
