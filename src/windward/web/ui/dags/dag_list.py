"""The home page, which lists the DAGs, and the page of import errors."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fastapi import Response

from windward.dag_processor import discovery
from windward.model.access import Permission
from windward.model.i18n import Phrase
from windward.model.records import Dag, DagFile, Run
from windward.model.states import TaskState
from windward.queries import dag_code, lookups, runs
from windward.web.core.security import RouteAccess
from windward.web.ui.components.forms import paginate
from windward.web.ui.components.status import DagStatuses, Severity, Status, sorted_counts
from windward.web.ui.view import CurrentView, UiRouter, View

router = UiRouter()

ROWS = 100
RECENT_RUNS = 14


class Row(NamedTuple):
    """One DAG in the list."""

    dag: Dag
    status: Status
    recent: list[Run]
    #: The task counts of the latest run.
    counts: list[tuple[TaskState, int]]


@router.get("/", RouteAccess.TO_USERS)
def list_dags(view: CurrentView) -> Response:
    ctx, form, statuses = view.ctx, view.form, DagStatuses(view.ctx)
    broken = _broken_files(view)
    paths = {file.path for file in broken}
    filters: dict[str, tuple[Phrase, Callable[[Dag], object]]] = {
        "failed": (Phrase("Failed in 24 h"), lambda dag: dag.dag_id in statuses.failed_recently),
        "blocked": (Phrase("Blocked"), statuses.is_blocked),
        "late": (Phrase("Late"), statuses.is_late),
        "running": (Phrase("Running"), statuses.is_running),
        "broken": (Phrase("Import errors"), lambda dag: dag.path in paths),
        "paused": (Phrase("Paused"), lambda dag: dag.paused),
    }
    current, removed = [dag for dag in ctx.dags() if not dag.removed_at], [dag for dag in ctx.dags() if dag.removed_at]
    show = form.choice("show", ["", *filters, "removed"])
    matching = [dag for dag in (removed if show == "removed" else current) if _matches_filters(view, dag)]
    matching = [dag for dag in matching if show not in filters or filters[show][1](dag)]
    page = paginate(form, sorted(matching, key=lambda dag: list(Severity).index(statuses.severity(dag))), ROWS)
    recent = runs.latest_by_dag(ctx.tx, RECENT_RUNS, [dag.dag_id for dag in page.rows])
    counts = runs.task_counts(ctx.tx, [dag_runs[-1].id for dag_runs in recent.values()])
    rows = []
    for dag, status in zip(page.rows, statuses.statuses(page.rows), strict=True):
        dag_runs = recent.get(dag.dag_id, [])
        latest_counts = sorted_counts(counts[dag_runs[-1].id]) if dag_runs else []
        rows.append(Row(dag, status, dag_runs, latest_counts))
    filter_counts = {name: (label, sum(bool(test(dag)) for dag in current)) for name, (label, test) in filters.items()}
    filter_counts["broken"] = (filter_counts["broken"][0], len(broken))
    if removed:
        filter_counts["removed"] = (Phrase("Removed"), len(removed))
    files = []
    if show in ("", "broken") and not (page.start or form.text("tag") or form.text("owner")):
        files = [file for file in broken if form.text("q").lower() in file.path.lower()]
    has_no_dags = not (ctx.dags() or ctx.hidden_dags())
    return view.render(
        "dags.html",
        rows=rows,
        page=page,
        filter_counts=filter_counts,
        show=show,
        total=len(current),
        broken_files=files,
        files_without_dags=_files_without_dags(view) if has_no_dags and ctx.may(Permission.BROWSE) else [],
    )


@router.get("/import-errors", RouteAccess.TO_USERS)
def import_errors(view: CurrentView) -> Response:
    stale = [dag for dag in view.ctx.dags() if dag.problem and not dag.removed_at]
    rows = [(file, [dag for dag in stale if dag.path == file.path]) for file in _broken_files(view)]
    return view.render("import_errors.html", page=paginate(view.form, rows, ROWS))


def _broken_files(view: View) -> list[DagFile]:
    """Return the files that have an import error, with the error masked."""
    found = lookups.broken_files(view.ctx.tx)
    for file in found:
        file.error = file.error.masked(view.ctx.masker.mask) if file.error else None
    return found


def _matches_filters(view: View, dag: Dag) -> bool:
    spec, form = dag.spec, view.form
    text = " ".join([dag.dag_id, spec.display_name or "", *spec.tags, *spec.owners]).casefold()
    has_labels = set(form.get_all("tag")) <= set(spec.tags) and set(form.get_all("owner")) <= set(spec.owners)
    return has_labels and all(term in text for term in form.text("q").casefold().split())


def _files_without_dags(view: View) -> list[tuple[str, Phrase]]:
    """Return the files in the DAG folder, each with the reason why it defines no DAG."""
    settings, loaded = view.app.settings, view.app.server.loaded_at
    found, broken = discovery.find_python_files(settings), view.ctx.broken_paths

    def reason(path: str) -> Phrase:
        if path in loaded:
            return Phrase(
                "The file was parsed, but defines no DAG. Call a @dag function, or assign the DAG to a variable."
            )
        if found.get(path, True):
            return Phrase("The file is hidden, or excluded by .airflowignore.")
        if not discovery.may_hold_dags(path, settings):
            return Phrase("The file was not parsed: it must contain airflow or windward, and dag or asset.")
        return Phrase("The file is being parsed.")

    paths = sorted({*found, *map(str, Path(settings.dags_folder).glob("*.py"))} - broken)
    return [(dag_code.short_path(view.ctx, path), reason(path)) for path in paths]
