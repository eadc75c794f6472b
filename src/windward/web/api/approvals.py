"""Routes for approvals: the questions of tasks that are awaiting input, which Airflow calls human in the loop."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field

from windward.model.access import Permission
from windward.model.errors import ConflictError, NotFoundError
from windward.model.records import Run, Wait
from windward.model.states import TaskState
from windward.model.waits import InputWait
from windward.protocol.commands import RespondToApproval
from windward.queries import lookups
from windward.queries.formatting import json_safe
from windward.queries.listings import Op, Search, paginate
from windward.queries.masking import mask_params, mask_value
from windward.web.api import task_instances
from windward.web.api.common import RUN, TASK, Body, Collection, Int32, Listing, api_router, as_json, unsupported
from windward.web.core.context import ANY, RequestContext
from windward.web.core.security import Ctx, requires

router = api_router("Approvals")

#: Airflow also sorts by these. They are the same for every open question, or have no meaning here.
_OTHER_ORDERS = ("ti_id", "responded_at", "responded_by_user_id", "responded_by_user_name", "task_instance_state")
_QUESTIONS = (
    Listing(
        "subject created_at dag_id run_id task_id run_after", "created_at", **dict.fromkeys(_OTHER_ORDERS, "created_at")
    )
    .equal(str, "task_id")
    .equal(Int32, "map_index")
    .equal(bool, "response_received")
    .among(task_instances.State, "state")
    .patterns("dag_id", "task_id")
    .contains(subject_search="subject", body_search="body")
    .ranges("created_at")
    .from_query()
)
_NO_RESPONDER_FILTERS = unsupported(
    "responded_by_user_id", "responded_by_user_name", reason="only open questions are listed"
)
_DETAIL_PATH = TASK + "/{map_index}/hitlDetails"


class ApprovalUser(BaseModel):
    """A user who may answer a question, or who has answered it."""

    id: str
    name: str


class Question(BaseModel):
    """An open question of a task instance."""

    question_id: str
    subject: str
    body: str | None
    options: list[str]
    defaults: list[str] | None
    multiple: bool
    params: dict[str, Any]
    assigned_users: list[ApprovalUser]
    created_at: datetime
    response_received: bool = False
    responded_at: None = None
    responded_by_user: None = None
    chosen_options: None = None
    params_input: dict[str, Any] = {}
    task_instance: task_instances.TaskInstanceDetails


class Questions(Collection):
    hitl_details: list[Question]


class Answer(Body):
    """An answer to a question."""

    chosen_options: list[str] = Field(min_length=1)
    params_input: dict[str, Any] | None = None
    question_id: str | None = Field(None, description="Reject the answer unless this is still the task's question.")


class AcceptedAnswer(BaseModel):
    """An answer that was accepted, with who gave it and when."""

    responded_by: ApprovalUser
    responded_at: datetime
    chosen_options: list[str]
    params_input: dict[str, Any]


@router.get(RUN + "/hitlDetails", dependencies=[_NO_RESPONDER_FILTERS])
@requires(Permission.READ)
def get_hitl_details(ctx: Ctx, dag_id: str, dag_run_id: str, search: Search = _QUESTIONS) -> Questions:
    """List the open questions. Answers are in the audit log, and in their tasks' results."""

    def fields(row: tuple[Run, Wait, InputWait]) -> dict[str, Any]:
        run, wait, question = row
        ids = {"dag_id": run.dag_id, "run_id": run.run_id, "task_id": wait.task_id, "map_index": wait.map_index}
        return ids | {
            "subject": question.subject,
            "body": question.body,
            "created_at": wait.created_at,
            "run_after": run.run_after,
            "response_received": False,
            "state": TaskState.AWAITING_INPUT,
        }

    search = ctx.narrow_to_dag(search, dag_id)
    if dag_run_id != ANY:
        search = search.where("run_id", Op.EQUAL, dag_run_id)
    page = paginate(lookups.open_questions(ctx.tx), search, fields)
    return Questions(hitl_details=[_question_response(ctx, *row) for row in page.rows], total_entries=page.total)


@router.get(_DETAIL_PATH)
@requires(Permission.READ)
def get_hitl_detail(ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, map_index: Int32) -> Question:
    _, task, _ = task_instances.find_instance(ctx, dag_id, dag_run_id, task_id, map_index)
    for run, wait, question in lookups.open_questions(ctx.tx):
        if (wait.run, wait.task_id, wait.map_index) == task.key:
            return _question_response(ctx, run, wait, question)
    raise NotFoundError(f"Task {task_id!r} is not waiting for an answer in run {dag_run_id}.")


@router.patch(_DETAIL_PATH)
@requires(Permission.EDIT)
def update_hitl_detail(
    ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, map_index: Int32, body: Answer
) -> AcceptedAnswer:
    """Answer a question, as the user who is logged in."""
    run, task, _ = task_instances.find_instance(ctx, dag_id, dag_run_id, task_id, map_index)
    if task.state is not TaskState.AWAITING_INPUT:
        raise ConflictError(f"Task {task_id!r} is not waiting for an answer in run {dag_run_id}.")
    user, params = ctx.user.username, body.params_input or {}
    answer = RespondToApproval(
        dag_id=run.dag_id,
        run_id=run.run_id,
        task_id=task_id,
        map_index=map_index,
        question_id=body.question_id,
        options=body.chosen_options,
        params=as_json(params),
        user=user,
    )
    ctx.send(answer)
    return AcceptedAnswer(
        responded_by=ApprovalUser(id=user, name=user),
        responded_at=ctx.now,
        chosen_options=answer.options,
        params_input=mask_value(ctx, params),
    )


def _question_response(ctx: RequestContext, run: Run, wait: Wait, question: InputWait) -> Question:
    return Question(
        question_id=lookups.question_id(wait),
        subject=mask_value(ctx, question.subject),
        body=mask_value(ctx, question.body) or None,
        options=list(question.options),
        defaults=list(question.defaults) or None,
        multiple=question.multiple,
        params=json_safe(mask_params(ctx, question.params), ctx.masker.mask),
        assigned_users=[ApprovalUser(id=name, name=name) for name in question.users],
        created_at=wait.created_at,
        task_instance=task_instances.get_task_instance(ctx, run.dag_id, run.run_id, wait.task_id, wait.map_index),
    )
