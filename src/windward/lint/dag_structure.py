"""Lint rules for a DAG's structure: skipped joins, tasks outside their setup and teardown, and moving start dates."""

import ast
import functools
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from windward.engine.trigger_rules import SKIP, StateCounts, evaluate_rule
from windward.lint import functions, syntax
from windward.model.findings import Finding, LintRule
from windward.model.schedules import Never
from windward.model.spec import DagSpec
from windward.model.states import TriggerRule
from windward.sdk.arguments import iterable_to_list
from windward.sdk.definitions.branching import BranchMixIn
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.serialization import topological_sort

#: Tasks looked at in one DAG, over all its branches and their choices.
_BUDGET = 200_000
_WANT_EVERY_ARM = (TriggerRule.ALL_SUCCESS, TriggerRule.NONE_SKIPPED)


def always_skipped(dag: DAG) -> Iterator[Finding]:
    branches = [
        (task, choices) for task in dag.tasks if len(task.downstream_task_ids) > 1 and (choices := _choices(task))
    ]
    order = {task.task_id: index for index, task in enumerate(topological_sort(dag))} if branches else {}
    budget = _BUDGET
    for branch, choices in branches:
        below = sorted(branch.get_flat_relatives(), key=lambda task: order[task.task_id])
        if (budget := budget - len(below) * len(choices)) < 0:
            return
        always = set.intersection(*(_skipped(branch, below, chosen) for chosen in choices))
        joins = set[str]()  # With all that follows one, which is skipped for the same cause.
        for task in below:
            parents = task.upstream_task_ids
            is_a_join = len(parents - {branch.task_id}) > 1 and task.trigger_rule in _WANT_EVERY_ARM
            if is_a_join and task.task_id in always and not parents <= always and parents.isdisjoint(joins):
                message = (
                    f"Task {task.task_id!r} is always skipped, since {branch.task_id!r} leaves out one of its "
                    "upstream tasks whatever it picks. Give it trigger_rule='none_failed_min_one_success'."
                )
                yield Finding(task.defined_at.path, task.defined_at.line, LintRule.SKIPPED_JOIN, message, is_error=True)
                joins.add(task.task_id)
            elif not parents.isdisjoint(joins):
                joins.add(task.task_id)


def _skipped(branch: BaseOperator, below: list[BaseOperator], chosen: set[str]) -> set[str]:
    """If every task that runs succeeds."""
    followed, skipped = set(chosen), set[str]()
    for task in below:
        parents = task.upstream_task_ids
        if not followed.isdisjoint(parents):
            followed.add(task.task_id)
        count = len(parents & skipped)
        is_left_out = branch.task_id in parents and task.task_id not in followed
        if (
            is_left_out
            or evaluate_rule(task.trigger_rule, StateCounts(success=len(parents) - count, skipped=count)) is SKIP
        ):
            skipped.add(task.task_id)
    return skipped


def _choices(task: BaseOperator) -> list[set[str]] | None:
    """Each set of tasks that it can pick. None if it is no branch, or there is no telling."""
    own = vars(task)
    if "follow_task_ids_if_true" in own:
        named: list[list[Any]] = [
            iterable_to_list(own["follow_task_ids_if_true"]),
            iterable_to_list(own.get("follow_task_ids_if_false")),
        ]
    elif isinstance(task, BranchMixIn) and not task.is_mapped:
        chooser = _Chooser(task)
        named = chooser.picks_among(syntax.results(chooser.function))
    else:
        return None
    dag, groups = task.dag, task.dag.task_group_dict
    if not named or any(name not in dag.task_dict and name not in groups for names in named for name in names):
        return None
    return [
        {each.task_id for name in names for each in (groups[name].roots if name in groups else [dag.task_dict[name]])}
        for names in named
    ]


class _Chooser:
    """Reads from a branch's source what it can return. `...` stands for what cannot be told."""

    def __init__(self, branch: BaseOperator) -> None:
        self._branch, self._followed = branch, set[str]()
        self.function = functions.callable_of(branch) or getattr(branch, "choose_branch", None)

    def picks_among(self, values: Iterable[ast.expr | None]) -> list[list[Any]]:
        return [names for value in values for names in self._picks(value)]

    def _picks(self, value: ast.expr | None) -> list[list[Any]]:
        match value:
            case None | ast.Constant(None):
                return [[]]
            case ast.Constant(name):
                return [[name]]
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                picks = [self._picks(item) for item in items]
                is_fixed = all(len(each) == 1 for each in picks)
                return [[name for each in picks for name in each[0]]] if is_fixed else [[...]]
            case ast.IfExp(_, one, other):
                return self.picks_among([one, other])
            case ast.Subscript(ast.Dict(_, items)):
                return self.picks_among(items)
            case ast.Call(_, [ast.List(items) | ast.Tuple(items)]) if syntax.last_name(value) == "choice":
                return self.picks_among(items)
            case ast.Name(name):
                return self._picks_by_name(name)
            case ast.JoinedStr() | ast.Attribute(attr="task_id") | ast.Call(ast.Attribute(attr="choice")):
                # It is one id. That of a group could stand for several children.
                is_plain = all(child.task_group is self._branch.task_group for child in self._branch.downstream_list)
                return [[child] for child in self._branch.downstream_task_ids] if is_plain else [[...]]
        return [[...]]

    def _picks_by_name(self, name: str) -> list[list[Any]]:
        if isinstance(outer := syntax.outer_value(self.function, name), str):
            return [[outer]]
        found = syntax.definition(self.function)
        nodes = list(ast.walk(found[1])) if found and name not in self._followed else []
        given = [
            node.value for node in nodes if isinstance(node, ast.Assign) and [*map(ast.unparse, node.targets)] == [name]
        ]
        # A loop or an argument may give it another value, and a list may grow.
        uses = sum(isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store) for node in nodes)
        uses += sum(isinstance(node, ast.arg) and node.arg == name for node in nodes)
        if not given or uses > len(given) or any(isinstance(each, ast.List | ast.Set) for each in given):
            return [[...]]
        self._followed.add(name)
        picks = self.picks_among(given)
        self._followed.remove(name)
        return picks


def unwired_work(dag: DAG) -> Iterator[Finding]:
    """Yield a finding for each task that is not between the setups and the teardowns of its block."""
    reported = set()
    for scope in reversed(dag.scopes):
        work = [task for task in scope.tasks if task.get_dag() is dag and not task.is_setup and not task.is_teardown]
        for end in scope.setups_and_teardowns:
            wired = end.get_flat_relative_ids(upstream=end.is_teardown)
            for task in work:
                if task.task_id in wired or task.task_id in reported:
                    continue
                reported.add(task.task_id)
                if end.is_teardown:
                    problem = f"teardown {end.task_id!r} does not wait for it"
                else:
                    problem = f"it does not wait for setup {end.task_id!r}"
                message = (
                    f"Task {task.task_id!r} is in the `with` block of line {scope.defined_at.line}, but {problem}, "
                    "as in Airflow. Put it between the block's setup and teardown with >>."
                )
                yield Finding(task.defined_at.path, task.defined_at.line, LintRule.OUTSIDE_SCOPE, message)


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
            yield Finding(start.path, start.node.lineno, LintRule.MOVING_START_DATE, message)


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
        self._files = syntax.file_and_local_imports(path)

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
    for node in ast.walk(syntax.syntax_tree(path)):
        match node:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                found.setdefault(ast.unparse(target), []).append(value)
    return found


@functools.cache
def _at_the_top(path: str) -> set[ast.expr]:
    """The values of the assignments that are sure to be made, and in their order."""
    return {node.value for node in syntax.syntax_tree(path).body if isinstance(node, ast.Assign)}


@functools.cache
def _results(path: str) -> dict[str, list[ast.expr]]:
    found: dict[str, list[ast.expr]] = {}
    for function in syntax.functions_in(path).values():
        found.setdefault(function.name, []).extend(filter(None, syntax.returned_by(function)))
    return found
