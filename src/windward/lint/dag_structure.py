"""A `start_date` that is different at each load."""

import ast
import functools
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from windward.model.findings import Finding, Mistake
from windward.model.schedules import Never
from windward.model.spec import DagSpec
from windward.runner import survey
from windward.runner.checks import syntax
from windward.sdk.dag import DAG

_CLOCKS = frozenset({"now", "utcnow", "today", "yesterday", "tomorrow", "days_ago"})
#: Names and calls that are followed from one argument.
_MAX_DEPTH = 6


class _Code(NamedTuple):
    path: str
    node: ast.expr


def moving(dag: DAG, spec: DagSpec) -> Iterator[Finding]:
    if not spec.timing.start:
        return
    # With no schedule it only has to lie before the moment of a trigger.
    is_now = (datetime.now(UTC) - spec.timing.start) < timedelta(minutes=1)
    if isinstance(spec.timing.schedule, Never) and not is_now:
        return
    tracer = _Tracer(dag.defined_at.path)
    starts = [start for call in _calls_that_made(*dag.defined_at) for start in tracer.starts_in(call)][:1]
    for path, line in {task.defined_at for task in dag.tasks if task.start_date != dag.start_date}:
        calls = (_Code(path, each) for each in syntax.calls_by_line(path).get(line, ()))
        starts += [start for call in calls for start in tracer.starts_in(call) if "task_id" in _entries(call.node)]
    for start in starts:
        if clock := tracer.clock_in(start):
            message = (
                f"start_date comes from {clock}(), so it moves at each load, and runs can be missed or "
                "come up empty. Use a fixed date, with catchup=False if the past is not to be run."
            )
            yield Finding(start.path, start.node.lineno, Mistake.MOVING_START_DATE, message)


def _calls_that_made(path: str, line: int) -> list[_Code]:
    """`DAG(...)` on that line, or the `@dag(...)` of the function that the line calls."""
    calls = syntax.calls_by_line(path).get(line, [])
    called = {syntax.last_name(each.func) for each in calls}
    decorators = (d for each in syntax.functions_in(path).values() if each.name in called for d in each.decorator_list)
    found = [each for each in calls if syntax.last_name(each.func).endswith("DAG")]
    return [_Code(path, each) for each in found or decorators if syntax.last_name(each).lower().endswith("dag")]


class _Tracer:
    """Follows values through the names and functions of a file, and of the user's files that it imports."""

    def __init__(self, path: str) -> None:
        self._files = survey.files_behind(path)

    def starts_in(self, code: _Code, depth: int = 0) -> Iterator[_Code]:
        """What a call or a dict has as `start_date`, with the one that counts first."""
        entries = _entries(code.node)
        set_later = _assignments(code.path).get(f"{syntax.dotted(code.node)}['start_date']", ())
        yield from (_Code(code.path, each) for each in (*set_later, entries.get("start_date")) if each)
        inner = [_Code(code.path, each) for each in (*_merged(code.node), entries.get("default_args")) if each]
        for each in (*inner, *self._meanings(code)) if depth < _MAX_DEPTH else ():
            yield from self.starts_in(each, depth + 1)

    def clock_in(self, code: _Code, depth: int = 0) -> str | None:
        node = code.node
        if isinstance(node, ast.Attribute) and node.attr in ("tzinfo", "tz", "timezone"):
            return None
        if isinstance(node, ast.Call) and (syntax.last_name(node) in _CLOCKS or syntax.dotted(node) == "time.time"):
            return syntax.last_name(node)
        if isinstance(node, ast.Subscript):
            key = node.slice.value if isinstance(node.slice, ast.Constant) else None
            dicts = self._meanings(_Code(code.path, node.value)) if depth < _MAX_DEPTH else []
            items = [_Code(path, item) for path, each in dicts if (item := _entries(each).get(key))]
            return self.clock_in(items[0], depth + 1) if items else None
        children = (each.value if isinstance(each, ast.keyword) else each for each in ast.iter_child_nodes(node))
        further = [(_Code(code.path, each), depth) for each in children if isinstance(each, ast.expr)]
        further += [(each, depth + 1) for each in self._meanings(code)] if depth < _MAX_DEPTH else []
        return next(filter(None, (self.clock_in(*each) for each in further)), None)

    def _meanings(self, code: _Code) -> list[_Code]:
        """What a name stands for, or what a call returns. Nothing if that is not clear."""
        path, node = code
        if not isinstance(node, ast.Name | ast.Attribute | ast.Call):
            return []
        name = syntax.last_name(node)
        if isinstance(node, ast.Name) and (function := _taker_of(path, node)):
            return [each for file in self._files for each in _arguments(file, function, name)]
        look_up = _results if isinstance(node, ast.Call) else _assignments
        own = look_up(path).get(name, [])
        if isinstance(node, ast.Name) and len(own) > 1 and set(own) <= _at_the_top(path):
            own = sorted((each for each in own if each.lineno < node.lineno), key=lambda each: each.lineno)[-1:]
        found = [_Code(path, each) for each in own]
        found = found or [_Code(file, each) for file in self._files for each in look_up(file).get(name, [])]
        return found if len(found) == 1 else []


def _entries(node: ast.AST) -> dict[object, ast.expr]:
    if isinstance(node, ast.Dict):
        return {
            key.value: value for key, value in zip(node.keys, node.values, strict=True) if isinstance(key, ast.Constant)
        }
    return {each.arg: each.value for each in node.keywords} if isinstance(node, ast.Call) else {}


def _merged(node: ast.expr) -> list[ast.expr]:
    """The dicts that go into it, the last first."""
    match node:
        case ast.Dict(keys, values):
            return [value for key, value in zip(keys, values, strict=True) if key is None][::-1]
        case ast.BinOp(left, ast.BitOr(), right):
            return [right, left]
        case ast.Call(ast.Attribute(original, "copy"), []):
            return [original]
        case ast.Call(keywords=keywords):
            return [each.value for each in keywords if each.arg is None][::-1]
    return []


def _taker_of(path: str, name: ast.Name) -> syntax.Function | None:
    """The function whose parameter it is."""
    around = (
        each for each in syntax.functions_in(path).values() if each.lineno <= name.lineno <= (each.end_lineno or 0)
    )
    takers = (f for f in around if name.id in (each.arg for each in (*f.args.args, *f.args.kwonlyargs)))
    return max(takers, key=lambda each: each.lineno, default=None)


def _arguments(path: str, function: syntax.Function, parameter: str) -> Iterator[_Code]:
    for call in (call for some in syntax.calls_by_line(path).values() for call in some):
        if syntax.last_name(call.func) == function.name:
            given = dict(zip((each.arg for each in function.args.args), call.args, strict=False))
            if value := given.get(parameter) or _entries(call).get(parameter):
                yield _Code(path, value)


@functools.cache
def _assignments(path: str) -> dict[str, list[ast.expr]]:
    found: dict[str, list[ast.expr]] = {}
    for node in ast.walk(survey.tree_of(path)):
        match node:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                found.setdefault(ast.unparse(target), []).append(value)
    return found


@functools.cache
def _at_the_top(path: str) -> set[ast.expr]:
    """The values of the assignments that are sure to be made, and in their order."""
    return {node.value for node in survey.tree_of(path).body if isinstance(node, ast.Assign)}


@functools.cache
def _results(path: str) -> dict[str, list[ast.expr]]:
    found: dict[str, list[ast.expr]] = {}
    for function in syntax.functions_in(path).values():
        found.setdefault(function.name, []).extend(filter(None, syntax.returned_by(function)))
    return found
