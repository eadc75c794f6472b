"""A DAG's source, version by version, and its documents."""

import difflib
import re
from collections import Counter
from functools import lru_cache

from fastapi import Response
from markupsafe import Markup, escape
from msgspec.structs import replace
from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Name, Number, Operator, String

from windward.lint import cross_dag
from windward.model.access import Permission
from windward.model.findings import Finding
from windward.model.records import Attempt, Dag, TaskKey
from windward.queries import dag_code, lookups, runs, visibility
from windward.queries.lookups import DagVersion
from windward.web.core.security import requires
from windward.web.ui.components.forms import paginate
from windward.web.ui.dags import page
from windward.web.ui.dags.selection import PageSelection
from windward.web.ui.view import CurrentView, View, ui_router

router = ui_router()

LINES = 3000
VERSIONS = 100
#: Counting a version's runs reads their attempts, so it goes back only this many runs.
MOST_RUNS_COUNTED = 1000
#: A larger file is shown plain, and is not compared.
MOST_CHARACTERS = 300_000
_STYLES = {
    Comment: "c",
    String: "s",
    Number: "n",
    Keyword: "k",
    Operator.Word: "k",
    Name.Decorator: "f",
    Name.Function: "f",
    Name.Class: "f",
}


@router.get("/dags/{dag_id}/code")
@requires(Permission.READ)
def code(view: CurrentView, dag_id: str) -> Response:
    focus, ctx, form = PageSelection.of(view, dag_id), view.ctx, view.form
    dag, attempt, known = focus.dag, _attempt(view, focus), ctx.versions(dag_id)
    ran = None
    if focus.run and attempt:
        ran = dag_code.version_of_attempt(ctx, focus.run, attempt)
    elif focus.run and focus.run_is_chosen:
        ran = max(dag_code.versions_of_run(ctx, focus.run), default=None)
    version, base, files, changes = None, None, dict[str, str](), {}
    with form.attempt():
        version = dag_code.get_version(ctx, dag, form.number("version") or (ran.number if ran else None))
        files = dag_code.source_files(ctx, dag, version)
        if form.number("base"):
            base = dag_code.get_version(ctx, dag, form.number("base"))
            changes = _changes(view, dag_code.source_files(ctx, dag, base), files)

    names = {dag_code.short_path(ctx, path): path for path in files}
    frame = (
        attempt.failure.frames[0] if attempt and attempt.failure and attempt.failure.frames and version == ran else None
    )
    path = names.get(form.text("file")) or (frame.path if frame and frame.path in files else next(iter(files), ""))
    text = files.get(path, "")
    marked = frame.line if frame and frame.path == path else _line_of(text, focus.task_id) if focus.task_id else None
    found = _findings(view, dag, files) if known and version == known[-1] else []
    newest_first = known[::-1]
    position = newest_first.index(version) if version else 0
    run_counts, runs_counted = _run_counts(view, dag)
    return page.render_dag_tab(
        view,
        focus,
        "code",
        known_versions=known,
        versions=paginate(form, newest_first, VERSIONS, position, parameter="versions"),
        run_counts=run_counts,
        runs_counted=runs_counted,
        version=version,
        ran=ran,
        attempt=attempt,
        base=base,
        changes=changes,
        names=names,
        path=path,
        page=paginate(form, _highlighted(text) if path.endswith(".py") else text.split("\n"), LINES, (marked or 1) - 1),
        marked=marked,
        findings=[each for each in found if each.path == path],
        elsewhere=[(dag_code.short_path(ctx, each.path), each) for each in found if each.path != path],
    )


@router.get("/dags/{dag_id}/docs")
@requires(Permission.READ)
def docs(view: CurrentView, dag_id: str) -> Response:
    focus = PageSelection.of(view, dag_id)
    documented = [spec for spec in view.ctx.graph(focus.dag).spec.tasks if spec.doc]
    return page.render_dag_tab(
        view,
        focus,
        "docs",
        page=paginate(view.form, documented, 50),
        path=dag_code.short_path(view.ctx, focus.dag.path),
    )


def _run_counts(view: View, dag: Dag) -> tuple[Counter[DagVersion], int | None]:
    """Return how many runs ran each version, and how many runs were counted unless that was all of them."""
    found = runs.list_runs(view.ctx.tx, dag.dag_id, limit=MOST_RUNS_COUNTED + 1)
    by_run = dag_code.versions_of_runs(view.ctx, found[:MOST_RUNS_COUNTED])
    counts = Counter(version for ran in by_run.values() for version in ran)
    return counts, MOST_RUNS_COUNTED if len(found) > MOST_RUNS_COUNTED else None


def _findings(view: View, dag: Dag, files: dict[str, str]) -> list[Finding]:
    tx, lines = view.ctx.tx, {path: text.split("\n") for path, text in files.items()}
    examiner = cross_dag.CrossDagLinter(tx, view.ctx.settings, may=view.ctx.may)
    file = lookups.get_file(tx, dag.path)
    with visibility.unrestricted(tx):  # A hidden DAG may trigger or feed this one. The examiner names none.
        found = {*(file.findings if file else ()), *examiner.of_dag(dag)}
    return [
        replace(each, message=view.masked(each.message))
        for each in sorted(found)
        if not any(map(cross_dag.is_silenced, lines.get(each.path, [])[each.line - 1 : each.line]))
    ]


def _attempt(view: View, focus: PageSelection) -> Attempt | None:
    """Return the attempt that the task's panel shows for the same selection."""
    tx, run, task_id = view.ctx.tx, focus.run, focus.task_id
    task = runs.worst_instance(tx, run.id, task_id) if run and task_id else None
    if not task:
        return None
    key = TaskKey(task.run, task.task_id, task.map_index if focus.map_index is None else focus.map_index)
    return focus.attempt_among(runs.attempts(tx, task.run, task.task_id).get(key, []))


def _line_of(text: str, task_id: str) -> int | None:
    """Found by name, since a task's line is not kept for each version."""
    name = re.escape(re.sub(r"__\d+$", "", task_id.rpartition(".")[2]))
    for pattern in (rf"""task_id\s*=\s*["']{name}["']""", rf"\bdef {name}\(", rf"""["']{name}["']"""):
        if found := re.search(pattern, text):
            return text.count("\n", 0, found.start()) + 1
    return None


def _highlighted(text: str) -> list[str]:
    return text.split("\n") if len(text) > MOST_CHARACTERS else _as_python(text)


@lru_cache(maxsize=16)
def _as_python(text: str) -> list[str]:
    lines = [""]
    for kind, piece in PythonLexer(stripnl=False).get_tokens(text):
        style = next((style for known, style in _STYLES.items() if kind[: len(known)] == known), None)
        first, *rest = (
            f'<span class="{style}">{escape(part)}</span>' if style and part else str(escape(part))
            for part in piece.split("\n")
        )
        lines[-1] += first
        lines += rest
    return [Markup(line) for line in lines[:-1]]


def _changes(view: View, old: dict[str, str], new: dict[str, str]) -> dict[str, list[str] | None]:
    """For each file that differs, the lines of a unified diff. None for one that is too large."""
    found: dict[str, list[str] | None] = {}
    for path in new | old:
        if (before := old.get(path, "")) != (after := new.get(path, "")):
            lines = difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="")
            found[dag_code.short_path(view.ctx, path)] = (
                list(lines)[2:] if max(len(before), len(after)) <= MOST_CHARACTERS else None
            )
    return found
