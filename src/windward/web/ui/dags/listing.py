"""The DAG list, and the files that do not load."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fastapi import Response

from windward.dag_processor import discovery
from windward.model.access import Permission
from windward.model.i18n import Phrase
from windward.model.records import Dag, DagFile, Run
from windward.model.states import RunState, TaskState
from windward.queries import dag_code, lookups, runs
from windward.web.core.security import Open, requires
from windward.web.ui.components.forms import paginate
from windward.web.ui.components.status import DagStatuses, Severity, Status, sorted_counts
from windward.web.ui.view import CurrentView, View, ui_router

router = ui_router()

ROWS = 100
RECENT_RUNS = 14


@dataclass(frozen=True)
class Row:
    dag: Dag
    status: Status
    recent: list[Run]
    counts: list[tuple[TaskState, int]]


@router.get("/")
@requires(Open.TO_USERS)
def home(view: CurrentView) -> Response:
    ctx, form, standings = view.ctx, view.form, DagStatuses(view.ctx)
    broken = _broken(view)
    paths = {file.path for file in broken}
    filters: dict[str, tuple[Phrase, Callable[[Dag], object]]] = {
        "failed": (Phrase("Failed in 24 h"), lambda dag: dag.dag_id in standings.failed_lately),
        "blocked": (Phrase("Blocked"), standings.is_blocked),
        "late": (Phrase("Late"), standings.is_late),
        "running": (
            Phrase("Running"),
            lambda dag: any(run.state is RunState.RUNNING for run in standings.active.get(dag.dag_id, ())),
        ),
        "broken": (Phrase("Import errors"), lambda dag: dag.path in paths),
        "paused": (Phrase("Paused"), lambda dag: dag.paused),
    }
    current, removed = ([dag for dag in ctx.dags() if bool(dag.removed_at) == gone] for gone in (False, True))
    show = form.choice("show", ["", *filters, "removed"])
    matching = [dag for dag in (removed if show == "removed" else current) if _matches(view, dag)]
    matching = [dag for dag in matching if show not in filters or filters[show][1](dag)]
    page = paginate(form, sorted(matching, key=lambda dag: list(Severity).index(standings.tone(dag))), ROWS)

    recent = runs.latest_by_dag(ctx.tx, RECENT_RUNS, [dag.dag_id for dag in page.rows])
    counts = runs.task_counts(ctx.tx, [each[-1].id for each in recent.values()])
    rows = [
        Row(
            dag,
            standings.status(dag),
            some := recent.get(dag.dag_id, []),
            sorted_counts(counts[some[-1].id]) if some else [],
        )
        for dag in page.rows
    ]
    strip = {name: (label, sum(bool(test(dag)) for dag in current)) for name, (label, test) in filters.items()}
    strip["broken"] = (strip["broken"][0], len(broken))
    if removed:
        strip["removed"] = (Phrase("Removed"), len(removed))
    files = broken if show in ("", "broken") and not (page.start or form.text("tag") or form.text("owner")) else []
    return view.page(
        "home.html",
        rows=rows,
        page=page,
        strip=strip,
        show=show,
        total=len(current),
        files=[
            (dag_code.short_path(ctx, each.path), each.error)
            for each in files
            if form.text("q").lower() in each.path.lower()
        ],
        skipped=_skipped(view) if not (ctx.dags() or ctx.hidden_dags()) and ctx.may(Permission.BROWSE) else [],
    )


@router.get("/import-errors")
@requires(Open.TO_USERS)
def import_errors(view: CurrentView) -> Response:
    ctx = view.ctx
    found = [
        (
            dag_code.short_path(ctx, file.path),
            file.error,
            [dag for dag in ctx.dags() if dag.path == file.path and dag.problem and not dag.removed_at],
        )
        for file in _broken(view)
    ]
    return view.page("import_errors.html", page=paginate(view.form, found, ROWS))


def _broken(view: View) -> list[DagFile]:
    found = lookups.broken_files(view.ctx.tx)
    for file in found:
        file.error = file.error.masked(view.ctx.masker.mask) if file.error else None
    return found


def _matches(view: View, dag: Dag) -> bool:
    spec, form = dag.spec, view.form
    words = " ".join([dag.dag_id, spec.display_name or "", *spec.tags, *spec.owners]).casefold()
    named = set(form.every("tag")) <= set(spec.tags) and set(form.every("owner")) <= set(spec.owners)
    return named and all(word in words for word in form.text("q").casefold().split())


def _skipped(view: View) -> list[tuple[str, Phrase]]:
    """The folder's files, each with why it gives no DAG."""
    settings, loaded = view.app.settings, view.app.server.loaded_at
    found, broken = discovery.find_python_files(settings), view.ctx.broken_paths

    def why(path: str) -> Phrase:
        if path in loaded:
            return Phrase("It loads, but defines no DAG. Call a @dag function, or assign the DAG to a name.")
        if found.get(path, True):
            return Phrase("It is hidden, or .airflowignore leaves it out.")
        if not discovery.may_hold_dags(path, settings):
            return Phrase("It does not mention airflow or windward, and dag or asset.")
        return Phrase("It is loading.")

    paths = sorted({*found, *map(str, Path(settings.dags_folder).glob("*.py"))} - broken)
    return [(dag_code.short_path(view.ctx, path), why(path)) for path in paths]
