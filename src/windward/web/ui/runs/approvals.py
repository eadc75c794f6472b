"""The questions that tasks put to people."""

import json
from dataclasses import replace

from fastapi import Response

from windward.engine import run_creation
from windward.model.access import Permission
from windward.model.errors import NotFoundError
from windward.model.i18n import Phrase
from windward.model.records import Run
from windward.protocol.commands import RespondToApproval
from windward.queries import backfills, lookups
from windward.web.core.context import RequestContext
from windward.web.core.security import requires
from windward.web.ui.components import params
from windward.web.ui.components.forms import FieldError, paginate
from windward.web.ui.view import GET_AND_POST, CurrentView, ui_router

router = ui_router()


@router.get("/approvals")
@requires(Permission.READ)
def approvals(view: CurrentView) -> Response:
    found = lookups.open_questions(view.ctx.tx)
    page = paginate(view.form, found, 50)
    paused_runs = {run.id for run, _, _ in page.rows if _is_paused(view.ctx, run)}
    return view.page("approvals.html", page=page, paused_runs=paused_runs)


@router.api_route("/dags/{dag_id}/answer", methods=GET_AND_POST)
@requires(Permission.EDIT)
def answer(view: CurrentView, dag_id: str) -> Response:
    form, ctx, index = view.form, view.ctx, view.form.map_index()
    run, task_id = ctx.run(dag_id, form.text("run")), form.text("task")
    questions = {
        (wait.run, wait.task_id, wait.map_index): (wait, asking) for _, wait, asking in lookups.open_questions(ctx.tx)
    }
    if (run.id, task_id, index) not in questions:
        raise NotFoundError(Phrase("That task is not waiting for an answer. Someone may have given one already."))
    wait, asking = questions[run.id, task_id, index]
    if form.posted:
        # Not shown with the form, where the option chosen for one question would be offered for the next.
        lookups.check_question_is_current(form.text("question"), wait)
    inputs = params.param_fields(view, asking.params)
    with form.attempt():
        # A link from `generate_link_to_ui` can offer an answer.
        offered = form.object("params")
        form.assume(
            **{each.field: replace(each, default=offered[each.name]).initial for each in inputs if each.name in offered}
        )
        if form.confirms():
            if not form.every("option"):
                raise FieldError("option", Phrase("Choose an answer."))
            given = json.dumps(params.read_conf(view, inputs)).encode()
            user = ctx.user.username
            ctx.send(
                RespondToApproval(
                    dag_id=dag_id,
                    run_id=run.run_id,
                    task_id=task_id,
                    map_index=index,
                    question_id=form.text("question"),
                    options=form.every("option"),
                    params=given,
                    user=user,
                )
            )
            return view.done(Phrase("The answer is recorded."))
    return view.page(
        "sheets/answer.html",
        question_id=lookups.question_id(wait),
        asking=asking,
        inputs=inputs,
        run=run,
        is_paused=_is_paused(ctx, run),
    )


def _is_paused(ctx: RequestContext, run: Run) -> bool:
    """Return whether a task of the run would have to wait for its DAG to be unpaused, once it has its answer."""
    backfill = backfills.by_id(ctx.tx, run.backfill) if run.backfill else None
    return run_creation.is_blocked_by_pause(run, ctx.dag(run.dag_id), backfill)
