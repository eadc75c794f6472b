"""Triggering, pausing and deleting a DAG."""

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
from windward.web.core.security import requires
from windward.web.ui import links
from windward.web.ui.components import params
from windward.web.ui.components.forms import FieldError
from windward.web.ui.view import GET_AND_POST, CurrentView, ui_router

router = ui_router()

_RUNS_LISTED = 8


@router.api_route("/dags/{dag_id}/trigger", methods=GET_AND_POST)
@requires(Permission.TRIGGER)
def trigger(view: CurrentView, dag_id: str) -> Response:
    form, ctx, dag, run, consumers = view.form, view.ctx, view.ctx.dag(dag_id), None, []
    inputs = params.param_fields(view, dag.spec.params)
    with form.attempt():
        lookups.check_defined(dag)
        command = TriggerDagRun(
            dag_id=dag_id,
            run_id=form.text("run_id") or None,
            logical_date=form.moment("logical_date"),
            interval_from_logical_date=bool(form.text("logical_date")),
            conf=json.dumps(params.read_conf(view, inputs)).encode(),
            note=form.text("note") or None,
            partition_key=form.text("partition_key") or None,
        )
        wanted = run_creation.manual_run(dag, command, ctx.now)
        run_creation.check_allowed(dag, wanted)
        # What is left to the clock is made unique when the run is.
        run_id, date = wanted.run_id if command.logical_date else command.run_id, command.logical_date
        lookups.check_run_is_new(ctx.tx, dag_id, run_id, wanted.logical_date if date else None)
        run = wanted
        consumers = ctx.check_plan(plans.plan_trigger(ctx.tx, dag, run), Permission.TRIGGER).consumers
        if form.confirms():
            made = ctx.send(command)
            return view.done(Phrase("The run is triggered."), to=links.dag(dag_id, run=made.run_id))
    no_tasks = run_creation.no_tasks_reason(run, dag, ctx.graph(dag)) if run else None
    return view.page("sheets/trigger.html", dag=dag, inputs=inputs, run=run, consumers=consumers, no_tasks=no_tasks)


@router.api_route("/pause", methods=GET_AND_POST)
@requires(Permission.EDIT)
def pause(view: CurrentView) -> Response:
    form, dags = view.form, [view.ctx.dag(dag_id, Permission.EDIT) for dag_id in view.form.every("dag")]
    with form.attempt():
        if not dags:
            raise WindwardError(Phrase("Select the DAGs first."))
        if form.confirms():
            view.ctx.send(SetPaused([dag.dag_id for dag in dags], True))
            return view.done(Phrase("Paused {names}.", names=", ".join(dag.dag_id for dag in dags)))
    return view.page("sheets/pause.html", dags=dags)


@router.api_route("/dags/{dag_id}/unpause", methods=GET_AND_POST)
@requires(Permission.EDIT)
def unpause(view: CurrentView, dag_id: str) -> Response:
    """The switch posts here, and needs no confirmation if nothing would start."""
    form, ctx, dag = view.form, view.ctx, view.ctx.dag(dag_id)
    choice, preview = cast(backfills.CatchUp, form.choice("catch_up", get_args(backfills.CatchUp))), None
    with form.attempt():
        preview = ctx.preview_unpause(dag, choice, _RUNS_LISTED)
        if form.confirms() or (form.posted and not (preview.plan.runs or preview.due or "seen" in form.given)):
            ctx.send(preview.command)
            return view.done(Phrase("Unpaused {names}.", names=dag_id))
    plan = ctx.check_plan(preview.plan) if preview else Plan()
    return view.page(
        "sheets/unpause.html",
        dag=dag,
        preview=preview,
        plan=plan,
        catch_up=choice,
        waiting=sum(run.state in ACTIVE_RUN_STATES for run in plan.runs),
    )


@router.api_route("/dags/{dag_id}/delete", methods=GET_AND_POST)
@requires(Permission.DELETE)
def delete(view: CurrentView, dag_id: str) -> Response:
    dag = view.ctx.dag(dag_id)
    with view.form.attempt():
        if view.form.confirms():
            _check_name(view.form.text("name"), dag)
            view.ctx.send(DeleteDag(dag_id))
            return view.done(Phrase("Deleted {name}.", name=dag_id), to="/")
    return view.page(
        "sheets/delete.html", dag=dag, run=None, count=sum(runs.count_by_state(view.ctx.tx, dag_id).values())
    )


@router.api_route("/dags/{dag_id}/delete-run", methods=GET_AND_POST)
@requires(Permission.DELETE_RUNS)
def delete_run(view: CurrentView, dag_id: str) -> Response:
    dag, run = view.ctx.dag(dag_id), view.ctx.run(dag_id, view.form.text("run"))
    with view.form.attempt():
        if view.form.confirms():
            _check_name(view.form.text("name"), dag)
            view.ctx.send(DeleteRun(dag_id, run.run_id))
            return view.done(Phrase("Deleted {name}.", name=run.run_id), to=links.dag(dag_id))
    return view.page("sheets/delete.html", dag=dag, run=run, count=1)


def _check_name(typed: str, dag: Dag) -> None:
    if typed != dag.dag_id:
        raise FieldError("name", Phrase("That is not the DAG's id, so nothing was deleted."))
