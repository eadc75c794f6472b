"""The list of DAGs, which is the home page, its import errors, and the forms that trigger, pause and delete a DAG."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, cast, get_args

from fastapi import Response

from windward.dag_processor import discovery
from windward.engine import run_creation
from windward.model.access import Permission
from windward.model.errors import WindwardError
from windward.model.i18n import Phrase
from windward.model.plans import Plan
from windward.model.records import Dag, DagFile, Run
from windward.model.states import ACTIVE_RUN_STATES, TaskState
from windward.protocol.commands import DeleteDag, DeleteRun, SetPaused, TriggerDagRun
from windward.queries import backfills, dag_code, lookups, plans, runs
from windward.web.core.security import RouteAccess
from windward.web.ui import links
from windward.web.ui.components import params
from windward.web.ui.components.forms import FieldError, paginate
from windward.web.ui.components.status import DagStatuses, Severity, Status, sorted_counts
from windward.web.ui.view import CurrentView, UiRouter, View

router = UiRouter()

ROWS = 100
RECENT_RUNS = 14
_RUNS_LISTED = 8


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


@router.action("/dags/{dag_id}/trigger", Permission.TRIGGER)
def trigger(view: CurrentView, dag_id: str) -> Response:
    form, ctx, dag = view.form, view.ctx, view.ctx.dag(dag_id)
    run, consumers = None, []
    fields = params.param_fields(view, dag.spec.params)
    with form.catch_errors():
        lookups.check_defined(dag)
        command = TriggerDagRun(
            dag_id=dag_id,
            run_id=form.text("run_id") or None,
            logical_date=form.timestamp("logical_date"),
            interval_from_logical_date=bool(form.text("logical_date")),
            conf=json.dumps(params.read_conf(view, fields)).encode(),
            note=form.text("note") or None,
            partition_key=form.text("partition_key") or None,
        )
        planned = run_creation.manual_run(dag, command, ctx.now)
        run_creation.check_allowed(dag, planned)
        if command.logical_date:
            lookups.check_run_is_new(ctx.tx, dag_id, planned.run_id, planned.logical_date)
        else:  # An id or date that comes from the clock is made unique when the run is created.
            lookups.check_run_is_new(ctx.tx, dag_id, command.run_id, None)
        run = planned
        consumers = ctx.check_plan(plans.plan_trigger(ctx.tx, dag, run), Permission.TRIGGER).consumers
        if form.is_confirmed():
            created = ctx.send(command)
            return view.redirect(Phrase("The run is triggered."), to=links.dag(dag_id, run=created.run_id))
    no_tasks = run_creation.no_tasks_reason(run, dag, ctx.graph(dag)) if run else None
    return view.render(
        "dialogs/trigger.html", dag=dag, param_fields=fields, run=run, consumers=consumers, no_tasks=no_tasks
    )


@router.action("/pause", Permission.EDIT)
def pause(view: CurrentView) -> Response:
    form, dags = view.form, [view.ctx.dag(dag_id, Permission.EDIT) for dag_id in view.form.get_all("dag")]
    with form.catch_errors():
        if not dags:
            raise WindwardError(Phrase("Select the DAGs first."))
        if form.is_confirmed():
            view.ctx.send(SetPaused([dag.dag_id for dag in dags], True))
            return view.redirect(Phrase("Paused {names}.", names=", ".join(dag.dag_id for dag in dags)))
    return view.render("dialogs/pause.html", dags=dags)


@router.action("/dags/{dag_id}/unpause", Permission.EDIT)
def unpause(view: CurrentView, dag_id: str) -> Response:
    """Unpause a DAG. The toggle switch posts here, and needs no confirmation if no run would start."""
    form, ctx, dag = view.form, view.ctx, view.ctx.dag(dag_id)
    choice, preview = cast(backfills.CatchUp, form.choice("catch_up", get_args(backfills.CatchUp))), None
    with form.catch_errors():
        preview = ctx.preview_unpause(dag, choice, _RUNS_LISTED)
        is_toggle = form.posted and "seen" not in form.data
        if form.is_confirmed() or (is_toggle and not preview.plan.runs and not preview.due):
            ctx.send(preview.command)
            return view.redirect(Phrase("Unpaused {names}.", names=dag_id))
    plan = ctx.check_plan(preview.plan) if preview else Plan()
    waiting = sum(run.state in ACTIVE_RUN_STATES for run in plan.runs)
    return view.render("dialogs/unpause.html", dag=dag, preview=preview, plan=plan, catch_up=choice, waiting=waiting)


@router.action("/dags/{dag_id}/delete", Permission.DELETE)
def delete(view: CurrentView, dag_id: str) -> Response:
    dag = view.ctx.dag(dag_id)
    with view.form.catch_errors():
        if view.form.is_confirmed():
            _check_typed_name(view.form.text("name"), dag)
            view.ctx.send(DeleteDag(dag_id))
            return view.redirect(Phrase("Deleted {name}.", name=dag_id), to="/")
    count = sum(runs.count_by_state(view.ctx.tx, dag_id).values())
    return view.render("dialogs/delete.html", dag=dag, run=None, count=count)


@router.action("/dags/{dag_id}/delete-run", Permission.DELETE_RUNS)
def delete_run(view: CurrentView, dag_id: str) -> Response:
    dag, run = view.ctx.dag(dag_id), view.ctx.run(dag_id, view.form.text("run"))
    with view.form.catch_errors():
        if view.form.is_confirmed():
            _check_typed_name(view.form.text("name"), dag)
            view.ctx.send(DeleteRun(dag_id, run.run_id))
            return view.redirect(Phrase("Deleted {name}.", name=run.run_id), to=links.dag(dag_id))
    return view.render("dialogs/delete.html", dag=dag, run=run, count=1)


def _check_typed_name(typed: str, dag: Dag) -> None:
    if typed != dag.dag_id:
        raise FieldError("name", Phrase("The DAG id does not match, so nothing was deleted."))
