"""Bulk requests, and partial updates that retry after a concurrent change."""

import json
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Generic, Literal, TypeVar

from msgspec.structs import replace
from pydantic import BaseModel, Field

from windward.model.errors import ConflictError, NotFoundError, StaleVersionError, WindwardError
from windward.protocol.commands import SetConnection, SetMany, SetPool
from windward.protocol.task_api import Request, SetVariable
from windward.secrets.masking import MASK
from windward.web.api.common import Body
from windward.web.core.context import RequestContext
from windward.web.core.errors import status_code_for

E = TypeVar("E", bound=Body)
T = TypeVar("T")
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


def existing(action: Update[E] | Delete[E], entities: Sequence[E], find: Callable[[E], T]) -> list[tuple[E, T]]:
    """All are looked up before any is changed."""
    found = []
    for each in entities:
        try:
            found.append((each, find(each)))
        except NotFoundError:
            if action.action_on_non_existence == "fail":
                raise
    return found


def each_action(
    visit: RequestContext, bulk: Bulk[E], act: Callable[[Create[E] | Update[E] | Delete[E]], Sequence[str]]
) -> Outcomes:
    outcomes: dict[str, Outcome] = {}
    for action in bulk.actions:
        outcome = outcomes.setdefault(action.action, Outcome())
        try:
            outcome.success += act(action)
        except WindwardError as error:
            outcome.errors.append({"error": visit.masker.mask(str(error)), "status_code": status_code_for(error)})
    return Outcomes(**outcomes)


def of_named(
    visit: RequestContext,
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
        send_update(visit, lambda: SetMany([change(action, name, entities[name], name in there) for name in names]))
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

    return each_action(visit, bulk, act)


def send_update(visit: RequestContext, build: Callable[[], Request[None]]) -> None:
    """Send the command that `build` makes from what is stored, and build it again if that changed meanwhile.

    Each repeat means that another update was committed, so the loop ends when those stop.
    """
    while True:
        try:
            return visit.send(build())
        except StaleVersionError:
            continue
