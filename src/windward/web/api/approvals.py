"""The questions that tasks put to people."""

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
from windward.queries.listings import Op, Search
from windward.queries.masking import mask_value
from windward.web.api import task_instances
from windward.web.api.common import (
    RUN,
    TASK,
    Body,
    Counted,
    Filter,
    Int32,
    Listing,
    Pattern,
    among,
    api_router,
    as_json,
    equal,
    paginate,
    patterns,
    ranges,
    unsupported,
)
from windward.web.core.context import ANY, RequestContext
from windward.web.core.security import Ctx, requires

router = api_router("Approvals")

_QUESTIONS = Listing(
    equal("task_id"),
    equal("map_index", Int32),
    equal("response_received", bool),
    among("state", task_instances.State),
    patterns("dag_id", "task_id"),
    [Filter(f"{name}_search", name, Op.LIKE, Pattern) for name in ("subject", "body")],
    ranges("created_at"),
    order="subject created_at dag_id run_id task_id run_after",
    default="created_at",
    ti_id="created_at",
    # These are the same for every open question.
    responded_at="created_at",
    responded_by_user_id="created_at",
    responded_by_user_name="created_at",
    task_instance_state="created_at",
).from_query()
_BY_RESPONDER = unsupported("responded_by_user_id", "responded_by_user_name", why="only open questions are listed")
_ONE = TASK + "/{map_index}/hitlDetails"


class Person(BaseModel):
    id: str
    name: str


class Question(BaseModel):
    question_id: str
    subject: str
    body: str | None
    options: list[str]
    defaults: list[str] | None
    multiple: bool
    params: dict[str, Any]
    assigned_users: list[Person]
    created_at: datetime
    response_received: bool = False
    responded_at: None = None
    responded_by_user: None = None
    chosen_options: None = None
    params_input: dict[str, Any] = {}
    task_instance: task_instances.Instance


class Questions(Counted):
    hitl_details: list[Question]


class Answer(Body):
    chosen_options: list[str] = Field(min_length=1)
    params_input: dict[str, Any] | None = None
    question_id: str | None = Field(None, description="Refuse the answer if the task has moved on from this question.")


class Answered(BaseModel):
    responded_by: Person
    responded_at: datetime
    chosen_options: list[str]
    params_input: dict[str, Any]


@router.get(RUN + "/hitlDetails", dependencies=[_BY_RESPONDER])
@requires(Permission.READ)
def get_hitl_details(ctx: Ctx, dag_id: str, dag_run_id: str, search: Search = _QUESTIONS) -> Questions:
    """Those that are open. An answer that was given is in the audit log, and in its task's result."""

    def fields(found: tuple[Run, Wait, InputWait]) -> dict[str, Any]:
        run, wait, asking = found
        where = {"dag_id": run.dag_id, "run_id": run.run_id, "task_id": wait.task_id, "map_index": wait.map_index}
        return where | {
            "subject": asking.subject,
            "body": asking.body,
            "created_at": wait.created_at,
            "run_after": run.run_after,
            "response_received": False,
            "state": TaskState.AWAITING_INPUT,
        }

    search = ctx.narrow_to_dag(search, dag_id)
    if dag_run_id != ANY:
        search = search.where("run_id", Op.EQUAL, dag_run_id)
    page = paginate(lookups.open_questions(ctx.tx), search, fields)
    return Questions(hitl_details=[_question(ctx, *each) for each in page.rows], total_entries=page.total)


@router.get(_ONE)
@requires(Permission.READ)
def get_hitl_detail(ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, map_index: Int32) -> Question:
    _, task, _ = task_instances.named(ctx, dag_id, dag_run_id, task_id, map_index)
    for run, wait, asking in lookups.open_questions(ctx.tx):
        if (wait.run, wait.task_id, wait.map_index) == task.key:
            return _question(ctx, run, wait, asking)
    raise NotFoundError(f"Task {task_id!r} is not waiting for an answer in run {dag_run_id}.")


@router.patch(_ONE)
@requires(Permission.EDIT)
def update_hitl_detail(
    ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, map_index: Int32, body: Answer
) -> Answered:
    """Answer a question, as the user who is logged in."""
    run, task, _ = task_instances.named(ctx, dag_id, dag_run_id, task_id, map_index)
    if task.state is not TaskState.AWAITING_INPUT:
        raise ConflictError(f"Task {task_id!r} is not waiting for an answer in run {dag_run_id}.")
    user, given = ctx.user.username, body.params_input or {}
    answer = RespondToApproval(
        dag_id=run.dag_id,
        run_id=run.run_id,
        task_id=task_id,
        map_index=map_index,
        question_id=body.question_id,
        options=body.chosen_options,
        params=as_json(given),
        user=user,
    )
    ctx.send(answer)
    return Answered(
        responded_by=Person(id=user, name=user),
        responded_at=ctx.now,
        chosen_options=answer.options,
        params_input=mask_value(ctx, given),
    )


def _question(ctx: RequestContext, run: Run, wait: Wait, asking: InputWait) -> Question:
    params = {
        name: {"value": mask_value(ctx, each.default, name), "description": each.description, "schema": each.schema}
        for name, each in asking.params.items()
    }
    return Question(
        question_id=lookups.question_id(wait),
        subject=mask_value(ctx, asking.subject),
        body=mask_value(ctx, asking.body) or None,
        options=list(asking.options),
        defaults=list(asking.defaults) or None,
        multiple=asking.multiple,
        params=json_safe(params, ctx.masker.mask),
        assigned_users=[Person(id=name, name=name) for name in asking.users],
        created_at=wait.created_at,
        task_instance=task_instances.get_task_instance(ctx, run.dag_id, run.run_id, wait.task_id, wait.map_index),
    )
