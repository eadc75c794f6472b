"""DAG files: their versions, their source, and why they do not load."""

import uuid
from datetime import datetime
from typing import Annotated

from fastapi import Header, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel

from windward.model.access import Permission
from windward.model.errors import NotFoundError
from windward.model.ids import digest, numeric_id
from windward.model.records import DagFile
from windward.queries import dag_code, lookups
from windward.queries.listings import Search
from windward.queries.lookups import DagVersion as Version
from windward.queries.masking import mask_value
from windward.web.api.common import BUNDLE, Counted, Int32, Key, Listing, api_router, equal, paginate, patterns
from windward.web.core.context import ANY, RequestContext
from windward.web.core.security import Ctx, requires

router = api_router("DAG files")

_VERSIONS = Listing(
    equal("version_number", Int32),
    equal("bundle_name"),
    equal("bundle_version"),
    order="version_number bundle_name bundle_version",
    id="created_at",
).from_query()
_ERRORS = Listing(
    patterns("filename"),
    equal("filename"),
    equal("bundle_name"),
    order="import_error_id timestamp filename bundle_name",
    id="import_error_id",
    stacktrace="stack_trace",
).from_query()
_WARNINGS = Listing(
    equal("dag_id"), equal("warning_type"), order="dag_id warning_type message timestamp", default="dag_id"
).from_query()


class DagVersion(BaseModel):
    id: uuid.UUID
    version_number: int
    dag_id: str
    dag_display_name: str
    created_at: datetime
    bundle_name: str = BUNDLE
    bundle_version: None = None
    bundle_url: None = None


class DagVersions(Counted):
    dag_versions: list[DagVersion]


class DagSource(BaseModel):
    content: str
    dag_id: str
    dag_display_name: str
    version_number: int


class LoadError(BaseModel):
    import_error_id: int
    timestamp: datetime
    filename: str
    stack_trace: str
    bundle_name: str = BUNDLE


class LoadErrors(Counted):
    import_errors: list[LoadError]


class DagWarning(BaseModel):
    dag_id: str
    dag_display_name: str
    warning_type: str = "non-existent pool"
    message: str
    timestamp: datetime


class DagWarnings(Counted):
    dag_warnings: list[DagWarning]


def described(ctx: RequestContext, version: Version) -> DagVersion:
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
    """Each edit of the DAG's file or its local imports is a version."""
    dag_ids = [dag.dag_id for dag in ctx.dags()] if dag_id == ANY else [dag_id]
    ctx.load_versions(dag_ids)
    page = paginate((described(ctx, each) for name in dag_ids for each in ctx.versions(name)), search)
    return DagVersions(dag_versions=page.rows, total_entries=page.total)


@router.get("/dags/{dag_id}/dagVersions/{version_number}")
@requires(Permission.READ)
def get_dag_version(ctx: Ctx, dag_id: str, version_number: Int32) -> DagVersion:
    return described(ctx, dag_code.get_version(ctx, ctx.dag(dag_id), version_number))


@router.get("/dagSources/{dag_id}", response_model=DagSource)
@requires(Permission.READ)
def get_dag_source(
    ctx: Ctx, dag_id: str, version_number: Int32 | None = None, accept: Annotated[str, Header()] = "*/*"
) -> DagSource | Response:
    """As JSON, or with `Accept: text/plain` as text."""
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
def get_import_errors(ctx: Ctx, search: Search = _ERRORS) -> LoadErrors:
    page = paginate(_errors(ctx), search)
    return LoadErrors(import_errors=page.rows, total_entries=page.total)


@router.get("/importErrors/{import_error_id}")
@requires(Permission.BROWSE)
def get_import_error(ctx: Ctx, import_error_id: Key) -> LoadError:
    for each in _errors(ctx):
        if each.import_error_id == import_error_id:
            return each
    raise NotFoundError(f"There is no import error {import_error_id}. Its file may load again.")


@router.get("/dagWarnings")
@requires(Permission.READ)
def list_dag_warnings(ctx: Ctx, search: Search = _WARNINGS) -> DagWarnings:
    """The DAGs that name a pool which does not exist."""
    pools = ctx.pools()
    found = [
        DagWarning(
            dag_id=dag.dag_id,
            dag_display_name=ctx.display_name(dag.dag_id),
            message=f"These pools do not exist: {', '.join(sorted(missing))}.",
            timestamp=ctx.now,
        )
        for dag in ctx.dags()
        if not dag.problem and (missing := {task.pool for task in ctx.graph(dag).spec.tasks} - pools.keys())
    ]
    page = paginate(found, search)
    return DagWarnings(dag_warnings=page.rows, total_entries=page.total)


def _errors(ctx: RequestContext) -> list[LoadError]:
    return [_error(ctx, file) for file in lookups.broken_files(ctx.tx)]


def _error(ctx: RequestContext, file: DagFile) -> LoadError:
    error = file.error
    frames = reversed(error.frames) if error else ()
    trace = "".join(
        f'  File "{each.path}", line {each.line}, in {each.function}\n    {each.source}\n' for each in frames
    )
    return LoadError(
        import_error_id=numeric_id(file.path),
        timestamp=ctx.app.server.loaded_at.get(file.path, ctx.app.started_at),
        filename=dag_code.short_path(ctx, file.path),
        stack_trace=mask_value(ctx, f"{trace}{error}"),
    )
