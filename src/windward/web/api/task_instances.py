"""Routes for task instances, their attempts and their logs."""

import itertools
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Annotated, Any

from fastapi import Header, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, BeforeValidator

from windward.engine.graph import Graph
from windward.logs.reader import LogPage, pages_from
from windward.model.access import Permission
from windward.model.errors import NotFoundError, WindwardError
from windward.model.ids import digest
from windward.model.records import UNMAPPED, Attempt, Run, TaskInstance
from windward.model.spec import TaskSpec
from windward.model.states import TERMINAL_STATES, TaskState
from windward.queries import dag_code, formatting, listings, lookups, masking, runs, why
from windward.queries.dag_code import RunGraphs
from windward.queries.listings import Op, Search
from windward.secrets.masking import Masker
from windward.web.api import dag_files
from windward.web.api.common import (
    RUN,
    TASK,
    Counted,
    Int32,
    Listing,
    Paged,
    among,
    api_router,
    as_json,
    equal,
    matches,
    paging,
    patterns,
    ranges,
    seconds,
)
from windward.web.core.context import ANY, RequestContext
from windward.web.core.security import Ctx, requires

router = api_router("Task instances")

State = Annotated[TaskState, BeforeValidator(lambda given: "none" if given in (None, "no_status") else given)]
_TIMES = ranges("run_after", "logical_date", "start_date", "end_date", "updated_at", "duration")
_PLACES = [*among("state", State), *among("pool"), *among("queue"), *among("executor")]
_ORDER = (
    "id state duration start_date end_date map_index try_number logical_date run_after data_interval_start "
    "data_interval_end rendered_map_index operator task_id dag_id run_id"
)
_FILTERS = [
    *_TIMES,
    *_PLACES,
    *among("operator"),
    *among("version_number", Int32),
    *among("try_number", Int32),
    *among("map_index", Int32),
    *patterns("rendered_map_index", pool_name="pool", queue_name="queue", operator_name="operator"),
]
_OF_TASK = Listing(_FILTERS, order=_ORDER, default="map_index").from_query()
_OF_RUN = Listing(
    _FILTERS,
    equal("task_id"),
    equal("task_group_id"),
    patterns("task_display_name", "dag_id", "run_id"),
    order=_ORDER,
    default="map_index",
).from_query(cursor=True)
_BATCH = Listing(
    _TIMES,
    _PLACES,
    among("dag_ids", field="dag_id"),
    among("dag_run_ids", field="run_id"),
    among("task_ids", field="task_id"),
    order=_ORDER,
)
TaskSearch: Any = _BATCH.as_body("TaskSearch")
_IN_THE_GRAPH = ("pool", "queue", "executor", "operator", "task_display_name", "task_group_id")


class Try(BaseModel):
    task_id: str
    dag_id: str
    dag_run_id: str
    map_index: int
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
    dag_version: dag_files.DagVersion | None
    scheduled_when: None = None
    unixname: None = None
    pid: None = None
    executor: str | None
    executor_config: str


class Instance(Try):
    id: uuid.UUID
    logical_date: datetime | None
    run_after: datetime
    note: str | None
    rendered_map_index: str | None
    rendered_fields: dict[str, Any]
    trigger: None = None
    triggerer_job: None = None


class Instances(Paged):
    task_instances: list[Instance]


class Tries(Counted):
    task_instances: list[Try]


class Dependency(BaseModel):
    name: str
    reason: str


class Dependencies(BaseModel):
    dependencies: list[Dependency]


class Links(Counted):
    extra_links: dict[str, str | None]


def described(ctx: RequestContext, found: Sequence[tuple[Run, TaskInstance]]) -> list[Instance]:
    described, found = [], _naming_stuck_parents(ctx, found)
    for at in range(0, len(found), 500):  # A database takes only so many values in one statement.
        some = found[at : at + 500]
        attempts = runs.last_attempts(ctx.tx, [task for _, task in some])
        described += [_instance(ctx, run, task, attempts.get(task.key)) for run, task in some]
    return described


def _naming_stuck_parents(
    ctx: RequestContext, found: Sequence[tuple[Run, TaskInstance]]
) -> list[tuple[Run, TaskInstance]]:
    """Return the same instances in order, each with the reason that the pages and `why` give."""
    by_run: dict[int, tuple[Run, list[TaskInstance]]] = {}
    for run, task in found:
        by_run.setdefault(run.id, (run, []))[1].append(task)
    by_key = {
        task.key: task for run, tasks in by_run.values() for task in why.with_blocking_upstream(ctx.tx, run, tasks)
    }
    return [(run, by_key[task.key]) for run, task in found]


def named(
    ctx: RequestContext, dag_id: str, run_id: str, task_id: str, map_index: int
) -> tuple[Run, TaskInstance, list[Attempt]]:
    run = ctx.run(dag_id, run_id)
    first = runs.worst_instance(ctx.tx, run.id, task_id) if map_index == UNMAPPED else None
    is_mapped = first is not None and first.map_index != UNMAPPED
    if is_mapped and (run.id, task_id, UNMAPPED) not in runs.attempts(ctx.tx, run.id, task_id):
        raise NotFoundError(f"Task {task_id!r} is mapped, so give a map index too.")
    return run, *lookups.get_instance(ctx.tx, run, task_id, map_index)


@router.get(RUN + "/taskInstances")
@requires(Permission.READ)
def get_task_instances(ctx: Ctx, dag_id: str, dag_run_id: str, search: Search = _OF_RUN) -> Instances:
    """`~` as the id of the DAG or of the run stands for every one."""
    search = ctx.narrow_to_dag(search, dag_id)
    if ANY not in (dag_id, dag_run_id):
        search = search.where("run", Op.EQUAL, ctx.run(dag_id, dag_run_id).id)
    elif dag_run_id != ANY:
        search = search.where("run_id", Op.EQUAL, dag_run_id)
    tests = [test for test in search.tests if test.field in _IN_THE_GRAPH]
    by_operator = any(name.endswith("operator") for name in search.order)
    only: dict[str, list[str]] = defaultdict(list)
    operators: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    in_reach = listings.graphs_of_runs(ctx.tx, search) if tests or by_operator else []
    for name in in_reach:
        graph = lookups.get_graph(ctx.tx, name)
        for spec in graph.spec.tasks:
            operators[spec.operator][name].append(spec.task_id)
            if all(matches(_in_the_graph(graph, spec)[test.field], test) for test in tests):
                only[name].append(spec.task_id)
    search = replace(search, tests=[test for test in search.tests if test not in tests])
    page = listings.task_instances(ctx.tx, search, only if tests else None, operators if by_operator else None)
    return Instances(task_instances=described(ctx, page.rows), **paging(page))


@router.post(RUN + "/taskInstances/list")
@requires(Permission.READ)
def get_task_instances_batch(ctx: Ctx, dag_id: str, dag_run_id: str, body: TaskSearch) -> Instances:
    """The same list, with its filters in the body."""
    search = _BATCH.from_body(body, ctx.settings.api.maximum_page_limit)
    return get_task_instances(ctx, dag_id, dag_run_id, search)


@router.get(TASK + "/listMapped")
@requires(Permission.READ)
def get_mapped_task_instances(
    ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, search: Search = _OF_TASK
) -> Instances:
    if task_id not in ctx.graph(ctx.run(dag_id, dag_run_id)).lengths:
        raise NotFoundError(f"Run {dag_run_id} has no mapped task {task_id!r}.")
    search = search.where("task_id", Op.EQUAL, task_id).where("map_index", Op.GTE, 0)
    return get_task_instances(ctx, dag_id, dag_run_id, search)


@router.get(TASK + "/links")
@requires(Permission.READ)
def get_extra_links(
    ctx: Ctx,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    map_index: Int32 = UNMAPPED,
    try_number: Int32 | None = None,
) -> Links:
    """As its latest attempt left them."""
    run, task, _ = named(ctx, dag_id, dag_run_id, task_id, map_index)
    if try_number not in (None, task.try_number):
        raise WindwardError(f"Only the links of the latest try, {task.try_number}, are kept. Leave out try_number.")
    rendering = runs.get_rendering(ctx.tx, task.key)
    links = dict.fromkeys(_spec(_graph_of(ctx, run, task), task).links) | (rendering.links if rendering else {})
    return Links(extra_links=masking.mask_value(ctx, links), total_entries=len(links))


@router.get(TASK + "/dependencies")
@router.get(TASK + "/{map_index}/dependencies")
@requires(Permission.READ)
def get_task_instance_dependencies(
    ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, map_index: Int32 = UNMAPPED
) -> Dependencies:
    """Why the task waits, followed to the root as `windward why` does."""
    run, task, _ = named(ctx, dag_id, dag_run_id, task_id, map_index)
    waits = task.state not in TERMINAL_STATES and task.reason
    chain = ctx.explain_task(run, task.task_id, task.map_index) if waits else []
    found = [Dependency(name=_subject(cause), reason=_sentence(cause)) for cause in chain]
    return Dependencies(dependencies=found)


@router.get(TASK + "/tries")
@router.get(TASK + "/{map_index}/tries")
@requires(Permission.READ)
def get_task_instance_tries(ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, map_index: Int32 = UNMAPPED) -> Tries:
    run, task, attempts = named(ctx, dag_id, dag_run_id, task_id, map_index)
    return Tries(task_instances=[_try(ctx, run, task, each) for each in attempts], total_entries=len(attempts))


@router.get(TASK + "/tries/{task_try_number}")
@router.get(TASK + "/{map_index}/tries/{task_try_number}")
@requires(Permission.READ)
def get_task_instance_try_details(
    ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, task_try_number: Int32, map_index: Int32 = UNMAPPED
) -> Try:
    run, task, _ = named(ctx, dag_id, dag_run_id, task_id, map_index)
    return _try(ctx, run, task, lookups.get_attempt(ctx.tx, run, task_id, map_index, task_try_number))


@router.get(TASK)
@router.get(TASK + "/{map_index}")
@requires(Permission.READ)
def get_task_instance(ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, map_index: Int32 = UNMAPPED) -> Instance:
    run, task, attempts = named(ctx, dag_id, dag_run_id, task_id, map_index)
    [task] = why.with_blocking_upstream(ctx.tx, run, [task])
    return _instance(ctx, run, task, attempts[-1] if attempts else None)


def _subject(cause: why.Cause) -> str:
    task_name = formatting.task_name(cause.task) if cause.task else None
    return " ".join(filter(None, (cause.dag_id, cause.run_id, task_name)))


def _sentence(cause: why.Cause) -> str:
    details = "; ".join(str(part) for part in (cause.text, cause.failure, *cause.items) if part)
    return ": ".join(filter(None, (cause.state, details)))


def _in_the_graph(graph: Graph, spec: TaskSpec) -> dict[str, Any]:
    return {
        "pool": spec.pool,
        "queue": spec.queue,
        "executor": spec.executor,
        "operator": spec.operator,
        "task_display_name": spec.display_name or spec.task_id,
        "task_group_id": [group.group_id for group in graph.groups_of(spec.task_id)],
    }


def _graph_of(ctx: RequestContext, run: Run, task: TaskInstance) -> Graph:
    """Return the run's graph, or for a task that a re-run has removed, the last one that had it."""
    graph = ctx.graph(run)
    return graph if task.task_id in graph.tasks else RunGraphs(ctx, run).of_task(task.task_id)


def _spec(graph: Graph, task: TaskInstance) -> TaskSpec:
    """Return the task's spec, or an empty one if no stored graph of its run has it."""
    return graph.tasks.get(task.task_id) or TaskSpec(task_id=task.task_id, operator="")


def _instance(ctx: RequestContext, run: Run, task: TaskInstance, attempt: Attempt | None) -> Instance:
    failure = attempt.failure if attempt and task.state in (TaskState.FAILED, TaskState.UP_FOR_RETRY) else None
    reason = "; ".join(str(each) for each in (ctx.visible_reason(task.reason), failure) if each)
    index = None if task.map_index == UNMAPPED else str(task.map_index)
    return Instance(
        **_shared(ctx, run, task, attempt, _graph_of(ctx, run, task)),
        id=uuid.UUID(digest(repr((*task.key, task.try_number)))),
        start_date=task.started_at,
        end_date=task.ended_at,
        duration=seconds(task.started_at, task.ended_at),
        state=None if task.state is TaskState.NONE else task.state,
        reason=masking.mask_value(ctx, reason or None),
        try_number=task.try_number,
        logical_date=run.logical_date,
        run_after=run.run_after,
        note=masking.mask_value(ctx, task.note),
        rendered_map_index=masking.mask_value(ctx, task.label) or index,
        rendered_fields=masking.mask_rendered_fields(ctx, runs.get_rendering(ctx.tx, task.key) if attempt else None),
    )


def _try(ctx: RequestContext, run: Run, task: TaskInstance, attempt: Attempt) -> Try:
    return Try(
        **_shared(ctx, run, task, attempt, RunGraphs(ctx, run).of_task(task.task_id, attempt)),
        start_date=attempt.started_at,
        end_date=attempt.ended_at,
        duration=seconds(attempt.started_at, attempt.ended_at),
        state=None if attempt.state is TaskState.NONE else attempt.state,
        reason=masking.mask_value(ctx, attempt.failure and str(attempt.failure)),
        try_number=attempt.try_number,
    )


def _shared(ctx: RequestContext, run: Run, task: TaskInstance, attempt: Attempt | None, graph: Graph) -> dict[str, Any]:
    spec, version = _spec(graph, task), dag_code.version_of_attempt(ctx, run, attempt)
    return {
        "task_id": task.task_id,
        "dag_id": run.dag_id,
        "dag_run_id": run.run_id,
        "map_index": task.map_index,
        "max_tries": task.max_tries,
        "task_display_name": spec.display_name or spec.task_id,
        "dag_display_name": ctx.display_name(run.dag_id),
        "hostname": attempt and attempt.hostname,
        "pool": spec.pool,
        "pool_slots": spec.pool_slots,
        "queue": spec.queue,
        "executor": spec.executor,
        "executor_config": masking.mask_executor_config(ctx, spec.executor_config),
        "priority_weight": graph.priority(task.task_id, task.try_number) if task.task_id in graph.tasks else None,
        "operator": spec.operator,
        "operator_name": spec.operator,
        "queued_when": attempt and attempt.queued_at,
        "dag_version": version and dag_files.described(ctx, version),
    }


logs_router = api_router("Logs")

_NDJSON = "application/x-ndjson"


class Message(BaseModel):
    timestamp: str | None = None
    event: str


class Log(BaseModel):
    content: list[Message]
    continuation_token: str | None


@logs_router.get(TASK + "/logs/{try_number}", response_model=Log)
@requires(Permission.READ)
def get_log(
    ctx: Ctx,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    try_number: Int32,
    map_index: Int32 = UNMAPPED,
    full_content: bool = False,
    token: Annotated[str | None, Query(pattern=r"^[0-9]{0,18}$", description="A `continuation_token`.")] = None,
    accept: Annotated[str, Header()] = "*/*",
) -> Response:
    """Up to 1 MiB, with a token if there may be more. `full_content` or `Accept: application/x-ndjson` gives all."""
    run, _, _ = named(ctx, dag_id, dag_run_id, task_id, map_index)
    attempt = lookups.get_attempt(ctx.tx, run, task_id, map_index, try_number)
    ctx.close()
    log, start = ctx.app.open_log(attempt.log), int(token or 0)
    remaining = pages_from(log, start)
    first = list(itertools.islice(remaining, 1))  # While a failure can still be told by the status.
    every = itertools.chain(first, remaining)
    if accept.startswith(_NDJSON):
        lines = (b"\n".join([*_messages(ctx.masker, page), b""]) for page in every)
        return StreamingResponse(lines, media_type=_NDJSON)
    pages = every if full_content else first
    return StreamingResponse(
        _as_one(ctx.masker, pages, start, over=bool(attempt.ended_at)), media_type="application/json"
    )


def _as_one(masker: Masker, pages: Iterable[LogPage], end: int, *, over: bool) -> Iterator[bytes]:
    yield b'{"content":['
    more = False
    for number, page in enumerate(pages):
        if number:
            yield b","
        yield b",".join(_messages(masker, page))
        end, more = page.end, bool(page.lines) and page.end < page.size
    yield b'],"continuation_token":%s}' % as_json(str(end) if more or not over else None)


def _messages(masker: Masker, page: LogPage) -> Iterator[bytes]:
    for line in page.lines:  # Masked again, for a secret that became known after it was written.
        stamp = {"timestamp": line.stamp} if line.stamp else {}
        yield as_json(stamp | {"event": masker.mask(line.text)})
