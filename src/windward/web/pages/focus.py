"""The DAG, run, task and try that an address selects. They carry from tab to tab."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from windward.engine.graph import Graph
from windward.model.records import UNMAPPED, Attempt, Dag, Run, TaskInstance
from windward.store import runs, summaries
from windward.web.pages import links
from windward.web.pages.view import View


@dataclass(frozen=True)
class Focus:
    dag: Dag
    #: The selected run, or else the latest.
    run: Run | None
    run_is_chosen: bool
    #: The graph of `run`, which the DAG may no longer have. With no run, the DAG's.
    graph: Graph
    task_id: str | None
    #: The mapped instance on show.
    map_index: int | None
    #: Whether the user selected a whole mapped task, and the page picked the instance to show.
    all_instances: bool
    try_number: int | None

    @classmethod
    def of(cls, view: View, dag_id: str, *, with_panel: bool = False) -> "Focus":
        """Read the selection from the address.

        A task's panel writes its run and its mapped instance into the address, so that a live update cannot
        replace what is being read.
        """
        visit, form = view.visit, view.form
        dag, task_id = visit.dag(dag_id), form.text("task") or None
        run = _selected_run(view, dag, task_id)
        graph = visit.graph(run or dag)
        map_index = form.number("map")
        task = runs.telling(visit.tx, run.id, task_id) if run and task_id and with_panel else None
        if run and task:
            if not form.text("run"):
                view.settle(run=run.run_id)
            if map_index is None and task.map_index != UNMAPPED:
                map_index = task.map_index
                view.settle(map=str(map_index), instances="all")
        return cls(
            dag=dag,
            run=run,
            run_is_chosen=bool(form.text("run")),
            graph=graph,
            task_id=task_id,
            map_index=map_index,
            all_instances=form.text("instances") == "all",
            try_number=form.number("try"),
        )

    @property
    def graph_is_outdated(self) -> bool:
        return self.run is not None and self.run.graph != self.dag.graph

    def shows(self, task: TaskInstance) -> bool:
        return task.task_id == self.task_id and self.map_index in (None, task.map_index)

    def attempt_among(self, attempts: Sequence[Attempt]) -> Attempt | None:
        """Return the selected try, or else the last."""
        selected = [attempt for attempt in attempts if attempt.try_number == self.try_number]
        return next(reversed(selected or attempts), None)

    def without_run(self, view: View) -> "Focus":
        """Return the same selection on the DAG's current graph, with no run's states."""
        return replace(self, run=None, run_is_chosen=False, graph=view.visit.graph(self.dag))

    def link(self, tab: str, /, **changes: Any) -> str:
        """Return the address of a tab with this selection."""
        selection: dict[str, Any] = {"run": self.run.run_id if self.run and self.run_is_chosen else None}
        if "task" not in changes:
            instances = "all" if self.all_instances else None
            selection |= {"task": self.task_id, "map": self.map_index, "instances": instances, "try": self.try_number}
        return links.dag(self.dag.dag_id, tab, **selection | changes)


def _selected_run(view: View, dag: Dag, task_id: str | None) -> Run | None:
    """Return the run that the address names, or else the latest. For a removed task, the latest that had it."""
    visit = view.visit
    if run_id := view.form.text("run"):
        return visit.run(dag.dag_id, run_id)
    if task_id and task_id not in visit.graph(dag).tasks:
        last_with_task = summaries.last_with(visit.tx, dag.dag_id, task_id)
        if last_with_task:
            return last_with_task
    return next(iter(runs.listing(visit.tx, dag.dag_id, limit=1)), None)


def selecting(view: View, **chosen: Any) -> str:
    """Return this page's address with another selection, and without what belonged to the last one."""
    forgotten = dict.fromkeys(("task", "map", "instances", "try", "line", "before", "after", "find", "keys"))
    return view.link(**forgotten | chosen)
