"""Variables. A secret one can be written, but not read."""

import json
from typing import Any

from msgspec.structs import replace
from pydantic import BaseModel

from windward.model.access import Right
from windward.model.errors import WindwardError
from windward.protocol.requests import SetVariable
from windward.store import etags, vault
from windward.store.search import Search
from windward.web import guarded_values
from windward.web.api import bulk, updates
from windward.web.api.searching import Listing, page_of, patterns
from windward.web.api.shapes import Body, Counted, Mask, routes
from windward.web.guard import Visiting, needs
from windward.web.masked_edits import restore
from windward.web.showing import shown
from windward.web.visit import Visit

router = routes("Variables")

_VARIABLES = Listing(
    patterns(variable_key="key"), order="key description", id="key", is_encrypted="key", team_name="key"
).from_query()


class Variable(BaseModel):
    key: str
    value: str | None
    description: str | None
    is_encrypted: bool = True
    team_name: None = None


class Variables(Counted):
    variables: list[Variable]


class VariableBody(Body):
    key: str
    value: Any
    description: str | None = None
    team_name: None = None

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else json.dumps(self.value, ensure_ascii=False)


@router.get("/variables")
@needs(Right.OPERATE)
def get_variables(visit: Visiting, search: Search = _VARIABLES) -> Variables:
    descriptions = vault.variable_descriptions(visit.tx)
    page = page_of(descriptions, search, lambda key: {"key": key, "description": descriptions[key]})
    found = [_described(visit, key, descriptions[key]) for key in page.rows]
    return Variables(variables=found, total_entries=page.total)


@router.post("/variables", status_code=201)
@needs(Right.OPERATE)
def post_variable(visit: Visiting, body: VariableBody) -> Variable:
    visit.send(replace(_created(body), expect="new"))
    return get_variable(visit, body.key)


@router.patch("/variables")
@needs(Right.OPERATE)
def bulk_variables(visit: Visiting, body: bulk.Bulk[VariableBody]) -> bulk.Outcomes:
    return bulk.of_named(
        visit,
        body,
        name_of=lambda each: each.key,
        known=lambda: vault.variable_keys(visit.tx),
        created=_created,
        updated=lambda each, mask: _updated(visit, each, mask),
        deleted=lambda key: SetVariable(key, None),
    )


@router.get("/variables/{variable_key:path}")
@needs(Right.OPERATE)
def get_variable(visit: Visiting, variable_key: str) -> Variable:
    return _described(visit, variable_key, vault.variable_descriptions(visit.tx).get(variable_key))


@router.patch("/variables/{variable_key:path}")
@needs(Right.OPERATE)
def patch_variable(visit: Visiting, variable_key: str, body: VariableBody, update_mask: Mask = None) -> Variable:
    """Whatever is sent back as `***` keeps its value."""
    if body.key != variable_key:
        raise WindwardError("The key in the body is not the one in the path. A Variable cannot be renamed.")
    updates.send(visit, lambda: _updated(visit, body, update_mask))
    return get_variable(visit, variable_key)


@router.delete("/variables/{variable_key:path}", status_code=204)
@needs(Right.OPERATE)
def delete_variable(visit: Visiting, variable_key: str) -> None:
    visit.send(SetVariable(variable_key, None, expect="existing"))


def _described(visit: Visit, key: str, description: str | None) -> Variable:
    value = guarded_values.variable(visit, key)
    return Variable(key=key, value=value, description=shown(visit, description))


def _created(body: VariableBody) -> SetVariable:
    return SetVariable(body.key, body.text, body.description)


def _updated(visit: Visit, body: VariableBody, mask: list[str] | None) -> SetVariable:
    changes = body.changes(mask)
    text = guarded_values.edited_variable(visit, body.key, body.text if "value" in changes else None)
    description = None
    if "description" in changes:
        stored = vault.variable_descriptions(visit.tx).get(body.key) or ""
        description = restore(body.description or "", shown(visit, stored), stored)
    return SetVariable(body.key, text, description, expect="existing", etag=etags.of_variable(visit.tx, body.key))
