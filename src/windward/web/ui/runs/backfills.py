"""Backfills: the list, each one's page, and the form."""

from dataclasses import replace
from typing import Literal

from fastapi import Response

from windward.engine import run_creation
from windward.engine.backfills import is_blocked_by_dag_pause
from windward.model.access import Permission
from windward.model.i18n import Phrase
from windward.model.records import Backfill, Reprocess
from windward.protocol.commands import CreateBackfill, UpdateBackfill
from windward.queries import backfills, lookups, plans, runs
from windward.queries.backfills import BackfillStatus, backfill_status, check_action, check_no_active_backfill
from windward.queries.formatting import mask_text
from windward.queries.listings import Op, Search
from windward.web.core.security import requires
from windward.web.ui.components import params
from windward.web.ui.components.forms import paginate
from windward.web.ui.runs.listing import error_groups
from windward.web.ui.view import GET_AND_POST, CurrentView, View, ui_router

router = ui_router()

ROWS, DATES = 50, 1000


@router.get("/backfills")
@requires(Permission.READ)
def list_backfills(view: CurrentView) -> Response:
    tx = view.ctx.tx
    page = paginate(view.form, backfills.list_backfills(tx), ROWS)
    statuses = {backfill.id: _status(view, backfill) for backfill in page.rows}
    dags = [dag for dag in view.ctx.current_dags(Permission.EDIT) if run_creation.has_time_schedule(dag)]
    return view.page("backfills.html", page=page, statuses=statuses, dags=dags)


@router.get("/backfills/{key}")
@requires(Permission.READ)
def backfill(view: CurrentView, key: int) -> Response:
    found, tx = view.ctx.backfill(key), view.ctx.tx
    page = paginate(view.form, backfills.dates_with_states(tx, found), DATES)
    failed_runs = Search().where("run", Op.AMONG, backfills.run_keys(tx, found, "failed"))
    return view.page(
        "backfill.html",
        backfill=found,
        dag=view.ctx.dag(found.dag_id),
        standing=_status(view, found),
        retryable=len(backfills.retryable_dates(tx, found)),
        page=page,
        runs={run.id: run for run in runs.runs_by_key(tx, [item.run for item, _ in page.rows if item.run])},
        errors=error_groups(view, failed_runs),
    )


@router.api_route("/backfills/{key}/{action}", methods=GET_AND_POST)
@requires(Permission.EDIT)
def steer(view: CurrentView, key: int, action: Literal["pause", "unpause", "cancel", "retry"]) -> Response:
    found, tx = view.ctx.backfill(key, Permission.EDIT), view.ctx.tx
    dag, is_allowed = view.ctx.dag(found.dag_id), False
    with view.form.attempt():
        check_action(tx, found, dag, action)
        is_allowed = True
        if view.form.confirms():
            view.ctx.send(UpdateBackfill(key, action))
            return view.done(to=f"/backfills/{key}")
    return view.page(
        "sheets/steer.html",
        backfill=found,
        dag=dag,
        action=action,
        is_allowed=is_allowed,
        is_held_by_dag=is_blocked_by_dag_pause(found, dag) and not found.ended_at,
        standing=_status(view, found),
        retryable=len(backfills.retryable_dates(tx, found)),
    )


@router.api_route("/backfill", methods=GET_AND_POST)
@requires(Permission.EDIT)
def create(view: CurrentView) -> Response:
    form, ctx = view.form, view.ctx
    dag = ctx.dag(form.needed("dag"), Permission.EDIT)
    inputs, plan = params.param_fields(view, dag.spec.params), None
    with form.attempt():
        lookups.check_defined(dag)
        check_no_active_backfill(ctx.tx, dag.dag_id)
        start, end = form.dates()
        if start and end:
            order = ctx.backfill_request(
                dag,
                start=start,
                end=end,
                task_ids=form.every("task"),
                conf=params.read_conf(view, inputs),
                reprocess=form.choice("mode", Reprocess),
                max_active_runs=form.number("at_once"),
                backwards=form.text("order") == "backwards",
            )
            plan = ctx.check_plan(plans.plan_backfill(ctx.tx, order, ctx.now))
            if form.confirms(plan.digest):
                key = ctx.send(CreateBackfill(order, plan.digest))
                return view.done(Phrase("The backfill has begun."), to=f"/backfills/{key}")
    return view.page("sheets/backfill.html", dag=dag, graph=ctx.graph(dag), inputs=inputs, plan=plan)


def _status(view: View, backfill: Backfill) -> BackfillStatus:
    status = backfill_status(view.ctx.tx, backfill)
    return replace(status, reason=mask_text(view.ctx.masker, status.reason)) if status.reason else status
