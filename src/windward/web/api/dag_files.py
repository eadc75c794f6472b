"""Routes for DAG files: their versions, source code, import errors and warnings."""

import uuid
from datetime import datetime

from fastapi import Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel

from windward.model.access import Permission
from windward.model.errors import NotFoundError
from windward.model.ids import digest, numeric_id
from windward.model.records import DagFile
from windward.queries import dag_code, lookups
from windward.queries.listings import Search, paginate
from windward.queries.masking import mask_value
from windward.web.api.common import BUNDLE, Accept, Collection, Id, Int32, Listing, api_router
from windward.web.core.context import ANY, RequestContext
from windward.web.core.security import Ctx, requires

router = api_router("DAG files")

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


def version_response(ctx: RequestContext, version: lookups.DagVersion) -> DagVersion:
    """Return the API's form of a DAG version."""
    return DagVersion(
        id=uuid.UUID(digest(f"{version.dag_id} {version.number}")),
        version_number=version.number,
        dag_id=version.dag_id,
        dag_display_name=ctx.display_name(version.dag_id),
        created_at=version.created_at,
    )


@router.get("/dags/{dag_id}/dagVersions")
@requires(Permission.READ)
def get_dag_versions(ctx: Ctx, dag_id: str, search: Search = _VERSIONS) -> DagVersions:
    """List a DAG's versions. Each edit of its file or its local imports is a version."""
    dag_ids = [dag.dag_id for dag in ctx.dags()] if dag_id == ANY else [dag_id]
    ctx.preload(dag_ids)
    page = paginate((version_response(ctx, version) for name in dag_ids for version in ctx.versions(name)), search)
    return DagVersions(dag_versions=page.rows, total_entries=page.total)


@router.get("/dags/{dag_id}/dagVersions/{version_number}")
@requires(Permission.READ)
def get_dag_version(ctx: Ctx, dag_id: str, version_number: Int32) -> DagVersion:
    return version_response(ctx, dag_code.get_version(ctx, ctx.dag(dag_id), version_number))


@router.get("/dagSources/{dag_id}", response_model=DagSource)
@requires(Permission.READ)
def get_dag_source(
    ctx: Ctx, dag_id: str, version_number: Int32 | None = None, accept: Accept = "*/*"
) -> DagSource | Response:
    """Return a DAG's source code as JSON, or with `Accept: text/plain` as text."""
    dag = ctx.dag(dag_id)
    version = dag_code.get_version(ctx, dag, version_number)
    text = next(iter(dag_code.source_files(ctx, dag, version).values()))
    if accept.startswith("text/plain"):
        return PlainTextResponse(text)
    return DagSource(
        content=text, dag_id=dag_id, dag_display_name=ctx.display_name(dag_id), version_number=version.number
    )


@router.get("/importErrors")
@requires(Permission.BROWSE)
def get_import_errors(ctx: Ctx, search: Search = _ERRORS) -> ImportErrors:
    page = paginate(_import_errors(ctx), search)
    return ImportErrors(import_errors=page.rows, total_entries=page.total)


@router.get("/importErrors/{import_error_id}")
@requires(Permission.BROWSE)
def get_import_error(ctx: Ctx, import_error_id: Id) -> ImportErrorDetails:
    for error in _import_errors(ctx):
        if error.import_error_id == import_error_id:
            return error
    raise NotFoundError(f"There is no import error {import_error_id}. Its file may have been fixed.")


@router.get("/dagWarnings")
@requires(Permission.READ)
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


def _import_errors(ctx: RequestContext) -> list[ImportErrorDetails]:
    return [_import_error(ctx, file) for file in lookups.broken_files(ctx.tx)]


def _import_error(ctx: RequestContext, file: DagFile) -> ImportErrorDetails:
    error = file.error
    frames = reversed(error.frames) if error else ()
    trace = "".join(
        f'  File "{frame.path}", line {frame.line}, in {frame.function}\n    {frame.source}\n' for frame in frames
    )
    return ImportErrorDetails(
        import_error_id=numeric_id(file.path),
        timestamp=ctx.app.server.loaded_at.get(file.path, ctx.app.started_at),
        filename=dag_code.short_path(ctx, file.path),
        stack_trace=mask_value(ctx, f"{trace}{error}"),
    )
