"""Which tasks of a run a selection means."""

from collections.abc import Iterable, Sequence

from windward.engine.graph import Graph
from windward.model.plans import Selection
from windward.model.reasons import Why
from windward.model.records import UNMAPPED, TaskInstance
from windward.model.states import BAD, FINAL, TaskState

_RUNNING = (TaskState.QUEUED, TaskState.RUNNING)

#: For each task, its map indexes; None is all of them.
Reach = dict[str, set[int] | None]


def reach_of(selection: Selection, graph: Graph, *, with_setups: bool) -> Reach | None:
    """None is every task. Clearing work also clears the setups that it needs, and their teardowns."""
    if selection.tasks is None:
        return None
    reach: Reach = {}
    named = [(task_id, index) for task_id, index in selection.tasks if task_id in graph.tasks]
    for index in {index for _, index in named}:
        starts = [task_id for task_id, each in named if each == index]
        around = graph.upstream_of(starts) if selection.upstream else set()
        around |= graph.downstream_of(starts) if selection.downstream else set()
        for task_id in starts:
            _add(reach, task_id, index)
        for task_id in around:
            follows_index = index is not None and any(graph.in_step(task_id, start) for start in starts)
            _add(reach, task_id, index if follows_index else None)
    for task_id in setups_and_teardowns(reach, graph) if with_setups else ():
        reach.setdefault(task_id, None)
    return reach


def chosen(selection: Selection, reach: Reach | None, instances: Iterable[TaskInstance]) -> list[TaskInstance]:
    states = [*(BAD if selection.only_failed else ()), *(_RUNNING if selection.only_running else ())]
    covered = (each for each in instances if _covers(reach, each))
    return [each for each in covered if not states or each.state in states or (selection.only_failed and cut_off(each))]


def cut_off(instance: TaskInstance) -> bool:
    """It is skipped only because its run was marked failed."""
    return bool(instance.reason and instance.reason.why is Why.RUN_MARKED)


def with_resources(
    again: Sequence[TaskInstance], graph: Graph, instances: Sequence[TaskInstance]
) -> list[TaskInstance]:
    """Tasks that are to run again, and each setup of theirs whose teardown has run, with that teardown."""
    ran = {each.task_id for each in instances if each.state in (*_RUNNING, TaskState.SUCCESS, TaskState.FAILED)}
    needed = set()
    for setup in _setups_of({each.task_id for each in again} & graph.tasks.keys(), graph):
        if not ran.isdisjoint(teardowns := _teardowns_of([setup], graph)):
            needed |= {setup, *teardowns}
    keys = {each.key for each in again}
    return [*again, *(each for each in instances if each.task_id in needed and each.key not in keys)]


def teardowns_owed(graph: Graph, instances: Sequence[TaskInstance]) -> set[str]:
    """Those that still run when the run is marked failed. With no work left to fail, the mark is meant for them."""
    known = [each for each in instances if each.task_id in graph.tasks]
    unfinished = {each.task_id for each in known if each.state not in FINAL}
    work = (name for name in unfinished if not graph.tasks[name].is_teardown)
    if not any(all(graph.tasks[child].is_teardown for child in graph.children[name]) for name in work):
        return set()
    set_up = {each.task_id for each in known if graph.tasks[each.task_id].is_setup and each.state is TaskState.SUCCESS}
    return _teardowns_of(set_up, graph) & unfinished


def blocked_by(marked: Sequence[TaskInstance], graph: Graph, instances: Iterable[TaskInstance]) -> list[TaskInstance]:
    """What failed downstream of tasks that are being marked, and is to be tried again."""
    below = graph.downstream_of({each.task_id for each in marked} & graph.tasks.keys())
    keys = {each.key for each in marked}
    return [
        each
        for each in instances
        if each.task_id in below and (each.state in BAD or cut_off(each)) and each.key not in keys
    ]


def _add(reach: Reach, task_id: str, index: int | None) -> None:
    indexes = reach.get(task_id, set())
    reach[task_id] = None if index is None or indexes is None else indexes | {index}


def _covers(reach: Reach | None, instance: TaskInstance) -> bool:
    if reach is None or instance.task_id not in reach:
        return reach is None
    indexes = reach[instance.task_id]
    return indexes is None or instance.map_index in indexes or instance.map_index == UNMAPPED


def setups_and_teardowns(task_ids: Iterable[str], graph: Graph) -> set[str]:
    setups = _setups_of(task_ids, graph)
    return setups | _teardowns_of(setups, graph)


def _setups_of(task_ids: Iterable[str], graph: Graph) -> set[str]:
    """A teardown needs none: run again, it is for the resource that is there."""
    work = (name for name in task_ids if not graph.tasks[name].is_teardown)
    near = {each for name in work for each in (name, *graph.parents[name], *graph.setups.get(name, ()))}
    return {name for name in near if graph.tasks[name].is_setup}


def _teardowns_of(setups: Iterable[str], graph: Graph) -> set[str]:
    return {child for name in setups for child in graph.children[name] if graph.tasks[child].is_teardown}
