"""The DAG, run and task that an address selects. They carry from tab to tab."""

from dataclasses import dataclass
from typing import Any

from windward.engine.graph import Graph
from windward.model.records import Dag, Run
from windward.store import runs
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
    def of(cls, view: View, dag_id: str) -> "Focus":
        visit, form = view.visit, view.form
        dag, run_id = visit.dag(dag_id), form.text("run")
        run = visit.run(dag_id, run_id) if run_id else next(iter(runs.listing(visit.tx, dag_id, limit=1)), None)
        graph = visit.graph(run if run and run_id else dag)
        return cls(dag, run, bool(run_id), graph, form.text("task") or None, form.number("map"))

    def link(self, tab: str, /, **more: Any) -> str:
        run_id = self.run.run_id if self.run and self.run_is_chosen else None
        return links.dag(self.dag.dag_id, tab, **{"run": run_id, "task": self.task_id, "map": self.map_index} | more)


def selecting(view: View, **chosen: Any) -> str:
    """This page with another selection, and without what belonged to the last."""
    forgotten = dict.fromkeys(("task", "map", "try", "line", "before", "after", "find"))
    return view.link(**forgotten | chosen)
