"""The backfill list, the page of one backfill, and the forms that create and control backfills."""

from typing import Literal

from fastapi import Response

from windward.engine import run_creation
from windward.engine.backfills import is_blocked_by_dag_pause
from windward.model.access import Permission
from windward.model.i18n import Phrase
from windward.model.records import Reprocess
from windward.protocol.commands import CreateBackfill, UpdateBackfill
from windward.queries import backfills, lookups, plans, runs
from windward.queries.backfills import backfill_status, check_action, check_no_active_backfill
from windward.queries.listings import Op, Search
from windward.web.ui.components import params
from windward.web.ui.components.forms import paginate
from windward.web.ui.runs import error_groups
from windward.web.ui.view import CurrentView, UiRouter

router = UiRouter()

ROWS, DATES = 50, 1000


@router.get("/backfills", Permission.READ)
def list_backfills(view: CurrentView) -> Response:
    tx = view.ctx.tx
    page = paginate(view.form, backfills.list_backfills(tx), ROWS)
    statuses = {backfill.id: backfill_status(tx, backfill) for backfill in page.rows}
    dags = [dag for dag in view.ctx.current_dags(Permission.EDIT) if run_creation.has_time_schedule(dag)]
    return view.render("backfills.html", page=page, statuses=statuses, dags=dags)


@router.get("/backfills/{key}", Permission.READ)
def show_backfill(view: CurrentView, key: int) -> Response:
    backfill, tx = view.ctx.backfill(key), view.ctx.tx
    page = paginate(view.form, backfills.dates_with_states(tx, backfill), DATES)
    failed_runs = Search().where("run", Op.AMONG, backfills.run_keys(tx, backfill, "failed"))
    return view.render(
        "backfill.html",
        backfill=backfill,
        dag=view.ctx.dag(backfill.dag_id),
        backfill_status=backfill_status(tx, backfill),
        retryable=len(backfills.retryable_dates(tx, backfill)),
        page=page,
        runs={run.id: run for run in runs.runs_by_key(tx, [item.run for item, _ in page.rows if item.run])},
        errors=error_groups(view, failed_runs),
    )


@router.action("/backfills/{key}/{action}", Permission.EDIT)
def update_backfill(view: CurrentView, key: int, action: Literal["pause", "unpause", "cancel", "retry"]) -> Response:
    backfill, tx = view.ctx.backfill(key, Permission.EDIT), view.ctx.tx
    dag, is_allowed = view.ctx.dag(backfill.dag_id), False
    with view.form.catch_errors():
        check_action(tx, backfill, dag, action)
        is_allowed = True
        if view.form.is_confirmed():
            view.ctx.send(UpdateBackfill(key, action))
            return view.redirect(to=f"/backfills/{key}")
    return view.render(
        "dialogs/backfill_action.html",
        backfill=backfill,
        dag=dag,
        action=action,
        is_allowed=is_allowed,
        is_dag_paused=is_blocked_by_dag_pause(backfill, dag) and not backfill.ended_at,
        backfill_status=backfill_status(tx, backfill),
        retryable=len(backfills.retryable_dates(tx, backfill)),
    )


@router.action("/backfill", Permission.EDIT)
def create_backfill(view: CurrentView) -> Response:
    form, ctx = view.form, view.ctx
    dag = ctx.dag(form.required("dag"), Permission.EDIT)
    fields, plan = params.param_fields(view, dag.spec.params), None
    with form.catch_errors():
        lookups.check_defined(dag)
        check_no_active_backfill(ctx.tx, dag.dag_id)
        start, end = form.date_range()
        if start and end:
            request = ctx.backfill_request(
                dag,
                start=start,
                end=end,
                task_ids=form.get_all("task"),
                conf=params.read_conf(view, fields),
                reprocess=form.choice("mode", Reprocess),
                max_active_runs=form.number("at_once"),
                backwards=form.text("order") == "backwards",
            )
            plan = ctx.check_plan(plans.plan_backfill(ctx.tx, request, ctx.now))
            if form.is_confirmed(plan.digest):
                key = ctx.send(CreateBackfill(request, plan.digest))
                return view.redirect(Phrase("The backfill has started."), to=f"/backfills/{key}")
    return view.render("dialogs/backfill.html", dag=dag, graph=ctx.graph(dag), param_fields=fields, plan=plan)
