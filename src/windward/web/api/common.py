"""What the API's routes share: path prefixes, base schemas, and the filters, ordering and paging of lists."""

import fnmatch
import glob
import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

from fastapi import APIRouter, Depends, Query
from msgspec.structs import replace
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, create_model, model_validator

from windward.model.errors import ConflictError, NotFoundError, StaleVersionError, WindwardError
from windward.protocol.commands import SetConnection, SetMany, SetPool
from windward.protocol.task_api import Request, SetVariable
from windward.queries.listings import COMPARISONS, Criterion, Op, Page, Search
from windward.secrets.masking import MASK
from windward.web.core.context import ANY, RequestContext
from windward.web.core.middleware import status_code_for
from windward.web.core.security import App

PREFIX = "/api/v2"
RUN = "/dags/{dag_id}/dagRuns/{dag_run_id}"
TASK = RUN + "/taskInstances/{task_id}"
#: Airflow's name for the DAG folder.
BUNDLE = "dags-folder"


class Refusal(BaseModel):
    detail: str | list[dict[str, Any]]


def api_router(tag: str, prefix: str = PREFIX) -> APIRouter:
    refusal = {"model": Refusal, "description": "Refused, with the cause and the fix"}
    return APIRouter(prefix=prefix, tags=[tag], responses={"4XX": refusal})


def _in_utc(moment: datetime) -> datetime:
    if not 1000 <= moment.year < 9000:
        raise ValueError("the year must be from 1000 to 8999")
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def _without_offset(moment: datetime) -> datetime:
    return _in_utc(moment.replace(tzinfo=None)).replace(tzinfo=None)


#: A date and a time of day, whose offset is dropped.
WallClock = Annotated[datetime, AfterValidator(_without_offset)]
#: A time with no offset is in UTC.
UtcDatetime = Annotated[datetime, AfterValidator(_in_utc)]
Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Key = Annotated[int, Field(ge=0, lt=2**63)]
UpdateMask = Annotated[list[str] | None, Query(description="Change only these fields.")]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _storable(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, value in given.items():
            try:
                json.dumps(value, ensure_ascii=False, default=str).encode()
            except (UnicodeEncodeError, RecursionError):
                raise ValueError(f"{name!a} is nested too deeply, or is not valid Unicode") from None
        return given

    def changes(self, mask: list[str] | None) -> dict[str, Any]:
        """The fields that were given, by their names in JSON. A mask narrows them."""
        given = self.model_dump(exclude_unset=True, by_alias=True)
        wanted = {name.strip() for names in mask or () for name in names.split(",")} - {""}
        known = [field.alias or name for name, field in type(self).model_fields.items()]
        if unknown := wanted.difference(known):
            raise WindwardError(f"update_mask names {min(unknown)[:50]!r}. The fields are: {', '.join(known)}.")
        return {name: value for name, value in given.items() if name in wanted or not wanted}


class Counted(BaseModel):
    total_entries: int


class Paged(BaseModel):
    """By offset, with a total; or by cursor, with none."""

    total_entries: int | None
    total_entries_limit: None = None
    next_cursor: str | None = None
    previous_cursor: str | None = None


def paging(page: Page[Any]) -> dict[str, Any]:
    total = None if page.total < 0 else page.total
    return {"total_entries": total, "next_cursor": page.next_cursor, "previous_cursor": page.previous_cursor}


def as_json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode()


def seconds(start: datetime | None, end: datetime | None) -> float | None:
    return (end - start).total_seconds() if start and end else None


T = TypeVar("T")

Count = Annotated[Int32, Field(ge=0)]
Pattern = Annotated[str, Field(max_length=500)]
Seconds = Annotated[float, Field(allow_inf_nan=False)]

_MEANINGS = {
    Op.LIKE: "Holds this, in either case. `%` and `_` are wildcards, and `|` means or.",
    Op.PREFIXED: "Starts with this. `|` means or.",
}


@dataclass(frozen=True)
class Filter:
    name: str
    field: str
    how: Op
    kind: Any
    #: For a list. It is not part of `kind`, since FastAPI before 0.140 would then not see that it is a list.
    max_items: int | None = None


def equal(name: str, kind: Any = str, field: str = "") -> list[Filter]:
    return [Filter(name, field or name, Op.EQUAL, kind)]


def among(name: str, kind: Any = str, field: str = "") -> list[Filter]:
    return [Filter(name, field or name, Op.AMONG, list[kind], max_items=1000)]


def ranges(*fields: str, prefix: str = "") -> list[Filter]:
    return [
        Filter(
            f"{prefix}{field}_{how.name.lower()}", prefix + field, how, Seconds if field == "duration" else UtcDatetime
        )
        for field in fields
        for how in (Op.GTE, Op.GT, Op.LTE, Op.LT)
    ]


def patterns(*names: str, **fields: str) -> list[Filter]:
    """Each keyword is the name of a filter, and the field that it looks at."""
    return [
        Filter(f"{name}_{ending}", field, how, Pattern)
        for name, field in ({name: name for name in names} | fields).items()
        for ending, how in (("pattern", Op.LIKE), ("prefix_pattern", Op.PREFIXED))
    ]


class Listing:
    def __init__(self, *filters: list[Filter], order: str, default: str = "id", **other_names: str) -> None:
        """`order` has the fields that it can be ordered by. Each further keyword is another name for one."""
        self._filters = [each for some in filters for each in some]
        self._orders = {name: name for name in order.split()} | other_names
        self._default = default.split()

    def from_query(self, *, cursor: bool = False) -> Any:
        """The default of an endpoint's `search` argument."""

        async def read(app: App, limit: int, offset: int, order_by: list[str], **given: Any) -> Search:
            most = app.settings.api.maximum_page_limit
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
        app = inspect.Parameter("app", inspect.Parameter.KEYWORD_ONLY, annotation=App)
        read.__signature__ = inspect.Signature([app, *parameters])  # type: ignore[attr-defined]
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


def paginate(items: Iterable[T], search: Search, fields: Callable[[T], Mapping[str, Any]] = vars) -> Page[T]:
    """For lists that are small enough to hold. A field that is a list passes a test if any of its items does."""
    kept = [(fields(item), item) for item in items]
    kept = [(row, item) for row, item in kept if all(matches(row[test.field], test) for test in search.tests)]
    for name in reversed(search.order):
        kept.sort(key=_by(name.removeprefix("-")), reverse=name.startswith("-"))
    return Page([item for _, item in kept[search.offset : search.offset + search.limit]], len(kept))


def _by(name: str) -> Callable[[tuple[Mapping[str, Any], Any]], Any]:
    return lambda pair: (pair[0][name] is not None, pair[0][name])


def matches(value: Any, test: Criterion) -> bool:
    if isinstance(value, list | tuple):
        return any(matches(each, test) for each in value)
    match test.how:
        case _ if value is None:
            return False
        case Op.AMONG:
            return value in test.value
        case Op.NOT_AMONG:
            return value not in test.value
        case Op.LIKE:
            globs = (glob.escape(part.lower()).replace("%", "*").replace("_", "?") for part in test.parts)
            return any(fnmatch.fnmatchcase(value.lower(), f"*{each}*") for each in globs)
        case Op.PREFIXED:
            return bool(value.startswith(tuple(test.parts)))
    return bool(COMPARISONS[test.how](value, test.value))


E = TypeVar("E", bound=Body)
R = TypeVar("R")
Change = SetVariable | SetConnection | SetPool


class Create(Body, Generic[E]):
    action: Literal["create"]
    entities: list[E]
    action_on_existence: Literal["fail", "skip", "overwrite"] = "fail"


class Update(Body, Generic[E]):
    action: Literal["update"]
    entities: list[E]
    update_mask: list[str] | None = None
    action_on_non_existence: Literal["fail", "skip"] = "fail"


class Delete(Body, Generic[E]):
    action: Literal["delete"]
    entities: list[str | E]
    action_on_non_existence: Literal["fail", "skip"] = "fail"


class Bulk(Body, Generic[E]):
    actions: list[Annotated[Create[E] | Update[E] | Delete[E], Field(discriminator="action")]] = Field(max_length=100)


class Outcome(BaseModel):
    success: list[str] = []
    errors: list[dict[str, Any]] = []


class Outcomes(BaseModel):
    create: Outcome | None = None
    update: Outcome | None = None
    delete: Outcome | None = None


def find_existing(action: Update[E] | Delete[E], entities: Sequence[E], find: Callable[[E], R]) -> list[tuple[E, R]]:
    """All are looked up before any is changed."""
    found = []
    for each in entities:
        try:
            found.append((each, find(each)))
        except NotFoundError:
            if action.action_on_non_existence == "fail":
                raise
    return found


def apply_actions(
    ctx: RequestContext, bulk: Bulk[E], act: Callable[[Create[E] | Update[E] | Delete[E]], Sequence[str]]
) -> Outcomes:
    outcomes: dict[str, Outcome] = {}
    for action in bulk.actions:
        outcome = outcomes.setdefault(action.action, Outcome())
        try:
            outcome.success += act(action)
        except WindwardError as error:
            outcome.errors.append({"error": ctx.masker.mask(str(error)), "status_code": status_code_for(error)})
    return Outcomes(**outcomes)


def apply_by_name(
    ctx: RequestContext,
    bulk: Bulk[E],
    *,
    name_of: Callable[[E], str],
    known: Callable[[], Sequence[str]],
    created: Callable[[E], Change],
    updated: Callable[[E, list[str] | None], Change],
    deleted: Callable[[str], Change],
) -> Outcomes:
    def act(action: Create[E] | Update[E] | Delete[E]) -> list[str]:
        entities = {each if isinstance(each, str) else name_of(each): each for each in action.entities}
        there = entities.keys() & known()
        if isinstance(action, Create):
            unfit, policy = there, action.action_on_existence
        else:
            unfit, policy = entities.keys() - there, action.action_on_non_existence
        if unfit and policy == "fail":
            listed = ", ".join(sorted(unfit)[:20])
            if isinstance(action, Create):
                raise ConflictError(f"These exist already, so nothing was changed: {listed}.")
            raise NotFoundError(f"These do not exist, so nothing was changed: {listed}.")
        names = [name for name in entities if policy != "skip" or name not in unfit]
        send_update(ctx, lambda: SetMany([change(action, name, entities[name], name in there) for name in names]))
        return names

    def change(action: Create[E] | Update[E] | Delete[E], name: str, entity: str | E, exists: bool) -> Change:
        if isinstance(entity, str) or isinstance(action, Delete):
            return deleted(name)
        if isinstance(action, Update):
            return updated(entity, action.update_mask)
        if exists and MASK in json.dumps(entity.changes(None), default=str):
            return updated(entity, None)  # It was read from here, and a mask must not overwrite its secret.
        # The scheduler checks again, since someone may take the name before this is committed.
        return replace(created(entity), expect=None if action.action_on_existence == "overwrite" else "new")

    return apply_actions(ctx, bulk, act)


def send_update(ctx: RequestContext, build: Callable[[], Request[None]]) -> None:
    """Send the command that `build` makes from what is stored, and build it again if that changed meanwhile.

    Each repeat means that another update was committed, so the loop ends when those stop.
    """
    while True:
        try:
            return ctx.send(build())
        except StaleVersionError:
            continue
