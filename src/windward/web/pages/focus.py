"""The DAG, run and task that an address selects. They carry from tab to tab."""

from dataclasses import dataclass
from typing import Any

from windward.engine.graph import Graph
from windward.model.records import Dag, Run
from windward.store import runs, summaries
from windward.web.pages import links
from windward.web.pages.view import View


@dataclass(frozen=True)
class Focus:
    dag: Dag
    #: The selected run, or else the latest.
    run: Run | None
    run_is_chosen: bool
    #: That of the run.
    graph: Graph
    task_id: str | None
    map_index: int | None

    @classmethod
    def of(cls, view: View, dag_id: str, *, with_panel: bool = False) -> "Focus":
        """A task's panel settles on one run, so that a new run cannot take the place of the one being read."""
        visit, form = view.visit, view.form
        dag, task_id = visit.dag(dag_id), form.text("task") or None
        if form.text("run"):
            run: Run | None = visit.run(dag_id, form.text("run"))
        else:
            run = next(iter(runs.listing(visit.tx, dag_id, limit=1)), None)
            if with_panel and run and task_id:
                is_gone = task_id not in visit.graph(dag).tasks
                run = (summaries.last_with(visit.tx, dag_id, task_id) if is_gone else None) or run
                if is_gone or task_id in visit.graph(run).tasks:
                    view.settle(run=run.run_id)
        is_chosen = bool(form.text("run"))
        return cls(dag, run, is_chosen, visit.graph(run if run and is_chosen else dag), task_id, form.number("map"))

    def link(self, tab: str, /, **more: Any) -> str:
        run_id = self.run.run_id if self.run and self.run_is_chosen else None
        return links.dag(self.dag.dag_id, tab, **{"run": run_id, "task": self.task_id, "map": self.map_index} | more)


def selecting(view: View, **chosen: Any) -> str:
    """This page with another selection, and without what belonged to the last."""
    forgotten = dict.fromkeys(("task", "map", "try", "line", "before", "after", "find"))
    return view.link(**forgotten | chosen)
