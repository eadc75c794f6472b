"""What the API's routes share: paths, base schemas, the filters and sort orders of lists, and bulk requests."""

import copy
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Generic, Literal, NamedTuple, Self, TypeVar

from fastapi import Depends, Header, Query
from msgspec.structs import replace
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, create_model, model_validator

from windward.model.errors import ConflictError, NotFoundError, StaleVersionError, WindwardError
from windward.protocol.commands import SetConnection, SetMany, SetPool
from windward.protocol.task_api import Request, SetVariable
from windward.queries.listings import Criterion, Op, Page, Search
from windward.secrets.masking import MASK
from windward.web.core.context import ANY, RequestContext
from windward.web.core.middleware import status_code_for
from windward.web.core.security import App, Router

T = TypeVar("T")

PREFIX = "/api/v2"
RUN = "/dags/{dag_id}/dagRuns/{dag_run_id}"
TASK = RUN + "/taskInstances/{task_id}"
#: Airflow's bundle name for the DAG folder.
BUNDLE = "dags-folder"

_FILTER_DESCRIPTIONS = {
    Op.LIKE: "Contains this, ignoring case. `%` and `_` are wildcards, and `|` separates alternatives.",
    Op.PREFIXED: "Starts with this. `|` separates alternatives.",
}
Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Id = Annotated[int, Field(ge=0, lt=2**63)]
UpdateMask = Annotated[list[str] | None, Query(description="Change only these fields.")]
Accept = Annotated[str, Header()]
_Count = Annotated[Int32, Field(ge=0)]
_Pattern = Annotated[str, Field(max_length=500)]
_Seconds = Annotated[float, Field(allow_inf_nan=False)]
Change = SetVariable | SetConnection | SetPool


def _to_utc(moment: datetime) -> datetime:
    if not 1000 <= moment.year < 9000:
        raise ValueError("the year must be from 1000 to 8999")
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def _drop_offset(moment: datetime) -> datetime:
    return _to_utc(moment.replace(tzinfo=None)).replace(tzinfo=None)


#: A date and a time of day. Its offset is dropped.
WallClock = Annotated[datetime, AfterValidator(_drop_offset)]
#: A time. One with no offset is taken as UTC.
UtcDatetime = Annotated[datetime, AfterValidator(_to_utc)]


class ErrorResponse(BaseModel):
    """Why a request was rejected."""

    detail: str | list[dict[str, Any]]


class Body(BaseModel):
    """A request body. It rejects unknown fields, and values that cannot be stored."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _check_storable(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        for name, value in fields.items():
            try:
                json.dumps(value, ensure_ascii=False, default=str).encode()
            except (UnicodeEncodeError, RecursionError):
                raise ValueError(f"{name!a} is nested too deeply, or is not valid Unicode") from None
        return fields

    def changes(self, mask: list[str] | None) -> dict[str, Any]:
        """Return the fields that the request set, by their names in JSON. An update mask narrows them."""
        fields = self.model_dump(exclude_unset=True, by_alias=True)
        wanted = {name.strip() for names in mask or () for name in names.split(",")} - {""}
        known = [field.alias or name for name, field in type(self).model_fields.items()]
        if unknown := wanted.difference(known):
            raise WindwardError(f"update_mask names {min(unknown)[:50]!r}. The fields are: {', '.join(known)}.")
        return {name: value for name, value in fields.items() if name in wanted or not wanted}


class Collection(BaseModel):
    """A list response, paged by offset."""

    total_entries: int


class CursorCollection(BaseModel):
    """A list response, paged by offset with a total, or by cursor without one."""

    total_entries: int | None
    total_entries_limit: None = None
    next_cursor: str | None = None
    previous_cursor: str | None = None


class Listing:
    """The filters and sort orders of a list. It turns a request's parameters into a `Search`.

    Each method that adds filters returns a new listing. A keyword there names a parameter and gives its field.
    """

    def __init__(self, order: str, default: str = "id", **aliases: str) -> None:
        """`order` has the fields that the list can be sorted by. Each keyword is another name for a field."""
        self._filters: list[_Filter] = []
        self._orders = {name: name for name in order.split()} | aliases
        self._default = default.split()

    def add(self, op: Op, value_type: Any, /, *names: str, **fields: str) -> Self:
        """Add filters that compare a field with the parameter's value."""
        listing, max_items = copy.copy(self), 1000 if op is Op.AMONG else None
        fields = {name: name for name in names} | fields
        listing._filters = self._filters + [_Filter(*named, op, value_type, max_items) for named in fields.items()]
        return listing

    def equal(self, value_type: Any, /, *names: str, **fields: str) -> Self:
        """Add filters that take one value."""
        return self.add(Op.EQUAL, value_type, *names, **fields)

    def among(self, item_type: Any, /, *names: str, **fields: str) -> Self:
        """Add filters that take a list of values."""
        return self.add(Op.AMONG, list[item_type], *names, **fields)

    def contains(self, /, **fields: str) -> Self:
        """Add filters that take a pattern for a part of the field."""
        return self.add(Op.LIKE, _Pattern, **fields)

    def patterns(self, /, *names: str, **fields: str) -> Self:
        """Add a `NAME_pattern` and a `NAME_prefix_pattern` filter for each name."""
        listing = self
        for name, field in ({name: name for name in names} | fields).items():
            listing = listing.contains(**{f"{name}_pattern": field})
            listing = listing.add(Op.PREFIXED, _Pattern, **{f"{name}_prefix_pattern": field})
        return listing

    def ranges(self, *fields: str) -> Self:
        """Add `_gte`, `_gt`, `_lte` and `_lt` filters for each field."""
        listing = self
        for field in fields:
            value_type = _Seconds if field == "duration" else UtcDatetime
            for op in (Op.GTE, Op.GT, Op.LTE, Op.LT):
                listing = listing.add(op, value_type, **{f"{field}_{op.name.lower()}": field})
        return listing

    def from_query(self, *, cursor: bool = False) -> Any:
        """Return a FastAPI dependency that builds a `Search` from the query parameters."""

        async def build(app: App, limit: int, offset: int, order_by: list[str], **values: Any) -> Search:
            limit = min(limit, app.settings.api.maximum_page_limit)
            return Search(self._criteria(values), self.order(order_by), limit, offset, values.get("cursor"))

        order_help = f"Any of: {', '.join(self._orders)}. Prefix one with `-` to sort in descending order."
        parameters = [
            inspect.Parameter("app", inspect.Parameter.KEYWORD_ONLY, annotation=App),
            _query_parameter("limit", _Count, 50),
            _query_parameter("offset", _Count, 0),
            _query_parameter("order_by", list[str], self._default, order_help),
        ]
        for name, _, op, value_type, max_items in self._filters:
            parameters.append(_query_parameter(name, value_type | None, None, _FILTER_DESCRIPTIONS.get(op), max_items))
        if cursor:
            parameters.append(_query_parameter("cursor", str | None, None, "Page by cursor. Start with an empty one."))
        build.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return Depends(build)

    def body_model(self, name: str) -> type[Body]:
        """Return the schema of a request body that has the filters and the paging."""
        fields: dict[str, Any] = {
            item.parameter: (item.value_type | None, Field(None, max_length=item.max_items)) for item in self._filters
        }
        fields |= {"page_limit": (_Count, 100), "page_offset": (_Count, 0), "order_by": (str | None, None)}
        return create_model(name, __base__=Body, **fields)

    def from_body(self, ctx: RequestContext, body: Body) -> Search:
        """Return the `Search` for a body of `body_model`."""
        values = dict(body)
        order = self.order([values["order_by"]] if values["order_by"] else self._default)
        limit = min(values["page_limit"], ctx.settings.api.maximum_page_limit)
        return Search(self._criteria(values), order, limit, values["page_offset"])

    def order(self, names: Sequence[str]) -> list[str]:
        """Return the fields that an `order_by` parameter names. Raise if the list cannot be sorted by one."""
        if len(names) > 10:
            raise WindwardError("order_by takes up to 10 fields.")
        order = []
        for name in names:
            if (field := self._orders.get(name.removeprefix("-"))) is None:
                raise WindwardError(f"order_by cannot be {name[:50]!r}. Use one of: {', '.join(self._orders)}.")
            order.append(f"-{field}" if name.startswith("-") else field)
        return order

    def _criteria(self, values: Mapping[str, Any]) -> list[Criterion]:
        used = [item for item in self._filters if values[item.parameter] not in (None, ANY, "", [])]
        return [Criterion(item.field, item.op, values[item.parameter]) for item in used]


E = TypeVar("E", bound=Body)


class Create(Body, Generic[E]):
    """A bulk action that creates entities."""

    action: Literal["create"]
    entities: list[E]
    action_on_existence: Literal["fail", "skip", "overwrite"] = "fail"


class Update(Body, Generic[E]):
    """A bulk action that updates entities."""

    action: Literal["update"]
    entities: list[E]
    update_mask: list[str] | None = None
    action_on_non_existence: Literal["fail", "skip"] = "fail"


class Delete(Body, Generic[E]):
    """A bulk action that deletes entities, which may be given by name alone."""

    action: Literal["delete"]
    entities: list[str | E]
    action_on_non_existence: Literal["fail", "skip"] = "fail"


class Bulk(Body, Generic[E]):
    """A bulk request. Each of its actions succeeds or fails as a whole."""

    actions: list[Annotated[Create[E] | Update[E] | Delete[E], Field(discriminator="action")]] = Field(max_length=100)


class BulkResult(BaseModel):
    """The names that bulk actions of one kind changed, and the errors of those actions that failed."""

    success: list[str] = []
    errors: list[dict[str, Any]] = []


class BulkResults(BaseModel):
    """The results of a bulk request, by kind of action."""

    create: BulkResult | None = None
    update: BulkResult | None = None
    delete: BulkResult | None = None


def api_router(tag: str, prefix: str = PREFIX) -> Router:
    """Return a router for one section of the API."""
    error = {"model": ErrorResponse, "description": "Rejected, with the cause and the fix"}
    return Router(prefix=prefix, tags=[tag], responses={"4XX": error})


def unsupported(*names: str, reason: str) -> Any:
    """Return a FastAPI dependency that rejects some of Airflow's filters. Ignoring one would return too many rows."""

    async def reject(**values: str | None) -> None:
        for name in names:
            if values[name]:
                raise WindwardError(f"{name} is not supported: {reason}. Leave it out.")

    parameters = [_query_parameter(name, str | None, None, f"Not supported: {reason}.") for name in names]
    reject.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return Depends(reject)


def paging(page: Page[Any]) -> dict[str, Any]:
    """Return the fields of a `CursorCollection` for a page."""
    total = None if page.total < 0 else page.total
    return {"total_entries": total, "next_cursor": page.next_cursor, "previous_cursor": page.previous_cursor}


def as_json(value: object) -> bytes:
    """Encode a value as JSON in UTF-8."""
    return json.dumps(value, ensure_ascii=False).encode()


def duration(start: datetime | None, end: datetime | None) -> float | None:
    """Return the seconds between two moments, or None if either is missing."""
    return (end - start).total_seconds() if start and end else None


def find_existing(action: Update[E] | Delete[E], entities: Sequence[E], find: Callable[[E], T]) -> list[tuple[E, T]]:
    """Look up each entity of an action. A missing one raises, or is skipped if the action says so."""
    found = []
    for entity in entities:
        try:
            found.append((entity, find(entity)))
        except NotFoundError:
            if action.action_on_non_existence == "fail":
                raise
    return found


def apply_actions(bulk: Bulk[E], apply: Callable[[Create[E] | Update[E] | Delete[E]], Sequence[str]]) -> BulkResults:
    """Apply each action of a bulk request with `apply`, which returns the names that it changed."""
    outcomes: dict[str, BulkResult] = {}
    for action in bulk.actions:
        outcome = outcomes.setdefault(action.action, BulkResult())
        try:
            outcome.success += apply(action)
        except WindwardError as error:
            outcome.errors.append({"error": str(error), "status_code": status_code_for(error)})
    return BulkResults(**outcomes)


def apply_by_name(
    ctx: RequestContext,
    bulk: Bulk[E],
    *,
    name_of: Callable[[E], str],
    known: Callable[[], Sequence[str]],
    created: Callable[[E], Change],
    updated: Callable[[E, list[str] | None], Change],
    deleted: Callable[[str], Change],
) -> BulkResults:
    """Apply a bulk request on Variables, connections or pools. The callbacks build each change's command."""

    def apply(action: Create[E] | Update[E] | Delete[E]) -> list[str]:
        entities = {entity if isinstance(entity, str) else name_of(entity): entity for entity in action.entities}
        existing = entities.keys() & known()
        if isinstance(action, Create):
            conflicting, policy = existing, action.action_on_existence
        else:
            conflicting, policy = entities.keys() - existing, action.action_on_non_existence
        if conflicting and policy == "fail":
            listed = ", ".join(sorted(conflicting)[:20])
            if isinstance(action, Create):
                raise ConflictError(f"These exist already, so nothing was changed: {listed}.")
            raise NotFoundError(f"These do not exist, so nothing was changed: {listed}.")
        names = [name for name in entities if policy != "skip" or name not in conflicting]
        send_update(ctx, lambda: SetMany([change(action, name, entities[name], name in existing) for name in names]))
        return names

    def change(action: Create[E] | Update[E] | Delete[E], name: str, entity: str | E, exists: bool) -> Change:
        if isinstance(entity, str) or isinstance(action, Delete):
            return deleted(name)
        if isinstance(action, Update):
            return updated(entity, action.update_mask)
        if exists and MASK in json.dumps(entity.changes(None), default=str):
            return updated(entity, None)  # It came from this API, so masks must not replace secrets.
        # The scheduler checks again, since someone may take the name before this is committed.
        return replace(created(entity), expect=None if action.action_on_existence == "overwrite" else "new")

    return apply_actions(bulk, apply)


def send_update(ctx: RequestContext, build: Callable[[], Request[None]]) -> None:
    """Send the command that `build` makes from what is stored, and build it again if that changed meanwhile.

    Each repeat means that another update was committed, so the loop ends when those stop.
    """
    while True:
        try:
            return ctx.send(build())
        except StaleVersionError:
            continue


class _Filter(NamedTuple):
    """A query parameter, and the comparison that it makes on a field."""

    parameter: str
    field: str
    op: Op
    value_type: Any
    #: The limit on a list. It is not part of `value_type`, since FastAPI before 0.140 would then not see a list.
    max_items: int | None = None


def _query_parameter(
    name: str, value_type: Any, default: Any, description: str | None = None, max_items: int | None = None
) -> inspect.Parameter:
    annotation = Annotated[value_type, Query(description=description, max_length=max_items)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
