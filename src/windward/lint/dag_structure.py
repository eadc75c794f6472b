"""Lint rules for a DAG's structure: skipped joins, tasks outside their setup and teardown, and moving start dates."""

import ast
import functools
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from windward.engine.state import StateCounts
from windward.engine.trigger_rules import SKIP, evaluate_rule
from windward.lint import syntax
from windward.model.reasons import Finding, LintRule
from windward.model.schedules import Never
from windward.model.spec import DagSpec
from windward.model.states import TriggerRule
from windward.sdk.arguments import iterable_to_list
from windward.sdk.definitions.branching import BranchMixIn
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.operator import BaseOperator

#: The most tasks to visit in one DAG, over all of its branches and their choices.
_MAX_VISITS = 200_000
_RULES_NEEDING_ALL = (TriggerRule.ALL_SUCCESS, TriggerRule.NONE_SKIPPED)
_CLOCKS = frozenset({"now", "utcnow", "today", "yesterday", "tomorrow", "days_ago"})
#: How many names and calls are followed from one argument.
_MAX_DEPTH = 6


def always_skipped_joins(dag: DAG) -> Iterator[Finding]:
    """Yield a finding for each task that joins the paths of a branch, and is skipped whichever path is taken."""
    forks = (task for task in dag.tasks if len(task.downstream_task_ids) > 1)
    branches = [(task, choices) for task in forks if (choices := _choices(task))]
    order = {task.task_id: index for index, task in enumerate(dag.topological_sort())} if branches else {}
    budget = _MAX_VISITS
    for branch, choices in branches:
        downstream = sorted(branch.get_flat_relatives(), key=lambda task: order[task.task_id])
        budget -= len(downstream) * len(choices)
        if budget < 0:
            return
        always = set.intersection(*(_skipped_tasks(branch, downstream, chosen) for chosen in choices))
        joins = set[str]()  # Also the tasks after a join, which are skipped for the same reason.
        for task in downstream:
            parents = task.upstream_task_ids
            is_a_join = len(parents - {branch.task_id}) > 1 and task.trigger_rule in _RULES_NEEDING_ALL
            if is_a_join and task.task_id in always and not parents <= always and parents.isdisjoint(joins):
                message = (
                    f"Task {task.task_id!r} is always skipped, since {branch.task_id!r} leaves out one of its "
                    "upstream tasks whatever it picks. Give it trigger_rule='none_failed_min_one_success'."
                )
                yield Finding(task.defined_at.path, task.defined_at.line, LintRule.SKIPPED_JOIN, message, is_error=True)
                joins.add(task.task_id)
            elif not parents.isdisjoint(joins):
                joins.add(task.task_id)


def _skipped_tasks(branch: BaseOperator, downstream: list[BaseOperator], chosen: set[str]) -> set[str]:
    """Return the tasks that are skipped if the branch picks `chosen` and every task that runs succeeds."""
    followed, skipped = set(chosen), set[str]()
    for task in downstream:
        parents = task.upstream_task_ids
        if not followed.isdisjoint(parents):
            followed.add(task.task_id)
        count = len(parents & skipped)
        is_left_out = branch.task_id in parents and task.task_id not in followed
        upstream = StateCounts(success=len(parents) - count, skipped=count)
        if is_left_out or evaluate_rule(task.trigger_rule, upstream) is SKIP:
            skipped.add(task.task_id)
    return skipped


def _choices(task: BaseOperator) -> list[set[str]] | None:
    """Return each set of tasks that a branch can pick. None if the task is not a branch, or its choices are unknown."""
    attributes = vars(task)
    if "follow_task_ids_if_true" in attributes:
        named = [iterable_to_list(attributes.get(f"follow_task_ids_if_{answer}")) for answer in ("true", "false")]
    elif isinstance(task, BranchMixIn) and not task.is_mapped:
        reader = _BranchReader(task)
        named = reader.picks_among(syntax.results_of_callable(reader.function))
    else:
        return None
    dag, groups = task.dag, task.dag.task_group_dict
    if not named or any(name not in dag.task_dict and name not in groups for names in named for name in names):
        return None
    return [
        {root.task_id for name in names for root in (groups[name].roots if name in groups else [dag.task_dict[name]])}
        for names in named
    ]


class _BranchReader:
    """Reads from a branch's source which task ids it can return. `...` stands for an unknown value."""

    def __init__(self, branch: BaseOperator) -> None:
        self._branch, self._followed = branch, set[str]()
        self.function = syntax.callable_of(branch) or getattr(branch, "choose_branch", None)

    def picks_among(self, values: Iterable[ast.expr | None]) -> list[list[Any]]:
        """Return each list of task ids that any of these expressions can give."""
        return [names for value in values for names in self._picks(value)]

    def _picks(self, value: ast.expr | None) -> list[list[Any]]:
        match value:
            case None | ast.Constant(None):
                return [[]]
            case ast.Constant(name):
                return [[name]]
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                picks = [self._picks(item) for item in items]
                is_fixed = all(len(options) == 1 for options in picks)
                return [[name for options in picks for name in options[0]]] if is_fixed else [[...]]
            case ast.IfExp(_, one, other):
                return self.picks_among([one, other])
            case ast.Subscript(ast.Dict(_, items)):
                return self.picks_among(items)
            case ast.Call(_, [ast.List(items) | ast.Tuple(items)]) if syntax.last_name(value) == "choice":
                return self.picks_among(items)
            case ast.Name(name):
                return self._picks_by_name(name)
            case ast.JoinedStr() | ast.Attribute(attr="task_id") | ast.Call(ast.Attribute(attr="choice")):
                # The branch returns a single id, but a group's id could stand for several tasks.
                is_plain = all(child.task_group is self._branch.task_group for child in self._branch.downstream_list)
                return [[child] for child in self._branch.downstream_task_ids] if is_plain else [[...]]
        return [[...]]

    def _picks_by_name(self, name: str) -> list[list[Any]]:
        outer = syntax.outer_value(self.function, name)
        if isinstance(outer, str):
            return [[outer]]
        found = syntax.find_definition(self.function)
        nodes = list(ast.walk(found[1])) if found and name not in self._followed else []
        assigned = [
            node.value for node in nodes if isinstance(node, ast.Assign) and [*map(ast.unparse, node.targets)] == [name]
        ]
        # A loop or an argument may give it another value, and a list may grow.
        uses = sum(isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store) for node in nodes)
        uses += sum(isinstance(node, ast.arg) and node.arg == name for node in nodes)
        if not assigned or uses > len(assigned) or any(isinstance(value, ast.List | ast.Set) for value in assigned):
            return [[...]]
        self._followed.add(name)
        picks = self.picks_among(assigned)
        self._followed.remove(name)
        return picks


def tasks_outside_scope(dag: DAG) -> Iterator[Finding]:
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


class _Expression(NamedTuple):
    path: str
    node: ast.expr


def moving_start_dates(dag: DAG, spec: DagSpec) -> Iterator[Finding]:
    """Yield a finding for each `start_date` that comes from the clock, and so changes at each parse."""
    if not spec.timing.start:
        return
    # With no schedule, the start date only has to be earlier than the time of a trigger.
    is_now = (datetime.now(UTC) - spec.timing.start) < timedelta(minutes=1)
    if isinstance(spec.timing.schedule, Never) and not is_now:
        return
    tracer = _ValueTracer(dag.defined_at.path)
    starts = [start for call in _dag_calls(*dag.defined_at) for start in tracer.starts_in(call)][:1]
    for path, line in {task.defined_at for task in dag.tasks if task.start_date != dag.start_date}:
        for call in syntax.calls_by_line(path).get(line, ()):
            if "task_id" in _entries(call):
                starts += tracer.starts_in(_Expression(path, call))
    for start in starts:
        if clock := tracer.clock_in(start):
            message = (
                f"start_date comes from {clock}(), so it moves at each load, and runs can be missed or "
                "come up empty. Use a fixed date, with catchup=False if the past is not to be run."
            )
            yield Finding(start.path, start.node.lineno, LintRule.MOVING_START_DATE, message)


def _dag_calls(path: str, line: int) -> list[_Expression]:
    """Return the `DAG(...)` on a line, or the `@dag(...)` of the function that the line calls."""
    calls = syntax.calls_by_line(path).get(line, [])
    called = {syntax.last_name(call.func) for call in calls}
    functions = [function for function in syntax.functions_in(path).values() if function.name in called]
    decorators = [decorator for function in functions for decorator in function.decorator_list]
    constructors = [call for call in calls if syntax.last_name(call.func).endswith("DAG")]
    candidates = constructors or decorators
    return [_Expression(path, node) for node in candidates if syntax.last_name(node).lower().endswith("dag")]


class _ValueTracer:
    """Follows values through the names and functions of a file, and of the user's files that it imports."""

    def __init__(self, path: str) -> None:
        self._files = syntax.file_and_local_imports(path)

    def starts_in(self, code: _Expression, depth: int = 0) -> Iterator[_Expression]:
        """Yield the `start_date` values of a call or a dict, the one that takes effect first."""
        entries = _entries(code.node)
        set_later = _assignments(code.path).get(f"{syntax.dotted_name(code.node)}['start_date']", ())
        for value in filter(None, (*set_later, entries.get("start_date"))):
            yield _Expression(code.path, value)
        if depth < _MAX_DEPTH:
            nodes = (*_merged(code.node), entries.get("default_args"))
            nested = [_Expression(code.path, node) for node in nodes if node]
            for source in (*nested, *self._resolve(code)):
                yield from self.starts_in(source, depth + 1)

    def clock_in(self, code: _Expression, depth: int = 0) -> str | None:
        """Return the name of the clock function that the expression's value comes from, if any."""
        node = code.node
        if isinstance(node, ast.Attribute) and node.attr in ("tzinfo", "tz", "timezone"):
            return None
        reads_clock = syntax.last_name(node) in _CLOCKS or syntax.dotted_name(node) == "time.time"
        if isinstance(node, ast.Call) and reads_clock:
            return syntax.last_name(node)
        if isinstance(node, ast.Subscript):
            key = node.slice.value if isinstance(node.slice, ast.Constant) else None
            dicts = self._resolve(_Expression(code.path, node.value)) if depth < _MAX_DEPTH else []
            items = [_Expression(path, _entries(value)[key]) for path, value in dicts if key in _entries(value)]
            return self.clock_in(items[0], depth + 1) if items else None
        children = (child.value if isinstance(child, ast.keyword) else child for child in ast.iter_child_nodes(node))
        parts = [(_Expression(code.path, child), depth) for child in children if isinstance(child, ast.expr)]
        if depth < _MAX_DEPTH:
            parts += [(value, depth + 1) for value in self._resolve(code)]
        return next(filter(None, (self.clock_in(*part) for part in parts)), None)

    def _resolve(self, code: _Expression) -> list[_Expression]:
        """Return what a name stands for, or what a call returns. Empty if that is ambiguous."""
        path, node = code
        if not isinstance(node, ast.Name | ast.Attribute | ast.Call):
            return []
        name = syntax.last_name(node)
        if isinstance(node, ast.Name) and (function := _function_with_parameter(path, node)):
            return [value for file in self._files for value in _arguments(file, function, name)]
        look_up = _return_values if isinstance(node, ast.Call) else _assignments
        local = look_up(path).get(name, [])
        if isinstance(node, ast.Name) and len(local) > 1 and set(local) <= _top_level_values(path):
            earlier = [value for value in local if value.lineno < node.lineno]
            local = sorted(earlier, key=lambda value: value.lineno)[-1:]
        found = [_Expression(path, value) for value in local]
        found = found or [_Expression(file, value) for file in self._files for value in look_up(file).get(name, [])]
        return found if len(found) == 1 else []


def _entries(node: ast.AST) -> dict[object, ast.expr]:
    """Return a dict's items with constant keys, or a call's keyword arguments."""
    if isinstance(node, ast.Dict):
        items = zip(node.keys, node.values, strict=True)
        return {key.value: value for key, value in items if isinstance(key, ast.Constant)}
    return {keyword.arg: keyword.value for keyword in node.keywords} if isinstance(node, ast.Call) else {}


def _merged(node: ast.expr) -> list[ast.expr]:
    """Return the dicts that are merged into a dict or a call, the last one first."""
    match node:
        case ast.Dict(keys, values):
            return [value for key, value in zip(keys, values, strict=True) if key is None][::-1]
        case ast.BinOp(left, ast.BitOr(), right):
            return [right, left]
        case ast.Call(ast.Attribute(original, "copy"), []):
            return [original]
        case ast.Call(keywords=keywords):
            return [keyword.value for keyword in keywords if keyword.arg is None][::-1]
    return []


def _function_with_parameter(path: str, name: ast.Name) -> syntax.Function | None:
    """Return the innermost function around a name that has it as a parameter."""
    candidates = []
    for function in syntax.functions_in(path).values():
        parameters = [parameter.arg for parameter in (*function.args.args, *function.args.kwonlyargs)]
        if function.lineno <= name.lineno <= (function.end_lineno or 0) and name.id in parameters:
            candidates.append(function)
    return max(candidates, key=lambda function: function.lineno, default=None)


def _arguments(path: str, function: syntax.Function, parameter: str) -> Iterator[_Expression]:
    """Yield the values that the calls in a file pass for one parameter of a function."""
    for call in syntax.calls_in(path):
        if syntax.last_name(call.func) == function.name:
            positional = dict(zip((argument.arg for argument in function.args.args), call.args, strict=False))
            if value := positional.get(parameter) or _entries(call).get(parameter):
                yield _Expression(path, value)


@functools.cache
def _assignments(path: str) -> dict[str, list[ast.expr]]:
    """Return the values that a file assigns, by the text of their target."""
    found: dict[str, list[ast.expr]] = {}
    for node in ast.walk(syntax.syntax_tree(path)):
        match node:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                found.setdefault(ast.unparse(target), []).append(value)
    return found


@functools.cache
def _top_level_values(path: str) -> set[ast.expr]:
    """Return the values of a file's top-level assignments, which always run, and in order."""
    return {node.value for node in syntax.syntax_tree(path).body if isinstance(node, ast.Assign)}


@functools.cache
def _return_values(path: str) -> dict[str, list[ast.expr]]:
    """Return the expressions that a file's functions return, by function name."""
    found: dict[str, list[ast.expr]] = {}
    for function in syntax.functions_in(path).values():
        found.setdefault(function.name, []).extend(filter(None, syntax.returned_by(function)))
    return found
