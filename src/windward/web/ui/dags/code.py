"""The Code tab, which shows and compares the versions of a DAG's source, and the Docs tab."""

import difflib
import re
from collections import Counter
from functools import lru_cache

from fastapi import Response
from markupsafe import Markup, escape
from msgspec.structs import replace
from pygments.token import Comment, Keyword, Name, Number, Operator, String

from windward.lint import cross_dag
from windward.model.access import Permission
from windward.model.reasons import Finding
from windward.model.records import Attempt, Dag, TaskKey
from windward.queries import dag_code, lookups, runs, visibility
from windward.queries.lookups import DagVersion
from windward.web.ui.components.forms import paginate
from windward.web.ui.dags.page import PageSelection, render_dag_tab
from windward.web.ui.view import CurrentView, UiRouter, View

router = UiRouter()

LINES = 3000
VERSIONS = 100
#: Counting a version's runs reads their attempts, so it goes back only this many runs.
MAX_RUNS_COUNTED = 1000
#: A longer file is neither highlighted nor compared.
MAX_FILE_LENGTH = 300_000
_TOKEN_CLASSES = {
    Comment: "c",
    String: "s",
    Number: "n",
    Keyword: "k",
    Operator.Word: "k",
    Name.Decorator: "f",
    Name.Function: "f",
    Name.Class: "f",
}


@router.get("/dags/{dag_id}/code", Permission.READ)
def code(view: CurrentView, dag_id: str) -> Response:
    selection, ctx, form = PageSelection.of(view, dag_id), view.ctx, view.form
    dag, attempt, known_versions = selection.dag, _selected_attempt(view, selection), ctx.versions(dag_id)
    run_version = None
    if selection.run and attempt:
        run_version = dag_code.version_of_attempt(ctx, selection.run, attempt)
    elif selection.run and selection.run_is_explicit:
        run_version = max(dag_code.versions_of_run(ctx, selection.run), default=None)
    version, base, files, changes = None, None, dict[str, str](), {}
    with form.catch_errors():
        number = form.number("version") or (run_version.number if run_version else None)
        version = dag_code.get_version(ctx, dag, number)
        files = dag_code.source_files(ctx, dag, version)
        if form.number("base"):
            base = dag_code.get_version(ctx, dag, form.number("base"))
            changes = _diff_files(view, dag_code.source_files(ctx, dag, base), files)
    names = {dag_code.short_path(ctx, path): path for path in files}
    frames = attempt.failure.frames if attempt and attempt.failure and version == run_version else ()
    frame = frames[0] if frames else None
    path = names.get(form.text("file")) or (frame.path if frame and frame.path in files else next(iter(files), ""))
    text = files.get(path, "")
    lines = _highlight_python(text) if path.endswith(".py") and len(text) <= MAX_FILE_LENGTH else text.split("\n")
    marked_line = frame.line if frame and frame.path == path else _find_task_line(text, selection.task_id)
    found = _findings(view, dag, files) if known_versions and version == known_versions[-1] else []
    newest_first = known_versions[::-1]
    position = newest_first.index(version) if version else 0
    run_counts, runs_counted = _run_counts(view, dag)
    return render_dag_tab(
        view,
        selection,
        "code",
        known_versions=known_versions,
        versions=paginate(form, newest_first, VERSIONS, position, parameter="versions"),
        run_counts=run_counts,
        runs_counted=runs_counted,
        version=version,
        run_version=run_version,
        attempt=attempt,
        base=base,
        changes=changes,
        names=names,
        path=path,
        page=paginate(form, lines, LINES, (marked_line or 1) - 1),
        marked_line=marked_line,
        findings=[finding for finding in found if finding.path == path],
        other_findings=[(dag_code.short_path(ctx, finding.path), finding) for finding in found if finding.path != path],
    )


@router.get("/dags/{dag_id}/docs", Permission.READ)
def docs(view: CurrentView, dag_id: str) -> Response:
    selection = PageSelection.of(view, dag_id)
    documented = [spec for spec in view.ctx.graph(selection.dag).spec.tasks if spec.doc]
    return render_dag_tab(view, selection, "docs", page=paginate(view.form, documented, 50))


def _run_counts(view: View, dag: Dag) -> tuple[Counter[DagVersion], int | None]:
    """Return how many runs used each version, and the number of runs counted if that was not all of them."""
    found = runs.list_runs(view.ctx.tx, dag.dag_id, limit=MAX_RUNS_COUNTED + 1)
    by_run = dag_code.versions_of_runs(view.ctx, found[:MAX_RUNS_COUNTED])
    counts = Counter(version for versions in by_run.values() for version in versions)
    return counts, MAX_RUNS_COUNTED if len(found) > MAX_RUNS_COUNTED else None


def _findings(view: View, dag: Dag, files: dict[str, str]) -> list[Finding]:
    """Return the lint findings for a DAG, masked, without those that a comment in the source silences."""
    tx, lines = view.ctx.tx, {path: text.split("\n") for path, text in files.items()}
    linter = cross_dag.CrossDagLinter(tx, view.ctx.settings, may=view.ctx.may)
    file = lookups.get_file(tx, dag.path)
    with visibility.unrestricted(tx):  # A hidden DAG may trigger or feed this one. The linter never names it.
        found = {*(file.findings if file else ()), *linter.of_dag(dag)}
    return [
        replace(finding, message=view.mask(finding.message))
        for finding in sorted(found)
        if not any(map(cross_dag.is_silenced, lines.get(finding.path, [])[finding.line - 1 : finding.line]))
    ]


def _selected_attempt(view: View, selection: PageSelection) -> Attempt | None:
    """Return the attempt that the task's panel shows for the same selection."""
    tx, run, task_id = view.ctx.tx, selection.run, selection.task_id
    task = runs.worst_instance(tx, run.id, task_id) if run and task_id else None
    if not task:
        return None
    key = TaskKey(task.run, task.task_id, task.map_index if selection.map_index is None else selection.map_index)
    return selection.attempt_among(runs.attempts(tx, task.run, task.task_id).get(key, []))


def _find_task_line(text: str, task_id: str | None) -> int | None:
    """Search the source for the line that defines a task. Line numbers are not stored for each version."""
    if not task_id:
        return None
    name = re.escape(re.sub(r"__\d+$", "", task_id.rpartition(".")[2]))
    for pattern in (rf"""task_id\s*=\s*["']{name}["']""", rf"\bdef {name}\(", rf"""["']{name}["']"""):
        if found := re.search(pattern, text):
            return text.count("\n", 0, found.start()) + 1
    return None


@lru_cache(maxsize=16)
def _highlight_python(text: str) -> list[str]:
    from pygments.lexers.python import PythonLexer  # Few pages need it.

    lines = [""]
    for kind, piece in PythonLexer(stripnl=False).get_tokens(text):
        style = next((style for token, style in _TOKEN_CLASSES.items() if kind[: len(token)] == token), None)
        first, *rest = (
            f'<span class="{style}">{escape(part)}</span>' if style and part else str(escape(part))
            for part in piece.split("\n")
        )
        lines[-1] += first
        lines += rest
    return [Markup(line) for line in lines[:-1]]


def _diff_files(view: View, old: dict[str, str], new: dict[str, str]) -> dict[str, list[str] | None]:
    """Return the lines of a unified diff for each changed file, or None for a file that is too long to compare."""
    diffs: dict[str, list[str] | None] = {}
    for path in new | old:
        before, after = old.get(path, ""), new.get(path, "")
        if before != after:
            lines = difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="")
            is_too_long = max(len(before), len(after)) > MAX_FILE_LENGTH
            diffs[dag_code.short_path(view.ctx, path)] = None if is_too_long else list(lines)[2:]
    return diffs
