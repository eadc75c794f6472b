"""A list declares its filters once. They become its query parameters, and a Search of the store or of a plain list."""

import fnmatch
import glob
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Query
from pydantic import Field, create_model

from windward.model.errors import WindwardError
from windward.store.search import COMPARISONS, Criterion, Is, Page, Search
from windward.web.api.shapes import Body, Moment, Whole
from windward.web.guard import Here
from windward.web.visit import ANY

T = TypeVar("T")

Count = Annotated[Whole, Field(ge=0)]
Pattern = Annotated[str, Field(max_length=500)]
Seconds = Annotated[float, Field(allow_inf_nan=False)]

_MEANINGS = {
    Is.LIKE: "Holds this, in either case. `%` and `_` are wildcards, and `|` means or.",
    Is.PREFIXED: "Starts with this. `|` means or.",
}


@dataclass(frozen=True)
class Filter:
    name: str
    field: str
    how: Is
    kind: Any
    #: For a list. It is not part of `kind`, since FastAPI before 0.140 would then not see that it is a list.
    max_items: int | None = None


def equal(name: str, kind: Any = str, field: str = "") -> list[Filter]:
    return [Filter(name, field or name, Is.EQUAL, kind)]


def among(name: str, kind: Any = str, field: str = "") -> list[Filter]:
    return [Filter(name, field or name, Is.AMONG, list[kind], max_items=1000)]


def ranges(*fields: str, prefix: str = "") -> list[Filter]:
    return [
        Filter(f"{prefix}{field}_{how.name.lower()}", prefix + field, how, Seconds if field == "duration" else Moment)
        for field in fields
        for how in (Is.GTE, Is.GT, Is.LTE, Is.LT)
    ]


def patterns(*names: str, **fields: str) -> list[Filter]:
    """Each keyword is the name of a filter, and the field that it looks at."""
    return [
        Filter(f"{name}_{ending}", field, how, Pattern)
        for name, field in ({name: name for name in names} | fields).items()
        for ending, how in (("pattern", Is.LIKE), ("prefix_pattern", Is.PREFIXED))
    ]


class Listing:
    def __init__(self, *filters: list[Filter], order: str, default: str = "id", **other_names: str) -> None:
        """`order` has the fields that it can be ordered by. Each further keyword is another name for one."""
        self._filters = [each for some in filters for each in some]
        self._orders = {name: name for name in order.split()} | other_names
        self._default = default.split()

    def from_query(self, *, cursor: bool = False) -> Any:
        """The default of an endpoint's `search` argument."""

        async def read(site: Here, limit: int, offset: int, order_by: list[str], **given: Any) -> Search:
            most = site.settings.api.maximum_page_limit
            return Search(self._tests(given), self._order(order_by), min(limit, most), offset, given.get("cursor"))

        by = f"Of: {', '.join(self._orders)}. `-` before one descends."
        parameters = [
            _parameter("limit", Count, 50),
            _parameter("offset", Count, 0),
            _parameter("order_by", list[str], self._default, by),
            *(
                _parameter(one.name, one.kind | None, None, _MEANINGS.get(one.how), one.max_items)
                for one in self._filters
            ),
        ]
        if cursor:
            parameters.append(_parameter("cursor", str | None, None, "Page by cursor. The first one is empty."))
        site = inspect.Parameter("site", inspect.Parameter.KEYWORD_ONLY, annotation=Here)
        read.__signature__ = inspect.Signature([site, *parameters])  # type: ignore[attr-defined]
        return Depends(read)

    def as_body(self, name: str) -> type[Body]:
        fields: dict[str, Any] = {
            one.name: (one.kind | None, Field(None, max_length=one.max_items)) for one in self._filters
        }
        paging: dict[str, Any] = {"page_limit": (Count, 100), "page_offset": (Count, 0), "order_by": (str | None, None)}
        return create_model(name, __base__=Body, **fields, **paging)

    def from_body(self, body: Body, most: int) -> Search:
        given = dict(body)
        order = self._order([given["order_by"]] if given["order_by"] else self._default)
        return Search(self._tests(given), order, min(given["page_limit"], most), given["page_offset"])

    def _tests(self, given: Mapping[str, Any]) -> list[Criterion]:
        values = ((each, given[each.name]) for each in self._filters)
        return [Criterion(each.field, each.how, value) for each, value in values if value not in (None, ANY, "", [])]

    def _order(self, names: Sequence[str]) -> list[str]:
        if len(names) > 10:
            raise WindwardError("order_by takes up to 10 fields.")
        order = []
        for name in names:
            if not (field := self._orders.get(name.removeprefix("-"))):
                raise WindwardError(f"order_by cannot be {name[:50]!r}. Use one of: {', '.join(self._orders)}.")
            order.append(f"-{field}" if name.startswith("-") else field)
        return order


def unsupported(*names: str, why: str) -> Any:
    """A route's dependency that refuses filters of Airflow's: ignoring one would give too much."""

    async def refuse(**given: str | None) -> None:
        if used := [name for name in names if given[name]]:
            raise WindwardError(f"{used[0]} is not supported: {why}. Leave it out.")

    parameters = [_parameter(name, str | None, None, f"Refused: {why}.") for name in names]
    refuse.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return Depends(refuse)


def _parameter(
    name: str, kind: Any, default: Any, meaning: str | None = None, max_items: int | None = None
) -> inspect.Parameter:
    annotation = Annotated[kind, Query(description=meaning, max_length=max_items)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def page_of(items: Iterable[T], search: Search, fields: Callable[[T], Mapping[str, Any]] = vars) -> Page[T]:
    """For lists that are small enough to hold. A field that is a list passes a test if any of its items does."""
    kept = [(fields(item), item) for item in items]
    kept = [(row, item) for row, item in kept if all(passes(row[test.field], test) for test in search.tests)]
    for name in reversed(search.order):
        kept.sort(key=_by(name.removeprefix("-")), reverse=name.startswith("-"))
    return Page([item for _, item in kept[search.offset : search.offset + search.limit]], len(kept))


def _by(name: str) -> Callable[[tuple[Mapping[str, Any], Any]], Any]:
    return lambda pair: (pair[0][name] is not None, pair[0][name])


def passes(value: Any, test: Criterion) -> bool:
    if isinstance(value, list | tuple):
        return any(passes(each, test) for each in value)
    match test.how:
        case _ if value is None:
            return False
        case Is.AMONG:
            return value in test.value
        case Is.NOT_AMONG:
            return value not in test.value
        case Is.LIKE:
            globs = (glob.escape(part.lower()).replace("%", "*").replace("_", "?") for part in test.parts)
            return any(fnmatch.fnmatchcase(value.lower(), f"*{each}*") for each in globs)
        case Is.PREFIXED:
            return bool(value.startswith(tuple(test.parts)))
    return bool(COMPARISONS[test.how](value, test.value))
