"""What the API's requests have in common."""

import json
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from windward.model.errors import WindwardError
from windward.store.search import Page

PREFIX = "/api/v2"
RUN = "/dags/{dag_id}/dagRuns/{dag_run_id}"
TASK = RUN + "/taskInstances/{task_id}"
#: Airflow's name for the DAG folder.
BUNDLE = "dags-folder"


class Refusal(BaseModel):
    detail: str | list[dict[str, Any]]


def routes(tag: str, prefix: str = PREFIX) -> APIRouter:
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
Moment = Annotated[datetime, AfterValidator(_in_utc)]
Whole = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Key = Annotated[int, Field(ge=0, lt=2**63)]
Mask = Annotated[list[str] | None, Query(description="Change only these fields.")]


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
