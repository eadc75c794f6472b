"""Variables. One that holds a secret can be typed in, and is never shown again."""

from dataclasses import dataclass

from fastapi import Response

from windward.model.access import Right
from windward.model.errors import WindwardError
from windward.model.phrases import Phrase
from windward.protocol.commands import SetMany
from windward.protocol.requests import SetVariable
from windward.secrets import files
from windward.store import etags, vault
from windward.web import guarded_values
from windward.web.guard import needs
from windward.web.pages.admin import sections
from windward.web.pages.edits import Edit
from windward.web.pages.forms import FieldError, marking
from windward.web.pages.paging import window
from windward.web.pages.view import GET_AND_POST, Viewing, routes
from windward.web.visit import Visit

router = routes()

_PREFIX = "AIRFLOW_VAR_"


@dataclass(frozen=True)
class _Upload:
    name: str
    content: bytes

    def read_text(self, encoding: str) -> str:
        return self.content.decode(encoding).replace("\r\n", "\n")

    def __str__(self) -> str:
        return self.name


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


@router.api_route("/admin/variables/import", methods=GET_AND_POST)
@needs(Right.OPERATE)
def import_variables(view: Viewing) -> Response:
    form = view.form
    with form.attempt():
        if form.confirms():
            upload = form.file("file")
            try:
                found = files.read_variables(_Upload(upload.filename or "", upload.file.read()))
            except WindwardError as error:
                raise FieldError("file", str(error)) from None
            kept = set() if form.flag("overwrite") else found.keys() & vault.variable_keys(view.visit.tx)
            view.visit.send(SetMany([SetVariable(key, *found[key]) for key in sorted(found.keys() - kept)]))
            return view.done(
                Phrase(
                    "Imported {count:Variable}. Kept as they were: {kept}.",
                    count=len(found) - len(kept),
                    kept=len(kept),
                )
            )
    return view.page("sheets/import.html")


@router.get("/admin/variables/export")
@needs(Right.OPERATE)
def export(view: Viewing) -> Response:
    """Without those that hold a secret: importing their masks would replace the secrets."""
    visit, found = view.visit, {}
    for key, description in vault.variable_descriptions(visit.tx).items():
        value = guarded_values.variable(visit, key)
        if value is not None and value == vault.get_variable(visit.tx, view.site.store.cipher, key):
            found[key] = files.StoredVariable(value, description)
    headers = {"Content-Disposition": 'attachment; filename="variables.json"'}
    return Response(files.variables_text(found), media_type="application/json", headers=headers)
