"""A task that joins the arms of a branch, and is skipped whichever arm is taken."""

import ast
from collections.abc import Iterable, Iterator
from typing import Any

from windward.engine.rules import SKIP, Tally, judge
from windward.model.findings import Finding, Mistake
from windward.model.states import TriggerRule
from windward.runner.checks import functions, syntax
from windward.sdk.arguments import listed
from windward.sdk.dag import DAG
from windward.sdk.describing import in_order
from windward.sdk.operator import BaseOperator
from windward.sdk.skipping import BranchMixIn

#: Tasks looked at in one DAG, over all its branches and their choices.
_BUDGET = 200_000
_WANT_EVERY_ARM = (TriggerRule.ALL_SUCCESS, TriggerRule.NONE_SKIPPED)


def always_skipped(dag: DAG) -> Iterator[Finding]:
    branches = [
        (task, choices) for task in dag.tasks if len(task.downstream_task_ids) > 1 and (choices := _choices(task))
    ]
    order = {task.task_id: index for index, task in enumerate(in_order(dag))} if branches else {}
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
                yield Finding(task.defined_at.path, task.defined_at.line, Mistake.SKIPPED_JOIN, message, is_error=True)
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
        if is_left_out or judge(task.trigger_rule, Tally(success=len(parents) - count, skipped=count)) is SKIP:
            skipped.add(task.task_id)
    return skipped


def _choices(task: BaseOperator) -> list[set[str]] | None:
    """Each set of tasks that it can pick. None if it is no branch, or there is no telling."""
    own = vars(task)
    if "follow_task_ids_if_true" in own:
        named: list[list[Any]] = [listed(own["follow_task_ids_if_true"]), listed(own.get("follow_task_ids_if_false"))]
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
