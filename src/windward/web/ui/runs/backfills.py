"""Backfills: the list, each one's page, and the form."""

from dataclasses import replace
from typing import Literal

from fastapi import Response

from windward.engine import planning
from windward.engine.backfills import held_by_dag_pause
from windward.model.access import Right
from windward.model.phrases import Phrase
from windward.model.records import Backfill, Reprocess
from windward.protocol.commands import CreateBackfill, SteerBackfill
from windward.scheduler import backfill_orders
from windward.scheduler.reading import plans, queries
from windward.scheduler.reading.backfills import BackfillStatus, check_action, check_none_under_way, status_of
from windward.store import backfills, summaries
from windward.store.search import Is, Search
from windward.web.guard import needs
from windward.web.pages import params
from windward.web.pages.paging import window
from windward.web.pages.runs import errors_of
from windward.web.pages.view import GET_AND_POST, View, Viewing, routes
from windward.web.showing import masked

router = routes()

ROWS, DATES = 50, 1000


@router.get("/backfills")
@needs(Right.READ)
def list_backfills(view: Viewing) -> Response:
    tx = view.visit.tx
    page = window(view.form, backfills.listing(tx), ROWS)
    statuses = {backfill.id: _status(view, backfill) for backfill in page.rows}
    dags = [dag for dag in view.visit.current_dags(Right.EDIT) if planning.has_dates(dag)]
    return view.page("backfills.html", page=page, statuses=statuses, dags=dags)


@router.get("/backfills/{key}")
@needs(Right.READ)
def backfill(view: Viewing, key: int) -> Response:
    found, tx = view.visit.backfill(key), view.visit.tx
    page = window(view.form, backfills.dates(tx, found), DATES)
    failed_runs = Search().where("run", Is.AMONG, backfills.run_keys(tx, found, "failed"))
    return view.page(
        "backfill.html",
        backfill=found,
        dag=view.visit.dag(found.dag_id),
        standing=_status(view, found),
        retryable=len(backfills.retryable(tx, found)),
        page=page,
        runs={run.id: run for run in summaries.keyed(tx, [item.run for item, _ in page.rows if item.run])},
        errors=errors_of(view, failed_runs),
    )


@router.api_route("/backfills/{key}/{action}", methods=GET_AND_POST)
@needs(Right.EDIT)
def steer(view: Viewing, key: int, action: Literal["pause", "unpause", "cancel", "retry"]) -> Response:
    found, tx = view.visit.backfill(key, Right.EDIT), view.visit.tx
    dag, is_allowed = view.visit.dag(found.dag_id), False
    with view.form.attempt():
        check_action(tx, found, dag, action)
        is_allowed = True
        if view.form.confirms():
            view.visit.send(SteerBackfill(key, action))
            return view.done(to=f"/backfills/{key}")
    return view.page(
        "sheets/steer.html",
        backfill=found,
        dag=dag,
        action=action,
        is_allowed=is_allowed,
        is_held_by_dag=held_by_dag_pause(found, dag) and not found.ended_at,
        standing=_status(view, found),
        retryable=len(backfills.retryable(tx, found)),
    )


@router.api_route("/backfill", methods=GET_AND_POST)
@needs(Right.EDIT)
def create(view: Viewing) -> Response:
    form, visit = view.form, view.visit
    dag = visit.dag(form.needed("dag"), Right.EDIT)
    inputs, plan = params.inputs_for(view, dag.spec.params), None
    with form.attempt():
        queries.check_defined(dag)
        check_none_under_way(visit.tx, dag.dag_id)
        start, end = form.dates()
        if start and end:
            order = backfill_orders.backfill(
                view.site.store,
                view.site.settings,
                dag,
                start=start,
                end=end,
                task_ids=form.every("task"),
                conf=params.conf_from(view, inputs),
                reprocess=form.choice("mode", Reprocess),
                max_active_runs=form.number("at_once"),
                backwards=form.text("order") == "backwards",
            )
            plan = visit.allowed(plans.to_backfill(visit.tx, order, visit.now))
            if form.confirms(plan.digest):
                key = visit.send(CreateBackfill(order, plan.digest))
                return view.done(Phrase("The backfill has begun."), to=f"/backfills/{key}")
    return view.page("sheets/backfill.html", dag=dag, graph=visit.graph(dag), inputs=inputs, plan=plan)


def _status(view: View, backfill: Backfill) -> BackfillStatus:
    status = status_of(view.visit.tx, backfill)
    return replace(status, reason=masked(view.visit.masker, status.reason)) if status.reason else status
