"""Variables. One that holds a secret can be typed in, and is never shown again."""

from fastapi import Response

from windward.model.access import Right
from windward.model.phrases import Phrase
from windward.protocol.requests import SetVariable
from windward.store import etags, vault
from windward.web import guarded_values
from windward.web.guard import needs
from windward.web.pages.admin import sections
from windward.web.pages.edits import Edit
from windward.web.pages.forms import marking
from windward.web.pages.paging import window
from windward.web.pages.view import GET_AND_POST, Viewing, routes
from windward.web.visit import Visit

router = routes()

_PREFIX = "AIRFLOW_VAR_"


@router.get("/admin/variables")
@needs(Right.OPERATE)
def variables(view: Viewing) -> Response:
    descriptions, outside = vault.variable_descriptions(view.visit.tx), sections.in_environment(_PREFIX)
    page = window(view.form, sections.matching(view, sorted({*descriptions, *outside})), 100)
    return sections.render(
        view,
        "variables",
        page=page,
        stored={key: guarded_values.variable(view.visit, key) for key in page.rows if key in descriptions},
        descriptions=descriptions,
        outside=outside,
        undefined=sections.undefined(view, "Variable", list(descriptions), _PREFIX),
    )


@router.api_route("/admin/variables/edit", methods=GET_AND_POST)
@needs(Right.OPERATE)
def edit(view: Viewing) -> Response:
    form, visit, key = view.form, view.visit, view.form.raw("id")
    descriptions = vault.variable_descriptions(visit.tx)
    edit = Edit(form, None, {})
    if key in descriptions or (key and not form.posted):
        shown = {"value": guarded_values.variable(visit, key), "description": view.masked(descriptions[key])}
        edit = Edit(form, etags.of_variable(visit.tx, key), shown)
    with form.attempt():
        if form.confirms():
            if key:
                command = _changed(visit, edit, key, descriptions.get(key))
            else:
                command = SetVariable(form.needed("name"), edit.text("value"), edit.text("description"), expect="new")
            visit.send(command)
            return view.done(Phrase("Saved {name}.", name=command.key))
    return view.page("sheets/variable.html", edit=edit)


def _changed(visit: Visit, edit: Edit, key: str, description: str | None) -> SetVariable:
    etag, typed = edit.checked_etag(), edit.text("value")
    with marking("value"):
        value = guarded_values.edited_variable(visit, key, None if typed == edit.shown["value"] else typed)
    edited = edit.unmasked("description", description)
    return SetVariable(key, value, None if edited == (description or "") else edited, etag=etag)


@router.api_route("/admin/variables/delete", methods=GET_AND_POST)
@needs(Right.OPERATE)
def delete(view: Viewing) -> Response:
    return sections.deleting(view, "Variable", lambda key: view.visit.send(SetVariable(key, None, expect="existing")))
