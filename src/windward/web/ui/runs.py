"""The lists of runs and backfills, and the forms that re-run (clear), mark and backfill runs, and edit notes."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, NamedTuple

from fastapi import Response
from msgspec.structs import replace

from windward.engine import run_creation
from windward.engine.backfills import is_blocked_by_dag_pause
from windward.engine.run_creation import check_note
from windward.model.access import Permission
from windward.model.errors import NotFoundError, WindwardError
from windward.model.i18n import Phrase
from windward.model.ids import digest
from windward.model.plans import Plan, PlannedRun, Selection
from windward.model.records import Reprocess, Run
from windward.model.states import RunState, RunType, TaskState
from windward.protocol import commands
from windward.protocol.commands import Batch, ClearTaskInstances, MarkRuns, MarkTaskInstances, SetNote
from windward.queries import backfills, dag_code, etags, listings, lookups, plans, runs
from windward.queries.backfills import backfill_status, check_action, check_no_active_backfill
from windward.queries.listings import Op, Page, Search
from windward.queries.runs import FailedTask
from windward.web.core.context import ANY
from windward.web.ui import links
from windward.web.ui.components import params, status
from windward.web.ui.components.forms import EditForm, Pagination, errors_in_field, paginate
from windward.web.ui.components.status import Severity, Status
from windward.web.ui.dags.page import PageSelection, render_dag_tab
from windward.web.ui.i18n import display_state
from windward.web.ui.view import CurrentView, UiRouter, View

router = UiRouter()

FILTERS = ("state", "type", "from", "to", "q", "error", "backfill", "backfill_state")
#: Only this many of the latest failed runs are grouped by error.
MAX_GROUPED = 10_000
ROWS = 50
BACKFILL_DATES_PER_PAGE = 1000
RECENT = timedelta(days=7)


@dataclass
class ErrorGroup:
    """The failed runs whose first failure is the same type of exception, from the same line of the same task."""

    #: A digest of the error, for the query parameter `error`.
    name: str
    #: The failure, DAG and id of the latest such run.
    example: FailedTask
    dag_id: str
    run_id: str
    keys: list[int]


class Row(NamedTuple):
    """One run in the list."""

    run: Run
    status: Status
    versions: list[int]


def run_search(view: View, dag_id: str = ANY, *, by_error: bool = True, date_field: str = "date") -> Search:
    """Return the search for the runs that match the query's filters. The date range applies to `date_field`."""
    form, (start, end) = view.form, view.form.date_range()
    state, run_type = form.choice("state", ["", *RunState]), form.choice("type", ["", *RunType])
    search = view.ctx.narrow_to_dag(Search(), dag_id)
    for field, operator, value in (
        ("state", Op.EQUAL, state),
        ("run_type", Op.EQUAL, run_type),
        (date_field, Op.GTE, start),
        (date_field, Op.LTE, end),
        ("names", Op.LIKE, form.text("q")[:250]),
    ):
        if value:
            search = search.where(field, operator, value)
    if backfill_id := form.number("backfill"):
        search = search.where("run", Op.AMONG, _runs_of_backfill(view, backfill_id))
    if by_error and form.text("error"):
        keys_by_error = {group.name: group.keys for group in _group_by_error(view, search)}
        search = search.where("run", Op.AMONG, keys_by_error.get(form.text("error"), []))
    return search


@router.get("/runs", Permission.READ)
def all_runs(view: CurrentView) -> Response:
    return view.render("runs.html", dag=None, **_table_context(view, ANY))


@router.get("/dags/{dag_id}/runs", Permission.READ)
def dag_runs(view: CurrentView, dag_id: str) -> Response:
    return render_dag_tab(view, PageSelection.of(view, dag_id), "runs", **_table_context(view, dag_id))


def error_groups(view: View, search: Search) -> list[tuple[str, ErrorGroup]]:
    """Return the error groups of the runs that match a search, each with its description."""
    return [(status.describe_failure(view.ctx, group.example), group) for group in _group_by_error(view, search)]


def _group_by_error(view: View, search: Search) -> list[ErrorGroup]:
    """Group the failed runs that match a search by their error, largest group first."""
    tests = search.where("state", Op.EQUAL, RunState.FAILED).criteria
    failed = listings.run_names(view.ctx.tx, Search(tests, limit=MAX_GROUPED))
    failures = runs.first_failures(view.ctx.tx, [key for key, _, _ in failed])
    groups: dict[object, ErrorGroup] = {}
    for key, dag_id, run_id in failed:
        if first := failures.get(key):
            signature = (dag_id, first.task_id, first.failure and first.failure.signature)
            if signature not in groups:
                groups[signature] = ErrorGroup(digest(repr(signature))[:12], first, dag_id, run_id, [])
            groups[signature].keys.append(key)
    return sorted(groups.values(), key=lambda group: -len(group.keys))


def _runs_of_backfill(view: View, key: int) -> list[int]:
    """Return the keys of a backfill's runs. `backfill_state` filters by their result in that backfill."""
    backfill = backfills.by_id(view.ctx.tx, key)
    date_state = view.form.choice("backfill_state", ["", "running", "success", "failed"])
    return backfills.run_keys(view.ctx.tx, backfill, date_state) if backfill else []


def _table_context(view: View, dag_id: str) -> dict[str, Any]:
    form, ctx = view.form, view.ctx
    found, errors, skip = Page[Run]([], 0), [], 0
    with form.catch_errors():
        skip = form.offset("skip")
        found = listings.runs(ctx.tx, Search(run_search(view, dag_id).criteria, ["-run_after"], ROWS, skip))
        if form.text("state") == RunState.FAILED or form.text("error"):
            errors = error_groups(view, run_search(view, dag_id, by_error=False))
    failures = runs.first_failures(ctx.tx, [run.id for run in found.rows])
    versions = dag_code.versions_of_runs(ctx, found.rows)

    def row(run: Run) -> Row:
        if display_state(run) == RunState.FAILED:
            run_status = status.failed_run_status(ctx, run, failures.get(run.id))
        elif run.state is RunState.RUNNING:  # This costs queries, so it is done only for the rows shown.
            run_status = status.running_run_status(ctx, run, failures.get(run.id))
        elif run.state is RunState.SUCCESS and run.id in failures:
            run_status = status.succeeded_run_status(ctx, run, failures[run.id])
        else:
            run_status = Status(Severity.ACTIVE, run.reason.phrase if run.reason else "", links.run(run))
        return Row(run, run_status, [version.number for version in versions[run.id]])

    filters = {name: form.text(name) for name in FILTERS if form.text(name)}
    page = Pagination([row(run) for run in found.rows], skip, found.total, ROWS)
    return {"page": page, "errors": errors, "max_grouped": MAX_GROUPED, "filters": filters}


@router.action("/rerun", Permission.EDIT)
def rerun(view: CurrentView) -> Response:
    """Clear tasks in the named runs, or in the runs that match filters. The default filter is the last week."""
    form, ctx = view.form, view.ctx
    if not any(form.text(name) for name in ("run", "seen", "matching", *FILTERS)):
        form.add(**{"from": view.i18n.to_local(ctx.now - RECENT).date().isoformat(), "ran": "on"})
    plan, older_failures, removed = None, 0, []
    with form.catch_errors():
        if len(form.get_all("dag")) == 1:
            lookups.check_defined(ctx.dag(form.get_all("dag")[0], Permission.EDIT))
        targets = _selections(view, downstream=True)
        removed = [target.dag_id for target in targets if ctx.dag(target.dag_id).removed_at]
        parts = _plan_clears(view, [target for target in targets if target.dag_id not in removed])
        plan = _merge_plans([part for part, _ in parts])
        older_failures = _count_failed_before_range(view)
        if form.is_confirmed(plan.digest):
            ctx.send(Batch([command for part, command in parts if part.runs]))
            notice = Phrase("Re-running {tasks:task} in {runs:run}.", tasks=plan.task_count, runs=len(plan.runs))
            return view.redirect(notice)
    dags = [ctx.dag(dag_id) for dag_id in dict.fromkeys(run.dag_id for run in plan.runs)] if plan else []
    gates = {(dag.dag_id, gate) for dag in dags for gate in lookups.get_graph(ctx.tx, dag.graph).loops}
    restarts_loop = plan and gates and any(_has_several_iterations(run, gates) for run in plan.runs)
    return view.render(
        "dialogs/rerun.html",
        plan=plan,
        dags=dags,
        older_failures=older_failures,
        removed=removed,
        restarts_loop=restarts_loop,
    )


def _has_several_iterations(run: PlannedRun, gates: set[tuple[str, str]]) -> bool:
    """Return whether a run's plan has one of these gates, given by DAG id and task id, in more than one iteration."""
    planned = [task.task_id for task in run.tasks if (run.dag_id, task.task_id) in gates]
    return len(planned) > len(set(planned))


@router.action("/mark", Permission.EDIT)
def mark(view: CurrentView) -> Response:
    """Set the state of the named tasks, or of whole runs if no task is named."""
    form, ctx, plan = view.form, view.ctx, None
    marks_tasks = bool(form.get_all("task") or form.get_all("group"))
    states = ["success", "failed", "skipped" if marks_tasks else "queued"]
    state = form.choice("as", states)
    with form.catch_errors():
        if not any(form.text(name) for name in ("run", "matching")):
            raise WindwardError(Phrase("Select the runs first."))
        parts = [_plan_mark(view, target, state) for target in _selections(view, downstream=False)]
        plan = _merge_plans([part for part, _ in parts])
        if form.is_confirmed(f"{state}{plan.digest}"):
            replies = ctx.send(Batch([command for part, command in parts if part.runs]))
            if skipped := sum(count for reply in replies for count in reply.unwrap(Plan).skip_reasons.values()):
                notice = Phrase("Marked, except for {count:run} in which a task succeeded meanwhile.", count=skipped)
                return view.redirect(notice)
            return view.redirect(Phrase("Marked as {state}.", state=view.i18n.state(state)))
    return view.render("dialogs/mark.html", plan=plan, states=states, state=state, marks_tasks=marks_tasks)


@router.action("/dags/{dag_id}/note", Permission.EDIT)
def note(view: CurrentView, dag_id: str) -> Response:
    form, index = view.form, view.form.map_index()
    run, task_id = view.ctx.run(dag_id, form.text("run")), form.text("task") or None
    current = lookups.get_instance(view.ctx.tx, run, task_id, index)[0].note if task_id else run.note
    edit = EditForm(form, etags.note_etag(view.ctx.tx, current), {"note": view.mask(current)})
    with form.catch_errors():
        if form.is_confirmed():
            etag, text = edit.checked_etag(), edit.unmasked("note", current)
            with errors_in_field("note"):
                check_note(text)
            if text != (current or ""):
                view.ctx.send(SetNote(dag_id, run.run_id, text if text.strip() else None, task_id, index, etag))
            return view.redirect(Phrase("The note is saved."))
    return view.render("dialogs/note.html", edit=edit)


def _selections(view: View, *, downstream: bool) -> list[Selection]:
    """Return the runs and tasks that the form selects, as one selection for each DAG."""
    form, ctx = view.form, view.ctx
    dag_ids = [ctx.dag(dag_id, Permission.EDIT).dag_id for dag_id in form.get_all("dag")]
    run_ids_by_dag: dict[str, list[str]] = defaultdict(list)
    if form.get_all("run"):
        run_ids_by_dag.update(dict.fromkeys(dag_ids[:1], form.get_all("run")))
    elif dag_ids or form.text("matching"):
        found = _matching_runs(view, dag_ids or [dag.dag_id for dag in ctx.dags(Permission.EDIT)])
        if len(found) > plans.MAX_RUNS:
            error = Phrase("One action can change at most {count:run}. Narrow the dates.", count=plans.MAX_RUNS)
            raise WindwardError(error)
        for _, dag_id, run_id in reversed(found):
            run_ids_by_dag[dag_id].append(run_id)
    else:
        raise WindwardError(Phrase("Select the DAGs first."))
    tasks = [(task_id, form.number("map")) for task_id in form.get_all("task")]
    group_ids = form.get_all("group") if dag_ids else []
    for group_id in group_ids:
        if not (members := ctx.graph(ctx.dag(dag_ids[0])).tasks_in(group_id)):
            raise NotFoundError(Phrase("There is no group '{name}'.", name=group_id[:250]))
        tasks += [(task_id, None) for task_id in members]
    options: dict[str, Any] = {name: form.flag(name) for name in ("upstream", "past", "future")}
    options["downstream"] = form.flag("downstream", default=downstream and bool(tasks))
    return [
        Selection(dag_id=dag_id, run_ids=run_ids, tasks=tasks or None, **options)
        for dag_id, run_ids in run_ids_by_dag.items()
    ]


def _matching_runs(view: View, dag_ids: list[str]) -> list[tuple[int, str, str]]:
    """Return the runs that match the form. Its `ran` flag adds runs that ended or are running in the date range."""
    searches = [run_search(view, ANY)]
    if view.form.flag("ran"):
        searches.append(run_search(view, ANY, date_field="end_date"))
        _, end = view.form.date_range()
        if not end or end >= view.ctx.now:
            searches.append(Search.of(state=RunState.RUNNING))
    found = []
    for search in searches:
        tests = search.where("dag_id", Op.AMONG, dag_ids).criteria
        found += listings.run_names(view.ctx.tx, Search(tests, limit=plans.MAX_RUNS + 1))
    return list(dict.fromkeys(found))


def _plan_clears(view: View, targets: list[Selection]) -> list[tuple[Plan, ClearTaskInstances]]:
    """Return the plan and command for each DAG. The scope `any` clears what failed, or everything if nothing did."""
    form = view.form
    only_failed = not form.flag("everything", form.text("scope") == "all")
    targets = [replace(target, only_failed=only_failed) for target in targets]
    parts = [view.ctx.plan_clear(target) for target in targets]
    if form.text("scope") == "any" and not any(part.runs or part.removed_task_ids for part in parts):
        form.add(scope="all")
        return _plan_clears(view, targets)
    return [(part, ClearTaskInstances(target, part.digest)) for target, part in zip(targets, parts, strict=True)]


def _plan_mark(view: View, target: Selection, state: str) -> tuple[Plan, MarkTaskInstances | MarkRuns]:
    ctx = view.ctx
    if target.tasks:
        plan = ctx.check_plan(plans.plan_mark(ctx.tx, target, TaskState(state)))
        return plan, MarkTaskInstances(target, TaskState(state), plan.digest, note=view.form.text("note") or None)
    plan = ctx.check_plan(plans.plan_mark_runs(ctx.tx, target, RunState(state)))
    return plan, MarkRuns(target, RunState(state), plan.digest)


def _merge_plans(parts: list[Plan]) -> Plan:
    consumers = sorted({dag_id for part in parts for dag_id in part.consumers})
    removed = sorted({task_id for part in parts for task_id in part.removed_task_ids})
    return Plan(runs=[run for part in parts for run in part.runs], consumers=consumers, removed_task_ids=removed)


def _count_failed_before_range(view: View) -> int:
    start, _ = view.form.date_range()
    if not start or view.form.text("matching") or view.form.get_all("run"):
        return 0
    search = Search.of(state=RunState.FAILED).where("dag_id", Op.AMONG, view.form.get_all("dag"))
    search = search.where("date", Op.LT, start)
    count = listings.runs(view.ctx.tx, Search(search.criteria, limit=0)).total
    if view.form.flag("ran"):
        ran = [*search.criteria, *run_search(view, ANY, date_field="end_date").criteria]
        count -= listings.runs(view.ctx.tx, Search(ran, limit=0)).total
    return count


@router.get("/backfills", Permission.READ)
def list_backfills(view: CurrentView) -> Response:
    tx = view.ctx.tx
    page = paginate(view.form, backfills.list_backfills(tx), ROWS)
    statuses = {backfill.id: backfill_status(tx, backfill) for backfill in page.rows}
    dags = [dag for dag in view.ctx.current_dags(Permission.EDIT) if run_creation.has_time_schedule(dag)]
    return view.render("backfills.html", page=page, statuses=statuses, dags=dags)


@router.get("/backfills/{key}", Permission.READ)
def show_backfill(view: CurrentView, key: int) -> Response:
    backfill, tx = view.ctx.backfill(key), view.ctx.tx
    page = paginate(view.form, backfills.dates_with_states(tx, backfill), BACKFILL_DATES_PER_PAGE)
    failed_runs = Search().where("run", Op.AMONG, backfills.run_keys(tx, backfill, "failed"))
    return view.render(
        "backfill.html",
        backfill=backfill,
        dag=view.ctx.dag(backfill.dag_id),
        backfill_status=backfill_status(tx, backfill),
        retryable=len(backfills.retryable_dates(tx, backfill)),
        page=page,
        runs={run.id: run for run in runs.runs_by_key(tx, [item.run for item, _ in page.rows if item.run])},
        errors=error_groups(view, failed_runs),
    )


@router.action("/backfills/{key}/{action}", Permission.EDIT)
def update_backfill(view: CurrentView, key: int, action: Literal["pause", "unpause", "cancel", "retry"]) -> Response:
    backfill, tx = view.ctx.backfill(key, Permission.EDIT), view.ctx.tx
    dag, is_allowed = view.ctx.dag(backfill.dag_id), False
    with view.form.catch_errors():
        check_action(tx, backfill, dag, action)
        is_allowed = True
        if view.form.is_confirmed():
            view.ctx.send(commands.UpdateBackfill(key, action))
            return view.redirect(to=f"/backfills/{key}")
    return view.render(
        "dialogs/backfill_action.html",
        backfill=backfill,
        dag=dag,
        action=action,
        is_allowed=is_allowed,
        is_dag_paused=is_blocked_by_dag_pause(backfill, dag) and not backfill.ended_at,
        backfill_status=backfill_status(tx, backfill),
        retryable=len(backfills.retryable_dates(tx, backfill)),
    )


@router.action("/backfill", Permission.EDIT)
def create_backfill(view: CurrentView) -> Response:
    form, ctx = view.form, view.ctx
    dag = ctx.dag(form.required("dag"), Permission.EDIT)
    fields, plan = params.param_fields(view, dag.spec.params), None
    with form.catch_errors():
        lookups.check_defined(dag)
        check_no_active_backfill(ctx.tx, dag.dag_id)
        start, end = form.date_range()
        if start and end:
            request = ctx.backfill_request(
                dag,
                start=start,
                end=end,
                task_ids=form.get_all("task"),
                conf=params.read_conf(view, fields),
                reprocess=form.choice("mode", Reprocess),
                max_active_runs=form.number("at_once"),
                backwards=form.text("order") == "backwards",
            )
            plan = ctx.check_plan(plans.plan_backfill(ctx.tx, request, ctx.now))
            if form.is_confirmed(plan.digest):
                key = ctx.send(commands.CreateBackfill(request, plan.digest))
                return view.redirect(Phrase("The backfill has started."), to=f"/backfills/{key}")
    return view.render("dialogs/backfill.html", dag=dag, graph=ctx.graph(dag), param_fields=fields, plan=plan)
