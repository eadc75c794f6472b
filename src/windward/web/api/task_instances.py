"""Routes for task instances, their attempts, their logs and their questions, which Airflow calls human in the loop."""

import itertools
import uuid
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Annotated, Any

from fastapi import Query, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, BeforeValidator, Field

from windward.engine.graph import Graph
from windward.logs.reader import LogPage, pages_from
from windward.model.access import Permission
from windward.model.errors import ConflictError, NotFoundError, WindwardError
from windward.model.ids import digest
from windward.model.loops import Position
from windward.model.records import UNMAPPED, Attempt, Run, TaskInstance, Wait
from windward.model.spec import Mutation, TaskSpec, mutated
from windward.model.states import TERMINAL_STATES, TaskState
from windward.model.waits import QuestionWait
from windward.protocol.commands import AnswerQuestion
from windward.queries import dag_code, formatting, listings, lookups, masking, runs, why
from windward.queries.dag_code import RunGraphs
from windward.queries.listings import Op, Search, paginate
from windward.queries.masking import mask_value
from windward.secrets.masking import Masker
from windward.web.api import common, dags
from windward.web.api.common import RUN, TASK, Accept, Body, Collection, CursorCollection, Int32, Listing
from windward.web.core.context import ANY, RequestContext
from windward.web.core.security import Ctx

router = common.api_router("Task instances")
logs_router = common.api_router("Logs")
questions_router = common.api_router("Approvals")

State = Annotated[TaskState, BeforeValidator(lambda state: "none" if state in (None, "no_status") else state)]
_ORDER = (
    "id state duration start_date end_date map_index try_number logical_date run_after data_interval_start "
    "data_interval_end rendered_map_index operator task_id dag_id run_id"
)
_TIMES = ("run_after", "logical_date", "start_date", "end_date", "updated_at", "duration")
_COMMON = (
    Listing(_ORDER, default="map_index")
    .ranges(*_TIMES)
    .among(State, "state")
    .among(str, "pool", "queue", "executor", "operator")
    .among(Int32, "version_number", "try_number", "map_index")
    .patterns("rendered_map_index", pool_name="pool", queue_name="queue", operator_name="operator")
)
_OF_TASK = _COMMON.from_query()
_OF_RUN = (
    _COMMON.equal(str, "task_id", "task_group_id")
    .patterns("task_display_name", "dag_id", "run_id")
    .from_query(cursor=True)
)
_BATCH = (
    Listing(_ORDER)
    .ranges(*_TIMES)
    .among(State, "state")
    .among(str, "pool", "queue", "executor", dag_ids="dag_id", dag_run_ids="run_id", task_ids="task_id")
)
TaskSearch: Any = _BATCH.body_model("TaskSearch")
_NDJSON = "application/x-ndjson"
_INSTANCES_PER_ATTEMPT_QUERY = 500

#: Airflow also sorts by these. They are the same for every open question, or have no meaning here.
_OTHER_ORDERS = ("ti_id", "responded_at", "responded_by_user_id", "responded_by_user_name", "task_instance_state")
_QUESTION_ORDER = "subject created_at dag_id run_id task_id run_after"
_QUESTIONS = (
    Listing(_QUESTION_ORDER, "created_at", **dict.fromkeys(_OTHER_ORDERS, "created_at"))
    .equal(str, "task_id")
    .equal(Int32, "map_index")
    .equal(bool, "response_received")
    .among(State, "state")
    .patterns("dag_id", "task_id")
    .contains(subject_search="subject", body_search="body")
    .ranges("created_at")
    .from_query()
)
_NO_RESPONDER_FILTERS = common.unsupported(
    "responded_by_user_id", "responded_by_user_name", reason="only open questions are listed"
)
_DETAIL_PATH = TASK + "/{map_index}/hitlDetails"


class LoopIteration(BaseModel):
    """The loop that a task instance is in, and its iteration, which counts from 1."""

    loop_id: str
    iteration: int


class TaskInstanceTry(BaseModel):
    """One attempt of a task instance."""

    task_id: str
    dag_id: str
    dag_run_id: str
    map_index: int
    in_loop: bool
    loop_iteration: LoopIteration | None
    #: To name this instance in a request, give this as its map index. It differs from `map_index` only in a loop.
    instance_index: int
    start_date: datetime | None
    end_date: datetime | None
    duration: float | None
    state: TaskState | None
    reason: str | None
    try_number: int
    max_tries: int
    task_display_name: str
    dag_display_name: str
    hostname: str | None
    pool: str
    pool_slots: int
    queue: str
    priority_weight: int | None
    operator: str
    operator_name: str
    queued_when: datetime | None
    dag_version: dags.DagVersion | None
    scheduled_when: None = None
    unixname: None = None
    pid: None = None
    executor: str | None
    executor_config: str


class TaskInstanceDetails(TaskInstanceTry):
    """A task instance, as of its latest attempt."""

    id: uuid.UUID
    logical_date: datetime | None
    run_after: datetime
    note: str | None
    rendered_map_index: str | None
    rendered_fields: dict[str, Any]
    trigger: None = None
    triggerer_job: None = None


class TaskInstances(CursorCollection):
    task_instances: list[TaskInstanceDetails]


class Tries(Collection):
    task_instances: list[TaskInstanceTry]


class Dependency(BaseModel):
    """One thing that a task instance waits for."""

    name: str
    reason: str


class Dependencies(BaseModel):
    """What a task instance waits for, down to the root cause."""

    dependencies: list[Dependency]


class Links(Collection):
    """A task instance's extra links, by name."""

    extra_links: dict[str, str | None]


class LogMessage(BaseModel):
    """One line of a log."""

    timestamp: str | None = None
    event: str


class Log(BaseModel):
    """The lines of a log, and a token for reading on if there may be more."""

    content: list[LogMessage]
    continuation_token: str | None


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
    task_instance: TaskInstanceDetails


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


def instance_responses(ctx: RequestContext, found: Sequence[tuple[Run, TaskInstance]]) -> list[TaskInstanceDetails]:
    """Return the API's form of some task instances, each with the reason that `windward why` would give."""
    ctx.preload({run.dag_id for run, _ in found})
    by_run: dict[int, tuple[Run, list[TaskInstance]]] = {}
    for run, task in found:
        by_run.setdefault(run.id, (run, []))[1].append(task)
    explained = {task.key: task for group in by_run.values() for task in why.with_blocking_upstream(ctx.tx, *group)}
    responses = []
    for start in range(0, len(found), _INSTANCES_PER_ATTEMPT_QUERY):
        batch = found[start : start + _INSTANCES_PER_ATTEMPT_QUERY]
        attempts = runs.last_attempts(ctx.tx, [task for _, task in batch])
        responses += [_instance_response(ctx, run, explained[task.key], attempts.get(task.key)) for run, task in batch]
    return responses


def find_instance(
    ctx: RequestContext, dag_id: str, run_id: str, task_id: str, map_index: int
) -> tuple[Run, TaskInstance, list[Attempt]]:
    """Return the task instance that a path names, with its run and its attempts."""
    run = ctx.run(dag_id, run_id)
    worst = runs.worst_instance(ctx.tx, run.id, task_id) if map_index == UNMAPPED else None
    is_mapped = worst is not None and Position.of(worst.map_index).map_index != UNMAPPED
    if is_mapped and (run.id, task_id, UNMAPPED) not in runs.attempts(ctx.tx, run.id, task_id):
        raise NotFoundError(f"Task {task_id!r} is mapped, so give a map index too.")
    return run, *lookups.get_instance(ctx.tx, run, task_id, map_index)


@router.get(RUN + "/taskInstances", Permission.READ)
def get_task_instances(ctx: Ctx, dag_id: str, dag_run_id: str, search: Search = _OF_RUN) -> TaskInstances:
    """List task instances. `~` as the id of the DAG or of the run stands for every one."""
    search = ctx.narrow_to_dag(search, dag_id)
    if ANY not in (dag_id, dag_run_id):
        search = search.where("run", Op.EQUAL, ctx.run(dag_id, dag_run_id).id)
    elif dag_run_id != ANY:
        search = search.where("run_id", Op.EQUAL, dag_run_id)
    page = listings.search_task_instances(ctx.tx, search)
    return TaskInstances(task_instances=instance_responses(ctx, page.rows), **common.paging(page))


@router.post(RUN + "/taskInstances/list", Permission.READ)
def get_task_instances_batch(ctx: Ctx, dag_id: str, dag_run_id: str, body: TaskSearch) -> TaskInstances:
    """List task instances, with the filters in the body."""
    return get_task_instances(ctx, dag_id, dag_run_id, _BATCH.from_body(ctx, body))


@router.get(TASK + "/listMapped", Permission.READ)
def get_mapped_task_instances(
    ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, search: Search = _OF_TASK
) -> TaskInstances:
    if task_id not in ctx.graph(ctx.run(dag_id, dag_run_id)).lengths:
        raise NotFoundError(f"Run {dag_run_id} has no mapped task {task_id!r}.")
    search = search.where("task_id", Op.EQUAL, task_id).where("map_index", Op.GTE, 0)
    return get_task_instances(ctx, dag_id, dag_run_id, search)


@router.get(TASK + "/links", Permission.READ)
def get_extra_links(
    ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, map_index: Int32 = UNMAPPED, try_number: Int32 | None = None
) -> Links:
    """Return a task instance's extra links, as of its latest attempt."""
    run, task, _ = find_instance(ctx, dag_id, dag_run_id, task_id, map_index)
    if try_number not in (None, task.try_number):
        raise WindwardError(f"Only the links of the latest try, {task.try_number}, are kept. Leave out try_number.")
    rendering = runs.get_rendering(ctx.tx, task.key)
    links = dict.fromkeys(_task_spec(_graph_of(ctx, run, task), task).links) | (rendering.links if rendering else {})
    return Links(extra_links=mask_value(ctx, links), total_entries=len(links))


@router.get(TASK + "/dependencies", Permission.READ)
@router.get(TASK + "/{map_index}/dependencies", Permission.READ)
def get_task_instance_dependencies(
    ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, map_index: Int32 = UNMAPPED
) -> Dependencies:
    """Explain why a task instance waits, as `windward why` does."""
    run, task, _ = find_instance(ctx, dag_id, dag_run_id, task_id, map_index)
    is_waiting = task.state not in TERMINAL_STATES and task.reason
    chain = ctx.explain_task(run, task.task_id, task.map_index) if is_waiting else []
    return Dependencies(dependencies=[_dependency(cause) for cause in chain])


@router.get(TASK + "/tries", Permission.READ)
@router.get(TASK + "/{map_index}/tries", Permission.READ)
def get_task_instance_tries(ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, map_index: Int32 = UNMAPPED) -> Tries:
    run, task, attempts = find_instance(ctx, dag_id, dag_run_id, task_id, map_index)
    tries = [_try_response(ctx, run, task, attempt) for attempt in attempts]
    return Tries(task_instances=tries, total_entries=len(tries))


@router.get(TASK + "/tries/{task_try_number}", Permission.READ)
@router.get(TASK + "/{map_index}/tries/{task_try_number}", Permission.READ)
def get_task_instance_try_details(
    ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, task_try_number: Int32, map_index: Int32 = UNMAPPED
) -> TaskInstanceTry:
    run, task, _ = find_instance(ctx, dag_id, dag_run_id, task_id, map_index)
    return _try_response(ctx, run, task, lookups.get_attempt(ctx.tx, run, task_id, map_index, task_try_number))


@router.get(TASK, Permission.READ)
@router.get(TASK + "/{map_index}", Permission.READ)
def get_task_instance(
    ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, map_index: Int32 = UNMAPPED
) -> TaskInstanceDetails:
    run, task, attempts = find_instance(ctx, dag_id, dag_run_id, task_id, map_index)
    [task] = why.with_blocking_upstream(ctx.tx, run, [task])
    return _instance_response(ctx, run, task, attempts[-1] if attempts else None)


@logs_router.get(TASK + "/logs/{try_number}", Permission.READ, response_model=Log)
def get_log(
    ctx: Ctx,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    try_number: Int32,
    map_index: Int32 = UNMAPPED,
    full_content: bool = False,
    token: Annotated[str | None, Query(pattern=r"^[0-9]{0,18}$", description="A `continuation_token`.")] = None,
    accept: Accept = "*/*",
) -> Response:
    """Return up to 1 MiB of an attempt's log. `full_content` or `Accept: application/x-ndjson` returns all of it."""
    run, _, _ = find_instance(ctx, dag_id, dag_run_id, task_id, map_index)
    attempt = lookups.get_attempt(ctx.tx, run, task_id, map_index, try_number)
    ctx.close()
    log, start = ctx.app.open_log(attempt.log), int(token or 0)
    remaining = pages_from(log, start)
    first = list(itertools.islice(remaining, 1))  # Read now, while an error can still set the status.
    all_pages = itertools.chain(first, remaining)
    if accept.startswith(_NDJSON):
        lines = (b"\n".join([*_log_messages(ctx.masker, page), b""]) for page in all_pages)
        return StreamingResponse(lines, media_type=_NDJSON)
    content = _log_json(ctx.masker, all_pages if full_content else first, start, has_ended=bool(attempt.ended_at))
    return StreamingResponse(content, media_type="application/json")


@questions_router.get(RUN + "/hitlDetails", Permission.READ, dependencies=[_NO_RESPONDER_FILTERS])
def get_hitl_details(ctx: Ctx, dag_id: str, dag_run_id: str, search: Search = _QUESTIONS) -> Questions:
    """List the open questions. Answers are in the audit log, and in their tasks' results."""

    def fields(row: tuple[Run, Wait, QuestionWait]) -> dict[str, Any]:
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


@questions_router.get(_DETAIL_PATH, Permission.READ)
def get_hitl_detail(ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, map_index: Int32) -> Question:
    _, task, _ = find_instance(ctx, dag_id, dag_run_id, task_id, map_index)
    for run, wait, question in lookups.open_questions(ctx.tx):
        if (wait.run, wait.task_id, wait.map_index) == task.key:
            return _question_response(ctx, run, wait, question)
    raise NotFoundError(f"Task {task_id!r} is not waiting for an answer in run {dag_run_id}.")


@questions_router.patch(_DETAIL_PATH, Permission.EDIT)
def update_hitl_detail(
    ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, map_index: Int32, body: Answer
) -> AcceptedAnswer:
    """Answer a question, as the user who is logged in."""
    run, task, _ = find_instance(ctx, dag_id, dag_run_id, task_id, map_index)
    if task.state is not TaskState.AWAITING_INPUT:
        raise ConflictError(f"Task {task_id!r} is not waiting for an answer in run {dag_run_id}.")
    user, params = ctx.user.username, body.params_input or {}
    answer = AnswerQuestion(
        dag_id=run.dag_id,
        run_id=run.run_id,
        task_id=task_id,
        map_index=task.map_index,
        question_id=body.question_id,
        options=body.chosen_options,
        params=common.as_json(params),
        user=user,
    )
    ctx.send(answer)
    return AcceptedAnswer(
        responded_by=ApprovalUser(id=user, name=user),
        responded_at=ctx.now,
        chosen_options=answer.options,
        params_input=mask_value(ctx, params),
    )


def _dependency(cause: why.Cause) -> Dependency:
    task_name = formatting.task_name(cause.task) if cause.task else None
    name = " ".join(filter(None, (cause.dag_id, cause.run_id, task_name)))
    details = "; ".join(str(part) for part in (cause.text, cause.failure, *cause.items) if part)
    return Dependency(name=name, reason=": ".join(filter(None, (cause.state, details))))


def _graph_of(ctx: RequestContext, run: Run, task: TaskInstance) -> Graph:
    """Return the run's graph, or for a task that a re-run has removed, the last one that had it."""
    graph = ctx.graph(run)
    return graph if task.task_id in graph.tasks else RunGraphs(ctx, run).of_task(task.task_id)


def _task_spec(graph: Graph, task: TaskInstance) -> TaskSpec:
    """Return the task's spec, or an empty one if no stored graph of its run has it."""
    return graph.tasks.get(task.task_id) or TaskSpec(task_id=task.task_id, operator="")


def _instance_response(
    ctx: RequestContext, run: Run, task: TaskInstance, attempt: Attempt | None
) -> TaskInstanceDetails:
    failure = attempt.failure if attempt and task.state in (TaskState.FAILED, TaskState.UP_FOR_RETRY) else None
    reason = "; ".join(str(part) for part in (ctx.visible_reason(task.reason), failure) if part)
    map_index = Position.of(task.map_index).map_index
    index = None if map_index == UNMAPPED else str(map_index)
    return TaskInstanceDetails(
        **_common_fields(ctx, run, task, attempt, _graph_of(ctx, run, task), task.mutation),
        id=uuid.UUID(digest(repr((*task.key, task.try_number)))),
        start_date=task.started_at,
        end_date=task.ended_at,
        duration=common.duration(task.started_at, task.ended_at),
        state=None if task.state is TaskState.NONE else task.state,
        reason=mask_value(ctx, reason or None),
        try_number=task.try_number,
        logical_date=run.logical_date,
        run_after=run.run_after,
        note=mask_value(ctx, task.note),
        rendered_map_index=mask_value(ctx, task.label) or index,
        rendered_fields=masking.mask_rendered_fields(ctx, runs.get_rendering(ctx.tx, task.key) if attempt else None),
    )


def _try_response(ctx: RequestContext, run: Run, task: TaskInstance, attempt: Attempt) -> TaskInstanceTry:
    return TaskInstanceTry(
        **_common_fields(ctx, run, task, attempt, RunGraphs(ctx, run).of_task(task.task_id, attempt), attempt.mutation),
        start_date=attempt.started_at,
        end_date=attempt.ended_at,
        duration=common.duration(attempt.started_at, attempt.ended_at),
        state=None if attempt.state is TaskState.NONE else attempt.state,
        reason=mask_value(ctx, attempt.failure and str(attempt.failure)),
        try_number=attempt.try_number,
    )


def _common_fields(
    ctx: RequestContext, run: Run, task: TaskInstance, attempt: Attempt | None, graph: Graph, mutation: Mutation | None
) -> dict[str, Any]:
    """Return the fields that the responses for an attempt and for a task instance share."""
    spec, version = mutated(_task_spec(graph, task), mutation), dag_code.version_of_attempt(ctx, run, attempt)
    priority = graph.priority(task.task_id, task.try_number) if task.task_id in graph.tasks else None
    iteration, map_index = Position.of(task.map_index)
    loop = graph.loop_of(task.task_id)
    return {
        "task_id": task.task_id,
        "dag_id": run.dag_id,
        "dag_run_id": run.run_id,
        "map_index": map_index,
        "in_loop": bool(iteration),
        "loop_iteration": LoopIteration(loop_id=loop.group_id, iteration=iteration) if iteration and loop else None,
        "instance_index": task.map_index,
        "max_tries": task.max_tries,
        "task_display_name": spec.display_name or spec.task_id,
        "dag_display_name": ctx.display_name(run.dag_id),
        "hostname": attempt and attempt.hostname,
        "pool": spec.pool,
        "pool_slots": spec.pool_slots,
        "queue": spec.queue,
        "executor": spec.executor,
        "executor_config": masking.mask_executor_config(ctx, spec.executor_config),
        "priority_weight": mutation.priority_weight if mutation else priority,
        "operator": spec.operator,
        "operator_name": spec.operator,
        "queued_when": attempt and attempt.queued_at,
        "dag_version": version and dags.version_response(ctx, version),
    }


def _log_json(masker: Masker, pages: Iterable[LogPage], offset: int, *, has_ended: bool) -> Iterator[bytes]:
    """Stream the JSON of a `Log`. `offset` is where the pages start."""
    yield b'{"content":['
    has_more = False
    for number, page in enumerate(pages):
        if number:
            yield b","
        yield b",".join(_log_messages(masker, page))
        offset, has_more = page.end, bool(page.lines) and page.end < page.size
    yield b'],"continuation_token":%s}' % common.as_json(str(offset) if has_more or not has_ended else None)


def _log_messages(masker: Masker, page: LogPage) -> Iterator[bytes]:
    for line in page.lines:  # Masked again, for a secret that became known after it was written.
        stamp = {"timestamp": line.stamp} if line.stamp else {}
        yield common.as_json(stamp | {"event": masker.mask(line.text)})


def _question_response(ctx: RequestContext, run: Run, wait: Wait, question: QuestionWait) -> Question:
    return Question(
        question_id=lookups.question_id(wait),
        subject=mask_value(ctx, question.subject),
        body=mask_value(ctx, question.body) or None,
        options=list(question.options),
        defaults=list(question.defaults) or None,
        multiple=question.multiple,
        params=formatting.json_safe(masking.mask_params(ctx, question.params), ctx.masker.mask),
        assigned_users=[ApprovalUser(id=name, name=name) for name in question.users],
        created_at=wait.created_at,
        task_instance=get_task_instance(ctx, run.dag_id, run.run_id, wait.task_id, wait.map_index),
    )
