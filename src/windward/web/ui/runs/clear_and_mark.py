"""Re-running, marking and notes. Each shows its plan, and then carries out that plan or nothing."""

from collections import defaultdict
from datetime import timedelta
from typing import Any

from fastapi import Response
from msgspec.structs import replace

from windward.engine.run_creation import check_note
from windward.model.access import Permission
from windward.model.errors import NotFoundError, WindwardError
from windward.model.i18n import Phrase
from windward.model.plans import Plan, Selection
from windward.model.states import RunState, TaskState
from windward.protocol.commands import Batch, ClearTaskInstances, MarkRuns, MarkTaskInstances, SetNote
from windward.queries import etags, listings, lookups, plans
from windward.queries.listings import Op, Search
from windward.web.core.context import ANY
from windward.web.core.security import requires
from windward.web.ui.components.forms import EditForm, errors_in_field
from windward.web.ui.runs import listing
from windward.web.ui.view import GET_AND_POST, CurrentView, View, ui_router

router = ui_router()

RECENT = timedelta(days=7)
_REACH = ("upstream", "downstream", "past", "future")


@router.api_route("/rerun", methods=GET_AND_POST)
@requires(Permission.EDIT)
def rerun(view: CurrentView) -> Response:
    """Of named runs; or of those that match some filters, and by default those dated or run in the last week."""
    form, ctx, plan, older, removed = view.form, view.ctx, None, 0, []
    by_default = not any(form.text(name) for name in ("run", "seen", "matching", *listing.FILTERS))
    if by_default:
        form.assume(**{"from": view.words.local(ctx.now - RECENT).date().isoformat(), "ran": "on"})
    with form.attempt():
        if len(form.every("dag")) == 1:
            lookups.check_defined(ctx.dag(form.every("dag")[0], Permission.EDIT))
        selected = _selections(view, downstream=True)
        removed = [each.dag_id for each in selected if ctx.dag(each.dag_id).removed_at]
        chosen, parts = _clearing(view, [each for each in selected if each.dag_id not in removed])
        plan = _joined(parts)
        older = _failed_before(view)
        if form.confirms(plan.digest):
            ctx.send(
                Batch(
                    [
                        ClearTaskInstances(each, part.digest)
                        for each, part in zip(chosen, parts, strict=True)
                        if part.runs
                    ]
                )
            )
            return view.done(
                Phrase("Re-running {tasks:task} in {runs:run}.", tasks=plan.task_count, runs=len(plan.runs))
            )
    dags = [ctx.dag(dag_id) for dag_id in dict.fromkeys(run.dag_id for run in plan.runs)] if plan else []
    return view.page("sheets/rerun.html", plan=plan, dags=dags, older=older, removed=removed)


@router.api_route("/mark", methods=GET_AND_POST)
@requires(Permission.EDIT)
def mark(view: CurrentView) -> Response:
    """Tasks if any are named, and else whole runs."""
    form, ctx, plan = view.form, view.ctx, None
    of_tasks = bool(form.every("task") or form.every("group"))
    states = ["success", "failed", "skipped" if of_tasks else "queued"]
    state = form.choice("as", states)
    with form.attempt():
        if not any(form.text(name) for name in ("run", "matching")):
            raise WindwardError(Phrase("Select the runs first."))
        parts = [_marking(view, each, state) for each in _selections(view, downstream=False)]
        plan = _joined([part for part, _ in parts])
        if form.confirms(f"{state}{plan.digest}"):
            ctx.send(Batch([command for part, command in parts if part.runs]))
            return view.done(Phrase("Marked as {state}.", state=view.words.state(state)))
    return view.page("sheets/mark.html", plan=plan, states=states, state=state, of_tasks=of_tasks)


@router.api_route("/dags/{dag_id}/note", methods=GET_AND_POST)
@requires(Permission.EDIT)
def note(view: CurrentView, dag_id: str) -> Response:
    form, index = view.form, view.form.map_index()
    run, task_id = view.ctx.run(dag_id, form.text("run")), form.text("task") or None
    current = lookups.get_instance(view.ctx.tx, run, task_id, index)[0].note if task_id else run.note
    edit = EditForm(form, etags.note_etag(view.ctx.tx, current), {"note": view.masked(current)})
    with form.attempt():
        if form.confirms():
            etag, text = edit.checked_etag(), edit.unmasked("note", current)
            with errors_in_field("note"):
                check_note(text)
            if text != (current or ""):
                view.ctx.send(SetNote(dag_id, run.run_id, text if text.strip() else None, task_id, index, etag))
            return view.done(Phrase("The note is saved."))
    return view.page("sheets/note.html", edit=edit)


def _selections(view: View, *, downstream: bool) -> list[Selection]:
    """One for each DAG."""
    form, ctx = view.form, view.ctx
    dag_ids = [ctx.dag(dag_id, Permission.EDIT).dag_id for dag_id in form.every("dag")]
    named: dict[str, list[str]] = defaultdict(list)
    if form.every("run"):
        named.update(dict.fromkeys(dag_ids[:1], form.every("run")))
    elif dag_ids or form.text("matching"):
        if len(found := _matching(view, dag_ids or [dag.dag_id for dag in ctx.dags(Permission.EDIT)])) > plans.MAX_RUNS:
            raise WindwardError(
                Phrase(
                    "That is more than {count:run}, the limit of one action. Narrow the dates.", count=plans.MAX_RUNS
                )
            )
        for _, dag_id, run_id in reversed(found):
            named[dag_id].append(run_id)
    else:
        raise WindwardError(Phrase("Select the DAGs first."))
    tasks = [(task_id, form.number("map")) for task_id in form.every("task")]
    for group_id in form.every("group") if dag_ids else ():
        if not (inside := ctx.graph(ctx.dag(dag_ids[0])).tasks_in(group_id)):
            raise NotFoundError(Phrase("There is no group '{name}'.", name=group_id[:250]))
        tasks += [(task_id, None) for task_id in inside]
    reach: dict[str, Any] = {
        name: form.flag(name, downstream and name == "downstream" and bool(tasks)) for name in _REACH
    }
    return [
        Selection(dag_id=dag_id, run_ids=run_ids, tasks=tasks or None, **reach) for dag_id, run_ids in named.items()
    ]


def _matching(view: View, dag_ids: list[str]) -> list[tuple[int, str, str]]:
    """With `ran`, also the runs of any date that ended in the range, or are still running in it."""
    searches = [listing.run_search(view, ANY)]
    if view.form.flag("ran"):
        searches.append(listing.run_search(view, ANY, timed_by="end_date"))
        if not (end := view.form.dates()[1]) or end >= view.ctx.now:
            searches.append(Search.of(state=RunState.RUNNING))
    limited = (Search(each.where("dag_id", Op.AMONG, dag_ids).tests, limit=plans.MAX_RUNS + 1) for each in searches)
    return list(dict.fromkeys(found for each in limited for found in listings.run_names(view.ctx.tx, each)))


def _clearing(view: View, selected: list[Selection]) -> tuple[list[Selection], list[Plan]]:
    """The scope `any` means what has failed, or everything if nothing has."""
    form, ctx = view.form, view.ctx
    only_failed = not form.flag("everything", form.text("scope") == "all")
    chosen = [replace(each, only_failed=only_failed) for each in selected]
    parts = [ctx.plan_clear(each) for each in chosen]
    if form.text("scope") == "any" and not any(part.runs or part.removed_task_ids for part in parts):
        form.assume(scope="all")
        return _clearing(view, selected)
    return chosen, parts


def _marking(view: View, chosen: Selection, state: str) -> tuple[Plan, MarkTaskInstances | MarkRuns]:
    ctx = view.ctx
    if chosen.tasks:
        plan = ctx.check_plan(plans.plan_mark(ctx.tx, chosen, TaskState(state)))
        return plan, MarkTaskInstances(chosen, TaskState(state), plan.digest, note=view.form.text("note") or None)
    plan = ctx.check_plan(plans.plan_mark_runs(ctx.tx, chosen, RunState(state)))
    return plan, MarkRuns(chosen, RunState(state), plan.digest)


def _joined(parts: list[Plan]) -> Plan:
    consumers = sorted({dag_id for part in parts for dag_id in part.consumers})
    gone = sorted({task_id for part in parts for task_id in part.removed_task_ids})
    return Plan(runs=[run for part in parts for run in part.runs], consumers=consumers, removed_task_ids=gone)


def _failed_before(view: View) -> int:
    """How many failed runs the range leaves out at its start."""
    if not (start := view.form.dates()[0]) or view.form.text("matching") or view.form.every("run"):
        return 0
    search = (
        Search.of(state=RunState.FAILED).where("dag_id", Op.AMONG, view.form.every("dag")).where("date", Op.LT, start)
    )
    count = listings.runs(view.ctx.tx, Search(search.tests, limit=0)).total
    if view.form.flag("ran"):
        ran = [*search.tests, *listing.run_search(view, ANY, timed_by="end_date").tests]
        count -= listings.runs(view.ctx.tx, Search(ran, limit=0)).total
    return count
