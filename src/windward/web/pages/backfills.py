"""Backfills: the list, each one's page, and the form."""

from typing import Literal

from fastapi import Response

from windward.engine import planning
from windward.model.access import Right
from windward.model.errors import ConflictError
from windward.model.phrases import Phrase
from windward.model.records import Reprocess
from windward.protocol.commands import CreateBackfill, SteerBackfill
from windward.scheduler import backfill_orders
from windward.scheduler.reading import plans, queries
from windward.store import backfills, summaries
from windward.store.search import Search
from windward.web.guard import needs
from windward.web.pages import params
from windward.web.pages.paging import window
from windward.web.pages.runs import errors_of
from windward.web.pages.view import GET_AND_POST, Viewing, routes

router = routes()

ROWS, DATES = 50, 1000


@router.get("/backfills")
@needs(Right.READ)
def list_backfills(view: Viewing) -> Response:
    tx = view.visit.tx
    page = window(view.form, [each for each in backfills.listing(tx) if view.visit.sees(each.dag_id)], ROWS)
    progress = {each.id: backfills.progress(tx, each) for each in page.rows}
    dags = [dag for dag in view.visit.current_dags(Right.EDIT) if planning.has_dates(dag)]
    return view.page("backfills.html", page=page, progress=progress, dags=dags)


@router.get("/backfills/{key}")
@needs(Right.READ)
def backfill(view: Viewing, key: int) -> Response:
    found, tx = view.visit.backfill(key), view.visit.tx
    progress, page = backfills.progress(tx, found), window(view.form, backfills.items(tx, key), DATES)
    return view.page(
        "backfill.html",
        backfill=found,
        dag=view.visit.dag(found.dag_id),
        progress=progress,
        page=page,
        runs={run.id: run for run in summaries.keyed(tx, [each.run for each in page.rows if each.run])},
        errors=errors_of(view, Search.of(backfill=key)),
    )


@router.api_route("/backfills/{key}/{action}", methods=GET_AND_POST)
@needs(Right.EDIT)
def steer(view: Viewing, key: int, action: Literal["pause", "unpause", "cancel", "retry"]) -> Response:
    found = view.visit.backfill(key, Right.EDIT)
    with view.form.attempt():
        if view.form.confirms():
            view.visit.send(SteerBackfill(key, action))
            return view.done(to=f"/backfills/{key}")
    return view.page(
        "sheets/steer.html", backfill=found, action=action, progress=backfills.progress(view.visit.tx, found)
    )


@router.api_route("/backfill", methods=GET_AND_POST)
@needs(Right.EDIT)
def create(view: Viewing) -> Response:
    form, visit = view.form, view.visit
    dag = visit.dag(form.needed("dag"), Right.EDIT)
    inputs, plan = params.inputs_for(view, dag.spec.params), None
    with form.attempt():
        queries.check_defined(dag)
        if under_way := backfills.listing(visit.tx, dag.dag_id, under_way=True):
            raise ConflictError(
                Phrase("Backfill {key} of this DAG is under way. Wait for it, or cancel it.", key=str(under_way[0].id))
            )
        start, end = form.dates()
        if start and end:
            conf = params.conf_from(view, inputs)
            order = backfill_orders.backfill(
                view.site.store,
                view.site.settings,
                dag,
                start=start,
                end=end,
                task_ids=form.every("task"),
                conf={
                    name: value
                    for name, value in conf.items()
                    if name not in dag.spec.params or value != dag.spec.params[name].default
                },
                reprocess=form.choice("mode", Reprocess),
                max_active_runs=form.number("at_once"),
                backwards=form.text("order") == "backwards",
            )
            plan = visit.allowed(plans.to_backfill(visit.tx, order, visit.now))
            if form.confirms(plan.digest):
                key = visit.send(CreateBackfill(order, plan.digest))
                return view.done(Phrase("The backfill has begun."), to=f"/backfills/{key}")
    return view.page("sheets/backfill.html", dag=dag, graph=visit.graph(dag), inputs=inputs, plan=plan)
