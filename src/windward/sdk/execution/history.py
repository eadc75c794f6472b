"""Query the server for DAG runs and task instances. Tasks never read the database themselves."""

from typing import Any

from windward.model.loops import Position
from windward.model.states import RunState, RunType
from windward.protocol.jobs import RunInfo, TaskInfo
from windward.protocol.task_api import DagOutline, FindRuns, FindTasks, GetDagOutline
from windward.sdk import dates, runtime
from windward.sdk.arguments import iterable_to_list

#: What a task logs in place of the details of a hidden DAG.
NO_DETAILS = "The details are left out, since some users who see this log may not see that DAG."


def runs_query(
    dag_id: Any,
    run_ids: Any = None,
    logical_dates: Any = None,
    states: Any = None,
    run_types: Any = None,
    **bounds: Any,
) -> FindRuns:
    """Build a query for runs. Each filter is one value or several; `bounds` are `start`, `end`, `before` and `last`."""
    kinds = (str.__str__(kind).replace("dataset", "asset") for kind in iterable_to_list(run_types))
    return FindRuns(
        dag_ids=list(map(str.__str__, iterable_to_list(dag_id))),
        run_ids=list(map(str.__str__, iterable_to_list(run_ids))),
        logical_dates=list(map(dates.to_stdlib_utc, iterable_to_list(logical_dates))),
        states=list(map(RunState, iterable_to_list(states))),
        run_types=list(map(RunType, kinds)),
        start=dates.to_stdlib_utc(bounds.get("start")),
        end=dates.to_stdlib_utc(bounds.get("end")),
        before=dates.to_stdlib_utc(bounds.get("before")),
        last=bounds.get("last"),
    )


def find_runs(dag_id: Any, *filters: Any, **more: Any) -> list[RunInfo]:
    """Return the runs that match the arguments of `runs_query`, oldest first."""
    return runtime.ask(runs_query(dag_id, *filters, **more))


def find_tasks(
    runs: FindRuns, task_ids: Any = None, group_id: str | None = None, map_index: int | None = None, states: Any = None
) -> list[tuple[RunInfo, TaskInfo]]:
    """Return the matching task instances of the given runs, each with its run."""
    wanted = None if task_ids is None else list(map(str.__str__, iterable_to_list(task_ids)))
    if group_id:
        outline = runtime.ask(GetDagOutline(runs.dag_ids[0]))
        wanted = [*(wanted or ()), *(outline.groups.get(group_id, ()) if outline else ())]
    allowed = {state or "none" for state in iterable_to_list(states)}
    return [
        (run, task)
        for run, tasks in runtime.ask(FindTasks(runs, wanted))
        for task in tasks
        if map_index in (None, Position.of(task.map_index).map_index) and (not allowed or task.state in allowed)
    ]


def find_outline(dag_id: str, own_dag_id: str) -> DagOutline | None:
    """Return a DAG's outline, which says whether it is hidden from some users who may see `own_dag_id`."""
    return runtime.ask(GetDagOutline(str.__str__(dag_id), str.__str__(own_dag_id)))
