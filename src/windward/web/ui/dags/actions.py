"""The forms that trigger, pause, unpause and delete a DAG, and delete a run."""

import json
from typing import cast, get_args

from fastapi import Response

from windward.engine import run_creation
from windward.model.access import Permission
from windward.model.errors import WindwardError
from windward.model.i18n import Phrase
from windward.model.plans import Plan
from windward.model.records import Dag
from windward.model.states import ACTIVE_RUN_STATES
from windward.protocol.commands import DeleteDag, DeleteRun, SetPaused, TriggerDagRun
from windward.queries import backfills, lookups, plans, runs
from windward.web.ui import links
from windward.web.ui.components import params
from windward.web.ui.components.forms import FieldError
from windward.web.ui.view import CurrentView, UiRouter

router = UiRouter()

_RUNS_LISTED = 8


@router.action("/dags/{dag_id}/trigger", Permission.TRIGGER)
def trigger(view: CurrentView, dag_id: str) -> Response:
    form, ctx, dag = view.form, view.ctx, view.ctx.dag(dag_id)
    run, consumers = None, []
    fields = params.param_fields(view, dag.spec.params)
    with form.catch_errors():
        lookups.check_defined(dag)
        command = TriggerDagRun(
            dag_id=dag_id,
            run_id=form.text("run_id") or None,
            logical_date=form.timestamp("logical_date"),
            interval_from_logical_date=bool(form.text("logical_date")),
            conf=json.dumps(params.read_conf(view, fields)).encode(),
            note=form.text("note") or None,
            partition_key=form.text("partition_key") or None,
        )
        planned = run_creation.manual_run(dag, command, ctx.now)
        run_creation.check_allowed(dag, planned)
        if command.logical_date:
            lookups.check_run_is_new(ctx.tx, dag_id, planned.run_id, planned.logical_date)
        else:  # An id or date that comes from the clock is made unique when the run is created.
            lookups.check_run_is_new(ctx.tx, dag_id, command.run_id, None)
        run = planned
        consumers = ctx.check_plan(plans.plan_trigger(ctx.tx, dag, run), Permission.TRIGGER).consumers
        if form.is_confirmed():
            created = ctx.send(command)
            return view.redirect(Phrase("The run is triggered."), to=links.dag(dag_id, run=created.run_id))
    no_tasks = run_creation.no_tasks_reason(run, dag, ctx.graph(dag)) if run else None
    return view.render(
        "dialogs/trigger.html", dag=dag, param_fields=fields, run=run, consumers=consumers, no_tasks=no_tasks
    )


@router.action("/pause", Permission.EDIT)
def pause(view: CurrentView) -> Response:
    form, dags = view.form, [view.ctx.dag(dag_id, Permission.EDIT) for dag_id in view.form.get_all("dag")]
    with form.catch_errors():
        if not dags:
            raise WindwardError(Phrase("Select the DAGs first."))
        if form.is_confirmed():
            view.ctx.send(SetPaused([dag.dag_id for dag in dags], True))
            return view.redirect(Phrase("Paused {names}.", names=", ".join(dag.dag_id for dag in dags)))
    return view.render("dialogs/pause.html", dags=dags)


@router.action("/dags/{dag_id}/unpause", Permission.EDIT)
def unpause(view: CurrentView, dag_id: str) -> Response:
    """Unpause a DAG. The toggle switch posts here, and needs no confirmation if no run would start."""
    form, ctx, dag = view.form, view.ctx, view.ctx.dag(dag_id)
    choice, preview = cast(backfills.CatchUp, form.choice("catch_up", get_args(backfills.CatchUp))), None
    with form.catch_errors():
        preview = ctx.preview_unpause(dag, choice, _RUNS_LISTED)
        is_toggle = form.posted and "seen" not in form.data
        if form.is_confirmed() or (is_toggle and not preview.plan.runs and not preview.due):
            ctx.send(preview.command)
            return view.redirect(Phrase("Unpaused {names}.", names=dag_id))
    plan = ctx.check_plan(preview.plan) if preview else Plan()
    waiting = sum(run.state in ACTIVE_RUN_STATES for run in plan.runs)
    return view.render("dialogs/unpause.html", dag=dag, preview=preview, plan=plan, catch_up=choice, waiting=waiting)


@router.action("/dags/{dag_id}/delete", Permission.DELETE)
def delete(view: CurrentView, dag_id: str) -> Response:
    dag = view.ctx.dag(dag_id)
    with view.form.catch_errors():
        if view.form.is_confirmed():
            _check_typed_name(view.form.text("name"), dag)
            view.ctx.send(DeleteDag(dag_id))
            return view.redirect(Phrase("Deleted {name}.", name=dag_id), to="/")
    count = sum(runs.count_by_state(view.ctx.tx, dag_id).values())
    return view.render("dialogs/delete.html", dag=dag, run=None, count=count)


@router.action("/dags/{dag_id}/delete-run", Permission.DELETE_RUNS)
def delete_run(view: CurrentView, dag_id: str) -> Response:
    dag, run = view.ctx.dag(dag_id), view.ctx.run(dag_id, view.form.text("run"))
    with view.form.catch_errors():
        if view.form.is_confirmed():
            _check_typed_name(view.form.text("name"), dag)
            view.ctx.send(DeleteRun(dag_id, run.run_id))
            return view.redirect(Phrase("Deleted {name}.", name=run.run_id), to=links.dag(dag_id))
    return view.render("dialogs/delete.html", dag=dag, run=run, count=1)


def _check_typed_name(typed: str, dag: Dag) -> None:
    if typed != dag.dag_id:
        raise FieldError("name", Phrase("The DAG id does not match, so nothing was deleted."))
