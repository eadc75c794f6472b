"""Pools: who has each slot, and who waits for one."""

from fastapi import Response

from windward.model.access import Right
from windward.model.errors import NotFoundError
from windward.model.phrases import Phrase
from windward.model.records import Pool
from windward.protocol.commands import SetPool
from windward.store import etags
from windward.web.guard import needs
from windward.web.pages.admin import sections
from windward.web.pages.edits import Edit
from windward.web.pages.paging import window
from windward.web.pages.view import GET_AND_POST, Viewing, routes

router = routes()


@router.get("/admin/pools")
@needs(Right.BROWSE)
def pools(view: Viewing) -> Response:
    every = view.visit.pools()
    page = window(view.form, [every[name] for name in sections.matching(view, sorted(every))], 100)
    return sections.render(
        view, "pools", page=page, usage=view.visit.usage(), undefined=sections.undefined(view, "pool", list(every))
    )


@router.api_route("/admin/pools/edit", methods=GET_AND_POST)
@needs(Right.OPERATE)
def edit(view: Viewing) -> Response:
    form, name = view.form, view.form.raw("id")
    stored = view.visit.pools().get(name)
    if name and not stored and not form.posted:
        raise NotFoundError(Phrase("There is no pool '{name}'.", name=name[:250]))
    current = stored or Pool(name=name, slots=1)
    etag = etags.of_pool(view.visit.tx, stored) if stored else None
    edit = Edit(form, etag, {"description": view.masked(current.description)})
    with form.attempt():
        if form.confirms():
            form.needed("slots")
            command = SetPool(
                etag=edit.checked_etag() if name else None,
                expect=None if name else "new",
                name=name or form.needed("name"),
                slots=form.number("slots"),
                description=edit.unmasked("description", current.description),
                include_deferred=form.flag("include_deferred"),
            )
            view.visit.send(command)
            return view.done(Phrase("Saved {name}.", name=command.name))
    return view.page("sheets/pool.html", edit=edit, current=current)


@router.api_route("/admin/pools/delete", methods=GET_AND_POST)
@needs(Right.OPERATE)
def delete(view: Viewing) -> Response:
    return sections.deleting(view, "pool", lambda name: view.visit.send(SetPool(name, None)))
