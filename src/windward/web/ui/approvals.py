"""The list of tasks that are awaiting input, and the form that answers one."""

import json
from dataclasses import replace

from fastapi import Response

from windward.engine import run_creation
from windward.model.access import Permission
from windward.model.errors import NotFoundError
from windward.model.i18n import Phrase
from windward.model.records import Run
from windward.protocol.commands import AnswerQuestion
from windward.queries import backfills, lookups
from windward.web.core.context import RequestContext
from windward.web.ui.components import params
from windward.web.ui.components.forms import FieldError, paginate
from windward.web.ui.view import CurrentView, UiRouter

router = UiRouter()


@router.get("/approvals", Permission.READ)
def approvals(view: CurrentView) -> Response:
    page = paginate(view.form, lookups.open_questions(view.ctx.tx), 50)
    paused_runs = {run.id for run, _, _ in page.rows if _is_paused(view.ctx, run)}
    return view.render("approvals.html", page=page, paused_runs=paused_runs)


@router.action("/dags/{dag_id}/answer", Permission.EDIT)
def answer(view: CurrentView, dag_id: str) -> Response:
    form, ctx, index = view.form, view.ctx, view.form.map_index()
    run, task_id = ctx.run(dag_id, form.text("run")), form.text("task")
    waiting = lookups.open_questions(ctx.tx)
    questions = {(wait.run, wait.task_id, wait.map_index): (wait, question) for _, wait, question in waiting}
    if (run.id, task_id, index) not in questions:
        raise NotFoundError(Phrase("That task is not waiting for an answer. Someone may have given one already."))
    wait, question = questions[run.id, task_id, index]
    if form.posted:
        # This raises outside the form, which would otherwise offer the old answer for the new question.
        lookups.check_question_is_current(form.text("question"), wait)
    fields = params.param_fields(view, question.params)
    with form.catch_errors():
        suggested = form.json_object("params")  # A link from `generate_link_to_ui` can prefill the form.
        for param in fields:
            if param.name in suggested:
                form.add(**{param.field: replace(param, default=suggested[param.name]).initial})
        if form.is_confirmed():
            if not form.get_all("option"):
                raise FieldError("option", Phrase("Choose an answer."))
            command = AnswerQuestion(
                dag_id=dag_id,
                run_id=run.run_id,
                task_id=task_id,
                map_index=index,
                question_id=form.text("question"),
                options=form.get_all("option"),
                params=json.dumps(params.read_conf(view, fields)).encode(),
                user=ctx.user.username,
            )
            ctx.send(command)
            return view.redirect(Phrase("The answer is recorded."))
    return view.render(
        "dialogs/answer.html",
        question_id=lookups.question_id(wait),
        question=question,
        param_fields=fields,
        run=run,
        is_paused=_is_paused(ctx, run),
    )


def _is_paused(ctx: RequestContext, run: Run) -> bool:
    """Return whether the run's tasks must wait for its DAG to be unpaused, even after an answer."""
    backfill = backfills.by_id(ctx.tx, run.backfill) if run.backfill else None
    return run_creation.is_blocked_by_pause(run, ctx.dag(run.dag_id), backfill)
