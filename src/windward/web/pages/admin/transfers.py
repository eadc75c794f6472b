"""The import and export of Variables and connections. An export never holds a secret, and says what it leaves out."""

from collections.abc import Callable
from typing import TypeVar

from fastapi import Response

from windward.model.access import Right
from windward.model.connections import ConnectionSpec
from windward.model.phrases import Phrase
from windward.protocol.commands import SetMany
from windward.protocol.requests import Expect, SetVariable
from windward.scheduler.reading import exports
from windward.secrets import files
from windward.store import vault
from windward.web.guard import needs
from windward.web.pages.forms import marking
from windward.web.pages.view import GET_AND_POST, View, Viewing, routes

T = TypeVar("T")

router = routes()

_MOST_NAMED = 10


@router.api_route("/admin/variables/import", methods=GET_AND_POST)
@needs(Right.OPERATE)
def import_variables(view: Viewing) -> Response:
    form = view.form
    with form.attempt():
        if form.confirms():
            found = _uploaded(view, files.read_variables)
            kept = set() if form.flag("overwrite") else found.keys() & vault.variable_keys(view.visit.tx)
            expect: Expect = None if form.flag("overwrite") else "new"
            changes = [SetVariable(key, *found[key], expect=expect) for key in sorted(found.keys() - kept)]
            view.visit.send(SetMany([*changes]))
            count = len(found) - len(kept)
            return view.done(
                Phrase("Imported {count:Variable}. Kept as they were: {kept}.", count=count, kept=len(kept))
            )
    return view.page("sheets/import.html", of_connections=False)


@router.api_route("/admin/connections/import", methods=GET_AND_POST)
@needs(Right.OPERATE)
def import_connections(view: Viewing) -> Response:
    form = view.form
    with form.attempt():
        if form.confirms():
            found = _uploaded(view, files.read_connections)
            plan = exports.plan_import(view.visit.tx, found, overwrite=form.flag("overwrite"))
            view.visit.send(SetMany([*plan.changes]))
            done = Phrase(
                "Imported {count:connection}. Kept as they were: {kept}.", count=len(plan.changes), kept=len(plan.kept)
            )
            if plan.incomplete:
                names = ", ".join(plan.incomplete[:_MOST_NAMED])
                if len(plan.incomplete) > _MOST_NAMED:
                    names += ", ..."
                done = Phrase("{done} The file has no secrets for these, so set them: {names}", done=done, names=names)
            return view.done(done)
    return view.page("sheets/import.html", of_connections=True)


@router.get("/admin/variables/export/preview")
@needs(Right.OPERATE)
def preview_variables(view: Viewing) -> Response:
    exported, left_out = _variables(view)
    return view.page("sheets/export.html", section="variables", count=len(exported), left_out=left_out)


@router.get("/admin/connections/export/preview")
@needs(Right.OPERATE)
def preview_connections(view: Viewing) -> Response:
    exported, left_out = _connections(view)
    return view.page("sheets/export.html", section="connections", count=len(exported), left_out=left_out)


@router.get("/admin/variables/export")
@needs(Right.OPERATE)
def export_variables(view: Viewing) -> Response:
    return _download("variables.json", files.variables_text(_variables(view)[0]))


@router.get("/admin/connections/export")
@needs(Right.OPERATE)
def export_connections(view: Viewing) -> Response:
    return _download("connections.json", files.connections_text(_connections(view)[0], "json"))


def _variables(view: View) -> tuple[dict[str, files.StoredVariable], list[str]]:
    more_names = view.site.settings.core.sensitive_var_conn_names
    return exports.variables_without_secrets(view.visit.tx, view.visit.masker, more_names)


def _connections(view: View) -> tuple[list[ConnectionSpec], list[str]]:
    more_names = view.site.settings.core.sensitive_var_conn_names
    return exports.connections_without_secrets(view.visit.tx, view.visit.masker, more_names)


def _uploaded(view: View, read: Callable[[files.Source], T]) -> T:
    upload = view.form.file("file")
    with marking("file"):
        return read(files.InMemory(upload.filename or "", upload.file.read()))


def _download(name: str, text: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(text, media_type="application/json", headers=headers)
