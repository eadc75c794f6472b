"""What a page is given, in its address or in a posted form."""

import contextlib
import json
import math
import re
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta, tzinfo
from decimal import Decimal
from typing import Any, TypeVar

from starlette.datastructures import ImmutableMultiDict, UploadFile

from windward.model.errors import ConflictError, ForbiddenError, WindwardError
from windward.model.phrases import Phrase
from windward.model.records import UNMAPPED
from windward.timetables import INSTANT
from windward.timetables.parsing import parse_moment

S = TypeVar("S", bound=str)

#: What a number field can send, which is more than JSON allows: `.5` and `007` are numbers too.
_NUMBER = re.compile(r"[-+]?([0-9]{1,400}\.?[0-9]{0,400}|\.[0-9]{1,400})([eE][-+]?[0-9]{1,3})?")


class FieldError(WindwardError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class UnfilledError(FieldError):
    """Nobody has come to the field yet, which is no mistake until the form is confirmed."""


@contextlib.contextmanager
def marking(field: str) -> Iterator[None]:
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
        return isinstance(self.problem, UnfilledError) and "confirm" not in self.given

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
        with marking(name):
            found = parse_moment(text, self._zone) if text else None
        if found and not 1000 <= found.year < 9000:
            raise FieldError(name, Phrase("The year must be from 1000 to 8999."))
        return found

    def dates(self, first: str = "", last: str = "") -> tuple[datetime | None, datetime | None]:
        """`from` and `to`. A `to` with no time takes in its whole day, and one with no seconds its whole minute."""
        start, end, colons = self.moment("from", first), self.moment("to", last), self.text("to", last).count(":")
        if end and colons < 2:
            end = end.astimezone(self._zone) + (timedelta(minutes=1) if colons else timedelta(days=1)) - INSTANT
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
