"""What every tab of a DAG has: its header, and the panel of whatever is selected."""

from typing import Any

from fastapi import Response

from windward.model.records import Run
from windward.store import summaries
from windward.web import diagnosis
from windward.web.pages import panel, status
from windward.web.pages.focus import Focus, selecting
from windward.web.pages.view import View

_WITH_TASK_PANEL = ("grid", "graph", "tree", "gantt")
_WITH_RUN_PANEL = ("grid", "tree")


def render(view: View, focus: Focus, tab: str, **context: Any) -> Response:
    dag = focus.dag
    shown: panel.TaskPanel | panel.RunPanel | None = None
    if focus.task_id and tab in _WITH_TASK_PANEL:
        shown = panel.of_task(view, focus, focus.task_id)
    elif focus.run and focus.run_is_chosen and tab in _WITH_RUN_PANEL:
        shown = panel.of_run(view, focus.run)
    return view.page(
        f"dag/{tab}.html",
        dag=dag,
        focus=focus,
        current_tab=tab,
        panel=shown,
        pause=status.of_paused(view.visit, dag) if dag.paused else None,
        condition=status.of_condition(view.visit, dag),
        why_idle=[] if focus.run else diagnosis.of_dag(view.visit, dag.dag_id),
        select=lambda **chosen: selecting(view, **chosen),
        **context,
    )


def runs_near(view: View, focus: Focus) -> list[Run]:
    """To choose from on a tab that shows one run. Newest first."""
    if not focus.run:
        return []
    tx = view.visit.tx
    return [*summaries.before(tx, focus.dag.dag_id, focus.run, 15), *summaries.after(tx, focus.run, 10)][::-1]
