"""The questions that tasks put to people."""

import json
from dataclasses import replace

from fastapi import Response

from windward.engine import planning
from windward.model.access import Right
from windward.model.errors import NotFoundError
from windward.model.phrases import Phrase
from windward.model.records import Run
from windward.protocol.commands import Respond
from windward.scheduler.reading import queries
from windward.store import backfills
from windward.web.guard import needs
from windward.web.pages import params
from windward.web.pages.forms import FieldError
from windward.web.pages.paging import window
from windward.web.pages.view import GET_AND_POST, Viewing, routes
from windward.web.visit import Visit

router = routes()


@router.get("/approvals")
@needs(Right.READ)
def approvals(view: Viewing) -> Response:
    found = queries.open_questions(view.visit.tx)
    page = window(view.form, found, 50)
    paused_runs = {run.id for run, _, _ in page.rows if _is_paused(view.visit, run)}
    return view.page("approvals.html", page=page, paused_runs=paused_runs)


@router.api_route("/dags/{dag_id}/answer", methods=GET_AND_POST)
@needs(Right.EDIT)
def answer(view: Viewing, dag_id: str) -> Response:
    form, visit, index = view.form, view.visit, view.form.map_index()
    run, task_id = visit.run(dag_id, form.text("run")), form.text("task")
    questions = {
        (wait.run, wait.task_id, wait.map_index): (wait, asking) for _, wait, asking in queries.open_questions(visit.tx)
    }
    if (run.id, task_id, index) not in questions:
        raise NotFoundError(Phrase("That task is not waiting for an answer. Someone may have given one already."))
    wait, asking = questions[run.id, task_id, index]
    if form.posted:
        # Not shown with the form, where the option chosen for one question would be offered for the next.
        queries.check_is_current(form.text("question"), wait)
    inputs = params.inputs_for(view, asking.params)
    with form.attempt():
        # A link from `generate_link_to_ui` can offer an answer.
        offered = form.object("params")
        form.assume(
            **{each.field: replace(each, default=offered[each.name]).initial for each in inputs if each.name in offered}
        )
        if form.confirms():
            if not form.every("option"):
                raise FieldError("option", Phrase("Choose an answer."))
            given = json.dumps(params.conf_from(view, inputs)).encode()
            user = visit.user.username
            visit.send(
                Respond(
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
        question_id=queries.question_id(wait),
        asking=asking,
        inputs=inputs,
        run=run,
        is_paused=_is_paused(visit, run),
    )


def _is_paused(visit: Visit, run: Run) -> bool:
    """Return whether a task of the run would have to wait for its DAG to be unpaused, once it has its answer."""
    backfill = backfills.by_id(visit.tx, run.backfill) if run.backfill else None
    return planning.held_by_pause(run, visit.dag(run.dag_id), backfill)
