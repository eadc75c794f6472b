"""Routes for DAGs, their task definitions, and their files: versions, source code, import errors and warnings."""

import uuid
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, Literal

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field

from windward import timetables
from windward.engine import run_creation
from windward.model.access import Permission
from windward.model.assets import AllOf, AssetExpression, AssetUpdated, expression_keys
from windward.model.errors import NotFoundError, WindwardError, suggestion
from windward.model.ids import digest, numeric_id
from windward.model.records import Dag
from windward.model.spec import TaskSpec
from windward.model.states import RunState, RunType
from windward.protocol.commands import DeleteDag, SetPaused
from windward.queries import dag_code, formatting, listings, lookups, masking, runs
from windward.queries.listings import Op, Page, Search, paginate
from windward.queries.masking import mask_value
from windward.timetables.ticks import PRESETS
from windward.web.api import common
from windward.web.api.common import BUNDLE, Accept, Body, Collection, Id, Int32, Listing, UpdateMask
from windward.web.core.context import ANY, RequestContext
from windward.web.core.security import Ctx

router = common.api_router("DAGs")
tasks_router = common.api_router("Tasks")
files_router = common.api_router("DAG files")

_DAG_ORDER = "dag_id dag_display_name next_dagrun last_run_state last_run_start_date"
_DAGS = (
    Listing(_DAG_ORDER, default="dag_id", state="last_run_state", start_date="last_run_start_date")
    .among(str, "tags", "owners")
    .patterns("dag_id", "dag_display_name")
    .equal(bool, "paused", "has_import_errors", "has_asset_schedule", "is_favorite")
    .equal(RunState, last_dag_run_state="last_run_state")
    .equal(str, "bundle_name", "bundle_version")
    .contains(asset_dependency="assets")
    .ranges("dag_run_start_date", "dag_run_end_date")
    .among(RunState, "dag_run_state")
    .from_query()
)
_NO_TIMETABLE_FILTER = common.unsupported("timetable_type", reason="a schedule is stored with no class name")
_TAGS = Listing("name", default="name").patterns(tag_name="name").from_query()
_STATS = Listing("dag_id", default="dag_id").among(str, dag_ids="dag_id").from_query()
_TASK_ORDER = Listing("task_id task_display_name owner start_date end_date pool queue priority_weight retries")

_VERSIONS = (
    Listing("version_number bundle_name bundle_version", id="created_at")
    .equal(Int32, "version_number")
    .equal(str, "bundle_name", "bundle_version")
    .from_query()
)
_ERRORS = (
    Listing("import_error_id timestamp filename bundle_name", id="import_error_id", stacktrace="stack_trace")
    .patterns("filename")
    .equal(str, "filename", "bundle_name")
    .from_query()
)
_WARNINGS = Listing("dag_id warning_type message timestamp", "dag_id").equal(str, "dag_id", "warning_type").from_query()


class DagVersion(BaseModel):
    """One version of a DAG's code."""

    id: uuid.UUID
    version_number: int
    dag_id: str
    dag_display_name: str
    created_at: datetime
    bundle_name: str = BUNDLE
    bundle_version: None = None
    bundle_url: None = None


class DagTag(BaseModel):
    """A tag of a DAG."""

    name: str
    dag_id: str
    dag_display_name: str


class DagSummary(BaseModel):
    """A DAG, as lists show it."""

    dag_id: str
    dag_display_name: str
    is_paused: bool
    is_stale: bool
    last_parsed_time: datetime | None
    last_parse_duration: None = None
    last_expired: None = None
    bundle_name: str = BUNDLE
    bundle_version: None = None
    relative_fileloc: str
    fileloc: str
    file_token: str
    description: str | None
    timetable_summary: str | None
    timetable_description: str
    timetable_partitioned: bool
    timetable_periodic: bool
    is_backfillable: bool
    tags: list[DagTag]
    owners: list[str]
    max_active_tasks: int
    max_active_runs: int
    max_consecutive_failed_dag_runs: int
    has_task_concurrency_limits: bool
    has_import_errors: bool
    next_dagrun_logical_date: datetime | None
    next_dagrun_data_interval_start: datetime | None
    next_dagrun_data_interval_end: datetime | None
    next_dagrun_run_after: datetime | None
    allowed_run_types: list[str] | None


class DagDetails(DagSummary):
    """A DAG, with all of its arguments."""

    catchup: bool
    dag_run_timeout: timedelta | None
    asset_expression: dict[str, Any] | None
    doc_md: str | None
    start_date: datetime | None
    end_date: datetime | None
    is_paused_upon_creation: bool | None
    params: dict[str, Any]
    render_template_as_native_obj: bool
    template_search_path: list[str] | None
    timezone: str
    last_parsed: datetime | None
    default_args: dict[str, Any] | None = None
    owner_links: dict[str, str]
    active_runs_count: int
    concurrency: int
    is_favorite: bool = False
    rerun_with_latest_version: None = None
    latest_dag_version: DagVersion | None


class Dags(Collection):
    dags: list[DagSummary]


class DagTags(Collection):
    tags: list[str]


class StateCount(BaseModel):
    """The number of a DAG's runs in one state."""

    state: RunState
    count: int


class DagStat(BaseModel):
    """A DAG's runs, counted by state."""

    dag_id: str
    dag_display_name: str
    stats: list[StateCount]


class DagStats(Collection):
    dags: list[DagStat]


class DagPatch(Body):
    """Whether to pause or unpause."""

    is_paused: bool

    def paused(self, mask: list[str] | None) -> bool:
        """Return `is_paused`, after checking the update mask."""
        return bool(self.changes(mask)["is_paused"])


class TimeDelta(BaseModel):
    """A length of time, as Airflow serializes it."""

    kind: str = Field(default="TimeDelta", serialization_alias="__type")
    days: int
    seconds: int
    microseconds: int


class Task(BaseModel):
    """A task, as its DAG file defines it."""

    task_id: str
    task_display_name: str
    owner: str
    start_date: datetime | None
    end_date: datetime | None
    trigger_rule: str
    depends_on_past: bool
    wait_for_downstream: bool
    retries: int
    queue: str
    pool: str
    pool_slots: int
    execution_timeout: TimeDelta | None
    retry_delay: TimeDelta | None
    retry_exponential_backoff: float
    priority_weight: int
    weight_rule: str
    template_fields: list[str]
    downstream_task_ids: list[str]
    doc_md: str | None
    operator_name: str
    class_ref: dict[str, str]
    is_mapped: bool
    extra_links: list[str]
    ui_color: None = None
    ui_fgcolor: None = None
    params: None = None


class Tasks(Collection):
    tasks: list[Task]


class DagVersions(Collection):
    dag_versions: list[DagVersion]


class DagSource(BaseModel):
    """The source code of a DAG's file."""

    content: str
    dag_id: str
    dag_display_name: str
    version_number: int


class ImportErrorDetails(BaseModel):
    """The error of a DAG file that cannot be parsed."""

    import_error_id: int
    timestamp: datetime
    filename: str
    stack_trace: str
    bundle_name: str = BUNDLE


class ImportErrors(Collection):
    import_errors: list[ImportErrorDetails]


class DagWarning(BaseModel):
    """A problem in a DAG that does not keep it from being parsed."""

    dag_id: str
    dag_display_name: str
    warning_type: str = "non-existent pool"
    message: str
    timestamp: datetime


class DagWarnings(Collection):
    dag_warnings: list[DagWarning]


@router.get("/dags", Permission.READ, dependencies=[_NO_TIMETABLE_FILTER])
def get_dags(
    ctx: Ctx, search: Search = _DAGS, tags_match_mode: Literal["any", "all"] = "any", exclude_stale: bool = True
) -> Dags:
    page = _matching_dags(ctx, Permission.READ, search, tags_match_mode, exclude_stale)
    return Dags(dags=[DagSummary(**_summary_fields(ctx, dag)) for dag in page.rows], total_entries=page.total)


@router.patch("/dags", Permission.EDIT)
def patch_dags(
    ctx: Ctx,
    request: Request,
    body: DagPatch,
    search: Search = _DAGS,
    tags_match_mode: Literal["any", "all"] = "any",
    exclude_stale: bool = True,
    update_mask: UpdateMask = None,
) -> Dags:
    """Pause or unpause one page of the matching DAGs. A pattern for the id is required, and `~` matches all."""
    paused = body.paused(update_mask)
    query = request.query_params
    if "dag_id_pattern" not in query and not query.get("dag_id_prefix_pattern"):
        return Dags(dags=[], total_entries=0)
    page = _matching_dags(ctx, Permission.EDIT, search, tags_match_mode, exclude_stale)
    if stale := [dag.dag_id for dag in page.rows if dag.removed_at]:
        raise WindwardError(f"The file of DAG {stale[0]!r} is gone, so nothing was changed. Leave out exclude_stale.")
    if dag_ids := [dag.dag_id for dag in page.rows]:
        ctx.send(SetPaused(dag_ids, paused))
    return Dags(dags=[get_dag(ctx, dag_id) for dag_id in dag_ids], total_entries=page.total)


@router.get("/dags/{dag_id}", Permission.READ)
def get_dag(ctx: Ctx, dag_id: str) -> DagSummary:
    return DagSummary(**_summary_fields(ctx, ctx.dag(dag_id)))


@router.patch("/dags/{dag_id}", Permission.EDIT)
def patch_dag(ctx: Ctx, dag_id: str, body: DagPatch, update_mask: UpdateMask = None) -> DagSummary:
    """Pause or unpause a DAG."""
    ctx.send(SetPaused([ctx.dag(dag_id).dag_id], body.paused(update_mask)))
    return get_dag(ctx, dag_id)


@router.delete("/dags/{dag_id}", Permission.DELETE)
def delete_dag(ctx: Ctx, dag_id: str) -> None:
    """Delete a DAG with its runs and logs. If its file still defines it, the DAG stays, paused."""
    ctx.send(DeleteDag(ctx.dag(dag_id).dag_id))


@router.get("/dags/{dag_id}/details", Permission.READ)
def get_dag_details(ctx: Ctx, dag_id: str) -> DagDetails:
    dag = ctx.dag(dag_id)
    spec, summary, versions = dag.spec, _summary_fields(ctx, dag), ctx.versions(dag_id)
    return DagDetails(
        **summary,
        catchup=spec.timing.catchup,
        dag_run_timeout=ctx.graph(dag).spec.run_timeout,
        asset_expression=_asset_expression(spec.timing.assets) if spec.timing.assets else None,
        doc_md=mask_value(ctx, spec.doc),
        start_date=spec.timing.start,
        end_date=spec.timing.end,
        is_paused_upon_creation=spec.paused_at_creation,
        params=masking.mask_params(ctx, spec.params),
        render_template_as_native_obj=spec.render_template_as_native_obj,
        template_search_path=list(spec.template_folders) or None,
        timezone=str(timetables.tzinfo_of(spec.zone)),
        last_parsed=summary["last_parsed_time"],
        owner_links=spec.owner_links,
        active_runs_count=sum(runs.count_by_state(ctx.tx, dag_id, [RunState.RUNNING]).values()),
        concurrency=summary["max_active_tasks"],
        latest_dag_version=version_response(ctx, versions[-1]) if versions else None,
    )


@router.get("/dagTags", Permission.READ)
def get_dag_tags(ctx: Ctx, search: Search = _TAGS) -> DagTags:
    tags = {tag for dag in ctx.current_dags() for tag in dag.spec.tags}
    page = paginate(tags, search, lambda tag: {"name": tag})
    return DagTags(tags=page.rows, total_entries=page.total)


@router.get("/dagStats", Permission.READ)
def get_dag_stats(ctx: Ctx, search: Search = _STATS) -> DagStats:
    """Count each DAG's runs by state."""
    counts, dag_ids = runs.count_by_state(ctx.tx), [dag.dag_id for dag in ctx.dags()]
    page = paginate(dag_ids, replace(search, limit=len(dag_ids)), lambda dag_id: {"dag_id": dag_id})
    stats = []
    for dag_id in page.rows:
        by_state = [StateCount(state=state, count=counts.get((dag_id, state), 0)) for state in RunState]
        stats.append(DagStat(dag_id=dag_id, dag_display_name=ctx.display_name(dag_id), stats=by_state))
    return DagStats(dags=stats, total_entries=page.total)


@tasks_router.get("/dags/{dag_id}/tasks", Permission.READ)
def get_tasks(ctx: Ctx, dag_id: str, order_by: str = "task_id") -> Tasks:
    order = _TASK_ORDER.order([order_by])
    dag = ctx.dag(dag_id)
    specs = ctx.graph(dag).spec.tasks
    page = paginate((_task_response(ctx, dag, spec) for spec in specs), Search(order=order, limit=len(specs)))
    return Tasks(tasks=page.rows, total_entries=page.total)


@tasks_router.get("/dags/{dag_id}/tasks/{task_id}", Permission.READ)
def get_task(ctx: Ctx, dag_id: str, task_id: str) -> Task:
    dag = ctx.dag(dag_id)
    if task_id not in (known := ctx.graph(dag).tasks):
        raise NotFoundError(f"DAG {dag_id!r} has no task {task_id!r}. {suggestion(task_id, known)}".strip())
    return _task_response(ctx, dag, known[task_id])


def version_response(ctx: RequestContext, version: lookups.DagVersion) -> DagVersion:
    """Return the API's form of a DAG version."""
    return DagVersion(
        id=uuid.UUID(digest(f"{version.dag_id} {version.number}")),
        version_number=version.number,
        dag_id=version.dag_id,
        dag_display_name=ctx.display_name(version.dag_id),
        created_at=version.created_at,
    )


@files_router.get("/dags/{dag_id}/dagVersions", Permission.READ)
def get_dag_versions(ctx: Ctx, dag_id: str, search: Search = _VERSIONS) -> DagVersions:
    """List a DAG's versions. Each edit of its file or its local imports is a version."""
    dag_ids = [dag.dag_id for dag in ctx.dags()] if dag_id == ANY else [dag_id]
    ctx.preload(dag_ids)
    page = paginate((version_response(ctx, version) for name in dag_ids for version in ctx.versions(name)), search)
    return DagVersions(dag_versions=page.rows, total_entries=page.total)


@files_router.get("/dags/{dag_id}/dagVersions/{version_number}", Permission.READ)
def get_dag_version(ctx: Ctx, dag_id: str, version_number: Int32) -> DagVersion:
    return version_response(ctx, dag_code.get_version(ctx, ctx.dag(dag_id), version_number))


@files_router.get("/dagSources/{dag_id}", Permission.READ, response_model=DagSource)
def get_dag_source(
    ctx: Ctx, dag_id: str, version_number: Int32 | None = None, accept: Accept = "*/*"
) -> DagSource | Response:
    """Return a DAG's source code as JSON, or with `Accept: text/plain` as text."""
    dag = ctx.dag(dag_id)
    version = dag_code.get_version(ctx, dag, version_number)
    text = next(iter(dag_code.source_files(ctx, dag, version).values()))
    if accept.startswith("text/plain"):
        return PlainTextResponse(text)
    name = ctx.display_name(dag_id)
    return DagSource(content=text, dag_id=dag_id, dag_display_name=name, version_number=version.number)


@files_router.get("/importErrors", Permission.BROWSE)
def get_import_errors(ctx: Ctx, search: Search = _ERRORS) -> ImportErrors:
    page = paginate(_import_errors(ctx), search)
    return ImportErrors(import_errors=page.rows, total_entries=page.total)


@files_router.get("/importErrors/{import_error_id}", Permission.BROWSE)
def get_import_error(ctx: Ctx, import_error_id: Id) -> ImportErrorDetails:
    for error in _import_errors(ctx):
        if error.import_error_id == import_error_id:
            return error
    raise NotFoundError(f"There is no import error {import_error_id}. Its file may have been fixed.")


@files_router.get("/dagWarnings", Permission.READ)
def list_dag_warnings(ctx: Ctx, search: Search = _WARNINGS) -> DagWarnings:
    """List the DAGs that name a pool which does not exist."""
    pools = ctx.pools()
    warnings = []
    for dag in ctx.dags():
        missing = set() if dag.problem else {task.pool for task in ctx.graph(dag).spec.tasks} - pools.keys()
        if missing:
            name, message = ctx.display_name(dag.dag_id), f"These pools do not exist: {', '.join(sorted(missing))}."
            warnings.append(DagWarning(dag_id=dag.dag_id, dag_display_name=name, message=message, timestamp=ctx.now))
    page = paginate(warnings, search)
    return DagWarnings(dag_warnings=page.rows, total_entries=page.total)


def _matching_dags(
    ctx: RequestContext, permission: Permission, search: Search, tags_match_mode: str, exclude_stale: bool
) -> Page[Dag]:
    run_search, search = search.split({"dag_run_start_date", "dag_run_end_date", "dag_run_state"})
    if run_search.criteria:
        criteria = [item._replace(field=item.field.removeprefix("dag_run_")) for item in run_search.criteria]
        search = search.where("dag_id", Op.AMONG, listings.dags_with_runs(ctx.tx, Search(criteria)))
    if tags_match_mode == "all":
        for tag in [tag for criterion in search.criteria if criterion.field == "tags" for tag in criterion.value]:
            search = search.where("tags", Op.EQUAL, tag)
    named = [*search.order, *(criterion.field for criterion in search.criteria)]
    latest = runs.latest_by_dag(ctx.tx) if any("last_run" in name for name in named) else {}

    def fields(dag: Dag) -> dict[str, Any]:
        run = latest.get(dag.dag_id, [None])[-1]
        return {
            "dag_id": dag.dag_id,
            "dag_display_name": dag.spec.display_name or dag.dag_id,
            "tags": dag.spec.tags,
            "owners": [name.strip() for owner in dag.spec.owners for name in owner.split(",")],
            "paused": dag.paused,
            "has_import_errors": dag.path in ctx.broken_paths,
            "has_asset_schedule": dag.spec.timing.assets is not None,
            "assets": [key.partition(":")[2] for key in expression_keys(dag.spec.timing.assets)]
            + [use.asset.name for use in dag.spec.assets if use.role == "schedule"],
            "is_favorite": False,
            "bundle_name": BUNDLE,
            "bundle_version": None,
            "next_dagrun": dag.next_interval and dag.next_interval.start,
            "last_run_state": run and run.state,
            "last_run_start_date": run and run.started_at,
        }

    candidates = (dag for dag in ctx.dags(permission) if not (exclude_stale and dag.removed_at))
    return paginate(candidates, search, fields)


def _summary_fields(ctx: RequestContext, dag: Dag) -> dict[str, Any]:
    spec, next_interval, display_name = dag.spec, dag.next_interval, ctx.display_name(dag.dag_id)
    schedule, limit = spec.timing.schedule, spec.max_active_tasks
    periodic = run_creation.has_time_schedule(dag)
    summary = formatting.schedule(spec.timing)
    try:
        has_task_limits = any(task.max_active_per_dag or task.max_active_per_run for task in ctx.graph(dag).spec.tasks)
    except WindwardError:  # One damaged graph must not break the list.
        has_task_limits = False
    return {
        "dag_id": dag.dag_id,
        "dag_display_name": display_name,
        "is_paused": dag.paused,
        "is_stale": bool(dag.removed_at),
        "last_parsed_time": ctx.app.server.loaded_at.get(dag.path),
        "relative_fileloc": dag_code.short_path(ctx, dag.path),
        "fileloc": dag.path,
        "file_token": digest(dag.path),
        "description": mask_value(ctx, spec.description),
        "timetable_summary": None if summary == "manual" else PRESETS.get(summary, summary),
        "timetable_description": timetables.describe(schedule) if periodic or not spec.timing.assets else summary,
        "timetable_partitioned": spec.timing.partitioned,
        "timetable_periodic": periodic,
        "is_backfillable": periodic and run_creation.allows_run_type(dag, RunType.BACKFILL),
        "tags": [DagTag(name=tag, dag_id=dag.dag_id, dag_display_name=display_name) for tag in spec.tags],
        "owners": spec.owners,
        "max_active_tasks": ctx.settings.core.max_active_tasks_per_dag if limit is None else limit,
        "max_active_runs": spec.max_active_runs,
        "max_consecutive_failed_dag_runs": spec.max_consecutive_failed_runs,
        "has_task_concurrency_limits": has_task_limits,
        "has_import_errors": bool(dag.problem) and dag.path in ctx.broken_paths,
        "next_dagrun_logical_date": next_interval and next_interval.start,
        "next_dagrun_data_interval_start": next_interval and next_interval.start,
        "next_dagrun_data_interval_end": next_interval and next_interval.end,
        "next_dagrun_run_after": next_interval and next_interval.due,
        "allowed_run_types": spec.allowed_run_types,
    }


def _asset_expression(condition: AssetExpression) -> dict[str, Any]:
    if isinstance(condition, AssetUpdated):
        kind, _, name = condition.key.partition(":")
        if kind == "alias":
            return {"alias": {"name": name}}
        return {"asset": {"uri": name}} if kind == "uri" else {"asset_ref": {kind: name}}
    parts = [_asset_expression(part) for part in condition.parts]
    return {"all": parts} if isinstance(condition, AllOf) else {"any": parts}


def _task_response(ctx: RequestContext, dag: Dag, spec: TaskSpec) -> Task:
    return Task(
        task_id=spec.task_id,
        task_display_name=spec.display_name or spec.task_id,
        owner=spec.owner,
        start_date=spec.start or dag.spec.timing.start,
        end_date=spec.end or dag.spec.timing.end,
        trigger_rule=spec.trigger_rule,
        depends_on_past=spec.depends_on_past,
        wait_for_downstream=spec.wait_for_downstream,
        retries=spec.retries,
        queue=spec.queue,
        pool=spec.pool,
        pool_slots=spec.pool_slots,
        execution_timeout=_time_delta(spec.timeout),
        retry_delay=_time_delta(spec.retry_delay),
        retry_exponential_backoff=spec.retry_factor,
        priority_weight=spec.priority_weight,
        weight_rule=spec.weight_rule,
        template_fields=list(spec.template_fields),
        downstream_task_ids=sorted(ctx.graph(dag).children[spec.task_id]),
        doc_md=mask_value(ctx, spec.doc),
        operator_name=spec.operator,
        class_ref={"class_name": spec.operator},
        is_mapped=spec.map_length is not None,
        extra_links=list(spec.links),
    )


def _time_delta(time: timedelta | None) -> TimeDelta | None:
    return None if time is None else TimeDelta(days=time.days, seconds=time.seconds, microseconds=time.microseconds)


def _import_errors(ctx: RequestContext) -> Iterator[ImportErrorDetails]:
    for file in lookups.broken_files(ctx.tx):
        trace = ""
        for frame in reversed(file.error.frames if file.error else ()):
            trace += f'  File "{frame.path}", line {frame.line}, in {frame.function}\n    {frame.source}\n'
        yield ImportErrorDetails(
            import_error_id=numeric_id(file.path),
            timestamp=ctx.app.server.loaded_at.get(file.path, ctx.app.started_at),
            filename=dag_code.short_path(ctx, file.path),
            stack_trace=mask_value(ctx, f"{trace}{file.error}"),
        )
