"""A task's place in its DAG: its id, its group and its neighbours."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from windward.model.states import TriggerRule
from windward.sdk.exceptions import AirflowException
from windward.sdk.wiring import Wired

if TYPE_CHECKING:
    from windward.sdk.authoring import Place
    from windward.sdk.dag import DAG
    from windward.sdk.expansion import Expansion
    from windward.sdk.groups import TaskGroup


class Node(Wired):
    task_id: str
    task_group: TaskGroup | None = None
    upstream_task_ids: set[str]
    downstream_task_ids: set[str]
    #: The line that made it.
    defined_at: Place
    trigger_rule: TriggerRule
    is_setup = is_teardown = on_failure_fail_dagrun = False
    #: Whether a `with` block of setups or teardowns wires it when it is made there.
    joins_scopes = True
    expansion: Expansion | None = None
    _dag: DAG | None = None

    @property
    def dag(self) -> DAG:
        if self._dag is None:
            raise AirflowException(f"Task {self.task_id!r} is in no DAG. Make it inside `with DAG(...)`, or pass dag=.")
        return self._dag

    @dag.setter
    def dag(self, dag: DAG | None) -> None:
        if dag is not None:
            dag.add_task(self)  # type: ignore[arg-type]

    def get_dag(self) -> DAG | None:
        return self._dag

    def has_dag(self) -> bool:
        return self._dag is not None

    @property
    def dag_id(self) -> str:
        return self._dag.dag_id if self._dag else "adhoc_airflow"

    @property
    def mapped_group(self) -> TaskGroup | None:
        return self.task_group.mapped_by if self.task_group else None

    @property
    def is_mapped(self) -> bool:
        return bool(self.expansion or self.mapped_group)

    @property
    def node_id(self) -> str:
        return self.task_id

    @property
    def label(self) -> str:
        return self.task_id.removeprefix(self.task_group.child_id("")) if self.task_group else self.task_id

    @property
    def roots(self) -> Sequence[Node]:
        return [self]

    @property
    def leaves(self) -> Sequence[Node]:
        return [self]

    def precede(self, other: Node, label: str | None = None) -> None:
        """Add one edge. A task that is in no DAG yet joins the other's."""
        dag = self._dag or other._dag
        if dag is None:
            raise AirflowException(
                f"Neither {self.task_id!r} nor {other.task_id!r} is in a DAG. "
                "Make them inside `with DAG(...)`, or pass dag=."
            )
        if self._dag is not other._dag:
            self.dag = other.dag = dag
        self.downstream_task_ids.add(other.task_id)
        other.upstream_task_ids.add(self.task_id)
        dag.note_edge(self.task_id, other.task_id, label)

    @property
    def upstream_list(self) -> list[Any]:
        return self.get_direct_relatives(upstream=True)

    @property
    def downstream_list(self) -> list[Any]:
        return self.get_direct_relatives(upstream=False)

    def get_direct_relative_ids(self, upstream: bool = False) -> set[str]:
        return self.upstream_task_ids if upstream else self.downstream_task_ids

    def get_direct_relatives(self, upstream: bool = False) -> list[Any]:
        return [self.dag.task_dict[task_id] for task_id in sorted(self.get_direct_relative_ids(upstream))]

    def get_flat_relative_ids(self, *, upstream: bool = False) -> set[str]:
        found: set[str] = set()
        frontier = list(self.get_direct_relative_ids(upstream))
        while frontier:
            if (task_id := frontier.pop()) not in found:
                found.add(task_id)
                frontier += self.dag.task_dict[task_id].get_direct_relative_ids(upstream)
        return found

    def get_flat_relatives(self, upstream: bool = False) -> list[Any]:
        return [self.dag.task_dict[task_id] for task_id in sorted(self.get_flat_relative_ids(upstream=upstream))]
