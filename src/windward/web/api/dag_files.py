"""DAG files: their versions, their source, and why they do not load."""

import uuid
from datetime import datetime
from typing import Annotated

from fastapi import Header, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel

from windward.model.access import Right
from windward.model.errors import NotFoundError
from windward.model.ids import digest, number_for
from windward.model.records import DagFile
from windward.store import dags
from windward.store.search import Search
from windward.store.versions import Version
from windward.web import sources
from windward.web.api.searching import Listing, equal, page_of, patterns
from windward.web.api.shapes import BUNDLE, Counted, Key, Whole, routes
from windward.web.guard import Visiting, needs
from windward.web.showing import shown
from windward.web.visit import ANY, Visit

router = routes("DAG files")

_VERSIONS = Listing(
    equal("version_number", Whole),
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


def described(visit: Visit, version: Version) -> DagVersion:
    return DagVersion(
        id=uuid.UUID(digest(f"{version.dag_id} {version.number}")),
        version_number=version.number,
        dag_id=version.dag_id,
        dag_display_name=visit.title_of(version.dag_id),
        created_at=version.created_at,
    )


@router.get("/dags/{dag_id}/dagVersions")
@needs(Right.READ)
def get_dag_versions(visit: Visiting, dag_id: str, search: Search = _VERSIONS) -> DagVersions:
    """Each edit of the DAG's file or its local imports is a version."""
    dag_ids = [dag.dag_id for dag in visit.dags()] if dag_id == ANY else [dag_id]
    visit.load_versions(dag_ids)
    page = page_of((described(visit, each) for name in dag_ids for each in visit.versions(name)), search)
    return DagVersions(dag_versions=page.rows, total_entries=page.total)


@router.get("/dags/{dag_id}/dagVersions/{version_number}")
@needs(Right.READ)
def get_dag_version(visit: Visiting, dag_id: str, version_number: Whole) -> DagVersion:
    return described(visit, sources.version(visit, visit.dag(dag_id), version_number))


@router.get("/dagSources/{dag_id}", response_model=DagSource)
@needs(Right.READ)
def get_dag_source(
    visit: Visiting, dag_id: str, version_number: Whole | None = None, accept: Annotated[str, Header()] = "*/*"
) -> DagSource | Response:
    """As JSON, or with `Accept: text/plain` as text."""
    dag = visit.dag(dag_id)
    version = sources.version(visit, dag, version_number)
    text = next(iter(sources.of(visit, dag, version).values()))
    if accept.startswith("text/plain"):
        return PlainTextResponse(text)
    return DagSource(
        content=text, dag_id=dag_id, dag_display_name=visit.title_of(dag_id), version_number=version.number
    )


@router.get("/importErrors")
@needs(Right.BROWSE)
def get_import_errors(visit: Visiting, search: Search = _ERRORS) -> LoadErrors:
    page = page_of(_errors(visit), search)
    return LoadErrors(import_errors=page.rows, total_entries=page.total)


@router.get("/importErrors/{import_error_id}")
@needs(Right.BROWSE)
def get_import_error(visit: Visiting, import_error_id: Key) -> LoadError:
    for each in _errors(visit):
        if each.import_error_id == import_error_id:
            return each
    raise NotFoundError(f"There is no import error {import_error_id}. Its file may load again.")


@router.get("/dagWarnings")
@needs(Right.READ)
def list_dag_warnings(visit: Visiting, search: Search = _WARNINGS) -> DagWarnings:
    """The DAGs that name a pool which does not exist."""
    pools = visit.pools()
    found = [
        DagWarning(
            dag_id=dag.dag_id,
            dag_display_name=visit.title_of(dag.dag_id),
            message=f"These pools do not exist: {', '.join(sorted(missing))}.",
            timestamp=visit.now,
        )
        for dag in visit.dags()
        if not dag.problem and (missing := {task.pool for task in visit.graph(dag).spec.tasks} - pools.keys())
    ]
    page = page_of(found, search)
    return DagWarnings(dag_warnings=page.rows, total_entries=page.total)


def _errors(visit: Visit) -> list[LoadError]:
    return [_error(visit, file) for file in dags.broken_files(visit.tx)]


def _error(visit: Visit, file: DagFile) -> LoadError:
    error = file.error
    frames = reversed(error.frames) if error else ()
    trace = "".join(
        f'  File "{each.path}", line {each.line}, in {each.function}\n    {each.source}\n' for each in frames
    )
    return LoadError(
        import_error_id=number_for(file.path),
        timestamp=visit.site.server.loaded_at.get(file.path, visit.site.started_at),
        filename=sources.short_path(visit, file.path),
        stack_trace=shown(visit, f"{trace}{error}"),
    )
