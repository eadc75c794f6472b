"""What stands around a DAG's graph: its datasets, and the DAGs that it is tied to in either direction."""

from collections.abc import Callable, Iterable

from windward.engine.graph import Graph
from windward.model.records import Dag
from windward.model.spec import AssetUse
from windward.scheduler.reading.ties import Tie
from windward.web.pages import lineage, links
from windward.web.pages.drawing import Box, Drawing
from windward.web.pages.view import View


class Margins:
    def __init__(self, view: View, drawing: Drawing, graph: Graph, key_of: Callable[[str], str]) -> None:
        """`key_of` gives the box that shows a task, which may be that of a folded group."""
        self._view, self._drawing, self._graph, self._key_of = view, drawing, graph, key_of
        self._first = [name for name, parents in graph.parents.items() if not parents]
        followed = {name for parents in graph.parents.values() for name in parents}
        self._last = [name for name in graph.tasks if name not in followed]
        #: Other DAGs get their box only with an arrow: an older run may lack the task that ties them.
        self._unplaced: dict[str, Box] = {}

    def add(self, dag: Dag) -> None:
        self._add_datasets(dag)
        for tie in lineage.visible_ties(self._view):
            # One that ties a DAG to itself is drawn once, at the task that makes it.
            if tie.upstream == dag.dag_id and (tie.triggers or tie.downstream != dag.dag_id):
                other = self._dag(tie.downstream, "after", None if tie.triggers else tie.task_id)
                tasks = [tie.task_id] if tie.triggers else self._awaited(tie)
                self._join(((key, other) for key in self._keys(tasks)), lineage.label_of(self._view, tie))
            elif tie.downstream == dag.dag_id:
                other = self._dag(tie.upstream, "before", tie.task_id if tie.triggers else None)
                tasks = self._first if tie.triggers else [tie.task_id]
                self._join(((other, key) for key in self._keys(tasks)), lineage.label_of(self._view, tie))

    def _add_datasets(self, dag: Dag) -> None:
        # The tasks' datasets come from the graph, since a run's may be older than the DAG's.
        uses = [use for use in dag.spec.assets if not use.task_id]
        for spec in self._graph.spec.tasks:
            uses += [AssetUse(asset=asset, role="inlet", task_id=spec.task_id) for asset in spec.inlets]
            uses += [AssetUse(asset=asset, role="outlet", task_id=spec.task_id) for asset in spec.outlets]
        declared = {each.asset.uri: each for each in self._view.visit.assets()} if uses else {}
        for use in uses:
            uri, is_written, sides = use.asset.uri, use.role == "outlet", declared.get(use.asset.uri)
            # One that is both read and written has a box on either side.
            self._drawing.boxes[box := f"{is_written}:{uri}"] = Box(
                uri, use.asset.title, ["dataset"], links.dataset(uri), self._view.words.say("Dataset")
            )
            tasks = self._keys([use.task_id] if use.task_id else self._first)
            self._join((key, box) if is_written else (box, key) for key in tasks)
            if sides and is_written:
                readers = [dag_id for dag_id, _ in sides.tasks("inlet") if dag_id != dag.dag_id]
                self._join((box, self._dag(dag_id, "after")) for dag_id in (*sides.consumers, *readers))
            elif sides:
                writers = [each for each in sides.tasks("outlet") if each[0] != dag.dag_id]
                self._join((self._dag(dag_id, "before", task_id), box) for dag_id, task_id in writers)

    def _awaited(self, tie: Tie) -> list[str]:
        """A group or a whole run is over when its last tasks are."""
        graph, found = self._graph, [name for name in tie.targets if name in self._graph.tasks]
        for group_id in (name for name in tie.targets if name in graph.groups):
            inside = graph.tasks_in(group_id)
            followed = {parent for name in inside for parent in graph.parents[name]}
            found += [name for name in inside if name not in followed]
        return found or self._last

    def _keys(self, task_ids: Iterable[str]) -> list[str]:
        return [self._key_of(name) for name in task_ids if name in self._graph.tasks]

    def _dag(self, dag_id: str, side: str, task_id: str | None = None) -> str:
        visit = self._view.visit
        detail = "DAG" if visit.find_dag(dag_id) else self._view.words.say("No such DAG")
        box = Box(dag_id, visit.title_of(dag_id), ["dag"], links.dag(dag_id, "graph", task=task_id), detail)
        self._unplaced[key := f"{side}:{dag_id}"] = box
        return key

    def _join(self, pairs: Iterable[tuple[str, str]], label: str = "") -> None:
        for at, ends in enumerate(pairs):
            for key in (key for key in ends if key not in self._drawing.boxes):
                self._drawing.boxes[key] = self._unplaced[key]
            self._drawing.tie(*ends, "" if at else label).styles = ["margin"]
