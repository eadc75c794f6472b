"""The sensors and triggers that tie one DAG to another."""

from collections.abc import Iterable
from dataclasses import dataclass

from windward.model.records import Dag


@dataclass(frozen=True)
class Tie:
    upstream: str
    downstream: str
    #: The upstream DAG triggers the other. If not, the downstream one waits.
    triggers: bool
    #: The sensor or the triggering task.
    task_id: str
    #: The upstream tasks or groups that a sensor waits for. With none, it waits for the whole run.
    targets: tuple[str, ...]


def declared_by(dags: Iterable[Dag]) -> list[Tie]:
    """The DAG at the other end may not exist."""
    found = []
    for dag in (dag for dag in dags if not dag.removed_at):
        for each in dag.spec.references:
            if each.kind == "triggers":
                found.append(Tie(dag.dag_id, each.name, True, each.task_id, ()))
            elif each.kind == "watches":
                found.append(Tie(each.name, dag.dag_id, False, each.task_id, each.targets))
    return found


def around(ties: list[Tie], dag_ids: Iterable[str]) -> list[Tie]:
    """Those that lead to some DAGs, or follow from them."""
    centre, found = set(dag_ids), set[Tie]()
    for upwards in (True, False):
        onward: dict[str, list[Tie]] = {}
        for tie in ties:
            onward.setdefault(tie.downstream if upwards else tie.upstream, []).append(tie)
        line = list(centre)
        for dag_id in line:
            for tie in onward.pop(dag_id, ()):
                found.add(tie)
                line.append(tie.upstream if upwards else tie.downstream)
    return [tie for tie in ties if tie in found]
