"""A `start_date` that is different at each load."""

import ast
import functools
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from windward.model.findings import Finding, Mistake
from windward.model.schedules import Never
from windward.model.spec import DagSpec
from windward.runner import survey
from windward.runner.checks import syntax
from windward.sdk.dag import DAG

_CLOCKS = frozenset({"now", "utcnow", "today", "yesterday", "tomorrow", "days_ago"})


def moving(dag: DAG, spec: DagSpec) -> Iterator[Finding]:
    path, line = dag.defined_at
    if not spec.timing.start or not (call := _call_that_made(path, line)):
        return
    files, given = tuple(survey.files_behind(path)), _entries(call)
    values = [(path, given["start_date"])] if "start_date" in given else []
    for file, defaults in _meanings(path, given.get("default_args"), files) if not values else ():
        values += [(file, value) for name, value in _entries(defaults).items() if name == "start_date"]
    for file, value in values[:1]:
        # With no schedule it only has to lie before the moment of a trigger.
        is_now = (datetime.now(UTC) - spec.timing.start) < timedelta(minutes=1)
        if not (clock := _clock_in(file, value, files)) or (isinstance(spec.timing.schedule, Never) and not is_now):
            continue
        message = (
            f"start_date comes from {clock}(), so it moves at each load, and runs can be missed or "
            "come up empty. Use a fixed date, with catchup=False if the past is not to be run."
        )
        yield Finding(file, value.lineno, Mistake.MOVING_START_DATE, message)


def _call_that_made(path: str, line: int) -> ast.Call | None:
    """`DAG(...)` on that line, or the `@dag(...)` of the function that the line calls."""
    calls = syntax.calls_by_line(path).get(line, [])
    if direct := next((each for each in calls if syntax.last_name(each.func).endswith("DAG")), None):
        return direct
    called = {syntax.last_name(each.func) for each in calls}
    decorators = (d for each in syntax.functions_in(path).values() if each.name in called for d in each.decorator_list)
    return next((each for each in decorators if isinstance(each, ast.Call) and syntax.last_name(each) == "dag"), None)


def _entries(node: ast.AST) -> dict[object, ast.expr]:
    if isinstance(node, ast.Dict):
        return {
            key.value: value for key, value in zip(node.keys, node.values, strict=True) if isinstance(key, ast.Constant)
        }
    return {each.arg: each.value for each in node.keywords} if isinstance(node, ast.Call) else {}


def _meanings(path: str, node: ast.expr | None, files: tuple[str, ...]) -> list[tuple[str, ast.expr]]:
    """What a name stands for, if it is assigned just once. Anything else stands for itself."""
    if not isinstance(node, ast.Name | ast.Attribute):
        return [(path, node)] if node else []
    name = syntax.last_name(node)
    found = [(path, each) for each in _assignments(path).get(name, [])]
    found = found or [(file, each) for file in files for each in _assignments(file).get(name, [])]
    return found if len(found) == 1 else []


def _clock_in(path: str, value: ast.expr, files: tuple[str, ...], depth: int = 0) -> str | None:
    for node in ast.walk(value):
        clock = syntax.last_name(node) if isinstance(node, ast.Call) and syntax.last_name(node) in _CLOCKS else None
        if isinstance(node, ast.Name) and depth < 4:
            meant = (_clock_in(file, each, files, depth + 1) for file, each in _meanings(path, node, files))
            clock = next(meant, None)
        if clock:
            return clock
    return None


@functools.cache
def _assignments(path: str) -> dict[str, list[ast.expr]]:
    found: dict[str, list[ast.expr]] = {}
    for node in ast.walk(survey.tree_of(path)):
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                found.setdefault(name, []).append(value)
    return found
